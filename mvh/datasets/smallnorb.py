"""The official smallNORB files (LeCun, Huang and Bottou 2004), as pairs of an airplane and a car."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from mvh.data.views import Views

HOME = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
STEMS = {
    "training": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "testing": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
DTYPES: dict[int, np.dtype] = {0x1E3D4C55: np.dtype("uint8"), 0x1E3D4C54: np.dtype("<i4")}
CATEGORIES = {"airplane": 2, "car": 4}
POSE = ["instance", "elevation", "azimuth", "lighting"]
CHUNK_BYTES = 1 << 24


def load_smallnorb(folder: str | os.PathLike[str], *, split: str = "training") -> tuple[Views, pd.DataFrame]:
    """Read smallNORB's airplanes and cars from `folder`, paired by instance, pose and lighting.

    Args:
        folder: the folder that holds the split's `dat`, `cat` and `info` files, gzipped or not.
        split: "training" or "testing".

    Returns:
        The views "airplane" and "car", each (rows, 1024): the left camera's image, averaged down to 32 x 32 pixels in
        [0, 1]. And a table of each row's instance, elevation, azimuth and lighting, by which the rows are sorted.
    """
    if split not in STEMS:
        raise ValueError(f"split must be 'training' or 'testing', not {split!r}.")
    paths = [_find(Path(folder).expanduser(), f"{STEMS[split]}-{part}.mat") for part in ("cat", "info", "dat")]
    categories, info, pictures = map(read_matrix, paths)
    n = len(categories)
    layouts = [((n,), "int32"), ((n, 4), "int32"), ((n, 2, 96, 96), "uint8")]
    for path, array, (shape, dtype) in zip(paths, (categories, info, pictures), layouts, strict=True):
        if array.shape != shape or array.dtype != dtype:
            raise ValueError(
                f"{path} holds {array.dtype} of shape {array.shape}, where smallNORB has {dtype} of shape {shape}. "
                f"Download the three files of one split from {HOME} and keep their names."
            )
    pairs = _pair(categories, info, paths[1])
    views = {name: _shrink(pictures[pairs[name].to_numpy(), 0]) for name in CATEGORIES}
    return Views(views), pairs[POSE]


def read_matrix(path: Path) -> np.ndarray:
    """Read one file in smallNORB's binary matrix format.

    Compression is detected from the content and not from the name, because browsers may decompress a download.
    """
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"

    def read_exactly(n_bytes: int) -> bytearray:
        # Read in chunks, so that a damaged header can't ask for more memory than the file has data.
        data = bytearray()
        while len(data) < n_bytes:
            chunk = stream.read(min(CHUNK_BYTES, n_bytes - len(data)))
            if not chunk:
                raise EOFError
            data += chunk
        return data

    wrong_format = ValueError(f"{path} is not a smallNORB matrix file. The originals are at {HOME}")
    try:
        with gzip.open(path) if zipped else path.open("rb") as stream:
            magic, ndim = struct.unpack("<2i", read_exactly(8))
            if magic not in DTYPES or not 1 <= ndim <= 4:
                raise wrong_format
            shape = np.frombuffer(read_exactly(4 * max(3, ndim)), "<i4")[:ndim].tolist()
            if min(shape) < 0:
                raise wrong_format
            data = read_exactly(math.prod(shape) * DTYPES[magic].itemsize)
            if stream.read(1):  # Reading to the end also makes gzip verify its checksum.
                raise wrong_format
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ValueError(f"{path} is truncated or damaged. Download it again from {HOME}") from None
    return np.frombuffer(data, DTYPES[magic]).reshape(shape)


def _find(folder: Path, name: str) -> Path:
    """The path of a file in the folder, with or without the suffix `.gz`."""
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{name}.gz is not in {folder}. Download it from {HOME} and put it there.")


def _pair(categories: np.ndarray, info: np.ndarray, path: Path) -> pd.DataFrame:
    """Return the poses that both toys have, with the row number of each toy's picture."""
    poses = pd.DataFrame(info, columns=POSE)
    airplanes, cars = (poses[categories == code].reset_index(names=name) for name, code in CATEGORIES.items())
    if airplanes.duplicated(POSE).any() or cars.duplicated(POSE).any():
        raise ValueError(f"{path} lists one toy twice in the same pose and lighting. Download it again from {HOME}")
    pairs = airplanes.merge(cars, on=POSE).sort_values(POSE, ignore_index=True)
    if pairs.empty:
        raise ValueError(f"{path} has no airplane and car in the same pose and lighting. The originals are at {HOME}")
    return pairs


def _shrink(pictures: np.ndarray) -> np.ndarray:
    """Average (images, 96, 96) bytes over blocks of 3 x 3, to (images, 1024) in [0, 1]."""
    blocks = pictures.reshape(-1, 32, 3, 32, 3)
    return blocks.mean(axis=(2, 4), dtype=np.float32).reshape(len(blocks), -1) / 255
