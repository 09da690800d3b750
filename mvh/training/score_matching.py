"""Denoising score matching: the gradient of the log density in the data, in which Z cancels, is fitted to noise."""

import dataclasses
import math
import numbers
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State
from mvh.families.base import positive_integer
from mvh.training import pseudo_likelihood
from mvh.training.batches import Batch
from mvh.training.exact_sums import Evidence, map_rows, refuse
from mvh.training.trainer import Carry, Trainer


class ScoreMatching(Trainer):
    """Denoising score matching (Vincent 2011): the gradient of the free energy learns to undo added Gaussian noise.

    The hidden units and the missing values are summed out exactly, and no log Z is needed. The optimum is the
    distribution of the noisy data, so a column's variance comes out `1 + noise**2` times as large. Views that don't
    range over all real numbers get no noise, and are trained by `PseudoLikelihood`.

    Args:
        noise: The standard deviation of the noise, relative to its column's.
        units: As for `PseudoLikelihood`, for those other views.

    Examples:
        >>> import mvh
        >>> model = mvh.zoo.RBM(100, trainer=mvh.ScoreMatching(noise=0.3))
    """

    def __init__(self, *, noise: float = 0.5, units: int = 8) -> None:
        self.noise = noise
        self.units = units

    def init(self, key: Array, energy: Energy, batch: Batch) -> Carry:
        if not (isinstance(self.noise, numbers.Real) and 0 < self.noise < math.inf):
            raise ValueError(f"noise must be a number above 0; got {self.noise!r}.")
        positive_integer(self.units, "units")
        refuse(self, energy, obstacle(energy, batch.gaps))

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        evidence = Evidence(energy, batch)
        real = real_views(energy)
        other_key, *keys = jax.random.split(key, 1 + len(real))
        scales = {name: jnp.sqrt(batch.variances[name]) for name in real}
        draws = {name: jax.random.normal(key, batch.values[name].shape) for name, key in zip(real, keys, strict=True)}
        noisy = batch.values | {name: batch.values[name] + self.noise * scales[name] * draws[name] for name in real}

        def row_loss(values: State, observed: State, draws: State) -> Array:
            scores = jax.grad(lambda x: evidence(values | x, observed))({name: values[name] for name in real})
            errors = {name: scales[name] * scores[name] + draws[name] / self.noise for name in real}
            squares = [jnp.where(observed.get(name, True), errors[name] ** 2, 0).sum() for name in real]
            return 0.5 * jnp.array(squares).sum()

        loss = map_rows(row_loss, noisy, evidence.observed, draws, elements=2 * evidence.sum.elements).mean()
        others = [name for name in energy.visible if name not in real]
        noisy_batch = dataclasses.replace(batch, values=noisy)
        return loss + pseudo_likelihood.conditional_loss(other_key, evidence, noisy_batch, others, self.units), carry


def obstacle(energy: Energy, incomplete: Collection[str] = ()) -> str | None:
    """Why `ScoreMatching` can't train an energy whose `incomplete` blocks have missing values. None if it can."""
    if not real_views(energy):
        return "none of its views ranges over all real numbers. Train it with mvh.PseudoLikelihood() or mvh.PCD()"
    return pseudo_likelihood.obstacle(energy, incomplete)


def real_views(energy: Energy) -> list[str]:
    """The views whose support is the whole real line, which noise can't leave."""
    return [name for name, f in energy.visible.items() if not f.discrete and f.bounds == (-math.inf, math.inf)]
