"""The one loop over the rows of NumPy tables whose missing values are NaN.

Compiled inference wants batches of one size, in which rows with the same missing values come together and share a
factorisation. So rows are put in groups, each group is cut into chunks, and the last chunk is padded. Memory is then
bounded, and a new number of rows compiles nothing. One energy, a stack and a filter over time all go through here.

The loop dispatches many chunks before it asks for their results, so the device doesn't wait for the host.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from mvh._arrays import group_by_mask, one_blas_thread
from mvh._encoded import n_rows
from mvh.energies.marginals import device_scale
from mvh.families.base import Family

Rows = dict[str, np.ndarray]
"""Block -> (rows, *shape)."""

Carry = TypeVar("Carry")

MAX_CHUNK_ROWS = 256
_MAX_CHUNK_ELEMENTS = 2**23
_MAX_PENDING_BYTES = 2**26
"""Results are fetched when the chunks under way hold this much, with their arguments."""
_COMMON_MASK_ROWS = 32
"""From this many rows with the same mask, they get a group and a factorisation of their own."""


class RowGroup(NamedTuple):
    """Rows that one compiled program serves."""

    rows: np.ndarray
    """Their numbers."""
    chunk_size: int
    shared: frozenset[str]
    """The views whose mask is the same in all of them."""
    context: Any = None
    """Whatever else the caller knows about all of them."""


def missing_units(family: Family, x: np.ndarray) -> np.ndarray:
    """Which units of a table are missing: (rows, *shape) -> (rows, *unit_shape)."""
    return np.isnan(x).reshape(len(x), *family.unit_shape, -1).any(axis=-1)


def is_all_or_nothing(missing: Rows, views: Iterable[Sequence[str]]) -> np.ndarray:
    """For each row, whether each of these views is either complete or wholly missing. A view is some blocks."""
    found = np.ones(n_rows(missing), bool)
    for view in views:
        mask = _side_by_side(missing, view)
        found &= mask.all(axis=1) | ~mask.any(axis=1)
    return found


def group_rows(
    missing: Rows,
    rows: np.ndarray,
    *,
    factorised: Sequence[Sequence[str]],
    width: int,
    dense: int,
    max_rows: int = MAX_CHUNK_ROWS,
    context: Any = None,
) -> Iterator[RowGroup]:
    """Group some rows so that those with the same mask share a factorisation.

    A mask gets a group of its own if many rows have it, or if it leaves each view complete or wholly missing. The
    remaining rows are one group, in which each row is factorised apart, and whose chunks are therefore shorter.

    Args:
        missing: view block -> (all rows, *unit_shape).
        rows: the numbers of the rows to group.
        factorised: the views on whose masks a factorisation depends, each as its blocks.
        width: the number of values in one example, over all blocks.
        dense: the number of units that are factorised together, or 0 if the program bounds that memory itself.
        max_rows: the largest size of a chunk on a CPU. An accelerator gets larger ones.
        context: for every group.
    """
    names = [name for view in factorised for name in view]
    if not names:
        yield RowGroup(rows, _chunk_size(width, max_rows), frozenset(), context)
        return
    masks = {name: missing[name][rows] for name in names}
    regular = is_all_or_nothing(masks, factorised)
    rare = []
    for same in group_by_mask(_side_by_side(masks, names)):
        if regular[same[0]] or len(same) >= _COMMON_MASK_ROWS:
            yield RowGroup(rows[same], _chunk_size(width, max_rows), frozenset(names), context)
        else:
            rare.append(rows[same])
    if rare:
        yield RowGroup(np.concatenate(rare), _chunk_size(width * (1 + dense), max_rows), frozenset(), context)


def is_small(data: Rows, dense: int = 0) -> bool:
    """Whether optimising a closed form's program would take longer than it saved on these rows.

    The parts into which an estimator cuts a large table are not small, apart from its last.

    Args:
        data: block -> (rows, *shape).
        dense: the number of units that are factorised anew for each row, if any.
    """
    rows = n_rows(data)
    return rows < 4096 and sum(x.size for x in data.values()) < 2**20 and rows * dense**2 < 2**24


@one_blas_thread()
def scan_rows(
    step: Callable[[Carry, RowGroup, Rows, Rows, Any], tuple[Carry, Any]],
    carry: Carry,
    groups: Iterable[RowGroup],
    views: Mapping[str, Family],
    data: Rows,
    fill: Mapping[str, ArrayLike],
    extra: Any = None,
    *,
    sharding: NamedSharding | None = None,
) -> tuple[Carry, Any]:
    """Call `step` on each chunk of each group in turn, and put its results in the order of the rows.

    Args:
        step: `(carry, chunk, values, free, extra) -> (carry, results)`. `chunk` is the group with only this chunk's
            rows. `values` is block -> (chunk_size, *shape) in float32, and `free` is view -> (chunk_size, *unit_shape),
            or (*unit_shape) for a shared mask. A short chunk is padded by repeating its last row. The results are a
            pytree of arrays with a leading axis for the rows, with or without the padding.
        carry: what to give the first call.
        groups: a partition of the rows.
        views: the blocks that get masks.
        data: block -> (rows, *shape), with NaN for a missing value.
        fill: block -> the values that replace its NaN. It names the blocks that go into `values`.
        extra: a pytree of more arrays with a leading axis for the rows.
        sharding: how to divide each chunk's rows among devices. Chunks are then padded to a multiple of their number.

    Returns:
        The last carry, and the results for all the rows as NumPy arrays.
    """
    results = None
    pending: list[tuple[np.ndarray, Any]] = []
    pending_bytes = 0
    for group in groups:
        size = group.chunk_size + (-group.chunk_size % sharding.num_devices if sharding else 0)
        for start in range(0, len(group.rows), group.chunk_size):
            rows = group.rows[start : start + group.chunk_size]
            padded = rows[np.minimum(np.arange(size), len(rows) - 1)]
            tables = {name: data[name][padded] for name in fill}
            values = {name: np.where(np.isnan(x), fill[name], x).astype(np.float32) for name, x in tables.items()}
            free = {name: missing_units(f, tables[name]) for name, f in views.items() if name not in group.shared}
            own = jax.tree.map(operator.itemgetter(padded), extra)
            if sharding:
                values, free, own = jax.device_put((values, free, own), sharding)
            free = {
                name: free[name] if name in free else missing_units(family, tables[name][:1])[0]
                for name, family in views.items()
            }
            carry, found = step(carry, group._replace(rows=rows), values, free, own)
            pending.append((rows, found))
            pending_bytes += sum(x.nbytes for x in jax.tree.leaves((values, free, own, found)))
            if pending_bytes > _MAX_PENDING_BYTES:
                results = _fetch(pending, results, n_rows(data))
                pending, pending_bytes = [], 0
    return carry, _fetch(pending, results, n_rows(data))


def _fetch(chunks: list[tuple[np.ndarray, Any]], results: Any, total: int) -> Any:
    """Copy some chunks' results, each with its rows' numbers, into the tables of all rows, or into new ones."""
    for rows, found in jax.device_get(chunks):
        if results is None:
            results = jax.tree.map(lambda x: np.empty((total, *x.shape[1:]), x.dtype), found)
        for table, piece in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            table[rows] = piece[: len(rows)]
    return results


def map_rows(
    function: Callable[[RowGroup, Rows, Rows, Any], Any],
    groups: Iterable[RowGroup],
    views: Mapping[str, Family],
    data: Rows,
    fill: Mapping[str, ArrayLike],
    extra: Any = None,
    *,
    sharding: NamedSharding | None = None,
) -> Any:
    """`scan_rows` for independent rows, with `function(chunk, values, free, extra) -> results` and no carry."""

    def step(_: None, *chunk: Any) -> tuple[None, Any]:
        return None, function(*chunk)

    return scan_rows(step, None, groups, views, data, fill, extra, sharding=sharding)[1]


def _chunk_size(elements: int, max_rows: int) -> int:
    """The rows in a chunk, if each takes this many numbers. A power of two divides the estimators' own chunks."""
    size = int(np.clip(_MAX_CHUNK_ELEMENTS // elements, 1, max_rows))
    return device_scale() << (size.bit_length() - 1)


def _side_by_side(masks: Rows, names: Iterable[str]) -> np.ndarray:
    return np.hstack([masks[name].reshape(len(masks[name]), -1) for name in names])
