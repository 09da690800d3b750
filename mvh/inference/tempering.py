"""The geometric path from a base distribution to the model, and parallel tempering along it.

At inverse temperature beta the energy is beta E + (1 - beta) E0, where E0 is the energy of the base distribution,
whose units are independent. The base is normalisable for every family, so every point on the path is normalisable
whenever the model is. Scaling E alone would leave continuous units with no density as beta approaches 0.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Blocks, State
from mvh.energies.binding import BoundEnergy
from mvh.families import Family, Natural, NoisyReLU, TruncatedGaussian
from mvh.inference.kernels import KernelStates, derive_sweep

Base = dict[str, Natural]
"""A base distribution: block name -> the natural parameters of its independent units, in the block's shape."""


def neutral_base(blocks: Mapping[str, Family]) -> Base:
    """The base at field 0 and precision 1: uniform binary and categorical units, standard normals, counts of rate 1."""
    return {name: Natural(jnp.zeros(f.shape), jnp.ones(f.shape) if f.quadratic else None) for name, f in blocks.items()}


def base_energy(base: Base, state: State) -> Array:
    """E0 for one example."""
    total = jnp.zeros(())
    for name, (field, precision, *_) in base.items():
        total -= jnp.sum(field * state[name])
        if precision is not None:
            total += 0.5 * jnp.sum(precision * state[name] ** 2)
    return total


def tempered(energy: BoundEnergy, base: Base, beta: Array) -> BoundEnergy:
    """The energy at one inverse temperature. At 0 it is E0, even in states where E is infinite."""
    return energy.with_function(lambda s: jnp.where(beta > 0, beta * energy(s), 0) + (1 - beta) * base_energy(base, s))


def energy_difference(energy: BoundEnergy, base: Base, state: State) -> Array:
    """E - E0, which is the derivative of the tempered energy in beta, for a batch of chains: (chains,)."""
    return jax.vmap(lambda example: energy(example) - base_energy(base, example))(state)


def without_noisy_relu(energy: BoundEnergy) -> BoundEnergy:
    """The same energy with TruncatedGaussian units in place of NoisyReLU ones, whose sampling rule has no energy."""

    def replace(blocks: Blocks) -> Blocks:
        return blocks | {name: TruncatedGaussian(f.shape) for name, f in blocks.items() if isinstance(f, NoisyReLU)}

    return dataclasses.replace(energy, visible=replace(energy.visible), hidden=replace(energy.hidden))


def tempered_sweep(
    key: Array,
    energy: BoundEnergy,
    replicas: State,
    betas: Array,
    base: Base | None = None,
    kernel_states: KernelStates | None = None,
) -> tuple[State, KernelStates, Array]:
    """One parallel-tempering move: a sweep at each temperature, then swaps between even and between odd neighbours.

    Args:
        key: A random key.
        energy: The model. Its NoisyReLU units are sampled as TruncatedGaussian.
        replicas: Name -> (temperatures, chains, *shape). A chain's inputs are the same at every temperature.
        betas: (temperatures,), falling from 1, so that the replicas at index 0 follow the model.
        base: The distribution at beta = 0, by default `neutral_base`. It must not depend on the replicas.
        kernel_states: Their leaves begin with the axes (temperatures, chains). They are not swapped, so each suits its
            own temperature. By default the kernels start afresh.

    Returns:
        The new replicas and kernel states, and the fraction of the proposed swaps that were accepted.
    """
    energy = without_noisy_relu(energy)
    betas = jnp.asarray(betas, float)
    base = neutral_base(energy.blocks) if base is None else base
    kernel_states = kernel_states or {}
    if energy.inputs:
        return _sweep_given_inputs(key, energy, replicas, betas, base, kernel_states)
    for name, x in replicas.items():
        if betas.ndim != 1 or x.shape[:1] != betas.shape or x.shape[2:] != energy.blocks[name].shape:
            expected = f"({betas.size}, chains, *{energy.blocks[name].shape})"
            raise ValueError(f"The replicas of {name!r} need one row for each beta, {expected}; got {x.shape}.")

    def sweep_at(key: Array, beta: Array, state: State, own: KernelStates) -> tuple[State, KernelStates, Array]:
        state, own = derive_sweep(energy).step(key, tempered(energy, base, beta), state, {}, own)
        return state, own, energy_difference(energy, base, state)

    sweep_key, swap_key = jax.random.split(key)
    keys = jax.random.split(sweep_key, len(betas))
    replicas, kernel_states, differences = jax.vmap(sweep_at)(keys, betas, replicas, kernel_states)
    source, swap_rate = _swaps(swap_key, betas, differences)

    def permute(x: Array) -> Array:
        # Indexing by chain as well as by temperature would make every device fetch all the chains.
        return jnp.take_along_axis(x, source.reshape(source.shape + (1,) * (x.ndim - 2)), 0)

    return {name: permute(x) for name, x in replicas.items()}, kernel_states, swap_rate


def _sweep_given_inputs(
    key: Array, energy: BoundEnergy, replicas: State, betas: Array, base: Base, kernel_states: KernelStates
) -> tuple[State, KernelStates, Array]:
    """`tempered_sweep` chain by chain, so that what depends on the inputs is evaluated once for all temperatures."""

    def move_chain(key: Array, chain: State, own: KernelStates) -> tuple[State, KernelStates, Array]:
        conditioned = energy.given({name: chain[name][0] for name in energy.inputs})
        blocks, own = jax.tree.map(lambda x: x[:, None], ({name: chain[name] for name in energy.blocks}, own))
        blocks, own, swap_rate = tempered_sweep(key, conditioned, blocks, betas, base, own)
        blocks, own = jax.tree.map(lambda x: x[:, 0], (blocks, own))
        return chain | blocks, own, swap_rate

    keys = jax.random.split(key, jax.tree.leaves(replicas)[0].shape[1])
    replicas, kernel_states, swap_rates = jax.vmap(move_chain, (0, 1, 1), (1, 1, 0))(keys, replicas, kernel_states)
    return replicas, kernel_states, swap_rates.mean()


def _swaps(key: Array, betas: Array, differences: Array) -> tuple[Array, Array]:
    """Metropolis swaps between neighbouring temperatures, given E - E0 of shape (temperatures, chains).

    Returns:
        For each temperature and chain, the index of the temperature whose state it takes; and the acceptance rate.
    """
    pairs = jnp.arange(len(betas) - 1)[:, None]  # Pair i is temperatures i and i + 1.
    log_uniforms = -jax.random.exponential(key, differences[1:].shape)
    source = jnp.broadcast_to(jnp.arange(len(betas))[:, None], differences.shape)
    accepted = jnp.zeros(())
    for parity in (0, 1):
        log_ratio = jnp.diff(betas)[:, None] * jnp.diff(jnp.take_along_axis(differences, source, 0), axis=0)
        swap = ((pairs % 2 == parity) & (log_ratio > log_uniforms)).astype(int)
        offset = jnp.pad(swap, ((0, 1), (0, 0))) - jnp.pad(swap, ((1, 0), (0, 0)))
        source = jnp.take_along_axis(source, jnp.arange(len(betas))[:, None] + offset, 0)
        accepted += swap.sum()
    return source, accepted / max(log_uniforms.size, 1)
