"""What every family of units provides.

The parameters of a block's conditional distribution.

A family as a value: a shape and some options, which compiled code can be keyed on.

The values that a family's units can take.

What follows from a family's log-partition or its list of values, for families that don't say it themselves.

A family's law as a NumPyro distribution, for the families that NumPyro lacks.

Listing every state of a finite block.
"""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample


class Natural(NamedTuple):
    """Natural parameters of independent units: p(x) is proportional to base(x) exp(field x - precision x^2 / 2).

    Both have the shape of the values, after any batch axes. `precision` is None unless the family is `quadratic`.
    """

    field: Array
    precision: Array | None = None


class _Extended(NamedTuple):
    field: Array
    precision: Array | None
    extra: Any


def extended(natural: Natural, extra: Any) -> Natural:
    """These parameters and some more arrays of their shape, which only the family that made them reads."""
    return cast(Natural, _Extended(natural.field, natural.precision, extra))


def extra_of(natural: Natural) -> Any:
    """What `extended` added, or None."""
    return getattr(natural, "extra", None)


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class _Shaped:
    unit_shape: tuple[int, ...]


class Value(_Shaped):
    """Each attribute can be set once. Those without a leading underscore, but for the shape, are the options."""

    def __init__(self, n: int | Sequence[int]) -> None:
        try:
            shape = tuple(map(operator.index, n)) if isinstance(n, Sequence) else (operator.index(n),)
        except TypeError:
            shape = ()
        if not shape or min(shape) < 1:
            raise ValueError(f"{type(self).__name__} needs a positive number of units, or a shape of them; got {n!r}.")
        object.__setattr__(self, "unit_shape", shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(f"A family is immutable, so {name!r} can't change. Make a new one.")
        try:
            hash(None if name.startswith("_") else value)
        except TypeError:
            raise TypeError(
                f"{type(self).__name__}.{name} must be a number, text or a tuple of them; got {type(value).__name__}."
            ) from None
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Value) and type(other) is type(self)
        return same_kind and (self.unit_shape, self.options) == (other.unit_shape, other.options)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.unit_shape, frozenset(self.options.items())))

    def __repr__(self) -> str:
        n = self.unit_shape[0] if len(self.unit_shape) == 1 else self.unit_shape
        return f"{type(self).__name__}({n}{''.join(f', {name}={value!r}' for name, value in self.options.items())})"

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        return {name: value for name, value in vars(self).items() if name != "unit_shape" and name[0] != "_"}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example's values."""
        return self.unit_shape

    @property
    def size(self) -> int:
        """The number of elements in one example's values."""
        return math.prod(self.shape)


class Support(Value):
    """A finite list of values, the whole numbers from 0 up, or an interval of the reals."""

    discrete: ClassVar[bool]

    _has_fixed_total: ClassVar[bool] = False
    """Whether the block's values have a total that is given, and that no update changes."""

    @property
    def n_values(self) -> int | None:
        """How many values one unit can take, or None if infinitely many."""
        return None

    def values(self) -> Array:
        """The values one unit can take, along the first axis."""
        if self.n_values is None:
            raise ValueError(f"A {type(self).__name__} unit has infinitely many values.")
        return jnp.arange(self.n_values, dtype=float)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value of an element."""
        if self.n_values is None:
            return 0 if self.discrete else -math.inf, math.inf
        if self.shape != self.unit_shape:
            return 0, 1
        listed = self._listed
        return (0, self.n_values - 1) if listed is None else (min(listed), max(listed))

    def per_element(self, per_unit: Array) -> Array:
        """Spread a per-unit array, such as a mask, over the elements of the values."""
        return per_unit

    def per_unit(self, per_element: Array) -> Array:
        """Sum an array over the elements of each unit."""
        return per_element

    @property
    def _listed(self) -> tuple[float, ...] | None:
        """A scalar unit's values, if they are finitely many and not just 0, 1, 2, ..."""
        usual = self.n_values is None or self.shape != self.unit_shape or type(self).values is Support.values
        return None if usual else _concrete_values(self)

    @property
    def _bounded(self) -> bool:
        """Whether no coupling can send the block to infinity."""
        return self._has_fixed_total or all(map(math.isfinite, self.bounds))

    @property
    def _midpoint(self) -> float | None:
        """The point between an element's values, if it has only two. Then x^2 is a linear function of x."""
        return sum(self.bounds) / 2 if self.n_values == 2 or self.shape != self.unit_shape else None

    def _anchor(self, x: Array | None = None) -> Array:
        """One example at which to take an energy's constant term: the first value, or zeros. It has `x`'s total."""
        return jnp.broadcast_to(jnp.asarray(self.values(), float)[0] if self.n_values else 0.0, self.shape)

    def _beyond(self, x: Array) -> Array:
        """Which units lie outside the bounds."""
        return self.per_unit((x < self.bounds[0]) | (x > self.bounds[1])) > 0

    def _nearest(self, x: Array) -> Array:
        """Discrete values near these means."""
        if self.shape != self.unit_shape:
            return jax.nn.one_hot(x.argmax(-1), x.shape[-1])
        if self._listed is None:
            return jnp.round(x)
        values = jnp.asarray(self._listed, x.dtype)
        return values[jnp.abs(x[..., None] - values).argmin(-1)]


