"""Unbounded counts."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro import distributions

from mvh.families.base import MIN_MARGIN, Family, Natural, keep_nan
from mvh.families.gaussian import LOG_SQRT_2PI

MAX_LOG_RATE = 30.0
"""Rates stop growing at exp(30), about 1e13, so that they and their squares stay finite in float32."""

LOW_RATE = 15
"""Lower rates are sampled by inversion."""

_LOW_COUNTS = 44
"""Below `LOW_RATE`, a count of this size or more has a probability under 1e-9."""

LARGE_RATE = 1000.0
"""From this rate on, tests can't tell a skew-corrected normal from the Poisson, and it stays accurate in float32."""


@jax.tree_util.register_static
class Poisson(Family):
    """Counts with rate exp(field). The data may be any non-negative reals, such as TF-IDF weights.

    Args:
        n: the number of units, or their shape.
    """

    discrete = True

    def log_base(self, x: Array) -> Array:
        return jnp.where(x < 0, -jnp.inf, -gammaln(x + 1.0))

    def log_prob(self, natural: Natural, x: Array) -> Array:
        return log_poisson(_capped(natural.field), x)

    def log_partition(self, natural: Natural) -> Array:
        # It continues linearly beyond the cap on the rate, so that its derivative is the mean there too.
        excess = natural.field - _capped(natural.field)
        return self.mean(natural) * (1 + excess)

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
        return Natural(jnp.log(jnp.maximum(mean, MIN_MARGIN)))


@jax.jit
def by_inversion(key: Array, rate: Array) -> Array:
    """Poisson draws for rates below `LOW_RATE`, by inverting the distribution function.

    Each unit takes one uniform draw. The search is unrolled, so that it compiles to a single pass over the array.
    """
    count = jnp.zeros_like(rate)
    mass = jnp.exp(-rate)
    rest = jax.random.uniform(key, rate.shape, rate.dtype)
    for k in range(1, _LOW_COUNTS):
        rest -= mass
        count += (rest >= 0) & (mass > 1e-9)  # After rounding, the masses may sum to less than 1.
        mass *= rate * (1 / k)
    return count


@jax.jit
def _by_rejection(key: Array, rate: Array) -> Array:
    """Poisson draws for rates of `LOW_RATE` or more, by Hörmann's (1993) transformed rejection.

    Unlike `jax.random.poisson`, it accepts a key of any generator, and loops only until the units in its own range have
    been accepted. Rates of `LARGE_RATE` or more take a normal approximation.
    """
    in_range = (rate >= LOW_RATE) & (rate < LARGE_RATE)
    safe_rate = jnp.where(in_range, rate, LOW_RATE)
    b = 0.931 + 2.53 * jnp.sqrt(safe_rate)
    a = 0.02483 * b - 0.059

    def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        key, drawn = carry  # A unit whose proposals have all been rejected so far holds -1.
        key, u_key, v_key = jax.random.split(key, 3)
        u = jax.random.uniform(u_key, rate.shape, rate.dtype)
        v = jax.random.uniform(v_key, rate.shape, rate.dtype)
        edge = jnp.minimum(u, 1 - u)
        count = jnp.floor((2 * a / edge + b) * (u - 0.5) + safe_rate + 0.43)
        envelope = (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
        accepted = jnp.log((1 - v) * envelope) < log_poisson(jnp.log(safe_rate), count)
        return key, jnp.where((drawn < 0) & accepted, count, drawn)

    small_key, large_key = jax.random.split(key)
    initial = small_key, -in_range.astype(rate.dtype)
    small = jax.lax.while_loop(lambda carry: (carry[1] < 0).any(), propose, initial)[1]
    z = jax.random.normal(large_key, rate.shape, rate.dtype)
    return jnp.where(in_range, small, jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6))


def _capped(field: Array) -> Array:
    """The log rate: the field, limited to `MAX_LOG_RATE`."""
    return jnp.where(field > MAX_LOG_RATE, MAX_LOG_RATE, field)


def log_poisson(log_rate: Array, x: Array) -> Array:
    """The Poisson log probability, log(rate^x exp(-rate) / x!), for real x.

    For large x the three terms nearly cancel, so they are combined analytically through Stirling's series.
    """
    is_large = x >= 10
    large = jnp.where(is_large, x, 10.0)
    small = jnp.where(is_large, 0.0, x)
    log_ratio = log_rate - jnp.log(large)
    stirling = 0.5 * jnp.log(large) + LOG_SQRT_2PI + (1 - (1 / large) ** 2 / 30) / (12 * large)
    merged = large * (log_ratio - jnp.expm1(log_ratio)) - stirling
    direct = small * log_rate - jnp.exp(log_rate) - gammaln(small + 1)
    return jnp.where(x < 0, -jnp.inf, jnp.where(is_large, merged, direct))
