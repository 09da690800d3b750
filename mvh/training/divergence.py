"""Saying where training went wrong."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.staging import stage
from mvh.energies.structure import structure
from mvh.errors import DivergenceError
from mvh.families import NoisyReLU
from mvh.inference.improper import check_couplings
from mvh.inference.posterior import with_hidden
from mvh.inference.precision import precise_if_factorising
from mvh.inference.sampling import init_state
from mvh.inference.sweeps import sweep
from mvh.training.batches import Batch

LARGEST_LOSS = 1e15
"""A loss beyond this is as good as infinite: its square overflows in float32."""

_REMEDY = (
    "Lower the learning rate, standardise the data, use Bernoulli hidden units, or bound the couplings between"
    " unbounded blocks in the energy's constrain()."
)


def explain(step: int, model: Any, batch: Batch) -> DivergenceError:
    """The error for a run that failed at `step`, given the model just before. It names the first block to run away."""
    if isinstance(model, Energy):
        sizes = {name: np.nan_to_num(x, nan=np.inf) for name, x in _sweep_sizes(model, batch.values).items()}
        order = [name for group in structure(model).groups for name in group]
        name = min(order, key=lambda name: (np.sum(sizes[name] < 1e6), -sizes[name][-1]))
    else:
        name = max(batch.values, key=lambda name: np.abs(batch.values[name]).max())
    return DivergenceError(f"Training diverged at step {step}, in block {name!r}. {_REMEDY}")


def check_normalisable(energy: Energy, step: int, data: Mapping[str, Any] | None = None) -> None:
    """Raise if a trained energy provably has no finite normaliser, although its conditionals all exist.

    NoisyReLU units are a sampling rule with no energy, so there is nothing to check in a model that has them. An energy
    with inputs is checked at those of a few rows of `data`.
    """
    blocks, near = energy.blocks, structure(energy).neighbours
    unbounded = [name for name, family in blocks.items() if not family._bounded]
    coupled = any(a in near[b] for a, b in itertools.combinations(unbounded, 2))
    coupled |= any(structure(energy).form[name].kind == "gaussian" for name in unbounded)
    if coupled and not energy._normalisable and not any(isinstance(f, NoisyReLU) for f in blocks.values()):
        state = init_state(jax.random.key(0), energy, 2)
        if data is not None:
            state |= {
                name: jnp.nan_to_num(data[name][np.array([0, len(data[name]) - 1])]) for name in inputs_of(energy)
            }
        try:
            check_couplings(energy, state)
        except DivergenceError as error:
            raise DivergenceError(f"Training diverged by step {step}. {error}") from None


@jax.jit
@precise_if_factorising
def _sweep_sizes(energy: Energy, values: State) -> State:
    """The largest value in each block, after each of some sweeps from the data."""
    staged = stage(energy)

    def step(state: State, key: jax.Array) -> tuple[State, State]:
        state = sweep(key, staged, state)
        return state, {name: jnp.abs(state[name]).max() for name in staged.blocks}

    start = jax.vmap(lambda row: with_hidden(staged.hidden, row, {})[0])(values)
    return jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 20))[1]
