"""Multi-prediction training: hide part of each row, infer it, and follow the gradient of the error.

Multi-prediction training of a whole tower, through its own inference.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Energy, State
from mvh.energies.binding import bind
from mvh.families import Gaussian
from mvh.families.base import Family, Natural, positive_integer
from mvh.inference.fixed_totals import with_gaps
from mvh.inference.plan import gibbs_plan, graph_of, mean_field_holds
from mvh.inference.posterior import with_hidden
from mvh.inference.solver import Solver, solve_rows, vmap_masks
from mvh.inference.stacked import StackedSolver
from mvh.training.batches import Batch
from mvh.training.trainer import Trainer


class MultiPrediction(Trainer):
    """Train the model's own inference to predict hidden views and entries (Goodfellow et al. 2013).

    The loss also counts how far mean field moved in its last sweep, so that it learns to settle and more sweeps
    change little.

    Args:
        sweeps: the mean-field sweeps to differentiate through. Exact inference needs none.
        entries: the share of tasks that hide scattered entries rather than whole views. With one view and no
            inputs, all do.
        noise: the deviation of noise added to the Gaussian entries that are shown, in units of their own.
        likelihood: a trainer such as `PCD()` to mix in, which keeps the model's samples like the data.
        weight: the weight of that trainer's loss per column, beside 1 for the prediction loss per column.
    """

    def __init__(
        self,
        *,
        sweeps: int = 8,
        entries: float = 0.25,
        noise: float = 0.0,
        likelihood: Trainer | None = None,
        weight: float = 0.1,
    ) -> None:
        self.sweeps, self.entries, self.noise, self.likelihood, self.weight = sweeps, entries, noise, likelihood, weight

    def init(self, key: Array, energy: Energy, batch: Batch) -> Any:
        positive_integer(self.sweeps, "sweeps")
        if not (0 <= self.entries <= 1 and self.noise >= 0 and self.weight >= 0):
            raise ValueError(f"entries must be from 0 to 1, and noise and weight at least 0; got {self!r}.")
        if not mean_field_holds(bind(energy), tuple(energy.blocks)):
            raise ValueError(
                f"MultiPrediction differentiates through mean field, which {type(energy).__name__} has no closed form"
                " for: mvh.describe(energy) shows why. Train it with mvh.PCD() or mvh.CD()."
            )
        return self.likelihood.init(key, energy, batch) if self.likelihood else None

    def loss(self, key: Array, energy: Energy, carry: Any, batch: Batch) -> tuple[Array, Any]:
        task_key, noise_key, likelihood_key = jax.random.split(key, 3)
        staged = with_gaps(bind(energy))
        plan = gibbs_plan(staged)
        # One task for the whole batch lets it share one factorisation.
        shared = bool(plan.dense) and batch.gaps.keys().isdisjoint((*plan.dense, *plan.diagonal))
        hidden = draw_tasks(task_key, energy.visible, batch, self.entries, shared=shared)
        free = {name: mask | batch.gaps[name] if name in batch.gaps else mask for name, mask in hidden.items()}

        def predict(solver: Solver, free: State, values: State) -> tuple[dict[str, Natural], Array]:
            start = with_hidden(energy.hidden, values, free)
            means, naturals, variances, change = solver.infer(*start, self.sweeps, tuple(free))
            for name, variance in variances.items():
                naturals[name] = energy.visible[name].match(means[name], variance + 1e-4 * batch.variances[name])
            return {name: naturals[name] for name in free}, change

        shown = shown_values(noise_key, energy.visible, batch, free, self.noise)
        shown |= {name: batch.values[name] for name in staged.inputs}
        predicted, change = solve_rows(staged, (), predict, free, shown)
        loss = prediction_loss(energy.visible, predicted, batch, hidden) + change.mean()
        if self.likelihood:
            extra, carry = self.likelihood.loss(likelihood_key, energy, carry, batch)
            loss += self.weight * extra / sum(family.size for family in energy.visible.values())
        return loss, carry


def draw_tasks(key: Array, blocks: Mapping[str, Family], batch: Batch, entries: float, *, shared: bool) -> State:
    """Which units to hide: in each row, or in all rows alike.

    A task hides scattered entries, or one view, or a random set of views that leaves at least one. A target is always
    hidden in tasks of the last two kinds. Views of the batch that aren't among `blocks` are inputs: they are always
    shown, so a task may hide all the others.
    """
    views = [view for view in batch.views if not blocks.keys().isdisjoint(view)]
    most = len(views) - (len(views) == len(batch.views))

    def task(key: Array) -> State:
        kind_key, order_key, rate_key, *keys = jax.random.split(key, 3 + len(blocks))
        kind, share = jax.random.uniform(kind_key, (2,))
        first = jnp.array([-float(view == batch.target) for view in views])
        place = jnp.argsort(jnp.argsort(jax.random.uniform(order_key, (len(views),)) + first))
        whole = place < jnp.where(share < 0.5, 1, 1 + jnp.floor((2 * share - 1) * most))
        rate, scattered = jax.random.uniform(rate_key, minval=0.1, maxval=0.6), (kind < entries) | (most == 0)
        index = {name: i for i, view in enumerate(views) for name in view}
        return {
            name: jnp.where(scattered, jax.random.bernoulli(key, rate, family.unit_shape), whole[index[name]])
            for (name, family), key in zip(blocks.items(), keys, strict=True)
        }

    return task(key) if shared else jax.vmap(task)(jax.random.split(key, batch.size))


def shown_values(key: Array, blocks: Mapping[str, Family], batch: Batch, free: State, noise: float) -> State:
    """The batch as inference is given it: column means in the free units, and noise on the other Gaussian ones."""
    shown = {}
    for i, (name, family) in enumerate(blocks.items()):
        x = batch.values[name]
        if noise and isinstance(family, Gaussian):
            x += noise * jnp.sqrt(batch.variances[name]) * jax.random.normal(jax.random.fold_in(key, i), x.shape)
        shown[name] = jnp.where(family.per_element(free[name]), batch.means[name], x)
    return shown


def prediction_loss(
    blocks: Mapping[str, Family], predicted: Mapping[str, Natural], batch: Batch, hidden: State
) -> Array:
    """The mean over blocks of the negative log-probability of a unit that was hidden and whose truth is known.

    Units are weighted so that the gradient of their means is that of a squared error in standard units. Otherwise the
    columns that are easiest to predict, or counts far more spread than a Poisson's, would drown out the others.
    """
    total = count = jnp.zeros(())
    for name, family in blocks.items():
        natural, x = predicted[name], batch.values[name]
        weight: Array | float = 1.0
        if natural.precision is not None:
            weight = jax.lax.stop_gradient(1 / (natural.precision * batch.variances[name]))
        elif family.discrete and family.n_values is None:
            weight = jnp.minimum(batch.means[name] / batch.variances[name], 1)
        scored = jnp.broadcast_to(hidden[name], (batch.size, *family.unit_shape))
        scored &= ~batch.gaps[name] if name in batch.gaps else True
        total -= jnp.where(scored, weight * family.log_prob(natural, x), 0).mean()
        count += scored.mean()
    return total / jnp.maximum(count, 1e-3)


_MOST_WEIGHT = 20


class StackedPrediction(Trainer):
    """Hide part of each row, infer it up and down the tower, and descend the error. See `MultiPrediction`."""

    def __init__(self, *, sweeps: int, entries: float, noise: float) -> None:
        self.sweeps, self.entries, self.noise = sweeps, entries, noise

    def loss(self, key: Array, tower: Any, carry: Any, batch: Batch) -> tuple[Array, Any]:
        task_key, noise_key = jax.random.split(key)
        solver, views = StackedSolver(tower), tower.visible
        # One task for the whole batch lets it share its factorisations.
        shared = any(gibbs_plan(graph_of(part.energy)).dense for part in tower.parts)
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
