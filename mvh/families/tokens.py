"""Dealing any number of tokens among columns, in a time that is bounded however many there are.

Independent Poisson counts, given their sum, are multinomial. So a round of them that aims a little below the number of
tokens left deals nearly all: a million leaves about 3,000, then 160, then 40. A round that overshoots is thrown away,
which depends on its sum alone and so leaves the law as it is. Once few tokens are left, they are dealt one by one.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from mvh.families.poisson import LOW_RATE, by_inversion

_MARGIN = 3.0
"""How many deviations short a round aims."""
_HANDFUL = 64
"""How many single tokens a row is dealt at a time."""

Carry = tuple[Array, Array, Array]
"""The number of the round, the counts so far, and the tokens left."""


def deal(key: Array, shares: Array, totals: Array) -> Array:
    """Multinomial counts (rows, columns), from shares that sum to 1 and each row's finite, whole total (rows, 1)."""
    (rows, columns), dtype = shares.shape, shares.dtype
    few, edges = max(columns // 2, _HANDFUL), jnp.cumsum(shares, axis=1)
    rounds_key, singles_key = jax.random.split(key)

    def in_bulk(carry: Carry) -> Carry:
        number, counts, left = carry
        aim = jnp.where(left > few, jnp.minimum(left - _MARGIN * jnp.sqrt(left), left * (1 - 1e-5)), 0)
        drawn = poisson(jax.random.fold_in(rounds_key, number), aim * shares)
        fits = drawn.sum(1, keepdims=True) <= left
        return number + 1, counts + fits * drawn, left - fits * drawn.sum(1, keepdims=True)

    def singly(carry: Carry) -> Carry:
        number, counts, left = carry
        uniforms = jax.random.uniform(jax.random.fold_in(singles_key, number), (rows, _HANDFUL), dtype)
        return number + 1, jax.vmap(_handful)(counts, shares, edges, uniforms, left), left - _HANDFUL

    first = jnp.zeros((), int)
    _, counts, left = jax.lax.while_loop(lambda c: jnp.any(c[2] > few), in_bulk, (first, 0 * shares, totals))
    return jax.lax.while_loop(lambda c: jnp.any(c[2] > 0), singly, (first, counts, left))[1]


def poisson(key: Array, rate: Array) -> Array:
    """Poisson counts with no loop, to run inside one."""
    is_low = rate < LOW_RATE
    level = jax.random.uniform(key, rate.shape, rate.dtype)  # Each unit uses one of the two, so they may share the key.
    return jnp.where(is_low, by_inversion(key, is_low * rate), quantile(level, jnp.maximum(rate, LOW_RATE)))


def quantile(level: Array, rate: Array) -> Array:
    """The Poisson count at a level in [0, 1), by a Cornish-Fisher series. From a rate of 15, levels are off by 2e-5."""
    w, root, whole = ndtri(level + jnp.finfo(level.dtype).eps / 2), jnp.sqrt(rate), jnp.floor(rate)
    shift = root * w + (2 + w**2) / 6 - w * (2 + w**2) / (72 * root) + (3 * w**4 + 7 * w**2 - 16) / (810 * rate)
    return jnp.maximum(whole + jnp.floor(rate - whole + shift), 0)


def _handful(counts: Array, shares: Array, edges: Array, uniforms: Array, left: Array) -> Array:
    columns = jnp.searchsorted(edges, uniforms * edges[-1], side="right").clip(max=len(edges) - 1)
    columns = jnp.where(shares[columns] > 0, columns, shares.argmax())  # Rounding may pick a column that has no share.
    return counts.at[columns].add((jnp.arange(_HANDFUL) < left).astype(counts.dtype))
