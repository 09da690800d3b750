"""Checks on an energy as a piece of code."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from mvh.energies.program import trace
from mvh.testing.checklist import require
from mvh.testing.specimen import Specimen, pick, values


def purity(s: Specimen) -> None:
    """The energy is a function of the module's arrays and the state, and of nothing else."""
    state, remedy = pick(s.draws, slice(8)), "It is traced once and compiled, so its Python side runs only then."

    def watched(energy: Any, state: Any) -> jax.Array:
        before: object
        before, found = jax.tree.structure(energy), values(energy, state)
        require(before == jax.tree.structure(energy), "it sets an attribute of its module", f"Don't. {remedy}")
        return found

    traces = [jax.jit(functools.partial(watched)).trace(s.energy, state) for _ in range(2)]
    constants = [
        [np.asarray(x).tobytes() for x in t.jaxpr.consts if isinstance(x, np.ndarray | jax.Array)] for t in traces
    ]
    if str(traces[0].jaxpr) == str(traces[1].jaxpr) and constants[0] == constants[1]:
        first, second = s.energies(state), s.energies(state)  # A callback may still differ.
    else:
        first, second = (np.asarray(t.lower().compile()(s.energy, state))[:, 0] for t in traces)
    remedy = f"Take out its random numbers, counters and changing globals. {remedy}"
    require(np.array_equal(first, second, equal_nan=True), "the same state gives two different energies", remedy)


def blocks_used(s: Specimen) -> None:
    """The energy reads every block and input, and every hidden block has some bearing on a view."""
    unread = unread_blocks(s.energy)
    require(not unread, f"it never reads the blocks {unread}", "Add their terms, or take the blocks out.")
    reached = set(s.energy.visible)
    for _ in s.blocks:
        reached = reached.union(*(s.structure.neighbours[name] for name in reached))
    adrift = [name for name in s.energy.hidden if s.energy.visible and name not in reached]
    require(not adrift, f"no term links the hidden blocks {adrift} to a view", "Add a coupling, or take them out.")


def parameters_used(s: Specimen) -> None:
    """The energy reads every parameter. A layer of mvh's or Flax's counts as read if any of its parameters is."""
    program, graph = trace(s.energy), jax.tree.structure(s.energy)
    read = _read_slots(s.energy)
    flags = jax.tree.unflatten(graph, [slot in read or 0 in program.shapes[slot] for slot in program.leaves])
    unread = list(_unread(flags, ()))
    remedy = "They would never be trained. Add their terms, or take them out."
    require(not unread, f"it never reads the parameters {unread}", remedy)


def unread_blocks(energy: Any) -> list[str]:
    """The blocks and inputs that play no part in the energy's value."""
    read = _read_slots(energy)
    return [name for name, slot in trace(energy).slots.items() if slot not in read]


def _read_slots(energy: Any) -> set[int]:
    program = trace(energy)
    return {program.output, *(slot for step in program.steps for slot in step.inputs)}


def _unread(node: Any, path: tuple[str, ...]) -> Iterator[str]:
    """The paths of the unread parameters and layers, in a module whose leaves say whether they are read."""
    is_layer = isinstance(node, nnx.Module) and type(node).__module__.startswith(("mvh.energies.", "flax.nnx.nn."))
    if isinstance(node, nnx.Param) or is_layer:
        params = [x for x in jax.tree.leaves(node, lambda x: isinstance(x, nnx.Param)) if isinstance(x, nnx.Param)]
        if params and not any(jax.tree.leaves(params)) and jax.tree.leaves(params):
            yield ".".join(path)
        return
    for keys, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
        if keys:
            yield from _unread(child, (*path, jax.tree_util.keystr(keys, simple=True)))
