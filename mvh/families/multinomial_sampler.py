"""Multinomial sampling, in a time that hardly grows with the total count.

Independent Poisson counts, given their sum, are multinomial. So one round of Poisson draws whose expected sum is a
little below the remaining count allocates nearly all of it: a million leaves about 3,000, then 160, then 40. A round
that overshoots is rejected. That depends on its sum alone, and so leaves the distribution unchanged. The last few
counts are drawn one by one from the categorical distribution.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from mvh.families.poisson import LOW_RATE, by_inversion

_MARGIN = 3.0
"""How many standard deviations below the remaining count a Poisson round aims."""

_BATCH = 64
"""How many categorical draws each row takes in one round."""

_Carry = tuple[Array, Array, Array]
"""The number of the round, the counts so far `(rows, columns)`, and the count that remains `(rows, 1)`."""


def sample_multinomial(key: Array, probs: Array, totals: Array) -> Array:
    """Draw multinomial counts.

    Args:
        key: a JAX random key.
        probs: `(rows, columns)`. Each row sums to 1.
        totals: `(rows, 1)`, finite whole numbers.

    Returns:
        Counts `(rows, columns)`, in the dtype of `probs`.
    """
    rows, columns = probs.shape
    few = max(columns // 2, _BATCH)
    cdf = jnp.cumsum(probs, axis=1)
    poisson_key, categorical_key = jax.random.split(key)

    def poisson_round(carry: _Carry) -> _Carry:
        number, counts, left = carry
        aim = jnp.where(left > few, jnp.minimum(left - _MARGIN * jnp.sqrt(left), left * (1 - 1e-5)), 0)
        drawn = sample_poisson(jax.random.fold_in(poisson_key, number), aim * probs)
        accepted = drawn.sum(1, keepdims=True) <= left
        return number + 1, counts + accepted * drawn, left - accepted * drawn.sum(1, keepdims=True)

    def categorical_round(carry: _Carry) -> _Carry:
        number, counts, left = carry
        uniforms = jax.random.uniform(jax.random.fold_in(categorical_key, number), (rows, _BATCH), probs.dtype)
        return number + 1, jax.vmap(_add_categorical_draws)(counts, probs, cdf, uniforms, left), left - _BATCH

    first = jnp.zeros((), int)
    _, counts, left = jax.lax.while_loop(lambda c: jnp.any(c[2] > few), poisson_round, (first, 0 * probs, totals))
    return jax.lax.while_loop(lambda c: jnp.any(c[2] > 0), categorical_round, (first, counts, left))[1]


def sample_poisson(key: Array, rate: Array) -> Array:
    """Poisson draws without a rejection loop, for use inside another loop."""
    is_low = rate < LOW_RATE
    level = jax.random.uniform(key, rate.shape, rate.dtype)  # A unit uses only one method, so both may share the key.
    return jnp.where(is_low, by_inversion(key, is_low * rate), poisson_quantile(level, jnp.maximum(rate, LOW_RATE)))


def poisson_quantile(level: Array, rate: Array) -> Array:
    """The Poisson quantile at a level in [0, 1), by a Cornish-Fisher expansion.

    For rates of 15 or more, the distribution function that it implies is within 2e-5 of the true one.
    """
    w = ndtri(level + jnp.finfo(level.dtype).eps / 2)
    std = jnp.sqrt(rate)
    whole = jnp.floor(rate)
    shift = std * w + (2 + w**2) / 6 - w * (2 + w**2) / (72 * std) + (3 * w**4 + 7 * w**2 - 16) / (810 * rate)
    return jnp.maximum(whole + jnp.floor(rate - whole + shift), 0)


def _add_categorical_draws(counts: Array, probs: Array, cdf: Array, uniforms: Array, left: Array) -> Array:
    """One row's counts after `min(left, _BATCH)` more categorical draws."""
    columns = jnp.searchsorted(cdf, uniforms * cdf[-1], side="right").clip(max=len(cdf) - 1)
    columns = jnp.where(probs[columns] > 0, columns, probs.argmax())  # Rounding may pick a column of probability 0.
    return counts.at[columns].add((jnp.arange(_BATCH) < left).astype(counts.dtype))
