"""Multi-prediction training: mask part of each row, infer it with the model, and backpropagate the error.

`MultiPrediction` trains one energy, and `StackedPrediction` fine-tunes a stack of them.
"""

import math
import numbers
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import Blocks, Energy, State
from mvh.energies.binding import bind
from mvh.energies.family_parameters import with_learned
from mvh.energies.shifted import DESIGN
from mvh.families import Gaussian
from mvh.families.base import Family, Natural, positive_integer
from mvh.inference.fixed_totals import allow_missing_counts, multinomial_views
from mvh.inference.mean_field import MeanField, applies
from mvh.inference.plan import gibbs_plan, graph_of, mean_field_holds
from mvh.inference.solver import Solver, solve_rows, vmap_masks, with_hidden
from mvh.inference.stacked import StackedEnergy, StackedSolver
from mvh.training.batches import Batch
from mvh.training.prng import fast_key
from mvh.training.trainer import Carry, Trainer

_MAX_BLOCK_WEIGHT = 20
_CHANGE_WEIGHT = 1.0


class MultiPrediction(Trainer):
    """Train the model's own inference to predict masked views and entries (Goodfellow et al. 2013).

    The loss also penalises the change in the last mean-field sweep, so that inference learns to converge and further
    sweeps change little. To the same end, each step first runs a random number of sweeps without a gradient.

    Args:
        sweeps: The number of mean-field sweeps to differentiate through. Exact inference needs none.
        burn_in: The most sweeps that come before those.
        entries: The fraction of tasks that mask scattered entries rather than whole views. With one view and no
            inputs, all tasks do.
        noise: The standard deviation of noise added to the unmasked Gaussian entries, relative to their column's.
        likelihood: A trainer such as `PCD()` whose loss is added, which keeps the model's samples like the data.
        weight: The weight of that trainer's loss per column. The prediction loss per column has weight 1.
    """

    burn_in = 10  # A subclass's constructor needn't set it.
    _naive = False
    """Whether to train through naive mean field from its initial state, which is what a stack's inference uses."""

    def __init__(
        self,
        *,
        sweeps: int = 8,
        burn_in: int = 10,
        entries: float = 0.25,
        noise: float = 0.0,
        likelihood: Trainer | None = None,
        weight: float = 0.1,
    ) -> None:
        self.sweeps = sweeps
        self.burn_in = burn_in
        self.entries = entries
        self.noise = noise
        self.likelihood = likelihood
        self.weight = weight

    def init(self, key: Array, energy: Energy, batch: Batch) -> Carry:
        positive_integer(self.sweeps, "sweeps")
        if not (0 <= self.entries <= 1 and self.noise >= 0 and self.weight >= 0):
            raise ValueError(f"entries must be from 0 to 1, and noise and weight at least 0; got {self!r}.")
        if isinstance(self.burn_in, bool) or not isinstance(self.burn_in, numbers.Integral) or self.burn_in < 0:
            raise ValueError(f"burn_in must be a whole number, 0 or more; got {self.burn_in!r}.")
        blocks = tuple(energy.blocks)
        if not (mean_field_holds(graph_of(energy), blocks) if self._naive else applies(energy, blocks)):
            raise ValueError(
                f"MultiPrediction differentiates through mean field, which {type(energy).__name__} has no closed form"
                " for: mvh.describe(energy) shows why. Train it with mvh.PCD() or mvh.CD()."
            )
        return self.likelihood.init(key, energy, batch) if self.likelihood else None

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        task_key, noise_key, likelihood_key = jax.random.split(key, 3)
        bound = allow_missing_counts(bind(energy))
        views = with_learned(energy, energy.visible)
        plan = gibbs_plan(bound)
        # With one task for the whole batch, its rows can share one factorisation.
        shared = bool(plan.dense) and batch.gaps.keys().isdisjoint((*plan.dense, *plan.diagonal))
        iterates = bool(plan.rest) and not self._naive
        if iterates:
            task_key, noise_key = jax.random.split(fast_key(task_key, ()))
        masked = draw_tasks(task_key, energy.visible, batch, self.entries, shared=shared, one_shown=iterates)
        free = _masked_or_missing(masked, batch)

        n_burn_in = jax.random.randint(jax.random.fold_in(task_key, 1), (), 0, self.burn_in + 1)

        def burn_in(solver: Solver, free: State, values: State) -> State:
            state, all_free = with_hidden(energy.hidden, values, free)
            if solver.exact:
                return state
            return MeanField(solver, solver.factorise(all_free), all_free, naive=False).burn_in(state, n_burn_in)

        def predict(solver: Solver, free: State, values: State) -> tuple[dict[str, Natural], Array]:
            initial, all_free = with_hidden(energy.hidden, values, free)
            found = solver.infer(initial | values, all_free, self.sweeps, tuple(free), naive=self._naive)
            means, naturals, variances, change = found
            for name in naturals.keys() & free if iterates and self.likelihood else ():
                if isinstance(energy.visible[name], Gaussian):
                    # A factor's variance leaves out that of the hidden units, so errors would set it too high.
                    precision = jax.lax.stop_gradient(naturals[name].precision)
                    assert precision is not None
                    naturals[name] = Natural(means[name] * precision, precision)
            for name, variance in variances.items():
                naturals[name] = views[name].match(means[name], variance + 1e-4 * batch.variances[name])
            return {name: naturals[name] for name in free}, change

        values = _corrupt(noise_key, energy.visible, batch, free, self.noise)
        values |= {name: batch.values[name] for name in bound.inputs}
        if iterates and self.burn_in and not multinomial_views(energy):  # Their totals are capped inside `infer`.
            frozen = allow_missing_counts(bind(jax.lax.stop_gradient(energy)))
            values |= solve_rows(frozen, (), burn_in, free, values)
        predicted, change = solve_rows(bound, (), predict, free, values)
        loss = prediction_loss(views, predicted, batch, masked, by_width=iterates)
        loss += _CHANGE_WEIGHT * jnp.mean(change**2) if iterates else change.mean()
        if self.likelihood:
            likelihood_loss, carry = self.likelihood.loss(likelihood_key, energy, carry, batch)
            loss += self.weight * likelihood_loss / sum(family.size for family in energy.visible.values())
        return loss, carry


