"""Mapping over many rows or states in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MOST_ELEMENTS = 2**24
"""How many numbers one chunk's temporaries may hold."""

ROWS = 128
"""The batch size to budget for in a function of one example, which will itself be mapped over rows."""


def bounded_map(function: Callable[[Any], Any], items: Any, *, elements: int) -> Any:
    """`vmap(function)(items)`, in chunks if need be. One item's temporaries hold about `elements` numbers."""
    n = jax.tree.leaves(items)[0].shape[0]
    if not isinstance(n, int):  # Exported for any number of rows.
        return jax.vmap(function)(items)
    chunks = -(-n // max(1, MOST_ELEMENTS // elements))
    if chunks <= 1:
        return jax.vmap(function)(items)
    # Repeating the last item to fill the last chunk spares a second compilation of the function.
    index = jnp.minimum(jnp.arange(chunks * -(-n // chunks)), n - 1).reshape(chunks, -1)
    results = jax.lax.map(lambda rows: jax.vmap(function)(jax.tree.map(lambda x: jnp.asarray(x)[rows], items)), index)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], results)
