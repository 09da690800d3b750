import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from mvh.energies.base import Energy
from mvh.energies.structure import describe, structure
from mvh.families import Bernoulli, Gaussian, NoisyReLU
from tests.energies.helpers import CASES, B, Formula, G, half


class Layered(Energy):
    def __init__(self, layer, n=2, k=2):
        self.visible, self.hidden, self.layer = {"x": Gaussian(n)}, {"h": Bernoulli(k)}, layer

    def energy(self, s):
        return s["x"] @ s["x"] - self.layer(s["x"]) @ s["h"]


@pytest.mark.parametrize("case", CASES)
def test_forms_hold_even_at_zero_weights(case):
    derived = structure(CASES[case].build(scale=0))
    assert [derived.form[name].kind for name in "xh"] == [CASES[case].kind(name) for name in "xh"]
    assert derived.neighbours == {"x": {"h"}, "h": {"x"}}


def test_graph_order_degree_and_curvature():
    def function(p, x, y, h, g, k):
        return half(x - h) + jnp.exp(k) @ y**2 + h @ g + half(g) + jnp.concatenate([x, y]).sum() * g[0] + x @ (g * k)

    derived = structure(Formula(function, {"x": G, "y": G}, {"h": G, "g": G, "k": B}))
    assert derived.neighbours["x"] == {"h", "g", "k"}
    assert derived.neighbours["y"] == {"g", "k"}
    assert derived.groups == (("h", "k"), ("g",), ("x", "y"))
    assert [derived.degree(names) for names in ([], ["x"], ["x", "h", "g"], ["k"])] == [0, 2, 2, math.inf]
    assert derived.constant_curvature(["x", "h"])
    assert not derived.constant_curvature(["y"])
    assert not derived.constant_curvature(["x", "g"])


def test_unused_results_and_blocks_do_not_count():
    derived = structure(Formula(lambda p, x, h: [jnp.abs(x * h), half(x)][1], {"x": G}, {"h": B}))
    assert [form.kind for form in derived.forms] == ["independent"] * 2
    assert derived.neighbours["x"] == set()


def test_it_is_cached_across_parameter_values_and_while_tracing():
    found = []
    jax.eval_shape(lambda energy: found.append(structure(energy)), CASES["abs"].build(scale=2))
    assert found[0] is structure(CASES["abs"].build())
    assert len({found[0], structure(CASES["relu"].build())}) == 2


def test_large_blocks_need_no_parameter_sized_analysis():
    energy = Layered(nnx.eval_shape(lambda: nnx.Linear(20_000, 5_000, rngs=nnx.Rngs(0))), 20_000, 5_000)
    energy = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), energy)
    found = []
    tracemalloc.start()
    jax.eval_shape(lambda energy: found.append(structure(energy)), energy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [form.kind for form in found[0].forms] == ["independent"] * 2
    assert peak < 20e6


@pytest.mark.parametrize(
    "layer", [lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), lambda: nnx.BatchNorm(2, rngs=nnx.Rngs(0))]
)
def test_stateful_layers_are_refused_by_name(layer):
    layer = layer()
    with pytest.raises(ValueError, match=rf"Layered\.layer\.layers\.0 is a {type(layer).__name__}"):
        structure(Layered(nnx.Sequential(layer)))


def test_drawing_random_numbers_is_refused():
    class Noise(nnx.Module):
        def __init__(self):
            self.rngs = nnx.Rngs(0)

        def __call__(self, x):
            return x + jax.random.normal(self.rngs(), x.shape)

    with pytest.raises(ValueError, match="draws random numbers"):
        structure(Layered(Noise()))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, x: x**2, r"real scalar.*shape \(2,\)"),
        (lambda p, x: half(x)[None], r"shape \(1,\)"),
        (lambda p, x: None, "returned NoneType"),
        (lambda p, x: 1j * half(x), "complex"),
        (lambda p, x: half(jax.new_ref(x)[...]), "mutable array references"),
    ],
)
def test_faulty_energies(function, message):
    with pytest.raises(ValueError, match=message):
        structure(Formula(function, {"x": G}))


def test_an_energy_needs_blocks_and_an_instance():
    with pytest.raises(ValueError, match="has no blocks"):
        structure(Energy())
    with pytest.raises(TypeError, match="instance"):
        structure(Layered)


def test_describe():
    def function(p, x, y, h):
        return jnp.abs(x) @ h + half(y.sum()) + half(y) + half(h) + y @ h

    text = describe(Formula(function, {"x": G, "y": G}, {"h": NoisyReLU(2)}))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert repr(text) == str(text)
    assert lines[0] == "block role units conditional neighbours group"
    assert lines[1].endswith("no closed form: Metropolis-adjusted Langevin h 2")
    assert lines[2].endswith("full-covariance Gaussian h 2")
    assert lines[3].endswith("independent NoisyReLU x, y 1")
    assert "x: it passes through abs." in lines
    assert "approximates TruncatedGaussian" in lines[-1]


# Each move works on NumPy and JAX arrays of shape (2, 2), so that NumPy can judge a random formula.
MOVES = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b,
    lambda m, a, b: a @ b,
    lambda m, a, b: a**2,
    lambda m, a, b: a.T,
    lambda m, a, b: a[::-1],
    lambda m, a, b: a * b[0],
    lambda m, a, b: a + b.sum(1, keepdims=True),
    lambda m, a, b: a[np.array([1, 1])],
    lambda m, a, b: m.stack([a[:, 0], b[1]], 1),
    lambda m, a, b: m.split(m.concatenate([a, b], 1).reshape(4, 2), 2)[1],
    lambda m, a, b: m.pad(a, 1)[:2, 1:3],
    lambda m, a, b: m.tile(a[0], (2, 1)),
    lambda m, a, b: m.einsum("ij,ik->ij", a, b),
    lambda m, a, b: m.where(np.eye(2) > 0, a, b),
    lambda m, a, b: m.cumsum(a, 0),
]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=4))
def test_claims_about_random_formulas_are_true(moves):
    def formula(m, w, x, h):
        values = [x, h, w, x]
        for move, i, j in moves:
            values.append(move(m, values[-1 - i % len(values)], values[-1 - j % len(values)]))
        return (values[-1] * (values[-2] + w)).sum()

    block = Gaussian((2, 2))
    derived = structure(Formula(lambda p, x, h: formula(jnp, p.w, x, h), {"x": block}, {"h": block}))
    w, x, h, u, v = np.random.default_rng(0).uniform(0.5, 1, (5, 2, 2))

    def assert_no_interaction(*steps):
        corners = list(np.ndindex(*[2] * len(steps)))
        values = [formula(np, w, *(np.array([x, h]) + np.tensordot(corner, steps, 1))) for corner in corners]
        assert abs(np.dot([(-1) ** sum(corner) for corner in corners], values)) <= 1e-10 * np.abs(values).max()

    if derived.form["x"].kind != "generic":
        assert_no_interaction(*[(u, 0 * u)] * 3)
    if derived.form["x"].kind == "independent":
        for mask in (np.eye(2), np.array([[1, 1], [0, 0]])):
            assert_no_interaction((u * mask, 0 * u), (v * (1 - mask), 0 * u))
    if not derived.neighbours["x"]:
        assert_no_interaction((u, 0 * u), (0 * u, v))
    if derived.constant_curvature(["x"]):
        assert_no_interaction((u, 0 * u), (u, 0 * u), (0 * u, v))
