"""Encoded data: the blocks of numbers that a model is fitted to, with their subsamples and marginal moments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mvh._folds import Grouping
from mvh._streams import summary

MAX_ROWS = 20_000
"""The default upper limit on the number of rows in a subsample."""
_MAX_CELLS = 2**25
_MIN_ROWS = 1000

_CELLS_PER_READ = 2**18

Data = dict[str, Any]
"""Block name -> a float32 array or `Stream` of shape (rows, *family.shape), scaled, with NaN for a missing value."""


class Marginals(NamedTuple):
    """The mean and variance of every column, as block name -> an array with the shape of one row."""

    means: dict[str, np.ndarray]
    variances: dict[str, np.ndarray]


@jax.tree_util.register_pytree_node_class
class Encoded(dict[str, Any]):
    """A dict of block name -> values of shape (rows, *shape), which also records how its rows may be split.

    A block may be a `Stream`, which is read only when it is indexed by rows. `take` and `sample` always return arrays.

    Args:
        blocks: the values, in scaled units, with NaN for a missing value.
        grouping: which rows must be held out together in validation. The default is the grouping of `blocks` if that is
            an `Encoded`, and independent rows otherwise.
        positions: (rows,), the index of each row in the caller's table, if the rows have been reordered.

    Examples:
        >>> data = Encoded({"x": np.array([[1.0], [np.nan], [3.0]])})
        >>> data.take([0, 2]).n_rows
        2
        >>> data.marginals().means["x"].tolist()
        [2.0]
    """

    def __init__(
        self, blocks: Mapping[str, Any], grouping: Grouping | None = None, positions: np.ndarray | None = None
    ) -> None:
        super().__init__(blocks)
        if grouping is None and isinstance(blocks, Encoded):
            grouping = blocks.grouping
            positions = blocks._positions
        self.grouping: Grouping = grouping or Grouping(n_rows(blocks))
        self._positions: np.ndarray | None = positions

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.grouping.n_rows

    @property
    def positions(self) -> np.ndarray:
        """The index of each row in the caller's table, of shape (rows,)."""
        return np.arange(self.n_rows) if self._positions is None else self._positions

    def __or__(self, other: Mapping[str, Any]) -> "Encoded":  # type: ignore[override]
        return Encoded({**self, **other}, self.grouping, self._positions)

    def take(self, rows: Any) -> "Encoded":
        """Read some rows of every block into float32 arrays. `rows` is a slice, integer positions or a boolean mask."""
        blocks = {name: np.asarray(x[rows], np.float32) for name, x in self.items()}
        return Encoded(blocks, self.grouping.take(rows))

    def sample_size(self, most: int = MAX_ROWS) -> int:
        """Return the size of a subsample: at most `most` rows, and beyond 1,000 rows at most 128 MiB."""
        width = sum(math.prod(x.shape[1:]) for x in self.values())
        return min(self.n_rows, most, max(_MAX_CELLS // max(width, 1), _MIN_ROWS))

    def sample_positions(self, size: int) -> np.ndarray:
        """Return the sorted indices of `size` rows that are spread over the whole table.

        In a time series they are evenly spaced. Otherwise the table is cut into `size` intervals and one row is drawn
        from each, because a fixed stride could meet only one class in a table whose classes alternate.
        """
        if self.grouping.serial:
            return np.linspace(0, self.n_rows - 1, size).astype(int)
        edges = np.arange(size + 1) * self.n_rows // max(size, 1)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def sample(self, most: int = MAX_ROWS) -> "Encoded":
        """Read a subsample of `sample_size(most)` rows into arrays. Every call returns the same rows."""
        size = self.sample_size(most)
        return self.take(slice(None) if size == self.n_rows else self.sample_positions(size))

    def marginals(self) -> Marginals:
        """Compute the mean and variance of each column's observed entries.

        A column with no observed entry gets mean 0, and a column that does not vary gets variance 1.
        """
        means = {}
        variances = {}
        for name, x in self.items():
            stats = summary(x)
            means[name] = stats.mean.astype(np.float32)
            variances[name] = np.where(stats.std > 1e-6 * np.abs(stats.mean), stats.std**2, 1).astype(np.float32)
        return Marginals(means, variances)

    def n_observed(self, names: Sequence[str]) -> int:
        """Count the rows that have the most often observed column of these blocks."""
        return max(int(summary(self[name]).count.max()) for name in names)

    def observed_rows(self, names: Sequence[str], most: int) -> np.ndarray:
        """Find the positions of the rows in which any of these blocks is observed, in one pass over them.

        If there are more than `most`, they are thinned evenly, to between `most` and half of that.
        """
        step = max(1, _CELLS_PER_READ // sum(math.prod(self[name].shape[1:]) for name in names))
        kept = np.zeros(0, int)
        stride = 1
        n_found = 0
        for start in range(0, self.n_rows, step):
            parts = [self[name][start : min(start + step, self.n_rows)] for name in names]
            observed = np.any([~np.isnan(x).reshape(len(x), -1).all(axis=1) for x in parts], axis=0)
            rows = start + np.flatnonzero(observed)
            kept = np.r_[kept, rows[-n_found % stride :: stride]]
            n_found += len(rows)
            while len(kept) > most:
                kept = kept[::2]
                stride *= 2
        return kept

    def has_missing(self, name: str) -> bool:
        """Whether a block has any missing value."""
        return bool(summary(self[name]).has_missing)

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        """Flatten like a dict, so that an energy's `initialize` can pass its data to `jax.jit` or `jax.tree.map`."""
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list[Any]) -> dict[str, Any]:
        """Rebuild the blocks as a plain dict, without the grouping."""
        return dict(zip(names, values, strict=True))


def n_rows(blocks: Mapping[str, Any]) -> int:
    """Return the number of rows in a dict of blocks, all of which have the same length."""
    return len(next(iter(blocks.values())))
