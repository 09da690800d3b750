"""The noisy rectified linear unit of Nair and Hinton (2010)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from mvh.families import normal_tail
from mvh.families.base import Natural
from mvh.families.distributions import FamilyDistribution
from mvh.families.rectified import rectified_mean
from mvh.families.truncated_gaussian import TruncatedGaussian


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
