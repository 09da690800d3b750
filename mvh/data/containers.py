"""One view, whatever holds it: an array, a sparse matrix, a DataFrame, a Series or an AnnData object."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mvh.data.messages import listing, plain

Name = str | int
"""A view's name, as the user gave it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A view read as rows of flat columns. Choosing rows or columns copies nothing and never changes `values`."""

    name: Name
    values: Any
    """An ndarray of any rank, a CSR matrix or a DataFrame."""
    shape: tuple[int, ...]
    """The shape of one row."""
    rows: np.ndarray
    """Where each row is in `values`; -1 if this view lacks it."""
    picks: np.ndarray
    """Where each flat column is in `values`; -1 if this view lacks it."""
    ids: pd.Index | None = None
    columns: pd.Index | None = None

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

    def take(self, rows: Any) -> "Table":
        """These rows, by position."""
        return dataclasses.replace(self, rows=self.rows[rows], ids=None if self.ids is None else self.ids[rows])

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
        cells = self._cells(positions, object)
        cells[pd.isna(cells)] = None
        return np.asarray(np.frompyfunc(_label, 1, 1)(cells))

    def numbers(self, positions: np.ndarray) -> np.ndarray:
        """These columns as float64, with NaN for a gap. Words and infinities are errors."""
        if isinstance(self.values, pd.DataFrame):
            kinds = np.array([dtype.kind in "biuf" for dtype in self.values.dtypes])
            numeric = kinds[self.picks[positions]]
        else:
            numeric = np.full(len(positions), self.values.dtype.kind in "biuf")
        if numeric.all():
            result = np.ascontiguousarray(self._cells(positions, np.float64))  # Sums depend on the layout.
        else:
            result = np.empty((len(self), len(positions)))
            result[:, numeric] = self._cells(positions[numeric], np.float64)
            result[:, ~numeric] = self._parsed(positions[~numeric])
        if np.isinf(result).any():
            row, column = np.argwhere(np.isinf(result))[0]
            raise ValueError(f"{self.where(row, positions[column])} is infinite. Use NaN for a missing value.")
        return result

    def container(self) -> Any:
        """These rows in the kind of container they came in; a DataFrame if they came with ids."""
        if self.ids is None:
            whole = np.array_equal(self.rows, np.arange(self.values.shape[0]))
            return self.values if whole else self.values[self.rows]
        if isinstance(self.values, pd.DataFrame):
            frame = self.values.reset_index(drop=True).reindex(self.rows).set_axis(self.ids)
            return frame if self.shape else frame.iloc[:, 0].rename(self.column(0))
        return pd.DataFrame(self._cells(np.arange(self.width), np.float64), index=self.ids, columns=self.columns)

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

    def _cells(self, positions: np.ndarray, dtype: type) -> np.ndarray:
        picks = self.picks[positions]
        rows, columns = self.rows[self.rows >= 0], picks[picks >= 0]
        if not len(rows) or not len(columns):
            return np.full((len(self), len(picks)), np.nan, dtype)
        if isinstance(self.values, pd.DataFrame):
            part = self.values.iloc[rows].iloc[:, columns]
            cells = (part.astype(object) if dtype is object else part.astype(np.float64)).to_numpy(copy=True)
        elif sparse.issparse(self.values):
            cells = self.values[rows][:, columns].toarray().astype(dtype)
        else:
            cells = self.values[rows].reshape(len(rows), -1)[:, columns].astype(dtype)
        if cells.shape == (len(self), len(picks)):
            return cells
        result: np.ndarray = np.full((len(self), len(picks)), np.nan, dtype)
        result[np.ix_(self.rows >= 0, picks >= 0)] = cells
        return result


def _label(value: object) -> object:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    # NumPy turns a NaN among strings into "nan".
    return None if isinstance(value, str) and value.strip() in ("", "nan") else plain(value)


def are_words(labels: np.ndarray) -> np.ndarray:
    """Which of these objects are neither gaps nor numbers."""
    parsed = pd.to_numeric(pd.Series(labels.ravel(), dtype=object), errors="coerce")
    return parsed.isna().to_numpy().reshape(labels.shape) & ~pd.isna(labels)


def as_table(name: Name, data: Any) -> Table:
    """Wrap one view."""
    ids = columns = None
    if hasattr(data, "to_pandas") and not isinstance(data, pd.DataFrame | pd.Series):
        data = data.to_pandas()
    if isinstance(data, pd.Series):
        values, shape, ids, columns = data.to_frame(0), (), data.index, pd.Index([data.name], dtype=object)
    elif isinstance(data, pd.DataFrame):
        values, shape, ids, columns = data, data.shape[1:], data.index, data.columns
    else:
        if hasattr(data, "obs_names") and hasattr(data, "var_names"):
            ids, columns, data = pd.Index(data.obs_names), pd.Index(data.var_names), data.X
            data = data.to_memory() if hasattr(data, "to_memory") else data
        values = _as_array(name, data)
        shape = values.shape[1:]
    table = Table(name, values, tuple(shape), np.arange(values.shape[0]), np.arange(math.prod(shape)), ids, columns)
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
        return data.toarray() if data.ndim == 1 else data.tocsr()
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
