"""Keep memory bounded: limits on the size of the data, and the chunks in which rows are processed."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

MAX_VIEWS = 1_000
MAX_COLUMNS = 2_000_000
MAX_CLASSES = 10_000

CHUNK_ROWS = 4096
CHUNK_CELLS = 2**24
_TARGET_CELLS = 2**21
_TARGET_MIN_ROWS = 1024
KEPT_CELLS = 2**23
"""Training data with at most this many values is encoded once and cached. Larger data is encoded batch by batch."""


class UnsuitableDataError(ValueError):
    """The data is valid, but this model cannot take it. A comparison notes this, and goes on with the other models."""


def memory_bytes() -> float:
    """Return the machine's memory in bytes, or the container's limit if that is lower, or infinity if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_memory(n_bytes: float, what: str, remedy: str, error: type[ValueError] = ValueError) -> None:
    """Raise `error` if `n_bytes` is more than half of the memory. The message opens with `what`, ends with `remedy`."""
    total = memory_bytes()
    if n_bytes > total / 2:
        raise error(
            f"{what} would take {n_bytes / 2**30:,.1f} GiB, more than half of this machine's {total / 2**30:,.1f} GiB"
            f" of memory. {remedy}"
        )


def check_training_size(n_views: int, n_columns: int) -> None:
    """Raise `ValueError` if training data has too many views or columns."""
    if n_views > MAX_VIEWS:
        raise ValueError(
            f"There are {n_views:,} views, and the limit is {MAX_VIEWS:,}. If they are the rows of one view, stack"
            " them into one array."
        )
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"There are {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}. Select fewer.")


def check_dense_size(model: object, n_rows: int, n_columns: int) -> None:
    """Raise `UnsuitableDataError` if the data is too large for a model that holds all its rows in memory."""
    what = f"{type(model).__name__} holds all its rows at once. {n_rows:,} rows by {n_columns:,} columns of float32"
    remedy = "Use fewer rows or columns, or an energy model such as MultiViewHarmonium, which reads batch by batch."
    check_memory(4 * n_rows * n_columns, what, remedy, UnsuitableDataError)


def chunks(n_rows: int, width: int, copies: int = 1) -> Iterator[slice]:
    """Split rows into consecutive slices of bounded memory.

    Args:
        n_rows: the number of rows.
        width: the number of values in a row.
        copies: how many copies of each row are worked on at once, such as the number of samples drawn for it.

    Returns:
        Slices that cover the rows. With one copy, the length of all but the last is a power of two, which inference can
        divide into its own chunks without padding.
    """
    width = max(width, 1)
    most = max(min(CHUNK_ROWS, max(_TARGET_CELLS // width, _TARGET_MIN_ROWS), CHUNK_CELLS // width), 1)
    step = max(2 ** (most.bit_length() - 1) // copies, 1)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


class Gathered:
    """Concatenates chunks along `axis` as they arrive, into `values`, an array of `length` that is allocated once."""

    values: np.ndarray

    def __init__(self, length: int, axis: int = 0) -> None:
        self._length = length
        self._axis = axis
        self._filled = 0

    def add(self, part: np.ndarray) -> None:
        """Append a chunk."""
        if not self._filled:
            shape = (*part.shape[: self._axis], self._length, *part.shape[self._axis + 1 :])
            check_memory(math.prod(shape) * part.itemsize, "The result", "Ask for fewer rows at a time.")
            self.values = np.empty(shape, part.dtype)
        self.values = self.values.astype(np.result_type(self.values, part), copy=False)
        start = self._filled
        self._filled = self._filled + part.shape[self._axis]
        self.values[(*[slice(None)] * self._axis, slice(start, self._filled))] = part


def gathered(parts: Iterable[np.ndarray], length: int) -> np.ndarray:
    """Concatenate chunks that have `length` rows in all, without holding them all in memory beside the result."""
    result = Gathered(length)
    for part in parts:
        result.add(part)
    return result.values
