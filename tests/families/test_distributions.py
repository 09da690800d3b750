import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from mvh.families import Binomial, Categorical, Gaussian, Natural, NoisyReLU, Poisson, TruncatedGaussian
from tests.families.helpers import TABLE, TAILS, every_family, every_law, natural, truncated_normal

DRAWS = 20_000
FALSE_ALARM = 1e-4  # for each family, over all its units

# check_family runs on every family too, but leaves out a noisy ReLU's density and a matched variance.
of_a_gaussian_kind = pytest.mark.parametrize(("family", "field", "law"), [row for row in TABLE if row[0].quadratic])


@functools.partial(jax.jit, static_argnums=2)
def evaluate(family, nat, n):
    """Everything a family computes, and the gradients of each, in one compiled function."""

    def parts(nat):
        batch = jax.tree.map(lambda a: jnp.broadcast_to(a, (n, *a.shape)), nat)
        x = family.sample(jax.random.key(0), batch)
        return {
            "x": x,
            "log_prob": family.log_prob(nat, jax.lax.stop_gradient(x)),
            "mean": family.mean(nat),
            "variance": family.variance(nat),
            "log_partition": family.log_partition(nat),
        }

    values, pull = jax.vjp(parts, nat)
    slope = jax.grad(lambda nat: family.log_partition(nat).sum())(nat).field
    return values | {"log_base": family.log_base(values["x"]), "slope": slope}, pull(
        jax.tree.map(jnp.ones_like, values)
    )


def run(family, field, **options):
    return jax.tree.map(lambda a: np.asarray(a, float), evaluate(family, natural(family, field, **options), DRAWS))


@every_law
def test_draws_follow_the_distribution(family, field, law):
    x, law = run(family, field)[0]["x"], law(field)
    # Spreading each atom uniformly over its share of the distribution function makes any distribution uniform.
    upper = law.cdf(x)
    lower = law.cdf(x - 1) if family.discrete else np.where(x == 0, 0, upper)
    uniform = lower + np.random.default_rng(0).random(x.shape) * (upper - lower)
    assert stats.kstest(uniform.reshape(DRAWS, -1), "uniform").pvalue.min() > FALSE_ALARM / family.size


@every_law
def test_moments(family, field, law):
    got, law = run(family, field)[0], law(field)
    mean, variance = law.mean(), law.var()
    if isinstance(family, NoisyReLU):
        grid = np.linspace(0, 8, 40_001)[:, None]
        mean, square = (integrate.simpson(grid**k * law.pdf(grid), x=grid[:, 0], axis=0) for k in (1, 2))
        variance = square - mean**2
    else:
        np.testing.assert_allclose(got["slope"], mean, rtol=1e-4)
    np.testing.assert_allclose(got["mean"], mean, rtol=1e-4)
    np.testing.assert_allclose(got["variance"], variance, rtol=5e-4)


@every_law
def test_log_prob_and_its_parts(family, field, law):
    got = run(family, field)[0]
    x, law = got["x"][:500], (truncated_normal if isinstance(family, NoisyReLU) else law)(field)
    if isinstance(family, Categorical):
        expected = np.log((x * law.mean()).sum(-1))
    else:
        expected = law.logpmf(x) if family.discrete else law.logpdf(x)
    large_counts = family.discrete * 2e-6 * np.sqrt(family.per_unit(law.var()))  # the rounding of the field itself
    assert np.all(np.abs(got["log_prob"][:500] - expected) < 1e-4 + 4 * large_counts)

    exponent = family.per_unit(field * x - (2 * x**2 if family.quadratic else 0))
    terms = np.broadcast_arrays(exponent, got["log_base"][:500], -got["log_partition"])
    rounding = 1e-6 * (np.abs(terms).sum(0) + 10 * getattr(family, "trials", 0))
    assert np.all(np.abs(sum(terms) - expected) < 1e-4 + rounding)


def assert_in_support(family, x):
    assert isinstance(family, Gaussian) or np.all(x >= 0)
    assert not family.discrete or np.all(x == np.round(x))
    assert np.all(x <= (np.inf if family.n_values is None else family.n_values - 1))
    assert not isinstance(family, Categorical) or np.all(x.sum(-1) == 1)


@every_family
@settings(derandomize=True, deadline=None, max_examples=5)
@given(fields=st.lists(st.floats(-1000, 1000), min_size=4, max_size=4), precision=st.sampled_from([1, 1e-3, 1e3]))
def test_extreme_fields_stay_finite(family, fields, precision):
    got, gradients = run(family, np.reshape([-1000, 1000, -100, 100, *fields], family.shape), precision=precision)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves((got, gradients)))
    assert_in_support(family, got["x"])
    assert np.all(got["variance"] >= 0)
    assert isinstance(family, Gaussian) or np.all(got["mean"] >= 0)


