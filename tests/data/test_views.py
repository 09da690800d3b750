import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.model_selection import train_test_split

from mvh import Views

x = np.arange(12.0).reshape(6, 2)


def frame(ids, name="v"):
    return pd.DataFrame({name: range(len(ids))}, index=ids)


@pytest.mark.parametrize(
    ("X", "names"),
    [
        ({"a": x, np.int64(3): x, "absent": None}, ["a", 3]),
        ([x, None, x[:, 0]], ["view0", "view2"]),
        ((x.tolist(), x.tolist()), ["view0", "view1"]),
        (x, ["view0"]),
        (x.tolist(), ["view0"]),
        (pd.DataFrame(x), ["view0"]),
        (sparse.coo_array(x), ["view0"]),
        (Views({"a": x}), ["a"]),
    ],
)
def test_forms_of_input(X, names):
    views = Views(X)
    assert list(views) == names
    assert views.shape == (6,)


@pytest.mark.parametrize("rows", [[4, 1, 1], np.array([5]), slice(1, 4), np.arange(6) % 2 == 0, []])
def test_rows_of_every_container(rows):
    ids = pd.Index(list("abcdef"))
    table, series = pd.DataFrame(x, ids), pd.Series(x[:, 0], ids, name="s")
    views = Views({"array": x, "sparse": sparse.csc_matrix(x), "table": table, "series": series})
    for part in views[rows], views[rows, ...], pickle.loads(pickle.dumps(views[rows])):
        np.testing.assert_array_equal(part["array"], x[rows])
        np.testing.assert_array_equal(part["sparse"].toarray(), x[rows])
        pd.testing.assert_frame_equal(part["table"], table.iloc[rows])
        pd.testing.assert_series_equal(part["series"], series.iloc[rows])
        assert part.index.equals(ids[rows])


def test_scikit_learn_splits_it():
    train, test, y_train, y_test = train_test_split(Views({"a": x, 0: -x}), x[:, 0], test_size=2, random_state=0)
    np.testing.assert_array_equal(train["a"][:, 0], y_train)
    np.testing.assert_array_equal(test[0][:, 0], -y_test)


def test_an_unknown_view_suggests_the_nearest():
    with pytest.raises(KeyError, match="Did you mean 'drugs'"):
        Views({"drugs": x})["drug"]


some_ids = st.sampled_from(
    [
        st.integers(0, 9),
        st.sampled_from(["01", "1", "001", "é", "a ", "a"]),
        st.tuples(st.booleans(), st.integers(0, 3)),
    ]
)


@given(some_ids.flatmap(lambda ids: st.lists(st.lists(ids, unique=True, min_size=1), min_size=2, max_size=4)))
@pytest.mark.filterwarnings("ignore:.* nearly matched")
@settings(derandomize=True, deadline=None, max_examples=80)
def test_the_join_agrees_with_dictionaries(id_lists):
    X = {f"v{i}": frame(pd.Index(ids)) for i, ids in enumerate(id_lists)}
    reached = set(id_lists[0])
    for ids in id_lists * len(id_lists):
        reached |= set(ids) if reached & set(ids) else set()
    order = list(dict.fromkeys(i for ids in id_lists for i in ids))
    if reached != set(order):
        with pytest.raises(ValueError, match="no ids in common"):
            Views(X)
        return
    views = Views(X)
    assert list(views.index) == order
    for name, ids in zip(X, id_lists, strict=True):
        np.testing.assert_array_equal(views[name]["v"], [ids.index(i) if i in ids else np.nan for i in order])
    assert f"{len(set.intersection(*map(set, id_lists)))} " in views._notes[0]


@pytest.mark.parametrize(
    "other",
    [
        pd.Index([2.0, 1.0]),
        pd.CategoricalIndex([2, 1]),
        pd.Index([2, 1], dtype="Int64"),
        pd.Index([2, 1], dtype=object),
    ],
)
def test_equal_ids_match_across_dtypes(other):
    views = Views({"a": frame([1, 2, 3]), "b": frame(other)})
    np.testing.assert_array_equal(views["b"]["v"], [1, 0, np.nan])


def test_a_table_without_rows_is_a_missing_view():
    views = Views({"a": frame([]), "b": frame(["p", "q"])})
    assert list(views.index) == ["p", "q"]
    assert views["a"]["v"].isna().all()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"a": frame(["p", "q", "p"])}, "'a' has duplicate ids: 'p'"),
        ({"a": frame(["p", None])}, "Row 1 of view 'a' has no id"),
        ({"a": frame([1, 2]), "b": frame(["1", "2"])}, "no ids in common.*'1', '2'.*1, 2"),
        ({"a": frame([1, 2]), "b": frame([2, 1]), "c": x[:2]}, "indexes of 'a', 'b' disagree.*'c'"),
        ({"a": x, "b": x[:5]}, "'a' has 6, 'b' has 5"),
        ({"a": frame([1, 2]), "b": x}, "different numbers of rows"),
        ({"a": pd.DataFrame(x, columns=["g", "g"])}, "duplicate column names: 'g'"),
        ({"a": pd.DataFrame({"day": pd.date_range("2020", periods=2)})}, "Column 'day' of view 'a' has type datetime"),
        ({"a": x * 1j}, "complex"),
        ({"a": [[1, 2], [3]]}, "differ in length"),
        ({"a": x[:, :0]}, "no columns"),
        ({"a": "a.csv"}, "read_views"),
        ({1: x, "1": x}, "Two views are called 1"),
        ({(1, 2): x}, "text or an integer"),
        ({}, "no views"),
        (3.0, "must be an array"),
    ],
)
def test_refusals(X, message):
    with pytest.raises(ValueError, match=message):
        Views(X)


def test_a_boolean_series_selects_by_id():
    views = Views({"a": frame(list("pqrs"))})
    late = pd.Series([True, None, False, True], list("srqz"), dtype="boolean")
    assert list(views[late].index) == ["s"]
    with pytest.raises(KeyError, match="pass an array"):
        views[late.reset_index(drop=True)]


@pytest.mark.parametrize(
    ("one", "other"), [("007", "7"), ("7", 7), ("p1", "P1 "), ("TCGA-A1", "TCGA.A1"), ("12", "X12")]
)
def test_ids_that_nearly_match_are_reported_and_kept_apart(one, other):
    with pytest.warns(UserWarning, match=f"1 id nearly matched, such as {one!r} in view 'a' and {other!r} in view 'b'"):
        assert Views({"a": frame([one, "both"]), "b": frame(["both", other])}).shape == (3,)


def test_float_ids_that_differ_by_rounding_are_reported():
    with pytest.warns(UserWarning, match="1 id nearly matched"):
        Views({"a": frame([0.1 * 3, 0.5, 1.0]), "b": frame([0.3, 0.05, 1.0])})


def test_index_levels_match_by_name():
    a = frame(pd.MultiIndex.from_product([range(3), range(2)], names=["subject", "visit"]))
    views = Views({"a": a, "b": a.swaplevel().sort_index()})
    pd.testing.assert_frame_equal(views["b"], a)


def test_similar_ids_that_one_view_tells_apart_are_no_surprise():
    assert Views({"a": frame(["p1", "P1", "1-11", -1, "q"]), "b": frame(["q", "11-1", 1])}).shape == (7,)
