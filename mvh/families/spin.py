"""Ising spins."""

import jax
import jax.numpy as jnp
from jax import Array

from mvh.families.base import MIN_MARGIN, Family, Natural
from mvh.families.bernoulli import Bernoulli


@jax.tree_util.register_static
class Spin(Family):
    """Units that are -1 or +1, with mean tanh(field).

    Args:
        n: the number of units, or their shape.
    """

    discrete = True

    @property
    def n_values(self) -> int:
        return 2

    def values(self) -> Array:
        return jnp.array([-1.0, 1.0])

    def log_prob(self, natural: Natural, x: Array) -> Array:
        return Bernoulli(self.shape).log_prob(Natural(2 * natural.field), (x + 1) / 2)

    def log_partition(self, natural: Natural) -> Array:
        return jnp.logaddexp(natural.field, -natural.field)

    def mean(self, natural: Natural) -> Array:
        return jnp.tanh(natural.field)

    def variance(self, natural: Natural) -> Array:
        return 4 * Bernoulli(self.shape).variance(Natural(2 * natural.field))

    def sample(self, key: Array, natural: Natural) -> Array:
        return 2 * Bernoulli(self.shape).sample(key, Natural(2 * natural.field)) - 1

    def match(self, mean: Array, variance: Array) -> Natural:
        return Natural(jnp.arctanh(jnp.clip(mean, 2 * MIN_MARGIN - 1, 1 - 2 * MIN_MARGIN)))
