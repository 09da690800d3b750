import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression

import mvh
from mvh.evaluation import comparison
from tests.evaluation.helpers import Joint, split, tables


def values(table):
    return {(row.task, row.metric): row.value for row in table.itertuples()}


def test_defaults_suit_each_view_and_match_scikit_learn():
    train, test = split(tables())
    model = Joint()
    table = mvh.compare({"joint": model}, train, test)
    assert list(table) == ["model", "task", "metric", "value", "fit_seconds", "note"]
    assert not hasattr(model, "schema_") and set(table.note) == {""}
    model.fit(train)
    errors = {name: model.predict(test, name) - test[name] for name in ("a", "b", "tags")}
    scaled = {name: np.mean((error / train[name].std(ddof=0)).to_numpy() ** 2) ** 0.5 for name, error in errors.items()}
    tags, probabilities = model.predict(test, "tags"), model.predict_proba(test, "kind").sort_index(axis=1)
    tagged = test["tags"].any(axis=1)
    assert values(table) == pytest.approx(
        {
            ("b, tags, kind -> a", "scaled_rmse"): scaled["a"],
            ("b, tags, kind -> a", "rmse"): np.mean(errors["a"].to_numpy() ** 2) ** 0.5,
            ("a, tags, kind -> b", "scaled_rmse"): scaled["b"],
            ("a, tags, kind -> b", "rmse"): np.mean(errors["b"].to_numpy() ** 2) ** 0.5,
            ("a, b, kind -> tags", "rmse"): np.mean(errors["tags"].to_numpy() ** 2) ** 0.5,
            ("a, b, kind -> tags", "auc"): metrics.roc_auc_score(test["tags"], tags),
            ("a, b, kind -> tags", "average_precision"): metrics.label_ranking_average_precision_score(
                test["tags"][tagged], tags[tagged]
            ),
            ("a, b, tags -> kind", "accuracy"): metrics.accuracy_score(test["kind"], model.predict(test, "kind")),
            ("a, b, tags -> kind", "log_loss"): metrics.log_loss(test["kind"], probabilities),
        }
    )


def test_a_task_shows_only_its_given_views_and_skips_missing_values_in_shuffled_truth():
    train, test = split(tables())
    test["b"].iloc[:5, 0] = np.nan
    error = LinearRegression().fit(train["a"], train["b"]).predict(test["a"]) - test["b"]
    test["b"] = test["b"].iloc[:-3].sample(frac=1, random_state=0)[["w", "u", "v"]]
    table = mvh.compare({"m": Joint()}, train, test, tasks=[("a", "b")], metrics=["mae", metrics.mean_absolute_error])
    assert table.value.tolist() == pytest.approx([np.nanmean(abs(error[:-3])), np.mean(abs(error[5:-3]))], rel=1e-4)
    assert table.note.tolist() == ["", "Left out 5 rows with gaps in the truth."]


def test_functions_get_labels_and_a_new_class_counts_as_wrong():
    train, test = split(tables(), ["a", "kind"])
    test["kind"].iloc[:2] = ["new", None]
    chosen = {"own": metrics.accuracy_score, "built in": "accuracy", "error": "rmse"}
    table = mvh.compare({"m": Joint()}, train, test, tasks=[(["a"], "kind")], metrics=chosen)
    right = (Joint().fit(train).predict({"a": test["a"]}, "kind") == test["kind"]).sum()
    assert table.value[:2].tolist() == pytest.approx([right / 39] * 2)
    assert np.isnan(table.value[2]) and "no numbers" in table.note[2]


def test_numbers_are_classes_for_all_if_they_are_for_one_model():
    views = tables()
    train, test = split({"a": views["a"].to_numpy(), "y": 10 * pd.factorize(views["kind"])[0]})
    models = {"target": Joint(target="y"), "family": Joint(families={"y": "categorical"}), "amounts": Joint()}
    table = mvh.compare(models, train, test, tasks=[("a", "y")]).query("metric == 'accuracy'").set_index("model")
    expected = np.mean(Joint(target="y").fit(train).predict(test) == test["y"])
    assert table.value["target"] == table.value["family"] == pytest.approx(expected)
    assert np.isnan(table.value["amounts"]) and "families={'y': 'categorical'}" in table.note["amounts"]


