"""Find where a table starts, and whether its first row is a header.

Decide which column of a table names its samples.

Find the table in a grid of cells: its header, and the rows that are data.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from mvh.data.io.cells import as_text, is_codes, is_dates, is_gap, is_number, to_number
from mvh.data.io.reading import TEXT, Grid, RawTable, Reading, fold, option
from mvh.data.messages import listing, suggest

BY_POSITION = "no column holds ids, so rows are paired by position."
_THINGS = "sample|patient|subject|participant|specimen|donor|case|cell|record|row|obs|user|customer|item"
_SURE = re.compile(rf"(.* )?(id|ids|identifier|uuid|barcode)|id .*|({_THINGS})(id|s? (names?|no|nr|number|code))")
_LIKELY = re.compile(rf"({_THINGS})s?|index|key|names?|row ?names?|unnamed 0( \d+)?")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?")


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def is_id_name(name: str) -> bool:
    """Whether a header such as "id", "Sample ID" or "patient" announces ids."""
    return bool(_SURE.fullmatch(_words(name)) or _LIKELY.fullmatch(_words(name)))


def find_column(names: Sequence[str], wanted: str) -> int:
    """The position of a column that an option names, whatever its spaces and letter case."""
    matches = [j for j, name in enumerate(names) if name == wanted]
    matches = matches or [j for j, name in enumerate(names) if fold(name) == fold(wanted)]
    if not matches:
        raise ValueError(f"there is no column {wanted!r}; it has {listing(names)}.{suggest(wanted, names)}")
    return matches[0]


def id_columns(table: RawTable, reading: Reading) -> list[int]:
    """The columns whose header says that they hold ids. None of them becomes a feature unless the user asks."""
    features = {fold(name) for name in (*reading.features, *reading.text)}
    found = []
    for j, name in enumerate(table.names):
        if (j == 0 and (table.keyed or not name)) or (is_id_name(name) and fold(name) not in features):
            column = as_text(table.columns[j])
            measured = any(map(_has_fraction, column[:100].tolist()))
            unnamed = j == 0 and (table.keyed or not name)
            presumed = j == 0 and reading.id is None  # so that a repeated sample is reported
            if unnamed or (not measured and (presumed or _distinct(column) or _is_sure(name))):
                found.append(j)
    return found


def choose_key(table: RawTable, reading: Reading, candidates: list[int]) -> int | None:
    """The column of ids, or None if rows go by position. A note says which rule applied."""
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
        return None
    if isinstance(reading.id, str):
        if table.keyed and fold(reading.id) not in map(fold, table.names):
            reading.notes.append(f"{table.keyed}.")
            if not reading.transpose:
                reading.absent_id = f"there is no column {reading.id!r}.{suggest(reading.id, table.names)}"
            return 0
        key = find_column(table.names, reading.id)
        reading.notes.append(f"ids are in {table.feature} {table.names[key]!r}, as asked.")
        return key
    name, first = table.names[0], as_text(table.columns[0])
    others = [j for j in candidates if j and _distinct(as_text(table.columns[j]))]
    if table.keyed:
        reading.notes.append(f"{table.keyed}.")
        return 0
    if 0 in candidates and not (others and (not _distinct(first) or (_counts_rows(first) and not _is_sure(name)))):
        reason = f"its header {name!r} is id-like" if name else "its header is blank"
        reading.notes.append(f"ids are in the first column, because {reason}.")
        return 0
    expected = fold(name) in map(fold, (*reading.features, *reading.text))
    unique = _is_unique_text(first) and (_distinct(first) or not table.literal)
    if not expected and unique and not (others and is_dates(first)):
        reading.notes.append(f"ids are in the first column, {name!r}, because its values are unique text.")
        return 0
    if len(others) > 1:
        raise ValueError(
            f"the ids could be in {listing(table.names[j] for j in others)}. "
            f"Pick one, as in {option('id', table.names[others[0]])}."
        )
    if others:
        reading.notes.append(f"ids are in column {table.names[others[0]]!r}, because its header is id-like.")
        return others[0]
    reading.notes.append(BY_POSITION)
    if not expected and len(first) > 4 and _distinct(first) and np.strings.isdigit(first).all():
        reading.cautions.append(
            f"the first column, {name!r}, is used as a feature, though its whole numbers never repeat. "
            f"If they are ids, pass {option('id', name)}."
        )
    return None


def possible_ids(table: RawTable, reading: Reading, key: int | None) -> dict[str, list[str]]:
    """If nothing but their order identifies the rows: the named columns in which no value repeats or has a fraction."""
    if reading.id is not None or reading.numbered or table.keyed:
        return {}
    if key is not None and (_is_sure(table.names[key]) or not _counts_rows(as_text(table.columns[key]))):
        return {}
    if not reading.features and len(table.columns[0]) < 5:  # so few measurements may be distinct by chance
        return {}
    found, features = {}, {fold(name) for name in reading.features}
    for j, name in enumerate(table.names):
        start = as_text(table.columns[j][:20])
        plausible = j != key and fold(name) not in features and _distinct(start)
        if plausible and not any(map(_has_fraction, start.tolist())) and _distinct(as_text(table.columns[j])):
            found[name] = as_text(table.columns[j]).tolist()
    return found


def check_ids(ids: np.ndarray, place: Callable[[int], str]) -> None:
    """Refuse absent and repeated ids."""
    remedy = "Name another column with id= (--id), or pair rows by position with id=False (--no-id)."
    seen: dict[str, int] = {}
    for row, text in enumerate(ids.tolist()):
        if not text:
            raise ValueError(f"{place(row)} has values but no id. {remedy}")
        if seen.setdefault(text, row) != row:
            raise ValueError(
                f"duplicate id {text!r}, in {place(seen[text])} and {place(row)}. "
                f"A sample may appear only once. {remedy}"
            )


def _has_fraction(text: str) -> bool:
    """A spreadsheet writes a whole number as 1.2E+05, which has none."""
    if not _FRACTION.fullmatch(text):
        return False
    return "e" not in text.lower() or not float(text.replace(",", ".")).is_integer()


def _is_sure(name: str) -> bool:
    return bool(_SURE.fullmatch(_words(name)))


def _distinct(column: np.ndarray) -> bool:
    values = column[column != ""].tolist()
    return len(set(values)) == len(values) > 0


def _counts_rows(column: np.ndarray) -> bool:
    """Row numbers that R or pandas wrote. They say nothing about which sample a row is."""
    return bool(np.strings.isdigit(column[column != ""]).all()) and not is_codes(column)


def _is_unique_text(column: np.ndarray) -> bool:
    values = [text for text in column.tolist() if not is_gap(text)]
    words = sum(not is_number(text) and text.lower() not in ("true", "false", "yes", "no") for text in values)
    return len(set(values)) == len(values) and (words > len(values) / 2 or is_codes(column))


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
