"""A tower's answers for tables whose gaps are NaN. Rows go through in chunks of a fixed size."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.energies.base import State
from mvh.energies.marginals import summed_out
from mvh.energies.staging import stage
from mvh.inference.layout import outline, posterior_layout
from mvh.inference.posterior import Rows, gaps_of
from mvh.inference.solver import vmap_masks
from mvh.inference.tower import Tower, TowerSolver
from mvh.inference.tower_gibbs import TowerSampler

_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**23, 256
_COMMON_PATTERN = 32
_CHAINS = 16
"""The runs of the three steps behind one variance."""


def means(tower: Tower, data: Rows, sweeps: int, *, gibbs: bool) -> tuple[list[Rows], np.ndarray]:
    """The mean of each block of each part, and how far each row's mean field moved in its last sweep."""
    return _each_row(_gibbs if gibbs else _mean_field, tower, data, (sweeps,))


def spreads(tower: Tower, data: Rows, centres: Rows, sweeps: int, *, trusting: bool) -> Rows:
    """The expected squared distance of some views from `centres`, by sampling."""
    return _each_row(_spread, tower, data, (sweeps, trusting), centres)


def draws(key: Array, tower: Tower, data: Rows, sweeps: int, *, trusting: bool) -> Rows:
    """The views, with their gaps drawn."""
    return _each_row(_draw, tower, data, (sweeps, trusting), _keys(key, data))


def upper_views(key: Array, tower: Tower, data: Rows, sweeps: int, first: int = 0) -> Rows:
    """One draw of the views of the level above the first, with NaN where the view below is absent.

    The rows are numbered from `first`, and each one's draw follows from its number.
    """
    return _each_row(_upper, tower, data, (sweeps,), _keys(key, data, first))


@functools.partial(jax.jit, static_argnums=1)
def log_weights(energy: Any, names: tuple[str, ...], state: State) -> Array:
    """For each row, minus the energy with these blocks summed out, plus the views' log base measures."""
    with jax.default_matmul_precision("highest"):
        staged = stage(energy)

        def one(row: State) -> Array:
            base = sum(family.log_base(row[name]).sum() for name, family in staged.visible.items())
            return base - summed_out(staged, names, row)

        return jax.vmap(one)(state)


def _mean_field(tower: Tower, _: bool, sweeps: int) -> Callable:
    solver = TowerSolver(tower)
    return lambda free, values, _: solver.mean_field(values, free, sweeps)[::2]


def _gibbs(tower: Tower, whole: bool, sweeps: int) -> Callable:
    sampler = TowerSampler(tower, sweeps, whole=whole)
    return lambda free, values, _: (sampler.run(_key_of(values), values, free, "all", trusting=True)[0], jnp.zeros(()))


def _spread(tower: Tower, whole: bool, sweeps: int, trusting: bool) -> Callable:
    sampler = TowerSampler(tower, sweeps, whole=whole)

    def one(free: State, values: State, centres: State) -> State:
        def add(i: Array, total: State) -> State:
            key = jax.random.fold_in(_key_of(values), i)
            states, variances = sampler.run(key, values, free, "bottom", trusting=trusting)
            found = _bottom(tower, states)
            return {n: x + (variances[n] + (found[n] - centres[n]) ** 2) / _CHAINS for n, x in total.items()}

        return jax.lax.fori_loop(0, _CHAINS, add, jax.tree.map(jnp.zeros_like, centres))

    return one


def _draw(tower: Tower, whole: bool, sweeps: int, trusting: bool) -> Callable:
    sampler = TowerSampler(tower, sweeps, whole=whole)
    return lambda free, values, key: _bottom(
        tower, sampler.run(jax.random.wrap_key_data(key), values, free, "none", trusting=trusting)[0]
    )


def _upper(tower: Tower, whole: bool, sweeps: int) -> Callable:
    sampler = TowerSampler(tower, sweeps, whole=whole)

    def one(free: State, values: State, key: Array) -> State:
        views, gaps = sampler.up(jax.random.wrap_key_data(key), values, free)[1]
        return {name: jnp.where(gaps[name].all(), jnp.nan, x) for name, x in views.items()}

    return one


