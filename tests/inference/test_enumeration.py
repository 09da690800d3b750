import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mvh
from mvh.inference.posterior import FIRST_RELEASE, choose_method, posterior_for
from tests.energies.helpers import B, C, Formula, G, Joint, N, half, solved
from tests.inference.core_models import assert_draws_match

RNG = np.random.default_rng(0)
W = RNG.normal(size=(4, 40)).astype("float32")


def posterior(energy, **settings):
    fill = {name: np.full(family.shape, 0.5) for name, family in {**energy.inputs, **energy.visible}.items()}
    return posterior_for(energy, fill, sweeps=5, **settings)


def binary_states(n):
    return np.array(list(itertools.product([0.0, 1.0], repeat=n)))


def lateral_hidden(x, h=B):
    """The hidden units interact, so that they are not the indicator of a mixture."""

    def function(p, x, h):
        own = half(x) * (1 + h[0]) if x_family.quadratic else 0.3 * x.sum()
        return own + 0.5 * x.reshape(2, -1)[:, 0] @ p.w @ h + h[0] * h[1]

    x_family = x
    return Formula(function, {"x": x}, {"h": h})


@pytest.mark.parametrize("case", [lateral_hidden(G, N), lateral_hidden(mvh.Poisson(2)), lateral_hidden(C), "max"])
def test_moments_and_likelihoods_agree_with_the_joint_distribution(case):
    energy, joint = solved(case) if isinstance(case, str) else (case, Joint(case))
    values = joint.values["x"]
    seen = values[np.argsort(-joint.marginal("x"))[2]]
    x = np.stack([seen] * 3)
    x[0], x[1, 1] = np.nan, np.nan
    exact = posterior(energy, inference="exact")
    found = exact.moments({"x": x}, ("x", "h"), variance=True)
    log_probs = exact.log_prob({"x": x})
    for i, row in enumerate(x):
        agrees = ((values == row) | np.isnan(row)).reshape(len(values), -1).all(axis=1)
        mass = joint.probabilities * agrees[:, None]
        for name, weights in ("x", mass.sum(1) / mass.sum()), ("h", mass.sum(0) / mass.sum()):
            mean = np.tensordot(weights, joint.values[name], 1)
            np.testing.assert_allclose(found.means[name][i], mean, atol=1e-4)
            variance = np.tensordot(weights, (joint.values[name] - mean) ** 2, 1)
            np.testing.assert_allclose(found.variances[name][i], variance, atol=1e-4)
        if energy.visible["x"].discrete:
            np.testing.assert_allclose(log_probs[i], np.log(mass.sum()), atol=1e-4)


class Steered(mvh.Energy):
    """Two hidden layers with 1,024 joint states, one of which is forbidden, and an input to both roles."""

    inputs = {"u": mvh.Gaussian(1)}  # noqa: RUF012
    visible = {"x": mvh.Gaussian(4)}  # noqa: RUF012
    hidden = {"h": mvh.Bernoulli(8), "g": mvh.Spin(2)}  # noqa: RUF012

    def energy(self, s):
        h, u = s["h"], jnp.tanh(s["u"][0])
        forbidden = jnp.where(h[0] + s["g"][0] < 0, jnp.inf, 0)
        return half(s["x"] - W[:, :8] @ h - u) + u * h.sum() + s["g"] @ W[:2, 8:16] @ h + forbidden


def test_several_chunks_of_states_with_inputs_against_a_mixture_of_normals():
    states = binary_states(10)
    h, g = states[:, :8], 2 * states[:, 8:] - 1
    data = {"x": np.array([[0.5, np.nan, -1, np.nan], [np.nan] * 4]), "u": np.array([[1.0], [-0.5]])}
    chosen = posterior(Steered())
    found = chosen.moments(data, ("x", "g"), variance=True)
    log_probs = chosen.log_prob(data)
    draws, halfway = chosen.sample(0, data, 2000)
    assert halfway is None and not len(chosen.sampled_rows(data, variance=True))
    for i, (x, u) in enumerate(zip(data["x"], np.tanh(data["u"]), strict=True)):
        prior = -u * h.sum(1) - np.sum(g @ W[:2, 8:16] * h, 1) - np.where(h[:, 0] + g[:, 0] < 0, np.inf, 0)
        centres = h @ W[:, :8].T + u
        logits = special.log_softmax(prior) + np.nansum(stats.norm.logpdf(x, centres), axis=1)
        weights = special.softmax(logits)
        mean = np.where(np.isnan(x), weights @ centres, x)
        variance = np.isnan(x) * (1 + weights @ (centres - mean) ** 2)
        np.testing.assert_allclose(found.means["x"][i], mean, atol=1e-4)
        np.testing.assert_allclose(found.means["g"][i], weights @ g, atol=1e-4)
        np.testing.assert_allclose(found.variances["x"][i], variance, atol=1e-4)
        np.testing.assert_allclose(log_probs[i], special.logsumexp(logits), atol=1e-4)
        assert_draws_match({"x": draws["x"][:, i]}, {"x": mean}, {"x": variance})


def wide(p, x, h):
    """Twenty visible and forty hidden binary units."""
    return -0.3 * (x - 0.5) @ np.tile(W, (5, 1)) @ (h - 0.3)


WIDE = Formula(wide, {"x": mvh.Bernoulli(20)}, {"h": mvh.Bernoulli(40)})


