"""Data that need not fit in memory: blocks whose rows are read on demand, and their one-pass column statistics."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from mvh._arrays import Matrix, Rows, as_array, dense, index_rows, row_chunks, sparse_row_chunks, take


class Stream:
    """A block of rows that are read on demand.

    `stream[rows]`, with a slice or integer positions, returns a new float32 array. Passing the stream itself to NumPy
    raises a `TypeError`, so that it is never loaded whole by accident.

    Args:
        read: maps row indices to a new float32 array of those rows. The indices are a range or an array, are within
            bounds, and may be empty.
        shape: (rows, *shape of one row).
        summarise: returns the `summary`, where there is a cheaper way to get it than reading every row.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self, read: Callable[[Rows], np.ndarray], shape: tuple[int, ...], summarise: Callable[[], Summary] | None = None
    ) -> None:
        self._read = read
        self.shape = tuple(shape)
        self._summarise = summarise

    @functools.cached_property
    def summary(self) -> Summary:
        """The column statistics, which are computed on first use."""
        return self._summarise() if self._summarise else summarise(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: slice | Rows) -> np.ndarray:
        return self._read(index_rows(range(len(self)), key))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("These rows are streamed, and may not fit in memory. Take some of them first: x[rows].")


def as_stream(x: Matrix, shape: tuple[int, ...] | None = None) -> Stream:
    """Wrap a matrix as a stream. Nothing is copied, except that other sparse formats are converted to CSR.

    Args:
        x: an array, a memory-mapped array or a sparse matrix, of any numeric dtype. A stream is returned as it is.
        shape: the shape to give each row. The default is the shape that it has.

    Examples:
        >>> stream = as_stream(np.arange(6).reshape(3, 2))
        >>> stream[1:].tolist()
        [[2.0, 3.0], [4.0, 5.0]]
        >>> stream.summary.mean.tolist()
        [2.0, 3.0]
    """
    if isinstance(x, Stream):
        return x
    x = x.tocsr() if sparse.issparse(x) else np.asarray(x)
    row_shape = x.shape[1:] if shape is None else shape

    def read(rows: Rows) -> np.ndarray:
        part = dense(take(x, rows))
        return part.astype(np.float32, order="C", copy=isinstance(rows, range)).reshape(len(rows), *row_shape)

    def reshaped_summary() -> Summary:
        stats = summarise(x)
        return Summary(stats.rows, *(a.reshape(row_shape) for a in stats.arrays()))

    return Stream(read, (x.shape[0], *row_shape), reshaped_summary)


def reordered(x: Matrix, order: np.ndarray) -> Stream:
    """Return `x[order]` as a stream, where `order` is a permutation of all the rows."""
    x = as_stream(x)
    return Stream(lambda rows: x[take(order, rows)], x.shape, lambda: x.summary)


def without(x: Matrix, held: np.ndarray) -> Stream:
    """Return `np.delete(x, held, axis=0)` as a stream. To save a pass, it keeps the summary of all the rows."""
    x = as_stream(x)
    held = np.unique(held).astype(np.intp)
    kept_before = held - np.arange(len(held))

    def read(rows: Rows) -> np.ndarray:
        indices = as_array(rows)
        return x[indices + np.searchsorted(kept_before, indices, side="right")]

    return Stream(read, (len(x) - len(held), *x.shape[1:]), lambda: x.summary)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Column statistics of the observed entries of some rows. Adding two summaries pools their rows.

    The mean is stored as its distance from the minimum, and the spread as a standard deviation rather than a variance,
    so that neither a large offset nor an extreme scale loses precision. Every array has the shape of one row.

    Attributes:
        rows: the number of rows.
        count: the number of observed entries.
        low: the minimum, or NaN if nothing was observed.
        high: the maximum, or NaN if nothing was observed.
        whole: whether every observed entry is an integer.
        excess: the mean minus the minimum.
        std: the standard deviation, with divisor `count`.
    """

    rows: int
    count: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    excess: np.ndarray
    std: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """The mean of each column, or 0 for a column that was never observed."""
        return np.where(self.count > 0, self.low + self.excess, 0.0)

    @property
    def has_missing(self) -> bool:
        """Whether any entry is missing."""
        return bool(np.any(self.count < self.rows))

    def arrays(self) -> tuple[np.ndarray, ...]:
        """Return every field except `rows`, in order."""
        return self.count, self.low, self.high, self.whole, self.excess, self.std

    def placed(self, where: np.ndarray, shape: tuple[int, ...]) -> Summary:
        """Scatter the columns to the flat indices `where` of a row of `shape`, whose other columns are unobserved."""
        arrays = empty_summary(math.prod(shape)).arrays()
        for target, part in zip(arrays, self.arrays(), strict=True):
            target[where] = part.ravel()
        return Summary(self.rows, *(x.reshape(shape) for x in arrays))

    def scaled(self, columns: np.ndarray, offset: np.ndarray, scale: np.ndarray) -> Summary:
        """Return the summary of `(x[:, columns] - offset) / scale`. The scales must be positive."""
        count, low, high, whole, excess, std = (x[columns] for x in self.arrays())
        whole = whole & (offset == 0) & (scale == 1)
        return Summary(
            self.rows, count, (low - offset) / scale, (high - offset) / scale, whole, excess / scale, std / scale
        )

    def __add__(self, other: Summary) -> Summary:
        count = self.count + other.count
        low = np.fmin(self.low, other.low)
        with np.errstate(invalid="ignore", over="ignore"):
            a, b = (np.where(s.count > 0, s.low - low + s.excess, 0.0) for s in (self, other))
            p = self.count / np.maximum(count, 1)
            q = other.count / np.maximum(count, 1)
            # The pooled variance is p s1² + q s2² + p q (a - b)². Its terms are rescaled so that no square overflows.
            parts = np.sqrt(p) * self.std, np.sqrt(q) * other.std, np.sqrt(p * q) * np.abs(a - b)
            largest = np.maximum(functools.reduce(np.maximum, parts), np.finfo(float).tiny)
            std = largest * np.sqrt(sum((part / largest) ** 2 for part in parts))
            high = np.fmax(self.high, other.high)
            whole = self.whole & other.whole
            return Summary(self.rows + other.rows, count, low, high, whole, p * a + q * b, std)


def summary(x: Matrix) -> Summary:
    """Return the column statistics of an array or a stream. A stream computes them only once."""
    return as_stream(x).summary


def summarise(matrix: Matrix, rows: Rows | None = None) -> Summary:
    """Compute column statistics in one pass, chunk by chunk. The implicit zeros of a sparse matrix are not visited.

    Args:
        matrix: (rows, *shape), an array, a stream or a CSR matrix, with NaN for a missing value.
        rows: the rows to include. The default is all of them.
    """
    rows = range(matrix.shape[0]) if rows is None else rows
    shape = matrix.shape[1:] or (1,)
    if sparse.issparse(matrix):
        return merge_summaries(
            (_summarise_sparse(take(matrix, chunk)) for chunk in sparse_row_chunks(matrix, rows)), shape
        )
    chunks = row_chunks(rows, math.prod(shape))
    return merge_summaries(
        (_summarise_dense(np.asarray(take(matrix, chunk)).reshape(len(chunk), *shape)) for chunk in chunks), shape
    )


def merge_summaries(parts: Iterable[Summary], shape: tuple[int, ...]) -> Summary:
    """Pool the summaries of disjoint sets of rows, each row having this shape."""
    return functools.reduce(Summary.__add__, parts, empty_summary(shape))


def empty_summary(shape: int | tuple[int, ...]) -> Summary:
    """Return the summary of zero rows of this shape."""
    low = np.full(shape, np.nan)
    high = np.full(shape, np.nan)
    return Summary(0, np.zeros(shape, int), low, high, np.ones(shape, bool), np.zeros(shape), np.zeros(shape))


def extremes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum and whether it holds only integers, ignoring NaN."""
    low, high = (np.asarray(f.reduce(x, axis=0), float) for f in (np.fmin, np.fmax))
    whole = (low == np.rint(low)) & (high == np.rint(high)) | np.isnan(low)
    if x.dtype.kind == "f" and whole.any():
        whole &= ~np.any(np.floor(x) < x, axis=0)
    return low, high, whole


