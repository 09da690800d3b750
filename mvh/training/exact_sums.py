"""Differentiable exact sums over the hidden and missing units of a row, for the trainers that need no Markov chain."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
from jax import Array

from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.marginals import MOST_ELEMENTS, bounded_map
from mvh.inference.plan import ModelGraph, graph_of
from mvh.inference.summation import SummationPlan, cheapest_plan, core_plan, log_sum
from mvh.training.batches import Batch

_MAX_STATES = 2**20
_MAX_ELEMENTS = 2**26
"""The most numbers that one sum may hold. Its gradient keeps them all in memory."""

ADVICE = "Train it with mvh.PCD() or mvh.MultiPrediction()"


class ExactSum(NamedTuple):
    """How to sum over some blocks exactly, and what that costs for one example."""

    plan: SummationPlan
    """Enumeration, or the algebra of the Gaussian mixture core."""
    elements: int
    """About how many numbers it holds, which is also a measure of its time."""

    def log_sum(self, energy: BoundEnergy, values: State, observed: State) -> Array:
        """The log of one example's unnormalised probability, with base measures. NaN if the sum is infinite.

        Args:
            energy: The model.
            values: One example of the inputs, of the blocks that are not summed, and of those in `observed`.
            observed: Summed block -> its units that stay at `values`. The other summed blocks are wholly free.
        """
        return log_sum(energy, self.plan, values, observed)


def exact_sum(graph: ModelGraph, views: Collection[str], *, masked: bool) -> ExactSum | None:
    """The cheapest exact sum over the hidden blocks and some views, or None if none is affordable.

    Args:
        graph: The energy's blocks and structure.
        views: The views to sum over.
        masked: Whether each example has its own observed units in those views.
    """
    names = tuple(name for name in graph.blocks if name in views or name in graph.hidden)
    found = []
    if plan := cheapest_plan(graph.blocks, graph.structure, names, _MAX_STATES):
        dense = sum(graph.blocks[name].size for name in plan.gaussian)
        found.append(ExactSum(plan, plan.states * (plan.elements + masked * dense**2)))
    if plan := core_plan(graph, names, masked=masked and bool(views)):
        found.append(ExactSum(plan, plan.elements))
    return min((one for one in found if one.elements <= _MAX_ELEMENTS), key=lambda one: one.elements, default=None)


def evidence_obstacle(energy: Energy, incomplete: Collection[str]) -> str | None:
    """Why a row's hidden units and missing values can't be summed out exactly, with a remedy. None if they can.

    Args:
        energy: The model.
        incomplete: The blocks that have missing values.
    """
    graph = graph_of(energy)
    views = [name for name in graph.visible if name in incomplete]
    for name, family in graph.blocks.items():
        if not family.has_energy:
            return f"the {type(family).__name__} units of {name!r} have no energy. Train it with mvh.CD()"
        if family.has_fixed_total and name in views:
            return f"the missing values of the multinomial view {name!r} leave its total unknown. {ADVICE}"
    if exact_sum(graph, views, masked=True):
        return None
    if exact_sum(graph, (), masked=False):
        return (
            f"the missing values of {views} can't be summed out exactly together with its hidden units. {ADVICE}, or"
            " fill them or leave those rows out"
        )
    return f"its hidden units can't be summed out exactly: mvh.describe(energy) shows how they interact. {ADVICE}"


def refuse(trainer: object, energy: Energy, obstacle: str | None) -> None:
    """Raise a ValueError that gives the obstacle, if there is one."""
    if obstacle:
        raise ValueError(f"{type(trainer).__name__} can't train {type(energy).__name__}, since {obstacle}.")


class Evidence:
    """The unnormalised log probability of the observed entries of a batch's rows. Make and use it inside one `jit`.

    Attributes:
        bound: The energy, at full precision.
        observed: View -> (rows, *unit_shape), for the views that have missing values.
    """

    def __init__(self, energy: Energy, batch: Batch) -> None:
        with jax.default_matmul_precision("highest"):
            self.bound = bind(energy)
        # An input is never inferred, so the column means in its missing entries count as observed.
        self.observed = {name: ~mask for name, mask in batch.gaps.items() if name in energy.visible}
        found = exact_sum(graph_of(energy), self.observed, masked=True)
        assert found is not None
        self.sum = found

    def __call__(self, values: State, observed: State) -> Array:
        """For one row of the batch's `values`, and that row of `observed`."""
        with jax.default_matmul_precision("highest"):
            return self.sum.log_sum(self.bound, values, observed)


def map_rows(function: Callable[..., Array], *rows: Any, elements: int) -> Array:
    """`jax.vmap(function)(*rows)` in bounded memory, in its gradient too. One row holds about `elements` numbers."""
    if elements * len(jax.tree.leaves(rows)[0]) > MOST_ELEMENTS:
        function = jax.checkpoint(function, prevent_cse=False)
    return bounded_map(lambda row: function(*row), rows, elements=elements)
