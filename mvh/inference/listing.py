"""Exact moments when a few yes/no or class units lie outside a Gaussian core: a sum over their joint states.

Mean field does badly there. Such a unit can say much about the Gaussian ones, which take its mean for evidence and
echo it back until it is certain, whatever the row.
"""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.staging import Staged
from mvh.families import Gaussian
from mvh.families.enumeration import n_states, states
from mvh.inference.core import Masks
from mvh.inference.layout import MAX_DENSE_UNITS, Layout, Outline, layout
from mvh.inference.solver import Solver, blend

MOST_STATES = 64


def listing_layout(model: Outline | Staged, held: Collection[str] = ()) -> Layout | None:
    """A layout whose core has every block but those `held` and some views with few states in all, if there is one."""
    plan, blocks, structure = layout(model, held), model.blocks, model.structure
    loose = [name for name in plan.rest if name not in held]
    private = [name for name in loose if name in model.hidden and isinstance(blocks[name], Gaussian)]
    listed, dense = [name for name in loose if name not in private], (*plan.dense, *private)
    if not plan.dense or not listed or not model.hidden.keys().isdisjoint(listed):
        return None
    few = math.prod(n_states(blocks[name]) or math.inf for name in listed) <= MOST_STATES
    apart = all(structure.neighbours[name].isdisjoint(plan.core) for name in private)
    steady = structure.constant_curvature([*dense, *plan.diagonal], given_inputs=True)
    if not (few and apart and steady) or sum(blocks[name].size for name in dense) > MAX_DENSE_UNITS:
        return None
    return dataclasses.replace(plan, dense=dense, rest=tuple(name for name in plan.rest if name not in private))


def listed_moments(solver: Solver, state: State, free: Masks, spread: tuple[str, ...]) -> tuple[State, State]:
    """One example's means, and the variances of the blocks in `spread`, from a solver with a `listing_layout`."""
    listed = {name: solver.staged.blocks[name] for group in solver.order for name in group}
    pattern, counts = solver.pattern(free), [n_states(family) or 0 for family in listed.values()]

    def add(carry: tuple[Array, State, State], number: Array) -> tuple[tuple[Array, State, State], None]:
        # A unit that isn't free repeats every state of the others equally often, which changes no weight.
        values = {
            name: jnp.where(f.per_element(free[name]), states(f, digit[None])[0], state[name])
            for (name, f), digit in zip(listed.items(), jnp.unravel_index(number, counts), strict=True)
        }
        law = solver.law(pattern, state | values)
        assert law is not None
        weight = law.log_evidence() + sum(f.log_base(values[name]).sum() for name, f in listed.items())
        total = jnp.logaddexp(carry[0], weight)
        share = jnp.exp(weight - total)
        return (total, *blend(*carry[1:], state | values | law.means(), law.variances(spread), share)), None

    zero = jax.tree.map(jnp.zeros_like, state)
    start = jnp.asarray(-jnp.inf), zero, {name: zero[name] for name in spread}
    return jax.lax.scan(add, start, jnp.arange(math.prod(counts)))[0][1:]
