"""No model depends on the layout of its table: the order of rows and columns, units, or repeated rows."""

import functools

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mvh.estimators.registry import model_class
from tests.estimators.test_conformance import MODELS

TRAIN, ROWS = 100, 400
RNG = np.random.default_rng(0)
KIND = np.r_[np.sort(RNG.choice(3, TRAIN, p=[0.6, 0.3, 0.1])), RNG.choice(3, ROWS - TRAIN, p=[0.6, 0.3, 0.1])]
FACTORS = 1.5 * np.array([[0, 0], [1, 1], [2, -1]])[KIND] + RNG.normal(size=(ROWS, 2))
A, B = (20 + FACTORS @ RNG.normal(size=(2, 4)) + 0.5 * RNG.normal(size=(ROWS, 4)) for _ in "ab")
BY_GRADIENT = {"rbm", "multimodal-dbm", "gated-harmonium", "spike-slab-harmonium", "convolutional-harmonium"}
BY_GRADIENT |= {"conditional-rdbn", "group-nmf", "shared-gplvm", "fols-gplvm"}
"""These start from random weights, so another order of the columns acts as another seed. A few binary units
cut the data into regions, whose borders move with the seed although the error doesn't."""
SLOW = (BY_GRADIENT - {"rbm"}) | {"deep-multi-wing-harmonium", "continuous-mixture"}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in MODELS if name != "random-baseline"]

pytestmark = pytest.mark.filterwarnings("ignore::mvh.FitWarning")  # The fits are brief.
few = settings(derandomize=True, deadline=None, database=None, max_examples=2, phases=[Phase.generate])


def predicted(name, rows=slice(TRAIN), columns=(0, 1, 2, 3), unit=1.0):
    """The test rows of B in standard units, from a model of these training rows, with A's first column rescaled."""
    a, b = (A * [unit, 1, 1, 1])[:, list(columns)], B[:, list(columns)]
    a = a.reshape(-1, 2, 2) if name.startswith("convolutional") else a
    arguments = {key: value for key, value in MODELS[name].arguments.items() if key != "sequences"}
    if "epochs" in arguments:  # The same number of steps.
        arguments["epochs"] *= TRAIN / len(a[rows])
    model = model_class(name)(**arguments, random_state=0).fit({"a": a[rows], "b": b[rows]})
    return model.predict({"a": a[TRAIN:]}, "b")[:, np.argsort(columns)] / B.std(axis=0)


usual = functools.cache(predicted)


def assert_about_the_same(name, found, distance):
    truth = B[TRAIN:] / B.std(axis=0)
    assert np.sqrt(np.mean((found - usual(name)) ** 2)) < distance
    errors = pd.Series([np.sqrt(np.mean((guess - truth) ** 2)) for guess in (found, usual(name))])
    assert np.ptp(errors) < distance / 4


@pytest.mark.parametrize("name", NAMES)
@few
@given(seed=st.integers(1, 1000))
def test_the_layout_of_the_table_does_not_matter(name, seed):
    rng, loose = np.random.default_rng(seed), 0.45 if name in BY_GRADIENT else 0.2
    if name != "temporal-harmonium":  # Its rows are a sequence, so their order is data.
        assert_allclose(predicted(name, rows=rng.permutation(TRAIN)), usual(name), atol=2e-3)
        assert_about_the_same(name, predicted(name, rows=rng.permutation(np.tile(np.arange(TRAIN), 2))), loose)
    if name != "convolutional-harmonium":  # Its columns are pixels, which have places and one unit.
        assert_about_the_same(name, predicted(name, columns=rng.permutation(4)), loose)
        assert_about_the_same(name, predicted(name, unit=10 ** rng.uniform(-6, 6)), loose / 7)
