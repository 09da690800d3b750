"""Find where a table starts, and whether its first row is a header."""

import re
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from mvh.data.cells import is_gap
from mvh.data.messages import listing
from mvh.data.numerals import is_number, to_number
from mvh.data.reading import Grid, Reading, option
from mvh.data.row_ids import is_id_name

FEATURE_TITLES = ("gene", "feature", "variable")
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 100, 60


def find_top(grid: Grid, reading: Reading) -> tuple[int, bool]:
    """The position of the table's first row, and whether that row is a header."""
    if reading.header is not None:
        return (_stated_header(grid, reading.header), True) if reading.header else (0, False)
    top, has_header = _find_header(grid)
    if (above := grid.lines[:top][(grid.cells[:top] != "").any(axis=1)]).size:
        reading.cautions.append(f"skipped row {listing(above)} above the table.")
    if not has_header:
        reading.notes.append("there is no header, since the first row holds data.")
    return top, has_header


def _stated_header(grid: Grid, line: int) -> int:
    found = np.flatnonzero(grid.lines == line)
    if not found.size or not (grid.cells[found[0]] != "").any():
        raise ValueError(f"row {line} is empty, so it can't be the header. Rows count from 1.")
    return int(found[0])


def _sample(grid: Grid) -> tuple[np.ndarray, list[list[str]]]:
    """The first rows that aren't empty, and where they are."""
    filled = grid.cells != ""
    rows = np.flatnonzero(filled.any(axis=1))[:_SAMPLE_ROWS]
    columns = np.flatnonzero(filled[rows].any(axis=0))[:_SAMPLE_COLUMNS]
    return rows, grid.cells[np.ix_(rows, columns)].tolist()


