"""What CCA and the linear-Gaussian model share: every answer comes from a factor model's exact conditionals."""

import abc
import dataclasses
import functools
import sys
import warnings
from typing import Any, ClassVar

import numpy as np
import scipy.special
import scipy.stats

from mvh._encoded import Encoded
from mvh._folds import Grouping
from mvh.errors import FitWarning
from mvh.families import Binomial, Categorical, Family, Gaussian
from mvh.zoo.baselines import bayesian
from mvh.zoo.baselines.columns import Data, Moments, fill, spread, valid_mean, whole_number
from mvh.zoo.baselines.factor_em import Priors
from mvh.zoo.baselines.factor_model import FactorModel
from mvh.zoo.baselines.latent import LatentBaseline

_METHODS = ("fast", "nuts", "svi")
_PREDICTIVE_DRAWS = 50
_FIELDS = [field.name for field in dataclasses.fields(FactorModel)]


class LinearModel(LatentBaseline):
    """One factor model, or an equal mixture of posterior draws of it."""

    inference: str
    n_draws: int
    regularization_: float
    _learns_noise: ClassVar[bool]

    @abc.abstractmethod
    def _fit_fast(self, x: np.ndarray, grouping: Grouping) -> FactorModel:
        """Set `_layout` and `regularization_`, and return the point estimate."""

    def numpyro_model(self, X: Any) -> None:
        """The NumPyro model of the views `X`, with the fitted sizes and scaling. Hand it to NUTS, SVI or a handler.

        Its sites are `mean`, the loadings `shared_<view>` and `private_<view>`, `noise` where that is learned, and the
        observed `views`: all the columns side by side. The factors and the missing entries are summed out.
        """
        self._numpyro_model(self._columns.join(self._encode(X)))

    def _numpyro_model(self, x: np.ndarray) -> None:
        noise = None if self._learns_noise else self._draws[0].noise
        bayesian.factor_model(x, self._layout, Priors(x, self.regularization_), noise)

    def _fit(self, data: Data) -> None:
        if self.inference not in _METHODS:
            raise ValueError(f"inference must be one of {', '.join(map(repr, _METHODS))}; got {self.inference!r}.")
        n_draws, x = whole_number("n_draws", self.n_draws, 1), self._columns.join(data)
        mode = self._fit_fast(x, Encoded(data).grouping)
        self._draws, self.posterior_ = [mode], {}
        if self.inference == "fast":
            return
        progress = sys.stderr.isatty() if self.progress is None else self.progress
        model, start = functools.partial(self._numpyro_model, x), bayesian.site_values(mode, self._layout)
        self.posterior_ = bayesian.draw_posterior(model, start, self.inference, n_draws, self.seed_, progress)
        diverged = np.mean(self.posterior_.pop("diverging", 0.0))
        if diverged > 0.05:
            message = f"{diverged:.0%} of the NUTS transitions diverged. Raise regularization, or use fewer factors."
            warnings.warn(message, FitWarning, stacklevel=3)
        self._draws = [
            bayesian.from_site_values({site: v[i] for site, v in self.posterior_.items()}, self._layout, mode)
            for i in spread(n_draws, _PREDICTIVE_DRAWS)
        ]

    def _predictive(self, x: np.ndarray, variance: bool) -> tuple[np.ndarray, np.ndarray | None]:
        mean, spreads = np.zeros_like(x), np.zeros_like(x)
        for count, draw in enumerate(self._draws, 1):
            change = draw.expected(x) - mean
            mean += change / count
            if variance:
                spreads += draw.variance(x) + change**2 * (count - 1) / count
        return mean, spreads / len(self._draws) if variance else None

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> Moments:
        return self._columns.moments(blocks, *self._predictive(self._columns.join(data), variance))

    def _transform(self, data: Data) -> np.ndarray:
        x, width = self._columns.join(data), len(self._feature_names())
        return np.mean([draw.factors(x)[:, :width] for draw in self._draws], axis=0)

    def _log_likelihood(self, data: Data) -> np.ndarray:
        for view, blocks in self.schema_.groups.items():
            if any(not isinstance(self.schema_.blocks[b], Gaussian) and not np.isnan(data[b]).all() for b in blocks):
                raise NotImplementedError(
                    f"{type(self).__name__} has a likelihood for Gaussian views only, and view {view!r} is not one. "
                    f"Leave it out of X, fit with families={{{view!r}: 'gaussian'}}, or use MultiViewHarmonium."
                )
        x = self._columns.join(data)
        return scipy.special.logsumexp([draw.log_likelihood(x) for draw in self._draws], axis=0, b=1 / len(self._draws))

    def _sample(self, n: int, data: Data | None, seed: int) -> Data:
        columns, rng = self._columns, np.random.default_rng(seed)
        x = np.full((1, columns.width), np.nan) if data is None else columns.join(data)
        samples = np.empty((n, *x.shape))
        source = rng.integers(len(self._draws), size=n)
        for i in np.unique(source):
            samples[source == i] = self._draw(self._draws[i], x, np.sum(source == i), rng)
        return {name: columns.cut(samples[:, 0] if data is None else samples, name) for name in columns.blocks}

    def _draw(self, model: FactorModel, x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """Gaussian draws, then moved into each block's support with their means and their dependence kept."""
        columns, gaussian = self._columns, model.sample(x, n, rng)
        others = {name: family for name, family in columns.blocks.items() if family.bounds != (-np.inf, np.inf)}
        if not others:
            return gaussian
        mean, deviation = model.expected(x), np.sqrt(np.maximum(model.variance(x), 1e-30))
        levels = scipy.special.ndtr((gaussian - mean) / deviation).clip(1e-12, 1 - 1e-12)
        samples = gaussian.copy()
        for name, family in others.items():
            where = columns.slices[name]
            if isinstance(family, Categorical):
                rest = gaussian.copy()
                rest[..., where] = x[:, where]
                expected = model.expected(rest.reshape(-1, columns.width)).reshape(rest.shape)
                values = rng.multinomial(1, valid_mean(family, columns.cut(expected, name)))
                gaussian[..., where] = fill(x[:, where], values.reshape(n, len(x), -1))
            else:
                values = _quantile(family, columns.cut(levels, name), valid_mean(family, columns.cut(mean, name)))
            samples[..., where] = fill(x[:, where], values.reshape(n, len(x), -1))
        return samples

    def _state(self) -> tuple[dict[str, Any], Data]:
        arrays = {field: np.stack([getattr(draw, field) for draw in self._draws]) for field in _FIELDS}
        arrays |= {f"posterior/{site}": values for site, values in self.posterior_.items()}
        return self._sizes() | {"regularization": self.regularization_}, arrays

    def _restore(self, meta: dict[str, Any], arrays: Data) -> None:
        self._restore_sizes(meta)
        self.regularization_ = meta["regularization"]
        self._draws = [FactorModel(*values) for values in zip(*(arrays[field] for field in _FIELDS), strict=True)]
        self.posterior_ = {k.removeprefix("posterior/"): v for k, v in arrays.items() if k.startswith("posterior/")}


def _quantile(family: Family, level: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A quantile of the family's law with this mean; of the exponential, for non-negative reals."""
    low, high = family.bounds
    if family.n_values == 2:
        return np.where(level > (high - mean) / (high - low), float(high), low)
    if isinstance(family, Binomial):
        return scipy.stats.binom.ppf(level, family.trials, mean / family.trials)
    if (low, high) != (0, np.inf):
        raise NotImplementedError(f"A linear model can't draw {family!r} values. RBM and MultiViewHarmonium can.")
    return scipy.stats.poisson.ppf(level, mean) if family.discrete else -mean * np.log1p(-level)
