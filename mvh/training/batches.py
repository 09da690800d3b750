"""Minibatches: what a trainer is given, and the order in which rows are drawn.

The order in which rows are drawn, in memory that doesn't grow with their number.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from scipy import sparse

from mvh import _streams
from mvh._arrays import pieces
from mvh._encoded import Encoded
from mvh._streams import Stream, as_stream, summary
from mvh.energies.base import Energy, State, inputs_of
from mvh.families.base import Family
from mvh.inference.posterior import gaps_of

_MOST_LISTED = 2**16
"""Up to this many rows an epoch's order is held as a list. Beyond, each position is worked out when it is needed."""

_ROUNDS = 6


def shuffled(n: int, seed: int, start: int, stop: int) -> np.ndarray:
    """Positions `start` to `stop` of an endless stream of epochs, each a new permutation of `range(n)`."""
    epochs = range(start // n, (stop - 1) // n + 1)
    return np.concatenate([_part(n, seed, e, max(start - e * n, 0), min(stop - e * n, n)) for e in epochs])


def _part(n: int, seed: int, epoch: int, start: int, stop: int) -> np.ndarray:
    if n <= _MOST_LISTED:
        return _listed(n, seed, epoch)[start:stop]
    keys = np.random.default_rng([seed, epoch]).integers(2**64, size=_ROUNDS, dtype=np.uint64)
    side = math.isqrt(n - 1) + 1
    rows, outside = np.arange(start, stop, dtype=np.uint64), np.arange(stop - start)
    while len(outside):  # A row that lands past the end moves again, which keeps the map one to one.
        rows[outside] = _feistel(rows[outside], keys, side)
        outside = outside[rows[outside] >= n]
    return rows.astype(np.int64)


@functools.lru_cache(maxsize=2)
def _listed(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(n)


def _feistel(x: np.ndarray, keys: np.ndarray, side: int) -> np.ndarray:
    """A keyed permutation of `range(side**2)`. Each round shifts one digit by a hash of the other."""
    left, right = np.divmod(x, np.uint64(side))
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, (left + (mixed >> np.uint64(32))) % np.uint64(side)
    return left * np.uint64(side) + right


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


class BatchLoader:
    """An endless stream of reshuffled epochs, cut into batches. Any step's batch follows from the seed alone."""

    def __init__(
        self,
        blocks: Mapping[str, Family],
        data: Mapping[str, Any],
        batch_size: int,
        seed: int,
        *,
        without: np.ndarray | None = None,
        views: tuple[tuple[str, ...], ...] | None = None,
        target: tuple[str, ...] = (),
    ) -> None:
        if without is not None:
            data = {name: _streams.without(x, without) for name, x in data.items()}
        self.blocks, self.data, self.seed = blocks, {name: as_stream(x) for name, x in data.items()}, seed
        self.n = len(next(iter(self.data.values())))
        self.batch_size = min(batch_size, self.n)
        self.views, self.target = views or tuple((name,) for name in blocks), target
        self.moments = Encoded(self.data).marginals()
        self.gappy = [name for name, x in self.data.items() if summary(x).gaps]

    def batches(self, first: int, count: int, places: np.ndarray | None = None) -> Batch:
        """The batches of `count` steps from `first`, stacked along a new first axis of `values` and `gaps`.

        With `places`, only the rows at those positions of each batch are read.
        """
        size = self.batch_size
        rows = shuffled(self.n, self.seed, first * size, (first + count) * size)
        rows = rows if places is None else rows.reshape(count, size)[:, places].ravel()
        values, gaps = {name: self.data[name][rows] for name in self.blocks}, {}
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


def training_rows(energy: Energy, data: Mapping[str, Any]) -> dict[str, Stream]:
    """The `data` argument of `train`, checked, and not copied."""
    blocks, rows = inputs_of(energy) | energy.visible, {}
    if not isinstance(data, Mapping) or set(data) != set(blocks) or not energy.visible:
        got = list(data) if isinstance(data, Mapping) else type(data).__name__
        raise ValueError(f"data must map each of {list(blocks)} to an array; got {got}.")
    for name, family in blocks.items():
        x: Any = data[name] if np.ndim(data[name]) else []
        rows[name] = x = as_stream(x, family.shape if sparse.issparse(x) and x.shape[1:] == (family.size,) else None)
        if x.shape != (len(next(iter(rows.values()))), *family.shape):
            raise ValueError(
                f"data[{name!r}] has shape {np.shape(data[name])}. It needs as many rows as the other views, each of"
                f" shape {family.shape}."
            )
        if not len(x) or np.isinf([x.summary.low, x.summary.high]).any():
            raise ValueError(f"data[{name!r}] must have rows, and no infinities. Mark unknown values with NaN.")
        if name not in energy.visible and x.summary.gaps:
            gaps = (run[i] for run in pieces(range(len(x)), family.size) for i in np.argwhere(np.isnan(x[run]))[:, 0])
            raise ValueError(
                f"data[{name!r}] holds NaN in row {next(gaps)}. An input is never inferred: fill its gaps, or make it a"
                " visible block."
            )
    return rows
