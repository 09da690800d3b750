"""Regularised canonical correlation analysis of any number of views, as a factor model."""

import functools

import numpy as np
import scipy.linalg

from mvh.data.containers import Name
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel
from mvh.zoo.baselines.sameness import factor_signs
from mvh.zoo.baselines.spectrum import padded, thin_svd

MAX_RANK = 512
_SWEEPS = 30


class Canonical:
    """The covariance of complete, centred rows, held in each view's principal axes so that it is never D x D.

    Regularising by `r` replaces the covariance S with (1 - r) S + r V, where V is diagonal and holds each view's mean
    variance. Principal axes beyond `MAX_RANK` are taken as isotropic noise.
    """

    def __init__(self, mean: np.ndarray, centred: np.ndarray, n: int, views: dict[Name, np.ndarray]) -> None:
        self.mean, self.views = mean, views
        self.axes, self.values, self.total, scores = {}, {}, {}, []
        for name, columns in views.items():
            x = centred[:, columns] / np.sqrt(n)
            u, s, self.axes[name] = thin_svd(x, MAX_RANK)
            self.values[name], self.total[name] = s**2, np.sum(x**2) or float(len(columns))
            scores.append(u * s)
        self.parts = np.split(np.arange(sum(s.shape[1] for s in scores)), np.cumsum([s.shape[1] for s in scores])[:-1])
        self.covariance = np.hstack(scores).T @ np.hstack(scores)
        self.spectrum = functools.lru_cache(maxsize=2)(self._spectrum)

    def ranks(self) -> dict[Name, int]:
        """The number of principal axes kept for each view."""
        return {name: len(values) for name, values in self.values.items()}

    def correlations(self, regularization: float, n_components: int) -> np.ndarray:
        """The canonical correlations; for more than two views, a mean over pairs of views."""
        excess = np.maximum(self.spectrum(regularization)[1] - 1, 0)
        return padded(excess[None] / (len(self.views) - 1), n_components)[0]

    def model(self, regularization: float, layout: FactorLayout) -> FactorModel:
        """Bach and Jordan's model. Each view's residual covariance becomes private factors, largest first."""
        correlation, values, vectors = self.spectrum(regularization)
        k, m = layout.n_shared, len(self.views)
        strengths = np.where(values > 1 + 1e-8, (values - 1) * m / max(m - 1, 1), 0.0)
        if m > 2 and len(values):  # beyond two views, an eigenvalue below 1 can still be the seed of a component
            shared = self._refined((vectors * np.sqrt(np.maximum(strengths, 0.3 * values)))[:, :k], correlation)
        else:
            shared = (vectors * np.sqrt(strengths))[:, :k]
        loadings, noise = np.zeros((len(self.mean), layout.n_factors)), np.empty(len(self.mean))
        for (name, columns), part in zip(self.views.items(), self.parts, strict=True):
            variances = self._variances(name, regularization)
            own = np.sqrt(variances)[:, None] * shared[part]
            residual, directions = np.linalg.eigh(np.diag(variances) - own @ own.T)
            outside = self._outside(name, regularization)
            noise[columns] = floor = max(residual.min(initial=outside), 1e-9 * self.total[name] / len(columns))
            private = (directions * np.sqrt(np.maximum(residual - floor, 0)))[:, ::-1]
            both = np.hstack([padded(own, k), padded(private, layout.n_private[name])])
            loadings[np.ix_(columns, layout.factors(name))] = self.axes[name] @ both
        deviations = np.sqrt((loadings**2).sum(axis=1) + noise)
        return FactorModel(self.mean, loadings * factor_signs(loadings / deviations[:, None]), noise)

    def _variances(self, name: Name, regularization: float) -> np.ndarray:
        return (1 - regularization) * self.values[name] + regularization * self.total[name] / len(self.views[name])

    def _outside(self, name: Name, regularization: float) -> float:
        """The variance along each direction that the kept axes don't span."""
        width, total, values = len(self.views[name]), self.total[name], self.values[name]
        rest = max(total - values.sum(), 0) / max(width - len(values), 1)
        return (1 - regularization) * rest + regularization * total / width

    def _spectrum(self, regularization: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The covariance of the whitened views, with its eigenvalues and eigenvectors, largest first."""
        deviations = np.sqrt(np.concatenate([self._variances(name, regularization) for name in self.views]))
        correlation = (1 - regularization) * self.covariance / np.outer(deviations, deviations)
        np.fill_diagonal(correlation, 1.0)
        values, vectors = scipy.linalg.eigh(correlation, driver="evd")
        return correlation, values[::-1], vectors[:, ::-1]

    def _refined(self, shared: np.ndarray, correlation: np.ndarray) -> np.ndarray:
        """Parameter-expanded EM, as only two views have a closed form. A whitened view's noise is I - W W'."""
        identity = np.eye(shared.shape[1])

        def over_noise(w: np.ndarray) -> np.ndarray:
            return np.vstack([np.linalg.solve((1 + 1e-9) * identity - w[p].T @ w[p], w[p].T).T for p in self.parts])

        for _ in range(_SWEEPS):
            weighted = over_noise(shared)
            posterior = np.linalg.inv(identity + shared.T @ weighted)
            encoder = weighted @ posterior
            cross = correlation @ encoder
            shared = np.linalg.solve(np.linalg.cholesky(posterior + encoder.T @ cross), cross.T).T
        return shared @ np.linalg.eigh(shared.T @ over_noise(shared))[1][:, ::-1]
