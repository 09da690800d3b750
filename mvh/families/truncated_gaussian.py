"""Non-negative real units."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints

from mvh.families import normal_tail
from mvh.families.base import MIN_MARGIN, MIN_VARIANCE, FamilyDistribution, Natural
from mvh.families.gaussian import QuadraticFamily


@jax.tree_util.register_static
class TruncatedGaussian(QuadraticFamily):
    """Gaussian units restricted to [0, inf): a rectified linear unit that has an energy.

    Args:
        n: the number of units, or their shape.
        learn_variance: whether the block's own `Unary` term learns a precision. Otherwise that stays at 1.
    """

    @property
    def bounds(self) -> tuple[float, float]:
        return 0, math.inf

    def _standardise(self, natural: Natural) -> tuple[Array, Array]:
        """The `cut` and `scale` for which x = scale (z - cut), where z is a standard normal above the cut."""
        if natural.precision is not None:
            # At zero precision a negative field still defines a distribution, the exponential.
            exponential = (natural.precision == 0) & (natural.field < 0)
            natural = natural._replace(precision=jnp.where(exponential, 1e-16, natural.precision))
        scale = jax.lax.rsqrt(self._precision(natural))
        return -natural.field * scale, scale

    def log_base(self, x: Array) -> Array:
        return jnp.where(x < 0, -jnp.inf, 0.0)

    def log_prob(self, natural: Natural, x: Array) -> Array:
        cut, scale = self._standardise(natural)
        return self.log_base(x) + normal_tail.log_density(cut, x / scale) - jnp.log(scale)

    def log_partition(self, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return normal_tail.log_normaliser(cut) + jnp.log(scale)

    def mean(self, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale * normal_tail.moments(cut)[0]

    def variance(self, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale**2 * normal_tail.moments(cut)[1]

    def sample(self, key: Array, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale * normal_tail.sample(key, cut)

    def distribution(self, natural: Natural) -> Distribution:
        return TruncatedNormal(self, natural)

    def match(self, mean: Array, variance: Array) -> Natural:
        """Moment matching. If the standard deviation exceeds the mean, which none can, only the mean is matched."""
        mean = jnp.maximum(mean, MIN_MARGIN)
        if not self.learn_variance:
            one = jnp.ones_like(mean)
            return Natural(_solve(lambda field: self.mean(Natural(field, one)), mean, -2 / MIN_MARGIN), one)

        def mean_over_std(location: Array) -> Array:
            standard_mean, standard_variance = normal_tail.moments(-location)
            return standard_mean / jnp.sqrt(standard_variance)

        location = _solve(mean_over_std, mean / jnp.sqrt(jnp.maximum(variance, MIN_VARIANCE)), -normal_tail.FAR)
        scale = mean / normal_tail.moments(-location)[0]
        return Natural(location / scale, scale**-2)


class TruncatedNormal(FamilyDistribution):
    """A normal restricted to [0, inf). NumPyro's own overflows when zero is 15 standard deviations above the mean."""

    support = constraints.nonnegative


def _solve(increasing: Callable[[Array], Array], target: Array, lowest: float) -> Array:
    """The x >= lowest at which an increasing f with f(x) >= x is nearest the target, by bisection on asinh(x)."""

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        below = increasing(jnp.sinh(middle)) < target
        return jnp.where(below, middle, low), jnp.where(below, high, middle)

    bracket = jnp.arcsinh(jnp.full_like(target, lowest)), jnp.arcsinh(target)
    return jnp.sinh(jax.lax.fori_loop(0, 32, bisect, bracket)[1])