def _bottom(tower: Tower, states: list[State]) -> State:
    pairs = zip(tower.parts, states, strict=True)
    return {name: state[name] for part, state in pairs if not part.level for name in part.energy.visible}


def _key_of(values: State) -> Array:
    """A key from a row's own bits, so that its result is independent of its batch, and its noise of other rows'."""
    flat = jnp.concatenate([x.ravel() for x in values.values()]).astype(jnp.float32)
    weights = np.random.default_rng(0).integers(2**32, size=flat.size, dtype=np.uint32) | 1
    bits = jax.lax.bitcast_convert_type(flat, jnp.uint32)
    return jax.random.fold_in(jax.random.key(0), jnp.sum((bits ^ (bits >> 16)) * weights, dtype=jnp.uint32))


def _keys(key: Array, data: Rows, first: int = 0) -> np.ndarray:
    n = len(next(iter(data.values())))
    return np.concatenate([_some_keys(key, start) for start in range(first, first + n, _CHUNK_ROWS)])[:n]


@jax.jit
def _some_keys(key: Array, first: int) -> Array:
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(_CHUNK_ROWS)))


def _each_row(job: Callable[..., Callable], tower: Tower, data: Rows, settings: tuple, extra: Any = None) -> Any:
    """Run `job(tower, whole, *settings)(free, values, extra)` on every row."""
    gaps = {name: gaps_of(family, data[name]) for name, family in tower.visible.items()}
    n, results = len(next(iter(gaps.values()))), None
    fills = {name: np.asarray(tower.parts[0].fill[name][...], np.float32) for name in tower.inputs}
    for whole, shared, rows in _chunks(tower, gaps):
        values = {name: np.nan_to_num(data[name][rows]).astype(np.float32) for name in gaps}
        values |= {name: np.where(np.isnan(x := data[name][rows]), fill, x) for name, fill in fills.items()}
        free = {name: mask[rows[0] if shared else rows] for name, mask in gaps.items()}
        own = jax.tree.map(operator.itemgetter(rows), extra)
        part = _run(job, whole and job is not _mean_field, settings, tower, values, free, own)
        results = results or jax.tree.map(lambda x: np.empty((n, *x.shape[1:]), x.dtype), part)
        for table, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            table[rows] = piece
    return results


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(job: Callable, whole: bool, settings: tuple, tower: Tower, values: State, free: State, extra: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return vmap_masks(job(tower, whole, *settings), tower.visible, free, values, extra)


def _chunks(tower: Tower, gaps: Rows) -> Iterator[tuple[bool, bool, np.ndarray]]:
    """Whether the rows' views are all complete or absent, whether they have the same gaps, and the rows.

    Rows with the same gaps share the factorisations of Gaussian units. A group's last row fills its last chunk.
    """
    energies = [part.energy for part in tower.parts]
    width = sum(family.size for energy in energies for family in energy.blocks.values())
    width += sum(family.size for family in tower.inputs.values())
    dense = max(
        sum(energy.blocks[name].size for name in posterior_layout(outline(energy)).dense) for energy in energies
    )
    flat = {name: mask.reshape(len(mask), -1) for name, mask in gaps.items()}
    views = [link.view for part in tower.parts if not part.level for link in part.links] or [tuple(flat)]
    whole = np.all([np.ptp(np.hstack([flat[n] for n in view]).view(np.int8), axis=1) == 0 for view in views], axis=0)
    groups = []
    if dense:
        packed = np.packbits(np.hstack(list(flat.values())), axis=1)
        kinds, counts = np.unique(packed, return_inverse=True, return_counts=True, axis=0)[1:]
        common = (counts[kinds] >= _COMMON_PATTERN) | whole
        groups = [(True, np.flatnonzero(kinds == kind), width) for kind in np.unique(kinds[common])]
    else:
        common = np.zeros_like(whole)
    groups += [(False, np.flatnonzero(~common & (whole == flag)), width * (1 + dense)) for flag in (True, False)]
    for shared, rows, elements in groups:
        size = int(np.clip(_CHUNK_ELEMENTS // elements, 1, _CHUNK_ROWS))
        padded = rows[np.minimum(np.arange(len(rows) + -len(rows) % size), len(rows) - 1)]
        yield from ((bool(whole[chunk[0]]), shared, chunk) for chunk in padded.reshape(-1, size))
