import colorsys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from mvh.datasets import autocorrelogram, tfidf

CENTRES = [colorsys.hsv_to_rgb((h + 0.5) / 8, (s + 0.5) / 2, (v + 0.5) / 2) for h, s, v in np.ndindex(8, 2, 2)]
PALETTE = np.rint(255 * np.array(CENTRES)).astype(np.uint8)


def brute_force(colours):
    same, pairs = np.zeros((2, 32, 6))
    for p in np.ndindex(colours.shape):
        for q in np.ndindex(colours.shape):
            k = max(abs(p[0] - q[0]), abs(p[1] - q[1]))
            if 1 <= k <= 6:
                pairs[colours[p], k - 1] += 1
                same[colours[p], k - 1] += colours[p] == colours[q]
    return np.divide(same, pairs, out=np.zeros_like(same), where=pairs > 0).ravel()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 15), st.integers(1, 15), st.integers(1, 32), st.integers(0, 99))
def test_autocorrelogram_matches_brute_force(height, width, n_colours, seed):
    rng = np.random.default_rng(seed)
    colours = rng.choice(rng.permutation(32)[:n_colours], (height, width))
    np.testing.assert_allclose(autocorrelogram(PALETTE[colours]), brute_force(colours))


def test_every_form_of_a_picture_gives_the_same_features():
    grey = np.random.default_rng(0).integers(256, size=(9, 12), dtype=np.uint8)
    rgb = np.dstack([grey] * 3)
    rgba = np.dstack([rgb, np.full_like(grey, 255)])
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    for form in (grey, grey.astype(int), rgb / 255, rgba, Image.fromarray(grey), deep):
        np.testing.assert_array_equal(autocorrelogram(form), autocorrelogram(rgb))


@pytest.mark.parametrize(
    "pixels", [np.zeros(4), np.zeros((3, 8, 8)), np.zeros((0, 4)), np.full((4, 4), 200.0), np.full((4, 4), np.nan)]
)
def test_what_is_not_a_picture_is_refused(pixels):
    with pytest.raises(ValueError, match="A picture must"):
        autocorrelogram(pixels)


def test_tfidf_matches_scikit_learn_fitted_on_the_training_rows():
    counts = np.random.default_rng(0).poisson(0.4, (30, 6))
    counts[:20, 0] = 0
    expected = TfidfTransformer(norm=None).fit(counts[:20]).transform(counts[20:]).toarray()
    np.testing.assert_allclose(tfidf(counts[20:], train=sparse.csr_array(counts[:20])), expected)


def test_tfidf_matches_columns_by_name_and_keeps_missing_values():
    train = pd.DataFrame({"sky": [1, 1, 1, np.nan], "sea": [1, 0, 0, np.nan]})
    test = pd.DataFrame({"sea": [1, np.nan], "sky": [1, 0]}, ["a", "b"])
    expected = pd.DataFrame({"sea": [1 + np.log(2), np.nan], "sky": [1.0, 0]}, ["a", "b"])
    pd.testing.assert_frame_equal(tfidf(test, train=train), expected)
    with pytest.raises(ValueError, match="no column for the tag 'sea'"):
        tfidf(test, train=train[["sky"]])


@pytest.mark.parametrize(("counts", "message"), [([[1, -1]], "column 1"), ([[1]], "must match"), ([1, 1], "shape")])
def test_tfidf_refuses_bad_counts(counts, message):
    with pytest.raises(ValueError, match=message):
        tfidf(counts, train=np.eye(2))