@functools.lru_cache(maxsize=256)
def _concrete_values(family: Support) -> tuple[float, ...]:
    with jax.ensure_compile_time_eval():
        values = np.asarray(family.values(), float)
    if values.shape != (family.n_values,):
        raise ValueError(f"{family!r} has n_values = {family.n_values}, but its values() have shape {values.shape}.")
    return tuple(values.tolist())


def outside(family: Support, x: np.ndarray) -> np.ndarray:
    """Which of these data a family of scalar units refuses. Gaps pass, and unbounded counts may be fractions."""
    (low, high), listed = family.bounds, family._listed
    if listed is not None:
        return ~np.isin(x.astype(np.float32), np.array(listed, np.float32)) & ~np.isnan(x)
    return (x < low) | (x > high) | (np.abs(x - x.round()) > 0 if family.n_values else False)


def in_words(family: Support) -> str:
    """What `outside` lets through, to follow "the family takes"."""
    (low, high), listed = family.bounds, family._listed
    if listed is not None or family.n_values == 2:
        *most, last = (f"{value:g}" for value in listed or (low, high))
        return f"{', '.join(most)} or {last}" if most else last
    if family.n_values:
        return f"whole numbers from 0 to {high}"
    return "no negative values" if (low, high) == (0, math.inf) else f"values from {low:g} to {high:g}"


_LARGEST_FIELD = 1e6


def slope(function: Callable[[Array], Array], field: Array) -> Array:
    """The derivative of a function of each unit's own field. It is NaN where the function is not finite."""
    value, tangent = jax.jvp(function, (field,), (jnp.ones_like(field),))
    return jnp.where(jnp.isfinite(value), tangent, jnp.nan)


def inverse(increasing: Callable[[Array], Array], target: Array) -> Array:
    """The field at which a mean meets its target. The mean may be NaN outside an interval that holds 0."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        value = increasing(jnp.sinh(middle))
        below = jnp.where(jnp.isnan(value), middle < 0, value < target)
        return jnp.where(below, middle, low), jnp.where(below, high, middle)

    edge = jnp.full_like(target, jnp.arcsinh(_LARGEST_FIELD))
    low, high = jnp.sinh(jnp.stack(jax.lax.stop_gradient(jax.lax.fori_loop(0, 40, halve, (-edge, edge)))))
    field = jnp.where(high > 0, low, high)  # the end nearer 0, which is inside the interval
    # A Newton step of length zero, which gives the result its derivative.
    gap = target - increasing(field)
    spread = jax.lax.stop_gradient(jnp.fmax(slope(increasing, field), 1e-12))
    return field + (gap - jax.lax.stop_gradient(gap)) / spread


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

    _is_piecewise_quadratic: ClassVar[bool] = False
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
        return slope(lambda field: self.log_partition(natural._replace(field=field)), natural.field)

    def variance(self, natural: Natural) -> Array:
        """The variance of each element."""
        return jnp.maximum(slope(lambda field: self.mean(natural._replace(field=field)), natural.field), 0)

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
        return Natural(inverse(lambda field: self.mean(Natural(field, precision)), target), precision)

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


def n_states(family: Family) -> int | None:
    """How many states the whole block has, or None if infinitely many."""
    return None if family.n_values is None else family.n_values ** math.prod(family.unit_shape)


def states(family: Family, index: Array) -> Array:
    """The states with these numbers, (len(index), *shape), in the order of `itertools.product`."""
    total = n_states(family)
    if total is None or family.n_values is None or total > 2**31:
        raise ValueError(f"{family!r} has too many states to list.")
    places = family.n_values ** np.arange(math.prod(family.unit_shape))[::-1]
    digits = jnp.asarray(index)[:, None] // places % family.n_values
    return family.values()[digits].reshape(len(digits), *family.shape)
