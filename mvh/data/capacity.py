"""Limits on the size of tables and files, which are checked before the memory is allocated."""

import os

MAX_CELLS = 1_000_000_000
MAX_TEXT_BYTES = 2 * 1024**3
# Peak memory while a text file is read, as a multiple of its size.
MEMORY_PER_TEXT_BYTE = 8


def check_cells(rows: int, columns: int) -> None:
    """Raise `ValueError` if a table is too large to hold as a dense float64 array."""
    limit = min(MAX_CELLS, _physical_memory() // 8)
    if rows * columns > limit:
        raise ValueError(
            f"{rows:,} rows by {columns:,} columns is over the limit of {limit:,} cells on this machine. "
            "Keep fewer rows or features."
        )


def check_sparse_size(rows: int, columns: int, entries: int) -> None:
    """Raise `ValueError` if a sparse matrix's entries, row pointers and column names would not fit in memory."""
    if 16 * entries + 8 * rows + 128 * columns > _physical_memory():
        raise ValueError("the matrix is too large for this machine's memory. Keep fewer rows or features.")


def text_limit() -> int:
    """Return the largest number of bytes of text that one file may hold after decompression."""
    return min(MAX_TEXT_BYTES, _physical_memory() // MEMORY_PER_TEXT_BYTE)


def check_text_size(size: int) -> None:
    """Raise `ValueError` if `size` bytes of text are too many to parse."""
    if size > text_limit():
        raise ValueError(
            f"it holds more than {text_limit():,} bytes of text, the limit on this machine. "
            "Save it as Parquet or .npy, or keep fewer rows or features."
        )


def _physical_memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf
        return 2**62