def test_one_view_is_predicted_half_from_half():
    train, test = (part["a"].to_numpy() for part in split(tables()))
    halves = itertools.permutations([[0, 2], [1, 3]])
    errors = [LinearRegression().fit(train[:, i], train[:, j]).predict(test[:, i]) - test[:, j] for i, j in halves]
    table = mvh.compare({"m": Joint()}, train, test, metrics="mae")
    assert values(table) == pytest.approx({("other columns of view0 -> view0", "mae"): np.abs(errors).mean()}, rel=1e-4)


def test_a_view_that_test_lacks_is_in_no_default_task():
    train, test = split(tables(), ["a", "b", "tags"])
    del test["tags"]
    assert list(mvh.compare({"m": Joint()}, train, test).task.unique()) == ["b -> a", "a -> b"]


def test_constants_get_no_default_task_or_metric():
    views = tables()
    train, test = split({"a": views["a"].assign(site="x"), "b": views["b"], "batch": 0 * views["b"]})
    table = mvh.compare({"m": Joint()}, train, test)
    assert set(table.task) == {"b, batch -> a", "a, batch -> b"} and set(table.metric) == {"scaled_rmse", "rmse"}


class Diverges(Joint):
    def _fit(self, data):
        raise mvh.DivergenceError("It diverged.")


class NoDeviations(Joint):
    def _infer(self, data, blocks, variance):
        return {block: (mean, None) for block, (mean, _) in super()._infer(data, blocks, variance).items()}


class Doubtful(Joint):
    def _fit(self, data):
        warnings.warn("Not converged.", mvh.FitWarning, stacklevel=1)
        super()._fit(data)


class NumbersOnly(Joint):
    _families = ("gaussian",)


def test_failures_and_warnings_become_notes():
    train, test = split(tables(2080))
    models = {cls.__name__: cls() for cls in (Diverges, NoDeviations, Doubtful, NumbersOnly)}
    table = mvh.compare(models, train, test, tasks=[("a", "b")], metrics=["rmse", "coverage"])
    table = table.set_index(["model", "metric"])
    assert table.value.notna().tolist() == [False, False, True, False, True, True, False, False]
    assert set(table.note["Diverges"]) == {"It diverged."} and set(table.note["Doubtful"]) == {"Not converged."}
    assert table.note["NoDeviations", "rmse"] == "" and "deviations" in table.note["NoDeviations", "coverage"]
    assert "takes only gaussian" in table.note["NumbersOnly", "rmse"]
    mean, std = Joint().fit(train).predict({"a": test["a"]}, "b", return_std=True)
    assert table.value["Doubtful", "coverage"] == pytest.approx(np.mean(abs(test["b"] - mean) < 1.64485 * std))


def test_work_put_off_until_prediction_is_timed(monkeypatch):
    clock = [0.0]

    class Lazy(Joint):
        def _infer(self, *args):
            clock[0] += 7
            return super()._infer(*args)

    monkeypatch.setattr(comparison, "perf_counter", lambda: clock[0])
    assert set(mvh.compare({"lazy": Lazy()}, *split(tables(), ["a", "b"])).fit_seconds) == {14}


class NeverFitted(Joint):
    def _fit(self, data):
        raise AssertionError("The mistake should have been found before any fit.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tasks": [("a", "tag")]}, "Did you mean 'tags'"),
        ({"tasks": [(["a", "b"], "b")]}, "gives away"),
        ({"tasks": ("a", "b")}, "list of"),
        ({"tasks": []}, "got none"),
        ({"metrics": ["rsme"]}, "Did you mean 'rmse'"),
        ({"metrics": [lambda t, p: 0, lambda t, p: 1]}, "same name"),
        ({"metrics": []}, "empty"),
        ({"models": [Joint()]}, "dict of name"),
        ({"models": {"m": Joint}}, "instance"),
        ({"models": {"n": NeverFitted(), "m": Joint(families={"a": "gausian"})}}, "Unknown family"),
        ({"test": {"a": np.ones((2, 4))}}, "two views"),
        ({"test": {"a": np.ones((2, 4))}, "tasks": [("a", "b")]}, "needs view 'b'"),
        ({"test": {"a": np.ones((2, 5)), "b": np.ones((2, 3))}}, "shape"),
        ({"test": {"a": np.full((2, 4), np.inf), "b": np.ones((2, 3))}}, "infinite"),
        ({"models": {"m": Joint(families={"a": "poisson"})}}, "negative"),
    ],
)
def test_mistakes_are_raised(change, message):
    train, test = split(tables())
    with pytest.raises(ValueError, match=message):
        mvh.compare(**{"models": {"m": NeverFitted()}, "train": train, "test": test} | change)
