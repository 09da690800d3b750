"""Checks on what callers pass to the engine, and on what it returns. Values are checked only outside `jit`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.typing import ArrayLike

from mvh.energies.base import Blocks, State
from mvh.errors import DivergenceError


def concrete(x: Any) -> np.ndarray | None:
    """The array's values, or None while tracing or if other processes hold part of it."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return None
    return np.asarray(x)


def laid_out_freely(x: Any) -> Any:
    """The same shards, on a mesh whose axes are left to the compiler. `jax.make_mesh` makes them explicit."""
    if isinstance(x, jax.core.Tracer) or not isinstance(sharding := getattr(x, "sharding", None), NamedSharding):
        return x
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(x, NamedSharding(mesh, sharding.spec))


def check_names(names: Iterable[str], blocks: Blocks, argument: str) -> None:
    """Refuse a name that is not a block's."""
    for name in names:
        if name not in blocks:
            raise ValueError(f"`{argument}` names {name!r}, which is not a block. The blocks are {list(blocks)}.")


def checked_state(state: Mapping[str, ArrayLike], blocks: Blocks, needed: Collection[str], argument: str) -> State:
    """The needed blocks as finite float arrays that share a leading batch axis."""
    if not isinstance(state, Mapping):
        raise TypeError(f"`{argument}` must map block names to arrays; got {type(state).__name__}.")
    check_names(state, blocks, argument)
    checked = {}
    for name in needed:
        wanted = f"(rows, {', '.join(map(str, blocks[name].shape))})"
        if name not in state:
            raise ValueError(f"`{argument}` lacks the block {name!r}. Give it an array of shape {wanted}.")
        checked[name] = x = jnp.asarray(laid_out_freely(state[name]), float)
        if x.shape[1:] != blocks[name].shape or x.shape[0] == 0:
            raise ValueError(
                f"{argument}[{name!r}] has shape {x.shape}, but {blocks[name]!r} needs {wanted}, with at least one row."
            )
        if (values := concrete(x)) is not None and not np.isfinite(values).all():
            raise ValueError(
                f"{argument}[{name!r}] holds NaN or infinity in row {np.argwhere(~np.isfinite(values))[0, 0]}. Fill "
                "gaps first; to sample those of a visible block, leave them out of the `clamp` of mvh.gibbs."
            )
    if len(set((rows := {name: x.shape[0] for name, x in checked.items()}).values())) > 1:
        raise ValueError(f"The blocks in `{argument}` must have the same number of rows; got {rows}.")
    return checked


def require_known(x: np.ndarray, subject: str) -> None:
    """Refuse gaps in the rows of an input."""
    if x.size and not np.isfinite([x.min(), x.max()]).all():
        raise ValueError(
            f"{subject} holds NaN or infinity in row {np.argwhere(~np.isfinite(x))[0, 0]}. An input is never inferred: "
            "fill its gaps, or make it a visible block."
        )


def require_proper(proper: ArrayLike, subject: str) -> None:
    """Raise unless every row's flag is set."""
    if (flags := concrete(proper)) is not None and not flags.all():
        raise DivergenceError(
            f"{subject} is not a distribution in row {np.argmin(flags)}: a precision is not positive, or the energy is "
            "not finite. Check the parameters for NaN, give each continuous block a positive quadratic term, and keep "
            "couplings between unbounded blocks small."
        )
