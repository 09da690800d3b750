import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from mvh.energies.base import Energy
from mvh.energies.structure import structure
from mvh.errors import DivergenceError, FitWarning
from mvh.families import Bernoulli, Binomial, Categorical, Gaussian, NoisyReLU, Poisson, TruncatedGaussian
from mvh.inference.normalisability import check_couplings
from mvh.inference.partition import log_partition
from mvh.inference.summation import cheapest_plan
from tests.inference.likelihood_models import Pairwise, brute_force, joint, with_weights

KEY = jax.random.key(0)
VH = [("v", "h")]

EXACT = {
    "counts and relu": lambda: Pairwise(
        {"v": Poisson(1), "w": NoisyReLU(1), "x": Categorical(1, classes=3)},
        {"h": Binomial(2, trials=2), "g": Bernoulli(1)},
        [("v", "h"), ("w", "h"), ("x", "h"), ("w", "g"), ("x", "g")],
        scale=0.3,
    ),
    "lateral weights": lambda: Pairwise({"v": Bernoulli((2, 2))}, {"h": Gaussian(2)}, [("v", "v"), *VH]),
    "gaussian mixture": lambda: Pairwise(
        {"v": Gaussian(2)}, {"h": Gaussian(1), "c": Categorical(1, classes=3)}, [*VH, ("v", "c"), ("h", "c")], 0.4
    ),
    "full covariance, no hidden": lambda: Pairwise({"v": Gaussian(3)}, {}, [("v", "v")], scale=0.15),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_matches_brute_force(name):
    model = EXACT[name]()
    result = log_partition(KEY, model)
    assert (result.method, result.stderr, result.ess, result.reverse) == ("exact", 0, None, None)
    assert result.value == pytest.approx(brute_force(model), abs=1e-4)


def rbm(visible=40, hidden=10, scale=0.5):
    return Pairwise({"v": Bernoulli(visible)}, {"h": Bernoulli(hidden)}, VH, scale)


def rbm_hidden_marginal(model):
    """Every hidden state's visible fields and unnormalised log probability."""
    h = joint(Pairwise(model.hidden, {}, []))[0]["h"]
    fields = np.asarray(model.bias["v"][...]) + h @ np.asarray(model.weight[0][...]).T
    return fields, h @ np.asarray(model.bias["h"][...]) + np.logaddexp(0, fields).sum(1)


def test_exact_over_many_uneven_chunks():
    model = rbm(300, 13, scale=0.1)
    assert log_partition(KEY, model).value == pytest.approx(special.logsumexp(rbm_hidden_marginal(model)[1]), abs=2e-4)


class Gated(Energy):
    """A switch that changes the correlation of two Gaussian blocks."""

    def __init__(self):
        self.visible, self.hidden = {"v": Gaussian(1)}, {"h": Gaussian(1), "switch": Bernoulli(1)}

    def energy(self, s):
        return jnp.sum(0.5 * (s["v"] ** 2 + s["h"] ** 2) - 0.8 * s["switch"] * s["v"] * s["h"])


def test_exact_when_the_covariance_depends_on_a_enumerated_block():
    assert log_partition(KEY, Gated()).value == pytest.approx(np.log(2 * np.pi * (1 + 1 / 0.6)), abs=1e-5)


@pytest.mark.parametrize(
    ("visible", "hidden", "enumerated"),
    [(500, 23, ("h",)), (12, 500, ("v",)), (25, 26, ("v",)), (26, 26, None)],
)
def test_the_cheaper_side_is_enumerated(visible, hidden, enumerated):
    model = rbm(visible, hidden)
    plan = cheapest_plan(model.blocks, structure(model), ("v", "h"), 2**25)
    assert (plan and plan.enumerated) == enumerated


def test_ais_is_within_its_stated_error():
    model = rbm()
    truth = special.logsumexp(rbm_hidden_marginal(model)[1])
    results = [log_partition(jax.random.key(i), model, method="ais", steps=100) for i in range(12)]
    z = np.array([(result.value - truth) / result.stderr for result in results])
    assert abs(z.mean()) < 4 / np.sqrt(len(z))
    assert 0.35 < np.sqrt(np.mean(z**2)) < 1.9  # chi-squared with 12 degrees, false alarm 2e-4
    assert all(r.method == "ais" and 50 < r.ess <= 100 and abs(r.reverse - truth) < 0.3 for r in results)


def test_ais_from_data_with_missing_values():
    model, rng = rbm(), np.random.default_rng(0)
    fields, log_p = rbm_hidden_marginal(model)
    v = (rng.random((200, 40)) < special.expit(fields[rng.choice(len(log_p), 200, p=special.softmax(log_p))])) * 1.0
    v[rng.random(v.shape) < 0.2], v[:, 0] = np.nan, np.nan
    result = log_partition(KEY, model, method="ais", data={"v": v})
    assert abs(result.value - special.logsumexp(log_p)) < 4 * result.stderr < 0.15


def test_ais_with_continuous_units_and_counts():
    model = Pairwise(
        {"v": Gaussian(1), "k": Poisson(1)}, {"h": NoisyReLU(2), "b": Bernoulli(1)}, [*VH, ("k", "b"), ("v", "b")]
    )
    model = with_weights(model, [[0.6, -0.5]], [[1.0]], [[0.7]])
    result = log_partition(KEY, model)
    assert result.method == "ais"
    assert abs(result.value - brute_force(model)) < 4 * result.stderr < 0.1
    assert result.reverse == pytest.approx(result.value, abs=0.1)


def two_modes(hidden_bias):
    """All on or all off. A hidden bias of -40 weighs them equally."""
    model = with_weights(rbm(), np.full((40, 10), 2.0))
    model.bias["v"][...], model.bias["h"][...] = jnp.full(40, -10.0), jnp.full(10, hidden_bias)
    return model


def test_a_hasty_anneal_warns_with_a_remedy():
    with pytest.warns(FitWarning, match="chains carry weight and annealing in reverse.*steps=4 "):
        log_partition(KEY, two_modes(-40.0), method="ais", data={"v": np.repeat([[0.0], [1.0]], 40, 1)}, steps=1)


def test_data_that_hides_the_main_mode_warns():
    with pytest.warns(FitWarning, match="found a mode.*without data="):
        log_partition(KEY, two_modes(-37.0), method="ais", data={"v": np.zeros((500, 40))}, steps=100)


class Falling(Energy):
    def __init__(self):
        self.visible = {"v": Gaussian(1)}

    def energy(self, s):
        return jnp.sum(s["v"] ** 2 - 0.01 * s["v"] ** 3)


def pair(visible, hidden, weight):
    return with_weights(Pairwise({"v": visible}, {"h": hidden}, VH), weight)


@pytest.mark.parametrize(
    ("build", "method", "message"),
    [
        (lambda: pair(Gaussian(1), Gaussian(1), [[1.001]]), "auto", "normalis"),
        (lambda: pair(Gaussian(1), Gaussian(1), [[1.001]]), "ais", "every direction"),
        (lambda: pair(Gaussian(1), TruncatedGaussian(2), [[0.72, 0.72]]), "auto", "every direction"),
        (lambda: pair(Poisson(1), Gaussian(1), [[-0.01]]), "auto", "Poisson block 'v'.*'h'"),
        (lambda: with_weights(rbm(), np.full((40, 10), np.nan)), "ais", "ran away"),
        (Falling, "auto", "no finite normaliser"),
    ],
    ids=["gaussian", "gaussian by ais", "relu", "poisson", "nan", "cubic"],
)
def test_an_improper_energy_gets_no_number(build, method, message):
    with pytest.raises(DivergenceError, match=message):
        log_partition(KEY, build(), method=method)


@pytest.mark.parametrize(
    "build",
    [lambda: pair(Gaussian(1), TruncatedGaussian(2), [[0.75, -0.75]]), lambda: pair(Poisson(1), Poisson(1), [[-0.5]])],
    ids=["indefinite but copositive", "inhibiting counts"],
)
def test_a_proper_energy_that_looks_improper_passes(build):
    model = build()
    check_couplings(model, {name: np.ones((4, *family.shape), np.float32) for name, family in model.blocks.items()})
    with pytest.raises(DivergenceError):
        flipped = with_weights(model, np.abs(model.weight[0][...]))
        check_couplings(flipped, {name: np.ones((4, *f.shape), np.float32) for name, f in model.blocks.items()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method must be"),
        ({"method": "exact"}, "no exact log Z"),
        ({"steps": 0}, "steps must be"),
        ({"chains": 1}, "at least 2"),
        ({"data": {"w": np.zeros((2, 30))}}, r"views \['v'\]"),
        ({"data": {"v": np.zeros((2, 3))}}, r"data\['v'\] has shape"),
        ({"data": {"v": np.zeros((0, 30))}}, "no rows"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        log_partition(KEY, rbm(30, 30), **options)
