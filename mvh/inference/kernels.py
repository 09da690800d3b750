"""Markov kernels for one example of a block that has no closed-form conditional.

Each takes the energy as a function of the block alone and a per-unit mask of the units that may move, and leaves the
block's conditional invariant. An energy of +inf forbids a state. NaN or -inf at the chain's own state gives NaN;
at a Metropolis proposal, which may be far enough out to overflow, it gives a rejection.

The Markov kernel for one example of a multinomial block that has no closed-form conditional.

One block-Gibbs sweep over a batch of chains.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.energies.conditionals import draw_pair
from mvh.energies.marginals import ROWS, bounded_map
from mvh.families.base import Family

_PROPOSALS = 4
"""For each column."""


def exchange(key: Array, energy: Callable[[Array], Array], x: Array, free: Array) -> Array:
    """Metropolis moves of tokens from one free column to another: often of one, sometimes of thousands."""
    pair_key, size_key, accept_key = jax.random.split(key, 3)
    free, n = free.ravel(), _PROPOSALS * x.size
    ranks = jax.random.randint(pair_key, (n, 2), 0, jnp.maximum(free.sum(), 1))
    pairs = jnp.argsort(~free, stable=True)[ranks]
    sizes = jnp.floor(jax.random.uniform(size_key, (n,), x.dtype, minval=1e-4) ** -1.5)

    def update(carry: tuple[Array, Array], move: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        (counts, current), (pair, size, slack) = carry, move
        size = jnp.where((pair[0] != pair[1]) & (counts[pair[0]] >= size), size, 0)
        moved = counts.at[pair].add(jnp.stack([-size, size]))
        proposed = energy(moved.reshape(x.shape))
        log_ratio = current - proposed + jnp.sum(gammaln(counts[pair] + 1) - gammaln(moved[pair] + 1))
        accept = jnp.isfinite(proposed) & (log_ratio > -slack)
        return (jnp.where(accept, moved, counts), jnp.where(accept, proposed, current)), None

    # Whole moves never leave a fractional start. Rounding the running sum keeps the total.
    whole = jnp.diff(jnp.round(jnp.cumsum(jnp.where(free, x.ravel(), 0))), prepend=0)
    start = jnp.where(free, jnp.maximum(whole, 0), x.ravel())
    moves = pairs, sizes, jax.random.exponential(accept_key, (n,))
    (counts, final), _ = jax.lax.scan(update, (start, energy(start.reshape(x.shape))), moves)
    return jnp.where(final > -jnp.inf, counts.reshape(x.shape), jnp.nan)


BlockEnergy = Callable[[Array], Array]

_COUNT_PROPOSALS = 4
_LANGEVIN_PROPOSALS = 20
_SMALLEST_STEP, _LARGEST_STEP = 1e-4, 1e4


def generic_update(key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
    """Move `x` by the kernel that suits its family."""
    if family._has_fixed_total:
        return exchange(key, energy, x, free)
    if not family.discrete:

        def with_base(x: Array) -> Array:
            return energy(x) - jnp.where(free, jnp.where(family._beyond(x), -jnp.inf, family.log_base(x)), 0).sum()

        return _langevin(key, family, with_base, x, free)
    kernel = _count_metropolis if family.n_values is None else _site_gibbs
    return kernel(key, family, energy, x, free)


def _site_gibbs(key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
    """Draw each unit in turn from its exact conditional, by trying all its values."""
    values = jnp.asarray(family.values(), x.dtype)
    log_base = family.log_base(values).reshape(len(values))

    def update(units: Array, i: Array) -> tuple[Array, Array]:
        energies = bounded_map(
            lambda value: energy(units.at[i].set(value).reshape(x.shape)), values, elements=ROWS * x.size
        )
        # A chain that starts in a forbidden region wanders until it finds the way out.
        logits = log_base - jnp.where(jnp.all(energies == jnp.inf), 0, energies)
        drawn = values[jax.random.categorical(jax.random.fold_in(key, i), logits - logits.max())]
        moves = free.ravel()[i]
        return units.at[i].set(jnp.where(moves, drawn, units[i])), ~moves | jnp.all(energies > -jnp.inf)

    units, sound = jax.lax.scan(update, x.reshape(free.size, *values.shape[1:]), jnp.arange(free.size))
    return jnp.where(sound.all(), units.reshape(x.shape), jnp.nan)


def _count_metropolis(key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
    """Propose symmetric jumps for each count in turn: often by one, sometimes by thousands."""
    size_key, sign_key, accept_key = jax.random.split(key, 3)
    sites = jnp.repeat(jnp.arange(x.size), _COUNT_PROPOSALS)
    sizes = jnp.floor(jax.random.uniform(size_key, sites.shape, minval=1e-4) ** -1.5)
    jumps = (sizes * jax.random.rademacher(sign_key, sites.shape)).astype(x.dtype)

    def update(carry: tuple[Array, Array], move: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        (counts, current), (i, jump, slack) = carry, move
        count = jnp.maximum(counts[i] + jump, 0)
        proposed = energy(counts.at[i].set(count).reshape(x.shape))
        log_ratio = current - proposed + family.log_base(count) - family.log_base(counts[i])
        accept = free.ravel()[i] & (counts[i] + jump >= 0) & jnp.isfinite(proposed) & (log_ratio > -slack)
        return (counts.at[i].set(jnp.where(accept, count, counts[i])), jnp.where(accept, proposed, current)), None

    start = jnp.where(free, jnp.maximum(jnp.round(x), 0), x)  # Whole jumps never leave a fractional start.
    moves = sites, jumps, jax.random.exponential(accept_key, sites.shape)
    (counts, final), _ = jax.lax.scan(update, (start.ravel(), energy(start)), moves)
    return jnp.where(final > -jnp.inf, counts.reshape(x.shape), jnp.nan)


def _langevin(key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
    """Metropolis-adjusted Langevin proposals on a jittered ladder of step sizes, so that some suit any scale.

    Every other proposal is a random walk of a random subset of the units. That lets wide units move beside narrow
    ones, and keeps the chain mixing where the gradient misleads. On [0, inf) proposals are reflected at zero.
    """
    reflect = family.bounds[0] == 0
    evaluate = _with_gradient(energy, x)

    def centre(point: Array, gradient: Array, step: Array) -> Array:
        # The limit on the drift keeps a chain from sticking where the energy is steep.
        return point - step * jnp.clip(0.5 * step * jnp.nan_to_num(gradient), -2, 2)

    def log_proposal(to: Array, middle: Array, step: Array) -> Array:
        direct = norm.logpdf((to - middle) / step)
        return jnp.logaddexp(direct, norm.logpdf((to + middle) / step)) if reflect else direct

    def update(current: tuple[Array, Array, Array], rung: Array) -> tuple[tuple[Array, Array, Array], None]:
        point, value, gradient = current
        draws = jax.random.normal(jax.random.fold_in(key, rung), (3 + 2 * x.size,), x.dtype)  # One call compiles fast.
        (jitter, share, threshold), (noise, lots) = norm.cdf(draws[:3]), draws[3:].reshape(2, *x.shape)
        walks = rung % 2 == 1
        height = (rung // 2 + jitter) / (_LANGEVIN_PROPOSALS // 2)
        step = _LARGEST_STEP * jnp.exp(height * math.log(_SMALLEST_STEP / _LARGEST_STEP))
        moves = free & (~walks | (norm.cdf(lots) < jnp.maximum(free.sum(), 2) ** -share))

        forward = centre(point, jnp.where(walks, 0, gradient), step)
        moved = forward + step * noise
        new_point = jnp.where(moves, jnp.abs(moved) if reflect else moved, point).astype(x.dtype)
        new_value, new_gradient = evaluate(new_point)
        backward = centre(new_point, jnp.where(walks, 0, new_gradient), step)
        correction = log_proposal(point, backward, step) - log_proposal(new_point, forward, step)
        log_ratio = value - new_value + jnp.sum(correction, where=moves)
        accept = jnp.isfinite(new_value) & (jnp.log(threshold) < log_ratio)
        return jax.tree.map(lambda a, b: jnp.where(accept, a, b), (new_point, new_value, new_gradient), current), None

    start = jnp.where(free, jnp.abs(x), x) if reflect else x
    (point, value, _), _ = jax.lax.scan(update, (start, *evaluate(start)), jnp.arange(_LANGEVIN_PROPOSALS))
    return jnp.where(value > -jnp.inf, point, jnp.nan)


def _with_gradient(energy: BlockEnergy, x: Array) -> Callable[[Array], tuple[Array, Array]]:
    """The value and gradient. Where JAX has no gradient (a `while_loop`, a callback), zero gives a random walk."""
    try:
        jax.eval_shape(jax.grad(energy), x)
    except (ValueError, NotImplementedError):
        return lambda x: (energy(x), jnp.zeros_like(x))
    return jax.value_and_grad(energy)


Clamp = Mapping[str, Array | bool]
"""Block -> per-unit mask of what stays fixed, broadcastable to (chains, *unit_shape). `True` skips the block."""


def sweep(
    key: Array,
    staged: BoundEnergy,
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


def _independent(key: Array, staged: BoundEnergy, name: str, state: State, fixed: Array) -> Array:
    natural = jax.vmap(lambda example: staged.natural(name, example))(state)
    natural = staged.blocks[name]._given(natural, state[name], ~fixed)
    proper = staged.blocks[name]._proper(natural)
    harmless = jax.tree.map(lambda x: jnp.where(proper, x, 1), natural)  # Rejection samplers may never accept NaN.
    return jnp.where(proper, staged.blocks[name].sample(key, harmless), jnp.nan)


def _gaussian(key: Array, staged: BoundEnergy, name: str, state: State, fixed: Array) -> Array:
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


def _generic(key: Array, staged: BoundEnergy, name: str, state: State, fixed: Array) -> Array:
    family, n = staged.blocks[name], state[name].shape[0]

    def update(key: Array, example: State, free: Array) -> Array:
        return generic_update(key, family, lambda x: staged({**example, name: x}), example[name], free)

    return jax.vmap(update)(jax.random.split(key, n), state, ~jnp.broadcast_to(fixed, (n, *family.unit_shape)))


_UPDATES = {"independent": _independent, "gaussian": _gaussian, "generic": _generic}
