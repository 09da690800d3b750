"""A traced energy as a flat list of primitive operations, which can be analysed and evaluated in parts."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from mvh.energies.base import Blocks, State

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
"""Primitives that only wrap a function, and the parameter that holds it."""
_SIGNS = {jax.lax.add_p: (1, 1), jax.lax.sub_p: (1, -1), jax.lax.neg_p: (-1,)}


class Step(NamedTuple):
    """One primitive operation. Its inputs and outputs are slots: indices into `FlatJaxpr.shapes`."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class FlatJaxpr:
    """The jaxpr of one example's energy, with nested calls inlined and dead code removed.

    Every value has a number, its slot.

    Attributes:
        visible: the energy's visible blocks.
        hidden: its hidden blocks.
        inputs: its input blocks.
        steps: the operations, in the order of evaluation.
        shapes: the shape of each slot.
        constants: slot -> value, for literals and arrays that the energy closes over.
        leaves: the slot of each of the module's arrays, in the order of `jax.tree.leaves`.
        slots: the slot of each block and each input, by name.
        output: the slot of the scalar energy.
        linearised: the one-hot units in which this program was rewritten to be linear. See `one_hot.py`.
        written: the program before that, if there are any. The two agree wherever those units are one-hot.
        compact: if the last of those units is evaluated at every class for each example, a cheaper program that is
            right only where that unit is one-hot. The two programs share their slots.
        workspace: the size of the largest array that one example needs for such evaluations, or 0.
    """

    visible: Blocks
    hidden: Blocks
    inputs: Blocks
    steps: tuple[Step, ...]
    shapes: tuple[tuple[int, ...], ...]
    constants: dict[int, Any]
    leaves: tuple[int, ...]
    slots: dict[str, int]
    output: int
    linearised: tuple[str, ...] = ()
    written: "FlatJaxpr | None" = None
    compact: "FlatJaxpr | None" = None
    workspace: int = 0


def flatten(
    function: Callable[[Sequence[jax.Array], State], jax.Array | tuple[jax.Array, jax.Array]],
    types: Sequence[jax.ShapeDtypeStruct],
    visible: Blocks,
    hidden: Blocks,
    inputs: Blocks,
) -> FlatJaxpr:
    """Trace `function(leaves, state)`, the scalar energy of one example, for leaves of these types.

    If the function gives a second scalar, that is the output of the `compact` program.
    """
    blocks = inputs | visible | hidden
    example = [jax.ShapeDtypeStruct(family.shape, jnp.result_type(float)) for family in blocks.values()]
    closed = jax.make_jaxpr(lambda leaves, x: function(leaves, dict(zip(blocks, x, strict=True))))(types, example)
    builder = _Builder()
    slots = [builder.slot(var.aval) for var in closed.jaxpr.invars]
    output, *others = builder.inline(closed, slots)
    program = FlatJaxpr(
        visible=visible,
        hidden=hidden,
        inputs=inputs,
        steps=without_dead_code(builder.steps, output),
        shapes=tuple(builder.shapes),
        constants=builder.constants,
        leaves=tuple(slots[: len(types)]),
        slots=dict(zip(blocks, slots[len(types) :], strict=True)),
        output=output,
    )
    if not others:
        return program
    compact = dataclasses.replace(program, steps=without_dead_code(builder.steps, *others), output=others[0])
    return dataclasses.replace(program, compact=compact)


def inline(closed: Any) -> tuple[tuple[Step, ...], dict[int, Any], list[int], list[int]]:
    """Any closed jaxpr as its steps, its constants by slot, the slots of its arguments and those of its results."""
    builder = _Builder()
    arguments = [builder.slot(var.aval) for var in closed.jaxpr.invars]
    results = builder.inline(closed, arguments)
    return without_dead_code(builder.steps, *results), builder.constants, arguments, results


def run(steps: Iterable[Step], values: dict[int, Any]) -> dict[int, Any]:
    """Evaluate some steps.

    Args:
        steps: operations, in order.
        values: slot -> value, for everything that they read and don't compute.

    Returns:
        A copy of `values`, with the steps' results added.
    """
    values = dict(values)
    for primitive, params, inputs, outputs in steps:
        result = primitive.bind(*(values[slot] for slot in inputs), **primitive.get_bind_params(params))
        values.update(zip(outputs, result if primitive.multiple_results else [result], strict=True))
    return values


class _Builder:
    """Flattens nested jaxprs into one list of steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.shapes: list[tuple[int, ...]] = []
        self.constants: dict[int, Any] = {}

    def slot(self, aval: jax.core.AbstractValue) -> int:
        """A new slot for a value of this type."""
        if isinstance(aval, jax.ref.AbstractRef):  # Values would flow through it unseen by the analysis.
            raise ValueError("An energy can't use mutable array references. Use x.at[...] updates instead.")
        self.shapes.append(getattr(aval, "shape", ()))
        return len(self.shapes) - 1

    def constant(self, aval: jax.core.AbstractValue, value: Any) -> int:
        """A new slot that holds a known value."""
        slot = self.slot(aval)
        self.constants[slot] = value
        return slot

    def inline(self, function: Any, arguments: Sequence[int]) -> list[int]:
        """Append the steps of a jaxpr, open or closed, applied to these slots. Returns the slots of its results."""
        jaxpr = getattr(function, "jaxpr", function)
        consts = getattr(function, "consts", ())
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        slots |= {var: self.constant(var.aval, value) for var, value in zip(jaxpr.constvars, consts, strict=True)}

        def read(atom: Any) -> int:
            return self.constant(atom.aval, atom.val) if isinstance(atom, Literal) else slots[atom]

        for eqn in jaxpr.eqns:
            inputs = tuple(map(read, eqn.invars))
            if eqn.primitive.name in _CALLS and _CALLS[eqn.primitive.name] in eqn.params:
                outputs = self.inline(eqn.params[_CALLS[eqn.primitive.name]], inputs)
            else:
                outputs = [self.slot(var.aval) for var in eqn.outvars]
                self.steps.append(self.simplified(Step(eqn.primitive, eqn.params, inputs, tuple(outputs))))
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def simplified(self, step: Step) -> Step:
        """Rewrite `x ** 2.0` as `x ** 2`, which the analysis recognises as a polynomial."""
        exponent = self.constants.get(step.inputs[1]) if step.primitive is jax.lax.pow_p else None
        if exponent is None or isinstance(exponent, jax.core.Tracer) or np.shape(exponent) != ():
            return step
        y = np.asarray(exponent).item()
        if y not in (1, 2):
            return step
        return Step(jax.lax.integer_pow_p, {"y": int(y.real)}, step.inputs[:1], step.outputs)


def without_dead_code(steps: Sequence[Step], *outputs: int) -> tuple[Step, ...]:
    """The steps that these slots depend on."""
    live = set(outputs)
    kept = []
    for step in reversed(steps):
        if live.intersection(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return tuple(reversed(kept))


def summands(program: FlatJaxpr) -> dict[int, int]:
    """The energy as a sum: the slot of each scalar term -> how often it is added, less how often it is subtracted."""
    counts = {program.output: 1}
    for step in reversed(program.steps):
        if step.primitive in _SIGNS and step.outputs[0] in counts:
            count = counts.pop(step.outputs[0])
            for slot, sign in zip(step.inputs, _SIGNS[step.primitive], strict=True):
                counts[slot] = counts.get(slot, 0) + sign * count
    return counts
