"""The baselines on tables that are reordered, repeated, grouped or in time order."""

import pickle

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import mvh
from mvh import zoo
from tests.zoo.baselines.helpers import linear_views, rmse, rows

VALIDATED = [zoo.RidgeBaseline, zoo.NeighborsBaseline, zoo.KernelRidgeBaseline, zoo.CCA, zoo.LinearGaussian]
VIEWS = linear_views(1600, (10, 10), noise=1.0)[0]
TEST = rows(VIEWS, slice(1000, None))


def name_of(model):
    return type(model).__name__


def answers(cls, train, **dependence):
    """Predictions for new rows, their error, and the coverage of their 90% intervals."""
    mean, std = cls(random_state=0).fit(train, **dependence).predict({"a": TEST["a"]}, "b", return_std=True)
    return mean, rmse(mean, TEST["b"]), np.mean(abs(mean - TEST["b"]) < 1.645 * std)


@pytest.mark.parametrize("sizes", [[1, 2, 2, 5, 9, 9, 12], [70, 20, 5]], ids=["small", "large"])
@pytest.mark.parametrize("cls", VALIDATED[:3])
def test_deviations_are_the_errors_of_refits_without_each_group(cls, sizes):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    train = rows(VIEWS, slice(len(groups)))
    model = cls(scale=False, random_state=0).fit(train, groups=groups)
    std, found = model.predict({"a": TEST["a"][:1]}, "b", return_std=True)[1][0], model._cache[("a",), "b"]
    y, errors = train["b"] - train["b"].mean(axis=0), []
    if cls is zoo.NeighborsBaseline:
        for fit, held in LeaveOneGroupOut().split(y, groups=groups):
            peer = KNeighborsRegressor(min(found.k, len(fit)), weights=lambda distance: distance**-found.power)
            errors.extend(y[held] - peer.fit(train["a"][fit], y[fit]).predict(train["a"][held]))
    else:
        linear = cls is zoo.RidgeBaseline
        peer = Ridge(found.penalty) if linear else KernelRidge(found.penalty, kernel="rbf", gamma=0.1 / found.width)
        errors = y - cross_val_predict(peer, train["a"], y, groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(std, np.sqrt(np.mean(np.square(errors), axis=0)), rtol=1e-3)


@pytest.mark.parametrize("cls", VALIDATED)
def test_a_tiled_or_resampled_table_answers_as_its_distinct_rows(cls):
    for chosen in np.tile(np.arange(100), 3), np.random.default_rng(0).integers(150, size=150):
        mean, error, coverage = answers(cls, rows(VIEWS, chosen))
        expected = answers(cls, rows(VIEWS, np.unique(chosen)))
        assert rmse(mean, expected[0]) < 0.25 * error
        assert error < 1.03 * expected[1]
        assert abs(coverage - expected[2]) < 0.03


@pytest.mark.parametrize("cls", VALIDATED)
@pytest.mark.parametrize("kind", ["groups", "time"])
def test_repeated_measurements_and_series_get_honest_intervals(cls, kind):
    """Both tables have the distribution of the test rows, and about 50 independent rows' worth of information."""
    if kind == "groups":
        groups = np.repeat(np.arange(50), 6)
        train, dependence = {v: 0.95 * x[groups] + 0.31 * x[100:400] for v, x in VIEWS.items()}, {"groups": groups}
    else:
        train = {v: lfilter([0.19**0.5], [1, -0.9], x[:550], axis=0)[50:] for v, x in VIEWS.items()}
        dependence = {"time": True}
    _, error, coverage = answers(cls, train, **dependence)
    assert 0.83 < coverage < 0.95  # Deviations from 50 rows of 10 columns move it by about 0.02.
    assert error < 1.1 * answers(cls, rows(VIEWS, slice(50)))[1]


def test_a_model_that_tunes_lazily_keeps_its_grouping(tmp_path):
    train, groups = rows(VIEWS, np.repeat(np.arange(20), 3)), np.repeat(np.arange(10), 6)
    model = zoo.KernelRidgeBaseline(random_state=0).fit(train, groups=groups)
    model.save(tmp_path / "model.mvh")
    copies = mvh.load(tmp_path / "model.mvh"), pickle.loads(pickle.dumps(model))
    expected = model.predict({"a": TEST["a"]}, "b", return_std=True)
    for copy in copies:
        np.testing.assert_allclose(copy.predict({"a": TEST["a"]}, "b", return_std=True), expected)


@pytest.mark.parametrize(
    "blank",
    [zoo.CCA(), zoo.LinearGaussian(), zoo.GroupNMF(scale=True), zoo.SharedGPLVM(steps=5), zoo.FOLSGPLVM(steps=5)],
    ids=name_of,
)
def test_factors_ignore_the_order_of_rows_and_columns_and_their_units(blank):
    rng, views = np.random.default_rng(0), {name: x[:60] + 20 for name, x in VIEWS.items()}
    order, other = rng.permutation(60), {name: x[:, rng.permutation(10)] for name, x in views.items()}
    other["a"][:, 0] *= 1000
    first = clone(blank).set_params(random_state=0).fit(views)
    second = clone(first).fit(rows(other, order))
    if hasattr(first, "embedding_"):
        np.testing.assert_allclose(second.embedding_, first.embedding_[order], atol=0.01)
    else:
        np.testing.assert_allclose(second.transform(other), first.transform(views), atol=0.01)


def test_a_gplvm_gives_copies_the_point_of_their_row(tmp_path):
    chosen = np.random.default_rng(0).permutation(np.tile(np.arange(60), 3))
    once, thrice = (zoo.SharedGPLVM(steps=5, random_state=0).fit(rows(VIEWS, some)) for some in (slice(60), chosen))
    thrice.save(tmp_path / "model.mvh")
    for model in thrice, mvh.load(tmp_path / "model.mvh"):
        np.testing.assert_allclose(model.embedding_, once.embedding_[chosen], atol=0.01)
