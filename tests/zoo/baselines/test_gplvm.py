"""The Gaussian-process latent variable models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

from mvh import zoo
from mvh.zoo.baselines import gaussian_process as gp
from mvh.zoo.baselines.factor_model import FactorLayout
from tests.zoo.baselines.helpers import curved_views, linear_views, rmse

LATENT, Y, NEW = (np.random.default_rng(n).standard_normal((n, 2)).astype(np.float32) for n in (15, 16, 5))
Y = Y[:15]
KERNEL = gp.Kernel(*np.log(np.float32([0.8, 1.5, 0.2])), None)


def reference_kernel():
    return 1.5 * RBF(0.8) + WhiteKernel(float(KERNEL.noise))


def test_exact_loss_is_the_marginal_likelihood_and_inducing_points_bound_it():
    expected = -multivariate_normal(cov=reference_kernel()(LATENT)).logpdf(Y.T).sum() - Y.size * np.log(2 * np.pi) / 2
    loss = jax.jit(gp.loss)
    np.testing.assert_allclose(loss(KERNEL, LATENT, Y), expected, rtol=1e-4)
    np.testing.assert_allclose(loss(KERNEL._replace(inducing=LATENT), LATENT, Y), expected, rtol=3e-3)
    assert loss(KERNEL._replace(inducing=LATENT[:5]), LATENT, Y) > expected


def test_closed_form_gradient_matches_autodiff():
    def plain(kernel, latent):
        covariance = kernel(latent, latent) + kernel.noise * jnp.eye(15)
        return jnp.linalg.slogdet(covariance)[1] + 0.5 * jnp.trace(Y.T @ jnp.linalg.solve(covariance, Y))

    ours = jax.jit(jax.grad(gp.loss, (0, 1)))(KERNEL, LATENT, Y)
    for got, expected in zip(
        *map(jax.tree.leaves, (ours, jax.jit(jax.grad(plain, (0, 1)))(KERNEL, LATENT))), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("inducing", [None, LATENT])
def test_decoder_matches_scikit_learn(inducing):
    mean, variance = jax.jit(gp.Decoder.__call__)(gp.decoder(KERNEL._replace(inducing=inducing), LATENT, Y), NEW)
    expected, std = GaussianProcessRegressor(reference_kernel(), optimizer=None).fit(LATENT, Y).predict(NEW, True)
    np.testing.assert_allclose(mean, expected, atol=5e-3)
    np.testing.assert_allclose(variance[:, 0], std[:, 0] ** 2, atol=5e-3)


def test_shared_gplvm_follows_a_curve_through_inducing_points_past_the_row_limit():
    train, test = curved_views(510), curved_views(60, seed=1)
    model = zoo.SharedGPLVM(2, steps=60, random_state=0).fit(train)
    assert any("inducing points" in note for note in model.notes_)
    assert rmse(model.predict({"a": test["a"]}, "b"), test["b"]) < 0.12 < 0.5 < test["b"].std()


def test_fols_separates_shared_from_private_signals():
    views, z = linear_views(150, (10, 10), n_shared=1, noise=0.1)
    model = zoo.FOLSGPLVM(1, 1, n_inducing=20, random_state=0).fit({name: x[:100] for name, x in views.items()})
    features = model.transform({name: x[100:] for name, x in views.items()})
    assert list(model.get_feature_names_out()) == ["shared_0", "private_a_0", "private_b_0"]
    assert np.abs(np.corrcoef(features.T, z[100:].T).diagonal(3)).min() > 0.93
    assert np.abs(np.corrcoef(model.embedding_.T) - np.eye(3)).max() < 0.05


def test_fols_penalty_is_the_published_one():
    latent = np.random.default_rng(0).standard_normal((100, 4))
    model = zoo.FOLSGPLVM()
    model._layout = FactorLayout({"a": np.arange(2), "b": np.arange(2, 4)}, 2, {"a": 1, "b": 1})
    x, a, b = np.split(latent * np.sqrt(2000 / 300), [2, 3], axis=1)
    overlap = sum(np.sum((p.T @ q) ** 2) for p, q in ((x, a), (x, b), (a, b)))
    rank = sum(np.log1p(np.linalg.svdvals(space) ** 2).sum() for space in (x, a, b))
    lost = sum((2000 - np.sum(x**2) - np.sum(own**2)) ** 2 for own in (a, b))
    np.testing.assert_allclose(jax.jit(model._penalty)(latent, 0.0), overlap + 100 * rank + 0.005 * lost, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (zoo.SharedGPLVM(n_inducing=None), "limited to 5,000 rows.*n_inducing=200.*subsample"),
        (zoo.SharedGPLVM(n_inducing="many"), "n_inducing must be"),
        (zoo.FOLSGPLVM(low_rank=-1), "low_rank must be"),
    ],
)
def test_limits_and_bad_settings_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(curved_views(5001))
