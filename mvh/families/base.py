"""The base class of unit types: exponential families over a block of units.

A subclass states its support and, if that is infinite, its log-partition function and sampler. This module derives the
density, the moments, moment matching and a NumPyro distribution from those, and enumerates finite blocks.
"""

import copy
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

MIN_MARGIN = 1e-4
"""`Family.match` keeps probabilities, rates and positive means at least this far from the edge of their range."""

MIN_VARIANCE = 1e-6
"""The least variance that `Family.match` gives a continuous unit."""

_LARGEST_FIELD = 1e6
"""The default `Family.match` searches for a field of at most this magnitude."""

_NEARLY_ZERO = 1e-30


class Natural(NamedTuple):
    """Natural parameters of independent units: p(x) is proportional to base(x) exp(field x - precision x^2 / 2).

    Attributes:
        field: the coefficient of x, `(*batch, *family.shape)`.
        precision: the coefficient of -x^2 / 2, in the same shape. It is None unless the family is `quadratic`.
    """

    field: Array
    precision: Array | None = None


class _Extended(NamedTuple):
    """A `Natural` with further parameters. It is a type of its own so that `Natural` still unpacks as a pair."""

    field: Array
    precision: Array | None
    extra: Any


def extended(natural: Natural, extra: Any) -> Natural:
    """Attach further parameters: a pytree of arrays in the field's shape, read only by the family that made them."""
    return cast(Natural, _Extended(natural.field, natural.precision, extra))


def extra_of(natural: Natural) -> Any:
    """The further parameters that `extended` attached, or None."""
    return getattr(natural, "extra", None)


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class _Shaped:
    """Makes `unit_shape` a field of every family that is a frozen dataclass, so that its `==` compares shapes.

    `Family` can't declare the field itself, because a frozen dataclass may not define `__setattr__`.
    """

    unit_shape: tuple[int, ...]


