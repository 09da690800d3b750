"""The Markov kernel for one example of a multinomial block that has no closed-form conditional."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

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
