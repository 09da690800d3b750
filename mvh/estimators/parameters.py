"""A Flax module's arrays: their size before they exist, and their names in a saved file."""

import contextlib
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh.estimators.limits import check_memory

_COPIES_IN_TRAINING = 8
"""The parameters, their gradient, Adam's two moments, their average, the best so far, and room to work."""
_last_size: dict[Hashable, int] = {}
"""Tracing a constructor takes as long as hundreds of small steps, and searches fit one design many times."""


def check_model_size(title: str, build: Callable[[], nnx.Module], key: Hashable) -> None:
    """Refuse a model that can't be trained in memory, without making it. Models with equal keys are equally large."""
    if (size := _last_size.get(key)) is None:
        shapes = []
        with contextlib.suppress(jax.errors.JAXTypeError):  # A constructor that needs real values can't be sized.
            shapes = jax.eval_shape(lambda: jax.tree.leaves(build()))
        _last_size.clear()
        _last_size[key] = size = sum(x.size * x.dtype.itemsize for x in shapes)
    check_memory(_COPIES_IN_TRAINING * size, f"Training this {title}", "Use fewer hidden units or columns.")


def named_arrays(module: nnx.Module) -> dict[str, np.ndarray]:
    """Path of attribute names -> array. Random-number streams are left out: an energy never draws from one."""
    return {name: np.asarray(x[...]) for name, x in _leaves(nnx.state(module)).items()}


def set_arrays(module: nnx.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """The inverse of `named_arrays`. The module must have exactly these arrays."""
    state = nnx.state(module)
    leaves = _leaves(state)
    for name in sorted(leaves.keys() | arrays.keys()):
        shapes = [tuple(found[name].shape) if name in found else "absent" for found in (arrays, leaves)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The array {name} is {shapes[0]} in the file and {shapes[1]} in {type(module).__name__}. Load it with"
                " the version of that class that saved it."
            )
    pairs = [(path, jnp.asarray(arrays[_name(path)])) for path, _ in nnx.to_flat_state(state) if _name(path) in leaves]
    nnx.update(module, nnx.traversals.unflatten_mapping(dict(pairs)))


def _leaves(state: nnx.State) -> dict[str, jax.Array]:
    return {_name(path): x for path, x in nnx.to_flat_state(state) if not isinstance(x, nnx.RngState)}


def _name(path: tuple) -> str:
    return "/".join(map(str, path))
