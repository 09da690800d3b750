"""The temporal harmonium, against the Gaussian mixture that its parameters define, and on known processes."""

import copy

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special, stats
from sklearn.base import clone

import mvh
from mvh import zoo
from mvh.schema import limits
from mvh.schema.sequences import in_time_order
from mvh.zoo.temporal_harmonium.filter import INFERRED_VARIANCE
from mvh.zoo.temporal_harmonium.initializer import choose_lags, frames_at

VIEWS, LENGTH = ("x", "y"), 60


def oscillations(n, seed):
    """A noisy and a clean view of a damped, driven oscillator, in `n` sequences."""
    rng, state = np.random.default_rng(seed), np.zeros((n, LENGTH + 50, 2))
    turn = 0.98 * linalg.expm([[0, 0.2], [-0.2, 0]])
    for t in range(1, LENGTH + 50):
        state[:, t] = state[:, t - 1] @ turn + 0.1 * rng.normal(size=(n, 2))
    state = state[:, 50:].reshape(-1, 2)
    x = state @ [[1, 0, 1], [0, 1, 1]] + 0.6 * rng.normal(size=(len(state), 3))
    return {"x": x, "y": 5 + 3 * state + 0.03 * rng.normal(size=state.shape), "run": np.repeat(np.arange(n), LENGTH)}


def rows(data, which, names=(*VIEWS, "run")):
    return {name: data[name][which] for name in names}


@pytest.fixture(scope="module")
def model():
    return zoo.TemporalHarmonium(lags=2, sequences="run", random_state=0).fit(oscillations(20, 0))


@pytest.fixture(scope="module")
def new():
    return oscillations(4, 1)


def window_distribution(model, variance=0.0):
    """Log weights, means and covariance of encoded (x_t, x_t-1, x_t-2, y_t, y_t-1, y_t-2), with noise on y's past."""
    factors, parts = model.energy_.factors, []
    for name in VIEWS:
        w, view = (
            copy.deepcopy(nnx.to_pure_dict(nnx.state(m[name]))) for m in (model.energy_.windows.views, factors.loadings)
        )
        filters = np.einsum("lmd,de->ldme", w["filters"] / w["scale"], np.eye(len(w["scale"]))).reshape(
            len(view["scale"]), -1
        )
        back, scale = np.linalg.inv(filters.astype(float)), np.asarray(view["scale"], float)[:, None]
        noise = (np.exp(view["log_noise"]) + 1e-3) * scale[:, 0] ** 2
        noise += variance * (name == "y") * np.sum(np.asarray(w["filters"])[:, 1:] ** 2, axis=1).ravel()
        own = back @ ((scale * view["private"]) @ (scale * view["private"]).T + np.diag(noise)) @ back.T
        parts.append((np.tile(w["centre"], 3) + back @ view["offset"], back @ (scale * view["shared"]), own))
    mean, shared, own = np.concatenate([p[0] for p in parts]), np.vstack([p[1] for p in parts]), [p[2] for p in parts]
    centres, logits = (factors.centres[...], factors.logits[...]) if factors.n_prototypes else (0 * shared[:1], [0.0])
    return (
        special.log_softmax(logits),
        mean + np.asarray(centres) @ shared.T,
        shared @ shared.T + linalg.block_diag(*own),
    )


def condition(mixture, values):
    """The log density of the values that aren't NaN, and the mean of all given them."""
    (log_weights, means, covariance), seen = mixture, ~np.isnan(values)
    if not seen.any():
        return 0.0, np.exp(log_weights) @ means
    inner = covariance[np.ix_(seen, seen)]
    logits = log_weights + stats.multivariate_normal(values[seen], inner).logpdf(means[:, seen])
    mean = special.softmax(logits) @ means
    return special.logsumexp(logits), mean + covariance[:, seen] @ np.linalg.solve(inner, values[seen] - mean[seen])


def windows(data):
    return np.hstack(
        [frames_at(data[n], np.zeros(1, int), np.arange(len(data[n])), 2).reshape(len(data[n]), -1) for n in VIEWS]
    )


