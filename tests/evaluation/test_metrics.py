import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, label_ranking_average_precision_score, roc_auc_score

from mvh.evaluation import (
    average_precision,
    interval_coverage,
    precision_recall_area,
    precision_recall_curve,
    scaled_rmse,
)
from mvh.evaluation.metrics import auc, mae, rmse


def tags_with_ties(seed, shape=(12, 5)):
    rng = np.random.default_rng(seed)
    truth = np.where(rng.random(shape) < 0.2, np.nan, rng.random(shape) < 0.4)
    truth[:2, 0] = 1, 0
    return truth, rng.integers(3, size=shape).astype(float)


def known(truth, scores):
    return [(t[~np.isnan(t)], s[~np.isnan(t)]) for t, s in zip(truth, scores, strict=True)]


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 999))
def test_rankings_match_scikit_learn_on_the_known_entries(seed):
    truth, scores = tags_with_ties(seed)
    rows = [average_precision_score(t, s) for t, s in known(truth, scores) if t.any()]
    assert average_precision(truth, scores) == pytest.approx(np.mean(rows))
    columns = [roc_auc_score(t, s) for t, s in known(truth.T, scores.T) if len(set(t)) == 2]
    assert auc(truth, scores) == pytest.approx(np.mean(columns))


def test_average_precision_is_label_ranking_average_precision_and_accepts_weighted_tags():
    rng = np.random.default_rng(0)
    truth, scores = rng.random((20, 30)) < 0.3, rng.random((20, 30))
    assert average_precision(2.5 * truth, scores) == pytest.approx(label_ranking_average_precision_score(truth, scores))


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 999))
def test_curve_is_the_average_over_every_way_to_break_ties(seed):
    truth, scores = tags_with_ties(seed, (5, 4))
    rows = []
    for t, s in known(truth, scores):
        if t.any():
            ranked = [t[np.lexsort((order, -s))] for order in itertools.permutations(range(len(t)))]
            rows.append(np.mean([[(r[:j].mean(), r[:j].sum() / t.sum()) for j in range(1, 5)] for r in ranked], axis=0))
    np.testing.assert_allclose(precision_recall_curve(truth, scores), np.mean(rows, axis=0).T)


def test_area_by_hand():
    assert precision_recall_area([[1, 0, 1]], [[3, 2, 1]]) == pytest.approx(1 / 2 + 2 / 3 / 2)


def test_errors_skip_missing_values_and_scaling_skips_constant_columns():
    truth, prediction = [[3, np.nan, 5], [0, 20, 5]], [[1, 99, 0], [0, 50, 0]]
    train = [[0, 0, 0.1], [4, 20, 0.1], [np.nan, np.nan, 0.1]]
    assert rmse(truth, prediction) == pytest.approx(((4 + 900 + 50) / 5) ** 0.5)
    assert mae(truth, prediction) == pytest.approx(42 / 5)
    assert scaled_rmse(truth, prediction, train=train) == pytest.approx(((1 + 0 + 9) / 3) ** 0.5)


def test_tables_match_by_id_and_name():
    truth = pd.DataFrame({"a": [1.0, 2, 3], "b": [10.0, 30, 50]}, list("xyz"))
    flipped = truth.iloc[::-1, ::-1]
    assert scaled_rmse(truth, flipped + flipped.std(ddof=0), train=flipped) == pytest.approx(1)
    with pytest.raises(ValueError, match="row 'x'"):
        rmse(truth, truth[1:])


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_honest_intervals_cover_their_level(level):
    rng = np.random.default_rng(0)
    mean, std = rng.random((2, 10_000))
    assert interval_coverage(rng.normal(mean, std), mean, std, level=level) == pytest.approx(level, abs=4 * 0.005)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rmse(np.ones((3, 2)), np.ones(3)), "shape"),
        (lambda: rmse([np.nan], [1]), "no true value"),
        (lambda: average_precision([[1, 0]], [[np.nan, 0]]), "row 0, column 0"),
        (lambda: average_precision([[0, 0]], [[1, 0]]), "No row has a tag"),
        (lambda: auc([-1, 1], [0, 1]), "negative"),
        (lambda: scaled_rmse([1], [1], train=np.eye(2)), "2 columns"),
        (lambda: interval_coverage([1], [1], [1], level=90), "between 0 and 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
