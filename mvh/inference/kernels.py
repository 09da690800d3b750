"""Markov kernels for one example of a block that has no closed-form conditional.

Each takes the energy as a function of the block alone and a per-unit mask of the units that may move, and leaves the
block's conditional invariant. An energy of +inf forbids a state. NaN or -inf at the chain's own state gives NaN;
at a Metropolis proposal, which may be far enough out to overflow, it gives a rejection.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from mvh.energies.batching import ROWS, bounded_map
from mvh.families.base import Family
from mvh.inference.exchange import exchange

BlockEnergy = Callable[[Array], Array]

_COUNT_PROPOSALS = 4
_LANGEVIN_PROPOSALS = 20
_SMALLEST_STEP, _LARGEST_STEP = 1e-4, 1e4


def generic_update(key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
    """Move `x` by the kernel that suits its family."""
    if family._conserved:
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
