"""Trainers that follow the likelihood gradient: CD, PCD and parallel tempering.

The gradient of the negative log-likelihood is the mean gradient of the energy under the data (the positive phase),
minus that under the model (the negative phase). The trainers differ only in the Markov chains that stand in for the
model. Their loss has this gradient, but its value is only a difference of mean energies.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mvh._encoded import n_rows
from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.family_parameters import learned_log_base
from mvh.energies.marginals import summed_out
from mvh.energies.sampled import Sampler, with_sampler
from mvh.families.base import positive_integer
from mvh.inference.ais import Moments, fit_base
from mvh.inference.fixed_totals import allow_missing_counts, cap_totals, match_totals
from mvh.inference.kernels import Clamp, KernelStates, derive_sweep, sweep
from mvh.inference.plan import ModelGraph, gibbs_plan
from mvh.inference.solver import Solver, initialize_chain, solve_rows, vmap_masks, with_hidden
from mvh.inference.tempering import Base, neutral_base, tempered_sweep
from mvh.training.batches import Batch
from mvh.training.prng import fast_key
from mvh.training.trainer import Carry, Trainer

_MIN_POSITIVE_SWEEPS = 10
"""The fewest clamped sweeps with which the positive phase samples missing values and hidden units."""
_CHAIN_LIFETIME = 200
"""The mean number of steps for which a persistent chain keeps one row's inputs."""


class WithKernels(NamedTuple):
    """A trainer's carry, together with the states of its kernels.

    A trainer whose kernels need no state has the bare carry. Any trainer accepts that, and its kernels then start
    afresh at every step.
    """

    carry: Carry
    kernel_states: KernelStates


class Contrastive(Trainer):
    """The base of the likelihood trainers. A subclass defines `_initial_carry` and `_model_samples`.

    The kernels of the negative phase keep their state from step to step, and the derived ones never stop adapting,
    though by less and less. Those of the positive phase meet new rows at every step, and start afresh.
    """

    k: int
    sampler: Sampler | None = None

    def init(self, key: Array, energy: Energy, batch: Batch) -> Carry:
        carry, kernel_states = self._initial_carry(key, bind(with_sampler(energy, self.sampler)), batch)
        return WithKernels(carry, kernel_states) if kernel_states else carry

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        # A user's kernel might call `jax.random.poisson`, which accepts only JAX's default generator.
        data_key, model_key = jax.random.split(key if self.sampler else fast_key(key, energy.blocks.values()))
        energy = with_sampler(energy, self.sampler)
        differentiable = bind(energy)
        frozen = bind(jax.lax.stop_gradient(energy))
        data = _complete_data(data_key, frozen, batch, positive_integer(self.k, "k"))
        whole = carry if isinstance(carry, WithKernels) else WithKernels(carry, {})
        negative, whole = self._negative_phase(model_key, differentiable, frozen, data, whole, batch)
        return _mean_energy(differentiable, data) - negative, whole if whole.kernel_states else whole.carry

    def _initial_carry(self, key: Array, energy: BoundEnergy, batch: Batch) -> WithKernels:
        """The carry before the first step."""
        raise NotImplementedError

    def _negative_phase(
        self,
        key: Array,
        differentiable: BoundEnergy,
        frozen: BoundEnergy,
        data: State,
        carry: WithKernels,
        batch: Batch,
    ) -> tuple[Array, WithKernels]:
        """The mean energy of samples from the model, and the next carry. Sampling uses the `frozen` energy."""
        samples, carry = self._model_samples(key, frozen, data, carry, batch)
        return _mean_energy(differentiable, samples), carry

    def _model_samples(
        self, key: Array, energy: BoundEnergy, data: State, carry: WithKernels, batch: Batch
    ) -> tuple[State, WithKernels]:
        """Approximate samples, name -> (chains, *shape), and the next carry. `data` is from `_complete_data`."""
        raise NotImplementedError


class CD(Contrastive):
    """Contrastive divergence (Hinton 2002): at every step, the chains start afresh at the data.

    Args:
        k: The number of block-Gibbs sweeps that the chains run.
        sampler: Block name -> a kernel to use in place of the derived one, as for `mvh.gibbs`.
    """

    def __init__(self, k: int = 1, *, sampler: Sampler | None = None) -> None:
        self.k = k
        self.sampler = sampler

    def _initial_carry(self, key: Array, energy: BoundEnergy, batch: Batch) -> WithKernels:
        return WithKernels(None, derive_sweep(energy).init(_with_placeholders(energy, batch), math.inf))

    def _model_samples(
        self, key: Array, energy: BoundEnergy, data: State, carry: WithKernels, batch: Batch
    ) -> tuple[State, WithKernels]:
        # Hidden units that aren't summed out were drawn in the positive phase, so the visible ones go first.
        order = energy.structure.groups if can_sum_out_hidden(energy) else energy.structure.groups[::-1]
        chains, kernel_states = _repeat(_sweeping(energy, order), key, data, carry.kernel_states, self.k)
        return chains, WithKernels(None, kernel_states)


