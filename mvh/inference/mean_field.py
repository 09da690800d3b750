"""Coordinate ascent on a posterior with one factor for the core, one for each spike and slab, and one for each unit."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.pairs import PairLaw, with_covariance
from mvh.energies.staging import Staged
from mvh.families.base import Natural
from mvh.inference.core import Masks, Pattern
from mvh.inference.depths import lengthened, refilled, shortened

if TYPE_CHECKING:
    from mvh.inference.solver import Solver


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
        self, pattern: Pattern | None, state: State, covariances: State, free: Masks
    ) -> tuple[State, State, dict[str, Natural]]:
        law, covariances, naturals = self.solver.law(pattern, state), dict(covariances), {}
        state = {**state, **(law.means() if law else {})}
        for name in self.factors:
            family, expected = self.staged.blocks[name], self._expected(name, covariances)
            if name in self.pairs:
                pair = PairLaw(expected, (name, self.pairs[name]), state, free)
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

    def _expected(self, name: str, covariances: State) -> Staged:
        """The energy that a factor sees at the means of the others, given that spikes vary with their slabs."""
        staged = self.staged
        for spike, slab in self.pairs.items():
            if spike != name and not self.near[slab].isdisjoint(self.factors[name]):
                staged = with_covariance(staged, (spike, slab), covariances[spike])
        return staged
