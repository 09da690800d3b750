"""Spikes and slabs: a binary and a Gaussian hidden block that meet only unit by unit, and so are treated as one.

Given every other block, each spike and its slab are a mixture of two Gaussians, independent of the other pairs.
`Structure.pairs` lists the blocks for which that is proved.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.staging import Staged
from mvh.families.base import Natural

Pair = tuple[str, str]
"""The names of the spikes and of their slabs."""


class PairLaw:
    """The joint law of a pair's units in one example, given the other blocks of `state`.

    Where `free` has a block's mask, the units outside it keep their values.
    """

    def __init__(self, staged: Staged, pair: Pair, state: State, free: Mapping[str, Array] | None = None) -> None:
        self.pair, self.state = pair, state
        self.spikes, self.slabs = (staged.blocks[name] for name in pair)
        self.free = {name: (free or {}).get(name, True) for name in pair}
        spike, slab = pair
        self.off, self.on = (staged.natural(slab, {**state, spike: jnp.full(self.spikes.shape, x)}) for x in (0.0, 1.0))
        self.log_off = self.slabs.log_partition(self.off)
        gain = jnp.where(self.free[slab], self.slabs.log_partition(self.on) - self.log_off, 0)
        fixed = jnp.where(self.free[slab], 0, state[slab])
        self.natural = Natural(staged.natural(spike, {**state, slab: fixed}).field + gain)
        """The spikes' own law, with the slabs summed out."""

    def log_sum(self) -> Array:
        """The log of `exp(-energy)` summed over both blocks, over its value where they are 0. NaN if it is infinite."""
        return jnp.sum(self.log_off + self.spikes.log_partition(self.natural))

    def moments(self) -> tuple[State, Array]:
        """The means of both blocks, and the covariance of each spike with its slab."""
        spike, slab = self.pair
        chance = self._where_free(spike, self.spikes.mean(self.natural))
        off, on = (self._where_free(slab, self.slabs.mean(natural)) for natural in (self.off, self.on))
        variance = jnp.where(self.free[spike], chance * (1 - chance), 0)
        return {spike: chance, slab: off + chance * (on - off)}, variance * (on - off)

    def _where_free(self, name: str, values: Array) -> Array:
        return jnp.where(self.free[name], values, self.state[name])


def draw_pair(key: Array, staged: Staged, pair: Pair, state: State, clamp: Mapping[str, Array | bool]) -> State:
    """New values for a batch of chains: the spikes with their slabs summed out, then the slabs given them."""
    spike, slab = pair
    free = {name: ~jnp.broadcast_to(clamp.get(name, False), state[name].shape) for name in pair}

    def laws(example: State, free: State) -> tuple[Natural, Natural, Natural]:
        law = PairLaw(staged, pair, example, free)
        return law.natural, law.off, law.on

    natural, off, on = jax.vmap(laws)(state, free)
    spike_key, slab_key = jax.random.split(key)
    spikes = jnp.where(free[spike], staged.blocks[spike].sample(spike_key, natural), state[spike])
    chosen = jax.tree.map(lambda off, on: off + spikes * (on - off), off, on)
    return {spike: spikes, slab: jnp.where(free[slab], staged.blocks[slab].sample(slab_key, chosen), state[slab])}


def with_covariance(staged: Staged, pair: Pair, covariance: Array) -> Staged:
    """The expected energy, as a function of means, when each spike has this covariance with its slab.

    It is the average over two points with those moments: exact for the terms that are linear in each of the two blocks.
    """
    spike, slab = pair

    def at(state: State, step: float) -> Array:
        return staged({**state, spike: state[spike] + step, slab: state[slab] + covariance / step})

    return staged.with_function(lambda state: 0.5 * (at(state, 0.5) + at(state, -0.5)))
