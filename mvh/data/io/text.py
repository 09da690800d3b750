"""Read delimited text files: decompress and decode them, detect the separator, and split the lines into cells.

The `csv` module does the splitting, because `pandas.read_csv` silently pads short rows and renames repeated headers.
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

from mvh.data.capacity import check_text_size, text_limit
from mvh.data.io.cells import is_missing, is_number
from mvh.data.io.reading import TEXT, Grid, Reading, option

_CONTROL_CHARACTERS = re.compile(r"[\x01-\x08]|(?:\x00[^\x00]){3}")
_ACCENTED_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]+\w{0,20}")
_NAME_THE_ENCODING = f"name the encoding, as in {option('encoding', 'cp1251')}, or save the file as UTF-8."

_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\x1a\ufeff\u200b]")
_MARKDOWN_FENCE = re.compile(r"```\w*\s*")
_SEPARATORS = "\t;|,"
# Text that a spreadsheet would run as a formula. The writer escapes it with an apostrophe, which the reader removes.
FORMULA = re.compile(r"'*\s*[-=+@]")


def read_delimited(path: Path, reading: Reading) -> Grid:
    """Split a CSV, TSV or similar file into cells. A first line such as "sep=;" declares the separator."""
    text = read_text(path, reading)
    if not text.isascii() or any(letter in text for letter in "\x00\x1a\x1b"):
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    lines = ["\n" if _MARKDOWN_FENCE.fullmatch(line) else line for line in io.StringIO(text, newline=None)]
    escaped = "'" in text
    del text
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.I) if lines else None
    if declared:
        lines[0] = "\n"
    rows = []
    numbers = []
    with _unlimited_cell_length():
        separator = declared[1] if declared else _detect_separator(lines, path)
        for number, row in _numbered_rows(lines, separator):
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


def read_text(path: Path, reading: Reading) -> str:
    """Return the text of a file, which may be compressed. Falling back to Windows-1252 adds a warning to `reading`."""
    data = _decompress(path)
    return _decode(data, reading) if data else ""


def _decompress(path: Path) -> bytes:
    """Return a file's bytes, decompressed if need be, stopping once they exceed the size limit."""
    check_text_size(path.stat().st_size)
    # Given a stream with no name, xopen detects compression from the contents. The name can mislead, because
    # browsers decompress a download and leave ".gz" in its name.
    packed = io.BytesIO(path.read_bytes())
    data = bytearray()
    try:
        with xopen(packed, "rb", threads=0) as file:
            while len(data) <= text_limit() and (chunk := file.read(2**24)):
                data += chunk
    except Exception as error:  # Each compression format has its own errors.
        raise ValueError(f"it can't be unpacked, so it may be cut short or damaged ({error}).") from error
    check_text_size(len(data))
    return bytes(data)


def _decode(data: bytes, reading: Reading) -> str:
    """Decode bytes by their byte-order mark, else the user's encoding, else as Unicode or Windows-1252."""
    allowed = [_codec(reading.encoding)] if reading.encoding else [json.detect_encoding(data), "cp1252"]
    # Latin-1 decodes any bytes. Listing it last keeps the library from statistical detection, which misreads short
    # tables.
    decoded = UnicodeDammit(data, user_encodings=[*allowed, "latin-1"])
    text = decoded.unicode_markup or ""
    bom_encoding = decoded.detector.sniffed_encoding
    if bom_encoding:
        allowed = [_codec(bom_encoding)]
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
    """Return Python's canonical name for an encoding."""
    try:
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Usual ones are utf-8, cp1252 and shift_jis.") from None


def _row_after(text: str) -> int:
    return text.count("\n") + 1


def _detect_separator(lines: list[str], path: Path) -> str | None:
    """Choose the separator that leaves the fewest other separators inside cells, or None for a single column."""

    def score(separator: str | None) -> tuple[int, float, float]:
        rows = _first_rows(lines, separator)
        clean = [[not set(cell) & set(_SEPARATORS) or is_number(cell.strip()) for cell in row[:20]] for row in rows]
        cells = [cell.strip() for row in rows for cell in row[:20]] or [""]
        return sum(map(all, clean)), sum(map(is_number, cells)) / len(cells), sum(map(sum, clean)) / len(cells)

    candidates: list[str | None] = [s for s in _SEPARATORS if any(len(row) > 1 for row in _first_rows(lines, s))]
    filled = [line for line in lines[:100] if line.strip() and not line.startswith("#")]
    if not filled or not any(separator in filled[0] for separator in _SEPARATORS):
        below = [cell.strip() for row in _first_rows(lines, None)[1:] for cell in row]
        if all(is_number(cell) or is_missing(cell) for cell in below) and candidates == [","]:
            return None  # The file has one column, with decimal commas.
        rows = _first_rows(lines, " ")
        numeric = sum(len(row) > 1 and any(map(is_number, row)) for row in rows) > len(rows) / 3
        spaced = numeric and (".csv" not in path.name.lower() or max(map(len, rows)) > 3)
        candidates.append(" " if spaced else None)
    return max(candidates, key=score, default=None)


def _first_rows(lines: list[str], separator: str | None) -> list[list[str]]:
    """Split the first 60 non-blank lines leniently, to try out a separator."""
    start = (line[:4000] for line in lines if line.strip())
    try:
        return list(itertools.islice(_csv_reader(start, separator, strict=False), 60))
    except csv.Error:
        return []


def _numbered_rows(lines: list[str], separator: str | None) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells. A quoted cell may span several lines."""
    reader = _csv_reader(lines, separator, strict=True)
    number = 1
    try:
        for row in reader:
            yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"row {number} has a quotation mark that is not closed, or text after a closing one ({error}). Put a "
            'cell that has quotation marks within quotation marks, and double the inner ones: "5"" tall".'
        ) from None


@contextlib.contextmanager
def _unlimited_cell_length() -> Iterator[None]:
    """Lift the `csv` module's limit on the length of a cell. The limit is global, so it is restored afterwards."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _csv_reader(lines: Iterable[str], separator: str | None, *, strict: bool) -> Any:
    if separator == " ":
        lines = (re.sub("^# +", "#", line.strip()) for line in lines)  # NumPy starts a header with "# ".
    # NUL has been removed from the text, so as a delimiter it leaves each line as a single cell.
    return csv.reader(lines, delimiter=separator or "\0", skipinitialspace=True, strict=strict)
