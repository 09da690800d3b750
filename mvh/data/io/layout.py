"""Locate the table in a grid of cells: its header, its data rows, and the titles and footnotes around it.

A first row of numbers may be data, or a header of years, doses or wavelengths. Heuristics settle the clear cases, and
the others raise an error that asks for `header=`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from mvh.data.io.cells import is_missing, is_number, to_number
from mvh.data.io.ids import is_id_name
from mvh.data.io.reading import TEXT, Grid, RawTable, Reading, option
from mvh.data.messages import listing

_FEATURE_TITLES = ("gene", "feature", "variable")
# The header is detected from this many rows and columns.
_SAMPLE_ROWS = 100
_SAMPLE_COLUMNS = 60


def find_table(grid: Grid, reading: Reading) -> RawTable:
    """Extract the table from a grid: drop what surrounds it, name its columns, and put its samples in rows."""
    used = (grid.cells != "").any(axis=0)
    if not used.any():
        raise ValueError("the file is empty.")
    top, has_header = _find_top(grid, reading)
    names = grid.cells[top].copy() if has_header else None
    body = _drop_blank_lines_and_footnotes(_take(grid, slice(top + has_header, None)), reading)
    if names is not None and grid.lengths is not None:
        names = _align_header(names, int(grid.lengths[top]), body, reading)
    filled = (body.cells != "").any(axis=0)
    keep = np.flatnonzero(filled if names is None else filled | (names != ""))
    if names is None:  # These columns are identified by position, so the empty ones must stay.
        keep = np.arange(keep[0] if grid.lengths is None else 0, keep[-1] + 1)
    _report_short_rows(body, int(keep[-1]) + 1, reading)
    header = None if names is None else names[keep]
    if header is not None:
        _check_named(header, keep, grid.lines[top])
        if header[0].startswith("#") and header[0].strip("# "):
            header[0] = header[0].lstrip("# ")
    reading.numbered = header is None
    return (
        _samples_in_columns(header, body, keep, reading) if reading.transpose else _samples_in_rows(header, body, keep)
    )


def _take(grid: Grid, rows: slice | np.ndarray) -> Grid:
    return replace(
        grid,
        cells=grid.cells[rows],
        lines=grid.lines[rows],
        lengths=None if grid.lengths is None else grid.lengths[rows],
        typed=None if grid.typed is None else grid.typed[rows],
    )


def _drop_blank_lines_and_footnotes(body: Grid, reading: Reading) -> Grid:
    """Drop blank lines and footnotes from the body of a table.

    Rows of empty cells are kept, because in a file without ids they are the samples that lack this view.
    """
    counts = (body.cells != "").sum(axis=1)
    single = body.cells.shape[1] == 1 or (body.cells != "").any(axis=0).sum() == 1
    rows = np.flatnonzero(counts)
    if not rows.size:
        raise ValueError("there is a header, but no data below it.")
    if (counts > 1).any():
        # A footnote is a lone cell after the last full row, set off by a blank row or a "#".
        after = rows[rows > np.flatnonzero(counts > 1)[-1]]
        apart = [i for i in after if counts[i - 1] == 0 or body.cells[i, 0].startswith("#")]
        if apart and not any(map(is_number, body.cells[apart[0] :].ravel().tolist())):
            reading.cautions.append(f"skipped row {listing(body.lines[rows[rows >= apart[0]]])} below the table.")
            rows = rows[rows < apart[0]]
    keep = np.arange(len(counts)) <= rows[-1]
    if reading.transpose:
        keep &= counts > 0
    elif body.lengths is not None and not (single and body.separator is None):
        keep &= (counts > 0) | (body.lengths > 1)
    return body if keep.all() else _take(body, keep)


def _align_header(names: np.ndarray, length: int, body: Grid, reading: Reading) -> np.ndarray:
    """Shift a header written by R, which has no cell above the row names. Any other overlong row is an error."""
    assert body.lengths is not None
    over = (body.cells[:, length:] != "").any(axis=1)
    if not over.any():
        return names
    labels = body.cells[:, 0].tolist()
    one_more = (body.lengths[(body.cells != "").any(axis=1)] == length + 1).all()
    row_names = len(set(labels)) == len(labels) and all(label.isdigit() or not is_number(label) for label in labels)
    if one_more and row_names and names[0] and not is_id_name(names[0]):
        reading.notes.append("the header is one cell short, as R writes it, so the first column is taken as names.")
        return np.roll(names, 1)
    i = np.flatnonzero(over)[0]
    raise ValueError(
        f"row {body.lines[i]} has {body.lengths[i]} cells, but the header has {length}. Put quotation marks around a "
        f"cell that contains {body.separator!r}, or give the header's row number with header= (--header)."
    )


def _report_short_rows(body: Grid, width: int, reading: Reading) -> None:
    """Warn about rows of a text file that have fewer than `width` cells."""
    if body.lengths is None:
        return
    short = body.lines[(body.lengths < width) & (body.cells != "").any(axis=1)]
    if short.size:
        cut = " Was the file cut short?" if short.tolist() == [body.lines[-1]] else ""
        reading.cautions.append(f"row {listing(short)} ended early, so the last cells count as missing.{cut}")


def _check_named(header: np.ndarray, indices: np.ndarray, line: int) -> None:
    """Raise `ValueError` if a column other than the first has values but no name."""
    unnamed = indices[1:][header[1:] == ""]
    if unnamed.size:
        raise ValueError(
            f"column {unnamed[0] + 1} has values but no name in row {line}. "
            "Name it, or give the header's row number with header= (--header)."
        )


def _samples_in_rows(header: np.ndarray | None, body: Grid, keep: np.ndarray) -> RawTable:
    """Build the table from the columns `keep` of a file that has a sample in each row."""
    return RawTable(
        names=[str(j) for j in range(len(keep))] if header is None else header.tolist(),
        columns=[body.cells[:, j] for j in keep],
        locate=lambda i: f"row {body.lines[i]}",
        typed=None if body.typed is None else [body.typed[:, j] for j in keep],
        separator=body.separator,
    )


def _samples_in_columns(header: np.ndarray | None, body: Grid, keep: np.ndarray, reading: Reading) -> RawTable:
    """Build the table from a file that has a feature in each row. Its header, if it has one, gives the ids."""
    labels = body.cells[:, keep[0]].tolist()
    named = not all(is_number(label) or is_missing(label) for label in labels)
    if header is not None and not named:  # Numbers may name the features too, as gene ids and wavelengths do.
        named = not header[0] or is_id_name(header[0]) or header[0].lower() in _FEATURE_TITLES
        if not named and _could_name_rows(header, body.cells[:, keep]):
            raise ValueError(
                f"the first column, {header[0]!r}, could name the features or be a sample. "
                "Leave its header blank if it names them; otherwise add a column of names before it."
            )
    if named and "" in labels:
        raise ValueError(f"row {body.lines[labels.index('')]} has values but no feature name in its first cell.")
    reading.numbered = not named
    samples = keep[1:] if named else keep
    names = labels if named else [str(j) for j in range(len(labels))]
    columns = list(body.cells[:, samples])
    typed = None if body.typed is None else list(body.typed[:, samples])
    if header is not None:
        names = ["", *names]
        columns.insert(0, np.array(header[1:] if named else header, dtype=TEXT))
        typed = None if typed is None else [np.zeros(len(samples), dtype=bool), *typed]
    id_reason = None if header is None else "the header names the samples, since features are in rows"
    return RawTable(names, columns, lambda i: f"column {samples[i] + 1}", id_reason, "row", typed, body.separator)


def _could_name_rows(header: np.ndarray, cells: np.ndarray) -> bool:
    """Return whether a first column of numbers could name the features, as gene ids or doses do."""
    labels = cells[:, 0].tolist()
    if len(set(labels)) == len(labels) and all(label.isdigit() for label in labels):
        return True
    return _could_name_columns(np.vstack([header[:100], cells[:60, :100]]).T.tolist())


def _find_top(grid: Grid, reading: Reading) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    if reading.header is not None:
        return (_stated_header(grid, reading.header), True) if reading.header else (0, False)
    top, has_header = _find_header(grid)
    above = grid.lines[:top][(grid.cells[:top] != "").any(axis=1)]
    if above.size:
        reading.cautions.append(f"skipped row {listing(above)} above the table.")
    if not has_header:
        reading.notes.append("there is no header, since the first row holds data.")
    return top, has_header


def _stated_header(grid: Grid, line: int) -> int:
    """Return the index in the grid of the header row that the user gave by its line number."""
    found = np.flatnonzero(grid.lines == line)
    if not found.size or not (grid.cells[found[0]] != "").any():
        raise ValueError(f"row {line} is empty, so it can't be the header. Rows count from 1.")
    return int(found[0])


def _find_header(grid: Grid) -> tuple[int, bool]:
    """Detect the index of the table's first row, and whether that row is a header.

    The header is the fullest row above the first row of numbers. Failing that, it is the first row of numbers itself,
    if those numbers are names.
    """
    indices, rows = _first_rows(grid)
    first = _first_data_row(rows)
    width = _usual_width(rows)
    longest = grid.lengths[indices].max() if grid.lengths is not None else 0

    def fullness(i: int) -> float:
        count = len(set(rows[i]) - {""})
        short = grid.lengths is not None and grid.lengths[indices[i]] == longest - 1 and longest <= _SAMPLE_COLUMNS
        # Count the cell above the row names, which pandas leaves empty and R omits.
        corner = 1 if not rows[i][0] else (1 if count > 1 else 0.5) if short else 0
        return min(count + corner, width) - _is_comment(rows[i]) / 4

    if first != 0:
        best = max(range(len(rows) if first is None else first), key=fullness)
        if first is None and rows[best][-1] and any(row[-1] == rows[best][-1] for row in rows[best + 1 :]):
            # The supposed name recurs among the values, so this may be a table of labels with no header.
            _raise_ambiguous_header(rows[best], grid.lines[indices[best]])
        nearly_full = max(fullness(best), sum(map(bool, rows[best]))) > width / 2
        if first is None or (nearly_full and not (_is_comment(rows[best]) and fullness(best) < width - 0.5)):
            return int(indices[best]), True
    assert first is not None
    extra = np.zeros(0) if grid.lengths is None else grid.lengths[indices[first + 1 :]] - grid.lengths[indices[first]]
    short = extra.size > 0 and (extra == 1).all()
    return int(indices[first]), bool(short or _numbers_are_names(rows[first:], grid.lines[indices[first]]))


def _first_rows(grid: Grid) -> tuple[np.ndarray, list[list[str]]]:
    """Return the indices of the first non-empty rows, and their cells in the first non-empty columns."""
    filled = grid.cells != ""
    rows = np.flatnonzero(filled.any(axis=1))[:_SAMPLE_ROWS]
    columns = np.flatnonzero(filled[rows].any(axis=0))[:_SAMPLE_COLUMNS]
    return rows, grid.cells[np.ix_(rows, columns)].tolist()


def _first_data_row(rows: list[list[str]]) -> int | None:
    """Return the index of the first row that is mostly filled, is mostly numbers and is not a comment, if any."""
    numbers, words = _classify_cells(rows)
    width = _usual_width(rows)
    for i, row in enumerate(rows):
        full = sum(map(bool, row)) > width / 2 or (i == 0 and not row[0])
        if numbers[i].sum() > words[i].sum() and full and not _is_comment(row):
            return i
    return None


def _classify_cells(rows: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the numbers and of the words, both restricted to the columns that hold mostly numbers."""
    numbers = np.array([[is_number(cell) for cell in row] for row in rows])
    words = np.array([[not is_missing(cell) for cell in row] for row in rows]) & ~numbers
    numeric = numbers.any(axis=0) & (numbers[1:].sum(axis=0) >= words[len(rows) // 2 :].sum(axis=0))
    return numbers & numeric, words & numeric


def _usual_width(rows: list[list[str]]) -> int:
    """Return the largest number of cells that a row fills, ignoring a single overlong row."""
    counts = sorted(sum(map(bool, row)) for row in rows)
    return counts[-2] if len(counts) > 2 else counts[-1]


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not is_missing(row[0]) and not row[0][1:2].isalnum()


def _numbers_are_names(rows: list[list[str]], line: int) -> bool:
    """Return whether a first row of numbers is a header (years, wavelengths, sample numbers) rather than data.

    Raises `ValueError` if it could be either.
    """
    numbers, words = _classify_cells(rows)
    cells = [cell for cell, number in zip(rows[0], numbers[0], strict=True) if number]
    values = np.array([_finite_value(cell) for cell in cells])
    below = [
        _finite_value(cell) for row, mask in zip(rows[1:], numbers[1:], strict=True) for cell in np.array(row)[mask]
    ]
    labels = [row[0] for row in rows[1:]]
    labelled = len(set(labels)) == len(labels) and all(label.isdigit() or not is_number(label) for label in labels)
    if is_id_name(rows[0][0]) or rows[0][0].lower() in _FEATURE_TITLES or (not rows[0][0] and labelled):
        return True
    if words[0].any():  # This is a name among numbered columns, or else a stray word in the first sample.
        return True if words[0][0] and all(cell.isdigit() for cell in cells) else _raise_ambiguous_header(rows[0], line)
    if len(set(cells)) < len(cells) or not all(cell.isdigit() for cell in cells):
        if not _could_name_columns(rows):
            return False
    elif (values.tolist() == list(range(len(values))) and (len(values) > 2 or any(value % 1 for value in below))) or (
        len(values) > 2 and np.mean([value % 1 != 0 for value in below] or [False]) > 0.9
    ):
        return True
    _raise_ambiguous_header(rows[0], line)


def _could_name_columns(rows: list[list[str]]) -> bool:
    """Return whether a first row of numbers, such as doses or times, stands apart from the rows below it.

    It does if it has a title above a column of labels. It also does if it is monotonic, and either long, more regular
    than most other rows, or far outside their range.
    """
    numbers, _ = _classify_cells(rows)
    texts = [[row[j] for row in rows] for j in np.flatnonzero(~numbers.any(axis=0))]
    among_labels = any(column[0] in column[1:] and not is_missing(column[0]) for column in texts)
    if not among_labels and any(map(_is_title, texts)):
        return True
    values = np.where(numbers, [[_finite_value(cell) for cell in row] for row in rows], np.nan)[:, numbers[0]]
    first = values[0]
    below = values[1:][numbers[1:, numbers[0]].all(axis=1)]
    if len(first) < 2 or not _is_monotonic(first):
        return False
    if len(first) >= 8:
        return True
    if _is_progression(first) and sum(map(_is_progression, below)) < len(below) / 2:
        return True
    if len(first) >= 5 and sum(map(_is_monotonic, below)) < len(below) / 2:
        return True
    if len(below) < 4:
        return False
    return bool((np.abs(first - np.median(below, axis=0)) > 3 * np.ptp(below, axis=0)).any())


def _is_title(column: Sequence[str]) -> bool:
    """Return whether the first cell of a column of text is unlike the others, as "cell line" is above "L1" and "L2"."""
    first = column[0]
    others = [cell for cell in column[1:] if not is_missing(cell)]
    if is_missing(first) or len(others) < 2:
        return False
    if len(set(others)) <= len(others) / 2:  # The others are classes, and the first cell is not one of them.
        return True
    forms = {_label_pattern(cell) for cell in others}
    return _label_pattern(first) not in forms and len(forms) <= max(1, len(others) / 4)


def _label_pattern(label: str) -> str:
    """Reduce a label to its pattern, with "a" for each run of letters and "0" for each run of digits."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", label))


def _is_monotonic(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _is_progression(values: np.ndarray) -> bool:
    """Return whether monotonic values are equally spaced or, like a dilution series, about geometric apart from 0."""
    steps = np.diff(values)
    if len(steps) > 1 and np.allclose(steps, steps[0], rtol=1e-6, atol=0):
        return True
    factors = np.diff(np.log(values[values > 0]))
    return len(factors) > 1 and bool(abs(factors[0]) > 0.6) and np.allclose(factors, factors[0], rtol=0.1, atol=0)


def _raise_ambiguous_header(row: list[str], line: int) -> NoReturn:
    raise ValueError(
        f"row {line} ({listing(row, 4)}) could be a header or data. "
        f"Pass {option('header', int(line))} if it names the columns, or {option('header', 0)} if nothing does."
    )


def _finite_value(cell: str) -> float:
    """Parse a cell for the heuristics, under either decimal mark. Text gives 0, and an infinity gives 0.5."""
    value = to_number(cell, ".") or to_number(cell, ",") or 0.0
    return value if np.isfinite(value) else 0.5
