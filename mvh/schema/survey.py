"""Survey the columns of a training view: the range and moments of numbers, and the classes of labels.

Rows are read a chunk at a time. In a multi-process fit, the results are pooled over all the processes.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from mvh._streams import Summary, empty_summary, merge_summaries, summarise
from mvh.data.containers import Table, is_non_numeric
from mvh.data.io.cells import is_number
from mvh.data.messages import plain
from mvh.schema import limits
from mvh.training import multihost


@dataclasses.dataclass(frozen=True)
class Survey:
    """Statistics of a view's columns. Every array has one entry for each flat column.

    Attributes:
        classes: flat column -> its sorted classes, for the columns of labels.
        count: the number of observed values, or 1 for a column of labels.
        low: the minimum. For a column of labels, this and `high` are the first and last class index.
        high: the maximum.
        whole: whether every observed value is an integer.
        mean: the mean, or NaN for a column with no numbers.
        std: the standard deviation.
        summary: the summary of the numbers in this process's own rows. The other fields cover all the processes.
    """

    classes: dict[int, list[Any]]
    count: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    summary: Summary

    @property
    def is_label(self) -> np.ndarray:
        """A mask of the columns of labels."""
        return np.isin(np.arange(len(self.count)), list(self.classes))

    @property
    def empty(self) -> np.ndarray:
        """A mask of the columns that were never observed."""
        return self.count == 0

    @property
    def constant(self) -> np.ndarray:
        """A mask of the columns that hold a single value, up to rounding error in single or double precision.

        This includes the residue of a subtraction that should have given 0. Such a residue is a small multiple of the
        precision of its terms, so it has only a few significant bits, whereas a real column in tiny units uses them
        all.
        """
        ends = np.nan_to_num(np.stack([self.low, self.high]))
        size = np.abs(ends).max(axis=0)
        span = np.where(self.high > self.low, ends[1] / 2 - ends[0] / 2, 0)
        with np.errstate(over="ignore"):
            single = np.all(ends.astype(np.float32) == ends, axis=0) & ~self.whole
        rounding = np.where(single, 4 * np.finfo(np.float32).eps, np.where(self.whole, 1, 16) * np.finfo(float).eps)
        few_bits = np.all(np.frexp(ends)[0] * 2**8 % 1 == 0, axis=0)
        return ~self.empty & ((span <= rounding * size) | (few_bits & (size < 1e-12)))

    @property
    def plausible_range(self) -> np.ndarray:
        """Bounds of shape (2, columns) that new values should stay well within: the training range plus a margin.

        The margin on each side is about twice the range. It is wider when there are few values, and up to 30 times the
        range for a heavy tail, which shows as skew or as a range of many standard deviations. A constant column has no
        bounds.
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
        """A mask of the columns that hold nothing but 0 and 1."""
        return self.empty | (self.whole & (self.low >= 0) & (self.high <= 1))


def survey(table: Table, as_labels: np.ndarray) -> Survey:
    """Compute the statistics of a view's columns. In those of the mask `as_labels`, numbers count as labels too."""
    classes = _find_classes(table, as_labels)
    own = _summarise_numeric(table, np.setdiff1d(np.arange(table.width), list(classes)))
    total = merge_summaries(multihost.gather(own, f"the survey of view {table.name!r}"), (table.width,))
    count = total.count.astype(float)
    low = total.low
    high = total.high
    mean = np.where(count > 0, total.mean, np.nan)
    for position, labels in classes.items():
        count[position] = 1
        low[position] = 0
        high[position] = len(labels) - 1
    return Survey(classes, count, low, high, total.whole, mean, total.std, own)


