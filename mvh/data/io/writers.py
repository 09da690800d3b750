"""Write tables atomically and with their ids, escaping text that a spreadsheet would run as a formula."""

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
_SHEET_ROWS = 1_048_576
_SHEET_COLUMNS = 16_384
_CELL_CHARACTERS = 32_767


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a DataFrame to a file, atomically.

    Args:
        frame: the table. Its index becomes the first column, unless it is a `RangeIndex`.
        path: the destination. Its extension must be one of `FORMATS`, and chooses the format.
    """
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


def check_table_path(path: str | os.PathLike[str]) -> str:
    """Return the format that a path's extension names, or raise before any work if `write_table` could not write it."""
    kind = next((kind for kind in FORMATS if os.fspath(path).lower().endswith(f".{kind}")), None)
    if kind is None:
        raise ValueError(f"Can't tell the format of {os.fspath(path)!r}. End its name in .{', .'.join(FORMATS)}.")
    if kind == "xlsx":
        require("openpyxl", "excel")
    if kind == "parquet":
        require("pyarrow", "parquet")
    check_writable(path)
    return kind


def write_text(frame: pd.DataFrame, file: TextIO, separator: str = ",") -> None:
    """Write a DataFrame to an open file as delimited text.

    Text that a spreadsheet would run as a formula is prefixed with an apostrophe, which our reader removes.
    """
    for row in _rows(frame):
        cells = [_escaped(cell) if isinstance(cell, str) else cell for cell in row]
        # A spreadsheet may split at a different separator and find a formula after it. Quoting prevents that.
        risky = any(isinstance(cell, str) and re.search(r"[,;\t|\r]", cell) for cell in cells)
        quoting: Any = csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter=separator, lineterminator="\n", quoting=quoting).writerow(cells)


def _escaped(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _rows(frame: pd.DataFrame) -> Iterator[list[Any]]:
    """Yield the header and then each row, with None for a missing value."""
    names = [str(name) for name in frame.columns]
    has_ids = not isinstance(frame.index, pd.RangeIndex)
    title = str(frame.index.name or "id")
    yield ["" if title in names else title, *names] if has_ids else names
    # Values stay NumPy scalars here, because a float32 that is widened to a Python float prints spurious digits.
    columns = [values.to_numpy() for _, values in frame.items()]
    for i, (label, missing) in enumerate(zip(frame.index, frame.isna().to_numpy(), strict=True)):
        row = [None if is_missing else _plain(column[i]) for column, is_missing in zip(columns, missing, strict=True)]
        yield [str(label), *row] if has_ids else row


def _plain(value: Any) -> Any:
    """Convert a NumPy scalar to a Python value. A float32 becomes the float with the same shortest decimal form."""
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
        if isinstance(value, float) and math.isinf(value):  # A sheet has no infinity, and would store an empty cell.
            value = str(value)
        if not isinstance(value, str):
            return value
        if len(value) > _CELL_CHARACTERS:
            raise ValueError(f"The text {value[:30]!r}... is too long for a sheet's cell. Write CSV or Parquet.")
        text = openpyxl.cell.WriteOnlyCell(sheet, openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        text.data_type = "s"
        text.quotePrefix = True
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
    path.write_bytes(archive.getvalue())
