"""What each column of a training view holds: numbers and their moments, or labels and their classes."""

import dataclasses
from typing import Any

import numpy as np

from mvh._summaries import Summary, empty, merged, summarise
from mvh.data.containers import Table, are_words
from mvh.estimators import limits
from mvh.estimators.labels import find_classes, ordered, tally_labels
from mvh.training import peers

__all__ = ["Survey", "looks_like_classes", "ordered", "survey"]


@dataclasses.dataclass(frozen=True)
class Survey:
    """Arrays have one entry for each flat column. For a column of labels they describe positions among its classes."""

    classes: dict[int, list[Any]]
    count: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    summary: Summary
    """Of the numbers in this process's own rows."""

    @property
    def is_label(self) -> np.ndarray:
        """Columns of labels."""
        return np.isin(np.arange(len(self.count)), list(self.classes))

    @property
    def empty(self) -> np.ndarray:
        """Columns that were never observed."""
        return self.count == 0

    @property
    def constant(self) -> np.ndarray:
        """Columns that hold one value, give or take rounding."""
        return ~self.empty & (self.high - self.low <= 2 * np.spacing(np.abs(self.high)))

    @property
    def binary(self) -> np.ndarray:
        """Columns that hold nothing but 0 and 1."""
        return self.empty | (self.whole & (self.low >= 0) & (self.high <= 1))


def survey(table: Table, all_labels: bool) -> Survey:
    """Read a view once, in chunks of rows. With `all_labels`, numbers count as labels too."""
    classes = find_classes(table, all_labels)
    own = _summary(table, np.setdiff1d(np.arange(table.width), list(classes)))
    total = merged(peers.gather(own, f"the survey of view {table.name!r}"), (table.width,))
    count, low, high = total.count.astype(float), total.low, total.high
    mean = np.where(count > 0, total.mean, np.nan)
    for position, labels in classes.items():
        count[position], low[position], high[position] = 1, 0, len(labels) - 1
    return Survey(classes, count, low, high, total.whole, mean, total.std, own)


def looks_like_classes(table: Table) -> bool:
    """Whether a target is one column of whole numbers that name classes, rather than measure something."""
    if table.width != 1:
        return False
    tally = tally_labels(table, np.arange(1))[0]
    labels = np.fromiter(tally.counts, object)
    if tally.cut_short or are_words(labels).any():
        return False
    values, places = np.unique(labels.astype(np.float64), return_inverse=True)
    if len(values) < 2 or not np.all(np.isfinite(values) & (values == values.round())):
        return False
    counts = np.bincount(places, list(tally.counts.values()))
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    few = len(values) <= 20 and counts.mean() >= 2
    return bool(few or (numbered and counts.min() >= 5))


def _summary(table: Table, numeric: np.ndarray) -> Summary:
    """Of these columns; the others count as empty."""
    if not len(numeric):
        found = empty(0)
    elif table.is_numeric and len(numeric) == table.width:
        found = summarise(table.matrix, table.present_rows())
    else:
        parts = (table.take(rows).raw_numbers(numeric) for rows in limits.chunks(len(table), table.width))
        found = merged(map(summarise, parts), numeric.shape)
    found = dataclasses.replace(found, rows=len(table)).placed(numeric, (table.width,))
    if len(infinite := np.flatnonzero(np.isinf(found.low) | np.isinf(found.high))):
        for rows in limits.chunks(len(table), table.width):
            table.take(rows).numbers(infinite)  # It names the cell.
    return found
