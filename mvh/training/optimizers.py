"""The default optimisers: Adam with weight decay, and the same in coordinates that suit an energy's terms.

Each has a learning rate of 1, which the loop scales. They are cached, because compiled code is keyed on their identity.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from mvh.energies.base import Energy
from mvh.energies.terms import Coupling, Unary, term_calls
from mvh.families import Gaussian

_FAST = 4.0
"""Hidden biases and log-variances must move by several units, and weights by a tenth, so their steps are longer."""
_OWN = ("bias", "log_variance", "log_option")
"""How the names of a `Unary` term's parameters end."""
_LEAST_VARIANCE = 0.01
"""The floor that initialisation puts under a `Unary` term's variance, as a share of its initial value."""


@functools.cache
def decayed_adam(decay: float) -> optax.GradientTransformation:
    """Adam that shrinks matrices but not vectors."""
    return optax.adamw(1.0, weight_decay=decay, mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params))


@functools.cache
def adam_for_networks(decay: float) -> optax.GradientTransformation:
    """Adam with a short memory, which shrinks matrices other than biases. Those of a categorical block are a matrix."""

    def is_weight(params: Any) -> Any:
        return _like(params, {path: x.ndim > 1 and not path.endswith(_OWN) for path, x in _by_path(params).items()})

    return optax.adamw(1.0, b2=0.99, weight_decay=decay, mask=is_weight)


class _Loading(NamedTuple):
    """A coupling between a Gaussian view and a hidden block, by the paths of its parameters."""

    weight: str
    log_variance: str
    view_is_first: bool


def adam_on_loadings(energy: Energy, decay: float) -> optax.GradientTransformation:
    """`decayed_adam` on loadings in place of weights, with longer steps for hidden biases and log-variances.

    Under a `Coupling` with weight W, a Gaussian view of variance v has the mean `bias + v W h`. A step in v at fixed W
    rescales every prediction, so the two can only crawl together. At fixed loadings `v W` it changes only how much the
    view counts as evidence. The energy's parameters stay as they are: only the optimiser sees the loadings.
    """
    paths = {id(node): "/".join(map(str, path)) for path, node in nnx.iter_graph(energy)}
    calls = term_calls(energy)
    log_variances: dict[str | None, str] = {}
    fast = set()
    for term, (block, *_) in (call for call in calls if isinstance(call.term, Unary)):
        if block is None:
            continue
        if block in energy.hidden and energy.hidden[block].n_values:
            fast.add(f"{paths[id(term)]}/bias")
        elif block in energy.visible and isinstance(energy.visible[block], Gaussian) and _learns(term, "log_variance"):
            log_variances[block] = f"{paths[id(term)]}/log_variance"
    loadings = {}
    for term, blocks in (call for call in calls if isinstance(call.term, Coupling)):
        for view, other in (blocks, blocks[::-1]):
            if view in log_variances and other in energy.hidden and _learns(term, "weight"):
                weight = f"{paths[id(term)]}/weight"
                loadings[weight] = _Loading(weight, log_variances[view], view == blocks[0])
    fast |= {loading.log_variance for loading in loadings.values()}
    return _reparametrised(decay, tuple(loadings.values()), frozenset(fast))


def _learns(term: nnx.Module, name: str) -> bool:
    """Whether a term has this parameter, and it has not been frozen as an `nnx.Variable`."""
    return isinstance(getattr(term, name, None), nnx.Param)


@functools.cache
def _reparametrised(decay: float, loadings: tuple[_Loading, ...], fast: frozenset[str]) -> optax.GradientTransformation:
    adam = decayed_adam(decay)

    def init(params: Any) -> tuple[optax.OptState, dict[str, Array]]:
        flat = _by_path(params)
        return adam.init(params), {loading.log_variance: flat[loading.log_variance] for loading in loadings}

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        adam_state, initial = state
        values, gradients = _by_path(params), _by_path(grads)
        # Each variance relative to its initial value, and the derivative of its log. A frozen one has none.
        variance, slope = {}, {}
        for path, start in initial.items():
            moving = (1 - _LEAST_VARIANCE) * jnp.exp(values[path] - start)
            variance[path] = moving + _LEAST_VARIANCE
            slope[path] = jnp.where(gradients[path] == 0, 0, moving / variance[path])

        def along_view(loading: _Loading, x: Array) -> Array:
            return x.reshape((-1, 1) if loading.view_is_first else (1, -1))

        # The chain rule, for weight = loading / variance.
        weights = dict(values)
        for loading in loadings:
            weight, path, view_is_first = loading
            through_weight = jnp.sum(gradients[weight] * weights[weight], axis=int(view_is_first))
            gradients[path] -= slope[path] * through_weight.reshape(slope[path].shape)
            gradients[weight] /= along_view(loading, variance[path])
            values[weight] *= along_view(loading, variance[path])

        found, adam_state = adam.update(_like(grads, gradients), adam_state, _like(params, values))
        steps = {path: _FAST * x if path in fast else x for path, x in _by_path(found).items()}
        for loading in loadings:
            weight, path, _ = loading
            steps[weight] /= along_view(loading, variance[path])
            steps[weight] -= weights[weight] * along_view(loading, slope[path] * steps[path])
        return _like(grads, steps), (adam_state, initial)

    return optax.GradientTransformation(init, update)


def _by_path(params: Any) -> dict[str, Array]:
    """Each array of a Flax state, by the path of its variable."""
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path[:-1], simple=True, separator="/"): x for path, x in leaves}


def _like(params: Any, arrays: dict[str, Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(params), arrays.values())
