"""Read the formats that store numbers as numbers: Parquet, NumPy, AnnData and MuData."""

import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.cells import as_categories, as_text
from mvh.data.reading import TEXT, RawTable, Reading, check_cells, choose_part, require
from mvh.data.row_ids import check_ids, is_id_name
from mvh.data.tables import to_frame


def read_parquet(path: Path, part: str | None, reading: Reading) -> pd.DataFrame:
    """A Parquet file. An index that pandas stored in it counts as its first column."""
    size = require("pyarrow.parquet", "parquet").read_metadata(path)
    check_cells(size.num_rows, size.num_columns)
    frame = pd.read_parquet(path.resolve())
    if frame.index.nlevels > 1:
        frame = frame.reset_index()
    indexed = not isinstance(frame.index, pd.RangeIndex) or frame.index.name is not None
    if reading.transpose:
        first = frame.columns[0]
        if not indexed and (is_id_name(str(first)) or not pd.api.types.is_numeric_dtype(frame[first])):
            frame = frame.set_index(first)
        frame, indexed = frame.T.infer_objects(), True
    names = [str(name).strip() for name in frame.columns]
    columns = [_column(values) for _, values in frame.items()]
    coded = [name for name, values in frame.items() if values.dtype == "category" and values.duplicated().any()]
    reading.text = [*reading.text, *map(str, coded)]
    keyed = None
    if indexed:
        names.insert(0, str(frame.index.name or ""))
        columns.insert(0, _column(frame.index.to_series()))
        if frame.index.name or frame.index.dtype.kind != "i":  # bare integers may be left-over row numbers
            keyed = "ids are the table's column names" if reading.transpose else "ids are the table's index"
    return to_frame(RawTable(names, columns, _row, keyed), reading)


def _row(i: int) -> str:
    return f"row {i + 1}"


def _column(values: pd.Series) -> np.ndarray:
    if values.dtype.kind in "iu" and not values.hasnans:
        return values.to_numpy(dtype=f"{values.dtype.kind}8")  # long ids don't survive float64
    if values.dtype.kind in "iufb":
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    texts = ["" if gap else str(value).strip() for value, gap in zip(values, values.isna(), strict=True)]
    return np.array(texts, dtype=TEXT)


def read_numpy(path: Path, part: str | None, reading: Reading) -> pd.DataFrame:
    """An .npy file, memory-mapped, or one array of an .npz file. Pickled objects are never loaded."""
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            if {"data", "format", "shape"} <= set(names):
                raise ValueError("it holds a SciPy sparse matrix. Save that as .h5ad, or pass it to fit in Python.")
            name = choose_part(names, part, reading, "array") + ".npy"
            check_cells(archive.getinfo(name).file_size // 8, 1)
            with archive.open(name) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
    else:
        array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim == 0 or array.size == 0 or array.dtype.kind not in "biufU":
        raise ValueError(f"it holds no table of numbers or text, but {array.dtype} of shape {array.shape}.")
    check_cells(len(array), math.prod(array.shape[1:]))
    if array.ndim > 2:
        reading.notes.append(f"each row's {array.shape[1:]} values were flattened.")
    array = array.reshape(len(array), -1)
    array = array.T if reading.transpose else array
    reading.numbered = True
    reading.notes.append("an array has no ids, so rows are paired by position.")
    return _matrix(array, None, [str(j) for j in range(array.shape[1])], reading)


def read_annotated(path: Path, part: str | None, reading: Reading) -> pd.DataFrame:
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
        check_cells(*map(int, getattr(matrix, "shape", None) or matrix.attrs["shape"]))
        values, samples, features = read(matrix), read(group["obs"]), read(group["var"])
    values = values.toarray() if hasattr(values, "toarray") else values
    if reading.transpose:
        values, samples, features = values.T, features, samples
    ids = None
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
    else:
        named = reading.id in samples.columns
        labels = as_text(_column(samples[reading.id] if named else samples.index.to_series()))
        check_ids(labels, _row)
        ids = pd.Index(labels.tolist(), name=reading.id if named else samples.index.name)
        reading.notes.append(f"ids are in obs[{reading.id!r}], as asked." if named else "ids are the obs_names.")
    if features.index.has_duplicates:
        twice = features.index[features.index.duplicated()][0]
        raise ValueError(f"more than one feature is named {twice!r}. var_names_make_unique() tells them apart.")
    return _matrix(values, ids, [str(name) for name in features.index], reading)


def _matrix(values: Any, ids: pd.Index | None, names: list[str], reading: Reading) -> pd.DataFrame:
    frame = pd.DataFrame(values, index=ids, columns=names, copy=False)
    for name in reading.text:
        if name in frame.columns:
            frame[name] = as_categories(_column(frame[name]))
    return frame
