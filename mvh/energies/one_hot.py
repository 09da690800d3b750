"""Rewriting an energy so that it is linear in each single one-hot unit in which it is a polynomial.

A one-hot unit k takes only the values e_j, so f(k) = sum_j k_j f(e_j) on its support. Inference reads fields off
derivatives, and evaluates the energy at zero and at means, so the traced program itself must be that linear function.
Each summand of the energy that is not linear in k is replaced in one of two ways:

- If the degree bounds prove that no other block multiplies a power of k, as in |z - k @ mu|^2, the summand at any fixed
  values of the other blocks, g(k), has all of its nonlinear part. Adding sum_j k_j g(e_j) - g(k) removes that part.
  The g(e_j) depend on no block, and so are computed once.
- Otherwise, as in (k @ precisions) @ (z - k @ mu)^2, the summand is evaluated at every class for each example.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.analysis import ELEMENTWISE, degree_bounds
from mvh.energies.base import State
from mvh.energies.flat_jaxpr import FlatJaxpr, Step, flatten, run, without_dead_code
from mvh.families import Categorical, Family

MAX_CLASSES = 4096
"""The largest number of classes of a single categorical unit that is enumerated."""
_MAX_ELEMENTS = 2**18
"""The size of the largest array that one example may need when a summand is evaluated at every class."""


def is_one_class(family: Family) -> bool:
    """Whether a block is a single categorical unit, whose states are the rows of the identity."""
    return isinstance(family, Categorical) and family.size == family.classes


def linear_in_one_hot_units(program: FlatJaxpr, types: Sequence[jax.ShapeDtypeStruct]) -> FlatJaxpr:
    """A program that equals this one on the support, and is linear in as many one-hot units as can be afforded.

    Args:
        program: a traced energy.
        types: those of its leaves.

    Returns:
        The new program, with `linearised` and `written` set; or the same one if there is nothing to rewrite.
    """
    current = program
    names = []
    for name, family in (program.visible | program.hidden).items():
        if is_one_class(family) and family.size <= MAX_CLASSES and (rewrite := _Rewrite(current, name)).applies():
            current = flatten(rewrite.energy, types, program.visible, program.hidden, program.inputs)
            names.append(name)
    return dataclasses.replace(current, linearised=tuple(names), written=program) if names else program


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

    def applies(self) -> bool:
        """Whether the energy is a nonlinear polynomial in the unit, and the linear form costs little enough."""
        if not 1 < self._degree(self.program.output) < math.inf:
            return False
        by_example = [slot for slot in self.summands if not self._has_table(slot)]
        if self.name in self.program.visible:
            return not by_example  # A view is mostly observed, so evaluating its other classes would be wasted.
        varying = [
            math.prod(self.program.shapes[slot])
            for summand in by_example
            for step in self._steps(summand)
            for slot in step.outputs
            if self._reads_others(slot)
        ]
        return self.blocks[self.name].size * max(varying, default=0) <= _MAX_ELEMENTS

    def energy(self, leaves: Sequence[Array], state: State) -> Array:
        """The rewritten energy of one example. What it computes and doesn't use is removed when it is traced."""
        program = self.program
        given = dict(zip(program.leaves, leaves, strict=True)) | {program.slots[n]: x for n, x in state.items()}
        values = run(program.steps, program.constants | given)
        linear = {slot: self._linear_summand(slot, values) for slot in sorted(self.summands)}
        return run(self.sums, values | linear)[program.output]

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

        def at(x: Array) -> Array:
            return run(steps, point | {unit: x})[slot]

        # The barrier stops the compiler from working out the identity ahead of time, which it does very slowly.
        classes = jax.nn.one_hot(jax.lax.optimization_barrier(jnp.arange(k.size)), k.size, dtype=k.dtype)
        table = jax.vmap(at)(classes.reshape(-1, *k.shape))
        if has_table:
            linear = values[slot] - at(k) + jnp.dot(k.ravel(), table, precision="highest")
        else:  # With the first class as the origin, the terms that don't read the unit stay free of it.
            linear = table[0] + jnp.dot(k.ravel(), table - table[0], precision="highest")
        return linear.astype(table.dtype)

    def _has_table(self, slot: int) -> bool:
        """Whether the part of a value that is nonlinear in the unit reads no other block."""
        nonlinear = (term for term in self.bounds[slot] if term[self.position] > 1)
        return all(sum(term[: len(self.blocks)]) == term[self.position] for term in nonlinear)

    def _steps(self, slot: int) -> list[Step]:
        """The steps from the unit to a value."""
        return [step for step in without_dead_code(self.program.steps, slot) if self._degree(step.outputs[0])]

    def _degree(self, slot: int) -> float:
        return max((term[self.position] for term in self.bounds.get(slot, ())), default=0)

    def _reads_others(self, slot: int) -> bool:
        """Whether a value depends on any other block."""
        others = [i for i in range(len(self.blocks)) if i != self.position]
        return any(term[i] for term in self.bounds.get(slot, ()) for i in others)
