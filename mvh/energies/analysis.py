"""Static analyses of a traced energy, from which `structure` proves the form of each conditional.

Each analysis is conservative: an operation that it doesn't know counts as the worst case.

**Degrees** (`propagate`). Each value gets an upper bound on its polynomial degree in the blocks. A bound is a set of
monomials. A monomial gives each block an exponent, which is infinite for an arbitrary function of the block, and stands
for every product with those exponents or lower ones. The value is a sum of such products.

**Separability** (`first_cross_term`). An energy that is at most quadratic in a block leaves its units independent if it
is a sum of terms that each read one element. Every element of every intermediate value gets a label that says how it
reads the block. An array of labels has its value's rank, but keeps length 1 along axes where it is constant, so that
broadcasts cost nothing.

**Kinks** (`without_kinks`). `maximum(x, 0)`, `minimum(x, 0)` and `abs(x)` are continuous, and linear in each element on
each side of zero. So if an energy is a separable quadratic with the identity in their place, the real energy is a
separable quadratic on each side of zero. That is the form that a piecewise quadratic family needs.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from mvh.energies.flat_jaxpr import FlatJaxpr, Step

Term = tuple[float, ...]
"""A monomial: the exponent of each block."""

Terms = frozenset[Term]
"""A bound on a value: it is a sum of products that each have at most the exponents of one of these."""

Shape = tuple[int, ...]

# What the analyses know about JAX's primitives.

ELEMENTWISE = {"add", "add_any", "sub", "neg", "copy", "convert_element_type", "sharding_constraint", "name"}
"""Linear, and element i of the result reads element i of each operand."""

REARRANGING = {"broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze", "stack", "tile"}
REARRANGING |= {"transpose", "unstack"}
"""Each element of the result is a copy of one element of an operand."""

INDEXING = {"gather": (0,), "dynamic_slice": (0,), "dynamic_update_slice": (0, 1)}
"""Primitives that rearrange by an array of indices, each with the positions of the operands that are data."""

PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
"""Bilinear in their two operands."""

_SUMMING = {"reduce_sum", "cumsum", "reduce_window_sum"}
_PARTLY_LINEAR = INDEXING | {"div": (0,), "triangular_solve": (1,), "scatter-add": (0, 2), "scatter-sub": (0, 2)}
"""Primitives that are linear in some of their operands, each with the positions of those."""


# Polynomial degrees.

_MOST_PRODUCTS = 10_000
"""A product of bounds with more terms than this is replaced by one looser term."""


def power(step: Step) -> int | None:
    """The exponent, if the step raises its operand to a positive whole power."""
    if step.primitive.name == "square":
        return 2
    return step.params["y"] if step.primitive.name == "integer_pow" and step.params["y"] > 0 else None


def polynomial_operands(step: Step) -> tuple[int, ...]:
    """The positions of the operands in which the step is known to be a polynomial, with exact derivatives."""
    name = step.primitive.name
    every = tuple(range(len(step.inputs)))
    result_type = step.params.get("new_dtype", step.params.get("preferred_element_type", step.params.get("out_dtype")))
    if result_type is not None and "float" not in str(result_type):
        return ()
    if name in ELEMENTWISE | REARRANGING | PRODUCTS | _SUMMING or power(step):
        return every
    if name == "select_n":
        return every[1:]
    if name == "scatter" and step.params["unique_indices"]:
        return (0, 2)
    if name == "custom_linear_solve":  # The right-hand sides follow the arrays that define the matrix.
        return every[sum(step.params["const_lengths"]) :]
    return _PARTLY_LINEAR.get(name, ())


def propagate(step: Step, operands: list[Terms]) -> Terms:
    """Bound the degrees of a step's results.

    Args:
        step: the operation.
        operands: the bound on each of its inputs.

    Returns:
        One bound, which holds for all of its results.
    """
    if exponent := power(step):
        return functools.reduce(_product, operands * exponent)
    known = polynomial_operands(step)
    if known and step.primitive.name in PRODUCTS:
        return _product(*operands)
    bound = frozenset[Term]().union(*(operands[i] for i in known))
    others = [term for i, terms in enumerate(operands) if i not in known for term in terms]
    if others:
        arbitrary = frozenset({tuple(math.inf if exponent else 0 for exponent in _envelope(others))})
        return _product(bound, arbitrary) if bound else arbitrary
    return bound


def degree_bounds(program: FlatJaxpr) -> dict[int, Terms]:
    """Slot -> its bound, with an exponent for each block and then for each input. Slots that read none are left out."""
    blocks = program.visible | program.hidden
    variables = (*blocks, *program.inputs)
    constant = frozenset({(0,) * len(variables)})
    bounds: dict[int, Terms] = {}
    for name, slot in program.slots.items():
        degree = 1 if name in blocks else math.inf  # All that matters of an input is which terms it enters.
        bounds[slot] = frozenset({tuple(degree if other == name else 0 for other in variables)})
    for step in program.steps:
        if any(slot in bounds for slot in step.inputs):
            bound = propagate(step, [bounds.get(slot, constant) for slot in step.inputs])
            bounds.update(dict.fromkeys(step.outputs, bound))
    return bounds


def _product(left: Terms, right: Terms) -> Terms:
    """The bound on a product of two values."""
    if len(left) * len(right) > _MOST_PRODUCTS:
        left = frozenset({_envelope(left)})
        right = frozenset({_envelope(right)})
    return frozenset(tuple(map(operator.add, a, b)) for a in left for b in right)


def _envelope(terms: Iterable[Term]) -> Term:
    """One monomial that bounds all of these: the largest exponent of each block."""
    return tuple(map(max, zip(*terms, strict=True)))


# Separability. A label between NONE and SUM marks a function of a single element of the block, and equal labels mean
# the same element.

NONE = -1
"""The label of an element that doesn't read the block."""

