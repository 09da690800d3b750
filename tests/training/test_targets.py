"""The NumPy parts of a start that has a target, against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import mvh
from mvh._encoded import Encoded
from mvh._streams import as_stream
from mvh.estimators.fitting import validation_split
from mvh.schema.schema import Schema
from mvh.zoo.factor_mixture import missing as targets
from mvh.zoo.factor_mixture.components import principal_components
from mvh.zoo.factor_mixture.estimate import Smoothing, class_mixture_components, fit_factors
from mvh.zoo.factor_mixture.labels import tempered


def test_tempering_divides_the_log_odds_and_keeps_the_covariance():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    x = rng.normal(size=(400, 5)) @ rng.normal(size=(5, 5)) + 2 * labels[:, None]
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    start = fit_factors([x], Smoothing((1.0,)), 2, [3], 2, np.eye(2)[labels])

    def law(start):
        loadings, noise = start.joined()
        means, within = start.centres @ start.shared[0].T, loadings @ loadings.T + np.diag(noise)
        return np.linalg.solve(within, means[1] - means[0]), within + means.T * start.weights @ means

    (slope, total), (cooler, kept) = law(start), law(tempered(start, [0], 3.0))
    assert_allclose(cooler, slope / 3, atol=1e-6)
    assert_allclose(kept, total, atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(sizes=st.lists(st.integers(0, 12), min_size=2, max_size=4), extra=st.integers(0, 30), near=st.integers(0, 5))
def test_prototypes_keep_the_classes_shares_and_overstate_no_variance(sizes, extra, near):
    labels = np.eye(len(sizes))[np.repeat(np.arange(len(sizes)), np.add(sizes, np.arange(len(sizes)) == 0))]
    x = np.random.default_rng(extra).normal(size=(len(labels), 3)) + labels.argmax(axis=1)[:, None]
    components = principal_components([x - x.mean(axis=0)])
    found = class_mixture_components(components, labels, len(sizes) + extra, near)
    assert len(found.weights) == len(sizes) + extra and found.class_probabilities.max(axis=0).min() > 0.99
    assert_allclose(found.weights @ found.class_probabilities, labels.mean(axis=0), atol=5e-3)
    assert np.linalg.eigvalsh(components.covariance - found.covariance).min() > -0.01


def test_the_first_shared_unit_goes_to_the_classes_however_strong_a_common_factor_is():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    a, b = rng.normal(size=(2, 400, 3)) + 5 * rng.normal(size=(400, 1)) * [0, 1, 1]
    a[:, 0] += labels
    tables = [(x - x.mean(axis=0)) / x.std(axis=0) for x in (a, b)]
    start = fit_factors(tables, Smoothing((1.0, 1.0), 0.01), 1, [2, 2], 2, np.eye(2)[labels])
    found = start.shared[0] @ (start.centres[1] - start.centres[0])
    assert_allclose(found, tables[0][1::2].mean(axis=0) - tables[0][::2].mean(axis=0), atol=0.02)


def completed(x, labels, known):
    views = {"x": mvh.Gaussian(x.shape[1]), "y": mvh.Bernoulli(1)}
    data = {"x": x.astype(np.float32), "y": np.where(known, labels, np.nan)[:, None].astype(np.float32)}
    return targets.complete_target(views, data, ("y",)).data["y"][:, 0]


def test_labels_spread_along_clusters_only_if_they_follow_them():
    rng, ring = np.random.default_rng(0), np.arange(400) % 2
    angle = rng.uniform(0, 2 * np.pi, 400)
    x = (1 + ring)[:, None] * np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, 0.05, (400, 2))
    known = np.arange(400) < 16
    class_probabilities = completed(x, ring, known)
    assert_array_equal(class_probabilities[known], ring[known])
    assert np.mean((class_probabilities > 0.5) == ring) > 0.95
    assert np.mean((completed(x, x[:, 0] > 0, known) > 0.5) == (x[:, 0] > 0)) > 0.85


def test_spread_chances_are_near_the_true_ones():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 3))
    truth = special.expit(2 * x[:, 0])
    class_probabilities = completed(x, rng.random(600) < truth, np.arange(600) < 300)
    assert np.abs(class_probabilities - truth)[300:].mean() < 0.08


@pytest.mark.parametrize("most", [1, 7, 64, 10_000])
def test_labelled_rows_are_evenly_spaced(most):
    y = np.where(np.arange(30_000) % 11 == 3, 1.0, np.nan)[:, None]
    rows, every = Encoded({"y": as_stream(y)}).observed_rows(["y"], most), np.flatnonzero(y == 1)
    assert min(most // 2, len(every)) <= len(rows) <= most
    assert any(np.array_equal(rows, every[:: 2**k]) for k in range(13))


def test_a_sample_of_many_rows_keeps_few_labels_and_rare_classes():
    n, views = 60_000, {"x": mvh.Gaussian(1), "y": mvh.Categorical(1, classes=3)}
    x, y = np.arange(n, dtype=np.float32)[:, None], np.eye(3, dtype=np.float32)[np.arange(n) % 2][:, None]
    y[50_001] = [0, 0, 1]
    sample = targets.target_sample(views, {"x": as_stream(x), "y": as_stream(y)}, ["y"])
    assert len(sample["x"]) <= 20_000 and 50_001 in sample["x"]
    y[np.arange(n) % 1000 != 1] = np.nan
    sample = targets.target_sample(views, {"x": as_stream(x), "y": as_stream(y)}, ["y"])
    assert np.nansum(sample["y"]) == 60 and 19_000 < len(sample["x"]) <= 20_000


def test_early_stopping_holds_out_labelled_rows_or_none():
    data = {"x": np.zeros((2000, 1), np.float32), "y": np.full((2000, 1), np.nan, np.float32)}
    plain = Schema.of_blocks(dict.fromkeys(data, mvh.Gaussian(1)), data)
    schema = Schema(plain.views, plain.stems, plain.means, "y")
    data["y"][7::100] = 1
    assert not len(validation_split(schema, Encoded(data), 0).held)
    data["y"][7::25] = 1
    assert_array_equal(data["y"][validation_split(schema, Encoded(data), 0).held], np.ones((10, 1)))
