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
    # Items are dealt to the chunks in turn, so that if they are sharded over devices, each chunk is too.
    size = -(-n // chunks)
    if jax.device_count() > 1:  # Up to a quarter more, to divide evenly among them.
        size += -size % (1 << max(size.bit_length() - 3, 0))

    def dealt(x: Any) -> Any:
        # Repeating the last item to fill the chunks spares a second compilation of the function.
        x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (size * chunks - n, *x.shape[1:]))])
        return x.reshape(size, chunks, *x.shape[1:]).swapaxes(0, 1)

    results = jax.lax.map(jax.vmap(function), jax.tree.map(dealt, items))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:n], results)
