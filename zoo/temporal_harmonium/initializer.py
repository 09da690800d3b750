"""Initialising the temporal harmonium: each column's own autoregression, and the training rows as windows.

In this module `starts` is the first row of each sequence, and `frames` has the shape that `frames_at` gives.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mvh.extend import Encoded, Stream
from mvh.zoo.factor_mixture.energy import FactorMixture
from mvh.zoo.factor_mixture.initializer import start_factors, widen_factors
from mvh.zoo.factor_mixture.scaling import as_parameter
from mvh.zoo.temporal_harmonium.energy import Window, Windows, past_of

MIN_LAGS = 2
MAX_LAGS = 8
"""The range of the default number of lags. Two frames show a velocity."""
_MIN_GAIN = 0.02
"""The fall in the mean log variance of the innovations that longer windows must bring."""
_SCALE_EXPONENT = 0.25
"""A coordinate's standard deviation is this power of that of its innovation. At 0, accelerations would count as much
as positions in choosing the hidden units; at 1, shrinkage would drown them."""
_JITTER = 1e-6
"""Every value is taken to have an error of this fraction of its column's variance. Otherwise a noiseless series would
give precisions beyond float32."""


def frames_at(x: Any, starts: np.ndarray, rows: np.ndarray, lags: int) -> np.ndarray:
    """Some rows of one block, each with the rows before it.

    Args:
        x: an array or a stream, (all rows, *shape).
        starts: the first row of each sequence.
        rows: the numbers of the rows to read.
        lags: how many earlier rows to add.

    Returns:
        (rows, lags + 1, flat columns), latest frame first, with NaN before the start of the row's sequence.
    """
    wanted = rows[:, None] - np.arange(lags + 1)
    first = starts[np.searchsorted(starts, rows, side="right") - 1, None]
    distinct, places = np.unique(np.maximum(wanted, first), return_inverse=True)
    frames = x[distinct].reshape(len(distinct), int(np.prod(x.shape[1:])))[places.reshape(wanted.shape)]
    return np.where((wanted < first)[..., None], np.float32(np.nan), frames)


def sampled_frames(data: Mapping[str, Any], starts: np.ndarray, lags: int) -> dict[str, np.ndarray]:
    """Each block's `frames_at` evenly spaced rows, in about the memory of one sample of rows."""
    encoded = Encoded(data)
    size = encoded.sample_size()
    count = min(encoded.n_rows, max(size // (lags + 1), min(size, 2000)))
    rows = np.linspace(0, encoded.n_rows - 1, count).round().astype(int)
    return {name: frames_at(x, starts, rows, lags) for name, x in data.items()}


def choose_lags(data: Mapping[str, Any], starts: np.ndarray) -> int:
    """The fewest lags whose autoregressions come near the best by Akaike's criterion, averaged over the columns.

    There must be four rows for each value in a window, and a window may span half of an average sequence.
    """
    n = Encoded(data).n_rows
    width = sum(int(np.prod(x.shape[1:])) for x in data.values())
    most = int(np.clip(min(n // (4 * width) - 1, n // len(starts) // 2), MIN_LAGS, MAX_LAGS))
    if most == MIN_LAGS:
        return most
    frames = np.concatenate(list(sampled_frames(data, starts, most).values()), axis=2)
    standard, _, _ = _standardise(frames)
    criteria = {}
    for lags in range(MIN_LAGS, most + 1):
        innovations = _cholesky_factors(standard[:, : lags + 1])[:, -1, -1]
        criteria[lags] = 2 * np.log(innovations).mean() + 2 * lags / n
    return next(lags for lags, value in criteria.items() if value <= min(criteria.values()) + _MIN_GAIN)


def initialize_windows(windows: Windows, frames: Mapping[str, np.ndarray]) -> None:
    """Set the windows from some frames of each view."""
    for window in windows.each:
        standard, centre, scale = _standardise(window.gaussian_scale(frames[window.name], np))
        lower = _cholesky_factors(standard)
        window.centre[...] = as_parameter(centre)
        window.scale[...] = as_parameter(scale)
        window.persistence[...] = as_parameter(lower[:, 1, 0] / np.linalg.norm(lower[:, 1], axis=1))
        window.reach[...] = as_parameter(np.abs(np.nan_to_num(standard)).max(axis=(0, 1)).clip(1))
        if window.joint:
            filters = np.tril(np.linalg.inv(lower)) * lower.diagonal(0, 1, 2)[..., None] ** _SCALE_EXPONENT
            window.filters[...] = as_parameter(filters.transpose(1, 2, 0))


def coordinates(window: Window, frames: np.ndarray) -> np.ndarray:
    """`Window.coordinates` for a batch of frames, in NumPy. A coordinate that reads a missing value is missing."""
    filters = np.asarray(window.filters[...])[0 if window.joint else 1 :]
    standard = (window.gaussian_scale(frames, np) - np.asarray(window.centre[...])) / np.asarray(window.scale[...])
    found = np.zeros((len(frames), *filters.shape[::2]), np.float32)
    for lag in range(window.lags + 1):
        found += np.where(filters[:, lag] != 0, filters[:, lag] * standard[:, None, lag], 0)
    return found


def window_streams(windows: Windows, data: Mapping[str, Any], starts: np.ndarray) -> dict[str, Any]:
    """The training data as the blocks of `windows.tables`. Coordinates are computed only when their rows are read."""

    def read(window: Window, rows: range | np.ndarray) -> np.ndarray:
        return coordinates(window, frames_at(data[window.name], starts, np.asarray(rows, int), window.lags))

    found: dict[str, Any] = {}
    for window in windows.each:
        shape = (len(data[window.name]), *windows.tables[window.block].shape)
        found[window.name] = data[window.name]
        found[window.block] = Stream(functools.partial(read, window), shape)
    return found


def add_jitter(windows: Windows, factors: FactorMixture) -> None:
    """Add to the noise of initialised factors what the jitter of the frames adds to their coordinates."""
    joint = (w for w in windows.each if w.joint)
    widen_factors(factors, {w.block: _JITTER * np.sum(np.asarray(w.filters[...]) ** 2, axis=1).ravel() for w in joint})


def initialize_temporal(windows: Windows, factors: FactorMixture, data: Mapping[str, Any]) -> None:
    """Initialise both terms of a `TemporalEnergy` from rows that hold each view and its past."""
    frames = {}
    for name, window in windows.views.items():
        joined = np.concatenate([np.asarray(data[name])[:, None], data[past_of(name)]], axis=1)
        frames[name] = joined.reshape(len(joined), window.lags + 1, -1)
    initialize_windows(windows, frames)
    start_factors(factors, {**data, **{w.block: coordinates(w, frames[w.name]) for w in windows.each}}, None)
    add_jitter(windows, factors)


def _standardise(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frames in standard units, and the mean and standard deviation of each column of the current frames."""
    means, variances = Encoded({"now": frames[:, 0]}).marginals()
    scale = np.sqrt(variances["now"])
    return (frames - means["now"].astype(float)) / scale, means["now"], scale


def _cholesky_factors(standard: np.ndarray) -> np.ndarray:
    """For each column, the Cholesky factor of the second moments of its complete windows: (columns, frames, frames).

    The moments are shrunk towards the identity, the more so the fewer complete windows there are.
    """
    complete = ~np.isnan(standard).any(axis=1)
    identity = np.eye(standard.shape[1])
    values = np.where(complete[:, None], standard, 0).transpose(2, 1, 0)
    count = complete.sum(axis=0)[:, None, None]
    prior = len(identity) ** 2 / (count + 1)
    moments = (values @ values.transpose(0, 2, 1) + prior * identity) / (count + prior)
    constant = ~values.any(axis=(1, 2), keepdims=True)  # A column that never varies has no dynamics to learn.
    return np.linalg.cholesky(np.where(constant, identity, moments) + _JITTER * identity)
