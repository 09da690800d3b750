"""Read the formats that hold one matrix: NumPy, SciPy, Matrix Market, AnnData and MuData. Sparse ones stay sparse."""

import inspect
import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse

from mvh.data.binary_files import raw_column, row_number
from mvh.data.cells import as_categories, as_text
from mvh.data.reading import Reading, check_cells, check_sparse_size, choose_part, require
from mvh.data.row_ids import check_ids
from mvh.data.wrapping import Frame, SparseFrame


def read_numpy(path: Path, part: str | None, reading: Reading) -> Frame:
    """An .npy file, memory-mapped; or one array of an .npz file, or its sparse matrix. Pickles are never loaded."""
    if path.suffix.lower() == ".npy":
        return _numbered(np.lib.format.open_memmap(path, mode="r"), reading)
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if {"data", "format", "shape"} <= set(names):
            if part is not None:
                raise ValueError(f"it holds one sparse matrix, and no array {part!r}. Give just the file's name.")
            check_sparse_size(0, 0, sum(member.file_size for member in archive.infolist()) // 8)
            return _numbered(sparse.load_npz(path), reading)
        name = choose_part(names, part, reading, "array") + ".npy"
        check_cells(archive.getinfo(name).file_size // 8, 1)
        with archive.open(name) as file:
            return _numbered(np.lib.format.read_array(file, allow_pickle=False), reading)


def read_matrix_market(path: Path, part: str | None, reading: Reading) -> Frame:
    """An .mtx file, which may be gzipped."""
    rows, columns, entries, *_ = scipy.io.mminfo(path)
    check_sparse_size(rows, columns, entries)
    options = {"spmatrix": False} if "spmatrix" in inspect.signature(scipy.io.mmread).parameters else {}
    return _numbered(scipy.io.mmread(path, **options), reading)


def _numbered(array: Any, reading: Reading) -> Frame:
    """An array, which names neither its rows nor its columns."""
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
    return _frame(array, None, [str(j) for j in range(array.shape[1])], reading)


def read_annotated(path: Path, part: str | None, reading: Reading) -> Frame:
    """`X` or a layer of an .h5ad file, or `X` of one modality of an .h5mu file. Nothing else in it is loaded."""
    read = require("anndata.io", "anndata").read_elem
    with require("h5py", "anndata").File(path, "r") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="anndata")
        if "mod" in file:
            group = file["mod"][choose_part(list(file["mod"]), part, reading, "modality")]
            matrix = group["X"]
        else:
            group = file
            layers = {"X": file["X"]} if "X" in file else {}
            layers.update(file.get("layers", {}))
            matrix = layers[choose_part(list(layers), part or ("X" if "X" in layers else None), reading, "layer")]
        if hasattr(matrix, "shape"):
            check_cells(*matrix.shape)
        else:
            rows, columns = map(int, matrix.attrs["shape"])
            check_sparse_size(rows, columns, len(matrix["data"]))
        values, samples, features = read(matrix), read(group["obs"]), read(group["var"])
    if reading.transpose:
        values, samples, features = values.T, features, samples
    ids = None
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
    else:
        named = reading.id in samples.columns
        labels = as_text(raw_column(samples[reading.id] if named else samples.index.to_series()))
        check_ids(labels, row_number)
        ids = pd.Index(labels.tolist(), name=reading.id if named else samples.index.name)
        reading.notes.append(f"ids are in obs[{reading.id!r}], as asked." if named else "ids are the obs_names.")
    if features.index.has_duplicates:
        twice = features.index[features.index.duplicated()][0]
        raise ValueError(f"more than one feature is named {twice!r}. var_names_make_unique() tells them apart.")
    return _frame(values, ids, [str(name) for name in features.index], reading)


def _frame(values: Any, ids: pd.Index | None, names: list[str], reading: Reading) -> Frame:
    if sparse.issparse(values):
        if hasattr(values, "check_format"):
            values.check_format()  # SciPy trusts a file's indices.
        if set(reading.text).isdisjoint(names):
            return SparseFrame(values.tocsr(), pd.RangeIndex(values.shape[0]) if ids is None else ids, pd.Index(names))
        check_cells(*values.shape)
        values = values.toarray()
    frame = pd.DataFrame(values, index=ids, columns=names, copy=False)
    for name in reading.text:
        if name in frame.columns:
            frame[name] = as_categories(raw_column(frame[name]))
    return frame
