"""Fit each column's own dependence on its past, and read rows of sequences as windows."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mvh._arrays import Rows, as_array
from mvh._encoded import Encoded
from mvh._streams import Stream
from mvh.zoo.factor_mixture.energy import FactorMixture
from mvh.zoo.factor_mixture.initializer import start_factors, widen_factors
from mvh.zoo.factor_mixture.scaling import as_parameter
from mvh.zoo.temporal_harmonium.energy import Window, Windows, past_of

LEAST_LAGS, MOST_LAGS = 2, 8
"""The range of the default. Two frames show a velocity."""
_WORTH_A_LAG = 0.02
"""The fall in the mean log variance of the innovations that longer windows must bring."""
_EMPHASIS = 0.25
"""A coordinate's deviation is this power of its natural one. At 0, accelerations would count as much as positions in
choosing the hidden units; at 1, shrinkage would drown them."""
_JITTER = 1e-6
"""Every value is taken to have an error of this share of its column's variance, or a noiseless series would give
precisions beyond float32."""


def frames_at(x: Any, starts: np.ndarray, rows: np.ndarray, lags: int) -> np.ndarray:
    """(rows, lags + 1, flat columns): each row and those before it, with NaN before the start of its sequence."""
    wanted = rows[:, None] - np.arange(lags + 1)
    first = starts[np.searchsorted(starts, rows, side="right") - 1, None]
    distinct, places = np.unique(np.maximum(wanted, first), return_inverse=True)
    frames = x[distinct].reshape(len(distinct), int(np.prod(x.shape[1:])))[places.reshape(wanted.shape)]
    return np.where((wanted < first)[..., None], np.float32(np.nan), frames)


def sampled_frames(data: Mapping[str, Any], starts: np.ndarray, lags: int) -> dict[str, np.ndarray]:
    """`frames_at` evenly spaced rows, in about the memory of one sample of rows."""
    n, size = len(next(iter(data.values()))), Encoded(data).sample_size()
    rows = np.linspace(0, n - 1, min(n, max(size // (lags + 1), min(size, 2000)))).round().astype(int)
    return {name: frames_at(x, starts, rows, lags) for name, x in data.items()}


def choose_lags(data: Mapping[str, Any], starts: np.ndarray) -> int:
    """The fewest that serve the columns' own autoregressions, and leave four rows for each value in a window."""
    n, width = len(next(iter(data.values()))), sum(int(np.prod(x.shape[1:])) for x in data.values())
    most = int(np.clip(min(n // (4 * width) - 1, n // len(starts) // 2), LEAST_LAGS, MOST_LAGS))
    if most == LEAST_LAGS:
        return most
    frames = np.concatenate(list(sampled_frames(data, starts, most).values()), axis=2)
    standard = _standardised(frames)[0]
    orders = range(LEAST_LAGS, most + 1)
    surprise = [2 * np.log(_roots(standard[:, : lags + 1])[:, -1, -1]).mean() + 2 * lags / n for lags in orders]
    return next(lags for lags, value in zip(orders, surprise, strict=True) if value <= min(surprise) + _WORTH_A_LAG)


def start_windows(windows: Windows, frames: Mapping[str, np.ndarray]) -> None:
    """Set the windows from some `frames_at` of each view."""
    for window in windows.each:
        standard, centre, scale = _standardised(window.levels(frames[window.name], np))
        roots = _roots(standard)
        window.centre[...], window.scale[...] = as_parameter(centre), as_parameter(scale)
        window.persistence[...] = as_parameter(roots[:, 1, 0] / np.linalg.norm(roots[:, 1], axis=1))
        window.reach[...] = as_parameter(np.abs(np.nan_to_num(standard)).max(axis=(0, 1)).clip(1))
        if window.joint:
            filters = np.tril(np.linalg.inv(roots)) * roots.diagonal(0, 1, 2)[..., None] ** _EMPHASIS
            window.filters[...] = as_parameter(filters.transpose(1, 2, 0))


def coordinates(window: Window, frames: np.ndarray) -> np.ndarray:
    """The window's coordinates for some `frames_at`. One that reads a gap is a gap."""
    filters = np.asarray(window.filters[...])[0 if window.joint else 1 :]
    standard = (window.levels(frames, np) - np.asarray(window.centre[...])) / np.asarray(window.scale[...])
    found = np.zeros((len(frames), *filters.shape[::2]), np.float32)
    for lag in range(window.lags + 1):
        found += np.where(filters[:, lag] != 0, filters[:, lag] * standard[:, None, lag], 0)
    return found


def window_streams(windows: Windows, data: Mapping[str, Any], starts: np.ndarray) -> dict[str, Any]:
    """The training data as `windows.tables`, read as it is needed."""

    def read(window: Window, rows: Rows) -> np.ndarray:
        return coordinates(window, frames_at(data[window.name], starts, as_array(rows), window.lags))

    found: dict[str, Any] = {}
    for window in windows.each:
        shape = (len(data[window.name]), *windows.tables[window.block].shape)
        found |= {window.name: data[window.name]} | {window.block: Stream(functools.partial(read, window), shape)}
    return found


def allow_for_rounding(windows: Windows, factors: FactorMixture) -> None:
    """Add the jitter to the noise of a started term."""
    joint = (w for w in windows.each if w.joint)
    widen_factors(factors, {w.block: _JITTER * np.sum(np.asarray(w.filters[...]) ** 2, axis=1).ravel() for w in joint})


def start_temporal(windows: Windows, factors: FactorMixture, data: Mapping[str, Any]) -> None:
    """Start both terms from rows that hold each view and its past."""
    frames = {}
    for name, window in windows.views.items():
        joined = np.concatenate([np.asarray(data[name])[:, None], data[past_of(name)]], axis=1)
        frames[name] = joined.reshape(len(joined), window.lags + 1, -1)
    start_windows(windows, frames)
    start_factors(factors, {**data, **{w.block: coordinates(w, frames[w.name]) for w in windows.each}}, None)
    allow_for_rounding(windows, factors)


def _standardised(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (centre,), (variance,) = (moment.values() for moment in Encoded({"": frames[:, 0]}).marginals())
    return (frames - centre.astype(float)) / np.sqrt(variance), centre, np.sqrt(variance)


def _roots(standard: np.ndarray) -> np.ndarray:
    """For each column, the Cholesky factor of the second moments of its complete windows. Few give the identity's."""
    complete, identity = ~np.isnan(standard).any(axis=1), np.eye(standard.shape[1])
    values, count = np.where(complete[:, None], standard, 0).transpose(2, 1, 0), complete.sum(axis=0)[:, None, None]
    prior = len(identity) ** 2 / (count + 1)
    moments = (values @ values.transpose(0, 2, 1) + prior * identity) / (count + prior)
    flat = ~values.any(axis=(1, 2), keepdims=True)  # A column that never varies has no dynamics to learn.
    return np.linalg.cholesky(np.where(flat, identity, moments) + _JITTER * identity)
