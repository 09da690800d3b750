"""The standard normal truncated to (cut, inf), to about five digits in float32 however large the cut is.

Results are in terms of the excess, z - cut, and every function is elementwise. Up to a cut of `FAR` they come from the
complementary error function. Beyond it the textbook formulas cancel, so Laplace's continued fraction is used. Each
branch is given an argument from its own range, so that the unused one can't put NaN in a gradient.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc, ndtri

from mvh.families.gaussian import LOG_SQRT_2PI

FAR = 3.0
"""The cut beyond which the continued fraction is used."""

_TERMS = 20
"""The depth of the continued fraction."""


def mass(cut: Array) -> Array:
    """The probability that a standard normal exceeds the cut."""
    return 0.5 * erfc(cut / math.sqrt(2))


def _branches(cut: Array) -> tuple[Array, Array, Array]:
    """Whether each cut is beyond `FAR`, and a safe argument for the near branch and for the far one."""
    is_far = cut > FAR
    return is_far, jnp.where(is_far, FAR, cut), jnp.where(is_far, cut, FAR)


def _continued_fraction(cut: Array) -> tuple[Array, Array]:
    """The mean excess, 1 / (cut + 2 / (cut + 3 / ...)), and the tail of that fraction, 2 / (cut + 3 / ...)."""
    rest = jnp.zeros_like(cut)
    for k in range(_TERMS, 1, -1):
        rest = k / (cut + rest)
    return 1 / (cut + rest), rest


def log_normaliser(cut: Array) -> Array:
    """The log of the integral of exp(-cut x - x^2 / 2) over positive x."""
    is_far, near, far = _branches(cut)
    far_value = -jnp.log(far + _continued_fraction(far)[0])
    return jnp.where(is_far, far_value, 0.5 * near**2 + LOG_SQRT_2PI + jnp.log(mass(near)))


def log_density(cut: Array, excess: Array) -> Array:
    """The log density of a non-negative excess."""
    is_far, near, far = _branches(cut)
    return jnp.where(
        is_far,
        jnp.log(far + _continued_fraction(far)[0]) - excess * (far + 0.5 * excess),
        -0.5 * (near + excess) ** 2 - LOG_SQRT_2PI - jnp.log(mass(near)),
    )


def moments(cut: Array) -> tuple[Array, Array]:
    """The mean and variance of the excess."""
    is_far, near, far = _branches(cut)
    hazard = jnp.exp(-0.5 * near**2 - LOG_SQRT_2PI) / mass(near)
    mean, rest = _continued_fraction(far)
    return jnp.where(is_far, mean, hazard - near), jnp.where(is_far, mean * (rest - mean), 1 - hazard * (hazard - near))


def sample(key: Array, cut: Array) -> Array:
    """A draw of the excess, by inverting its distribution function."""
    is_far, near, far = _branches(cut)
    uniform = jax.random.uniform(key, cut.shape, cut.dtype) + jnp.finfo(cut.dtype).eps / 2  # neither 0 nor 1
    near_draw = -ndtri(uniform * mass(near)) - near

    # In the far tail, find where the cumulative hazard equals an exponential draw. The first guess takes the hazard
    # to be linear with slope 1, and one Newton step corrects it.
    exponential = -jnp.log(uniform)
    hazard = far + _continued_fraction(far)[0]
    guess = 2 * exponential / (hazard * (1 + jnp.sqrt(1 + 2 * exponential / hazard / hazard)))
    hazard_at_guess = far + guess + _continued_fraction(far + guess)[0]
    far_draw = guess - (guess * (far + 0.5 * guess) + jnp.log(hazard_at_guess / hazard) - exponential) / hazard_at_guess
    return jnp.maximum(jnp.where(is_far, far_draw, near_draw), 0)
