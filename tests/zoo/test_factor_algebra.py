"""The shortcuts in the default model's estimate, each against the plain formula."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

import mvh
from mvh.zoo import _threads
from mvh.zoo._linalg import floored
from mvh.zoo.factor_mixture import components, estimate
from mvh.zoo.factor_mixture.estimate import Smoothing
from mvh.zoo.factor_mixture.validation import Fold

QUICK = settings(max_examples=20, derandomize=True, deadline=None)


def covariance(rng, n):
    x = rng.normal(size=(n + 2, n))
    return x.T @ x / n


def tables(rows, widths=(3, 5, 2)):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(rows, 2))
    found = [np.sin(z @ rng.normal(size=(2, n))) + 0.3 * rng.normal(size=(rows, n)) for n in widths]
    return [stats.zscore(x) for x in found]


@QUICK
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(0, 99))
def test_eigenpairs_under_a_block_diagonal_metric(sizes, seed):
    rng = np.random.default_rng(seed)
    blocks, matrix = [covariance(rng, n) for n in sizes], covariance(rng, sum(sizes))
    metric = linalg.block_diag(*blocks)
    values, vectors = estimate._generalised_eigenpairs(matrix, blocks, 3)
    assert_allclose(values, linalg.eigvalsh(matrix, metric)[::-1][:3], rtol=1e-8)
    assert_allclose(matrix @ vectors, metric @ vectors * values, atol=1e-7)
    assert_allclose(vectors.T @ metric @ vectors, np.eye(len(values)), atol=1e-8)


@QUICK
@given(st.integers(1, 6), st.floats(0, 2))
def test_floored_clips_the_eigenvalues(n, floor):
    matrix = covariance(np.random.default_rng(n), n) - 0.1 * np.eye(n)
    assert_allclose(linalg.eigvalsh(floored(matrix, floor)), np.maximum(linalg.eigvalsh(matrix), floor), atol=1e-10)


@pytest.mark.parametrize("n_centres", [3, 12])
def test_centres_shrink_alike_whichever_gram_matrix_is_smaller(n_centres):
    rng = np.random.default_rng(0)
    centres, weights = rng.normal(size=(n_centres, 6)), rng.dirichlet(np.ones(n_centres))
    between = centres.T * weights @ centres
    total = between + covariance(rng, 6)
    explained, directions = linalg.eigh(between, total + 1e-3 * np.eye(6))
    expected = centres @ directions * explained.clip(0, 1) ** 0.25 @ np.linalg.inv(directions)
    assert_allclose(estimate._shrink_centres(centres, weights, total), expected, atol=1e-6)


@pytest.mark.parametrize("neighbours", [0, 8])
def test_a_folds_errors_are_those_of_conditioning_its_mixture(neighbours):
    fold = Fold(tables(90), np.arange(90) % 3 == 0, 20)
    smoothing = Smoothing((1.0, 0.5, 1.0), neighbours=neighbours)
    mixture, x = fold.mixture(smoothing), fold.scores
    columns = [np.arange(10)[span] for span in fold.components.spans]

    def error(wanted, seen):
        own, cross = mixture.within[np.ix_(seen, seen)], mixture.within[np.ix_(seen, wanted)]
        gaps = x[:, None, seen] - mixture.centres[:, seen]
        logits = stats.multivariate_normal(cov=own).logpdf(gaps).reshape(len(x), -1) + np.log(mixture.weights)
        means = mixture.centres[:, wanted] + gaps @ np.linalg.solve(own, cross)
        return np.mean((x[:, wanted] - np.einsum("rk,rkc->rc", special.softmax(logits, axis=1), means)) ** 2)

    from_others = [error(wanted, np.setdiff1d(np.arange(10), wanted)) for wanted in columns]
    from_one = [np.mean([error(wanted, seen) for seen in columns if seen is not wanted]) for wanted in columns]
    assert_allclose(fold.squared_errors(mixture, smoothing)[:2], [from_others, from_one], rtol=1e-4)


@pytest.mark.parametrize(("shape", "most"), [((40, 12), 256), ((12, 40), 256), ((60, 50), 4), ((50, 60), 4)])
def test_principal_components_on_the_device_are_those_of_the_svd(shape, most, monkeypatch):
    """With at most four components, the last two tables are large enough for the randomised method."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(shape[0], 4)) * [9, 7, 5, 3] @ rng.normal(size=(4, shape[1])) + rng.normal(size=shape)
    table -= table.mean(axis=0)
    monkeypatch.setattr(components, "_LEAST_DEVICE_WORK", 0)
    monkeypatch.setattr(components, "MAX_COMPONENTS", most)
    found = components.principal_components([table])
    axes, (_, values, rows) = found.axes[0], np.linalg.svd(table, full_matrices=False)
    assert_allclose(axes.T @ axes, np.eye(axes.shape[1]), atol=1e-5)
    assert_allclose(np.abs(rows[:4] @ axes[:, :4]), np.eye(4), atol=1e-3)
    assert_allclose(found.covariance, np.diag(values[:most] ** 2) / len(table), rtol=1e-4, atol=0.01)
    assert_allclose(found.residual_variance, np.sum(values[most:] ** 2) / len(table), atol=0.01)


@pytest.mark.parametrize("shape", [(60, 50), (50, 60)])
def test_randomised_axes_are_scikit_learns_even_in_noise(shape):
    table = np.random.default_rng(0).normal(size=shape)
    expected = randomized_svd(table, 5, n_iter=3, random_state=0)[2]
    assert_allclose(np.abs(expected @ components._randomised_axes(table.astype(np.float32), 5)), np.eye(5), atol=1e-3)


def test_threads_follow_the_openmp_limit_and_dont_nest():
    def names(_):
        return [threading.current_thread(), *_threads.concurrently(lambda _: threading.current_thread(), "ab", 1e9)]

    with threadpool_limits(1, "openmp"):
        assert {*np.ravel(_threads.concurrently(names, range(3), 1e9))} == {threading.current_thread()}
    with threadpool_limits(3, "openmp"):
        for own, *inner in _threads.concurrently(names, range(3), 1e9):
            assert own is not threading.current_thread() and inner == [own, own]


@pytest.mark.parametrize("rows", [100, 1600])
def test_a_fit_is_the_same_on_any_number_of_threads(rows, monkeypatch):
    """The larger data has one fold, whose views are then divided among the threads."""
    monkeypatch.setattr(_threads, "_LEAST_WORK", 0)
    views, answers = dict(zip("xyz", tables(rows), strict=True)), []
    for n_threads in 1, 3:
        monkeypatch.setattr(_threads, "_most_threads", lambda n=n_threads: n)
        answers.append(mvh.zoo.MultiViewHarmonium(random_state=0).fit(views).predict(views, "y", return_std=True))
    assert_array_equal(*answers)
