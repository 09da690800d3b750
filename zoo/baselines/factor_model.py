"""Factor analysis, with exact inference under any pattern of missing values, and the layout of its factors."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from mvh.zoo._gaussian import FactorPosterior, factor_posteriors
from mvh.zoo._linalg import fill
from mvh.zoo.baselines.columns import Name


@dataclasses.dataclass(frozen=True)
class FactorModel:
    """The Gaussian `x = mean + loadings @ z + sqrt(noise) * e`, where z and e are standard normal.

    Every method takes rows `x` of shape (rows, columns), with NaN for missing values, and conditions on the rest.

    Attributes:
        mean: (columns,).
        loadings: (columns, factors).
        noise: (columns,), the noise variances.
    """

    mean: np.ndarray
    loadings: np.ndarray
    noise: np.ndarray

    def posteriors(self, x: np.ndarray) -> Iterator[FactorPosterior]:
        """Yield the posterior of the factors, in batches of rows."""
        return factor_posteriors(self.loadings, self.noise, x - self.mean)

    def factors(self, x: np.ndarray) -> np.ndarray:
        """Return the posterior means of the factors, (rows, factors)."""
        z = np.empty((len(x), self.loadings.shape[1]))
        for posterior in self.posteriors(x):
            z[posterior.rows] = posterior.means()
        return z

    def expected(self, x: np.ndarray) -> np.ndarray:
        """Return `x` with each missing value replaced by its conditional mean."""
        return fill(x, self.mean + self.factors(x) @ self.loadings.T)

    def variance(self, x: np.ndarray) -> np.ndarray:
        """Return the conditional variance of each entry, (rows, columns). It is zero for observed entries."""
        missing = np.isnan(x)
        variance = np.zeros_like(x)
        for posterior in self.posteriors(x):
            columns = np.flatnonzero(missing[posterior.rows[:, 0]].any(axis=0))
            loadings = self.loadings[columns]
            from_factors = (loadings @ np.linalg.inv(posterior.precision) * loadings).sum(axis=-1)
            variance[posterior.rows[..., None], columns] = (from_factors + self.noise[columns])[:, None]
        return variance * missing

    def sample(self, x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """Return `n` copies of `x`, (n, rows, columns), with missing values drawn from their conditional."""
        z = rng.standard_normal((n, len(x), self.loadings.shape[1]))
        for posterior in self.posteriors(x):
            root = np.linalg.inv(np.linalg.cholesky(posterior.precision))
            z[:, posterior.rows] = (posterior.information @ root.mT + z[:, posterior.rows]) @ root
        return fill(x, self.mean + z @ self.loadings.T + np.sqrt(self.noise) * rng.standard_normal((n, *x.shape)))

    def log_likelihood(self, x: np.ndarray) -> np.ndarray:
        """Return the log density of each row's observed entries, (rows,)."""
        z = np.empty((len(x), self.loadings.shape[1]))
        log_determinant = np.empty(len(x))
        for posterior in self.posteriors(x):
            z[posterior.rows] = posterior.means()
            log_determinant[posterior.rows] = np.linalg.slogdet(posterior.precision)[1][:, None]
        per_entry = (x - self.mean - z @ self.loadings.T) ** 2 / self.noise + np.log(2 * np.pi * self.noise)
        return -0.5 * (np.nansum(per_entry, axis=1) + (z**2).sum(axis=1) + log_determinant)


@dataclasses.dataclass(frozen=True)
class FactorLayout:
    """Which factors load on which columns. The shared factors come first, then each view's private ones.

    Attributes:
        views: the column indices of each view.
        n_shared: the number of factors that load on every view.
        n_private: for each view, the number that load on it alone.
    """

    views: dict[Name, np.ndarray]
    n_shared: int
    n_private: dict[Name, int]

    @property
    def n_factors(self) -> int:
        """The number of factors in all."""
        return self.n_shared + sum(self.n_private.values())

    def private(self, view: Name) -> np.ndarray:
        """Return the indices of a view's private factors."""
        earlier = list(self.views)[: list(self.views).index(view)]
        return self.n_shared + sum(self.n_private[name] for name in earlier) + np.arange(self.n_private[view])

    def factors(self, view: Name) -> np.ndarray:
        """Return the indices of all the factors that load on a view."""
        return np.concatenate([np.arange(self.n_shared), self.private(view)])

    def subspaces(self) -> list[np.ndarray]:
        """Return the indices of the shared factors and of each view's private ones, leaving out empty sets."""
        return [factors for factors in (np.arange(self.n_shared), *map(self.private, self.views)) if len(factors)]

    def feature_names(self) -> list[str]:
        """Name the factors `shared_<i>` and `private_<view>_<i>`."""
        private = [f"private_{view}_{i}" for view in self.views for i in range(self.n_private[view])]
        return [f"shared_{i}" for i in range(self.n_shared)] + private
