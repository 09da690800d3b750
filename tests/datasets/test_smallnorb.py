import gzip
import itertools
import struct

import numpy as np
import pytest

from mvh.datasets import load_smallnorb

STEM = "smallnorb-5x46789x9x18x6x2x96x96-training"
POSES = list(itertools.product([4, 6], [3], [0, 2], [1, 5]))


def encode(array):
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    sizes = [*array.shape, 1, 1][: max(3, array.ndim)]
    return struct.pack(f"<{2 + len(sizes)}i", magic, array.ndim, *sizes) + array.tobytes()


def write_files(folder, rows=None, stem=STEM, suffix=".gz", pack=gzip.compress):
    """Write shuffled rows of (category, *pose), and return each row's left picture."""
    rng = np.random.default_rng(0)
    table = rng.permutation(rows or [(category, *pose) for category in (0, 2, 4) for pose in POSES]).astype("<i4")
    pictures = rng.integers(256, size=(len(table), 2, 96, 96), dtype=np.uint8)
    for part, array in {"cat": table[:, 0], "info": table[:, 1:], "dat": pictures}.items():
        (folder / f"{stem}-{part}.mat{suffix}").write_bytes(pack(encode(array)))
    return dict(zip(map(tuple, table.tolist()), pictures[:, 0], strict=True))


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), ("", bytes), (".gz", bytes)])
def test_pairs_share_a_pose_and_pixels_are_block_means(tmp_path, suffix, pack):
    pictures = write_files(tmp_path, suffix=suffix, pack=pack)
    views, poses = load_smallnorb(tmp_path)
    assert list(poses) == ["instance", "elevation", "azimuth", "lighting"]
    assert list(poses.itertuples(index=False, name=None)) == POSES
    for name, category in [("airplane", 2), ("car", 4)]:
        full = np.array([pictures[category, *pose] for pose in POSES], float)
        expected = sum(full[:, i::3, j::3] for i in range(3) for j in range(3)) / 9 / 255
        np.testing.assert_allclose(views[name], expected.reshape(8, 1024), rtol=1e-6)


def test_testing_split_and_a_pose_without_a_partner(tmp_path):
    rows = [(2, *POSES[0]), (2, *POSES[1]), (4, *POSES[1])]
    write_files(tmp_path, rows, stem="smallnorb-5x01235x9x18x6x2x96x96-testing")
    assert load_smallnorb(tmp_path, split="testing")[1].to_numpy().tolist() == [list(POSES[1])]
    with pytest.raises(FileNotFoundError, match=r"training-cat\.mat\.gz is not in .* Download"):
        load_smallnorb(tmp_path)
    with pytest.raises(ValueError, match="'training' or 'testing'"):
        load_smallnorb(tmp_path, split="train")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:-100], "truncated"),
        (lambda raw: raw[:10], "truncated"),
        (lambda raw: b"", "truncated"),
        (lambda raw: gzip.compress(raw)[:-100], "truncated"),
        (lambda raw: gzip.compress(raw)[:-8] + bytes(8), "damaged"),
        (lambda raw: raw[:8] + struct.pack("<i", 2**31 - 1) + raw[12:], "truncated"),
        (lambda raw: raw + b"more", "not a smallNORB"),
        (lambda raw: b"<html>404 Not Found</html>", "not a smallNORB"),
        (lambda raw: encode(np.zeros((3, 2, 96, 96), np.uint8)), r"shape \(3, 2, 96, 96\)"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    write_files(tmp_path, suffix="", pack=bytes)
    path = tmp_path / f"{STEM}-dat.mat"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"dat\.mat .*{message}"):
        load_smallnorb(tmp_path)


@pytest.mark.parametrize(("categories", "message"), [((2, 2, 4), "twice"), ((0, 2), "no airplane and car")])
def test_rows_that_cannot_be_paired(tmp_path, categories, message):
    write_files(tmp_path, [(category, *POSES[0]) for category in categories])
    with pytest.raises(ValueError, match=message):
        load_smallnorb(tmp_path)