class Persistent(Contrastive):
    """The base of the trainers whose chains persist from step to step. The carry is the state of the chains.

    If the energy has inputs, each row has its own distribution, and a chain needs many steps at one row's inputs to
    reach it. The negative phase is then that of short chains from the rows of the batch, plus a correction: the
    difference between the persistent chains and short chains from the rows that they began at. Every row then counts
    in every epoch, and the bias of the short chains cancels. Now and then a chain restarts at a new row. The carry
    holds those "rows" beside the "chains".
    """

    chains: int | None

    def _initial_carry(self, key: Array, energy: BoundEnergy, batch: Batch) -> WithKernels:
        count = batch.size if self.chains is None else positive_integer(self.chains, "chains")
        rows = _cycle_rows(_complete_data(key, energy, batch, 1), count)
        if _draws_hidden_last(energy):  # So far the hidden units are placeholders, and the first sweep will read them.
            rows = sweep(jax.random.fold_in(key, 1), energy, rows, dict.fromkeys(energy.visible, True))
        chains, kernel_states = self._replicated((rows, derive_sweep(energy).init(rows, math.inf)))
        if not energy.inputs:
            return WithKernels(chains, kernel_states)
        if not gibbs_plan(energy).rest:  # One sweep is an exact draw, so short chains have no bias to correct.
            return WithKernels(None, {})
        return WithKernels({"rows": rows, "chains": chains}, kernel_states)

    def _replicated(self, chains: Any) -> Any:
        """What to keep for a pytree whose leaves begin with an axis of chains. A subclass may add axes in front."""
        return chains

    def _negative_phase(
        self,
        key: Array,
        differentiable: BoundEnergy,
        frozen: BoundEnergy,
        data: State,
        carry: WithKernels,
        batch: Batch,
    ) -> tuple[Array, WithKernels]:
        kept = carry.carry
        if not frozen.inputs:
            carry = carry._replace(carry=match_totals(frozen.visible, kept, data))
            return super()._negative_phase(key, differentiable, frozen, data, carry, batch)
        batch_key, restart_key, chain_key = jax.random.split(key, 3)
        short = _mean_energy(differentiable, _run_new_chains(batch_key, frozen, data, self.k))
        if kept is None:
            return short, carry
        # The two runs of the correction share their random numbers, so that much of their noise cancels too.
        control = _run_new_chains(chain_key, frozen, kept["rows"], self.k)
        carry = carry._replace(carry=kept["chains"])
        persistent, carry = super()._negative_phase(chain_key, differentiable, frozen, data, carry, batch)

        restarts = jax.random.bernoulli(restart_key, 1 / _CHAIN_LIFETIME, (n_rows(control),))
        rows = _cycle_rows(data, n_rows(control))
        masks = {name: jnp.expand_dims(restarts, tuple(range(1, x.ndim))) for name, x in rows.items()}

        def restart(state: State) -> State:
            return {name: jnp.where(masks[name], rows[name], x) for name, x in state.items()}

        carry = carry._replace(carry={"rows": restart(kept["rows"]), "chains": restart(carry.carry)})
        return short + persistent - _mean_energy(differentiable, control), carry


class PCD(Persistent):
    """Persistent contrastive divergence (Tieleman 2008): the same chains continue from one step to the next.

    Args:
        k: The number of block-Gibbs sweeps that the chains run at each step.
        chains: The number of chains. By default, as many as a batch has rows.
        sampler: Block name -> a kernel to use in place of the derived one, as for `mvh.gibbs`.
    """

    def __init__(self, k: int = 1, *, chains: int | None = None, sampler: Sampler | None = None) -> None:
        self.k = k
        self.chains = chains
        self.sampler = sampler

    def _model_samples(
        self, key: Array, energy: BoundEnergy, data: State, carry: WithKernels, batch: Batch
    ) -> tuple[State, WithKernels]:
        if _draws_hidden_last(energy):
            chains, kernel_states = _repeat(_sweeping(energy, energy.structure.groups[::-1]), key, *carry, self.k)
        else:
            chains, kernel_states = _run_chains(key, energy, *carry, self.k)
        return chains, WithKernels(chains, kernel_states)


