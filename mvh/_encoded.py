"""Encoded rows: the data as a model sees it, block by block, with samples and moments of it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mvh._folds import Grouping
from mvh._streams import summary

MAX_ROWS = 20_000
"""A sample has no more rows than this."""
_MAX_CELLS, _LEAST_ROWS = 2**25, 1000

Data = dict[str, Any]
"""Block name -> (rows, *family.shape), float32, in scaled units, with NaN for a missing value: an array or a stream."""


class Marginals(NamedTuple):
    """Each block's column means and variances, in the shape of one row."""

    means: dict[str, np.ndarray]
    variances: dict[str, np.ndarray]


@jax.tree_util.register_pytree_node_class
class Encoded(dict[str, Any]):
    """Rows as a dict of block -> (rows, *shape), which also knows how they may be split for validation.

    A block may be a stream, which is read only when it is indexed by rows. `take` and `sample` give arrays.

    Args:
        blocks: the values, in scaled units, with NaN for a missing one.
        grouping: which rows must be held out together. By default that of `blocks` if they are `Encoded`, and
            otherwise the rows are independent.
        positions: where the caller had each row, if they have been put in another order.
    """

    def __init__(
        self, blocks: Mapping[str, Any], grouping: Grouping | None = None, positions: np.ndarray | None = None
    ) -> None:
        super().__init__(blocks)
        if grouping is None and isinstance(blocks, Encoded):
            grouping, positions = blocks.grouping, blocks._positions
        self.grouping: Grouping = grouping or Grouping(n_rows(blocks))
        self._positions: np.ndarray | None = positions

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.grouping.n_rows

    @property
    def positions(self) -> np.ndarray:
        """(rows,): where each row stood in the caller's table."""
        return np.arange(self.n_rows) if self._positions is None else self._positions

    def __or__(self, other: Mapping[str, Any]) -> "Encoded":  # type: ignore[override]
        return Encoded({**self, **other}, self.grouping, self._positions)

    def take(self, rows: Any) -> "Encoded":
        """Some rows of every block as float32 arrays, given by a slice, by positions or by a mask."""
        blocks = {name: np.asarray(x[rows], np.float32) for name, x in self.items()}
        return Encoded(blocks, self.grouping.take(rows))

    def sample_size(self, most: int = MAX_ROWS) -> int:
        """How many rows a sample has: at most `most`, and beyond 1,000 of them at most 128 MiB."""
        width = sum(math.prod(x.shape[1:]) for x in self.values())
        return min(self.n_rows, most, max(_MAX_CELLS // max(width, 1), _LEAST_ROWS))

    def sample_positions(self, size: int) -> np.ndarray:
        """`size` rows from all over the table: evenly spaced in a series, else one at random from each stretch.

        An even stride could meet only one class of a table whose classes take turns.
        """
        if self.grouping.serial:
            return np.linspace(0, self.n_rows - 1, size).astype(int)
        edges = np.arange(size + 1) * self.n_rows // max(size, 1)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def sample(self, most: int = MAX_ROWS) -> "Encoded":
        """`sample_size` rows as arrays. They are the same at every call."""
        size = self.sample_size(most)
        return self.take(slice(None) if size == self.n_rows else self.sample_positions(size))

    def marginals(self) -> Marginals:
        """The moments of the observed entries. A column with none has mean 0; one that doesn't vary has variance 1."""
        means, variances = {}, {}
        for name, x in self.items():
            found = summary(x)
            means[name] = found.mean.astype(np.float32)
            variances[name] = np.where(found.std > 1e-6 * np.abs(found.mean), found.std**2, 1).astype(np.float32)
        return Marginals(means, variances)

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        """JAX sees a plain dict, so that an energy's `initialize` may pass its data to `jit` or `tree.map`."""
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list[Any]) -> dict[str, Any]:
        """The blocks without their grouping."""
        return dict(zip(names, values, strict=True))


def n_rows(blocks: Mapping[str, Any]) -> int:
    """The number of rows of some blocks, which all have equally many."""
    return len(next(iter(blocks.values())))
