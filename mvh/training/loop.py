"""The training loop: it feeds batches to compiled optimiser steps, a chunk at a time, and watches for divergence.

`train` is the public entry point. The estimators drive `TrainLoop` themselves, to validate and to write checkpoints
between chunks.
"""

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

from mvh._compiling import quick_jit, with_effort
from mvh._snapshot import Snapshot
from mvh.energies.base import Energy, inputs_of, total_penalty
from mvh.energies.family_parameters import keep_fields_in_range
from mvh.energies.structure import structure
from mvh.families.base import positive_integer
from mvh.inference.precision import precise_if_factorising
from mvh.training import multihost
from mvh.training.batches import Batch, BatchLoader, batch_at, checked_streams
from mvh.training.divergence import check_normalisable, divergence_error
from mvh.training.freezing import feeds_stop_gradient, keep_frozen
from mvh.training.multihost import pooled
from mvh.training.sharding import DataParallel, Devices, chosen_devices, devices_holding, spans_processes, unreplicate
from mvh.training.trainer import Carry, Trainer, adds_penalty, check_trainer

Model = Any
"""An energy, or any Flax module with a `constrain` method that the trainer understands, such as a stack of energies."""

# The limits on one compiled chunk of steps: the numbers in all its batches together, and its length.
_CHUNK_ELEMENTS = 2**22
_CHUNK_STEPS = 100

_MAX_LOSS = 1e15
"""A loss beyond this counts as divergence: its square is close to overflowing in float32."""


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
    """Train a copy of an energy, starting from the parameters that it has.

    This is the bare loop. It does no scaling, initialisation from the data, averaging or early stopping. The
    energy's `penalty` is added to the trainer's loss.

    Args:
        key: A JAX random key, which also determines the order of the rows.
        energy: The model. It is not changed.
        data: Name -> `(rows, *shape)` for every view and input, with NaN for the missing values of a view.
            Memory-mapped and sparse arrays are read a batch at a time.
        trainer: Such as `mvh.PCD()`, or any object with `init` and `loss`.
        optimizer: An Optax transformation.
        steps: The number of updates.
        batch_size: The number of rows in each update.
        devices: As for `EnergyModel`. By default, those that the data is sharded over.

    Returns:
        The trained energy, and its history: the arrays "step" and "loss", each of shape `(steps,)`.

    Raises:
        DivergenceError: If training leaves the range in which the energy defines a distribution.

    Examples:
        >>> import jax, mvh, numpy as np, optax
        >>> from flax import nnx
        >>> energy = mvh.zoo.RBM.Energy({"x": mvh.Bernoulli(6)}, rngs=nnx.Rngs(0), n_hidden=3)
        >>> data = {"x": np.random.default_rng(0).random((100, 6)) < 0.2}
        >>> trained, history = mvh.train(
        ...     jax.random.key(0), energy, data, trainer=mvh.CD(), optimizer=optax.sgd(0.1), steps=50, batch_size=20
        ... )
        >>> history["loss"].shape
        (50,)
    """
    chosen = chosen_devices(devices_holding(data) if devices is None else devices)
    with multihost.context(spans_processes(chosen)):
        structure(energy)  # This rejects a faulty energy before its blocks are read.
        rows = pooled(checked_streams(energy, data))
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}.")
        steps = positive_integer(steps, "steps")
        batch_size = positive_integer(batch_size, "batch_size")
        seed = int(jax.random.randint(jax.random.fold_in(key, 2**31 - 1), (), 0, 2**31 - 1))
        loader = BatchLoader(inputs_of(energy) | energy.visible, rows, batch_size, seed)
        loop = TrainLoop(key, loader, trainer, optimizer, devices=chosen)

        state = loop.begin(energy)
        losses = []
        for latest, chunk_losses in loop.advance(state, 0, steps):
            state = latest
            losses.append(chunk_losses)
        trained = state.result()
        check_normalisable(trained, steps, rows)
    return trained, {"step": np.arange(1, steps + 1), "loss": np.concatenate(losses)}


