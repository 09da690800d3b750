"""Exact sums over blocks: list the states of some, and integrate the others in closed form."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Blocks, State
from mvh.energies.binding import BoundEnergy
from mvh.energies.conditionals import Pair, SpikeSlabConditional
from mvh.energies.marginals import joint_states, log_gaussian_integral
from mvh.energies.structure import Structure
from mvh.families import Gaussian
from mvh.families.base import n_states
from mvh.families.gaussian import LOG_SQRT_2PI

Masks = Mapping[str, Array]
"""Block name -> for each unit, whether it is observed."""

_CHUNK, _GAUSSIAN_CHUNK = 2**18, 2**24
"""How many numbers to hold at once: about what stays in a CPU's cache, or more where each chunk factorises a matrix."""


class SummationPlan(NamedTuple):
    """How to sum over some blocks exactly."""

    listed: tuple[str, ...]
    """Finite blocks whose joint states are enumerated."""
    independent: tuple[str, ...]
    """Blocks that do not interact once the listed ones are given, each summed by its family's log-partition."""
    gaussian: tuple[str, ...]
    """Blocks in which what then remains is one Gaussian integral."""
    states: int
    elements: int
    """About how many numbers one listed state needs in memory."""
    work: int
    """About how many operations the whole sum takes, counting those of matrix products at a sixteenth."""
    paired: tuple[Pair, ...] = ()
    """Spikes and slabs that touch none of the other blocks of the sum."""


def cheapest_plan(
    blocks: Blocks, structure: Structure, names: tuple[str, ...], max_states: int
) -> SummationPlan | None:
    """The least laborious way to sum over the named blocks with at most so many listed states, if there is one."""
    touching = structure.neighbours
    paired = tuple((a, b) for a, b in structure.pairs if (touching[a] | touching[b]).intersection(names) == {a, b})
    names = tuple(name for name in names if not any(name in pair for pair in paired))

    def search(listed: frozenset[str]) -> Iterator[SummationPlan]:
        count = math.prod(n_states(blocks[name]) or max_states + 1 for name in listed)
        if count > max_states:
            return
        rest = [name for name in names if name not in listed]
        for name in rest:
            near = structure.neighbours[name].intersection(rest)
            closed = structure.form[name].kind == "independent"
            if not isinstance(blocks[name], Gaussian) and (near or not closed):  # List it, or all that it touches.
                yield from search(listed | {name})
                yield from search(listed | near) if closed else ()
                return
        if plan := _closed_form(blocks, structure, tuple(name for name in names if name in listed), rest, count):
            yield plan._replace(paired=paired)

    return min(search(frozenset()), key=lambda plan: plan.work, default=None)


def _closed_form(
    blocks: Blocks, structure: Structure, listed: tuple, rest: list[str], count: int
) -> SummationPlan | None:
    """The plan for remaining blocks of which only Gaussian ones interact. The largest need no factorisation."""
    linked = [name for name in rest if structure.neighbours[name].intersection(rest)]
    linked += [name for name in rest if structure.form[name].kind != "independent"]
    if structure.degree(linked) > 2:
        return None
    independent: list[str] = []
    for name in sorted(rest, key=lambda name: -blocks[name].size):
        if structure.form[name].kind == "independent" and structure.neighbours[name].isdisjoint(independent):
            independent.append(name)
    gaussian = tuple(name for name in rest if name not in independent)

    size, order = sum(family.size for family in blocks.values()), sum(blocks[name].size for name in gaussian)
    shared = not gaussian or structure.constant_curvature(linked, given_inputs=True)  # one factorisation for a chunk
    elements = size if shared else size * (1 + order)
    work = count * (size + size * order // 16) + (1 if shared else count) * size * order**2 // 16
    return SummationPlan(listed, tuple(independent), gaussian, count, elements, work)


def log_sum(staged: BoundEnergy, plan: SummationPlan, values: State, observed: Masks) -> Array:
    """For one example, the log of the unnormalised probability summed over the plan's blocks; NaN if that is infinite.

    Inputs, and blocks outside the plan, are held at `values`. So are the units of its blocks that `observed` marks.
    """
    staged, pairs = staged.given(values), itertools.chain(*plan.paired)
    chunk = min(plan.states, max((_GAUSSIAN_CHUNK if plan.gaussian else _CHUNK) // plan.elements, 1))
    start = {
        name: staged.blocks[name]._anchor(values.get(name)) for name in (*plan.independent, *plan.gaussian, *pairs)
    }

    def term(listed: State) -> Array:
        state = values | start | listed
        for name, mask in observed.items():
            state[name] = jnp.where(staged.blocks[name].per_element(mask), values[name], state[name])
        return _integrate(staged, plan, state, observed)

    def chunk_sum(first: Array) -> Array:
        index = first + jnp.arange(chunk)
        listed = joint_states(staged.blocks, plan.listed, index)
        return jax.nn.logsumexp(jax.vmap(term, axis_size=chunk)(listed), where=index < plan.states)

    # Listing a partly observed block meets each state once for every value of its observed units.
    repeats = sum(observed[n].sum() * math.log(staged.blocks[n].n_values or 1) for n in plan.listed if n in observed)
    return jax.nn.logsumexp(jax.lax.map(chunk_sum, jnp.arange(0, plan.states, chunk))) - repeats


def _integrate(staged: BoundEnergy, plan: SummationPlan, state: State, observed: Masks) -> Array:
    """The log mass of one listed state, with the plan's other blocks integrated out."""

    def marginal_energy(state: State) -> Array:
        energy = staged(state)
        for name in plan.independent:
            family, natural = staged.blocks[name], staged.natural(name, state)
            # A free unit sits at its first value, and trades that value's weight for the total over all values.
            gain = family._log_gain(natural, state[name])
            energy -= jnp.sum(jnp.where(observed[name], 0, gain) if name in observed else gain)
        return energy

    total = sum((SpikeSlabConditional(staged, pair, state).log_sum() for pair in plan.paired), jnp.zeros(()))
    for name, family in staged.blocks.items():
        if name not in plan.independent:
            total += family.log_base(state[name]).sum()
        elif name in observed:
            total += jnp.where(observed[name], family.log_base(state[name]), 0).sum()
    if not plan.gaussian:
        return total - marginal_energy(state)

    field, precision = staged.with_function(marginal_energy).quadratic(plan.gaussian, state)
    free = ~jnp.concatenate([observed.get(n, jnp.zeros(staged.blocks[n].shape, bool)).ravel() for n in plan.gaussian])
    field -= precision @ jnp.concatenate([state[name].ravel() for name in plan.gaussian])
    # An observed unit stands in as a standard normal, whose integral is then taken off.
    precision = jnp.where(free & free[:, None], precision, jnp.eye(len(free)))
    volume = log_gaussian_integral(jnp.where(free, field, 0), precision) - LOG_SQRT_2PI * (~free).sum()
    return total - marginal_energy(state) + volume
