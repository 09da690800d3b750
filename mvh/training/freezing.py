"""Keeping the parameters that an energy puts under `jax.lax.stop_gradient` as they are.

Their gradient is zero, but an optimiser may move them anyway, as weight decay does. So where a parameter array feeds
a `stop_gradient`, the entries whose gradient is exactly zero get no update. That also serves an array of which only a
part is frozen. Other arrays, and the optimiser's state, are not touched.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import Literal

from mvh.energies.base import energies_in, inputs_of, total_penalty


def feeds_stop_gradient(model: nnx.Module) -> list[bool]:
    """For each leaf of the model's parameters, whether it reaches a `stop_gradient` in an energy or a penalty."""
    graph, params, *others = nnx.split(model, nnx.Param, ...)

    def evaluate(params: nnx.State) -> list[Any]:
        merged = nnx.merge(graph, params, *others, copy=True)
        values = [total_penalty(merged)]
        for energy in energies_in(merged):
            blocks = inputs_of(energy) | energy.blocks
            values.append(energy.energy({name: jnp.zeros(family.shape) for name, family in blocks.items()}))
        return values

    jaxpr = jax.make_jaxpr(evaluate)(params).jaxpr
    upstream: set[Any] = set()
    for equation in reversed(jaxpr.eqns):
        if upstream.intersection(equation.outvars) or _stops_gradient(equation):
            upstream.update(x for x in equation.invars if not isinstance(x, Literal))
    return [x in upstream for x in jaxpr.invars]


def _stops_gradient(equation: Any) -> bool:
    """Whether an operation is a `stop_gradient`, or has one in a function that it calls."""
    values = [x for value in equation.params.values() for x in (value if isinstance(value, tuple) else [value])]
    inner = (step for value in values for step in getattr(value, "eqns", ()))
    return equation.primitive.name == "stop_gradient" or any(map(_stops_gradient, inner))


def keep_frozen(new: nnx.State, old: nnx.State, grads: nnx.State, stopped: list[bool]) -> nnx.State:
    """The `new` values of the parameters, with the `old` ones at the frozen entries.

    Args:
        new: The parameters after a step.
        old: Those before it.
        grads: Their gradient in that step.
        stopped: The result of `feeds_stop_gradient`.
    """
    leaves, structure = jax.tree.flatten(new)
    rows = zip(leaves, jax.tree.leaves(old), jax.tree.leaves(grads), stopped, strict=True)
    return jax.tree.unflatten(structure, [jnp.where(g == 0, was, x) if stops else x for x, was, g, stops in rows])
