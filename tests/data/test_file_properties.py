"""Any table, saved any way, comes back; any bytes give a table or a ValueError."""

import csv
import io
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mvh.data.io.cells import to_number
from mvh.data.io.files import read_views
from mvh.data.io.writers import write_table

quick = settings(derandomize=True, deadline=None, max_examples=80, database=None)
LABELS = st.text("abXY09é語 ,;|\t\"'=+-@#._", min_size=1, max_size=6).map(str.strip).filter(bool)
NUMBERS = st.floats(allow_infinity=False) | st.integers(-5000, 5000).map(lambda n: n / 8)


@st.composite
def tables(draw):
    ids = draw(st.lists(LABELS, min_size=1, max_size=6, unique=True))
    names = draw(st.lists(LABELS.map(lambda name: f"{name}q"), min_size=1, max_size=4, unique=True))
    row = st.lists(NUMBERS, min_size=len(names), max_size=len(names))
    return pd.DataFrame([draw(row) for _ in ids], index=pd.Index(ids, name="id"), columns=names)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@quick
@given(tables(), st.sampled_from(["csv", "tsv", "csv.gz", "parquet"]))
def test_what_we_write_we_read_back(folder, table, kind):
    write_table(table, folder / f"t.{kind}")
    pd.testing.assert_frame_equal(read_views({"a": folder / f"t.{kind}"})["a"], table, check_exact=True)


@quick
@given(
    tables(),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "NA", "n/a"]),
    st.booleans(),
)
def test_any_dialect_gives_the_table_or_asks(folder, table, separator, mark, encoding, newline, gap, transpose):
    # With other separators in both the ids and the names, not even a person could tell which one is meant.
    table = table.set_axis([f"s{i}" for i in range(len(table))]).rename(columns=lambda name: f"f{name}")
    cells = table.map(lambda value: gap if np.isnan(value) else repr(value).replace(".", mark))
    rows = [["id", *cells.columns], *cells.itertuples()]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=newline)
    writer.writerows(zip(*rows, strict=True) if transpose else rows)
    (folder / "t.csv").write_bytes(text.getvalue().encode(encoding))
    try:
        found = read_views({"a": folder / "t.csv"}, transpose=transpose)["a"]
    except ValueError as error:
        assert "--decimal" in str(error)
        found = read_views({"a": folder / "t.csv"}, transpose=transpose, decimal=mark)["a"]
    pd.testing.assert_frame_equal(found, table, check_exact=True, check_names=False)


PIECES = [",", ",", ";", "\t", " ", "\n", "\n", '"', "#", "id", "a", "b", "1", "07", "2.5", "1,234", "NA", "Total", "é"]


@settings(quick, max_examples=400)
@given(
    st.binary(max_size=40) | st.lists(st.sampled_from(PIECES), max_size=25).map(lambda p: "".join(p).encode()),
    st.booleans(),
    st.sampled_from([None, False, "a"]),
    st.sampled_from([None, None, 0, 2]),
)
def test_any_bytes_give_a_table_or_our_own_message(folder, content, transpose, key, header):
    (folder / "t.csv").write_bytes(content)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            table = read_views({"a": folder / "t.csv"}, transpose=transpose, id=key, header=header)["a"]
    except ValueError as error:
        assert str(error).endswith((".", "?"))  # NumPy's and Python's own messages don't
    else:
        assert table.size and table.index.is_unique and table.columns.is_unique


@quick
@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'.", "\xa0,"]))
def test_grouped_thousands(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert to_number(text, marks[1]) == cents / 100
