"""The per-task baselines against scikit-learn."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.neighbors import KNeighborsRegressor

from mvh import Bernoulli, zoo
from mvh.zoo._search import descend
from mvh.zoo.baselines.columns import valid_mean
from tests.zoo.baselines.helpers import curved_views, linear_views, rmse, rows, with_missing

REGRESSIONS = [zoo.RidgeBaseline, zoo.NeighborsBaseline, zoo.KernelRidgeBaseline]


def tuned(cls, train, test):
    """Predictions of b from a, their deviations, and the predictor that was tuned for the task."""
    model = cls(scale=False, random_state=0).fit(train)
    return *model.predict({"a": test["a"]}, "b", return_std=True), model._cache[("a",), "b"]


def split(widths=(6, 5)):
    views, _ = linear_views(70, widths)
    return rows(views, slice(50)), rows(views, slice(50, None))


@pytest.mark.parametrize("width", [6, 200])
def test_ridge_matches_leave_one_out_ridge(width):
    train, test = split((width, 5))
    mean, std, predictor = tuned(zoo.RidgeBaseline, train, test)
    reference = RidgeCV([predictor.penalty], store_cv_results=True).fit(train["a"], train["b"])
    np.testing.assert_allclose(mean, reference.predict(test["a"]), atol=1e-5)
    np.testing.assert_allclose(std[0] ** 2, reference.cv_results_.mean(axis=0).ravel(), rtol=1e-4)
    best = RidgeCV(np.logspace(-3, 5, 200)).fit(train["a"], train["b"])
    assert -reference.best_score_ < -1.01 * best.best_score_


def test_ridge_fits_each_target_column_on_its_observed_rows():
    train, test = split()
    train |= with_missing({"b": train["b"]}, 0.3)
    mean, _, predictor = tuned(zoo.RidgeBaseline, train, test)
    for column, guess in zip(train["b"].T, mean.T, strict=True):
        seen = ~np.isnan(column)
        reference = Ridge(predictor.penalty).fit(train["a"][seen], column[seen])
        np.testing.assert_allclose(guess, reference.predict(test["a"]), atol=1e-3)


@pytest.mark.parametrize("width", [6, 200])
def test_ridge_fills_entries_by_regression_on_the_others(width):
    train, test = split((width, 5))
    model = zoo.RidgeBaseline(scale=False).fit({"a": train["a"]})
    given = with_missing({"a": test["a"][:4]}, 0.45, seed=1)["a"]
    for row, filled in zip(given, model.impute({"a": given})["a"], strict=True):
        missing = np.isnan(row)
        reference = Ridge(model._cache[("a",), 0].penalty).fit(train["a"][:, ~missing], train["a"][:, missing])
        np.testing.assert_allclose(filled[missing], reference.predict(row[None, ~missing]).ravel(), atol=1e-5)


def test_kernel_ridge_matches_scikit_learn_and_brute_force_leave_one_out():
    train, test = split()
    mean, std, predictor = tuned(zoo.KernelRidgeBaseline, train, test)
    reference = KernelRidge(predictor.penalty, kernel="rbf", gamma=1 / (6 * predictor.width))
    x, centre = train["a"], train["b"].mean(axis=0)
    y = train["b"] - centre
    np.testing.assert_allclose(mean, centre + reference.fit(x, y).predict(test["a"]), atol=1e-5)
    errors = [reference.fit(np.delete(x, i, 0), np.delete(y, i, 0)).predict(x[[i]])[0] - y[i] for i in range(50)]
    np.testing.assert_allclose(std[0], np.sqrt(np.mean(np.square(errors), axis=0)), rtol=1e-4)


def test_neighbors_match_scikit_learn():
    train, test = split()
    mean, _, predictor = tuned(zoo.NeighborsBaseline, train, test)
    reference = KNeighborsRegressor(predictor.k, weights=lambda distance: distance**-predictor.power)
    np.testing.assert_allclose(mean, reference.fit(train["a"], train["b"]).predict(test["a"]), atol=5e-3)


@pytest.mark.parametrize("cls", REGRESSIONS[1:])
def test_nonlinear_baselines_follow_a_curve_between_and_within_views(cls):
    train, test = curved_views(200), curved_views(50, seed=1)
    assert rmse(cls(random_state=0).fit(train).predict({"a": test["a"]}, "b"), test["b"]) < 0.08
    joined = cls(random_state=0).fit(np.hstack([train["a"], train["b"]]))
    filled = joined.impute(np.hstack([test["a"], np.full((50, 3), np.nan)]))["view0"]
    assert rmse(filled[:, 4:], test["b"]) < 0.15


@pytest.mark.parametrize("cls", REGRESSIONS)
def test_noise_is_not_fitted(cls):
    rng = np.random.default_rng(0)
    views = {"a": rng.standard_normal((300, 40)), "b": rng.standard_normal((300, 5))}
    assert cls(random_state=0).fit(rows(views, slice(100))).score(rows(views, slice(100, None))) > -0.05


@pytest.mark.parametrize("cls", REGRESSIONS)
def test_results_do_not_depend_on_earlier_questions(cls):
    views, _ = linear_views(60, (4, 3, 3))
    fresh, used = (cls(random_state=0).fit(views) for _ in range(2))
    used.impute({"a": views["a"]})
    np.testing.assert_allclose(*(model.predict({"a": views["a"]}, "c") for model in (fresh, used)))


def test_subsampling_is_stated_and_keeps_the_rows_that_show_a_rare_target():
    views, _ = linear_views(25_000)
    truth = views["b"][-100:].copy()
    views["b"][50:] = np.nan
    model = zoo.RidgeBaseline(random_state=0).fit(views)
    assert any("20,000 of the 25,000" in note for note in model.notes_)
    assert rmse(model.predict({"a": views["a"][-100:]}, "b"), truth) < 0.8 * truth.std()


def test_mean_baseline_gives_the_observed_means_and_deviations():
    views = with_missing(linear_views(40)[0], 0.2)
    mean, std = zoo.MeanBaseline().fit(views).predict({"a": views["a"][:1]}, "b", return_std=True)
    np.testing.assert_allclose([mean[0], std[0]], [np.nanmean(views["b"], 0), np.nanstd(views["b"], 0)], atol=1e-5)


def test_random_baseline_is_uniform_over_the_training_range():
    views, _ = linear_views(3000)
    low, high = views["b"].min(axis=0), views["b"].max(axis=0)
    guesses = [zoo.RandomBaseline(random_state=seed).fit(views).predict({"a": views["a"]}, "b") for seed in (0, 1)]
    levels = np.sort((guesses[0] - low) / (high - low), axis=0)
    assert np.abs(levels - np.linspace(0, 1, 3000)[:, None]).max() < 2.2 / np.sqrt(3000)  # Kolmogorov, p = 1e-4
    assert abs(np.corrcoef(guesses[0].ravel(), guesses[1].ravel())[0, 1]) < 0.1


def test_probabilities_keep_their_order_outside_the_unit_interval():
    probabilities = valid_mean(Bernoulli(1), np.linspace(-2, 3, 101))
    assert np.all(np.diff(probabilities) > 0)
    assert 0 < probabilities[0] < probabilities[-1] < 1


def test_descend_finds_the_bottom_of_a_bowl():
    grids = [list(range(10))] * 2
    assert descend(lambda x, y: 1 + (x - 7) ** 2 + (y - 1) ** 2 + 0.3 * (x - 7) * (y - 1), grids, [3, 5]) == (7, 1)
