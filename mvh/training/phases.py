"""The parts of a likelihood gradient: completed data, Gibbs chains, and the energy whose gradient is a statistic."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import State
from mvh.energies.marginals import summed_out
from mvh.energies.staging import Staged
from mvh.families import NoisyReLU
from mvh.inference.ais import Moments, fit_base
from mvh.inference.depths import shortened, with_gaps
from mvh.inference.layout import Outline, layout
from mvh.inference.per_row import solve_rows
from mvh.inference.posterior import with_hidden
from mvh.inference.solver import Solver, settle, vmap_masks
from mvh.inference.sweeps import Clamp, sweep
from mvh.inference.tempering import Base, neutral_base
from mvh.training.batches import Batch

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


def run_chains(key: Array, staged: Staged, state: State, sweeps: int, batch: Batch | None = None) -> State:
    """Gibbs sweeps, with the core drawn as one block. With a `batch`, its observed entries stay fixed."""
    held = [] if batch is None else [name for name in staged.visible if name not in batch.gaps]
    gaps = {} if batch is None else batch.gaps
    if not layout(staged).core and not staged.inputs:
        clamp: Clamp = {**dict.fromkeys(held, True), **{name: ~mask for name, mask in gaps.items()}}
        return repeat(lambda key, state: sweep(key, staged, state, clamp), key, state, sweeps)
    free = {name: gaps.get(name, jnp.full(f.unit_shape, name not in held)) for name, f in staged.blocks.items()}

    def chain(solver: Solver, free: State, state: State, key: Array) -> State:
        pattern = solver.pattern(free)
        return repeat(lambda key, s: solver.sweep(key, pattern, s, free), key, state, sweeps if solver.order else 1)

    keys = jax.random.split(key, len(next(iter(state.values()))))
    return solve_rows(staged, held, chain, free, state, keys, plan=layout(staged, held))


def completed(key: Array, staged: Staged, batch: Batch, sweeps: int) -> State:
    """The batch with its gaps drawn given what is observed; and its hidden units too, unless they can be summed out."""
    state = jax.vmap(lambda values: with_hidden(staged.hidden, values, {})[0])(batch.values)
    if not batch.gaps and sums_out(staged):
        return state
    free = {n: batch.gaps.get(n, jnp.full(f.unit_shape, n in staged.hidden)) for n, f in staged.blocks.items()}
    state = vmap_masks(
        lambda free, state: settle(staged, shortened(staged, state, free), free), staged.blocks, free, state
    )
    return run_chains(key, with_gaps(staged), state, max(sweeps, SETTLING_SWEEPS), batch)


def data_base(staged: Staged, means: Mapping[str, ArrayLike], variances: Mapping[str, ArrayLike], rows: int) -> Base:
    """Independent units to temper towards: visible ones with these moments of some rows, and neutral hidden ones."""
    moments = {name: Moments(jnp.asarray(means[name]), jnp.asarray(variances[name])) for name in staged.visible}
    return neutral_base(staged.hidden) | fit_base(staged.visible, moments, rows)


def sums_out(staged: Outline | Staged) -> bool:
    """Whether the hidden units, or pairs of them, are independent given the visible ones, with a closed form."""
    structure = staged.structure
    partners = {name: set(pair) for pair in structure.pairs for name in pair}
    return all(
        structure.form[name].kind == "independent"
        and structure.neighbours[name].intersection(staged.hidden) <= partners.get(name, set())
        for name in staged.hidden
    )


def mean_energy(staged: Staged, state: State) -> Array:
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
