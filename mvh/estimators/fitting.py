"""From a recipe to a trained model: a fixed number of epochs, or early stopping on held-out rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.encoding import Data
from mvh.estimators.progress import bar
from mvh.estimators.recipes import Recipe
from mvh.estimators.schema import Schema
from mvh.estimators.validation_rows import NO_SPLIT, Split, validation_split
from mvh.training import peers
from mvh.training.batches import Feed
from mvh.training.devices import chosen_devices, spans_processes
from mvh.training.loop import Course, Progress

History = dict[str, np.ndarray]

_LONGEST_REPEAT = 1500
"""A run up to this long is repeated from the start on all rows. A longer one goes on with them for a while."""


class _Run(NamedTuple):
    """Where a run stands. All of it goes into a checkpoint."""

    progress: Progress
    best: Progress | None
    log: np.ndarray
    """A row for each stretch of steps: its last step, its mean loss, and the held-out score after it (or NaN)."""


@dataclasses.dataclass(frozen=True)
class Fitting:
    """One model's training on encoded data."""

    schema: Schema
    data: Data
    recipe: Recipe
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
            if peers.alone():  # The others may be anywhere.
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

    def _course(self, held: np.ndarray | None) -> Course:
        schema, recipe = self.schema, self.recipe
        target = () if schema.target is None else schema.groups[schema.target]
        views = tuple(schema.groups.values())
        key, devices = jax.random.key(self.seed), chosen_devices(self.devices)
        if spans_processes(devices) == peers.alone():
            raise ValueError("To train across processes, set devices on the outermost model, and on no part of it.")
        feed = Feed(schema.blocks, self.data, recipe.batch_size, self.seed, without=held, views=views, target=target)
        return Course(key, feed, recipe.trainer, recipe.optimizer, recipe.rate, recipe.average, devices=devices)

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
        score = peers.first(self.validate(model, held), "a held-out score")  # Rounding must not part the processes.
        return score if math.isfinite(score) else -math.inf

    def _finished(self, log: np.ndarray, tolerance: float) -> bool:
        """Whether the score has been within `tolerance` of its best for the last third of the run."""
        step, scores = log[-1, 0], log[:, 2]
        gained = log[np.argmax(scores >= scores.max() - tolerance), 0]
        return step >= min(self.recipe.most_steps, 1.5 * gained + self.recipe.least_steps)
