"""Which blocks of an energy can be inferred exactly, decided from its structure alone.

The *core* of an energy is a set of blocks whose joint distribution, given all the other blocks, is a mixture of
Gaussians. `gaussian_mixture.py` does the algebra for what the components' covariances share, `untied.py` for what they
don't, and `solver.py` treats the rest.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from mvh.energies.base import Blocks, Energy
from mvh.energies.binding import BoundEnergy
from mvh.energies.one_hot import MAX_CLASSES, is_one_class
from mvh.energies.structure import Structure, structure
from mvh.families import Gaussian
from mvh.families.base import n_states

MAX_DENSE_UNITS = 2048
"""The largest number of Gaussian units that are factorised together."""
MAX_STATES = 256
"""The largest number of joint states of a mixture indicator that has several units."""
MAX_ENUMERATED = 64
"""The largest number of joint states of the views that are enumerated outside the core."""
MAX_ENUMERATED_CLASSES = 4096
"""The same for a single categorical column."""
MAX_UNTIED_ELEMENTS = 2**27
"""The most numbers in the precisions and couplings that differ between components."""


class ModelGraph(NamedTuple):
    """The blocks of an energy and its structure, without its parameters. A `BoundEnergy` has the same fields."""

    visible: Blocks
    hidden: Blocks
    blocks: Blocks
    structure: Structure


def graph_of(energy: Energy) -> ModelGraph:
    """The energy's blocks and structure. No numerical work is done."""
    found = structure(energy)
    return ModelGraph(Blocks(energy.visible), Blocks(energy.hidden), energy.blocks, found)


@dataclasses.dataclass(frozen=True)
class InferencePlan:
    """A partition of the blocks. The first four fields make up the core."""

    dense: tuple[str, ...]
    """Jointly Gaussian blocks that are solved together, by one Cholesky factorisation."""
    diagonal: tuple[str, ...]
    """Gaussian blocks whose units are independent given the dense ones. They are integrated out first."""
    indicator: str | None
    """The mixture indicator: a small discrete hidden block that shifts the fields of the dense blocks."""
    emissions: tuple[str, ...]
    """Blocks of any family that are coupled to nothing but the indicator."""
    rest: tuple[str, ...]
    """The blocks outside the core."""
    untied: tuple[str, ...] = ()
    """The dense and diagonal blocks that are solved for each component, since the indicator sets their couplings or
    precisions. A diagonal one is coupled to no dense block but these."""

    @property
    def core(self) -> tuple[str, ...]:
        """Every block that is treated exactly."""
        indicator = [self.indicator] if self.indicator else []
        return (*self.dense, *self.diagonal, *indicator, *self.emissions)

    @classmethod
    def without_core(cls, model: "ModelGraph | BoundEnergy") -> "InferencePlan":
        """The plan that updates every block on its own."""
        return cls((), (), None, (), tuple(model.blocks))


def gibbs_plan(model: ModelGraph | BoundEnergy, fixed: Collection[str] = ()) -> InferencePlan:
    """The plan for Gibbs sampling.

    Args:
        model: the energy's blocks and structure.
        fixed: blocks that are clamped. None of them becomes the indicator, so they may be clamped to means, which
            are not among the states that would be enumerated.

    Returns:
        The plan with the largest core found. The core is empty if it would add nothing to updating the blocks one at
        a time.
    """
    candidates = [name for name in model.hidden if name not in fixed and _can_be_indicator(model, name)]
    candidates.sort(key=lambda name: -model.blocks[name].size)
    for indicator in (*candidates, None):
        sets_curvature = indicator is not None and is_one_class(model.blocks[indicator])
        for untie in (True, False) if sets_curvature else (False,):
            if plan := _plan_around(model, indicator, untie=untie):
                return plan
    return InferencePlan.without_core(model)


