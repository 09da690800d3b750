"""Reading some rows of an array, a mapped file or a CSR matrix, without touching the others.

Grouping rows by their pattern of flags.

One BLAS thread, for runs of many small factorisations.

NumPy, SciPy and XLA each keep a pool of threads that spin while they wait. Taking turns on matrices of a few hundred
rows, the pools get in each other's way: on two cores the default fit took over twice as long.
"""

import contextlib
import functools
import itertools
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  # Its BLAS must be loaded for the controller to find it.
from scipy import sparse
from threadpoolctl import ThreadpoolController

Rows = range | np.ndarray
"""Row numbers. A range takes no memory."""

_PIECE_CELLS, _LEAST_ROWS, _MOST_ROWS = 2**18, 64, 2**16


def choose(rows: Rows, key: Any) -> Rows:
    """`rows[key]`, for a slice, positions or a mask."""
    if isinstance(key, range):
        key = _as_slice(key)
    if isinstance(key, slice) or not isinstance(rows, range):
        return rows[key]
    key, n = np.asarray(key), len(rows)
    if key.dtype.kind == "b" and key.shape == (n,):
        key = np.flatnonzero(key)
    if key.ndim != 1 or (key.size and key.dtype.kind not in "iu"):
        raise IndexError(f"Choose rows by a slice, by positions or by a mask of all {n:,} of them.")
    key = key.astype(np.intp, copy=False)
    if key.size and not -n <= key.min() <= key.max() < n:
        raise IndexError(f"Row {key[(key < -n) | (key >= n)][0]} is out of bounds: there are {n:,} rows.")
    return rows.start + rows.step * np.where(key < 0, key + n, key)


def as_array(rows: Rows) -> np.ndarray:
    """The row numbers, written out."""
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def take(matrix: Any, rows: Rows) -> Any:
    """These rows, in the same kind of container. They may share its memory."""
    return matrix[_as_slice(rows) if isinstance(rows, range) else rows]


def dense(matrix: Any) -> np.ndarray:
    """A few rows as an array of their own type."""
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def pieces(rows: Rows, width: int) -> Iterator[Rows]:
    """The rows in runs small enough for several passes over one to stay in the processor's cache."""
    step = int(np.clip(_PIECE_CELLS // max(width, 1), _LEAST_ROWS, _MOST_ROWS))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def sparse_pieces(matrix: Any, rows: Rows) -> Iterator[Rows]:
    """The rows of a CSR matrix in runs with about equally many stored entries."""
    budget = max(_PIECE_CELLS, matrix.shape[1])
    for run in pieces(rows, 1):
        at = as_array(run)
        stored = np.cumsum(matrix.indptr[at + 1] - matrix.indptr[at], dtype=np.int64)
        edges = np.unique([0, *np.searchsorted(stored, np.arange(budget, stored[-1], budget)), len(run)]).tolist()
        yield from (run[start:stop] for start, stop in itertools.pairwise(edges))


def is_compact(matrix: Any) -> bool:
    """Whether this is sparse or lies in a mapped file, so that a dense copy in memory would defeat its purpose."""
    while isinstance(matrix, np.ndarray):
        matrix = matrix.base
    return sparse.issparse(matrix) or isinstance(matrix, mmap.mmap)


def _as_slice(rows: range) -> slice:
    return slice(rows.start, None if rows.stop < 0 else rows.stop, rows.step) if rows else slice(0, 0)


def group_by_mask(flags: np.ndarray) -> list[np.ndarray]:
    """The numbers of the equal rows of a boolean table, group by group, in order of first appearance."""
    if len(flags) and (flags == flags[0]).all():
        return [np.arange(len(flags))]
    groups: dict[bytes, list[int]] = {}
    for i, row in enumerate(np.packbits(flags, axis=1)):
        groups.setdefault(row.tobytes(), []).append(i)
    return [np.array(rows) for rows in groups.values()]


_controller = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context manager, or a decorator once called. It puts the previous limits back."""
    with _controller().limit(limits=1, user_api="blas"):
        yield
