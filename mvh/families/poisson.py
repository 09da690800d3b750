"""Unbounded counts."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro import distributions

from mvh.families.base import MIN_SHARE, Family, Natural, keep_nan
from mvh.families.gaussian import LOG_SQRT_2PI

MAX_LOG_RATE = 30.0
"""Rates stop growing at exp(30), about 1e13, so that they and their squares stay finite in float32."""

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
        small_key, large_key = jax.random.split(key)
        is_small = rate < LARGE_RATE
        small = jax.random.poisson(small_key, jnp.where(is_small, rate, 0))
        z = jax.random.normal(large_key, rate.shape, rate.dtype)
        large = jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6)
        return keep_nan(jnp.where(is_small, small, large), rate)

    def distribution(self, natural: Natural) -> distributions.Distribution:
        rate = self.mean(natural)
        return distributions.Poisson(jnp.maximum(rate, jnp.finfo(rate.dtype).tiny))

    def match(self, mean: Array, variance: Array) -> Natural:
        return Natural(jnp.log(jnp.maximum(mean, MIN_SHARE)))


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
