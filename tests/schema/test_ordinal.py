"""Ordinal columns: their levels, the `Ordinal` family, and one distribution behind every answer."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import mvh
from mvh import zoo
from mvh.families.names import from_json, to_json
from mvh.families.ordinal import Ordinal
from mvh.schema.levels import Levels

GRADES = ["poor", "fair", "good"]


def survey(n, seed=0):
    """One trait shows in a rating, a grade, a zero-inflated debt and two plain numbers."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 1)) * 0.85 + 0.53 * rng.normal(size=(n, 5))
    grade = pd.Categorical.from_codes(np.digitize(z[:, 1], [-0.8, 0.4]), GRADES, ordered=True)
    answers = {"rating": np.digitize(z[:, 0], [-1.5, -0.7, 0, 1]) + 1, "grade": grade}
    answers["debt"] = np.where(z[:, 2] > 0, 100 * np.exp(z[:, 2]), 0)
    return {"x": pd.DataFrame(z[:, 3:], columns=["u", "v"]), "answers": pd.DataFrame(answers)}


class Classes(mvh.Energy):
    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"k": mvh.Categorical(1, classes=6)}
        self.own = nnx.Dict({name: mvh.Unary(family) for name, family in self.blocks.items()})
        self.links = nnx.Dict({name: mvh.Coupling(f, self.hidden["k"], rngs=rngs) for name, f in views.items()})

    def energy(self, s):
        own = sum(term(s[name]) for name, term in self.own.items())
        return own + sum(term(s[name], s["k"]) for name, term in self.links.items())


@pytest.fixture(scope="module", params=["levels", "scores"])
def model(request):
    options = {"families": {"answers": "ordinal"}, "random_state": 0}
    if request.param == "scores":
        return zoo.LinearGaussian(1, 0, **options).fit(survey(600))
    return mvh.EnergyModel(Classes, trainer=mvh.ExactLikelihood(), epochs=60, learning_rate=0.05, **options).fit(
        survey(600)
    )


def test_ordinal_columns_are_predicted_in_the_callers_terms(model):
    new = survey(300, seed=1)
    mean, std = model.predict({"x": new["x"]}, "answers", return_std=True)
    truth = new["answers"]
    assert model.families_["answers"] == "ordinal" and mean["grade"].dtype == truth["grade"].dtype
    assert np.mean(mean["grade"] == truth["grade"]) > 0.55 and std["grade"].isna().all()
    for name, share in ("rating", 0.8), ("debt", 0.9):  # Six classes can't reach into the debts' long tail.
        assert np.sqrt(np.mean((mean[name] - truth[name]) ** 2)) < share * truth[name].std()
    assert mean["rating"].between(1, 5).all() and mean["debt"].min() >= 0
    p = model.predict_proba({"x": new["x"]}, "answers")
    np.testing.assert_allclose(p["rating"] @ p["rating"].columns.to_numpy(float), mean["rating"], atol=1e-6)
    assert p["grade"].idxmax(axis=1).tolist() == mean["grade"].tolist()


def test_draws_are_real_levels_with_the_predicted_moments(model):
    given, n = {"x": survey(3, seed=1)["x"]}, 4000
    mean, std = (frame[["rating", "debt"]].to_numpy() for frame in model.predict(given, "answers", return_std=True))
    draws = model.sample(n, given=given, random_state=0)["answers"]
    assert set(draws[..., 0].ravel()) <= {1, 2, 3, 4, 5} and set(draws[..., 1].ravel()) == set(GRADES)
    numbers = draws[..., [0, 2]].astype(float)
    assert np.all(np.abs(numbers.mean(axis=0) - mean) < 4.5 * std / np.sqrt(n))
    np.testing.assert_allclose(numbers.std(axis=0), std, rtol=0.2)
    good = model.predict_proba(given, "grade")["good"]
    np.testing.assert_allclose(np.mean(draws[..., 1] == "good", axis=0), good, atol=4.5 * 0.5 / np.sqrt(n))


def test_the_likelihood_is_the_predicted_distribution(model):
    debts = model.schema_.views["answers"].levels[2]
    step = (debts.high - debts.low)[1:, None] / 50
    grid = np.r_[0, (debts.low[1:, None] + step * (np.arange(50) + 0.5)).ravel()]
    x = pd.DataFrame({"u": 0.5, "v": 1.0}, range(len(grid)))
    answers = pd.DataFrame({"rating": np.nan, "grade": None, "debt": grid})
    density = np.exp(model.score_samples({"x": x, "answers": answers}) - model.score_samples({"x": x}))
    mass = density * np.r_[1, np.repeat(step, 50)]
    mean, std = (part.iloc[0] for part in model.predict({"x": x}, "debt", return_std=True))
    assert [mass.sum(), mass @ grid, np.sqrt(mass @ (grid - mean) ** 2)] == pytest.approx([1, mean, std], rel=0.01)


