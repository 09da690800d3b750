"""Trainers that follow the likelihood gradient: statistics of the data, less those of Gibbs chains."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State
from mvh.energies.staging import Staged, stage
from mvh.families.base import positive_integer
from mvh.families.randomness import fast_key
from mvh.inference.depths import following
from mvh.inference.layout import layout
from mvh.inference.sweeps import sweep
from mvh.inference.tempering import tempered_sweep
from mvh.training.batches import Batch
from mvh.training.phases import completed, data_base, mean_energy, repeat, run_chains, sums_out
from mvh.training.trainer import Trainer

LIFETIME = 200
"""The mean number of steps for which a persistent chain keeps one row's inputs."""


class Contrastive(Trainer):
    """A trainer whose subclasses differ only in where the model's samples come from."""

    k: int

    def loss(self, key: Array, energy: Energy, carry: Any, batch: Batch) -> tuple[Array, Any]:
        data_key, model_key = jax.random.split(fast_key(key, energy.blocks.values()))
        live, frozen = stage(energy), stage(jax.lax.stop_gradient(energy))
        data = completed(data_key, frozen, without_input_gaps(batch, frozen), positive_integer(self.k, "k"))
        negative, carry = self._negative(model_key, live, frozen, data, carry, batch)
        return mean_energy(live, data) - negative, carry

    def _negative(
        self, key: Array, live: Staged, frozen: Staged, data: State, carry: Any, batch: Batch
    ) -> tuple[Array, Any]:
        """The `mean_energy` of the model's samples, and the next carry."""
        samples, carry = self._samples(key, frozen, data, carry, batch)
        return mean_energy(live, samples), carry

    def _samples(self, key: Array, staged: Staged, data: State, carry: Any, batch: Batch) -> tuple[State, Any]:
        raise NotImplementedError


class CD(Contrastive):
    """Contrastive divergence: chains start at the data and run `k` plain block-Gibbs sweeps (Hinton 2002)."""

    def __init__(self, k: int = 1) -> None:
        self.k = k

    def _samples(self, key: Array, staged: Staged, data: State, carry: None, batch: Batch) -> tuple[State, None]:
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
        staged = stage(energy)
        count = batch.size if self.chains is None else positive_integer(self.chains, "chains")
        rows = _in_turn(completed(key, staged, without_input_gaps(batch, staged), 1), count)
        if _ends_on_hidden(staged):  # So far the hidden units are placeholders.
            rows = sweep(jax.random.fold_in(key, 1), staged, rows, dict.fromkeys(staged.visible, True))
        chains = self._begin(rows)
        if not staged.inputs:
            return chains
        return {"rows": rows, "chains": chains} if layout(staged).rest else None  # Exact draws have no bias.

    def _negative(
        self, key: Array, live: Staged, frozen: Staged, data: State, carry: Any, batch: Batch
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

    def _samples(self, key: Array, staged: Staged, data: State, carry: State, batch: Batch) -> tuple[State, State]:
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

    def _samples(self, key: Array, staged: Staged, data: State, carry: State, batch: Batch) -> tuple[State, State]:
        betas = jnp.linspace(1, 0, self.temperatures)
        base = data_base(staged, batch.means, batch.variances, batch.size)
        replicas = repeat(lambda key, state: tempered_sweep(key, staged, state, betas, base)[0], key, carry, self.k)
        return jax.tree.map(lambda x: x[0], replicas), replicas


def without_input_gaps(batch: Batch, staged: Staged) -> Batch:
    """The batch with the means in its inputs' gaps taken as given: an input is never inferred."""
    return dataclasses.replace(batch, gaps={name: x for name, x in batch.gaps.items() if name not in staged.inputs})


def _ends_on_hidden(staged: Staged) -> bool:
    """Whether a chain can draw its hidden units last, from the fields that their means need anyway."""
    return sums_out(staged) and not layout(staged).core and not staged.inputs


def _in_turn(state: State, count: int) -> State:
    return jax.tree.map(lambda x: x if len(x) == count else x[jnp.arange(count) % len(x)], state)
