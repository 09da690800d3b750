import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from mvh.energies.binding import bind
from mvh.energies.marginals import free_energy, summed_out
from mvh.errors import DivergenceError
from mvh.families import Bernoulli, Categorical, Gaussian
from tests.energies.helpers import CASES, B, C, Formula, G, Joint, N, P, T, half, solved

# One case for each family on each side, and for each way of summing.
SUMMED = ["bernoulli", "gaussian", "truncated", "poisson", "categorical", "binary squares", "max", "network"]
SUMMED += ["gaussian hidden", "truncated hidden", "poisson hidden", "categorical hidden"]
SUMMED += ["factor analysis", "gated covariance", "custom_jvp", "custom_vjp"]

ONE = Gaussian(1)
DEEP = {
    "two gaussian layers": ({"h": ONE, "g": ONE}, lambda p, x, h, g: half(h - x @ p.a) + half(g - h / 2) + half(h)),
    "two discrete layers": ({"h": N, "g": C}, lambda p, x, h, g: x @ p.w @ h + jnp.einsum("j,ikj,ik", h, p.t, g)),
    "binomial under poisson": ({"h": N, "g": P}, lambda p, x, h, g: x @ p.w @ h + 0.3 * h @ p.w @ g),
    "switched precision": ({"h": G, "g": B}, lambda p, x, h, g: half(h) + g[0] * half(h.sum()) + (x + g) @ p.w @ h),
    "two generic blocks": ({"h": B, "g": N}, lambda p, x, h, g: jnp.tanh(x @ p.w @ h) + jnp.abs(g - x - 1).sum()),
    "side by side": ({"h": T, "g": B}, lambda p, x, h, g: half(h) + x @ p.w @ h + x @ p.w @ g),
    "no hidden blocks": ({}, lambda p, x: x @ p.w @ x),
}


def assert_matches(energy, joint):
    rows = joint.draw(6)["x"]
    width = 0 if energy.visible["x"].discrete else joint.log_weights["x"][rows]
    expected = np.log(joint.marginal("x")[rows]) - width + joint.log_z
    np.testing.assert_allclose(-free_energy(energy, joint.state({"x": rows})), expected, atol=2e-4)


@pytest.mark.parametrize("case", SUMMED)
def test_one_hidden_block_matches_brute_force(case):
    assert_matches(*solved(case))


@pytest.mark.parametrize("case", DEEP)
def test_several_hidden_blocks_match_brute_force(case):
    hidden, function = DEEP[case]
    energy = Formula(function, {"x": B}, hidden)
    assert_matches(energy, Joint(energy))


def test_a_mixture_of_2000_factor_analysers_matches_scipy():
    rng = np.random.default_rng(0)
    centres, loadings, x = rng.normal(size=(2000, 3)), rng.normal(size=(3, 5)), rng.normal(size=(300, 5))

    def function(p, x, h, c):
        return half(x - h @ loadings) + half(h) - c[0] @ centres @ h + 0.5 * c[0] @ (centres**2).sum(1)

    energy = Formula(function, {"x": Gaussian(5)}, {"h": Gaussian(3), "c": Categorical(1, classes=2000)})
    law = stats.multivariate_normal(cov=loadings.T @ loadings + np.eye(5))
    expected = special.logsumexp(law.logpdf(x[:, None] - centres @ loadings), 1) + 4 * np.log(2 * np.pi)
    np.testing.assert_allclose(-free_energy(energy, {"x": x}), expected, atol=1e-3)


def test_gradient_is_the_posterior_mean_of_the_energys():
    energy, x = CASES["bernoulli"].build(), np.eye(2, dtype="float32")
    gradient = jax.jit(jax.grad(lambda energy: free_energy(energy, {"x": x}).sum()))(energy)
    np.testing.assert_allclose(gradient.w[...], special.expit(-np.asarray(energy.w[...]) - energy.b[...]), rtol=1e-5)


def test_every_product_asks_for_the_highest_precision():
    text = jax.jit(free_energy).lower(CASES["factor analysis"].build(), {"x": np.zeros((3, 2))}).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_a_visible_block_can_be_summed_out():
    energy, joint = solved("categorical hidden")
    found = jax.jit(jax.vmap(lambda h: summed_out(bind(energy), ["x"], {"h": h})))(joint.values["h"])
    np.testing.assert_allclose(-found, np.log(joint.marginal("h")) + joint.log_z, atol=1e-4)
    with pytest.raises(ValueError, match="interact and are not jointly Gaussian"):
        summed_out(bind(energy), ["x", "h"], {})


@pytest.mark.parametrize(
    ("hidden", "function", "message"),
    [
        ({"h": G}, lambda p, x, h: jnp.abs(h - x).sum(), r"'h' has no closed-form conditional.*abs"),
        ({"h": G, "g": T}, lambda p, x, h, g: half(h) + half(g - h), "not jointly Gaussian"),
        ({"h": G, "g": G}, lambda p, x, h, g: half(h) + half(g) + half(g * h), "not jointly Gaussian"),
        ({"h": Bernoulli(17), "g": Bernoulli(17)}, lambda p, x, h, g: h @ g, "65,536"),
    ],
)
def test_intractable_sums_are_refused(hidden, function, message):
    with pytest.raises(ValueError, match=message):
        free_energy(Formula(function, {"x": B}, hidden), {"x": np.zeros((1, 2))})


@pytest.mark.parametrize(
    "function", [lambda p, x, h: (0.5 - x) @ h**2, lambda p, x, h: half(h) + 2 * x[0] * h[0] * h[1]]
)
def test_an_infinite_sum_raises(function):
    with pytest.raises(DivergenceError, match="row 1"):
        free_energy(Formula(function, {"x": B}, {"h": G}), {"x": [[0, 0], [1, 1]]})


def test_a_missing_view_is_named():
    with pytest.raises(ValueError, match="`visible` lacks the block 'x'"):
        free_energy(CASES["bernoulli"].build(), {"h": np.zeros((1, 2))})
