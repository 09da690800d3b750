"""Training on an energy with inputs, against the conditional likelihood by enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mvh
from mvh.training.batches import BatchLoader
from mvh.training.prediction import draw_tasks
from tests.energies.conditioned import INPUTS, STATES, Driven, law
from tests.training.helpers import KEY


class Sticky(mvh.Energy):
    """Two modes, x = h = 0 and x = h = 1, between which one sweep seldom crosses. The input tilts the balance."""

    def __init__(self):
        self.inputs, self.visible = {"u": mvh.Gaussian(1)}, {"x": mvh.Bernoulli(1)}
        self.hidden, self.tilt = {"h": mvh.Bernoulli(1)}, nnx.Param(jnp.zeros(()))

    def energy(self, s):
        return jnp.sum(3 * (s["x"] + s["h"] - 2 * s["x"] * s["h"]) - self.tilt[...] * s["u"] * s["x"])


@pytest.mark.parametrize("trainer", [mvh.PCD(), mvh.ParallelTempering(temperatures=2)], ids=["PCD", "tempering"])
def test_persistent_chains_give_the_likelihood_gradient_over_rows_that_the_first_batch_lacks(trainer):
    energy, n, steps = Sticky(), 100, 1500
    ones = np.ones((n, 1), "float32")
    first, later = (
        BatchLoader(energy.inputs | energy.visible, {"u": u * ones, "x": ones}, n, 0).batch(0) for u in (-1, 2)
    )

    @jax.jit
    def slopes(energy):
        def step(carry, key):
            slope, carry = jax.grad(trainer.loss, 1, has_aux=True)(key, energy, carry, later)
            return carry, slope.tilt[...]

        return jax.lax.scan(step, trainer.init(KEY, energy, first), jax.random.split(KEY, 2 * steps))[1]

    # The exact value is -u (1 - 1/2) = -1. CD gives -0.18, and chains that keep the first inputs give -2.5. Chains
    # that have only just moved account for about 0.02.
    assert np.mean(slopes(energy)[steps:]) == pytest.approx(-1, abs=0.05)


def test_multi_prediction_learns_the_mean_at_each_input():
    rng, wanted = np.random.default_rng(0), law(Driven(scale=0.5))[0].sum(2)
    x = STATES[np.concatenate([rng.choice(4, 2000, p=p) for p in wanted])]
    data = {"u": np.repeat(INPUTS, 2000, axis=0), "x": x}
    trainer = mvh.MultiPrediction(sweeps=2, entries=0)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, 500))
    energy, _ = mvh.train(
        KEY, Driven(scale=0.01), data, trainer=trainer, optimizer=optimizer, steps=500, batch_size=100
    )
    assert np.ptp(wanted, axis=0).max() > 0.25
    np.testing.assert_allclose(law(energy)[0].sum(2) @ STATES, wanted @ STATES, atol=0.06)


def test_tasks_may_hide_every_view_but_never_an_input():
    energy = Driven()
    batch = BatchLoader(energy.inputs | energy.visible, dict.fromkeys("ux", STATES), 4, 0).batch(0)
    hidden = jax.jit(lambda: draw_tasks(KEY, energy.visible, batch, 0.0, shared=True))()
    assert list(hidden) == ["x"] and hidden["x"].all()


@pytest.mark.parametrize(
    ("data", "message"), [({"x": STATES}, "'u'"), ({"x": STATES, "u": STATES * np.nan}, "input is never inferred")]
)
def test_training_needs_every_input(data, message):
    with pytest.raises(ValueError, match=message):
        mvh.train(KEY, Driven(), data, trainer=mvh.CD(), optimizer=optax.sgd(0.1), steps=1, batch_size=2)
