"""Small models with known answers, and data for them."""

import numpy as np
import pandas as pd

from mvh.estimators.base import Estimator


class Joint(Estimator):
    """One Gaussian over every encoded value, with its principal axes as features."""

    def __init__(self, n_components=3, *, families=None, scale=True, target=None, random_state=None, progress=None):
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.n_components = n_components

    def _flat(self, data):
        return np.hstack([data[b].reshape(len(data[b]), -1) for b in self.schema_.blocks]).astype(float)

    def _fit(self, data):
        x = self._flat(data)
        self.mean_ = np.concatenate([self.schema_.means[b].ravel() for b in self.schema_.blocks])
        centred = np.nan_to_num(x - self.mean_)
        self.covariance_ = centred.T @ centred / len(x) + 1e-6 * np.eye(x.shape[1])

    def _infer(self, data, blocks, variance):
        x, c = self._flat(data), self.covariance_
        moments = np.zeros((2, *x.shape))
        for seen in np.unique(~np.isnan(x), axis=0):
            rows = (np.isnan(x) != seen).all(axis=1)
            gain = np.linalg.solve(c[np.ix_(seen, seen)], c[seen])
            moments[0, rows] = self.mean_ + (x[rows] - self.mean_)[:, seen] @ gain
            moments[1, rows] = np.diag(c) - (c[seen] * gain).sum(axis=0)
        ends = np.cumsum([family.size for family in self.schema_.blocks.values()])[:-1]
        parts = dict(zip(self.schema_.blocks, np.split(moments, ends, axis=2), strict=True))
        return {b: tuple(parts[b].reshape(2, *data[b].shape)) for b in blocks}

    def _transform(self, data):
        axes = np.linalg.eigh(self.covariance_)[1][:, -self.n_components :]  # The leading axis comes last.
        return np.nan_to_num(self._flat(data) - self.mean_) @ axes

    def _feature_names(self):
        return [f"shared_{i}" for i in range(self.n_components)]


def tables(n=120, seed=0):
    """Views of every kind that follow two signals."""
    rng = np.random.default_rng(seed)
    z, ids = rng.normal(size=(n, 2)), [f"id{i}" for i in range(n)]

    def noisy(width):
        return z @ rng.normal(size=(2, width)) + 0.3 * rng.normal(size=(n, width))

    return {
        "a": pd.DataFrame(noisy(4), ids, list("pqrs")),
        "b": pd.DataFrame(noisy(3) * [1, 10, 100] + 50, ids, list("uvw")),
        "tags": pd.DataFrame((noisy(5) > 0.3).astype(float), ids, ["sky", "sea", "sun", "sand", "surf"]),
        "kind": pd.Series(np.array(["low", "mid", "high"])[np.digitize(z[:, 0], [-0.5, 0.5])], ids, name="kind"),
    }


def split(views, names=None, n_train=80):
    chosen = {name: views[name] for name in names or views}
    return {k: v[:n_train].copy() for k, v in chosen.items()}, {k: v[n_train:].copy() for k, v in chosen.items()}
