import tracemalloc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from mvh.training.batches import shuffled


@settings(derandomize=True, deadline=None, max_examples=8)
@given(n=st.integers(2**16 + 1, 2**17), seed=st.integers(0, 2**31), start=st.integers(0, 2**17))
def test_a_long_epoch_holds_every_row_once_wherever_it_is_entered(n, seed, start):
    epochs = shuffled(n, seed, 0, 3 * n)
    assert (np.sort(epochs.reshape(3, n)) == np.arange(n)).all()
    np.testing.assert_array_equal(shuffled(n, seed, start, start + 999), epochs[start : start + 999])


def test_a_long_epoch_is_unrelated_to_the_rows_order_and_to_other_epochs():
    n = 100_003
    first, second = shuffled(n, 0, 0, 2 * n).reshape(2, n)
    for a, b in (np.arange(n), first), (first, second), (first[:-1], first[1:]), (first[:-317], first[317:]):
        assert stats.chi2_contingency(np.histogram2d(a, b, 40)[0]).pvalue > 1e-4


def test_memory_does_not_depend_on_the_number_of_rows():
    tracemalloc.start()
    rows = shuffled(10**12, 0, 10**12 - 500, 10**12 + 500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 and len(set(rows)) == 1000 and rows.max() < 10**12
