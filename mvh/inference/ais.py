"""Annealed importance sampling (Neal 2001), forwards from independent units and in reverse (Burda et al. 2015)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.errors import DivergenceError
from mvh.families import Family, Gaussian, TruncatedGaussian
from mvh.families.gaussian import QuadraticFamily
from mvh.inference.kernels import Clamp, sweep
from mvh.inference.tempering import Base, energy_gap, neutral_base, tempered

_WILD = 1e10
"""A log weight this large has no digits left in float32."""


class Moments(NamedTuple):
    """The mean and variance of each element of a block."""

    mean: Array
    variance: Array


class Run(NamedTuple):
    """Where a batch of annealed chains ended, their log importance weights, and the moments of all they visited."""

    state: State
    log_weights: Array
    moments: dict[str, Moments]


class Estimate(NamedTuple):
    """The log of a mean of importance weights, its standard error, and the effective number of weights."""

    value: float
    stderr: float
    ess: float


def estimate(log_weights: ArrayLike) -> Estimate:
    """Summarise independent log weights, outside `jit`. The standard error is by the delta method."""
    logs = np.asarray(log_weights, float)
    if not abs(logs.max()) < _WILD:
        raise DivergenceError(
            f"Annealing gave a log weight of {logs.max():.3g}, so the energy seems to have no finite normaliser. Check "
            "that its parameters are finite, and that it rises in every direction of its unbounded blocks."
        )
    weights = np.exp(logs - logs.max())
    stderr = weights.std(ddof=1) / weights.mean() / math.sqrt(len(weights))
    ess = weights.sum() ** 2 / (weights**2).sum()
    return Estimate(float(logs.max() + np.log(weights.mean())), float(stderr), float(ess))


def anneal(
    key: Array,
    staged: BoundEnergy,
    base: Base,
    state: State,
    ends: Array,
    steps: Array | int,
    clamp: Clamp | None = None,
) -> Run:
    """Sweep while beta moves from `ends[0]` to `ends[1]`. Both may be 1, which is plain Gibbs sampling.

    The mean weight estimates the ratio of the normalisers at the two ends. `ends` and `steps` may be traced, so that
    one compilation serves every run. Beta moves slowest near the ends, where a unit's variance can change fastest.
    """
    centre = {name: x.mean(0) for name, x in state.items()}

    def beta(step: Array) -> Array:
        return ends[0] + (ends[1] - ends[0]) * jnp.sin(0.5 * jnp.pi * step / steps) ** 2

    def advance(step: Array, carry: tuple) -> tuple:
        state, total, lost, sums = carry
        # Kahan's summation: in float32, thousands of small gains would round away against the total.
        gain = (beta(step) - beta(step + 1)) * energy_gap(staged, base, state) + lost
        total, lost = total + gain, jnp.where(jnp.isfinite(total + gain), gain - ((total + gain) - total), 0)
        state = sweep(jax.random.fold_in(key, step), tempered(staged, base, beta(step + 1)), state, clamp)
        offsets = {name: x - centre[name] for name, x in state.items()}
        sums = {name: sums[name] + jnp.stack([x.mean(0), (x**2).mean(0)]) / steps for name, x in offsets.items()}
        return state, total, lost, sums

    zeros = jnp.zeros(len(next(iter(state.values()))))
    sums = {name: jnp.zeros((2, *x.shape)) for name, x in centre.items()}
    state, total, _, sums = jax.lax.fori_loop(0, steps, advance, (state, zeros, zeros, sums))
    return Run(state, total, {name: Moments(centre[name] + s[0], s[1] - s[0] ** 2) for name, s in sums.items()})


def fit_base(blocks: Mapping[str, Family], moments: Mapping[str, Moments], count: Array | int) -> Base:
    """Independent units with these moments of `count` examples.

    Discrete units get one neutral example more, which keeps every value possible. A continuous unit that never moved
    gets variance 1.
    """
    base = neutral_base(blocks)
    for name, family in blocks.items():
        mean, variance = moments[name]
        if family.discrete:
            mean = (count * mean + family.mean(base[name])) / (count + 1)
        elif isinstance(family, QuadraticFamily):  # The base's variance is free even where the model's is not.
            family = (TruncatedGaussian if isinstance(family, TruncatedGaussian) else Gaussian)(family.shape)
        base[name] = family.match(mean, jnp.where(variance > 0, variance, 1))
    return base


def draw_base(key: Array, blocks: Mapping[str, Family], base: Base, chains: int) -> State:
    """Exact draws from the base."""
    batch = jax.tree.map(lambda a: jnp.broadcast_to(a, (chains, *a.shape)), base)
    return {name: f.sample(jax.random.fold_in(key, i), batch[name]) for i, (name, f) in enumerate(blocks.items())}


def base_log_partition(blocks: Mapping[str, Family], base: Base) -> Array:
    """The base's own log Z."""
    return jnp.asarray([family.log_partition(base[name]).sum() for name, family in blocks.items()]).sum()


def clamped_log_weights(
    key: Array, staged: BoundEnergy, values: State, clamp: Clamp, steps: Array, chains: int
) -> Array:
    """Log weights whose mean estimates one example's unnormalised probability, summed over all that isn't clamped.

    Two short Gibbs runs fit the base to this example's posterior, which leaves the annealing little to do.
    """
    blocks = staged.blocks
    neutral = neutral_base(blocks)
    held = {name: blocks[name].per_element(jnp.broadcast_to(clamp[name], blocks[name].unit_shape)) for name in clamp}

    def phase(base: Base, setting: tuple[Array, Array, Array]) -> tuple[Base, Array]:
        key, first_beta, length = setting
        draw_key, run_key = jax.random.split(key)
        law = base | {name: blocks[name]._given(base[name], values[name]) for name in clamp}
        state, log_mass = draw_base(draw_key, blocks, law, chains), base_log_partition(blocks, law)
        for name, mask in held.items():
            state[name] = jnp.where(mask, values[name], state[name])
            log_mass += jnp.sum(jnp.where(clamp[name], blocks[name].log_prob(base[name], values[name]), 0))
        run = anneal(run_key, staged, base, state, jnp.array([first_beta, 1.0]), length, clamp)
        base = fit_base(blocks, run.moments, 4 * chains)
        for name, mask in held.items():
            base[name] = jax.tree.map(lambda a, b, mask=mask: jnp.where(mask, a, b), neutral[name], base[name])
        return base, log_mass + run.log_weights

    pilot = jnp.maximum(steps // 10, 1)
    settings = jax.random.split(key, 3), jnp.array([1.0, 1.0, 0.0]), jnp.stack([pilot, pilot, steps])
    return jax.lax.scan(phase, neutral, settings)[1][-1]
