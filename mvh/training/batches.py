"""Minibatches: what a trainer is given, and how rows are shuffled and read into them.

The batch of any step is a function of the seed and the step number alone. A run can therefore resume anywhere, and the
memory that shuffling needs doesn't grow with the number of rows.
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
from mvh._arrays import row_chunks
from mvh._encoded import Encoded, n_rows
from mvh._streams import Stream, as_stream, summary
from mvh.energies.base import Energy, State, inputs_of
from mvh.families.base import Family
from mvh.inference.kernels import assert_batch_shapes
from mvh.inference.rows import missing_units

_MAX_STORED_PERMUTATION = 2**16
"""Up to this many rows, an epoch's permutation is stored. Beyond, each position is computed when it is needed."""
_FEISTEL_ROUNDS = 6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """The rows of one training step, with statistics of the whole data set."""

    values: State
    """Block -> (rows, *shape), with each missing value replaced by its column's mean."""
    gaps: State
    """Block -> (rows, *unit_shape), true where missing. Blocks that are complete in all the data are left out."""
    means: State
    """Block -> each column's mean over the data set, in the shape of one row."""
    variances: State
    """Block -> each column's variance over the data set, in the shape of one row."""
    views: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})
    """The blocks that make up each view."""
    target: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """The blocks of the target view, if there is one."""

    @property
    def size(self) -> int:
        """The number of rows."""
        return n_rows(self.values)


def batch_at(batches: Batch, index: int | jax.Array) -> Batch:
    """One batch from a stack of them."""
    values, gaps = jax.tree.map(lambda x: x[index], (batches.values, batches.gaps))
    return dataclasses.replace(batches, values=values, gaps=gaps)


class BatchLoader:
    """An endless sequence of reshuffled epochs, cut into batches. A batch may span the end of an epoch.

    Args:
        blocks: The families of the blocks to read.
        data: Block -> an array or stream of shape (rows, *shape), with NaN for missing values.
        batch_size: The rows in a batch. It is capped at the number of rows.
        seed: Determines the order of the rows in every epoch.
        without: Rows to leave out, such as those held out for validation.
        views: As in `Batch`. By default each block is a view.
        target: As in `Batch`.
    """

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
        self.blocks = blocks
        self.data = {name: as_stream(x) for name, x in data.items()}
        assert_batch_shapes(blocks, self.data)
        self.n = n_rows(self.data)
        self.batch_size = min(batch_size, self.n)
        self.seed = seed
        self.views = views or tuple((name,) for name in blocks)
        self.target = target
        self._marginals = Encoded(self.data).marginals()
        self._incomplete = [name for name, x in self.data.items() if summary(x).has_missing]

    def batch(self, step: int) -> Batch:
        """The batch of one step, counting from 0."""
        return batch_at(self.batches(step, 1), 0)

    def batches(self, first: int, count: int, positions: np.ndarray | None = None) -> Batch:
        """The batches of `count` steps from `first`, stacked along a new first axis of `values` and `gaps`.

        With `positions`, only the rows at those positions within each batch are read.
        """
        size = self.batch_size
        rows = shuffled(self.n, self.seed, first * size, (first + count) * size)
        if positions is not None:
            rows = rows.reshape(count, size)[:, positions].ravel()
        values = {name: self.data[name][rows] for name in self.blocks}
        missing = {}
        for name in self._incomplete:
            missing[name] = missing_units(self.blocks[name], values[name])
            values[name] = np.where(np.isnan(values[name]), self._marginals.means[name], values[name])
        values, missing = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (values, missing))
        return Batch(values, missing, *self._marginals, self.views, self.target)  # type: ignore[arg-type]


def checked_streams(energy: Energy, data: Mapping[str, Any]) -> dict[str, Stream]:
    """The `data` argument of `train` as streams of shape (rows, *shape), without a copy; or a ValueError."""
    blocks = inputs_of(energy) | energy.visible
    if not isinstance(data, Mapping) or set(data) != set(blocks) or not energy.visible:
        got = list(data) if isinstance(data, Mapping) else type(data).__name__
        raise ValueError(f"data must map each of {list(blocks)} to an array; got {got}.")
    streams = {}
    for name, family in blocks.items():
        source: Any = data[name] if np.ndim(data[name]) else []
        is_flattened = sparse.issparse(source) and source.shape[1:] == (family.size,)
        x = as_stream(source, family.shape if is_flattened else None)
        streams[name] = x
        if x.shape != (n_rows(streams), *family.shape):
            raise ValueError(
                f"data[{name!r}] has shape {np.shape(data[name])}. It needs as many rows as the other views, each of"
                f" shape {family.shape}."
            )
        if not len(x) or np.isinf([x.summary.low, x.summary.high]).any():
            raise ValueError(f"data[{name!r}] must have rows, and no infinities. Mark unknown values with NaN.")
        if name not in energy.visible and x.summary.has_missing:
            rows = (
                run[i] for run in row_chunks(range(len(x)), family.size) for i in np.argwhere(np.isnan(x[run]))[:, 0]
            )
            raise ValueError(
                f"data[{name!r}] holds NaN in row {next(rows)}. An input is never inferred: fill its gaps, or make it a"
                " visible block."
            )
    return streams


def shuffled(n: int, seed: int, start: int, stop: int) -> np.ndarray:
    """Positions `start` to `stop` of an endless sequence of epochs, each a new permutation of `range(n)`."""
    epochs = range(start // n, (stop - 1) // n + 1)
    return np.concatenate([_epoch_slice(n, seed, e, max(start - e * n, 0), min(stop - e * n, n)) for e in epochs])


def _epoch_slice(n: int, seed: int, epoch: int, start: int, stop: int) -> np.ndarray:
    """Positions `start` to `stop` of one epoch's permutation."""
    if n <= _MAX_STORED_PERMUTATION:
        return _stored_permutation(n, seed, epoch)[start:stop]
    keys = np.random.default_rng([seed, epoch]).integers(2**64, size=_FEISTEL_ROUNDS, dtype=np.uint64)
    side = math.isqrt(n - 1) + 1
    rows = np.arange(start, stop, dtype=np.uint64)
    # Cycle walking: a row that is mapped past the end is mapped again, which keeps the map one to one on `range(n)`.
    pending = np.arange(stop - start)
    while len(pending):
        rows[pending] = _feistel(rows[pending], keys, side)
        pending = pending[rows[pending] >= n]
    return rows.astype(np.int64)


@functools.lru_cache(maxsize=2)
def _stored_permutation(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(n)


def _feistel(x: np.ndarray, keys: np.ndarray, side: int) -> np.ndarray:
    """A keyed permutation of `range(side**2)`. Each round shifts one base-`side` digit by a hash of the other."""
    left, right = np.divmod(x, np.uint64(side))
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, (left + (mixed >> np.uint64(32))) % np.uint64(side)
    return left * np.uint64(side) + right
