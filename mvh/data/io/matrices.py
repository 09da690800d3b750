"""Read the formats that hold a bare matrix: NumPy, SciPy and Matrix Market. Sparse matrices stay sparse."""

import inspect
import math
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse

from mvh._arrays import Matrix
from mvh.data.capacity import check_cells, check_sparse_size
from mvh.data.containers import Frame, SparseFrame
from mvh.data.io.cells import column_of_labels, raw_column
from mvh.data.io.reading import Reading, choose_part


def read_numpy(path: Path, part: str | None, reading: Reading) -> Frame:
    """Memory-map an .npy file, or read one array or the sparse matrix of an .npz file. Pickles are never loaded."""
    if path.suffix.lower() == ".npy":
        return _unnamed_frame(np.lib.format.open_memmap(path, mode="r"), reading)
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if {"data", "format", "shape"} <= set(names):
            if part is not None:
                raise ValueError(f"it holds one sparse matrix, and no array {part!r}. Give just the file's name.")
            check_sparse_size(0, 0, sum(member.file_size for member in archive.infolist()) // 8)
            return _unnamed_frame(sparse.load_npz(path), reading)
        name = choose_part(names, part, reading, "array") + ".npy"
        check_cells(archive.getinfo(name).file_size // 8, 1)
        with archive.open(name) as file:
            return _unnamed_frame(np.lib.format.read_array(file, allow_pickle=False), reading)


def read_matrix_market(path: Path, part: str | None, reading: Reading) -> Frame:
    """Read an .mtx file, which may be gzipped, that has no 10x barcodes beside it."""
    if part is not None:
        raise ValueError(f"it has no feature type {part!r}, since no barcodes.tsv lies beside it. Give just its name.")
    return _unnamed_frame(load_matrix_market(path), reading)


def load_matrix_market(path: Path) -> Matrix:
    """Load the matrix of an .mtx file, after checking from its header that it fits in memory."""
    rows, columns, entries, *_ = scipy.io.mminfo(path)
    check_sparse_size(rows, columns, entries)
    options = {"spmatrix": False} if "spmatrix" in inspect.signature(scipy.io.mmread).parameters else {}
    return scipy.io.mmread(path, **options)


def _unnamed_frame(array: Matrix, reading: Reading) -> Frame:
    """Wrap an array as a frame with no ids, whose rows are flattened and whose columns are named by position."""
    if array.ndim == 0 or 0 in array.shape or array.dtype.kind not in "biufU":
        raise ValueError(f"it holds no table of numbers or text, but {array.dtype} of shape {array.shape}.")
    shape = array.shape[0], math.prod(array.shape[1:])
    if array.dtype.kind == "U":
        check_cells(*shape)
    if array.ndim > 2:
        reading.notes.append(f"each row's {array.shape[1:]} values were flattened.")
    array = array if array.ndim == 2 else array.reshape(shape)
    array = array.T if reading.transpose else array
    check_sparse_size(array.shape[0], array.shape[1], 0)
    reading.numbered = True
    reading.notes.append("an array has no ids, so rows are paired by position.")
    return matrix_frame(array, None, [str(j) for j in range(array.shape[1])], reading)


def matrix_frame(values: Matrix, ids: pd.Index | None, names: list[str], reading: Reading) -> Frame:
    """Name the rows and columns of a matrix. A sparse matrix stays sparse unless a column is to be read as text."""
    if sparse.issparse(values):
        if hasattr(values, "check_format"):
            values.check_format()  # SciPy does not validate the indices that it loads.
        if set(reading.text).isdisjoint(names):
            return SparseFrame(values.tocsr(), pd.RangeIndex(values.shape[0]) if ids is None else ids, pd.Index(names))
        check_cells(*values.shape)
        values = values.toarray()
    frame = pd.DataFrame(values, index=ids, columns=names, copy=False)
    for name in reading.text:
        if name in frame.columns:
            frame[name] = column_of_labels(name, raw_column(frame[name]), reading, literal=True)
    return frame