def test_the_likelihood_is_that_of_a_frame_given_the_frames_that_came_before(model, new):
    first, mixture, now = (
        rows(new, slice(5), VIEWS),
        window_distribution(model),
        np.isin(np.arange(15), [0, 1, 2, 9, 10]),
    )
    expected = [
        condition(mixture, w)[0] - condition(mixture, np.where(now, np.nan, w))[0]
        for w in windows(model._encode(first))
    ]
    jacobian = -sum(np.log(view.scale).sum() for view in model.schema_.views.values())
    np.testing.assert_allclose(model.score_samples(first), np.array(expected) + jacobian, atol=0.01)


def test_the_inferred_past_is_fed_back_with_an_observation_variance(model, new):
    first, mixture = rows(new, slice(8), VIEWS), window_distribution(model, INFERRED_VARIANCE)
    data = model._encode({"x": first["x"]})
    for t in range(8):
        data["y"][t] = condition(mixture, windows(data)[t])[1][9:11]
    view = model.schema_.views["y"]
    np.testing.assert_allclose(model.predict(first, "y"), data["y"] * view.scale + view.offset, atol=2e-3)


def test_filtering_beats_the_best_regression_on_the_same_window(model, new):
    errors = []
    for lags in (0, 2):
        seen, unseen = (
            np.c_[
                np.nan_to_num(frames_at(d["x"], np.arange(20) * LENGTH, np.arange(len(d["x"])), lags)).reshape(
                    len(d["x"]), -1
                ),
                np.ones(len(d["x"])),
            ]
            for d in (oscillations(20, 0), new)
        )
        errors.append(np.mean((unseen @ np.linalg.lstsq(seen, oscillations(20, 0)["y"])[0] - new["y"]) ** 2))
    assert np.mean((model.predict(new, "y") - new["y"]) ** 2) < min(0.7 * errors[0], errors[1])


def test_a_row_depends_on_neither_later_rows_nor_other_sequences_nor_chunks(model, new, monkeypatch):
    incomplete = rows(new, np.arange(40, 100))
    incomplete["x"][[3, 30], 0], incomplete["y"][8:16] = np.nan, np.nan
    calls = [model.transform, model.score_samples, lambda X: model.predict(X, "y"), lambda X: model.impute(X)["y"]]
    whole, score, future = (
        [call(incomplete) for call in calls],
        model.score(incomplete),
        model.forecast(incomplete, 2)["y"],
    )
    for call, expected in zip(calls, whole, strict=True):
        np.testing.assert_array_equal(call(rows(incomplete, slice(20, 35), VIEWS)), expected[20:35])
    np.testing.assert_array_equal(model.predict(rows(incomplete, slice(None), ("x", "run")), "y"), whole[2])
    monkeypatch.setattr(limits, "CHUNK_ROWS", 8)
    for call, expected in zip(calls, whole, strict=True):
        np.testing.assert_array_equal(call(incomplete), expected)
    assert model.score(incomplete) == pytest.approx(score)
    np.testing.assert_array_equal(model.forecast(incomplete, 2)["y"], future)


def test_the_carry_is_all_that_a_filter_remembers(model, new):
    data, posterior = model._encode({"x": new["x"][:20]}), model._posterior()
    first = np.arange(20) == 0
    _, whole = posterior.run(posterior.init("means"), data, first)
    state, _ = posterior.run(posterior.init("means"), rows(data, slice(9), VIEWS), first[:9])
    for _ in range(2):
        _, rest = model._posterior().run(state, rows(data, slice(9, None), VIEWS), first[9:])
        np.testing.assert_array_equal(rest["values"]["y"], whole["values"]["y"][9:])


