"""Flax networks for an energy's inputs. Each takes one example, and is started from the data.

The term by which inputs move every block of an energy, through a network.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, Energy, State, inputs_of
from mvh.energies.terms import announce
from mvh.families import Family, Gaussian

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


class KernelRidgeLayer(nnx.Module):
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


Network = Callable[..., Any]
"""`network(inputs, rngs=rngs)`, with inputs name -> family, makes a Flax module from name -> array to features."""

_SCORES = 32
"""So many components of each radial layer's prediction join the network's features."""
_GAIN_PACE = 5.0


class Drive(nnx.Module):
    """How features, and a guess of its values, move one block."""

    def __init__(self, family: Family, n_features: int, spread: float, *, rngs: nnx.Rngs) -> None:
        self.family = family
        self.weight = nnx.Param(spread * jax.random.uniform(rngs.params(), (n_features, family.size), minval=-1))
        self.gain = nnx.Param(jnp.zeros(()))
        self.mean, self.scale = nnx.Variable(jnp.zeros(family.shape)), nnx.Variable(jnp.ones(family.shape))

    def __call__(self, x: Array, features: Array, guess: Array | None) -> tuple[Array, Array]:
        """The values that the rest of the energy should see, and an energy to add.

        A Gaussian block becomes the inputs' error about it, in units of the usual error. Others get a field.
        """
        family, mean, gain = self.family, self.mean[...], 1 + _GAIN_PACE * self.gain[...]
        push = (features @ self.weight[...]).reshape(family.shape)
        if isinstance(family, Gaussian):
            centre = mean if guess is None else mean + gain * guess.reshape(family.shape)
            return (x - centre) * (1 / self.scale[...]) - push, jnp.zeros(())
        if guess is not None and not family.quadratic:
            push += gain * (self._field(mean + guess.reshape(family.shape)) - self._field(mean))
        return x, -jnp.sum(push * x)

    def _field(self, guess: Array) -> Array:
        """The field that gives about this mean. A guess beyond the support is brought inside, and keeps its rank."""

        def room(distance: Array, usual: Array) -> Array:
            usual = jnp.maximum(usual, 1e-4)
            return usual * (0.02 + 0.3 * jax.nn.softplus(distance / (0.3 * usual)))

        (low, high), mean = self.family.bounds, self.mean[...]
        above = room(guess - low, mean - low)
        if high < jnp.inf:
            above *= (high - low) / (above + room(high - guess, high - mean))
        return self.family.match(low + above, jnp.ones_like(above)).field


class Conditioning(nnx.Module):
    """Features of an energy's inputs, and a `Drive` for each of its blocks.

    With landmarks, each view also has a `KernelRidgeLayer` layer's guess, which the features then correct.
    """

    def __init__(self, energy: Energy, network: Network | None, n_landmarks: int, *, rngs: nnx.Rngs) -> None:
        self.given, self.flat = inputs_of(energy), Standardised(inputs_of(energy))
        self.network, n_features = _built(Perceptron if network is None else network, self.given, rngs)
        views = energy.visible if n_landmarks else Blocks({})
        self.radial = nnx.Dict(
            {name: KernelRidgeLayer(self.flat.size, f.size, n_landmarks) for name, f in views.items()}
        )
        n_features += sum(min(family.size, _SCORES) for family in views.values())
        spreads = {name: 0 if name in energy.visible else 2 / n_features**0.5 for name in energy.blocks}
        self.drives = nnx.Dict({n: Drive(f, n_features, spreads[n], rngs=rngs) for n, f in energy.blocks.items()})

    def __call__(self, s: State) -> tuple[State, Array]:
        """The state that the rest of the energy should see, and an energy to add."""
        announce(self, *(s[name] for name in self.given))
        guesses = {name: self.radial[name](self.flat(s)) for name in sorted(self.radial)}
        own = self.network({name: s[name] for name in self.given}).ravel()
        features = jnp.concatenate([own, *(scores[:_SCORES] for scores, _ in guesses.values())])
        found = {n: drive(s[n], features, guesses[n][1] if n in guesses else None) for n, drive in self.drives.items()}
        return {name: x for name, (x, _) in found.items()}, sum((e for _, e in found.values()), jnp.zeros(()))


def _built(network: Network, inputs: Mapping[str, Family], rngs: nnx.Rngs) -> tuple[Any, int]:
    """The module, and its number of features."""
    usage = (
        "network must be a Flax class, not an instance. It is built as network(inputs, rngs=rngs), with inputs name ->"
        " family, and called on one example, name -> array, to give one array of features"
    )
    if isinstance(network, nnx.Module) or not callable(network):
        raise ValueError(f"{usage}; got {type(network).__name__}.")
    try:
        module = network(inputs, rngs=rngs)
        example = {name: jax.ShapeDtypeStruct(family.shape, jnp.result_type(float)) for name, family in inputs.items()}
        features = nnx.eval_shape(lambda module, x: module(x), module, example)
    except (TypeError, KeyError) as error:
        raise ValueError(f"{usage}. With the inputs {dict(inputs)} it gave {error!r}.") from error
    if not isinstance(module, nnx.Module) or not getattr(features, "size", 0):
        raise ValueError(f"{usage}; it built a {type(module).__name__}, which gave {features!r}.")
    return module, features.size
