"""--groups, --time and --in-time-order."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mvh import load, zoo

RIDGE = "--model ridge-baseline"


@pytest.fixture
def visits(tables):
    days = pd.date_range("2024-01-01", periods=60)[np.random.default_rng(0).permutation(60)]
    table = pd.DataFrame({"patient": [f"p{i // 4}" for i in range(60)], "day": days}, tables["a"].index)
    table.to_csv("visits.csv")
    return table.assign(hour=24 * (days - days.min()).days)


def test_the_named_columns_shape_the_folds_and_are_not_modelled(mvh, tables, visits):
    views = {name: tables[name] for name in "ab"}
    for argument, column in [("groups", "patient"), ("time", "day"), ("time", "hour")]:
        tables["a"].join(visits[column]).to_csv("with.csv")
        mvh(f"fit a=with.csv b.csv --{argument} {column} {RIDGE}")
        expected = zoo.RidgeBaseline(random_state=0).fit(views, **{argument: visits[column]})
        found = load("model.mvh").predict(views, "b", return_std=True)
        assert_allclose(found, expected.predict(views, "b", return_std=True), rtol=1e-4)
        assert not np.allclose(found[1], zoo.RidgeBaseline().fit(views).predict(views, "b", return_std=True)[1])


def test_a_comparison_holds_out_whole_groups_or_the_end_of_a_series(mvh, visits):
    run = mvh(f"compare a.csv b.csv visits.csv --groups patient --time day {RIDGE}")
    assert "on 48 rows, to score on 12 others" in run.err and "visits" not in run.out
    assert "on 48 rows" in mvh(f"compare a.csv b.csv --in-time-order {RIDGE}").err


def test_an_unknown_column_is_named(mvh, visits):
    assert "Did you mean 'patient'?" in mvh("fit a.csv visits.csv --groups patinet", status=2).err
