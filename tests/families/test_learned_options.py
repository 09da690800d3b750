"""Families that bound their field and learn an option: negative-binomial counts, and Student-t units."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.scipy.special import gammaln, xlogy
from numpy.testing import assert_allclose
from scipy import special, stats

import mvh
from mvh.energies.family_parameters import keep_fields_in_range
from mvh.testing import check_family
from tests.families.harmoniums import KEY, Pair, pair, product
from tests.training.helpers import Wings, one_batch


class NegativeBinomial(mvh.Family):
    discrete = True
    field_bounds = (-math.inf, math.log(2))
    learned_option = "r"

    def __init__(self, n, *, r=2.0):
        super().__init__(n)
        self.r = r

    def log_base(self, x):
        return gammaln(x + self.r) - gammaln(self.r) - gammaln(x + 1) - x * math.log(2)

    def log_partition(self, natural):
        return -self.r * jnp.log1p(-jnp.exp(natural.field) / 2)

    def sample(self, key, natural):
        first, second = jax.random.split(key)
        rate = jax.random.gamma(first, self.r, natural.field.shape) * self.mean(natural) / self.r
        return jax.random.poisson(second, rate).astype(rate.dtype)


class StudentT(mvh.Family):
    discrete = False
    bounds = (0, math.inf)
    field_bounds = (-math.inf, 1)
    learned_option = "df"

    def __init__(self, n, *, df=8.0):
        super().__init__(n)
        self.df = df

    def log_base(self, x):
        return xlogy((self.df - 1) / 2, x) - x

    def log_partition(self, natural):
        return gammaln((self.df + 1) / 2) - (self.df + 1) / 2 * jnp.log1p(-natural.field)

    def sample(self, key, natural):
        return jax.random.gamma(key, (self.df + 1) / 2, natural.field.shape) / (1 - natural.field)


class ProductOfT(mvh.Energy):
    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"u": StudentT(views["x"].size)}
        self.own = mvh.Unary(self.hidden["u"])
        self.filters = nnx.Param(jnp.eye(views["x"].size) / 2)

    def energy(self, s):
        return self.own(s["u"]) + s["u"] @ (self.filters[...] @ s["x"]) ** 2 / 2


@pytest.mark.parametrize("family", [NegativeBinomial(2), StudentT(2)], ids=repr)
def test_they_pass_the_checks(family):
    check_family(family)


@pytest.mark.parametrize(
    ("members", "check", "message"),
    [
        ({"field_bounds": (-math.inf, 2)}, "field_bounds", "1.98 is in bounds"),
        ({"field_bounds": (-1, 1)}, "field_bounds", "-1.01 is out of bounds"),
        ({"learned_option": "nu"}, "learned_option", "'nu' is None"),
    ],
)
def test_a_wrong_declaration_fails_its_check(members, check, message):
    family = type("Wrong", (StudentT,), members)(2)
    with pytest.raises(mvh.testing.checklist.Fault, match=message):
        mvh.testing.family.CHECKS[check](mvh.testing.family.FamilyCase(family, 0))


def test_the_bounds_must_contain_zero():
    with pytest.raises(ValueError, match="0 strictly inside"):
        type("Wrong", (StudentT,), {"field_bounds": (-math.inf, 0)})(2)


def counts_model(extra=None):
    """Two counts and a binary unit, with r of 3 and 0.7; and each count's SciPy distribution at each hidden state."""
    energy = Pair(NegativeBinomial(2), mvh.Bernoulli(1), extra)
    r, weight = np.array([3, 0.7]), np.array([[0.3], [-0.5]])
    energy.x.log_option[...], energy.link.weight[...] = jnp.log(r), jnp.asarray(weight)
    p = 1 - np.exp(np.array([[0], [1]]) * weight.T) / 2
    return energy, stats.nbinom(r, p), special.softmax(-np.log(p) @ r)


def test_conditionals_and_likelihoods_use_the_learned_option():
    energy, law, prior = counts_model()
    x = np.array([[0, 4], [7, 1]], np.float32)
    assert_allclose(mvh.conditional(energy, "x", {"h": np.array([[0], [1]])}).log_prob(x), law.logpmf(x), atol=1e-5)
    truth = special.logsumexp(law.logpmf(x[:, None]).sum(-1), 1, b=prior)
    assert_allclose(-mvh.free_energy(energy, {"x": x}) - mvh.log_partition(KEY, energy).value, truth, atol=1e-5)


