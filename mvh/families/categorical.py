"""Units that take one of several classes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints

from mvh.families.base import MIN_MARGIN, Family, FamilyDistribution, Natural, keep_nan, positive_integer


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Categorical(Family):
    """Units that each take one of several classes, as a one-hot row. The field holds the logits.

    Args:
        n: the number of units, or their shape.
        classes: the number of classes, which is the length of the values' last axis.

    Examples:
        >>> family = Categorical(2, classes=3)
        >>> family.unit_shape, family.shape
        ((2,), (2, 3))
    """

    classes: int

    discrete = True

    def __init__(self, n: int | Sequence[int], *, classes: int) -> None:
        super().__init__(n)
        object.__setattr__(self, "classes", positive_integer(classes, "Categorical's classes"))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.unit_shape, self.classes)

    @property
    def n_values(self) -> int:
        return self.classes

    def values(self) -> Array:
        return jnp.eye(self.classes)

    def per_element(self, per_unit: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(per_unit)[..., None], (*jnp.shape(per_unit), self.classes))

    def per_unit(self, per_element: Array) -> Array:
        return per_element.sum(-1)

    def log_prob(self, natural: Natural, x: Array) -> Array:
        return self.per_unit(x * jax.nn.log_softmax(natural.field))

    def log_partition(self, natural: Natural) -> Array:
        return jax.nn.logsumexp(natural.field, axis=-1)

    def mean(self, natural: Natural) -> Array:
        return jax.nn.softmax(natural.field)

    def variance(self, natural: Natural) -> Array:
        mean = self.mean(natural)
        return mean * (1 - mean)

    def sample(self, key: Array, natural: Natural) -> Array:
        logits = jax.nn.log_softmax(natural.field)  # One NaN in a unit's field makes all of its logits NaN.
        return keep_nan(jax.nn.one_hot(jax.random.categorical(key, logits), self.classes), logits)

    def distribution(self, natural: Natural) -> Distribution:
        return OneHotCategorical(self, natural)

    def match(self, mean: Array, variance: Array) -> Natural:
        return Natural(jnp.log(jnp.maximum(mean, MIN_MARGIN)))


class OneHotCategorical(FamilyDistribution):
    """A categorical distribution over one-hot rows."""

    support = constraints.multinomial(1)

    @property
    def logits(self) -> Array:
        return jax.nn.log_softmax(self.natural.field)

    @property
    def probs(self) -> Array:
        return self.mean
