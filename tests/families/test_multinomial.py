import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import mvh
from mvh import zoo
from mvh.families import Multinomial, Natural
from mvh.families.multinomial_sampler import poisson_quantile
from mvh.inference import posterior
from mvh.inference.fixed_totals import MAX_MISSING_TOTAL, match_totals
from mvh.inference.kernels import exchange
from tests.families.harmoniums import KEY, assert_follows, bags, log_joint, pair, product

DRAWS = 4000
FIELD = np.array([0.0, 1.0, -4.0, 2.0], np.float32)
SPINS = product([-1, 1], 2)


@jax.jit
def evaluate(field, x, free):
    family = Multinomial(4)
    natural = family._condition_on(Natural(field), x, free)
    law = family.distribution(natural)
    draws = law.sample(KEY, (DRAWS,))
    return draws, law.log_prob(draws), law.mean, law.variance, family.log_partition(natural).sum(), law.log_prob(x + 20)


def law_at(total, field=FIELD, free=(True,) * 4):
    x = np.array([total, 0, 0, 0], np.float32)
    return [np.asarray(a, float) for a in evaluate(np.asarray(field, np.float32), x, np.array(free))]


@pytest.mark.parametrize("total", [1, 40, 70, 3000, 10**7])
def test_the_distribution_at_any_total_from_one_compilation(total):
    draws, log_prob, mean, variance, log_z, off_total = law_at(total)
    shares = special.softmax(FIELD.astype(float))
    assert np.all(draws.sum(1) == total)
    assert evaluate._cache_size() == 1
    for x, law in [
        (draws, stats.binom(total, shares)),
        (draws[:, 0] + draws[:, 1], stats.binom(total, shares[:2].sum())),
    ]:
        levels = law.cdf(x - 1) + np.random.default_rng(0).random(x.shape) * law.pmf(x)
        assert np.min(stats.kstest(levels, "uniform").pvalue) > 1e-4
    np.testing.assert_allclose(log_prob, stats.multinomial(total, shares).logpmf(draws), atol=1e-4 + 1e-5 * total**0.5)
    np.testing.assert_allclose([mean, variance], [total * shares, total * shares * (1 - shares)], rtol=1e-5)
    np.testing.assert_allclose(log_z, total * special.logsumexp(FIELD), rtol=1e-6)
    assert off_total == -np.inf


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    total=st.sampled_from([0, 1, 65, 10**6]),
    field=st.lists(st.floats(-1000, 1000), min_size=4, max_size=4),
    free=st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_free_columns_share_their_total_at_extreme_fields(total, field, free):
    draws, *rest, _ = law_at(total, field, (True, *free))
    assert np.all(draws.sum(1) == total)
    assert not draws[:, 1:][:, ~np.array(free)].any()
    assert all(np.isfinite(a).all() for a in rest)


def test_a_nan_field_gives_nan_draws():
    assert np.isnan(law_at(1000, [0, np.nan, 0, 0])[0]).all()


def test_the_poisson_series_meets_its_levels():
    levels = (np.arange(2**17, dtype=np.float32) + 0.5) / 2**17
    for rate in (15.0, 21.3, 1e6):
        x = np.sort(jax.jit(poisson_quantile)(levels, rate))
        assert np.abs(np.searchsorted(x, x, "right") / len(x) - stats.poisson.cdf(x, rate)).max() < 3e-5


@pytest.fixture(scope="module")
def softmax():
    """The square is constant on spins, and must not cost them their closed form."""
    return pair(Multinomial(4), mvh.Spin(2), lambda s: 0.7 * (s["h"] ** 2).sum())


def joint(energy, total):
    x, log_base = bags(4, total)
    return x, log_joint(energy, x, SPINS, log_base)


def test_free_energy_and_log_z_are_given_the_total(softmax):
    x, table = joint(softmax, 5)
    np.testing.assert_allclose(-mvh.free_energy(softmax, {"x": x}), special.logsumexp(table, 1), atol=1e-4)
    found = mvh.log_partition(KEY, softmax, totals={"x": [5, 0, 5]})
    at_zero = special.logsumexp(log_joint(softmax, 0 * x, SPINS)[0])
    np.testing.assert_allclose(found.value, [special.logsumexp(table), at_zero, special.logsumexp(table)], atol=1e-4)


@pytest.mark.parametrize(
    ("totals", "message"), [(None, "depends on the total of 'x'"), ({"x": 1.5}, "whole number"), ({"h": 2}, "views")]
)
def test_log_z_needs_a_total(softmax, totals, message):
    with pytest.raises(ValueError, match=message):
        mvh.log_partition(KEY, softmax, totals=totals)


def test_gibbs_keeps_the_total_and_the_clamped_columns(softmax):
    (x, table), clamp = joint(softmax, 5), np.zeros((DRAWS, 4), bool)
    clamp[1::2, 3] = True
    start = {"x": np.tile([4.0, 0, 0, 1], (DRAWS, 1)), "h": np.ones((DRAWS, 2))}
    draws = np.asarray(mvh.gibbs(KEY, softmax, start, steps=60, clamp={"x": clamp})["x"])
    assert_follows(draws[::2], x, special.softmax(table).sum(1))
    assert_follows(draws[1::2], x[x[:, 3] == 1], special.softmax(table[x[:, 3] == 1]).sum(1))
    with pytest.raises(ValueError, match="lacks the block 'x'"):
        mvh.conditional(softmax, "x", {"h": SPINS})


