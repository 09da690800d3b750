"""Put training rows in an order that follows from their values, and find which of them depend on each other.

Every model is fitted to rows in this order, so neither its folds, its minibatches nor its subsamples can depend on how
the caller's table was sorted. Rows depend on each other if the caller names their groups or their times, or if they
are copies of one row.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mvh._arrays import pieces
from mvh._encoded import Data, Encoded
from mvh._folds import Grouping
from mvh._streams import reordered, summary
from mvh.data.messages import count, plain
from mvh.data.views import Views
from mvh.schema.sequences import time_order
from mvh.training import multihost

_LEAST_DISTINCT_ROWS = 30
"""With fewer, equal rows are taken to be a few patterns that new rows will show again."""
_ROWS_TO_PROBE = 8
"""Times the square root of the number of rows, a sample that holds 32 equal pairs if every row has one copy."""


class Dependence(NamedTuple):
    """What the caller says of the rows, as integer codes in the order of the rows."""

    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    serial: bool = False


class _Fingerprints(NamedTuple):
    """Numbers that stand for each row."""

    key: np.ndarray
    """A smooth function of the row's standardised values, which ignores the order and the units of the columns."""
    halves: np.ndarray
    """(rows, 2): a hash of the row's values in each half of the columns."""


def read_dependence(views: Views, groups: Any, time: Any) -> Dependence:
    """Check `fit`'s arguments of these names against the rows of `views`."""
    flag = time is None or isinstance(time, bool | np.bool_)
    if flag and time and multihost.is_single_process() and np.any(np.diff(order := time_order(views)) < 0):
        flag, time = False, np.argsort(order)  # The join has put the rows that the first view lacks last.
    found = Dependence(
        None if groups is None else _codes(views, groups, "groups"),
        None if flag else _codes(views, time, "time"),
        bool(time) if flag else True,
    )
    if found.groups is not None and not found.groups.any():
        raise ValueError("groups puts every row in one group, so none can be held out. Name at least two groups.")
    return found


def arranged(data: Data, dependence: Dependence, *, streams: bool) -> tuple[Encoded, list[str]]:
    """The rows in their standard order with their grouping, and notes on them.

    Data that a model `streams` and that is larger than one sample keeps its order, unless it has groups, times or
    many copies: sorting it would take a pass and memory for each row. Its folds are random all the same.
    """
    n_rows = len(next(iter(data.values())))
    groups, times, serial = dependence
    if serial and times is None:
        if groups is None:
            return Encoded(data, Grouping(n_rows, serial=True)), []
        times = np.arange(n_rows)
    notes = _series_notes(data) if groups is None and not serial else []
    large = streams and Encoded(data).sample_size() < n_rows
    if large and groups is None and not serial and not _has_many_copies(data):
        return Encoded(data, Grouping(n_rows)), notes

    key, halves = _fingerprints(data, range(n_rows))
    whole = halves.sum(axis=1)
    if groups is None and not serial and (groups := _copies(halves)) is not None:
        repeats = n_rows - len(np.unique(groups))
        notes.append(
            f"{count(repeats, 'row')} of {n_rows:,} {'repeats' if repeats == 1 else 'repeat'} an earlier row. Copies"
            " count in the fit, and are held out together. If they are separate observations, pass"
            " groups=range(n_rows) to fit."
        )
    order = np.lexsort([whole, key] if times is None else [whole, key, times])
    if groups is None and serial:
        return _in_order(data, order, Grouping(n_rows, serial=True)), notes
    # Groups are numbered by their first row in that order and then shuffled, so their names don't matter either.
    numbers = np.arange(n_rows) if groups is None else pd.factorize(groups[order])[0]
    labels = np.random.default_rng(0).permutation(numbers.max() + 1)[numbers]
    by_group = np.argsort(labels, kind="stable")
    grouped = numbers.max() + 1 < n_rows
    return _in_order(data, order[by_group], Grouping(n_rows, labels[by_group] if grouped else None)), notes


def _in_order(data: Data, order: np.ndarray, grouping: Grouping) -> Encoded:
    return Encoded({name: reordered(x, order) for name, x in data.items()}, grouping, order)


