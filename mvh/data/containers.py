"""One view, whatever holds it, read a few rows at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mvh._matrices import Rows, as_array, choose, dense, pieces, take
from mvh.data.messages import plain
from mvh.data.reading import check_cells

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
