"""One view, whatever holds it, read a few rows at a time.

Read the rows of a backed AnnData object from its file as they are needed.

From whatever holds a view to a `Table`, without copying its values.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mvh._arrays import Rows, as_array, choose, dense, pieces, take
from mvh.data.io.reading import check_cells
from mvh.data.messages import listing, plain


def is_backed_by_rows(data: Any) -> bool:
    """Whether this is AnnData whose matrix lies in a file row by row. A row of a CSC matrix is all over the file."""
    if getattr(data, "isbacked", False) is not True or not hasattr(data, "X") or data.is_view:
        return False
    return data.X is not None and getattr(data.X, "format", "csr") == "csr"


class BackedMatrix:
    """The matrix of a backed AnnData object. Indexing it by rows gives them as an array."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._stored = data.X
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.dtype = np.dtype(self._stored.dtype)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        wanted = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        # HDF5 takes rows only in order and without repeats, and is much quicker with a slice.
        distinct, places = np.unique(wanted, return_inverse=True)
        if not len(distinct):
            return np.empty((0, *self.shape[1:]), self.dtype)
        is_run = distinct[-1] - distinct[0] + 1 == len(distinct)
        return dense(self._opened()[slice(int(distinct[0]), int(distinct[-1]) + 1) if is_run else distinct])[places]

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file can't be pickled, so a pickle holds the values."""
        stored = self._opened()
        return copy.copy, (stored.to_memory() if hasattr(stored, "to_memory") else stored[:],)

    def _opened(self) -> Any:
        if not getattr(self._stored, "group", self._stored):  # The file was closed, and AnnData opens it again.
            self._stored = self._data.X
        return self._stored


Name = str | int
"""A view's name, as the user gave it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A view read as rows of flat columns. Choosing rows or columns copies nothing and never changes `values`."""

    name: Name
    values: Any
    """An ndarray of any rank, a CSR matrix, a `BackedMatrix` or a DataFrame."""
    matrix: Any
    """The same cells as one array or matrix; None for a DataFrame that keeps them in several."""
    shape: tuple[int, ...]
    """The shape of one row."""
    rows: Rows
    """Where each row is in `values`; -1 if this view lacks it."""
    picks: np.ndarray
    """Where each flat column is in `values`; -1 if this view lacks it."""
    ids: pd.Index | None = None
    columns: pd.Index | None = None
    attrs: dict[str, Any] | None = None
    """Those of the DataFrame that a sparse file stands for."""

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
        """Whether the view is a DataFrame or a file, whose columns may be of different kinds."""
        return isinstance(self.values, pd.DataFrame) or self.attrs is not None

    @property
    def is_numeric(self) -> bool:
        """Whether there is a `matrix`, and it holds numbers."""
        return self.matrix is not None and self.matrix.dtype.kind in "biuf"

    def take(self, rows: Any) -> "Table":
        """These rows: a slice, positions or a mask."""
        at = choose(range(len(self)), rows)
        if self.ids is None:
            return dataclasses.replace(self, rows=choose(self.rows, at))
        ids = take(self.ids, at) if isinstance(at, range) else self.ids.take(at)
        return dataclasses.replace(self, rows=choose(self.rows, at), ids=ids)

    def present_rows(self) -> Rows:
        """`rows`, less those that this view lacks."""
        return self.rows if isinstance(self.rows, range) else self.rows[self.rows >= 0]

    def column(self, position: int | np.integer) -> object:
        """A flat column's name, or else its index in the row."""
        if self.columns is not None:
            return plain(self.columns[position])
        return tuple(map(int, np.unravel_index(position, self.shape))) if len(self.shape) > 1 else int(position)

    def where(self, row: int, position: int) -> str:
        """A cell's address, for the start of an error message."""
        label = self.rows[row] if self.ids is None else self.ids[row]
        column = f", column {self.column(position)!r}" if self.shape else ""
        return f"View {self.name!r}, row {plain(label)!r}{column}"

    def labels(self, positions: np.ndarray) -> np.ndarray:
        """These columns as Python objects, with None for a gap."""
        return _labels(self._cells(positions, object))

    def factorized(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`labels` far more quickly: for each of these columns, `(codes, distinct)` to give `distinct[codes]`."""
        exact = self.is_numeric and len(self.present_rows()) == len(self) and np.all(self.picks[positions] >= 0)
        for position, column in zip(positions, self._cells(positions, None if exact else object).T, strict=True):
            try:
                codes, distinct = pd.factorize(column.astype(column.dtype.newbyteorder("=")))
            except TypeError as error:
                raise ValueError(
                    f"Column {self.column(position)!r} of view {self.name!r} holds collections. Give each cell one"
                    " number or one label."
                ) from error
            yield codes, np.append(_labels(distinct.astype(object)), np.array([None]))

    def numbers(self, positions: np.ndarray) -> np.ndarray:
        """These columns as float64, with NaN for a gap. Words and infinities are errors."""
        result = np.array(self.raw_numbers(positions), np.float64, order="C")  # Sums depend on the layout.
        if np.isinf(result).any():
            row, column = np.argwhere(np.isinf(result))[0]
            raise ValueError(f"{self.where(row, positions[column])} is infinite. Use NaN for a missing value.")
        return result

    def raw_numbers(self, positions: np.ndarray) -> np.ndarray:
        """`numbers` in their own type if they can be, unchecked for infinities. They may share the caller's memory."""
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
        """A mask of the rows that hold no value."""
        blank, dtype = np.empty(len(self), bool), None if self.is_numeric else object
        for rows in pieces(range(len(self)), self.width):
            take(blank, rows)[:] = pd.isna(self.take(rows)._cells(np.arange(self.width), dtype)).all(axis=1)
        return blank

    def container(self) -> Any:
        """These rows in the kind of container they came in; a DataFrame if they came with ids."""
        if self.ids is None:
            whole = isinstance(self.rows, range) and self.rows == range(self.values.shape[0])
            values = self.values if whole else take(self.values, self.rows)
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
        labels = self.labels(positions)
        if (words := are_words(labels)).any():
            row, column = np.argwhere(words)[0]
            raise ValueError(
                f"{self.where(row, positions[column])} holds {labels[row, column]!r} among numbers. Correct it, or use"
                " NaN if it is missing. If the column holds classes, fit with it as a pandas category, or with"
                f" families={{{self.name!r}: 'categorical'}}."
            )
        return labels.astype(np.float64)

    def _cells(self, positions: np.ndarray, dtype: type | None) -> np.ndarray:
        """With no `dtype`, a matrix's cells keep their own, unless some are absent and need a NaN."""
        picks, rows = self.picks[positions], self.present_rows()
        columns = picks[picks >= 0]
        if not len(rows) or not len(columns):
            return np.full((len(self), len(picks)), np.nan, dtype)
        if self.matrix is None:
            kind = object if dtype is object else np.float64
            if 8 * len(columns) < self.values.shape[1]:  # Each alone is a view; several at once would be copied whole.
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


def _labels(cells: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(_label, 1, 1)(np.where(pd.isna(cells), None, cells)))  # type: ignore[call-overload]


def _label(value: object) -> object:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    # NumPy turns a NaN among strings into "nan".
    return None if isinstance(value, str) and value.strip() in ("", "nan") else plain(value)


def are_words(labels: np.ndarray) -> np.ndarray:
    """Which of these objects are neither gaps nor numbers."""
    parsed = pd.to_numeric(pd.Series(labels.ravel(), dtype=object), errors="coerce")
    return parsed.isna().to_numpy().reshape(labels.shape) & ~pd.isna(labels)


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