def _codes(views: Views, values: Any, argument: str) -> np.ndarray:
    """The rank of each row's value among the distinct ones, over the rows of all the processes."""
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if np.ndim(values) != 1:
        flag = ", or True if the rows are in time order" if argument == "time" else ""
        raise ValueError(f"{argument} must have one value for each row, such as a column of a DataFrame{flag}.")
    if isinstance(values, pd.Series) and views.index is not None and not values.index.equals(views.index):
        if values.index.has_duplicates:
            twice = plain(values.index[values.index.duplicated()][0])
            raise ValueError(f"{argument} has the id {twice!r} twice. Keep one, or pass an array to pair by position.")
        values = values.reindex(views.index)
    values = pd.Series(values)
    if len(values) != views.shape[0]:
        raise ValueError(f"{argument} has {count(len(values), 'value')}, and the views have {views.shape[0]:,} rows.")
    if values.isna().any():
        row = int(values.isna().argmax())
        name = row if views.index is None else plain(views.index[row])
        raise ValueError(f"{argument} has no value for row {name!r}. Give every row one.")
    if argument == "time" and pd.api.types.infer_dtype(values) == "string":
        try:
            values = pd.to_datetime(values, format="ISO8601", utc=True)
        except ValueError:
            raise ValueError(
                f"time holds text, such as {values.iloc[0]!r}, whose order is ambiguous. Give numbers or dates, or"
                " write them as 2024-01-31 12:00."
            ) from None
    return pd.factorize(pd.concat(multihost.gather(values, argument)), sort=argument == "time")[0]


def _fingerprints(data: Mapping[str, Any], rows: range | np.ndarray) -> _Fingerprints:
    key, halves = np.zeros(len(rows)), np.zeros((len(rows), 2), np.uint64)
    summaries = [summary(x) for x in data.values()]
    mean, std, low, high = (
        np.nan_to_num(np.concatenate([getattr(found, field).ravel() for found in summaries]))
        for field in ("mean", "std", "low", "high")
    )
    std = np.where(std > 0, std, 1)
    # The shape of a column's distribution tells it from the others, wherever it stands and whatever its units.
    skew, span = (high + low - 2 * mean) / std, (high - low) / std
    linear, quadratic = np.sin(3 * skew) * (1.5 + np.sin(span)), np.cos(2 * span) / (1 + span)
    side = np.argsort(np.argsort(span, kind="stable")) % 2
    weights = np.random.default_rng(0).integers(2**64, size=len(mean), dtype=np.uint64) | np.uint64(1)
    weights = weights[:, None] * (side[:, None] == np.arange(2))
    start = 0
    for part in pieces(rows, len(mean)):
        values = np.hstack([x[part].reshape(len(part), -1) for x in data.values()])
        standard = np.nan_to_num((values - mean) / std, copy=False, nan=0.0)
        bits = np.nan_to_num(values + np.float32(0), copy=False, nan=np.pi).view(np.uint32)  # The sum turns -0 into 0.
        key[start : start + len(part)] = standard @ linear + standard**2 @ quadratic
        halves[start : start + len(part)] = (bits ^ bits >> 16).astype(np.uint64) @ weights
        start += len(part)
    return _Fingerprints(key.astype(np.float32), halves)


def _copies(halves: np.ndarray) -> np.ndarray | None:
    """A label for each row that is equal among copies; None if there are none, or if equal rows arise by chance.

    Where rows are equal by chance, as in a few yes/no columns, far more of them agree in half of their columns. So they
    count as copies only if half of the columns are enough to tell most of the repeated rows from all others. A row that
    is far commoner than the others, such as one of zeros, is a value that new rows will take too.
    """
    _, first, labels, counts = np.unique(halves.sum(axis=1), return_index=True, return_inverse=True, return_counts=True)
    if len(counts) < _LEAST_DISTINCT_ROWS or counts.max() == 1:
        return None
    told_apart = [~pd.Series(half).duplicated(keep=False).to_numpy() for half in halves[first].T]
    if max(alone[counts > 1].mean() for alone in told_apart) < 0.8:
        return None
    common = counts > 10 * np.median(counts)
    if common.sum() < _LEAST_DISTINCT_ROWS // 3:  # Many such rows are an oversampled class.
        labels = np.where(common[labels], len(counts) + np.arange(len(labels)), labels)
    return labels if len(np.unique(labels)) < len(labels) else None


def _has_many_copies(data: Data) -> bool:
    """Whether a random sample shows that a tenth or more of the rows are copies."""
    n_rows = len(next(iter(data.values())))
    size = min(_ROWS_TO_PROBE * math.isqrt(n_rows), n_rows)
    rows = np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))
    labels = _copies(_fingerprints(data, rows).halves)
    return labels is not None and size - len(np.unique(labels)) >= 0.1 * size**2 / (2 * n_rows)


def _series_notes(data: Data) -> list[str]:
    """A note if the first rows look like a series: each is nearer to the one before it than to earlier ones.

    Rows that are sorted by class are near each other too, but no nearer to the first neighbour than to the fourth.
    """
    size = Encoded(data).sample_size(256)
    if size < 50:
        return []
    tables = [x[:size].reshape(size, -1) / np.maximum(summary(x).std.ravel(), 1e-30) for x in data.values()]
    rows = np.hstack(tables)
    near, further = (np.median(np.nansum((rows[lag:] - rows[:-lag]) ** 2, axis=1)) for lag in (1, 4))
    if not 2 * near < further:
        return []
    return [
        "Neighbouring rows resemble each other, as in a time series, so validation on random rows will favour a model"
        " that memorises them. If they are in time order, pass time=True to fit (--in-time-order)."
    ]
