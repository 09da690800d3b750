"""Small energies with inputs, and their distributions by enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import special

import mvh

INPUTS = np.float32([[1.0, -0.5], [-1.5, 1.0], [0.3, 2.0]])
STATES = np.float32(list(itertools.product((0, 1), repeat=2)))


class Driven(mvh.Energy):
    """A ReLU network of the input `u` sets the biases and the weights of an RBM over the other view."""

    def __init__(self, views=None, *, rngs=None, scale=1.0):
        views = views or {"u": mvh.Gaussian(2), "x": mvh.Bernoulli(2)}
        self.inputs, self.visible, self.hidden = {"u": views["u"]}, {"x": views["x"]}, {"h": mvh.Bernoulli(2)}
        rng = np.random.default_rng(1)
        self.first = nnx.Param(jnp.asarray(rng.normal(size=(views["u"].size, 4)).astype("float32")))
        self.second = nnx.Param(jnp.asarray(scale * rng.normal(size=(4, 8)).astype("float32")))

    def energy(self, s):
        out = jax.nn.relu(s["u"] @ self.first[...]) @ self.second[...]
        return -out[:2] @ s["x"] - out[2:4] @ s["h"] - s["x"] @ out[4:].reshape(2, 2) @ s["h"]


class Spread(mvh.Energy):
    """Gaussian `x` and `h`, where the input sets the mean of `x` and, if `varying`, the precisions too."""

    def __init__(self, views=None, *, rngs=None, varying=True):
        views = views or {"u": mvh.Gaussian(2), "x": mvh.Gaussian(2)}
        self.inputs, self.visible, self.hidden = {"u": views["u"]}, {"x": views["x"]}, {"h": mvh.Gaussian(1)}
        self.varying, self.slope = varying, nnx.Param(jnp.asarray(np.float32([[0.5, -1.0], [0.2, 0.7]])))

    def parts(self, u):
        """The mean and covariance of `x`, and its loading on `h`."""
        mean = jnp.tanh(u) @ self.slope[...]
        loading = jnp.abs(u) if self.varying else jnp.array([1.0, 0.5])
        return mean, jnp.eye(2) + jnp.outer(loading, loading), loading

    def energy(self, s):
        mean, _, loading = self.parts(s["u"])
        return 0.5 * jnp.sum((s["x"] - mean - loading * s["h"]) ** 2) + 0.5 * jnp.sum(s["h"] ** 2)


@jax.jit
def energies(energy, inputs):
    """`Driven`'s energy at each (input, x, h)."""
    over_h = jax.vmap(lambda u, x, h: energy.energy({"u": u, "x": x, "h": h}), (None, None, 0))
    return jax.vmap(jax.vmap(over_h, (None, 0, None)), (0, None, None))(inputs, STATES, STATES)


def law(energy, inputs=INPUTS):
    """The probability of each (input, x, h), and each input's log Z."""
    table = -np.asarray(energies(energy, inputs), float)
    log_z = special.logsumexp(table, axis=(1, 2))
    return np.exp(table - log_z[:, None, None]), log_z


def numbers(x):
    """Rows of two bits, as rows of `STATES`."""
    return np.asarray(x, int) @ [2, 1]
