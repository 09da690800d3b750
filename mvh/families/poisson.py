"""Unbounded counts."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro import distributions

from mvh.families.base import MIN_SHARE, Family, Natural, keep_nan
from mvh.families.gaussian import LOG_SQRT_2PI
from mvh.families.randomness import with_generator

MAX_LOG_RATE = 30.0
"""Rates stop growing at exp(30), about 1e13, so that they and their squares stay finite in float32."""

_LOW_RATE = 15

LARGE_RATE = 1000.0
"""JAX's sampler loses accuracy in float32 as rates grow. From here on a skew-corrected normal is nearer the truth."""


@jax.tree_util.register_static
class Poisson(Family):
    """`n` counts (a number or a shape) with rate exp(field). Data may be any non-negative reals, such as TF-IDF."""

    discrete = True

    def log_base(self, x: Array) -> Array:
        return jnp.where(x < 0, -jnp.inf, -gammaln(x + 1.0))

    def log_prob(self, natural: Natural, x: Array) -> Array:
        return log_poisson(_capped(natural.field), x)

    def log_partition(self, natural: Natural) -> Array:
        beyond = natural.field - _capped(natural.field)
        return self.mean(natural) * (1 + beyond)  # its slope is the mean, beyond the cap too

    def mean(self, natural: Natural) -> Array:
        return jnp.exp(_capped(natural.field))

    def variance(self, natural: Natural) -> Array:
        return self.mean(natural)

    def sample(self, key: Array, natural: Natural) -> Array:
        rate = jax.lax.stop_gradient(self.mean(natural))
        is_low = rate < _LOW_RATE
        low_key, high_key = jax.random.split(key)
        low = _by_inversion(low_key, jnp.where(is_low, rate, 0))
        draw = jax.lax.cond(is_low.all(), lambda: low, lambda: jnp.where(is_low, low, _by_rejection(high_key, rate)))
        return keep_nan(draw, rate)

    def distribution(self, natural: Natural) -> distributions.Distribution:
        rate = self.mean(natural)
        return distributions.Poisson(jnp.maximum(rate, jnp.finfo(rate.dtype).tiny))

    def match(self, mean: Array, variance: Array) -> Natural:
        return Natural(jnp.log(jnp.maximum(mean, MIN_SHARE)))


def _by_inversion(key: Array, rate: Array) -> Array:
    """One uniform for each unit. JAX's sampler draws three in each round of its loops, which is far slower."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mass, rest = carry
        count += unfinished(carry)
        mass *= unfinished(carry) * rate / jnp.maximum(count, 1)
        return count, mass, rest - mass

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[2] >= 0) & (carry[1] > 1e-9)  # Rounding can leave the masses short of 1.

    start = jnp.zeros_like(rate), jnp.exp(-rate), jax.random.uniform(key, rate.shape, rate.dtype) - jnp.exp(-rate)
    return jax.lax.while_loop(lambda carry: unfinished(carry).any(), step, start)[0]


def _by_rejection(key: Array, rate: Array) -> Array:
    is_small = rate < LARGE_RATE
    small_key, large_key = jax.random.split(key)
    small = jax.random.poisson(with_generator(small_key, "threefry2x32"), jnp.where(is_small, rate, 0))
    z = jax.random.normal(large_key, rate.shape, rate.dtype)
    return jnp.where(is_small, small, jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6))


def _capped(field: Array) -> Array:
    return jnp.where(field > MAX_LOG_RATE, MAX_LOG_RATE, field)


def log_poisson(log_rate: Array, x: Array) -> Array:
    """log(rate^x exp(-rate) / x!). For large x the three terms nearly cancel, so Stirling's series merges them."""
    is_large = x >= 10
    large, small = jnp.where(is_large, x, 10.0), jnp.where(is_large, 0.0, x)
    log_ratio = log_rate - jnp.log(large)
    stirling = 0.5 * jnp.log(large) + LOG_SQRT_2PI + (1 - (1 / large) ** 2 / 30) / (12 * large)
    merged = large * (log_ratio - jnp.expm1(log_ratio)) - stirling
    direct = small * log_rate - jnp.exp(log_rate) - gammaln(small + 1)
    return jnp.where(x < 0, -jnp.inf, jnp.where(is_large, merged, direct))