def test_new_values_are_accepted_and_levels_are_stored(model, tmp_path):
    new = survey(3, seed=1)
    new["answers"] = new["answers"].assign(rating=[2.5, 0, 9], debt=[-1, 1e-3, 1e6])
    assert np.isfinite(model.score_samples(new)).all() and model.score_samples(new).idxmin() == 2
    model.save(tmp_path / "m.mvh")
    for copy in mvh.load(tmp_path / "m.mvh", energy=Classes), pickle.loads(pickle.dumps(model)):
        pd.testing.assert_series_equal(copy.score_samples(new), model.score_samples(new))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(5, 2000), st.sampled_from([0, 0.6]), st.sampled_from([None, 0, -1]))
def test_levels_keep_the_mean_of_any_column_and_their_draws_agree(seed, n, zeros, digits):
    rng = np.random.default_rng(seed)
    x = np.r_[0, 70, rng.lognormal(3, 1, n) * (rng.random(n) >= zeros)]
    x = x if digits is None else x.round(digits)
    levels = Levels.learn(*np.unique(x, return_counts=True))
    np.testing.assert_array_equal(np.bincount(levels.index(x).astype(int)), levels.count)
    assert levels.mean(levels.frequencies) == pytest.approx(x.mean(), abs=0.05 * x.std())
    chosen = rng.choice(len(levels), 20_000, p=levels.frequencies)
    draws = levels.draw(chosen, rng)
    np.testing.assert_array_equal(levels.index(draws), chosen)
    assert abs(draws.mean() - levels.mean(levels.frequencies)) < 5 * levels.std(levels.frequencies) / np.sqrt(20_000)
    if levels.whole and digits == 0:
        support = np.arange(x.min(), x.max() + 1)
        index = levels.index(support).astype(int)
        inside = (support >= levels.low[index]) & (support <= levels.high[index])
        mass = inside * levels.frequencies[index] * np.exp(levels.log_density_within(support))
        assert mass.sum() == pytest.approx(1)
        assert np.sqrt(mass @ (support - mass @ support) ** 2) == pytest.approx(levels.std(levels.frequencies))


def test_a_coupling_acts_on_the_scores():
    family = Ordinal(2, classes=3, scores=[[-1, 0, 2], [0, 1, 1]])
    assert from_json(json.loads(json.dumps(to_json(family)))) == family != Ordinal(2, classes=3)
    term = mvh.Coupling(family, mvh.Gaussian(1), rngs=nnx.Rngs(0))
    term.weight[...] = jnp.array([[3.0], [5.0]])
    assert term(jnp.eye(3)[jnp.array([2, 1])], jnp.ones(1)) == -11
    with pytest.raises(ValueError, match="must not decrease"):
        Ordinal(1, classes=2, scores=[1, 0])


def test_a_model_chooses_the_families_that_the_user_leaves_open():
    class Binned(zoo.MeanBaseline):
        _takes_levels = True

        def _default_family(self, column):
            assert (column.n_rows, column.n_columns) == (600, 5)
            return "ordinal" if column.view == "answers" else None

    views = survey(600)
    model = Binned(families={"rating": "poisson"}).fit(views)
    assert model.families_ == {"x": "gaussian", "answers": "poisson+ordinal"}
    assert list(model.predict_proba({"x": views["x"]}, "answers").columns.levels[0]) == ["grade"]
    assert model.predict({"x": views["x"]}, "debt")[0] == pytest.approx(views["answers"]["debt"].mean(), rel=0.01)


def test_an_instance_is_checked_and_text_has_no_order():
    ratings = np.array([[1, 2], [2, 3], [3, 3], [1, 2]] * 3)
    model = zoo.MeanBaseline(families=Ordinal(2, classes=3)).fit(ratings)
    np.testing.assert_allclose(model.impute(np.full((1, 2), np.nan))["view0"], [[1.75, 2.5]], atol=1e-6)
    with pytest.raises(ValueError, match="has 3 levels"):
        zoo.MeanBaseline(families=Ordinal(2, classes=2)).fit(ratings)
    with pytest.raises(ValueError, match=r"'grade'.*ordered=True"):
        zoo.MeanBaseline(families={"grade": "ordinal"}).fit(survey(50)["answers"].astype({"grade": str}))
