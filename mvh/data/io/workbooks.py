"""Read the cells of an Excel worksheet.

This uses openpyxl directly, because `pandas.read_excel` turns error cells into missing values and drops the leading
zeros of ids.
"""

import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mvh.data.capacity import check_text_size
from mvh.data.io.cells import is_number
from mvh.data.io.reading import TEXT, Grid, Reading, choose_part, require


def read_workbook(path: Path, part: str | None, reading: Reading) -> Grid:
    """Read the sheet named `part` or, if that is None, the only visible sheet that holds a table.

    Where several do, the one that is named like the view is read.
    """
    with zipfile.ZipFile(path) as archive:
        check_text_size(sum(item.file_size for item in archive.infolist()))
    with _opened(path, values=True) as book:
        sheets = [sheet for sheet in book.worksheets if part or sheet.sheet_state == "visible"]
        tables = sheets if part else [s for s in sheets if s.title == reading.view or _holds_table(s)] or sheets
        name = choose_part([sheet.title for sheet in tables], part, reading, "sheet")
        if len(sheets) > 1 and not part:
            reading.notes.append(f"read the sheet {name!r}.")
        rows = [[_content(cell) for cell in row] for row in _rows(book[name])]
    for row in rows:
        while row and not row[-1][0]:
            row.pop()
    while rows and not rows[-1]:
        rows.pop()
    width = max(map(len, rows), default=0)
    check_text_size(len(rows) * width)
    cells = np.zeros((len(rows), width), dtype=TEXT)
    typed = np.zeros((len(rows), width), dtype=bool)
    for i, row in enumerate(rows):
        if row:
            cells[i, : len(row)], typed[i, : len(row)] = zip(*row, strict=True)
    _check_formulas_calculated(path, name)
    return Grid(cells, np.arange(1, len(rows) + 1), typed=typed)


@contextmanager
def _opened(path: Path, *, values: bool) -> Iterator[Any]:
    """Open a workbook read-only. With `values`, a formula's cell gives its stored result instead of the formula."""
    openpyxl = require("openpyxl", "excel")
    with warnings.catch_warnings(), path.open("rb") as file:
        # openpyxl warns about styles and extensions, which do not affect the values.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = openpyxl.load_workbook(file, read_only=True, data_only=values)
        try:
            yield book
        finally:
            book.close()


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    return sheet.iter_rows()


def _holds_table(sheet: Any) -> bool:
    """Return whether at least two of a sheet's first 100 rows have several cells, including a number."""
    rows = [[text for text, _ in map(_content, row) if text] for row in islice(_rows(sheet), 100)]
    return sum(len(row) > 1 and any(map(is_number, row)) for row in rows) > 1


def _content(cell: Any) -> tuple[str, bool]:
    """Return a cell's text and whether it is stored as a number. Leading zeros from its number format are kept."""
    value = cell.value
    if value is None:
        return "", False
    if isinstance(value, bool) or not isinstance(value, int | float):
        return unicodedata.normalize("NFC", str(value)).strip().removesuffix(" 00:00:00"), False
    text = repr(value).removesuffix(".0")
    if text.isdigit() and re.fullmatch("00+", cell.number_format or ""):
        text = text.zfill(len(cell.number_format))
    return text, True


def _check_formulas_calculated(path: Path, name: str) -> None:
    """Raise `ValueError` if a formula has no stored result, since it would be read as a missing value.

    This happens when a program wrote the workbook, and no spreadsheet has calculated it since.
    """
    with zipfile.ZipFile(path) as archive:
        sheets = [item for item in archive.namelist() if "worksheets/" in item]
        if not any(re.search(rb"<(\w+:)?f[ >]", archive.read(item)) for item in sheets):
            return
    with _opened(path, values=False) as formulas, _opened(path, values=True) as values:
        for row, results in zip(_rows(formulas[name]), _rows(values[name]), strict=True):
            for cell, result in zip(row, results, strict=True):
                if cell.data_type == "f" and result.value is None and result.data_type == "n":
                    raise ValueError(
                        f"cell {cell.coordinate} has a formula with no stored result. "
                        "Open the workbook in a spreadsheet program and save it again."
                    )
