"""Nearest neighbours, tuned per task by the error on rows that are left out."""

import numpy as np
import scipy.sparse

from mvh.zoo.baselines.columns import column_moments, fill
from mvh.zoo.baselines.hedging import Hedged
from mvh.zoo.baselines.per_task import PerTaskBaseline, Predictor, mean_square, nearest, tuning_columns

_COUNTS = (1, 2, 3, 5, 8, 12, 20, 30, 50, 80, 128, 200)
_POWERS = (0, 1, 2, 4)
_TUNING_ROWS = 1000
_PRIOR_WEIGHT = 1e-3


class _Averager:
    """Weighted means of training values over neighbours.

    The column's mean joins in with a tiny weight. It orders the tags that no neighbour has, and it answers when no
    neighbour shows the column.
    """

    def __init__(self, y: np.ndarray) -> None:
        self.mean = column_moments(y)[0]
        self.centred = fill(y - self.mean, 0.0)
        self.seen = 1.0 - np.isnan(y) if np.isnan(y).any() else np.ones((len(y), 1))

    def __call__(self, index: np.ndarray, squared: np.ndarray, k: int, power: int) -> np.ndarray:
        index, squared = index[:, :k], squared[:, :k]
        closeness = np.divide(squared[:, :1], squared, out=np.zeros_like(squared), where=np.isfinite(squared))
        weights = np.where(closeness > 0, closeness ** (power / 2), 0.0)
        starts = np.arange(len(index) + 1) * index.shape[1]
        matrix = scipy.sparse.csr_array((weights.ravel(), index.ravel(), starts), shape=(len(index), len(self.seen)))
        return self.mean + (matrix @ self.centred) / (matrix @ self.seen + _PRIOR_WEIGHT)


class Neighbors(Predictor):
    """The mean of the `k` nearest rows, weighted by distance to the power `-power`."""

    def __init__(self, x: np.ndarray, y: np.ndarray, index: np.ndarray, squared: np.ndarray) -> None:
        few = tuning_columns(y)
        average = _Averager(few)
        self.k, self.power = min(
            ((k, power) for k in _COUNTS for power in _POWERS if k < len(x)),
            key=lambda setting: mean_square(few[: len(index)] - average(index, squared, *setting)).sum(),
        )
        self.x, self.y = x, y
        self.variance = mean_square(y[: len(index)] - _Averager(y)(index, squared, self.k, self.power))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.between(x, self.x, self.y)

    def between(self, x: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Predict with these settings from any training rows."""
        return _Averager(targets)(*nearest(x, inputs, self.k), self.k, self.power)


class NeighborsBaseline(Hedged, PerTaskBaseline):
    """The weighted mean of the training rows nearest in the views that a row shows.

    Each task gets its own number of neighbours and distance weighting, by left-out rows' error, when it is first asked
    for. A task uses at most 20,000 training rows. The model keeps its training rows, and so does its saved file.
    """

    _max_rows = 20_000

    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> list[Predictor]:
        index, squared = nearest(x[:_TUNING_ROWS], x, max(_COUNTS), units)
        return [Neighbors(x, y, index, squared) for y in targets]

    def _complete(self, train: np.ndarray, x: np.ndarray, stand_in: Neighbors) -> np.ndarray:
        return fill(x, stand_in.between(x, train, train))
