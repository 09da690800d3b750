"""Blocks laid side by side as one matrix, and least-squares results turned into valid moments."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from mvh.families import Bernoulli, Categorical, Family

Data = dict[str, np.ndarray]
Moments = dict[str, tuple[np.ndarray, np.ndarray | None]]

_MARGIN = 1e-3


class Columns:
    """Where each block lies in the matrix that has one column per element of every block."""

    def __init__(self, blocks: Mapping[str, Family]) -> None:
        self.blocks = dict(blocks)
        edges = [0, *itertools.accumulate(family.size for family in blocks.values())]
        self.slices = {name: slice(*pair) for name, pair in zip(blocks, itertools.pairwise(edges), strict=True)}
        self.width = edges[-1]

    def join(self, data: Data, dtype: type = np.float64) -> np.ndarray:
        """The blocks as one new matrix."""
        return np.concatenate([data[name].reshape(-1, f.size) for name, f in self.blocks.items()], axis=1, dtype=dtype)

    def cut(self, matrix: np.ndarray, name: str) -> np.ndarray:
        """One block of a matrix, in its family's shape."""
        return matrix[..., self.slices[name]].reshape(*matrix.shape[:-1], *self.blocks[name].shape)

    def of(self, names: Iterable[str]) -> np.ndarray:
        """The column numbers of some blocks."""
        index = np.arange(self.width)
        return np.concatenate([index[:0], *(index[self.slices[name]] for name in names)])

    def units(self) -> np.ndarray:
        """The unit that each column belongs to. The one-hot columns of a categorical unit share a number."""
        starts = [np.arange(f.size) % (f.size // np.prod(f.unit_shape)) == 0 for f in self.blocks.values()]
        return np.cumsum(np.concatenate(starts)) - 1

    def moments(self, names: Iterable[str], mean: np.ndarray, variance: np.ndarray | None) -> Moments:
        """Cut Gaussian moments into blocks, and make them possible for each block's family."""
        moments: Moments = {}
        for name in names:
            family = self.blocks[name]
            expected = valid_mean(family, self.cut(mean, name))
            if variance is None:
                moments[name] = expected, None
            elif isinstance(family, Bernoulli | Categorical):
                moments[name] = expected, expected * (1 - expected)
            else:
                moments[name] = expected, self.cut(variance, name)
        return moments


def valid_mean(family: Family, mean: np.ndarray) -> np.ndarray:
    """Bring expected values into the family's range."""
    if isinstance(family, Categorical):
        weights = _positive(mean)
        return weights / weights.sum(axis=-1, keepdims=True)
    low, high = family.bounds
    raised = low + _positive(mean - low) if low > -np.inf else mean
    return np.where(mean < (low + high) / 2, raised, high - _positive(high - mean)) if high < np.inf else raised


def _positive(x: np.ndarray) -> np.ndarray:
    """The identity above a small margin, and a rising curve below it: clipping would tie all the unlikely tags."""
    return np.where(x >= _MARGIN, x, _MARGIN**2 / (2 * _MARGIN - np.minimum(x, _MARGIN)))


def column_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column's observed entries: 0 and 1 where it has none."""
    seen = ~np.isnan(x)
    count = seen.sum(axis=0)
    mean = np.sum(x, axis=0, where=seen, dtype=np.float64) / np.maximum(count, 1)
    variance = np.sum((x - mean) ** 2, axis=0, where=seen) / np.maximum(count, 1)
    return mean, np.where(count > 0, variance, 1.0)


def fill(x: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """`x` with its gaps taken from `values`."""
    return np.where(np.isnan(x), values, x)


def chunks(n: int, numbers_per_row: int, budget: int = 2**22) -> Iterator[slice]:
    """Slices of `n` rows, each needing about `budget` numbers of memory."""
    step = max(1, budget // max(1, numbers_per_row))
    return (slice(start, start + step) for start in range(0, n, step))


def spread(n: int, at_most: int) -> np.ndarray:
    """Up to `at_most` evenly spaced numbers below `n`."""
    return np.arange(min(n, at_most)) * n // max(1, min(n, at_most))


def whole_number(name: str, value: object, minimum: int) -> int:
    """A setting that must be a whole number, checked."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def real_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """A setting that must be a positive number, checked."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < np.inf or (value == 0 and not allow_zero):
        raise ValueError(f"{name} must be a {'non-negative' if allow_zero else 'positive'} number; got {value!r}.")
    return float(value)
