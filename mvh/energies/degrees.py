"""Upper bounds on how a value depends on the blocks: polynomial degrees, and which blocks multiply which.

A bound is a set of terms. A term gives each block an exponent, infinite for "any function of the block", and stands
for every product with those exponents or lower ones. The value is a sum of such products.
"""

import functools
import math
import operator
from collections.abc import Iterable

from mvh.energies.program import Step

Term = tuple[float, ...]
Terms = frozenset[Term]

_MOST_PRODUCTS = 10_000

ELEMENTWISE = {"add", "add_any", "sub", "neg", "copy", "convert_element_type", "sharding_constraint", "name"}
"""Linear, and element i of the result reads element i of each operand."""

REARRANGING = {"broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze", "stack", "tile"}
REARRANGING |= {"transpose", "unstack"}
"""Each element of the result is a copy of one element of an operand, and so it is for those in `INDEXING`."""

INDEXING = {"gather": (0,), "dynamic_slice": (0,), "dynamic_update_slice": (0, 1)}
"""Primitive -> the operands that are data, not indices."""

PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}

_SUMMING = {"reduce_sum", "cumsum", "reduce_window_sum"}
_PARTLY_LINEAR = INDEXING | {"div": (0,), "triangular_solve": (1,), "scatter-add": (0, 2), "scatter-sub": (0, 2)}


def power(step: Step) -> int | None:
    """The exponent, if the step raises its operand to a positive whole power."""
    if step.primitive.name == "square":
        return 2
    return step.params["y"] if step.primitive.name == "integer_pow" and step.params["y"] > 0 else None


def polynomial_operands(step: Step) -> tuple[int, ...]:
    """The positions of the operands in which the step is known to be a polynomial, with exact derivatives."""
    name, every = step.primitive.name, tuple(range(len(step.inputs)))
    result_type = step.params.get("new_dtype", step.params.get("preferred_element_type", step.params.get("out_dtype")))
    if result_type is not None and "float" not in str(result_type):
        return ()
    if name in ELEMENTWISE | REARRANGING | PRODUCTS | _SUMMING or power(step):
        return every
    if name == "select_n":
        return every[1:]
    if name == "scatter" and step.params["unique_indices"]:
        return (0, 2)
    return _PARTLY_LINEAR.get(name, ())


def propagate(step: Step, operands: list[Terms]) -> Terms:
    """The bound on each of a step's results."""
    if exponent := power(step):
        return functools.reduce(_product, operands * exponent)
    known = polynomial_operands(step)
    if known and step.primitive.name in PRODUCTS:
        return _product(*operands)
    bound = frozenset[Term]().union(*(operands[i] for i in known))
    if others := [term for i, terms in enumerate(operands) if i not in known for term in terms]:
        anything = frozenset({tuple(math.inf if exponent else 0 for exponent in _envelope(others))})
        return _product(bound, anything) if bound else anything
    return bound


def _product(left: Terms, right: Terms) -> Terms:
    if len(left) * len(right) > _MOST_PRODUCTS:
        left, right = frozenset({_envelope(left)}), frozenset({_envelope(right)})
    return frozenset(tuple(map(operator.add, a, b)) for a in left for b in right)


def _envelope(terms: Iterable[Term]) -> Term:
    """One term that stands for all of these."""
    return tuple(map(max, zip(*terms, strict=True)))
