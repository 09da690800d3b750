import numpy as np
import pytest

import mvh
from mvh.errors import FitWarning
from mvh.estimators import queries
from mvh.schema.schema import Schema
from tests.energies.helpers import Formula, half

VIEWS = {"x": mvh.Gaussian(1), "y": mvh.Gaussian(1)}


def signs(p, x, y, h):
    """Seventeen spins, too many to enumerate, of which three set the sign of y. x says a little about it."""
    return half(x) + half(y) - h[:3].sum() * (0.1 * x[0] + p.a[0] * y[0]) + 1e-3 * h.sum() * y[0]


def choice(strength, relation):
    energy = Formula(signs, VIEWS, {"h": mvh.Spin(17)})
    energy.a[...] = np.full(2, strength, "float32")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 1))
    data = {"x": x.astype("float32"), "y": relation(x, rng).astype("float32")}
    return queries.choose_inference(energy, Schema.of_blocks(VIEWS, data), data, 20)


def test_mean_field_is_kept_where_it_agrees_with_the_sampler():
    assert choice(0.1, lambda x, rng: rng.normal(size=x.shape)) == ("mean_field", None)


def test_sampling_is_chosen_where_it_differs_and_predicts_better():
    method, note = choice(0.8, lambda x, rng: 0.6 * x + 0.3 * rng.normal(size=x.shape))
    assert method == "gibbs" and "view 'y'" in note and "sampling predicts better" in note


def test_mean_field_that_predicts_better_is_kept_with_a_warning():
    with pytest.warns(FitWarning, match="not the conditional means"):
        method, note = choice(0.8, lambda x, rng: 2 * np.sign(x))
    assert method == "mean_field" and "inference='gibbs'" in note
