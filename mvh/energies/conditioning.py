"""The term by which inputs move every block of an energy, through a network."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, Energy, State, inputs_of
from mvh.energies.networks import Perceptron, Radial, Standardised
from mvh.families import Family, Gaussian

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

    With landmarks, each view also has a `Radial` layer's guess, which the features then correct.
    """

    def __init__(self, energy: Energy, network: Network | None, n_landmarks: int, *, rngs: nnx.Rngs) -> None:
        self.given, self.flat = inputs_of(energy), Standardised(inputs_of(energy))
        self.network, n_features = _built(Perceptron if network is None else network, self.given, rngs)
        views = energy.visible if n_landmarks else Blocks({})
        self.radial = nnx.Dict({name: Radial(self.flat.size, f.size, n_landmarks) for name, f in views.items()})
        n_features += sum(min(family.size, _SCORES) for family in views.values())
        spreads = {name: 0 if name in energy.visible else 2 / n_features**0.5 for name in energy.blocks}
        self.drives = nnx.Dict({n: Drive(f, n_features, spreads[n], rngs=rngs) for n, f in energy.blocks.items()})

    def __call__(self, s: State) -> tuple[State, Array]:
        """The state that the rest of the energy should see, and an energy to add."""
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
