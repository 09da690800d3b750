"""The noisy rectified linear unit of Nair and Hinton (2010).

The mean of max(0, a normal draw), to five digits, with one exponential and no branch: training takes it often.
"""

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

from mvh.families import truncated_gaussian as normal_tail
from mvh.families.base import FamilyDistribution, Natural
from mvh.families.truncated_gaussian import TruncatedGaussian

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


@jax.tree_util.register_static
class NoisyReLU(TruncatedGaussian):
    """`n` units (a number or a shape) drawn as max(0, field + N(0, 1)).

    This is a sampling rule with no energy of its own. Draws, means and variances follow the rule; `log_partition` and
    `log_prob`, and so every free energy and likelihood, are those of the `TruncatedGaussian` that it approximates.
    """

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
        on, off = normal_tail.mass(cut), normal_tail.mass(-cut)
        return on * (super().variance(natural) + off * super().mean(natural) ** 2)

    def sample(self, key: Array, natural: Natural) -> Array:
        cut, scale = self._standardise(natural)
        return scale * jnp.maximum(jax.random.normal(key, cut.shape, cut.dtype) - cut, 0)

    def distribution(self, natural: Natural) -> Distribution:
        return RectifiedNormal(self, natural)


class RectifiedNormal(FamilyDistribution):
    """max(0, a normal draw). `log_prob` is the log of a probability at zero, and of a density above it."""

    support = constraints.nonnegative
    family: NoisyReLU

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        cut, scale = self.family._standardise(self.natural)
        positive = norm.logpdf(value / scale + cut) - jnp.log(scale)
        return jnp.where(value < 0, -jnp.inf, jnp.where(value == 0, norm.logcdf(cut), positive))
