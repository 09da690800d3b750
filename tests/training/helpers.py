"""Small energies and data for the tests of training."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import mvh
from mvh.training.batches import BatchLoader

KEY = jax.random.key(0)


class Wings(mvh.Energy):
    """Every view is coupled to one hidden block."""

    def __init__(self, views, *, rngs, n_hidden=8):
        self.visible = views
        self.hidden = {"shared": mvh.Bernoulli(n_hidden)}
        self.own = nnx.Dict({name: mvh.Unary(f) for name, f in self.blocks.items()})
        self.wing = nnx.Dict({name: mvh.Coupling(f, self.hidden["shared"], rngs=rngs) for name, f in views.items()})

    def energy(self, s):
        own = sum(self.own[name](s[name]) for name in self.blocks)
        return own + sum(self.wing[name](s[name], s["shared"]) for name in self.visible)


class Squares(mvh.Energy):
    """Independent Gaussian columns: the cheapest thing to compile."""

    def __init__(self, views, *, rngs=None):
        self.visible = views
        self.mean = nnx.Param(jnp.zeros(2))

    def energy(self, s):
        return 0.5 * jnp.sum((s["x"] - self.mean[...]) ** 2)


class DataEnergy:
    """A user's trainer: the data's mean energy, which is exact for `Squares`. It carries a random key."""

    def __init__(self, noise=0.0):
        self.noise = noise

    def init(self, key, energy, batch):
        return key

    def loss(self, key, energy, carry, batch):
        carry, key = jax.random.split(carry) if self.noise else (carry, key)
        x = batch.values["x"] + (self.noise * jax.random.normal(key, (2,)) if self.noise else 0)
        return jax.vmap(energy.energy)({"x": x}).mean(), carry


def one_batch(energy, data, **options):
    """All the rows as a batch, shuffled."""
    return BatchLoader(energy.visible, data, len(next(iter(data.values()))), 0, **options).batch(0)


def two_views(n, seed=0):
    """A real view and a binary one that show the same two coin flips."""
    rng = np.random.default_rng(seed)
    flips = np.repeat(rng.random((n, 2)) < 0.5, 2, axis=1)
    return {"x": 10 + 3 * flips + rng.normal(size=(n, 4)), "y": (flips ^ (rng.random((n, 4)) < 0.05)).astype(int)}
