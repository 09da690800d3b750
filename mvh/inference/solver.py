"""Inference for one example: the core exactly, and the other blocks by enumeration, mean field or Gibbs sweeps.

Coordinate ascent on a posterior with one factor for the core, one for each spike and slab, and one for each unit.

Inference on a batch whose rows may each have inputs of their own, and so an energy of their own.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.energies.conditionals import SpikeSlabConditional, with_covariance
from mvh.energies.marginals import bounded_map
from mvh.families.base import Family, Natural, n_states
from mvh.inference.fixed_totals import lengthened, refilled, shortened
from mvh.inference.gaussian_mixture import (
    Enumeration,
    Factorisation,
    GaussianMixtureBlock,
    GaussianMixturePosterior,
    Masks,
    blend,
)
from mvh.inference.kernels import sweep
from mvh.inference.plan import InferencePlan, enumerated_blocks, posterior_plan


class Fixpoint(NamedTuple):
    """Posterior means, and what else inference found on the way."""

    means: State
    naturals: dict[str, Natural]
    """The factors of the blocks outside the core. A pair's is that of its spikes."""
    variances: State
    """Of those blocks that were asked for and have no factor."""
    change: Array
    """The root-mean-square change in the last sweep, of the block that moved most."""


class MeanField:
    """The factors of the blocks that a solver moves outside its core."""

    def __init__(self, solver: "Solver") -> None:
        self.solver, self.staged, self.near = solver, solver.staged, solver.staged.structure.neighbours
        self.loose = [name for group in solver.order for name in group]
        self.pairs = {
            spike: slab
            for spike, slab in self.staged.structure.pairs
            if {spike, slab} <= set(self.loose) and (self.near[spike] | self.near[slab]).isdisjoint(solver.plan.core)
        }
        self.factors = {
            name: {name, self.pairs.get(name, name)} for name in self.loose if name not in self.pairs.values()
        }
        """In the order of their updates: the block that leads each, and all of its blocks."""

    def run(self, state: State, free: Masks, sweeps: int, spread: tuple[str, ...]) -> Fixpoint:
        """Sweep one example from `state`, and find the variances of the core's blocks in `spread`."""
        pattern, naturals, change = self.solver.pattern(free), {}, jnp.zeros(())
        given, state = state, shortened(self.staged, state, free)

        def step(carry: tuple[State, State, State], _: None) -> tuple[tuple[State, State, State], dict[str, Natural]]:
            state, covariances, naturals = self._sweep(pattern, carry[1], carry[2], free)
            return ({name: carry[1][name] for name in self.loose}, state, covariances), naturals

        if self.loose:
            # Factors whose neighbours are all held are right after one sweep. A second shows that nothing moves.
            moving = set(self.solver.moving)
            alone = all(self.near[name] & moving <= blocks for blocks in self.factors.values() for name in blocks)
            state = refilled(self.staged, state, free, self.loose)
            start = {n: state[n] for n in self.loose}, state, {n: jnp.zeros_like(state[n]) for n in self.pairs}
            # The last sweep is in the loop too: outside it, it would double the time to compile.
            (before, state, _), every = jax.lax.scan(step, start, length=2 if alone else sweeps)
            naturals = jax.tree.map(lambda x: x[-1], every)
            moves = [jnp.mean((state[n] - before[n]) ** 2) / (1 + jnp.mean(state[n] ** 2)) for n in self.loose]
            change = jnp.sqrt(jnp.max(jnp.array(moves)) + 1e-12)  # At 0 the root would have no gradient.
        law = self.solver.law(pattern, state)
        means, _ = lengthened(self.staged, given, free, {**state, **(law.means() if law else {})}, {})
        naturals = {name: self.staged.blocks[name]._given(x, means[name], free[name]) for name, x in naturals.items()}
        return Fixpoint(means, naturals, law.variances(spread) if law else {}, change)

    def _sweep(
        self, pattern: Factorisation | None, state: State, covariances: State, free: Masks
    ) -> tuple[State, State, dict[str, Natural]]:
        law, covariances, naturals = self.solver.law(pattern, state), dict(covariances), {}
        state = {**state, **(law.means() if law else {})}
        for name in self.factors:
            family, expected = self.staged.blocks[name], self._expected(name, covariances)
            if name in self.pairs:
                pair = SpikeSlabConditional(expected, (name, self.pairs[name]), state, free)
                (means, covariances[name]), naturals[name] = pair.moments(), pair.natural
                state |= means
                continue
            natural = family._given(expected.natural(name, state), state[name], free[name])
            if law and name in law.core.reacting:
                natural = Natural(law.without_echo(name, natural.field))
                mean = 0.7 * family.mean(natural) + 0.3 * state[name]  # undamped, parallel updates may oscillate
            else:
                mean = family.mean(natural)
            state[name], naturals[name] = jnp.where(family.per_element(free[name]), mean, state[name]), natural
        return state, covariances, naturals

    def _expected(self, name: str, covariances: State) -> BoundEnergy:
        """The energy that a factor sees at the means of the others, given that spikes vary with their slabs."""
        staged = self.staged
        for spike, slab in self.pairs.items():
            if spike != name and not self.near[slab].isdisjoint(self.factors[name]):
                staged = with_covariance(staged, (spike, slab), covariances[spike])
        return staged


