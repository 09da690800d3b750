"""The generator that training draws with.

On a CPU, JAX's default generator runs as a loop of its own for every draw and every new key, which takes longer than
a small model's arithmetic. Its Philox 4x32-10 (Salmon et al. 2011) is fused into the code that uses the numbers. Both
give 32 bits from a 64-bit key and an element's index, so a draw doesn't depend on how its array is sharded.
"""

from collections.abc import Iterable

import jax
from jax import Array

from mvh.families.base import Family


def fast_key(key: Array, families: Iterable[Family]) -> Array:
    """A Philox key to use in place of this one, unless a family is a user's: `jax.random.poisson` would refuse it."""
    ours = all(type(family).__module__.startswith("mvh.families.") for family in families)
    return with_generator(key, "philox4x32") if ours else key


def with_generator(key: Array, name: str) -> Array:
    """A key of one of JAX's generators with 64-bit keys, in place of any key. Use only one of the two."""
    data = jax.random.key_data(key)
    return jax.random.wrap_key_data(data if data.shape == (2,) else jax.random.bits(key, (2,), "uint32"), impl=name)
