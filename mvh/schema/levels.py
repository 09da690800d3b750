"""`Levels`, which divides an ordinal column into levels and describes the values within each.

A level is an *atom*, which is a single value, or a *bin*. Within a bin, values follow the truncated exponential
distribution that has the bin's training mean; in a column of whole numbers, that distribution is rounded.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

MAX_ATOMS = 22
"""A column with more distinct values than this is cut into about this many bins."""
_MIN_BINS = 4
_ROWS_PER_BIN = 20
_MAX_STRETCH = 1.5
"""Bins are quantiles of a normal score that is divided by up to this, so that the sparse tails get more of them."""
_ROWS_IN_A_TAIL = 5
_MIN_REPEATS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Levels:
    """The levels of one column, in increasing order. Every array has an entry for each level.

    Attributes:
        low: a bin's lower edge, or an atom's value. The values of a column of labels are the labels' ranks.
        high: a bin's upper edge, or an atom's value.
        tilt: the log of the ratio of the densities at a bin's upper and lower edges.
        count: the number of training values.
        whole: whether the column holds only whole numbers. The edges of its bins lie halfway between two of them.
        is_requested: whether the user asked for levels, rather than the model.
    """

    low: np.ndarray
    high: np.ndarray
    tilt: np.ndarray
    count: np.ndarray
    whole: bool
    is_requested: bool = True

    @classmethod
    def atoms(cls, values: np.ndarray, counts: np.ndarray) -> "Levels":
        """Make a level of each of these increasing values."""
        return cls(values, values, np.zeros(len(values)), counts, bool(np.all(values == values.round())))

    @classmethod
    def learn(cls, values: np.ndarray, counts: np.ndarray) -> "Levels":
        """Choose the levels of a column, from its distinct values in increasing order and their counts.

        >>> Levels.learn(np.array([1.0, 2.0, 5.0]), np.array([7, 2, 4])).names
        [1, 2, 5]
        """
        total = counts.sum()
        whole = bool(np.all(values == values.round()) and np.abs(values).max() < 2**50)
        if len(values) <= _MIN_BINS or (len(values) <= MAX_ATOMS and (whole or total >= 2 * len(values))):
            return cls.atoms(values, counts)
        is_atom = (counts >= _MIN_REPEATS) & (counts >= total / np.where(values == 0, 100, MAX_ATOMS))
        normal_scores = special.ndtri((counts.cumsum() - counts / 2) / total)
        n_bins = np.clip(total // _ROWS_PER_BIN, _MIN_BINS, MAX_ATOMS)
        stretch = np.clip(special.ndtri(min(_ROWS_IN_A_TAIL / total, 0.5)) / special.ndtri(1 / n_bins), 1, _MAX_STRETCH)
        bins = np.floor(n_bins * special.ndtr(normal_scores / stretch))
        starts = np.flatnonzero(np.r_[True, (np.diff(bins) > 0) | is_atom[1:] | is_atom[:-1]])
        first, last = values[starts], values[np.r_[starts[1:], len(values)] - 1]
        count = np.add.reduceat(counts, starts)
        mean = np.add.reduceat(counts * values, starts) / count
        is_atom = is_atom[starts]

        # Two bins meet halfway between their values, and a bin reaches as far as an atom beside it.
        margin = 0.5 * whole
        halfway = last[:-1] / 2 + first[1:] / 2
        edges = np.floor(halfway) + margin if whole else halfway
        edges = np.where(is_atom[:-1], last[:-1] + margin, np.where(is_atom[1:], first[1:] - margin, edges))
        low = np.where(is_atom, first, np.r_[first[0] - margin, edges])
        high = np.where(is_atom, first, np.r_[edges, last[-1] + margin])
        return cls(low, high, np.zeros(len(low)), count, whole)._with_means(mean)

    def __len__(self) -> int:
        return len(self.low)

    @property
    def names(self) -> list[Any]:
        """A name for each level: an atom's value, or a bin's interval."""
        number = int if self.whole else float
        pairs = zip(self.low.tolist(), self.high.tolist(), strict=True)
        return [number(low) if low == high else pd.Interval(low, high) for low, high in pairs]

    @functools.cached_property
    def frequencies(self) -> np.ndarray:
        """Each level's share of the training values. A level that never occurred counts as half a value."""
        counts = np.maximum(self.count, 0.5)
        return counts / counts.sum()

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """Normal scores: the mean of a normal variable between each level's quantiles, scaled to variance 1."""
        density = np.exp(-0.5 * special.ndtri(self.frequencies.cumsum()[:-1]) ** 2)
        means = -np.diff(density, prepend=0, append=0) / self.frequencies
        return means / (np.sqrt(self.frequencies @ means**2) or 1)

    def index(self, x: np.ndarray) -> np.ndarray:
        """Find the level of each value, or the nearest one, as floats with NaN for a missing value."""
        edges = self.high[:-1] / 2 + self.low[1:] / 2
        is_atom = self._width == 0
        edges = np.where(is_atom[:-1], edges + self._rounding[:-1], edges)
        edges = np.where(is_atom[1:], np.nextafter(edges - self._rounding[1:], -np.inf), edges)
        return np.where(np.isnan(x), np.nan, np.searchsorted(edges, x))

    def log_density_within(self, x: np.ndarray) -> np.ndarray:
        """The log density of each value given its level: a log probability for atoms and whole numbers, 0 for NaN.

        A value that lies in no level is scored as one more training value of the nearest level would be, with a density
        that falls exponentially with its distance from that level.
        """
        level = np.nan_to_num(self.index(x)).astype(int)
        width = np.where(self._width > 0, self._width, 1)
        constant = -_log_normaliser(self.tilt) - np.log(width) + self.whole * _log_normaliser(self.tilt / width)
        inside = self.tilt[level] * ((x - self.low[level]) / width[level] - 0.5) + constant[level]
        distance = np.maximum(self.low[level] - x, x - self.high[level])
        spacing = (self.high[-1] - self.low[0]) / len(self)
        outside = -np.log1p(self.count[level]) - np.log(max(spacing, self.whole)) - distance / spacing
        return np.where(np.isnan(x), 0, np.where(distance > self._rounding[level], outside, inside))

    def log_given_score(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The log probability of each level, on a new last axis, given a Gaussian prediction of its score.

        The prediction divided by the score's standard normal prior is the likelihood of a level. Bayes' rule combines
        that with the levels' frequencies, which are therefore the result where nothing is known.
        """
        misfit = (self.scores - mean[..., None]) ** 2 / np.maximum(variance, 1e-6)[..., None]
        return special.log_softmax(np.log(self.frequencies) + (self.scores**2 - misfit) / 2, axis=-1)

    def from_scores(self, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Turn each cell's Gaussian draws of the score, along the first axis, into draws of the level.

        The levels have the probabilities of `log_given_score` at the draws' own moments. They keep the order of the
        draws, and with it their dependence on other cells.
        """
        cumulative = np.exp(self.log_given_score(draws.mean(axis=0), draws.var(axis=0))).cumsum(axis=-1)
        quantiles = (draws.argsort(axis=0).argsort(axis=0) + rng.random(draws.shape)) / len(draws)
        return np.sum(quantiles[..., None] > cumulative[..., :-1], axis=-1)

    def mean(self, probabilities: np.ndarray) -> np.ndarray:
        """The column's mean, given the probabilities of its levels on the last axis."""
        means = self._means(self.tilt)
        return (probabilities @ means).clip(means[0], means[-1])

    def std(self, probabilities: np.ndarray) -> np.ndarray:
        """The column's standard deviation, given the probabilities of its levels on the last axis."""
        span = self.high[-1] - self.low[0]  # Squares are taken in this unit, so that they can't overflow.
        within = (self._width / span) ** 2 * _unit_variance(self.tilt)
        if self.whole:
            within -= (self._width > 0) * _unit_variance(self.tilt / np.maximum(self._width, 1)) / span**2
        between = ((self._means(self.tilt) - self.mean(probabilities)[..., None]) / span) ** 2
        return span * np.sqrt(np.sum(probabilities * (within.clip(0) + between), axis=-1))

    def draw(self, level: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a value from each of these levels."""
        rate = np.maximum(np.abs(self.tilt[level]), 1e-9)
        from_dense_edge = -np.log1p(rng.random(level.shape) * np.expm1(-rate)) / rate
        x = self.low[level] + self._width[level] * np.where(self.tilt[level] > 0, 1 - from_dense_edge, from_dense_edge)
        return np.floor(x + 0.5).clip(np.ceil(self.low[level]), np.floor(self.high[level])) if self.whole else x

    @property
    def _width(self) -> np.ndarray:
        return self.high - self.low

    @property
    def _rounding(self) -> np.ndarray:
        """How far a value may be from a level and still count as in it, as after a conversion to single precision."""
        return np.minimum(2e-7 * np.abs(self.high), 1e-4 * np.diff(self.low + self.high).min(initial=np.inf))

    def _means(self, tilt: np.ndarray) -> np.ndarray:
        """Each level's mean under these tilts. The fraction that rounding removes is independent of what it leaves."""
        means = self.low + self._width * _unit_mean(tilt)
        return means + 0.5 - _unit_mean(tilt / np.maximum(self._width, 1)) if self.whole else means

    def _with_means(self, means: np.ndarray) -> "Levels":
        """Find the tilts that give the bins these means, by bisection. A mean is kept a little way from the edges."""
        room = (self._width - self.whole).clip(0)
        slack = 0.5 * self.whole + 0.25 * room / self.count
        means = np.minimum(np.maximum(means, self.low + slack), self.high - slack)
        below, above = np.full(len(self), -25.0), np.full(len(self), 25.0)
        for _ in range(40):
            middle = (below + above) / 2
            is_low = self._means(np.sinh(middle)) < means
            below, above = np.where(is_low, middle, below), np.where(is_low, above, middle)
        return dataclasses.replace(self, tilt=np.where(room > 0, np.sinh(below), 0.0))


# The distribution on [0, 1] whose density is proportional to exp(t u). Near t = 0, series avoid cancellation.

_SMALL_TILT = 1e-2


def _unit_mean(t: np.ndarray) -> np.ndarray:
    safe = np.where(np.abs(t) < _SMALL_TILT, 1, t)
    return 0.5 + np.where(np.abs(t) < _SMALL_TILT, t / 12, 0.5 / np.tanh(safe / 2) - 1 / safe)


def _unit_variance(t: np.ndarray) -> np.ndarray:
    safe = np.maximum(np.abs(t), _SMALL_TILT)
    return np.where(np.abs(t) < _SMALL_TILT, 1 / 12 - t**2 / 240, safe**-2 - np.exp(-safe) / np.expm1(-safe) ** 2)


def _log_normaliser(t: np.ndarray) -> np.ndarray:
    """The log of the integral of `exp(t (u - 1/2))`."""
    return np.abs(t) / 2 + np.log(special.exprel(-np.abs(t)))
