"""Trainers that follow the likelihood gradient: statistics of the data, less those of Gibbs chains."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State
from mvh.energies.staging import Staged, stage
from mvh.families.base import positive_integer
from mvh.inference.sweeps import sweep
from mvh.inference.tempering import tempered_sweep
from mvh.training.batches import Batch
from mvh.training.phases import completed, data_base, mean_energy, repeat, run_chains, sums_out
from mvh.training.trainer import Trainer


class Contrastive(Trainer):
    """A trainer whose subclasses differ only in where the model's samples come from."""

    k: int

    def loss(self, key: Array, energy: Energy, carry: State | None, batch: Batch) -> tuple[Array, State | None]:
        data_key, model_key = jax.random.split(key)
        live, frozen = stage(energy), stage(jax.lax.stop_gradient(energy))
        data = completed(data_key, frozen, batch, positive_integer(self.k, "k"))
        samples, carry = self._samples(model_key, frozen, data, carry, batch)
        return mean_energy(live, data) - mean_energy(live, samples), carry

    def _samples(self, key: Array, staged: Staged, data: State, carry: Any, batch: Batch) -> tuple[State, Any]:
        raise NotImplementedError

    def _chains(self, key: Array, energy: Energy, batch: Batch, count: int | None) -> State:
        """Chains that start at the rows of the first batch, in turn."""
        rows = jnp.arange(batch.size if count is None else positive_integer(count, "chains")) % batch.size
        return jax.tree.map(lambda x: x[rows], completed(key, stage(energy), batch, 1))


class CD(Contrastive):
    """Contrastive divergence: chains start at the data and run `k` plain block-Gibbs sweeps (Hinton 2002)."""

    def __init__(self, k: int = 1) -> None:
        self.k = k

    def _samples(self, key: Array, staged: Staged, data: State, carry: None, batch: Batch) -> tuple[State, None]:
        # Hidden units that aren't summed out have been drawn already, so their turn comes last.
        order = staged.structure.groups if sums_out(staged) else staged.structure.groups[::-1]
        return repeat(lambda key, state: sweep(key, staged, state, order=order), key, data, self.k), None


class PCD(Contrastive):
    """Persistent contrastive divergence: the same chains run `k` more sweeps at each step (Tieleman 2008).

    There are as many `chains` as rows in a batch, unless a number is given.
    """

    def __init__(self, k: int = 1, *, chains: int | None = None) -> None:
        self.k, self.chains = k, chains

    def init(self, key: Array, energy: Energy, batch: Batch) -> State:
        return self._chains(key, energy, batch, self.chains)

    def _samples(self, key: Array, staged: Staged, data: State, carry: State, batch: Batch) -> tuple[State, State]:
        chains = run_chains(key, staged, carry, self.k)
        return chains, chains


class ParallelTempering(Contrastive):
    """PCD whose chains have copies at higher `temperatures` to swap with, and so cross between modes.

    The inverse temperatures are evenly spaced from 1 down to 0 (Desjardins et al. 2010). At 0 the units are
    independent, with the data's means and variances.
    """

    def __init__(self, k: int = 1, *, temperatures: int = 10, chains: int | None = None) -> None:
        self.k, self.temperatures, self.chains = k, temperatures, chains

    def init(self, key: Array, energy: Energy, batch: Batch) -> State:
        copies = positive_integer(self.temperatures, "temperatures")
        return jax.tree.map(lambda x: jnp.stack([x] * copies), self._chains(key, energy, batch, self.chains))

    def _samples(self, key: Array, staged: Staged, data: State, carry: State, batch: Batch) -> tuple[State, State]:
        betas = jnp.linspace(1, 0, self.temperatures)
        base = data_base(staged, batch.means, batch.variances, batch.size)
        replicas = repeat(lambda key, state: tempered_sweep(key, staged, state, betas, base)[0], key, carry, self.k)
        return jax.tree.map(lambda x: x[0], replicas), replicas
