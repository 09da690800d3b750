import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special, stats

import mvh
from mvh import zoo
from mvh.estimators.fitting import has_cheap_likelihood, likelihood_per_entry
from mvh.estimators.train_config import default_config
from tests.energies.helpers import CASES, G
from tests.training.helpers import DataEnergy, Squares, Wings, two_views

TRAIN, TEST = two_views(240), two_views(200, seed=1)


class Direct(mvh.Energy):
    """No hidden block, a NumPy constant, and a network on one view."""

    def __init__(self, views, *, rngs):
        self.visible = views
        self.own = nnx.Dict({name: mvh.Unary(family) for name, family in views.items()})
        self.layer, self.gain = nnx.Linear(4, 4, rngs=rngs), np.full(4, 3.0)

    def energy(self, s):
        return self.own["x"](s["x"]) + self.own["y"](s["y"]) - (self.gain * jnp.tanh(self.layer(s["y"] - 0.5))) @ s["x"]


def assert_survives_saving(model, path):
    model.save(path)
    for copy in (mvh.load(path, energy=model.energy), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(TEST, "x"), model.predict(TEST, "x"))


def test_wings_trains_predicts_saves_and_enters_compare(tmp_path):
    """The best possible score is about 0.7."""
    model = mvh.EnergyModel(Wings, options={"n_hidden": 10}, random_state=0).fit(TRAIN)
    assert model.score(TEST) > 0.62
    assert abs(model.score(TEST) - model.set_params(sweeps=80).score(TEST)) < 0.01
    assert model.transform(TEST).shape == (200, 10)
    assert_survives_saving(model.set_params(sweeps=20), tmp_path / "wings.mvh")
    table = mvh.compare({"wings": model, "mean": zoo.MeanBaseline()}, TRAIN, TEST, metrics=["rmse"])
    errors = table.groupby("model")["value"].mean()
    assert errors["wings"] < 0.7 * errors["mean"]


def test_an_energy_with_a_network_a_constant_and_no_hidden_block(tmp_path):
    model = mvh.EnergyModel(Direct, trainer=mvh.PCD(), epochs=150, random_state=0).fit(TRAIN)
    assert model.score(TEST) > 0.5
    np.testing.assert_array_equal(model.energy_.gain, 3)
    assert_survives_saving(model, tmp_path / "direct.mvh")
    with pytest.raises(NotImplementedError, match="without hidden units"):
        model.transform(TEST)


def test_a_default_rbm_is_stopped_by_its_likelihood_and_nears_the_truths():
    model = zoo.RBM(2, random_state=0).fit(TRAIN["y"])
    same = 0.95**2 + 0.05**2
    truth = np.log(np.where(TEST["y"][:, ::2] == TEST["y"][:, 1::2], same, 1 - same) / 2).sum(axis=1).mean()
    assert model.score_samples(TEST["y"]).mean() == pytest.approx(truth, abs=0.06)
    assert model.history_["validation_score"][0] == pytest.approx(np.log(0.5), abs=0.02)
    assert model.history_["validation_score"].max() == pytest.approx(truth / 4, abs=0.06)


def test_the_annealed_held_out_likelihood_agrees_with_enumeration():
    energy = Wings({"x": mvh.Bernoulli(2)}, rngs=nnx.Rngs(0), n_hidden=9)
    energy.wing["x"].weight[...] *= 100
    x = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])
    exact = special.log_softmax(-stats.logistic.logsf(x @ np.asarray(energy.wing["x"].weight[...])).sum(axis=1))
    held = {"x": np.vstack([x, [[np.nan, 1]]]).astype("float32")}
    assert likelihood_per_entry(energy, held) == pytest.approx(exact.mean() / 2, abs=0.02)
    assert has_cheap_likelihood(energy, held)
    assert not has_cheap_likelihood(energy, {"x": held["x"][3:]})


@pytest.mark.parametrize(
    ("case", "views", "trainer"),
    [("bernoulli", 2, mvh.MultiPrediction), ("bernoulli", 1, mvh.ExactLikelihood), ("network", 1, mvh.PCD)],
)
def test_the_default_trainer(case, views, trainer):
    assert type(default_config(CASES[case].build(), views).trainer) is trainer


def test_a_single_view_with_many_hidden_units_is_tempered():
    energy = Wings({"x": G}, rngs=nnx.Rngs(0), n_hidden=40)
    assert type(default_config(energy, 1).trainer) is mvh.ParallelTempering


def test_terms_start_at_the_datas_marginals_and_are_centred_on_them():
    energy = mvh.EnergyModel(Wings, epochs=0, scale=False).fit(TRAIN).energy_
    own = energy.own["x"]
    np.testing.assert_allclose(own.bias[...], TRAIN["x"].mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(
        np.exp(own.log_variance[...]) + own.least_variance[...], TRAIN["x"].var(axis=0), rtol=1e-4
    )
    np.testing.assert_allclose(special.expit(energy.own["y"].bias[...]), TRAIN["y"].mean(axis=0), atol=1e-3)
    np.testing.assert_allclose(energy.wing["y"].first_offset[...], TRAIN["y"].mean(axis=0), rtol=1e-5)
    with pytest.raises(ValueError, match=r"Unary was made for values of shape \[\(2,\)\]"):
        mvh.Unary(G)(jnp.zeros(3))


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
@pytest.mark.parametrize("settings", [{"optimizer": "SGD", "learning_rate": 0.1}, {"optimizer": optax.sgd(0.1)}])
def test_the_callers_optimiser_and_epochs_are_followed_exactly(settings):
    x = TRAIN["x"][:, :2]
    model = mvh.EnergyModel(Squares, trainer=DataEnergy(), epochs=3, batch_size=999, scale=False, **settings)
    np.testing.assert_allclose(model.fit({"x": x}).energy_.mean[...], (1 - 0.9**3) * x.mean(axis=0), rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"energy": "Squares"}, "subclass of mvh.Energy, or a trained instance"),
        ({"options": {"n_hiden": 3}}, "Did you mean 'n_hidden'"),
        ({"options": [3]}, "options must map"),
        ({"options": {"n_hidden": 10**12}}, "fewer hidden units"),
        ({"optimizer": "adma"}, "Did you mean 'adam'"),
        ({"optimizer": optax.sgd(1), "learning_rate": 0.1}, "its own learning rate"),
        ({"epochs": -1}, "epochs must be"),
        ({"learning_rate": 0}, "learning_rate must be"),
        ({"sweeps": None}, "sweeps must be"),
        ({"trainer": "pcd"}, "trainer must be"),
    ],
)
def test_bad_settings(change, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        mvh.EnergyModel(**{"energy": Wings} | change).fit(TRAIN)
