"""A family's law as a NumPyro distribution, for the families that NumPyro lacks."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from mvh.families.natural import Natural

if TYPE_CHECKING:
    from mvh.families.base import Family


class FamilyDistribution(Distribution):
    """Independent units with given natural parameters. Each unit is one event."""

    pytree_data_fields = ("natural",)
    pytree_aux_fields = ("family",)

    def __init__(self, family: "Family", natural: Natural, *, validate_args: bool | None = None) -> None:
        self.family = family
        self.natural = natural
        shape = natural.field.shape
        split = len(shape) - len(family.shape) + len(family.unit_shape)
        super().__init__(shape[:split], shape[split:], validate_args=validate_args)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        (low, high), listed = self.family.bounds, self.family._listed
        if self.family.discrete and listed is None:
            return constraints.integer_interval(low, high) if high < jnp.inf else constraints.integer_greater_than(low)
        if low > -jnp.inf:
            return constraints.interval(low, high) if high < jnp.inf else constraints.greater_than_eq(low)
        return constraints.less_than_eq(high) if high < jnp.inf else constraints.real

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        natural = jax.tree.map(lambda a: jnp.broadcast_to(a, self.shape(sample_shape)), self.natural)
        return self.family.sample(key, natural)

    @validate_sample
    def log_prob(self, value: Array) -> Array:
        return self.family.log_prob(self.natural, value)

    @property
    def mean(self) -> Array:
        return self.family.mean(self.natural)

    @property
    def variance(self) -> Array:
        return self.family.variance(self.natural)
