"""Non-negative real units."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints

from mvh.families import normal_tail
from mvh.families.base import MIN_SHARE, MIN_VARIANCE, Natural
from mvh.families.distributions import FamilyDistribution
from mvh.families.gaussian import QuadraticFamily


@jax.tree_util.register_static
class TruncatedGaussian(QuadraticFamily):
    """`n` Gaussian units (a number or a shape) restricted to [0, inf): the ReLU unit that has an energy.

    With `learn_variance=False` the block's own precision stays at 1.
    """

    @property
    def bounds(self) -> tuple[float, float]:
        return 0, math.inf

    def _standardise(self, natural: Natural) -> tuple[Array, Array]:
        """Where zero lies in deviations from the untruncated mean, and that deviation."""
        if natural.precision is not None:  # With no curvature a negative field still gives a law: the exponential.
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
        """No truncated Gaussian has a deviation above its mean; asked for one, this matches the mean alone."""
        mean = jnp.maximum(mean, MIN_SHARE)
        if not self.learn_variance:
            one = jnp.ones_like(mean)
            return Natural(_solve(lambda field: self.mean(Natural(field, one)), mean, -2 / MIN_SHARE), one)

        def sharpness(location: Array) -> Array:
            excess, spread = normal_tail.moments(-location)
            return excess / jnp.sqrt(spread)

        location = _solve(sharpness, mean / jnp.sqrt(jnp.maximum(variance, MIN_VARIANCE)), -normal_tail.FAR)
        scale = mean / normal_tail.moments(-location)[0]
        return Natural(location / scale, scale**-2)


class TruncatedNormal(FamilyDistribution):
    """A normal on [0, inf). NumPyro's own is infinite 15 deviations out."""

    support = constraints.nonnegative


def _solve(increasing: Callable[[Array], Array], target: Array, lowest: float) -> Array:
    """The x >= lowest at which a function with f(x) >= x comes nearest the target, by bisection on asinh(x)."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        below = increasing(jnp.sinh(middle)) < target
        return jnp.where(below, middle, low), jnp.where(below, high, middle)

    bounds = jnp.arcsinh(jnp.full_like(target, lowest)), jnp.arcsinh(target)
    return jnp.sinh(jax.lax.fori_loop(0, 32, halve, bounds)[1])
