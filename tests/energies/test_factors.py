"""The `FactorMixture` term is the harmonium of a mixture of factor analysers, whatever its parameters."""

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import mvh
from mvh.energies.structure import structure
from mvh.inference import posterior

VIEWS = {"x": mvh.Gaussian(3), "y": mvh.Gaussian(2), "n": mvh.Poisson(2)}


@pytest.fixture(scope="module")
def energy():
    sizes = {"n_shared": 2, "n_private": {"x": 1, "y": 2}, "n_prototypes": 3}
    energy, rng = mvh.zoo.MultiViewHarmonium.Energy(VIEWS, rngs=nnx.Rngs(0), **sizes), np.random.default_rng(0)
    nnx.update(energy, jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), nnx.state(energy, nnx.Param)))
    return energy


def test_it_is_a_harmonium_with_closed_conditionals(energy):
    found = structure(energy)
    assert {form.kind for form in found.form.values()} == {"independent"}
    assert found.neighbours["private_x"] == {"x"} and found.neighbours["x"] == {"shared", "private_x"}
    assert found.neighbours["prototype"] == {"shared", "n"} and posterior.is_exact(energy)


def test_its_likelihood_is_that_of_the_directed_model(energy):
    term, rng = energy.factors, np.random.default_rng(1)
    views, rates = [term.loadings[name] for name in "xy"], term.rates["n"]
    shared = np.vstack([view.shared[...] for view in views])
    loadings = np.hstack([shared, linalg.block_diag(*(view.private[...] for view in views))])
    covariance = loadings @ loadings.T + np.diag(np.concatenate([view.noise() for view in views]))
    means = np.concatenate([view.bias[...] for view in views]) + term.centres[...] @ shared.T
    real, counts = rng.normal(size=(6, 5)), rng.poisson(2, (6, 2)).astype(float)
    parts = [
        stats.multivariate_normal(mean, covariance).logpdf(real) + stats.poisson(rate).logpmf(counts).sum(axis=1)
        for mean, rate in zip(means, np.exp(rates.usual[...] + rates.departures[...]), strict=True)
    ]
    expected = special.logsumexp(np.transpose(parts) + special.log_softmax(term.logits[...]), axis=1)
    data, fill = {"x": real[:, :3], "y": real[:, 3:], "n": counts}, dict.fromkeys(VIEWS, 0)
    assert_allclose(posterior.exact_log_likelihood(energy, data, fill), expected, atol=2e-3)


def test_counts_are_never_coupled_to_unbounded_units():
    with pytest.raises(ValueError, match=r"Poisson view 'n'.*'bernoulli'"):
        mvh.zoo.MultiViewHarmonium.Energy(VIEWS, rngs=nnx.Rngs(0))
