import numpy as np
import pytest
from PIL import Image

from mvh.datasets import autocorrelogram, load_tagged_photos


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "trip").mkdir()
    rng = np.random.default_rng(0)
    for name in ("007.png", "b.JPG", "trip/c.png"):
        Image.fromarray(rng.integers(256, size=(10, 14, 3), dtype=np.uint8)).save(tmp_path / name)
    (tmp_path / "._007.png").write_bytes(b"left by a file manager")
    return tmp_path


def load(folder, text, encoding="utf-8", **options):
    (folder / "tags.txt").write_bytes(text.encode(encoding))
    return load_tagged_photos(folder, folder / "tags.txt", **options)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("trip/c.png sky\n\n007.png sky café\n", "utf-8"),
        ("c\tsky\r\n007\tsky café\r\n", "utf-16"),
        ('File,Tags\ntrip\\c.png,sky\n007.png,"sky, café"\n', "utf-8-sig"),
        ("007;sky\n007;café\nc.png;sky\n007;sky\n", "utf-8"),
        ("photo,sky,café\nc,1,0\n007,1,1\n", "utf-8"),
    ],
)
def test_tag_files_as_people_write_them(folder, text, encoding):
    views = load(folder, text, encoding)
    assert list(views["tags"].index) == ["007.png", "b.JPG", "trip/c.png"]
    assert list(views["tags"]) == ["café", "sky"]
    np.testing.assert_array_equal(views["tags"], [[1, 1], [np.nan, np.nan], [0, 1]])
    with Image.open(folder / "trip/c.png") as image:
        np.testing.assert_array_equal(views["image"].loc["trip/c.png"], autocorrelogram(image))


def test_options_and_tags_with_spaces(folder):
    views = load(folder, "007,new york,sky\nb,new york\nc\n", min_count=2, max_side=3)
    assert views["tags"].to_dict("list") == {"new york": [1, 1, 0]}
    assert not views["image"].filter(like="_d3").to_numpy().any()


def test_a_tag_on_each_line_keeps_its_spaces(folder):
    assert list(load(folder, "007,new york\n007,sky\n")["tags"]) == ["new york", "sky"]


def test_mistakes_are_named(folder):
    with pytest.raises(ValueError, match=r"line 2: .* no photo called '07\.png'\. Did you mean '007\.png'"):
        load(folder, "b sky\n07.png sea")
    with pytest.raises(ValueError, match="No tag"):
        load(folder, "")
    with pytest.raises(ValueError, match="UTF-8"):
        load(folder, "b café", "cp1252")
    with pytest.raises(FileNotFoundError, match="not a folder"):
        load_tagged_photos(folder / "nowhere", folder / "tags.txt")
    (folder / "b.png").write_bytes((folder / "007.png").read_bytes()[:100])
    with pytest.raises(ValueError, match=r"could be b\.JPG or b\.png"):
        load(folder, "b sky")
    with pytest.raises(ValueError, match=r"b\.png can't be read"):
        load(folder, "007 sky")
