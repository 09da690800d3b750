"""Nearest-neighbour regression, with a size and a weighting for each task chosen by leave-one-out error."""

import numpy as np
import scipy.sparse

from mvh.zoo._linalg import column_moments, fill, nearest
from mvh.zoo.baselines.per_task import PerBlockBaseline, Predictor, mean_square, tuning_columns

_COUNTS = (1, 2, 3, 5, 8, 12, 20, 30, 50, 80, 128, 200)
_POWERS = (0, 1, 2, 4)
_TUNING_ROWS = 1000
_PRIOR_WEIGHT = 1e-3


class NeighborsBaseline(PerBlockBaseline):
    """The weighted mean of the training rows that are nearest in the views that a row has.

    Each task gets its own number of neighbours and distance weighting, chosen by leave-one-out error when the task is
    first asked for. A task uses at most 20,000 training rows. The model keeps its training rows, and so does its saved
    file.
    """

    _max_rows = 20_000

    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> list[Predictor]:
        neighbours, distances = nearest(x[:_TUNING_ROWS], x, max(_COUNTS), units)
        return [Neighbors(x, y, neighbours, distances) for y in targets]

    def _impute_entries(self, train: np.ndarray, x: np.ndarray, proxy: "Neighbors") -> np.ndarray:
        return fill(x, proxy.refit_and_predict(x, train, train))


class Neighbors(Predictor):
    """The mean of the `k` nearest training rows, weighted by their distance to the power `-power`.

    Args:
        x: (rows, inputs).
        y: (rows, targets).
        neighbours: (tuning rows, most neighbours), the rows nearest to each of the first rows, outside its own unit.
        distances: their mean squared distances, in the same shape.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, neighbours: np.ndarray, distances: np.ndarray) -> None:
        n_scored = len(neighbours)
        tuning_targets = tuning_columns(y)
        average = _WeightedAverage(tuning_targets)

        def error(candidate: tuple[int, int]) -> float:
            return mean_square(tuning_targets[:n_scored] - average(neighbours, distances, *candidate)).sum()

        self.k, self.power = min(((k, power) for k in _COUNTS for power in _POWERS if k < len(x)), key=error)
        self.x = x
        self.y = y
        self.variance = mean_square(y[:n_scored] - _WeightedAverage(y)(neighbours, distances, self.k, self.power))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.refit_and_predict(x, self.x, self.y)

    def refit_and_predict(self, x: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Predict at `x` with these hyperparameters, from any training `inputs` and `targets`."""
        return _WeightedAverage(targets)(*nearest(x, inputs, self.k), self.k, self.power)


class _WeightedAverage:
    """Distance-weighted means of the observed training targets over sets of neighbours.

    Each column's overall mean is included with a tiny weight. It ranks the tags that no neighbour has, and it is the
    prediction when the column is missing in every neighbour.
    """

    def __init__(self, y: np.ndarray) -> None:
        self.mean = column_moments(y)[0]
        self.centred = fill(y - self.mean, 0.0)
        self.observed = 1.0 - np.isnan(y) if np.isnan(y).any() else np.ones((len(y), 1))

    def __call__(self, neighbours: np.ndarray, distances: np.ndarray, k: int, power: int) -> np.ndarray:
        """Average over the first `k` of each row's neighbours, as `nearest` gives them. Returns (rows, targets)."""
        neighbours = neighbours[:, :k]
        distances = distances[:, :k]
        closeness = np.divide(distances[:, :1], distances, out=np.zeros_like(distances), where=np.isfinite(distances))
        weights = np.where(closeness > 0, closeness ** (power / 2), 0.0)  # The distances are squared.
        row_offsets = np.arange(len(neighbours) + 1) * neighbours.shape[1]
        shape = (len(neighbours), len(self.observed))
        matrix = scipy.sparse.csr_array((weights.ravel(), neighbours.ravel(), row_offsets), shape=shape)
        return self.mean + (matrix @ self.centred) / (matrix @ self.observed + _PRIOR_WEIGHT)
