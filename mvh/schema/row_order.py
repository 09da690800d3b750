"""Put training rows in a canonical order that depends only on their values, and group the dependent ones.

Every model is fitted to rows in this order, so its folds, minibatches and subsamples cannot depend on how the caller's
table was sorted. Rows are dependent if the caller gives their groups or their times, or if they are duplicates.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mvh._arrays import row_chunks
from mvh._encoded import Data, Encoded
from mvh._folds import Grouping
from mvh._streams import reordered, summary
from mvh.data.messages import count, plain
from mvh.data.views import Views
from mvh.schema.sequences import time_order
from mvh.training import multihost

_MIN_DISTINCT_ROWS = 30
"""With fewer distinct rows, equal rows are taken to be common patterns that new data will repeat, not duplicates."""
_PROBE_FACTOR = 8
"""A sample of this many times sqrt(rows) is expected to hold 32 equal pairs if every row has one duplicate."""


class Dependence(NamedTuple):
    """The dependence among rows that the caller has declared.

    Attributes:
        groups: (rows,), an integer code for each row's group, or None.
        times: (rows,), the rank of each row's time among the distinct times, or None.
        serial: whether the rows form a time series. If `times` is None, they are already in time order.
    """

    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    serial: bool = False


def read_dependence(views: Views, groups: Any, time: Any) -> Dependence:
    """Validate the `groups` and `time` arguments of `fit`, and align them with the rows of `views`.

    Args:
        views: the training data.
        groups: a group for each row, or None. A Series is matched by id.
        time: a number or date for each row, True if the rows are already in time order, or None.
    """
    is_flag = time is None or isinstance(time, bool | np.bool_)
    if is_flag and time and multihost.is_single_process():
        order = time_order(views)
        if np.any(np.diff(order) < 0):  # The outer join has moved the rows that the first view lacks to the end.
            is_flag = False
            time = np.argsort(order)
    dependence = Dependence(
        None if groups is None else _integer_codes(views, groups, "groups"),
        None if is_flag else _integer_codes(views, time, "time"),
        bool(time) if is_flag else True,
    )
    if dependence.groups is not None and not dependence.groups.any():
        raise ValueError("groups puts every row in one group, so none can be held out. Name at least two groups.")
    return dependence


def arrange_rows(data: Data, dependence: Dependence, *, streams: bool) -> tuple[Encoded, list[str]]:
    """Put encoded rows in their canonical order, and determine their grouping for validation.

    Args:
        data: the encoded training rows, in the caller's order.
        dependence: what the caller has declared about them.
        streams: whether the model reads its data batch by batch. If so, data that is larger than one subsample keeps
            its order, unless it has groups, times or many duplicates, because sorting would take a pass over the data
            and memory for every row. Its folds are still random.

    Returns:
        The reordered rows with their grouping, and notes for the user.
    """
    n_rows = Encoded(data).n_rows
    groups, times, serial = dependence
    if serial and times is None:
        if groups is None:
            return Encoded(data, Grouping(n_rows, serial=True)), []
        times = np.arange(n_rows)
    notes = _series_notes(data) if groups is None and not serial else []
    large = streams and Encoded(data).sample_size() < n_rows
    if large and groups is None and not serial and not _has_many_duplicates(data):
        return Encoded(data, Grouping(n_rows)), notes

    key, halves = _fingerprints(data, range(n_rows))
    row_hash = halves.sum(axis=1)
    if groups is None and not serial:
        groups = _duplicate_labels(halves)
        if groups is not None:
            notes.append(_duplicates_note(groups))
    order = np.lexsort([row_hash, key] if times is None else [row_hash, key, times])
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


def _integer_codes(views: Views, values: Any, argument: str) -> np.ndarray:
    """Code each row's group or time as an integer, consistently over all the processes. Times get their ranks."""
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


class _Fingerprints(NamedTuple):
    """A sort key and hashes for each row.

    Attributes:
        key: (rows,), a smooth function of the standardised values, which ignores the order and units of the columns.
        halves: (rows, 2), a hash of the values in each half of the columns. Their sum is a hash of the whole row.
    """

    key: np.ndarray
    halves: np.ndarray


