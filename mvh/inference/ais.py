"""Annealed importance sampling (Neal 2001), forwards from a base distribution and in reverse (Burda et al. 2015).

These are the building blocks. `mvh.inference.partition` estimates log Z with them, and `mvh.inference.evidence` the
probability of a partly observed row.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh._encoded import n_rows
from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.errors import DivergenceError
from mvh.families import Family, Gaussian, TruncatedGaussian
from mvh.families.gaussian import QuadraticFamily
from mvh.inference.kernels import Clamp, assert_batch_shapes, sweep
from mvh.inference.tempering import Base, energy_difference, neutral_base, tempered

_MAX_LOG_WEIGHT = 1e10
"""A log weight this large has no useful digits left in float32."""


class Moments(NamedTuple):
    """The mean and variance of each element of a block, in the block's shape."""

    mean: Array
    variance: Array


class AnnealingRun(NamedTuple):
    """The result of annealing a batch of chains."""

    state: State
    """The final state: name -> (chains, *shape)."""
    log_weights: Array
    """The log importance weights: (chains,)."""
    moments: dict[str, Moments]
    """Each block's moments over all chains and steps."""


class Estimate(NamedTuple):
    """The log of a mean of importance weights, its standard error, and the effective sample size."""

    value: float
    stderr: float
    ess: float


def anneal(
    key: Array,
    energy: BoundEnergy,
    base: Base,
    state: State,
    ends: Array,
    steps: Array | int,
    clamp: Clamp | None = None,
) -> AnnealingRun:
    """Sweep a batch of chains while the inverse temperature beta changes, and accumulate their importance weights.

    Beta changes slowest near the ends, where a unit's variance can change fastest. `ends` and `steps` may be traced,
    so that one compilation serves every run.

    Args:
        key: A random key.
        energy: The model, at beta = 1.
        base: The distribution at beta = 0.
        state: Name -> (chains, *shape): draws from the distribution at the first beta.
        ends: (2,): the first and the last beta. If both are 1, this is plain Gibbs sampling.
        steps: The number of sweeps.
        clamp: The units that stay fixed.

    Returns:
        The run. Its mean weight estimates the normaliser at the last beta, divided by that at the first.
    """
    assert_batch_shapes(energy.blocks, state)
    centre = {name: x.mean(0) for name, x in state.items()}

    def beta(step: Array) -> Array:
        return ends[0] + (ends[1] - ends[0]) * jnp.sin(0.5 * jnp.pi * step / steps) ** 2

    def advance(step: Array, carry: tuple[State, Array, Array, State]) -> tuple[State, Array, Array, State]:
        state, log_weights, compensation, sums = carry
        # Kahan summation: in float32, thousands of small increments would be rounded away against the total.
        increment = (beta(step) - beta(step + 1)) * energy_difference(energy, base, state) + compensation
        updated = log_weights + increment
        compensation = jnp.where(jnp.isfinite(updated), increment - (updated - log_weights), 0)

        state = sweep(jax.random.fold_in(key, step), tempered(energy, base, beta(step + 1)), state, clamp)
        offsets = {name: x - centre[name] for name, x in state.items()}
        sums = {name: sums[name] + jnp.stack([x.mean(0), (x**2).mean(0)]) / steps for name, x in offsets.items()}
        return state, updated, compensation, sums

    zeros = jnp.zeros(n_rows(state))
    sums = {name: jnp.zeros((2, *x.shape)) for name, x in centre.items()}
    state, log_weights, _, sums = jax.lax.fori_loop(0, steps, advance, (state, zeros, zeros, sums))
    moments = {name: Moments(centre[name] + s[0], s[1] - s[0] ** 2) for name, s in sums.items()}
    return AnnealingRun(state, log_weights, moments)


def estimate(log_weights: ArrayLike) -> Estimate:
    """Summarise independent log weights of shape (chains,), outside `jit`. The standard error is by the delta method.

    Raises:
        DivergenceError: If the weights are so extreme that the normaliser seems to be infinite.
    """
    logs = np.asarray(log_weights, float)
    if not abs(logs.max()) < _MAX_LOG_WEIGHT:
        raise DivergenceError(
            f"Annealing gave a log weight of {logs.max():.3g}, so the energy seems to have no finite normaliser. Check "
            "that its parameters are finite, and that it rises in every direction of its unbounded blocks."
        )
    weights = np.exp(logs - logs.max())
    stderr = weights.std(ddof=1) / weights.mean() / math.sqrt(len(weights))
    ess = weights.sum() ** 2 / (weights**2).sum()
    return Estimate(float(logs.max() + np.log(weights.mean())), float(stderr), float(ess))


