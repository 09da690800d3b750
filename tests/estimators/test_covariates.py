import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.linear_model import LinearRegression

import mvh
from mvh import zoo


def study(n=600, seed=0):
    """Two factors, a site that is sorted and unequal, and an age. The covariates have the larger effects."""
    rng = np.random.default_rng(seed)
    factors, age = rng.normal(size=(n, 2)), rng.uniform(20, 80, n)
    site = np.repeat(["north", "south", "west"], [n // 2, n // 3, n - n // 2 - n // 3])
    design = np.c_[site == "south", site == "west", (age - 50) / 20]
    weights = {name: rng.normal(size=(5, width)) * [[1], [1], [2], [2], [1]] for name, width in (("a", 12), ("b", 8))}
    signal = {name: np.c_[factors, design] @ w for name, w in weights.items()}
    views = {name: x + 0.5 * rng.normal(size=x.shape) for name, x in signal.items()}
    return views | {"about": pd.DataFrame({"site": site, "age": age})}, factors, design, weights, signal


def half(views, which):
    return {
        name: np.asarray(x)[which::2] if name != "about" else x[which::2].reset_index(drop=True)
        for name, x in views.items()
    }


def explained(x, y):
    return LinearRegression().fit(x, y).score(x, y)


@pytest.fixture(scope="module")
def fitted():
    return zoo.MultiViewHarmonium(2, 0, hidden_family="gaussian", covariates=["site", "age"]).fit(half(study()[0], 0))


def test_answers_are_those_of_the_true_conditional_model(fitted):
    views, _, design, weights, _ = study()
    test, w = half(views, 1), np.hstack(list(weights.values()))
    covariance, mean = w[:2].T @ w[:2] + 0.25 * np.eye(20), design[1::2] @ w[2:]
    gain = np.linalg.solve(covariance[:12, :12], covariance[:12, 12:])
    expected = mean[:, 12:] + (test["a"] - mean[:, :12]) @ gain
    deviation = np.sqrt(np.diag(covariance[12:, 12:] - covariance[12:, :12] @ gain))
    found, std = map(np.asarray, fitted.predict(test, "b", return_std=True))
    assert np.sqrt(np.mean(((found - expected) / deviation) ** 2)) < 0.2  # 6 parameters a column from 300 rows: 0.14.
    np.testing.assert_allclose(std.mean(axis=0), deviation, rtol=0.15)
    truth = stats.multivariate_normal(np.zeros(20), covariance).logpdf(np.c_[test["a"], test["b"]] - mean)
    assert -0.6 < np.mean(fitted.score_samples(test) - truth) < 0.1
    draws = fitted.sample(2000, given={"a": test["a"][:2], "about": test["about"][:2]}, random_state=0)
    assert np.all(np.abs(draws["b"].mean(axis=0) - found[:2]) < 4 * std[:2] / 2000**0.5)


def test_it_is_stored_with_its_effects(fitted, tmp_path):
    test = half(study()[0], 1)
    fitted.save(tmp_path / "model.mvh")
    for copy in mvh.load(tmp_path / "model.mvh"), pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_allclose(copy.predict(test, "b"), fitted.predict(test, "b"), atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        zoo.MultiViewHarmonium(2, 1),
        zoo.RBM(8, trainer=mvh.CD(), epochs=200, learning_rate=0.02),
        zoo.RDBN((2, 1), 1, fine_tune=False),
        pytest.param(zoo.ContinuousMixture(2, n_points=16, epochs=80, learning_rate=0.04), marks=pytest.mark.slow),
    ],
    ids=lambda model: type(model).__name__,
)
def test_features_are_free_of_the_covariates_and_flags_follow_them(model):
    views, factors, design, _, signal = study()
    truth = special.expit(signal["b"])
    views["b"] = 1.0 * (np.random.default_rng(1).random(truth.shape) < truth)
    model.set_params(covariates=["about"], random_state=0).fit(half(views, 0))
    test = half(views, 1)
    features = np.asarray(model.transform(test))
    assert explained(features, factors[1::2]) > 0.75
    assert explained(features, design[1::2]) < 0.12
    assert np.sqrt(np.mean((np.asarray(model.predict_proba(test, "b")) - truth[1::2]) ** 2)) < 0.15  # The mean: 0.33.


def test_a_covariate_is_needed_and_never_predicted(fitted):
    test = half(study()[0], 1)
    with pytest.raises(ValueError, match="conditional on the view 'about'"):
        fitted.transform({"a": test["a"]})
    with pytest.raises(NotImplementedError, match="is an input"):
        fitted.predict(test, "age")
    with pytest.warns(mvh.FitWarning, match="covariate 'age' has missing values"):
        fitted.transform(test | {"about": test["about"].assign(age=np.nan)})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"covariates": ["sight"]}, "Did you mean 'site'"),
        ({"covariates": ["site"], "target": "site"}, "among the covariates"),
        ({"covariates": np.zeros((600, 1))}, "not their values"),
    ],
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        zoo.MultiViewHarmonium(**arguments).fit(study()[0])
