"""Rows that are read on demand, and their one-pass summaries."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mvh import _arrays
from mvh._streams import as_stream, summarise, without

QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@QUICK
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(1, 200),
    dtype=st.sampled_from([bool, np.uint8, np.int64, np.float32, np.float64]),
    values=st.sampled_from(["binary", "counts", "reals"]),
    container=st.sampled_from([np.asarray, np.asfortranarray, sparse.csr_array, sparse.csr_matrix]),
)
def test_a_summary_is_what_numpy_gives(seed, rows, dtype, values, container):
    rng = np.random.default_rng(seed)
    drawn = {"binary": np.ones, "counts": lambda s: rng.poisson(3, s), "reals": lambda s: rng.normal(size=s)}
    x = drawn[values]((rows, 6)) * (rng.random((rows, 6)) < [0, 0.05, 0.5, 0.5, 1, 1])
    x = (np.abs(x) if dtype is np.uint8 else x).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random((rows, 6)) < [0, 0, 0.3, 1, 0.9, 0]] = np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_arrays, "_CHUNK_CELLS", 100)
        found = summarise(container(x))
    seen = np.ma.masked_invalid(x.astype(float))
    assert (found.rows, found.has_missing) == (rows, seen.mask.any())
    assert_array_equal(found.count, seen.count(0))
    assert_array_equal([found.low, found.high], [seen.min(0).filled(np.nan), seen.max(0).filled(np.nan)])
    assert_array_equal(found.whole, (seen % 1 == 0).all(0).filled(True))
    assert_allclose([found.mean, found.std], [seen.mean(0).filled(0), seen.std(0).filled(0)], atol=1e-12)


@pytest.mark.parametrize(("offset", "scale"), [(2.0**50, 1), (0, 1e-200), (0, 1e200)])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_offsets_and_scales_lose_no_digits(offset, scale, container, monkeypatch):
    monkeypatch.setattr(_arrays, "_CHUNK_CELLS", 100)
    x = np.random.default_rng(0).integers(100, size=(1000, 2))
    found = summarise(container(offset + scale * x))
    assert_allclose([found.excess / scale, found.std / scale], [x.mean(0) - x.min(0), x.std(0)], rtol=1e-12)


def test_repeated_entries_of_a_sparse_matrix_add_up_and_stay_as_they_are():
    x = sparse.csr_array(([1.0, 2.0, 0.0, 4.0], [1, 1, 0, 1], [0, 3, 4]), shape=(2, 2))
    assert_array_equal(summarise(x).high, [0, 4])
    assert_array_equal(summarise(x).low, [0, 3])
    assert_array_equal(x.data, [1, 2, 0, 4])


@QUICK
@given(key=st.slices(9) | st.lists(st.integers(-9, 8)).map(lambda rows: np.array(rows, int)), data=st.data())
def test_a_stream_gives_new_arrays_of_the_rows_asked_for(key, data):
    held = data.draw(st.lists(st.integers(0, 11), min_size=3, max_size=3, unique=True))
    x = np.arange(48, dtype=np.float32).reshape(12, 2, 2)
    for stream in (as_stream(x), as_stream(sparse.coo_array(x.reshape(12, 4).astype(np.uint8)), (2, 2))):
        rows = without(stream, np.array(held))[key]
        assert_array_equal(rows, np.delete(x, held, axis=0)[key], strict=True)
        assert_array_equal(stream[key], x[key], strict=True)
        assert not np.shares_memory(stream[key], x)


def test_a_stream_is_never_read_whole_by_accident():
    stream = as_stream(np.zeros((3, 2)))
    with pytest.raises(TypeError, match="streamed"):
        np.isnan(stream)
    for key in (np.array([3]), np.array([True, False]), 0):
        with pytest.raises(IndexError):
            stream[key]