@jax.tree_util.register_static
class Family(_Shaped):
    """A block of units of one exponential family. It holds no parameters, is immutable and compares by value.

    A subclass sets `discrete`. If its units have finitely many values, it gives `n_values`, and `values` unless they
    are 0, 1, 2, ... Otherwise it defines `log_partition` and `sample`, and `bounds` if the default is wrong. It may
    define `log_base`. The rest is derived. A field of 0 (with a precision of 1) must give a distribution.

    Each attribute can be set once. Those without a leading underscore are the family's `options`. They must be
    hashable, because compiled code is cached on the family.

    A unit is one random variable: one element of the values, or one one-hot row for a categorical block. Every
    method accepts leading batch axes. Results "per unit" end in `unit_shape`, and the others in `shape`.

    Args:
        n: the number of units, or their shape.

    Examples:
        >>> class Die(Family):
        ...     discrete = True
        ...     n_values = 6
        >>> round(float(Die(1).mean(Natural(jnp.zeros(1)))[0]), 3)
        2.5
    """

    # Capabilities, from which the engine chooses its algorithms. They are plain class attributes, not properties, so
    # that a subclass may still set an attribute of the same name on its instances.

    discrete: ClassVar[bool]
    """Whether the support is countable. Every subclass must set it."""

    quadratic: ClassVar[bool] = False
    """Whether x^2 is a sufficient statistic beside x, so that the natural parameters include a precision."""

    has_energy: ClassVar[bool] = True
    """Whether `sample`, `mean` and `variance` belong to the distribution that `log_prob` and `log_partition` define.

    It is False for a heuristic sampling rule, such as `NoisyReLU`. Gibbs sampling of such units doesn't leave the
    energy's distribution invariant, so the methods and checks that rely on that pass them over.
    """

    has_fixed_total: ClassVar[bool] = False
    """Whether the block is conditioned on the sum of its values, as a `Multinomial` is.

    No update changes that sum, so the units are not independent of each other.
    """

    is_piecewise_quadratic: ClassVar[bool] = False
    """Whether each side of zero has a field and a precision of its own, as for a `DoubleReLU`."""

    field_bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The open interval of the fields that give a distribution, for any options. It must contain 0.

    Initialisation and training keep inside it the field that `Unary` and `Coupling` terms give the block.
    """

    learned_option: ClassVar[str | None] = None
    """The name of a positive option, such as a dispersion, that the block's `Unary` term learns for each unit.

    The methods must then work whether that attribute is a number or an array of shape `unit_shape`.
    """

    _is_learned: ClassVar[bool] = False
    """Whether this is a copy made by `_with_learned`."""

    _approximates: ClassVar[str] = "the distribution of its log_prob"
    """For a family without an energy, what `mvh.describe` says that its sampling rule approximates."""

    def __init__(self, n: int | Sequence[int]) -> None:
        try:
            shape = tuple(map(operator.index, n)) if isinstance(n, Sequence) else (operator.index(n),)
        except TypeError:
            shape = ()
        if not shape or min(shape) < 1:
            raise ValueError(f"{type(self).__name__} needs a positive number of units, or a shape of them; got {n!r}.")
        object.__setattr__(self, "unit_shape", shape)
        if not isinstance(getattr(self, "discrete", None), bool):
            raise TypeError(f"{type(self).__name__} must set discrete = True or False in its class.")
        if not self.field_bounds[0] < 0 < self.field_bounds[1]:
            raise ValueError(
                f"{type(self).__name__}.field_bounds must have 0 strictly inside; got {self.field_bounds!r}. Shift the"
                " field by putting a term in log_base, as -x for an exponential."
            )

    # Immutability, and comparison by value.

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
        if not isinstance(other, Family) or type(other) is not type(self):
            return False
        if self._is_learned or other._is_learned:
            return self is other
        return (self.unit_shape, self.options) == (other.unit_shape, other.options)

    def __hash__(self) -> int:
        return id(self) if self._is_learned else hash((self.unit_shape, frozenset(self.options.items())))

    def __repr__(self) -> str:
        n = self.unit_shape[0] if len(self.unit_shape) == 1 else self.unit_shape
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"{type(self).__name__}({n}{options})"

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        return {name: value for name, value in vars(self).items() if name != "unit_shape" and name[0] != "_"}

    # Shape and support. The support is a finite list of values, the non-negative integers, or a real interval.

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
        """The values that one unit can take: `(n_values,)`, or `(n_values, classes)` for one-hot units."""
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
        values = self._custom_values
        return (0, self.n_values - 1) if values is None else (min(values), max(values))

    def per_element(self, per_unit: Array) -> Array:
        """Repeat a per-unit array, such as a mask, for each element: `(..., *unit_shape)` -> `(..., *shape)`."""
        return per_unit

    def per_unit(self, per_element: Array) -> Array:
        """Sum an array over the elements of each unit: `(..., *shape)` -> `(..., *unit_shape)`."""
        return per_element

    # The distribution.

    def log_base(self, x: Array) -> Array:
        """The log of the base (carrier) measure.

        Args:
            x: values, `(*batch, *shape)`.

        Returns:
            `(*batch, *unit_shape)`.
        """
        return self.per_unit(jnp.zeros_like(x))

    def log_partition(self, natural: Natural) -> Array:
        """The log normaliser of each unit.

        Args:
            natural: natural parameters, `(*batch, *shape)`.

        Returns:
            `(*batch, *unit_shape)`. It is NaN or infinite where the parameters define no distribution.
        """
        return jax.nn.logsumexp(self._logits(natural, "log_partition(self, natural)"), axis=-1)

    def sample(self, key: Array, natural: Natural) -> Array:
        """Draw every unit once.

        Args:
            key: a JAX random key.
            natural: natural parameters, `(*batch, *shape)`.

        Returns:
            `(*batch, *shape)`, in the dtype of the field. It is NaN where the field is NaN.
        """
        index = jax.random.categorical(key, jax.nn.log_softmax(self._logits(natural, "sample(self, key, natural)")))
        return keep_nan(jnp.asarray(self.values())[index], natural.field)

    def log_prob(self, natural: Natural, x: Array) -> Array:
        """The log density, or log probability, of each unit's value.

        Args:
            natural: natural parameters, `(*batch, *shape)`.
            x: values, which broadcast against them.

        Returns:
            `(*batch, *unit_shape)`.
        """
        return self._unnormalised_log_prob(natural, x) - self.log_partition(natural)

    def mean(self, natural: Natural) -> Array:
        """The mean of each element, `(*batch, *shape)`. By default it is the derivative of `log_partition`."""
        return _derivative(lambda field: self.log_partition(natural._replace(field=field)), natural.field)

    def variance(self, natural: Natural) -> Array:
        """The variance of each element, `(*batch, *shape)`. By default it is the derivative of `mean`."""
        return jnp.maximum(_derivative(lambda field: self.mean(natural._replace(field=field)), natural.field), 0)

    def distribution(self, natural: Natural) -> Distribution:
        """The distribution with these natural parameters, as a NumPyro object."""
        return FamilyDistribution(self, natural)

    def match(self, mean: Array, variance: Array) -> Natural:
        """Moment matching: find natural parameters for a mean and a variance.

        Args:
            mean: `(*batch, *shape)`. One on the edge of its range is moved slightly inside.
            variance: in the same shape. It is used only if the family has a free precision.

        Returns:
            Finite natural parameters, `(*batch, *shape)`.
        """
        precision = None
        if self.quadratic:
            learn_variance = getattr(self, "learn_variance", False)
            precision = jnp.ones_like(mean) / (jnp.maximum(variance, MIN_VARIANCE) if learn_variance else 1.0)
        low, high = self.bounds
        margin = MIN_MARGIN * min(high - low, 1)
        target = jnp.clip(mean, low + margin, high - margin)
        return Natural(_invert_mean(lambda field: self.mean(Natural(field, precision)), target), precision)

    # The learned option. None of it is public.

    def _initial_option(self) -> float:
        """The value of the `learned_option` that the constructor was given."""
        value = self.options.get(str(self.learned_option))
        if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise ValueError(
                f"{type(self).__name__}.learned_option must name an attribute that the constructor sets to a positive"
                f" number; {self.learned_option!r} is {value!r}."
            )
        if self.has_fixed_total or self.shape != self.unit_shape:
            raise ValueError(f"{type(self).__name__} can't have a learned_option: its units are not scalars.")
        return float(value)

    def _with_learned(self, value: Array) -> "Family":
        """A copy whose `learned_option` is this array, `unit_shape`. It equals only itself, since it may be traced."""
        learned = copy.copy(self)
        vars(learned).update({str(self.learned_option): value, "_is_learned": True})
        if not self.discrete and self.bounds[0] == 0:
            # Masked units hold 0, and draws underflow to it. A gradient such as that of x^k in k is not finite there.
            log_base = learned.log_base
            vars(learned)["log_base"] = lambda x: log_base(jnp.where(x == 0, _NEARLY_ZERO, x))
        return learned

    # Units of a generalised linear model, for a family that is not quadratic. None of it is public.

    def _from_predictor(self, predictor: Array) -> Natural:
        """The natural parameters at a linear predictor. By default that is the field."""
        return Natural(predictor)

    def _moments_at_predictor(self, predictor: Array) -> tuple[Array, Array]:
        """The mean and the variance at a linear predictor."""
        natural = self._from_predictor(predictor)
        return self.mean(natural), self.variance(natural)

    def _log_prob_at_predictor(self, predictor: Array, x: Array) -> Array:
        """`log_prob` at a linear predictor."""
        return self.log_prob(self._from_predictor(predictor), x)

    def _derivatives_at_predictor(self, predictor: Array, x: Array) -> tuple[Array, Array]:
        """The slope of the log probability of `x` in the predictor, and minus its curvature."""
        mean, variance = self._moments_at_predictor(predictor)
        return x - mean, variance

    # What the engine asks about the support. None of it is public.

    @property
    def _custom_values(self) -> tuple[float, ...] | None:
        """A scalar unit's values if the class overrides `values`, as spins do. None if it has the default support."""
        if self.n_values is None or self.shape != self.unit_shape or type(self).values is Family.values:
            return None
        return _concrete_values(self)

    @property
    def _is_bounded(self) -> bool:
        """Whether the block's support is bounded, so that no coupling can make its normaliser infinite."""
        return self.has_fixed_total or all(map(math.isfinite, self.bounds))

    @property
    def _has_field_bounds(self) -> bool:
        """Whether some fields give no distribution, by the family's own account."""
        return any(map(math.isfinite, self.field_bounds))

    @property
    def _binary_midpoint(self) -> float | None:
        """The midpoint of an element's values if it has only two, and else None. On two values, x^2 is linear in x."""
        return sum(self.bounds) / 2 if self.n_values == 2 or self.shape != self.unit_shape else None

    def _n_independent_units(self) -> int:
        """How many independent random variables the block has. A block with a fixed total counts as one."""
        return 1 if self.has_fixed_total else math.prod(self.unit_shape)

    def _declared_total(self) -> int | None:
        """The sum of the block's values, if the family itself states it."""
        return None

    def _default_total(self) -> int:
        """For a block with a fixed total, the total to use when no data gives one."""
        return self._declared_total() or self.size

    def _reference_state(self, x: Array | None = None) -> Array:
        """One example, `shape`, at which to evaluate the part of an energy that is constant in this block.

        Each unit has its first value, or 0. A block with a fixed total takes that of `x`.
        """
        return jnp.broadcast_to(jnp.asarray(self.values(), float)[0] if self.n_values else 0.0, self.shape)

    def _out_of_bounds(self, x: Array) -> Array:
        """Per unit, whether `x` lies outside `bounds`."""
        return self.per_unit((x < self.bounds[0]) | (x > self.bounds[1])) > 0

    def _round_to_support(self, x: Array) -> Array:
        """The values of a discrete family that are nearest to the means `x`, in the same shape."""
        if self.shape != self.unit_shape:
            return jax.nn.one_hot(x.argmax(-1), x.shape[-1])
        if self._custom_values is None:
            return jnp.round(x)
        values = jnp.asarray(self._custom_values, x.dtype)
        return values[jnp.abs(x[..., None] - values).argmin(-1)]

    def _split_at_zero(self, x: Array) -> Array:
        """One example's values. A piecewise quadratic family stacks their positive and negative parts on a new axis."""
        return x

    # What the engine asks about natural parameters. None of it is public.

    def _natural_from_gradient(self, gradient: Callable[[Array], Array]) -> Natural:
        """Read one example's natural parameters off an energy that has this family's form in the block.

        Args:
            gradient: minus the energy's gradient in the block, as a function `shape` -> `shape` of its values.
        """
        if self.quadratic:
            return Natural(*jax.jvp(gradient, (self._gradient_point(),), (-jnp.ones(self.shape),)))
        return Natural(gradient(self._gradient_point()))

    def _gradient_point(self) -> Array:
        """The block's values at which minus the energy's gradient is the field."""
        # The energy may be quadratic in a two-valued unit. A parabola's slope halfway between two points is that of the
        # chord through them, so the midpoint gives the right field.
        midpoint = 0.5 if self._binary_midpoint is None else self._binary_midpoint
        return jnp.full(self.shape, 0.0 if self.quadratic else midpoint, float)

    def _condition_on(self, natural: Natural, x: Array, free: Array | bool = True) -> Natural:
        """The parameters of the `free` units, given the block's current values `x`.

        Independent units don't depend on those, so only a family with a fixed total overrides this.
        """
        return natural

    def _is_proper(self, natural: Natural) -> Array:
        """For each element, whether these parameters define a distribution."""
        finite = jnp.isfinite(natural.field)
        if self._has_field_bounds:
            finite &= (self.field_bounds[0] < natural.field) & (natural.field < self.field_bounds[1])
        if natural.precision is not None:
            return finite & jnp.isfinite(natural.precision) & (natural.precision > 0)
        return finite if self._is_bounded else finite & jnp.isfinite(self.log_partition(natural))

    def _parameter_dict(self, natural: Natural) -> dict[str, Array]:
        """The natural parameters under the names that an exported function returns them by."""
        return {"field": natural.field} | ({} if natural.precision is None else {"precision": natural.precision})

    def _relative_log_partition(self, natural: Natural, reference: Array) -> Array:
        """Per unit, the log of the sum over x of `base(x) exp(energy(reference) - energy(x))`.

        Subtracting it from the energy at the reference state sums the block out.
        """
        slope = natural.field if natural.precision is None else natural.field - 0.5 * natural.precision * reference
        return self.log_partition(natural) - self.per_unit(slope * reference)

    def _unnormalised_log_prob(self, natural: Natural, x: Array) -> Array:
        """Per unit, `field x - precision x^2 / 2 + log_base(x)`, and minus infinity outside the bounds."""
        exponent = natural.field * x
        if natural.precision is not None:
            exponent -= 0.5 * natural.precision * x**2
        return jnp.where(self._out_of_bounds(x), -jnp.inf, self.per_unit(exponent) + self.log_base(x))

    def _logits(self, natural: Natural, method: str) -> Array:
        """The unnormalised log probability of each value, on a new last axis. `method` names the caller in errors."""
        if self.n_values is None:
            raise NotImplementedError(f"{type(self).__name__} must define {method}, or list its values with n_values.")
        natural = jax.tree.map(lambda a: a[..., None], natural)
        return self._unnormalised_log_prob(natural, jnp.asarray(self.values(), float))


