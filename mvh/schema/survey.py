"""What each column of a training view holds: numbers and their moments, or labels and their classes.

The classes in a training view's columns of labels, counted a chunk of rows at a time.
"""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from mvh._streams import Summary, empty, merged, summarise
from mvh.data.containers import Table, are_words
from mvh.data.io.cells import is_number
from mvh.data.messages import plain
from mvh.schema import limits
from mvh.training import multihost


@dataclasses.dataclass
class Tally:
    """How often each label of a column occurs, in order of first appearance."""

    counts: Counter[Any] = dataclasses.field(default_factory=Counter)
    categories: list[Any] | None = None
    """Those of a pandas category."""

    @property
    def cut_short(self) -> bool:
        """Whether there are so many labels that they can't be classes. Counting stops there."""
        return len(self.counts) > 2 * limits.MAX_CLASSES


def tally_labels(table: Table, positions: np.ndarray) -> dict[int, Tally]:
    """Flat column -> its tally over the rows of all the processes. Each may name other columns."""
    own, dtypes = {position: Tally() for position in positions.tolist()}, table.dtypes
    for position, tally in own.items():
        if isinstance(dtypes[position], pd.CategoricalDtype):
            tally.categories = [plain(label) for label in dtypes[position].categories]
    for rows in limits.chunks(len(table), table.width):
        if not (open_ := [position for position, tally in own.items() if not tally.cut_short]):
            break
        for position, (codes, labels) in zip(
            open_, (part := table.take(rows)).factorized(np.array(open_)), strict=True
        ):
            for code, n in enumerate(np.bincount(codes[codes >= 0]).tolist()):
                if labels[code] in (np.inf, -np.inf):
                    where = part.where(int(np.argmax(codes == code)), position)
                    raise ValueError(f"{where} is infinite. Use NaN for a missing value.")
                if labels[code] is not None:
                    own[position].counts[labels[code]] += n
    total: dict[int, Tally] = {}
    for theirs in multihost.gather(own, f"the labels of view {table.name!r}"):
        for position, tally in theirs.items():
            ours = total.setdefault(position, Tally())
            ours.counts.update(tally.counts)
            if tally.categories is not None:
                ours.categories = [*(ours.categories or ()), *tally.categories]
    return dict(sorted(total.items()))


def find_classes(table: Table, all_labels: bool) -> dict[int, list[Any]]:
    """Flat column -> its sorted classes, for the columns of labels. With `all_labels`, numbers count as labels too."""
    positions = np.flatnonzero([all_labels or dtype.kind not in "biuf" for dtype in table.dtypes])
    classes = {}
    for position, tally in tally_labels(table, positions).items():
        where, distinct = f"Column {table.column(position)!r} of view {table.name!r}", np.fromiter(tally.counts, object)
        if not len(distinct):
            continue
        if tally.categories is not None:  # scikit-learn's metrics assume sorted classes.
            found = ordered(dict.fromkeys([*tally.categories, *distinct]))
        elif all_labels or _is_text(distinct, np.array(list(tally.counts.values()))):
            if not all_labels and all(isinstance(label, str) and is_number(label.strip()) for label in distinct):
                raise ValueError(
                    f"{where} holds numbers written as text, such as {distinct[are_words(distinct)][0]!r}. Convert"
                    " them, or read the file with mvh.read_views. If they are classes, make it a pandas category."
                )
            if not all_labels and len(distinct) > max(10, 0.9 * tally.counts.total()):
                raise ValueError(
                    f"{where} is text that differs in nearly every row, such as {distinct[0]!r}. If it is an id,"
                    " make it the index. If it holds numbers, convert it. If it holds classes, make it a pandas"
                    " category."
                )
            found = ordered(distinct)
        else:
            continue
        if len(found) > limits.MAX_CLASSES:
            raise ValueError(
                f"{where} has {'at least ' * tally.cut_short}{len(found):,} classes, and the limit is"
                f" {limits.MAX_CLASSES:,}. Merge some."
            )
        classes[position] = found
    return classes


def _is_text(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """A column of mostly numbers is numeric, so that a stray word in it is reported."""
    words = are_words(distinct)
    return bool(words.mean() >= 0.5 and counts[words].sum() > 0.5 * counts.sum())


def ordered(labels: Any) -> list[Any]:
    """Distinct labels, sorted. Whole numbers become integers again, as gaps force them to be floats."""
    labels = list(labels)
    if all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in labels):
        labels = [x if isinstance(x, int) else int(x) for x in labels]
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=str)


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
    total = merged(multihost.gather(own, f"the survey of view {table.name!r}"), (table.width,))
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
