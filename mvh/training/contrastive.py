"""Trainers that follow the likelihood gradient: statistics of the data, less those of Gibbs chains.

The parts of a likelihood gradient: completed data, Gibbs chains, and the energy whose gradient is a statistic.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.marginals import summed_out
from mvh.families import NoisyReLU
from mvh.families.base import positive_integer
from mvh.inference.ais import Moments, fit_base
from mvh.inference.fixed_totals import following, shortened, with_gaps
from mvh.inference.kernels import Clamp, sweep
from mvh.inference.plan import ModelGraph, gibbs_plan
from mvh.inference.posterior import with_hidden
from mvh.inference.solver import Solver, settle, solve_rows, vmap_masks
from mvh.inference.tempering import Base, neutral_base, tempered_sweep
from mvh.training.batches import Batch
from mvh.training.prng import fast_key
from mvh.training.trainer import Trainer

SETTLING_SWEEPS = 10
"""The least number of clamped sweeps that gaps, and hidden blocks that can't be summed out, are given."""


def repeat(step: Callable[[Array, State], State], key: Array, state: State, times: int) -> State:
    """Apply a random step several times. The first is outside the loop, so that it can share work with its caller."""
    state = step(jax.random.fold_in(key, 0), state)
    return (
        jax.lax.fori_loop(1, times, lambda t, state: step(jax.random.fold_in(key, t), state), state)
        if times > 1
        else state
    )


def run_chains(key: Array, staged: BoundEnergy, state: State, sweeps: int, batch: Batch | None = None) -> State:
    """Gibbs sweeps, with the core drawn as one block. With a `batch`, its observed entries stay fixed."""
    held = [] if batch is None else [name for name in staged.visible if name not in batch.gaps]
    gaps = {} if batch is None else batch.gaps
    if not gibbs_plan(staged).core and not staged.inputs:
        clamp: Clamp = {**dict.fromkeys(held, True), **{name: ~mask for name, mask in gaps.items()}}
        return repeat(lambda key, state: sweep(key, staged, state, clamp), key, state, sweeps)
    free = {name: gaps.get(name, jnp.full(f.unit_shape, name not in held)) for name, f in staged.blocks.items()}

    def chain(solver: Solver, free: State, state: State, key: Array) -> State:
        pattern = solver.pattern(free)
        return repeat(lambda key, s: solver.sweep(key, pattern, s, free), key, state, sweeps if solver.order else 1)

    keys = jax.random.split(key, len(next(iter(state.values()))))
    return solve_rows(staged, held, chain, free, state, keys, plan=gibbs_plan(staged, held))


def completed(key: Array, staged: BoundEnergy, batch: Batch, sweeps: int) -> State:
    """The batch with its gaps drawn given what is observed; and its hidden units too, unless they can be summed out."""
    state = jax.vmap(lambda values: with_hidden(staged.hidden, values, {})[0])(batch.values)
    if not batch.gaps and sums_out(staged):
        return state
    free = {n: batch.gaps.get(n, jnp.full(f.unit_shape, n in staged.hidden)) for n, f in staged.blocks.items()}
    state = vmap_masks(
        lambda free, state: settle(staged, shortened(staged, state, free), free), staged.blocks, free, state
    )
    return run_chains(key, with_gaps(staged), state, max(sweeps, SETTLING_SWEEPS), batch)


def data_base(
    staged: BoundEnergy, means: Mapping[str, ArrayLike], variances: Mapping[str, ArrayLike], rows: int
) -> Base:
    """Independent units to temper towards: visible ones with these moments of some rows, and neutral hidden ones."""
    moments = {name: Moments(jnp.asarray(means[name]), jnp.asarray(variances[name])) for name in staged.visible}
    return neutral_base(staged.hidden) | fit_base(staged.visible, moments, rows)


def sums_out(staged: ModelGraph | BoundEnergy) -> bool:
    """Whether the hidden units, or pairs of them, are independent given the visible ones, with a closed form."""
    structure = staged.structure
    partners = {name: set(pair) for pair in structure.pairs for name in pair}
    return all(
        structure.form[name].kind == "independent"
        and structure.neighbours[name].intersection(staged.hidden) <= partners.get(name, set())
        for name in staged.hidden
    )


