"""Logistic regression, with a penalty for each class column of each task chosen by cross-validated log-loss."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from mvh import Bernoulli, Categorical, Family
from mvh.extend import Grouping
from mvh.zoo._linalg import column_moments, fill
from mvh.zoo.baselines.columns import Moments
from mvh.zoo.baselines.per_column import PerColumnBaseline, class_probabilities
from mvh.zoo.baselines.ridge import RidgeBaseline

_PRIOR_VARIANCES = np.logspace(-4, 3, 15)
"""Of a weight, for standardised inputs. This is the inverse of the L2 penalty."""
_HELD_OUT_UNITS = 2000
_PATIENCE = 2


class LogisticBaseline(PerColumnBaseline, RidgeBaseline):
    """Multinomial logistic regression, from the columns that a row has to each class or yes/no column that it lacks.

    Each column gets its own L2 penalty, chosen by cross-validation when it is first asked for. Numeric columns are
    predicted as by `RidgeBaseline`. A task uses at most 20,000 training rows. The model keeps its training rows, and so
    does its saved file.

    Examples:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> model = LogisticBaseline(target="sign", random_state=0).fit(x, np.where(x[:, 0] > 0, "plus", "minus"))
        >>> model.predict(np.array([[2.0, 0.0], [-2.0, 0.0]])).tolist()
        ['plus', 'minus']
    """

    _affordable_work = 3e7

    @staticmethod
    def _fits_alone(family: Family) -> bool:
        return isinstance(family, Bernoulli | Categorical)

    def _infer_uncalibrated(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        classes = tuple(name for name in blocks if self._fits_alone(self.schema_.blocks[name]))
        numeric = tuple(name for name in blocks if name not in classes)
        by_ridge = RidgeBaseline._infer_uncalibrated(self, data, numeric, variance) if numeric else {}
        return by_ridge | super()._infer_uncalibrated(data, classes, variance)

    def _classifier(self, x: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Any:
        return _Logistic(x, labels, units)


class _Logistic:
    """A logistic regression on standardised inputs, with a missing input at its mean. Yes/no inputs are only centred.

    Attributes:
        prior_variance: the chosen inverse penalty.
        classes_: the class numbers that occur in training.
    """

    def __init__(self, x: np.ndarray, labels: np.ndarray, units: np.ndarray) -> None:
        self.mean, variance = column_moments(x)
        self.scale = np.where((np.isin(x, (0, 1)) | np.isnan(x)).all(axis=0), 1.0, np.sqrt(variance))
        x = self._standardised(x)
        # The penalty keeps the weights finite, so an iterate that stops short is only penalised a little more.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self.prior_variance = _cross_validated(x, labels, units)
            self.regression = _fit(LogisticRegression(max_iter=300), x, labels, self.prior_variance)
        self.classes_ = self.regression.classes_

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return self.regression.predict_proba(self._standardised(x))

    def _standardised(self, x: np.ndarray) -> np.ndarray:
        return fill((x - self.mean) / self.scale, 0.0)


def _fit(regression: LogisticRegression, x: np.ndarray, labels: np.ndarray, prior_variance: float) -> Any:
    """Weighting every row divides the penalty, whose own argument has different names in scikit-learn's versions."""
    return regression.fit(x, labels, sample_weight=np.full(len(x), prior_variance))


def _cross_validated(x: np.ndarray, labels: np.ndarray, units: np.ndarray) -> float:
    """Weaken the penalty until the held-out log-loss no longer falls, and return the best prior variance."""
    folds = [held for held in Grouping(len(x), units).held_out(_HELD_OUT_UNITS) if np.ptp(labels[~held])]
    regressions = [LogisticRegression(warm_start=True) for _ in folds]
    losses = []
    for prior_variance in _PRIOR_VARIANCES:
        loss = 0.0
        for held, regression in zip(folds, regressions, strict=True):
            _fit(regression, x[~held], labels[~held], prior_variance)
            probabilities = class_probabilities(regression, x[held], labels.max() + 1, np.sum(~held))
            loss -= np.log(probabilities[np.arange(held.sum()), labels[held]]).sum()
        losses.append(loss)
        if len(losses) - np.argmin(losses) > _PATIENCE and prior_variance >= 0.1:
            break
    return float(_PRIOR_VARIANCES[np.argmin(losses)])
