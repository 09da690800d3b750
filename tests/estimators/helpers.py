"""A small exact model to test the interface with, and data for it."""

import numpy as np
import pandas as pd
from scipy import stats

from mvh.estimators.base import Estimator


class Normal(Estimator):
    """One Gaussian over all the encoded values. Its features are the leading principal components."""

    def __init__(
        self,
        n_components=2,
        *,
        ridge=1e-3,
        extra=None,
        families=None,
        scale=True,
        target=None,
        random_state=None,
        progress=None,
    ):
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.n_components = n_components
        self.ridge = ridge
        self.extra = extra

    def _join(self, data):
        assert list(data) == list(self.schema_.blocks)
        for block, family in self.schema_.blocks.items():
            assert data[block].dtype == np.float32
            assert data[block].shape[1:] == family.shape
        return np.hstack([x.reshape(len(x), -1) for x in data.values()]).astype(float)

    def _split(self, x):
        families = self.schema_.blocks
        parts = np.split(x, np.cumsum([f.size for f in families.values()])[:-1], axis=-1)
        return {b: p.reshape(*x.shape[:-1], *f.shape) for (b, f), p in zip(families.items(), parts, strict=True)}

    def _fit(self, data):
        x = self._join(data)
        self.mean_ = np.nansum(x, axis=0) / np.sum(~np.isnan(x), axis=0).clip(1)
        if self.ridge < 0:
            raise ValueError("ridge must not be negative.")
        centred = np.nan_to_num(x - self.mean_)
        self.covariance_ = centred.T @ centred / len(x) + self.ridge * np.eye(x.shape[1])

    def _posteriors(self, data):
        for row in self._join(data):
            seen, c = ~np.isnan(row), self.covariance_
            gain = np.linalg.solve(c[np.ix_(seen, seen)], c[seen]).T
            yield self.mean_ + gain @ (row - self.mean_)[seen], c - gain @ c[seen]

    def _infer(self, data, blocks, variance):
        means, covariances = map(np.array, zip(*self._posteriors(data), strict=True))
        means, variances = self._split(means), self._split(np.einsum("nii->ni", covariances))
        return {block: (means[block], variances[block] if variance else None) for block in blocks}

    def _transform(self, data):
        axes = np.linalg.eigh(self.covariance_)[1][:, ::-1][:, : self.n_components]
        axes = axes * np.sign(axes.sum(axis=0))
        return np.array([mean - self.mean_ for mean, _ in self._posteriors(data)]) @ axes

    def _feature_names(self):
        return self.schema_.feature_names({"shared": self.n_components})

    def _sample(self, n, data, seed):
        rng = np.random.default_rng(seed)
        if data is None:
            return self._split(rng.multivariate_normal(self.mean_, self.covariance_, n))
        return self._split(np.stack([rng.multivariate_normal(m, c, n) for m, c in self._posteriors(data)], axis=1))

    def _log_likelihood(self, data):
        def one(row, seen):
            return stats.multivariate_normal(self.mean_[seen], self.covariance_[np.ix_(seen, seen)]).logpdf(row[seen])

        return np.array([0 if np.isnan(row).all() else one(row, ~np.isnan(row)) for row in self._join(data)])

    def _state(self):
        return {"ridge": self.ridge}, {"mean": self.mean_, "covariance": self.covariance_.T}

    def _restore(self, meta, arrays):
        assert meta == {"ridge": self.ridge}
        self.mean_, self.covariance_ = arrays["mean"], arrays["covariance"].T


def make_arrays(n=60, seed=0):
    """Views "a", of 4 columns, and "b", of 3, driven by the same two factors."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 2))
    loadings = {"a": [[1, 0, 1, -1], [0, 1, 1, 2]], "b": [[2, 1, -1], [1, -1, 0.5]]}
    return {name: z @ w + 0.2 * rng.normal(size=(n, len(w[0]))) + 3 for name, w in loadings.items()}


def make_frames(n=60, seed=0):
    """`make_arrays` with ids and column names."""
    ids = pd.Index([f"{i:03}" for i in range(n)], name="id")
    arrays = make_arrays(n, seed)
    return {name: pd.DataFrame(x, ids, [f"{name}{j}" for j in range(x.shape[1])]) for name, x in arrays.items()}


def make_mixed(n=60):
    """A table of numeric, yes/no and text columns that view "a" of `make_frames` predicts."""
    a = make_frames(n)["a"]
    return pd.DataFrame(
        {
            "age": 50 + 10 * a["a0"],
            "sex": np.where(a["a1"] > 3, "f", "m"),
            "treated": a["a2"] > 3,
            "stage": np.array(["I", "II", "III"])[np.digitize(a["a3"], [2, 4])],
            "died": (a["a0"] > 3).astype(int),
            "site": np.where(a["a0"] > 3.5, "north", "south"),
        }
    )