def _fingerprints(data: Mapping[str, Any], rows: range | np.ndarray) -> _Fingerprints:
    """Compute the sort key and the hashes of some rows, chunk by chunk."""
    key = np.zeros(len(rows))
    halves = np.zeros((len(rows), 2), np.uint64)
    summaries = [summary(x) for x in data.values()]
    mean, std, low, high = (
        np.nan_to_num(np.concatenate([getattr(stats, field).ravel() for stats in summaries]))
        for field in ("mean", "std", "low", "high")
    )
    std = np.where(std > 0, std, 1)
    # A column's coefficients come from the shape of its distribution, so they ignore its position and its units.
    skew = (high + low - 2 * mean) / std
    span = (high - low) / std
    linear = np.sin(3 * skew) * (1.5 + np.sin(span))
    quadratic = np.cos(2 * span) / (1 + span)
    side = np.argsort(np.argsort(span, kind="stable")) % 2
    weights = np.random.default_rng(0).integers(2**64, size=len(mean), dtype=np.uint64) | np.uint64(1)
    weights = weights[:, None] * (side[:, None] == np.arange(2))
    start = 0
    for part in row_chunks(rows, len(mean)):
        values = np.hstack([x[part].reshape(len(part), -1) for x in data.values()])
        standard = np.nan_to_num((values - mean) / std, copy=False, nan=0.0)
        bits = np.nan_to_num(values + np.float32(0), copy=False, nan=np.pi).view(np.uint32)  # Adding 0 turns -0 into 0.
        key[start : start + len(part)] = standard @ linear + standard**2 @ quadratic
        halves[start : start + len(part)] = (bits ^ bits >> 16).astype(np.uint64) @ weights
        start += len(part)
    return _Fingerprints(key.astype(np.float32), halves)


def _duplicate_labels(halves: np.ndarray) -> np.ndarray | None:
    """Label the rows so that duplicates share a label. Return None if there are none, or if they arise by chance.

    Where rows are equal by chance, as with a few binary columns, far more of them agree in just half of their columns.
    So equal rows count as duplicates only if half of the columns suffice to distinguish most of the repeated rows from
    all the others. A row that is far more common than the rest, such as a row of zeros, is not a duplicate either: it
    is a value that new rows will take too.
    """
    _, first, labels, counts = np.unique(halves.sum(axis=1), return_index=True, return_inverse=True, return_counts=True)
    if len(counts) < _MIN_DISTINCT_ROWS or counts.max() == 1:
        return None
    told_apart = [~pd.Series(half).duplicated(keep=False).to_numpy() for half in halves[first].T]
    if max(alone[counts > 1].mean() for alone in told_apart) < 0.8:
        return None
    common = counts > 10 * np.median(counts)
    if common.sum() < _MIN_DISTINCT_ROWS // 3:  # Many such rows are an oversampled class.
        labels = np.where(common[labels], len(counts) + np.arange(len(labels)), labels)
    return labels if len(np.unique(labels)) < len(labels) else None


def _has_many_duplicates(data: Data) -> bool:
    """Estimate from a random sample whether a tenth or more of the rows are duplicates."""
    n_rows = Encoded(data).n_rows
    size = min(_PROBE_FACTOR * math.isqrt(n_rows), n_rows)
    rows = np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))
    labels = _duplicate_labels(_fingerprints(data, rows).halves)
    return labels is not None and size - len(np.unique(labels)) >= 0.1 * size**2 / (2 * n_rows)


def _duplicates_note(labels: np.ndarray) -> str:
    repeats = len(labels) - len(np.unique(labels))
    return (
        f"{count(repeats, 'row')} of {len(labels):,} {'repeats' if repeats == 1 else 'repeat'} an earlier row. Copies"
        " count in the fit, and are held out together. If they are separate observations, pass"
        " groups=range(n_rows) to fit."
    )


def _series_notes(data: Data) -> list[str]:
    """Return a note if the first rows look like a time series: much closer together at lag 1 than at lag 4.

    Rows that are sorted by class are close to each other too, but equally so at both lags.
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