class StackedPrediction(Trainer):
    """Multi-prediction training of a whole stack, through its inference up and down the layers.

    The arguments are as for `MultiPrediction`. If there is a target view, it weighs as much as all the others together.
    """

    def __init__(self, *, sweeps: int, entries: float, noise: float) -> None:
        self.sweeps = sweeps
        self.entries = entries
        self.noise = noise

    def loss(self, key: Array, stack: StackedEnergy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:  # type: ignore[override]
        task_key, noise_key = jax.random.split(key)
        solver = StackedSolver(stack)
        bottom = [layer.energy for layer in stack.parts if layer.level == 0]
        blocks = Blocks({name: f for energy in bottom for name, f in with_learned(energy, energy.visible).items()})
        # With one task for the whole batch, its rows can share their factorisations.
        shared = any(gibbs_plan(graph_of(layer.energy)).dense for layer in stack.parts)
        masked = draw_tasks(task_key, blocks, batch, self.entries, shared=shared)
        free = _masked_or_missing(masked, batch)

        def predict(free: State, values: State) -> dict[str, Natural]:
            return solver.mean_field(values, free, self.sweeps, calibrated=True).naturals

        unmasked_inputs = {name: jnp.zeros(family.unit_shape, bool) for name, family in stack.inputs.items()}
        values = _corrupt(noise_key, blocks | stack.inputs, batch, free | unmasked_inputs, self.noise)
        predicted = vmap_masks(predict, blocks, free, values)
        losses = [
            _block_weight(family, batch.variances[name]) * prediction_loss({name: family}, predicted, batch, masked)
            for name, family in blocks.items()
        ]
        n_target = sum(name in batch.target for name in blocks)
        if n_target in (0, len(blocks)):
            return jnp.mean(jnp.array(losses)), carry
        weights = [0.5 / (n_target if name in batch.target else len(blocks) - n_target) for name in blocks]
        return jnp.array(weights) @ jnp.array(losses), carry


def draw_tasks(
    key: Array, blocks: Mapping[str, Family], batch: Batch, entries: float, *, shared: bool, one_shown: bool = False
) -> State:
    """Draw the units to mask and predict.

    A task masks scattered entries, or one view, or a random set of views that leaves at least one. Tasks of the last
    two kinds always mask the target view, if there is one.

    Args:
        key: A random key.
        blocks: The blocks that may be masked. The batch's other views are inputs. Those are always given, so if there
            are any, a task may mask all of `blocks`.
        batch: Gives the views, the target and the number of rows.
        entries: The probability that a task masks scattered entries.
        shared: Whether all rows get the same task.
        one_shown: Whether to favour tasks that leave a single view, where mean field has most to infer. It has no
            effect if there is a target, which is usually predicted from all the other views.

    Returns:
        Block -> a boolean mask of shape (rows, *unit_shape), or of shape `unit_shape` if `shared`.
    """
    views = [view for view in batch.views if not blocks.keys().isdisjoint(view)]
    has_inputs = len(views) < len(batch.views)
    max_masked = len(views) if has_inputs else len(views) - 1
    view_of = {name: i for i, view in enumerate(views) for name in view}

    def draw_task(key: Array) -> State:
        kind_key, order_key, rate_key, *block_keys = jax.random.split(key, 3 + len(blocks))
        kind, size = jax.random.uniform(kind_key, (2,))
        scattered = (kind < entries) | (max_masked == 0)
        rate = jax.random.uniform(rate_key, minval=0.1, maxval=0.6)

        # Views are masked in a random order with the target first. Half the time that stops after one view, and
        # otherwise after a uniform number of them.
        target_first = jnp.array([-float(view == batch.target) for view in views])
        rank = jnp.argsort(jnp.argsort(jax.random.uniform(order_key, (len(views),)) + target_first))
        n_masked = jnp.where(size < 0.5, 1, 1 + jnp.floor((2 * size - 1) * max_masked))
        if one_shown and not batch.target:
            n_masked = jnp.where(size < 0.35, max_masked, n_masked)
        view_masked = rank < n_masked
        return {
            name: jnp.where(scattered, jax.random.bernoulli(key, rate, family.unit_shape), view_masked[view_of[name]])
            for (name, family), key in zip(blocks.items(), block_keys, strict=True)
        }

    return draw_task(key) if shared else jax.vmap(draw_task)(jax.random.split(key, batch.size))


def prediction_loss(
    blocks: Mapping[str, Family],
    predicted: Mapping[str, Natural],
    batch: Batch,
    masked: State,
    *,
    by_width: bool = False,
) -> Array:
    """The weighted mean negative log-probability of the masked units whose true values are known.

    Units are weighted so that the gradient with respect to their means is
    that of a squared error in standard units. Otherwise the columns that are easiest to predict, or counts that are
    far more dispersed than a Poisson's, would dominate the others.

    Args:
        blocks: The blocks to score.
        predicted: Block -> the natural parameters of the predictions, each (rows, *shape).
        batch: The true values.
        masked: From `draw_tasks`.
        by_width: Whether a block counts as the square root of its number of units, and the target's as much as the
            widest. Otherwise all count equally.

    Returns:
        A scalar.
    """
    total = jnp.zeros(())
    count = jnp.zeros(())
    widths = {name: math.prod(family.unit_shape) for name, family in blocks.items()}
    for name, family in blocks.items():
        natural = predicted[name]
        weight: Array | float = 1.0
        if natural.precision is not None:
            weight = jax.lax.stop_gradient(1 / (natural.precision * batch.variances[name]))
        elif family.discrete and family.n_values is None:
            weight = jnp.minimum(batch.means[name] / batch.variances[name], 1)
        scored = jnp.broadcast_to(masked[name], (batch.size, *family.unit_shape))
        if name in batch.gaps:
            scored &= ~batch.gaps[name]
        share = math.sqrt(max(widths.values()) if name in batch.target else widths[name]) if by_width else 1.0
        total -= share * jnp.where(scored, weight * family.log_prob(natural, batch.values[name]), 0).mean()
        count += share * scored.mean()
    return total / jnp.maximum(count, 1e-3)


def _masked_or_missing(masked: State, batch: Batch) -> State:
    """The units that inference must fill in."""
    return {name: mask | batch.gaps[name] if name in batch.gaps else mask for name, mask in masked.items()}


def _corrupt(key: Array, blocks: Mapping[str, Family], batch: Batch, free: State, noise: float) -> State:
    """The batch as inference sees it: with column means in the free units, and noise on the other Gaussian ones."""
    values = {}
    for i, (name, family) in enumerate(blocks.items()):
        x = batch.values[name]
        if noise and isinstance(family, Gaussian) and name != DESIGN:  # Covariates are known exactly.
            x += noise * jnp.sqrt(batch.variances[name]) * jax.random.normal(jax.random.fold_in(key, i), x.shape)
        values[name] = jnp.where(family.per_element(free[name]), batch.means[name], x)
    return values


def _block_weight(family: Family, variances: Array) -> Array | float:
    """Upweights a discrete block of rare events, whose loss per unit is small beside that of a standardised view."""
    return jnp.clip(0.25 / variances.mean(), 1, _MAX_BLOCK_WEIGHT) if family.discrete else 1.0