def test_exchanges_leave_a_nonlinear_conditional_invariant():
    def energy(x):
        return 0.3 * x[..., 0] * x[..., 1] - 0.5 * x[..., 2]

    def chain(key):
        start, free = np.array([1.4, 1.3, 1.3, 1], np.float32), np.arange(4) < 3
        return jax.lax.scan(lambda x, key: (exchange(key, energy, x, free), None), start, jax.random.split(key, 20))[0]

    x, log_base = bags(4, 5)
    draws = jax.jit(lambda: jax.vmap(chain)(jax.random.split(KEY, 1000)))()
    assert_follows(draws, x[x[:, 3] == 1], special.softmax((log_base - energy(x))[x[:, 3] == 1]))


def test_missing_values_take_the_total_of_their_row_and_a_missing_view_the_mean_total():
    energy, depth = pair(Multinomial(4), mvh.Spin(2), scale=0.2), 1000
    columns = log_joint(energy, np.eye(4, dtype="f"), SPINS) - (
        prior := log_joint(energy, np.zeros((4, 4), "f"), SPINS)[0]
    )
    shares, per_token = special.softmax(columns, 0).T, special.logsumexp(columns, 0)
    rows, fill = {"x": np.array([[3, 5, np.nan, np.nan], [np.nan] * 4], "f")}, {"x": np.full(4, depth / 4, "f")}
    found = posterior.moments(energy, rows, fill, ("x",), sweeps=1, variance=True, few=True)

    seen = shares[:, :2].sum(1, keepdims=True)
    weights = special.softmax(prior + 8 * per_token + np.log(shares[:, :2] / seen) @ [3, 5])
    rates = 8 * shares[:, 2:] / seen
    np.testing.assert_allclose(found.means["x"][0], [3, 5, *weights @ rates], rtol=1e-4)
    np.testing.assert_allclose(
        found.variances["x"][0, 2:], weights @ (rates + rates**2) - (weights @ rates) ** 2, rtol=1e-3
    )

    weights, counts = special.softmax(prior + MAX_MISSING_TOTAL * per_token), depth * shares
    variance = weights @ (counts * (1 - shares) + counts**2) - (weights @ counts) ** 2
    np.testing.assert_allclose([found.means["x"][1], found.variances["x"][1]], [weights @ counts, variance], rtol=1e-3)


def test_persistent_chains_take_the_totals_of_the_batch_by_rank():
    chains, data = np.array([[9.0, 1], [0, 0], [2, 2]]), np.array([[6.0, 0], [10, 10], [1, 1]])
    moved = jax.jit(lambda a, b: match_totals({"x": Multinomial(2)}, {"x": a}, {"x": b}))(chains, data)
    np.testing.assert_allclose(moved["x"], [[18, 2], [1, 1], [3, 3]])


def test_the_default_harmonium_of_counts_whose_totals_run_from_zero_to_millions(tmp_path):
    rng = np.random.default_rng(0)
    kind, shares = np.arange(90) % 2, np.array([[0.6, 0.3, 0.1, 0], [0.1, 0.3, 0.6, 0]])
    x = rng.multinomial(np.r_[0, 3, np.geomspace(30, 3e6, 88).astype(int)], shares[kind]).astype(float)
    y = 4.0 * kind[:, None] + rng.normal(size=(90, 2))
    model = zoo.MultiWingHarmonium(1, families={"x": "multinomial"}, random_state=0).fit({"x": x, "y": y})
    model.save(tmp_path / "model.mvh")
    model, typical = mvh.load(tmp_path / "model.mvh"), {"y": np.array([[0.0, 0], [4, 4]])}

    predicted = model.predict_proba(typical, "x")
    np.testing.assert_allclose(predicted, shares, atol=0.06)
    assert predicted.min() > 0
    np.testing.assert_allclose(model.predict(typical, "x"), predicted * x.sum(1).mean(), rtol=1e-3)
    assert model.score({"x": x, "y": y}) > 0.7
    every = np.vstack([bags(4, 2)[0], bags(4, 3)[0]])
    probabilities = np.exp(model.score_samples({"x": every}))
    np.testing.assert_allclose(np.bincount(every.sum(1).astype(int), probabilities)[2:], 1, rtol=1e-4)
    with pytest.raises(ValueError, match="a gap in some of its columns"):
        model.score_samples({"x": np.array([[1, 2, np.nan, 0]])})


@pytest.mark.parametrize(
    ("x", "family", "message"),
    [
        ([[1], [2]], "multinomial", "one column of counts"),
        ([[1, -2], [2, 1]], "multinomial", "takes no negative values"),
        ([[1, 2, np.nan], [2, 1, np.nan]], Multinomial(3), "no row of this multinomial view has a known total"),
    ],
)
def test_data_that_is_refused(x, family, message):
    with pytest.raises(ValueError, match=message):
        zoo.MeanBaseline(families=family).fit(np.array(x, float))
