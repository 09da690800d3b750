"""Turn a table of raw columns into a DataFrame of features, indexed by its ids.

Tell a spreadsheet's rows of totals and statistics from its samples.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.io.cells import ColumnParser, as_text, column_of_labels, is_dates, is_gap, is_number, row_as_text
from mvh.data.io.headers import check_ids, choose_key, id_columns, possible_ids
from mvh.data.io.reading import TEXT, RawTable, Reading, fold
from mvh.data.messages import count, listing

# A last row with one of these labels is no sample.
_SUMMARIES = re.compile("totals?|grand total|sum|mean|average|avg")
# These are seldom a sample's id.
_STATISTICS = re.compile(
    "sub ?total|median|minimum|maximum|variance|st ?d ?(dev|err)|st ?dev|standard (deviation|error)|mean (sd|sem?)"
)
# These may well be ids: SD is also South Dakota, and Max a name.
_ABBREVIATIONS = re.compile("s ?d|std|s ?e|s ?e ?m|var|cv|iqr|range|min|max|n|count")
_QUANTILE = re.compile(r"\d\d?%")  # as pandas writes between a minimum and a maximum


def find_summary_rows(table: RawTable, reading: Reading) -> np.ndarray:
    """A mask of the rows from a total or mean to the end of the table, if nothing but statistics follows it."""
    size = len(table.columns[0])
    labels: dict[int, str] = {}
    for i in range(size - 1, 1, -1):
        cells = row_as_text(table, i)
        if any(cells):
            label = _label(table, cells)
            if label is None:
                break
            labels[i] = label
    start = min((i for i, label in labels.items() if _SUMMARIES.fullmatch(_plain(label))), default=size)
    for i in sorted(labels):
        if i >= start:
            reading.cautions.append(f"skipped {table.place(i)}, {labels[i]!r}, which sums up the others.")
    filled = start
    while start < size and filled > 2 and not any(row_as_text(table, filled - 1)):
        filled -= 1
    return np.arange(size) >= filled


def report_summary_ids(ids: list[str], reading: Reading) -> None:
    """Warn of samples that are named like statistics: by a whole word anywhere, or by an abbreviation at the end."""
    doubtful = []
    at_end = True
    for label in reversed(ids):
        at_end = at_end and _is_statistic(label)
        if at_end or _SUMMARIES.fullmatch(_plain(label)) or _STATISTICS.fullmatch(_plain(label)):
            doubtful.append(label)
    if doubtful and len(doubtful) < len(ids):
        reading.cautions.append(
            f"kept {listing(reversed(doubtful))} among the samples. Delete any that only sums up the others."
        )


def _label(table: RawTable, cells: list[str]) -> str | None:
    """The statistic that a row is named after, if that is its only word and is not one of a column's classes."""
    words = [j for j, cell in enumerate(cells) if not is_gap(cell) and not is_number(cell)]
    if not words and _QUANTILE.fullmatch(cells[0]):
        return cells[0]
    if len(words) != 1 or not _is_statistic(cells[words[0]]):
        return None
    label = cells[words[0]]
    return label if (table.columns[words[0]] == label).sum() == 1 else None


def _is_statistic(label: str) -> bool:
    return any(pattern.fullmatch(_plain(label)) for pattern in (_SUMMARIES, _STATISTICS, _ABBREVIATIONS))


def _plain(label: str) -> str:
    """A label in lower case, without punctuation or a remark such as "(n=4)"."""
    return " ".join(re.findall(r"[^\W_]+", label.partition(" (")[0].lower()))


_DATE_NAME = re.compile("date|datum|dob|birth|visit", re.I)
# With fewer values than this, a column of categories may well have no repeats.
_FEWEST_NAMES = 8


def to_frame(table: RawTable, reading: Reading) -> pd.DataFrame:
    """Settle the ids and each column's type."""
    repeated = [name for name, times in Counter(table.names).items() if times > 1]
    if repeated:
        raise ValueError(
            f"more than one {table.feature} is named {listing(repeated)}. Give each its own name; "
            "if the real header is in a later row, give its number with header= (--header)."
        )
    if not table.columns or not len(table.columns[0]):
        raise ValueError("there is no data in it.")
    table = _rows(table, ~find_summary_rows(table, reading))
    candidates = id_columns(table, reading)
    key = choose_key(table, reading, candidates)
    index = None
    if key is not None:
        table = _rows(table, _samples(table, key, reading))
        ids = as_text(table.columns[key])
        if np.strings.endswith(ids, ".0").all() and all(text[:-2].isdigit() for text in ids.tolist()):
            ids = np.strings.replace(ids, ".0", "")  # whole numbers that once were floats
        check_ids(ids, table.place)
        report_summary_ids(ids.tolist(), reading)
        index = pd.Index(ids.tolist(), name=table.names[key] or None)
    reading.possible_ids = possible_ids(table, reading, key)
    spare = [table.names[j] or "the unnamed first column" for j in candidates if j != key]
    if spare and not (table.keyed and candidates == [0]):
        _leave_out(spare, "it seems to hold ids", reading)
    features = _features(table, [j for j in range(len(table.names)) if j != key and j not in candidates], reading)
    if not features:
        split = "If cells were not split, put sep=X on a first line of its own, where X is the separator."
        is_text_file = table.typed is None and not table.literal
        raise ValueError(
            "no column is left to use as a feature. If the first column is one, pass id=False (--no-id). "
            + (split if is_text_file else "To keep a column as categories, name it with text= (--text).")
        )
    frame = pd.DataFrame(features, index=index)
    if index is None and (empty := np.flatnonzero(frame.isna().all(axis=1))).size:
        reading.cautions.append(
            f"{count(empty.size, 'sample')} with no values (first: {table.place(empty[0])}) stayed in place, "
            "since rows are paired by position. Delete any that is not a sample."
        )
    return frame


