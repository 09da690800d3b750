"""Rows as the frames of sequences: their order in time, and the row at which each sequence starts."""

import graphlib
import itertools
from typing import Any

import numpy as np
import pandas as pd

from mvh._arrays import as_array
from mvh.data.containers import Name, Table
from mvh.data.views import Views
from mvh.schema import limits


def in_time_order(views: Views) -> Views:
    """Restore the time order of joined views, each of which was in time order on its own.

    The outer join puts the rows that the first view lacks at the end. They are moved back by following a view that has
    every row, or else the ids if every view is sorted by id, or else a topological sort of the views' orders.
    """
    first = next(iter(views._tables.values())).rows
    if views.index is None or isinstance(first, range) or not len(first) or first[-1] >= 0:
        return views
    if (np.diff(first[: np.sum(first >= 0)]) <= 0).any() or (first[np.sum(first >= 0) :] >= 0).any():
        return views  # The caller has put them in another order already.
    source_rows = [as_array(table.rows) for table in views._tables.values()]
    orders = [np.argsort(rows)[np.sum(rows < 0) :] for rows in source_rows]
    complete = [order for order in orders if len(order) == len(first)]
    if complete:
        return views[complete[0]]
    if all(views.index[order].is_monotonic_increasing for order in orders):
        return views[views.index.argsort()]
    graph: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter(dict.fromkeys(range(len(first)), ()))
    for before, after in (pair for order in orders for pair in itertools.pairwise(order.tolist())):
        graph.add(after, before)
    try:
        return views[list(graph.static_order())]
    except graphlib.CycleError:
        raise ValueError("The views have their rows in different orders. Put each in time order.") from None


def time_order(views: Views) -> np.ndarray:
    """Return the row indices from first to last in time, for views that are each in time order."""
    ordered = in_time_order(views)
    if views.index is None or ordered is views:
        return np.arange(views.shape[0])
    return views.index.get_indexer(ordered.index)


def split_sequences(views: Views, name: Name | None) -> tuple[Views, np.ndarray | None]:
    """Separate the view that says which sequence each row belongs to from the other views.

    Args:
        views: the caller's views.
        name: the name of the view of sequence labels, or None.

    Returns:
        The other views, and the first row of each sequence, which is None if there is no view of that name.
    """
    table = next((table for key, table in views._tables.items() if name is not None and str(key) == str(name)), None)
    if table is None:
        return views, None
    if table.width != 1:
        raise ValueError(f"View {name!r} must be one column, naming each row's sequence; it has {table.width}.")
    if len(views) == 1:
        raise ValueError(f"X holds only {name!r}, which names the sequences. Pass the other views too.")
    others = object.__new__(Views)._set((t for t in views._tables.values() if t is not table), views._notes)
    return others, _sequence_starts(table)


def _sequence_starts(table: Table) -> np.ndarray:
    """Return the first row of each sequence. A missing label, or a sequence that is not contiguous, is an error."""
    starts: dict[Any, int] = {}
    last = None
    for rows in limits.chunks(len(table), 1):
        labels = table.take(rows).labels(np.zeros(1, int))[:, 0]
        missing = pd.isna(labels)
        if missing.any():
            raise ValueError(
                f"{table.where(rows.start + int(missing.argmax()), 0)} is missing. Name every row's sequence."
            )
        for i in np.flatnonzero(labels != np.append(np.array([last], object), labels[:-1])):
            if starts.setdefault(labels[i], rows.start + i) != rows.start + i:
                raise ValueError(
                    f"{table.where(rows.start + i, 0)} goes back to the sequence {labels[i]!r}. Sort the rows by"
                    " sequence, and by time within each."
                )
        last = labels[-1]
    return np.array(list(starts.values()), int)