class TrainState(NamedTuple):
    """All the arrays that training carries from step to step. Checkpoints store them in this order."""

    model: Model
    optimizer: optax.OptState
    carry: Carry
    average: nnx.State | None
    """A moving average of the parameters over roughly the last tenth of the steps, if one was asked for."""

    def result(self) -> Model:
        """A copy of the model on the default device, with the averaged parameters if there are any."""
        graph, params, others = _split(self.model)
        if self.average is not None:
            params = self.average
        model = nnx.merge(graph, *unreplicate((params, others)), copy=True)
        if self.average is not None:
            _constrain(model)  # The feasible set needn't be convex.
        return model


@dataclasses.dataclass(frozen=True)
class TrainLoop:
    """The fixed parts of a run. A step depends only on these, its number and the state, so a run can resume."""

    key: Array
    loader: BatchLoader
    trainer: Trainer
    optimizer: optax.GradientTransformation
    rate: float = 1.0
    """Multiplies the optimiser's updates, so that a new learning rate needs no new compilation."""
    average: bool = False
    """Whether to keep `TrainState.average`."""
    devices: Devices = ()
    quick_steps: int = 0
    """The chunks that begin before this step take a program that compiles quickly, and runs slower."""

    @property
    def chunk(self) -> int:
        """The number of steps in a whole compiled chunk."""
        batch_elements = self.loader.batch_size * sum(family.size for family in self.loader.blocks.values())
        return int(np.clip(_CHUNK_ELEMENTS // batch_elements, 1, _CHUNK_STEPS))

    def begin(self, model: Model) -> TrainState:
        """The state before the first step."""
        check_trainer(self.trainer)
        refuse_shared_parameters(model)
        return init_train_state(self.key, model, self.loader.batch(0), self._snapshot, self.optimizer, self.average)

    def advance(self, state: TrainState, start: int, stop: int) -> Iterator[tuple[TrainState, np.ndarray]]:
        """Run the steps from `start` up to `stop`, counting from 0.

        Yields:
            After each compiled chunk of steps, the state and the losses of that chunk: (steps in the chunk,).

        Raises:
            DivergenceError: If a loss is huge or a parameter is not finite.
        """
        loader = self.loader
        chunk = self.chunk
        parallel = DataParallel(self.devices, loader.batch_size) if self.devices else None
        if parallel:
            state = parallel.place_state(state)
        read = functools.partial(parallel.load_batches, loader) if parallel else loader.batches

        batches = read(start, chunk)
        for first in range(start, stop, chunk):
            program = with_effort(take_steps, _STATIC_ARGUMENTS, quick=first < self.quick_steps)
            if parallel:
                program = parallel.synchronised(program)
            run = functools.partial(
                program, self.key, state, batches, first, self.rate, self._snapshot, self.optimizer, parallel
            )
            count = min(chunk, stop - first)
            state, losses, finite = run(count)
            if first + chunk < stop:  # Dispatch is asynchronous, so the next rows are read while the device works.
                batches = read(first + chunk, chunk)

            losses = np.asarray(losses)[:count]
            healthy = np.abs(losses) < _MAX_LOSS
            healthy[-1] &= bool(finite)
            if not healthy.all():
                raise divergence_error(
                    first,
                    losses[: np.argmin(healthy) + 1],
                    lambda n, run=run: unreplicate(run(n)[0].model),  # type: ignore[misc]
                    loader.batch,
                )
            yield state, losses

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.trainer)


@functools.partial(quick_jit, static_argnums=(3, 4, 5))
@precise_if_factorising
def init_train_state(
    key: Array, model: Model, batch: Batch, snapshot: Snapshot, optimizer: optax.GradientTransformation, average: bool
) -> TrainState:
    """The compiled part of `TrainLoop.begin`."""
    params = nnx.state(model, nnx.Param)
    carry = snapshot.value.init(jax.random.fold_in(key, 0), model, batch)
    state = TrainState(model, optimizer.init(params), carry, params if average else None)
    # Weakly typed arrays would make `take_steps` compile a second time.
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), state)