def fit_base(blocks: Mapping[str, Family], moments: Mapping[str, Moments], count: Array | int) -> Base:
    """The base distribution that matches the moments of `count` examples.

    Discrete units are smoothed with one pseudo-example from the neutral base, which keeps every value possible. A
    continuous unit that never varied gets variance 1.
    """
    base = neutral_base(blocks)
    for name, family in blocks.items():
        mean, variance = moments[name]
        if family.discrete:
            mean = (count * mean + family.mean(base[name])) / (count + 1)
        elif isinstance(family, QuadraticFamily):  # The base's variance is fitted even where the model's is fixed.
            family = (TruncatedGaussian if isinstance(family, TruncatedGaussian) else Gaussian)(family.shape)
        base[name] = family.match(mean, jnp.where(variance > 0, variance, 1))
    return base


def draw_base(key: Array, blocks: Mapping[str, Family], base: Base, chains: int) -> State:
    """Exact draws from a base distribution: name -> (chains, *shape)."""
    batch = jax.tree.map(lambda a: jnp.broadcast_to(a, (chains, *a.shape)), base)
    return {name: f.sample(jax.random.fold_in(key, i), batch[name]) for i, (name, f) in enumerate(blocks.items())}


def base_log_partition(blocks: Mapping[str, Family], base: Base) -> Array:
    """The scalar log Z of a base distribution."""
    return jnp.asarray([family.log_partition(base[name]).sum() for name, family in blocks.items()]).sum()


def clamped_log_weights(
    key: Array, energy: BoundEnergy, values: State, clamp: Clamp, steps: Array, chains: int
) -> Array:
    """AIS for one example's unnormalised probability, summed over every unit that isn't clamped.

    Two short Gibbs runs first fit the base to this example's posterior, which leaves the annealing little to do.

    Args:
        key: A random key.
        energy: The model, without inputs.
        values: Name -> one example, for the blocks in `clamp`.
        clamp: Block name -> its observed units, broadcastable to `unit_shape`.
        steps: The number of annealing sweeps. Each pilot run takes a tenth as many.
        chains: The number of chains.

    Returns:
        (chains,): the logs of weights whose mean is an unbiased estimate.
    """
    blocks = energy.blocks
    neutral = neutral_base(blocks)
    held = {name: blocks[name].per_element(jnp.broadcast_to(clamp[name], blocks[name].unit_shape)) for name in clamp}

    def run_and_refit(base: Base, setting: tuple[Array, Array, Array]) -> tuple[Base, Array]:
        key, first_beta, length = setting
        draw_key, run_key = jax.random.split(key)
        initial = base | {name: blocks[name]._condition_on(base[name], values[name]) for name in clamp}
        state = draw_base(draw_key, blocks, initial, chains)
        log_mass = base_log_partition(blocks, initial)
        for name, mask in held.items():
            state[name] = jnp.where(mask, values[name], state[name])
            log_mass += jnp.sum(jnp.where(clamp[name], blocks[name].log_prob(base[name], values[name]), 0))
        run = anneal(run_key, energy, base, state, jnp.array([first_beta, 1.0]), length, clamp)

        base = fit_base(blocks, run.moments, 4 * chains)
        for name, mask in held.items():
            base[name] = jax.tree.map(lambda a, b, mask=mask: jnp.where(mask, a, b), neutral[name], base[name])
        return base, log_mass + run.log_weights

    # The pilot runs and the annealing share one loop body, which is then compiled only once.
    pilot = jnp.maximum(steps // 10, 1)
    settings = (jax.random.split(key, 3), jnp.array([1.0, 1.0, 0.0]), jnp.stack([pilot, pilot, steps]))
    _, log_weights = jax.lax.scan(run_and_refit, neutral, settings)
    return log_weights[-1]