class ParallelTempering(Persistent):
    """PCD whose chains swap states with replicas at higher temperatures, and so cross between modes.

    The inverse temperatures are evenly spaced from 1 down to 0 (Desjardins et al. 2010). At 0 the units are
    independent, and the visible ones have the data's means and variances.

    Args:
        k: The number of sweeps at each step. Each is followed by a round of swaps.
        temperatures: The number of replicas of each chain, counting the one that follows the model.
        chains: The number of chains at each temperature. By default, as many as a batch has rows.
        sampler: Block name -> a kernel to use in place of the derived one, as for `mvh.gibbs`. It runs at every
            temperature, with a state of its own at each.
    """

    def __init__(
        self, k: int = 1, *, temperatures: int = 10, chains: int | None = None, sampler: Sampler | None = None
    ) -> None:
        self.k = k
        self.temperatures = temperatures
        self.chains = chains
        self.sampler = sampler

    def _replicated(self, chains: Any) -> Any:
        copies = positive_integer(self.temperatures, "temperatures")
        return jax.tree.map(lambda x: jnp.stack([x] * copies), chains)

    def _model_samples(
        self, key: Array, energy: BoundEnergy, data: State, carry: WithKernels, batch: Batch
    ) -> tuple[State, WithKernels]:
        betas = jnp.linspace(1, 0, self.temperatures)
        base = base_from_moments(energy, batch.means, batch.variances, batch.size)

        def advance(key: Array, replicas: State, kernel_states: KernelStates) -> tuple[State, KernelStates]:
            return tempered_sweep(key, energy, replicas, betas, base, kernel_states)[:2]

        replicas, kernel_states = _repeat(advance, key, *carry, self.k)
        return jax.tree.map(lambda x: x[0], replicas), WithKernels(replicas, kernel_states)


def with_default_sampler(trainer: Any, sampler: Sampler | None) -> Any:
    """A copy of a trainer in which each trainer that runs chains, at any depth, has this `sampler` if it had none."""
    if not sampler or not isinstance(trainer, Trainer):
        return trainer
    trainer = copy.copy(trainer)
    vars(trainer).update({name: with_default_sampler(part, sampler) for name, part in vars(trainer).items()})
    if isinstance(trainer, Contrastive) and trainer.sampler is None:
        trainer.sampler = sampler
    return trainer


def without_kernel_states(tree: Any) -> Any:
    """A pytree with the bare carry in place of each `WithKernels`, as checkpoints of earlier releases have it."""

    def has_kernels(node: object) -> bool:
        return isinstance(node, WithKernels)

    return jax.tree.map(lambda node: node.carry if has_kernels(node) else node, tree, is_leaf=has_kernels)


def base_from_moments(
    energy: BoundEnergy, means: Mapping[str, ArrayLike], variances: Mapping[str, ArrayLike], rows: int
) -> Base:
    """A base distribution to temper towards: neutral hidden units, and visible ones with the moments of some `rows`."""
    moments = {name: Moments(jnp.asarray(means[name]), jnp.asarray(variances[name])) for name in energy.visible}
    return neutral_base(energy.hidden) | fit_base(energy.visible, moments, rows)


def can_sum_out_hidden(model: ModelGraph | BoundEnergy) -> bool:
    """Whether, given the visible units, the hidden units or spike-and-slab pairs are independent with a closed form."""
    structure = model.structure
    partners = {name: set(pair) for pair in structure.pairs for name in pair}
    return all(
        structure.form[name].kind == "independent"
        and structure.neighbours[name].intersection(model.hidden) <= partners.get(name, set())
        for name in model.hidden
    )


def _mean_energy(energy: BoundEnergy, state: State) -> Array:
    """A mean over rows whose gradient is that of their free energy, or an unbiased estimate of it.

    If the hidden units can't be summed out, their sampled values are used. If they can, a block in which the energy
    is linear is replaced by its conditional mean, which gives the same gradient as the sum at less cost. So is a
    NoisyReLU block, which has no energy to sum.
    """
    state = jax.lax.stop_gradient(state)
    if not can_sum_out_hidden(energy):
        return jax.vmap(lambda example: energy(example) - learned_log_base(energy.blocks, example))(state).mean()
    structure = energy.structure
    at_mean = [
        name
        for name, family in energy.hidden.items()
        if (structure.degree([name]) <= 1 or not family.has_energy)
        and structure.neighbours[name].isdisjoint(energy.hidden)
        and family.learned_option is None
    ]
    summed = [name for name in energy.hidden if name not in at_mean]

    def row_energy(example: State) -> Array:
        means = {name: energy.blocks[name].mean(energy.natural(name, example)) for name in at_mean}
        example = {**example, **jax.lax.stop_gradient(means)}
        total = summed_out(energy, summed, example) if summed else energy(example)
        return total - learned_log_base(energy.visible, example)

    return jax.vmap(row_energy)(state).mean()


