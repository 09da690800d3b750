"""Folds keep dependent rows together, and are otherwise blind to the order of the rows."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mvh
from mvh._encoded import Encoded
from mvh._folds import Grouping
from mvh.estimators.fitting import MOST_VALIDATION_ROWS, validation_split
from mvh.schema.row_order import Dependence, arrange_rows
from mvh.schema.schema import Schema
from mvh.zoo._leave_one_out import left_out_residuals

QUICK = settings(derandomize=True, deadline=None, max_examples=40)


def split_of(grouping, seed, longest=40):
    data = Encoded({"x": np.zeros((grouping.n_rows, 1), np.float32)}, grouping)
    return validation_split(Schema.of_blocks({"x": mvh.Gaussian(1)}, data), data, seed, longest)


@QUICK
@given(st.integers(20, 3000), st.integers(2, 400), st.integers(0, 99))
def test_no_group_is_on_both_sides_of_a_split(n, n_groups, seed):
    labels = 7 * np.r_[0, 1, np.random.default_rng(seed).integers(n_groups, size=n - 2)]
    grouping = Grouping(n, labels)
    folds = grouping.held_out(n)
    assert_array_equal(np.sum(folds, axis=0), 1)
    held, scored = split_of(grouping, seed)
    assert set(scored) <= set(held) and 0 < len(scored) <= MOST_VALIDATION_ROWS
    for mask in (*folds, np.isin(np.arange(n), held)):
        assert 0 < mask.sum() < n and set(labels[mask]).isdisjoint(labels[~mask])


@QUICK
@given(st.integers(16, 30_000), st.integers(0, 99), st.sampled_from([16, 40]))
def test_a_series_is_held_out_in_runs(n, seed, longest):
    fold = np.flatnonzero(np.arange(n) // np.clip(n // 80, 1, longest) % 8 == seed % 8)
    held, _ = split_of(Grouping(n, serial=True), seed, longest)
    assert_array_equal(held, fold[:: -(-len(fold) // MOST_VALIDATION_ROWS)])


def test_classes_that_take_turns_are_in_every_fold_and_sample():
    kind = np.arange(39_999) % 10
    grouping = Grouping(len(kind))
    chosen = [kind[grouping.held_out(1)[0]], kind[split_of(grouping, 0).held], Encoded({"k": kind}).sample()["k"]]
    for found in chosen:
        assert_allclose(np.bincount(found.astype(int)) / len(found), 0.1, atol=4 * np.sqrt(0.09 / len(found)))


def test_residuals_are_those_of_a_fit_without_each_group():
    rng = np.random.default_rng(0)
    x, y, units = rng.normal(size=(30, 4)), rng.normal(size=(30, 2)), rng.integers(12, size=30)
    precision = np.linalg.inv(x @ x.T + 0.5 * np.eye(30))
    found = left_out_residuals(precision, precision @ y, units)
    for unit in set(units):
        out = units == unit
        weights = np.linalg.solve(x[~out].T @ x[~out] + 0.5 * np.eye(4), x[~out].T @ y[~out])
        assert_allclose(found[out], y[out] - x[out] @ weights, atol=1e-9)


def test_grouped_rows_keep_their_groups_and_are_a_dict_to_jax():
    rows = Encoded(Encoded({"x": np.arange(4.0)}, Grouping(4, np.array([5, 5, 6, 7])))).take([1, 3])
    assert_array_equal((rows | {"y": np.ones(2)}).grouping.labels, [5, 7])
    assert jax.jit(lambda data: jax.tree.map(lambda x: x.sum(), data))(rows) == {"x": 4}


def test_the_held_out_groups_are_a_fair_sample_whatever_the_seed():
    x = np.repeat(np.linspace(-1, 1, 400, dtype=np.float32), 2)[:, None]
    data, _ = arrange_rows({"x": x}, Dependence(groups=np.repeat(np.arange(400), 2)), streams=False)
    schema = Schema.of_blocks({"x": mvh.Gaussian(1)}, data)
    for seed in range(3):
        held = data["x"][validation_split(schema, data, seed).held]
        assert abs(np.abs(held).mean() - 0.5) < 4 * np.abs(x).std() / np.sqrt(50)
        assert abs(held.mean()) < 4 * x.std() / np.sqrt(50)
