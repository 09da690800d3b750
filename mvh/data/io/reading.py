"""What all file readers share: their options, limits and intermediate forms."""

import importlib
import os
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from mvh.data.messages import listing, suggest

TEXT = np.dtypes.StringDType()
MAX_CELLS = 1_000_000_000
MAX_TEXT_BYTES = 2 * 1024**3
# Peak memory while a text file is read, as a multiple of its size.
MEMORY_PER_TEXT_BYTE = 8


@dataclass
class Reading:
    """How to read one view's file (see `read_views`), and what came up on the way."""

    view: str
    id: str | bool | None = None
    transpose: bool = False
    header: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    text: Sequence[str] = ()
    # Columns that a fitted model expects: they are never taken for ids.
    features: Sequence[str] = ()
    numbers: Sequence[str] = ()  # those of them that held numbers in training
    classes: dict[str, set[str]] = field(default_factory=dict)  # the others' labels, by folded name
    numbered: bool = False  # whether the file names no columns, so that their positions stand in
    # Where rows go by position or by row number: columns that might be ids, with their text in each row.
    possible_ids: dict[str, list[str]] = field(default_factory=dict)
    # Parquet: the row numbers that pandas stored, if no column holds ids.
    row_numbers: range | None = None
    integer_index: bool = False  # Parquet: whether its ids are such row numbers, stored one by one
    # What to say if the file has ids of its own, but not the column that `id` names.
    absent_id: str = ""
    # Files that hold several views, shared between those views' readings so that each is parsed once.
    parsed: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


@dataclass
class Grid:
    """The cells of a text file or sheet, as trimmed text."""

    cells: np.ndarray
    lines: np.ndarray  # each row's number in the file, from 1
    lengths: np.ndarray | None = None  # text files: how many cells each row had before it was padded
    typed: np.ndarray | None = None  # workbooks: which cells were stored as numbers
    separator: str | None = None


@dataclass
class RawTable:
    """Named columns of text or numbers, a sample a row, before ids and types are settled."""

    names: list[str]
    columns: list[np.ndarray]
    place: Callable[[int], str]  # where a sample is in the file: "row 7"
    keyed: str | None = None  # why the layout itself makes the first column the ids
    feature: str = "column"  # what a feature is in the file: "row" if it was transposed
    typed: list[np.ndarray] | None = None
    separator: str | None = None
    literal: bool = False  # whether the format has a missing value of its own, so that no word stands for one


def fold(name: object) -> str:
    """A name without its spaces and letter case."""
    return "".join(unicodedata.normalize("NFC", str(name)).split()).casefold()


def option(name: str, value: object) -> str:
    """An option as it is written in Python and on the command line."""
    word = str(value)
    quoted = word if word.replace("-", "").replace("_", "").isalnum() else f"'{word}'"
    return f"{name}={value!r} (--{name} {quoted})"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This file format needs {module}: pip install 'mvh[{extra}]'") from error


def choose_part(parts: Sequence[str], wanted: str | None, reading: Reading, kind: str) -> str:
    """The sheet, array or modality to read: the one asked for, the only one, or the one named like the view."""
    if wanted is not None:
        if wanted not in parts:
            raise ValueError(f"there is no {kind} {wanted!r}, only {listing(parts, 20)}.{suggest(wanted, parts)}")
        return wanted
    if not parts:
        raise ValueError(f"there is no {kind} with data in it.")
    if len(parts) == 1:
        return parts[0]
    if reading.view in parts:
        return reading.view
    raise ValueError(f"which {kind}? It has {listing(parts, 20)}. Add one to the path after a colon: FILE:{parts[0]}")


def check_cells(rows: int, columns: int) -> None:
    """Refuse a table that is too large to hold as dense numbers."""
    limit = min(MAX_CELLS, _memory() // 8)
    if rows * columns > limit:
        raise ValueError(
            f"{rows:,} rows by {columns:,} columns is over the limit of {limit:,} cells on this machine. "
            "Keep fewer rows or features."
        )


def check_sparse_size(rows: int, columns: int, entries: int) -> None:
    """Refuse a sparse matrix whose stored entries, row pointers and column names wouldn't fit in memory."""
    if 16 * entries + 8 * rows + 128 * columns > _memory():
        raise ValueError("the matrix is too large for this machine's memory. Keep fewer rows or features.")


def text_limit() -> int:
    """The most bytes of text that one file may hold, once unpacked."""
    return min(MAX_TEXT_BYTES, _memory() // MEMORY_PER_TEXT_BYTE)


def check_text_size(size: int) -> None:
    """Refuse a text file or workbook that is too large to parse."""
    if size > text_limit():
        raise ValueError(
            f"it holds more than {text_limit():,} bytes of text, the limit on this machine. "
            "Save it as Parquet or .npy, or keep fewer rows or features."
        )


def _memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf
        return 2**62