@every_family
def test_a_nan_field_gives_nan_draws_in_its_unit_alone(family):
    field = np.zeros(family.shape)
    field.flat[0] = np.nan
    x = run(family, field)[0]["x"]
    assert np.isnan(x[:, 0]).all()
    assert np.isfinite(x[:, 1:]).all()


@pytest.mark.parametrize("family", [Gaussian(8), TruncatedGaussian(8), NoisyReLU(8)], ids=repr)
def test_a_negative_precision_gives_nan(family):
    got = run(family, TAILS, precision=-1.0)[0]
    assert all(np.isnan(got[name]).all() for name in ("x", "mean", "variance", "log_partition"))


def test_truncated_gaussian_keeps_its_digits_far_out():
    for fields in np.array_split(-np.geomspace(1, 1000, 32), 4):
        got = run(TruncatedGaussian(8), fields, precision=1.0)[0]
        grid = np.linspace(0, 40, 20_001)[:, None] / -fields
        m0, m1, m2 = (
            integrate.simpson(grid**k * np.exp(fields * grid - grid**2 / 2), x=grid, axis=0) for k in range(3)
        )
        np.testing.assert_allclose(got["log_partition"], np.log(m0), atol=1e-5)
        np.testing.assert_allclose(got["mean"], m1 / m0, rtol=3e-5)
        np.testing.assert_allclose(got["variance"], m2 / m0 - (m1 / m0) ** 2, rtol=5e-4)


def test_truncated_gaussian_without_curvature_is_exponential():
    rate = np.geomspace(0.01, 100, 8)
    got = run(TruncatedGaussian(8), -rate, precision=0.0)[0]
    np.testing.assert_allclose(got["mean"], 1 / rate, rtol=1e-5)
    np.testing.assert_allclose(got["log_partition"], -np.log(rate), atol=1e-5)
    assert stats.kstest((got["x"] * rate).ravel(), "expon").pvalue > FALSE_ALARM


def test_counts_outside_and_between_the_integers():
    x = np.array([-1.0, 0.25, 3.5, 12.5])
    expected = [-np.inf, *(v - np.e - np.log(integrate.quad(lambda t, v=v: t**v / np.exp(t), 0, 99)[0]) for v in x[1:])]
    np.testing.assert_allclose(jax.jit(Poisson(4).log_prob)(Natural(np.ones(4)), x), expected, rtol=1e-5)
    np.testing.assert_array_equal(jax.jit(Binomial(2, trials=3).log_base)(np.array([-1.0, 4.0])), -np.inf)


@of_a_gaussian_kind
def test_numpyro_distribution_agrees(family, field, law):
    got = run(family, field)[0]

    @jax.jit
    def through_numpyro(nat, x):
        distribution = family.distribution(nat)
        assert distribution.batch_shape == family.unit_shape
        draws = jax.eval_shape(lambda: distribution.sample(jax.random.key(0), (3,)))
        assert draws.shape == (3, *family.shape)
        return distribution.mean, distribution.variance, distribution.log_prob(x)

    x, expected = got["x"][:50], got["log_prob"][:50]
    mean, variance, log_prob = through_numpyro(natural(family, field), x)
    if isinstance(family, NoisyReLU):
        expected = np.where(x == 0, law(field).logcdf(0), law(field).logpdf(x))
    np.testing.assert_allclose(mean, got["mean"], rtol=1e-5)
    np.testing.assert_allclose(variance, got["variance"], rtol=1e-2)
    if x.max() < 100:  # NumPyro's own counts lose digits to cancellation beyond
        np.testing.assert_allclose(log_prob, expected, atol=1e-4)


@of_a_gaussian_kind
def test_match_recovers_the_moments(family, field, law):
    got = run(family, np.clip(field, -4, 8))[0]

    @jax.jit
    def round_trip(mean, variance):
        matched = family.match(mean, variance)
        return matched, family.mean(matched), family.variance(matched)

    _, mean, variance = round_trip(got["mean"], got["variance"])
    np.testing.assert_allclose(mean, got["mean"], rtol=1e-3, atol=2e-4)
    if getattr(family, "learn_variance", False):
        np.testing.assert_allclose(variance, got["variance"], rtol=1e-2)
    constant = np.reshape([0.0, 1.0] * 4, family.shape)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(round_trip(constant, 0 * constant)))
