"""What the default harmoniums promise an analyst, on generated data whose truth is known."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score

import mvh
from mvh import zoo


def factor_views(rows, widths, noise, seed=0):
    """Views of three shared factors and a private one each, and the shared factors."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(rows, 3))
    views = {
        name: np.c_[shared, rng.normal(size=rows)] @ rng.normal(size=(4, n)) + noise * rng.normal(size=(rows, n))
        for name, n in widths.items()
    }
    return mvh.Views(views), shared


def test_each_synthetic_signal_is_found_in_its_own_unit():
    found = []
    for seed in range(5):
        views, signals, _ = mvh.datasets.make_synthetic(1200, random_state=seed)
        model = zoo.MultiViewHarmonium(1, 1, hidden_family="gaussian", random_state=seed).fit(views[:1000])
        found.append(np.abs(np.diag(np.corrcoef(model.transform(views[1000:]).T, signals[1000:].T), 3)))
    assert list(model.get_feature_names_out()) == ["shared_0", "private_x_0", "private_y_0"]
    assert np.median(found, axis=0).min() >= 0.98


def test_wide_data_is_predicted_as_well_as_by_ridge_with_honest_intervals():
    views, _ = factor_views(500, {"a": 300, "b": 60}, noise=3)
    train, test = views[:80], views[80:]
    mean, std = zoo.MultiViewHarmonium(random_state=0).fit(train).predict(test, "b", return_std=True)
    ridge = RidgeCV(np.logspace(0, 6, 25)).fit(train["a"], train["b"]).predict(test["a"])
    assert np.mean((mean - test["b"]) ** 2) <= np.mean((ridge - test["b"]) ** 2)
    assert 0.86 < np.mean(np.abs(mean - test["b"]) <= 1.645 * std) < 0.94


def test_on_digits_it_beats_any_line_and_samples_like_the_data():
    views, _ = mvh.datasets.load_digit_halves()
    order = np.random.default_rng(0).permutation(1797)
    train, test = views[order[:800]], views[order[800:]]
    model = zoo.MultiViewHarmonium(random_state=0).fit(train)
    assert model.score(test) > zoo.RidgeBaseline().fit(train).score(test) + 0.1
    samples, varied = model.sample(4000)["left"], train["left"].std(axis=0) > 2
    assert_allclose(samples.mean(axis=0), train["left"].mean(axis=0), atol=0.5)
    assert_allclose(samples.std(axis=0)[varied], train["left"].std(axis=0)[varied], rtol=0.2)


def test_on_noise_it_says_so_and_predicts_the_mean():
    rng = np.random.default_rng(0)
    train, test = ({"a": rng.normal(size=(n, 30)), "b": rng.normal(size=(n, 20))} for n in (40, 500))
    with pytest.warns(mvh.FitWarning, match="no better than the mean"):
        model = zoo.MultiViewHarmonium(random_state=0).fit(train)
    assert abs(model.score(test)) < 0.01


def test_views_missing_in_training_are_inferred_not_zeroed():
    views, _ = factor_views(1500, {"a": 10, "b": 10}, noise=0.5)
    gappy = {name: x[:1000].copy() for name, x in views.items()}
    gappy["b"][gappy["a"][:, 0] > 0] = np.nan  # Missing at random, but not completely: the observed mean is biased.
    model = zoo.MultiViewHarmonium(3, 1, hidden_family="gaussian", random_state=0).fit(gappy)
    best = RidgeCV().fit(views["a"][:1000], views["b"][:1000]).predict(views["a"][1000:])
    errors = [np.mean((x - views["b"][1000:]) ** 2) for x in (model.predict(views[1000:], "b"), best)]
    assert errors[0] < 1.15 * errors[1]


def test_binary_and_count_views_are_predicted():
    views, shared = factor_views(600, {"real": 12}, noise=1)
    rng = np.random.default_rng(1)
    rates = np.exp(1 + 0.5 * shared @ rng.normal(size=(3, 15)))
    flags = shared @ rng.normal(size=(3, 6)) + rng.normal(size=(600, 6)) > 0.5
    views = mvh.Views({**views, "counts": rng.poisson(rates), "flags": flags})
    model = zoo.MultiViewHarmonium(families={"counts": "poisson"}, random_state=0).fit(views[:300])
    test = views[300:]
    assert roc_auc_score(test["flags"], model.predict(test, "flags")) > 0.8
    ridge = zoo.RidgeBaseline().fit(views[:300])
    errors = [np.mean(((m.predict(test, "counts") - test["counts"]) / rates.std(axis=0)) ** 2) for m in (model, ridge)]
    assert errors[0] < 1.05 * errors[1]