def test_forecasts_come_near_the_true_distribution_in_mean_and_spread(model, new):
    known = rows(new, np.arange(240) % LENGTH < 30)
    mean, std = (part["y"] for part in model.forecast(known, 10, return_std=True))
    turns = [np.linalg.matrix_power(0.98 * linalg.expm([[0, 0.2], [-0.2, 0]]), h) for h in range(1, 11)]
    best, spread = (
        5 + np.einsum("ni,hij->nhj", new["y"][29::LENGTH] - 5, turns),
        0.3 * np.sqrt(np.cumsum(0.98 ** np.arange(0, 20, 2))),
    )
    assert np.sqrt(np.mean(((mean - best) / spread[:, None]) ** 2)) < 0.5
    np.testing.assert_allclose(std.mean(axis=(0, 2)), spread, rtol=0.3)

    blank = {name: np.vstack([x, np.full_like(x[:10], np.nan)]) for name, x in rows(new, slice(30), VIEWS).items()}
    np.testing.assert_array_equal(model.impute(blank)["y"][30:], mean[0])
    draws = model._posterior().results(model._encode(blank), "variances", chains=100, seed=1)["values"]["y"][30:]
    np.testing.assert_allclose(draws.std(axis=1) * model.schema_.views["y"].scale, std[0], rtol=0.35)
    assert np.corrcoef(draws[8:, :, 0])[0, 1] > 0.8  # Each chain is one trajectory.


def test_a_long_rollout_is_bounded_even_with_explosive_parameters(model, new):
    wild = copy.deepcopy(model)
    wild.energy_.windows.views["y"].filters[...] *= np.float32([1, 3, 1])[:, None]
    for fitted, bound in ((model, 6), (wild, 300)):
        assert np.abs(fitted.forecast(rows(new, slice(30), VIEWS), 1000)["y"] - 5).max() < bound


def test_saving_cloning_and_tables(model, new, tmp_path):
    model.save(tmp_path / "model.mvh")
    tables = {name: pd.DataFrame(new[name][:20], range(100, 120)) for name in VIEWS}
    future = mvh.load(tmp_path / "model.mvh").forecast(tables, 3)["y"]
    assert list(future.index) == [1, 2, 3] and clone(model).get_params() == model.get_params()
    np.testing.assert_array_equal(future, model.forecast(rows(new, slice(20)), 3)["y"][0])
    late = model.impute(tables | {"x": tables["x"].drop(105)})["x"]
    pd.testing.assert_frame_equal(
        late, model.impute(tables | {"x": tables["x"].drop(105).reindex(range(100, 120))})["x"]
    )


def test_a_sticky_binary_series_is_forecast_from_its_past():
    flips = np.random.default_rng(0).random((1500, 2)) < 0.05
    model = zoo.TemporalHarmonium(lags=1, random_state=0).fit(np.cumsum(flips, axis=0) % 2)
    ahead = model.forecast(np.array([[1, 0], [1, 0]]), 1)["view0"]
    np.testing.assert_allclose(ahead, [[0.95, 0.05]], atol=0.1)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.sampled_from(["a", "b", "ab"]), min_size=2, max_size=8), st.booleans())
def test_a_join_keeps_each_views_rows_in_order(owners, text):
    ids = [f"t{9 - i}" if text else i for i in range(len(owners) + 1)]
    own = {name: [i for i, o in zip(ids, [*owners, "ab"], strict=True) if name in o] for name in "ab"}
    index = in_time_order(mvh.Views({name: pd.DataFrame({"v": 1.0}, found) for name, found in own.items()})).index
    assert all([i for i in index if i in found] == found for found in own.values()) and (text or list(index) == ids)


def test_the_default_lags_reach_as_far_as_the_series_remembers():
    noise = np.random.default_rng(0).normal(size=(2000, 1)).astype("float32")
    echo = noise.copy()
    for t in range(5, 2000):
        echo[t] += 0.8 * echo[t - 5]
    assert [choose_lags({"x": x}, np.zeros(1, int)) for x in (noise, echo)] == [2, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run": np.arange(240) % 2}, "row 2 goes back to the sequence 0"),
        ({"run": np.r_[np.nan, np.zeros(239)]}, "row 0 is missing"),
        ({"run": np.zeros((240, 2))}, "must be one column"),
        ({"run": np.arange(240)}, "no frame has a past"),
        ({"run": None}, "Unknown view 'run' as sequences"),
    ],
)
def test_bad_sequences(model, new, change, message):
    with pytest.raises(ValueError, match=message):
        clone(model).fit(new | change)


def test_bad_calls(model, new):
    with pytest.raises(NotImplementedError, match="names the sequences"):
        model.predict(new, "run")
    with pytest.raises(ValueError, match="steps must be a positive integer"):
        model.forecast(new, 0)
