"""The baseline that ignores its input."""

from typing import Any

import numpy as np

from mvh._streams import summary
from mvh.estimators.base import Estimator
from mvh.families import Categorical
from mvh.zoo.baselines.columns import Data, Moments


class MeanBaseline(Estimator):
    """Predict each column's training mean: its frequency, for a tag or a class. Its `score` on training rows is 0."""

    _streams = True

    def _fit(self, data: Data) -> None:
        self._marginals = {}
        for name, family in self.schema_.blocks.items():
            found = summary(data[name])
            mean, variance = found.mean, np.where(found.count > 0, found.std**2, 1.0)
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
