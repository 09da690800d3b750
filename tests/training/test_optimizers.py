"""Adam on loadings is Adam on another parametrisation of the same energy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from numpy.testing import assert_allclose

import mvh
from mvh.training.optimizers import adam_on_loadings


class Pair(mvh.Energy):
    def __init__(self, *, rngs):
        self.visible, self.hidden = {"x": mvh.Gaussian(3)}, {"h": mvh.Bernoulli(2)}
        self.x, self.h = mvh.Unary(self.visible["x"]), mvh.Unary(self.hidden["h"])
        self.link = mvh.Coupling(self.hidden["h"], self.visible["x"], rngs=rngs, scale=1.0)

    def energy(self, s):
        return self.x(s["x"]) + self.h(s["h"]) + self.link(s["h"], s["x"])


def test_the_steps_are_those_of_adam_on_the_loadings():
    energy, rate = Pair(rngs=nnx.Rngs(0)), 1e-3
    goal = np.random.default_rng(0).normal(size=(2, 3))

    def loss(weight, log_variance):
        return jnp.sum((weight * jnp.exp(log_variance) - goal) ** 2) + jnp.sum((log_variance - 1) ** 2 * weight**2)

    def weight_of(loadings, log_variance):
        return loadings / (0.99 * jnp.exp(log_variance) + 0.01)

    ours, adam, params = adam_on_loadings(energy, 0.0), optax.adam(rate), nnx.state(energy, nnx.Param)
    theirs = energy.link.weight[...], energy.x.log_variance[...]

    def step(_, carry):
        params, state, theirs, adam_state = carry
        grads = jax.grad(lambda p: loss(p["link"]["weight"][...], p["x"]["log_variance"][...]))(params)
        updates, state = ours.update(grads, state, params)
        (a, b), adam_state = adam.update(jax.grad(lambda p: loss(weight_of(*p), p[1]))(theirs), adam_state)
        params = optax.apply_updates(params, optax.tree.scale(rate, updates))
        return params, state, (theirs[0] + a, theirs[1] + 4 * b), adam_state

    params, _, theirs, _ = jax.lax.fori_loop(0, 100, step, (params, ours.init(params), theirs, adam.init(theirs)))
    assert np.abs(theirs[1]).min() > 0.1
    assert_allclose(params["x"]["log_variance"][...], theirs[1], atol=3e-3)
    assert_allclose(params["link"]["weight"][...], weight_of(*theirs), atol=5e-3)
