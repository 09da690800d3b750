"""Limits on what a model takes, checked before any work, and the size of the chunks that rows are read in."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_VIEWS = 1_000
MAX_COLUMNS = 2_000_000
MAX_CLASSES = 10_000

CHUNK_ROWS = 4096
CHUNK_CELLS = 2**24


class UnsuitableDataError(ValueError):
    """The data is sound, but this model can't take it. A comparison notes that, and goes on with the other models."""


def memory_bytes() -> float:
    """This machine's memory, or its container's if that is less; infinite if the system won't say."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse something that would take more than half of the memory."""
    if n_bytes > (total := memory_bytes()) / 2:
        raise ValueError(
            f"{what} would take {n_bytes / 2**30:,.1f} GiB, more than half of this machine's {total / 2**30:,.1f} GiB"
            f" of memory. {remedy}"
        )


def check_training_size(n_rows: int, n_views: int, n_columns: int) -> None:
    """Refuse training data that is past a limit."""
    if n_views > MAX_VIEWS:
        raise ValueError(
            f"There are {n_views:,} views, and the limit is {MAX_VIEWS:,}. If they are the rows of one view, stack"
            " them into one array."
        )
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"There are {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}. Select fewer.")
    what = f"Training data of {n_rows:,} rows by {n_columns:,} columns, held as dense float32,"
    check_memory(4 * n_rows * n_columns, what, "Fit on fewer rows or columns.")


def chunks(n_rows: int, width: int, copies: int = 1) -> Iterator[slice]:
    """Slices that cover the rows, when each row has `width` values and is worked on `copies` times."""
    step = max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(width, 1)) // copies)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))
