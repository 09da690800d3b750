"""The caller's rows as frames: their order in time, and where each sequence starts."""

import dataclasses
import graphlib
import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mvh._arrays import as_array
from mvh.data.containers import Name, Table
from mvh.data.views import Views
from mvh.schema import limits


class Frames(NamedTuple):
    """An `Input` that also knows the first row of each sequence."""

    tables: dict[Name, Table]
    n_rows: int
    ids: pd.Index | None
    starts: np.ndarray
    labelled: bool
    """Whether the caller said which sequence each row is in."""


@dataclasses.dataclass(frozen=True)
class Trail:
    """Goes with a chunk of encoded rows, and ties it to the chunks before."""

    first: np.ndarray
    """Which of its rows begin a sequence."""
    filters: dict[Any, Any]
    """The filters of one pass through the chunks, which have seen the earlier ones."""
    found: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """What those that have been through this chunk gave."""


def in_time_order(views: Views) -> Views:
    """A join puts the rows that the first view lacks last. Put them back between their neighbours."""
    first = next(iter(views._tables.values())).rows
    if views.index is None or isinstance(first, range) or not len(first) or first[-1] >= 0:
        return views
    if (np.diff(first[: np.sum(first >= 0)]) <= 0).any() or (first[np.sum(first >= 0) :] >= 0).any():
        return views  # The caller has put them in another order already.
    places = [as_array(table.rows) for table in views._tables.values()]
    orders = [np.argsort(rows)[np.sum(rows < 0) :] for rows in places]
    if complete := [order for order in orders if len(order) == len(first)]:
        return views[complete[0]]
    if all(views.index[order].is_monotonic_increasing for order in orders):
        return views[views.index.argsort()]
    merged: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter(dict.fromkeys(range(len(first)), ()))
    for before, after in (pair for order in orders for pair in itertools.pairwise(order.tolist())):
        merged.add(after, before)
    try:
        return views[list(merged.static_order())]
    except graphlib.CycleError:
        raise ValueError("The views have their rows in different orders. Put each in time order.") from None


def time_order(views: Views) -> np.ndarray:
    """The positions of the rows from first to last, for views that are each in time order."""
    ordered = in_time_order(views)
    if views.index is None or ordered is views:
        return np.arange(views.shape[0])
    return views.index.get_indexer(ordered.index)


def split_sequences(views: Views, name: Name | None) -> tuple[Views, np.ndarray | None]:
    """The views but for the one that names each row's sequence; and if it is there, each sequence's first row."""
    table = next((table for key, table in views._tables.items() if name is not None and str(key) == str(name)), None)
    if table is None:
        return views, None
    if table.width != 1:
        raise ValueError(f"View {name!r} must be one column, naming each row's sequence; it has {table.width}.")
    if len(views) == 1:
        raise ValueError(f"X holds only {name!r}, which names the sequences. Pass the other views too.")
    others = object.__new__(Views)._set((t for t in views._tables.values() if t is not table), views._notes)
    return others, _starts(table)


def _starts(table: Table) -> np.ndarray:
    starts: dict[Any, int] = {}
    last = None
    for rows in limits.chunks(len(table), 1):
        labels = table.take(rows).labels(np.zeros(1, int))[:, 0]
        if (gaps := pd.isna(labels)).any():
            raise ValueError(
                f"{table.where(rows.start + int(gaps.argmax()), 0)} is missing. Name every row's sequence."
            )
        for i in np.flatnonzero(labels != np.append(np.array([last], object), labels[:-1])):
            if starts.setdefault(labels[i], rows.start + i) != rows.start + i:
                raise ValueError(
                    f"{table.where(rows.start + i, 0)} goes back to the sequence {labels[i]!r}. Sort the rows by"
                    " sequence, and by time within each."
                )
        last = labels[-1]
    return np.array(list(starts.values()), int)
