"""The factor start against the truth that generated its data, and against dense Gaussian algebra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg

from mvh._folds import Grouping
from mvh.zoo.factor_mixture.components import principal_components
from mvh.zoo.factor_mixture.estimate import Smoothing, find_mixture_components, fit_factors, smoothed_mixture
from mvh.zoo.factor_mixture.intervals import noise_multiples
from mvh.zoo.factor_mixture.missing import imputed_tables
from mvh.zoo.factor_mixture.validation import Fold, Search

RAW = Smoothing(cross_view=(1.0, 1.0, 1.0), shrinkage=0.003)


def factor_tables(rows, widths=(8, 6, 7), shared=2, seed=0):
    """Standardised views with `shared` factors and one private factor each, and their true correlations."""
    rng = np.random.default_rng(seed)
    private = linalg.block_diag(*(rng.normal(size=(n, 1)) for n in widths))
    loadings = np.hstack([rng.normal(size=(sum(widths), shared)), private, 0.7 * np.eye(sum(widths))])
    loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
    x = rng.normal(size=(rows, loadings.shape[1])) @ loadings.T
    return np.split(x - x.mean(axis=0), np.cumsum(widths)[:-1], axis=1), loadings @ loadings.T


def total_covariance(start):
    loadings, noise = start.joined()
    centres = start.centres @ np.vstack(start.shared).T
    return loadings @ loadings.T + np.diag(noise) + centres.T * start.weights @ centres


@pytest.mark.parametrize("prototypes", [0, 200])
def test_the_start_has_the_covariance_that_made_the_data(prototypes):
    tables, truth = factor_tables(4000)
    smoothing = Smoothing(RAW.cross_view, RAW.shrinkage, neighbours=64)
    start = fit_factors(tables, smoothing, 5 if prototypes else 2, [1, 1, 1], prototypes)
    assert_allclose(total_covariance(start), truth, atol=5 * np.sqrt(2 / 4000))
    assert_allclose(start.weights @ start.centres, 0, atol=1e-6)


def test_the_search_finds_the_sizes_and_no_prototypes_in_gaussian_data():
    choice = Search(factor_tables(800)[0], Grouping(800), 400).choose(None)
    assert (choice.n_shared, choice.smoothing.neighbours) == (2, 0) and choice.n_private <= 3


def test_the_search_uses_prototypes_where_no_line_fits():
    rng = np.random.default_rng(0)
    t = rng.uniform(-1, 1, (400, 1))
    tables = [np.hstack([f(t) + 0.1 * rng.normal(size=(400, 1)) for _ in range(3)]) for f in (np.positive, np.square)]
    choice = Search([(x - x.mean(axis=0)) / x.std(axis=0) for x in tables], Grouping(400), 400).choose(None)
    # The square follows from the line, and not the line from the square; a covariance would explain neither.
    assert choice.smoothing.neighbours and 0.3 < choice.score < 0.55


def test_a_fold_scores_the_mixtures_true_conditional_mean():
    tables, held = factor_tables(200)[0], np.arange(200) % 5 == 0
    fold, smoothing = Fold(tables, held, 30), Smoothing((1.0, 0.8, 0.55), 0.1, 0.3, neighbours=16)
    mixture, x = fold.mixture(smoothing), fold.scores
    y, seen = fold.components.spans[0], slice(8, None)
    offsets = x[:, None, seen] - mixture.centres[:, seen]
    solved = offsets @ np.linalg.inv(mixture.within[seen, seen])
    weights = mixture.weights * np.exp(-0.5 * np.sum(solved * offsets, axis=2))
    means = mixture.centres[:, y] + solved @ mixture.within[seen, y]
    predicted = np.einsum("nk,nkd->nd", weights / weights.sum(axis=1, keepdims=True), means)
    assert_allclose(fold.squared_errors(mixture, smoothing)[0, 0], np.mean((predicted - x[:, y]) ** 2), rtol=1e-3)


def test_completion_restores_covariances_that_means_would_halve():
    tables, truth = factor_tables(3000)
    rng = np.random.default_rng(1)
    gappy = [np.where((rng.random((3000, 1)) < 0.3) | (rng.random(x.shape) < 0.15), np.nan, x) for x in tables]
    filled = np.hstack(imputed_tables(gappy, Grouping(3000), lambda part: fit_factors(part, RAW, 2, [1, 1, 1], 0)))
    seen = ~np.isnan(joined := np.hstack(gappy))
    assert_allclose(filled[:3000][seen], joined[seen], atol=1e-9)
    assert_allclose(np.cov(filled.T), truth, atol=0.15)
    assert np.abs(np.cov(np.nan_to_num(joined).T) - truth).max() > 0.4


def test_calibration_leaves_a_true_model_alone_and_undoes_inflated_noise():
    tables = factor_tables(1000, widths=(30, 30, 30))[0]
    true = noise_multiples(tables, Grouping(1000), lambda part, _: fit_factors(part, RAW, 2, [1, 1, 1], 0))
    assert np.abs(true[:, 0]).max() < 0.15

    def inflated(part, _):
        start = fit_factors(part, RAW, 2, [1, 1, 1], 0)
        start.noise[:] = [2 * noise for noise in start.noise]
        return start

    assert_allclose(noise_multiples(tables, Grouping(1000), inflated)[:, 0], -0.5, atol=0.1)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    rows=st.integers(3, 40),
    widths=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    levels=st.sampled_from([2, 1000]),
    damping=st.sampled_from([0.0, 1.0]),
    cross_view=st.sampled_from([0.1, 1.0]),
)
def test_any_table_gives_a_proper_mixture(rows, widths, levels, damping, cross_view):
    rng = np.random.default_rng(rows)
    tables = [rng.integers(levels, size=(rows, n)) / levels for n in widths]
    tables = [x - x.mean(axis=0) for x in tables]
    components = principal_components(tables)
    smoothing = Smoothing((cross_view, 1.0, 0.55)[: len(widths)], 0.003, damping, neighbours=2)
    mixture = smoothed_mixture(components, smoothing, find_mixture_components(components, rows, 2))
    assert np.linalg.eigvalsh(mixture.within)[0] > 0 and np.isclose(mixture.weights.sum(), 1)
    start = fit_factors(tables, smoothing, 4, [2] * len(widths), rows)
    assert np.linalg.eigvalsh(total_covariance(start))[0] > 0
