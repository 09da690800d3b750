"""Non-negative real units.

A standard normal beyond a cut, to about five digits in float32 however far out the cut lies.

Everything is in terms of the excess, the distance beyond the cut. Up to `FAR` the complementary error function serves.
Beyond it the textbook formulas cancel, and Laplace's continued fraction takes over. Each branch gets an argument from
its own range, so that the unused one cannot put NaN in a gradient.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc, ndtri
from numpyro.distributions import Distribution, constraints

from mvh.families.base import MIN_SHARE, MIN_VARIANCE, FamilyDistribution, Natural
from mvh.families.gaussian import LOG_SQRT_2PI, QuadraticFamily

FAR = 3.0
TERMS = 20


def mass(cut: Array) -> Array:
    """The probability beyond the cut."""
    return 0.5 * erfc(cut / math.sqrt(2))


def _branches(cut: Array) -> tuple[Array, Array, Array]:
    is_far = cut > FAR
    return is_far, jnp.where(is_far, FAR, cut), jnp.where(is_far, cut, FAR)


def _fraction(cut: Array) -> tuple[Array, Array]:
    """The mean excess, 1 / (cut + 2 / (cut + 3 / ...)), and the fraction's remainder from the 2 on."""
    rest = jnp.zeros_like(cut)
    for k in range(TERMS, 1, -1):
        rest = k / (cut + rest)
    return 1 / (cut + rest), rest


def log_normaliser(cut: Array) -> Array:
    """The log of the integral of exp(-cut x - x^2 / 2) over positive x."""
    is_far, near, far = _branches(cut)
    return jnp.where(is_far, -jnp.log(far + _fraction(far)[0]), 0.5 * near**2 + LOG_SQRT_2PI + jnp.log(mass(near)))


def log_density(cut: Array, excess: Array) -> Array:
    """The log density of a non-negative excess."""
    is_far, near, far = _branches(cut)
    return jnp.where(
        is_far,
        jnp.log(far + _fraction(far)[0]) - excess * (far + 0.5 * excess),
        -0.5 * (near + excess) ** 2 - LOG_SQRT_2PI - jnp.log(mass(near)),
    )


def moments(cut: Array) -> tuple[Array, Array]:
    """The mean and variance of the excess."""
    is_far, near, far = _branches(cut)
    hazard = jnp.exp(-0.5 * near**2 - LOG_SQRT_2PI) / mass(near)
    mean, rest = _fraction(far)
    return jnp.where(is_far, mean, hazard - near), jnp.where(is_far, mean * (rest - mean), 1 - hazard * (hazard - near))


def sample(key: Array, cut: Array) -> Array:
    """A draw of the excess, by inverting its distribution function."""
    is_far, near, far = _branches(cut)
    uniform = jax.random.uniform(key, cut.shape, cut.dtype) + jnp.finfo(cut.dtype).eps / 2  # neither 0 nor 1
    near_draw = -ndtri(uniform * mass(near)) - near

    # Far out, solve cumulative hazard = exponential draw: first with a hazard of slope 1, then by one Newton step.
    exponential = -jnp.log(uniform)
    hazard = far + _fraction(far)[0]
    guess = 2 * exponential / (hazard * (1 + jnp.sqrt(1 + 2 * exponential / hazard / hazard)))
    later = far + guess + _fraction(far + guess)[0]
    far_draw = guess - (guess * (far + 0.5 * guess) + jnp.log(later / hazard) - exponential) / later
    return jnp.maximum(jnp.where(is_far, far_draw, near_draw), 0)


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
        return self.log_base(x) + log_density(cut, x / scale) - jnp.log(scale)

    def log_partition(self, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return log_normaliser(cut) + jnp.log(scale)

    def mean(self, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale * moments(cut)[0]

    def variance(self, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale**2 * moments(cut)[1]

    def sample(self, key: Array, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale * sample(key, cut)

    def distribution(self, natural: Natural) -> Distribution:
        return TruncatedNormal(self, natural)

    def match(self, mean: Array, variance: Array) -> Natural:
        """No truncated Gaussian has a deviation above its mean; asked for one, this matches the mean alone."""
        mean = jnp.maximum(mean, MIN_SHARE)
        if not self.learn_variance:
            one = jnp.ones_like(mean)
            return Natural(_solve(lambda field: self.mean(Natural(field, one)), mean, -2 / MIN_SHARE), one)

        def sharpness(location: Array) -> Array:
            excess, spread = moments(-location)
            return excess / jnp.sqrt(spread)

        location = _solve(sharpness, mean / jnp.sqrt(jnp.maximum(variance, MIN_VARIANCE)), -FAR)
        scale = mean / moments(-location)[0]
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
