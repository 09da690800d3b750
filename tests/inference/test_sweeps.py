import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mvh.energies.base import Energy
from mvh.energies.binding import bind
from mvh.families import Bernoulli, Gaussian
from mvh.inference.kernels import (
    CountMetropolis,
    GaussianGibbs,
    Hamiltonian,
    IndependentGibbs,
    SiteGibbs,
    SpikeSlabGibbs,
    assert_batch_shapes,
    derive_sweep,
    sweep,
)
from tests.energies.helpers import CASES, B, Formula, G, P, half

KEY = jax.random.key(0)
ROWS, D, K = 64, 300, 200


class Wide(Energy):
    def __init__(self, coupling):
        self.visible, self.hidden = {"x": Gaussian(D)}, {"h": Bernoulli(K)}
        self.coupling, self.w = coupling, nnx.Param(jnp.zeros((D, K)))

    def energy(self, s):
        return half(s["x"]) - self.coupling(s["x"], self.w[...], s["h"])


@pytest.mark.parametrize("coupling", [lambda x, w, h: x @ w @ h, lambda *a: jnp.einsum("i,ij,j", *a)])
@pytest.mark.parametrize(("clamp", "products"), [(None, 2), ({"x": True}, 1)])
def test_a_sweep_costs_one_matrix_product_for_each_free_block(coupling, clamp, products):
    state = {"x": np.zeros((ROWS, D), "float32"), "h": np.zeros((ROWS, K), "float32")}
    run = jax.jit(lambda key, energy, state: sweep(key, bind(energy), state, clamp))
    compiled = run.lower(KEY, Wide(coupling), state).compile()
    assert compiled.as_text().count(" dot(") == products
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS * D * K


def test_a_precision_common_to_all_chains_is_factorised_once():
    energy, state = CASES["factor analysis"].build(), {name: np.zeros((7, 2), "float32") for name in "xh"}
    text = str(jax.make_jaxpr(lambda energy: sweep(KEY, bind(energy), state, {"h": np.array([True, False])}))(energy))
    assert "f32[2,2] = cholesky" in text
    assert "[7,2,2]" not in text


def test_work_on_the_parameters_alone_is_done_at_binding_and_is_differentiable():
    energy = Formula(lambda p, x, h: half(x) - x @ jnp.linalg.cholesky(jnp.diag(jnp.exp(p.a))) @ h, {"x": G}, {"h": B})
    state = {"x": np.ones(2), "h": np.ones(2)}

    def total_field(energy):
        bound = bind(energy)
        assert "cholesky" not in str(jax.make_jaxpr(bound)(state))
        return bound.natural("x", {"h": state["h"]}).field.sum()

    np.testing.assert_allclose(jax.jit(jax.grad(total_field))(energy).a[...], np.exp(energy.a[...] / 2) / 2, rtol=1e-5)


def test_order_and_function_can_be_replaced():
    @jax.jit
    def run(energy, state):
        bound = bind(energy)
        tilted = bound.with_function(lambda s: 0.1 * bound(s) - 100 * s["x"].sum() + 100 * s["h"].sum())
        return sweep(KEY, tilted, state, order=[["x"]])

    final = run(CASES["bernoulli"].build(), {"x": np.zeros((5, 2)), "h": np.ones((5, 2))})
    assert np.all(final["x"])
    assert np.all(final["h"])


@pytest.mark.parametrize(
    ("family", "function", "kernel"),
    [
        (B, lambda p, x: x.sum(), IndependentGibbs),
        (G, lambda p, x: half(x) + 0.5 * x[0] * x[1], GaussianGibbs),
        (B, lambda p, x: x[0] * x[1], SiteGibbs),
        (P, lambda p, x: x[0] * x[1], CountMetropolis),
        (G, lambda p, x: jnp.sum(x**4), Hamiltonian),
    ],
)
def test_a_block_gets_the_kernel_that_suits_its_conditional(family, function, kernel):
    assert derive_sweep(bind(Formula(function, {"x": family}))).kernels == (kernel("x"),)


def test_a_spike_and_its_slab_share_a_kernel_and_later_blocks_keep_their_keys():
    bound = bind(Formula(lambda p, x, h, s: half(x) + half(s) - 0.1 * x @ (h * s), {"x": G}, {"h": B, "s": G}))
    derived = derive_sweep(bound)
    assert derived.kernels == (SpikeSlabGibbs(("h", "s")), IndependentGibbs("x"))
    assert derived.positions == (0, 2)
    assert derive_sweep(bound, [["h"]]).kernels == (IndependentGibbs("h"),)


@dataclasses.dataclass
class Counting:
    """A kernel with a state of its own. It ignores the clamp, and fills its block with the number of steps so far."""

    shape: tuple = (3, 2)
    blocks: tuple = ("x",)

    def init(self, state, burn_in):
        return 0

    def step(self, key, energy, state, clamp, count):
        return {"x": jnp.full(self.shape, count + 1)}, count + 1


def test_a_sweep_carries_each_kernels_state_enforces_the_clamp_and_checks_shapes():
    bound = bind(Formula(lambda p, x, h: half(x) - x @ h, {"x": G}, {"h": B}))
    state = {name: jnp.zeros((3, 2)) for name in "xh"}
    derived = derive_sweep(bound)
    custom = dataclasses.replace(derived, kernels=(derived.kernels[0], Counting()))

    def step(carry, key):
        return custom.step(key, bound, carry[0], {"x": np.array([True, False])}, carry[1]), None

    (final, kernel_states), _ = jax.lax.scan(step, (state, custom.init(state)), jax.random.split(KEY, 4))
    np.testing.assert_array_equal(final["x"], [[0, 4]] * 3)
    assert kernel_states == {"x": 4}

    misshapen = dataclasses.replace(derived, kernels=(Counting(shape=(2,)),))
    with pytest.raises(AssertionError, match="different shapes"):
        misshapen.step(KEY, bound, state, {}, {"x": 0})


@pytest.mark.parametrize(("shape", "message"), [((3, 5), "In block 'h'"), ((2,), "In block 'h'"), ((4, 2), "prefix")])
def test_a_batch_of_the_wrong_shape_fails_the_engines_assertion(shape, message):
    with pytest.raises(AssertionError, match=message):
        assert_batch_shapes({"x": G, "h": B}, {"x": np.zeros((3, 2)), "h": np.zeros(shape)})
