"""Inference for one example: the core exactly, and the other blocks by enumeration, mean field or Gibbs sweeps."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.batching import bounded_map
from mvh.energies.staging import Staged
from mvh.families.base import Family
from mvh.inference.core import Core, Masks, Pattern
from mvh.inference.core_law import CoreLaw
from mvh.inference.depths import lengthened, refilled, shortened
from mvh.inference.enumeration import Enumeration, blend
from mvh.inference.layout import Layout, enumerated_blocks, posterior_layout
from mvh.inference.mean_field import Fixpoint, MeanField
from mvh.inference.sweeps import sweep


class Solver:
    """Every method takes one example. Under `vmap`, work that depends only on a shared mask is done once.

    Args:
        staged: the energy.
        held: blocks that are known to be wholly fixed, so that no work is spent on them.
        plan: what to treat exactly, if not the `posterior_layout`.
    """

    def __init__(self, staged: Staged, held: Collection[str] = (), plan: Layout | None = None) -> None:
        self.staged, self.plan = staged, plan or posterior_layout(staged, held)
        self.core = Core(staged, self.plan) if set(self.plan.core) - set(held) else None
        self.moving = tuple(name for name in staged.blocks if name not in held)
        groups = [[n for n in group if n in self.plan.rest and n not in held] for group in staged.structure.groups]
        self.order = [group for group in groups if group]
        self.enumerated = enumerated_blocks(staged, self.plan, held)

    @property
    def exact(self) -> bool:
        """Whether every block that can move is in the core or is enumerated."""
        return not self.order or bool(self.enumerated)

    def map(self, function: Callable[..., Any], free: Masks, *rows: Any) -> Any:
        """`vmap_masks`, in bounded memory where each example needs a factorisation of its own."""
        blocks, plan = self.staged.blocks, self.plan
        own = {name: mask for name, mask in free.items() if mask.ndim > len(blocks[name].unit_shape)}
        if self.core is None or own.keys().isdisjoint((*plan.dense, *plan.diagonal)):
            return vmap_masks(function, blocks, free, *rows)
        elements = (1 + self.core.size) * sum(family.size for family in blocks.values())
        return bounded_map(lambda row: function({**free, **row[0]}, *row[1:]), (own, *rows), elements=elements)

    def pattern(self, free: Masks) -> Pattern | None:
        """The core's factorisation for these free units."""
        return self.core.pattern(free) if self.core else None

    def law(self, pattern: Pattern | None, state: State) -> CoreLaw | None:
        """The core's law given the rest of `state`."""
        return CoreLaw(self.core, pattern, state) if self.core and pattern else None

    def sweep(self, key: Array, pattern: Pattern | None, state: State, free: Masks) -> State:
        """One Gibbs sweep, in which the core is drawn as one block."""
        core_key, rest_key = jax.random.split(key)
        if law := self.law(pattern, state):
            state = {**state, **law.sample(core_key)}
        batch = jax.tree.map(lambda x: x[None], state)
        batch = sweep(rest_key, self.staged, batch, {name: ~mask for name, mask in free.items()}, self.order)
        return jax.tree.map(lambda x: x[0], batch)

    def advance(self, key: Array, pattern: Pattern | None, state: State, free: Masks) -> State:
        """A draw that is independent of the free units of `state` if the solver is `exact`, and else one sweep."""
        if self.enumerated:
            return self._enumeration(pattern, state, free).sample(key)
        return self.sweep(key, pattern, state, free)

    def log_evidence(self, pattern: Pattern | None, state: State, free: Masks) -> Array:
        """The log of `exp(-energy)` summed over the free units. The solver must be `exact`."""
        posterior = self._enumeration(pattern, state, free) if self.enumerated else self.law(pattern, state)
        assert posterior is not None and self.exact
        return posterior.log_evidence()

    def infer(self, state: State, free: Masks, sweeps: int, spread: tuple[str, ...] = ()) -> Fixpoint:
        """Posterior means: exact if they can be, and otherwise by mean field from `state`.

        Each block in `spread` gets either its variances or, if it has a factor of its own in mean field, that factor.
        """
        if not self.enumerated:
            return MeanField(self).run(state, free, sweeps, spread)
        posterior = self._enumeration(self.pattern(free), shortened(self.staged, state, free), free)
        means, variances = posterior.moments(spread)
        return Fixpoint(lengthened(self.staged, state, free, means, {})[0], {}, variances, jnp.zeros(()))

    def averages(self, key: Array, state: State, free: Masks, sweeps: int) -> tuple[State, State]:
        """Means and variances from one Gibbs chain, after a quarter as many sweeps again to settle.

        Where a block's conditional has a closed form its moments are averaged rather than its draws.
        """
        if self.enumerated:
            return self._conditional_moments(self.pattern(free), state, free)
        pattern, settle = self.pattern(free), sweeps // 4

        def step(carry: tuple[State, State, State], t: Array) -> tuple[tuple[State, State, State], None]:
            state, mean, variance = carry
            state = self.sweep(jax.random.fold_in(key, t), pattern, state, free)
            rate = 1 / jnp.maximum(t + 1 - settle, 1)
            return (state, *blend(mean, variance, *self._conditional_moments(pattern, state, free), rate)), None

        zero = jax.tree.map(jnp.zeros_like, state)
        return jax.lax.scan(step, (state, zero, zero), jnp.arange(settle + sweeps))[0][1:]

    def _enumeration(self, pattern: Pattern | None, state: State, free: Masks) -> Enumeration:
        core = self.core
        assert core and pattern
        blocks = {name: self.staged.blocks[name] for name in self.enumerated}
        return Enumeration(blocks, lambda state: CoreLaw(core, pattern, state), state, free)

    def _conditional_moments(self, pattern: Pattern | None, state: State, free: Masks) -> tuple[State, State]:
        if self.enumerated:
            return self._enumeration(pattern, state, free).moments(tuple(state))
        means, variances = dict(state), jax.tree.map(jnp.zeros_like, state)
        if law := self.law(pattern, state):
            means |= law.means()
            variances |= law.variances(self.plan.core)
        for name in (name for group in self.order for name in group):
            if self.staged.structure.form[name].kind == "independent":
                family, natural = self.staged.blocks[name], self.staged.natural(name, state)
                mask, natural = family.per_element(free[name]), family._given(natural, state[name], free[name])
                means[name] = jnp.where(mask, family.mean(natural), state[name])
                variances[name] = jnp.where(mask, family.variance(natural), 0)
        return means, variances


def settle(staged: Staged, state: State, free: Masks) -> State:
    """Move free discrete units that hold means to values in their support, where a generic kernel must start."""
    state = refilled(staged, state, free, staged.visible)
    for name, family in staged.blocks.items():
        if family.discrete and staged.structure.form[name].kind == "generic":
            state[name] = jnp.where(family.per_element(free[name]), family._nearest(state[name]), state[name])
    return state


def vmap_masks(function: Callable[..., Any], blocks: Mapping[str, Family], free: Masks, *rows: Any) -> Any:
    """Map `function(free, *rows)` over examples. A mask with no axis for them is shared, and so is the work on it."""
    axes = {name: 0 if mask.ndim > len(blocks[name].unit_shape) else None for name, mask in free.items()}
    return jax.vmap(function, (axes, *(0 for _ in rows)))(dict(free), *rows)
