"""What all file readers share: their options, their intermediate representations, and a few helpers."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from mvh.data.messages import fold, listing, suggest

TEXT = np.dtypes.StringDType()


@dataclass
class Reading:
    """The options for reading one view's file, and what the reader finds out along the way.

    The options `id`, `transpose`, `header`, `decimal`, `encoding` and `text` are those of `read_views`. When a file is
    read for a fitted model, `features`, `numbers` and `classes` describe the training columns. The reader fills in the
    rest.

    Attributes:
        view: the name of the view.
        features: the columns that the model expects. They are never taken for ids.
        numbers: those of `features` that held numbers in training.
        classes: the labels of the other `features`, keyed by `fold(name)`.
        numbered: whether the file has no column names, so that the columns are named by position.
        possible_ids: if rows are paired by position or by row number, the columns that might really be ids, each with
            its text in every row.
        row_numbers: for Parquet, the `RangeIndex` that pandas stored, if no column holds ids.
        integer_index: for Parquet, whether the ids are such row numbers, but stored as a column of integers.
        absent_id: the message to give if the file has ids of its own, but lacks the column that `id` names.
        parsed: a cache that all the views share, so that a file that holds several views is parsed once.
        notes: statements of how the file was read.
        cautions: notes on what was left out or assumed, each of which is also raised as a warning.
    """

    view: str
    id: str | bool | None = None
    transpose: bool = False
    header: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    text: Sequence[str] = ()

    features: Sequence[str] = ()
    numbers: Sequence[str] = ()
    classes: dict[str, set[str]] = field(default_factory=dict)

    numbered: bool = False
    possible_ids: dict[str, list[str]] = field(default_factory=dict)
    row_numbers: range | None = None
    integer_index: bool = False
    absent_id: str = ""
    parsed: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


@dataclass
class Grid:
    """The cells of a text file or a worksheet, before the table has been located among them.

    Attributes:
        cells: (rows, columns), the text of each cell with surrounding whitespace removed.
        lines: (rows,), each row's number in the file, counted from 1.
        lengths: (rows,), for a text file, the number of cells that each row had before it was padded.
        typed: (rows, columns), for a worksheet, whether each cell was stored as a number.
        separator: for a text file with several columns, the character between cells.
    """

    cells: np.ndarray
    lines: np.ndarray
    lengths: np.ndarray | None = None
    typed: np.ndarray | None = None
    separator: str | None = None


@dataclass
class RawTable:
    """Named columns with one sample in each row, before the ids and the column types have been determined.

    Attributes:
        names: the name of each column.
        columns: an array of text or of numbers for each column, of shape (samples,).
        locate: maps a sample's index to its location in the file, such as "row 7", for messages.
        id_reason: if the layout of the file makes the first column the ids, the reason why. Otherwise None.
        feature: what a feature is called in messages: "column", or "row" if the file was transposed.
        typed: for a worksheet, a mask for each column of the cells that were stored as numbers.
        separator: for a text file, the character between cells.
        literal: whether the format has its own missing value, so that text such as "NA" is an ordinary label.
    """

    names: list[str]
    columns: list[np.ndarray]
    locate: Callable[[int], str]
    id_reason: str | None = None
    feature: str = "column"
    typed: list[np.ndarray] | None = None
    separator: str | None = None
    literal: bool = False


def folded(names: Iterable[object]) -> set[str]:
    """Return a set of names in the form that `fold` gives them, for lookups that ignore spacing and case."""
    return {fold(name) for name in names}


def option(name: str, value: object) -> str:
    """Format an option in both its Python and its command-line spelling, as in "header=2 (--header 2)"."""
    word = str(value)
    quoted = word if word.replace("-", "").replace("_", "").isalnum() else f"'{word}'"
    return f"{name}={value!r} (--{name} {quoted})"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an `ImportError` that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This file format needs {module}: pip install 'mvh[{extra}]'") from error


def choose_part(parts: Sequence[str], wanted: str | None, reading: Reading, kind: str) -> str:
    """Choose which sheet, array or modality of a file to read.

    Args:
        parts: the names of the parts that the file has.
        wanted: the part that the user asked for. If None, the only part is chosen, or else the one named like the view.
        reading: the view's options.
        kind: what a part is called in messages, such as "sheet".
    """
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


def row_number(i: int) -> str:
    """Describe the location of sample `i` in a file that has no header row."""
    return f"row {i + 1}"
