"""Regularised canonical correlation analysis of any number of views, solved as a factor model."""

import functools

import numpy as np
import scipy.linalg

from mvh.zoo._linalg import factor_signs, padded, thin_svd
from mvh.zoo.baselines.columns import Name
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel

MAX_RANK = 512
"""The most principal axes that are kept of one view. The variance beyond them is treated as isotropic noise."""
_EM_STEPS = 30


class CanonicalAnalysis:
    """The joint covariance of some views, from which CCA is solved for any regularisation and number of components.

    The covariance is held in each view's principal axes, so no matrix of columns by columns is formed. Regularising by
    r replaces the covariance S with (1 - r) S + r V, where V is diagonal and holds each view's mean variance.

    Args:
        mean: (columns,).
        centred: (rows, columns), with no missing values. The covariance is `centred.T @ centred / n`.
        n: the number of observations, which may be fewer than the rows of `centred`.
        views: the column indices of each view.
    """

    def __init__(self, mean: np.ndarray, centred: np.ndarray, n: int, views: dict[Name, np.ndarray]) -> None:
        self.mean = mean
        self.views = views
        self.axes: dict[Name, np.ndarray] = {}
        self.axis_variances: dict[Name, np.ndarray] = {}
        self.total_variance: dict[Name, float] = {}
        scores = []
        for name, columns in views.items():
            x = centred[:, columns] / np.sqrt(n)
            u, s, self.axes[name] = thin_svd(x, MAX_RANK)
            self.axis_variances[name] = s**2
            self.total_variance[name] = np.sum(x**2) or float(len(columns))
            scores.append(u * s)
        ranks = [own.shape[1] for own in scores]
        self.spans = np.split(np.arange(sum(ranks)), np.cumsum(ranks)[:-1])
        self.covariance = np.hstack(scores).T @ np.hstack(scores)
        self.spectrum = functools.lru_cache(maxsize=2)(self._spectrum)

    def ranks(self) -> dict[Name, int]:
        """Return the number of principal axes that are kept of each view."""
        return {name: len(variances) for name, variances in self.axis_variances.items()}

    def correlations(self, regularization: float, n_components: int) -> np.ndarray:
        """Return the canonical correlations, (n_components,). For more than two views, each is a mean over pairs."""
        excess = np.maximum(self.spectrum(regularization)[1] - 1, 0)
        return padded(excess[None] / (len(self.views) - 1), n_components)[0]

    def model(self, regularization: float, layout: FactorLayout) -> FactorModel:
        """Fit the probabilistic CCA of Bach and Jordan (2005).

        Each view's residual covariance is expressed as isotropic noise plus private factors, of which the layout's
        number are kept, largest first.
        """
        shared = self._whitened_loadings(regularization, layout.n_shared)
        loadings = np.zeros((len(self.mean), layout.n_factors))
        noise = np.empty(len(self.mean))
        for (name, columns), span in zip(self.views.items(), self.spans, strict=True):
            variances = self._regularised_variances(name, regularization)
            own = np.sqrt(variances)[:, None] * shared[span]
            residual, directions = np.linalg.eigh(np.diag(variances) - own @ own.T)
            smallest = residual.min(initial=self._outside_variance(name, regularization))
            view_noise = max(smallest, 1e-9 * self.total_variance[name] / len(columns))
            private = (directions * np.sqrt(np.maximum(residual - view_noise, 0)))[:, ::-1]
            both = np.hstack([padded(own, layout.n_shared), padded(private, layout.n_private[name])])
            loadings[np.ix_(columns, layout.factors(name))] = self.axes[name] @ both
            noise[columns] = view_noise
        deviations = np.sqrt((loadings**2).sum(axis=1) + noise)
        return FactorModel(self.mean, loadings * factor_signs(loadings / deviations[:, None]), noise)

    def _regularised_variances(self, name: Name, regularization: float) -> np.ndarray:
        """Return the regularised variance along each of a view's principal axes."""
        ridge = regularization * self.total_variance[name] / len(self.views[name])
        return (1 - regularization) * self.axis_variances[name] + ridge

    def _outside_variance(self, name: Name, regularization: float) -> float:
        """Return the regularised variance along each direction that a view's principal axes don't span."""
        width = len(self.views[name])
        total = self.total_variance[name]
        kept = self.axis_variances[name]
        per_direction = max(total - kept.sum(), 0) / max(width - len(kept), 1)
        return (1 - regularization) * per_direction + regularization * total / width

    def _spectrum(self, regularization: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the covariance of the whitened views, and its eigenvalues and eigenvectors, largest first."""
        deviations = np.sqrt(np.concatenate([self._regularised_variances(name, regularization) for name in self.views]))
        correlation = (1 - regularization) * self.covariance / np.outer(deviations, deviations)
        np.fill_diagonal(correlation, 1.0)
        values, vectors = scipy.linalg.eigh(correlation, driver="evd")
        return correlation, values[::-1], vectors[:, ::-1]

    def _whitened_loadings(self, regularization: float, n_shared: int) -> np.ndarray:
        """Return the loadings W of the whitened views on up to `n_shared` factors. A view's noise is then I - W W'.

        Two views have a closed form. For more, it initialises parameter-expanded EM.
        """
        correlation, values, vectors = self.spectrum(regularization)
        n_views = len(self.views)
        strengths = np.where(values > 1 + 1e-8, (values - 1) * n_views / max(n_views - 1, 1), 0.0)
        if n_views <= 2 or not len(values):
            return (vectors * np.sqrt(strengths))[:, :n_shared]

        # Beyond two views, EM can grow a component from an eigenvalue below 1, so none is initialised at zero.
        shared = (vectors * np.sqrt(np.maximum(strengths, 0.3 * values)))[:, :n_shared]
        identity = np.eye(shared.shape[1])

        def noise_precision_times(w: np.ndarray) -> np.ndarray:
            return np.vstack([np.linalg.solve((1 + 1e-9) * identity - w[s].T @ w[s], w[s].T).T for s in self.spans])

        for _ in range(_EM_STEPS):
            weighted = noise_precision_times(shared)
            posterior_covariance = np.linalg.inv(identity + shared.T @ weighted)
            encoder = weighted @ posterior_covariance
            cross = correlation @ encoder
            shared = np.linalg.solve(np.linalg.cholesky(posterior_covariance + encoder.T @ cross), cross.T).T
        # Rotate the factors into decreasing order of their signal-to-noise ratio.
        return shared @ np.linalg.eigh(shared.T @ noise_precision_times(shared))[1][:, ::-1]
