"""Kinks at zero in a block whose family has a quadratic potential on each side of it.

`maximum(x, 0)`, `minimum(x, 0)` and `abs(x)` are linear in each element on each side of zero, and continuous there.
So if an energy with copies in their place is a separable quadratic, the real one is such a quadratic on each side.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from mvh.energies.degrees import Terms
from mvh.energies.program import Program, Step

_COPYING = {"copy", "reshape", "squeeze", "transpose", "broadcast_in_dim", "neg"}
"""Each element of the result is plus or minus one element of the only operand."""


def straightened(program: Program) -> Program | None:
    """The program, for analysis only, with a copy for each kink of a two-sided block. None if there are none."""
    signed = {program.slots[name] for name, family in (program.visible | program.hidden).items() if family._kinked}
    if not signed:
        return None
    zeros = {slot for slot, value in program.constants.items() if _is_zero(value)}
    steps = []
    for step in program.steps:
        name, others = step.primitive.name, [slot for slot in step.inputs if slot not in zeros]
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
    """The bound with degree 2 for the two-sided blocks at these positions, in the terms that read no other block.

    Where a kink multiplies another block the degree stays infinite: the mean of a kinked value is not its value at the
    mean, so mean field would be wrong.
    """

    def lowered(term: tuple[float, ...]) -> tuple[float, ...]:
        alone = sum(exponent > 0 for exponent in term[:n_blocks]) == 1
        return tuple(2 if alone and i in positions and e == math.inf else e for i, e in enumerate(term))

    return frozenset(map(lowered, terms))


def _is_zero(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and np.shape(value) == () and np.asarray(value).item() == 0