def _complete_data(key: Array, energy: BoundEnergy, batch: Batch, sweeps: int) -> State:
    """The state of the positive phase: the batch, with its missing values and hidden units drawn given the rest.

    If nothing is missing and the hidden units can be summed out, nothing is drawn, and they hold placeholders.
    """
    # An input is never inferred, so the column means in its missing entries count as observed.
    missing = {name: mask for name, mask in batch.gaps.items() if name not in energy.inputs}
    state = _with_placeholders(energy, batch)
    if not missing and can_sum_out_hidden(energy):
        return state
    free = {name: missing.get(name, jnp.full(f.unit_shape, name in energy.hidden)) for name, f in energy.blocks.items()}

    def initial_state(free: State, example: State) -> State:
        return initialize_chain(energy, cap_totals(energy, example, free), free)

    state = vmap_masks(initial_state, energy.blocks, free, state)
    return _run_new_chains(key, allow_missing_counts(energy), state, max(sweeps, _MIN_POSITIVE_SWEEPS), missing)


def _with_placeholders(energy: BoundEnergy, batch: Batch) -> State:
    """The batch's values, and a placeholder for every hidden block."""
    return jax.vmap(lambda values: with_hidden(energy.hidden, values, {})[0])(batch.values)


def _run_new_chains(key: Array, energy: BoundEnergy, state: State, sweeps: int, missing: State | None = None) -> State:
    """The final state of `_run_chains`, with kernels that start afresh."""
    return _run_chains(key, energy, state, derive_sweep(energy).init(state), sweeps, missing)[0]


def _run_chains(
    key: Array,
    energy: BoundEnergy,
    state: State,
    kernel_states: KernelStates,
    sweeps: int,
    missing: State | None = None,
) -> tuple[State, KernelStates]:
    """Gibbs sweeps in which the blocks that have a tractable joint conditional are drawn together.

    If `missing` is given, as in `Batch.gaps`, all other visible units are clamped. Otherwise every unit is free.
    """
    held = [] if missing is None else [name for name in energy.visible if name not in missing]
    missing = missing or {}
    if not gibbs_plan(energy).core and not energy.inputs:
        clamp: Clamp = {**dict.fromkeys(held, True), **{name: ~mask for name, mask in missing.items()}}
        return _repeat(_sweeping(energy, clamp=clamp), key, state, kernel_states, sweeps)
    free = {name: missing.get(name, jnp.full(f.unit_shape, name not in held)) for name, f in energy.blocks.items()}

    def run_chain(
        solver: Solver, free: State, state: State, key: Array, own: KernelStates
    ) -> tuple[State, KernelStates]:
        factorisation = solver.factorise(free)
        times = sweeps if solver.order else 1  # If all the free blocks are drawn together, one sweep is exact.
        return _repeat(lambda key, s, own: solver.advance(key, factorisation, s, free, own), key, state, own, times)

    keys = jax.random.split(key, n_rows(state))
    return solve_rows(energy, held, run_chain, free, state, keys, kernel_states, plan=gibbs_plan(energy, held))


_Transition = Callable[[Array, State, KernelStates], tuple[State, KernelStates]]


def _sweeping(
    energy: BoundEnergy, order: Sequence[Sequence[str]] | None = None, clamp: Clamp | None = None
) -> _Transition:
    """One plain block-Gibbs sweep of a batch of chains."""
    derived = derive_sweep(energy, order)
    return lambda key, state, kernel_states: derived.step(key, energy, state, clamp or {}, kernel_states)


def _repeat(
    advance: _Transition, key: Array, state: State, kernel_states: KernelStates, times: int
) -> tuple[State, KernelStates]:
    """Apply a transition several times. The first is outside the loop, so that XLA can share work with the caller."""
    chains = advance(jax.random.fold_in(key, 0), state, kernel_states)
    if times <= 1:
        return chains
    return jax.lax.fori_loop(1, times, lambda t, chains: advance(jax.random.fold_in(key, t), *chains), chains)


def _draws_hidden_last(energy: BoundEnergy) -> bool:
    """Whether a chain can end its sweep on the hidden units, whose fields the loss needs anyway and can then reuse."""
    return can_sum_out_hidden(energy) and not gibbs_plan(energy).core and not energy.inputs


def _cycle_rows(state: State, count: int) -> State:
    """The first `count` rows, starting again from the first if there are too few."""
    return jax.tree.map(lambda x: x if len(x) == count else x[jnp.arange(count) % len(x)], state)
