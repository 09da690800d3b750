"""Exact sums over blocks: the joint states of some are enumerated, and the others are integrated in closed form.

`cheapest_plan` decides which blocks get which treatment, from the energy's structure alone. `log_sum` follows the plan.
For a mixture, `core_plan` gives a plan that uses the algebra of `gaussian_mixture.py` instead.
"""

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
from mvh.energies.one_hot import is_one_class
from mvh.energies.structure import Structure
from mvh.families import Gaussian
from mvh.families.base import n_states
from mvh.families.gaussian import LOG_SQRT_2PI
from mvh.inference.plan import InferencePlan, ModelGraph, gibbs_plan, untied_elements
from mvh.inference.solver import Solver

Masks = Mapping[str, Array]
"""Block name -> for each unit, whether it is observed."""

_CHUNK_ELEMENTS = 2**18
"""How many numbers to hold at once: about what fits in a CPU's cache."""
_GAUSSIAN_CHUNK_ELEMENTS = 2**24
"""The same when each chunk factorises a matrix, which makes larger chunks worthwhile."""


class SummationPlan(NamedTuple):
    """How to sum over some blocks exactly, and what that costs."""

    enumerated: tuple[str, ...]
    """Finite blocks whose joint states are enumerated."""
    independent: tuple[str, ...]
    """Blocks that don't interact given the enumerated ones. Each is summed by its family's log-partition function."""
    gaussian: tuple[str, ...]
    """Blocks over which what then remains is one Gaussian integral."""
    states: int
    """The number of joint states of the enumerated blocks."""
    elements: int
    """About how many numbers one enumerated state needs in memory."""
    work: int
    """About how many operations the whole sum takes, counting those of matrix products at a sixteenth."""
    paired: tuple[Pair, ...] = ()
    """Spike-and-slab pairs that interact with none of the other blocks in the sum."""
    core: InferencePlan | None = None
    """A mixture core that holds all the blocks. If there is one, it does the sum."""


def best_plan(graph: ModelGraph, names: tuple[str, ...], max_states: int, *, masked: bool) -> SummationPlan | None:
    """The `core_plan` for a mixture with one categorical unit, and otherwise the `cheapest_plan`."""
    plan = core_plan(graph, names, masked=masked)
    is_mixture = plan and any(is_one_class(graph.blocks[name]) for name in plan.enumerated)
    if is_mixture and not any(graph.blocks[name].has_fixed_total for name in names):
        return plan
    return cheapest_plan(graph.blocks, graph.structure, names, max_states)


def core_plan(graph: ModelGraph, names: tuple[str, ...], *, masked: bool) -> SummationPlan | None:
    """The plan that sums over some blocks by the algebra of the energy's core. None unless they are all in it.

    Args:
        graph: The energy's blocks and structure.
        names: The blocks to sum over.
        masked: Whether each example has its own observed units, and so its own factorisation.
    """
    core = gibbs_plan(graph)
    if not core.core or not set(names) <= set(core.core) or any(f.has_fixed_total for f in graph.hidden.values()):
        return None
    indicator = (core.indicator,) if core.indicator else ()
    components = sum(n_states(graph.blocks[name]) or 0 for name in indicator)
    size = sum(family.size for family in graph.blocks.values())
    dense = sum(graph.blocks[name].size for name in core.dense)
    own_factorisation = masked or graph.structure.inputs_set_curvature(core.core)
    elements = (size + components) * (1 + own_factorisation * dense)
    elements += untied_elements(graph, core, own_factorisation=own_factorisation)
    if core.rest or graph.structure.driven:
        elements += graph.structure.workspace
    if graph.structure.inputs_set_curvature([*indicator, *core.emissions]):
        elements += components * sum(graph.blocks[name].size for name in core.emissions)
    gaussian = (*core.dense, *core.diagonal)
    return SummationPlan(indicator, core.emissions, gaussian, 1, elements, elements, core=core)


def cheapest_plan(
    blocks: Blocks, structure: Structure, names: tuple[str, ...], max_states: int
) -> SummationPlan | None:
    """The exact way to sum over some blocks that takes the fewest operations.

    Args:
        blocks: The families of all the energy's blocks.
        structure: The energy's structure.
        names: The blocks to sum over.
        max_states: The most joint states that may be enumerated.

    Returns:
        The plan, or None if no choice of blocks to enumerate leaves the rest in closed form.
    """
    neighbours = structure.neighbours
    paired = tuple((a, b) for a, b in structure.pairs if (neighbours[a] | neighbours[b]).intersection(names) == {a, b})
    names = tuple(name for name in names if not any(name in pair for pair in paired))

    def search(enumerated: frozenset[str]) -> Iterator[SummationPlan]:
        states = math.prod(n_states(blocks[name]) or max_states + 1 for name in enumerated)
        if states > max_states:
            return
        rest = [name for name in names if name not in enumerated]
        for name in rest:
            coupled = neighbours[name].intersection(rest)
            closed_form = structure.form[name].kind == "independent"
            if not isinstance(blocks[name], Gaussian) and (coupled or not closed_form):
                # Either this block is enumerated, or all of its neighbours are.
                yield from search(enumerated | {name})
                if closed_form:
                    yield from search(enumerated | coupled)
                return
        plan = _plan_remainder(blocks, structure, tuple(name for name in names if name in enumerated), rest, states)
        if plan:
            yield plan._replace(paired=paired)

    return min(search(frozenset()), key=lambda plan: plan.work, default=None)


