"""Split CSV, TSV and the like into cells, whatever their encoding and separator.

The splitting is the `csv` module's: `pandas.read_csv` pads short rows and renames repeated headers without a word.
"""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import lzma
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mvh.data.cells import is_gap
from mvh.data.numerals import is_number
from mvh.data.reading import TEXT, Grid, Reading, check_text_size, option, text_limit

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\x1a\ufeff\u200b]")
_FENCE = re.compile(r"```\w*\s*")
_SEPARATORS = "\t;|,"
# Text that a spreadsheet would run as a formula. The writer puts one more apostrophe before it.
FORMULA = re.compile(r"'*\s*[-=+@]")


def read_delimited(path: Path, reading: Reading) -> Grid:
    """The cells of a text file, which may be compressed."""
    text = _decode(_unpack(path), reading)
    if not text.isascii() or any(letter in text for letter in "\x00\x1a\x1b"):
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    lines = ["\n" if _FENCE.fullmatch(line) else line for line in io.StringIO(text, newline=None)]
    escaped = "'" in text
    del text
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.I) if lines else None
    if declared:
        lines[0] = "\n"
    separator = declared[1] if declared else _separator(lines, path)
    rows, numbers = [], []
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


def _unpack(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.peek(8)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
        if opener is None:
            check_text_size(path.stat().st_size)
        source, data = opener(file) if opener else file, bytearray()
        try:
            while len(data) <= text_limit() and (chunk := source.read(2**24)):
                data += chunk
        except Exception as error:  # each kind of compression has its own errors
            raise ValueError(f"it can't be unpacked, so it may be cut short or damaged ({error}).") from error
    check_text_size(len(data))
    return bytes(data)


def _decode(data: bytes, reading: Reading) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), reading.encoding)
    start = data[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if encoding is None and abs(even - odd) > len(start) / 4:  # in UTF-16, every other byte of a digit is zero
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    if encoding is None and (start.startswith((b"PK\x03\x04", b"%PDF")) or re.search(rb"[\x01-\x08]", start)):
        raise ValueError("it isn't a text file. If it is a workbook or another format we read, correct its extension.")
    try:
        return data.decode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Usual ones are utf-8, cp1252 and shift_jis.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # Western words have an accent here and there. Other scripts give long runs of high bytes.
        if encoding or re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data):
            raise ValueError(
                f"row {line} isn't {encoding or 'UTF-8'} text. Name the encoding, as in "
                f"{option('encoding', 'cp1251')}, or save the file as UTF-8."
            ) from None
    reading.cautions.append("it isn't UTF-8, so it was read as Windows-1252. encoding= (--encoding) names another.")
    return data.decode("cp1252")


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
