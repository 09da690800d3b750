"""Images under `nnx.Conv`: a layer that is fast to differentiate twice, as the training of an energy does."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.families.base import Family


def is_image(family: Family) -> bool:
    """Whether a block's units are laid out as (height, width) or (height, width, channels)."""
    return len(family.unit_shape) in (2, 3)


def convolution(image: Family, filters: int, size: int, stride: int, *, rngs: nnx.Rngs) -> nnx.Conv:
    """A layer with no bias, for the image as (height, width, channels). Its maps are 1 / `stride` as high and wide."""
    channels = image.size // (image.shape[0] * image.shape[1])
    return nnx.Conv(
        channels,
        filters,
        (size, size),
        stride,
        use_bias=False,
        kernel_init=nnx.initializers.variance_scaling(0.1, "fan_in", "normal"),
        conv_general_dilated=by_patches,
        rngs=rngs,
    )


def by_patches(images: Array, kernel: Array, strides: Sequence[int], padding: str, *_: Any, **__: Any) -> Array:
    """A plain 2-D convolution, channels last, as one matrix product.

    On a CPU the derivatives of XLA's own are about ten times slower. Tiles of one stride become channels first, so that
    a patch is a few slices.
    """
    sizes, window = images.shape[1:3], kernel.shape[:2]
    spans = [-(-k // s) for k, s in zip(window, strides, strict=True)]
    pads = jax.lax.padtype_to_pads(sizes, window, strides, padding)
    counts = [(n + sum(pad) - k) // s + 1 for n, pad, k, s in zip(sizes, pads, window, strides, strict=True)]
    tiles = _tiled(images, [low for low, _ in pads], [n + k - 1 for n, k in zip(counts, spans, strict=True)], strides)
    weights = _tiled(jnp.moveaxis(kernel, -1, 0), (0, 0), spans, strides)
    patches = [tiles[:, i : i + counts[0], j : j + counts[1]] for i in range(spans[0]) for j in range(spans[1])]
    return jnp.concatenate(patches, axis=-1) @ weights.reshape(len(weights), -1).T


def _tiled(x: Array, margins: Sequence[int], counts: Sequence[int], strides: Sequence[int]) -> Array:
    """(batch, *counts, values in a tile), with zeros in the top and left margins and beyond the images."""
    edges = [
        (low, n * s - low - size, 0) for low, n, s, size in zip(margins, counts, strides, x.shape[1:3], strict=True)
    ]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = x.reshape(len(x), counts[0], strides[0], counts[1], -1)
    return x.swapaxes(2, 3).reshape(len(x), *counts, -1)