def _features(table: RawTable, places: list[int], reading: Reading) -> dict[str, Any]:
    # Ids have no say in the decimal mark.
    table = replace(
        table,
        names=[table.names[j] for j in places],
        columns=[table.columns[j] for j in places],
        typed=table.typed and [table.typed[j] for j in places],
    )
    text, expected = {fold(name) for name in reading.text}, {fold(name) for name in reading.features}
    parser = ColumnParser(table, reading)
    features, dates, labels = {}, [], []
    for j, name in enumerate(table.names):
        column = table.columns[j]
        values = column_of_labels(name, column, reading, literal=True) if fold(name) in text else parser.parse(j)
        guessed = isinstance(values, pd.Categorical) and fold(name) not in text and fold(name) not in expected
        if guessed and is_dates(column):
            dates.append(name)
        elif guessed and _hardly_repeats(values):
            labels.append(name)
        else:
            features[name] = values
            if isinstance(values, pd.Categorical):
                _report_near_duplicates(name, values, reading)
            elif _DATE_NAME.search(name) and _could_be_day_counts(values):
                reading.cautions.append(f"{name!r} is used as numbers, but may be dates that lost their format.")
    _leave_out(dates, "dates are not features", reading)
    _leave_out(labels, "text that hardly ever repeats is an id or a remark", reading)
    kinds = [f"{name} ({len(v.categories)})" for name, v in features.items() if isinstance(v, pd.Categorical)]
    if kinds:
        reading.notes.append(f"read as categories: {listing(kinds)}.".replace("'", ""))
    return features


def _report_near_duplicates(name: str, values: pd.Categorical, reading: Reading) -> None:
    """Labels such as "red" and "RED" are not merged, since "AA" and "Aa" are different genotypes."""
    seen: dict[str, str] = {}
    for label in values.categories:
        twin = seen.setdefault(fold(unicodedata.normalize("NFKC", label)).rstrip("."), label)
        if twin != label:
            reading.cautions.append(f"in {name!r}, {twin!r} and {label!r} count as different categories.")
            return


def _could_be_day_counts(values: Any) -> bool:
    """Spreadsheets store a date as days since 1900. These bounds are 1927 and 2064."""
    days = pd.Series(values).dropna()
    return days.dtype.kind == "f" and not days.empty and bool((days.between(10_000, 60_000) & (days % 1 == 0)).all())


def _hardly_repeats(values: pd.Categorical) -> bool:
    present = pd.Series(values).dropna()
    return present.nunique() >= _FEWEST_NAMES and present.nunique() > 0.8 * len(present)


def _leave_out(names: list[str], reason: str, reading: Reading) -> None:
    if names:
        keep = "id= (--id) makes a column the ids, and text= (--text) keeps it as categories."
        reading.cautions.append(f"left out {listing(names)}: {reason}. {keep}")


def _rows(table: RawTable, keep: np.ndarray) -> RawTable:
    if keep.all():
        return table
    rows = np.flatnonzero(keep)
    return replace(
        table,
        columns=[column[rows] for column in table.columns],
        typed=table.typed and [mask[rows] for mask in table.typed],
        place=lambda i: table.place(rows[i]),
    )


def _samples(table: RawTable, key: int, reading: Reading) -> np.ndarray:
    """Which rows are samples: not the empty ones, nor a row of units below the header."""
    ids = as_text(table.columns[key])
    keep = np.ones(len(ids), dtype=bool)
    for i in np.flatnonzero(ids == "").tolist():
        keep[i] = any(row_as_text(table, i))
    first = int(np.argmax(keep))
    units = table.columns[key].dtype == TEXT and ids[first].lower().strip("[]()") in ("", "-", "unit", "units")
    if units and keep.sum() > 1 and not any(map(is_number, row_as_text(table, first))):
        keep[first] = False
        reading.cautions.append(f"skipped {table.place(first)}, which has no id and no numbers, as a row of units.")
    return keep
