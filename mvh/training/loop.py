"""The one training loop: a trainer's gradient through an Optax optimiser, many steps to a compiled call."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Energy, inputs_of
from mvh.energies.structure import structure
from mvh.families.base import positive_integer
from mvh.inference.evidence import visible_rows
from mvh.training.batches import Batch, Feed, pick
from mvh.training.divergence import LARGEST_LOSS, check_normalisable, explain
from mvh.training.trainer import Snapshot, Trainer, check_trainer

_CHUNK_ELEMENTS, _CHUNK_STEPS = 2**22, 100


class Progress(NamedTuple):
    """All the arrays that training carries."""

    model: Any
    """An energy, or any Flax module with `constrain` that the trainer understands."""
    optimizer: optax.OptState
    carry: Any
    average: nnx.State | None
    """The parameters averaged over roughly the last tenth of the steps, if that was asked for."""

    def result(self) -> Any:
        """The model to use."""
        graph, params, others = _split(self.model)
        model = nnx.merge(graph, params if self.average is None else self.average, others, copy=True)
        if self.average is not None:
            model.constrain()  # An average of allowed points needn't be allowed.
        return model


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

    def begin(self, model: Any) -> Progress:
        """The progress before the first step."""
        check_trainer(self.trainer)
        _refuse_shared_parameters(model)
        return _begin(self.key, model, self.feed.batch(0), self._snapshot, self.optimizer, self.average)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.trainer)

    def advance(self, progress: Progress, start: int, stop: int) -> Iterator[tuple[Progress, np.ndarray]]:
        """Run steps `start` to `stop`, giving the progress and the losses after each compiled chunk of them."""
        size = self.feed.batch_size * sum(family.size for family in self.feed.blocks.values())
        chunk, trainer = int(np.clip(_CHUNK_ELEMENTS // size, 1, _CHUNK_STEPS)), self._snapshot
        for first in range(start, stop, chunk):
            batches, count = self.feed.batches(first, chunk), min(chunk, stop - first)
            run = functools.partial(_steps, self.key, progress, batches, first, self.rate, trainer, self.optimizer)
            after, losses, sound = run(count)
            losses = np.asarray(losses)[:count]
            healthy = np.abs(losses) < LARGEST_LOSS
            healthy[-1] &= bool(sound)
            if not healthy.all():
                bad = int(np.argmin(healthy))
                raise explain(first + bad + 1, run(max(bad - 1, 0))[0].model, pick(batches, bad))
            progress = after
            yield progress, losses


def train(
    key: Array,
    energy: Energy,
    data: Mapping[str, ArrayLike],
    *,
    trainer: Trainer,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int,
) -> tuple[Energy, dict[str, np.ndarray]]:
    """Train a copy of the energy, from the parameters that it has. Returns it and its history of `step` and `loss`.

    `data` is view -> (rows, *shape), with NaN for gaps. Raises `DivergenceError` if training leaves the range in which
    the energy is a distribution.
    """
    structure(energy)
    rows = visible_rows(energy, data, "data")
    for name, x in rows.items():
        if not len(x) or np.isinf(x).any():
            raise ValueError(f"data[{name!r}] must have rows, and no infinities. Mark unknown values with NaN.")
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}.")
    steps, batch_size = positive_integer(steps, "steps"), positive_integer(batch_size, "batch_size")
    seed = int(jax.random.randint(jax.random.fold_in(key, 2**31 - 1), (), 0, 2**31 - 1))
    course = Course(key, Feed(inputs_of(energy) | energy.visible, rows, batch_size, seed), trainer, optimizer)
    progress, losses = course.begin(energy), []
    for progress, part in course.advance(progress, 0, steps):  # noqa: B007, B020
        losses.append(part)
    check_normalisable(progress.model, steps)
    return progress.result(), {"step": np.arange(1, steps + 1), "loss": np.concatenate(losses)}


def _split(model: Any) -> tuple[Any, ...]:
    """A module's graph, its parameters, and its other arrays."""
    return tuple(nnx.split(model, nnx.Param, ...))


def _refuse_shared_parameters(model: nnx.Module) -> None:
    """`jit` would make two of them, which would then be trained apart."""
    paths: dict[int, str] = {}
    for keys, leaf in jax.tree.leaves_with_path(model, is_leaf=lambda x: isinstance(x, nnx.Param)):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        if isinstance(leaf, nnx.Param) and (first := paths.setdefault(id(leaf), path)) != path:
            raise ValueError(
                f"{type(model).__name__} holds one parameter as both {first} and {path}. To tie weights, store them"
                " once and use them twice in the energy."
            )


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _begin(
    key: Array, model: Any, batch: Batch, trainer: Snapshot, optimizer: optax.GradientTransformation, average: bool
) -> Progress:
    params = nnx.state(model, nnx.Param)
    carry = trainer.trainer.init(jax.random.fold_in(key, 0), model, batch)
    progress = Progress(model, optimizer.init(params), carry, params if average else None)
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), progress)  # Weak types would compile twice.


@functools.partial(jax.jit, static_argnums=(5, 6))
def _steps(
    key: Array,
    progress: Progress,
    batches: Batch,
    first: int,
    rate: float,
    trainer: Snapshot,
    optimizer: optax.GradientTransformation,
    count: int,
) -> tuple[Progress, Array, Array]:
    """The first `count` of a stack of batches. Also returns whether the parameters are still finite."""
    graph, params, others = _split(progress.model)

    length = len(next(iter(batches.values.values())))
    keys = jax.vmap(functools.partial(jax.random.fold_in, key))(first + 1 + jnp.arange(length))

    def step(i: Array, carried: tuple) -> tuple:
        params, others, state, carry, average, losses = carried

        def loss(params: nnx.State) -> tuple[Array, Any]:
            model = nnx.merge(graph, params, others, copy=True)
            return trainer.trainer.loss(keys[i], model, carry, pick(batches, i))

        (value, carry), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(grads, state, params)
        model = nnx.merge(graph, optax.apply_updates(params, optax.tree.scale(rate, updates)), others, copy=True)
        model.constrain()
        _, params, others = _split(model)
        if average is not None:
            average = optax.incremental_update(params, average, 10 / (first + i + 10))
        return params, others, state, carry, average, losses.at[i].set(value)

    params, others, *rest, losses = jax.lax.fori_loop(
        0, count, step, (params, others, *progress[1:], jnp.zeros(length))
    )
    sound = jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(params)], bool))
    return Progress(nnx.merge(graph, params, others), *rest), losses, sound
