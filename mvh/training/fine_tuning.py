"""Multi-prediction training of a whole tower, through its own inference."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.families.base import Family, Natural
from mvh.inference.layout import layout, outline
from mvh.inference.solver import vmap_masks
from mvh.inference.tower import TowerSolver
from mvh.training.batches import Batch
from mvh.training.prediction import draw_tasks, prediction_loss, shown_values
from mvh.training.trainer import Trainer

_MOST_WEIGHT = 20


class TowerPrediction(Trainer):
    """Hide part of each row, infer it up and down the tower, and descend the error. See `MultiPrediction`."""

    def __init__(self, *, sweeps: int, entries: float, noise: float) -> None:
        self.sweeps, self.entries, self.noise = sweeps, entries, noise

    def loss(self, key: Array, tower: Any, carry: Any, batch: Batch) -> tuple[Array, Any]:
        task_key, noise_key = jax.random.split(key)
        solver, views = TowerSolver(tower), tower.visible
        # One task for the whole batch lets it share its factorisations.
        shared = any(layout(outline(part.energy)).dense for part in tower.parts)
        hidden = draw_tasks(task_key, views, batch, self.entries, shared=shared)
        free = {name: mask | batch.gaps[name] if name in batch.gaps else mask for name, mask in hidden.items()}

        def predict(free: State, values: State) -> dict[str, Natural]:
            return solver.mean_field(values, free, self.sweeps, calibrated=True).naturals

        clamped = {name: jnp.zeros(family.unit_shape, bool) for name, family in tower.inputs.items()}
        shown = shown_values(noise_key, views | tower.inputs, batch, free | clamped, self.noise)
        predicted = vmap_masks(predict, views, free, shown)
        losses = [
            _weight(family, batch.variances[name]) * prediction_loss({name: family}, predicted, batch, hidden)
            for name, family in views.items()
        ]
        if (own := sum(name in batch.target for name in views)) in (0, len(views)):
            return jnp.mean(jnp.array(losses)), carry
        # The target counts as much as all the other views together.
        shares = [0.5 / (own if name in batch.target else len(views) - own) for name in views]
        return jnp.array(shares) @ jnp.array(losses), carry


def _weight(family: Family, variances: Array) -> Array | float:
    """Rare events have little to lose per unit, and would be neglected beside a standardised view."""
    return jnp.clip(0.25 / variances.mean(), 1, _MOST_WEIGHT) if family.discrete else 1.0