def posterior_plan(model: ModelGraph | BoundEnergy, fixed: Collection[str] = ()) -> InferencePlan:
    """The plan for posterior moments. Its arguments are those of `gibbs_plan`.

    Its core also has the Gaussian hidden blocks that are coupled only to binary or categorical views. A Gibbs sweep
    gains nothing from that, but a posterior mean does. Left outside the core, such a block treats the mean of a
    missing unit as evidence and feeds it back, until mean field is certain of one class whatever the row.
    """
    plan = gibbs_plan(model, fixed)
    finite_views = {name for name in plan.rest if name in model.visible and model.blocks[name].n_values}

    def joins_core(name: str) -> bool:
        neighbours = model.structure.neighbours[name]
        return (
            name in model.hidden
            and isinstance(model.blocks[name], Gaussian)
            and neighbours <= finite_views
            and not neighbours <= set(fixed)
            and model.structure.constant_curvature([name, *neighbours], given_inputs=True)
        )

    added = tuple(filter(joins_core, plan.rest))
    dense = (*plan.dense, *added)
    if sum(model.blocks[name].size for name in dense) > MAX_DENSE_UNITS:
        return plan
    return dataclasses.replace(plan, dense=dense, rest=tuple(name for name in plan.rest if name not in added))


def enumerated_blocks(
    model: ModelGraph | BoundEnergy, plan: InferencePlan, fixed: Collection[str] = ()
) -> tuple[str, ...]:
    """The free blocks outside a Gaussian core, if they can be enumerated, and otherwise none.

    They must all be views, with at most `MAX_ENUMERATED` joint states, or else be a single categorical column.
    """
    free = tuple(name for name in plan.rest if name not in fixed)
    if not plan.dense or not model.hidden.keys().isdisjoint(free):
        return ()
    joint_states = math.prod(n_states(model.blocks[name]) or math.inf for name in free)
    one_column = len(free) == 1 and is_one_class(model.blocks[free[0]])
    return free if joint_states <= (MAX_ENUMERATED_CLASSES if one_column else MAX_ENUMERATED) else ()


def solves_exactly(model: ModelGraph | BoundEnergy, plan: InferencePlan, fixed: Collection[str] = ()) -> bool:
    """Whether every block that is not `fixed` is in the core or is enumerated."""
    return set(plan.rest) <= set(fixed) or bool(enumerated_blocks(model, plan, fixed))


def mean_field_holds(model: ModelGraph | BoundEnergy, free: tuple[str, ...]) -> bool:
    """Whether mean field has a closed form: each free block's update is its conditional at the others' means."""
    structure = model.structure
    core = gibbs_plan(model, model.blocks.keys() - set(free)).core
    closed = all(name in core or structure.form[name].kind == "independent" for name in free)
    pairs = [(a, b) for a, b in itertools.combinations(free, 2) if a in structure.neighbours[b]]
    return closed and all(structure.degree(pair) <= 2 or set(pair) <= set(core) for pair in pairs)


def self_interacting_blocks(model: ModelGraph | BoundEnergy, plan: InferencePlan) -> tuple[str, ...]:
    """The two-valued blocks outside the core whose only coupling to it is a constant one to the dense blocks.

    Once the Gaussian units are integrated out, each unit of such a block interacts with itself. Mean field corrects
    for that with `GaussianMixturePosterior.without_self_interaction`.
    """
    structure = model.structure

    def qualifies(name: str) -> bool:
        coupled = structure.neighbours[name].intersection(plan.core)
        return (
            model.blocks[name]._binary_midpoint is not None
            and structure.degree([name]) == 1
            and bool(coupled)
            and coupled <= set(plan.dense)
            and structure.constant_curvature([*plan.dense, name], given_inputs=True)
        )

    return tuple(filter(qualifies, plan.rest))


def linked_blocks(model: ModelGraph | BoundEnergy, plan: InferencePlan) -> tuple[str, ...]:
    """The tied dense blocks that meet the indicator or an untied block, once the diagonal ones are integrated out."""
    neighbours = model.structure.neighbours
    sources = {*plan.untied, plan.indicator}
    sources |= {name for name in plan.diagonal if not neighbours[name].isdisjoint(plan.untied)}
    return tuple(name for name in plan.dense if name not in plan.untied and not neighbours[name].isdisjoint(sources))


def untied_elements(model: ModelGraph | BoundEnergy, plan: InferencePlan, *, own_factorisation: bool) -> int:
    """About how many numbers one example needs for the untied blocks, with a factorisation of its own or without."""
    if not plan.untied or not plan.indicator:
        return 0
    components = model.blocks[plan.indicator].size
    untied = sum(model.blocks[name].size for name in plan.untied)
    dense = sum(model.blocks[name].size for name in plan.untied if name in plan.dense)
    linked = sum(model.blocks[name].size for name in linked_blocks(model, plan))
    return components * (untied + own_factorisation * dense * (untied + linked)) + bool(linked) * (linked + dense) ** 2


