"""Group non-negative matrix factorisation."""

import numpy as np
import pytest

from mvh import zoo
from tests.zoo.baselines.helpers import rmse, with_missing


def parts(n=300):
    """Sparse activations (two shared, one private to each view) of sparse bases."""
    rng = np.random.default_rng(0)
    codes = rng.exponential(size=(n, 4)) * (rng.random((n, 4)) < 0.6)
    bases = rng.uniform(0.5, 2, (2, 3, 20)) * (rng.random((2, 3, 20)) < 0.6)
    bases[:, 2] += ~bases.any(axis=1)  # no column is noise alone
    return {name: codes[:, [0, 1, 2 + i]] @ bases[i] + 0.05 * rng.random((n, 20)) for i, name in enumerate("ab")}, codes


@pytest.mark.parametrize(("fraction", "scale"), [(0, True), (0, False), (0.3, False)])
def test_planted_factors_are_recovered_in_the_right_roles(fraction, scale):
    views, codes = parts()
    incomplete = with_missing(views, fraction)
    model = zoo.GroupNMF(2, 1, scale=scale, random_state=0).fit(incomplete)
    features = model.transform(views)
    match = np.corrcoef(features.T, codes.T)[:4, 4:]
    assert features.min() >= 0
    assert min(*match[:2, :2].max(axis=0), match[2, 2], match[3, 3]) > 0.97
    assert rmse(model.impute(with_missing(views, 0.2, seed=1))["b"], views["b"]) < 0.1
    assert model.predict({"a": views["a"]}, "b").min() > -1e-5


def test_negative_values_are_refused_by_view_and_column():
    views, _ = parts(30)
    model = zoo.GroupNMF(1, 1).fit(views)
    views["b"][3, 7] = -0.01
    for call in (model.transform, zoo.GroupNMF().fit):
        with pytest.raises(ValueError, match="column 7 of view 'b' has negative"):
            call(views)


def test_rows_that_lack_a_view_do_not_bias_its_predictions():
    views, _ = parts()
    half = views | {"b": np.where(np.arange(300)[:, None] % 2, np.nan, views["b"])}
    guesses = [zoo.GroupNMF(2, 1, random_state=0).fit(x).predict({"a": views["a"]}, "b") for x in (views, half)]
    assert rmse(guesses[1], views["b"]) < 1.1 * rmse(guesses[0], views["b"])


@pytest.mark.parametrize(("offset", "scale"), [(1e3, False), (1e9, True)])
def test_an_offset_column_costs_little(offset, scale):
    views, _ = parts(100)
    shifted = views | {"b": views["b"] + offset * (np.arange(20) == 3)}
    model = zoo.GroupNMF(2, 1, steps=100, scale=scale, random_state=0)
    assert model.fit(shifted).score(shifted) > model.fit(views).score(views) - 0.1
