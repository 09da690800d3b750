"""Sorted rows, repeated rows, repeated measurements and series."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

import mvh
from mvh import zoo
from mvh._encoded import Encoded
from mvh.estimators.base import Estimator


def default():
    return zoo.MultiViewHarmonium(random_state=0)


def linked(n, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 3))
    return [z @ rng.normal(size=(3, 10)) + rng.normal(size=(n, 10)) for _ in "ab"]


def coverage(model, a, b):
    mean, std = model.predict({"a": a}, "b", return_std=True)
    return np.mean(np.abs(mean - b) < 1.645 * std)


class Recorder(Estimator):
    _streams = True

    def _fit(self, data):
        self.rows_, self.grouping_ = data["x"][:], Encoded(data).grouping


def recorded(x, **arguments):
    return Recorder(scale=False).fit({"x": x}, **arguments)


def test_rows_sorted_by_class_give_the_model_of_shuffled_rows():
    rng = np.random.default_rng(0)
    kind = np.repeat(np.arange(50), 12)
    a, b = (rng.normal(size=(50, 12))[kind] + 0.5 * rng.normal(size=(600, 12)) for _ in "ab")
    test = np.arange(600) % 4 == 3
    models = [default().fit({"a": a[r], "b": b[r]}) for r in (~test, rng.permutation(np.flatnonzero(~test)))]
    first, second = (model.predict({"a": a[test]}, "b") for model in models)
    assert_allclose(first, second, atol=1e-3)
    assert r2_score(b[test], first) > 0.7  # The class means explain 0.8, and a linear model about 0.2.
    assert not any("time series" in note for note in models[0].notes_)


def test_factors_keep_their_signs_when_rows_columns_and_views_are_permuted():
    (a, b), rng = linked(300), np.random.default_rng(1)
    rows, columns = rng.permutation(300), rng.permutation(10)
    first = zoo.MultiViewHarmonium(3, 0).fit({"a": a, "b": b}).transform({"a": a})
    second = zoo.MultiViewHarmonium(3, 0).fit({"b": b[rows], "a": a[rows][:, columns]}).transform({"a": a[:, columns]})
    assert_allclose(first, second, atol=0.05)


@pytest.mark.parametrize("kind", ["tiled", "bootstrap"])
def test_a_resampled_table_does_not_overfit(kind):
    (a, b), rng = linked(1100), np.random.default_rng(1)
    rows = rng.permutation(np.tile(np.arange(100), 3)) if kind == "tiled" else rng.integers(100, size=300)
    model = default().fit({"a": a[rows], "b": b[rows]})
    assert model.score({"a": a[100:], "b": b[100:]}) > 0.45
    ridge = RidgeCV().fit(a[rows], b[rows]).score(a[100:], b[100:])
    assert r2_score(b[100:], model.predict({"a": a[100:]}, "b")) > ridge - 0.01
    assert 0.86 < coverage(model, a[100:], b[100:]) < 0.94
    assert any("repeat an earlier row" in note for note in model.notes_)


def test_named_groups_give_honest_intervals_for_new_subjects():
    (a, b), rng = linked(1080), np.random.default_rng(1)
    subject = rng.permutation(np.repeat(np.arange(80), 4))
    visits = {name: x[subject] + 0.05 * rng.normal(size=(320, 10)) for name, x in {"a": a, "b": b}.items()}
    assert coverage(default().fit(visits), a[80:], b[80:]) < 0.7
    assert 0.85 < coverage(default().fit(visits, groups=subject), a[80:], b[80:]) < 0.95


def test_named_times_give_honest_intervals_for_the_future():
    rng = np.random.default_rng(0)
    a, b = (pd.DataFrame(x).rolling(12).mean().rolling(6).mean().to_numpy()[20:] for x in linked(6020))
    past, order = {"a": a[:1500], "b": b[:1500]}, rng.permutation(1500)
    unaware, aware = default().fit(past), default().fit(past, time=True)
    assert any("time=True" in note for note in unaware.notes_) and not aware.notes_
    assert coverage(unaware, a[1500:], b[1500:]) < 0.8 < coverage(aware, a[1500:], b[1500:])
    dates = pd.date_range("2020-01-01", periods=1500)[order].strftime("%Y-%m-%d")
    shuffled = default().fit({name: x[order] for name, x in past.items()}, time=dates)
    assert_allclose(shuffled.predict({"a": a}, "b"), aware.predict({"a": a}, "b"), atol=1e-3)


def test_rows_that_the_first_view_lacks_keep_their_place_in_time():
    x = pd.DataFrame({"t": np.arange(20.0)}, [f"day {i:02}" for i in range(20)])
    model = Recorder(scale=False).fit({"other": x.drop(["day 03", "day 11"]), "x": x}, time=True)
    assert_array_equal(model.rows_[:, 0], np.arange(20))


def test_rows_that_are_equal_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    assert recorded(rng.random((2000, 7)) < 0.3).grouping_.labels is None
    often_zero = rng.normal(size=(500, 4)) * (rng.random((500, 1)) < 0.5)
    assert recorded(often_zero).grouping_.labels is None
    assert recorded(np.tile(rng.random((100, 60)) < 0.3, (2, 1))).grouping_.n_units == 100


def test_copies_are_found_in_a_table_too_large_to_sort():
    x = np.random.default_rng(0).normal(size=(25_000, 3)).astype(np.float32)
    assert_array_equal(recorded(x).rows_, x)
    assert recorded(np.repeat(x, 2, axis=0)).grouping_.n_units == 25_000


def test_groups_are_matched_by_id_and_their_names_do_not_matter():
    x = pd.DataFrame({"subject": np.arange(60) // 3, "noise": linked(60)[0][:, 0]}, [f"r{i}" for i in range(60)])
    by_id = recorded(x, groups=("s" + x["subject"].astype(str)).iloc[::-1])
    assert pd.Series(by_id.rows_[:, 0]).groupby(by_id.grouping_.labels).nunique().tolist() == [1] * 20
    assert_array_equal(recorded(x, groups=-x["subject"].to_numpy()).rows_, by_id.rows_)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": [1, 2]}, "groups has 2 values, and the views have 4 rows"),
        ({"groups": [1, 2, None, 2]}, "no value for row 'c'"),
        ({"groups": pd.Series([1, 2], ["a", "b"])}, "no value for row 'c'"),
        ({"groups": "patient"}, "one value for each row"),
        ({"groups": [1, 1, 1, 1]}, "at least two groups"),
        ({"time": ["1/2/2024", "2/1/2024", "3/1/2024", "4/1/2024"]}, "order is ambiguous"),
    ],
)
def test_bad_groups_and_times_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        recorded(pd.DataFrame(np.eye(4), list("abcd")), **arguments)


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
def test_a_checkpoint_belongs_to_its_groups(tmp_path):
    a, b = linked(40)
    model = zoo.RBM(2, trainer=mvh.CD(), epochs=1, checkpoint=tmp_path / "fit.ckpt").fit({"a": a, "b": b})
    with pytest.raises(ValueError, match="other data"):
        model.fit({"a": a, "b": b}, groups=np.arange(40) // 4)