SUM = 2**62
"""The label of a sum of terms that each read one element of the block."""

CROSS_TERM = 2**62 + 1
"""The label of anything else: it may contain a product of different elements."""

_MOST_LABELS = 2**24
"""A larger array of labels is replaced by one label that is safe for every element."""


def first_cross_term(program: FlatJaxpr, *names: str) -> Step | None:
    """Find the first operation that multiplies different elements of a block.

    Args:
        program: an energy that is a polynomial in the block.
        names: the block. Several blocks of one shape count as one, whose element i is element i of each.

    Returns:
        The operation, or None if the energy is separable in the block.
    """
    block_slots = [program.slots[name] for name in names]
    labels = {slot: np.arange(math.prod(program.shapes[slot])).reshape(program.shapes[slot]) for slot in block_slots}
    first = None
    for step in program.steps:
        if any(slot in labels for slot in step.inputs):
            shapes = [program.shapes[slot] for slot in step.inputs]
            operands = [labels.get(slot, _uniform(NONE, program.shapes[slot])) for slot in step.inputs]
            results = _propagate_labels(step, operands, shapes, [program.shapes[slot] for slot in step.outputs])
            labels.update(zip(step.outputs, map(np.asarray, results), strict=True))
            if first is None and _worst(results) == CROSS_TERM:
                first = step
    return first if labels.get(program.output, NONE) == CROSS_TERM else None


def _propagate_labels(
    step: Step, operands: list[np.ndarray], shapes: list[Shape], results: list[Shape]
) -> list[np.ndarray]:
    """The labels of a step's results, from the labels and shapes of its operands and the shapes of the results."""
    name = step.primitive.name
    params = step.params
    if exponent := power(step):
        return [operands[0] if exponent == 1 else _multiply(operands[0], operands[0])]
    if name in ELEMENTWISE or name in ("div", "select_n"):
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
    if (name in REARRANGING or name in INDEXING) and max(map(math.prod, results)) <= _MOST_LABELS:
        whole = [np.broadcast_to(labels, shape) for labels, shape in zip(operands, shapes, strict=True)]
        moved = _rearrange(name, params, whole)
        if moved is not None:
            return moved
        if worst < SUM:  # Each element reads one unknown element of the block, so it gets a label of its own.
            pairs = zip(step.outputs, results, strict=True)
            return [((slot + 1) << 32) + np.arange(math.prod(shape)).reshape(shape) for slot, shape in pairs]
    if name in PRODUCTS and all(_worst([labels]) != NONE for labels in operands):
        worst = CROSS_TERM
    return [_uniform(max(worst, SUM), shape) for shape in results]


def _rearrange(name: str, params: dict[str, Any], operands: list[np.ndarray]) -> list[np.ndarray] | None:
    """Apply a rearranging primitive to the labels themselves. None if it has no NumPy counterpart here."""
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
    """The same label for every element of a value of this shape."""
    return np.full((1,) * len(shape), label, np.int64)


