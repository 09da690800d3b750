"""A block's conditional distribution, given all the others.

Spikes and slabs: a binary and a Gaussian hidden block that meet only unit by unit, and so are treated as one.

Given every other block, each spike and its slab are a mixture of two Gaussians, independent of the other pairs.
`Structure.pairs` lists the blocks for which that is proved.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, MultivariateNormal

from mvh.energies.base import Energy, State, check_names, checked_state, inputs_of, require_proper
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.structure import structure
from mvh.families.base import Natural

Pair = tuple[str, str]
"""The names of the spikes and of their slabs."""


class SpikeSlabConditional:
    """The joint law of a pair's units in one example, given the other blocks of `state`.

    Where `free` has a block's mask, the units outside it keep their values.
    """

    def __init__(self, staged: BoundEnergy, pair: Pair, state: State, free: Mapping[str, Array] | None = None) -> None:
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


def draw_pair(key: Array, staged: BoundEnergy, pair: Pair, state: State, clamp: Mapping[str, Array | bool]) -> State:
    """New values for a batch of chains: the spikes with their slabs summed out, then the slabs given them."""
    spike, slab = pair
    free = {name: ~jnp.broadcast_to(clamp.get(name, False), state[name].shape) for name in pair}

    def laws(example: State, free: State) -> tuple[Natural, Natural, Natural]:
        law = SpikeSlabConditional(staged, pair, example, free)
        return law.natural, law.off, law.on

    natural, off, on = jax.vmap(laws)(state, free)
    spike_key, slab_key = jax.random.split(key)
    spikes = jnp.where(free[spike], staged.blocks[spike].sample(spike_key, natural), state[spike])
    chosen = jax.tree.map(lambda off, on: off + spikes * (on - off), off, on)
    return {spike: spikes, slab: jnp.where(free[slab], staged.blocks[slab].sample(slab_key, chosen), state[slab])}


def with_covariance(staged: BoundEnergy, pair: Pair, covariance: Array) -> BoundEnergy:
    """The expected energy, as a function of means, when each spike has this covariance with its slab.

    It is the average over two points with those moments: exact for the terms that are linear in each of the two blocks.
    """
    spike, slab = pair

    def at(state: State, step: float) -> Array:
        return staged({**state, spike: state[spike] + step, slab: state[slab] + covariance / step})

    return staged.with_function(lambda state: 0.5 * (at(state, 0.5) + at(state, -0.5)))


def conditional(energy: Energy, name: str, state: Mapping[str, ArrayLike]) -> Distribution:
    """The distribution of the block `name`, as a NumPyro distribution with a leading batch axis.

    `state` holds every other block and every input, each `(rows, *shape)`. Independent units give a distribution with
    one batch entry per unit. Gaussian units that interact give a `MultivariateNormal` over the flattened block.

    Raises `ValueError` if there is no closed form, and `DivergenceError` if the parameters define no distribution
    (inside `jit` the distribution's parameters are NaN instead).
    """
    forms, blocks = structure(energy).form, inputs_of(energy) | energy.blocks
    check_names([name], blocks, "name")
    if name not in forms:
        raise ValueError(f"{name!r} is an input: it is always given, and has no conditional.")
    if forms[name].kind == "generic":
        raise ValueError(f"{name!r} has no closed-form conditional: {forms[name].reason}. mvh.gibbs can sample it.")
    # A multinomial's own values give its total.
    own_total = blocks[name]._has_fixed_total and (
        name in state or (name in energy.visible and not blocks[name].options)
    )
    others = checked_state(state, blocks, [other for other in blocks if other != name or own_total], "state")
    if not others:  # A lone block's own values can only say how many rows are wanted.
        own = jnp.zeros(jnp.shape(state[name])) if name in state else blocks[name]._anchor()[None]
        others = checked_state({name: own}, blocks, [name], "state")
    if forms[name].kind == "independent":
        natural, proper = naturals(energy, name, others)
        require_proper(proper, f"The conditional of {name!r}")
        return blocks[name].distribution(natural)
    mean, scale, proper = _gaussian(energy, name, others)
    require_proper(proper, f"The conditional of {name!r}")
    return MultivariateNormal(mean, scale_tril=scale)


@functools.partial(jax.jit, static_argnames="name")
def naturals(energy: Energy, name: str, state: State) -> tuple[Natural, Array]:
    """The parameters of a block of independent units in each row, and whether they define a distribution."""
    with jax.default_matmul_precision("highest"):
        natural = jax.vmap(functools.partial(bind(energy).natural, name))(state)
    proper = energy.blocks[name]._proper(natural)
    return jax.tree.map(lambda x: jnp.where(proper, x, jnp.nan), natural), proper.reshape(proper.shape[0], -1).all(1)


@functools.partial(jax.jit, static_argnames="name")
def _gaussian(energy: Energy, name: str, state: State) -> tuple[Array, Array, Array]:
    def moments(example: State) -> tuple[Array, Array, Array]:
        field, precision = staged.quadratic([name], example)
        # Factorising in reverse order makes the inverse factor lower triangular, as NumPyro wants it.
        upper = jnp.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]
        scale = solve_triangular(upper.T, jnp.eye(len(field)), lower=True)
        mean = scale @ (field @ scale)
        return mean, scale, jnp.isfinite(mean).all()

    with jax.default_matmul_precision("highest"):
        staged = bind(energy)
        mean, scale, proper = jax.vmap(moments)(state)
    return mean, scale[0] if staged.structure.constant_curvature([name]) else scale, proper
