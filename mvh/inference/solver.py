"""Inference for one example: the core exactly, and the other blocks by enumeration, mean field or Gibbs sampling.

An example is a `state`, block -> (*shape), and masks `free`, block -> (*unit_shape), that mark the units to infer.
`solve_rows` maps a solver over a batch inside compiled code. For NumPy tables, see `posterior.py`.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.marginals import bounded_map
from mvh.families.base import Family, Natural, n_states
from mvh.inference.fixed_totals import allow_missing_counts, cap_totals, fill_partial_counts, restore_totals
from mvh.inference.gaussian_mixture import (
    Coefficients,
    Enumeration,
    Factorisation,
    GaussianMixtureBlock,
    GaussianMixturePosterior,
    Masks,
    mix_moments,
)
from mvh.inference.kernels import KernelStates, derive_sweep
from mvh.inference.mean_field import MeanField
from mvh.inference.plan import InferencePlan, enumerated_blocks, posterior_plan, solves_exactly, untied_elements
from mvh.inference.untied import UntiedMixtureBlock


class Solution(NamedTuple):
    """The posterior means of one example, and what else inference found on the way."""

    means: State
    naturals: dict[str, Natural]
    """The mean-field factors of the blocks outside the core. A spike-and-slab pair has that of its spikes."""
    variances: State
    """The variances of the blocks that were asked for and have no such factor."""
    change: Array
    """The relative root-mean-square change in the last sweep, of the block that moved most."""


class Solver:
    """Inference under one energy. Make and use it inside one `jit`.

    Every method takes one example. Under `vmap`, work that depends only on a shared mask is done once.

    Args:
        energy: the energy, with no inputs left to give.
        held: blocks that are known to have no free unit, so that no work is spent on them.
        plan: what to treat exactly, if not the `posterior_plan`.
        coefficients: the `coefficients` of an earlier solver, if the energy has changed only in its linear terms.
    """

    def __init__(
        self,
        energy: BoundEnergy,
        held: Collection[str] = (),
        plan: InferencePlan | None = None,
        coefficients: Coefficients | None = None,
    ) -> None:
        self.energy = energy
        self.plan = plan or posterior_plan(energy, held)
        block = UntiedMixtureBlock if self.plan.untied else GaussianMixtureBlock
        self.core = block(energy, self.plan, coefficients) if set(self.plan.core) - set(held) else None
        self.moving: tuple[str, ...] = tuple(name for name in energy.blocks if name not in held)
        """The blocks that may have free units."""
        outside = set(self.plan.rest) - set(held)
        groups = [[name for name in group if name in outside] for group in energy.structure.groups]
        self.order = [group for group in groups if group]
        """The moving blocks outside the core, in the groups that a sweep updates in turn."""
        has_own_kernel = not outside.isdisjoint(energy.sampler)
        self.enumerated = () if has_own_kernel else enumerated_blocks(energy, self.plan, held)
        self.exact = not has_own_kernel and solves_exactly(energy, self.plan, held)

    @classmethod
    def by_inputs(cls, energy: Energy) -> Callable[..., "Solver"]:
        """A function `(inputs, coefficients=None) -> Solver` for data with missing values, to use inside one `jit`.

        What depends on the parameters alone is computed now, once for all the solvers.
        """
        bound = allow_missing_counts(bind(energy))
        common = None if bound.inputs else cls(bound)

        def solver_at(inputs: State, coefficients: Coefficients | None = None) -> Solver:
            return common or cls(bound.given(inputs), coefficients=coefficients)

        return solver_at

    @property
    def coefficients(self) -> Coefficients | None:
        """The arrays of the core. Unlike the solver, they are a pytree, and can pass from one `jit` to another."""
        return self.core.coefficients if self.core else None

    def with_hidden(self, values: Mapping[str, Array], free: Masks) -> tuple[State, Masks]:
        """The function `with_hidden`, for this energy's hidden blocks."""
        return with_hidden(self.energy.hidden, values, free)

    def factorise(self, free: Masks) -> Factorisation | None:
        """The core's factorisation for these free units, which the other methods take. None if there is no core."""
        return self.core.factorise(free) if self.core else None

    def core_posterior(self, factorisation: Factorisation | None, state: State) -> GaussianMixturePosterior | None:
        """The distribution of the core's free units given the rest of `state`."""
        return self.core.posterior(factorisation, state) if self.core and factorisation else None

    def infer(
        self,
        state: State,
        free: Masks,
        sweeps: int,
        with_variance: tuple[str, ...] = (),
        *,
        factorisation: Factorisation | None = None,
        naive: bool = True,
    ) -> Solution:
        """Posterior means: exact if the solver is `exact`, and otherwise by mean field. It is differentiable.

        Args:
            state: every block. Mean field is initialised at the values of the free units.
            free: every block's free units.
            sweeps: of mean field.
            with_variance: blocks that get their variances or, if they have one, their mean-field factor.
            factorisation: `factorise(free)`, if it is at hand.
            naive: as for `MeanField`. Stacks, and models from version 0.1.0, were trained through the naive kind.
        """
        factorisation = factorisation or self.factorise(free)
        capped = cap_totals(self.energy, state, free)
        if self.enumerated:
            means, variances = self._enumeration(factorisation, capped, free).moments(with_variance)
            return Solution(restore_totals(self.energy, state, free, means, {})[0], {}, variances, jnp.zeros(()))

        means = capped
        naturals: dict[str, Natural] = {}
        change = jnp.zeros(())
        if self.order:
            means, naturals, change = MeanField(self, factorisation, free, naive=naive).run(capped, sweeps)
        core = self.core_posterior(factorisation, means)
        means, _ = restore_totals(self.energy, state, free, {**means, **(core.means() if core else {})}, {})
        naturals = {
            name: self.energy.blocks[name]._condition_on(x, means[name], free[name]) for name, x in naturals.items()
        }
        return Solution(means, naturals, core.variances(with_variance) if core else {}, change)

    def log_evidence(self, factorisation: Factorisation | None, state: State, free: Masks) -> Array:
        """The log of `exp(-energy)` summed over the free units. The solver must be `exact`."""
        if self.enumerated:
            return self._enumeration(factorisation, state, free).log_evidence()
        core = self.core_posterior(factorisation, state)
        assert core is not None and self.exact
        return core.log_evidence()

    def init_kernels(self, state: State, burn_in: Array | float = 0) -> KernelStates:
        """The kernels' states for a chain that starts at `state`, and that may adapt in its first `burn_in` sweeps."""
        return _only_row(derive_sweep(self.energy, self.order).init(_as_batch(state), burn_in))

    def advance(
        self, key: Array, factorisation: Factorisation | None, state: State, free: Masks, kernel_states: KernelStates
    ) -> tuple[State, KernelStates]:
        """One Gibbs sweep of a chain, in which the core is drawn as one block."""
        core_key, rest_key = jax.random.split(key)
        if core := self.core_posterior(factorisation, state):
            state = {**state, **core.sample(core_key)}
        clamp = {name: ~mask for name, mask in free.items()}
        sweep = derive_sweep(self.energy, self.order)
        return _only_row(sweep.step(rest_key, self.energy, _as_batch(state), clamp, _as_batch(kernel_states)))

    def step(self, key: Array, factorisation: Factorisation | None, state: State, free: Masks) -> State:
        """An independent draw of the free units if the solver is `exact`, and otherwise one Gibbs sweep."""
        if self.enumerated:
            return self._enumeration(factorisation, state, free).sample(key)
        return self.advance(key, factorisation, state, free, {})[0]

    def draw(self, key: Array, factorisation: Factorisation | None, state: State, free: Masks, sweeps: int) -> State:
        """An independent draw if the solver is `exact`, and otherwise the end of a chain that begins at `state`."""
        if self.exact:
            return self.step(jax.random.fold_in(key, 0), factorisation, state, free)
        return self.chain(key, factorisation, state, free, sweeps)[1]

    def chain(
        self,
        key: Array,
        factorisation: Factorisation | None,
        state: State,
        free: Masks,
        sweeps: int,
        *,
        adapt: bool = True,
    ) -> tuple[State, State]:
        """The states of a Gibbs chain after half of `sweeps` and after all. It may `adapt` in the first quarter."""

        def step(t: Array, carry: tuple[State, State, KernelStates]) -> tuple[State, State, KernelStates]:
            halfway, state, kernel_states = carry
            state, kernel_states = self.advance(jax.random.fold_in(key, t), factorisation, state, free, kernel_states)
            halfway = jax.tree.map(lambda new, old: jnp.where(2 * t < sweeps, new, old), state, halfway)
            return halfway, state, kernel_states

        kernel_states = self.init_kernels(state, sweeps // 4 if adapt else 0)
        return jax.lax.fori_loop(0, sweeps, step, (state, state, kernel_states))[:2]

    def gibbs_moments(
        self, key: Array, state: State, free: Masks, sweeps: int, *, adapt: bool = True
    ) -> tuple[State, State]:
        """Every block's means and variances from one Gibbs chain, after a burn-in of a quarter of `sweeps`.

        They are Rao-Blackwellised: where a conditional has a closed form, its moments are averaged, not its draws.
        The kernels may `adapt` during the burn-in alone.
        """
        factorisation = self.factorise(free)
        if self.enumerated:
            return self.conditional_moments(factorisation, state, free)
        burn_in = sweeps // 4

        def step(t: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, kernel_states, means, variances = carry
            state, kernel_states = self.advance(jax.random.fold_in(key, t), factorisation, state, free, kernel_states)
            weight = 1 / jnp.maximum(t + 1 - burn_in, 1)
            moments = mix_moments(means, variances, *self.conditional_moments(factorisation, state, free), weight)
            return state, kernel_states, *moments

        zero = jax.tree.map(jnp.zeros_like, state)
        kernel_states = self.init_kernels(state, burn_in if adapt else 0)
        return jax.lax.fori_loop(0, burn_in + sweeps, step, (state, kernel_states, zero, zero))[2:]

    def conditional_moments(
        self, factorisation: Factorisation | None, state: State, free: Masks
    ) -> tuple[State, State]:
        """Each block's means and variances given the rest of `state`. One with no closed form keeps its values."""
        if self.enumerated:
            return self._enumeration(factorisation, state, free).moments(tuple(state))
        means = dict(state)
        variances = jax.tree.map(jnp.zeros_like, state)
        if core := self.core_posterior(factorisation, state):
            means |= core.means()
            variances |= core.variances(self.plan.core)
        for name in (name for group in self.order for name in group):
            if self.energy.structure.form[name].kind == "independent":
                family = self.energy.blocks[name]
                natural = family._condition_on(self.energy.natural(name, state), state[name], free[name])
                mask = family.per_element(free[name])
                means[name] = jnp.where(mask, family.mean(natural), state[name])
                variances[name] = jnp.where(mask, family.variance(natural), 0)
        return means, variances

    def _enumeration(self, factorisation: Factorisation | None, state: State, free: Masks) -> Enumeration:
        assert self.core and factorisation
        blocks = {name: self.energy.blocks[name] for name in self.enumerated}
        return Enumeration(blocks, functools.partial(self.core.posterior, factorisation), state, free)


def with_hidden(hidden: Mapping[str, Family], values: Mapping[str, Array], free: Masks) -> tuple[State, Masks]:
    """Add the hidden blocks to one example. They are wholly free, and at their means under a zero field."""
    initial = {
        name: family.mean(Natural(jnp.zeros(family.shape), jnp.ones(family.shape) if family.quadratic else None))
        for name, family in hidden.items()
    }
    all_free = {name: jnp.ones(family.unit_shape, bool) for name, family in hidden.items()}
    return {**values, **initial}, {**free, **all_free}


def initialize_chain(energy: BoundEnergy, state: State, free: Masks) -> State:
    """Make one example, whose free units hold means, a valid first state for a Markov chain.

    A generic kernel must begin in the support of its block, so free discrete units are rounded to it.
    """
    state = fill_partial_counts(energy, state, free, energy.visible)
    for name, family in energy.blocks.items():
        if family.discrete and energy.structure.form[name].kind == "generic":
            state[name] = jnp.where(family.per_element(free[name]), family._round_to_support(state[name]), state[name])
    return state


def vmap_masks(function: Callable[..., Any], blocks: Mapping[str, Family], free: Masks, *rows: Any) -> Any:
    """Map `function(free, *rows)` over a batch. A mask with no batch axis is shared, and so is the work on it."""
    per_row = _per_row_masks(blocks, free)
    axes = {name: 0 if name in per_row else None for name in free}
    return jax.vmap(function, (axes, *(0 for _ in rows)))(dict(free), *rows)


def solve_rows(
    energy: BoundEnergy,
    held: Collection[str],
    function: Callable[..., Any],
    free: Masks,
    state: State,
    *rows: Any,
    plan: InferencePlan | None = None,
    count: Array | None = None,
) -> Any:
    """Map `function(solver, free, state, *rows)` over a batch, in bounded memory.

    Each row gets a solver for its own inputs. Work that depends on neither the inputs nor a row's own mask, such as a
    factorisation, is shared by the rows.

    Args:
        energy: the energy.
        held: as for `Solver`.
        function: what to do with one example.
        free: block -> (rows, *unit_shape), or (*unit_shape) for a mask that all the rows share.
        state: block -> (rows, *shape), with the energy's inputs.
        *rows: more pytrees of arrays with a leading axis for the rows.
        plan: as for `Solver`.
        count: how many of the first rows matter, if the others are padding, on which little time is then spent.

    Returns:
        The function's results, with a leading axis for the rows.
    """
    blocks = energy.blocks
    plan = plan or posterior_plan(energy, held)
    per_row = _per_row_masks(blocks, free)
    factorises_each_row = not per_row.keys().isdisjoint((*plan.dense, *plan.diagonal))
    common = None if energy.inputs else Solver(energy, held, plan)
    # A term is evaluated at every class for each row only if the row has blocks or inputs beside the core.
    workspace = energy.structure.workspace if plan.rest or energy.inputs else 0
    if common and not (common.core and factorises_each_row) and not plan.untied and not workspace:
        return vmap_masks(functools.partial(function, common), blocks, free, state, *rows)

    def one(row: tuple) -> Any:
        masks, example, *others = row
        solver = common or Solver(energy.given(example), held, plan)
        return function(solver, {**free, **masks}, example, *others)

    # Estimate how many numbers one row's temporaries hold.
    elements = sum(family.size for family in (energy.inputs | blocks).values())
    own_factorisation = factorises_each_row or energy.structure.inputs_set_curvature(plan.core)
    if own_factorisation:
        elements *= 1 + sum(blocks[name].size for name in plan.dense)
    elements += workspace + untied_elements(energy, plan, own_factorisation=own_factorisation)
    if energy.inputs and plan.indicator:
        elements += (n_states(blocks[plan.indicator]) or 0) * sum(blocks[name].size for name in plan.emissions)
    if count is not None and own_factorisation:
        elements *= 2  # Shorter runs of rows waste less on the padding that a few rows get.
    return bounded_map(one, (per_row, state, *rows), elements=elements, count=count)


def _as_batch(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def _only_row(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _per_row_masks(blocks: Mapping[str, Family], free: Masks) -> dict[str, Array]:
    """The masks that have a batch axis."""
    return {name: mask for name, mask in free.items() if mask.ndim > len(blocks[name].unit_shape)}
