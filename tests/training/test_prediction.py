import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats

import mvh
from mvh.families import Natural
from mvh.training.prediction import draw_tasks, prediction_loss
from tests.energies.helpers import B, Formula, G, half
from tests.training.helpers import KEY, Wings, one_batch


def test_tasks_hide_whole_views_but_never_all_and_always_the_target():
    blocks = dict.fromkeys("abcd", B)
    energy, data = Formula(None, blocks), dict.fromkeys(blocks, np.zeros((500, 2), "float32"))
    batch = one_batch(energy, data, views=(("a", "b"), ("c",), ("d",)), target=("c",))
    draw = jax.jit(lambda entries: draw_tasks(KEY, blocks, batch, entries, shared=False))
    hidden = jax.device_get(draw(0.0))
    assert hidden["c"].all()
    assert (hidden["a"] == hidden["b"]).all() and (hidden["a"][:, 0] == hidden["a"][:, 1]).all()
    assert hidden["a"].any() and hidden["d"].any() and not (hidden["a"] & hidden["d"]).any()
    assert np.mean(list(jax.device_get(draw(1.0)).values())) == pytest.approx(0.35, abs=0.04)


def test_only_hidden_entries_whose_truth_is_known_are_scored():
    batch = one_batch(Formula(None, {"x": B}), {"x": np.float32([[1, 0], [np.nan, 1], [0, 1]])})
    loss = prediction_loss({"x": B}, {"x": Natural(np.ones((3, 2)))}, batch, {"x": np.array([True, False])})
    assert loss == pytest.approx(-stats.logistic.logcdf([1, -1]).mean(), rel=1e-5)


def test_training_finds_the_regression_of_each_view_on_the_other_despite_missing_values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))
    y = 0.5 * x + np.sqrt(0.75) * rng.normal(size=x.shape)
    y[rng.random(y.shape) < 0.3] = np.nan

    def function(p, x, y, h):
        return half(h) + jax.numpy.exp(p.t[0, 0]) @ (x - p.a * h) ** 2 + jax.numpy.exp(p.t[0, 1]) @ (y - p.b * h) ** 2

    energy, optimizer = Formula(function, {"x": G, "y": G}, {"h": G}), optax.adam(optax.linear_schedule(0.05, 0, 600))
    options = {"trainer": mvh.MultiPrediction(), "optimizer": optimizer, "steps": 600, "batch_size": 50}
    energy, _ = mvh.train(KEY, energy, {"x": x, "y": y}, **options)
    a, b, noise = np.asarray(energy.a[...]), np.asarray(energy.b[...]), 0.5 * np.exp(-np.asarray(energy.t[...])[0])
    np.testing.assert_allclose([a * b / (a**2 + noise[0]), a * b / (b**2 + noise[1])], 0.5, atol=0.08)
    np.testing.assert_allclose([a**2 + noise[0], b**2 + noise[1]], 1, atol=0.15)


def test_refusals():
    data = {"x": np.zeros((4, 2), "float32")}

    class Crowded(mvh.Energy):
        def __init__(self):
            self.visible = {"x": mvh.Poisson(2)}

        def energy(self, s):
            return s["x"].sum() ** 2

    counts, wings = Crowded(), Wings({"x": G}, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"no closed form.*mvh\.PCD"):
        mvh.MultiPrediction().init(KEY, counts, one_batch(counts, data))
    with pytest.raises(ValueError, match="entries must be from 0 to 1"):
        mvh.MultiPrediction(entries=2).init(KEY, wings, one_batch(wings, data))
