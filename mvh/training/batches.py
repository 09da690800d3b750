"""Minibatches: what a trainer is given, and the order in which rows are drawn."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from mvh.energies.base import State
from mvh.families.base import Family
from mvh.inference.posterior import gaps_of
from mvh.training.order import shuffled, skipping
from mvh.training.starts.marginals import marginals

_SCAN_ROWS = 2**14


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Some training rows."""

    values: State
    """Block -> (rows, *shape), with each gap holding its column's mean."""
    gaps: State
    """Block -> (rows, *units), true where missing. A block with no gaps in the whole data set is left out."""
    means: State
    variances: State
    """Each column's moments over the data set."""
    views: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})
    """The blocks that make up each view."""
    target: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """The blocks of the view that matters most, if one does."""

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(next(iter(self.values.values())))


class Feed:
    """An endless stream of reshuffled epochs, cut into batches. Any step's batch follows from the seed alone."""

    def __init__(
        self,
        blocks: Mapping[str, Family],
        data: Mapping[str, np.ndarray],
        batch_size: int,
        seed: int,
        *,
        rows: np.ndarray | None = None,
        without: np.ndarray | None = None,
        views: tuple[tuple[str, ...], ...] | None = None,
        target: tuple[str, ...] = (),
    ) -> None:
        self.blocks, self.data, self.seed = blocks, data, seed
        n = len(next(iter(data.values())))
        if rows is not None:
            without = np.setdiff1d(np.arange(n), rows)
        self.without = np.zeros(0, int) if without is None else np.unique(without)
        self.n = n - len(self.without)
        self.rows = range(self.n)
        self.batch_size = min(batch_size, self.n)
        self.views, self.target = views or tuple((name,) for name in blocks), target
        self.moments = marginals(data)
        self.gappy = [
            name
            for name, x in data.items()
            if any(np.isnan(x[i : i + _SCAN_ROWS]).any() for i in range(0, len(x), _SCAN_ROWS))
        ]

    def batches(self, first: int, count: int, places: np.ndarray | None = None) -> Batch:
        """The batches of `count` steps from `first`, stacked along a new first axis of `values` and `gaps`.

        With `places`, only the rows at those positions of each batch are read.
        """
        size = self.batch_size
        rows = skipping(shuffled(self.n, self.seed, first * size, (first + count) * size), self.without)
        rows = rows if places is None else rows.reshape(count, size)[:, places].ravel()
        values, gaps = {name: np.asarray(self.data[name][rows], np.float32) for name in self.blocks}, {}
        for name in self.gappy:
            gaps[name] = gaps_of(self.blocks[name], values[name])
            values[name] = np.where(np.isnan(values[name]), self.moments.means[name], values[name])
        values, gaps = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (values, gaps))
        return Batch(values, gaps, *self.moments, self.views, self.target)  # type: ignore[arg-type]

    def batch(self, step: int) -> Batch:
        """One step's batch."""
        return pick(self.batches(step, 1), 0)


def pick(batches: Batch, index: int | jax.Array) -> Batch:
    """One of a stack of batches."""
    values, gaps = jax.tree.map(lambda x: x[index], (batches.values, batches.gaps))
    return dataclasses.replace(batches, values=values, gaps=gaps)
