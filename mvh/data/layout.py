"""Find the table in a grid of cells: its header, and the rows that are data."""

from dataclasses import replace

import numpy as np

from mvh.data.cells import is_gap
from mvh.data.messages import listing
from mvh.data.numerals import is_number, to_number
from mvh.data.reading import TEXT, Grid, RawTable, Reading, option
from mvh.data.row_ids import is_id_name

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 100, 60


def find_table(grid: Grid, reading: Reading) -> RawTable:
    """Drop what surrounds the table, name its columns, and turn it so that samples are in rows."""
    used = (grid.cells != "").any(axis=0)
    if not used.any():
        raise ValueError("the file is empty.")
    top = _stated_header(grid, reading) if reading.header is not None else _find_header(grid, reading)
    if top is None:
        body, names = grid, None
        if reading.header is None:
            start = _first_data_row(_sample(grid)[1]) or 0
            body = _take(grid, slice(_sample(grid)[0][start], None))
            reading.notes.append("there is no header, since the first row holds data.")
    else:
        body = _take(grid, slice(top + 1, None))
        names = grid.cells[top].copy()
    above = (grid.cells[: len(grid.cells) - len(body.cells) - (top is not None)] != "").any(axis=1)
    if above.any() and reading.header is None:
        reading.cautions.append(f"skipped row {listing(grid.lines[: len(above)][above])} above the table.")
    body = _without_padding(body, reading)
    if names is not None and grid.lengths is not None:
        assert top is not None
        names = _fit_header(names, int(grid.lengths[top]), body)
    filled = (body.cells != "").any(axis=0)
    keep = np.flatnonzero(filled if names is None else filled | (names != ""))
    if names is None:  # only positions name these columns, so the empty ones stay
        keep = np.arange(keep[0] if grid.lengths is None else 0, keep[-1] + 1)
    _report_short_rows(body, int(keep[-1]) + 1, reading)
    header = None if names is None else names[keep]
    if header is not None:
        _check_named(header, keep, grid.lines[top])
        if header[0].startswith("#") and header[0].strip("# "):
            header[0] = header[0].lstrip("# ")
    return (_transposed if reading.transpose else _upright)(header, body, keep)


def _take(grid: Grid, rows: slice | np.ndarray) -> Grid:
    return replace(
        grid,
        cells=grid.cells[rows],
        lines=grid.lines[rows],
        lengths=None if grid.lengths is None else grid.lengths[rows],
        typed=None if grid.typed is None else grid.typed[rows],
    )


def _stated_header(grid: Grid, reading: Reading) -> int | None:
    if not reading.header:
        return None
    found = np.flatnonzero(grid.lines == reading.header)
    if not found.size or not (grid.cells[found[0]] != "").any():
        raise ValueError(f"row {reading.header} is empty, so it can't be the header. Rows count from 1.")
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


def _find_header(grid: Grid, reading: Reading) -> int | None:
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
        nearly_full = max(fullness(best), sum(map(bool, rows[best]))) > width / 2
        if first is None or (nearly_full and not (_is_comment(rows[best]) and fullness(best) < width - 0.5)):
            return int(places[best])
    assert first is not None
    extra = np.zeros(0) if grid.lengths is None else grid.lengths[places[first + 1 :]] - grid.lengths[places[first]]
    short = extra.size > 0 and (extra == 1).all()
    return int(places[first]) if short or _numbers_are_names(rows[first:], grid.lines[places[first]]) else None


def _numbers_are_names(rows: list[list[str]], line: int) -> bool:
    """Whether a first row of numbers is a header (years, wavelengths, sample numbers) or the first sample."""
    numbers, words = _kinds(rows)
    cells = [cell for cell, number in zip(rows[0], numbers[0], strict=True) if number]
    values = np.array([_value(cell) for cell in cells])
    below = [_value(cell) for row, mask in zip(rows[1:], numbers[1:], strict=True) for cell in np.array(row)[mask]]
    labels = [row[0] for row in rows[1:]]
    labelled = len(set(labels)) == len(labels) and all(label.isdigit() or not is_number(label) for label in labels)
    if words[0].any() or is_id_name(rows[0][0]) or (not rows[0][0] and labelled):
        return True
    if len(set(cells)) < len(cells):
        return False
    if not all(cell.isdigit() for cell in cells):
        steps = np.diff(values)
        if len(values) < 8 or not ((steps > 0).all() or (steps < 0).all()):
            return False
    elif (values.tolist() == list(range(len(values))) and (len(values) > 2 or any(value % 1 for value in below))) or (
        len(values) > 2 and np.mean([value % 1 != 0 for value in below] or [0]) > 0.9
    ):
        return True
    raise ValueError(
        f"row {line} ({listing(rows[0], 4)}) could be a header or data. "
        f"Pass {option('header', int(line))} if it names the columns, or {option('header', 0)} if nothing does."
    )


