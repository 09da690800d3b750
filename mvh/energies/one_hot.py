"""Rewriting an energy so that it is linear in each single one-hot unit.

A one-hot unit k takes only the values e_j, so f(k) = sum_j k_j f(e_j) on its support. Inference reads fields off
derivatives, and evaluates the energy at zero and at means, so the traced program itself must be that linear function.

For a hidden unit, each nonlinear function of k and no other block, such as net(k @ points) or exp(k @ a), is first
replaced by k @ table. Then each summand of the energy that is still not linear in k is replaced in one of two ways:

- If the degree bounds prove that no other block multiplies a power of k, as in |z - k @ mu|^2, the summand at any fixed
  values of the other blocks, g(k), has all of its nonlinear part. Adding sum_j k_j g(e_j) - g(k) removes that part.
  The g(e_j) depend on no block, and so are computed once.
- Otherwise, as in (k @ precisions) @ (z - k @ mu)^2, the summand is evaluated at every class for each example. Code
  that knows k to be one-hot avoids that cost through the `compact` program.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.analysis import ELEMENTWISE, degree_bounds
from mvh.energies.base import State
from mvh.energies.class_tables import tabulate
from mvh.energies.flat_jaxpr import FlatJaxpr, Step, flatten, run, without_dead_code
from mvh.families import Categorical, Family

MAX_CLASSES = 2**14
"""The largest number of classes of a single categorical unit that is enumerated."""
_MAX_ELEMENTS = 2**24
"""The size of the largest array that one example may need when a summand is evaluated at every class."""
_FORBIDDEN = 1e30
"""Stands for the infinite energy of a forbidden class, which would give NaN at the others when multiplied by zero."""


def is_one_class(family: Family) -> bool:
    """Whether a block is a single categorical unit, whose states are the rows of the identity."""
    return isinstance(family, Categorical) and family.size == family.classes


def linear_in_one_hot_units(
    program: FlatJaxpr, types: Sequence[jax.ShapeDtypeStruct], sampled: Collection[str] = ()
) -> FlatJaxpr:
    """A program that equals this one on the support, and is linear in as many one-hot units as can be afforded.

    Args:
        program: a traced energy.
        types: those of its leaves.
        sampled: the blocks that have a user's kernel, and so must get no closed form.

    Returns:
        The new program, with `linearised` and `written` set; or the same one if there is nothing to rewrite.
    """
    current = program
    names = []
    workspace = 0
    blocks = program.visible, program.hidden, program.inputs
    for name, family in (program.visible | program.hidden).items():
        if not is_one_class(family) or family.size > MAX_CLASSES or name in sampled:
            continue
        rewrite = _Rewrite(current, name)
        if not rewrite.summands:
            continue
        if name in program.hidden and rewrite.functions_of_unit():
            rewrite = _Rewrite(flatten(rewrite.with_tables, types, *blocks), name)
        if rewrite.applies():
            current = flatten(rewrite.energy, types, *blocks) if rewrite.summands else rewrite.program
            workspace = max(workspace, rewrite.workspace())
            names.append(name)
    if not names:
        return program
    return dataclasses.replace(current, linearised=tuple(names), written=program, workspace=workspace)


class _Rewrite:
    """The rewriting of a program for the one-hot unit `name`."""

    def __init__(self, program: FlatJaxpr, name: str) -> None:
        self.program = program
        self.name = name
        self.blocks = program.visible | program.hidden
        self.position = list(self.blocks).index(name)
        self.bounds = degree_bounds(program)

        self.sums: list[Step] = []
        """The last steps of the program, which add up its summands."""
        self.summands = {program.output} if self._degree(program.output) > 1 else set()
        """The slots of the summands that are not linear in the unit."""
        for step in reversed(program.steps):
            if step.primitive.name in ELEMENTWISE and step.outputs[0] in self.summands:
                self.sums.insert(0, step)
                self.summands.remove(step.outputs[0])
                self.summands.update(slot for slot in step.inputs if self._degree(slot) > 1)

    def functions_of_unit(self) -> list[int]:
        """The slots of the nonlinear values that read no block but the unit, where they meet other blocks."""
        used = {slot for step in self.program.steps if self._reads_others(step.outputs[0]) for slot in step.inputs}
        used.add(self.program.output)
        return sorted(slot for slot in used if self._degree(slot) > 1 and not self._reads_others(slot))

    def with_tables(self, leaves: Sequence[Array], state: State) -> Array:
        """The energy of one example, with each real-valued one of the `functions_of_unit` looked up in a table."""
        values = self._run(leaves, state)
        slots = [slot for slot in self.functions_of_unit() if jnp.issubdtype(values[slot].dtype, jnp.floating)]
        k = state[self.name]
        tables = tabulate(self._steps(*slots), values, self.program.slots[self.name], k.shape, slots)
        for slot, table in zip(slots, tables, strict=True):
            if slot in self.summands or any(slot in step.outputs for step in self.sums):
                table = jnp.clip(table, -_FORBIDDEN, _FORBIDDEN)
            values[slot] = jnp.tensordot(k.ravel(), table, 1, precision="highest").astype(table.dtype)
        later = [step for step in self.program.steps if self._reads_others(step.outputs[0])]
        return run(later, values)[self.program.output]

    def applies(self) -> bool:
        """Whether the linear form costs little enough, and would spare more than it costs."""
        by_example = self._by_example()
        if self.name in self.program.visible:
            return not by_example  # A view is mostly observed, so evaluating its other classes would be wasted.
        # A block that passes through a network with the unit has no closed form in either case. Its generic kernel
        # evaluates the energy many times, and would pay for every class each time.
        smooth = [i for i, family in enumerate(self.blocks.values()) if not family.is_piecewise_quadratic]
        terms = [term for slot in by_example for term in self.bounds[slot] if term[self.position] == math.inf]
        entangled = any(term[i] == math.inf for term in terms for i in smooth if i != self.position)
        return not entangled and self.workspace() <= _MAX_ELEMENTS

    def workspace(self) -> int:
        """The size of the largest array that one example needs for the summands that are evaluated at every class."""
        slots = (slot for step in self._steps(*self._by_example()) for slot in step.outputs)
        sizes = (math.prod(self.program.shapes[slot]) for slot in slots if self._reads_others(slot))
        return self.blocks[self.name].size * max(sizes, default=0)

    def energy(self, leaves: Sequence[Array], state: State) -> Array | tuple[Array, Array]:
        """The rewritten energy of one example and, if that is much cheaper, the energy as it was."""
        values = self._run(leaves, state)
        linear = {slot: self._linear_summand(slot, values) for slot in sorted(self.summands)}
        rewritten = run(self.sums, values | linear)[self.program.output]
        return (rewritten, values[self.program.output]) if self._by_example() else rewritten

    def _run(self, leaves: Sequence[Array], state: State) -> dict[int, Any]:
        """The value of every slot. What is computed and not used is removed when the rewritten energy is traced."""
        program = self.program
        given = dict(zip(program.leaves, leaves, strict=True)) | {program.slots[n]: x for n, x in state.items()}
        return run(program.steps, program.constants | given)

    def _linear_summand(self, slot: int, values: dict[int, Any]) -> Array:
        """The linear function that agrees with a summand at every class, given the value of every slot."""
        unit = self.program.slots[self.name]
        k = values[unit]
        steps = self._steps(slot)
        has_table = self._has_table(slot)
        if has_table:  # Any constants will do for what the other blocks contribute. Ones are safe to divide by.
            others = {i for step in steps for i in step.inputs if self._reads_others(i) and not self._degree(i)}
            real = [i for i in sorted(others) if jnp.issubdtype(values[i].dtype, jnp.floating)]
            point = values | {i: jnp.ones(values[i].shape, values[i].dtype) for i in real}
        else:
            point = values

        (table,) = tabulate(steps, point, unit, k.shape, [slot])
        if has_table:
            linear = values[slot] - run(steps, point)[slot] + jnp.dot(k.ravel(), table, precision="highest")
        else:  # With the first class as the origin, the terms that don't read the unit stay free of it.
            linear = table[0] + jnp.dot(k.ravel(), table - table[0], precision="highest")
        return linear.astype(table.dtype)

    def _has_table(self, slot: int) -> bool:
        """Whether the part of a value that is nonlinear in the unit is a polynomial that reads no other block."""
        nonlinear = (term for term in self.bounds[slot] if term[self.position] > 1)
        return all(sum(term[: len(self.blocks)]) == term[self.position] < math.inf for term in nonlinear)

    def _by_example(self) -> list[int]:
        """The summands that must be evaluated at every class for each example."""
        return [slot for slot in self.summands if not self._has_table(slot)]

    def _steps(self, *slots: int) -> list[Step]:
        """The steps from the unit to some values."""
        return [step for step in without_dead_code(self.program.steps, *slots) if self._degree(step.outputs[0])]

    def _degree(self, slot: int) -> float:
        return max((term[self.position] for term in self.bounds.get(slot, ())), default=0)

    def _reads_others(self, slot: int) -> bool:
        """Whether a value depends on any other block."""
        others = [i for i in range(len(self.blocks)) if i != self.position]
        return any(term[i] for term in self.bounds.get(slot, ()) for i in others)
