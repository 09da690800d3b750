"""Tell a spreadsheet's rows of totals and statistics from its samples."""

import re

import numpy as np

from mvh.data.cells import is_gap, row_as_text
from mvh.data.messages import listing
from mvh.data.numerals import is_number
from mvh.data.reading import RawTable, Reading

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
