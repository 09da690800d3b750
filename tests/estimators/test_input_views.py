"""A user's energy that conditions on one of its views, as an estimator."""

import numpy as np
import pandas as pd
import pytest

import mvh
from mvh.schema.limits import UnsuitableDataError
from tests.energies.conditioned import INPUTS, STATES, Driven, law, numbers


@pytest.fixture(scope="module")
def data():
    rng, p = np.random.default_rng(0), law(Driven())[0].sum(2)
    x = STATES[np.stack([rng.choice(4, 200, p=row) for row in p], axis=1).ravel()]
    return {"u": 5 + 10 * np.tile(INPUTS, (200, 1)), "x": x}


@pytest.fixture(scope="module")
def model(data):
    settings = {"trainer": mvh.CD(), "epochs": 50, "learning_rate": 0.03, "random_state": 0}
    return mvh.EnergyModel(Driven, options={"scale": 0.1}, **settings).fit(data)


@pytest.fixture(scope="module")
def exact(model, data):
    """The first three rows, and the fitted energy's law at their inputs."""
    rows = {name: x[:3] for name, x in data.items()}
    return rows, law(model.energy_, model._encode(rows)["u"])[0]


def test_answers_agree_with_enumeration(model, exact):
    rows, p = exact
    joint = p[np.arange(3), numbers(rows["x"])]
    assert model.inputs_ == ("u",)
    np.testing.assert_allclose(model.score_samples(rows), np.log(joint.sum(1)), atol=1e-4)
    np.testing.assert_allclose(model.score_samples({"u": rows["u"]}), 0, atol=1e-4)
    np.testing.assert_allclose(model.transform(rows), joint @ STATES / joint.sum(1, keepdims=True), atol=1e-4)
    np.testing.assert_allclose(model.predict(rows, "x"), p.sum(2) @ STATES, atol=0.05)  # Mean field is approximate.
    draws = model.sample(1000, given={"u": rows["u"]})
    np.testing.assert_allclose(draws["x"].mean(0), p.sum(2) @ STATES, atol=4.5 * 0.5 / np.sqrt(1000))
    assert (draws["u"] == rows["u"]).all()


def test_score_is_that_of_the_modelled_view(model, data):
    errors = [np.sum((data["x"] - guess) ** 2) for guess in (model.predict(data, "x"), data["x"].mean(0))]
    assert model.score(data) == pytest.approx(1 - errors[0] / errors[1], abs=1e-5) and model.score(data) > 0.1


def test_a_gap_in_an_input_takes_the_training_mean_and_survives_saving(model, data, tmp_path):
    model.save(tmp_path / "model.mvh")
    loaded, mean = mvh.load(tmp_path / "model.mvh", energy=Driven), data["u"].mean(0)
    with pytest.warns(mvh.FitWarning, match="input 'u' has gaps"):
        filled, std = loaded.impute({"u": np.array([[np.nan, 7.0]])}, return_std=True)
    np.testing.assert_allclose(filled["u"], [[mean[0], 7]], rtol=1e-5)
    np.testing.assert_allclose(std["u"], [[data["u"][:, 0].std(), 0]], rtol=1e-3)
    np.testing.assert_allclose(filled["x"], model.predict({"u": filled["u"]}, "x"), atol=1e-5)


def test_an_input_is_needed_and_never_predicted(model, data):
    with pytest.raises(NotImplementedError, match="'u' is an input"):
        model.predict(data, "u")
    for call in (model.transform, model.impute, model.score_samples, lambda _: model.sample(1)):
        with pytest.raises(UnsuitableDataError, match="conditional on the view 'u'"):
            call({"x": data["x"]})
    with pytest.raises(ValueError, match="target 'u' is an input"):
        mvh.EnergyModel(Driven, target="u").fit(data)


def test_a_view_is_an_input_as_a_whole(data):
    class First(mvh.Energy):
        def __init__(self, views, *, rngs):
            first, *rest = views.items()
            self.inputs, self.visible = dict([first]), dict(rest)

    mixed = pd.DataFrame({"size": data["u"][:, 0], "kind": np.where(data["x"][:, 0], "a", "b")})
    with pytest.raises(ValueError, match=r"all of them in self\.inputs"):
        mvh.EnergyModel(First).fit({"u": mixed})
