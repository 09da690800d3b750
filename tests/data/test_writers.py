import csv
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from mvh.data.io.files import read_views
from mvh.data.io.writers import FORMATS, write_table

TABLE = pd.DataFrame(
    {"=total": [-1.5, np.nan, 2.0, 1e-9], "kind": pd.Categorical(["@a", "-b", np.nan, "+1+1"])},
    index=pd.Index(["007", "=1+1", "-5", "'=x"], name="id"),
)


@pytest.mark.parametrize("kind", FORMATS)
def test_ids_and_values_come_back(tmp_path, kind):
    write_table(TABLE, tmp_path / f"t.{kind}")
    pd.testing.assert_frame_equal(read_views({"a": tmp_path / f"t.{kind}"})["a"], TABLE)
    assert len(list(tmp_path.iterdir())) == 1


def test_csv_text_is_no_formula_and_negative_numbers_stay_numbers(tmp_path):
    write_table(TABLE, tmp_path / "t.csv")
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines())) == [
        ["id", "'=total", "kind"],
        ["007", "-1.5", "'@a"],
        ["'=1+1", "", "'-b"],
        ["-5", "2.0", ""],
        ["''=x", "1e-09", "'+1+1"],
    ]


def test_workbook_text_is_no_formula(tmp_path):
    write_table(TABLE, tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert [(sheet[at].value, sheet[at].data_type) for at in ("B1", "A2", "A3", "B2")] == [
        ("=total", "s"),
        ("007", "s"),
        ("=1+1", "s"),
        (-1.5, "n"),
    ]


def test_rows_without_ids_get_none_and_float32_prints_short(tmp_path):
    write_table(pd.DataFrame({"x": np.float32([0.1, 2])}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "x\n0.1\n2.0\n"


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.float32("-inf")])
def test_an_infinity_never_comes_back_as_missing(tmp_path, kind, value):
    write_table(pd.DataFrame({"x": np.array([1.5, value, 2.5], type(value))}), tmp_path / f"t.{kind}")
    with pytest.raises(ValueError, match=f"column 'x' is '{value}', which is infinite"):
        read_views({"a": tmp_path / f"t.{kind}"})


def test_text_is_not_cut_to_fit_a_workbook(tmp_path):
    with pytest.raises(ValueError, match="too long for a sheet's cell"):
        write_table(pd.DataFrame({"x": ["a", "b" * 40_000]}), tmp_path / "t.xlsx")


# A limit on the size of files makes writes fail as they do on a full disk, those of temporary files too.
FULL_DISK = """
import gc, resource, sys
import numpy as np, openpyxl, pandas as pd, pyarrow.parquet
from mvh.data.io.writers import write_table

resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
for name, rows in [("xlsx", 1), ("xlsx", 100), ("xlsx", 5000), ("csv", 5000), ("csv.gz", 5000), ("parquet", 5000)]:
    try:
        write_table(pd.DataFrame({"x": np.sqrt(np.arange(rows))}), f"{sys.argv[1]}/t.{name}")
    except OSError as error:
        print(error.filename == f"{sys.argv[1]}/t.{name}")
    gc.collect()
"""


def test_a_full_disk_is_one_error_that_names_the_file(tmp_path):
    pytest.importorskip("resource")
    run = subprocess.run([sys.executable, "-B", "-c", FULL_DISK, tmp_path], capture_output=True, text=True)
    assert run.stderr == ""
    assert run.stdout.split() == ["True"] * 6
    assert not list(tmp_path.iterdir())


def test_unknown_extension(tmp_path):
    with pytest.raises(ValueError, match=r"End its name in \.csv"):
        write_table(TABLE, tmp_path / "t.doc")


# The last cell stops the process in the middle of the save, after many rows have reached the disk.
STALLED_SAVE = """
import sys, time
import pandas as pd
from mvh.data.io.writers import write_table

class Stall:
    def __str__(self):
        print("saving", flush=True)
        time.sleep(600)

write_table(pd.DataFrame({"x": [*range(20000), Stall()]}), sys.argv[1])
"""


def test_the_old_file_survives_a_kill_during_a_save(tmp_path):
    path = tmp_path / "t.csv"
    write_table(TABLE, path)
    old = path.read_bytes()
    with subprocess.Popen([sys.executable, "-c", STALLED_SAVE, path], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "saving\n"
            assert max(file.stat().st_size for file in tmp_path.rglob("*")) > 50_000
        finally:
            process.kill()
    assert path.read_bytes() == old
    write_table(TABLE.iloc[:1], path)
    assert read_views({"a": path})["a"].index.tolist() == ["007"]
