"""What an energy's terms do for a family that learns an option, or that bounds its field.

A family holds no parameters. Its `learned_option` lives in the block's `Unary` term, and `with_learned` makes a copy of
the family that reads it. That option is part of the base measure and not of the energy, so every conditional keeps its
closed form. `BoundEnergy.blocks` holds such copies, and `Energy.blocks` the families as they were declared.
"""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Blocks, Energy, State
from mvh.energies.sampled import without_sampler
from mvh.energies.terms import Coupling, TermCall, Unary, term_calls
from mvh.families.base import Family, Natural
from mvh.families.ordinal import Ordinal

_MARGIN = 0.02
"""The share of the distance from a block's own field to its bound that the couplings must leave."""


def with_learned(energy: Energy, blocks: Mapping[str, Family]) -> Blocks:
    """Some of an energy's blocks, with the options that their `Unary` terms have learned. It is differentiable."""
    learning = {name: family for name, family in blocks.items() if family.learned_option is not None}
    own = _own_terms(term_calls(without_sampler(energy)), learning) if learning else {}
    if len(own) < len(learning):
        # An energy that wraps another may pass the blocks on through a function, which hides them from `term_calls`.
        for _, inner in nnx.iter_graph(energy):
            if isinstance(inner, Energy) and inner is not energy and inner.blocks == energy.blocks:
                own = _own_terms(term_calls(inner), learning) | own
    return Blocks(blocks) | {name: term._learned_family() for name, term in own.items()}


def learned_log_base(blocks: Mapping[str, Family], state: State) -> Array | float:
    """The part of one example's log base measure that depends on parameters, given blocks from `with_learned`."""
    return sum(f.log_base(state[name]).sum() for name, f in blocks.items() if f._is_learned and name in state)


def match_families(energy: Energy, means: Mapping[str, ArrayLike], variances: Mapping[str, ArrayLike]) -> None:
    """Match each view's learned option to its variance, and scale the couplings of views that bound their field."""
    views = {name: f for name, f in energy.visible.items() if f.learned_option is not None or f._has_field_bounds}
    calls = term_calls(energy) if views else []
    for name, term in _own_terms(calls, views).items():
        if term.family.learned_option is not None:
            option, natural = _match_option(term.family, means[name], variances[name])
            term.log_option[...] = jnp.log(option)
            term._start(natural)
    for term, names in calls:
        for side, block in zip(("first", "second"), names, strict=False):
            if isinstance(term, Coupling) and block in views and getattr(term, side)._has_field_bounds:
                getattr(term, f"{side}_scale")[...] = jnp.asarray(variances[block]) ** -0.5


@functools.partial(jax.jit, static_argnums=0)
def _match_option(family: Family, mean: Array, variance: Array) -> tuple[Array, Natural]:
    """For each unit, the option within a factor of 32 of its initial value that best gives both moments."""

    def at(log_factor: Array) -> tuple[Array, Array, Natural]:
        option = jnp.full(family.unit_shape, family._initial_option() * jnp.exp(log_factor))
        candidate = family._with_learned(option)
        natural = candidate.match(mean, variance)
        # The second term keeps the initial value where the moments say little about the option.
        error = jnp.log(candidate.variance(natural) / variance) ** 2 + 1e-3 * log_factor**2
        return jnp.where(jnp.isnan(error), jnp.inf, error), option, natural

    errors, *found = jax.vmap(at)(jnp.linspace(-1, 1, 61) * math.log(32))
    option, natural = jax.tree.map(lambda x: jnp.take_along_axis(x, errors.argmin(0)[None], 0)[0], found)
    return option, natural


def keep_fields_in_range(model: nnx.Module) -> None:
    """Shrink `Coupling` weights, in place, until no state of their bounded blocks takes a field out of its bounds.

    The model is an energy, or holds some. Other terms are not allowed for, nor are couplings to unbounded blocks.
    """
    for _, energy in nnx.iter_graph(model):
        if not isinstance(energy, Energy):
            continue
        blocks = {name: family for name, family in energy.blocks.items() if family._has_field_bounds}
        calls = term_calls(energy) if blocks else []
        own = _own_terms(calls, blocks)
        for name, family in blocks.items():
            field = own[name]._field().ravel() if name in own else jnp.zeros(family.size)
            _shrink_couplings(family, field, _couplings_to_bounded(calls, name))


def _shrink_couplings(family: Family, field: Array, couplings: list[tuple[Coupling, int]]) -> None:
    """Scale each unit's weights by one factor, so that they can't take its own `field`, `(size,)`, to a bound."""
    factor = jnp.ones(family.size)
    for sign, bound in zip((-1, 1), family.field_bounds, strict=True):
        if math.isfinite(bound):
            room = (1 - _MARGIN) * sign * (bound - field)
            reach = sum(_reach(term, axis, sign) for term, axis in couplings)
            factor = jnp.minimum(factor, jnp.where(reach > room, room / reach, 1))
    for term, axis in couplings:
        term.weight[...] *= jnp.expand_dims(factor, 1 - axis)


def _reach(term: Coupling, axis: int, sign: int) -> Array:
    """The most that a coupling can add to `sign` times each field of the block on this axis of its weight."""
    if axis == 0:
        other, offset = term.second, term.second_offset[...]
        weight = term.weight[...] * term.first_scale[...].reshape(-1, 1)
    else:
        other, offset = term.first, term.first_offset[...]
        weight = term.weight[...].T * term.second_scale[...].reshape(-1, 1)
    if isinstance(other, Ordinal):
        weight = weight.reshape(-1, *other.unit_shape, 1) * other.level_scores
    weight = sign * weight.reshape(-1, *other.shape)
    low, high = other.bounds
    is_one_hot = other.shape != other.unit_shape
    largest = weight.max(axis=-1) if is_one_hot else jnp.maximum(low * weight, high * weight)
    return largest.reshape(len(weight), -1).sum(axis=1) - (weight * offset).reshape(len(weight), -1).sum(axis=1)


def _couplings_to_bounded(calls: list[TermCall], name: str) -> list[tuple[Coupling, int]]:
    """The couplings of a block to other blocks of bounded values, each with the block's axis of its weight."""
    found = []
    for term, names in calls:
        if isinstance(term, Coupling) and name in names and None not in names:
            axis = names.index(name)
            own, other = (term.first, term.second) if axis == 0 else (term.second, term.first)
            if own._has_field_bounds and all(map(math.isfinite, other.bounds)):
                found.append((term, axis))
    return found


def _own_terms(calls: list[TermCall], blocks: Mapping[str, Family]) -> dict[str, Unary]:
    """Block -> the first `Unary` term of the block's own family that is applied to it."""
    return {
        str(names[0]): term
        for term, names in reversed(calls)
        if isinstance(term, Unary) and term.family == blocks.get(str(names[0]))
    }
