"""The held-out likelihood that stops a likelihood trainer. It is computed often, so it must be cheap."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.energies.base import Energy, inputs_of
from mvh.energies.marginals import free_energy
from mvh.energies.staging import stage
from mvh.energies.totals import counted
from mvh.errors import DivergenceError
from mvh.estimators.encoding import Data
from mvh.families import NoisyReLU
from mvh.inference import ais, posterior
from mvh.inference.layout import outline
from mvh.training.phases import data_base, sums_out
from mvh.training.starts.marginals import Marginals, marginals, spaced_rows

_CHAINS, _STEPS = 64, 600


def has_cheap_likelihood(energy: Energy, data: Data) -> bool:
    """Whether the model is a distribution in which most rows can be scored without sampling, up to log Z."""
    if counted(energy) or any(isinstance(family, NoisyReLU) for family in energy.blocks.values()):
        return False
    if posterior.is_exact(energy):
        return True
    # With inputs, every row would need an annealing of its own.
    return not inputs_of(energy) and sums_out(outline(energy)) and _complete(spaced_rows(data)).mean() > 0.5


def likelihood_per_entry(energy: Energy, held: Data) -> float:
    """The mean log-likelihood of an observed entry, in nats; minus infinity for an energy that is no distribution.

    Outside the exact case, rows with gaps are left out, and log Z is annealed with the same random numbers each time.
    """
    moments = marginals(held)
    try:
        if posterior.is_exact(energy):
            rows = posterior.exact_log_likelihood(energy, held, moments.means)
        elif (complete := _complete(held)).any():
            held = {name: x[complete] for name, x in held.items()}
            with jax.default_matmul_precision("highest"):
                log_z = ais.estimate(_log_weights(energy, moments, len(complete))).value
            rows = -np.asarray(free_energy(energy, held), float) - log_z
        else:
            return -math.inf
    except DivergenceError:
        return -math.inf
    entries = sum(np.sum(~posterior.gaps_of(family, held[name])) for name, family in energy.visible.items())
    return float(rows.sum() / max(entries, 1)) if np.isfinite(rows).all() else -math.inf


def _complete(data: Data) -> np.ndarray:
    return ~np.any([np.isnan(x).reshape(len(x), -1).any(axis=1) for x in data.values()], axis=0)


@jax.jit
def _log_weights(energy: Energy, moments: Marginals, rows: int) -> Array:
    staged, (start_key, run_key) = stage(energy), jax.random.split(jax.random.key(0))
    base = data_base(staged, *moments, rows)
    start = ais.draw_base(start_key, staged.blocks, base, _CHAINS)
    run = ais.anneal(run_key, staged, base, start, jnp.array([0.0, 1.0]), _STEPS)
    return ais.base_log_partition(staged.blocks, base) + run.log_weights
