import os
import stat
import subprocess
import sys

import pytest

from mvh.data.io.atomic import atomic_write, check_writable


def test_the_file_changes_only_at_the_end(tmp_path):
    path = tmp_path / "out.csv.gz"
    path.write_text("old")
    with atomic_write(path) as temporary:
        assert temporary.name.endswith(".csv.gz")
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert os.listdir(tmp_path) == ["out.csv.gz"]


def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["out"]


def test_a_killed_process_leaves_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    script = (
        "import sys\nfrom mvh.data.io.atomic import atomic_write\n"
        "with atomic_write(sys.argv[1]) as p:\n    p.write_text('ne'); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline()
        child.kill()
    assert path.read_text() == "old"


def test_permissions_and_links_are_kept(tmp_path):
    path, link = tmp_path / ("n" * 250), tmp_path / "link"
    path.touch(mode=0o640)
    link.symlink_to(path)
    with atomic_write(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert path.read_text() == "new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "is a folder"), ("new/", "is a folder"), ("no/out", "doesn't exist"), ("n" * 300, "too long")],
)
def test_a_bad_path_is_found_beforehand(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        check_writable(f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        check_writable(tmp_path / "pipe")
