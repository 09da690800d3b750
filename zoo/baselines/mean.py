"""The baseline that ignores its input."""

from typing import Any

import numpy as np

from mvh.estimators.base import Estimator
from mvh.families import Categorical
from mvh.zoo.baselines.columns import Data, Moments, column_moments


class MeanBaseline(Estimator):
    """Predict each column's training mean: its frequency, for a tag or a class. Its `score` on training rows is 0."""

    def _fit(self, data: Data) -> None:
        self._marginals = {}
        for name, family in self.schema_.blocks.items():
            mean, variance = column_moments(data[name])
            if isinstance(family, Categorical):
                mean = np.where(mean.any(axis=-1, keepdims=True), mean, 1 / family.classes)
            self._marginals[name] = np.stack([mean, variance])

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> Moments:
        moments: Moments = {}
        for name in blocks:
            mean, spread = (np.broadcast_to(moment, data[name].shape) for moment in self._marginals[name])
            moments[name] = mean, spread if variance else None
        return moments

    def _state(self) -> tuple[dict[str, Any], Data]:
        return {}, self._marginals

    def _restore(self, meta: dict[str, Any], arrays: Data) -> None:
        self._marginals = arrays
