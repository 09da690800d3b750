"""Warnings about models and samples that should not be trusted."""

import numpy as np
import pytest

import mvh
from mvh.estimators import checks
from tests.training.helpers import DataEnergy, Squares, Wings, two_views

DATA = two_views(240)


def with_weights(weight, bias=0.0):
    """Binary views whose every unit is tied to every hidden one by this weight: two modes, all 0 and all 1."""
    halves = np.arange(40)[:, None] % 2 * np.ones(4)
    model = mvh.EnergyModel(Wings, options={"n_hidden": 10}, epochs=0, random_state=0).fit({"x": halves, "y": halves})
    for wing in model.energy_.wing.values():
        wing.weight[...] = 0 * wing.weight[...] + weight
    model.energy_.own["shared"].bias[...] += bias
    return model.set_params(inference="mean_field")  # Otherwise its ten hidden units would be enumerated.


def test_a_model_of_unrelated_views_says_so_at_the_callers_line():
    with pytest.warns(mvh.FitWarning, match="held-out rows.*no better than the mean.*paired") as caught:
        mvh.EnergyModel(Wings, options={"n_hidden": 10}, random_state=0).fit(DATA | {"y": two_views(240, 5)["y"]})
    assert [warning.filename for warning in caught] == [__file__]


def test_with_fixed_epochs_the_fit_and_the_score_say_so():
    data = {"x": DATA["x"][:, :2]}
    with pytest.warns(mvh.FitWarning, match="its own training rows.*no better than the mean"):
        model = mvh.EnergyModel(Squares, trainer=DataEnergy(), epochs=1).fit(data)
    with pytest.warns(mvh.FitWarning, match="these rows.*no better than the mean"):
        model.score(data)


class Saturated(Wings):
    def initialize(self, data):
        self.own["shared"].bias[...] += 50.0 * (np.arange(10) < 7)


def test_collapsed_units():
    model = mvh.EnergyModel(Saturated, options={"n_hidden": 10}, trainer=mvh.CD(), epochs=30, random_state=0)
    with pytest.warns(mvh.FitWarning, match="7 of the 10 hidden units in 'shared' have collapsed.*fewer"):
        model.fit(DATA)


def test_unconverged_inference_and_its_remedy():
    model, rows = with_weights(0.5).set_params(sweeps=2), {"x": np.array([[1, 1, 1, 0]])}
    with pytest.warns(mvh.FitWarning, match=r"not converged in 1 of 1 rows.*sweeps=8"):
        model.predict(rows, "y")
    model.set_params(sweeps=8).predict(rows, "y")


def test_even_one_sample_warns_of_chains_that_are_stuck():
    assert with_weights(0.3).sample(1)["x"].shape == (1, 4)
    with pytest.warns(mvh.FitWarning, match="don't mix.*correlation.*ParallelTempering"):
        with_weights(3.0).sample(1)
    with pytest.warns(mvh.FitWarning, match="don't mix.*far from the training data's mean"):
        with_weights(3.0, bias=3.0).sample(1)


def test_standard_deviations_from_stuck_chains_warn_too():
    with pytest.warns(mvh.FitWarning, match="don't mix"):
        with_weights(3.0)._moments_of(
            {"x": np.float32([[1, 0, np.nan, np.nan]]), "y": np.full((1, 4), np.nan, "float32")}, ("y",), True
        )


def test_one_slow_direction_among_many_is_noticed_and_rare_values_are_not():
    rng = np.random.default_rng(0)
    mode = 0.4 * rng.choice([-1, 1], (128, 1, 1))
    with pytest.warns(mvh.FitWarning, match="don't mix"):
        checks.check_mixing(*({"x": mode + rng.normal(size=(128, 1, 100))} for _ in range(2)), 20)
    for _ in range(100):
        checks.check_mixing(*({"x": 1.0 * (rng.random((128, 1, 3)) < 0.02)} for _ in range(2)), 20)
