"""What every family of units provides."""

import abc
import dataclasses
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution


class Natural(NamedTuple):
    """Natural parameters of independent units: p(x) is proportional to base(x) exp(field x - precision x^2 / 2).

    Both have the shape of the values, after any batch axes. `precision` is None unless the family is `quadratic`.
    """

    field: Array
    precision: Array | None = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Family(abc.ABC):
    """A block of units of one kind. It holds no parameters, is immutable and compares by value.

    A unit is one random variable: one element of the values, or one one-hot row for a categorical block. Every
    method accepts leading batch axes. "Per unit" results end in `unit_shape`, the others in `shape`.
    """

    unit_shape: tuple[int, ...]

    discrete: ClassVar[bool]
    quadratic: ClassVar[bool] = False
    """Whether x^2 is a sufficient statistic beside x."""

    def __init__(self, n: int | Sequence[int]) -> None:
        try:
            shape = tuple(map(operator.index, n)) if isinstance(n, Sequence) else (operator.index(n),)
        except TypeError:
            shape = ()
        if not shape or min(shape) < 1:
            raise ValueError(f"{type(self).__name__} needs a positive number of units, or a shape of them; got {n!r}.")
        object.__setattr__(self, "unit_shape", shape)

    def __repr__(self) -> str:
        n = self.unit_shape[0] if len(self.unit_shape) == 1 else self.unit_shape
        return f"{type(self).__name__}({n}{''.join(f', {name}={value}' for name, value in self.options.items())})"

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "unit_shape"}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example's values."""
        return self.unit_shape

    @property
    def size(self) -> int:
        """The number of elements in one example's values."""
        return math.prod(self.shape)

    @property
    def n_values(self) -> int | None:
        """How many values one unit can take, or None if infinitely many."""
        return None

    def values(self) -> Array:
        """The values one unit can take, along the first axis."""
        if self.n_values is None:
            raise ValueError(f"A {type(self).__name__} unit has infinitely many values.")
        return jnp.arange(self.n_values, dtype=float)

    def per_element(self, per_unit: Array) -> Array:
        """Spread a per-unit array, such as a mask, over the elements of the values."""
        return per_unit

    def per_unit(self, per_element: Array) -> Array:
        """Sum an array over the elements of each unit."""
        return per_element

    def log_base(self, x: Array) -> Array:
        """The log base measure, per unit."""
        return self.per_unit(jnp.zeros_like(x))

    def log_prob(self, natural: Natural, x: Array) -> Array:
        """The log density, per unit."""
        exponent = natural.field * x
        if natural.precision is not None:
            exponent -= 0.5 * natural.precision * x**2
        return self.per_unit(exponent) + self.log_base(x) - self.log_partition(natural)

    @abc.abstractmethod
    def log_partition(self, natural: Natural) -> Array:
        """The log normaliser, per unit."""

    @abc.abstractmethod
    def mean(self, natural: Natural) -> Array:
        """The expected values."""

    @abc.abstractmethod
    def variance(self, natural: Natural) -> Array:
        """The variance of each element."""

    @abc.abstractmethod
    def sample(self, key: Array, natural: Natural) -> Array:
        """One draw, in the dtype of the field."""

    @abc.abstractmethod
    def distribution(self, natural: Natural) -> Distribution:
        """The same law as a NumPyro distribution."""

    @abc.abstractmethod
    def match(self, mean: Array, variance: Array) -> Natural:
        """Finite natural parameters with about this mean and, where the family has the freedom, this variance."""


MIN_SHARE = 1e-4
"""`match` keeps probabilities, rates and positive means at least this far from the edge of their range."""

MIN_VARIANCE = 1e-6
"""The least variance that `match` gives a continuous unit."""


def positive_integer(value: Any, what: str) -> int:
    """A constructor's argument as an int, or a ValueError that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{what} must be a positive integer; got {value!r}.")
    return int(value)


def keep_nan(draw: Array, field: Array) -> Array:
    """A discrete draw in the dtype of its field, and NaN where that is: JAX's samplers would hide a diverged chain."""
    return jnp.where(jnp.isnan(field), jnp.nan, draw.astype(field.dtype))
