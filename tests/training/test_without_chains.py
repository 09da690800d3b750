"""The trainers that run no Markov chain, against enumeration, quadrature and closed forms."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special, stats

import mvh
from mvh.training import exact_likelihood, pseudo_likelihood, score_matching
from mvh.training.batches import BatchLoader
from tests.families.harmoniums import KEY, bags, log_joint, pair, product
from tests.training.helpers import Wings

RNG = np.random.default_rng(0)


def batch_of(energy, data):
    blocks = {**energy.visible, **energy.inputs}
    data = {name: np.asarray(x, np.float32) for name, x in data.items()}
    return BatchLoader(blocks, data, len(data["x"]), 0).batch(0)


def loss_of(trainer, energy, batch, key=KEY):
    trainer.init(key, energy, batch)
    return trainer.loss(key, energy, None, batch)[0]


def compiled_loss(trainer, energy, data):
    return jax.jit(lambda energy, batch: loss_of(trainer, energy, batch))(energy, batch_of(energy, data))


def evidence(table, states, row):
    """The log mass of the states that agree with the observed entries of a row."""
    return jax.nn.logsumexp(table[((states == row) | np.isnan(row)).all(1)])


BITS = np.array([[1, 0, 1], [0, np.nan, 1], [np.nan, np.nan, 0], [1, 1, 1]])


@pytest.mark.parametrize("hidden", [mvh.Bernoulli(5), mvh.Categorical(1, classes=4)], ids=repr)
def test_the_likelihood_and_its_gradient_agree_with_enumeration(hidden):
    energy, xs = pair(mvh.Bernoulli(3), hidden), product([0, 1], 3)
    hs = product([0, 1], hidden.size) if hidden.shape == hidden.unit_shape else np.eye(4)[:, None]
    batch = batch_of(energy, {"x": BITS})

    def truth(energy):
        table = jax.vmap(lambda x: jax.vmap(lambda h: -energy.energy({"x": x, "h": h}))(hs))(xs)
        return jax.nn.logsumexp(table) - sum(evidence(table, xs, row) for row in BITS) / len(BITS)

    found = jax.jit(jax.value_and_grad(lambda energy: loss_of(mvh.ExactLikelihood(), energy, batch)))(energy)
    for a, b in zip(*map(jax.tree.leaves, (found, jax.jit(jax.value_and_grad(truth))(energy))), strict=True):
        assert_allclose(a, b, atol=1e-5)


def test_the_likelihood_of_counts_is_given_each_row_s_total():
    energy, rows = pair(mvh.Multinomial(3), mvh.Bernoulli(2)), np.array([[2, 0, 1], [1, 3, 1]])
    truth = 0
    for row in rows:
        xs, log_base = bags(3, row.sum())
        table = log_joint(energy, xs, product([0, 1], 2), log_base)
        truth += (special.logsumexp(table) - evidence(table, xs, row)) / 2
    assert_allclose(compiled_loss(mvh.ExactLikelihood(), energy, {"x": rows}), truth, atol=1e-4)


class Factors(mvh.Energy):
    """A mixture of factor analysers, whose mean depends on an input."""

    def __init__(self):
        self.visible, self.inputs = {"x": mvh.Gaussian(3)}, {"u": mvh.Gaussian(1)}
        self.hidden = {"z": mvh.Gaussian(2), "k": mvh.Categorical(1, classes=3)}
        self.w = nnx.Param(np.float32([[0.5, 0.1], [-0.3, 0.4], [0.2, -0.5]]))
        self.n = nnx.Param(np.float32([[1, 0], [-1, 0.5], [0, -1]]))

    def energy(self, s):
        x, z = s["x"], s["z"]
        return 0.5 * (x @ x + z @ z) - x @ self.w[...] @ z - s["k"][0] @ self.n[...] @ z - s["u"][0] * x[0]

    def log_density(self, x, u):
        precision = np.block([[np.eye(3), -self.w[...]], [-self.w[...].T, np.eye(2)]])
        covariance, seen = np.linalg.inv(precision), np.flatnonzero(~np.isnan(x))
        fields = np.c_[np.tile([u, 0, 0], (3, 1)), self.n[...]]
        means = fields @ covariance
        log_weights = special.log_softmax(0.5 * np.sum(means * fields, 1))
        laws = [stats.multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]) for mean in means]
        return special.logsumexp(log_weights + np.array([law.logpdf(x[seen]) for law in laws]))


def test_a_gaussian_mixture_with_inputs_and_missing_values_agrees_with_scipy():
    energy, u = Factors(), np.array([[0.5], [-1], [2]])
    x = np.array([[1, 0.3, -2], [np.nan, 1, 0], [0.2, np.nan, np.nan]])
    truth = -np.mean([energy.log_density(row, given) for row, (given,) in zip(x, u, strict=True)])
    assert_allclose(compiled_loss(mvh.ExactLikelihood(), energy, {"x": x, "u": u}), truth, atol=1e-4)


def test_the_pseudo_likelihood_agrees_with_enumeration():
    view = mvh.Binomial(3, trials=2)
    energy, xs = pair(view, mvh.Bernoulli(2)), product(range(view.n_values), 3)
    table = log_joint(energy, xs, product([0, 1], 2), np.log(special.comb(view.n_values - 1, xs)).sum(1))
    truth = 0
    for row, i in itertools.product(BITS, range(3)):
        truth += (evidence(table, xs, np.where(np.arange(3) == i, np.nan, row)) - evidence(table, xs, row)) / len(BITS)
    assert_allclose(compiled_loss(mvh.PseudoLikelihood(), energy, {"x": BITS}), truth, atol=1e-5)


def test_scoring_a_few_units_is_unbiased():
    energy = pair(mvh.Categorical(3, classes=3), mvh.Bernoulli(2))
    batch = batch_of(energy, {"x": np.eye(3)[RNG.integers(3, size=(4, 3))]})

    def losses(keys):
        few = jax.vmap(lambda key: loss_of(mvh.PseudoLikelihood(units=2), energy, batch, key))(keys)
        return few, loss_of(mvh.PseudoLikelihood(), energy, batch)

    few, every = jax.jit(losses)(jax.random.split(KEY, 2000))
    assert abs(few.mean() - every) < 5 * few.std() / np.sqrt(2000)


class Field(mvh.Energy):
    """Two correlated real columns, whose mean a coin shifts."""

    def __init__(self):
        self.visible = {"x": mvh.Gaussian(2), "coin": mvh.Bernoulli(1)}
        self.root, self.shift, self.odds = nnx.Param(jnp.eye(2)), nnx.Param(jnp.zeros(2)), nnx.Param(jnp.zeros(1))

    def energy(self, s):
        residual = s["x"] - s["coin"] * self.shift[...]
        return 0.5 * jnp.sum((self.root[...] @ residual) ** 2) - self.odds[...] @ s["coin"]


@pytest.mark.parametrize(
    ("trainer", "noise"), [(mvh.ScoreMatching(), 0.5), (mvh.PseudoLikelihood(), 0)], ids=["score", "pseudo"]
)
def test_the_optimum_for_mixed_views_with_missing_values_is_the_known_one(trainer, noise):
    rng, covariance = np.random.default_rng(0), np.array([[1, 0.6], [0.6, 1]])
    coin = rng.random((8000, 1)) < 0.3
    x = rng.multivariate_normal([0, 0], covariance, 8000) + coin * np.array([1, -0.5])
    added = np.diag(noise**2 * x.var(0))
    x[rng.random(x.shape) < 0.2] = np.nan
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 400))
    found, _ = mvh.train(
        KEY, Field(), {"x": x, "coin": coin}, trainer=trainer, optimizer=optimizer, steps=400, batch_size=200
    )
    root = np.asarray(found.root[...])
    # Each estimate has a standard error of about 0.025.
    assert_allclose(np.linalg.inv(root.T @ root), covariance + added, atol=0.1)
    assert_allclose([*found.shift[...], *found.odds[...]], [1, -0.5, special.logit(0.3)], atol=0.12)


def test_score_matching_sums_out_the_hidden_units():
    """Its expected loss is half the squared distance from the noisy data's score, here a point's, by quadrature."""
    energy, point = pair(mvh.Gaussian(1), mvh.Bernoulli(2), scale=1.0), 0.7
    batch = batch_of(energy, {"x": np.full((20_000, 1), point)})
    batch = dataclasses.replace(batch, variances={"x": np.float32([4.0])})
    grid = np.linspace(point - 6, point + 6, 601, dtype=np.float32)
    score = np.gradient(special.logsumexp(log_joint(energy, grid[:, None], product([0, 1], 2)), 1), grid)
    losses, weights = 0.5 * 4 * (score + grid - point) ** 2, special.softmax(-0.5 * (grid - point) ** 2)
    stderr = np.sqrt(weights @ (losses - weights @ losses) ** 2 / 20_000)
    found = jax.jit(lambda batch: loss_of(mvh.ScoreMatching(), energy, batch))(batch)
    assert abs(found - weights @ losses) < 5 * stderr


def outline(view, n_hidden):
    return jax.eval_shape(lambda: Wings({"x": view}, rngs=nnx.Rngs(0), n_hidden=n_hidden))


@pytest.mark.parametrize(
    ("trainer", "view", "n_hidden", "missing", "message"),
    [
        (mvh.ExactLikelihood(), mvh.Bernoulli(40), 40, False, "log Z has no closed form.*mvh.PCD"),
        (mvh.ExactLikelihood(), mvh.NoisyReLU(3), 2, False, "'x' have no energy.*mvh.CD"),
        (mvh.ExactLikelihood(), mvh.Multinomial(3), 2, True, "'x' leave its total unknown"),
        (mvh.PseudoLikelihood(), mvh.Multinomial(3), 2, False, "fixed by the others"),
        (mvh.PseudoLikelihood(units=0), mvh.Bernoulli(3), 2, False, "units must be"),
        (mvh.ScoreMatching(), mvh.Bernoulli(3), 2, False, "all real numbers.*mvh.PseudoLikelihood"),
        (mvh.ScoreMatching(), mvh.Gaussian(3), 40, True, r"missing values of \['x'\].*mvh.PCD"),
        (mvh.ScoreMatching(noise=0), mvh.Gaussian(3), 2, False, "noise must be"),
    ],
)
def test_an_unsuitable_energy_is_refused_with_a_remedy(trainer, view, n_hidden, missing, message):
    energy, x = outline(view, n_hidden), np.ones((2, view.size))
    x[0, 0] = np.nan if missing else 1
    with pytest.raises(ValueError, match=message):
        trainer.init(KEY, energy, batch_of(energy, {"x": x}))


def test_the_structure_says_what_applies_and_what_is_cheap():
    small, medium, large = (outline(mvh.Gaussian(100), n) for n in (10, 17, 64))
    assert [exact_likelihood.is_cheap(energy) for energy in (small, medium, large)] == [True, False, False]
    assert not exact_likelihood.is_cheap(small, ["x"]) and exact_likelihood.obstacle(medium) is None
    assert score_matching.obstacle(large) is None and pseudo_likelihood.obstacle(large) is None


def test_a_fitted_model_keeps_its_trainer_in_its_file(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 2))
    for trainer in mvh.ExactLikelihood(), mvh.ScoreMatching(noise=0.2), mvh.PseudoLikelihood(units=3):
        mvh.EnergyModel(Wings, trainer=trainer, epochs=0).fit(x).save(tmp_path / "model.mvh")
        loaded = mvh.load(tmp_path / "model.mvh", energy=Wings).trainer
        assert type(loaded) is type(trainer) and loaded.get_params() == trainer.get_params()
