"""Columns that are nearly constant, skewed, in other units or pandas categories; and scikit-learn's view of a model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier
from sklearn.datasets import load_iris
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score

import mvh
from mvh import zoo
from tests.estimators.test_row_order import linked

PARTS = np.random.default_rng(1).random((200, 7))
SHARES = PARTS / PARTS.sum(axis=1, keepdims=True)
SINGLE = PARTS.astype(np.float32)


@pytest.mark.parametrize(
    "column",
    [SHARES.sum(axis=1), (SINGLE / SINGLE.sum(axis=1, keepdims=True)).sum(axis=1), 1 - SHARES.sum(axis=1)],
    ids=["double", "single", "difference"],
)
def test_a_column_that_is_constant_up_to_rounding_is_constant(column):
    a, b = linked(400)
    assert np.ptp(column) > 0
    model = zoo.RidgeBaseline().fit({"a": np.c_[a[:200], column], "b": b[:200]})
    guess = model.predict({"a": np.c_[a[200:], np.full(200, 0.98)]}, "b")
    assert r2_score(b[200:], guess) > RidgeCV().fit(a[:200], b[:200]).score(a[200:], b[200:]) - 0.02
    assert "1 constant column" in model.notes_[0]


@pytest.mark.parametrize("change", [lambda x: 1e-20 * x, lambda x: 1.7e9 + x, lambda x: 2.0**24 + 2 * np.round(3 * x)])
def test_tiny_units_and_large_offsets_are_not_rounding(change):
    a, b = linked(100)
    assert zoo.RidgeBaseline().fit({"a": change(a), "b": b}).notes_ == []


def test_a_training_row_in_other_units_is_named():
    a, b = (pd.DataFrame(x, [f"s{i}" for i in range(300)]).add_prefix("x") for x in linked(300))
    for cells, factor, where in [("s5", 1000, "row 's5'"), ("s9", 30, "row 's9'"), (("s7", "x3"), 1e4, "column 'x3'")]:
        changed = a.copy()
        changed.loc[cells] *= factor
        with pytest.warns(mvh.FitWarning, match=f"View 'a', .*{where}.*Correct its units"):
            zoo.MeanBaseline().fit({"a": changed, "b": b})


def test_a_far_row_is_found_outside_the_sample():
    x = np.random.default_rng(0).normal(size=(30_000, 2))
    x[12_345, 1] = -999
    with pytest.warns(mvh.FitWarning, match="row 12345, column 1"):
        zoo.MeanBaseline().fit({"x": x})


def test_new_rows_far_outside_the_training_range_are_named_even_after_loading(tmp_path):
    a, b = linked(400)
    zoo.LinearGaussian(2, 1).fit({"a": a[:200], "b": b[:200]}).save(tmp_path / "model.mvh")
    model, new = mvh.load(tmp_path / "model.mvh"), pd.DataFrame(a[200:], range(200, 400))
    new.loc[207, 4] = 150
    for call in (lambda X: model.predict(X, "b"), model.transform, model.impute):
        with pytest.warns(mvh.FitWarning, match="View 'a', row 207, column 4 holds 150, far outside"):
            call({"a": new})
    assert model.score_samples({"a": new}).idxmin() == 207  # Finding such rows is what a likelihood is for.


def test_skewed_columns_raise_no_alarm_but_get_a_note_with_the_remedy():
    a, b = linked(1000)
    amounts = pd.DataFrame(np.exp(a[:, :2] / a[:, :2].std(axis=0)), columns=["income", "debt"]).assign(age=50 + a[:, 2])
    model = zoo.RidgeBaseline().fit({"a": amounts[:300], "b": pd.DataFrame(b[:300])})
    model.predict({"a": amounts[300:]}, "b")
    note = model.notes_[-1]
    assert "kept from being negative: 'income', 'debt'." in note and "'ordinal'" in note


def test_raw_counts_get_a_note_unless_their_family_was_chosen():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(size=(200, 1)) * rng.gamma(1, 5, 30))
    (note,) = zoo.MeanBaseline().fit({"rna": counts}).notes_
    assert "sequencing depth" in note and "families={'rna': 'negative_binomial'}" in note
    assert zoo.MeanBaseline(families="gaussian").fit({"rna": counts}).notes_ == []


@pytest.mark.parametrize("labels", [["low", "mid", "high"], [3, 1, 2]])
def test_results_keep_a_category_and_its_order(labels, tmp_path):
    a, _ = linked(200)
    kind = pd.CategoricalDtype(labels, ordered=True)
    grade = pd.Series(pd.Categorical.from_codes(np.digitize(a[:, 0], [-1, 1]), dtype=kind), name="grade")
    gappy = grade.mask(np.arange(200) % 7 == 0)
    views = {"a": pd.DataFrame(a), "mixed": pd.DataFrame({"x": a[:, 1] + a[:, 2], "grade": gappy}), "alone": gappy}
    zoo.LinearGaussian(2, 1).fit(views).save(tmp_path / "model.mvh")
    model = mvh.load(tmp_path / "model.mvh")
    filled, std = model.impute(views, return_std=True)
    found = [
        filled["alone"],
        filled["mixed"]["grade"],
        model.predict(views, "alone"),
        model.sample(5)["mixed"]["grade"],
    ]
    for column in found:
        assert column.dtype == kind and column.cat.categories.tolist() == labels and column.notna().all()
    assert np.mean(filled["alone"] == grade) > 0.95 and filled["alone"].name == "grade"
    assert std["alone"].dtype == filled["mixed"]["x"].dtype == float


@pytest.mark.parametrize("names", [np.array(list("abc")), np.arange(3)])
def test_a_class_target_gets_stratified_folds(names):
    x, y = load_iris(return_X_y=True)
    model, views = zoo.RidgeBaseline(target="y"), mvh.Views({"sepal": x[:, :2], "petal": x[:, 2:]})
    assert cross_val_score(model, views, names[y], cv=3, scoring="accuracy").min() > 0.7  # Plain folds give 0.
    assert not hasattr(model, "n_features_in_") and model.fit(views, names[y]).n_features_in_ == 4


def test_a_target_of_whole_amounts_still_gets_plain_folds():
    a, b = linked(90)
    prices = np.round(1000 * b[:, 0]).astype(int)
    assert cross_val_score(zoo.RidgeBaseline(target="y"), a, prices, cv=3, scoring="r2").mean() > 0.2
    assert is_classifier(zoo.RidgeBaseline(target="y")) and not is_classifier(zoo.RidgeBaseline())
    assert not is_classifier(zoo.RidgeBaseline(target="y", families={"y": "gaussian"}))
    assert not is_classifier(zoo.RidgeBaseline(target="y").fit(a, prices))


def test_a_runaway_prediction_for_an_ordinary_row_is_reported():
    class Runaway(zoo.MeanBaseline):
        def _infer(self, data, blocks, variance):
            return {"b": (np.where(data["a"][:, :1] > 1, 100.0, 0.0) * np.ones_like(data["b"]), None)}

    a, b = linked(200)
    model, new = Runaway().fit({"a": a, "b": b}), np.zeros((4, a.shape[1]))
    model.predict({"a": new}, "b")
    new[2, 0] = a[:, 0].max()
    with pytest.warns(mvh.FitWarning, match="prediction of view 'b' for row 2 is far outside"):
        model.predict({"a": new}, "b")
    new[2, 0] = 1e4
    with pytest.warns(mvh.FitWarning, match="Check its units"):  # This names the cause, so it is the only warning.
        model.predict({"a": new}, "b")
