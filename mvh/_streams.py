"""Blocks of rows that are read when they are asked for, so that data need not fit in memory.

Each column's count, range and moments, from one pass over the rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from mvh._arrays import Rows, as_array, choose, dense, pieces, sparse_pieces, take


@dataclasses.dataclass(frozen=True)
class Summary:
    """Of the observed entries of some rows. Arrays have the shape of a row; `low` and `high` are NaN where it's empty.

    The mean is kept as its distance from `low`, and the spread as a deviation, so that neither a large offset nor an
    extreme scale loses digits.
    """

    rows: int
    count: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    """True where a column holds only whole numbers."""
    excess: np.ndarray
    std: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """0 for a column that was never observed."""
        return np.where(self.count > 0, self.low + self.excess, 0.0)

    @property
    def gaps(self) -> bool:
        """Whether any entry is missing."""
        return bool(np.any(self.count < self.rows))

    def arrays(self) -> tuple[np.ndarray, ...]:
        """Every field but `rows`."""
        return self.count, self.low, self.high, self.whole, self.excess, self.std

    def placed(self, where: np.ndarray, shape: tuple[int, ...]) -> "Summary":
        """The columns moved to these flat places in a row of this shape, whose other columns are empty."""
        arrays = empty(math.prod(shape)).arrays()
        for whole, part in zip(arrays, self.arrays(), strict=True):
            whole[where] = part.ravel()
        return Summary(self.rows, *(x.reshape(shape) for x in arrays))

    def scaled(self, columns: np.ndarray, offset: np.ndarray, scale: np.ndarray) -> "Summary":
        """The summary of `(x[:, columns] - offset) / scale`, for positive scales."""
        count, low, high, whole, excess, std = (x[columns] for x in self.arrays())
        whole = whole & (offset == 0) & (scale == 1)
        return Summary(
            self.rows, count, (low - offset) / scale, (high - offset) / scale, whole, excess / scale, std / scale
        )

    def __add__(self, other: "Summary") -> "Summary":
        count, low = self.count + other.count, np.fmin(self.low, other.low)
        with np.errstate(invalid="ignore", over="ignore"):
            a, b = (np.where(s.count > 0, s.low - low + s.excess, 0.0) for s in (self, other))
            p, q = self.count / np.maximum(count, 1), other.count / np.maximum(count, 1)
            parts = np.sqrt(p) * self.std, np.sqrt(q) * other.std, np.sqrt(p * q) * np.abs(a - b)
            unit = np.maximum(functools.reduce(np.maximum, parts), np.finfo(float).tiny)
            std = unit * np.sqrt(sum((part / unit) ** 2 for part in parts))
            high, whole = np.fmax(self.high, other.high), self.whole & other.whole
            return Summary(self.rows + other.rows, count, low, high, whole, p * a + q * b, std)


def empty(shape: int | tuple[int, ...]) -> Summary:
    """The summary of no rows."""
    low, high = np.full(shape, np.nan), np.full(shape, np.nan)
    return Summary(0, np.zeros(shape, int), low, high, np.ones(shape, bool), np.zeros(shape), np.zeros(shape))


def summarise(matrix: Any, rows: Rows | None = None) -> Summary:
    """Read an array, a stream or a CSR matrix once, in pieces. The zeros of a sparse matrix cost nothing."""
    rows, shape = range(matrix.shape[0]) if rows is None else rows, matrix.shape[1:] or (1,)
    if sparse.issparse(matrix):
        return merged((_of_sparse(take(matrix, run)) for run in sparse_pieces(matrix, rows)), shape)
    runs = pieces(rows, math.prod(shape))
    return merged((_of_dense(np.asarray(take(matrix, run)).reshape(len(run), *shape)) for run in runs), shape)


def merged(parts: Iterable[Summary], shape: tuple[int, ...]) -> Summary:
    """The summary of all the parts' rows."""
    return functools.reduce(Summary.__add__, parts, empty(shape))


