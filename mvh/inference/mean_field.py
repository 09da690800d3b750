"""Mean-field inference for one example, around the part of an energy that is solved exactly."""

from collections.abc import Collection
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.conditionals import SpikeSlabConditional, with_covariance
from mvh.families import Gaussian
from mvh.families.base import Natural
from mvh.inference.fixed_totals import fill_partial_counts
from mvh.inference.gaussian_mixture import (
    Factorisation,
    GaussianMixturePosterior,
    Masks,
)
from mvh.inference.plan import InferencePlan, graph_of, mean_field_holds

_DAMPING = 0.1
"""The share of its old mean that a unit keeps when it is corrected for self-interaction, against oscillation."""
_LINEARISED_DAMPING = 0.5
"""The same for a block with no closed form, whose update is a step of gradient descent and may overshoot."""
_MAX_COUPLING_SIZE = 2**23
"""The most weights between two blocks for which the correction is computed."""
_FAR = 100.0
"""How far out a Gaussian block's curvature is measured, beyond where a network's units bend."""


def applies(energy: Energy, free: Collection[str]) -> bool:
    """Whether mean field can infer these blocks: in closed form, or by linearising the energy in those without one."""
    graph = graph_of(energy)
    if mean_field_holds(graph, tuple(free)):
        return True
    generic = [name for name in free if graph.structure.form[name].kind == "generic"]
    if not generic or not mean_field_holds(graph, tuple(name for name in free if name not in generic)):
        return False
    families = [graph.blocks[name] for name in generic]
    if not all(isinstance(f, Gaussian) or (f.n_values and not f.has_fixed_total) for f in families):
        return False
    bound = bind(energy)
    state = {name: jnp.zeros(family.shape) for name, family in (bound.inputs | bound.blocks).items()}
    try:
        jax.eval_shape(jax.grad(bound), state)
    except (ValueError, NotImplementedError):  # JAX has no gradient for it, as for a `while_loop`.
        return False
    return True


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
    unit. Unless it is `naive`, it goes further in two ways:

    - Missing Gaussian values are summed out for the binary units that they are coupled to. Naive mean field takes their
      means for evidence, so that a unit is confirmed by its own prediction, and saturates.
    - A block with no closed form is updated under the energy's linearisation at its mean. For Gaussian units the
      fixed point is a mode, given the means of the other blocks.
    """

    def __init__(
        self, solver: Problem, factorisation: Factorisation | None, free: Masks, *, naive: bool = True
    ) -> None:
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
        self.self_coupling = {} if naive else self._self_couplings()
        """Binary block -> each unit's coupling to itself through the missing Gaussian values."""
        self.curvature = {
            name: self._far_curvature(name)
            for name in self.names
            if self._is_generic(name) and self.energy.blocks[name].quadratic
        }

    def burn_in(self, state: State, sweeps: Array) -> State:
        """The means after a number of sweeps that need not be known at compile time. It has no gradient."""
        state = fill_partial_counts(self.energy, state, self.free, self.names)
        covariances = {name: jnp.zeros_like(state[name]) for name in self.pairs}
        return jax.lax.fori_loop(0, sweeps, lambda _, carry: self._sweep(*carry)[:2], (state, covariances))[0]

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
        uncoupled = uncoupled and not any(map(self._is_generic, self.names))  # A linearised update is only a step.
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
        ahead: dict[str, Natural] = {}
        for name in self.factors:
            energy = self._expected_energy(name, covariances)
            if name not in ahead and not self._is_generic(name) and name not in self.pairs:
                # The blocks of a group don't interact, so one gradient serves them all, unless each has its own energy.
                group = [name] if self.pairs else next(group for group in self.solver.order if name in group)
                ahead |= energy.naturals([other for other in group if not self._is_generic(other)], state)
            if name in self.pairs:
                pair = SpikeSlabConditional(energy, (name, self.pairs[name]), state, self.free)
                means, covariances[name] = pair.moments()
                naturals[name] = pair.natural
                state |= means
                continue
            family = self.energy.blocks[name]
            if self._is_generic(name):
                natural = self._linearised(energy, name, state)
            else:
                natural = family._condition_on(ahead[name], state[name], self.free[name])
            if name in self.self_coupling:
                assert family._binary_midpoint is not None
                natural = Natural(natural.field + self.self_coupling[name] * (family._binary_midpoint - state[name]))
            if core and name in core.core.self_interacting:
                natural = Natural(core.without_self_interaction(name, natural.field))
                mean = 0.7 * family.mean(natural) + 0.3 * state[name]  # Undamped, parallel updates may oscillate.
            elif self._is_generic(name) or name in self.self_coupling:
                damping = _LINEARISED_DAMPING if self._is_generic(name) else _DAMPING
                mean = (1 - damping) * family.mean(natural) + damping * state[name]
            else:
                mean = family.mean(natural)
            state[name] = jnp.where(family.per_element(self.free[name]), mean, state[name])
            naturals[name] = natural
        return state, covariances, naturals

    def _is_generic(self, name: str) -> bool:
        return self.energy.structure.form[name].kind == "generic"

    def _origin(self) -> State:
        return {name: jnp.zeros(family.shape) for name, family in self.energy.blocks.items()}

    def _self_couplings(self) -> State:
        """For each binary unit j, the sum over missing Gaussian units i of `variance_i * W_ij^2`.

        Summing those units out adds `h'Jh / 2` to the log-probability of the binary ones, with `J = W' variance W`.
        The diagonal of J is linear in h, since h has two values, and so it can be treated exactly.
        """
        structure, blocks, origin = self.energy.structure, self.energy.blocks, self._origin()
        gaussian = [
            name
            for name in self.factors
            if isinstance(blocks[name], Gaussian) and structure.form[name].kind == "independent"
        ]
        pairs = [
            (name, other)
            for name in self.factors
            if blocks[name]._binary_midpoint is not None and name not in self.pairs and structure.degree([name]) <= 1
            for other in gaussian
            if other in self.neighbours[name]
            and structure.constant_curvature([name, other])
            and blocks[name].size * blocks[other].size <= _MAX_COUPLING_SIZE
        ]
        if not pairs:
            return {}
        binary = list(dict.fromkeys(name for name, _ in pairs))
        gaussian = list(dict.fromkeys(other for _, other in pairs))
        ends = np.cumsum([0, *(blocks[name].size for name in binary)])
        spans = {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(binary)}

        def gradient(flat: Array) -> State:
            """The energy's gradient in the Gaussian blocks. The last entry of `flat` moves all their units at once."""
            units = {name: flat[span].reshape(blocks[name].shape) for name, span in spans.items()}
            values = {name: origin[name] + flat[-1] for name in gaussian}
            return jax.grad(lambda values: self.energy({**origin, **units, **values}))(values)

        if any(a in self.neighbours[b] for a in gaussian for b in gaussian):
            return {}  # Summing these out would take a factorisation, which is the core's work.
        hessian = jax.jacfwd(gradient)(jnp.zeros(ends[-1] + 1))
        found: State = {}
        for name, other in pairs:
            rows = hessian[other].reshape(blocks[other].size, -1)
            variance = self.free[other].ravel() / rows[:, -1]
            found[name] = found.get(name, 0) + (variance @ rows[:, spans[name]] ** 2).reshape(blocks[name].shape)
        return found

    def _far_curvature(self, name: str) -> Array:
        """The mean curvature in each unit of a block over a wide range: that of its quadratic term, if it has one."""
        origin = self._origin()
        slope = jax.grad(lambda x: self.energy({**origin, name: x}))
        curvature = (slope(origin[name] + _FAR) - slope(origin[name] - _FAR)) / (2 * _FAR)
        return jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, 1.0)

    def _linearised(self, energy: BoundEnergy, name: str, state: State) -> Natural:
        """The natural parameters whose energy has the same gradient as the true one at the block's mean."""
        slope = jax.grad(lambda x: energy({**state, name: x}))(state[name])
        if name not in self.curvature:
            return Natural(-slope)
        return Natural(self.curvature[name] * state[name] - slope, self.curvature[name])

    def _expected_energy(self, name: str, covariances: State) -> BoundEnergy:
        """The energy for a factor to read at the others' means, allowing for the covariance of spikes and slabs."""
        energy = self.energy
        for spike, slab in self.pairs.items():
            if spike != name and not self.neighbours[slab].isdisjoint(self.factors[name]):
                energy = with_covariance(energy, (spike, slab), covariances[spike])
        return energy
