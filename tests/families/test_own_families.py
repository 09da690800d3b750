"""Spins, and families that say as little as they may."""

import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mvh
from mvh import zoo
from mvh.inference.kernels import generic_update
from tests.families.harmoniums import KEY, assert_follows, log_joint, pair, product


class Vote(mvh.Family):
    discrete, n_values = True, 3

    def __init__(self, n, *, abstain=1.0):
        super().__init__(n)
        self.abstain = abstain

    def values(self):
        return jnp.array([-1.0, 0.0, 1.0])

    def log_base(self, x):
        return jnp.where(x == 0, math.log(self.abstain), -0.5)


class Wait(mvh.Family):
    discrete, bounds = False, (0, math.inf)

    def log_base(self, x):
        return -x

    def log_partition(self, natural):
        return -jnp.log1p(-natural.field)

    def sample(self, key, natural):
        return jax.random.exponential(key, natural.field.shape) / (1 - natural.field)


def evaluate(family, field):
    @jax.jit
    def run(natural):
        law = family.distribution(natural)
        draws, matched = law.sample(KEY, (4000,)), family.match(law.mean, law.variance).field
        return (
            draws,
            law.log_prob(draws),
            law.mean,
            law.variance,
            family.log_partition(natural),
            matched,
            family._is_proper(natural),
        )

    return jax.device_get(run(mvh.Natural(np.array(field, np.float32))))


@pytest.mark.parametrize(
    ("family", "values", "log_base"),
    [(mvh.Spin(5), [-1, 1], [0, 0]), (Vote(5, abstain=2.0), [-1, 0, 1], [-0.5, math.log(2), -0.5])],
    ids=["spin", "vote"],
)
def test_finite_distributions_agree_with_enumeration(family, values, log_base):
    field, values = np.array([-0.7, 0.0, 2.0, 1000, np.nan]), np.array(values)
    draws, log_prob, mean, variance, log_z, matched, _ = evaluate(family, field)
    logits = np.outer(field[:4], values) + log_base
    probabilities = special.softmax(logits, 1)
    expected = [
        probabilities @ values,
        probabilities @ values**2 - (probabilities @ values) ** 2,
        special.logsumexp(logits, 1),
    ]
    np.testing.assert_allclose([mean[:4], variance[:4], log_z[:4]], expected, atol=1e-4)
    np.testing.assert_allclose(matched[:3], field[:3], atol=1e-4)
    assert np.isfinite(matched[3])
    assert np.isnan(draws[:, 4]).all()
    for unit in range(3):
        assert_follows(draws[:, [unit]], values[:, None], probabilities[unit])
        np.testing.assert_allclose(
            log_prob[:, unit], np.log(probabilities[unit, values.searchsorted(draws[:, unit])]), atol=1e-5
        )


def test_a_log_partition_gives_the_rest_and_marks_its_domain():
    field = np.array([-50, 0, 0.9, 1.5])
    draws, log_prob, mean, variance, _, matched, proper = evaluate(Wait(4), field)
    law = stats.expon(scale=1 / (1 - field[:3]))
    np.testing.assert_allclose([mean[:3], variance[:3]], [law.mean(), law.var()], rtol=1e-5)
    np.testing.assert_allclose(log_prob[:, :3], law.logpdf(draws[:, :3]), atol=1e-4)
    np.testing.assert_allclose(matched[:3], field[:3], rtol=1e-4, atol=1e-5)
    assert proper.tolist() == [True, True, True, False]
    assert np.isnan(mean[3])


def test_the_generic_kernel_counts_the_base_measure():
    def chain(key):
        def move(x, key):
            return generic_update(key, Wait(1), lambda x: -jnp.log(x).sum(), x, np.ones(1, bool)), None

        return jax.lax.scan(move, jnp.ones(1), jax.random.split(key, 15))[0]

    draws = jax.jit(lambda: jax.vmap(chain)(jax.random.split(KEY, 500)))()
    assert stats.kstest(np.ravel(draws), stats.gamma(2).cdf).pvalue > 1e-4


def test_a_harmonium_of_own_families_agrees_with_enumeration():
    family = Vote(2, abstain=2.0)
    energy, states = pair(family, family), product([-1, 0, 1], 2)
    log_base = np.where(states == 0, math.log(2), -0.5).sum(1)
    table = log_joint(energy, states, states, log_base) + log_base
    np.testing.assert_allclose(mvh.log_partition(KEY, energy).value, special.logsumexp(table), atol=1e-5)


def test_options_make_the_value():
    family = Vote(2, abstain=2.0)
    assert len({family, pickle.loads(pickle.dumps(family)), Vote(2), Vote(3, abstain=2.0)}) == 3
    assert repr(family) == "Vote(2, abstain=2.0)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        family.abstain = 3.0
    with pytest.raises(TypeError, match="abstain must be a number"):
        Vote(2, abstain=[1.0])


def test_what_a_class_must_say():
    with pytest.raises(TypeError, match="must set discrete"):
        type("Silent", (mvh.Family,), {})(1)
    with pytest.raises(NotImplementedError, match="must define log_partition"):
        type("Endless", (mvh.Family,), {"discrete": True})(1).mean(mvh.Natural(np.zeros(1)))


@pytest.mark.parametrize(
    ("family", "bad", "takes"), [("spin", 0, "-1 or 1"), (Vote, 0.5, "-1, 0 or 1"), (Wait, -1, "no negative values")]
)
def test_data_outside_the_support_is_refused(family, bad, takes):
    x = np.array([[1, 1], [np.nan, bad], [1, 1 if family is Wait else -1]])
    with pytest.raises(ValueError, match=f"family takes {takes}"):
        zoo.MeanBaseline(families=family).fit(x)


def test_inference_never_chooses_a_new_family():
    views = {"signs": np.array([[-1, 1], [1, -1]]), "counts": np.array([[3, 7], [6, 4]])}
    assert set(zoo.MeanBaseline().fit(views).families_.values()) == {"gaussian"}


def test_a_saved_model_needs_the_class(tmp_path):
    family, path = Vote(2, abstain=2.0), tmp_path / "model.mvh"
    zoo.MeanBaseline(families=family).fit(np.array([[1, 0], [-1, 1]])).save(path)
    assert mvh.load(path, energy=Vote).schema_.blocks == {"view0": family}
    with pytest.raises(ValueError, match="energy=Vote"):
        mvh.load(path)


def test_an_unbounded_view_is_never_given_gaussian_hidden_units():
    x = np.random.default_rng(0).exponential(size=(30, 2))
    assert zoo.Harmonium(1, families=Wait, epochs=0).fit(x).options_["hidden_family"] == "bernoulli"
    with pytest.raises(ValueError, match="Wait view 'x' can't be coupled to unbounded hidden units"):
        zoo.Harmonium.Energy({"x": Wait(2)}, rngs=None, hidden_family="gaussian")


@pytest.mark.parametrize(
    ("capability", "usual", "exception"),
    [
        ("has_energy", True, mvh.NoisyReLU),
        ("has_fixed_total", False, mvh.Multinomial),
        ("is_piecewise_quadratic", False, mvh.DoubleReLU),
    ],
)
def test_a_capability_has_a_default_and_leaves_its_name_free(capability, usual, exception):
    assert getattr(Vote(2), capability) is usual
    assert getattr(mvh.TruncatedGaussian(2), capability) is usual
    assert getattr(exception(2), capability) is not usual

    class Own(Vote):
        def __init__(self, n):
            super().__init__(n)
            setattr(self, capability, "mine")

    assert getattr(Own(2), capability) == "mine"
