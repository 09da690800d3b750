"""Recognising an energy that is one term and nothing else, and so can use that term's own algorithms."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from mvh.energies.base import Energy, has_penalty, inputs_of
from mvh.energies.terms import term_calls

Term = TypeVar("Term", bound=nnx.Module)


def sole_term(energy: Energy, kind: type[Term]) -> Term | None:
    """The energy's term of this class, if it is the whole energy. The term must be called on the dict of all blocks."""
    terms = [node for _, node in nnx.iter_graph(energy) if isinstance(node, kind)]
    return terms[0] if len(terms) == 1 and is_whole_energy(terms[0], energy) else None


def is_whole_energy(term: nnx.Module, energy: Energy) -> bool:
    """Whether a term has all the energy's blocks and inputs, and the energy neither scales it nor adds to it."""
    path = _path_of(term, energy)
    leaves, tree = jax.tree.flatten(energy)
    return _is_whole(path, tree, tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(jax.typeof, leaves)))


@functools.lru_cache(maxsize=256)
def _is_whole(path: tuple, tree: jax.tree_util.PyTreeDef, types: tuple[jax.ShapeDtypeStruct, ...]) -> bool:
    """`is_whole_energy` for a flattened energy. It compares the programs that the two trace to."""

    def program(function: Callable[[Energy, Mapping[str, Any]], Any]) -> str:
        return str(jax.make_jaxpr(lambda leaves, s: function(jax.tree.unflatten(tree, leaves), s))(types, state))

    announced: list[set] = []

    def record(leaves: Any) -> None:
        energy = jax.tree.unflatten(tree, leaves)
        announced.extend(set(call.blocks) for call in term_calls(energy) if call.term is _at(path, energy))

    abstract = jax.tree.unflatten(tree, types)
    blocks = inputs_of(abstract) | abstract.blocks
    state = {name: jax.ShapeDtypeStruct(family.shape, jnp.result_type(float)) for name, family in blocks.items()}
    jax.eval_shape(record, types)
    if announced != [set(blocks)]:
        return False
    return program(lambda energy, s: energy.energy(dict(s))) == program(lambda energy, s: _at(path, energy)(s))


def is_whole_penalty(term: Any, energy: Energy) -> bool:
    """Whether the energy's `penalty` is that of this term, and nothing else."""
    if not has_penalty(energy):
        return False
    path = _path_of(term, energy)
    whole, part = (jax.make_jaxpr(f)(energy) for f in (lambda e: e.penalty(), lambda e: _at(path, e).penalty()))
    return str(whole) == str(part)


def _path_of(term: nnx.Module, energy: Energy) -> tuple:
    return next(path for path, node in nnx.iter_graph(energy) if node is term)


def _at(path: tuple, energy: Energy) -> Any:
    return next(node for own, node in nnx.iter_graph(energy) if own == path)
