"""What all the baselines promise, on untidy data of mixed families."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone

import mvh
from mvh import zoo
from tests.zoo.baselines.helpers import linear_views, rmse, rows, with_missing

UNINFORMED = [zoo.MeanBaseline(), zoo.RandomBaseline()]
MODELS = [
    *UNINFORMED,
    zoo.RidgeBaseline(),
    zoo.NeighborsBaseline(),
    zoo.KernelRidgeBaseline(),
    zoo.CCA(),
    zoo.LinearGaussian(),
    zoo.GroupNMF(),
    zoo.SharedGPLVM(steps=40),
]


@pytest.fixture(scope="module")
def data():
    views, z = linear_views(160)
    views = {"a": np.c_[views["a"] + 20, np.full(160, 3.0)], "b": 100 * (views["b"] + 20)}
    truth = views | {"tags": 1.0 * (z[:, :2] > 0.5), "kind": np.where(z[:, 0] > 0, "up", "down").astype(object)}
    untidy = truth | with_missing({name: truth[name] for name in ("a", "b", "tags")}, 0.1)
    untidy["b"][::7] = np.nan
    untidy["kind"] = np.where(np.arange(160) % 3 == 0, None, truth["kind"])
    return rows(untidy, slice(120)), rows(untidy, slice(120, None)), rows(truth, slice(120, None))


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: type(model).__name__)
def model(request, data):
    return clone(request.param).set_params(random_state=0).fit(data[0])


def test_informed_models_beat_the_mean(model, data):
    train, test, truth = data
    error = rmse(model.predict({"a": test["a"]}, "b"), truth["b"]) / rmse(np.nanmean(train["b"], axis=0), truth["b"])
    assert error > 0.999 if type(model) in map(type, UNINFORMED) else error < 0.85


@pytest.mark.filterwarnings("ignore:.*far outside the range")  # Such rows are the hard case.
def test_probabilities_are_valid(model, data):
    given = {"a": data[2]["a"] * 3}
    tags, kinds = model.predict_proba(given, "tags"), model.predict_proba(given, "kind")
    assert min(tags.min(), kinds.min()) >= 0
    assert tags.max() <= 1
    np.testing.assert_allclose(kinds.sum(axis=1), 1, atol=1e-6)


def test_a_row_does_not_depend_on_its_batch(model, data):
    test = {name: data[1][name] for name in ("a", "b")}
    together = model.impute(test)
    for i in (0, 6, 13):
        alone = model.impute(rows(test, [i]))
        for name in ("a", "b", "tags"):
            np.testing.assert_allclose(alone[name][0], together[name][i], rtol=1e-4, atol=1e-4)


def test_a_row_with_nothing_observed_gets_typical_values(model, data):
    guess = model.predict({"a": np.full((1, 7), np.nan)}, "b")[0]
    assert np.all((np.nanmin(data[0]["b"], axis=0) <= guess) & (guess <= np.nanmax(data[0]["b"], axis=0)))


def test_deviations_are_of_the_size_of_the_errors(model, data):
    if isinstance(model, zoo.GroupNMF):
        with pytest.raises(NotImplementedError):
            model.predict({"a": data[2]["a"]}, "b", return_std=True)
        return
    mean, std = model.predict({"a": data[2]["a"]}, "b", return_std=True)
    assert 0.5 < rmse((mean - data[2]["b"]) / std, 0) < 2.5


def test_saved_and_pickled_models_answer_alike(model, data, tmp_path):
    given = {"a": data[1]["a"]}
    expected = model.predict(given, "b")
    model.save(tmp_path / "model.mvh")
    for copy in (mvh.load(tmp_path / "model.mvh"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.predict(given, "b"), expected, rtol=1e-6)


@pytest.mark.parametrize("blank", MODELS[:-1], ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("n", [2, 4, 12])
def test_tiny_tables_with_numbered_views_work(blank, n):
    rng = np.random.default_rng(n)
    views = {0: rng.random((n, 1)), 1: rng.random((n, 30))}
    filled = clone(blank).fit(views).impute(with_missing(views, 0.4))
    assert all(np.isfinite(values).all() for values in filled.values())


@pytest.mark.parametrize("blank", MODELS[2:-1], ids=lambda model: type(model).__name__)
def test_views_that_never_meet_in_training_work(blank):
    views = {name: values + 20 for name, values in linear_views(60)[0].items()}
    apart = {name: values.copy() for name, values in views.items()}
    apart["a"][:30], apart["b"][30:] = np.nan, np.nan
    guess = clone(blank).set_params(random_state=0).fit(apart).predict({"a": views["a"]}, "b")
    assert rmse(guess, views["b"]) < 1.5 * rmse(views["b"].mean(axis=0), views["b"])
