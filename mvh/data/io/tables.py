"""Turn a `RawTable` into a DataFrame of features indexed by id.

Rows that are not samples (totals, statistics, units) and columns that are not features (dates, remarks, further ids)
are left out, each with a warning.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from mvh.data.io.cells import (
    ColumnParser,
    as_text,
    column_of_labels,
    is_date_column,
    is_missing,
    is_number,
    row_as_text,
)
from mvh.data.io.ids import check_ids, choose_id_column, id_candidates, possible_ids
from mvh.data.io.reading import TEXT, RawTable, Reading, folded
from mvh.data.messages import count, fold, listing

# A row at the end of the table with one of these labels is not a sample.
_SUMMARIES = re.compile("totals?|grand total|sum|mean|average|avg")
# These names of statistics are seldom a sample's id.
_STATISTICS = re.compile(
    "sub ?total|median|minimum|maximum|variance|st ?d ?(dev|err)|st ?dev|standard (deviation|error)|mean (sd|sem?)"
)
# These abbreviations may well be ids: SD is also South Dakota, and Max a name.
_ABBREVIATIONS = re.compile("s ?d|std|s ?e|s ?e ?m|var|cv|iqr|range|min|max|n|count")
_QUANTILE = re.compile(r"\d\d?%")  # pandas' describe() labels quantiles like this.

_DATE_NAME = re.compile("date|datum|dob|birth|visit", re.I)
# With fewer values than this, a column of categories may well have no repeats.
_MIN_UNIQUE_LABELS = 8


def to_frame(table: RawTable, reading: Reading) -> pd.DataFrame:
    """Determine the ids and each column's type, and build the DataFrame.

    Args:
        table: the columns, as the file has them.
        reading: the options. It receives the notes and warnings.

    Returns:
        Numeric and categorical columns, indexed by id, or with a `RangeIndex` if rows are paired by position.
    """
    repeated = [name for name, times in Counter(table.names).items() if times > 1]
    if repeated:
        raise ValueError(
            f"more than one {table.feature} is named {listing(repeated)}. Give each its own name; "
            "if the real header is in a later row, give its number with header= (--header)."
        )
    if not table.columns or not len(table.columns[0]):
        raise ValueError("there is no data in it.")
    table = _take_rows(table, ~_find_summary_rows(table, reading))
    candidates = id_candidates(table, reading)
    id_column = choose_id_column(table, reading, candidates)
    index = None
    if id_column is not None:
        table = _take_rows(table, _sample_mask(table, id_column, reading))
        ids = as_text(table.columns[id_column])
        if np.strings.endswith(ids, ".0").all() and all(text[:-2].isdigit() for text in ids.tolist()):
            ids = np.strings.replace(ids, ".0", "")  # These integers were saved as floats.
        check_ids(ids, table.locate)
        _report_summary_ids(ids.tolist(), reading)
        index = pd.Index(ids.tolist(), name=table.names[id_column] or None)
    reading.possible_ids = possible_ids(table, reading, id_column)
    spare = [table.names[j] or "the unnamed first column" for j in candidates if j != id_column]
    if spare and not (table.id_reason and candidates == [0]):
        _report_left_out(spare, "it seems to hold ids", reading)
    features = _parse_features(
        table, [j for j in range(len(table.names)) if j != id_column and j not in candidates], reading
    )
    if not features:
        split = "If cells were not split, put sep=X on a first line of its own, where X is the separator."
        is_text_file = table.typed is None and not table.literal
        raise ValueError(
            "no column is left to use as a feature. If the first column is one, pass id=False (--no-id). "
            + (split if is_text_file else "To keep a column as categories, name it with text= (--text).")
        )
    frame = pd.DataFrame(features, index=index)
    if index is not None:
        return frame
    empty = np.flatnonzero(frame.isna().all(axis=1))
    if empty.size:
        reading.cautions.append(
            f"{count(empty.size, 'sample')} with no values (first: {table.locate(empty[0])}) stayed in place, "
            "since rows are paired by position. Delete any that is not a sample."
        )
    return frame


def _take_rows(table: RawTable, keep: np.ndarray) -> RawTable:
    if keep.all():
        return table
    rows = np.flatnonzero(keep)
    return replace(
        table,
        columns=[column[rows] for column in table.columns],
        typed=table.typed and [mask[rows] for mask in table.typed],
        locate=lambda i: table.locate(rows[i]),
    )


def _sample_mask(table: RawTable, id_column: int, reading: Reading) -> np.ndarray:
    """Return a mask of the rows that are samples, which excludes empty rows and a row of units below the header."""
    ids = as_text(table.columns[id_column])
    keep = np.ones(len(ids), dtype=bool)
    for i in np.flatnonzero(ids == "").tolist():
        keep[i] = any(row_as_text(table, i))
    first = int(np.argmax(keep))
    units = table.columns[id_column].dtype == TEXT and ids[first].lower().strip("[]()") in ("", "-", "unit", "units")
    if units and keep.sum() > 1 and not any(map(is_number, row_as_text(table, first))):
        keep[first] = False
        reading.cautions.append(f"skipped {table.locate(first)}, which has no id and no numbers, as a row of units.")
    return keep


def _parse_features(table: RawTable, indices: list[int], reading: Reading) -> dict[str, np.ndarray | pd.Categorical]:
    """Parse the columns at `indices`, leaving out dates and free text unless the user or a model asks for them."""
    # Drop the ids first, so that they do not count as evidence about the decimal mark.
    table = replace(
        table,
        names=[table.names[j] for j in indices],
        columns=[table.columns[j] for j in indices],
        typed=table.typed and [table.typed[j] for j in indices],
    )
    text = folded(reading.text)
    expected = folded(reading.features)
    parser = ColumnParser(table, reading)
    features = {}
    dates = []
    labels = []
    for j, name in enumerate(table.names):
        column = table.columns[j]
        values = column_of_labels(name, column, reading, literal=True) if fold(name) in text else parser.parse(j)
        guessed = isinstance(values, pd.Categorical) and fold(name) not in text and fold(name) not in expected
        if guessed and is_date_column(column):
            dates.append(name)
        elif guessed and _is_mostly_unique(values):
            labels.append(name)
        else:
            features[name] = values
            if isinstance(values, pd.Categorical):
                _report_near_duplicates(name, values, reading)
            elif _DATE_NAME.search(name) and _could_be_day_counts(values):
                reading.cautions.append(f"{name!r} is used as numbers, but may be dates that lost their format.")
    _report_left_out(dates, "dates are not features", reading)
    _report_left_out(labels, "text that hardly ever repeats is an id or a remark", reading)
    kinds = [f"{name} ({len(v.categories)})" for name, v in features.items() if isinstance(v, pd.Categorical)]
    if kinds:
        reading.notes.append(f"read as categories: {listing(kinds)}.".replace("'", ""))
    return features


def _report_left_out(names: list[str], reason: str, reading: Reading) -> None:
    if names:
        keep = "id= (--id) makes a column the ids, and text= (--text) keeps it as categories."
        reading.cautions.append(f"left out {listing(names)}: {reason}. {keep}")


def _report_near_duplicates(name: str, values: pd.Categorical, reading: Reading) -> None:
    """Warn about labels that differ only in case or spacing. They are not merged: "AA" and "Aa" are two genotypes."""
    seen: dict[str, str] = {}
    for label in values.categories:
        earlier = seen.setdefault(fold(unicodedata.normalize("NFKC", label)).rstrip("."), label)
        if earlier != label:
            reading.cautions.append(f"in {name!r}, {earlier!r} and {label!r} count as different categories.")
            return


def _could_be_day_counts(values: np.ndarray) -> bool:
    """Return whether numbers could be dates from 1927 to 2064, which spreadsheets store as days since 1900."""
    days = pd.Series(values).dropna()
    return days.dtype.kind == "f" and not days.empty and bool((days.between(10_000, 60_000) & (days % 1 == 0)).all())


def _is_mostly_unique(values: pd.Categorical) -> bool:
    present = pd.Series(values).dropna()
    return present.nunique() >= _MIN_UNIQUE_LABELS and present.nunique() > 0.8 * len(present)


def _find_summary_rows(table: RawTable, reading: Reading) -> np.ndarray:
    """Return a mask of the rows from a total or mean to the end of the table, if only statistics follow it.

    Empty rows directly above are included.
    """
    size = len(table.columns[0])
    labels: dict[int, str] = {}
    for i in range(size - 1, 1, -1):
        cells = row_as_text(table, i)
        if any(cells):
            label = _statistic_label(table, cells)
            if label is None:
                break
            labels[i] = label
    start = min((i for i, label in labels.items() if _SUMMARIES.fullmatch(_normalise(label))), default=size)
    for i in sorted(labels):
        if i >= start:
            reading.cautions.append(f"skipped {table.locate(i)}, {labels[i]!r}, which sums up the others.")
    filled = start
    while start < size and filled > 2 and not any(row_as_text(table, filled - 1)):
        filled -= 1
    return np.arange(size) >= filled


def _report_summary_ids(ids: list[str], reading: Reading) -> None:
    """Warn about samples named like statistics: by a full word in any row, or by an abbreviation in the last rows."""
    suspects = []
    at_end = True
    for label in reversed(ids):
        at_end = at_end and _is_statistic(label)
        if at_end or _SUMMARIES.fullmatch(_normalise(label)) or _STATISTICS.fullmatch(_normalise(label)):
            suspects.append(label)
    if suspects and len(suspects) < len(ids):
        reading.cautions.append(
            f"kept {listing(reversed(suspects))} among the samples. Delete any that only sums up the others."
        )


def _statistic_label(table: RawTable, cells: list[str]) -> str | None:
    """Return the statistic that a row is named after, if that is its only word and occurs once in its column."""
    words = [j for j, cell in enumerate(cells) if not is_missing(cell) and not is_number(cell)]
    if not words and _QUANTILE.fullmatch(cells[0]):
        return cells[0]
    if len(words) != 1 or not _is_statistic(cells[words[0]]):
        return None
    label = cells[words[0]]
    return label if (table.columns[words[0]] == label).sum() == 1 else None


def _is_statistic(label: str) -> bool:
    return any(pattern.fullmatch(_normalise(label)) for pattern in (_SUMMARIES, _STATISTICS, _ABBREVIATIONS))


def _normalise(label: str) -> str:
    """Return a label in lower case, without punctuation or a trailing remark such as "(n=4)"."""
    return " ".join(re.findall(r"[^\W_]+", label.partition(" (")[0].lower()))