def _summarise_dense(x: np.ndarray) -> Summary:
    """Summarise a chunk of dense rows of any numeric dtype."""
    low, high, whole = extremes(x)
    count = np.full(x.shape[1:], len(x))
    missing = np.isnan(x) if x.dtype.kind == "f" else None
    if missing is not None and missing.any():
        count = count - missing.sum(axis=0)
        x = np.where(missing, np.nan_to_num(low).astype(x.dtype), x)
    with np.errstate(invalid="ignore", over="ignore"):
        origin, span = _unit_interval(low, high)
        if whole.all() and not np.any((low < 0) | (high > 1)):  # Sums of 0 and 1 are exact in float32.
            total = squares = x.sum(axis=0, dtype=np.float32) - len(x) * origin
        else:
            z = np.subtract(x, origin, dtype=float, order="C")  # The rounding of a sum depends on the memory layout.
            z /= span
            total = z.sum(axis=0)
            squares = np.einsum("i...,i...->...", z, z)
        return Summary(len(x), count, low, high, whole, *_excess_and_std(count, total, squares, span))


def _summarise_sparse(x: Matrix) -> Summary:
    """Summarise a chunk of rows of a CSR matrix."""
    n, width = x.shape
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    values = x.data.astype(float)
    columns = x.indices.astype(np.intp)
    observed = ~np.isnan(values)
    zeros = n - np.bincount(columns, minlength=width)
    values = values[observed]
    columns = columns[observed]
    count = zeros + np.bincount(columns, minlength=width)
    low = np.where(zeros > 0, 0, np.inf)
    high = np.where(zeros > 0, 0, -np.inf)
    np.minimum.at(low, columns, values)
    np.maximum.at(high, columns, values)
    low[count == 0] = high[count == 0] = np.nan
    whole = np.bincount(columns[np.floor(values) < values], minlength=width) == 0
    with np.errstate(invalid="ignore", over="ignore"):
        origin, span = _unit_interval(low, high)
        z = (values - origin[columns]) / span[columns]
        zero = np.where(zeros > 0, -origin / span, 0)
        total, squares = (np.bincount(columns, z**k, width) + zeros * zero**k for k in (1, 2))
        return Summary(n, count, low, high, whole, *_excess_and_std(count, total, squares, span))


def _unit_interval(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and the scale that map each column into [0, 1]."""
    return np.where(np.isnan(low), 0.0, low), np.where(high > low, high - low, 1.0)


def _excess_and_std(
    count: np.ndarray, total: np.ndarray, squares: np.ndarray, span: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the mean minus the minimum, and the standard deviation, from sums of values mapped into [0, 1]."""
    mean = total / np.maximum(count, 1)
    second = squares / np.maximum(count, 1)
    return mean * span, np.sqrt(np.maximum(second - mean**2, 0)) * span