def extremes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`low`, `high` and `whole` of a few rows."""
    low, high = (np.asarray(f.reduce(x, axis=0), float) for f in (np.fmin, np.fmax))
    whole = (low == np.rint(low)) & (high == np.rint(high)) | np.isnan(low)
    if x.dtype.kind == "f" and whole.any():
        whole &= ~np.any(np.floor(x) < x, axis=0)
    return low, high, whole


def _of_dense(x: np.ndarray) -> Summary:
    """The summary of a few rows of any numeric type."""
    (low, high, whole), count = extremes(x), np.full(x.shape[1:], len(x))
    gaps = np.isnan(x) if x.dtype.kind == "f" else None
    if gaps is not None and gaps.any():
        count, x = count - gaps.sum(axis=0), np.where(gaps, np.nan_to_num(low).astype(x.dtype), x)
    with np.errstate(invalid="ignore", over="ignore"):
        origin, span = _unit_interval(low, high)
        if whole.all() and not np.any((low < 0) | (high > 1)):  # Sums of 0 and 1 are exact in float32.
            total = squares = x.sum(axis=0, dtype=np.float32) - len(x) * origin
        else:
            z = np.subtract(x, origin, dtype=float, order="C")  # Sums depend on the layout.
            z /= span
            total, squares = z.sum(axis=0), np.einsum("i...,i...->...", z, z)
        return Summary(len(x), count, low, high, whole, *_moments(count, total, squares, span))


def _of_sparse(x: Any) -> Summary:
    n, width = x.shape
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    values, columns = x.data.astype(float), x.indices.astype(np.intp)
    seen, zeros = ~np.isnan(values), n - np.bincount(columns, minlength=width)
    values, columns = values[seen], columns[seen]
    count = zeros + np.bincount(columns, minlength=width)
    low, high = np.where(zeros > 0, 0, np.inf), np.where(zeros > 0, 0, -np.inf)
    np.minimum.at(low, columns, values)
    np.maximum.at(high, columns, values)
    low[count == 0] = high[count == 0] = np.nan
    whole = np.bincount(columns[np.floor(values) < values], minlength=width) == 0
    with np.errstate(invalid="ignore", over="ignore"):
        origin, span = _unit_interval(low, high)
        z, zero = (values - origin[columns]) / span[columns], np.where(zeros > 0, -origin / span, 0)
        total, squares = (np.bincount(columns, z**k, width) + zeros * zero**k for k in (1, 2))
        return Summary(n, count, low, high, whole, *_moments(count, total, squares, span))


def _unit_interval(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to subtract from each column and then divide it by, to bring it into [0, 1]."""
    return np.where(np.isnan(low), 0.0, low), np.where(high > low, high - low, 1.0)


def _moments(count: np.ndarray, total: np.ndarray, squares: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, ...]:
    mean, second = total / np.maximum(count, 1), squares / np.maximum(count, 1)
    return mean * span, np.sqrt(np.maximum(second - mean**2, 0)) * span


class Stream:
    """`stream[rows]`, with a slice or positions, is a new float32 array. NumPy functions refuse the stream itself.

    Args:
        read: row numbers, as a range or an array, within bounds and maybe none -> a new float32 array of those rows.
        shape: the number of rows, then the shape of one.
        summarise: gives the `summary`, if there is a cheaper way than reading every row.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self, read: Callable[[Rows], np.ndarray], shape: tuple[int, ...], summarise: Callable[[], Summary] | None = None
    ) -> None:
        self._read, self.shape, self._summarise = read, tuple(shape), summarise

    @functools.cached_property
    def summary(self) -> Summary:
        """Each column's count, range and moments."""
        return self._summarise() if self._summarise else summarise(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: slice | Rows) -> np.ndarray:
        return self._read(choose(range(len(self)), key))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("These rows are streamed, and may not fit in memory. Take some of them first: x[rows].")


def as_stream(x: Any, shape: tuple[int, ...] | None = None) -> Stream:
    """An array, a mapped file or a sparse matrix of any numeric type, with its rows reshaped if `shape` is given.

    Nothing is copied, except that other sparse formats are converted to CSR.
    """
    if isinstance(x, Stream):
        return x
    x = x.tocsr() if sparse.issparse(x) else np.asarray(x)
    row = x.shape[1:] if shape is None else shape

    def read(rows: Rows) -> np.ndarray:
        part = dense(take(x, rows))
        return part.astype(np.float32, order="C", copy=isinstance(rows, range)).reshape(len(rows), *row)

    def reshaped() -> Summary:
        found = summarise(x)
        return Summary(found.rows, *(a.reshape(row) for a in found.arrays()))

    return Stream(read, (x.shape[0], *row), reshaped)


def summary(x: Any) -> Summary:
    """A stream's summary, which is found only once, or an array's."""
    return as_stream(x).summary


def reordered(x: Any, order: np.ndarray) -> Stream:
    """`x[order]` as a stream, for a permutation of all the rows."""
    x = as_stream(x)
    return Stream(lambda rows: x[take(order, rows)], x.shape, lambda: x.summary)


def without(x: Any, held: np.ndarray) -> Stream:
    """`np.delete(x, held, axis=0)` as a stream. Its summary is still that of all the rows, which saves a pass."""
    x, held = as_stream(x), np.unique(held).astype(np.intp)
    kept_before = held - np.arange(len(held))

    def read(rows: Rows) -> np.ndarray:
        at = as_array(rows)
        return x[at + np.searchsorted(kept_before, at, side="right")]

    return Stream(read, (len(x) - len(held), *x.shape[1:]), lambda: x.summary)
