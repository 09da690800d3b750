"""Find the table in a grid of cells: its header, and the rows that are data."""

from dataclasses import replace

import numpy as np

from mvh.data.cells import is_gap
from mvh.data.headers import FEATURE_TITLES, could_name_columns, find_top
from mvh.data.messages import listing
from mvh.data.numerals import is_number
from mvh.data.reading import TEXT, Grid, RawTable, Reading
from mvh.data.row_ids import is_id_name


def find_table(grid: Grid, reading: Reading) -> RawTable:
    """Drop what surrounds the table, name its columns, and turn it so that samples are in rows."""
    used = (grid.cells != "").any(axis=0)
    if not used.any():
        raise ValueError("the file is empty.")
    top, has_header = find_top(grid, reading)
    names = grid.cells[top].copy() if has_header else None
    body = _without_padding(_take(grid, slice(top + has_header, None)), reading)
    if names is not None and grid.lengths is not None:
        names = _fit_header(names, int(grid.lengths[top]), body, reading)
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
    reading.numbered = header is None
    return _transposed(header, body, keep, reading) if reading.transpose else _upright(header, body, keep)


def _take(grid: Grid, rows: slice | np.ndarray) -> Grid:
    return replace(
        grid,
        cells=grid.cells[rows],
        lines=grid.lines[rows],
        lengths=None if grid.lengths is None else grid.lengths[rows],
        typed=None if grid.typed is None else grid.typed[rows],
    )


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
        if apart and not any(map(is_number, body.cells[apart[0] :].ravel().tolist())):
            reading.cautions.append(f"skipped row {listing(body.lines[rows[rows >= apart[0]]])} below the table.")
            rows = rows[rows < apart[0]]
    keep = np.arange(len(counts)) <= rows[-1]
    if reading.transpose:
        keep &= counts > 0
    elif body.lengths is not None and not (single and body.separator is None):
        keep &= (counts > 0) | (body.lengths > 1)
    return body if keep.all() else _take(body, keep)


def _fit_header(names: np.ndarray, length: int, body: Grid, reading: Reading) -> np.ndarray:
    """Shift R's header, which has no cell over the row names, and refuse any other row longer than the header."""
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


def _could_name_rows(header: np.ndarray, cells: np.ndarray) -> bool:
    """Whether a first column of numbers could name the features, as gene ids or doses do."""
    labels = cells[:, 0].tolist()
    if len(set(labels)) == len(labels) and all(label.isdigit() for label in labels):
        return True
    return could_name_columns(np.vstack([header[:100], cells[:60, :100]]).T.tolist())


def _transposed(header: np.ndarray | None, body: Grid, keep: np.ndarray, reading: Reading) -> RawTable:
    labels = body.cells[:, keep[0]].tolist()
    named = not all(is_number(label) or is_gap(label) for label in labels)
    if header is not None and not named:  # numbers that name features, such as gene ids or wavelengths
        named = not header[0] or is_id_name(header[0]) or header[0].lower() in FEATURE_TITLES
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
    keyed = None if header is None else "the header names the samples, since features are in rows"
    return RawTable(names, columns, lambda i: f"column {samples[i] + 1}", keyed, "row", typed, body.separator)
