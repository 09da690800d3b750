"""The loop adds an energy's penalty to any loss, and moves nothing that the energy has frozen."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import mvh
from mvh.energies.base import has_penalty, total_penalty
from mvh.inference.stacked import StackedEnergy, StackLayer
from mvh.training.freezing import feeds_stop_gradient
from tests.training.helpers import KEY, DataEnergy, Squares

VIEWS = {"x": mvh.Gaussian(2)}
DATA = {"x": np.random.default_rng(0).normal(2, 1, (20, 2))}


def trained(energy, optimizer):
    return mvh.train(KEY, energy, DATA, trainer=DataEnergy(), optimizer=optimizer, steps=100, batch_size=20)[0]


class Ridge(Squares):
    def penalty(self):
        return 1.5 * jnp.sum(self.mean[...] ** 2)


def test_a_quadratic_penalty_gives_the_ridge_estimate():
    assert_allclose(trained(Ridge(VIEWS), optax.sgd(0.1)).mean[...], DATA["x"].mean(0) / 4, rtol=1e-5)


def test_a_stack_has_the_sum_of_its_layers_penalties():
    energies = [Ridge(VIEWS), Squares(VIEWS), Ridge(VIEWS)]
    for energy in energies:
        energy.mean[...] = jnp.ones(2)
    layers = [StackLayer(energy, i, [], {"x": np.zeros(2)}, joint=False) for i, energy in enumerate(energies)]
    assert total_penalty(StackedEnergy(layers)) == 6


def test_other_uses_of_the_name_are_left_alone():
    def with_class(**attributes):
        return type("Own", (Squares,), attributes)(VIEWS)

    energies = [
        Squares(VIEWS),
        with_class(penalty=0.1),
        with_class(penalty=property(lambda self: 0.1)),
        with_class(penalty=lambda self, x: x),
        with_class(penalty=lambda self: jnp.eye(2), energy=lambda self, s: s["x"] @ self.penalty() @ s["x"]),
    ]
    for value in (0.1, nnx.Param(jnp.ones(())), nnx.Linear(1, 1, rngs=nnx.Rngs(0))):
        energies.append(Squares(VIEWS))
        energies[-1].penalty = value
    assert not any(map(has_penalty, energies))
    assert has_penalty(with_class(penalty=lambda self, strength=1.0: strength))
    assert has_penalty(with_class(penalty=jax.jit(lambda self: 1.0)))
    with pytest.raises(ValueError, match=r"Own.penalty must return a real scalar.*shape \(2,\)"):
        total_penalty(with_class(penalty=lambda self: self.mean[...]))


class Frozen(mvh.Energy):
    def __init__(self, views, *, rngs=None):
        self.visible = views
        self.whole, self.half, self.anchor, self.free = (nnx.Param(jnp.full((2, 2), 0.37)) for _ in range(4))
        self.fixed = nnx.Variable(jnp.full((2, 2), 0.37))

    def energy(self, s):
        half = jnp.where(jnp.eye(2), jax.jit(jax.lax.stop_gradient)(self.half[...]), self.half[...])
        mean = jax.lax.stop_gradient(self.whole[...]) + half + self.free[...] + self.fixed[...]
        return 0.5 * jnp.sum((s["x"] - mean.sum(0)) ** 2)

    def penalty(self):
        return jnp.sum((self.free[...] - jax.lax.stop_gradient(self.anchor[...])) ** 2)


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
def test_weight_decay_and_averaging_leave_frozen_entries_exactly_as_they_were():
    assert feeds_stop_gradient(Frozen(VIEWS)) == [True, False, True, True]
    coupled_decay = optax.chain(optax.add_decayed_weights(0.5), optax.adam(0.01))
    by_default = mvh.EnergyModel(Frozen, trainer=DataEnergy(), epochs=100).fit(DATA).energy_
    for energy in (trained(Frozen(VIEWS), coupled_decay), by_default):
        for frozen in (energy.whole[...], energy.anchor[...], energy.fixed[...], energy.half[...].diagonal()):
            assert_array_equal(frozen, np.float32(0.37))
        assert abs(energy.half[0, 1] - 0.37) > 0.01
