"""`Floors`, which keeps the answers for skewed and zero-inflated Gaussian columns from being negative.

Cutting a Gaussian off at zero would raise its mean, and so spoil the prediction. Instead the model's distribution of a
cell is replaced by a non-negative one with the same mean and variance, wherever those are possible.
"""

import dataclasses

import numpy as np

_LEAST_MEAN = 0.01
"""The least mean that is predicted, as a share of the column's. A mean of 0 would allow no variance at all."""


@dataclasses.dataclass(frozen=True, eq=False)
class Floors:
    """Some non-negative columns of a view. Every array has an entry for each, as does the last axis of an argument.

    Attributes:
        positions: their flat columns.
        low: their training minimum.
        mean: their training mean.
        std: their training standard deviation.
    """

    positions: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def raised_mean(self, mean: np.ndarray) -> np.ndarray:
        """A Gaussian's mean, made positive."""
        return np.maximum(mean, _LEAST_MEAN * self.mean)

    def capped_std(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """A Gaussian's deviation, limited where its mean is near 0.

        The limit is the deviation of a variable that is 0 or else as large as the column's values, weighted by size.
        """
        size = self.mean + self.std * (self.std / self.mean)
        return np.minimum(std, np.sqrt(self.raised_mean(mean)) * np.sqrt(size))

    def rectified(self, draws: np.ndarray) -> np.ndarray:
        """Map each cell's draws, along the first axis, to `floor + scale * max(draw - cut, 0)`.

        The scale and the cut give them the `raised_mean` and `capped_std` of their own moments. Draws that have these
        already, and are above the floor, stay as they are. The floor is the training minimum, or half of the mean if
        that is less.
        """
        n = len(draws)
        centre, spread = draws.mean(axis=0), draws.std(axis=0)
        mean = self.raised_mean(centre)
        floor = np.minimum(self.low, mean / 2)
        # The mean square of the result over its squared mean, both measured from the floor. It is at most n.
        ratio = np.minimum(1 + (self.capped_std(centre, spread) / (mean - floor)) ** 2, 0.99 * n)
        with np.errstate(divide="ignore", invalid="ignore"):
            z = (draws - centre) / spread
            falling = np.sort(z, axis=0)[::-1]
            k = np.arange(1, n + 1).reshape(-1, *[1] * centre.ndim)
            # If just the k largest draws are above the cut, their mean and variance determine it.
            top = falling.cumsum(axis=0) / k
            cuts = top - np.sqrt(((falling**2).cumsum(axis=0) / k - top**2).clip(0) / (ratio * k / n - 1))
            fits = (ratio * k > n) & (cuts >= np.concatenate([falling[1:], np.full_like(falling[:1], -np.inf)]))
            excess = np.maximum(z - np.take_along_axis(cuts, fits.argmax(axis=0)[None], axis=0), 0)
            result = floor + (mean - floor) * (excess / excess.mean(axis=0))
        return np.where(np.isfinite(result), result, mean)