def _kinds(rows: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are numbers, and which are words, among the columns that hold mostly numbers."""
    numbers = np.array([[is_number(cell) for cell in row] for row in rows])
    words = np.array([[not is_gap(cell) for cell in row] for row in rows]) & ~numbers
    numeric = numbers.any(axis=0) & (numbers[1:].sum(axis=0) >= words[len(rows) // 2 :].sum(axis=0))
    return numbers & numeric, words & numeric


def _first_data_row(rows: list[list[str]]) -> int | None:
    numbers, words = _kinds(rows)
    width = _usual_width(rows)
    for i, row in enumerate(rows):
        full = sum(map(bool, row)) > width / 2 or (i == 0 and not row[0])
        if numbers[i].sum() > words[i].sum() and full and not _is_comment(row):
            return i
    return None


def _usual_width(rows: list[list[str]]) -> int:
    """The most cells that a row fills, passing over a single overlong row."""
    counts = sorted(sum(map(bool, row)) for row in rows)
    return counts[-2] if len(counts) > 2 else counts[-1]


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not is_gap(row[0]) and not row[0][1:2].isalnum()


def _find_header(grid: Grid) -> tuple[int, bool]:
    """The header is the fullest row above the first row of numbers, or else that row if its numbers are names."""
    places, rows = _sample(grid)
    first, width = _first_data_row(rows), _usual_width(rows)
    longest = grid.lengths[places].max() if grid.lengths is not None else 0

    def fullness(i: int) -> float:
        count = len(set(rows[i]) - {""})
        short = grid.lengths is not None and grid.lengths[places[i]] == longest - 1 and longest <= _SAMPLE_COLUMNS
        corner = 1 if not rows[i][0] else (1 if count > 1 else 0.5) if short else 0  # R and pandas leave it out
        return min(count + corner, width) - _is_comment(rows[i]) / 4

    if first != 0:
        best = max(range(len(rows) if first is None else first), key=fullness)
        if first is None and rows[best][-1] and any(row[-1] == rows[best][-1] for row in rows[best + 1 :]):
            _ask(rows[best], grid.lines[places[best]])  # labels with no header: the name is one of the values
        nearly_full = max(fullness(best), sum(map(bool, rows[best]))) > width / 2
        if first is None or (nearly_full and not (_is_comment(rows[best]) and fullness(best) < width - 0.5)):
            return int(places[best]), True
    assert first is not None
    extra = np.zeros(0) if grid.lengths is None else grid.lengths[places[first + 1 :]] - grid.lengths[places[first]]
    short = extra.size > 0 and (extra == 1).all()
    return int(places[first]), bool(short or _numbers_are_names(rows[first:], grid.lines[places[first]]))


def _numbers_are_names(rows: list[list[str]], line: int) -> bool:
    """Whether a first row of numbers is a header (years, wavelengths, sample numbers) or the first sample."""
    numbers, words = _kinds(rows)
    cells = [cell for cell, number in zip(rows[0], numbers[0], strict=True) if number]
    values = np.array([_value(cell) for cell in cells])
    below = [_value(cell) for row, mask in zip(rows[1:], numbers[1:], strict=True) for cell in np.array(row)[mask]]
    labels = [row[0] for row in rows[1:]]
    labelled = len(set(labels)) == len(labels) and all(label.isdigit() or not is_number(label) for label in labels)
    if is_id_name(rows[0][0]) or rows[0][0].lower() in FEATURE_TITLES or (not rows[0][0] and labelled):
        return True
    if words[0].any():  # a name among numbered columns, or a stray word in the first sample
        return True if words[0][0] and all(cell.isdigit() for cell in cells) else _ask(rows[0], line)
    if len(set(cells)) < len(cells) or not all(cell.isdigit() for cell in cells):
        if not could_name_columns(rows):
            return False
    elif (values.tolist() == list(range(len(values))) and (len(values) > 2 or any(value % 1 for value in below))) or (
        len(values) > 2 and np.mean([value % 1 != 0 for value in below] or [False]) > 0.9
    ):
        return True
    _ask(rows[0], line)


def could_name_columns(rows: list[list[str]]) -> bool:
    """Whether a first row of numbers, such as doses or times, stands apart from the rows below it."""
    numbers, _ = _kinds(rows)
    texts = [[row[j] for row in rows] for j in np.flatnonzero(~numbers.any(axis=0))]
    among_labels = any(column[0] in column[1:] and not is_gap(column[0]) for column in texts)
    if not among_labels and any(map(_is_title, texts)):
        return True
    values = np.where(numbers, [[_value(cell) for cell in row] for row in rows], np.nan)[:, numbers[0]]
    first = values[0]
    below = values[1:][numbers[1:, numbers[0]].all(axis=1)]
    if len(first) < 2 or not _is_ordered(first):
        return False
    if len(first) >= 8:
        return True
    if _is_scale(first) and sum(map(_is_scale, below)) < len(below) / 2:
        return True
    if len(first) >= 5 and sum(map(_is_ordered, below)) < len(below) / 2:
        return True
    if len(below) < 4:
        return False
    return bool((np.abs(first - np.median(below, axis=0)) > 3 * np.ptp(below, axis=0)).any())


def _is_title(column: Sequence[str]) -> bool:
    """Whether the first cell of a column of text is unlike the others, as "cell line" is above "L1" and "L2"."""
    first = column[0]
    others = [cell for cell in column[1:] if not is_gap(cell)]
    if is_gap(first) or len(others) < 2:
        return False
    if len(set(others)) <= len(others) / 2:  # classes, of which the first cell is none
        return True
    forms = {_form(cell) for cell in others}
    return _form(first) not in forms and len(forms) <= max(1, len(others) / 4)


def _form(label: str) -> str:
    """A label's pattern: each run of letters is an "a", and each run of digits a "0"."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", label))


def _is_ordered(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _is_scale(values: np.ndarray) -> bool:
    """Whether ordered values go by equal steps, or by about equal factors as dilutions do, apart from a zero."""
    steps = np.diff(values)
    if len(steps) > 1 and np.allclose(steps, steps[0], rtol=1e-6, atol=0):
        return True
    factors = np.diff(np.log(values[values > 0]))
    return len(factors) > 1 and bool(abs(factors[0]) > 0.6) and np.allclose(factors, factors[0], rtol=0.1, atol=0)


def _ask(row: list[str], line: int) -> NoReturn:
    raise ValueError(
        f"row {line} ({listing(row, 4)}) could be a header or data. "
        f"Pass {option('header', int(line))} if it names the columns, or {option('header', 0)} if nothing does."
    )


def _value(cell: str) -> float:
    value = to_number(cell, ".") or to_number(cell, ",") or 0.0
    return value if np.isfinite(value) else 0.5
