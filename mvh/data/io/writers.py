"""Write tables: atomically, with their ids, and with text that stays text."""

import contextlib
import csv
import gzip
import io
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from mvh.data.io.atomic import atomic_write, check_writable
from mvh.data.io.reading import require
from mvh.data.io.text import FORMULA

FORMATS = ("csv", "tsv", "txt", "csv.gz", "tsv.gz", "txt.gz", "xlsx", "parquet")
_SIGNED_NUMBER = re.compile(r"-\d+(\.\d+)?")
_SHEET_ROWS, _SHEET_COLUMNS = 1_048_576, 16_384
_CELL_CHARACTERS = 32_767


def check_table_path(path: str | os.PathLike[str]) -> str:
    """Refuse a path that `write_table` could not write, before any work is done. Returns its format."""
    kind = next((kind for kind in FORMATS if os.fspath(path).lower().endswith(f".{kind}")), None)
    if kind is None:
        raise ValueError(f"Can't tell the format of {os.fspath(path)!r}. End its name in .{', .'.join(FORMATS)}.")
    if kind == "xlsx":
        require("openpyxl", "excel")
    if kind == "parquet":
        require("pyarrow", "parquet")
    check_writable(path)
    return kind


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame` in the format that the extension names. Its ids, if it has any, are the first column."""
    kind = check_table_path(path)
    with atomic_write(path) as temporary:
        if kind == "parquet":
            frame.rename(columns=str).to_parquet(temporary)
        elif kind == "xlsx":
            _write_workbook(frame, temporary)
        else:
            opener: Any = gzip.open if kind.endswith(".gz") else open
            with opener(temporary, "wt", encoding="utf-8", newline="") as file:
                write_text(frame, file, "," if kind.startswith("csv") else "\t")


def write_text(frame: pd.DataFrame, file: TextIO, separator: str = ",") -> None:
    """Write delimited text. An apostrophe keeps a spreadsheet from running text as a formula; the reader drops it."""
    for row in _rows(frame):
        cells = [_escaped(cell) if isinstance(cell, str) else cell for cell in row]
        # A spreadsheet that splits at another separator must not find a formula after it either.
        risky = any(isinstance(cell, str) and re.search(r"[,;\t|\r]", cell) for cell in cells)
        quoting: Any = csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter=separator, lineterminator="\n", quoting=quoting).writerow(cells)


def _escaped(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _rows(frame: pd.DataFrame) -> Iterator[list[Any]]:
    """The header and then each row, with None for gaps."""
    names = [str(name) for name in frame.columns]
    keyed = not isinstance(frame.index, pd.RangeIndex)
    title = str(frame.index.name or "id")
    yield ["" if title in names else title, *names] if keyed else names
    # Rows of NumPy scalars, since a float32 widened to a Python float prints digits that mean nothing.
    columns = [values.to_numpy() for _, values in frame.items()]
    for i, (label, gaps) in enumerate(zip(frame.index, frame.isna().to_numpy(), strict=True)):
        row = [None if gap else _plain(column[i]) for column, gap in zip(columns, gaps, strict=True)]
        yield [str(label), *row] if keyed else row


def _plain(value: Any) -> Any:
    if isinstance(value, np.float32):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) >= _SHEET_ROWS or frame.shape[1] >= _SHEET_COLUMNS:
        raise ValueError(f"{len(frame):,} rows by {frame.shape[1]:,} columns don't fit a sheet. Write CSV or Parquet.")
    openpyxl = require("openpyxl", "excel")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("data")

    def cell(value: Any) -> Any:
        if isinstance(value, float) and math.isinf(value):  # A sheet has no such number, and would store a gap.
            value = str(value)
        if not isinstance(value, str):
            return value
        if len(value) > _CELL_CHARACTERS:
            raise ValueError(f"The text {value[:30]!r}... is too long for a sheet's cell. Write CSV or Parquet.")
        text = openpyxl.cell.WriteOnlyCell(sheet, openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        text.data_type, text.quotePrefix = "s", True
        return text

    # After a failure, whatever openpyxl left open would print a traceback of its own as it is collected.
    # So the sheet is always closed, and the archive is built in memory.
    try:
        for row in _rows(frame):
            sheet.append([cell(value) for value in row])
        sheet.close()
    except BaseException:
        with contextlib.suppress(Exception):
            sheet.close()
        raise
    archive = io.BytesIO()
    book.save(archive)
    path.write_bytes(archive.getbuffer())
