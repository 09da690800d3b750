"""Boosted trees and logistic regression, against scikit-learn's own, and on missing values and groups."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import mvh
from mvh import zoo
from mvh.evaluation.default_baselines import suitable_baselines
from tests.zoo.baselines.helpers import rmse, rows


def table(n, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    kind = np.array(["low", "middle", "high"], object)[np.digitize(z + 0.3 * rng.normal(size=n), [-0.5, 0.8])]
    noise = 0.2 * rng.normal(size=(3, n))
    return pd.DataFrame({"x": z + noise[0], "y": z + noise[1], "square": z**2 + noise[2], "kind": kind})


def test_trees_are_those_of_scikit_learn():
    train, test = (table(300, seed).iloc[:, :3].to_numpy(np.float32, copy=True) for seed in (0, 1))
    train[::5, 0] = test[::5, 0] = np.nan
    model = zoo.BoostedTreesBaseline(scale=False, random_state=0).fit({"a": train[:, :2], "b": train[:, 2:]})
    peer = HistGradientBoostingRegressor(max_depth=4, learning_rate=0.05).fit(train[:, :2], train[:, 2])
    np.testing.assert_allclose(model.predict({"a": test[:, :2]}, "b")[:, 0], peer.predict(test[:, :2]), atol=1e-4)


@pytest.mark.parametrize("cls", [zoo.BoostedTreesBaseline, zoo.LogisticBaseline])
def test_a_used_model_pickles_without_scikit_learns_models(cls):
    train = table(100)
    model = cls(target="kind", random_state=0).fit(train[["x", "y"]], train["kind"])
    probabilities = model.predict_proba(train[["x", "y"]])
    stored = pickle.dumps(model)
    assert b"sklearn" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).predict_proba(train[["x", "y"]]), probabilities)


def test_logistic_regression_is_near_the_best_penalty():
    train, test = table(300), table(1000, 1)
    x, new = (part[["x", "y"]].to_numpy() for part in (train, test))
    model = zoo.LogisticBaseline(target="kind", random_state=0).fit(x, train["kind"].to_numpy())
    peers = [LogisticRegression().fit(x, train["kind"], np.full(300, weight)) for weight in (0.01, 0.1, 1, 10, 100)]
    best = min(log_loss(test["kind"], peer.predict_proba(new)) for peer in peers)
    assert log_loss(test["kind"], model.predict_proba(new)) < best + 0.02


@pytest.mark.parametrize("cls", [zoo.BoostedTreesBaseline, zoo.LogisticBaseline])
def test_scattered_cells_are_imputed_after_complete_training_rows(cls, tmp_path):
    truth = table(200, 1)
    holes = truth.assign(x=np.nan, kind=None)
    model = cls(random_state=0).fit({"t": table(200)})
    filled = model.impute({"t": holes})["t"]
    assert rmse(filled["x"], truth["x"]) < 0.45
    assert np.mean(filled["kind"] == truth["kind"]) > 0.7
    model.save(tmp_path / "model.mvh")
    for copy in (mvh.load(tmp_path / "model.mvh"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.impute({"t": holes[:3]})["t"], filled[:3])


def test_repeated_rows_flatter_neither_the_deviations_nor_the_penalty():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 5)
    x = rng.normal(size=(40, 20))[groups] + 0.01 * rng.normal(size=(200, 20))
    views = {"x": x, "y": rng.normal(size=(40, 1))[groups], "flag": (rng.random((40, 1)) < 0.5)[groups]}
    new = {"x": rng.normal(size=(50, 20))}
    assert zoo.BoostedTreesBaseline().fit(views, groups=groups).predict(new, "y", return_std=True)[1].min() > 0.8
    assert np.std(zoo.LogisticBaseline().fit(views, groups=groups).predict_proba(new, "flag")) < 0.2


@pytest.mark.parametrize("cls", [zoo.BoostedTreesBaseline, zoo.LogisticBaseline])
@pytest.mark.parametrize("n", [2, 7])
def test_tiny_tables_with_a_class_of_one_row_work(cls, n):
    views = {"x": np.arange(n)[:, None] + 0.5, "kind": np.array(["rare"] + ["usual"] * (n - 1), object)}
    probabilities = cls(random_state=0).fit(views).predict_proba(rows(views, [0, 1]), "kind")
    assert probabilities.min() > 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)


def test_a_covariate_is_a_predictor_that_must_be_given():
    rng = np.random.default_rng(0)
    site = rng.integers(2, size=100)
    views = {"a": rng.normal(size=(100, 2)), "b": 5.0 * site + rng.normal(size=100), "site": np.array(["p", "q"])[site]}
    model = zoo.RidgeBaseline(covariates=["site"]).fit(views)
    assert model.inputs_ == ("site",)
    assert rmse(model.predict(views, "b"), 5.0 * site) < 0.4
    with pytest.raises(ValueError, match="conditional on the view 'site'"):
        model.predict({"a": views["a"]}, "b")


def test_they_are_defaults_where_they_apply_and_are_quick():
    names = ["BoostedTreesBaseline", "LogisticBaseline", "MeanBaseline"]
    wide = mvh.Views(dict(zip("ab", np.random.default_rng(0).normal(size=(2, 500, 200)), strict=True)))
    assert suitable_baselines(names, zoo.RidgeBaseline(), mvh.Views({"t": table(50)})) == names
    assert suitable_baselines(names, zoo.RidgeBaseline(), wide) == ["MeanBaseline"]
