"""The terms that most energies are made of: a block's own energy, a coupling of two blocks, and bounded filters."""

import contextvars
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.scipy.linalg import solve_triangular

from mvh._compiling import quick_jit
from mvh.energies.base import Blocks, Energy, State, inputs_of
from mvh.families.base import Family, Natural
from mvh.families.ordinal import Ordinal

listener: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar("listener", default=None)
"""While it is set, `announce` calls it. Initialisation sets it to learn which blocks each term is applied to."""


@functools.partial(quick_jit, static_argnums=1)
def _normal(key: Array, shape: tuple[int, ...], scale: float = 1.0) -> Array:
    return scale * jax.random.normal(key, shape)


def announce(term: nnx.Module, *values: Array) -> None:
    """Say which values a term is applied to. A term calls this from `__call__`, so that its initialiser is used."""
    record = listener.get()
    if record is not None:
        record(term, *values)


class TermCall(NamedTuple):
    """One call of a term inside `Energy.energy`."""

    term: Any
    blocks: list[str | None]
    """For each argument, the block that it is, or None for any other value."""


def term_calls(energy: Energy) -> list[TermCall]:
    """The calls of the energy's own terms, found by tracing it once."""
    calls = []
    own = {id(node) for _, node in nnx.iter_graph(energy)}

    def trace(state: State) -> None:
        names = {id(x): name for name, x in state.items()}

        def record(term: nnx.Module, *values: Array) -> None:
            calls.append(TermCall(term, [names.get(id(x)) for x in values]))

        token = listener.set(record)
        try:
            energy.energy(state)
        finally:
            listener.reset(token)

    blocks = {**inputs_of(energy), **energy.blocks}
    jax.eval_shape(trace, {name: jax.ShapeDtypeStruct(f.shape, jnp.result_type(float)) for name, f in blocks.items()})
    return [call for call in calls if id(call.term) in own]


