"""The one training loop: it feeds batches to compiled steps, a chunk at a time, and watches for divergence.

The compiled part of training: a trainer's gradient through an Optax optimiser, for a stack of batches.

Saying where training went wrong.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.binding import bind
from mvh.energies.structure import structure
from mvh.errors import DivergenceError
from mvh.families import NoisyReLU
from mvh.families.base import positive_integer
from mvh.inference.gibbs import init_state
from mvh.inference.kernels import sweep
from mvh.inference.normalisability import check_couplings
from mvh.inference.posterior import with_hidden
from mvh.inference.precision import precise_if_factorising
from mvh.training import multihost
from mvh.training.batches import Batch, BatchLoader, pick, training_rows
from mvh.training.multihost import pooled
from mvh.training.sharding import DataParallel, Devices, at_home, chosen_devices, devices_holding, spans_processes
from mvh.training.trainer import Snapshot, Trainer, check_trainer


class TrainState(NamedTuple):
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
        model = nnx.merge(graph, *at_home((params if self.average is None else self.average, others)), copy=True)
        if self.average is not None:
            _constrain(model)  # An average of allowed points needn't be allowed.
        return model


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
@precise_if_factorising
def begin(
    key: Array, model: Any, batch: Batch, trainer: Snapshot, optimizer: optax.GradientTransformation, average: bool
) -> TrainState:
    """The progress before the first step."""
    params = nnx.state(model, nnx.Param)
    carry = trainer.trainer.init(jax.random.fold_in(key, 0), model, batch)
    progress = TrainState(model, optimizer.init(params), carry, params if average else None)
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), progress)  # Weak types would compile twice.


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
@precise_if_factorising
def take_steps(
    key: Array,
    progress: TrainState,
    batches: Batch,
    first: int,
    rate: float,
    trainer: Snapshot,
    optimizer: optax.GradientTransformation,
    spread: DataParallel | None,
    count: int,
) -> tuple[TrainState, Array, Array]:
    """Train on the first `count` of a stack of batches. Also returns the losses, and whether all is still finite."""
    graph, params, others = _split(progress.model)
    length = len(next(iter(batches.values.values())))
    keys = jax.vmap(functools.partial(jax.random.fold_in, key))(first + 1 + jnp.arange(length))

    def step(i: Array, carried: tuple) -> tuple:
        params, others, state, carry, average, losses = carried
        batch = pick(batches, i)
        if spread:
            batch, carry = spread.batch(batch), spread.chains(progress.model, carry)

        def loss(params: nnx.State) -> tuple[Array, Any]:
            return trainer.trainer.loss(keys[i], nnx.merge(graph, params, others, copy=True), carry, batch)

        (value, carry), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(grads, state, params)
        model = nnx.merge(graph, optax.apply_updates(params, optax.tree.scale(rate, updates)), others, copy=True)
        _constrain(model)
        _, params, others = _split(model)
        if average is not None:
            average = optax.incremental_update(params, average, 10 / (first + i + 10))
        return params, others, state, carry, average, losses.at[i].set(value)

    start = params, others, *progress[1:], jnp.zeros(length)
    params, others, *rest, losses = jax.lax.fori_loop(0, count, step, start)
    sound = jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(params)], bool))
    results = TrainState(nnx.merge(graph, params, others), *rest), losses, sound
    return spread.results(*results) if spread else results


def _constrain(model: Any) -> None:
    """Call a model's `constrain` at full precision. A projection may factorise, even if the energy doesn't."""
    with jax.default_matmul_precision("highest"):
        model.constrain()


def _split(model: Any) -> tuple[Any, ...]:
    """A module's graph, its parameters, and its other arrays."""
    return tuple(nnx.split(model, nnx.Param, ...))


LARGEST_LOSS = 1e15
"""A loss beyond this is as good as infinite: its square overflows in float32."""

_REMEDY = (
    "Lower the learning rate, standardise the data, use Bernoulli hidden units, or bound the couplings between"
    " unbounded blocks in the energy's constrain()."
)


