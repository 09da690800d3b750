"""From whatever holds a view to a `Table`, without copying its values."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mvh.data.backed import BackedMatrix, is_backed_by_rows
from mvh.data.containers import Name, Table
from mvh.data.messages import listing


@dataclasses.dataclass
class SparseFrame:
    """A sparse file's contents. It stands for a DataFrame, which is built only if somebody asks for the view."""

    matrix: Any
    index: pd.Index
    columns: pd.Index
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.matrix.shape

    def __len__(self) -> int:
        return len(self.index)


Frame = pd.DataFrame | SparseFrame


def as_table(name: Name, data: Any) -> Table:
    """Wrap one view."""
    ids = columns = attrs = None
    values: Any
    shape: tuple[int, ...]
    if hasattr(data, "to_pandas") and not isinstance(data, pd.DataFrame | pd.Series):
        data = data.to_pandas()
    if isinstance(data, pd.Series):
        values, shape, ids, columns = data.to_frame(0), (), data.index, pd.Index([data.name], dtype=object)
    elif isinstance(data, pd.DataFrame):
        values, shape, ids, columns = data.copy(deep=False), data.shape[1:], data.index, data.columns
    elif isinstance(data, SparseFrame):
        values, shape, ids, columns, attrs = data.matrix, data.shape[1:], data.index, data.columns, data.attrs
    elif is_backed_by_rows(data):
        values = BackedMatrix(data)
        shape = values.shape[1:]
        ids = pd.Index(data.obs_names)
        columns = pd.Index(data.var_names)
    else:
        if hasattr(data, "obs_names") and hasattr(data, "var_names"):
            ids, columns, data = pd.Index(data.obs_names), pd.Index(data.var_names), data.X
            data = data.to_memory() if hasattr(data, "to_memory") else data
        values = _as_array(name, data)
        shape = (data if sparse.issparse(data) else values).shape[1:]
    matrix = _matrix_of(values) if isinstance(values, pd.DataFrame) else values
    rows, picks = range(values.shape[0]), np.arange(math.prod(shape))
    table = Table(name, values, matrix, tuple(shape), rows, picks, ids, columns, attrs)
    if not table.width:
        raise ValueError(f"View {name!r} has no columns. Leave it out.")
    if columns is not None and columns.has_duplicates:
        repeated = listing(columns[columns.duplicated()].unique())
        raise ValueError(f"View {name!r} has duplicate column names: {repeated}. Rename or drop them.")
    for position, dtype in enumerate(table.dtypes if isinstance(values, pd.DataFrame) else [values.dtype]):
        if dtype.kind not in "biufOUST":
            raise ValueError(
                f"Column {table.column(position)!r} of view {name!r} has type {dtype}. Convert it to real numbers"
                " or to text, or drop it."
            )
    return table


def _as_array(name: Name, data: Any) -> Any:
    if sparse.issparse(data):
        return (data if data.ndim == 2 else data.reshape(data.shape[0], math.prod(data.shape[1:]))).tocsr()
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(np.float64 if data.dtype.kind in "biuf" else object), np.nan)
    try:
        values = np.asarray(data)
        if isinstance(data, list | tuple) and values.dtype.kind == "U":
            values = np.asarray(data, dtype=object)  # Keep numbers as numbers beside text.
    except ValueError as error:
        raise ValueError(f"The rows of view {name!r} differ in length. Pad the short ones with NaN.") from error
    if values.ndim == 0:
        hint = " Read files with mvh.read_views." if isinstance(data, str) or hasattr(data, "__fspath__") else ""
        raise ValueError(
            f"View {name!r} must be an array, a DataFrame or a sparse matrix with one row for each example;"
            f" got {type(data).__name__}.{hint}"
        )
    return values


def _matrix_of(frame: pd.DataFrame) -> Any:
    """The one array that holds all of a frame's numbers, or CSR for sparse columns of zeros; else None."""
    if len(kinds := set(frame.dtypes)) != 1 or not len(frame) or (dtype := kinds.pop()).kind not in "biuf":
        return None
    if isinstance(dtype, pd.SparseDtype):
        return frame.sparse.to_coo().tocsr() if dtype.fill_value == 0 else None
    is_one = isinstance(dtype, np.dtype) and np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0].to_numpy())
    return frame.to_numpy() if is_one else None
