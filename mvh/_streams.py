"""Blocks of rows that are read when they are asked for, so that data need not fit in memory."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from mvh._matrices import Rows, as_array, choose, dense, take
from mvh._summaries import Summary, summarise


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
