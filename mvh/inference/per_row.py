"""Inference on a batch whose rows may each have inputs of their own, and so an energy of their own."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from mvh.energies.base import State
from mvh.energies.batching import bounded_map
from mvh.energies.staging import Staged
from mvh.families.enumeration import n_states
from mvh.inference.core import Masks
from mvh.inference.layout import Layout, posterior_layout
from mvh.inference.solver import Solver


def solve_rows(
    staged: Staged,
    held: Collection[str],
    function: Callable[..., Any],
    free: Masks,
    state: State,
    *rows: Any,
    plan: Layout | None = None,
) -> Any:
    """`function(solver, free, state, *rows)` for each row, with a solver for the inputs in that row of `state`.

    `held` and `plan` are as for `Solver`, and `free` as for `Solver.map`. Work that depends on neither the inputs nor
    a row's own mask, such as a factorisation, is shared by the rows.
    """
    if not staged.inputs:
        solver = Solver(staged, held, plan)
        return solver.map(functools.partial(function, solver), free, state, *rows)
    chosen, blocks = plan or posterior_layout(staged, held), staged.blocks
    own = {name: mask for name, mask in free.items() if mask.ndim > len(blocks[name].unit_shape)}

    def one(row: tuple) -> Any:
        return function(Solver(staged.given(row[1]), held, chosen), {**free, **row[0]}, *row[1:])

    elements = sum(family.size for family in (staged.inputs | blocks).values())
    gaussian = (*chosen.dense, *chosen.diagonal)
    if any(name in own for name in gaussian) or not staged.structure.constant_curvature(chosen.core):
        elements *= 1 + sum(blocks[name].size for name in chosen.dense)
    if chosen.switch:
        elements += (n_states(blocks[chosen.switch]) or 0) * sum(blocks[name].size for name in chosen.leaves)
    return bounded_map(one, (own, state, *rows), elements=elements)
