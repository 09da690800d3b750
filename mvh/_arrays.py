"""NumPy helpers that the whole library shares: selecting and grouping rows, and limiting BLAS threads.

Row selection works alike on arrays, memory-mapped files and CSR matrices, and reads only the rows that are selected.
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
"""Row indices, as an integer array or as a range, which takes no memory."""

Matrix = Any
"""An array, a memory-mapped array or a SciPy sparse matrix. SciPy ships no types for the last."""

_CHUNK_CELLS = 2**18
_MIN_CHUNK_ROWS = 64
_MAX_CHUNK_ROWS = 2**16


def index_rows(rows: Rows, key: Any) -> Rows:
    """Return `rows[key]` for a slice, integer positions or a boolean mask, without expanding a range into an array."""
    if isinstance(key, range):
        key = _as_slice(key)
    if isinstance(key, slice) or not isinstance(rows, range):
        return rows[key]
    key = np.asarray(key)
    n = len(rows)
    if key.dtype.kind == "b" and key.shape == (n,):
        key = np.flatnonzero(key)
    if key.ndim != 1 or (key.size and key.dtype.kind not in "iu"):
        raise IndexError(f"Choose rows by a slice, by positions or by a mask of all {n:,} of them.")
    key = key.astype(np.intp, copy=False)
    if key.size and not -n <= key.min() <= key.max() < n:
        raise IndexError(f"Row {key[(key < -n) | (key >= n)][0]} is out of bounds: there are {n:,} rows.")
    return rows.start + rows.step * np.where(key < 0, key + n, key)


def as_array(rows: Rows) -> np.ndarray:
    """Return row indices as an integer array."""
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def take(matrix: Matrix, rows: Rows) -> Matrix:
    """Return some rows of a matrix, in the same kind of container. The result may share the matrix's memory."""
    return matrix[_as_slice(rows) if isinstance(rows, range) else rows]


def dense(matrix: Matrix) -> np.ndarray:
    """Convert a matrix to a dense array of the same dtype."""
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def row_chunks(rows: Rows, width: int) -> Iterator[Rows]:
    """Split rows of `width` values into chunks small enough to stay in the CPU cache over several passes."""
    step = int(np.clip(_CHUNK_CELLS // max(width, 1), _MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS))
    return (rows[start : start + step] for start in range(0, len(rows), step))


def sparse_row_chunks(matrix: Matrix, rows: Rows) -> Iterator[Rows]:
    """Split rows of a CSR matrix into chunks with about equal numbers of stored entries."""
    budget = max(_CHUNK_CELLS, matrix.shape[1])
    for chunk in row_chunks(rows, 1):
        indices = as_array(chunk)
        stored = np.cumsum(matrix.indptr[indices + 1] - matrix.indptr[indices], dtype=np.int64)
        edges = np.unique([0, *np.searchsorted(stored, np.arange(budget, stored[-1], budget)), len(chunk)]).tolist()
        yield from (chunk[start:stop] for start, stop in itertools.pairwise(edges))


def is_compact(matrix: Matrix) -> bool:
    """Return whether a matrix is sparse or memory-mapped, in which case it should not be copied to a dense array."""
    while isinstance(matrix, np.ndarray):
        matrix = matrix.base
    return sparse.issparse(matrix) or isinstance(matrix, mmap.mmap)


def _as_slice(rows: range) -> slice:
    return slice(rows.start, None if rows.stop < 0 else rows.stop, rows.step) if rows else slice(0, 0)


def group_by_mask(flags: np.ndarray) -> list[np.ndarray]:
    """Group the rows of a boolean matrix that are equal, such as rows with the same pattern of missing values.

    Args:
        flags: (rows, columns), boolean.

    Returns:
        An array of row indices for each distinct row, in order of first appearance.
    """
    if len(flags) and (flags == flags[0]).all():
        return [np.arange(len(flags))]
    groups: dict[bytes, list[int]] = {}
    for i, row in enumerate(np.packbits(flags, axis=1)):
        groups.setdefault(row.tobytes(), []).append(i)
    return [np.array(rows) for rows in groups.values()]


_controller = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, within a `with` block or a function decorated with `@one_blas_thread()`.

    Use it around many small factorisations. NumPy, SciPy and XLA each keep a pool of threads that spin while they wait.
    When the three take turns on matrices of a few hundred rows, the pools compete for the cores: on two cores, the
    default fit took over twice as long.
    """
    with _controller().limit(limits=1, user_api="blas"):
        yield
