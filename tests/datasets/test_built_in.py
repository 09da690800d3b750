import numpy as np
import pytest
from sklearn.datasets import load_digits

from mvh.datasets import load_digit_halves, make_synthetic


def test_each_synthetic_view_is_its_two_signals_plus_the_stated_noise():
    views, signals, t = make_synthetic(4000, random_state=0)
    assert -1 <= t.min() < -0.99 and 0.99 < t.max() <= 1
    np.testing.assert_allclose(signals.T, [np.sin(2 * np.pi * t), np.cos(np.pi**2 * t), np.sin(5**0.5 * np.pi * t)])
    design = np.c_[signals, np.sin(3.6 * np.pi * t)]
    for name, own, other in [("x", 1, 2), ("y", 2, 1)]:
        weights = np.linalg.lstsq(design, views[name], rcond=None)[0]
        assert weights.shape == (4, 20)
        assert weights[0].std() > 0.5 and weights[own].std() > 0.5 and np.abs(weights[other]).max() < 0.03
        assert weights[3].mean() == pytest.approx(0.02, abs=0.002)
        assert (views[name] - design @ weights).var() == pytest.approx(0.01, rel=0.02)


def test_synthetic_data_follows_its_seed():
    first, again, other = (make_synthetic(5, random_state=seed)[0]["x"] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (2.5, TypeError)])
def test_synthetic_data_needs_a_count(n, error):
    with pytest.raises(error, match="n "):
        make_synthetic(n)


def test_digit_halves_join_into_the_digits():
    views, labels = load_digit_halves()
    digits = load_digits()
    assert np.array_equal(np.dstack([views[name].reshape(-1, 8, 4) for name in ("left", "right")]), digits.images)
    assert np.array_equal(labels, digits.target)
