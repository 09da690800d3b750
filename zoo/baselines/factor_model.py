"""A Gaussian with low-rank plus diagonal covariance, conditioned exactly on any pattern of entries."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mvh._arrays import group_by_mask
from mvh.data.containers import Name
from mvh.zoo.baselines.columns import chunks, fill


class Posterior(NamedTuple):
    """The law of the factors for `p` patterns of gaps that have `c` rows each."""

    rows: np.ndarray  # (p, c)
    precision: np.ndarray  # (p, k, k)
    pull: np.ndarray  # (p, c, k): the precision times the mean

    def means(self) -> np.ndarray:
        return np.linalg.solve(self.precision, self.pull.mT).mT


@dataclasses.dataclass(frozen=True)
class FactorModel:
    """x = mean + loadings @ z + sqrt(noise) * e, with standard normal z and e. Rows have NaN for gaps."""

    mean: np.ndarray
    loadings: np.ndarray
    noise: np.ndarray

    def posteriors(self, x: np.ndarray) -> Iterator[Posterior]:
        """Every row's posterior, in batches. Rows with the same gaps share the cubic work."""
        width, k = self.loadings.shape
        gaps = np.isnan(x)
        pull = fill(x - self.mean, 0.0) @ (self.loadings / self.noise[:, None])
        white = np.vstack([self.loadings / np.sqrt(self.noise)[:, None], np.zeros(k)])
        whole = white.T @ white

        batches: dict[tuple[int, bool], list[np.ndarray]] = {}
        for group in group_by_mask(gaps):
            batches.setdefault((len(group), 2 * gaps[group[0]].sum() < width), []).append(group)
        for (count, few_gaps), groups in batches.items():
            for part in chunks(len(groups), k * (width + k + count)):
                rows = np.stack(groups[part])
                # Sum over the gaps or over the observed entries, whichever are fewer; the zero row is padding.
                chosen = gaps[rows[:, 0]] == few_gaps
                index = np.sort(np.where(chosen, np.arange(width), width), axis=1)[:, : chosen.sum(axis=1).max()]
                taken = white[index]
                gram = taken.mT @ taken
                yield Posterior(rows, np.eye(k) + (whole - gram if few_gaps else gram), pull[rows])

    def factors(self, x: np.ndarray) -> np.ndarray:
        """The posterior means of the factors."""
        z = np.empty((len(x), self.loadings.shape[1]))
        for posterior in self.posteriors(x):
            z[posterior.rows] = posterior.means()
        return z

    def expected(self, x: np.ndarray) -> np.ndarray:
        """`x` with its gaps at their conditional means."""
        return fill(x, self.mean + self.factors(x) @ self.loadings.T)

    def variance(self, x: np.ndarray) -> np.ndarray:
        """The conditional variance of each gap; zero for observed entries."""
        gaps, variance = np.isnan(x), np.zeros_like(x)
        for posterior in self.posteriors(x):
            wanted = np.flatnonzero(gaps[posterior.rows[:, 0]].any(axis=0))
            loadings = self.loadings[wanted]
            explained = (loadings @ np.linalg.inv(posterior.precision) * loadings).sum(axis=-1)
            variance[posterior.rows[..., None], wanted] = (explained + self.noise[wanted])[:, None]
        return variance * gaps

    def sample(self, x: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """`n` copies of `x` with the gaps drawn from their conditional law."""
        z = rng.standard_normal((n, len(x), self.loadings.shape[1]))
        for posterior in self.posteriors(x):
            root = np.linalg.inv(np.linalg.cholesky(posterior.precision))
            z[:, posterior.rows] = (posterior.pull @ root.mT + z[:, posterior.rows]) @ root
        return fill(x, self.mean + z @ self.loadings.T + np.sqrt(self.noise) * rng.standard_normal((n, *x.shape)))

    def log_likelihood(self, x: np.ndarray) -> np.ndarray:
        """The log density of each row's observed entries."""
        z, log_determinant = np.empty((len(x), self.loadings.shape[1])), np.empty(len(x))
        for posterior in self.posteriors(x):
            z[posterior.rows] = posterior.means()
            log_determinant[posterior.rows] = np.linalg.slogdet(posterior.precision)[1][:, None]
        errors = (x - self.mean - z @ self.loadings.T) ** 2 / self.noise + np.log(2 * np.pi * self.noise)
        return -0.5 * (np.nansum(errors, axis=1) + (z**2).sum(axis=1) + log_determinant)


@dataclasses.dataclass(frozen=True)
class FactorLayout:
    """Which factors reach which columns: the shared factors come first, then each view's private ones."""

    views: dict[Name, np.ndarray]
    """View name -> its column numbers."""
    n_shared: int
    n_private: dict[Name, int]

    @property
    def n_factors(self) -> int:
        return self.n_shared + sum(self.n_private.values())

    def private(self, view: Name) -> np.ndarray:
        """The numbers of a view's private factors."""
        before = list(self.views)[: list(self.views).index(view)]
        return self.n_shared + sum(self.n_private[name] for name in before) + np.arange(self.n_private[view])

    def factors(self, view: Name) -> np.ndarray:
        """The numbers of all the factors that reach a view."""
        return np.concatenate([np.arange(self.n_shared), self.private(view)])

    def feature_names(self) -> list[str]:
        private = [f"private_{view}_{i}" for view in self.views for i in range(self.n_private[view])]
        return [f"shared_{i}" for i in range(self.n_shared)] + private
