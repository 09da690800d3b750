"""Tracing an energy to a `FlatJaxpr`, with the checks that it is a deterministic, scalar function of one example."""

import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh.energies.base import Blocks, Energy, State, doubled_inputs, inputs_of
from mvh.energies.flat_jaxpr import FlatJaxpr, Step, flatten, run
from mvh.energies.one_hot import linear_in_one_hot_units
from mvh.energies.sampled import sampler_of

__all__ = ["AsWritten", "FlatJaxpr", "Step", "run", "trace"]


class AsWritten(Energy):
    """The same model, traced with no rewriting of its one-hot units, as the first release traced it."""

    def __init__(self, model: Energy) -> None:
        self.model = model
        self.visible = model.visible
        self.hidden = model.hidden
        self.inputs = inputs_of(model)

    def energy(self, s: State) -> jax.Array:
        return self.model.energy(s)


def trace(energy: Energy) -> FlatJaxpr:
    """Trace `energy.energy` for one example.

    Like compiled code, the result is cached on everything but the values of the module's arrays.

    Args:
        energy: the model. Its arrays may be tracers.

    Returns:
        The energy as a function of the module's arrays, the blocks and the inputs. A function of a single one-hot
        unit is replaced by the linear function that equals it on the unit's support.

    Raises:
        ValueError: if the energy has no blocks, is not a real scalar, or is not deterministic and stateless.
    """
    if not isinstance(energy, Energy):
        raise TypeError(f"Expected an instance of a subclass of mvh.Energy; got {energy!r}.")
    leaves, tree = jax.tree.flatten(energy)
    types = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in map(jax.typeof, leaves))
    return _trace(tree, types, jnp.result_type(float), jax.default_matmul_precision.value)


@functools.lru_cache(maxsize=256)
def _trace(
    tree: jax.tree_util.PyTreeDef, types: tuple[jax.ShapeDtypeStruct, ...], _dtype: np.dtype, _precision: object
) -> FlatJaxpr:
    """`trace` for a flattened module. The default dtype and the matmul precision are only part of the cache key."""
    abstract = jax.tree.unflatten(tree, types)
    _refuse_stateful_layers(abstract)
    title = type(abstract).__name__
    if doubled := doubled_inputs(abstract):
        warnings.warn(
            f"{title} has {doubled} in both self.inputs and self.visible, so they are modelled. To condition on them,"
            " take them out of self.visible; otherwise rename the attribute.",
            stacklevel=2,
        )
    if not abstract.blocks:
        raise ValueError(f"{title} has no blocks. Set self.visible to a mapping such as {{'x': mvh.Gaussian(4)}}.")

    def function(leaves: Sequence[jax.Array], state: State) -> jax.Array:
        return _checked_energy(jax.tree.unflatten(tree, leaves), state)

    program = flatten(function, types, Blocks(abstract.visible), Blocks(abstract.hidden), inputs_of(abstract))
    if isinstance(abstract, AsWritten):
        return program
    return linear_in_one_hot_units(program, types, sampler_of(abstract).keys())


def _refuse_stateful_layers(energy: Energy) -> None:
    """Name any layer that is random or keeps batch statistics, before it fails obscurely in the trace."""
    for path, node in nnx.iter_graph(energy):
        if isinstance(node, nnx.Dropout | nnx.BatchNorm):
            raise ValueError(
                f"{type(energy).__name__}.{'.'.join(map(str, path))} is a {type(node).__name__} layer, but an energy "
                "must be a deterministic function of one example. Remove it; nnx.LayerNorm can replace a normalisation."
            )


def _checked_energy(energy: Energy, state: State) -> jax.Array:
    """Call the user's method, and require that it leaves the module unchanged and returns a real scalar."""
    title = f"{type(energy).__name__}.energy"
    before = jax.tree.leaves(energy)
    value = energy.energy(dict(state))
    if list(map(id, jax.tree.leaves(energy))) != list(map(id, before)):
        raise ValueError(f"{title} changes its module or draws random numbers. It must be deterministic and stateless.")
    if not isinstance(value, jax.Array | np.ndarray | np.number | float | int):
        raise ValueError(f"{title} must return a scalar; it returned {type(value).__name__}.")
    if jnp.shape(value) != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"{title} must return a real scalar for one example; it returned {jnp.result_type(value)} of shape "
            f"{jnp.shape(value)}. Sum its terms."
        )
    return jnp.asarray(value, jnp.result_type(float))