class Unary(nnx.Module):
    """A block's own energy: `-bias . x`, or `|x - bias|^2 / (2 variance)` less a constant for Gaussian kinds.

    The variance starts at 1, and stays there if the family has `learn_variance=False`. `DoubleReLU` units have a bias
    and a variance for each side of zero, along a first axis: above, then below.

    If the family has `field_bounds`, the parameter is a `free_bias`, which is mapped smoothly into them. If it has a
    `learned_option`, this term holds that for its block, and `learned` gives its values.

    Args:
        family: the block's units. The term is called on one example of shape `family.shape`, and gives a scalar.

    Examples:
        >>> import jax.numpy as jnp, mvh
        >>> float(mvh.Unary(mvh.Gaussian(2))(jnp.array([1.0, 3.0])))
        5.0
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        shape = (2, *family.shape) if family.is_piecewise_quadratic else family.shape
        if family._has_field_bounds:
            if family.quadratic:
                raise ValueError(f"{family!r} is quadratic, so every field is in range. Leave out its field_bounds.")
            self.free_bias = nnx.Param(jnp.zeros(shape))
        else:
            self.bias = nnx.Param(jnp.zeros(shape))
        if family.learned_option is not None:
            self.log_option = nnx.Param(jnp.full(family.unit_shape, math.log(family._initial_option()), float))
        if getattr(family, "learn_variance", False):
            self.log_variance = nnx.Param(jnp.zeros(shape))
            self.least_variance = nnx.Variable(jnp.zeros(shape))

    def __call__(self, x: Array) -> Array:
        _check_and_announce(self, (self.family,), x)
        if not self.family.quadratic:
            return -_inner(x, self._field())
        x = self.family._split_at_zero(x)
        precision = jnp.ones(self.bias.shape) / self._variance()
        return _inner(x * x, 0.5 * precision) - _inner(x, self.bias[...] * precision)

    @property
    def learned(self) -> Array | None:
        """Each unit's value of the family's `learned_option`, `family.unit_shape`. None if it has no such option."""
        return None if self.family.learned_option is None else jnp.exp(self.log_option[...])

    def _learned_family(self) -> Family:
        learned = self.learned
        return self.family if learned is None else self.family._with_learned(learned)

    def _field(self) -> Array:
        """The field that this term gives units that are not quadratic."""
        if not self.family._has_field_bounds:
            return self.bias[...]
        return _into_bounds(self.free_bias[...], *self.family.field_bounds)

    def _variance(self) -> Array | float:
        return jnp.exp(self.log_variance[...]) + self.least_variance[...] if hasattr(self, "log_variance") else 1.0

    def _standardise(self, x: Array) -> Array:
        """`x` less its mean under this term alone. For Gaussian kinds, the term is half the squared length of it."""
        if not self.family.quadratic:
            return x - self._learned_family().mean(Natural(self._field()))
        if self.family.is_piecewise_quadratic:  # Both sides have at least the curvature of the wider one.
            return (x - self.bias[...].mean(0)) * jnp.broadcast_to(self._variance(), self.bias.shape).max(0) ** -0.5
        return (x - self.bias[...]) * self._variance() ** -0.5

    def _start(self, natural: Natural) -> None:
        """Set the parameters so that this term alone gives the block these natural parameters."""
        if self.family._has_field_bounds:
            self.free_bias[...] = _from_bounds(natural.field, *self.family.field_bounds)
            return
        natural = jax.tree.map(lambda x: jnp.stack([x, x]), natural) if self.family.is_piecewise_quadratic else natural
        self.bias[...] = natural.field if natural.precision is None else natural.field / natural.precision
        if natural.precision is not None and hasattr(self, "log_variance"):
            # Without a floor, a column that the hidden units can copy has unbounded likelihood.
            self.least_variance[...] = 0.01 / natural.precision
            self.log_variance[...] = jnp.log(0.99 / natural.precision)


class Coupling(nnx.Module):
    """`-x' weight y` between two blocks, with a weight of shape `(first.size, second.size)`.

    Each block is first centred on a fixed offset. Offsets are zero until an estimator initialises the energy.
    They leave the family of distributions as it is, and make it much easier to train.

    An `Ordinal` block enters by the score of each unit's level, so the weight has one row or column for each unit.
    A `Multinomial` block is centred at its own total, and gives the other block a bias for each of its tokens.
    A block whose family has `field_bounds` is also multiplied by a fixed scale, which an estimator sets to one over
    its standard deviation: the room that such a field has shrinks as the block's values grow.

    Args:
        first: the family of x.
        second: the family of y. The term is called as `term(x, y)` on one example, and gives a scalar.
        rngs: for the initial weights.
        scale: their standard deviation.
    """

    def __init__(self, first: Family, second: Family, *, rngs: nnx.Rngs, scale: float = 0.01) -> None:
        self.first = first
        self.second = second
        self.weight = nnx.Param(_normal(rngs.params(), (_width(first), _width(second)), scale))
        self.first_offset = nnx.Variable(jnp.zeros(first.shape))
        self.second_offset = nnx.Variable(jnp.zeros(second.shape))
        if first._has_field_bounds:
            self.first_scale = nnx.Variable(jnp.ones(first.shape))
        if second._has_field_bounds:
            self.second_scale = nnx.Variable(jnp.ones(second.shape))
        if first.has_fixed_total:
            self.first_token_bias = nnx.Param(jnp.zeros(_width(second)))
        if second.has_fixed_total:
            self.second_token_bias = nnx.Param(jnp.zeros(_width(first)))

    def __call__(self, x: Array, y: Array) -> Array:
        _check_and_announce(self, (self.first, self.second), x, y)
        left = _centred(self.first, x, self.first_offset[...])
        right = _centred(self.second, y, self.second_offset[...])
        if self.first._has_field_bounds:
            left *= self.first_scale[...].ravel()
        if self.second._has_field_bounds:
            right *= self.second_scale[...].ravel()
        total = -(left @ self.weight[...] @ right)
        if self.first.has_fixed_total:
            total -= x.sum() * (self.first_token_bias[...] @ right)
        if self.second.has_fixed_total:
            total -= y.sum() * (self.second_token_bias[...] @ left)
        return total


def _into_bounds(free: Array, low: float, high: float) -> Array:
    """An increasing map of the real line onto an interval, which keeps 0. It nears a finite end exponentially."""
    if math.isinf(low):
        return -high * jnp.expm1(-free)
    if math.isinf(high):
        return -low * jnp.expm1(free)
    return low + (high - low) * jax.nn.sigmoid(free + math.log(-low / high))


def _from_bounds(field: Array, low: float, high: float) -> Array:
    """The inverse of `_into_bounds`."""
    return jnp.log(jnp.maximum(1 - field / low, 1e-6)) - jnp.log(jnp.maximum(1 - field / high, 1e-6))


def _inner(x: Array, y: Array) -> Array:
    """The inner product. On a CPU, a matrix product is much faster than a sum."""
    return jnp.dot(x.ravel(), y.ravel(), precision="highest")


def _width(family: Family) -> int:
    """The length of the vector by which a block enters a `Coupling`."""
    return math.prod(family.unit_shape) if isinstance(family, Ordinal) else family.size


def _centred(family: Family, x: Array, offset: Array) -> Array:
    if isinstance(family, Ordinal):
        return ((x - offset) * family.level_scores).sum(axis=-1).ravel()
    if family.has_fixed_total:
        offset = x.sum() * (offset / jnp.maximum(offset.sum(), 1e-20))
    return (x - offset).ravel()


def _check_and_announce(term: nnx.Module, families: tuple[Family, ...], *values: Array) -> None:
    wanted = [family.shape for family in families]
    got = [jnp.shape(x) for x in values]
    if wanted != got:
        raise ValueError(f"This {type(term).__name__} was made for values of shape {wanted}, and was given {got}.")
    announce(term, *values)


MARGIN = 0.01
"""The share of the views' own curvature that the filters leave alone. With less, Gibbs chains would crawl."""
_ROUNDING = 1e-6
"""Covers the rounding of a Gram matrix in float32, relative to its trace."""


