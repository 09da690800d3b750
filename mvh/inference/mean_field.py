"""Mean-field inference for one example, around the part of an energy that is solved exactly."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.energies.conditionals import SpikeSlabConditional, with_covariance
from mvh.families.base import Natural
from mvh.inference.fixed_totals import fill_partial_counts
from mvh.inference.gaussian_mixture import (
    Factorisation,
    GaussianMixturePosterior,
    Masks,
)
from mvh.inference.plan import InferencePlan


class Problem(Protocol):
    """What mean field reads of a `Solver`, which documents each member."""

    energy: BoundEnergy
    plan: InferencePlan
    moving: tuple[str, ...]
    order: list[list[str]]

    def core_posterior(self, factorisation: Factorisation | None, state: State) -> GaussianMixturePosterior | None: ...


class MeanField:
    """Coordinate ascent for one example.

    The approximate posterior has one factor for the core, one for each spike with its slab, and one for each other
    unit.
    """

    def __init__(self, solver: Problem, factorisation: Factorisation | None, free: Masks) -> None:
        self.solver = solver
        self.factorisation = factorisation
        self.free = free
        self.energy = solver.energy
        self.neighbours = solver.energy.structure.neighbours
        self.names = [name for group in solver.order for name in group]
        self.pairs = {
            spike: slab
            for spike, slab in self.energy.structure.pairs
            if {spike, slab} <= set(self.names)
            and (self.neighbours[spike] | self.neighbours[slab]).isdisjoint(solver.plan.core)
        }
        """Spike block -> its slab block, for those that share a factor."""
        self.factors = {
            name: {name, self.pairs.get(name, name)} for name in self.names if name not in self.pairs.values()
        }
        """The first block of each factor outside the core -> all of its blocks, in the order of the updates."""

    def run(self, state: State, sweeps: int) -> tuple[State, dict[str, Natural], Array]:
        """The means after some sweeps from `state`, the factors' natural parameters, and the last sweep's change."""

        def step(carry: tuple[State, State, State], _: None) -> tuple[tuple[State, State, State], dict[str, Natural]]:
            _before, state, covariances = carry
            before = {name: state[name] for name in self.names}
            state, covariances, naturals = self._sweep(state, covariances)
            return (before, state, covariances), naturals

        # Factors whose neighbours are all held are right after one sweep. A second shows that nothing moves.
        moving = set(self.solver.moving)
        uncoupled = all(self.neighbours[name] & moving <= blocks for blocks in self.factors.values() for name in blocks)
        state = fill_partial_counts(self.energy, state, self.free, self.names)
        covariances = {name: jnp.zeros_like(state[name]) for name in self.pairs}
        initial = {name: state[name] for name in self.names}, state, covariances
        # The last sweep is in the loop too: outside it, it would double the time to compile.
        (before, state, _), naturals = jax.lax.scan(step, initial, length=2 if uncoupled else sweeps)

        moves = [jnp.mean((state[n] - before[n]) ** 2) / (1 + jnp.mean(state[n] ** 2)) for n in self.names]
        change = jnp.sqrt(jnp.max(jnp.array(moves)) + 1e-12)  # At 0 the square root would have no gradient.
        return state, jax.tree.map(lambda x: x[-1], naturals), change

    def _sweep(self, state: State, covariances: State) -> tuple[State, State, dict[str, Natural]]:
        """Update the core and then each other factor. `covariances` are those of the spikes with their slabs."""
        core = self.solver.core_posterior(self.factorisation, state)
        state = {**state, **(core.means() if core else {})}
        covariances = dict(covariances)
        naturals = {}
        for name in self.factors:
            energy = self._expected_energy(name, covariances)
            if name in self.pairs:
                pair = SpikeSlabConditional(energy, (name, self.pairs[name]), state, self.free)
                means, covariances[name] = pair.moments()
                naturals[name] = pair.natural
                state |= means
                continue
            family = self.energy.blocks[name]
            natural = family._condition_on(energy.natural(name, state), state[name], self.free[name])
            if core and name in core.core.self_interacting:
                natural = Natural(core.without_self_interaction(name, natural.field))
                mean = 0.7 * family.mean(natural) + 0.3 * state[name]  # Undamped, parallel updates may oscillate.
            else:
                mean = family.mean(natural)
            state[name] = jnp.where(family.per_element(self.free[name]), mean, state[name])
            naturals[name] = natural
        return state, covariances, naturals

    def _expected_energy(self, name: str, covariances: State) -> BoundEnergy:
        """The energy for a factor to read at the others' means, allowing for the covariance of spikes and slabs."""
        energy = self.energy
        for spike, slab in self.pairs.items():
            if spike != name and not self.neighbours[slab].isdisjoint(self.factors[name]):
                energy = with_covariance(energy, (spike, slab), covariances[spike])
        return energy
