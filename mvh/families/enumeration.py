"""Listing every state of a finite block."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.families.base import Family


def n_states(family: Family) -> int | None:
    """How many states the whole block has, or None if infinitely many."""
    return None if family.n_values is None else family.n_values ** math.prod(family.unit_shape)


def states(family: Family, index: Array) -> Array:
    """The states with these numbers, (len(index), *shape), in the order of `itertools.product`."""
    total = n_states(family)
    if total is None or family.n_values is None or total > 2**31:
        raise ValueError(f"{family!r} has too many states to list.")
    places = family.n_values ** np.arange(math.prod(family.unit_shape))[::-1]
    digits = jnp.asarray(index)[:, None] // places % family.n_values
    return family.values()[digits].reshape(len(digits), *family.shape)
