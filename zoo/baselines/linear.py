"""The base class of `CCA` and `LinearGaussian`, and the cross-validation by which both choose their hyperparameters."""

import abc
import dataclasses
import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import scipy.special
import scipy.stats

from mvh import Binomial, Categorical, Family, FitWarning, Gaussian
from mvh.extend import Encoded, Grouping
from mvh.zoo._linalg import column_moments, evenly_spaced, fill
from mvh.zoo.baselines import bayesian
from mvh.zoo.baselines.columns import Moments, Name, valid_mean
from mvh.zoo.baselines.factor_em import Priors
from mvh.zoo.baselines.factor_model import FactorModel
from mvh.zoo.baselines.latent import LatentBaseline, whole_number

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
"""The numbers of factors that are searched."""

_METHODS = ("fast", "nuts", "svi")
_PREDICTIVE_DRAWS = 50
_FIELDS = [field.name for field in dataclasses.fields(FactorModel)]
_MIN_VALIDATION_ROWS = 10
_MAX_VALIDATION_ROWS = 5000
_MAX_VALIDATION_COLUMNS = 1500
_HELD_OUT_UNITS = 150


class LinearModel(LatentBaseline):
    """A baseline whose every answer comes from the exact conditionals of a `FactorModel`.

    With `inference="fast"` that is one point estimate. Otherwise it is an equal mixture of posterior draws.
    """

    inference: str
    n_draws: int
    regularization_: float
    _learns_noise: ClassVar[bool]
    """Whether the noise variances have a posterior. If not, they stay at the point estimate."""
    _draws: list[FactorModel]

    @abc.abstractmethod
    def _point_estimate(self, x: np.ndarray, grouping: Grouping) -> FactorModel:
        """Set `_layout` and `regularization_`, and fit a model to `x`, (rows, columns), which may hold NaN."""

    def numpyro_model(self, X: Any) -> None:
        """The NumPyro model of some views, with the fitted sizes and scaling. Pass it to NUTS, SVI or a handler.

        Its sites are `mean`, the loadings `shared_<view>` and `private_<view>`, `noise` where that is learned, and the
        observed `views`, which holds all the columns side by side. The factors and the missing values are integrated
        out.

        Args:
            X: the views, in any form that `Views` takes.
        """
        self._numpyro_model(self._columns.join(self._encode(X)))

    def _numpyro_model(self, x: np.ndarray) -> None:
        noise = None if self._learns_noise else self._draws[0].noise
        bayesian.factor_model(x, self._layout, Priors(x, self.regularization_), noise)

    def _fit_uncalibrated(self, data: Encoded) -> None:
        if self.inference not in _METHODS:
            raise ValueError(f"inference must be one of {', '.join(map(repr, _METHODS))}; got {self.inference!r}.")
        n_draws = whole_number("n_draws", self.n_draws, 1)
        x = self._columns.join(data)
        mode = self._point_estimate(x, data.grouping)
        self._draws = [mode]
        self.posterior_: dict[str, np.ndarray] = {}
        if self.inference == "fast":
            return

        progress = sys.stderr.isatty() if self.progress is None else self.progress
        model = functools.partial(self._numpyro_model, x)
        initial = bayesian.site_values(mode, self._layout)
        self.posterior_ = bayesian.draw_posterior(model, initial, self.inference, n_draws, self.seed_, progress)
        diverged = np.mean(self.posterior_.pop("diverging", 0.0))
        if diverged > 0.05:
            message = f"{diverged:.0%} of the NUTS transitions diverged. Raise regularization, or use fewer factors."
            warnings.warn(message, FitWarning, stacklevel=3)
        self._draws = [
            bayesian.from_site_values({site: draws[i] for site, draws in self.posterior_.items()}, self._layout, mode)
            for i in evenly_spaced(n_draws, _PREDICTIVE_DRAWS)
        ]

    def _infer_uncalibrated(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        x = self._columns.join(data)
        mean = np.zeros_like(x)
        summed_variance = np.zeros_like(x)
        # The mixture's variance is the mean of the draws' variances plus that of their means, by Welford's update.
        for count, draw in enumerate(self._draws, 1):
            change = draw.expected(x) - mean
            mean += change / count
            if variance:
                summed_variance += draw.variance(x) + change**2 * (count - 1) / count
        return self._columns.moments(blocks, mean, summed_variance / len(self._draws) if variance else None)

    def _transform(self, data: dict[str, Any]) -> np.ndarray:
        x = self._columns.join(data)
        n_features = len(self._feature_names())
        return np.mean([draw.factors(x)[:, :n_features] for draw in self._draws], axis=0)

    def _log_likelihood(self, data: dict[str, Any]) -> np.ndarray:
        for view, blocks in self.schema_.groups.items():
            if any(not isinstance(self.schema_.blocks[b], Gaussian) and not np.isnan(data[b]).all() for b in blocks):
                raise NotImplementedError(
                    f"{type(self).__name__} has a likelihood for Gaussian views only, and view {view!r} is not one. "
                    f"Leave it out of X, fit with families={{{view!r}: 'gaussian'}}, or use MultiViewHarmonium."
                )
        x = self._columns.join(data)
        return scipy.special.logsumexp([draw.log_likelihood(x) for draw in self._draws], axis=0, b=1 / len(self._draws))

    def _sample(self, n: int, data: dict[str, Any] | None, seed: int) -> dict[str, Any]:
        columns = self._columns
        rng = np.random.default_rng(seed)
        x = np.full((1, columns.width), np.nan) if data is None else columns.join(data)
        samples = np.empty((n, *x.shape))
        which_draw = rng.integers(len(self._draws), size=n)
        for i in np.unique(which_draw):
            samples[which_draw == i] = self._sample_from(self._draws[i], x, np.sum(which_draw == i), rng)
        return {name: columns.block(samples[:, 0] if data is None else samples, name) for name in columns.blocks}

    def _sample_from(self, model: FactorModel, x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the missing values of `x` from one model, in each block's own support. Returns (n, rows, columns).

        Gaussian draws are mapped to the other families through a Gaussian copula, which keeps their means and their
        dependence. A categorical block is instead drawn from its expected value given the draws of all other columns.
        """
        columns = self._columns
        gaussian = model.sample(x, n, rng)
        bounded = {name: family for name, family in columns.blocks.items() if family.bounds != (-np.inf, np.inf)}
        if not bounded:
            return gaussian
        mean = model.expected(x)
        deviation = np.sqrt(np.maximum(model.variance(x), 1e-30))
        uniform = scipy.special.ndtr((gaussian - mean) / deviation).clip(1e-12, 1 - 1e-12)
        samples = gaussian.copy()
        for name, family in bounded.items():
            where = columns.slices[name]
            if isinstance(family, Categorical):
                others = gaussian.copy()
                others[..., where] = x[:, where]
                expected = model.expected(others.reshape(-1, columns.width)).reshape(others.shape)
                values = rng.multinomial(1, valid_mean(family, columns.block(expected, name)))
                # Later categorical blocks are conditioned on this one's classes.
                gaussian[..., where] = fill(x[:, where], values.reshape(n, len(x), -1))
            else:
                values = _quantile(family, columns.block(uniform, name), valid_mean(family, columns.block(mean, name)))
            samples[..., where] = fill(x[:, where], values.reshape(n, len(x), -1))
        return samples

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        meta, arrays = super()._state()
        arrays |= {field: np.stack([getattr(draw, field) for draw in self._draws]) for field in _FIELDS}
        arrays |= {f"posterior/{site}": values for site, values in self.posterior_.items()}
        return meta | {"regularization": self.regularization_}, arrays

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        super()._restore(meta, arrays)
        self.regularization_ = meta["regularization"]
        self._draws = [FactorModel(*values) for values in zip(*(arrays[field] for field in _FIELDS), strict=True)]
        self.posterior_ = {k.removeprefix("posterior/"): v for k, v in arrays.items() if k.startswith("posterior/")}


def _quantile(family: Family, level: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Evaluate the quantile function of the family at this mean. Non-negative reals are taken to be exponential."""
    low, high = family.bounds
    if family.n_values == 2:
        return np.where(level > (high - mean) / (high - low), float(high), low)
    if isinstance(family, Binomial):
        return scipy.stats.binom.ppf(level, family.trials, mean / family.trials)
    if (low, high) != (0, np.inf):
        raise NotImplementedError(f"A linear model can't draw {family!r} values. RBM and MultiViewHarmonium can.")
    return scipy.stats.poisson.ppf(level, mean) if family.discrete else -mean * np.log1p(-level)


# Cross-validation. Below, `x` is (rows, columns) with NaN for missing values, and `views` has each view's columns.


def search_grid(given: float | None, choices: tuple[float, ...], near: float) -> tuple[list[Any], Any]:
    """Return the values to search for a hyperparameter, and the one closest to `near`. A `given` value is fixed."""
    values = list(choices) if given is None else [given]
    return values, min(values, key=lambda value: abs(value - near))


def validation_columns(views: dict[Name, np.ndarray]) -> tuple[np.ndarray, dict[Name, np.ndarray]]:
    """Select at most 1,500 columns of each view. Return all their indices, and each view's positions among those."""
    chosen = {view: columns[evenly_spaced(len(columns), _MAX_VALIDATION_COLUMNS)] for view, columns in views.items()}
    kept = np.sort(np.concatenate([*chosen.values()]))
    return kept, {view: np.searchsorted(kept, columns) for view, columns in chosen.items()}


def validation_splits(x: np.ndarray, grouping: Grouping, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield training and held-out rows, each shuffled, for as many of five folds as hold out 150 independent units.

    At most 5,000 rows are used. With fewer than ten there are no splits.
    """
    chosen = np.random.default_rng(seed).permutation(len(x))[:_MAX_VALIDATION_ROWS]
    if len(chosen) >= _MIN_VALIDATION_ROWS:
        for held in Grouping(len(x), grouping.units_to_leave_out()).take(chosen).held_out(_HELD_OUT_UNITS):
            yield x[chosen[~held]], x[chosen[held]]


def fill_within_views(x: np.ndarray, mean: np.ndarray, views: dict[Name, np.ndarray]) -> np.ndarray:
    """Fill missing entries with `mean`, except in views that a row lacks altogether.

    That leaves few patterns of missing values, which makes cross-validation cheap.
    """
    filled = fill(x, mean)
    for columns in views.values():
        filled[np.ix_(np.isnan(x[:, columns]).all(axis=1), columns)] = np.nan
    return filled


def prediction_error(
    model: FactorModel, x: np.ndarray, views: dict[Name, np.ndarray], tasks: list[np.ndarray]
) -> float:
    """Return 1 - R squared on held-out rows, averaged over tasks. A task is some columns to predict from the rest."""
    inputs = np.tile(fill_within_views(x, model.mean, views), (len(tasks), 1, 1))
    for rows, columns in zip(inputs, tasks, strict=True):
        rows[:, columns] = np.nan
    predictions = model.expected(inputs.reshape(-1, x.shape[1])).reshape(inputs.shape)
    centred = x - column_moments(x)[0]
    unexplained = []
    for predicted, columns in zip(predictions, tasks, strict=True):
        total = np.nansum(centred[:, columns] ** 2)
        unexplained.append(np.nansum((x - predicted)[:, columns] ** 2) / total if total > 1e-12 else 1.0)
    return float(np.mean(unexplained))


def size_penalty(*sizes: int) -> float:
    """Return a multiplier of the error, slightly above 1, so that the smaller of two equally good models wins."""
    return 1 + 0.003 * sum(np.log1p(size) for size in sizes)
