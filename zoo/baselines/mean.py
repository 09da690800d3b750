"""The baseline that predicts each column's mean, whatever it is given."""

from typing import Any

import numpy as np

from mvh import Categorical
from mvh.extend import Estimator, summary
from mvh.zoo.baselines.columns import Moments


class MeanBaseline(Estimator):
    """Predict each column's training mean, which for a tag or a class is its frequency.

    Its `score` on the training rows is 0.

    Examples:
        >>> import numpy as np
        >>> views = {"a": np.array([[0.5], [1.5], [4.0]]), "b": np.array([[1.5], [2.5], [5.0]])}
        >>> MeanBaseline().fit(views).predict({"a": views["a"][:1]}, "b").round(3).tolist()
        [[3.0]]
    """

    _streams = True

    def _fit(self, data: dict[str, Any]) -> None:
        self._marginals: dict[str, Any] = {}
        for name, family in self.schema_.blocks.items():
            observed = summary(data[name])
            mean = observed.mean
            variance = np.where(observed.count > 0, observed.std**2, 1.0)
            if isinstance(family, Categorical):  # A variable that is never observed gets a uniform distribution.
                mean = np.where(mean.any(axis=-1, keepdims=True), mean, 1 / family.classes)
            self._marginals[name] = np.stack([mean, variance])

    def _infer(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        moments: Moments = {}
        for name in blocks:
            means, variances = (np.broadcast_to(moment, data[name].shape) for moment in self._marginals[name])
            moments[name] = means, variances if variance else None
        return moments

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, self._marginals

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        self._marginals = arrays
