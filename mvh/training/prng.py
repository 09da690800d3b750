"""A fast counter-based random number generator, for the Gibbs chains of the likelihood trainers.

On a CPU, JAX's default generator takes longer than a small model's arithmetic: it has 20 rounds, and runs as a loop of
its own for every draw and every new key. JAX's Philox generators are quicker than the default, but still slow a small
model's training step noticeably. This one is a few multiplications, which XLA fuses into the code that uses them.

Like the default, it gives 32 bits from a 64-bit key and an element's index, so a draw doesn't depend on how its array
is sharded. It is not cryptographic.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

from mvh.families.base import Family


def fast_key(key: Array, families: Iterable[Family]) -> Array:
    """A key of the fast generator, derived from this key, for sampling from these families.

    If any family is not built in, the key is returned unchanged. Its sampler might call `jax.random.poisson`, which
    accepts only JAX's default generator.
    """
    if not all(type(family).__module__.startswith("mvh.families.") for family in families):
        return key
    data = jax.random.key_data(key)
    data = data if data.shape == (2,) else jax.random.bits(key, (2,), "uint32")
    return jax.random.wrap_key_data(data, impl=FAST)


def _mix(x: Array) -> Array:
    """A permutation of 32-bit words in which each bit affects every other. The constants are Wellons's `triple32`."""
    for shift, factor in (17, 0xED5AD4BB), (11, 0xAC4C1B51), (15, 0x31848BAB):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 14)


def _hash(first: Array, second: Array, x: Array) -> Array:
    """Hash the counters `x` in two rounds, each keyed by one 32-bit word."""
    return _mix(_mix(x ^ first) + second)


def _indices(shape: tuple[int, ...]) -> Array:
    """Each element's flat position, built axis by axis so that a device can compute its own shard."""
    if math.prod(shape) > 2**32:
        raise ValueError(f"Can't draw more than 2^32 numbers at once; got the shape {shape}. Use smaller batches.")
    index = jnp.zeros(shape, "uint32")
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota("uint32", shape, axis)
    return index


def _derive_keys(key: Array, numbers: Array) -> Array:
    """A new key for each of the numbers: (*numbers.shape, 2)."""
    # Both words come from one expression, so that XLA derives a key in one fused operation.
    is_first = jnp.arange(2) == 0
    first = jnp.where(is_first, key[0], key[1])
    second = jnp.where(is_first, key[1], key[0])
    return _hash(first ^ np.array([0x9E3779B9, 0xBB67AE85], np.uint32), ~second, numbers[..., None])


def _bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    """Random unsigned integers of `width` bits."""
    bits = _hash(key[0], key[1], _indices(shape)).astype(f"uint{width}")
    return (bits << 32) | _hash(~key[1], key[0], _indices(shape)) if width == 64 else bits


FAST: Any = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), 0)),
    split=lambda key, shape: _derive_keys(key, _indices(shape)),
    fold_in=lambda key, data: _derive_keys(key, jnp.asarray(data, "uint32")),
    random_bits=_bits,
    name="mvh_counter_hash",
    tag="mvh",
)
