"""Whether an energy that is at most quadratic in a block is a sum of terms that each read one of its elements.

Every element of every intermediate value gets a label: `NONE` if it doesn't read the block, a number if it reads a
single element (equal numbers mean the same element), `SUM` for a sum of such terms, `TANGLED` otherwise. An array of
labels has its value's rank but keeps length 1 along axes where it is constant, so broadcasts cost nothing.
"""

import functools
import math
from typing import Any

import numpy as np

from mvh.energies import degrees
from mvh.energies.program import Program, Step

NONE, SUM, TANGLED = -1, 2**62, 2**62 + 1

_MOST_LABELS = 2**24
"""Larger arrays of labels give way to one label that is safe for every element."""

Shape = tuple[int, ...]


def tangling_step(program: Program, *names: str) -> Step | None:
    """The operation that multiplies different elements of the block, or None if the energy is separable in it.

    The energy must be a polynomial in the block. Several blocks of one shape count as one, whose element i is element i
    of each.
    """
    starts = [program.slots[name] for name in names]
    labels = {start: np.arange(math.prod(program.shapes[start])).reshape(program.shapes[start]) for start in starts}
    culprit = None
    for step in program.steps:
        if any(slot in labels for slot in step.inputs):
            shapes = [program.shapes[slot] for slot in step.inputs]
            operands = [labels.get(slot, _uniform(NONE, program.shapes[slot])) for slot in step.inputs]
            results = _propagate(step, operands, shapes, [program.shapes[slot] for slot in step.outputs])
            labels.update(zip(step.outputs, map(np.asarray, results), strict=True))
            if culprit is None and _worst(results) == TANGLED:
                culprit = step
    return culprit if labels.get(program.output, NONE) == TANGLED else None


def _propagate(step: Step, operands: list[np.ndarray], shapes: list[Shape], results: list[Shape]) -> list[np.ndarray]:
    name, params = step.primitive.name, step.params
    if exponent := degrees.power(step):
        return [operands[0] if exponent == 1 else _multiply(operands[0], operands[0])]
    if name in degrees.ELEMENTWISE or name in ("div", "select_n"):
        return [functools.reduce(_add, operands)]
    if name == "mul":
        return [_multiply(*operands)]
    if name == "dot_general":
        return [_dot(operands[0], operands[1], params["dimension_numbers"])]
    if name == "reduce_sum":
        return [_sum(operands[0], tuple(params["axes"]))]
    if name == "broadcast_in_dim" and list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"]):
        new_axes = set(range(len(results[0]))) - set(params["broadcast_dimensions"])
        return [np.expand_dims(operands[0], tuple(new_axes))]
    if name == "transpose":
        return [operands[0].transpose(params["permutation"])]
    worst = _worst(operands)
    if (name in degrees.REARRANGING or name in degrees.INDEXING) and max(map(math.prod, results)) <= _MOST_LABELS:
        whole = [np.broadcast_to(labels, shape) for labels, shape in zip(operands, shapes, strict=True)]
        if (moved := _rearrange(name, params, whole)) is not None:
            return moved
        if worst < SUM:  # Each element reads one element of the block, we can't say which: give it a label of its own.
            pairs = zip(step.outputs, results, strict=True)
            return [((slot + 1) << 32) + np.arange(math.prod(shape)).reshape(shape) for slot, shape in pairs]
    if name in degrees.PRODUCTS and all(_worst([labels]) != NONE for labels in operands):
        worst = TANGLED
    return [_uniform(max(worst, SUM), shape) for shape in results]


def _rearrange(name: str, params: dict[str, Any], operands: list[np.ndarray]) -> list[np.ndarray] | None:
    x = operands[0]
    match name:
        case "reshape" if params["dimensions"] is None:
            return [x.reshape(params["new_sizes"])]
        case "squeeze":
            return [x.squeeze(tuple(params["dimensions"]))]
        case "rev":
            return [np.flip(x, tuple(params["dimensions"]))]
        case "slice":
            strides = params["strides"] or (1,) * x.ndim
            return [x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "concatenate":
            return [np.concatenate(operands, params["dimension"])]
        case "stack":
            return [np.stack(operands, params["axis"])]
        case "unstack":
            return list(np.moveaxis(x, params["axis"], 0))
    return None


def _uniform(label: int, shape: Shape) -> np.ndarray:
    return np.full((1,) * len(shape), label, np.int64)


def _worst(arrays: list[np.ndarray]) -> int:
    return max(int(np.max(labels, initial=NONE)) for labels in arrays)


def _add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if math.prod(shape := np.broadcast_shapes(a.shape, b.shape)) > _MOST_LABELS:
        return _uniform(max(_worst([a, b]), SUM), shape)
    higher = np.maximum(a, b)
    return np.where((a == b) | (np.minimum(a, b) == NONE), higher, np.maximum(higher, SUM))


def _multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if math.prod(shape := np.broadcast_shapes(a.shape, b.shape)) > _MOST_LABELS:
        return _uniform(TANGLED, shape)
    return np.where(((a == b) & (a < SUM)) | (np.minimum(a, b) == NONE), np.maximum(a, b), TANGLED)


def _sum(labels: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    highest = np.max(labels, axes, keepdims=True, initial=NONE)
    alike = np.all((labels == highest) | (labels == NONE), axes, keepdims=True)
    return np.where(alike, highest, np.maximum(highest, SUM)).squeeze(axes)


def _dot(a: np.ndarray, b: np.ndarray, dimension_numbers: Any) -> np.ndarray:
    """Lay both out as (batch, free in a, free in b, contracted), multiply, and sum the last group."""
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    free_a = [axis for axis in range(a.ndim) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*summed_b, *batch_b)]
    first, second, third = np.cumsum([len(batch_a), len(free_a), len(free_b)]).tolist()
    a = np.expand_dims(a.transpose([*batch_a, *free_a, *summed_a]), tuple(range(second, third)))
    b = np.expand_dims(b.transpose([*batch_b, *free_b, *summed_b]), tuple(range(first, second)))
    return _sum(_multiply(a, b), tuple(range(third, third + len(summed_a))))
