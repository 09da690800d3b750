"""The term that conditions every block of an energy on its inputs, through a network.

`Conditioning` computes features of the inputs with a Flax network and, optionally, a kernel ridge prediction of each
view. One `Drive` for each block turns those into a shift of the block's mean or of its bias. Every module here takes
a single example. Their fixed variables are set from the data in `initializer.py`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh import Energy, Family, Gaussian
from mvh.extend import Blocks, State, announce

Network = Callable[..., Any]
"""`network(inputs, rngs=rngs)`, with inputs name -> family, makes a Flax module from name -> array to features."""

MOST_COMPONENTS = 256
"""A kernel ridge layer keeps at most this many principal components of its inputs, and of its outputs."""
_DISTANCE_TOLERANCE = 1e-5
"""The squared distance, relative to the squared lengths, that rounding alone could put between equal points."""
_N_KERNEL_FEATURES = 32
"""How many principal components of each kernel ridge prediction are appended to the network's features."""
_GAIN_MULTIPLIER = 5.0
"""The parameter of a drive's gain is multiplied by this, so that it learns faster than the weights do."""


def is_heavy_tailed(family: Family) -> bool:
    """Whether the family is one of unbounded counts, which a network does better to see as `log(1 + x)`."""
    return family.discrete and family.n_values is None


class Standardised(nnx.Module):
    """Joins some blocks into one vector, and standardises it by a fixed offset and scale."""

    def __init__(self, blocks: Mapping[str, Family]) -> None:
        self.blocks = Blocks(blocks)
        self.size = sum(family.size for family in blocks.values())
        self.offset = nnx.Variable(jnp.zeros(self.size))
        self.scale = nnx.Variable(jnp.ones(self.size))

    def __call__(self, s: State) -> Array:
        """(size,): the standardised values of one example."""
        parts = [(jnp.log1p(s[name]) if is_heavy_tailed(f) else s[name]).ravel() for name, f in self.blocks.items()]
        return (jnp.concatenate(parts) - self.offset[...]) / self.scale[...]


class Perceptron(nnx.Module):
    """The default network: one hidden layer, whose activations are the features."""

    def __init__(self, inputs: Mapping[str, Family], *, rngs: nnx.Rngs) -> None:
        self.flat = Standardised(inputs)
        self.layer = nnx.Linear(self.flat.size, min(16 * self.flat.size, 256), rngs=rngs)

    def __call__(self, inputs: State) -> Array:
        return jax.nn.gelu(self.layer(self.flat(inputs)))


