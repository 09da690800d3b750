"""Which blocks of an energy can be treated exactly, decided from its structure alone."""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from mvh.energies.base import Blocks, Energy
from mvh.energies.binding import BoundEnergy
from mvh.energies.structure import Structure, structure
from mvh.families import Categorical, Family, Gaussian
from mvh.families.base import n_states

MAX_DENSE_UNITS = 2048
MAX_CLASSES = 4096
MAX_STATES = 256
MAX_ENUMERATED = 64


class ModelGraph(NamedTuple):
    """What a staged energy knows of itself without its parameters."""

    visible: Blocks
    hidden: Blocks
    blocks: Blocks
    structure: Structure


def graph_of(energy: Energy) -> ModelGraph:
    """The energy's blocks and structure, at no numerical cost."""
    found = structure(energy)
    return ModelGraph(Blocks(energy.visible), Blocks(energy.hidden), energy.blocks, found)


@dataclasses.dataclass(frozen=True)
class InferencePlan:
    """The *core* is the first four fields: blocks whose joint law, given the `rest`, is a tractable mixture."""

    dense: tuple[str, ...]
    """Jointly Gaussian blocks that are solved together, by one factorisation."""
    diagonal: tuple[str, ...]
    """Gaussian blocks whose units are independent given the dense ones, and are summed out first."""
    switch: str | None
    """A small discrete hidden block whose states are listed. It shifts the dense blocks' fields."""
    leaves: tuple[str, ...]
    """Blocks of any family that touch nothing but the switch."""
    rest: tuple[str, ...]

    @property
    def core(self) -> tuple[str, ...]:
        """Every block that is treated exactly."""
        return (*self.dense, *self.diagonal, *([self.switch] if self.switch else []), *self.leaves)


def gibbs_plan(model: ModelGraph | BoundEnergy, fixed: Collection[str] = ()) -> InferencePlan:
    """The largest core found, or an empty one if it would add nothing to updating blocks one at a time.

    A block in `fixed` is never the switch, so it may be held at means, which are none of its listed states.
    """
    listable = (name for name in model.hidden if name not in fixed and _can_list(model, name))
    switches = sorted(listable, key=lambda name: -model.blocks[name].size)
    found = (_layout_around(model, switch) for switch in (*switches, None))
    return next((plan for plan in found if plan), InferencePlan((), (), None, (), tuple(model.blocks)))


def posterior_plan(model: ModelGraph | BoundEnergy, fixed: Collection[str] = ()) -> InferencePlan:
    """`gibbs_plan`, with the Gaussian hidden blocks that touch only yes/no or class views in its core too.

    A Gibbs sweep gains nothing from that, but a posterior mean does. Left outside the core, such a block takes a
    missing unit's mean for evidence and echoes it back, until mean field is certain of one class whatever the row.
    """
    plan, blocks, structure = gibbs_plan(model, fixed), model.blocks, model.structure
    finite = {name for name in plan.rest if name in model.visible and blocks[name].n_values}
    added = tuple(
        name
        for name in plan.rest
        if name in model.hidden
        and isinstance(blocks[name], Gaussian)
        and (near := structure.neighbours[name]) <= finite
        and not near <= set(fixed)
        and structure.constant_curvature([name, *near], given_inputs=True)
    )
    dense = (*plan.dense, *added)
    if sum(blocks[name].size for name in dense) > MAX_DENSE_UNITS:
        return plan
    return dataclasses.replace(plan, dense=dense, rest=tuple(name for name in plan.rest if name not in added))


def enumerated_blocks(
    model: ModelGraph | BoundEnergy, plan: InferencePlan, fixed: Collection[str] = ()
) -> tuple[str, ...]:
    """The free blocks outside a Gaussian core, if they are views with so few joint states that a sum can take all.

    That is 64 states, or a single column with any number of classes.
    """
    loose = tuple(name for name in plan.rest if name not in fixed)
    if not plan.dense or not model.hidden.keys().isdisjoint(loose):
        return ()
    joint_states = math.prod(n_states(model.blocks[name]) or math.inf for name in loose)
    one_column = len(loose) == 1 and is_one_class(model.blocks[loose[0]])
    return loose if joint_states <= (MAX_CLASSES if one_column else MAX_ENUMERATED) else ()


def mean_field_holds(model: ModelGraph | BoundEnergy, free: tuple[str, ...]) -> bool:
    """Whether the mean-field update of each free block is its conditional at the others' means."""
    structure, core = model.structure, gibbs_plan(model, model.blocks.keys() - set(free)).core
    closed = all(name in core or structure.form[name].kind == "independent" for name in free)
    pairs = [(a, b) for a, b in itertools.combinations(free, 2) if a in structure.neighbours[b]]
    return closed and all(structure.degree(pair) <= 2 or set(pair) <= set(core) for pair in pairs)


def reacting_blocks(model: ModelGraph | BoundEnergy, plan: InferencePlan) -> tuple[str, ...]:
    """Two-valued blocks outside the core that touch it only through a fixed coupling to the dense blocks."""
    structure = model.structure
    return tuple(
        name
        for name in plan.rest
        if model.blocks[name]._midpoint is not None
        and structure.degree([name]) == 1
        and (touched := structure.neighbours[name].intersection(plan.core))
        and touched <= set(plan.dense)
        and structure.constant_curvature([*plan.dense, name], given_inputs=True)
    )


def is_one_class(family: Family) -> bool:
    """Whether a block is a single categorical unit, whose states are the rows of the identity."""
    return isinstance(family, Categorical) and family.size == family.classes


def _can_list(model: ModelGraph | BoundEnergy, name: str) -> bool:
    family = model.blocks[name]
    limit = MAX_CLASSES if is_one_class(family) else MAX_STATES
    return (n_states(family) or limit + 1) <= limit and model.structure.degree([name]) <= 1


def _layout_around(model: ModelGraph | BoundEnergy, switch: str | None) -> InferencePlan | None:
    structure, blocks = model.structure, model.blocks
    near = structure.neighbours[switch] if switch else frozenset()
    leaves = tuple(
        name
        for name, family in blocks.items()
        if structure.neighbours[name] == {switch}
        and structure.form[name].kind == "independent"
        and structure.degree([name]) <= 1 + family.quadratic
        and not family._is_piecewise_quadratic
    )
    gaussian: list[str] = []
    for name, family in blocks.items():
        together = [*gaussian, name, *([switch] if switch else [])]
        steady = structure.constant_curvature(together, given_inputs=True)
        if isinstance(family, Gaussian) and name not in leaves and steady:
            gaussian.append(name)
    diagonal: list[str] = []
    for name in sorted(gaussian, key=lambda name: (name in model.hidden, -blocks[name].size)):
        alone = structure.neighbours[name].isdisjoint(diagonal) and name not in near
        if alone and structure.form[name].kind == "independent":
            diagonal.append(name)
    dense = tuple(name for name in gaussian if name not in diagonal)
    diagonal = [name for name in diagonal if not structure.neighbours[name].isdisjoint(dense)]
    useful = leaves or not near.isdisjoint(dense) if switch else dense
    if not useful or sum(blocks[name].size for name in dense) > MAX_DENSE_UNITS:
        return None
    rest = tuple(name for name in blocks if name not in {*dense, *diagonal, *leaves, switch})
    if switch and not is_one_class(blocks[switch]) and set(rest) & set(model.hidden):
        return None  # Listing a few units among many costs much and gains little.
    return InferencePlan(dense, tuple(diagonal), switch, leaves, rest)
