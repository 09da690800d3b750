"""`Table`, a uniform way to read one view by rows and columns, whatever container holds it.

`as_table` wraps an array, a sparse matrix, a DataFrame or an AnnData object without copying its values.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mvh._arrays import Matrix, Rows, as_array, dense, index_rows, row_chunks, take
from mvh.data.capacity import check_cells
from mvh.data.messages import listing, plain

Name = str | int
"""A view's name, as the user gave it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """One view, presented as a matrix of rows by flat columns. Selecting rows or columns copies no values.

    A flat column is one position in a flattened row, so a view of 8 x 8 images has 64 of them. The methods that take
    `positions` expect an integer array of flat columns, and return arrays of shape (rows, len(positions)).

    Attributes:
        name: the view's name.
        values: the caller's data, which is never modified: an array of any rank, a CSR matrix, a `BackedMatrix` or a
            DataFrame.
        matrix: the same values as a single array or matrix, or None for a DataFrame that stores them in several.
        shape: the shape of one row.
        rows: the index in `values` of each row, or -1 for a row that this view lacks.
        picks: the index in `values` of each flat column, or -1 for a column that this view lacks.
        ids: the ids of the rows, if they have any.
        columns: the names of the flat columns, if they have any.
        attrs: for a `SparseFrame`, the `attrs` of the DataFrame that it stands for. Otherwise None.
    """

    name: Name
    values: Any
    matrix: Matrix
    shape: tuple[int, ...]
    rows: Rows
    picks: np.ndarray
    ids: pd.Index | None = None
    columns: pd.Index | None = None
    attrs: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        """The number of flat columns."""
        return len(self.picks)

    @property
    def dtypes(self) -> list[Any]:
        """The dtype of each column of `values`."""
        return list(self.values.dtypes) if isinstance(self.values, pd.DataFrame) else [self.values.dtype] * self.width

    @property
    def is_frame(self) -> bool:
        """Whether the view came from a DataFrame or a file, so that its columns may be of different kinds."""
        return isinstance(self.values, pd.DataFrame) or self.attrs is not None

    @property
    def is_numeric(self) -> bool:
        """Whether the values are available as one numeric `matrix`."""
        return self.matrix is not None and self.matrix.dtype.kind in "biuf"

    def take(self, rows: Any) -> "Table":
        """Select rows by a slice, integer positions or a boolean mask."""
        selected = index_rows(range(len(self)), rows)
        if self.ids is None:
            return dataclasses.replace(self, rows=index_rows(self.rows, selected))
        ids = take(self.ids, selected) if isinstance(selected, range) else self.ids.take(selected)
        return dataclasses.replace(self, rows=index_rows(self.rows, selected), ids=ids)

    def present_rows(self) -> Rows:
        """Return `rows` without the entries for rows that this view lacks."""
        return self.rows if isinstance(self.rows, range) else self.rows[self.rows >= 0]

    def column(self, position: int | np.integer) -> object:
        """Return a flat column's name or, if columns have no names, its index within a row."""
        if self.columns is not None:
            return plain(self.columns[position])
        return tuple(map(int, np.unravel_index(position, self.shape))) if len(self.shape) > 1 else int(position)

    def where(self, row: int, position: int) -> str:
        """Describe a cell for the start of a message, as in "View 'rna', row 's1', column 'TP53'"."""
        label = self.rows[row] if self.ids is None else self.ids[row]
        column = f", column {self.column(position)!r}" if self.shape else ""
        return f"View {self.name!r}, row {plain(label)!r}{column}"

    def labels(self, positions: np.ndarray) -> np.ndarray:
        """Read some columns as Python objects, with None for a missing value."""
        return _to_labels(self._cells(positions, object))

    def factorized(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `(codes, distinct)` for each of some columns, such that `distinct[codes]` is the column's `labels`.

        This is much faster than `labels`, because only the distinct values are converted to Python objects.
        """
        keeps_dtype = self.is_numeric and len(self.present_rows()) == len(self) and np.all(self.picks[positions] >= 0)
        for position, column in zip(positions, self._cells(positions, None if keeps_dtype else object).T, strict=True):
            try:
                codes, distinct = pd.factorize(column.astype(column.dtype.newbyteorder("=")))
            except TypeError as error:
                raise ValueError(
                    f"Column {self.column(position)!r} of view {self.name!r} holds collections. Give each cell one"
                    " number or one label."
                ) from error
            yield codes, np.append(_to_labels(distinct.astype(object)), np.array([None]))

    def numbers(self, positions: np.ndarray) -> np.ndarray:
        """Read some columns as float64, with NaN for a missing value. Text and infinities raise `ValueError`."""
        # The memory layout is fixed because the rounding of a sum depends on it.
        result = np.array(self.raw_numbers(positions), np.float64, order="C")
        if np.isinf(result).any():
            row, column = np.argwhere(np.isinf(result))[0]
            raise ValueError(f"{self.where(row, positions[column])} is infinite. Use NaN for a missing value.")
        return result

    def raw_numbers(self, positions: np.ndarray) -> np.ndarray:
        """Read some columns like `numbers`, but in their own dtype where possible and with no check for infinities.

        The result may share the caller's memory, so it must not be modified.
        """
        if self.matrix is None:
            numeric = np.array([dtype.kind in "biuf" for dtype in self.values.dtypes])[self.picks[positions]]
        else:
            numeric = np.full(len(positions), self.is_numeric)
        if numeric.all():
            return self._cells(positions, np.float64 if self.matrix is None else None)
        result = np.empty((len(self), len(positions)))
        result[:, numeric] = self._cells(positions[numeric], np.float64)
        result[:, ~numeric] = self._parsed(positions[~numeric])
        return result

    def blank_rows(self) -> np.ndarray:
        """Return a boolean mask of the rows in which every value is missing."""
        blank = np.empty(len(self), bool)
        dtype = None if self.is_numeric else object
        for rows in row_chunks(range(len(self)), self.width):
            take(blank, rows)[:] = pd.isna(self.take(rows)._cells(np.arange(self.width), dtype)).all(axis=1)
        return blank

    def container(self) -> Any:
        """Return the selected rows in the kind of container that they came in, or as a DataFrame if they have ids."""
        if self.ids is None:
            all_rows = isinstance(self.rows, range) and self.rows == range(self.values.shape[0])
            values = self.values if all_rows else take(self.values, self.rows)
            if sparse.issparse(values) and len(self.shape) != 1:
                values = values.reshape(len(self), *self.shape)
            return values
        if isinstance(self.values, pd.DataFrame):
            frame = take(self.values.iloc, self.present_rows())
            if len(frame) < len(self):
                frame = frame.set_axis(np.flatnonzero(as_array(self.rows) >= 0)).reindex(range(len(self)))
            frame = frame.set_axis(self.ids)
            return frame if self.shape else frame.iloc[:, 0].rename(self.column(0))
        try:
            check_cells(len(self), self.width)
        except ValueError as error:
            raise ValueError(f"View {self.name!r} can't be made a DataFrame: {error}") from None
        cells = self._cells(np.arange(self.width), np.float64 if self.attrs is None else None)
        frame = pd.DataFrame(cells, index=self.ids, columns=self.columns, copy=not cells.flags.owndata)
        frame.attrs = dict(self.attrs or {})
        return frame

    def _parsed(self, positions: np.ndarray) -> np.ndarray:
        """Convert columns of objects or text to float64, and name the first cell that is not a number."""
        labels = self.labels(positions)
        words = is_non_numeric(labels)
        if words.any():
            row, column = np.argwhere(words)[0]
            raise ValueError(
                f"{self.where(row, positions[column])} holds {labels[row, column]!r} among numbers. Correct it, or use"
                " NaN if it is missing. If the column holds classes, fit with it as a pandas category, or with"
                f" families={{{self.name!r}: 'categorical'}}."
            )
        return labels.astype(np.float64)

    def _cells(self, positions: np.ndarray, dtype: type | None) -> np.ndarray:
        """Read some columns into a dense array, with NaN in the rows and columns that this view lacks.

        If `dtype` is None, a matrix keeps its own dtype, unless NaN has to be inserted.
        """
        picks = self.picks[positions]
        rows = self.present_rows()
        columns = picks[picks >= 0]
        if not len(rows) or not len(columns):
            return np.full((len(self), len(picks)), np.nan, dtype)
        if self.matrix is None:
            kind = object if dtype is object else np.float64
            if 8 * len(columns) < self.values.shape[1]:
                # pandas returns a single column without copying, whereas it would copy all the rows of several.
                cells = np.stack([take(self.values.iloc[:, j].iloc, rows).astype(kind).to_numpy() for j in columns]).T
            else:
                cells = take(self.values.iloc, rows).iloc[:, columns].astype(kind).to_numpy()
        else:
            part = take(self.matrix, rows)
            part = part if sparse.issparse(part) else part.reshape(len(rows), -1)
            if not np.array_equal(columns, np.arange(part.shape[1])):
                part = part[:, columns] if sparse.issparse(part) else part.take(columns, axis=1)
            cells = np.asarray(dense(part), dtype)
        if cells.shape == (len(self), len(picks)):
            return cells
        result: np.ndarray = np.full((len(self), len(picks)), np.nan, dtype)
        result[np.ix_(as_array(self.rows) >= 0, picks >= 0)] = cells
        return result


@dataclasses.dataclass
class SparseFrame:
    """A sparse matrix with named rows and columns. It stands for a DataFrame, which is built only on request."""

    matrix: Matrix
    index: pd.Index
    columns: pd.Index
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self.matrix.shape

    def __len__(self) -> int:
        return len(self.index)


Frame = pd.DataFrame | SparseFrame


class BackedMatrix:
    """The matrix of a backed AnnData object. Indexing it by rows reads those rows from the file into a dense array."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._stored = data.X
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.dtype = np.dtype(self._stored.dtype)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        wanted = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        # HDF5 takes rows only in order and without repeats, and is much quicker with a slice.
        distinct, inverse = np.unique(wanted, return_inverse=True)
        if not len(distinct):
            return np.empty((0, *self.shape[1:]), self.dtype)
        is_contiguous = distinct[-1] - distinct[0] + 1 == len(distinct)
        return dense(self._opened()[slice(int(distinct[0]), int(distinct[-1]) + 1) if is_contiguous else distinct])[
            inverse
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values themselves, since an open file cannot be pickled."""
        stored = self._opened()
        return copy.copy, (stored.to_memory() if hasattr(stored, "to_memory") else stored[:],)

    def _opened(self) -> Any:
        if not getattr(self._stored, "group", self._stored):  # The file was closed, and AnnData opens it again.
            self._stored = self._data.X
        return self._stored


def as_table(name: Name, data: Any) -> Table:
    """Wrap one view as a `Table`, without copying its values.

    Args:
        name: the view's name, for messages.
        data: an array, nested lists, a sparse matrix, a DataFrame, a Series, an AnnData object, a `SparseFrame`, or any
            object with a `to_pandas` method.

    Raises:
        ValueError: if the view has no columns, duplicate column names, or values that are neither real nor text.
    """
    ids = columns = attrs = None
    values: Any
    shape: tuple[int, ...]
    if hasattr(data, "to_pandas") and not isinstance(data, pd.DataFrame | pd.Series):
        data = data.to_pandas()
    if isinstance(data, pd.Series):
        values = data.to_frame(0)
        shape = ()
        ids = data.index
        columns = pd.Index([data.name], dtype=object)
    elif isinstance(data, pd.DataFrame):
        values = data.copy(deep=False)
        shape = data.shape[1:]
        ids = data.index
        columns = data.columns
    elif isinstance(data, SparseFrame):
        values = data.matrix
        shape = data.shape[1:]
        ids = data.index
        columns = data.columns
        attrs = data.attrs
    elif _is_backed_by_rows(data):
        values = BackedMatrix(data)
        shape = values.shape[1:]
        ids = pd.Index(data.obs_names)
        columns = pd.Index(data.var_names)
    else:
        if hasattr(data, "obs_names") and hasattr(data, "var_names"):
            ids = pd.Index(data.obs_names)
            columns = pd.Index(data.var_names)
            data = data.X
            data = data.to_memory() if hasattr(data, "to_memory") else data
        values = _as_array(name, data)
        shape = (data if sparse.issparse(data) else values).shape[1:]
    matrix = _backing_matrix(values) if isinstance(values, pd.DataFrame) else values
    rows = range(values.shape[0])
    picks = np.arange(math.prod(shape))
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


def is_non_numeric(labels: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the objects that are neither missing nor convertible to a number."""
    parsed = pd.to_numeric(pd.Series(labels.ravel(), dtype=object), errors="coerce")
    return parsed.isna().to_numpy().reshape(labels.shape) & ~pd.isna(labels)


def _is_backed_by_rows(data: Any) -> bool:
    """Return whether `data` is a backed AnnData object whose file stores the matrix row by row.

    A CSC matrix does not qualify, because each of its rows is scattered over the whole file.
    """
    if getattr(data, "isbacked", False) is not True or not hasattr(data, "X") or data.is_view:
        return False
    return data.X is not None and getattr(data.X, "format", "csr") == "csr"


def _to_labels(cells: np.ndarray) -> np.ndarray:
    """Convert cells to plain Python objects, with None for a missing value."""
    return np.asarray(np.frompyfunc(_to_label, 1, 1)(np.where(pd.isna(cells), None, cells)))  # type: ignore[call-overload]


def _to_label(value: object) -> object:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    # NumPy turns a NaN among strings into "nan".
    return None if isinstance(value, str) and value.strip() in ("", "nan") else plain(value)


def _as_array(name: Name, data: Any) -> Any:
    """Convert anything but a DataFrame to an array or a CSR matrix. Masked entries become NaN."""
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


def _backing_matrix(frame: pd.DataFrame) -> Any:
    """Return the single numeric array behind a DataFrame, or None if it has none.

    Sparse columns with fill value 0 give a CSR matrix.
    """
    dtypes = set(frame.dtypes)
    if len(dtypes) != 1 or not len(frame):
        return None
    dtype = dtypes.pop()
    if dtype.kind not in "biuf":
        return None
    if isinstance(dtype, pd.SparseDtype):
        return frame.sparse.to_coo().tocsr() if dtype.fill_value == 0 else None
    if not isinstance(dtype, np.dtype):
        return None
    # The first row shares memory with the first column only if pandas holds all the columns in one array.
    is_one_array = np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0].to_numpy())
    return frame.to_numpy() if is_one_array else None
