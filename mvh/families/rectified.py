"""The mean of max(0, a normal draw), to five digits, with one exponential and no branch: training takes it often."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import erfcx

_STRETCH, _DEGREE, _FARTHEST = 0.3, 9, 40.0


def _divisor(t: np.ndarray) -> np.ndarray:
    """exp(-a^2 / 2) t^2 over the mean at a cut a = (1 / t - 1) / _STRETCH. It is smooth, and bounded as a grows."""
    a = (1 / t - 1) / _STRETCH
    return t**2 / (1 / math.sqrt(2 * math.pi) - 0.5 * a * erfcx(a / math.sqrt(2)))


_FIT = np.polynomial.Chebyshev.interpolate(_divisor, _DEGREE, (1 / (1 + _STRETCH * _FARTHEST), 1))
_POWERS = _FIT.convert(kind=np.polynomial.Polynomial).coef.tolist()


def rectified_mean(cut: Array) -> Array:
    """The mean of max(0, z - cut) for a standard normal z. That at -a is a more than that at a."""
    below = cut < 0
    a = jnp.minimum(jnp.where(below, -cut, cut), _FARTHEST)
    t, divisor = 1 / (1 + _STRETCH * a), _POWERS[-1]
    for coefficient in _POWERS[-2::-1]:
        divisor = divisor * t + coefficient
    return jnp.where(below, -cut, 0) + jnp.exp(-0.5 * a**2) * t**2 / divisor
