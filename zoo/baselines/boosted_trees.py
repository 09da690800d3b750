"""Gradient-boosted trees, with a model for each column of each task."""

import functools
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from mvh.extend import Grouping
from mvh.zoo._linalg import fill
from mvh.zoo.baselines.per_column import PerColumnBaseline
from mvh.zoo.baselines.per_task import Predictor

_HELD_OUT_UNITS = 300


class BoostedTreesBaseline(PerColumnBaseline):
    """scikit-learn's histogram gradient boosting, from the columns that a row has to each column that it lacks.

    Each column gets 100 trees of depth 4 at a learning rate of 0.05, when it is first asked for, so wide views are
    slow. Classes get a classifier. A task uses at most 20,000 training rows. The model keeps its training rows, and so
    does its saved file.

    Examples:
        >>> import numpy as np
        >>> a = np.random.default_rng(0).normal(size=(200, 2))
        >>> views = {"a": a, "b": np.abs(a[:, :1])}
        >>> BoostedTreesBaseline(target="b", random_state=0).fit(views).score(views) > 0.8
        True
    """

    _affordable_work = 1e7

    def _classifier(self, x: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Any:
        # Without a penalty, a leaf of a rare class has almost no curvature, and takes a huge step.
        return HistGradientBoostingClassifier(**_settings(len(x)), l2_regularization=1.0).fit(x, labels)

    def _regressor(self, x: np.ndarray, y: np.ndarray, units: np.ndarray) -> Predictor:
        return _Trees(x, y[:, 0], units)


def _settings(n_rows: int) -> dict[str, Any]:
    """The trees' settings. scikit-learn's early stopping is off, since its random split would cut through groups."""
    smallest_leaf = int(np.clip(n_rows // 10, 2, 20))
    return {
        "max_depth": 4,
        "max_iter": 100,
        "learning_rate": 0.05,
        "min_samples_leaf": smallest_leaf,
        "early_stopping": False,
        "random_state": 0,
    }


def _fitted(x: np.ndarray, y: np.ndarray) -> HistGradientBoostingRegressor:
    """Fit the trees. A column with no observed value, which a fold may have, counts as a constant."""
    return HistGradientBoostingRegressor(**_settings(len(x))).fit(fill(x, np.where(np.isnan(x).all(0), 0, np.nan)), y)


class _Trees(Predictor):
    """The trees of one numeric column. Their `variance` takes more fits, so it is computed only when it is read."""

    def __init__(self, x: np.ndarray, y: np.ndarray, units: np.ndarray) -> None:
        self.x = x
        self.y = y
        self.units = units
        self.trees = _fitted(x, y)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.trees.predict(x)[:, None]

    @functools.cached_property
    def variance(self) -> np.ndarray:  # type: ignore[override]
        folds = Grouping(len(self.y), self.units).held_out(_HELD_OUT_UNITS)
        errors = [self.y[held] - _fitted(self.x[~held], self.y[~held]).predict(self.x[held]) for held in folds]
        return np.mean(np.concatenate(errors) ** 2, keepdims=True)
