import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mvh
from mvh.energies.binding import bind
from mvh.energies.class_tables import at_each_class
from mvh.energies.sampled import Sampled
from mvh.energies.structure import structure
from mvh.energies.tracing import AsWritten
from mvh.inference.posterior import is_exact, posterior_for
from tests.energies.helpers import CASES, C, Formula, G, half

K = mvh.Categorical(1, classes=3)
MU = np.array([[1.0, -1.0], [0.0, 2.5], [-2.0, 0.5]], "float32")
PRECISIONS = np.array([[1.0, 2.0], [0.5, 3.0], [4.0, 1.0]], "float32")


def mixture(p, x, z, k):
    return half(z - k[0] @ MU) + half(x - p.w @ z) + k[0] @ MU @ p.a


NONLINEAR = {
    "mixture": mixture,
    "own precisions": lambda p, x, z, k: (k[0] @ PRECISIONS) @ (z - k[0] @ MU) ** 2 + half(x - p.w @ z),
    "cube in one term": lambda p, x, z, k: 0.5 * (half(x - z) - jnp.sum((k @ MU @ p.w) ** 3) + half(z - k @ MU)),
    "network": lambda p, x, z, k: (
        half(x - z) + half(z) + jax.nn.relu(k[0] @ MU @ p.w) @ x - jnp.log(k @ PRECISIONS).sum()
    ),
    "deviations": lambda p, x, z, k: half((z - jnp.asarray(MU)[k.argmax()]) / (k @ PRECISIONS)) + half(x - p.w @ z),
    "beside a logarithm": lambda p, x, z, k: half(jnp.log(x**2) - k @ MU) + half(z) - (k @ MU)[0] @ (p.a / x),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_function_of_a_one_hot_unit_becomes_the_linear_function_through_its_classes(name):
    energy = Formula(NONLINEAR[name], {"x": G}, {"z": G, "k": K})
    assert structure(energy).form["k"].kind == "independent" and structure(energy).degree(["k"]) == 1
    assert structure(AsWritten(energy)).form["k"].kind == "generic"
    state = {"x": jnp.array([0.3, -1.2]), "z": jnp.array([2.0, 0.5])}
    shares = np.array([0.2, 0.5, 0.3], "float32")

    def written(energy):
        return jax.vmap(lambda k: energy.energy(state | {"k": k[None]}))(jnp.eye(3))

    expected = jax.jit(jax.value_and_grad(lambda e: written(e) @ shares))(energy)
    found = jax.jit(jax.value_and_grad(lambda e: bind(e)(state | {"k": shares[None]})))(energy)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected)
    conditional = mvh.conditional(energy, "k", {name: x[None] for name, x in state.items()})
    np.testing.assert_allclose(conditional.probs[0, 0], special.softmax(-jax.jit(written)(energy)), atol=1e-5)


def test_a_mixture_of_gaussian_factors_is_solved_exactly():
    energy = Formula(mixture, {"x": G}, {"z": G, "k": K})
    assert is_exact(energy)
    w, a = np.asarray(energy.w[...]), np.asarray(energy.a[...])
    centres, covariance = MU @ w.T, np.eye(2) + w @ w.T
    logits = special.log_softmax(-MU @ a) + stats.norm.logpdf(1.5, centres[:, 0], np.sqrt(covariance[0, 0]))
    means = centres[:, 1] + covariance[1, 0] / covariance[0, 0] * (1.5 - centres[:, 0])
    posterior = posterior_for(energy, {"x": np.zeros(2)}, sweeps=1, inference="exact")
    data = {"x": np.array([[1.5, np.nan]])}
    found = posterior.moments(data, ("x",)).means["x"]
    np.testing.assert_allclose(found[0, 1], special.softmax(logits) @ means, atol=1e-4)
    np.testing.assert_allclose(posterior.log_prob(data), special.logsumexp(logits), atol=1e-4)


def test_a_forbidden_class_and_a_users_kernel():
    energy = Formula(lambda p, x, k: half(x - k @ MU) + jnp.where(k[0, 0] > 0, jnp.inf, 0), {"x": G}, {"k": K})
    found = mvh.conditional(energy, "k", {"x": np.zeros((1, 2))}).probs[0, 0]
    np.testing.assert_allclose(found, [0, *special.softmax(-0.5 * np.sum(MU[1:] ** 2, axis=1))], atol=1e-6)
    assert structure(Sampled(energy, {"k": None})).form["k"].kind == "generic"


def test_tables_agree_with_mapping_over_the_identity():
    cube = np.random.default_rng(0).normal(size=(2, 3, 3)).astype("float32")

    def function(k):
        row = k.reshape(3)
        masked = -jnp.swapaxes(cube * k[..., None] / 2, 0, 1)
        products = [jnp.einsum(f"{a},{b}", row, cube) for a in "ij" for b in ("aij", "aji")]
        batched = jnp.einsum("iaj,aij->ai", masked, cube).sum(1), jnp.einsum("iaj,abj->bi", masked, cube) @ MU
        whole = jnp.cumsum(row), row @ row, row[1:], row + 1, row * (row @ cube[0]), jnp.outer(row, row)
        return products, batched, whole, (masked + masked**2).sum((0, 2)), masked.sum(1), k.argmax(-1), jnp.ones(2)

    found, expected = jax.jit(lambda: (at_each_class(function, (1, 3)), jax.vmap(function)(jnp.eye(3)[:, None])))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, strict=True), found, expected)


def test_two_units_and_a_view():
    energy = Formula(lambda p, y, z, k: half(z - y @ MU - k @ PRECISIONS), {"y": K}, {"z": G, "k": K})
    assert {form.kind for form in structure(energy).forms} == {"independent"}
    classes = np.eye(3)[:, None]
    found = mvh.conditional(energy, "y", {"z": np.ones((3, 2)), "k": classes}).probs[:, 0]
    distances = np.sum((1 - MU - PRECISIONS[:, None]) ** 2, axis=-1)
    np.testing.assert_allclose(found, special.softmax(-0.5 * distances, axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "function"), [(K, lambda p, x, k: half(jnp.tanh(x - k @ MU))), (C, lambda p, x, k: half(x - k.sum(0)))]
)
def test_what_is_not_proved_stays_generic_and_gets_a_remedy(family, function):
    energy = Formula(function, {"x": G}, {"k": family})
    assert structure(energy).form["k"].kind == "generic"
    assert "k: for a closed form, compute a value for each class" in mvh.describe(energy)


@pytest.mark.parametrize(
    ("case", "remedy"),
    [("abs", "DoubleReLU"), ("network", "self.inputs"), ("gaussian", "drop the products"), ("cube", "quadratic")],
)
def test_the_remedy_suits_the_cause(case, remedy):
    assert remedy in mvh.describe(CASES[case].build())
