"""Binary units."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit
from numpyro.distributions import BernoulliLogits, Distribution

from mvh.families.base import MIN_MARGIN, Family, Natural, keep_nan


@jax.tree_util.register_static
class Bernoulli(Family):
    """Units that are 0 or 1. The field is the log-odds of 1.

    Args:
        n: the number of units, or their shape.

    Examples:
        >>> Bernoulli(2).mean(Natural(jnp.zeros(2))).tolist()
        [0.5, 0.5]
    """

    discrete = True

    @property
    def n_values(self) -> int:
        return 2

    def log_prob(self, natural: Natural, x: Array) -> Array:
        return x * jax.nn.log_sigmoid(natural.field) + (1 - x) * jax.nn.log_sigmoid(-natural.field)

    def log_partition(self, natural: Natural) -> Array:
        return jax.nn.softplus(natural.field)

    def mean(self, natural: Natural) -> Array:
        return jax.nn.sigmoid(natural.field)

    def variance(self, natural: Natural) -> Array:
        return jax.nn.sigmoid(natural.field) * jax.nn.sigmoid(-natural.field)

    def sample(self, key: Array, natural: Natural) -> Array:
        mean = self.mean(natural)
        return keep_nan(jax.random.uniform(key, mean.shape, mean.dtype) < mean, mean)

    def distribution(self, natural: Natural) -> Distribution:
        return BernoulliLogits(natural.field)

    def match(self, mean: Array, variance: Array) -> Natural:
        return Natural(logit(jnp.clip(mean, MIN_MARGIN, 1 - MIN_MARGIN)))
