"""The path from independent units to the model, and parallel tempering along it.

At inverse temperature beta the energy is beta E + (1 - beta) E0, where E0 is that of independent units, the base. The
base is a distribution for every family, so every point on the path is one whenever the model is. Scaling E alone would
leave continuous units with no density as beta nears 0.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Blocks, State
from mvh.energies.binding import BoundEnergy
from mvh.families import Family, Natural, NoisyReLU, TruncatedGaussian
from mvh.inference.kernels import sweep

Base = dict[str, Natural]
"""Block name -> the natural parameters of its independent units."""


def neutral_base(blocks: Mapping[str, Family]) -> Base:
    """Fair coins and dice, standard normals, and counts of rate 1."""
    return {name: Natural(jnp.zeros(f.shape), jnp.ones(f.shape) if f.quadratic else None) for name, f in blocks.items()}


def without_heuristics(staged: BoundEnergy) -> BoundEnergy:
    """The same energy with TruncatedGaussian units for NoisyReLU, whose draws follow no energy."""

    def swap(blocks: Blocks) -> Blocks:
        return blocks | {name: TruncatedGaussian(f.shape) for name, f in blocks.items() if isinstance(f, NoisyReLU)}

    return dataclasses.replace(staged, visible=swap(staged.visible), hidden=swap(staged.hidden))


def base_energy(base: Base, state: State) -> Array:
    """E0 for one example."""
    total = jnp.zeros(())
    for name, (field, precision, *_) in base.items():
        total -= jnp.sum(field * state[name])
        if precision is not None:
            total += 0.5 * jnp.sum(precision * state[name] ** 2)
    return total


def tempered(staged: BoundEnergy, base: Base, beta: Array) -> BoundEnergy:
    """The energy at one inverse temperature. At 0 it is the base's, even where the model's is infinite."""
    return staged.with_function(lambda s: jnp.where(beta > 0, beta * staged(s), 0) + (1 - beta) * base_energy(base, s))


def energy_gap(staged: BoundEnergy, base: Base, state: State) -> Array:
    """E - E0 for each of a batch of chains: how fast the tempered energy changes with beta."""
    return jax.vmap(lambda example: staged(example) - base_energy(base, example))(state)


def tempered_sweep(
    key: Array, staged: BoundEnergy, replicas: State, betas: Array, base: Base | None = None
) -> tuple[State, Array]:
    """One parallel-tempering move: a sweep at each temperature, then swaps between even and between odd neighbours.

    `replicas` is name -> (len(betas), chains, *shape), and `betas` falls from 1, so row 0 follows the model. `base`
    must not depend on the replicas; it is `neutral_base` by default. NoisyReLU units move as TruncatedGaussian.
    A chain's inputs are the same at every temperature.
    Returns the replicas and the share of proposed swaps that were accepted.
    """
    staged, betas = without_heuristics(staged), jnp.asarray(betas, float)
    base = neutral_base(staged.blocks) if base is None else base
    if staged.inputs:
        return _sweep_given_inputs(key, staged, replicas, betas, base)
    for name, x in replicas.items():
        if betas.ndim != 1 or x.shape[:1] != betas.shape or x.shape[2:] != staged.blocks[name].shape:
            expected = f"({betas.size}, chains, *{staged.blocks[name].shape})"
            raise ValueError(f"The replicas of {name!r} need one row for each beta, {expected}; got {x.shape}.")

    def move(key: Array, beta: Array, state: State) -> tuple[State, Array]:
        state = sweep(key, tempered(staged, base, beta), state)
        return state, energy_gap(staged, base, state)

    sweep_key, swap_key = jax.random.split(key)
    replicas, gaps = jax.vmap(move)(jax.random.split(sweep_key, len(betas)), betas, replicas)
    source, swap_rate = _swaps(swap_key, betas, gaps)
    # Indexing by chain as well would make every device fetch all the chains.
    swapped = {
        n: jnp.take_along_axis(x, source.reshape(source.shape + (1,) * (x.ndim - 2)), 0) for n, x in replicas.items()
    }
    return swapped, swap_rate


def _sweep_given_inputs(
    key: Array, staged: BoundEnergy, replicas: State, betas: Array, base: Base
) -> tuple[State, Array]:
    """Each chain apart, so that what depends on its inputs is evaluated once for all its temperatures."""

    def move(key: Array, chain: State) -> tuple[State, Array]:
        given = staged.given({name: chain[name][0] for name in staged.inputs})
        moved, swap_rate = tempered_sweep(
            key, given, {name: chain[name][:, None] for name in staged.blocks}, betas, base
        )
        return chain | {name: x[:, 0] for name, x in moved.items()}, swap_rate

    keys = jax.random.split(key, next(iter(replicas.values())).shape[1])
    replicas, swap_rates = jax.vmap(move, (0, 1), (1, 0))(keys, replicas)
    return replicas, swap_rates.mean()


def _swaps(key: Array, betas: Array, gaps: Array) -> tuple[Array, Array]:
    """For each temperature and chain, the temperature whose state it takes; and the acceptance rate."""
    pairs = jnp.arange(len(betas) - 1)[:, None]  # pair i is temperatures i and i + 1
    slack = jax.random.exponential(key, gaps[1:].shape)
    source = jnp.broadcast_to(jnp.arange(len(betas))[:, None], gaps.shape)
    accepted = jnp.zeros(())
    for parity in (0, 1):
        log_ratio = jnp.diff(betas)[:, None] * jnp.diff(jnp.take_along_axis(gaps, source, 0), axis=0)
        swap = ((pairs % 2 == parity) & (log_ratio > -slack)).astype(int)
        offset = jnp.pad(swap, ((0, 1), (0, 0))) - jnp.pad(swap, ((1, 0), (0, 0)))
        source = jnp.take_along_axis(source, jnp.arange(len(betas))[:, None] + offset, 0)
        accepted += swap.sum()
    return source, accepted / max(slack.size, 1)
