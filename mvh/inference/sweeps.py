"""One block-Gibbs sweep over a batch of chains."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from mvh.energies.base import State
from mvh.energies.batching import bounded_map
from mvh.energies.pairs import draw_pair
from mvh.energies.staging import Staged
from mvh.inference.kernels import generic_update

Clamp = Mapping[str, Array | bool]
"""Block -> per-unit mask of what stays fixed, broadcastable to (chains, *unit_shape). `True` skips the block."""


def sweep(
    key: Array,
    staged: Staged,
    state: State,
    clamp: Clamp | None = None,
    order: Sequence[Sequence[str]] | None = None,
) -> State:
    """Update each block of each group in turn. Units whose conditional is not a distribution become NaN."""
    state, clamp = dict(state), clamp or {}
    names = [name for group in (staged.structure.groups if order is None else order) for name in group]
    pairs = {spike: slab for spike, slab in staged.structure.pairs if spike in names and slab in names}
    for position, name in enumerate(names):
        if name in pairs:  # A spike is drawn with its slab summed out, or it would hardly ever flip.
            state |= draw_pair(jax.random.fold_in(key, position), staged, (name, pairs[name]), state, clamp)
        if name in pairs or name in pairs.values():
            continue
        mask = clamp.get(name, False)
        if mask is True:
            continue
        family, old = staged.blocks[name], state[name]
        update = _UPDATES[staged.structure.form[name].kind]
        new = update(jax.random.fold_in(key, position), staged, name, state, jnp.asarray(mask, bool)).astype(old.dtype)
        if mask is not False:
            new = jnp.where(family.per_element(jnp.broadcast_to(mask, (old.shape[0], *family.unit_shape))), old, new)
        state[name] = new
    return state


def _independent(key: Array, staged: Staged, name: str, state: State, fixed: Array) -> Array:
    natural = jax.vmap(lambda example: staged.natural(name, example))(state)
    natural = staged.blocks[name]._given(natural, state[name], ~fixed)
    proper = staged.blocks[name]._proper(natural)
    harmless = jax.tree.map(lambda x: jnp.where(proper, x, 1), natural)  # Rejection samplers may never accept NaN.
    return jnp.where(proper, staged.blocks[name].sample(key, harmless), jnp.nan)


def _gaussian(key: Array, staged: Staged, name: str, state: State, fixed: Array) -> Array:
    family, x = staged.blocks[name], state[name]
    shared_mask = fixed.ndim < x.ndim or len(fixed) == 1
    free = ~jnp.broadcast_to(fixed, (1 if shared_mask else x.shape[0], *family.shape)).reshape(-1, family.size)

    def draw(row: tuple[State, Array, Array | None]) -> Array:
        example, noise, own_mask = row
        moves = free[0] if own_mask is None else own_mask
        field, precision = staged.quadratic([name], example)
        # Fixed units move into the field, and their rows and columns become the identity's.
        field -= precision @ jnp.where(moves, 0, example[name].ravel())
        root = jnp.linalg.cholesky(jnp.where(moves & moves[:, None], precision, jnp.eye(family.size)))
        whitened = solve_triangular(root, jnp.where(moves, field, 0), lower=True)
        return solve_triangular(root, whitened + noise, lower=True, trans=1).reshape(family.shape)

    rows = state, jax.random.normal(key, (x.shape[0], family.size)), None if shared_mask else free
    if shared_mask and staged.structure.constant_curvature([name]):  # One factorisation serves every chain.
        return jax.vmap(draw)(rows)
    return bounded_map(draw, rows, elements=family.size * sum(block.size for block in staged.blocks.values()))


def _generic(key: Array, staged: Staged, name: str, state: State, fixed: Array) -> Array:
    family, n = staged.blocks[name], state[name].shape[0]

    def update(key: Array, example: State, free: Array) -> Array:
        return generic_update(key, family, lambda x: staged({**example, name: x}), example[name], free)

    return jax.vmap(update)(jax.random.split(key, n), state, ~jnp.broadcast_to(fixed, (n, *family.unit_shape)))


_UPDATES = {"independent": _independent, "gaussian": _gaussian, "generic": _generic}
