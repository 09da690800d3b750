"""What every family of units provides."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution

from mvh.families import derived
from mvh.families.distributions import FamilyDistribution
from mvh.families.natural import Natural
from mvh.families.support import Support

__all__ = ["MIN_SHARE", "MIN_VARIANCE", "Family", "Natural", "keep_nan", "positive_integer"]

MIN_SHARE = 1e-4
"""`match` keeps probabilities, rates and positive means at least this far from the edge of their range."""

MIN_VARIANCE = 1e-6
"""The least variance that `match` gives a continuous unit."""


@jax.tree_util.register_static
class Family(Support):
    """A block of units of one kind. It holds no parameters, is immutable and compares by value.

    A subclass sets `discrete`. If its units have finitely many values, it gives `n_values`, and `values` unless they
    are 0, 1, 2, ... Otherwise it defines `log_partition` and `sample`, and `bounds` if the default is wrong. It may
    define `log_base`. The rest is derived. A field of 0 (with a precision of 1) must give a distribution.

    A unit is one random variable: one element of the values, or one one-hot row for a categorical block. Every
    method accepts leading batch axes. "Per unit" results end in `unit_shape`, the others in `shape`.
    """

    quadratic: ClassVar[bool] = False
    """Whether x^2 is a sufficient statistic beside x."""

    _kinked: ClassVar[bool] = False
    """Whether each side of zero has a field and a precision of its own."""

    def __init__(self, n: int | Sequence[int]) -> None:
        super().__init__(n)
        if not isinstance(getattr(self, "discrete", None), bool):
            raise TypeError(f"{type(self).__name__} must set discrete = True or False in its class.")

    def log_base(self, x: Array) -> Array:
        """The log base measure, per unit."""
        return self.per_unit(jnp.zeros_like(x))

    def log_partition(self, natural: Natural) -> Array:
        """The log normaliser, per unit. It is NaN or infinite where the parameters give no distribution."""
        return jax.nn.logsumexp(self._logits(natural, "log_partition(self, natural)"), axis=-1)

    def sample(self, key: Array, natural: Natural) -> Array:
        """One draw, in the dtype of the field."""
        index = jax.random.categorical(key, jax.nn.log_softmax(self._logits(natural, "sample(self, key, natural)")))
        return keep_nan(jnp.asarray(self.values())[index], natural.field)

    def log_prob(self, natural: Natural, x: Array) -> Array:
        """The log density, per unit."""
        return self._log_weight(natural, x) - self.log_partition(natural)

    def mean(self, natural: Natural) -> Array:
        """The expected values."""
        return derived.slope(lambda field: self.log_partition(natural._replace(field=field)), natural.field)

    def variance(self, natural: Natural) -> Array:
        """The variance of each element."""
        return jnp.maximum(derived.slope(lambda field: self.mean(natural._replace(field=field)), natural.field), 0)

    def distribution(self, natural: Natural) -> Distribution:
        """The same law as a NumPyro distribution."""
        return FamilyDistribution(self, natural)

    def match(self, mean: Array, variance: Array) -> Natural:
        """Finite natural parameters with about this mean and, where the family has the freedom, this variance."""
        (low, high), precision = self.bounds, None
        if self.quadratic:
            free = getattr(self, "learn_variance", False)
            precision = jnp.ones_like(mean) / (jnp.maximum(variance, MIN_VARIANCE) if free else 1.0)
        margin = MIN_SHARE * min(high - low, 1)
        target = jnp.clip(mean, low + margin, high - margin)
        return Natural(derived.inverse(lambda field: self.mean(Natural(field, precision)), target), precision)

    # What the engine asks of a family. None of it is public.

    def _read(self, slope: Callable[[Array], Array]) -> Natural:
        """One example's natural parameters, from minus the gradient of an energy that has this family's form."""
        if not self.quadratic:  # The slope of a parabola halfway between two points is its mean slope between them.
            return Natural(slope(jnp.full(self.shape, 0.5 if self._midpoint is None else self._midpoint, float)))
        return Natural(*jax.jvp(slope, (jnp.zeros(self.shape),), (-jnp.ones(self.shape),)))

    def _given(self, natural: Natural, x: Array, free: Array | bool = True) -> Natural:
        """The law of the `free` units when the block stands at `x`. Independent units take no notice of that."""
        return natural

    def _proper(self, natural: Natural) -> Array:
        """For each element, whether these parameters define a distribution."""
        finite = jnp.isfinite(natural.field)
        if natural.precision is not None:
            return finite & jnp.isfinite(natural.precision) & (natural.precision > 0)
        return finite if self._bounded else finite & jnp.isfinite(self.log_partition(natural))

    def _sides(self, x: Array) -> Array:
        """One example's values, split along a new first axis if each side of zero has its own parameters."""
        return x

    def _named(self, natural: Natural) -> dict[str, Array]:
        """The parameters as exported code gives them."""
        return {"field": natural.field} | ({} if natural.precision is None else {"precision": natural.precision})

    def _log_gain(self, natural: Natural, anchor: Array) -> Array:
        """Per unit, what summing over all values adds to minus the energy at the `_anchor`."""
        exponent = natural.field if natural.precision is None else natural.field - 0.5 * natural.precision * anchor
        return self.log_partition(natural) - self.per_unit(exponent * anchor)

    def _log_weight(self, natural: Natural, x: Array) -> Array:
        exponent = natural.field * x
        if natural.precision is not None:
            exponent -= 0.5 * natural.precision * x**2
        return jnp.where(self._beyond(x), -jnp.inf, self.per_unit(exponent) + self.log_base(x))

    def _logits(self, natural: Natural, method: str) -> Array:
        """The log weight of each value, along a new last axis."""
        if self.n_values is None:
            raise NotImplementedError(f"{type(self).__name__} must define {method}, or list its values with n_values.")
        return self._log_weight(jax.tree.map(lambda a: a[..., None], natural), jnp.asarray(self.values(), float))


def positive_integer(value: Any, what: str) -> int:
    """A constructor's argument as an int, or a ValueError that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{what} must be a positive integer; got {value!r}.")
    return int(value)


def keep_nan(draw: Array, field: Array) -> Array:
    """A discrete draw in the dtype of its field, and NaN where that is: JAX's samplers would hide a diverged chain."""
    return jnp.where(jnp.isnan(field), jnp.nan, draw.astype(field.dtype))
