"""The baseline that predicts at random."""

import hashlib
from typing import Any

import numpy as np

from mvh import Categorical
from mvh.extend import Estimator, summary
from mvh.zoo._linalg import fill
from mvh.zoo.baselines.columns import Columns, Moments


class RandomBaseline(Estimator):
    """Predict uniform random values over each column's training range: the "random" row of Kang and Choi (2011).

    The draws are seeded by `random_state` and the row's observed values, so equal rows get equal predictions. For a
    categorical view they are normalised into probabilities. The standard deviation that is reported is that of the
    uniform distribution.
    """

    _streams = True

    def _fit(self, data: dict[str, Any]) -> None:
        ranges = {name: np.array([summary(x).low, summary(x).high], np.float32) for name, x in data.items()}
        self._low, self._high = fill(Columns(self.schema_.blocks).join(ranges), 0.0)

    def _infer(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        columns = Columns(self.schema_.blocks)
        # Equal rows must have equal bytes: every NaN becomes infinity, and adding zero turns -0 into 0.
        x = fill(columns.join(data), np.inf) + 0.0
        for row in x:
            digest = hashlib.blake2b(row.tobytes(), digest_size=8).digest()
            row[:] = np.random.default_rng([self.seed_, int.from_bytes(digest)]).uniform(self._low, self._high)
        variances = np.broadcast_to((self._high - self._low) ** 2 / 12, x.shape)
        moments: Moments = {}
        for name in blocks:
            draws = columns.block(x, name)
            if isinstance(columns.blocks[name], Categorical):
                draws = (draws + 1e-12) / (draws + 1e-12).sum(axis=-1, keepdims=True)
            moments[name] = draws, columns.block(variances, name) if variance else None
        return moments

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"low": self._low, "high": self._high}

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        self._low = arrays["low"]
        self._high = arrays["high"]