def test_the_generic_kernel_uses_it():
    energy, law, _ = counts_model(lambda s: 0 * jnp.sin(s["x"]).sum())
    start = {"x": np.ones((2000, 2)), "h": np.zeros((2000, 1))}
    x = mvh.gibbs(KEY, energy, start, steps=30, clamp={"h": True})["x"]
    assert (np.abs(x.mean(0) - law.mean()[0]) < 5 * law.std()[0] / np.sqrt(2000)).all()


def test_the_sampled_gradient_in_it_is_the_exact_one():
    energy, _, _ = counts_model()
    batch = one_batch(energy, {"x": np.random.default_rng(0).poisson(2, (4000, 2)).astype(np.float32)})

    def gradient(trainer):
        return jax.jit(jax.grad(lambda energy: trainer.loss(KEY, energy, None, batch)[0]))(energy).x.log_option[...]

    assert_allclose(gradient(mvh.CD(k=15)), gradient(mvh.ExactLikelihood()), atol=0.15)  # 5 standard errors.


class Interval(StudentT):
    field_bounds = (-0.5, 1)


@pytest.mark.parametrize(("other", "is_view"), [(mvh.Spin(3), True), (mvh.Categorical(1, classes=3), False)], ids=repr)
def test_no_state_takes_a_field_out_of_range(other, is_view):
    energy = pair(Interval(4), other, scale=2.0) if is_view else pair(other, Interval(4), scale=2.0)
    own, name = ("x", "h") if is_view else ("h", "x")
    states = product([-1, 1], 3) if isinstance(other, mvh.Spin) else np.eye(3)[:, None]

    @jax.jit
    def fields(energy):
        keep_fields_in_range(energy)
        found = jax.vmap(lambda s: -jax.grad(lambda x: energy.energy({own: x, name: s}))(jnp.ones(4)))(states)
        return found, getattr(energy, own)._field()

    found, centre = fields(energy)
    used = np.maximum((found - centre) / (1 - centre), (found - centre) / (-0.5 - centre))
    assert used.max() == pytest.approx(0.98, abs=1e-3)


def test_a_default_fit_of_large_counts_finds_their_distribution():
    rng, r = np.random.default_rng(0), np.array([2, 5, 10, 5])
    means = np.array([[20, 50, 10, 100], [80, 10, 40, 25]])
    x = rng.negative_binomial(r, r / (r + means[rng.integers(2, size=2500)]))
    model = mvh.EnergyModel(Wings, options={"n_hidden": 2}, families=NegativeBinomial, random_state=0)
    model.fit({"x": x[:2000]})
    truth = special.logsumexp(stats.nbinom(r, r / (r + means)).logpmf(x[2000:, None]).sum(-1), 1, b=0.5)
    assert model.score_samples({"x": x[2000:]}).mean() > truth.mean() - 0.1
    assert_allclose(model.energy_.own["x"].learned, r, rtol=0.3)


@pytest.mark.slow
def test_a_default_fit_of_student_t_units_finds_their_tails():
    law, mixing = stats.t([3, 6]), np.array([[1, 0.5], [0.8, 1]])
    x = law.rvs((4000, 2), random_state=0) @ mixing.T
    model = mvh.EnergyModel(ProductOfT, random_state=0).fit({"x": x})
    energy = model.energy_
    df, filters = np.asarray(energy.own.learned), np.asarray(energy.filters[...])
    z = ((x - x.mean(0)) / x.std(0)).astype(np.float32)
    fitted = stats.t(df, scale=np.sqrt(2 * (1 - np.asarray(energy.own._field())) / df))
    log_density = fitted.logpdf(z @ filters.T).sum(1)
    assert np.ptp(log_density + mvh.free_energy(energy, {"x": z})) < 1e-3
    found = log_density.mean() + np.linalg.slogdet(filters / x.std(0))[1]
    truth = law.logpdf(x @ np.linalg.inv(mixing).T).sum(1).mean() - np.linalg.slogdet(mixing)[1]
    assert found > truth - 0.02
    assert_allclose(np.sort(df), [3, 6], rtol=0.35)
