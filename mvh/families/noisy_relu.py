"""The noisy rectified linear unit of Nair and Hinton (2010)."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample
from scipy.special import erfcx

from mvh.families import normal_tail
from mvh.families.base import FamilyDistribution, Natural
from mvh.families.truncated_gaussian import TruncatedGaussian


@jax.tree_util.register_static
class NoisyReLU(TruncatedGaussian):
    """Units that are drawn as max(0, field + N(0, 1)).

    This is a sampling rule with no energy of its own, so `has_energy` is False. Draws, means and variances follow the
    rule. `log_partition` and `log_prob`, and so every free energy and likelihood, are those of the `TruncatedGaussian`
    that it approximates.

    Args:
        n: the number of units, or their shape.
    """

    has_energy = False
    _approximates = "TruncatedGaussian"

    def __init__(self, n: int | Sequence[int]) -> None:
        super().__init__(n, learn_variance=False)

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def mean(self, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale * rectified_mean(cut)

    def variance(self, natural: Natural) -> Array:
        cut, _ = self._standardise(natural)
        p_positive = normal_tail.mass(cut)
        p_zero = normal_tail.mass(-cut)
        return p_positive * (super().variance(natural) + p_zero * super().mean(natural) ** 2)

    def sample(self, key: Array, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale * jnp.maximum(jax.random.normal(key, cut.shape, cut.dtype) - cut, 0)

    def distribution(self, natural: Natural) -> Distribution:
        return RectifiedNormal(self, natural)


class RectifiedNormal(FamilyDistribution):
    """The distribution of max(0, a normal draw). `log_prob` is a log probability at 0, and a log density above it."""

    support = constraints.nonnegative
    family: NoisyReLU

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        cut, scale = self.family._standardise(self.natural)
        positive = norm.logpdf(value / scale + cut) - jnp.log(scale)
        return jnp.where(value < 0, -jnp.inf, jnp.where(value == 0, norm.logcdf(cut), positive))


# `rectified_mean` uses a polynomial of degree _DEGREE in t = 1 / (1 + _STRETCH |cut|), for |cut| up to _FARTHEST.
_STRETCH = 0.3
_DEGREE = 9
_FARTHEST = 40.0


def _divisor(t: np.ndarray) -> np.ndarray:
    """The function that the polynomial approximates: exp(-a^2 / 2) t^2 / rectified_mean(a), for a cut a >= 0.

    It is smooth in t = 1 / (1 + _STRETCH a), and stays bounded as a grows.
    """
    a = (1 / t - 1) / _STRETCH
    return t**2 / (1 / math.sqrt(2 * math.pi) - 0.5 * a * erfcx(a / math.sqrt(2)))


_FIT = np.polynomial.Chebyshev.interpolate(_divisor, _DEGREE, (1 / (1 + _STRETCH * _FARTHEST), 1))
_COEFFICIENTS = _FIT.convert(kind=np.polynomial.Polynomial).coef.tolist()


def rectified_mean(cut: Array) -> Array:
    """The mean of max(0, z - cut) for a standard normal z, to five digits.

    Training evaluates it often, so it takes one exponential and no branch. Negative cuts use the identity
    `rectified_mean(-a) = a + rectified_mean(a)`.
    """
    below = cut < 0
    a = jnp.minimum(jnp.where(below, -cut, cut), _FARTHEST)
    t = 1 / (1 + _STRETCH * a)
    divisor = _COEFFICIENTS[-1]
    for coefficient in _COEFFICIENTS[-2::-1]:
        divisor = divisor * t + coefficient
    return jnp.where(below, -cut, 0) + jnp.exp(-0.5 * a**2) * t**2 / divisor
