"""Convert between a model's blocks and the single matrix, with NaN for missing values, that the baselines work on."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from mvh import Bernoulli, Categorical, Family

Name = str | int
"""The name of a view."""
Data = dict[str, np.ndarray]
"""Block -> (rows, *family.shape), with NaN for missing values."""
Moments = dict[str, tuple[np.ndarray, np.ndarray | None]]
"""Block -> the predictive mean, and the predictive variance if it was asked for."""

_MARGIN = 1e-3
"""A mean that is at least this far inside its family's range is left as it is."""


class Columns:
    """The layout of the matrix that has one column for each element of each block.

    Attributes:
        blocks: the family of each block, in the order of the columns.
        slices: the columns of each block.
        width: the number of columns.
    """

    def __init__(self, blocks: Mapping[str, Family]) -> None:
        edges = [0, *itertools.accumulate(family.size for family in blocks.values())]
        self.blocks = dict(blocks)
        self.slices = {name: slice(*pair) for name, pair in zip(blocks, itertools.pairwise(edges), strict=True)}
        self.width = edges[-1]

    def join(self, data: Data, dtype: type = np.float64) -> np.ndarray:
        """Concatenate the blocks into a new matrix, (rows, width)."""
        flat = [data[name].reshape(-1, family.size) for name, family in self.blocks.items()]
        return np.concatenate(flat, axis=1, dtype=dtype)

    def block(self, matrix: np.ndarray, name: str) -> np.ndarray:
        """Take one block from an array (..., width), as (..., *family.shape)."""
        return matrix[..., self.slices[name]].reshape(*matrix.shape[:-1], *self.blocks[name].shape)

    def indices(self, names: Iterable[str]) -> np.ndarray:
        """Return the column indices of some blocks."""
        index = np.arange(self.width)
        return np.concatenate([index[:0], *(index[self.slices[name]] for name in names)])

    def variables(self) -> np.ndarray:
        """Number each column by its variable, (width,). The one-hot columns of a categorical one share a number."""
        is_first = [np.arange(f.size) % (f.size // np.prod(f.unit_shape)) == 0 for f in self.blocks.values()]
        return np.cumsum(np.concatenate(is_first)) - 1

    def moments(self, names: Iterable[str], mean: np.ndarray, variance: np.ndarray | None) -> Moments:
        """Split least-squares predictions into blocks, and make them valid for each block's family.

        Args:
            names: the blocks to return.
            mean: (rows, width).
            variance: (rows, width), or None if no variances are wanted. Those of binary and categorical blocks are
                not read, since they follow from the means.
        """
        moments: Moments = {}
        for name in names:
            family = self.blocks[name]
            expected = valid_mean(family, self.block(mean, name))
            if variance is None:
                moments[name] = expected, None
            elif isinstance(family, Bernoulli | Categorical):
                moments[name] = expected, expected * (1 - expected)
            else:
                moments[name] = expected, self.block(variance, name)
        return moments


def valid_mean(family: Family, mean: np.ndarray) -> np.ndarray:
    """Map unconstrained predictions, (..., *family.shape), monotonically into the range of the family's means."""
    if isinstance(family, Categorical):
        weights = _soft_positive(mean)
        return weights / weights.sum(axis=-1, keepdims=True)
    low, high = family.bounds
    above_low = low + _soft_positive(mean - low) if low > -np.inf else mean
    if high == np.inf:
        return above_low
    return np.where(mean < (low + high) / 2, above_low, high - _soft_positive(high - mean))


def _soft_positive(x: np.ndarray) -> np.ndarray:
    """Return `x` above a small margin, and a positive, increasing curve below. Clipping would tie all unlikely tags."""
    return np.where(x >= _MARGIN, x, _MARGIN**2 / (2 * _MARGIN - np.minimum(x, _MARGIN)))
