"""Real-valued units."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, Normal

from mvh.families.base import MIN_VARIANCE, Family, Natural

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class QuadraticFamily(Family):
    """The base of continuous families whose natural parameters are a field and a precision."""

    learn_variance: bool

    discrete = False
    quadratic = True

    def __init__(self, n: int | Sequence[int], *, learn_variance: bool = True) -> None:
        super().__init__(n)
        object.__setattr__(self, "learn_variance", bool(learn_variance))

    def _precision(self, natural: Natural) -> Array:
        """The precision, with NaN where it is not positive and so defines no distribution."""
        if natural.precision is None:
            raise ValueError(f"{type(self).__name__} units need a precision beside their field.")
        return jnp.where(natural.precision > 0, natural.precision, jnp.nan)


@jax.tree_util.register_static
class Gaussian(QuadraticFamily):
    """Real units with mean field / precision and variance 1 / precision.

    Args:
        n: the number of units, or their shape.
        learn_variance: whether the block's own `Unary` term learns a precision. Otherwise that stays at 1.

    Examples:
        >>> natural = Natural(field=jnp.array([2.0]), precision=jnp.array([4.0]))
        >>> Gaussian(1).mean(natural).tolist(), Gaussian(1).variance(natural).tolist()
        ([0.5], [0.25])
    """

    def log_prob(self, natural: Natural, x: Array) -> Array:
        precision = self._precision(natural)
        return 0.5 * (jnp.log(precision) - precision * (x - self.mean(natural)) ** 2) - LOG_SQRT_2PI

    def log_partition(self, natural: Natural) -> Array:
        return 0.5 * (natural.field * self.mean(natural) - jnp.log(self._precision(natural))) + LOG_SQRT_2PI

    def mean(self, natural: Natural) -> Array:
        return natural.field / self._precision(natural)

    def variance(self, natural: Natural) -> Array:
        return jnp.ones_like(natural.field) / self._precision(natural)

    def sample(self, key: Array, natural: Natural) -> Array:
        mean = self.mean(natural)
        return mean + jax.random.normal(key, mean.shape, mean.dtype) * jax.lax.rsqrt(self._precision(natural))

    def distribution(self, natural: Natural) -> Distribution:
        return Normal(self.mean(natural), jnp.sqrt(self.variance(natural)))

    def match(self, mean: Array, variance: Array) -> Natural:
        precision = jnp.ones_like(mean) / (jnp.maximum(variance, MIN_VARIANCE) if self.learn_variance else 1.0)
        return Natural(mean * precision, precision)
