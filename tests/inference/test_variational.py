"""The Gaussian posterior of linear factors, against integration on a grid with SciPy's densities."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats

import mvh
from mvh.energies.linear_factors import LinearFactors, LinearParameters
from mvh.estimators.queries import log_likelihood
from mvh.inference.posterior import posterior_for
from mvh.inference.variational import linear_factors_of

VIEWS = {"n": mvh.NegativeBinomial(3), "b": mvh.Bernoulli(1), "x": mvh.Gaussian(1), "c": mvh.Categorical(1, classes=3)}
LOADINGS = np.array([0.6, -0.5, 0.2, 0.9, 0.8, 0.7, 0.0, -0.7])
BIASES = np.array([1.0, 2.0, 0.0, -0.3, 0.5, 0.2, 0.0, -0.2])
EFFECTS = np.linspace(-0.4, 0.4, 8)
SPREADS = np.array([3.0, 8.0, 1.5, 1, 0.4, 1, 1, 1])
SIZE = np.array([0.2, 0.5])
NAN = np.nan
ROWS = {
    "n": np.array([[7, 2, NAN], [NAN, NAN, NAN], [0, 31, 1], [NAN, NAN, NAN]]),
    "b": np.array([[NAN], [1], [NAN], [NAN]]),
    "x": np.array([[NAN], [1.4], [-0.6], [NAN]]),
    "c": np.array([[[NAN] * 3], [[1, 0, 0]], [[NAN] * 3], [[NAN] * 3]]),
    "age": np.array([[1.0], [0.0], [-1.0], [0.5]]),
}
FILL = {name: np.zeros(x.shape[1:]) for name, x in ROWS.items()}


class Linear(mvh.Energy):
    def __init__(self, scale=1.0):
        self.visible, self.hidden = VIEWS, {"z": mvh.Gaussian(1), "e": mvh.Gaussian(1)}
        self.inputs, self.scale = {"age": mvh.Gaussian(1)}, scale
        self.term = LinearFactors(VIEWS, self.hidden, shared="z", size="e", covariates=self.inputs, rngs=nnx.Rngs(0))
        self.term.assign(LinearParameters(np.c_[LOADINGS, np.zeros(8)], SIZE[None], np.c_[BIASES, EFFECTS], SPREADS))

    def energy(self, s):
        return self.term(s) if self.scale == 1 else self.scale * self.term(s)


def on_grid(row):
    """The grid, the log joint density on it, and each column's mean and variance there."""
    grid = np.stack(np.meshgrid(*[np.linspace(-7, 7, 141)] * 2), axis=-1).reshape(-1, 2)
    eta = BIASES + EFFECTS * ROWS["age"][row] + grid[:, :1] * LOADINGS + (grid @ SIZE)[:, None] * (np.arange(8) < 3)
    laws = [
        stats.nbinom(SPREADS[:3], SPREADS[:3] / (SPREADS[:3] + np.exp(eta[:, :3]))),
        stats.bernoulli(special.expit(eta[:, 3:4])),
        stats.norm(eta[:, 4:5], SPREADS[4] ** 0.5),
    ]
    terms = [laws[0].logpmf(ROWS["n"][row]), laws[1].logpmf(ROWS["b"][row]), laws[2].logpdf(ROWS["x"][row])]
    p = special.softmax(eta[:, 5:], axis=1)
    log_joint = np.nansum(np.hstack([*terms, ROWS["c"][row] * np.log(p)]), axis=1) + stats.norm.logpdf(grid).sum(1)
    means = np.hstack([*(law.mean() for law in laws), p])
    return grid, log_joint + 2 * np.log(0.1), means, np.hstack([*(law.var() for law in laws), p * (1 - p)])


def flat(blocks, axis=1):
    return np.concatenate([blocks[name].reshape(*blocks[name].shape[:axis], -1) for name in VIEWS], axis=axis)


def test_moments_likelihoods_and_draws_describe_the_model():
    energy = Linear()
    posterior = posterior_for(energy, FILL, sweeps=20)
    found = posterior.moments(ROWS, (*VIEWS, "z"), variance=True)
    likelihoods = log_likelihood(jax.random.key(0), energy, ROWS, FILL)
    draws = flat(posterior.sample(0, ROWS, 4000)[0], axis=2)
    assert found.change.max() < 0.01
    for row in range(4):
        grid, log_joint, means, variances = on_grid(row)
        weights, missing = special.softmax(log_joint), np.isnan(flat(ROWS)[row])
        mean = weights @ means
        std = np.sqrt(weights @ (variances + (means - mean) ** 2))
        own_mean, own_std = flat(found.means)[row], np.sqrt(flat(found.variances)[row])
        assert np.abs((own_mean - mean) / std)[missing].max() < 0.03
        np.testing.assert_allclose(own_std[missing], std[missing], rtol=0.04)
        np.testing.assert_allclose(found.means["z"][row], weights @ grid[:, 0], atol=0.03)
        np.testing.assert_allclose(likelihoods[row], special.logsumexp(log_joint), atol=0.03)
        assert np.all(np.abs(draws[:, row].mean(axis=0) - own_mean) <= 4 * own_std / 4000**0.5 + 1e-4)
        np.testing.assert_array_equal(draws[0, row, ~missing], flat(ROWS)[row, ~missing].astype("float32"))


def test_the_energy_is_the_model_that_the_posterior_describes():
    grid, log_joint, *_ = on_grid(2)
    points = [9000, 10000, 11111]
    state = {name: np.nan_to_num(x[[2] * 3]) for name, x in ROWS.items()} | {
        "z": grid[points, :1],
        "e": grid[points, 1:],
    }
    state["c"][:] = [1, 0, 0]
    means = on_grid(2)[2][points]
    expected = log_joint[points] + np.log(1 - means[:, 3]) + np.log(means[:, 5])
    energies = np.asarray(jax.vmap(Linear().energy)(state))
    np.testing.assert_allclose(energies - energies[0], expected[0] - expected, atol=1e-3)


def test_an_energy_that_changes_the_term_does_not_use_its_posterior():
    assert linear_factors_of(Linear()) is not None
    assert linear_factors_of(Linear(scale=2.0)) is None


@pytest.mark.parametrize(
    ("views", "roles", "words"),
    [
        ({"m": mvh.Multinomial(3)}, {}, "can't model the Multinomial units of 'm'"),
        (VIEWS, {"size": "z"}, "must each name their own block"),
        (VIEWS, {"size": "pair"}, "needs a unit for each view of counts, of which there are 1"),
        (VIEWS, {"private": {"n": "bits"}}, "factors need mvh.Gaussian"),
        (VIEWS, {"private": {"other": "pair"}}, "private must map some of the views"),
    ],
)
def test_mistakes_in_the_term_are_named(views, roles, words):
    hidden = {"z": mvh.Gaussian(1), "pair": mvh.Gaussian(2), "bits": mvh.Bernoulli(2)}
    with pytest.raises(ValueError, match=words):
        LinearFactors(views, hidden, shared="z", rngs=nnx.Rngs(0), **roles)
