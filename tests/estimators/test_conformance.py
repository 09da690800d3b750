"""Every registered model, at a tiny size, through the guarantees of the interface."""

import contextlib
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import mvh
from mvh.estimators.registry import model_class, model_names
from tests.estimators.helpers import make_frames

EVERYTHING = ("std", "transform", "sample", "score_samples")


class Case(NamedTuple):
    arguments: dict
    answers: tuple[str, ...]
    """The optional calls that the model answers. It must refuse the others."""
    least_score: float = 0.5
    offset: float = 1e9
    """What is added to one column. It changes the problem only for a model that doesn't centre its data."""


BRIEFLY = {"trainer": mvh.MultiPrediction(sweeps=4), "epochs": 150, "learning_rate": 0.03}
MODELS = {
    "multi-view-harmonium": Case({"n_shared": 2, "n_private": 1}, EVERYTHING),
    "multi-wing-harmonium": Case({"n_hidden": 2}, EVERYTHING),
    "harmonium": Case({"n_hidden": 2}, EVERYTHING),
    "rbm": Case({"n_hidden": 4, **BRIEFLY}, EVERYTHING, 0.2),
    "rdbn": Case({"n_shared": (2, 2), "n_private": 2, "fine_tune": False}, ("std", "transform", "sample")),
    "deep-multi-wing-harmonium": Case({"n_hidden": (3, 2), "fine_tune": False}, ("std", "transform", "sample"), 0.2),
    "cca": Case({"n_components": 2}, EVERYTHING),
    "linear-gaussian": Case({"n_shared": 2, "n_private": 1}, EVERYTHING),
    "shared-gplvm": Case({"n_components": 2, "steps": 20}, ("std", "transform")),
    "fols-gplvm": Case({"n_shared": 2, "n_private": 1, "steps": 20}, ("std", "transform")),
    "group-nmf": Case({"n_shared": 3, "n_private": 1, "steps": 50, "scale": True}, ("transform",)),
    "mean-baseline": Case({}, ("std",), -0.01),
    "ridge-baseline": Case({}, ("std",)),
    "neighbors-baseline": Case({}, ("std",)),
    "kernel-ridge-baseline": Case({}, ("std",)),
    "random-baseline": Case({}, ("std",), -2),
}


def positive_frames():
    return {name: frame + 5 for name, frame in make_frames(60).items()}


def continuous(views):
    """The views for which every model with a likelihood has one."""
    return {name: views[name] for name in views if name != 0}


def make_views(offset):
    """Gaps, a missing view, shuffled ids, awkward names, odd units, constant and empty columns, labels, an image."""
    a, b = positive_frames().values()
    a = a.assign(a0=1e7 * a["a0"], a1=offset + a["a1"], flat=2.5, blank=np.nan)
    a.iloc[::7, 2] = np.nan
    b = b.assign(flag=b["b0"] > 8, kind=np.where(b["b1"] > 8, "p", "q")).rename(columns={"b2": 2})
    views = mvh.Views({"größe/a": a, 0: b.iloc[::-1].drop(["005", "055"])})
    image = np.c_[positive_frames()["a"].to_numpy()[:, :3], np.ones(60)].reshape(60, 2, 2)
    return mvh.Views({**views, "shared": image})


class Fitted(NamedTuple):
    model: object
    case: Case
    train: mvh.Views
    test: mvh.Views


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    case = MODELS[request.param]
    views = make_views(case.offset)
    model = model_class(request.param)(**case.arguments, random_state=0)
    return Fitted(model.fit(views[:45]), case, views[:45], views[45:])


def results(fitted, model, views):
    """Every deterministic result, as numbers that are of order 1."""
    found = [
        model.predict(views, 0).drop(columns="kind"),
        model.predict_proba(views, 0),
        model.predict(views, "shared"),
    ]
    if "transform" in fitted.case.answers:
        found.append(model.transform(views))
    if "score_samples" in fitted.case.answers:
        found.append(model.score_samples(continuous(views)))
    return np.hstack([np.asarray(x, float).reshape(views.shape[0], -1) for x in found])


def test_the_table_has_every_model():
    assert sorted(MODELS) == sorted(model_names())


def test_it_learns(fitted):
    assert fitted.case.least_score < fitted.model.score(fitted.test) <= 1