def value_counts(
    table: Table, positions: np.ndarray, read: Callable[[Table, np.ndarray], np.ndarray]
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Map some flat columns to their distinct values, in increasing order, and the number of times that each occurs.

    `read(rows, positions)` gives the values as numbers, of shape (rows, len(positions)).
    """
    own: list[list[tuple[np.ndarray, np.ndarray]]] = [[(np.zeros(0), np.zeros(0, int))] for _ in positions]
    for rows in limits.chunks(len(table), table.width):
        for parts, column in zip(own, read(table.take(rows), positions).T, strict=True):
            parts.append(np.unique(column[~np.isnan(column)], return_counts=True))
    everyone = multihost.gather(own, f"the values of view {table.name!r}")
    found = {}
    for i, position in enumerate(positions.tolist()):
        values, counts = map(np.concatenate, zip(*(part for theirs in everyone for part in theirs[i]), strict=True))
        distinct, inverse = np.unique(values, return_inverse=True)
        found[position] = distinct, np.bincount(inverse, counts).astype(int)
    return found


def summary_of(table: Table, positions: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> Summary:
    """Summarise an elementwise function of the numbers in some flat columns."""
    parts = (function(table.take(rows).numbers(positions)) for rows in limits.chunks(len(table), table.width))
    own = merge_summaries(map(summarise, parts), positions.shape)
    return merge_summaries(multihost.gather(own, f"the survey of view {table.name!r}"), positions.shape)


def looks_like_classes(table: Table) -> bool:
    """Return whether a target is a single column of integers that name classes, rather than measure an amount.

    It is if it has at most 20 values, which occur twice on average, or if its values are consecutive from 0 or 1 and
    each occurs at least five times.
    """
    if table.width != 1:
        return False
    tally = _count_labels(table, np.arange(1))[0]
    labels = np.fromiter(tally.counts, object)
    if tally.truncated or is_non_numeric(labels).any():
        return False
    values, inverse = np.unique(labels.astype(np.float64), return_inverse=True)
    if len(values) < 2 or not np.all(np.isfinite(values) & (values == values.round())):
        return False
    counts = np.bincount(inverse, list(tally.counts.values()))
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    few = len(values) <= 20 and counts.mean() >= 2
    return bool(few or (numbered and counts.min() >= 5))


def sorted_classes(labels: Iterable[Any]) -> list[Any]:
    """Sort distinct labels. Whole numbers become integers again, since missing values force them to be floats."""
    labels = list(labels)
    if all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in labels):
        labels = [x if isinstance(x, int) else int(x) for x in labels]
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=str)


def _summarise_numeric(table: Table, numeric: np.ndarray) -> Summary:
    """Summarise the flat columns `numeric`, with the others as unobserved. An infinite value is an error."""
    if not len(numeric):
        stats = empty_summary(0)
    elif table.is_numeric and len(numeric) == table.width:
        stats = summarise(table.matrix, table.present_rows())
    else:
        parts = (table.take(rows).raw_numbers(numeric) for rows in limits.chunks(len(table), table.width))
        stats = merge_summaries(map(summarise, parts), numeric.shape)
    stats = dataclasses.replace(stats, rows=len(table)).placed(numeric, (table.width,))
    infinite = np.flatnonzero(np.isinf(stats.low) | np.isinf(stats.high))
    if len(infinite):
        for rows in limits.chunks(len(table), table.width):
            table.take(rows).numbers(infinite)  # This raises an error that names the cell.
    return stats


def _find_classes(table: Table, as_labels: np.ndarray) -> dict[int, list[Any]]:
    """Map each flat column of labels to its sorted classes. In those of `as_labels`, numbers count as labels too."""
    positions = np.flatnonzero(as_labels | [dtype.kind not in "biuf" for dtype in table.dtypes])
    classes = {}
    for position, tally in _count_labels(table, positions).items():
        where = f"Column {table.column(position)!r} of view {table.name!r}"
        distinct = np.fromiter(tally.counts, object)
        all_labels = as_labels[position]
        if not len(distinct):
            continue
        if tally.categories is not None:  # scikit-learn's metrics assume sorted classes.
            found = sorted_classes(dict.fromkeys([*tally.categories, *distinct]))
        elif all_labels or _is_text(distinct, np.array(list(tally.counts.values()))):
            if not all_labels and all(isinstance(label, str) and is_number(label.strip()) for label in distinct):
                raise ValueError(
                    f"{where} holds numbers written as text, such as {distinct[is_non_numeric(distinct)][0]!r}. Convert"
                    " them, or read the file with mvh.read_views. If they are classes, make it a pandas category."
                )
            if not all_labels and len(distinct) > max(10, 0.9 * tally.counts.total()):
                raise ValueError(
                    f"{where} is text that differs in nearly every row, such as {distinct[0]!r}. If it is an id,"
                    " make it the index. If it holds numbers, convert it. If it holds classes, make it a pandas"
                    " category."
                )
            found = sorted_classes(distinct)
        else:
            continue
        if len(found) > limits.MAX_CLASSES:
            raise ValueError(
                f"{where} has {'at least ' * tally.truncated}{len(found):,} classes, and the limit is"
                f" {limits.MAX_CLASSES:,}. Merge some."
            )
        classes[position] = found
    return classes


def _is_text(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether a column is mostly words. Any other counts as numeric, so that a stray word in it is reported."""
    words = is_non_numeric(distinct)
    return bool(words.mean() >= 0.5 and counts[words].sum() > 0.5 * counts.sum())


@dataclasses.dataclass
class _LabelCounts:
    """How often each label of a column occurs, in order of first appearance."""

    counts: Counter[Any] = dataclasses.field(default_factory=Counter)
    categories: list[Any] | None = None
    """The declared categories, if the column is a pandas categorical."""

    @property
    def truncated(self) -> bool:
        """Whether counting has stopped, because there are far too many labels for them to be classes."""
        return len(self.counts) > 2 * limits.MAX_CLASSES


def _count_labels(table: Table, positions: np.ndarray) -> dict[int, _LabelCounts]:
    """Count the labels of some flat columns over the rows of all the processes, which may name different columns."""
    own = {position: _LabelCounts() for position in positions.tolist()}
    dtypes = table.dtypes
    for position, tally in own.items():
        if isinstance(dtypes[position], pd.CategoricalDtype):
            tally.categories = [plain(label) for label in dtypes[position].categories]
    for rows in limits.chunks(len(table), table.width):
        active = [position for position, tally in own.items() if not tally.truncated]
        if not active:
            break
        part = table.take(rows)
        for position, (codes, labels) in zip(active, part.factorized(np.array(active)), strict=True):
            for code, n in enumerate(np.bincount(codes[codes >= 0]).tolist()):
                if labels[code] in (np.inf, -np.inf):
                    where = part.where(int(np.argmax(codes == code)), position)
                    raise ValueError(f"{where} is infinite. Use NaN for a missing value.")
                if labels[code] is not None:
                    own[position].counts[labels[code]] += n
    total: dict[int, _LabelCounts] = {}
    for theirs in multihost.gather(own, f"the labels of view {table.name!r}"):
        for position, tally in theirs.items():
            ours = total.setdefault(position, _LabelCounts())
            ours.counts.update(tally.counts)
            if tally.categories is not None:
                ours.categories = [*(ours.categories or ()), *tally.categories]
    return dict(sorted(total.items()))