def mean_energy(staged: BoundEnergy, state: State) -> Array:
    """A mean over rows whose gradient is that of their free energy, or an unbiased estimate of it.

    Hidden means stand in for the sum wherever the energy is linear in them, which costs least. They do for NoisyReLU
    units as well, which have no energy to sum.
    """
    state = jax.lax.stop_gradient(state)
    if not sums_out(staged):
        return jax.vmap(staged)(state).mean()
    linear = [n for n, f in staged.hidden.items() if staged.structure.degree([n]) <= 1 or isinstance(f, NoisyReLU)]
    linear = [name for name in linear if staged.structure.neighbours[name].isdisjoint(staged.hidden)]
    others = [name for name in staged.hidden if name not in linear]

    def one(example: State) -> Array:
        means = {name: staged.blocks[name].mean(staged.natural(name, example)) for name in linear}
        example = {**example, **jax.lax.stop_gradient(means)}
        return summed_out(staged, others, example) if others else staged(example)

    return jax.vmap(one)(state).mean()


LIFETIME = 200
"""The mean number of steps for which a persistent chain keeps one row's inputs."""


class Contrastive(Trainer):
    """A trainer whose subclasses differ only in where the model's samples come from."""

    k: int

    def loss(self, key: Array, energy: Energy, carry: Any, batch: Batch) -> tuple[Array, Any]:
        data_key, model_key = jax.random.split(fast_key(key, energy.blocks.values()))
        live, frozen = bind(energy), bind(jax.lax.stop_gradient(energy))
        data = completed(data_key, frozen, without_input_gaps(batch, frozen), positive_integer(self.k, "k"))
        negative, carry = self._negative(model_key, live, frozen, data, carry, batch)
        return mean_energy(live, data) - negative, carry

    def _negative(
        self, key: Array, live: BoundEnergy, frozen: BoundEnergy, data: State, carry: Any, batch: Batch
    ) -> tuple[Array, Any]:
        """The `mean_energy` of the model's samples, and the next carry."""
        samples, carry = self._samples(key, frozen, data, carry, batch)
        return mean_energy(live, samples), carry

    def _samples(self, key: Array, staged: BoundEnergy, data: State, carry: Any, batch: Batch) -> tuple[State, Any]:
        raise NotImplementedError


class CD(Contrastive):
    """Contrastive divergence: chains start at the data and run `k` plain block-Gibbs sweeps (Hinton 2002)."""

    def __init__(self, k: int = 1) -> None:
        self.k = k

    def _samples(self, key: Array, staged: BoundEnergy, data: State, carry: None, batch: Batch) -> tuple[State, None]:
        # Hidden units that aren't summed out have been drawn already, so their turn comes last.
        order = staged.structure.groups if sums_out(staged) else staged.structure.groups[::-1]
        return repeat(lambda key, state: sweep(key, staged, state, order=order), key, data, self.k), None