def _can_be_indicator(model: ModelGraph | BoundEnergy, name: str) -> bool:
    """Whether a block has few states, and the energy is linear in it."""
    family = model.blocks[name]
    limit = MAX_CLASSES if is_one_class(family) else MAX_STATES
    return (n_states(family) or math.inf) <= limit and model.structure.degree([name]) <= 1


def _plan_around(model: ModelGraph | BoundEnergy, indicator: str | None, *, untie: bool) -> InferencePlan | None:
    """The plan with this mixture indicator, or with none. None if its core would be useless or too large.

    With `untie`, the core must have Gaussian blocks whose precision or coupling depends on the indicator. Otherwise
    such blocks are left out.
    """
    structure = model.structure
    blocks = model.blocks
    shifted = structure.neighbours[indicator] if indicator else frozenset()
    emissions = tuple(name for name in blocks if indicator and _is_emission(model, name, indicator))

    candidates = [name for name, family in blocks.items() if isinstance(family, Gaussian) and name not in emissions]
    gaussian: list[str] = []
    varying: frozenset[tuple[str, str]] = frozenset()
    if untie and indicator:
        gaussian, varying = structure.quadratic_given(candidates, indicator)
        if not varying:
            return None
    else:  # Gaussian blocks join for as long as their joint precision depends on no block.
        for name in candidates:
            together = [*gaussian, name, *([indicator] if indicator else [])]
            if structure.constant_curvature(together, given_inputs=True):
                gaussian.append(name)
    untied = {first for first, second in varying if first == second}

    # Views before hidden blocks, and large blocks first, so that little is left to factorise.
    diagonal: list[str] = []
    for name in sorted(gaussian, key=lambda name: (name in model.hidden, -blocks[name].size)):
        neighbours = structure.neighbours[name].intersection(gaussian)
        if not neighbours.isdisjoint(diagonal) or structure.form[name].kind != "independent":
            continue
        if name in shifted:
            # Integrating it out unties its neighbours, which pays only if it would cost more to factorise it.
            limit = blocks[name].size if any(name in pair for pair in varying) else 0
            if not varying or sum(blocks[other].size for other in neighbours - untied) > limit:
                continue
            untied |= {name, *neighbours}
        diagonal.append(name)
    for pair in sorted(varying):  # Of two blocks whose coupling varies, the smaller is solved for each component.
        if untied.isdisjoint(pair):
            untied.add(min(pair, key=lambda name: blocks[name].size))
    dense = tuple(name for name in gaussian if name not in diagonal)
    diagonal = [name for name in diagonal if name in untied or not structure.neighbours[name].isdisjoint(dense)]

    useful = (emissions or untied or not shifted.isdisjoint(dense)) if indicator else dense
    if not useful or sum(blocks[name].size for name in dense) > MAX_DENSE_UNITS:
        return None
    rest = tuple(name for name in blocks if name not in {*dense, *diagonal, *emissions, indicator})
    if indicator and not is_one_class(blocks[indicator]) and set(rest) & set(model.hidden):
        return None  # Enumerating a few hidden units among many costs much and gains little.
    plan = InferencePlan(dense, tuple(diagonal), indicator, emissions, rest, tuple(n for n in blocks if n in untied))
    return plan if untied_elements(model, plan, own_factorisation=True) <= MAX_UNTIED_ELEMENTS else None


def _is_emission(model: ModelGraph | BoundEnergy, name: str, indicator: str) -> bool:
    """Whether a block's units are independent given the indicator, and are coupled to nothing else."""
    structure = model.structure
    family = model.blocks[name]
    if structure.neighbours[name] != {indicator} or structure.form[name].kind != "independent":
        return False
    if family.is_piecewise_quadratic or structure.degree([name]) > 1 + family.quadratic:
        # The square of a unit that is 0 or 1 is the unit. An indicator of several units leaves these to enumeration.
        suits = family.is_piecewise_quadratic or tuple(family.bounds) == (0, 1)
        return suits and is_one_class(model.blocks[indicator])
    return True