def explain(step: int, model: Any, batch: Batch) -> DivergenceError:
    """The error for a run that failed at `step`, given the model just before. It names the first block to run away."""
    if isinstance(model, Energy):
        sizes = {name: np.nan_to_num(x, nan=np.inf) for name, x in _sweep_sizes(model, batch.values).items()}
        order = [name for group in structure(model).groups for name in group]
        name = min(order, key=lambda name: (np.sum(sizes[name] < 1e6), -sizes[name][-1]))
    else:
        name = max(batch.values, key=lambda name: np.abs(batch.values[name]).max())
    return DivergenceError(f"Training diverged at step {step}, in block {name!r}. {_REMEDY}")


def check_normalisable(energy: Energy, step: int, data: Mapping[str, Any] | None = None) -> None:
    """Raise if a trained energy provably has no finite normaliser, although its conditionals all exist.

    NoisyReLU units are a sampling rule with no energy, so there is nothing to check in a model that has them. An energy
    with inputs is checked at those of a few rows of `data`.
    """
    blocks, near = energy.blocks, structure(energy).neighbours
    unbounded = [name for name, family in blocks.items() if not family._bounded]
    coupled = any(a in near[b] for a, b in itertools.combinations(unbounded, 2))
    coupled |= any(structure(energy).form[name].kind == "gaussian" for name in unbounded)
    if coupled and not energy._normalisable and not any(isinstance(f, NoisyReLU) for f in blocks.values()):
        state = init_state(jax.random.key(0), energy, 2)
        if data is not None:
            state |= {
                name: jnp.nan_to_num(data[name][np.array([0, len(data[name]) - 1])]) for name in inputs_of(energy)
            }
        try:
            check_couplings(energy, state)
        except DivergenceError as error:
            raise DivergenceError(f"Training diverged by step {step}. {error}") from None


@jax.jit
@precise_if_factorising
def _sweep_sizes(energy: Energy, values: State) -> State:
    """The largest value in each block, after each of some sweeps from the data."""
    staged = bind(energy)

    def step(state: State, key: jax.Array) -> tuple[State, State]:
        state = sweep(key, staged, state)
        return state, {name: jnp.abs(state[name]).max() for name in staged.blocks}

    start = jax.vmap(lambda row: with_hidden(staged.hidden, row, {})[0])(values)
    return jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 20))[1]


_CHUNK_ELEMENTS, _CHUNK_STEPS = 2**22, 100


@dataclasses.dataclass(frozen=True)
class TrainLoop:
    """A way to train on some data. Each step depends only on the progress so far, so a run can stop and resume."""

    key: Array
    feed: BatchLoader
    trainer: Trainer
    optimizer: optax.GradientTransformation
    rate: float = 1.0
    """Multiplies the optimiser's updates, so that a new learning rate compiles nothing."""
    average: bool = False
    devices: Devices = ()

    def begin(self, model: Any) -> TrainState:
        """The progress before the first step."""
        check_trainer(self.trainer)
        refuse_shared_parameters(model)
        return begin(self.key, model, self.feed.batch(0), self._snapshot, self.optimizer, self.average)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.trainer)

    def advance(self, progress: TrainState, start: int, stop: int) -> Iterator[tuple[TrainState, np.ndarray]]:
        """Run steps `start` to `stop`, giving the progress and the losses after each compiled chunk of them."""
        feed, spread = self.feed, DataParallel(self.devices, self.feed.batch_size) if self.devices else None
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
    with multihost.context(spans_processes(chosen)):
        structure(energy)
        rows = pooled(training_rows(energy, data))
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}.")
        steps, batch_size = positive_integer(steps, "steps"), positive_integer(batch_size, "batch_size")
        seed = int(jax.random.randint(jax.random.fold_in(key, 2**31 - 1), (), 0, 2**31 - 1))
        feed = BatchLoader(inputs_of(energy) | energy.visible, rows, batch_size, seed)
        course = TrainLoop(key, feed, trainer, optimizer, devices=chosen)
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
