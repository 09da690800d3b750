"""From a recipe to a trained model: a fixed number of epochs, or early stopping on held-out rows.

Training settings: the caller's, checked, and defaults chosen from the energy and the data for the rest.

Which rows early stopping holds out.

The held-out likelihood that stops a likelihood trainer. It is computed often, so it must be cheap.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from mvh._encoded import Data, Encoded, Marginals
from mvh._folds import Grouping
from mvh.data.messages import suggest
from mvh.energies.base import Energy, inputs_of
from mvh.energies.binding import bind
from mvh.energies.marginals import free_energy
from mvh.errors import DivergenceError
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.checks import bar
from mvh.estimators.settings import unsaved_arguments
from mvh.families import NoisyReLU
from mvh.families.base import positive_integer
from mvh.inference import ais, posterior
from mvh.inference.fixed_totals import counted
from mvh.inference.plan import gibbs_plan, graph_of, mean_field_holds
from mvh.inference.posterior import is_exact
from mvh.schema.schema import Schema
from mvh.training import multihost
from mvh.training.batches import BatchLoader
from mvh.training.contrastive import CD, PCD, ParallelTempering, data_base, sums_out
from mvh.training.loop import TrainLoop, TrainState
from mvh.training.prediction import MultiPrediction
from mvh.training.sharding import chosen_devices, spans_processes
from mvh.training.trainer import Trainer, check_trainer
from mvh.zoo.factor_mixture.missing import labelled_count, labelled_rows

OPTIMIZERS = {
    "sgd": optax.sgd(1.0),
    "momentum": optax.sgd(1.0, momentum=0.9),
    "adam": optax.adam(1.0),
    "adamw": optax.adamw(1.0, weight_decay=0.01),
    "rmsprop": optax.rmsprop(1.0),
}
"""Each at a learning rate of 1, which the loop scales."""

_WORK = 2e12
"""About the most multiplications that a fit spends when `epochs` is left to it."""


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """Everything about how to train."""

    trainer: Trainer
    optimizer: optax.GradientTransformation
    rate: float
    average: bool
    batch_size: int
    epochs: float | None
    """None for early stopping, which the last two fields govern."""
    least_steps: int
    most_steps: int
    prior: float = 0.0
    """If above 0, the optimiser becomes Adam with a weight decay of about this over the number of rows."""

    def for_rows(self, rows: int) -> "TrainConfig":
        """The recipe for a data set. The decay is a power of two, so that similar sizes share compiled code."""
        if not self.prior:
            return self
        return dataclasses.replace(self, optimizer=decayed_adam(min(2.0 ** round(math.log2(self.prior / rows)), 0.5)))


def default_config(energy: Energy, views: int, *, started: bool) -> TrainConfig:
    """What suits this energy. One that was `started` from the data needs only small steps, and may need none."""
    exact = is_exact(energy)
    trainer: Trainer
    if counted(energy) and not started:  # Deep counts saturate hidden units: chains stick, and errors have no slope.
        trainer = CD()
    elif not mean_field_holds(graph_of(energy), tuple(energy.blocks)) or not (views > 1 or started):
        trainer = _likelihood_trainer(energy)
    else:
        trainer = MultiPrediction(likelihood=None if started else PCD())
    weights = sum(x.size for x in jax.tree.leaves(nnx.state(energy, nnx.Param)))
    # Adam moves every weight by about the rate, so a hidden unit's field by more the more columns it has.
    columns = sum(family.size for family in energy.visible.values())
    rate = min(0.2 / math.sqrt(columns), 0.02)
    if gibbs_plan(graph_of(energy)).dense:  # A long step could cross to where Gaussian blocks have no normaliser.
        rate /= 8
    elif counted(energy):  # A step moves a hidden unit's field once for each token.
        rate /= 4
    prior = 100.0 if isinstance(trainer, MultiPrediction) else 0.2 * columns
    return TrainConfig(
        trainer,
        decayed_adam(0.0),
        rate=(1e-3 if exact else 3e-3) if started else rate,
        average=True,
        batch_size=100,
        epochs=None,
        least_steps=50 if started and exact else 300,
        most_steps=int(min(max(_WORK / (4000 * weights), 1000), 3000 if _has_generic_block(energy) else 20_000)),
        prior=0.0 if started else prior,
    )


def _likelihood_trainer(energy: Energy) -> Trainer:
    if any(isinstance(family, NoisyReLU) for family in energy.blocks.values()):
        return CD()  # These units have no energy to temper, and long chains of them can run away.
    if is_exact(energy) or _has_generic_block(energy):  # One sweep is enough, or all that is affordable.
        return PCD()
    return PCD(k=5) if gibbs_plan(graph_of(energy)).dense else ParallelTempering(chains=50)


def _has_generic_block(energy: Energy) -> bool:
    return any(form.kind == "generic" for form in graph_of(energy).structure.forms)


def with_settings(recipe: TrainConfig, model: Any) -> TrainConfig:
    """The recipe, overridden by whichever training arguments of the model are set."""
    changes: dict[str, Any] = {} if model.trainer is None else {"trainer": model.trainer}
    if model.batch_size is not None:
        changes["batch_size"] = model.batch_size
    if model.learning_rate is not None:
        changes["rate"] = float(model.learning_rate)
    if isinstance(model.optimizer, str):
        changes |= {"optimizer": OPTIMIZERS[model.optimizer.lower()], "average": False, "prior": 0.0}
    elif model.optimizer is not None:
        changes |= {"optimizer": model.optimizer, "average": False, "prior": 0.0, "rate": 1.0}
    return dataclasses.replace(recipe, epochs=model.epochs, **changes)


def check_settings(model: Any) -> None:
    """Refuse bad training arguments before any work is done."""
    for problem in unsaved_arguments(model):
        raise ValueError(problem)
    positive_integer(model.sweeps, "sweeps")
    if model.batch_size is not None:
        positive_integer(model.batch_size, "batch_size")
    for name, least in (("epochs", "0 or more"), ("learning_rate", "above 0")):
        value = getattr(model, name)
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if value is not None and not (number and 0 <= value < math.inf and (value or name == "epochs")):
            raise ValueError(f"{name} must be a number, {least}, or None for the default; got {value!r}.")
    optimizer, trainer = model.optimizer, model.trainer
    if isinstance(optimizer, optax.GradientTransformation):
        if model.learning_rate is not None:
            raise ValueError("An Optax optimizer has its own learning rate. Set it there, and leave learning_rate out.")
    elif optimizer is not None and not (isinstance(optimizer, str) and optimizer.lower() in OPTIMIZERS):
        raise ValueError(
            f"Unknown optimizer {optimizer!r}.{suggest(optimizer, OPTIMIZERS)} Give an Optax transformation or one of"
            f" {', '.join(OPTIMIZERS)}."
        )
    if trainer is not None:
        check_trainer(trainer)


@functools.cache
def decayed_adam(decay: float) -> optax.GradientTransformation:
    """Adam that shrinks matrices but not vectors. Cached, because compiled code is keyed on its identity."""
    return optax.adamw(1.0, weight_decay=decay, mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params))


LEAST_ROWS_TO_VALIDATE = 16
MOST_VALIDATION_ROWS = 1000
_LEAST_LABELS_TO_VALIDATE = 48
_FOLDS = 8


class Split(NamedTuple):
    """The positions of the rows that training leaves out, and of those among them that are scored."""

    held: np.ndarray
    scored: np.ndarray


NO_SPLIT = Split(np.zeros(0, int), np.zeros(0, int))


def validation_split(schema: Schema, data: Data, seed: int, longest: int = 40) -> Split:
    """About an eighth of the rows, of which at most 1,000 are scored; none if there are too few.

    Where only some rows have the target, the scored rows are among those. A group is held out whole, and a series in
    runs of at most `longest` rows.
    """
    grouping = Encoded(data).grouping
    target = () if schema.target is None else schema.groups[schema.target]
    if not target or labelled_count(data, target) in (0, grouping.n_rows):
        if grouping.n_rows < LEAST_ROWS_TO_VALIDATE:
            return NO_SPLIT
        scored = _one_fold(grouping, seed, longest)
    else:
        rows = labelled_rows(data, target, 2 * _FOLDS * MOST_VALIDATION_ROWS)
        if len(rows) < _LEAST_LABELS_TO_VALIDATE:
            return NO_SPLIT
        scored = rows[_one_fold(grouping.take(rows), seed, longest)]
    if grouping.labels is None:
        return Split(scored, scored)
    held = np.flatnonzero(np.isin(grouping.labels, grouping.labels[scored]))
    return Split(held, scored) if len(held) < grouping.n_rows else NO_SPLIT


def _one_fold(grouping: Grouping, seed: int, longest: int) -> np.ndarray:
    """The sorted positions of a fold, thinned. Without groups, this takes no memory for each row."""
    n, rng = grouping.n_rows, np.random.default_rng(seed)
    if grouping.labels is not None:
        chosen = rng.permutation(grouping.n_units)[: min(max(grouping.n_units // _FOLDS, 1), MOST_VALIDATION_ROWS)]
        rows = np.flatnonzero(np.isin(grouping.units(), chosen))
        return rows[:: -(-len(rows) // MOST_VALIDATION_ROWS)]
    if not grouping.serial:
        return np.sort(rng.choice(n, min(n // _FOLDS, MOST_VALIDATION_ROWS), replace=False))
    run = min(max(n // (10 * _FOLDS), 1), longest)
    period, offset = _FOLDS * run, seed % _FOLDS * run
    count = n // period * run + min(max(n % period - offset, 0), run)
    places = np.arange(0, count, -(-count // MOST_VALIDATION_ROWS))
    return places // run * period + offset + places % run


_CHAINS, _STEPS = 64, 600


def has_cheap_likelihood(energy: Energy, data: Data) -> bool:
    """Whether the model is a distribution in which most rows can be scored without sampling, up to log Z."""
    if counted(energy) or any(isinstance(family, NoisyReLU) for family in energy.blocks.values()):
        return False
    if posterior.is_exact(energy):
        return True
    # With inputs, every row would need an annealing of its own.
    return not inputs_of(energy) and sums_out(graph_of(energy)) and _complete(Encoded(data).sample()).mean() > 0.5


def likelihood_per_entry(energy: Energy, held: Data) -> float:
    """The mean log-likelihood of an observed entry, in nats; minus infinity for an energy that is no distribution.

    Outside the exact case, rows with gaps are left out, and log Z is annealed with the same random numbers each time.
    """
    moments = Encoded(held).marginals()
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
    staged, (start_key, run_key) = bind(energy), jax.random.split(jax.random.key(0))
    base = data_base(staged, *moments, rows)
    start = ais.draw_base(start_key, staged.blocks, base, _CHAINS)
    run = ais.anneal(run_key, staged, base, start, jnp.array([0.0, 1.0]), _STEPS)
    return ais.base_log_partition(staged.blocks, base) + run.log_weights


History = dict[str, np.ndarray]

_LONGEST_REPEAT = 1500
"""A run up to this long is repeated from the start on all rows. A longer one goes on with them for a while."""


class _Run(NamedTuple):
    """Where a run stands. All of it goes into a checkpoint."""

    progress: TrainState
    best: TrainState | None
    log: np.ndarray
    """A row for each stretch of steps: its last step, its mean loss, and the held-out score after it (or NaN)."""


@dataclasses.dataclass(frozen=True)
class Fitting:
    """One model's training on encoded data."""

    schema: Schema
    data: Data
    recipe: TrainConfig
    seed: int
    checkpoint: Checkpoint
    progress: bool | None
    start: Callable[[np.ndarray | None], Any]
    """The rows that are held out, or None -> the model to begin from."""
    validate: Callable[[Any, Data], float]
    """A model's score on held-out rows: a share of variance, or nats per entry. Higher is better."""
    review: Callable[[Any, Data], None] | None = None
    """Is shown the model that early stopping chose, and the rows that it did not see."""
    split: Split | None = None
    """The rows to hold out, if not those of `validation_split`."""
    devices: Any = None
    """As the model's argument."""

    def run(self) -> tuple[Any, History]:
        """The trained model and its history."""
        try:
            return self._run()
        except KeyboardInterrupt:
            if multihost.is_single_process():  # The others may be anywhere.
                self.checkpoint.write()
            raise

    def _run(self) -> tuple[Any, History]:
        n, recipe = len(next(iter(self.data.values()))), self.recipe
        stops_early = recipe.epochs is None
        held, scored = self.split or (validation_split(self.schema, self.data, self.seed) if stops_early else NO_SPLIT)
        if recipe.epochs is not None or not len(held):
            per_epoch = n / min(recipe.batch_size, n)
            steps = recipe.least_steps if recipe.epochs is None else math.ceil(round(recipe.epochs * per_epoch, 6))
            model, log = self._fixed(self.start(None), steps)
            return model, {"step": log[:, 0].astype(int), "loss": log[:, 1]}

        unseen = {name: x[scored] for name, x in self.data.items()}
        chosen = self.start(held)
        run = self._until_no_better(chosen, held, unseen)
        best, scores = int(np.argmax(run.log[:, 2])), run.log[:, 2]
        # A gain that chance could give on so few rows is no reason to leave the start.
        best = best if scores[best] > scores[0] + max(0.002, 0.05 / math.sqrt(len(scored))) else 0
        steps = int(run.log[best, 0])
        if self.review:
            self.review(run.best.result() if best and run.best else chosen, unseen)
        if steps <= _LONGEST_REPEAT:
            model = self._fixed(self.start(None), steps)[0]
        else:
            model = self._fixed(run.best, steps + steps // 6, first=steps)[0]
        history = {"step": run.log[:, 0].astype(int), "loss": run.log[:, 1], "validation_score": scores}
        return model, history

    def _course(self, held: np.ndarray | None) -> TrainLoop:
        schema, recipe = self.schema, self.recipe
        target = () if schema.target is None else schema.groups[schema.target]
        views = tuple(schema.groups.values())
        key, devices = jax.random.key(self.seed), chosen_devices(self.devices)
        if spans_processes(devices) == multihost.is_single_process():
            raise ValueError("To train across processes, set devices on the outermost model, and on no part of it.")
        feed = BatchLoader(
            schema.blocks, self.data, recipe.batch_size, self.seed, without=held, views=views, target=target
        )
        return TrainLoop(key, feed, recipe.trainer, recipe.optimizer, recipe.rate, recipe.average, devices=devices)

    def _fixed(self, origin: Any, stop: int, first: int = 0) -> tuple[Any, np.ndarray]:
        """Train on all rows up to a step, from a model or from an earlier run's progress."""
        if not stop:
            return origin, np.zeros((0, 3))
        course = self._course(None)
        run = self.checkpoint.get("all rows", _Run(origin if first else course.begin(origin), None, np.zeros((0, 3))))
        step = int(run.log[-1, 0]) if len(run.log) else first
        stretch = max(course.feed.n // course.feed.batch_size, 1)
        with bar(stop, "Training", self.progress) as shown:
            shown.update(step)
            for progress, losses in course.advance(run.progress, step, stop):
                parts = np.split(losses, range(stretch, len(losses), stretch))
                ends = step + np.cumsum([len(part) for part in parts])
                log = [[end, part.mean(), np.nan] for end, part in zip(ends, parts, strict=True)]
                run = _Run(progress, None, np.vstack([run.log, log]))
                step = int(ends[-1])
                self.checkpoint.put("all rows", run, now=step == stop)
                shown.update(len(losses))
        return run.progress.result(), run.log

    def _until_no_better(self, model: Any, rows: np.ndarray, held: Data) -> _Run:
        course, tolerance = self._course(rows), max(0.001, 0.03 / math.sqrt(len(next(iter(held.values())))))
        begun = course.begin(model)
        run = self.checkpoint.get("held out", _Run(begun, begun, np.zeros((0, 3))))
        if not len(run.log):
            run = run._replace(log=np.array([[0, np.nan, self._score(model, held)]]))
        with bar(None, "Training", self.progress) as shown:
            shown.update(int(run.log[-1, 0]))
            while not self._finished(run.log, tolerance):
                step, losses = int(run.log[-1, 0]), []
                stop = step + max(25, min(step // 6, 1000))
                for progress, part in course.advance(run.progress, step, stop):  # noqa: B007
                    losses.append(part)
                    shown.update(len(part))
                score = self._score(progress.result(), held)
                best = run.best if score <= run.log[:, 2].max() else progress
                run = _Run(progress, best, np.vstack([run.log, [stop, np.concatenate(losses).mean(), score]]))
                shown.set_postfix(held_out=f"{score:.3f}", refresh=False)
                self.checkpoint.put("held out", run, now=self._finished(run.log, tolerance))
        return run

    def _score(self, model: Any, held: Data) -> float:
        score = multihost.first(self.validate(model, held), "a held-out score")  # Rounding must not part the processes.
        return score if math.isfinite(score) else -math.inf

    def _finished(self, log: np.ndarray, tolerance: float) -> bool:
        """Whether the score has been within `tolerance` of its best for the last third of the run."""
        step, scores = log[-1, 0], log[:, 2]
        gained = log[np.argmax(scores >= scores.max() - tolerance), 0]
        return step >= min(self.recipe.most_steps, 1.5 * gained + self.recipe.least_steps)