_STATIC_ARGUMENTS = (5, 6, 7)


@functools.partial(jax.jit, static_argnums=_STATIC_ARGUMENTS)
@precise_if_factorising
def take_steps(
    key: Array,
    state: TrainState,
    batches: Batch,
    first: int,
    rate: float,
    snapshot: Snapshot,
    optimizer: optax.GradientTransformation,
    parallel: DataParallel | None,
    count: int,
) -> tuple[TrainState, Array, Array]:
    """One compiled chunk of training steps.

    Args:
        key: The run's key. Each step folds its number into it.
        state: The state before the chunk.
        batches: A stack of batches, whose values are (chunk, rows, *shape).
        first: The number of steps taken so far.
        rate: Multiplies the optimiser's updates.
        snapshot: The trainer.
        optimizer: The Optax transformation.
        parallel: How arrays are sharded, or None on one device.
        count: How many of the batches to use. It is traced, so a shorter last chunk needs no new compilation.

    Returns:
        The new state; the losses, (chunk,), which are 0 beyond `count`; and whether all the parameters are finite.
    """
    graph, params, others = _split(state.model)
    stopped = feeds_stop_gradient(state.model)
    chunk = len(jax.tree.leaves(batches.values)[0])
    keys = jax.vmap(functools.partial(jax.random.fold_in, key))(first + 1 + jnp.arange(chunk))

    def step(i: Array, carried: tuple[Any, ...]) -> tuple[Any, ...]:
        params, others, opt_state, carry, average, losses = carried
        batch = batch_at(batches, i)
        if parallel:
            batch = parallel.shard_batch(batch)
            carry = parallel.shard_carry(state.model, carry)

        def loss(params: nnx.State) -> tuple[Array, Carry]:
            model = nnx.merge(graph, params, others, copy=True)
            penalty = 0.0 if adds_penalty(snapshot.value) else total_penalty(model)
            value, next_carry = snapshot.value.loss(keys[i], model, carry, batch)
            return value + penalty, next_carry

        (value, carry), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        moved = keep_frozen(optax.apply_updates(params, optax.tree.scale(rate, updates)), params, grads, stopped)
        model = nnx.merge(graph, moved, others, copy=True)
        _constrain(model)
        _, params, others = _split(model)
        if average is not None:
            mixed = optax.incremental_update(params, average, 10 / (first + i + 10))
            # Rounding would make the average of a constant drift.
            average = jax.tree.map(lambda x, old, new: jnp.where(x == old, x, new), params, average, mixed)
        return params, others, opt_state, carry, average, losses.at[i].set(value)

    initial = (params, others, state.optimizer, state.carry, state.average, jnp.zeros(chunk))
    params, others, opt_state, carry, average, losses = jax.lax.fori_loop(0, count, step, initial)
    finite = jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(params)], bool))
    results = (TrainState(nnx.merge(graph, params, others), opt_state, carry, average), losses, finite)
    return parallel.shard_results(*results) if parallel else results


def _split(model: Model) -> tuple[Any, ...]:
    """A module's graph, its parameters, and its other arrays."""
    return tuple(nnx.split(model, nnx.Param, ...))


def _constrain(model: Model) -> None:
    """Call a model's `constrain` at full precision. A projection may factorise a matrix even if the energy doesn't."""
    with jax.default_matmul_precision("highest"):
        model.constrain()
        keep_fields_in_range(model)


def refuse_shared_parameters(model: nnx.Module) -> None:
    """Raise ValueError if a parameter is held under two names: `jit` would make copies that drift apart."""
    paths: dict[int, str] = {}
    for keys, leaf in jax.tree.leaves_with_path(model, is_leaf=lambda x: isinstance(x, nnx.Param)):
        if not isinstance(leaf, nnx.Param):
            continue
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        first = paths.setdefault(id(leaf), path)
        if first != path:
            raise ValueError(
                f"{type(model).__name__} holds one parameter as both {first} and {path}. To tie weights, store them"
                " once and use them twice in the energy."
            )
