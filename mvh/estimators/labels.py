"""The classes in a training view's columns of labels, counted a chunk of rows at a time."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Table, are_words
from mvh.data.messages import plain
from mvh.data.numerals import is_number
from mvh.estimators import limits
from mvh.training import peers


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
    for theirs in peers.gather(own, f"the labels of view {table.name!r}"):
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
