"""CCA and the linear-Gaussian model."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy.linalg import inv, sqrtm
from scipy.stats import multivariate_normal

import mvh
from mvh import zoo
from mvh.zoo.baselines.bayesian import site_values
from tests.zoo.baselines.helpers import linear_views, rmse, rows, with_missing


def covariance_of(model):
    (factors,) = model._draws
    return factors.loadings @ factors.loadings.T + np.diag(factors.noise)


def abs_correlation(a, b):
    return abs(np.corrcoef(a, b)[0, 1])


@pytest.mark.parametrize(("widths", "strength"), [((6, 5), 1e-6), ((6, 5), 0.2), ((90, 5), 0.2)])
def test_cca_matches_the_svd_reference(widths, strength):
    views, _ = linear_views(60, widths)
    model = zoo.CCA(3, regularization=strength, scale=False).fit(views)
    a, b = (values - values.mean(axis=0) for values in views.values())
    root_a, root_b = (sqrtm((1 - strength) * x.T @ x / 60 + strength * x.var() * np.eye(x.shape[1])) for x in (a, b))
    u, rho, vt = np.linalg.svd(inv(root_a) @ ((1 - strength) * a.T @ b / 60) @ inv(root_b))
    variates = a @ inv(root_a) @ u[:, :3]
    np.testing.assert_allclose(model.correlations_, rho[:3], atol=1e-6)
    np.testing.assert_allclose(abs(model.transform({"a": views["a"]})), abs(variates) * np.sqrt(rho[:3]), atol=1e-5)
    expected = views["b"].mean(axis=0) + (variates * rho[:3]) @ vt[:3] @ root_b
    np.testing.assert_allclose(model.predict({"a": views["a"]}, "b"), expected, atol=1e-5)


def test_cca_with_enough_components_has_the_sample_covariance():
    views, _ = linear_views(200, (3, 2, 4))
    model = zoo.CCA(9, regularization=1e-6, scale=False).fit(views)
    np.testing.assert_allclose(covariance_of(model), np.cov(np.hstack([*views.values()]).T, bias=True), atol=0.03)


@pytest.mark.parametrize("model", [zoo.CCA(8), zoo.LinearGaussian(8, 3)], ids=["cca", "linear"])
def test_more_components_than_the_narrowest_view_has_columns(model):
    views, _ = linear_views(200, (1, 9, 9), n_shared=4)
    features = model.set_params(random_state=0).fit(views).transform(views)
    assert features.shape == (200, len(model.get_feature_names_out()))
    assert np.linalg.matrix_rank(features[:, :8], tol=0.5) >= 4
    assert model.score(views) > 0.6


@pytest.mark.parametrize("cls", [zoo.CCA, zoo.LinearGaussian])
def test_likelihood_matches_scipy_and_numpyro(cls):
    views = with_missing(linear_views(30)[0], 0.15)
    model = cls(2, regularization=0.05, scale=False, random_state=0).fit(views)
    mean, covariance = model._draws[0].mean, covariance_of(model)
    expected = []
    for row in np.hstack([*views.values()]):
        seen = ~np.isnan(row)
        expected.append(multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(row[seen]))
    np.testing.assert_allclose(model.score_samples(views), expected, atol=1e-4)

    @jax.jit
    def numpyro_density(values):
        site = handlers.trace(handlers.substitute(model.numpyro_model, values)).get_trace(views)["views"]
        return site["fn"].log_prob(site["value"])

    np.testing.assert_allclose(numpyro_density(site_values(model._draws[0], model._layout)), expected, atol=2e-3)


def test_em_finds_the_mode_of_the_numpyro_model_despite_missing_values():
    views = with_missing(linear_views(60, noise=1.0)[0], 0.15)
    views["b"][:10] = np.nan
    model = zoo.LinearGaussian(1, 1, regularization=0.05).fit(views)
    slope = jax.jit(jax.grad(lambda values: log_density(model.numpyro_model, (views,), {}, values)[0]))
    mode = site_values(model._draws[0], model._layout)
    assert max(abs(part).max() for part in slope(mode).values()) < 0.05
    assert max(abs(part).max() for part in slope(mode | {"noise": 1.1 * mode["noise"]}).values()) > 1


def test_default_sizes_separate_shared_from_private_factors():
    views, z = linear_views(600, (12, 12), n_shared=1, seed=1)
    model = zoo.LinearGaussian(random_state=0).fit(views)
    assert list(model.get_feature_names_out()) == ["shared_0", "private_a_0", "private_b_0"]
    assert min(map(abs_correlation, model.transform(views).T, z.T)) > 0.97


def test_default_cca_predicts_as_well_as_one_of_the_true_size():
    views, _ = linear_views(900, (12, 12), n_shared=3)
    train, test = rows(views, slice(400)), rows(views, slice(400, None))
    chosen, true = (model.fit(train) for model in (zoo.CCA(random_state=0), zoo.CCA(3, regularization=0.01)))
    assert 3 <= chosen.n_components_ < 12
    assert chosen.score(test) > true.score(test) - 0.01


@pytest.mark.parametrize("cls", [zoo.CCA, zoo.LinearGaussian])
def test_missing_values_in_training_do_not_shrink_the_covariance(cls):
    views, _ = linear_views(1500)
    incomplete = with_missing(views, 0.3)
    incomplete["b"][:500] = np.nan
    model = cls(2, regularization=1e-3, scale=False, random_state=0).fit(incomplete)
    truth = np.cov(np.hstack([*views.values()]).T)
    assert np.linalg.norm(covariance_of(model) - truth) < 0.08 * np.linalg.norm(truth)


@pytest.mark.parametrize("cls", [zoo.CCA, zoo.LinearGaussian])
def test_wide_views_need_no_square_matrix(cls):
    views, _ = linear_views(50, (2500, 2500))
    tracemalloc.start()
    sizes = (2,) if cls is zoo.CCA else (2, 1)
    model = cls(*sizes, regularization=0.1, random_state=0).fit(rows(views, slice(40)))
    mean, std = model.predict({"a": views["a"][40:]}, "b", return_std=True)
    density, draws = model.score_samples(rows(views, slice(40, None))), model.sample(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2500 * 2500 * 8
    assert rmse(mean, views["b"][40:]) < 0.9 * views["b"].std()
    assert all(np.isfinite(values).all() for values in (std, density, draws["a"]))


def test_samples_of_other_families_are_in_their_support_with_the_right_means():
    views, z = linear_views(500)
    views = {
        "a": views["a"],
        "tag": 1.0 * (z[:, :1] > 1),
        "count": np.random.default_rng(0).poisson(np.exp(0.5 * z[:, :2])),
        "kind": np.where(z[:, 0] > 0.3, "up", "down"),
    }
    model = zoo.LinearGaussian(2, 1, regularization=0.01, families={"count": "poisson"}).fit(views)
    draws = model.sample(4000, random_state=0)
    assert set(draws["tag"].ravel()) == {0, 1}
    assert np.all((draws["count"] >= 0) & (draws["count"] % 1 == 0))
    np.testing.assert_allclose(draws["tag"].mean(), views["tag"].mean(), atol=0.025)
    np.testing.assert_allclose(draws["count"].mean(axis=0), views["count"].mean(axis=0), atol=0.07)
    np.testing.assert_allclose(np.mean(draws["kind"] == "up"), np.mean(views["kind"] == "up"), atol=0.05)
    assert abs_correlation(draws["tag"].ravel(), draws["kind"].ravel() == "up") > 0.2
    with pytest.raises(NotImplementedError, match="view 'tag' is not one"):
        model.score_samples(views)


@pytest.mark.parametrize(("cls", "method"), [(zoo.LinearGaussian, "nuts"), (zoo.CCA, "svi")])
def test_posterior_draws_agree_with_the_fast_fit(cls, method, tmp_path):
    views, _ = linear_views(150, (3, 3), n_shared=1, noise=0.7)
    settings = {"regularization": 0.1, "random_state": 0} | ({"n_private": 0} if method == "nuts" else {})
    fast, drawn = cls(1, **settings).fit(views), cls(1, inference=method, n_draws=100, **settings).fit(views)
    assert drawn.posterior_["shared_a"].shape == (100, 3, 1)
    assert 0.4 < drawn.posterior_["mean"].std(axis=0).mean() * np.sqrt(150) < 1.5  # the standard error of a mean
    assert rmse(*(model.predict({"a": views["a"]}, "b") for model in (fast, drawn))) < 0.15
    assert np.corrcoef(*(model.transform({"a": views["a"]})[:, 0] for model in (fast, drawn)))[0, 1] > 0.98
    drawn.save(tmp_path / "model.mvh")
    np.testing.assert_allclose(mvh.load(tmp_path / "model.mvh").score_samples(views), drawn.score_samples(views))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (zoo.CCA(0), "n_components must be a whole number"),
        (zoo.CCA(regularization=1), "below 1"),
        (zoo.CCA(inference="mcmc"), "'nuts'"),
        (zoo.LinearGaussian(1.5), "n_shared must be a whole number"),
        (zoo.LinearGaussian(1, {"z": 1}), "Unknown view 'z'"),
        (zoo.LinearGaussian(regularization=float("nan")), "positive number"),
    ],
)
def test_bad_settings_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(linear_views(20)[0])


def test_one_view_is_factor_analysis_but_no_cca():
    x = linear_views(200, (10,))[0]["a"]
    assert zoo.LinearGaussian(random_state=0).fit(x).score(x) > 0.7
    with pytest.raises(ValueError, match="at least two views"):
        zoo.CCA().fit(x)
