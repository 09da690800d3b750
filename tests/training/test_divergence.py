"""A fit refuses an infinite normaliser, and a divergence names its cause."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mvh
from mvh.training import divergence
from tests.energies.helpers import Formula
from tests.families.test_learned_options import NegativeBinomial, ProductOfT
from tests.families.test_own_families import Wait
from tests.training.helpers import KEY, DataEnergy, Wings

G, B = mvh.Gaussian(2), mvh.Bernoulli(2)
X = np.random.default_rng(0).exponential(size=(20, 2)).astype(np.float32)


@pytest.mark.parametrize(
    ("function", "view", "hidden", "message"),
    [
        (lambda p, x, h: jnp.tanh(x) @ p.w @ h, G, B, r"doesn't rise far out in the blocks \['x'\]"),
        (lambda p, x, h: x @ p.w @ h, G, B, "precision of 'x' is 0 at the initial parameters"),
        (lambda p, x, h: (x @ x + h @ h) / 2 - 1.2 * x @ h, G, G, r"every direction of the blocks \['x', 'h'\]"),
        (lambda p, x, h: -3 * x @ h, Wait(2), B, "field of 'x' is out of range.* at 3,.*Wait.field_bounds"),
        (lambda p, x, h: h @ h - 0.01 * x @ h, NegativeBinomial(2), G, "'h' can take the field of 'x' out"),
    ],
    ids=["flat", "no precision", "coupling", "field", "unbounded neighbour"],
)
def test_an_infinite_normaliser_is_refused_before_training(function, view, hidden, message):
    with pytest.raises(mvh.DivergenceError, match=f"Formula can't be trained.*{message}"):
        divergence.check_start(Formula(function, {"x": view}, {"h": hidden}), {"x": X})


def test_fit_refuses_it():
    class Flat(mvh.Energy):
        def __init__(self, views, *, rngs):
            self.visible, self.weight = views, nnx.Param(jnp.ones(2))

        def energy(self, s):
            return jnp.tanh(s["x"]) @ self.weight[...]

    with pytest.raises(mvh.DivergenceError, match="Flat can't be trained"):
        mvh.EnergyModel(Flat, trainer=mvh.ScoreMatching()).fit({"x": X})


def test_heavy_tails_raise_no_alarm():
    divergence.check_start(Formula(lambda p, x: 0.6 * jnp.log1p((x - p.a) ** 2).sum(), {"x": G}), {"x": X})
    divergence.check_start(ProductOfT({"x": G}, rngs=None), {"x": X})


@pytest.mark.parametrize("view", [G, B, mvh.Poisson(2), mvh.TruncatedGaussian(2)], ids=repr)
def test_a_plainly_normalisable_energy_is_never_evaluated(view, monkeypatch):
    monkeypatch.delattr(divergence, "_probes")
    divergence.check_start(Wings({"x": view}, rngs=nnx.Rngs(0)), {"x": X})


@pytest.mark.parametrize(
    ("function", "trainer", "message"),
    [
        (lambda p, x: x @ x + jnp.sqrt(jnp.sum((p.b - p.b) ** 2)), DataEnergy(), r"step 1\..*gradient is not.* b\."),
        (lambda p, x: x @ x + jnp.log(p.a[0] + 1), DataEnergy(), r"is nan, which comes from log of the parameter a\."),
        (lambda p, x: (1 + p.a[0]) * (x @ x - 9), mvh.ExactLikelihood(), "block 'x'. The precision of 'x' is -.*lower"),
    ],
    ids=["gradient", "energy", "precision"],
)
def test_a_divergence_names_its_cause(function, trainer, message):
    energy = Formula(function, {"x": G}, scale=0)
    with pytest.raises(mvh.DivergenceError, match=message):
        mvh.train(KEY, energy, {"x": X}, trainer=trainer, optimizer=optax.sgd(0.7), steps=9, batch_size=20)


def test_runaway_chains_are_named():
    energy = Formula(lambda p, x, h: (x @ x + h @ h) / 2 - 2 * x @ h - jnp.sum(h * x**2) * 0, {"x": G}, {"h": G})
    with pytest.raises(mvh.DivergenceError, match=r"in block '[xh]'\. Its Markov chains run away"):
        mvh.train(KEY, energy, {"x": X}, trainer=mvh.PCD(), optimizer=optax.sgd(0.01), steps=50, batch_size=20)
