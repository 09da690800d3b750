"""Folds, and the uncertainty of the differences between models."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit, cross_val_score

import mvh
from mvh import zoo
from mvh.evaluation import differences
from mvh.evaluation.splits import make_folds
from mvh.evaluation.uncertainty import fold_margin, jackknife_margin
from mvh.evaluation.verdict import judge
from tests.evaluation.helpers import Joint, split, tables

A, B = np.random.default_rng(0).normal(size=(2, 60, 4))
VIEWS = mvh.Views({"a": A, "b": B})


def fold_numbers(folds, n=60):
    numbers = np.full(n, -1)
    for i, fold in enumerate(folds):
        assert (numbers[fold.test] < 0).all() and not np.isin(fold.test, fold.train).any()
        numbers[fold.test] = i
    return numbers


def test_a_splitter_gives_the_scores_of_scikit_learn_and_the_corrected_t_interval(tmp_path):
    views, cv = {name: tables()[name] for name in "ab"}, KFold(4, shuffle=True, random_state=0)
    table = mvh.compare({"mean": zoo.MeanBaseline(), "joint": Joint()}, views, cv=cv, tasks=[("a", "b")], metrics="mae")
    values = table.pivot(index="fold", columns="model", values="value")
    expected = -cross_val_score(LinearRegression(), views["a"], views["b"], cv=cv, scoring="neg_mean_absolute_error")
    np.testing.assert_allclose(values["joint"], expected, rtol=1e-4)
    gaps = values["mean"] - values["joint"]
    interval = stats.t.interval(0.95, 3, gaps.mean(), np.sqrt((1 / 4 + 30 / 90) * gaps.var()))
    table.to_csv(tmp_path / "t.csv")
    for found in map(differences, (table, pd.read_csv(tmp_path / "t.csv"))):
        assert found.result.tolist() == ["worse", "reference"]
        assert (found.low[0], found.high[0]) == pytest.approx(interval)
    assert differences(table, "mean").result.tolist() == ["reference", "better"]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 15), min_size=2, max_size=4), st.integers(2, 5), st.integers(0, 9))
def test_folds_are_stratified_and_ignore_the_order_of_the_rows(sizes, k, unlabelled):
    y = np.repeat(np.array([*"wxyz"[: len(sizes)], None], object), [*sizes, unlabelled + 1])[:60]
    views, order = mvh.Views({"a": A[: len(y)], "y": y}), np.random.default_rng(0).permutation(len(y))
    numbers = fold_numbers(make_folds([Joint(target="y")], views, k), len(y))
    counts = pd.crosstab(numbers, y.astype(str))
    assert numbers.min() == 0 and (counts.max() - counts.min()).max() <= 1
    assert (fold_numbers(make_folds([Joint(target="y")], views[order], k), len(y)) == numbers[order]).all()


def test_groups_and_copies_stay_in_one_fold():
    groups = np.random.default_rng(0).integers(17, size=60)
    for cv in 5, GroupKFold(3):
        assert pd.Series(fold_numbers(make_folds([], VIEWS, cv, groups=groups))).groupby(groups).nunique().max() == 1
    copies = np.random.default_rng(0).integers(60, size=120)
    assert pd.Series(fold_numbers(make_folds([], VIEWS[copies], 5), 120)).groupby(copies).nunique().max() == 1
    with pytest.warns(mvh.FitWarning, match="copies of a row"):
        make_folds([], VIEWS[copies], KFold(3))


@pytest.mark.parametrize("cv", [3, TimeSeriesSplit(3)])
def test_a_series_is_predicted_from_its_past(cv):
    times = np.random.default_rng(0).permutation(60)
    folds = make_folds([], VIEWS, cv, time=times)
    assert [(times[train].max(), times[test].min(), len(test)) for train, test in folds] == [
        (14, 15, 15),
        (29, 30, 15),
        (44, 45, 15),
    ]


def test_a_class_of_one_row_stops_no_comparison():
    views = {"a": A, "kind": np.array(["rare", *["x", "y"] * 29, "x"])}
    table = mvh.compare({"m": Joint()}, views, cv=2, metrics="rmse", tasks=[("kind", "a")])
    assert table.test_rows.sum() == 59
    with pytest.warns(mvh.FitWarning, match="Left out 1 test row"):
        mvh.compare({"m": Joint()}, views, cv=KFold(2), metrics="rmse", tasks=[("kind", "a")])


def test_a_model_that_fails_in_one_fold_has_no_mean():
    table = pd.DataFrame({"model": list("aaabbb"), "task": "t", "metric": "rmse", "fold": [0, 1, 2] * 2})
    found = differences(table.assign(value=[1, np.nan, 1, 2, 9, 2]))
    assert found.result.tolist() == ["", "reference"] and np.isnan(found.value[0])


def test_one_test_set_gives_the_paired_t_interval_of_its_labelled_rows():
    train, test = split(tables(), ["a", "b"])
    test["b"].iloc[30:] = np.nan
    models = {"joint": Joint(), "mean": zoo.MeanBaseline(), "same": Joint()}
    table = mvh.compare(models, train, test, tasks=[("a", "b")], metrics="mae")
    errors = [(models[name].fit(train).predict(test, "b") - test["b"])[:30].abs().mean(axis=1) for name in models]
    found = differences(table)
    assert found.result.tolist() == ["reference", "worse", "tie"] and table.attrs["rows"] == {"a -> b": 30}
    low, high = stats.ttest_rel(errors[1], errors[0]).confidence_interval()
    assert found.difference[1] == pytest.approx((low + high) / 2)
    assert 1 <= (found.high[1] - found.low[1]) / (high - low) < 1.15
    assert judge(table, "joint").headline == "joint is tied with the best other model."


def test_repeated_test_rows_are_no_further_evidence():
    train, test = (mvh.Views({k: v.to_numpy() for k, v in part.items()}) for part in split(tables(), ["a", "b"]))
    models = {"joint": Joint(), "mean": zoo.MeanBaseline()}
    once, thrice = (differences(mvh.compare(models, train, test[np.tile(np.arange(40), k)])) for k in (1, 3))
    np.testing.assert_allclose(thrice.high, once.high, rtol=1e-6)


@pytest.mark.parametrize("n_rows", [8, 40])
def test_few_disagreements_are_a_tie_as_in_the_sign_test(n_rows):
    for wins in range(1, 6):
        assert wins / n_rows < jackknife_margin(1.0 * (np.arange(n_rows) < wins))
    assert 7 / n_rows > jackknife_margin(1.0 * (np.arange(n_rows) < 7))


def test_equally_good_models_seldom_win_over_folds():
    """Each of two regressions gets one of two equally useful predictors."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 2000, 5, 8))
    y = 0.3 * x.sum(axis=0) + rng.normal(size=x.shape[1:])
    xy, xx = (x * y).sum(axis=-1), (x * x).sum(axis=-1)
    slopes = (xy.sum(axis=-1, keepdims=True) - xy) / (xx.sum(axis=-1, keepdims=True) - xx)
    gaps = np.subtract(*np.sqrt(((y - slopes[..., None] * x) ** 2).mean(axis=-1)))
    assert np.mean([abs(gap.mean()) > fold_margin(gap, 1 / 4) for gap in gaps]) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cv": 1}, "2 or more"),
        ({"cv": "5"}, "2 or more"),
        ({"cv": KFold}, "2 or more"),
        ({"cv": 3, "test": VIEWS}, "not both"),
        ({"test": 5}, "pass cv=5"),
        ({"groups": np.arange(60) % 3}, "too few groups for 5 folds"),
        ({"cv": KFold(3), "groups": np.arange(60) % 6}, "both sides"),
        ({"cv": StratifiedKFold(3)}, "needs classes"),
        ({"cv": [(np.arange(50), np.arange(40, 60))]}, "among its training rows"),
    ],
)
def test_mistakes_are_raised(arguments, message):
    with pytest.raises(ValueError, match=message):
        mvh.compare({"m": Joint()}, VIEWS, **arguments)
