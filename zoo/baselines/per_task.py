"""The base classes of the regression baselines, which tune and fit a separate predictor for each task."""

import abc
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.sparse.linalg import LinearOperator, cg

from mvh.extend import Encoded, Grouping, group_by_mask, progress_bar
from mvh.zoo._leave_one_out import members_by_size
from mvh.zoo._linalg import chunks, column_moments, evenly_spaced, fill
from mvh.zoo.baselines.calibration import CalibratedBaseline
from mvh.zoo.baselines.columns import Columns, Moments

_TUNING_COLUMNS = 1000
_MIN_ROWS = 3
_MIN_COMPLETE_ROWS = 30
_MIN_SCORED_UNITS = 30
_N_PROXY_TASKS = 4
_CACHE_BYTES = 2**30

_Task = tuple[tuple[str, ...], Hashable]
"""The given blocks, and what is predicted from them: a block, the number of a proxy task, or a variable."""


class Predictor(abc.ABC):
    """A fitted regression for one task.

    Attributes:
        variance: (targets,), each target column's leave-one-out mean squared error.
    """

    variance: np.ndarray

    @abc.abstractmethod
    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Predict the targets, (rows, targets), from complete inputs, (rows, inputs)."""

    @property
    def nbytes(self) -> int:
        """The memory that its arrays take."""
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))


class Constant(Predictor):
    """The training mean, for a task that has no inputs or too few training rows."""

    def __init__(self, y: np.ndarray) -> None:
        self.mean, self.variance = column_moments(y)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.mean, (len(x), len(self.mean)))


class PerTaskBaseline(CalibratedBaseline):
    """A baseline that only stores its training rows in `fit`, and fits a predictor when a task is first asked for.

    A task is to predict something from the *given* blocks: those that a row has. Predictors are cached. Covariates
    are given in every task, and are predictors like any other.
    """

    _max_rows: ClassVar[int]
    """The most training rows that one task uses."""
    _rows: np.ndarray
    """(rows, columns): the training rows, shuffled."""
    _units: np.ndarray | None = None
    """(rows,): a number shared by the rows that are left out together, or None if each is left out alone."""
    _empty: np.ndarray
    """(columns,): whether the column is never observed in training."""
    _shows: np.ndarray
    """(rows, blocks): whether the training row has any observed entry in the block."""

    def __init__(
        self,
        *,
        covariates: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())

    def _fit_uncalibrated(self, data: Encoded) -> None:
        rows = Columns(self.schema_.blocks).join(data, np.float32)
        units = data.grouping.units_to_leave_out()
        order = np.random.default_rng(self.seed_).permutation(len(rows))
        independent = units.max() + 1 == len(rows)
        self._set_training_rows(rows[order], None if independent else units[order])
        if len(rows) > self._max_rows:
            self.notes_.append(f"Each task uses a random {self._max_rows:,} of the {len(rows):,} training rows.")

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        meta, arrays = super()._state()
        return meta, arrays | {"rows": self._rows} | ({} if self._units is None else {"units": self._units})

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        super()._restore(meta, arrays)
        self._set_training_rows(arrays["rows"], arrays.get("units"))

    # The training rows.

    def _set_training_rows(self, rows: np.ndarray, units: np.ndarray | None) -> None:
        self._columns = Columns(self.schema_.blocks)
        self._rows = rows
        self._units = units
        self._empty = np.asarray(np.isnan(rows).all(axis=0))
        self._shows = self._observed_blocks(rows)
        self._cache: dict[_Task, Predictor] = {}

    def _observed_blocks(self, x: np.ndarray) -> np.ndarray:
        """Return (rows, blocks): whether the row has an entry of the block, in a column that training rows have too."""
        observed = ~np.isnan(x) & ~self._empty
        return np.stack([observed[:, where].any(axis=1) for where in self._columns.slices.values()], axis=1)

    def _training_rows(self, given: tuple[str, ...], eligible: np.ndarray | bool = True) -> np.ndarray:
        """Select the `eligible` rows that have every given block or, if those are few, that have any of them."""
        observed = self._shows[:, [name in given for name in self._columns.blocks]]
        with_any = np.flatnonzero(eligible & observed.any(axis=1))
        with_all = np.flatnonzero(eligible & observed.all(axis=1))
        enough = len(given) > 0 and len(with_all) >= max(_MIN_COMPLETE_ROWS, min(len(with_any), self._max_rows) // 2)
        return (with_all if enough else with_any)[: self._max_rows]

    def _training_values(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Take a submatrix. A column that is never observed counts as a constant, not as missing in every row."""
        return np.where(self._empty[columns], 0.0, self._rows[np.ix_(rows, columns)].astype(np.float64))

    def _add_to_cache(self, task: _Task, predictor: Predictor) -> None:
        """Cache a predictor, after dropping the oldest ones if the cache is over its size."""
        while sum(cached.nbytes for cached in self._cache.values()) > _CACHE_BYTES:
            del self._cache[next(iter(self._cache))]
        self._cache[task] = predictor