class Solver:
    """Every method takes one example. Under `vmap`, work that depends only on a shared mask is done once.

    Args:
        staged: the energy.
        held: blocks that are known to be wholly fixed, so that no work is spent on them.
        plan: what to treat exactly, if not the `posterior_plan`.
    """

    def __init__(self, staged: BoundEnergy, held: Collection[str] = (), plan: InferencePlan | None = None) -> None:
        self.staged, self.plan = staged, plan or posterior_plan(staged, held)
        self.core = GaussianMixtureBlock(staged, self.plan) if set(self.plan.core) - set(held) else None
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

    def pattern(self, free: Masks) -> Factorisation | None:
        """The core's factorisation for these free units."""
        return self.core.pattern(free) if self.core else None

    def law(self, pattern: Factorisation | None, state: State) -> GaussianMixturePosterior | None:
        """The core's law given the rest of `state`."""
        return GaussianMixturePosterior(self.core, pattern, state) if self.core and pattern else None

    def sweep(self, key: Array, pattern: Factorisation | None, state: State, free: Masks) -> State:
        """One Gibbs sweep, in which the core is drawn as one block."""
        core_key, rest_key = jax.random.split(key)
        if law := self.law(pattern, state):
            state = {**state, **law.sample(core_key)}
        batch = jax.tree.map(lambda x: x[None], state)
        batch = sweep(rest_key, self.staged, batch, {name: ~mask for name, mask in free.items()}, self.order)
        return jax.tree.map(lambda x: x[0], batch)

    def advance(self, key: Array, pattern: Factorisation | None, state: State, free: Masks) -> State:
        """A draw that is independent of the free units of `state` if the solver is `exact`, and else one sweep."""
        if self.enumerated:
            return self._enumeration(pattern, state, free).sample(key)
        return self.sweep(key, pattern, state, free)

    def log_evidence(self, pattern: Factorisation | None, state: State, free: Masks) -> Array:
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

    def _enumeration(self, pattern: Factorisation | None, state: State, free: Masks) -> Enumeration:
        core = self.core
        assert core and pattern
        blocks = {name: self.staged.blocks[name] for name in self.enumerated}
        return Enumeration(blocks, lambda state: GaussianMixturePosterior(core, pattern, state), state, free)

    def _conditional_moments(self, pattern: Factorisation | None, state: State, free: Masks) -> tuple[State, State]:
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


def settle(staged: BoundEnergy, state: State, free: Masks) -> State:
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


def solve_rows(
    staged: BoundEnergy,
    held: Collection[str],
    function: Callable[..., Any],
    free: Masks,
    state: State,
    *rows: Any,
    plan: InferencePlan | None = None,
) -> Any:
    """`function(solver, free, state, *rows)` for each row, with a solver for the inputs in that row of `state`.

    `held` and `plan` are as for `Solver`, and `free` as for `Solver.map`. Work that depends on neither the inputs nor
    a row's own mask, such as a factorisation, is shared by the rows.
    """
    if not staged.inputs:
        solver = Solver(staged, held, plan)
        return solver.map(functools.partial(function, solver), free, state, *rows)
    chosen, blocks = plan or posterior_plan(staged, held), staged.blocks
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
