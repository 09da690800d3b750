"""Flax networks for an energy's inputs. Each takes one example, and is started from the data."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, State
from mvh.families import Family

MOST_COMPONENTS = 256
_SAME = 1e-5
"""A squared distance, relative to the squared lengths, that rounding alone could give."""


def is_heavy_tailed(family: Family) -> bool:
    """Whether a network is better off with the logarithms of these values."""
    return family.discrete and family.n_values is None


class Standardised(nnx.Module):
    """Some blocks as one vector, shifted and scaled by fixed amounts."""

    def __init__(self, blocks: Mapping[str, Family]) -> None:
        self.blocks, self.size = Blocks(blocks), sum(family.size for family in blocks.values())
        self.offset, self.scale = nnx.Variable(jnp.zeros(self.size)), nnx.Variable(jnp.ones(self.size))

    def __call__(self, s: State) -> Array:
        parts = [(jnp.log1p(s[n]) if is_heavy_tailed(f) else s[n]).ravel() for n, f in self.blocks.items()]
        return (jnp.concatenate(parts) - self.offset[...]) / self.scale[...]


class Perceptron(nnx.Module):
    """One hidden layer, whose values are the features."""

    def __init__(self, inputs: Mapping[str, Family], *, rngs: nnx.Rngs) -> None:
        self.flat = Standardised(inputs)
        self.layer = nnx.Linear(self.flat.size, min(16 * self.flat.size, 256), rngs=rngs)

    def __call__(self, inputs: State) -> Array:
        return jax.nn.gelu(self.layer(self.flat(inputs)))


class Radial(nnx.Module):
    """Kernel ridge regression of one block on a vector, as a layer of radial units that is solved and not trained.

    At a landmark it gives what the other landmarks predict there, without the landmark's copies, its group or its
    stretch of a series. So training rows look to the rest of the energy as new rows will, and it learns the layer's
    real errors.
    """

    def __init__(self, n_inputs: int, n_outputs: int, n_landmarks: int) -> None:
        def zeros(*shape: int) -> nnx.Variable:
            return nnx.Variable(jnp.zeros(shape))

        dimensions, rank = min(n_inputs, MOST_COMPONENTS), min(n_outputs, MOST_COMPONENTS)
        self.projection, self.landmarks = zeros(n_inputs, dimensions), zeros(n_landmarks, dimensions)
        self.in_use, self.smooth = zeros(n_landmarks), zeros()
        self.weights, self.leave_out = zeros(n_landmarks, rank), zeros(n_landmarks, rank)
        self.axes = zeros(rank, n_outputs)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """The prediction less the block's mean: as principal components, in units of the first; and as values."""
        z, landmarks = _dot(x, self.projection[...]), self.landmarks[...]
        lengths = jnp.sum(z**2) + jnp.sum(landmarks**2, axis=1)
        squared = lengths - 2 * _dot(landmarks, z)
        same = squared <= _SAME * lengths
        r, hits = jnp.sqrt(jnp.where(same, 0, squared)), same * self.in_use[...]
        scores = _dot((1 + self.smooth[...] * r) * jnp.exp(-r), self.weights[...])
        scores += _dot(hits / jnp.maximum(hits.sum(), 1), self.leave_out[...])
        return scores, scores @ self.axes[...]


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision="highest")