class FamilyDistribution(Distribution):
    """A family's independent units at given natural parameters, as a NumPyro distribution. Each unit is one event.

    It serves the families for which NumPyro has no class, or no accurate one.
    """

    pytree_data_fields = ("natural",)
    pytree_aux_fields = ("family",)

    def __init__(self, family: Family, natural: Natural, *, validate_args: bool | None = None) -> None:
        self.family = family
        self.natural = natural
        shape = natural.field.shape
        n_batch_axes = len(shape) - len(family.shape) + len(family.unit_shape)
        super().__init__(shape[:n_batch_axes], shape[n_batch_axes:], validate_args=validate_args)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        low, high = self.family.bounds
        if self.family.discrete and self.family._custom_values is None:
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


def outside(family: Family, x: np.ndarray) -> np.ndarray:
    """Which entries of the data `x` are outside the support of a family of scalar units.

    Missing values (NaN) are accepted, and so are fractions where the family is one of unbounded counts.
    """
    low, high = family.bounds
    if family._custom_values is not None:
        return ~np.isin(x.astype(np.float32), np.array(family._custom_values, np.float32)) & ~np.isnan(x)
    return (x < low) | (x > high) | (np.abs(x - x.round()) > 0 if family.n_values else False)


def describe_support(family: Family) -> str:
    """The values that `outside` accepts, as a phrase to follow "the family takes" in an error message."""
    low, high = family.bounds
    if family._custom_values is not None or family.n_values == 2:
        *most, last = (f"{value:g}" for value in family._custom_values or (low, high))
        return f"{', '.join(most)} or {last}" if most else last
    if family.n_values:
        return f"whole numbers from 0 to {high}"
    return "no negative values" if (low, high) == (0, math.inf) else f"values from {low:g} to {high:g}"


