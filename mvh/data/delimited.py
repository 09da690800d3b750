"""Split CSV, TSV and the like into cells, whatever their separator.

The splitting is the `csv` module's: `pandas.read_csv` pads short rows and renames repeated headers without a word.
"""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mvh.data.cells import is_gap
from mvh.data.numerals import is_number
from mvh.data.reading import TEXT, Grid, Reading, check_text_size
from mvh.data.text_files import read_text

_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\x1a\ufeff\u200b]")
_FENCE = re.compile(r"```\w*\s*")
_SEPARATORS = "\t;|,"
# Text that a spreadsheet would run as a formula. The writer puts one more apostrophe before it.
FORMULA = re.compile(r"'*\s*[-=+@]")


def read_delimited(path: Path, reading: Reading) -> Grid:
    """The cells of a text file, which may be compressed."""
    text = read_text(path, reading)
    if not text.isascii() or any(letter in text for letter in "\x00\x1a\x1b"):
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    lines = ["\n" if _FENCE.fullmatch(line) else line for line in io.StringIO(text, newline=None)]
    escaped = "'" in text
    del text
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.I) if lines else None
    if declared:
        lines[0] = "\n"
    rows, numbers = [], []
    with _cells_of_any_length():
        separator = declared[1] if declared else _separator(lines, path)
        for number, row in _rows(lines, separator):
            if escaped:
                row = [cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell for cell in row]
            rows.append(np.strings.strip(np.array(row, dtype=TEXT)))
            numbers.append(number)
    lengths = np.array([len(row) for row in rows], dtype=int)
    check_text_size(len(rows) * int(lengths.max(initial=0)))
    cells = np.zeros((len(rows), lengths.max(initial=0)), dtype=TEXT)
    for i, values in enumerate(rows):
        cells[i, : len(values)] = values
    return Grid(cells, np.array(numbers), lengths=lengths, separator=separator)


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """Lift the `csv` module's limit on a cell's length. The whole program shares it, so it is put back."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _split(lines: Iterable[str], separator: str | None, *, strict: bool) -> Any:
    if separator == " ":
        lines = (re.sub("^# +", "#", line.strip()) for line in lines)  # NumPy starts a header with "# "
    # NUL was removed from the text, so it splits nothing.
    return csv.reader(lines, delimiter=separator or "\0", skipinitialspace=True, strict=strict)


def _rows(lines: list[str], separator: str | None) -> Iterator[tuple[int, list[str]]]:
    reader, number = _split(lines, separator, strict=True), 1
    try:
        for row in reader:
            yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"row {number} has a quotation mark that is not closed, or text after a closing one ({error}). Put a "
            'cell that has quotation marks within quotation marks, and double the inner ones: "5"" tall".'
        ) from None


def _sample(lines: list[str], separator: str | None) -> list[list[str]]:
    start = (line[:4000] for line in lines if line.strip())
    try:
        return list(itertools.islice(_split(start, separator, strict=False), 60))
    except csv.Error:
        return []


def _separator(lines: list[str], path: Path) -> str | None:
    """The separator that leaves the fewest others inside cells. None for a single column."""

    def cleanness(separator: str | None) -> tuple[int, float, float]:
        rows = _sample(lines, separator)
        clean = [[not set(cell) & set(_SEPARATORS) or is_number(cell.strip()) for cell in row[:20]] for row in rows]
        cells = [cell.strip() for row in rows for cell in row[:20]] or [""]
        return sum(map(all, clean)), sum(map(is_number, cells)) / len(cells), sum(map(sum, clean)) / len(cells)

    candidates: list[str | None] = [s for s in _SEPARATORS if any(len(row) > 1 for row in _sample(lines, s))]
    filled = [line for line in lines[:100] if line.strip() and not line.startswith("#")]
    if not filled or not any(separator in filled[0] for separator in _SEPARATORS):
        below = [cell.strip() for row in _sample(lines, None)[1:] for cell in row]
        if all(is_number(cell) or is_gap(cell) for cell in below) and candidates == [","]:
            return None  # one column, with decimal commas
        rows = _sample(lines, " ")
        numeric = sum(len(row) > 1 and any(map(is_number, row)) for row in rows) > len(rows) / 3
        spaced = numeric and (".csv" not in path.name.lower() or max(map(len, rows)) > 3)
        candidates.append(" " if spaced else None)
    return max(candidates, key=cleanness, default=None)
