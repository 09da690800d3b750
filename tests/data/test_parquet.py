"""What Parquet stores besides plain columns: row numbers, categories and lists."""

import numpy as np
import pandas as pd
import pytest

from mvh.data.io.files import read_views

TABLE = pd.DataFrame({"x": np.arange(40) + 0.5})


@pytest.fixture
def read(tmp_path):
    def read(options=None, **frames):
        paths = {view: tmp_path / (f"{view}.csv" if view == "csv" else f"{view}.parquet") for view in frames}
        for view, frame in frames.items():
            frame.to_csv(paths[view], index=False) if view == "csv" else frame.to_parquet(paths[view])
        return read_views(paths, **options or {})

    return read


@pytest.mark.parametrize(
    ("a", "b", "size"),
    [
        (slice(10, 30), slice(20, 40), 30),
        (slice(0, 20), slice(10, 30), 30),
        (slice(0, 20), slice(0, 40, 2), 30),
        (slice(None), slice(None, None, -1), 40),
        (slice(None), [7, 3, 5], 40),
    ],
)
def test_slices_of_a_table_are_joined_by_their_index(read, a, b, size):
    views = read(a=TABLE.iloc[a], b=TABLE.iloc[b])
    assert len(views.index) == size
    for view in views:
        values = views[view].x.dropna()
        assert values.tolist() == [int(label) + 0.5 for label in values.index]
        assert "by position" not in " ".join(views[view].attrs["notes"])


def test_row_numbers_give_way_where_position_is_meant(read):
    assert isinstance(read(a=TABLE, b=TABLE).index, pd.RangeIndex)
    assert read({"id": False}, a=TABLE[10:30], b=TABLE[20:]).shape == (20,)
    assert read(a=TABLE[30:], csv=TABLE[30:]).shape == (10,)
    assert read(a=TABLE[38:].assign(id=["p", "q"])).index.tolist() == ["p", "q"]


def test_row_numbers_are_not_joined_to_real_ids_or_paired_when_they_differ(read):
    with pytest.raises(ValueError, match="ids in 'csv' but none in 'a'"):
        read(a=TABLE[10:], csv=TABLE.assign(patient_id=range(40)))
    with pytest.raises(ValueError, match="but none in 'csv'"):
        read(a=TABLE[10:30], b=TABLE[20:], csv=TABLE[20:])


@pytest.mark.parametrize("labels", [[3, 1, 3, 10], [3, 1, None, 10], [0.5, 2.5, 0.5, 0.5]])
def test_categories_of_numbers_stay_categories(read, labels):
    site = pd.Series(pd.Categorical(labels))
    pd.testing.assert_series_equal(read(a=pd.DataFrame({"site": site, "x": 1.5}))["a"].site, site, check_names=False)


def test_categories_keep_their_order(read):
    dose = pd.Categorical(["low", "high", "low"], ["low", "high"], ordered=True)
    assert read(a=pd.DataFrame({"dose": dose}))["a"].dose.dtype == dose.dtype


def test_embeddings_become_columns(read):
    frame = read(a=pd.DataFrame({"id": ["p", "q", "r"], "e": [[1.5, 2], None, [3, 4]]}))["a"]
    assert list(frame.columns) == ["e_0", "e_1"]
    np.testing.assert_array_equal(frame.loc[["p", "q", "r"]], [[1.5, 2], [np.nan, np.nan], [3, 4]])


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        ([[1, 2], [3]], "row 2 has 1 number where row 1 has 2"),
        ([["a"], ["b"]], "row 1 is no list of numbers"),
        ([{"a": 1}, {"a": 2}], "row 1 is no list of numbers"),
    ],
)
def test_other_collections_are_named(read, cells, problem):
    with pytest.raises(ValueError, match=f"column 'e' holds lists or records, and {problem}"):
        read(a=pd.DataFrame({"id": ["p", "q"], "e": cells}))
    with pytest.warns(UserWarning, match=f"{problem}.*left out"):
        assert list(read(a=pd.DataFrame({"x": [0.5, 1.5], "e": cells}))["a"].columns) == ["x"]


def test_an_id_column_that_does_not_exist(read):
    with pytest.raises(ValueError, match="there is no column 'tube'"):
        read({"id": "tube"}, a=TABLE[:2].set_axis(["p", "q"]))
