"""Dealing any number of tokens among columns, in a time that doesn't depend on how many there are.

Independent Poisson counts, given their sum, are multinomial. So a round of them that aims a little below the number of
tokens left deals nearly all: a million leaves about 3,000, then 160, then 40. A round that overshoots is thrown away,
which depends on its sum alone and so keeps the law exact. The last few tokens are dealt one by one.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mvh.families.base import Natural
from mvh.families.poisson import Poisson

_MARGIN = 3.0
"""How many deviations short a round aims."""
_FEWEST_SINGLES, _MOST_SINGLES = 64, 1024


def deal(key: Array, log_shares: Array, totals: Array) -> Array:
    """Multinomial counts (rows, columns), from normalised log shares and each row's finite, whole total (rows, 1)."""
    rounds_key, singles_key = jax.random.split(key)
    columns = log_shares.shape[1]
    singles = min(max(columns // 2, _FEWEST_SINGLES), _MOST_SINGLES)

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, counts, left = carry
        aim = jnp.where(left > singles, jnp.minimum(left - _MARGIN * jnp.sqrt(left), left * (1 - 1e-5)), 0)
        drawn = Poisson(columns).sample(jax.random.fold_in(rounds_key, number), Natural(jnp.log(aim) + log_shares))
        dealt = drawn.sum(1, keepdims=True)
        return (
            number + 1,
            jnp.where(dealt <= left, counts + drawn, counts),
            jnp.where(dealt <= left, left - dealt, left),
        )

    start = jnp.zeros((), int), jnp.zeros_like(log_shares), totals
    _, counts, left = jax.lax.while_loop(lambda carry: jnp.any(carry[2] > singles), one_round, start)
    uniforms = jax.random.uniform(singles_key, (log_shares.shape[0], singles), log_shares.dtype)
    return jax.vmap(_singly)(counts, jnp.exp(log_shares), uniforms, left)


def _singly(counts: Array, shares: Array, uniforms: Array, left: Array) -> Array:
    edges = jnp.cumsum(shares)
    columns = jnp.searchsorted(edges, uniforms * edges[-1], side="right").clip(max=len(edges) - 1)
    columns = jnp.where(shares[columns] > 0, columns, shares.argmax())  # Rounding may pick a column that has no share.
    return counts.at[columns].add((jnp.arange(len(uniforms)) < left).astype(counts.dtype))