def _worst(arrays: list[np.ndarray]) -> int:
    """The highest label in these arrays, which is the one that says least."""
    return max(int(np.max(labels, initial=NONE)) for labels in arrays)


def _add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The labels of an elementwise sum."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    if math.prod(shape) > _MOST_LABELS:
        return _uniform(max(_worst([a, b]), SUM), shape)
    higher = np.maximum(a, b)
    return np.where((a == b) | (np.minimum(a, b) == NONE), higher, np.maximum(higher, SUM))


def _multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The labels of an elementwise product."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    if math.prod(shape) > _MOST_LABELS:
        return _uniform(CROSS_TERM, shape)
    return np.where(((a == b) & (a < SUM)) | (np.minimum(a, b) == NONE), np.maximum(a, b), CROSS_TERM)


def _sum(labels: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The labels of a sum over some axes."""
    highest = np.max(labels, axes, keepdims=True, initial=NONE)
    one_element = np.all((labels == highest) | (labels == NONE), axes, keepdims=True)
    return np.where(one_element, highest, np.maximum(highest, SUM)).squeeze(axes)


def _dot(a: np.ndarray, b: np.ndarray, dimension_numbers: jax.lax.DotDimensionNumbers) -> np.ndarray:
    """The labels of a `dot_general`.

    The operands are laid out as (batch, free in a, free in b, contracted) and multiplied. The last group is summed.
    """
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    free_a = [axis for axis in range(a.ndim) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*summed_b, *batch_b)]
    first, second, third = np.cumsum([len(batch_a), len(free_a), len(free_b)]).tolist()  # Where each group ends.
    a = np.expand_dims(a.transpose([*batch_a, *free_a, *summed_a]), tuple(range(second, third)))
    b = np.expand_dims(b.transpose([*batch_b, *free_b, *summed_b]), tuple(range(first, second)))
    return _sum(_multiply(a, b), tuple(range(third, third + len(summed_a))))


# Kinks at zero.

_COPYING = {"copy", "reshape", "squeeze", "transpose", "broadcast_in_dim", "neg"}
"""Each element of the result is plus or minus one element of the only operand."""


def without_kinks(program: FlatJaxpr) -> FlatJaxpr | None:
    """The program with the identity in place of each kink at zero in a piecewise quadratic block.

    The result is for analysis only. It is None if there are no such kinks.
    """
    # The slots in which each element is plus or minus one element of such a block, or a kink of one.
    signed = {
        program.slots[name]
        for name, family in (program.visible | program.hidden).items()
        if family.is_piecewise_quadratic
    }
    if not signed:
        return None
    zeros = {slot for slot, value in program.constants.items() if _is_zero(value)}
    steps = []
    for step in program.steps:
        name = step.primitive.name
        others = [slot for slot in step.inputs if slot not in zeros]
        if not others and name in (*_COPYING, "convert_element_type"):
            zeros.update(step.outputs)
        elif len(others) == 1 and others[0] in signed:
            if name in ("max", "min", "abs") and program.shapes[others[0]] == program.shapes[step.outputs[0]]:
                step = Step(jax.lax.copy_p, {}, (others[0],), step.outputs)
            if step.primitive.name in _COPYING:
                signed.update(step.outputs)
        steps.append(step)
    changed = any(new is not old for new, old in zip(steps, program.steps, strict=True))
    return dataclasses.replace(program, steps=tuple(steps)) if changed else None


def as_quadratic(terms: Terms, positions: Collection[int], n_blocks: int) -> Terms:
    """Lower to 2 the infinite degree that kinks give to some blocks, in the monomials that read no other block.

    Where a kink multiplies another block the degree stays infinite: the mean of a rectified value is not its value at
    the mean, so mean field would be wrong.

    Args:
        terms: the bound on the energy.
        positions: the indices of the blocks that are proved to be quadratic on each side of zero.
        n_blocks: the number of blocks. Later exponents belong to inputs.
    """

    def lowered(term: Term) -> Term:
        alone = sum(exponent > 0 for exponent in term[:n_blocks]) == 1
        return tuple(2 if alone and i in positions and e == math.inf else e for i, e in enumerate(term))

    return frozenset(map(lowered, terms))


def _is_zero(value: Any) -> bool:
    """Whether a constant is the scalar 0."""
    return not isinstance(value, jax.core.Tracer) and np.shape(value) == () and np.asarray(value).item() == 0