def _value(cell: str) -> float:
    value = to_number(cell, ".") or to_number(cell, ",") or 0.0
    return value if np.isfinite(value) else 0.5


def _without_padding(body: Grid, reading: Reading) -> Grid:
    """Drop blank lines and footnotes. Rows of empty cells stay: without ids they are samples that lack this view."""
    counts = (body.cells != "").sum(axis=1)
    single = body.cells.shape[1] == 1 or (body.cells != "").any(axis=0).sum() == 1
    rows = np.flatnonzero(counts)
    if not rows.size:
        raise ValueError("there is a header, but no data below it.")
    if (counts > 1).any():
        # A footnote is a lone cell after the last full row, set off by a blank row or a "#".
        after = rows[rows > np.flatnonzero(counts > 1)[-1]]
        apart = [i for i in after if counts[i - 1] == 0 or body.cells[i, 0].startswith("#")]
        if apart:
            reading.cautions.append(f"skipped row {listing(body.lines[rows[rows >= apart[0]]])} below the table.")
            rows = rows[rows < apart[0]]
    keep = np.arange(len(counts)) <= rows[-1]
    if reading.transpose:
        keep &= counts > 0
    elif body.lengths is not None and not (single and body.separator is None):
        keep &= (counts > 0) | (body.lengths > 1)
    return body if keep.all() else _take(body, keep)


def _fit_header(names: np.ndarray, length: int, body: Grid) -> np.ndarray:
    """Shift R's header, which has no cell over the row names, and refuse any other row longer than the header."""
    assert body.lengths is not None
    over = (body.cells[:, length:] != "").any(axis=1)
    if not over.any():
        return names
    labels = body.cells[:, 0].tolist()
    one_more = (body.lengths[(body.cells != "").any(axis=1)] == length + 1).all()
    if one_more and names[0] and not is_id_name(names[0]) and len(set(labels)) == len(labels):
        return np.roll(names, 1)
    i = np.flatnonzero(over)[0]
    raise ValueError(
        f"row {body.lines[i]} has {body.lengths[i]} cells, but the header has {length}. Put quotation marks around a "
        f"cell that contains {body.separator!r}, or give the header's row number with header= (--header)."
    )


def _report_short_rows(body: Grid, width: int, reading: Reading) -> None:
    if body.lengths is None:
        return
    short = body.lines[(body.lengths < width) & (body.cells != "").any(axis=1)]
    if short.size:
        cut = " Was the file cut short?" if short.tolist() == [body.lines[-1]] else ""
        reading.cautions.append(f"row {listing(short)} ended early, so the last cells count as missing.{cut}")


def _check_named(header: np.ndarray, places: np.ndarray, line: int) -> None:
    unnamed = places[1:][header[1:] == ""]
    if unnamed.size:
        raise ValueError(
            f"column {unnamed[0] + 1} has values but no name in row {line}. "
            "Name it, or give the header's row number with header= (--header)."
        )


def _upright(header: np.ndarray | None, body: Grid, keep: np.ndarray) -> RawTable:
    return RawTable(
        names=[str(j) for j in range(len(keep))] if header is None else header.tolist(),
        columns=[body.cells[:, j] for j in keep],
        place=lambda i: f"row {body.lines[i]}",
        typed=None if body.typed is None else [body.typed[:, j] for j in keep],
        separator=body.separator,
    )


def _transposed(header: np.ndarray | None, body: Grid, keep: np.ndarray) -> RawTable:
    labels = body.cells[:, keep[0]].tolist()
    named = not all(is_number(label) or is_gap(label) for label in labels)
    if header is not None and not named:  # numbers that name features, such as gene ids or wavelengths
        named = not header[0] or is_id_name(header[0]) or header[0].lower() in ("gene", "feature", "variable")
        if not named and len(set(labels)) == len(labels) and all(label.isdigit() for label in labels):
            raise ValueError(
                f"the first column, {header[0]!r}, could name the features or be a sample. "
                "Leave its header blank if it names them; otherwise add a column of names before it."
            )
    if named and "" in labels:
        raise ValueError(f"row {body.lines[labels.index('')]} has values but no feature name in its first cell.")
    samples = keep[1:] if named else keep
    names = labels if named else [str(j) for j in range(len(labels))]
    columns = list(body.cells[:, samples])
    typed = None if body.typed is None else list(body.typed[:, samples])
    if header is not None:
        names = ["", *names]
        columns.insert(0, np.array(header[1:] if named else header, dtype=TEXT))
        typed = None if typed is None else [np.zeros(len(samples), dtype=bool), *typed]
    keyed = None if header is None else "the header names the samples, since features are in rows"
    return RawTable(names, columns, lambda i: f"column {samples[i] + 1}", keyed, "row", typed, body.separator)
