"""The posterior mode of the linear-Gaussian model, by expectation-maximisation."""

import numpy as np

from mvh._arrays import group_by_mask
from mvh.data.containers import Name
from mvh.zoo.baselines.canonical import Canonical
from mvh.zoo.baselines.columns import column_moments, fill
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel
from mvh.zoo.baselines.sameness import factor_signs

_START_REGULARIZATION = 0.2
_STEP_BUDGET = 5e9
_JITTER_ROWS = 1000


class Priors:
    """Means and loadings are normal with their column's variance. Noise is inverse gamma, of shape 1 and this rate."""

    def __init__(self, x: np.ndarray, regularization: float) -> None:
        self.mean, variance = column_moments(x)
        self.variance = np.where(variance > 1e-12 * self.mean**2, variance, 1.0)
        self.rate = regularization * self.variance * np.maximum((~np.isnan(x)).sum(axis=0), 1) / 2


def step_cost(x: np.ndarray, n_factors: int) -> float:
    """The rough cost of one EM step, in multiplications."""
    return x.size * (n_factors + 200) + len(group_by_mask(np.isnan(x))) * (x.shape[1] * n_factors**2 + 10**4)


def affordable_factors(x: np.ndarray) -> int:
    """The most factors to choose unasked. Every pattern of gaps has its own posterior covariance."""
    return max(16, int(np.sqrt(_STEP_BUDGET / (x.shape[1] * len(group_by_mask(np.isnan(x)))))))


def mean_filled(x: np.ndarray, views: dict[Name, np.ndarray]) -> Canonical:
    """The covariance with gaps at their column's mean, which is good enough to start from."""
    mean = column_moments(x)[0]
    return Canonical(mean, fill(x - mean, 0.0), len(x), views)


def fit_factors(
    x: np.ndarray, layout: FactorLayout, regularization: float, steps: int, start: Canonical | None = None
) -> FactorModel:
    """Climb from the canonical-correlation solution until the covariance settles, for at most `steps` steps."""
    priors = Priors(x, regularization)
    loadings = (start or mean_filled(x, layout.views)).model(_START_REGULARIZATION, layout).loadings
    # Random mixtures of rows follow the columns wherever they stand, as random numbers for each column would not.
    some = fill(x[:_JITTER_ROWS] - priors.mean, 0.0)
    jitter = 0.01 * some.T @ np.random.default_rng(0).standard_normal((len(some), layout.n_factors)) / len(some) ** 0.5
    for view, columns in layout.views.items():  # a factor that starts at zero would stay there
        block = np.ix_(columns, layout.factors(view))
        loadings[block] += jitter[block] * ~loadings[block].any(axis=0)
    noise = np.maximum(priors.variance - (loadings**2).sum(axis=1), 0.1 * priors.variance)
    model, centred = FactorModel(np.zeros_like(noise), loadings, noise), x - priors.mean
    for _ in range(steps):
        before, model = model, _step(model, centred, layout, priors)
        moved = ((model.loadings - before.loadings) ** 2).sum(axis=1) + (model.mean - before.mean) ** 2
        if np.mean(moved / priors.variance + np.log(model.noise / before.noise) ** 2) < 1e-9:
            break
    signs = factor_signs(model.loadings / np.sqrt(priors.variance)[:, None])
    return FactorModel(model.mean + priors.mean, model.loadings * signs, model.noise)


def _step(model: FactorModel, x: np.ndarray, layout: FactorLayout, priors: Priors) -> FactorModel:
    """Absent views are summed out. Gaps inside a shown view are latent variables."""
    gaps, k = np.isnan(x), layout.n_factors
    shown = np.stack([~gaps[:, columns].all(axis=1) for columns in layout.views.values()])
    for rows, columns in zip(shown, layout.views.values(), strict=True):
        gaps[np.ix_(~rows, columns)] = False

    z, spreads, gap_cross = np.empty((len(x), k)), np.zeros((len(shown), k, k)), np.zeros_like(model.loadings)
    for posterior in model.posteriors(x):
        covariance, (first, count) = np.linalg.inv(posterior.precision), (posterior.rows[:, 0], posterior.rows.shape[1])
        z[posterior.rows] = posterior.pull @ covariance
        spreads += np.tensordot(count * shown[:, first], covariance, axes=1)
        gappy = np.flatnonzero(gaps[first].any(axis=0))
        gap_cross[gappy] += np.einsum(
            "pd,pdk->dk", 1.0 * count * gaps[first][:, gappy], model.loadings[gappy] @ covariance
        )
    gap_squares = (gap_cross * model.loadings).sum(axis=1) + gaps.sum(axis=0) * model.noise

    mean, loadings, noise = np.empty_like(model.mean), np.zeros_like(model.loadings), np.empty_like(model.noise)
    for (view, columns), rows, spread in zip(layout.views.items(), shown, spreads, strict=True):
        factors = layout.factors(view)
        block, y = np.ix_(columns, factors), x[np.ix_(rows, columns)]
        design = np.pad(z[np.ix_(rows, factors)], ((0, 0), (0, 1)), constant_values=1.0)
        if gaps[:, columns].any():
            y = fill(y, design[:, :-1] @ model.loadings[block].T + model.mean[columns])
        gram = design.T @ design + np.pad(spread[np.ix_(factors, factors)], (0, 1))
        cross = y.T @ design + np.pad(gap_cross[block], ((0, 0), (0, 1)))
        values, vectors = np.linalg.eigh(gram)
        ridge = (model.noise / priors.variance)[columns, None]
        weights = cross @ vectors / (values + ridge) @ vectors.T
        squares = (y**2).sum(axis=0) + gap_squares[columns] + (weights * (weights @ gram - 2 * cross)).sum(axis=1)
        noise[columns] = (np.maximum(squares, 0) + 2 * priors.rate[columns]) / (len(y) + 4)
        loadings[block], mean[columns] = weights[:, :-1], weights[:, -1]
    return FactorModel(mean, loadings, noise)
