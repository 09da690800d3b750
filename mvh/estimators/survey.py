"""What each column of a training view holds: numbers and their moments, or labels and their classes."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Table, are_words
from mvh.data.messages import plain
from mvh.data.numerals import is_number
from mvh.estimators import limits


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
    """Read a view in chunks of rows. With `all_labels`, numbers count as labels too."""
    classes = _find_classes(table, all_labels)
    numeric = np.setdiff1d(np.arange(table.width), list(classes))
    count, mean, squares = np.zeros((3, table.width))
    low, high = np.full((2, table.width), np.nan)
    whole = np.ones(table.width, bool)
    parts = list(limits.chunks(len(table), table.width))
    for rows in parts:
        x = table.take(rows).numbers(numeric)
        count[numeric] += np.sum(~np.isnan(x), axis=0)
        low[numeric] = np.fmin(low[numeric], np.fmin.reduce(x))
        high[numeric] = np.fmax(high[numeric], np.fmax.reduce(x))
        whole[numeric] &= ~np.any(np.abs(x - x.round()) > 0, axis=0)
    # Moments of the values moved into [0, 1]: neither a large offset nor an extreme scale loses digits.
    span = np.where(high > low, high - low, 1.0)
    for rows in parts:
        x = (table.take(rows).numbers(numeric) - low[numeric]) / span[numeric]
        mean[numeric] += np.nansum(x, axis=0) / count[numeric].clip(1)
        squares[numeric] += np.nansum(x**2, axis=0) / count[numeric].clip(1)
    std = np.sqrt((squares - mean**2).clip(0)) * span
    mean = low + mean * span
    for position, labels in classes.items():
        count[position], low[position], high[position] = 1, 0, len(labels) - 1
    return Survey(classes, count, low, high, whole, mean, std)


def looks_like_classes(table: Table) -> bool:
    """Whether a target is one column of whole numbers that name classes, rather than measure something."""
    if table.width != 1:
        return False
    labels = table.labels(np.arange(1))
    if are_words(labels).any():
        return False
    values, counts = np.unique(labels[~pd.isna(labels)].astype(np.float64), return_counts=True)
    if len(values) < 2 or not np.all(np.isfinite(values) & (values == values.round())):
        return False
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    few = len(values) <= 20 and counts.mean() >= 2
    return bool(few or (numbered and counts.min() >= 5))


def _find_classes(table: Table, all_labels: bool) -> dict[int, list[Any]]:
    dtypes = table.dtypes
    positions = np.flatnonzero([all_labels or dtype.kind not in "biuf" for dtype in dtypes])
    if not len(positions):
        return {}
    classes = {}
    for position, labels in zip(positions.tolist(), table.labels(positions).T, strict=True):
        where = f"Column {table.column(position)!r} of view {table.name!r}"
        seen = labels[~pd.isna(labels)]
        try:
            distinct = pd.unique(seen)
        except TypeError as error:
            raise ValueError(f"{where} holds collections. Give each cell one number or one label.") from error
        if not len(seen):
            continue
        if isinstance(dtypes[position], pd.CategoricalDtype):
            found = ordered(map(plain, dtypes[position].categories))  # scikit-learn's metrics assume sorted classes.
        elif all_labels or _is_text(seen, distinct):
            if not all_labels and all(isinstance(label, str) and is_number(label.strip()) for label in distinct):
                raise ValueError(
                    f"{where} holds numbers written as text, such as {distinct[are_words(distinct)][0]!r}. Convert"
                    " them, or read the file with mvh.read_views. If they are classes, make it a pandas category."
                )
            if not all_labels and len(distinct) > max(10, 0.9 * len(seen)):
                raise ValueError(
                    f"{where} is text that differs in nearly every row, such as {seen[0]!r}. If it is an id, make it"
                    " the index. If it holds numbers, convert it. If it holds classes, make it a pandas category."
                )
            found = ordered(distinct)
        else:
            continue
        if infinite := [row for row, label in enumerate(labels) if label in (np.inf, -np.inf)]:
            raise ValueError(f"{table.where(infinite[0], position)} is infinite. Use NaN for a missing value.")
        if len(found) > limits.MAX_CLASSES:
            raise ValueError(
                f"{where} has {len(found):,} classes, and the limit is {limits.MAX_CLASSES:,}. Merge some."
            )
        classes[position] = found
    return classes


def _is_text(seen: np.ndarray, distinct: np.ndarray) -> bool:
    """A column of mostly numbers is numeric, so that a stray word in it is reported."""
    words = are_words(distinct)
    return bool(words.mean() >= 0.5 and are_words(seen).mean() > 0.5)


def ordered(labels: Any) -> list[Any]:
    """Distinct labels, sorted. Whole numbers become integers again, as gaps force them to be floats."""
    labels = list(labels)
    if all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in labels):
        labels = [x if isinstance(x, int) else int(x) for x in labels]
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=str)
