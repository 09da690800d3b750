import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from scipy import special, stats

import mvh
from mvh import zoo
from mvh.training.mixtures import MixtureLikelihood, sole_mixture


def loans(n, seed):
    """Debt is zero for those who rent, and its size and the kind of job depend on age in no linear way."""
    rng = np.random.default_rng(seed)
    age = rng.uniform(20, 70, n)
    owns = rng.random(n) < special.expit((age - 40) / 5)
    job = np.where(np.abs(age - 45) + rng.normal(0, 3, n) < 12, "fixed", "casual")
    debt = owns * np.exp(rng.normal(5 - ((age - 45) / 15) ** 2, 0.2))
    return pd.DataFrame({"age": age, "home": np.where(owns, "own", "rent"), "job": job, "debt": debt})


def test_the_batch_likelihood_is_a_sum_over_the_components():
    views = {"x": mvh.Gaussian(2), "b": mvh.Bernoulli(2), "c": mvh.Categorical(1, classes=3)}
    energy = zoo.ContinuousMixture.Energy(views, rngs=nnx.Rngs(0), n_hidden=2, n_points=8, layers=(3,))
    energy = jax.tree.map(lambda x: 10 * x if x.shape[:1] == (3,) else x, energy)
    term = sole_mixture(energy)
    naturals = {name: natural for name, (_, natural) in term._emissions(None)[1].items()}
    law = stats.norm(naturals["x"].field / naturals["x"].precision, naturals["x"].precision ** -0.5)
    p, q = special.expit(naturals["b"].field), special.softmax(naturals["c"].field[:, 0], axis=1)
    terms = np.c_[law.pdf([0.3, -1.0]), p[:, 0], 1 - p[:, 1], q[:, 2]]
    values = {"x": np.array([[0.3, -1.0]] * 2), "b": np.array([[1.0, 0.0]] * 2), "c": np.eye(3)[[[2], [2]]]}
    found = MixtureLikelihood(term, values, {"x": np.array([[False, False], [True, False]])})
    expected = np.log([terms.prod(axis=1).mean(), terms[:, 1:].prod(axis=1).mean()])
    np.testing.assert_allclose(found.log_likelihood(), expected, atol=1e-4)
    for name, columns in {"x": [0, 1], "b": [2, 3], "c": [4]}.items():
        conditionals = sum(expected[0] - np.log(np.delete(terms, j, axis=1).prod(axis=1).mean()) for j in columns)
        np.testing.assert_allclose(found.log_conditionals(name)[0], conditionals, atol=1e-4)


def test_a_binary_density_sums_to_one_and_learns_a_dependence():
    rng = np.random.default_rng(0)
    x = (rng.random((600, 1)) < 0.4) ^ (rng.random((600, 5)) < 0.1)
    model = zoo.ContinuousMixture(2, n_points=256, random_state=0).fit({"x": x})
    states = np.array(list(itertools.product([False, True], repeat=5)))
    flips = states.sum(axis=1)
    truth = 0.6 * 0.1**flips * 0.9 ** (5 - flips) + 0.4 * 0.9**flips * 0.1 ** (5 - flips)
    found = np.exp(model.score_samples({"x": states}))
    assert found.sum() == pytest.approx(1, abs=1e-4)
    assert stats.entropy(truth, found) < 0.1  # Independent columns are over a nat from it, and 600 rows allow 0.03.


def test_a_harmonium_takes_a_table_of_records_as_a_mixture(tmp_path):
    train, test = loans(800, 0), loans(400, 1)
    model = zoo.Harmonium(random_state=0).fit({"loans": train.sort_values("home")})
    assert "n_points" in model.options_
    assert np.mean(model.predict({"loans": test}, "job") == test["job"]) > 0.85
    mean, std = model.predict({"loans": test}, "debt", return_std=True)
    assert mean.min() >= 0 and np.std(mean - test["debt"]) < 0.45 * test["debt"].std()
    assert np.mean(np.abs(mean - test["debt"]) <= 1.645 * std) > 0.86
    draws = model.sample(2000)["loans"]
    assert np.mean(draws["debt"] == 0) == pytest.approx(np.mean(train["debt"] == 0), abs=0.05)
    model.save(tmp_path / "loans.mvh")
    np.testing.assert_allclose(mvh.load(tmp_path / "loans.mvh").predict({"loans": test}, "debt"), mean, rtol=1e-4)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_harmonium_has_enough_units_for_the_factors_of_one_table(labelled):
    rng = np.random.default_rng(0)
    loadings, factors = rng.normal(size=(6, 30)), rng.normal(size=(900, 6))
    table = pd.DataFrame(factors @ loadings + rng.normal(size=(900, 30))).add_prefix("x")
    table = table.assign(kind=np.where(factors[:, 0] > 0, "up", "down")) if labelled else table
    model = zoo.Harmonium(random_state=0).fit({"t": table[:600]})
    assert "n_points" not in model.options_
    best = np.linalg.inv(loadings.T @ loadings + np.eye(30))[0, 0] ** -0.5
    assert np.std(model.predict({"t": table[600:]}, "x0") - table["x0"][600:]) < 1.15 * best