def _plan_remainder(
    blocks: Blocks, structure: Structure, enumerated: tuple[str, ...], rest: list[str], states: int
) -> SummationPlan | None:
    """Complete a plan when only Gaussian blocks in `rest` interact. None if the energy isn't quadratic in those."""
    coupled = [name for name in rest if structure.neighbours[name].intersection(rest)]
    coupled += [name for name in rest if structure.form[name].kind != "independent"]
    if structure.degree(coupled) > 2:
        return None
    # The largest blocks are summed out unit by unit, which keeps the matrix to factorise small.
    independent: list[str] = []
    for name in sorted(rest, key=lambda name: -blocks[name].size):
        if structure.form[name].kind == "independent" and structure.neighbours[name].isdisjoint(independent):
            independent.append(name)
    gaussian = tuple(name for name in rest if name not in independent)

    size = sum(family.size for family in blocks.values())
    dimension = sum(blocks[name].size for name in gaussian)
    # If the precision matrix is the same in every state, one factorisation serves a whole chunk.
    shared = not gaussian or structure.constant_curvature(coupled, given_inputs=True)
    elements = size if shared else size * (1 + dimension)
    work = states * (size + size * dimension // 16) + (1 if shared else states) * size * dimension**2 // 16
    return SummationPlan(enumerated, tuple(independent), gaussian, states, elements, work)


def log_sum(energy: BoundEnergy, plan: SummationPlan, values: State, observed: Masks) -> Array:
    """The log of one example's unnormalised probability, summed over the blocks of a plan.

    Args:
        energy: The model.
        plan: From `cheapest_plan` or `core_plan`.
        values: Name -> one example. It holds the inputs, the blocks outside the plan and the blocks in `observed`.
        observed: For blocks of the plan that are partly observed, the units that stay at `values`.

    Returns:
        A scalar, which is NaN if the sum is infinite.
    """
    if plan.core:
        return _log_core_sum(energy.given(values), plan.core, values, observed)
    energy = energy.given(values).at_classes(plan.enumerated)
    budget = _GAUSSIAN_CHUNK_ELEMENTS if plan.gaussian else _CHUNK_ELEMENTS
    chunk = min(plan.states, max(budget // plan.elements, 1))
    integrated = (*plan.independent, *plan.gaussian, *itertools.chain(*plan.paired))
    reference = {name: energy.blocks[name]._reference_state(values.get(name)) for name in integrated}

    def log_term(assignment: State) -> Array:
        state = values | reference | assignment
        for name, mask in observed.items():
            state[name] = jnp.where(energy.blocks[name].per_element(mask), values[name], state[name])
        return _integrate(energy, plan, state, observed)

    def log_chunk_sum(first: Array) -> Array:
        index = first + jnp.arange(chunk)
        assignments = joint_states(energy.blocks, plan.enumerated, index)
        return jax.nn.logsumexp(jax.vmap(log_term, axis_size=chunk)(assignments), where=index < plan.states)

    # Enumerating a partly observed block counts each state once for every joint value of its observed units.
    partly_observed = [name for name in plan.enumerated if name in observed]
    log_repeats = sum(observed[name].sum() * math.log(energy.blocks[name].n_values or 1) for name in partly_observed)
    return jax.nn.logsumexp(jax.lax.map(log_chunk_sum, jnp.arange(0, plan.states, chunk))) - log_repeats


def _log_core_sum(energy: BoundEnergy, plan: InferencePlan, values: State, observed: Masks) -> Array:
    blocks = energy.blocks
    state = {name: values.get(name, jnp.zeros(family.shape)) for name, family in blocks.items()}
    free = {name: jnp.full(family.unit_shape, name not in values) for name, family in blocks.items()}
    free |= {name: ~mask for name, mask in observed.items()}
    solver = Solver(energy, plan=plan)
    core = solver.core_posterior(solver.factorise(free), state)
    assert core is not None
    return core.log_evidence() + sum(blocks[name].log_base(state[name]).sum() for name in plan.rest)


def _integrate(energy: BoundEnergy, plan: SummationPlan, state: State, observed: Masks) -> Array:
    """The log mass of one enumerated state, with the plan's other blocks integrated out."""

    def marginal_energy(state: State) -> Array:
        total = energy(state)
        for name in plan.independent:
            # A free unit holds a reference value. This replaces that value's weight with the sum over all its values.
            log_ratio = energy.blocks[name]._relative_log_partition(energy.natural(name, state), state[name])
            total -= jnp.sum(jnp.where(observed[name], 0, log_ratio) if name in observed else log_ratio)
        return total

    log_mass = sum((SpikeSlabConditional(energy, pair, state).log_sum() for pair in plan.paired), jnp.zeros(()))
    for name, family in energy.blocks.items():
        if name not in plan.independent:
            log_mass += family.log_base(state[name]).sum()
        elif name in observed:
            log_mass += jnp.where(observed[name], family.log_base(state[name]), 0).sum()
    if not plan.gaussian:
        return log_mass - marginal_energy(state)

    field, precision = energy.with_function(marginal_energy).quadratic(plan.gaussian, state)
    masks = [observed.get(name, jnp.zeros(energy.blocks[name].shape, bool)) for name in plan.gaussian]
    free = ~jnp.concatenate([mask.ravel() for mask in masks])
    field -= precision @ jnp.concatenate([state[name].ravel() for name in plan.gaussian])
    # To keep shapes fixed, an observed unit is replaced by a standard normal, whose integral is then subtracted.
    precision = jnp.where(free & free[:, None], precision, jnp.eye(len(free)))
    log_integral = log_gaussian_integral(jnp.where(free, field, 0), precision) - LOG_SQRT_2PI * (~free).sum()
    return log_mass - marginal_energy(state) + log_integral
