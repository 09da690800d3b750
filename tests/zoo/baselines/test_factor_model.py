"""Low-rank conditioning against dense Gaussian formulas."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from mvh.zoo._gaussian import conditional_means
from mvh.zoo.baselines.factor_model import FactorModel


def random_model(rng, width, k):
    model = FactorModel(rng.standard_normal(width), rng.standard_normal((width, k)), rng.uniform(0.1, 2, width))
    return model, model.loadings @ model.loadings.T + np.diag(model.noise)


def dense_conditional(model, covariance, row):
    seen = ~np.isnan(row)
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen]).T
    return model.mean + gain @ (row - model.mean)[seen], covariance - gain @ covariance[seen]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 7), st.integers(1, 9), st.floats(0, 1), st.integers(0, 1000))
def test_conditionals_and_likelihood_match_dense_formulas(width, k, fraction, seed):
    rng = np.random.default_rng(seed)
    model, covariance = random_model(rng, width, k)
    x = np.where(rng.random((12, width)) < fraction, np.nan, rng.standard_normal((12, width)))
    for row, mean, variance, density in zip(
        x, model.expected(x), model.variance(x), model.log_likelihood(x), strict=True
    ):
        expected_mean, expected_covariance = dense_conditional(model, covariance, row)
        np.testing.assert_allclose(mean, expected_mean, atol=1e-9)
        np.testing.assert_allclose(variance, np.diag(expected_covariance), atol=1e-9)
        seen = ~np.isnan(row)
        distribution = multivariate_normal(model.mean[seen], covariance[np.ix_(seen, seen)]) if seen.any() else None
        np.testing.assert_allclose(density, distribution.logpdf(row[seen]) if distribution else 0, atol=1e-9)


def test_samples_have_the_conditional_moments():
    rng, n = np.random.default_rng(0), 40_000
    model, covariance = random_model(rng, 4, 3)
    x = np.array([[np.nan, 1, np.nan, np.nan], [np.nan, np.nan, 2, np.nan], [np.nan] * 4, [np.nan, np.nan, 0, 1]])
    for row, draws in zip(x, model.sample(x, n, rng).swapaxes(0, 1), strict=True):
        mean, expected = dense_conditional(model, covariance, row)
        np.testing.assert_allclose(draws.mean(axis=0), mean, atol=4.5 * np.sqrt(expected.max() / n))
        np.testing.assert_allclose(np.cov(draws.T), expected, atol=4.5 * expected.max() * np.sqrt(2 / n))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 7), st.integers(1, 9), st.floats(0, 1), st.integers(0, 1000))
def test_means_from_a_low_rank_precision_match_dense_formulas(width, k, fraction, seed):
    rng = np.random.default_rng(seed)
    root = rng.standard_normal((width, k))
    root *= 0.9 / np.linalg.norm(root, 2)
    covariance = np.linalg.inv(np.eye(width) - root @ root.T)
    centred = FactorModel(np.zeros(width), root, np.ones(width))
    x = np.where(rng.random((12, width)) < fraction, np.nan, rng.standard_normal((12, width)))
    expected = [dense_conditional(centred, covariance, row)[0] for row in x]
    np.testing.assert_allclose(conditional_means(root, x), expected, atol=1e-9)
