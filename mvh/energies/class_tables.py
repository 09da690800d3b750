"""Evaluating a function of a one-hot unit at all of its classes, without multiplying by the identity matrix.

Mapping `k @ w` over the rows of the identity costs classes x classes x columns, although the result is just `w`. Here
the identity stays symbolic. A value that is a constant array, masked to the unit's class along one axis, is kept as
that array for as long as the operations treat the classes apart. Summing over that axis then gives a table with a row
for each class, and later operations are mapped over the rows. Any other use of the unit builds the identity after all.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.analysis import ELEMENTWISE, polynomial_operands, power
from mvh.energies.flat_jaxpr import Step, inline, run


class _Masked(NamedTuple):
    """At class j, this is `array` with zeros wherever the index along `axis` is not j."""

    array: Array
    axis: int
    is_unit: bool = False
    """Whether `array` is all ones, so that the value is the unit itself in another shape."""


class _Table(NamedTuple):
    """At class j, this is `rows[j]`."""

    rows: Array


def at_each_class(function: Callable[[Array], Any], shape: tuple[int, ...]) -> Any:
    """`jax.vmap(function)` over the values of a single one-hot unit of this shape, whose last axis is the classes."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(jax.ShapeDtypeStruct(shape, jnp.result_type(float)))
    steps, constants, (unit,), outputs = inline(closed)
    return jax.tree.unflatten(jax.tree.structure(result), tabulate(steps, constants, unit, shape, outputs))


def tabulate(
    steps: Iterable[Step], values: Mapping[int, Any], unit: int, shape: tuple[int, ...], outputs: Sequence[int]
) -> list[Array]:
    """Evaluate some steps at every class of a one-hot unit.

    Args:
        steps: operations, in order.
        values: slot -> value, for everything but the unit that they read and don't compute.
        unit: the unit's slot.
        shape: its shape, whose last axis is the classes.
        outputs: the slots that are wanted.

    Returns:
        For each of `outputs`, an array (classes, *its shape).
    """
    classes = shape[-1]
    identity = _Masked(jnp.ones(shape), len(shape) - 1, is_unit=True)
    known = {**values, unit: identity if classes > 1 else _Table(_rows(identity, classes))}
    for step in steps:
        operands = [known[slot] for slot in step.inputs]
        if not any(isinstance(x, _Masked | _Table) for x in operands):
            results = _apply(step, *operands)
        elif (symbolic := _symbolic(step, operands)) is not None:
            results = [symbolic]
        else:
            axes = tuple(0 if isinstance(x, _Masked | _Table) else None for x in operands)
            arrays = [x if axis is None else _rows(x, classes) for x, axis in zip(operands, axes, strict=True)]
            results = list(map(_Table, jax.vmap(functools.partial(_apply, step), axes)(*arrays)))
        known.update(zip(step.outputs, results, strict=True))
    return [_rows(known[slot], classes) for slot in outputs]


def _apply(step: Step, *operands: Any) -> list[Any]:
    """The results of one step. Its operands are given by position, since one slot may fill several."""
    places = tuple(range(-len(operands), 0))
    values = run([step._replace(inputs=places)], dict(zip(places, operands, strict=True)))
    return [values[slot] for slot in step.outputs]


def _rows(value: Any, classes: int) -> Array:
    """A value at each class, (classes, *its shape)."""
    if isinstance(value, _Table):
        return value.rows
    if not isinstance(value, _Masked):
        return jnp.broadcast_to(value, (classes, *jnp.shape(value)))
    # The barrier stops the compiler from working out the identity ahead of time, which it does very slowly.
    numbers = jax.lax.optimization_barrier(jnp.arange(classes))
    other_axes = [1 + axis for axis in range(value.array.ndim) if axis != value.axis]
    return jnp.where(jnp.expand_dims(numbers[:, None] == numbers, other_axes), value.array, 0)


def _symbolic(step: Step, operands: list[Any]) -> _Masked | _Table | None:
    """The result of a step on masked and constant operands, or None if it needs the identity itself."""
    masked = {i: x for i, x in enumerate(operands) if isinstance(x, _Masked)}
    if len({x.axis for x in masked.values()}) != 1 or any(isinstance(x, _Table) for x in operands):
        return None
    name = step.primitive.name
    params = step.params
    position, (array, axis, is_unit) = next(iter(masked.items()))
    arrays = [x.array if isinstance(x, _Masked) else x for x in operands]
    classes = array.shape[axis]

    if name == "argmax" and is_unit and tuple(params["axes"]) == (axis,):
        numbers = jnp.arange(classes, dtype=params["index_dtype"])
        return _Table(jax.lax.broadcast_in_dim(numbers, jnp.moveaxis(array, axis, 0).shape, (0,)))
    if not masked.keys() <= set(polynomial_operands(step)):
        return None
    if name == "reduce_sum" and axis in params["axes"]:
        others = tuple(other for other in params["axes"] if other != axis)
        return _Table(jnp.moveaxis(array.sum(others), axis - sum(other < axis for other in others), 0))
    if name == "dot_general":
        return _dot(step, arrays, position, axis) if len(masked) == 1 else None

    moved = _moved_axis(step, array.shape, axis)
    if moved is not None:
        return _Masked(_apply(step, *arrays)[0], moved, is_unit)
    if name == "reduce_sum":
        return _Masked(_apply(step, *arrays)[0], axis - sum(other < axis for other in params["axes"]))
    keeps_zeros = name in ("mul", "div") or power(step) or (name in ELEMENTWISE and len(masked) == len(operands))
    return _Masked(_apply(step, *arrays)[0], axis) if keeps_zeros else None


def _moved_axis(step: Step, shape: tuple[int, ...], axis: int) -> int | None:
    """Where a rearrangement puts one whole axis of its operand. None if the step is no such thing."""
    params = step.params
    match step.primitive.name:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return list(params["permutation"]).index(axis)
        case "squeeze":
            return axis - sum(other < axis for other in params["dimensions"])
        case "reshape" if params["dimensions"] is None:
            sizes = params["new_sizes"]
            before = math.prod(shape[:axis])
            return next((i for i, n in enumerate(sizes) if n == shape[axis] and math.prod(sizes[:i]) == before), None)
        case "slice" if params["strides"] is None or params["strides"][axis] == 1:
            return axis if params["limit_indices"][axis] - params["start_indices"][axis] == shape[axis] else None
        case "dynamic_slice":
            return axis if params["slice_sizes"][axis] == shape[axis] else None
    return None


def _dot(step: Step, arrays: list[Array], side: int, axis: int) -> _Masked | _Table:
    """A `dot_general` whose operand at position `side` is masked along `axis`."""
    summed, batch = step.params["dimension_numbers"]
    if axis in summed[side]:  # Only one term of the sum remains, so the classes become the first batch axis.
        i = list(summed[side]).index(axis)
        numbers = (
            tuple((*axes[:i], *axes[i + 1 :]) for axes in summed),
            tuple((axes[i], *others) for axes, others in zip(summed, batch, strict=True)),
        )
        return _Table(*_apply(step._replace(params=step.params | {"dimension_numbers": numbers}), *arrays))
    # The result's axes are the batch axes, then the other axes of each operand in turn.
    layout = [(side, other) for other in batch[side]]
    layout += [(i, a) for i in (0, 1) for a in range(jnp.ndim(arrays[i])) if a not in (*summed[i], *batch[i])]
    return _Masked(_apply(step, *arrays)[0], layout.index((side, axis)))
