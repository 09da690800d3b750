"""A harmonium with the shared filters of Lee, Grosse, Ranganath and Ng (2009), for images and other views."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from sklearn.utils import Tags

from mvh import Bernoulli, Coupling, Energy, EnergyModel, Family, Unary, conditional
from mvh.extend import Encoded, Initializer, ModelSpec, Schema, State, TrainConfig, UnsuitableDataError
from mvh.zoo._defaults import by_prediction, sizes_of, usual_width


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


class PixelGains(Initializer):
    """Undoes the standardisation of each pixel, since one filter serves every position of a channel.

    A pixel that is constant or never observed is always treated as missing. Its gain is 0, which uncouples it.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def __call__(self, energy: Any, data: Encoded) -> None:
        for view in self.schema.views.values():
            for name in view.blocks.keys() & set(energy.gain):
                family = view.blocks[name]
                spread = (view.scale * view.modelled)[view.positions[name]].reshape(family.unit_shape)
                usual = np.sqrt(np.sum(spread**2, axis=(0, 1)) / np.maximum(np.count_nonzero(spread, axis=(0, 1)), 1))
                energy.gain[name][...] = family.per_element(jnp.asarray(spread / np.where(usual > 0, usual, 1), float))


REGIONS = 4
"""Flat views see the maps averaged down to at most this height and width."""


class ConvolutionalEnergy(Energy):
    """`U(c) + U(h) + sum over views of [U(v) - v'Wc]`, less `h . conv(v)` for images and `v'P pool(h)` for the others.

    Images of one size share the binary feature maps h, with one bias for each map. The binary units c see every view.
    """

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        n_filters: int = 8,
        filter_size: int = 4,
        stride: int = 2,
        n_shared: int = 16,
    ) -> None:
        images = {name: family for name, family in views.items() if is_image(family)}
        if not images:
            shapes = {name: family.unit_shape for name, family in views.items()}
            raise UnsuitableDataError(
                "ConvolutionalHarmonium needs an image: a view of shape (rows, height, width) or (rows, height, width,"
                f" channels), all of one family. One row's blocks have the shapes {shapes}. Reshape a view, or use RBM."
            )
        self.maps = tuple((name, "hidden_{}x{}".format(*family.shape)) for name, family in images.items())
        grids = {maps: [-(-n // stride) for n in images[name].shape[:2]] for name, maps in self.maps}
        self.visible = views
        self.hidden = {"shared": Bernoulli(n_shared), **{m: Bernoulli((*grid, n_filters)) for m, grid in grids.items()}}
        self.own = nnx.Dict({name: Unary(self.blocks[name]) for name in (*views, "shared")})
        self.wing = nnx.Dict({name: Coupling(f, self.hidden["shared"], rngs=rngs) for name, f in views.items()})
        self.conv = nnx.Dict({n: convolution(f, n_filters, filter_size, stride, rngs=rngs) for n, f in images.items()})
        self.gain = nnx.Dict({name: nnx.Variable(jnp.ones(family.shape)) for name, family in images.items()})
        self.bias = nnx.Dict({maps: nnx.Param(jnp.zeros(n_filters)) for maps in grids})
        self.pools = tuple((m, (*(min(n, REGIONS) for n in grid), n_filters)) for m, grid in grids.items())
        pooled = Bernoulli(sum(math.prod(shape) for _, shape in self.pools))
        self.flat = nnx.Dict({name: Coupling(f, pooled, rngs=rngs) for name, f in views.items() if name not in images})

    def energy(self, s: State) -> Array:
        total: Array | int = sum(term(s[name]) for name, term in self.own.items())
        total += sum(term(s[name], s["shared"]) for name, term in self.wing.items())
        total -= sum(jnp.sum(s[maps] * bias[...]) for maps, bias in self.bias.items())
        for name, maps in self.maps:
            image = (s[name] - self.wing[name].first_offset[...]) * self.gain[name][...]
            total -= jnp.sum(self.conv[name](image.reshape(*image.shape[:2], -1)) * (s[maps] - 0.5))
        pooled = jnp.concatenate([jax.image.resize(s[m] - 0.5, shape, "linear").ravel() for m, shape in self.pools])
        return jnp.asarray(total + sum(term(s[name], pooled) for name, term in self.flat.items()))

    def constrain(self) -> None:
        for name, gain in self.gain.items():
            self.wing[name].weight[...] *= gain[...].reshape(-1, 1) > 0


class ConvolutionalHarmonium(EnergyModel):
    """Feature maps over the views that are images, (rows, height, width) or (rows, height, width, channels).

    Args:
        n_filters: the number of feature maps.
        filter_size: the height and width of a filter, in pixels. By default, twice the stride and at least 3.
        stride: the pixels from one unit of a map to the next. By default, enough for maps of about 8 x 8.
        n_shared: the number of units that see the whole of every view.

    The other arguments are those of `mvh.EnergyModel`.
    """

    Energy = ConvolutionalEnergy

    def __init__(
        self,
        n_filters: int | None = None,
        filter_size: int | None = None,
        stride: int | None = None,
        n_shared: int | None = None,
        *,
        trainer: Any = None,
        epochs: float | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        optimizer: Any = None,
        inference: str | None = None,
        sampler: Mapping[str, Any] | None = None,
        sweeps: int = 20,
        warm_start: bool = False,
        callback: Callable[..., Any] | None = None,
        devices: Any = None,
        checkpoint: Any = None,
        covariates: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())

    def _specify(self, data: Encoded) -> ModelSpec:
        side = max((max(f.shape[:2]) for f in self.schema_.blocks.values() if is_image(f)), default=1)
        stride = sizes_of(self, stride=-(-side // 8))["stride"]
        width = usual_width(data.n_rows)
        sizes = sizes_of(self, n_filters=max(width // 8, 8), filter_size=max(2 * stride, 3), n_shared=width // 2)
        return ModelSpec(sizes | {"stride": stride}, PixelGains(self.schema_))

    def _train_config(self, default: TrainConfig, energy: Any) -> TrainConfig:
        # A step in a filter acts at every position at once.
        return dataclasses.replace(by_prediction(self, default), rate=default.rate / 3)

    def _energy_log_likelihood(self, data: dict[str, Any]) -> np.ndarray:
        """Uncoupled pixels are filled and their density is taken off. Left missing, they would need annealing."""
        energy: Any = self.energy_
        filled = dict(data)
        extra = 0.0
        for name, gain in energy.gain.items():
            uncoupled = np.asarray(gain[...]) == 0
            if uncoupled.any() and energy.visible[name].quadratic:
                origin = {block: np.zeros((1, *f.shape)) for block, f in (energy.inputs | energy.blocks).items()}
                log_density = np.asarray(conditional(energy, name, origin).log_prob(jnp.asarray(origin[name])))[0]
                extra += log_density[uncoupled].sum()
                filled[name] = np.where(uncoupled, np.float32(0), data[name])
        return super()._energy_log_likelihood(filled) - extra

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