class PerBlockBaseline(PerTaskBaseline):
    """A per-task baseline that predicts all the columns of a block at once, from the blocks with any observed entry.

    Missing entries inside the given blocks come in too many patterns to tune a predictor for each. They are imputed
    with the hyperparameters of a *proxy task*, which predicts a quarter of the given variables from the rest.
    """

    @abc.abstractmethod
    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> Iterable[Predictor]:
        """Tune and fit a predictor for each target.

        Args:
            x: (rows, inputs), which may have missing values.
            targets: each (rows, its columns), which may have missing values.
            units: (rows,), a number from 0 that is shared by the rows to leave out together.
        """

    @abc.abstractmethod
    def _impute_entries(self, train: np.ndarray, x: np.ndarray, proxy: Any) -> np.ndarray:
        """Return `x` with each row's missing entries predicted from its observed ones.

        Args:
            train: (training rows, columns), which may have missing values.
            x: (rows, columns).
            proxy: the predictor that `_tune` made for a proxy task, whose hyperparameters are to be used.
        """

    def _infer_uncalibrated(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        columns = self._columns
        means = columns.join(data)
        variances = np.zeros_like(means)
        observed = self._observed_blocks(means)
        means[:, self._empty] = 0.0
        with progress_bar(len(means), type(self).__name__, self.progress) as progress:
            for rows in group_by_mask(observed):
                given = tuple(name for name, flag in zip(columns.blocks, observed[rows[0]], strict=True) if flag)
                inputs = np.ix_(rows, columns.indices(given))
                x = self._imputed_inputs(given, means[inputs])
                if variance and np.isnan(means[np.ix_(rows, columns.indices(set(given) & set(blocks)))]).any():
                    variances[inputs] = self._imputation_variance(given)
                means[inputs] = x
                absent = [name for name in blocks if name not in given]
                for name, predictor in self._predictors(given, absent).items():
                    for part in chunks(len(rows), self._max_rows):
                        means[rows[part], columns.slices[name]] = predictor(x[part])
                    variances[rows, columns.slices[name]] = predictor.variance
                progress.update(len(rows))
        return columns.moments(blocks, means, variances if variance else None)

    # Predicting absent blocks.

    def _predictors(self, given: tuple[str, ...], names: list[str]) -> dict[str, Predictor]:
        """Return a predictor of each named block, from the cache or newly fitted.

        Blocks that are observed on the same training rows are tuned together, to share one decomposition of the inputs.
        """
        columns = self._columns
        predictors = {name: self._cache[given, name] for name in names if (given, name) in self._cache}
        new = [name for name in names if name not in predictors]
        observed = self._shows[:, [list(columns.blocks).index(name) for name in new]].T
        for group in group_by_mask(observed):
            rows = self._training_rows(given, observed[group[0]])
            targets = [columns.indices([new[i]]) for i in group]
            for i, predictor in zip(group, self._fit_predictors(rows, columns.indices(given), targets), strict=True):
                predictors[new[i]] = predictor
                self._add_to_cache((given, new[i]), predictor)
        return predictors

    def _fit_predictors(self, rows: np.ndarray, inputs: np.ndarray, targets: list[np.ndarray]) -> Iterable[Predictor]:
        """Fit a predictor of each target on some training rows. `inputs` and each target are column indices."""
        if len(rows) < _MIN_ROWS or not len(inputs):
            return [Constant(self._rows[:, target]) for target in targets]
        units = Grouping(len(self._rows), self._units).take(rows).units()
        ys = [self._training_values(rows, target) for target in targets]
        return self._tune(self._training_values(rows, inputs), ys, units)

    # Imputing entries inside the given blocks.

    def _imputed_inputs(self, given: tuple[str, ...], x: np.ndarray) -> np.ndarray:
        """Fill in the missing entries of `x`, (rows, columns of the given blocks). It may be changed in place."""
        incomplete = np.isnan(x).any(axis=1)
        if not incomplete.any():
            return x
        columns = self._columns.indices(given)
        proxy = self._proxy_predictor(given, min(self._proxy_targets(given)))
        if isinstance(proxy, Constant):
            return fill(x, column_moments(self._rows[:, columns])[0])
        train = self._training_values(self._training_rows(given), columns)
        x[incomplete] = self._impute_entries(train, x[incomplete], proxy)
        return x

    def _imputation_variance(self, given: tuple[str, ...]) -> np.ndarray:
        """Return the mean squared error of each column of the given blocks, in the proxy task that predicts it."""
        variance = np.empty(len(self._columns.indices(given)))
        for number, is_target in self._proxy_targets(given).items():
            variance[is_target] = self._proxy_predictor(given, number).variance
        return variance

    def _proxy_targets(self, given: tuple[str, ...]) -> dict[int, np.ndarray]:
        """Return, for the number of each proxy task, a mask of its targets among the columns of the given blocks."""
        numbers = self._columns.variables()[self._columns.indices(given)] % _N_PROXY_TASKS
        return {number: numbers == number for number in np.unique(numbers).tolist()}

    def _proxy_predictor(self, given: tuple[str, ...], number: int) -> Predictor:
        """Return the predictor of one proxy task, from the cache or newly fitted."""
        if (given, number) not in self._cache:
            columns = self._columns.indices(given)
            is_target = self._proxy_targets(given)[number]
            has_target = np.asarray(~np.isnan(self._rows[:, columns[is_target]]).all(axis=1))
            rows = self._training_rows(given, has_target)
            (predictor,) = self._fit_predictors(rows, columns[~is_target], [columns[is_target]])
            self._add_to_cache((given, number), predictor)
        return self._cache[given, number]


def tuning_columns(y: np.ndarray) -> np.ndarray:
    """Take the columns of a target, (rows, columns), on which hyperparameters are compared: at most 1,000."""
    return y[:, evenly_spaced(y.shape[1], _TUNING_COLUMNS)]


def scored_units(units: np.ndarray, n_rows: int) -> list[np.ndarray]:
    """Select the units on which hyperparameters are compared: the first that hold `n_rows` rows, and at least 30.

    Returns:
        Their row indices, grouped as by `members_by_size`.
    """
    numbers = pd.factorize(units)[0]
    count = max(int(np.searchsorted(np.cumsum(np.bincount(numbers)), n_rows)) + 1, _MIN_SCORED_UNITS)
    rows = np.flatnonzero(numbers < count)
    return [rows[members] for members in members_by_size(numbers[rows])]


def mean_square(errors: np.ndarray) -> np.ndarray:
    """Return the mean square of each column's entries that are not NaN. It is 1 for a column with none."""
    mean, variance = column_moments(errors)
    return mean**2 + variance


def fill_targets(y: np.ndarray, residuals: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Fill in missing targets with the values at which a linear smoother has zero residuals, by conjugate gradients.

    Such values don't influence the fit. So one factorisation fits each column as if on its observed rows alone.

    Args:
        y: (rows, targets), centred.
        residuals: the linear map from targets to the smoother's residuals, or any multiple of it.
    """
    missing = np.isnan(y)
    filled = fill(y, 0.0)
    if not missing.any():
        return filled

    def on_missing(values: np.ndarray) -> np.ndarray:
        full = np.zeros_like(filled)
        full[missing] = values
        return residuals(full)[missing]

    operator = LinearOperator((missing.sum(),) * 2, on_missing, dtype=np.float64)
    filled[missing] = cg(operator, -residuals(filled)[missing], rtol=1e-5, maxiter=100)[0]
    return filled
