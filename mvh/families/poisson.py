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

LOW_RATE, _LOW_COUNTS = 15, 44
"""Below this rate, a count of this size or more has a chance under 1e-9."""

LARGE_RATE = 1000.0
"""From here on a skew-corrected normal is as near the truth as a test can tell, and stays so in float32."""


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
        is_low = rate < LOW_RATE
        low_key, high_key = jax.random.split(key)
        low = by_inversion(low_key, jnp.where(is_low, rate, 0))
        draw = jax.lax.cond(is_low.all(), lambda: low, lambda: jnp.where(is_low, low, _by_rejection(high_key, rate)))
        return keep_nan(draw, rate)

    def distribution(self, natural: Natural) -> distributions.Distribution:
        rate = self.mean(natural)
        return distributions.Poisson(jnp.maximum(rate, jnp.finfo(rate.dtype).tiny))

    def match(self, mean: Array, variance: Array) -> Natural:
        return Natural(jnp.log(jnp.maximum(mean, MIN_SHARE)))


@jax.jit
def by_inversion(key: Array, rate: Array) -> Array:
    """One uniform for each unit, and no loop, so that it is all one pass over the array."""
    count, mass = jnp.zeros_like(rate), jnp.exp(-rate)
    rest = jax.random.uniform(key, rate.shape, rate.dtype)
    for k in range(1, _LOW_COUNTS):
        rest -= mass
        count += (rest >= 0) & (mass > 1e-9)  # Rounding can leave the masses short of 1.
        mass *= rate * (1 / k)
    return count


@jax.jit
def _by_rejection(key: Array, rate: Array) -> Array:
    """Hörmann's (1993) transformed rejection. Unlike JAX's, it takes any key, and waits only for its own units."""
    wanted = (rate >= LOW_RATE) & (rate < LARGE_RATE)
    middle = jnp.where(wanted, rate, LOW_RATE)
    b = 0.931 + 2.53 * jnp.sqrt(middle)
    a = 0.02483 * b - 0.059

    def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        key, u_key, v_key = jax.random.split(carry[0], 3)
        u, v = (jax.random.uniform(key, rate.shape, rate.dtype) for key in (u_key, v_key))
        edge = jnp.minimum(u, 1 - u)
        count = jnp.floor((2 * a / edge + b) * (u - 0.5) + middle + 0.43)
        hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
        accepted = jnp.log((1 - v) * hat) < log_poisson(jnp.log(middle), count)
        return key, jnp.where((carry[1] < 0) & accepted, count, carry[1])

    small_key, large_key = jax.random.split(key)
    start = small_key, -wanted.astype(rate.dtype)
    small = jax.lax.while_loop(lambda carry: (carry[1] < 0).any(), propose, start)[1]
    z = jax.random.normal(large_key, rate.shape, rate.dtype)
    return jnp.where(wanted, small, jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6))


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
