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
        """Columns that hold one value, give or take the rounding of some arithmetic in single or double precision.

        That includes a difference that should have been 0. It is a small multiple of the precision of its terms, and
        so has only a few bits, where a column in tiny units has them all.
        """
        ends = np.nan_to_num(np.stack([self.low, self.high]))
        size, span = np.abs(ends).max(axis=0), np.where(self.high > self.low, ends[1] / 2 - ends[0] / 2, 0)
        with np.errstate(over="ignore"):
            single = np.all(ends.astype(np.float32) == ends, axis=0) & ~self.whole
        rounding = np.where(single, 4 * np.finfo(np.float32).eps, np.where(self.whole, 1, 16) * np.finfo(float).eps)
        few_bits = np.all(np.frexp(ends)[0] * 2**8 % 1 == 0, axis=0)
        return ~self.empty & ((span <= rounding * size) | (few_bits & (size < 1e-12)))

    @property
    def plausible_range(self) -> np.ndarray:
        """(2, columns): the range of the values, with a margin on each side that new ones should stay well within.

        The margin is about twice the range. It is wider for few values, and up to 30 times the range for a heavy tail,
        which shows as skew or as a range of many deviations. A constant column has no bounds.
        """
        with np.errstate(all="ignore"):
            span = self.high - self.low
            asymmetry = (self.high - self.mean) / (self.mean - self.low)
            tail = np.maximum.reduce([asymmetry, 1 / asymmetry, (span / self.std) ** 2 / 20])
            margin = span * tail.clip(2, 30) * (1 + 20 / self.count)
            bounds = np.stack([self.low - margin, self.high + margin])
        return np.where(np.isnan(bounds) | self.constant, [[-np.inf], [np.inf]], bounds)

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