def test_few_missing_values_are_enumerated_beside_rows_that_have_too_many():
    x = RNG.integers(2, size=(4, 20)).astype(float)
    x[0, [3, 4, 9, 10, 19]], x[1], x[3, 0] = np.nan, np.nan, np.nan
    chosen = posterior(WIDE)
    assert list(chosen.methods({"x": x})) == ["exact", "mean_field", "exact", "exact"]
    found = chosen.moments({"x": x}, ("x", "h")).means
    draws, halfway = chosen.sample(0, {"x": x}, 255)
    assert halfway["x"].shape == draws["x"].shape == (255, 4, 20) and np.isin(draws["x"], [0, 1]).all()
    for i in (0, 2, 3):
        missing = np.isnan(x[i])
        rows = np.tile(x[i], (2 ** missing.sum(), 1))
        rows[:, missing] = binary_states(missing.sum())
        fields = 0.3 * (rows - 0.5) @ np.tile(W, (5, 1))
        weights = special.softmax(np.sum(np.logaddexp(0, fields) - 0.3 * fields, axis=1))
        mean = weights @ rows
        np.testing.assert_allclose(found["x"][i], mean, atol=1e-4)
        np.testing.assert_allclose(found["h"][i], weights @ special.expit(fields), atol=1e-4)
        assert (abs(draws["x"][:, i].mean(0) - mean) <= 5 * np.sqrt(abs(mean * (1 - mean)) / 255) + 1e-6).all()
    alone = posterior(WIDE, inference="mean_field").moments({"x": x[1:2]}, ("x",)).means
    np.testing.assert_allclose(found["x"][1], alone["x"][0], atol=1e-6)


def test_multinomial_and_piecewise_views_agree_with_their_own_mixtures():
    def function(p, counts, y, h):
        return -counts @ p.w @ h + half(y) + jnp.maximum(y, 0) @ p.t[0] @ h + h[0] * h[1]

    energy = Formula(function, {"counts": mvh.Multinomial(2), "y": mvh.DoubleReLU(2)}, {"h": B})
    data = {"counts": np.array([[3.0, 1], [np.nan, np.nan]]), "y": np.array([[0.7, np.nan], [0.7, np.nan]])}
    fill = {"counts": np.array([2.0, 2.0]), "y": np.zeros(2)}
    found = posterior_for(energy, fill, sweeps=1, inference="exact").moments(data, ("counts", "y")).means
    h = binary_states(2)
    fields, slopes = h @ np.asarray(energy.w[...]).T, h @ np.asarray(energy.t[0]).T
    y = np.linspace(-10, 10, 20001)
    density = np.exp(-0.5 * y**2 - slopes[:, 1:] * np.maximum(y, 0))
    logits = np.log(density.sum(1)) - 0.7 * slopes[:, 0] - h.prod(1)
    for i, of_counts in enumerate([fields @ [3, 1], 4 * special.logsumexp(fields, axis=1)]):
        weights = special.softmax(logits + of_counts)
        np.testing.assert_allclose(found["y"][i, 1], weights @ (density @ y / density.sum(1)), atol=1e-4)
    np.testing.assert_allclose(found["counts"][1], 4 * weights @ special.softmax(fields, axis=1), atol=1e-4)


def test_a_held_view_may_pass_through_a_network():
    def function(p, x, y, h):
        return half(x) + jnp.tanh(p.w @ x) @ h + half(y - p.t[0] @ h)

    energy = Formula(function, {"x": G, "y": G}, {"h": B})
    data = {"x": np.array([[1.0, -1.0]]), "y": np.full((1, 2), np.nan)}
    h = binary_states(2)
    weights = special.softmax(-h @ np.tanh(np.asarray(energy.w[...]) @ data["x"][0]))
    found = posterior(energy).moments(data, ("y",)).means["y"][0]
    np.testing.assert_allclose(found, weights @ h @ np.asarray(energy.t[0]).T, atol=1e-5)
    with pytest.raises(ValueError, match=r"inference='exact' can't.*'x' has no closed-form conditional.*tanh"):
        posterior(energy, inference="exact").moments({"x": data["y"], "y": data["x"]}, ("x",))


def test_the_limit_and_the_methods_that_are_insisted_on():
    def rbm(n):
        return Formula(lambda p, x, h: half(x) + x.sum() * h.sum(), {"x": mvh.Gaussian(400)}, {"h": mvh.Bernoulli(n)})

    assert [choose_method(rbm(16), asked) for asked in (None, FIRST_RELEASE, "gibbs")] == [
        "exact",
        "mean_field",
        "gibbs",
    ]
    assert choose_method(rbm(17)) == "mean_field" and choose_method(rbm(17), "exact", held={"x"}) == "exact"
    with pytest.raises(ValueError, match="65,536 states"):
        choose_method(rbm(17), "exact")
    assert choose_method(solved("lateral binary")[0], "mean_field") == "mean_field"  # It is linearised.
    counts = Formula(lambda p, x, h: x.sum() ** 2 + x.sum() * h.sum(), {"x": mvh.Poisson(2)}, {"h": mvh.Bernoulli(2)})
    with pytest.raises(ValueError, match="inference='mean_field' can't"):
        choose_method(counts, "mean_field")
    with pytest.raises(ValueError, match="inference must be 'exact', 'mean_field', 'gibbs' or None"):
        posterior(WIDE, inference="Gibbs")
    with pytest.raises(ValueError, match="inference='exact' can't"):
        posterior(rbm(17)).log_prob({"x": np.zeros((1, 400))})


def test_a_sampler_that_is_insisted_on_is_used():
    energy, joint = solved("lateral binary")
    data = {"x": np.full((1, 2), np.nan)}
    found = posterior(energy, inference="gibbs").moments(data, ("x",)).means["x"][0]
    error = abs(found - joint.marginal("x") @ joint.values["x"]).max()
    assert 1e-4 < error < 0.15  # Five errors of 320 sweeps
    assert list(posterior(energy, inference="gibbs").methods(data)) == ["gibbs"]