def n_states(family: Family) -> int | None:
    """How many joint states the whole block has, or None if infinitely many."""
    return None if family.n_values is None else family.n_values ** math.prod(family.unit_shape)


def states(family: Family, index: Array) -> Array:
    """Enumerate joint states of a finite block, in the order of `itertools.product`.

    Args:
        family: a block with at most 2**31 states.
        index: `(n,)` integers below `n_states(family)`.

    Returns:
        The states with those numbers, `(n, *family.shape)`.
    """
    total = n_states(family)
    if total is None or family.n_values is None or total > 2**31:
        raise ValueError(f"{family!r} has too many states to list.")
    place_values = family.n_values ** np.arange(math.prod(family.unit_shape))[::-1]
    digits = jnp.asarray(index)[:, None] // place_values % family.n_values
    return family.values()[digits].reshape(len(digits), *family.shape)


def positive_integer(value: object, what: str) -> int:
    """An argument as an int. Raises a ValueError that calls it `what` unless it is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{what} must be a positive integer; got {value!r}.")
    return int(value)


def keep_nan(draw: Array, field: Array) -> Array:
    """A discrete draw in the dtype of its field, and NaN where the field is NaN.

    JAX's discrete samplers return an ordinary value there, which would hide a diverged chain.
    """
    return jnp.where(jnp.isnan(field), jnp.nan, draw.astype(field.dtype))


@functools.lru_cache(maxsize=256)
def _concrete_values(family: Family) -> tuple[float, ...]:
    """`family.values()` as Python floats, even while tracing."""
    with jax.ensure_compile_time_eval():
        values = np.asarray(family.values(), float)
    if values.shape != (family.n_values,):
        raise ValueError(f"{family!r} has n_values = {family.n_values}, but its values() have shape {values.shape}.")
    return tuple(values.tolist())


def _derivative(function: Callable[[Array], Array], field: Array) -> Array:
    """The derivative of an elementwise function of the field. It is NaN where the function is not finite."""
    value, tangent = jax.jvp(function, (field,), (jnp.ones_like(field),))
    return jnp.where(jnp.isfinite(value), tangent, jnp.nan)


def _invert_mean(mean: Callable[[Array], Array], target: Array) -> Array:
    """Solve `mean(field) = target` elementwise, by bisection on asinh(field). The result is differentiable.

    The mean is increasing. It may be NaN outside its domain, which is an interval that contains 0.
    """

    def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        value = mean(jnp.sinh(middle))
        below = jnp.where(jnp.isnan(value), middle < 0, value < target)
        return jnp.where(below, middle, low), jnp.where(below, high, middle)

    edge = jnp.full_like(target, jnp.arcsinh(_LARGEST_FIELD))
    bracket = jax.lax.stop_gradient(jax.lax.fori_loop(0, 40, bisect, (-edge, edge)))
    low, high = jnp.sinh(jnp.stack(bracket))
    field = jnp.where(high > 0, low, high)  # The end nearer 0 is sure to be inside the domain.
    # A Newton step of length zero gives the result its implicit derivative.
    residual = target - mean(field)
    slope = jax.lax.stop_gradient(jnp.fmax(_derivative(mean, field), 1e-12))
    return field + (residual - jax.lax.stop_gradient(residual)) / slope