class Persistent(Contrastive):
    """A trainer whose chains carry on from step to step.

    With inputs, each row has a law of its own, and a chain needs many steps at one row's inputs to reach it. So the
    model's statistics are those of short chains from the rows of the batch, corrected by how far the persistent chains
    are from short ones from their own rows. Every row then counts in every epoch, and the short chains' bias cancels.
    Now and then a chain moves to a new row.
    """

    chains: int | None

    def init(self, key: Array, energy: Energy, batch: Batch) -> Any:
        staged = bind(energy)
        count = batch.size if self.chains is None else positive_integer(self.chains, "chains")
        rows = _in_turn(completed(key, staged, without_input_gaps(batch, staged), 1), count)
        if _ends_on_hidden(staged):  # So far the hidden units are placeholders.
            rows = sweep(jax.random.fold_in(key, 1), staged, rows, dict.fromkeys(staged.visible, True))
        chains = self._begin(rows)
        if not staged.inputs:
            return chains
        return {"rows": rows, "chains": chains} if gibbs_plan(staged).rest else None  # Exact draws have no bias.

    def _negative(
        self, key: Array, live: BoundEnergy, frozen: BoundEnergy, data: State, carry: Any, batch: Batch
    ) -> tuple[Array, Any]:
        if not frozen.inputs:
            return super()._negative(key, live, frozen, data, following(frozen.visible, carry, data), batch)
        batch_key, move_key, chain_key = jax.random.split(key, 3)
        short = mean_energy(live, run_chains(batch_key, frozen, data, self.k))
        if carry is None:
            return short, None
        # The two runs share their random numbers, so that much of their noise cancels too.
        near = run_chains(chain_key, frozen, carry["rows"], self.k)
        far, chains = super()._negative(chain_key, live, frozen, data, carry["chains"], batch)
        count = len(next(iter(near.values())))
        moves, rows = jax.random.bernoulli(move_key, 1 / LIFETIME, (count,)), _in_turn(data, count)
        axes = {name: tuple(range(1, x.ndim)) for name, x in rows.items()}
        carry = {
            part: {name: jnp.where(jnp.expand_dims(moves, axes[name]), rows[name], x) for name, x in state.items()}
            for part, state in (("rows", carry["rows"]), ("chains", chains))
        }
        return short + far - mean_energy(live, near), carry

    def _begin(self, rows: State) -> State:
        """Chains that start at these rows. Any new axes come first."""
        return rows


class PCD(Persistent):
    """Persistent contrastive divergence: the same chains run `k` more sweeps at each step (Tieleman 2008).

    There are as many `chains` as rows in a batch, unless a number is given.
    """

    def __init__(self, k: int = 1, *, chains: int | None = None) -> None:
        self.k, self.chains = k, chains

    def _samples(self, key: Array, staged: BoundEnergy, data: State, carry: State, batch: Batch) -> tuple[State, State]:
        if _ends_on_hidden(staged):
            order = staged.structure.groups[::-1]
            chains = repeat(lambda key, state: sweep(key, staged, state, order=order), key, carry, self.k)
        else:
            chains = run_chains(key, staged, carry, self.k)
        return chains, chains


class ParallelTempering(Persistent):
    """PCD whose chains have copies at higher `temperatures` to swap with, and so cross between modes.

    The inverse temperatures are evenly spaced from 1 down to 0 (Desjardins et al. 2010). At 0 the units are
    independent, with the data's means and variances.
    """

    def __init__(self, k: int = 1, *, temperatures: int = 10, chains: int | None = None) -> None:
        self.k, self.temperatures, self.chains = k, temperatures, chains

    def _begin(self, rows: State) -> State:
        copies = positive_integer(self.temperatures, "temperatures")
        return jax.tree.map(lambda x: jnp.stack([x] * copies), rows)

    def _samples(self, key: Array, staged: BoundEnergy, data: State, carry: State, batch: Batch) -> tuple[State, State]:
        betas = jnp.linspace(1, 0, self.temperatures)
        base = data_base(staged, batch.means, batch.variances, batch.size)
        replicas = repeat(lambda key, state: tempered_sweep(key, staged, state, betas, base)[0], key, carry, self.k)
        return jax.tree.map(lambda x: x[0], replicas), replicas


def without_input_gaps(batch: Batch, staged: BoundEnergy) -> Batch:
    """The batch with the means in its inputs' gaps taken as given: an input is never inferred."""
    return dataclasses.replace(batch, gaps={name: x for name, x in batch.gaps.items() if name not in staged.inputs})


def _ends_on_hidden(staged: BoundEnergy) -> bool:
    """Whether a chain can draw its hidden units last, from the fields that their means need anyway."""
    return sums_out(staged) and not gibbs_plan(staged).core and not staged.inputs


def _in_turn(state: State, count: int) -> State:
    return jax.tree.map(lambda x: x if len(x) == count else x[jnp.arange(count) % len(x)], state)
