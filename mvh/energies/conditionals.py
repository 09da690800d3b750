"""Closed-form conditional distributions: of one block, or of a spike-and-slab pair, given all the others.

A spike-and-slab pair is a Bernoulli and a Gaussian hidden block that interact only unit by unit. Given the other
blocks, each spike and its slab form a mixture of two Gaussians, independent of the other units, so the two blocks can
be sampled and summed out together. `Structure.pairs` lists the blocks for which that is proved.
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
from mvh.energies.binding import BoundEnergy, assert_batch, bind
from mvh.energies.family_parameters import with_learned
from mvh.energies.structure import structure
from mvh.families.base import Natural


def conditional(energy: Energy, name: str, state: Mapping[str, ArrayLike]) -> Distribution:
    """The conditional distribution of one block given all the others.

    Args:
        energy: the model.
        name: the block.
        state: every other block and every input, each `(rows, *shape)`.

    Returns:
        A NumPyro distribution with a leading batch axis of rows. Independent units give one batch entry per unit.
        Gaussian units that interact give a `MultivariateNormal` over the flattened block.

    Raises:
        ValueError: if the conditional has no closed form, or `state` lacks a block or has a wrong shape.
        DivergenceError: if the parameters define no distribution. Inside `jit` the distribution's parameters are NaN
            instead.

    Examples:
        >>> import mvh
        >>> class Tiny(mvh.Energy):
        ...     def __init__(self):
        ...         self.visible = {"x": mvh.Bernoulli(2)}
        ...         self.hidden = {"h": mvh.Bernoulli(1)}
        ...
        ...     def energy(self, s):
        ...         return -s["x"].sum() * s["h"].sum()
        >>> posterior = mvh.conditional(Tiny(), "h", {"x": jnp.array([[0, 0], [1, 1]])})
        >>> posterior.logits.ravel().astype(int).tolist()
        [0, 2]
    """
    forms = structure(energy).form
    blocks = inputs_of(energy) | energy.blocks
    check_names([name], blocks, "name")
    if name not in forms:
        raise ValueError(f"{name!r} is an input: it is always given, and has no conditional.")
    if forms[name].kind == "generic":
        raise ValueError(f"{name!r} has no closed-form conditional: {forms[name].reason}. mvh.gibbs can sample it.")
    family = blocks[name]
    # A block with a fixed total takes it from its own values. A view must have them, unless its family states a total.
    needs_values = name in energy.visible and family._declared_total() is None
    own_total = family.has_fixed_total and (name in state or needs_values)
    others = checked_state(state, blocks, [other for other in blocks if other != name or own_total], "state")
    if not others:  # A lone block's own values can only say how many rows are wanted.
        own = jnp.zeros(jnp.shape(state[name])) if name in state else family._reference_state()[None]
        others = checked_state({name: own}, blocks, [name], "state")
    if forms[name].kind == "independent":
        natural, proper = naturals(energy, name, others)
        require_proper(proper, f"The conditional of {name!r}")
        return with_learned(energy, {name: family})[name].distribution(natural)
    mean, scale, proper = _gaussian_conditional(energy, name, others)
    require_proper(proper, f"The conditional of {name!r}")
    return MultivariateNormal(mean, scale_tril=scale)


@functools.partial(jax.jit, static_argnames="name")
def naturals(energy: Energy, name: str, state: State) -> tuple[Natural, Array]:
    """The conditional's natural parameters in each row, for a block whose form is "independent".

    Args:
        energy: the model.
        name: the block.
        state: every other block and input, `(rows, *shape)`.

    Returns:
        The parameters `(rows, *shape)`, with NaN for the elements that have no distribution, and a flag `(rows,)` that
        is set if all of a row's elements have one.
    """
    assert_batch(energy, state)
    with jax.default_matmul_precision("highest"):
        natural = jax.vmap(functools.partial(bind(energy).natural, name))(state)
    proper = energy.blocks[name]._is_proper(natural)
    return jax.tree.map(lambda x: jnp.where(proper, x, jnp.nan), natural), proper.reshape(proper.shape[0], -1).all(1)


@functools.partial(jax.jit, static_argnames="name")
def _gaussian_conditional(energy: Energy, name: str, state: State) -> tuple[Array, Array, Array]:
    """The conditional of a block of d Gaussian units that interact.

    Returns:
        The mean `(rows, d)`; the covariance's lower Cholesky factor, `(d, d)` if all rows share it and else
        `(rows, d, d)`; and whether each row's precision is positive definite, `(rows,)`.
    """

    def moments(example: State) -> tuple[Array, Array, Array]:
        field, precision = bound.quadratic([name], example)
        # Factorising in reverse order makes the inverse factor lower triangular, as NumPyro requires.
        upper = jnp.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]
        scale = solve_triangular(upper.T, jnp.eye(len(field)), lower=True)
        mean = scale @ (field @ scale)
        return mean, scale, jnp.isfinite(mean).all()

    assert_batch(energy, state)
    with jax.default_matmul_precision("highest"):
        bound = bind(energy).at_classes(state)
        mean, scale, proper = jax.vmap(moments)(state)
    return mean, scale[0] if bound.structure.constant_curvature([name]) else scale, proper


Pair = tuple[str, str]
"""The names of the spikes and of their slabs."""


class SpikeSlabConditional:
    """The joint conditional distribution of a spike-and-slab pair in one example.

    Args:
        bound: the energy.
        pair: the names of the two blocks.
        state: one example of every block.
        free: block -> a mask in its `shape`. Units outside it keep their values in `state`. By default all are free.

    Attributes:
        natural: the spikes' parameters, with the free slabs summed out.
        off: the slabs' parameters where their spikes are 0.
        on: the slabs' parameters where their spikes are 1.
    """

    def __init__(self, bound: BoundEnergy, pair: Pair, state: State, free: Mapping[str, Array] | None = None) -> None:
        spike, slab = pair
        self.pair = pair
        self.state = state
        self.spikes = bound.blocks[spike]
        self.slabs = bound.blocks[slab]
        self.free = {name: (free or {}).get(name, True) for name in pair}
        self.off = bound.natural(slab, {**state, spike: jnp.full(self.spikes.shape, 0.0)})
        self.on = bound.natural(slab, {**state, spike: jnp.full(self.spikes.shape, 1.0)})
        self.log_off = self.slabs.log_partition(self.off)
        log_ratio = jnp.where(self.free[slab], self.slabs.log_partition(self.on) - self.log_off, 0)
        fixed = jnp.where(self.free[slab], 0, state[slab])
        self.natural = Natural(bound.natural(spike, {**state, slab: fixed}).field + log_ratio)

    def log_sum(self) -> Array:
        """The log of the sum of `exp(-energy)` over both blocks, relative to its value at 0. NaN if it diverges."""
        return jnp.sum(self.log_off + self.spikes.log_partition(self.natural))

    def moments(self) -> tuple[State, Array]:
        """The means of both blocks by name, and the covariance of each spike with its slab, all in their `shape`."""
        spike, slab = self.pair
        probability = self._where_free(spike, self.spikes.mean(self.natural))
        off = self._where_free(slab, self.slabs.mean(self.off))
        on = self._where_free(slab, self.slabs.mean(self.on))
        variance = jnp.where(self.free[spike], probability * (1 - probability), 0)
        return {spike: probability, slab: off + probability * (on - off)}, variance * (on - off)

    def _where_free(self, name: str, values: Array) -> Array:
        """`values` for the block's free units, and the state's own for the others."""
        return jnp.where(self.free[name], values, self.state[name])


def draw_pair(key: Array, bound: BoundEnergy, pair: Pair, state: State, clamp: Mapping[str, Array | bool]) -> State:
    """Sample a pair exactly: the spikes with their slabs summed out, then the slabs given the spikes.

    Args:
        key: a JAX random key.
        bound: the energy.
        pair: the names of the two blocks.
        state: every block, `(chains, *shape)`.
        clamp: block -> a mask of the units that keep their values. It broadcasts against the block.

    Returns:
        New values of the two blocks, `(chains, *shape)`.
    """
    spike, slab = pair
    free = {name: ~jnp.broadcast_to(clamp.get(name, False), state[name].shape) for name in pair}

    def parameters(example: State, free: State) -> tuple[Natural, Natural, Natural]:
        joint = SpikeSlabConditional(bound, pair, example, free)
        return joint.natural, joint.off, joint.on

    natural, off, on = jax.vmap(parameters)(state, free)
    spike_key, slab_key = jax.random.split(key)
    spikes = jnp.where(free[spike], bound.blocks[spike].sample(spike_key, natural), state[spike])
    chosen = jax.tree.map(lambda off, on: off + spikes * (on - off), off, on)
    return {spike: spikes, slab: jnp.where(free[slab], bound.blocks[slab].sample(slab_key, chosen), state[slab])}


def with_covariance(bound: BoundEnergy, pair: Pair, covariance: Array) -> BoundEnergy:
    """The expected energy as a function of the means, for mean field that keeps each spike correlated with its slab.

    It averages the energy over two points that have those means and that covariance, which is exact for the terms that
    are linear in each of the two blocks.

    Args:
        bound: the energy.
        pair: the names of the two blocks.
        covariance: of each spike with its slab, in their `shape`.
    """
    spike, slab = pair

    def at(state: State, step: float) -> Array:
        return bound({**state, spike: state[spike] + step, slab: state[slab] + covariance / step})

    return bound.with_function(lambda state: 0.5 * (at(state, 0.5) + at(state, -0.5)))
