"""The one training loop: it feeds batches to compiled steps, a chunk at a time, and watches for divergence."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from mvh.energies.base import Energy, inputs_of
from mvh.energies.structure import structure
from mvh.families.base import positive_integer
from mvh.training import peers
from mvh.training.batches import Feed, training_rows
from mvh.training.devices import Devices, chosen_devices, devices_holding, spans_processes
from mvh.training.divergence import LARGEST_LOSS, check_normalisable, explain
from mvh.training.pooling import pooled
from mvh.training.sharding import Spread, at_home
from mvh.training.steps import Progress, begin, take_steps
from mvh.training.trainer import Snapshot, Trainer, check_trainer

_CHUNK_ELEMENTS, _CHUNK_STEPS = 2**22, 100


@dataclasses.dataclass(frozen=True)
class Course:
    """A way to train on some data. Each step depends only on the progress so far, so a run can stop and resume."""

    key: Array
    feed: Feed
    trainer: Trainer
    optimizer: optax.GradientTransformation
    rate: float = 1.0
    """Multiplies the optimiser's updates, so that a new learning rate compiles nothing."""
    average: bool = False
    devices: Devices = ()

    def begin(self, model: Any) -> Progress:
        """The progress before the first step."""
        check_trainer(self.trainer)
        refuse_shared_parameters(model)
        return begin(self.key, model, self.feed.batch(0), self._snapshot, self.optimizer, self.average)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.trainer)

    def advance(self, progress: Progress, start: int, stop: int) -> Iterator[tuple[Progress, np.ndarray]]:
        """Run steps `start` to `stop`, giving the progress and the losses after each compiled chunk of them."""
        feed, spread = self.feed, Spread(self.devices, self.feed.batch_size) if self.devices else None
        size = feed.batch_size * sum(family.size for family in feed.blocks.values())
        chunk, settings = int(np.clip(_CHUNK_ELEMENTS // size, 1, _CHUNK_STEPS)), (self._snapshot, self.optimizer)
        progress, steps = (spread.place(progress), spread.in_step(take_steps)) if spread else (progress, take_steps)
        fetch = functools.partial(spread.batches, feed) if spread else feed.batches
        batches = fetch(start, chunk)
        for first in range(start, stop, chunk):
            run = functools.partial(steps, self.key, progress, batches, first, self.rate, *settings, spread)
            after, losses, sound = run(count := min(chunk, stop - first))
            if first + chunk < stop:  # The next rows are read while the device works.
                batches = fetch(first + chunk, chunk)
            losses = np.asarray(losses)[:count]
            healthy = np.abs(losses) < LARGEST_LOSS
            healthy[-1] &= bool(sound)
            if not healthy.all():
                bad = int(np.argmin(healthy))
                raise explain(first + bad + 1, at_home(run(max(bad - 1, 0))[0].model), feed.batch(first + bad))
            progress = after
            yield progress, losses


def train(
    key: Array,
    energy: Energy,
    data: Mapping[str, Any],
    *,
    trainer: Trainer,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int,
    devices: Any = None,
) -> tuple[Energy, dict[str, np.ndarray]]:
    """Train a copy of the energy, from the parameters that it has. Returns it and its history of `step` and `loss`.

    `data` is view -> (rows, *shape), with NaN for gaps. Mapped and sparse arrays are read a batch at a time. `devices`
    is as for `EnergyModel`; by default, those that the data is sharded over. Raises `DivergenceError` if training
    leaves the range in which the energy is a distribution.
    """
    chosen = chosen_devices(devices_holding(data) if devices is None else devices)
    with peers.together(spans_processes(chosen)):
        structure(energy)
        rows = pooled(training_rows(energy, data))
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}.")
        steps, batch_size = positive_integer(steps, "steps"), positive_integer(batch_size, "batch_size")
        seed = int(jax.random.randint(jax.random.fold_in(key, 2**31 - 1), (), 0, 2**31 - 1))
        feed = Feed(inputs_of(energy) | energy.visible, rows, batch_size, seed)
        course = Course(key, feed, trainer, optimizer, devices=chosen)
        progress, losses = course.begin(energy), []
        for progress, part in course.advance(progress, 0, steps):  # noqa: B007, B020
            losses.append(part)
        check_normalisable(trained := progress.result(), steps, rows)
    return trained, {"step": np.arange(1, steps + 1), "loss": np.concatenate(losses)}


def refuse_shared_parameters(model: nnx.Module) -> None:
    """Raise if a parameter is held twice: `jit` would make two of it, which would then be trained apart."""
    paths: dict[int, str] = {}
    for keys, leaf in jax.tree.leaves_with_path(model, is_leaf=lambda x: isinstance(x, nnx.Param)):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        if isinstance(leaf, nnx.Param) and (first := paths.setdefault(id(leaf), path)) != path:
            raise ValueError(
                f"{type(model).__name__} holds one parameter as both {first} and {path}. To tie weights, store them"
                " once and use them twice in the energy."
            )
