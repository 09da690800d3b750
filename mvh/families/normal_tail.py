"""A standard normal beyond a cut, to about five digits in float32 however far out the cut lies.

Everything is in terms of the excess, the distance beyond the cut. Up to `FAR` the complementary error function serves.
Beyond it the textbook formulas cancel, and Laplace's continued fraction takes over. Each branch gets an argument from
its own range, so that the unused one cannot put NaN in a gradient.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc, ndtri

from mvh.families.gaussian import LOG_SQRT_2PI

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
