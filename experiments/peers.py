"""Other people's tools, behind the calls that the benchmark makes. They are optional: see the `benchmark` extra.

Views are standardised arrays. `predict` takes every view, with NaN for what is hidden, and fills all of it.
"""

import contextlib
import importlib.util
import io
import warnings

import numpy as np
from sklearn.covariance import LedoitWolf

Tables = dict[str, np.ndarray]


def _split(joined: np.ndarray, like: Tables) -> Tables:
    return dict(zip(like, np.split(joined, np.cumsum([x.shape[1] for x in like.values()])[:-1], axis=1), strict=True))


def has_mofa() -> bool:
    """Whether mofapy2 is installed."""
    return importlib.util.find_spec("mofapy2") is not None


class Mofa:
    """MOFA+ by mofapy2. It has no call for new rows, so their factors are the posterior under its weights and noise."""

    def __init__(self, train: Tables, seed: int, factors: int, min_share: float | None = None) -> None:
        """With `min_share`, it drops the factors that explain less than that of every view."""
        from mofapy2.run.entry_point import entry_point

        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = entry_point()
            run.set_data_matrix([[x.astype(float)] for x in train.values()], likelihoods=["gaussian"] * len(train))
            run.set_model_options(factors=factors)
            run.set_train_options(seed=seed + 1, dropR2=min_share, quiet=True)  # It takes a seed of 0 as none.
            run.build()
            run.run()
        self.weights = np.vstack(run.model.nodes["W"].getExpectation())
        self.precision = np.concatenate([np.atleast_2d(tau)[0] for tau in run.model.nodes["Tau"].getExpectation()])

    def transform(self, views: Tables) -> np.ndarray:
        rows = np.hstack(list(views.values()))
        seen, w = ~np.isnan(rows) * self.precision, self.weights
        information = np.eye(w.shape[1]) + np.einsum("nd,di,dj->nij", seen, w, w, optimize=True)
        return np.linalg.solve(information, ((seen * np.nan_to_num(rows)) @ w)[..., None])[..., 0]

    def predict(self, views: Tables) -> Tables:
        return _split(self.transform(views) @ self.weights.T, views)


class Mcca:
    """Multiset CCA by cca-zoo. It takes whole views only, so scattered gaps are given their mean."""

    def __init__(self, train: Tables, seed: int, factors: int) -> None:
        from cca_zoo.linear import MCCA

        components = min(
            factors, *(x.shape[1] for x in train.values())
        )  # It gives no more than the narrowest view has.
        self.model = MCCA(components, shrinkage=0.1).fit(list(train.values()))

    def transform(self, views: Tables) -> np.ndarray:
        return np.mean(self.model.transform(list(views.values())), axis=0)

    def predict(self, views: Tables) -> Tables:
        present = np.stack([~np.isnan(x).all(axis=1) for x in views.values()], axis=1)
        out = np.empty((len(present), sum(x.shape[1] for x in views.values())))
        for pattern in np.unique(present, axis=0):
            rows = (present == pattern).all(axis=1)
            given = [np.nan_to_num(x[rows]) if has else None for x, has in zip(views.values(), pattern, strict=True)]
            out[rows] = np.hstack(self.model.predict(given))
        return _split(out, views)


class ShrunkGaussian:
    """One Gaussian over all columns, with scikit-learn's Ledoit-Wolf covariance."""

    def __init__(self, train: Tables, seed: int, factors: int) -> None:
        self.precision = LedoitWolf().fit(np.hstack(list(train.values()))).precision_

    def predict(self, views: Tables) -> Tables:
        rows = np.hstack(list(views.values()))
        gaps, out = np.isnan(rows), np.nan_to_num(rows).astype(float)
        for pattern in np.unique(gaps, axis=0):
            alike = (gaps == pattern).all(axis=1)
            fields = self.precision[pattern] @ out[alike].T
            out[np.ix_(alike, pattern)] = -np.linalg.solve(self.precision[np.ix_(pattern, pattern)], fields).T
        return _split(out, views)
