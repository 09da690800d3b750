"""Training as an estimator does it: for a fixed number of epochs, or stopped early on held-out rows and refitted."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh._encoded import Data, Encoded, Marginals
from mvh._folds import Grouping
from mvh._streams import without
from mvh.energies.base import Energy, inputs_of
from mvh.energies.binding import bind
from mvh.energies.marginals import free_energy
from mvh.errors import DivergenceError
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.checks import progress_bar
from mvh.estimators.covariates import design_of
from mvh.estimators.train_config import TrainConfig
from mvh.inference import ais, posterior
from mvh.inference.fixed_totals import multinomial_views
from mvh.inference.partition import log_partition
from mvh.inference.plan import graph_of
from mvh.schema.schema import Schema
from mvh.training import multihost
from mvh.training.batches import BatchLoader
from mvh.training.contrastive import base_from_moments, can_sum_out_hidden
from mvh.training.exact_likelihood import is_cheap
from mvh.training.loop import TrainLoop, TrainState
from mvh.training.mixtures import Mixture, MixtureLikelihood, sole_mixture
from mvh.training.sharding import chosen_devices, spans_processes

LEAST_ROWS_TO_VALIDATE = 16
MOST_VALIDATION_ROWS = 1000
_LEAST_LABELS_TO_VALIDATE = 48
_FOLDS = 8


class Split(NamedTuple):
    """The positions of the rows that training leaves out, and of those among them that are scored."""

    held: np.ndarray
    scored: np.ndarray

    def training_rows(self, data: Encoded) -> Encoded:
        """The rows of `data` that are not held out. Streams stay streams."""
        if not len(self.held):
            return data
        return Encoded({name: without(x, self.held) for name, x in data.items()}, data.grouping.without(self.held))

    def scored_rows(self, data: Data) -> Data:
        """The rows of `data` that are scored."""
        return {name: x[self.scored] for name, x in data.items()}


NO_SPLIT = Split(np.zeros(0, int), np.zeros(0, int))


def validation_split(schema: Schema, data: Encoded, seed: int, longest: int = 40) -> Split:
    """About an eighth of the rows, of which at most 1,000 are scored; none if there are too few.

    Where only some rows have the target, the scored rows are among those. A group is held out whole, and a series in
    runs of at most `longest` rows.
    """
    grouping = data.grouping
    target = () if schema.target is None else schema.groups[schema.target]
    if not target or data.n_observed(target) in (0, grouping.n_rows):
        if grouping.n_rows < LEAST_ROWS_TO_VALIDATE:
            return NO_SPLIT
        scored = _one_fold(grouping, seed, longest)
    else:
        rows = data.observed_rows(target, 2 * _FOLDS * MOST_VALIDATION_ROWS)
        if len(rows) < _LEAST_LABELS_TO_VALIDATE:
            return NO_SPLIT
        scored = rows[_one_fold(grouping.take(rows), seed, longest)]
    if grouping.labels is None:
        return Split(scored, scored)
    held = np.flatnonzero(np.isin(grouping.labels, grouping.labels[scored]))
    return Split(held, scored) if len(held) < grouping.n_rows else NO_SPLIT


def _one_fold(grouping: Grouping, seed: int, longest: int) -> np.ndarray:
    """The sorted positions of a fold, thinned. Without groups, this takes no memory for each row."""
    n = grouping.n_rows
    if grouping.labels is not None:
        # The labels are themselves a seeded permutation. The same stream would undo it, and choose the lowest rows.
        rng = np.random.default_rng([seed, 1])
        chosen = rng.permutation(grouping.n_units)[: min(max(grouping.n_units // _FOLDS, 1), MOST_VALIDATION_ROWS)]
        rows = np.flatnonzero(np.isin(grouping.units(), chosen))
        return rows[:: -(-len(rows) // MOST_VALIDATION_ROWS)]
    if not grouping.serial:
        return np.sort(np.random.default_rng(seed).choice(n, min(n // _FOLDS, MOST_VALIDATION_ROWS), replace=False))
    run = min(max(n // (10 * _FOLDS), 1), longest)
    period = _FOLDS * run
    offset = seed % _FOLDS * run
    count = n // period * run + min(max(n % period - offset, 0), run)
    places = np.arange(0, count, -(-count // MOST_VALIDATION_ROWS))
    return places // run * period + offset + places % run


_MIXTURE_ELEMENTS = 2**24
_CHAINS = 64
_STEPS = 600
"""The annealing for a held-out likelihood. Early stopping computes that often, so it must be cheap."""


def has_cheap_likelihood(energy: Energy, data: Data) -> bool:
    """Whether the model is a distribution in which most rows can be scored without sampling, up to log Z."""
    if sole_mixture(energy):
        return True
    if multinomial_views(energy) or any(not family.has_energy for family in energy.blocks.values()):
        return False
    if posterior.is_exact(energy):
        return True
    # With inputs, every row would need an annealing of its own.
    return (
        not inputs_of(energy)
        and can_sum_out_hidden(graph_of(energy))
        and _complete(Encoded(data).sample()).mean() > 0.5
    )


def likelihood_per_entry(energy: Energy, held: Data) -> float:
    """The mean log-likelihood of an observed entry, in nats; minus infinity for an energy that is no distribution.

    Outside the exact case, incomplete rows are left out. A costly log Z is annealed, with the same random numbers each
    time.
    """
    moments = Encoded(held).marginals()
    try:
        if term := sole_mixture(energy):
            rows = _mixture_log_likelihood(term, held)
        elif posterior.is_exact(energy):
            rows = posterior.exact_log_likelihood(energy, held, moments.means)
        elif (complete := _complete(held)).any():
            held = {name: x[complete] for name, x in held.items()}
            if is_cheap(energy):
                log_z = log_partition(jax.random.key(0), energy, method="exact").value
            else:
                with jax.default_matmul_precision("highest"):
                    log_z = ais.estimate(_log_weights(energy, moments, len(complete))).value
            rows = -np.asarray(free_energy(energy, held), float) - log_z
        else:
            return -math.inf
    except DivergenceError:
        return -math.inf
    entries = sum(np.sum(~posterior.missing_units(family, held[name])) for name, family in energy.visible.items())
    return float(rows.sum() / max(entries, 1)) if np.isfinite(rows).all() else -math.inf


def _mixture_log_likelihood(term: Mixture, data: Data) -> np.ndarray:
    """Each row's log-likelihood under all the components, in chunks of a bounded size."""
    rows = Encoded({name: data[name] for name in term.views})
    size = max(_MIXTURE_ELEMENTS // term.hidden[term.indicator].size, 1)
    parts = []
    for start in range(0, rows.n_rows, size):
        values = dict(rows.take(slice(start, start + size)))
        gaps = {name: posterior.missing_units(family, values[name]) for name, family in term.views.items()}
        parts.append(_mixture_chunk(term, values, gaps))
    return np.concatenate(parts).astype(float)


@jax.jit
def _mixture_chunk(term: Mixture, values: Data, gaps: Data) -> Array:
    return MixtureLikelihood(term, values, gaps).log_likelihood()


def _complete(data: Data) -> np.ndarray:
    return ~np.any([np.isnan(x).reshape(len(x), -1).any(axis=1) for x in data.values()], axis=0)


@jax.jit
def _log_weights(energy: Energy, moments: Marginals, rows: int) -> Array:
    bound = bind(energy)
    start_key, run_key = jax.random.split(jax.random.key(0))
    base = base_from_moments(bound, *moments, rows)
    start = ais.draw_base(start_key, bound.blocks, base, _CHAINS)
    run = ais.anneal(run_key, bound, base, start, jnp.array([0.0, 1.0]), _STEPS)
    return ais.base_log_partition(bound.blocks, base) + run.log_weights


History = dict[str, np.ndarray]


class _Run(NamedTuple):
    """Where a run stands. All of it goes into a checkpoint."""

    state: TrainState
    best: TrainState | None
    log: np.ndarray
    """A row for each stretch of steps: its last step, its mean loss, and the held-out score after it (or NaN)."""


def _history(log: np.ndarray, *, scored: bool) -> History:
    """A run's log as `history_`."""
    return {"step": log[:, 0].astype(int), "loss": log[:, 1]} | ({"validation_score": log[:, 2]} if scored else {})


def _next_score(step: int) -> int:
    """The step at which held-out rows are scored next. Scores grow rarer, so that they cost little in a long run."""
    return step + max(25, min(step // 6, 1000))


class Stopped(NamedTuple):
    """What early stopping chose."""

    model: Any
    """The model at the chosen step, which has not seen the held-out rows."""
    steps: int
    state: TrainState | None
    """The state of training at the best held-out score."""
    history: History
    is_final: bool = False
    """Whether no refit follows, because the model has seen all the training rows or the callback stopped the fit."""
    is_repeated: bool = False
    """Whether the refit on all rows begins again from a new initialisation."""


@dataclasses.dataclass(frozen=True)
class Fitting:
    """The training of one model, an energy or a stack of them, on encoded rows.

    Either call `train`, or call `stop_early` and then `refit`. Each resumes from the checkpoint.
    """

    schema: Schema
    data: Encoded
    config: TrainConfig
    seed: int
    checkpoint: Checkpoint
    progress: bool | None = None
    devices: Any = None
    validate: Callable[[Any, Data], float] | None = None
    """A model's score on some rows, as R squared or in nats per entry. Higher is better."""
    validation: Data | None = None
    """The user's own validation rows, which take the place of held-out training rows."""
    callback: Callable[[int, Any, dict[str, float]], Any] | None = None

    def train(self, model: Any) -> tuple[Any, History]:
        """Train on all rows for the config's epochs, or for its `least_steps` if it has none."""
        config, n_rows = self.config, self.data.n_rows
        steps_per_epoch = n_rows / min(config.batch_size, n_rows)
        steps = config.least_steps if config.epochs is None else math.ceil(round(config.epochs * steps_per_epoch, 6))
        model, log = self._on_all_rows(model, steps)
        return model, _history(log, scored=self.validation is not None)

    def stop_early(self, model: Any, split: Split) -> Stopped:
        """Train until the score of the validation rows, or else of the held-out rows, no longer improves.

        Args:
            model: initialised without the held-out rows.
            split: which they are. It is `NO_SPLIT` if there are validation rows.
        """
        scored = self.scored_rows(split)
        with self._saving_on_interrupt():
            run, by_callback = self._until_no_better(model, split.held, scored)
        steps, _, scores = run.log.T
        history = _history(run.log, scored=True)
        if by_callback:
            return Stopped(run.state.result(), int(steps[-1]), run.state, history, is_final=True)
        best = int(np.argmax(scores))
        # A gain that chance could give on so few rows is no reason to leave the initial parameters.
        if not scores[best] > scores[0] + max(0.002, 0.05 / math.sqrt(Encoded(scored).n_rows)):
            best = 0
        chosen = run.best.result() if best and run.best else model
        is_final = not len(split.held)
        is_repeated = not is_final and steps[best] <= self.config.longest_repeat
        return Stopped(chosen, int(steps[best]), run.best, history, is_final, is_repeated)

    def refit(self, stopped: Stopped, initial: Any) -> Any:
        """The final model, trained on all rows. `initial` is initialised on them all, if `stopped.is_repeated`."""
        if stopped.is_final:
            return stopped.model
        taken = int(stopped.history["step"][-1])
        if stopped.is_repeated:
            return self._on_all_rows(initial, stopped.steps, taken=taken)[0]
        return self._on_all_rows(stopped.state, stopped.steps + stopped.steps // 6, stopped.steps, taken)[0]

    def scored_rows(self, split: Split) -> Data:
        """The rows that early stopping judges by."""
        return split.scored_rows(self.data) if self.validation is None else self.validation

    def loop(self, held_out: np.ndarray | None = None) -> TrainLoop:
        """The training loop over all rows but those at these positions."""
        schema, config = self.schema, self.config
        devices = chosen_devices(self.devices)
        if spans_processes(devices) == multihost.is_single_process():
            raise ValueError("To train across processes, set devices on the outermost model, and on no part of it.")
        batches = BatchLoader(
            schema.blocks | design_of(schema),
            self.data,
            config.batch_size,
            self.seed,
            without=held_out,
            views=tuple(schema.groups.values()),
            target=() if schema.target is None else schema.groups[schema.target],
        )
        key = jax.random.key(self.seed)
        quick_steps = config.quick_steps if config.epochs is None else 0
        settings = config.trainer, config.optimizer, config.rate, config.average
        return TrainLoop(key, batches, *settings, devices=devices, quick_steps=quick_steps)

    @contextlib.contextmanager
    def _saving_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if multihost.is_single_process():  # Other processes may be at any point of the fit.
                self.checkpoint.write()
            raise

    def _on_all_rows(self, origin: Any, stop: int, first: int = 0, taken: int = 0) -> tuple[Any, np.ndarray]:
        """Train up to step `stop`: from a model, or from an earlier run's state at step `first`.

        The callback's count of steps begins at `taken`.
        """
        if not stop:
            return origin, self._first_log(origin)
        loop = self.loop()
        run = self.checkpoint.get("all rows", _Run(origin if first else loop.begin(origin), None, np.zeros((0, 3))))
        if not len(run.log):
            run = run._replace(log=self._first_log(origin))
        step = int(run.log[-1, 0]) if len(run.log) else first
        # A run may end within a stretch. Its losses are kept, so that a longer one logs that stretch as if unbroken.
        ended, losses = self.checkpoint.get("last stretch", (np.zeros(1, int), np.zeros(0, np.float32)))
        pending = np.asarray(losses)[: None if ended[0] == step else 0]
        with self._saving_on_interrupt(), progress_bar(stop, "Training", self.progress) as shown:
            shown.update(step)
            for state, reached, losses in self._stretches(loop, run.state, step, stop, pending):
                begun = reached - len(losses)
                log = self._log_of(state, begun, losses)
                run = _Run(state, None, np.vstack([run.log[run.log[:, 0] <= begun], log]))
                if reached == stop and stop < self._end_of_stretch(loop, begun):
                    self.checkpoint.keep("last stretch", (np.array([stop]), losses))
                self.checkpoint.put("all rows", run, now=reached == stop)
                shown.update(reached - step)
                step = reached
                if self._is_stopped(taken + step - first, state, losses.mean(), log[-1, 2]):
                    break
        return run.state.result(), run.log

    def _stretches(
        self, loop: TrainLoop, state: TrainState, step: int, stop: int, pending: np.ndarray
    ) -> Iterator[tuple[TrainState, int, np.ndarray]]:
        """Yield the state, the step and the losses of each stretch. `pending` has the losses so far of the first."""
        while step < stop and (len(pending) or self.validation is not None):
            end = min(self._end_of_stretch(loop, step - len(pending)), stop)
            parts = [pending]
            for state, part in loop.advance(state, step, end):  # noqa: B007, B020
                parts.append(part)
            yield state, end, np.concatenate(parts)
            step, pending = end, pending[:0]
        if step < stop:  # In one call, the loop reads the rows of each chunk while the one before it runs.
            for latest, losses in loop.advance(state, step, stop):
                step += len(losses)
                yield latest, step, losses

    def _end_of_stretch(self, loop: TrainLoop, begun: int) -> int:
        """Where a stretch on all rows ends. It doesn't depend on the length of the run."""
        return begun + loop.chunk if self.validation is None else _next_score(begun)

    def _first_log(self, model: Any) -> np.ndarray:
        """The log before any step on all rows."""
        if self.validation is None:
            return np.zeros((0, 3))
        return np.array([[0, np.nan, self._score(model, self.validation)]])

    def _log_of(self, state: TrainState, begun: int, losses: np.ndarray) -> np.ndarray:
        """The log of a stretch on all rows: one scored row if there are validation rows, or else one for each epoch."""
        if self.validation is not None:
            return np.array([[begun + len(losses), losses.mean(), self._score(state.result(), self.validation)]])
        epoch = max(self.data.n_rows // self.config.batch_size, 1)
        parts = np.split(losses, range(epoch, len(losses), epoch))
        ends = begun + np.cumsum([len(part) for part in parts])
        return np.array([[end, part.mean(), np.nan] for end, part in zip(ends, parts, strict=True)])

    def _until_no_better(self, model: Any, held: np.ndarray, scored: Data) -> tuple[_Run, bool]:
        """The run without the rows at the positions `held`, and whether it was the callback that ended it."""
        tolerance = max(0.001, 0.03 / math.sqrt(Encoded(scored).n_rows)) / self.config.patience
        loop = self.loop(held if len(held) else None)
        begun = loop.begin(model)
        run = self.checkpoint.get("held out", _Run(begun, begun, np.zeros((0, 3))))
        if not len(run.log):
            run = run._replace(log=np.array([[0, np.nan, self._score(model, scored)]]))
        with progress_bar(None, "Training", self.progress) as shown:
            shown.update(int(run.log[-1, 0]))
            while not self._finished(run.log, tolerance):
                step = int(run.log[-1, 0])
                stop = _next_score(step)
                losses = []
                for state, part in loop.advance(run.state, step, stop):  # noqa: B007
                    losses.append(part)
                    shown.update(len(part))
                loss = np.concatenate(losses).mean()
                score = self._score(state.result(), scored)
                best = run.best if score <= run.log[:, 2].max() else state
                run = _Run(state, best, np.vstack([run.log, [stop, loss, score]]))
                shown.set_postfix(held_out=f"{score:.3f}", refresh=False)
                self.checkpoint.put("held out", run, now=self._finished(run.log, tolerance))
                if self._is_stopped(stop, state, loss, score):
                    return run, True
        return run, False

    def _score(self, model: Any, rows: Data) -> float:
        assert self.validate is not None
        # All processes take the first one's score, so that rounding can't make them stop at different steps.
        score = multihost.first(self.validate(model, rows), "a held-out score")
        return score if math.isfinite(score) else -math.inf

    def _is_stopped(self, step: int, state: TrainState, loss: float, score: float) -> bool:
        """Call the callback, and write the checkpoint if it stops the fit. `score` is NaN if nothing was scored."""
        if self.callback is None:
            return False
        metrics = {"loss": float(loss)} | ({} if math.isnan(score) else {"validation_score": float(score)})
        answer = self.callback(step, state.result(), metrics)
        # Only a boolean counts: a callback that logs may happen to return a count of characters.
        stops = isinstance(answer, bool | np.bool_ | Array) and np.asarray(answer).dtype == bool and bool(answer)
        if not any(multihost.gather(stops, "the callback's answer")):
            return False
        self.checkpoint.write()
        return True

    def _finished(self, log: np.ndarray, tolerance: float) -> bool:
        """Whether the score has been within `tolerance` of its best for the last third of the run."""
        step, scores = log[-1, 0], log[:, 2]
        gained = log[np.argmax(scores >= scores.max() - tolerance), 0]
        return step >= min(self.config.most_steps, 1.5 * gained + self.config.least_steps)
