"""Find the posterior mode of a factor model with shared and private factors, by expectation-maximisation.

Throughout, `x` is (rows, columns), with NaN for missing values.
"""

from typing import NamedTuple

import numpy as np

from mvh.extend import group_by_mask
from mvh.zoo._linalg import column_moments, factor_signs, fill
from mvh.zoo.baselines.canonical import CanonicalAnalysis
from mvh.zoo.baselines.columns import Name
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel

_INITIAL_REGULARIZATION = 0.2
_STEP_BUDGET = 5e9
"""The multiplications that one step may spend on posterior covariances, when the number of factors is chosen."""
_JITTER_ROWS = 1000


class Priors:
    """The priors of a factor model's parameters, scaled to the data. Each attribute is (columns,).

    Attributes:
        mean: the centre of the normal prior of each column's mean. Those of the loadings are centred on zero.
        variance: the variance of those normal priors, which is the column's own.
        rate: the rate of the inverse gamma prior, of shape 1, of each noise variance. It adds about the fraction
            `regularization` of the column's variance to its noise.
    """

    def __init__(self, x: np.ndarray, regularization: float) -> None:
        self.mean, variance = column_moments(x)
        self.variance = np.where(variance > 1e-12 * self.mean**2, variance, 1.0)
        self.rate = regularization * self.variance * np.maximum((~np.isnan(x)).sum(axis=0), 1) / 2


def fit_by_em(
    x: np.ndarray, layout: FactorLayout, regularization: float, steps: int, cca: CanonicalAnalysis | None = None
) -> FactorModel:
    """Run EM from the CCA solution, until the parameters stop changing or the steps run out.

    Args:
        x: the training rows.
        layout: which factors load on which columns.
        regularization: the strength of the prior on the noise, as in `Priors`.
        steps: the most steps to take.
        cca: the result of `mean_imputed_cca(x, layout.views)`, if the caller has it already.

    Returns:
        The model at the last step.
    """
    priors = Priors(x, regularization)
    centred = x - priors.mean
    model = _initial_model(centred, layout, priors, cca or mean_imputed_cca(x, layout.views))
    for _ in range(steps):
        previous = model
        model = _maximisation(model, centred, layout, priors, _expectation(model, centred, layout))
        change = ((model.loadings - previous.loadings) ** 2).sum(axis=1) + (model.mean - previous.mean) ** 2
        if np.mean(change / priors.variance + np.log(model.noise / previous.noise) ** 2) < 1e-9:
            break
    signs = factor_signs(model.loadings / np.sqrt(priors.variance)[:, None])
    return FactorModel(model.mean + priors.mean, model.loadings * signs, model.noise)


def mean_imputed_cca(x: np.ndarray, views: dict[Name, np.ndarray]) -> CanonicalAnalysis:
    """Set up CCA with missing values at their column's mean, which is good enough to initialise EM."""
    mean = column_moments(x)[0]
    return CanonicalAnalysis(mean, fill(x - mean, 0.0), len(x), views)


def step_cost(x: np.ndarray, n_factors: int) -> float:
    """Estimate the number of multiplications in one step."""
    n_patterns = len(group_by_mask(np.isnan(x)))
    return x.size * (n_factors + 200) + n_patterns * (x.shape[1] * n_factors**2 + 10**4)


def affordable_factors(x: np.ndarray) -> int:
    """Return the most factors to use by default. Each pattern of missing values costs a posterior covariance."""
    n_patterns = len(group_by_mask(np.isnan(x)))
    return max(16, int(np.sqrt(_STEP_BUDGET / (x.shape[1] * n_patterns))))


def _initial_model(centred: np.ndarray, layout: FactorLayout, priors: Priors, cca: CanonicalAnalysis) -> FactorModel:
    """Take the loadings of CCA, with small random ones for the factors that it leaves at zero, where EM would too."""
    loadings = cca.model(_INITIAL_REGULARIZATION, layout).loadings
    # Random combinations of rows don't depend on the order of the columns, as a random number for each column would.
    rows = fill(centred[:_JITTER_ROWS], 0.0)
    jitter = 0.01 * rows.T @ np.random.default_rng(0).standard_normal((len(rows), layout.n_factors)) / len(rows) ** 0.5
    for view, columns in layout.views.items():
        block = np.ix_(columns, layout.factors(view))
        loadings[block] += jitter[block] * ~loadings[block].any(axis=0)
    noise = np.maximum(priors.variance - (loadings**2).sum(axis=1), 0.1 * priors.variance)
    return FactorModel(np.zeros_like(noise), loadings, noise)