class Filters(nnx.Module):
    """Linear filters whose responses may multiply unbounded units, because they can't outgrow the views' own energy.

    There are `n` responses `r = sum_m z_m'A_m L^-T`, where `z_m` is view m standardised by its `Unary` term.
    With `LL' = I + sum A_m'A_m` over the views of a Gaussian kind, their part of `r` is shorter than their `z`,
    whatever the parameters. The A are then the loadings of a factor analyser, in units of its noise.
    """

    def __init__(self, views: Mapping[str, Family], n: int, *, rngs: nnx.Rngs, scale: float = 0.01) -> None:
        self.views = Blocks(views)
        self.n = n
        draws = {name: _normal(rngs.params(), (family.size, n)) for name, family in views.items()}
        self.loadings = nnx.Dict({name: nnx.Param(scale * draw) for name, draw in draws.items()})

    def __call__(self, s: State, own: nnx.Dict) -> Array:
        """The responses, of shape (n,). `own` is name -> the `Unary` term that the energy has for that view."""
        loadings = {name: self.loadings[name][...] for name in self.views}
        if grams := [loadings[name].T @ loadings[name] for name, family in self.views.items() if family.quadratic]:
            gram = jnp.asarray(sum(grams))
            root = jnp.linalg.cholesky((1 + _ROUNDING * jnp.trace(gram)) * jnp.eye(self.n) + gram / (1 - MARGIN))
            loadings = {name: whiten(a, root) for name, a in loadings.items()}
        return sum((own[name]._standardise(s[name]).ravel() @ a for name, a in loadings.items()), jnp.zeros(self.n))


def whiten(matrix: Array, lower: Array) -> Array:
    """`matrix @ inv(lower).T`."""
    return matrix @ solve_triangular(lower, jnp.eye(len(lower)), lower=True).T if matrix.size else matrix