class KernelRidgeLayer(nnx.Module):
    """Kernel ridge regression of one block on a vector. Its weights are solved for in closed form, not trained.

    The landmarks are training rows. At a landmark the layer gives the held-out prediction: the one made without that
    row, its duplicates, its group or its stretch of a time series. Training rows therefore look to the rest of the
    energy as new rows will, and the energy learns the layer's true errors.

    Attributes:
        projection: (inputs, dimensions), the map to the space in which the kernel has unit length scale.
        landmarks: (landmarks, dimensions), the training rows in that space.
        in_use: (landmarks,), 1 for a real landmark and 0 for padding.
        smooth: 0 for the Matérn 1/2 kernel, `exp(-r)`, and 1 for the Matérn 3/2 kernel, `(1 + r) exp(-r)`.
        weights: (landmarks, rank), the dual coefficients.
        leave_out: (landmarks, rank), the held-out prediction at each landmark minus the fitted one.
        axes: (rank, outputs), the map from principal component scores to the block's values.
    """

    def __init__(self, n_inputs: int, n_outputs: int, n_landmarks: int) -> None:
        dimensions = min(n_inputs, MOST_COMPONENTS)
        rank = min(n_outputs, MOST_COMPONENTS)
        self.projection = nnx.Variable(jnp.zeros((n_inputs, dimensions)))
        self.landmarks = nnx.Variable(jnp.zeros((n_landmarks, dimensions)))
        self.in_use = nnx.Variable(jnp.zeros(n_landmarks))
        self.smooth = nnx.Variable(jnp.zeros(()))
        self.weights = nnx.Variable(jnp.zeros((n_landmarks, rank)))
        self.leave_out = nnx.Variable(jnp.zeros((n_landmarks, rank)))
        self.axes = nnx.Variable(jnp.zeros((rank, n_outputs)))

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Predict the block, minus its mean, from `x`, (inputs,).

        Returns:
            The prediction as principal component scores, (rank,), in units of the first one's standard deviation;
            and as values, (outputs,).
        """
        z = _precise_dot(x, self.projection[...])
        landmarks = self.landmarks[...]
        squared_lengths = jnp.sum(z**2) + jnp.sum(landmarks**2, axis=1)
        squared_distances = squared_lengths - 2 * _precise_dot(landmarks, z)
        coincides = squared_distances <= _DISTANCE_TOLERANCE * squared_lengths
        r = jnp.sqrt(jnp.where(coincides, 0, squared_distances))
        matches = coincides * self.in_use[...]
        scores = _precise_dot((1 + self.smooth[...] * r) * jnp.exp(-r), self.weights[...])
        scores += _precise_dot(matches / jnp.maximum(matches.sum(), 1), self.leave_out[...])
        return scores, scores @ self.axes[...]


class Drive(nnx.Module):
    """The effect on one block of the inputs' features, and of a kernel ridge prediction of the block.

    A Gaussian block is replaced by its standardised residual from the prediction. Any other block gets a bias.

    Args:
        family: the block's family.
        n_features: the number of features.
        weight_scale: the initial weights are uniform between minus this and this.
        rngs: the source of the initial weights.
    """

    def __init__(self, family: Family, n_features: int, weight_scale: float, *, rngs: nnx.Rngs) -> None:
        self.family = family
        self.weight = nnx.Param(weight_scale * jax.random.uniform(rngs.params(), (n_features, family.size), minval=-1))
        self.gain = nnx.Param(jnp.zeros(()))
        self.mean = nnx.Variable(jnp.zeros(family.shape))
        self.scale = nnx.Variable(jnp.ones(family.shape))

    def __call__(self, x: Array, features: Array, prediction: Array | None) -> tuple[Array, Array]:
        """Condition one example of the block.

        Args:
            x: the block's values, of the family's shape.
            features: (features,).
            prediction: (family.size,), the predicted values minus their mean; None without a kernel ridge layer.

        Returns:
            The values that the rest of the energy should see, and an energy to add.
        """
        family = self.family
        mean = self.mean[...]
        gain = 1 + _GAIN_MULTIPLIER * self.gain[...]
        shift = (features @ self.weight[...]).reshape(family.shape)
        if isinstance(family, Gaussian):
            centre = mean if prediction is None else mean + gain * prediction.reshape(family.shape)
            return (x - centre) * (1 / self.scale[...]) - shift, jnp.zeros(())
        if prediction is not None and not family.quadratic:
            shift += gain * (self._field_for(mean + prediction.reshape(family.shape)) - self._field_for(mean))
        return x, -jnp.sum(shift * x)

    def _field_for(self, target: Array) -> Array:
        """The natural parameter that gives about this mean, after a monotonic map into the support."""

        def positive(distance: Array, typical: Array) -> Array:
            """A distance from a bound, made positive by a softplus on the scale of the typical distance."""
            typical = jnp.maximum(typical, 1e-4)
            return typical * (0.02 + 0.3 * jax.nn.softplus(distance / (0.3 * typical)))

        low, high = self.family.bounds
        mean = self.mean[...]
        above_low = positive(target - low, mean - low)
        if high < jnp.inf:
            above_low *= (high - low) / (above_low + positive(high - target, high - mean))
        return self.family.match(low + above_low, jnp.ones_like(above_low)).field


class Conditioning(nnx.Module):
    """The features of an energy's inputs, and a `Drive` for each of its blocks.

    Args:
        energy: an energy whose `inputs`, `visible` and `hidden` are already set.
        network: the class of the network that computes the features; `Perceptron` if None.
        n_landmarks: if above 0, each view is also predicted by a `KernelRidgeLayer` with this many landmarks, and the
            features then correct that prediction.
        rngs: the source of the initial weights.
    """

    def __init__(self, energy: Energy, network: Network | None, n_landmarks: int, *, rngs: nnx.Rngs) -> None:
        self.given = Blocks(energy.inputs)
        self.flat = Standardised(self.given)
        self.network, n_features = _build_network(Perceptron if network is None else network, self.given, rngs)
        predicted = energy.visible if n_landmarks else {}
        self.radial = nnx.Dict(
            {name: KernelRidgeLayer(self.flat.size, family.size, n_landmarks) for name, family in predicted.items()}
        )
        n_features += sum(min(family.size, _N_KERNEL_FEATURES) for family in predicted.values())
        scales = {name: 0 if name in energy.visible else 2 / n_features**0.5 for name in energy.blocks}
        self.drives = nnx.Dict(
            {name: Drive(family, n_features, scales[name], rngs=rngs) for name, family in energy.blocks.items()}
        )

    def __call__(self, s: State) -> tuple[State, Array]:
        """The state that the rest of the energy should see, and an energy to add, for one example."""
        announce(self, *(s[name] for name in self.given))
        kernel_features, predictions = [], {}
        for name in sorted(self.radial):
            scores, predictions[name] = self.radial[name](self.flat(s))
            kernel_features.append(scores[:_N_KERNEL_FEATURES])
        network_features = self.network({name: s[name] for name in self.given}).ravel()
        features = jnp.concatenate([network_features, *kernel_features])

        state, total = {}, jnp.zeros(())
        for name, drive in self.drives.items():
            state[name], energy = drive(s[name], features, predictions.get(name))
            total += energy
        return state, total


def _build_network(network: Network, inputs: Mapping[str, Family], rngs: nnx.Rngs) -> tuple[Any, int]:
    """Build a network, check that it can be called on one example, and return it with its number of features."""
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


def _precise_dot(a: Array, b: Array) -> Array:
    """A dot product at full precision, which is not the default on accelerators."""
    return jnp.dot(a, b, precision="highest")
