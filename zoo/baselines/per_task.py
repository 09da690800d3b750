"""What the regression baselines share: one predictor per task, tuned when the task is first met."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.sparse.linalg import LinearOperator, cg

from mvh._arrays import group_by_mask
from mvh._encoded import Encoded
from mvh._folds import Grouping, members_by_size, units_to_leave_out
from mvh.estimators.base import Estimator
from mvh.estimators.checks import bar
from mvh.zoo.baselines.columns import Columns, Data, Moments, chunks, column_moments, fill, spread

TUNING_COLUMNS = 1000
_MIN_ROWS = 3
_MIN_COMPLETE_ROWS = 30
_MIN_SCORED_UNITS = 30
_FOLDS = 4
_CACHE_BYTES = 2**30


class Predictor(abc.ABC):
    """A regression for one task, with each target column's mean squared error on rows left out of the fit."""

    variance: np.ndarray

    @abc.abstractmethod
    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The predicted targets."""

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))


class Constant(Predictor):
    """The training mean, for a task that too few training rows show."""

    def __init__(self, y: np.ndarray) -> None:
        self.mean, self.variance = column_moments(y)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.mean, (len(x), len(self.mean)))


class PerTaskBaseline(Estimator):
    """`_fit` only keeps the rows. A task is (the blocks that a row shows, a block to predict).

    Gaps inside a block that the row shows have too many patterns to tune for each. They take their settings from a
    stand-in task, which predicts a quarter of the shown columns from the rest.
    """

    _max_rows: ClassVar[int]
    """The most training rows that one task uses."""
    _units: np.ndarray | None = None
    """For each kept row, a number shared by the rows that are left out with it. None if each is left out alone."""

    @abc.abstractmethod
    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> Iterable[Predictor]:
        """A predictor of each target from `x`, validated by leaving out whole `units`. Both may have gaps."""

    @abc.abstractmethod
    def _complete(self, train: np.ndarray, x: np.ndarray, stand_in: Any) -> np.ndarray:
        """`x` with its gaps filled from the training rows, using the stand-in predictor's settings."""

    def _fit(self, data: Data) -> None:
        rows = Columns(self.schema_.blocks).join(data, np.float32)
        units, order = (
            units_to_leave_out(Encoded(data).grouping),
            np.random.default_rng(self.seed_).permutation(len(rows)),
        )
        alone = units.max() + 1 == len(rows)
        self._restore({}, {"rows": rows[order]} | ({} if alone else {"units": units[order]}))
        if len(rows) > self._max_rows:
            self.notes_.append(f"Each task uses a random {self._max_rows:,} of the {len(rows):,} training rows.")

    def _state(self) -> tuple[dict[str, Any], Data]:
        return {}, {"rows": self._rows} | ({} if self._units is None else {"units": self._units})

    def _restore(self, meta: dict[str, Any], arrays: Data) -> None:
        self._columns = Columns(self.schema_.blocks)
        self._rows, self._units = arrays["rows"], arrays.get("units")
        self._empty = np.asarray(np.isnan(self._rows).all(axis=0))
        self._shows = self._blocks_shown(self._rows)
        self._cache: dict[tuple[tuple[str, ...], str | int], Predictor] = {}

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> Moments:
        columns = self._columns
        mean = columns.join(data)
        spreads = np.zeros_like(mean)
        shows = self._blocks_shown(mean)
        mean[:, self._empty] = 0.0
        with bar(len(mean), type(self).__name__, self.progress) as progress:
            for rows in group_by_mask(shows):
                given = tuple(name for name, shown in zip(columns.blocks, shows[rows[0]], strict=True) if shown)
                inputs = np.ix_(rows, columns.of(given))
                x = self._completed(given, mean[inputs])
                if variance and np.isnan(mean[np.ix_(rows, columns.of(set(given) & set(blocks)))]).any():
                    spreads[inputs] = self._gap_variance(given)
                mean[inputs] = x
                for name, predictor in self._predictors(given, [name for name in blocks if name not in given]).items():
                    for part in chunks(len(rows), self._max_rows):
                        mean[rows[part], columns.slices[name]] = predictor(x[part])
                    spreads[rows, columns.slices[name]] = predictor.variance
                progress.update(len(rows))
        return columns.moments(blocks, mean, spreads if variance else None)

    def _blocks_shown(self, x: np.ndarray) -> np.ndarray:
        seen = ~np.isnan(x) & ~self._empty
        return np.stack([seen[:, where].any(axis=1) for where in self._columns.slices.values()], axis=1)

    def _training_rows(self, given: tuple[str, ...], eligible: np.ndarray | bool = True) -> np.ndarray:
        """Rows that show every given block, or, when those are few, rows that show any."""
        shows = self._shows[:, [name in given for name in self._columns.blocks]]
        some, every = (np.flatnonzero(eligible & found) for found in (shows.any(axis=1), shows.all(axis=1)))
        enough = len(given) > 0 and len(every) >= max(_MIN_COMPLETE_ROWS, min(len(some), self._max_rows) // 2)
        return (every if enough else some)[: self._max_rows]

    def _take(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Training values. A column that was never observed counts as a constant, not as a gap in every row."""
        return np.where(self._empty[columns], 0.0, self._rows[np.ix_(rows, columns)].astype(np.float64))

    def _fitted(self, rows: np.ndarray, inputs: np.ndarray, targets: list[np.ndarray]) -> Iterable[Predictor]:
        if len(rows) < _MIN_ROWS or not len(inputs):
            return [Constant(self._rows[:, target]) for target in targets]
        units = Grouping(len(self._rows), self._units).take(rows).units()
        return self._tune(self._take(rows, inputs), [self._take(rows, target) for target in targets], units)

    def _predictors(self, given: tuple[str, ...], names: list[str]) -> dict[str, Predictor]:
        """Targets seen on the same rows are tuned together, to share one decomposition of the inputs."""
        found = {name: self._cache[given, name] for name in names if (given, name) in self._cache}
        new = [name for name in names if name not in found]
        shows = self._shows[:, [list(self._columns.blocks).index(name) for name in new]].T
        for group in group_by_mask(shows):
            rows = self._training_rows(given, shows[group[0]])
            targets = [self._columns.of([new[i]]) for i in group]
            for i, predictor in zip(group, self._fitted(rows, self._columns.of(given), targets), strict=True):
                found[new[i]] = self._remember((given, new[i]), predictor)
        return found

    def _held_out(self, given: tuple[str, ...], fold: int) -> np.ndarray:
        return self._columns.units()[self._columns.of(given)] % _FOLDS == fold

    def _stand_in(self, given: tuple[str, ...], fold: int) -> Predictor:
        if (given, fold) not in self._cache:
            shown, held = self._columns.of(given), self._held_out(given, fold)
            rows = self._training_rows(given, np.asarray(~np.isnan(self._rows[:, shown[held]]).all(axis=1)))
            (predictor,) = self._fitted(rows, shown[~held], [shown[held]])
            self._remember((given, fold), predictor)
        return self._cache[given, fold]

    def _folds(self, given: tuple[str, ...]) -> list[int]:
        return [fold for fold in range(_FOLDS) if self._held_out(given, fold).any()]

    def _completed(self, given: tuple[str, ...], x: np.ndarray) -> np.ndarray:
        gappy = np.isnan(x).any(axis=1)
        if gappy.any():
            shown, stand_in = self._columns.of(given), self._stand_in(given, self._folds(given)[0])
            if isinstance(stand_in, Constant):
                return fill(x, column_moments(self._rows[:, shown])[0])
            x[gappy] = self._complete(self._take(self._training_rows(given), shown), x[gappy], stand_in)
        return x

    def _gap_variance(self, given: tuple[str, ...]) -> np.ndarray:
        variance = np.empty(len(self._columns.of(given)))
        for fold in self._folds(given):
            variance[self._held_out(given, fold)] = self._stand_in(given, fold).variance
        return variance

    def _remember(self, task: tuple[tuple[str, ...], str | int], predictor: Predictor) -> Predictor:
        while sum(kept.nbytes for kept in self._cache.values()) > _CACHE_BYTES:
            del self._cache[next(iter(self._cache))]
        self._cache[task] = predictor
        return predictor


def tuning_columns(y: np.ndarray) -> np.ndarray:
    """The columns of a target on which settings are compared."""
    return y[:, spread(y.shape[1], TUNING_COLUMNS)]


def scored_units(units: np.ndarray, enough: int) -> list[np.ndarray]:
    """The units that settings are scored on, as from `members_by_size`: the first to hold `enough` rows, or 30."""
    numbers = pd.factorize(units)[0]
    count = max(int(np.searchsorted(np.cumsum(np.bincount(numbers)), enough)) + 1, _MIN_SCORED_UNITS)
    rows = np.flatnonzero(numbers < count)
    return [rows[members] for members in members_by_size(numbers[rows])]


def mean_square(errors: np.ndarray) -> np.ndarray:
    """Each column's mean squared error over the entries that are known; 1 where there are none."""
    mean, variance = column_moments(errors)
    return mean**2 + variance


def fill_targets(y: np.ndarray, residuals: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Fill the gaps of centred targets with the values that a linear smoother leaves unchanged.

    Such values have no pull on the fit, so each column is fitted as if on its observed rows alone.
    """
    gaps, known = np.isnan(y), fill(y, 0.0)
    if not gaps.any():
        return known

    def apply(values: np.ndarray) -> np.ndarray:
        full = np.zeros_like(known)
        full[gaps] = values
        return residuals(full)[gaps]

    operator = LinearOperator((gaps.sum(),) * 2, apply, dtype=np.float64)
    known[gaps] = cg(operator, -residuals(known)[gaps], rtol=1e-5, maxiter=100)[0]
    return known


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Mean squared differences between rows, over the columns that both show. Infinite if there are none."""
    if not (np.isnan(a).any() or np.isnan(b).any()):
        return np.maximum((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T, 0) / a.shape[1]
    in_a, in_b = 1.0 - np.isnan(a), 1.0 - np.isnan(b)
    a, b = fill(a, 0.0), fill(b, 0.0)
    total, count = np.maximum(a**2 @ in_b.T + in_a @ (b**2).T - 2 * a @ b.T, 0), in_a @ in_b.T
    return np.divide(total, count, out=np.full_like(total, np.inf), where=count > 0)


def nearest(x: np.ndarray, train: np.ndarray, k: int, units: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The `k` nearest training rows of each row, nearest first, and their mean squared distances.

    Distances are floored and rounded, and ties go to the earlier row, so that rounding errors, which vary with the
    batch, don't decide between equally distant rows. With the training rows' `units`, `x` must be the first of those
    rows, and each is infinitely far from its own unit.
    """
    k = min(k, len(train))
    floor = 1e-6 * column_moments(train[:1000])[1].mean() + 1e-30
    keys = np.empty((len(x), k), np.int64)
    for part in chunks(len(x), len(train)):
        squared = squared_distances(x[part], train)
        if units is not None:
            squared[units[: len(x)][part, None] == units] = np.inf
        bits = (squared + floor).astype(np.float32).view(np.int32)
        ranked = bits.astype(np.int64) << 32 | np.arange(len(train))
        keys[part] = np.sort(np.partition(ranked, k - 1, axis=1)[:, :k], axis=1)
    return keys & 0xFFFFFFFF, (keys >> 32).astype(np.int32).view(np.float32).astype(np.float64)
