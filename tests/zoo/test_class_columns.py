"""Class and yes/no columns that are not the target, beside logistic regression and the class shares."""

import itertools

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, r2_score

import mvh
from mvh import zoo
from mvh.inference import posterior

TRAIN = 350


def one_column(separation=0.7):
    rng = np.random.default_rng(0)
    kind = rng.choice(3, 900, p=[0.6, 0.3, 0.1])
    x = separation * rng.normal(size=(3, 5))[kind] + rng.normal(size=(900, 5))
    return pd.DataFrame(x), pd.DataFrame({"kind": np.array(list("ABC"))[kind]})


def several_columns():
    """1,024 joint states, which is too many to enumerate."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(900, 3))
    utilities = (z @ rng.normal(size=(3, 20)) + rng.normal(size=20) + rng.gumbel(size=(900, 20))).reshape(900, 5, 4)
    x = z @ rng.normal(size=(3, 8)) + rng.normal(size=(900, 8))
    return pd.DataFrame(x), pd.DataFrame(np.array(list("ABCD"))[utilities.argmax(axis=2)])


def dummy_columns():
    rng = np.random.default_rng(0)
    kind = rng.choice(8, 900, p=[0.35, 0.2, 0.1, 0.1, 0.1, 0.05, 0.05, 0.05])
    return pd.DataFrame(rng.normal(size=(8, 6))[kind] + rng.normal(size=(900, 6))), pd.DataFrame(np.eye(8)[kind])


def assert_as_good_as_logistic_regression(model, x, classes):
    found = model.predict_proba({"x": x[TRAIN:]}, "c")
    for name, column in classes.items():
        seen, truth = column[:TRAIN], column[TRAIN:]
        ours = log_loss(truth, found if classes.shape[1] == 1 else found[name])
        peer = log_loss(truth, LogisticRegression().fit(x[:TRAIN], seen).predict_proba(x[TRAIN:]))
        shares = log_loss(truth, [seen.value_counts(normalize=True).sort_index()] * len(truth))
        assert ours < min(peer + 0.1, shares), name


@pytest.mark.parametrize("make", [one_column, lambda: one_column(2.5), several_columns, dummy_columns])
def test_the_default_predicts_classes_from_numbers_and_numbers_from_classes(make):
    x, classes = make()
    model = zoo.MultiViewHarmonium(random_state=0).fit({"x": x[:TRAIN], "c": classes[:TRAIN]})
    assert_as_good_as_logistic_regression(model, x, classes)
    coded = pd.get_dummies(classes).to_numpy(float)
    peer = Ridge().fit(coded[:TRAIN], x[:TRAIN]).score(coded[TRAIN:], x[TRAIN:])
    assert r2_score(x[TRAIN:], model.predict({"c": classes[TRAIN:]}, "x")) > peer - 0.04


@pytest.mark.parametrize(
    "model",
    [
        zoo.Harmonium(3, hidden_family="gaussian"),
        zoo.RDBN(3, 2, fine_tune=False),
        zoo.TemporalHarmonium(3, 2, lags=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_other_models_do_too(model):
    x, classes = one_column()
    model.set_params(random_state=0).fit({"x": x[:TRAIN], "c": classes[:TRAIN]})
    assert_as_good_as_logistic_regression(model, x, classes)


def test_probabilities_samples_and_likelihoods_are_of_one_distribution():
    x, classes = one_column(1.5)
    model = zoo.MultiViewHarmonium(random_state=0).fit({"x": x[:TRAIN], "c": classes[:TRAIN]})
    rows, names = x[TRAIN : TRAIN + 4], list("ABC")
    p = model.predict_proba({"x": rows}, "c").to_numpy()
    joint = [model.score_samples({"x": rows, "c": pd.DataFrame({"kind": name}, rows.index)}) for name in names]
    assert_allclose(np.exp(np.transpose(joint) - model.score_samples({"x": rows}).to_numpy()[:, None]), p, atol=1e-3)
    draws = model.sample(2000, given={"x": rows})["c"]
    assert_allclose(np.mean(draws == np.array(names), axis=0), p, atol=4 * np.sqrt(0.25 / 2000))
    alone = model.sample(2000)
    shares = classes[:TRAIN]["kind"].value_counts(normalize=True)[names]
    assert_allclose(alone["c"]["kind"].value_counts(normalize=True)[names], shares, atol=0.08)
    assert_allclose(alone["x"].std(), x[:TRAIN].std(), rtol=0.15)


class Latent(mvh.Energy):
    """Yes/no units that meet only through strongly coupled Gaussian ones."""

    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"h": mvh.Gaussian(12, learn_variance=False)}
        self.own = mvh.Unary(views["v"])
        self.coupling = mvh.Coupling(views["v"], self.hidden["h"], rngs=rngs, scale=0.1)
        self.coupling.weight[...] += 3 * np.eye(8, 12)
        self.own.bias[...] -= 0.5 * np.sum(self.coupling.weight[...] ** 2, axis=1) + 0.5

    def energy(self, s):
        return self.own(s["v"]) + self.coupling(s["v"], s["h"]) + 0.5 * (s["h"] ** 2).sum()


def test_mean_field_on_a_users_energy_does_not_take_its_own_guess_for_evidence():
    energy = Latent({"v": mvh.Bernoulli(8)}, rngs=nnx.Rngs(0))
    states = np.array(list(itertools.product([0.0, 1.0], repeat=8)))
    weight, bias = np.asarray(energy.coupling.weight[...]), np.asarray(energy.own.bias[...])
    p = np.exp(states @ bias + 0.5 * np.sum((states @ weight) ** 2, axis=1))
    unseen, fill = {"v": np.full((1, 8), np.nan, np.float32)}, {"v": np.full(8, 0.5, np.float32)}
    found = posterior.moments(energy, unseen, fill, ("v",), sweeps=30, variance=False).means["v"][0]
    assert_allclose(found, p @ states / p.sum(), atol=0.08)  # Plain mean field gives 0.01 or 0.99.


def test_a_view_that_nothing_predicts_keeps_its_shares_and_is_named():
    (x, classes), rng = one_column(), np.random.default_rng(1)
    noise = pd.DataFrame({"kind": rng.permutation(classes["kind"])})
    views = {"x": x[:TRAIN], "y": x[:TRAIN] + rng.normal(size=(TRAIN, 5)), "c": noise[:TRAIN]}
    model = zoo.MultiViewHarmonium(random_state=0).fit(views)
    assert [note[:26] for note in model.notes_ if "no better" in note] == ["On held-out rows, view 'c'"]
    shares = noise[:TRAIN]["kind"].value_counts(normalize=True).sort_index()
    assert np.abs(model.predict_proba({"x": x[TRAIN:]}, "c") - shares).to_numpy().mean() < 0.04


class Biased(zoo.MultiViewHarmonium.Energy):
    """A good model of the numbers, which is sure that every row has the rarest class."""

    def initialize(self, data):
        super().initialize(data)
        self.factors.loadings["c"].bias[...] += np.array([0, 0, 6], np.float32)


def test_a_good_view_does_not_hide_a_ruined_one():
    (x, _), rng = one_column(), np.random.default_rng(1)
    views = {name: x + 0.1 * rng.normal(size=x.shape) for name in "abdefgh"}
    views["c"] = pd.DataFrame({"kind": rng.choice(list("ABC"), 900, p=[0.4, 0.35, 0.25])})
    model = mvh.EnergyModel(Biased, options={"n_shared": 5, "n_private": 0}, trainer=mvh.CD(), epochs=0.1)
    with pytest.warns(mvh.FitWarning, match="view 'c' is predicted worse") as caught:
        model.set_params(learning_rate=1e-6, random_state=0).fit(views)
    assert len(caught) == 1 and model.score(views) > 0.5
