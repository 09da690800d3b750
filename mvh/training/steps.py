"""The compiled part of training: a trainer's gradient through an Optax optimiser, for a stack of batches."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from mvh.inference.precision import precise_if_factorising
from mvh.training.batches import Batch, pick
from mvh.training.sharding import Spread, at_home
from mvh.training.trainer import Snapshot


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
        model = nnx.merge(graph, *at_home((params if self.average is None else self.average, others)), copy=True)
        if self.average is not None:
            _constrain(model)  # An average of allowed points needn't be allowed.
        return model


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
@precise_if_factorising
def begin(
    key: Array, model: Any, batch: Batch, trainer: Snapshot, optimizer: optax.GradientTransformation, average: bool
) -> Progress:
    """The progress before the first step."""
    params = nnx.state(model, nnx.Param)
    carry = trainer.trainer.init(jax.random.fold_in(key, 0), model, batch)
    progress = Progress(model, optimizer.init(params), carry, params if average else None)
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), progress)  # Weak types would compile twice.


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
@precise_if_factorising
def take_steps(
    key: Array,
    progress: Progress,
    batches: Batch,
    first: int,
    rate: float,
    trainer: Snapshot,
    optimizer: optax.GradientTransformation,
    spread: Spread | None,
    count: int,
) -> tuple[Progress, Array, Array]:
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
    results = Progress(nnx.merge(graph, params, others), *rest), losses, sound
    return spread.results(*results) if spread else results


def _constrain(model: Any) -> None:
    """Call a model's `constrain` at full precision. A projection may factorise, even if the energy doesn't."""
    with jax.default_matmul_precision("highest"):
        model.constrain()


def _split(model: Any) -> tuple[Any, ...]:
    """A module's graph, its parameters, and its other arrays."""
    return tuple(nnx.split(model, nnx.Param, ...))