class _Statistics(NamedTuple):
    """The result of an E step.

    A view that a row lacks altogether is integrated out. Missing entries of a view that it has are latent variables.

    Attributes:
        has_view: (views, rows), whether the row has any entry of the view.
        factor_means: (rows, factors).
        factor_covariances: (views, factors, factors), summed over the rows that have the view.
        cross_covariances: (columns, factors), of the latent entries with the factors, summed over rows.
        entry_variances: (columns,), of the latent entries, summed over rows.
    """

    has_view: np.ndarray
    factor_means: np.ndarray
    factor_covariances: np.ndarray
    cross_covariances: np.ndarray
    entry_variances: np.ndarray


def _expectation(model: FactorModel, x: np.ndarray, layout: FactorLayout) -> _Statistics:
    """Compute the posterior moments of the factors and of the latent entries."""
    latent = np.isnan(x)
    has_view = np.stack([~latent[:, columns].all(axis=1) for columns in layout.views.values()])
    for rows, columns in zip(has_view, layout.views.values(), strict=True):
        latent[np.ix_(~rows, columns)] = False

    means = np.empty((len(x), layout.n_factors))
    covariances = np.zeros((len(has_view), layout.n_factors, layout.n_factors))
    cross = np.zeros_like(model.loadings)
    for posterior in model.posteriors(x):
        covariance = np.linalg.inv(posterior.precision)
        first = posterior.rows[:, 0]  # One row stands for each pattern of missing values.
        count = posterior.rows.shape[1]
        means[posterior.rows] = posterior.information @ covariance
        covariances += np.tensordot(count * has_view[:, first], covariance, axes=1)
        columns = np.flatnonzero(latent[first].any(axis=0))
        counts = 1.0 * count * latent[first][:, columns]
        cross[columns] += np.einsum("pd,pdk->dk", counts, model.loadings[columns] @ covariance)
    entry_variances = (cross * model.loadings).sum(axis=1) + latent.sum(axis=0) * model.noise
    return _Statistics(has_view, means, covariances, cross, entry_variances)


def _maximisation(
    model: FactorModel, x: np.ndarray, layout: FactorLayout, priors: Priors, expected: _Statistics
) -> FactorModel:
    """Update each view's loadings and mean by ridge regression on its factors and a constant, and then its noise."""
    mean = np.empty_like(model.mean)
    loadings = np.zeros_like(model.loadings)
    noise = np.empty_like(model.noise)
    per_view = zip(layout.views.items(), expected.has_view, expected.factor_covariances, strict=True)
    for (view, columns), rows, covariance in per_view:
        factors = layout.factors(view)
        block = np.ix_(columns, factors)
        design = np.pad(expected.factor_means[np.ix_(rows, factors)], ((0, 0), (0, 1)), constant_values=1.0)
        y = x[np.ix_(rows, columns)]
        if np.isnan(y).any():
            y = fill(y, design[:, :-1] @ model.loadings[block].T + model.mean[columns])
        gram = design.T @ design + np.pad(covariance[np.ix_(factors, factors)], (0, 1))
        cross = y.T @ design + np.pad(expected.cross_covariances[block], ((0, 0), (0, 1)))
        values, vectors = np.linalg.eigh(gram)  # One decomposition serves every column's own penalty.
        penalty = (model.noise / priors.variance)[columns, None]
        weights = cross @ vectors / (values + penalty) @ vectors.T
        squares = (y**2).sum(axis=0) + expected.entry_variances[columns]
        residual_squares = squares + (weights * (weights @ gram - 2 * cross)).sum(axis=1)
        noise[columns] = (np.maximum(residual_squares, 0) + 2 * priors.rate[columns]) / (len(y) + 4)
        loadings[block] = weights[:, :-1]
        mean[columns] = weights[:, -1]
    return FactorModel(mean, loadings, noise)
