"""A harmonium with the shared filters of Lee, Grosse, Ranganath and Ng (2009), for images and other views."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Energy, State
from mvh.energies.convolution import convolution, is_image
from mvh.energies.terms import Coupling, Unary
from mvh.estimators.base import Data
from mvh.estimators.energy_model import SWEEPS, Design
from mvh.estimators.image_model import ImageModel
from mvh.estimators.limits import UnsuitableDataError
from mvh.estimators.predictive_model import usual_width
from mvh.families import Bernoulli, Family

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


class ConvolutionalHarmonium(ImageModel):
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
        sweeps: int = SWEEPS,
        devices: Any = None,
        checkpoint: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())

    def _design(self, data: Data) -> Design:
        side = max((max(f.shape[:2]) for f in self.schema_.blocks.values() if is_image(f)), default=1)
        stride = self._sizes(stride=-(-side // 8))["stride"]
        width = usual_width(data)
        sizes = self._sizes(n_filters=max(width // 8, 8), filter_size=max(2 * stride, 3), n_shared=width // 2)
        return Design(sizes | {"stride": stride}, self._set_gains)