def test_asking_for_epochs_trains_from_the_start():
    views, _ = factor_views(200, {"a": 4, "b": 3}, noise=0.5)
    model = zoo.MultiWingHarmonium(3, hidden_family="gaussian", trainer=mvh.PCD(), epochs=20, random_state=0)
    started = zoo.MultiWingHarmonium(3, hidden_family="gaussian", random_state=0).fit(views)
    assert model.fit(views).history_["step"][-1] == 40 and list(started.history_["step"]) == [0]
    assert model.score_samples(views).mean() > started.score_samples(views).mean()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden_family": "gausian"}, "Did you mean 'gaussian'"),
        ({"n_shared": 0}, "n_shared"),
        ({"n_private": -1}, "n_private"),
        ({"n_private": {"c": 1}}, "Unknown view 'c'"),
        ({"n_shared": 10**7}, "n_shared|memory"),
        ({"n_private": 10**7}, "n_private|memory"),
    ],
)
def test_bad_sizes_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        zoo.MultiViewHarmonium(**arguments).fit(factor_views(30, {"a": 4, "b": 3}, noise=1)[0])


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
@pytest.mark.parametrize("case", ["two rows", "one column", "constant view", "repeated rows", "never together"])
def test_degenerate_data_gives_a_finite_model(case):
    a, b = factor_views(40, {"a": 4, "b": 3}, noise=1)[0].values()
    early = np.arange(40)[:, None] < 20
    views = {
        "two rows": [a[:2], b[:2]],
        "one column": [a[:, :1]],
        "constant view": [a, 0 * b],
        "repeated rows": [np.tile(a[:2], (20, 1)), np.tile(b[:2], (20, 1))],
        "never together": [np.where(early, a, np.nan), np.where(early, np.nan, b)],
    }[case]
    model = zoo.MultiViewHarmonium(2, 1, random_state=0).fit(views)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(model.energy_))
    assert case in ("two rows", "repeated rows") or model.history_["validation_score"][0] < 0.05


def test_a_weak_link_between_two_columns_is_not_taken_for_luck():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1))
    y = 0.25 * x + rng.normal(size=(300, 1))
    model = zoo.MultiViewHarmonium(1, 0, hidden_family="gaussian", random_state=0).fit({"x": x, "y": y})
    slope = np.diff(model.predict({"x": np.array([[0.0], [1.0]])}, "y").ravel())
    assert_allclose(slope, np.polyfit(x.ravel(), y.ravel(), 1)[0], atol=2 / np.sqrt(300))


def test_a_few_discrete_columns_get_the_chances_and_moments_that_the_likelihood_gives_them():
    """Mean field would hear each column's guess repeated by its private unit, and be certain in every row."""
    views, shared = factor_views(90, {"x": 5, "y": 2}, 0.3)
    noisy = shared + np.random.default_rng(1).normal(size=shared.shape)
    discrete = {"kind": np.where(noisy[:, 0] > 0, "high", "low"), "flag": noisy[:, 1:2] > 0}
    model = zoo.MultiViewHarmonium(2, 1, hidden_family="gaussian").fit({**views, **discrete})
    x = {"x": views["x"][:8]}
    cases = [
        x | {"kind": np.full(8, kind), "flag": np.full((8, 1), flag)} for kind in ("high", "low") for flag in (0, 1)
    ]
    chances = softmax([model.score_samples(case) for case in cases], axis=0)
    assert np.ptp(chances[:2].sum(axis=0)) > 0.2
    assert_allclose(model.predict_proba(x, "kind")[:, 0], chances[:2].sum(axis=0), atol=2e-3)
    given_flag = model.predict_proba(x | {"flag": np.ones((8, 1))}, "kind")[:, 0]
    assert_allclose(given_flag, chances[1] / chances[1::2].sum(axis=0), atol=2e-3)

    means, stds = np.swapaxes([model.predict(case, "y", return_std=True) for case in cases], 0, 1)
    mean, square = (np.einsum("kn,knc->nc", chances, part) for part in (means, means**2 + stds**2))
    assert_allclose(model.predict(x, "y", return_std=True), (mean, np.sqrt(square - mean**2)), atol=5e-3)
