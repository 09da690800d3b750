"""Tracing an energy to a flat list of primitive operations, which can be analysed and evaluated in parts."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Literal, Primitive

from mvh.energies.base import Blocks, Energy, State, doubled_inputs, inputs_of

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
"""Primitives that only wrap a function, and the parameter that holds it."""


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


def trace(energy: Energy) -> FlatJaxpr:
    """Trace `energy.energy` for one example.

    Like compiled code, the result is cached on everything but the values of the module's arrays.

    Args:
        energy: the model. Its arrays may be tracers.

    Returns:
        The energy as a function of the module's arrays, the blocks and the inputs.

    Raises:
        ValueError: if the energy has no blocks, is not a real scalar, or is not deterministic and stateless.
    """
    if not isinstance(energy, Energy):
        raise TypeError(f"Expected an instance of a subclass of mvh.Energy; got {energy!r}.")
    leaves, tree = jax.tree.flatten(energy)
    types = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in map(jax.typeof, leaves))
    return _trace(tree, types, jnp.result_type(float), jax.default_matmul_precision.value)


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


@functools.lru_cache(maxsize=256)
def _trace(
    tree: jax.tree_util.PyTreeDef, types: tuple[jax.ShapeDtypeStruct, ...], dtype: np.dtype, _precision: object
) -> FlatJaxpr:
    """`trace` for a flattened module. The matmul precision is an argument only so that it is part of the cache key."""
    abstract = jax.tree.unflatten(tree, types)
    _refuse_stateful_layers(abstract)
    title = type(abstract).__name__
    blocks = inputs_of(abstract) | abstract.blocks
    if doubled := doubled_inputs(abstract):
        warnings.warn(
            f"{title} has {doubled} in both self.inputs and self.visible, so they are modelled. To condition on them,"
            " take them out of self.visible; otherwise rename the attribute.",
            stacklevel=2,
        )
    if not abstract.blocks:
        raise ValueError(f"{title} has no blocks. Set self.visible to a mapping such as {{'x': mvh.Gaussian(4)}}.")

    def function(leaves: Sequence[jax.Array], values: Sequence[jax.Array]) -> jax.Array:
        return _checked_energy(jax.tree.unflatten(tree, leaves), dict(zip(blocks, values, strict=True)))

    closed = jax.make_jaxpr(function)(types, [jax.ShapeDtypeStruct(f.shape, dtype) for f in blocks.values()])
    builder = _Builder()
    slots = [builder.slot(var.aval) for var in closed.jaxpr.invars]
    (output,) = builder.inline(closed, slots)
    return FlatJaxpr(
        visible=Blocks(abstract.visible),
        hidden=Blocks(abstract.hidden),
        inputs=inputs_of(abstract),
        steps=_without_dead_code(builder.steps, output),
        shapes=tuple(builder.shapes),
        constants=builder.constants,
        leaves=tuple(slots[: len(types)]),
        slots=dict(zip(blocks, slots[len(types) :], strict=True)),
        output=output,
    )


def _refuse_stateful_layers(energy: Energy) -> None:
    """Name any layer that is random or keeps batch statistics, before it fails obscurely in the trace."""
    for path, node in nnx.iter_graph(energy):
        if isinstance(node, nnx.Dropout | nnx.BatchNorm):
            raise ValueError(
                f"{type(energy).__name__}.{'.'.join(map(str, path))} is a {type(node).__name__} layer, but an energy "
                "must be a deterministic function of one example. Remove it; nnx.LayerNorm can replace a normalisation."
            )


def _checked_energy(energy: Energy, state: State) -> jax.Array:
    """Call the user's method, and require that it leaves the module unchanged and returns a real scalar."""
    title = f"{type(energy).__name__}.energy"
    before = jax.tree.leaves(energy)
    value = energy.energy(dict(state))
    if list(map(id, jax.tree.leaves(energy))) != list(map(id, before)):
        raise ValueError(f"{title} changes its module or draws random numbers. It must be deterministic and stateless.")
    if not isinstance(value, jax.Array | np.ndarray | np.number | float | int):
        raise ValueError(f"{title} must return a scalar; it returned {type(value).__name__}.")
    if jnp.shape(value) != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"{title} must return a real scalar for one example; it returned {jnp.result_type(value)} of shape "
            f"{jnp.shape(value)}. Sum its terms."
        )
    return jnp.asarray(value, jnp.result_type(float))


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


def _without_dead_code(steps: Sequence[Step], output: int) -> tuple[Step, ...]:
    """The steps that the output depends on."""
    live = {output}
    kept = []
    for step in reversed(steps):
        if live.intersection(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return tuple(reversed(kept))
