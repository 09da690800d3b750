"""The text of a file, which may be compressed. Libraries unpack and decode it.

Split CSV, TSV and the like into cells, whatever their separator.

The splitting is the `csv` module's: `pandas.read_csv` pads short rows and renames repeated headers without a word.
"""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from bs4.dammit import UnicodeDammit
from xopen import xopen

from mvh.data.io.cells import is_gap, is_number
from mvh.data.io.reading import TEXT, Grid, Reading, check_text_size, option, text_limit

_CONTROL_CHARACTERS = re.compile(r"[\x01-\x08]|(?:\x00[^\x00]){3}")
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]+\w{0,20}")
_NAME_THE_ENCODING = f"name the encoding, as in {option('encoding', 'cp1251')}, or save the file as UTF-8."


def read_text(path: Path, reading: Reading) -> str:
    """All the text of a file. A warning says so if it was taken to be Windows-1252."""
    data = _unpack(path)
    return _decode(data, reading) if data else ""


def _unpack(path: Path) -> bytes:
    check_text_size(path.stat().st_size)
    # A stream without a name is judged by its contents: browsers unpack a download and leave ".gz" in its name.
    packed = io.BytesIO(path.read_bytes())
    data = bytearray()
    try:
        with xopen(packed, "rb", threads=0) as file:
            while len(data) <= text_limit() and (chunk := file.read(2**24)):
                data += chunk
    except Exception as error:  # each kind of compression has its own errors
        raise ValueError(f"it can't be unpacked, so it may be cut short or damaged ({error}).") from error
    check_text_size(len(data))
    return bytes(data)


def _decode(data: bytes, reading: Reading) -> str:
    allowed = [_codec(reading.encoding)] if reading.encoding else [json.detect_encoding(data), "cp1252"]
    # Any bytes are Latin-1, so with it last the library never turns to statistics, which misread short tables.
    decoded = UnicodeDammit(data, user_encodings=[*allowed, "latin-1"])
    text = decoded.unicode_markup or ""
    marked = decoded.detector.sniffed_encoding
    if marked:
        allowed = [_codec(marked)]
    elif not reading.encoding and _CONTROL_CHARACTERS.search(text, 0, 4096):
        raise ValueError(
            "it isn't a text file. If it is a workbook or another format we read, correct its extension. "
            f"If it is text, name the encoding, as in {option('encoding', 'utf-16-le')}."
        )
    used = _codec(decoded.original_encoding or allowed[0])
    if used not in allowed:
        readable = data.decode(allowed[0], errors="replace").partition("\ufffd")[0]
        raise ValueError(f"row {_row_after(readable)} isn't {allowed[0].upper()} text. Either {_NAME_THE_ENCODING}")
    if used != allowed[0] and (word := _ACCENTED_WORD.search(text)):
        reading.cautions.append(
            f"it isn't UTF-8, so it was read as Windows-1252, which gives {word[0][:40]!r} in row"
            f" {_row_after(text[: word.start()])}. If that is wrong, {_NAME_THE_ENCODING}"
        )
    return text


def _codec(encoding: str) -> str:
    """Python's own name for an encoding."""
    try:
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Usual ones are utf-8, cp1252 and shift_jis.") from None


def _row_after(text: str) -> int:
    return text.count("\n") + 1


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
