import jax
import numpy as np
import pytest
from scipy import stats

from mvh.errors import DivergenceError, FitWarning
from mvh.families import Bernoulli, Binomial, Categorical, Gaussian, Poisson, TruncatedGaussian
from mvh.inference import evidence
from mvh.inference.evidence import log_evidence
from mvh.inference.partition import log_partition
from tests.inference.likelihood_models import Pairwise, brute_force, grid, with_weights

KEY = jax.random.key(0)


def rows(model, n=6):
    """Random values and masks. The first row is complete, the second empty, and missing entries hold NaN."""
    rng, values, observed = np.random.default_rng(1), {}, {}
    for name, family in model.visible.items():
        x = grid(family)[0]
        x = x[np.abs(x).max(1) < 4]
        observed[name] = rng.random((n, *family.unit_shape)) < 0.6
        observed[name][0], observed[name][1] = True, False
        picked = x[rng.integers(len(x), size=observed[name].shape)]
        values[name] = np.where(observed[name][..., None], picked, np.nan).reshape(n, *family.shape)
    return values, observed


def take(batch, index):
    return jax.tree.map(lambda x: x[index], batch)


def truth(model, batch, n=6):
    return np.array([brute_force(model, *take(batch, i)) for i in range(n)])


def mixed():
    views = {"k": Poisson(1), "c": Categorical(2, classes=3), "b": Binomial(1, trials=3), "t": TruncatedGaussian(1)}
    return Pairwise(views, {"h": Bernoulli(2)}, [(name, "h") for name in views])


EXACT = {
    "mixed views": mixed,
    "lateral weights": lambda: Pairwise({"v": Bernoulli(5)}, {"h": Gaussian(1)}, [("v", "v"), ("v", "h")]),
    "gaussian mixture": lambda: Pairwise(
        {"v": Gaussian(2)}, {"h": Gaussian(1), "c": Categorical(1, classes=3)}, [("v", "h"), ("v", "c")], 0.4
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_rows_match_brute_force_in_any_batch(name):
    model = EXACT[name]()
    batch = rows(model)
    result = log_evidence(KEY, model, *batch)
    np.testing.assert_allclose(result, truth(model, batch), atol=1e-4)
    np.testing.assert_array_equal(log_evidence(KEY, model, *take(batch, [4, 0])), result[[4, 0]])
    assert log_evidence(KEY, model, *take(batch, slice(0))).shape == (0,)


def test_gaussian_likelihood_with_missing_values_matches_scipy():
    model = Pairwise({"v": Gaussian(6)}, {"h": Gaussian(3)}, [("v", "v"), ("v", "h")], scale=0.08)
    lateral, coupling = (np.asarray(weight[...], float) for weight in model.weight)
    covariance = np.linalg.inv(np.eye(9) - np.block([[lateral + lateral.T, coupling], [coupling.T, np.zeros((3, 3))]]))
    mean = covariance @ np.concatenate([model.bias["v"][...], model.bias["h"][...]])
    values, observed = take(rows(model), slice(2, None))
    expected = [
        stats.multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(x[seen])
        for x, seen in zip(values["v"], map(np.flatnonzero, observed["v"]), strict=True)
    ]
    result = log_evidence(KEY, model, values, observed) - log_partition(KEY, model).value
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.fixture
def annealed(monkeypatch):
    monkeypatch.setattr(evidence, "_MAX_STATES", 1)


def test_annealed_rows_match_brute_force_in_any_batch(annealed):
    views = {"c": Categorical(2, classes=3), "g": Gaussian(1)}
    model = Pairwise(views, {"h": Bernoulli(3), "top": Bernoulli(2)}, [(name, "h") for name in [*views, "top"]])
    batch = rows(model)
    result = log_evidence(KEY, model, *batch)
    np.testing.assert_allclose(result, truth(model, batch), atol=0.08)  # 32 chains whose log weights deviate by 0.1
    np.testing.assert_array_equal(log_evidence(KEY, model, *take(batch, [4, 0])), result[[4, 0]])


def test_uneven_weights_warn(annealed):
    model = Pairwise({"v": Bernoulli(60)}, {"h": Bernoulli(60)}, [("v", "h")], scale=3.0)
    with pytest.warns(FitWarning, match="row 0.*too low"):
        log_evidence(KEY, model, {"v": np.zeros((1, 60))}, {"v": False}, steps=2)


def test_a_value_outside_the_support_has_no_evidence():
    values, observed = rows(mixed())
    values["t"][0] = -1
    assert log_evidence(KEY, mixed(), values, observed)[0] == -np.inf


def test_infinite_evidence_is_an_error():
    model = with_weights(EXACT["gaussian mixture"](), [[2.0], [2.0]], np.zeros((2, 3)))
    with pytest.raises(DivergenceError, match="Row 1 "):
        log_evidence(KEY, model, *rows(model))


@pytest.mark.parametrize(
    ("values", "observed", "message"),
    [
        ({"v": np.full((2, 5), np.nan)}, {}, "Row 0 of 'v'"),
        ({"v": np.zeros(5)}, {}, "has shape"),
        ({"v": np.zeros((2, 5))}, {"v": np.ones(3)}, "must broadcast"),
        ({"v": np.zeros((2, 5))}, {"h": True}, "not one of the views"),
    ],
)
def test_bad_arguments(values, observed, message):
    with pytest.raises(ValueError, match=message):
        log_evidence(KEY, EXACT["lateral weights"](), values, observed)