def test_predictions_are_in_the_callers_units_and_ignore_the_view_itself(fitted):
    a = fitted.test["größe/a"]
    predicted = fitted.model.predict(fitted.test, "größe/a")
    assert predicted.index.equals(a.index) and predicted.columns.equals(a.columns)
    assert (predicted["flat"] == 2.5).all() and predicted["blank"].isna().all()
    assert ((predicted - a.mean()) / a.std()).iloc[:, :4].abs().max(axis=None, skipna=False) < 6
    assert_frame_equal(fitted.model.predict({**fitted.test, "größe/a": -a}, "größe/a"), predicted)
    assert (fitted.model.predict(fitted.test, "shared")[:, 1, 1] == 1).all()


def test_impute_fills_the_gaps_and_nothing_else(fitted):
    filled = fitted.model.impute(fitted.test)
    assert_array_equal(filled["shared"], fitted.test["shared"])
    for name in "größe/a", 0:
        assert ((filled[name] == fitted.test[name]) | fitted.test[name].isna()).all(axis=None)
        assert filled[name].drop(columns="blank", errors="ignore").notna().all(axis=None)


def test_a_row_does_not_depend_on_its_batch(fitted):
    whole = results(fitted, fitted.model, fitted.test)
    assert np.isfinite(whole).all()
    assert_allclose(results(fitted, fitted.model, fitted.test[::-1]), whole[::-1], atol=1e-3)
    assert_allclose(results(fitted, fitted.model, fitted.test[[4]]), whole[[4]], atol=1e-3)


def test_a_row_with_nothing_observed(fitted):
    assert np.isfinite(results(fitted, fitted.model, mvh.Views({"größe/a": np.nan * fitted.test["größe/a"][:1]}))).all()


def test_optional_calls_are_answered_or_refused(fitted):
    model, n = fitted.model, fitted.test.shape[0]

    def std():
        spread = model.predict(fitted.test, "größe/a", return_std=True)[1]
        assert (spread.iloc[:, :4] > 0).all(axis=None) and (spread["flat"] == 0).all()

    def transform():
        features = model.transform(fitted.test)
        assert features.columns.is_unique and list(features) == list(model.get_feature_names_out())
        assert all(name.startswith(("shared", "hidden", *(f"private_{v}_" for v in fitted.test))) for name in features)
        assert model.explained_variance(fitted.test).shape == (features.shape[1], 3)

    def sample():
        first, again = (model.sample(4, random_state=0)["shared"] for _ in range(2))
        assert first.shape == (4, 2, 2) and len(set(first[:, 0, 0])) == 4
        assert_array_equal(first, again)
        draws = model.sample(3, given={"shared": fitted.test["shared"]}, random_state=0)
        assert draws[0].shape == (3, n, 5) and (draws["shared"] == fitted.test["shared"]).all()
        assert set(draws[0][..., 3].ravel()) <= {0, 1} and set(draws[0][..., 4].ravel()) <= {"p", "q"}

    def score_samples():
        mismatched = continuous(fitted.test) | {"shared": fitted.test["shared"][::-1]}
        assert model.score_samples(continuous(fitted.test)).mean() > model.score_samples(mismatched).mean()

    for call in std, transform, sample, score_samples:
        refusal = pytest.raises(NotImplementedError, match=r"can\.$")
        with contextlib.nullcontext() if call.__name__ in fitted.case.answers else refusal:
            call()


def test_saving_pickling_and_refitting_change_nothing(fitted, tmp_path):
    model = fitted.model
    model.save(tmp_path / "model.mvh")
    loaded = mvh.load(tmp_path / "model.mvh")
    assert type(loaded) is type(model) and repr(loaded) == repr(model)
    expected = results(fitted, model, fitted.test)
    for other in loaded, pickle.loads(pickle.dumps(model)), clone(loaded).fit(fitted.train):
        assert_allclose(results(fitted, other, fitted.test), expected, atol=1e-6)


def test_scikit_learn_tools(fitted):
    views = mvh.Views(positive_frames())
    y = pd.Series(np.where(views["a"]["a0"] > 8, "high", "low"), views.index)
    search = GridSearchCV(fitted.model, {"target": ["y"]}, cv=[(np.arange(45), np.arange(45, 60))], refit=False)
    assert np.isfinite(search.fit(views, y).best_score_)
    if "transform" in fitted.case.answers:
        pipeline = make_pipeline(clone(fitted.model).set_params(target="y"), LogisticRegression())
        assert pipeline.set_output(transform="pandas").fit(views[:45], y[:45]).score(views[45:], y[45:]) > 0.6
        assert list(pipeline[-1].feature_names_in_) == list(pipeline[0].get_feature_names_out())
