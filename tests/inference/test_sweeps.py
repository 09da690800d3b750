import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mvh.energies.base import Energy
from mvh.energies.binding import bind
from mvh.families import Bernoulli, Gaussian
from mvh.inference.kernels import sweep
from tests.energies.helpers import CASES, B, Formula, G, half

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


def test_work_on_the_parameters_alone_is_done_at_staging_and_is_differentiable():
    energy = Formula(lambda p, x, h: half(x) - x @ jnp.linalg.cholesky(jnp.diag(jnp.exp(p.a))) @ h, {"x": G}, {"h": B})
    state = {"x": np.ones(2), "h": np.ones(2)}

    def total_field(energy):
        staged = bind(energy)
        assert "cholesky" not in str(jax.make_jaxpr(staged)(state))
        return staged.natural("x", {"h": state["h"]}).field.sum()

    np.testing.assert_allclose(jax.jit(jax.grad(total_field))(energy).a[...], np.exp(energy.a[...] / 2) / 2, rtol=1e-5)


def test_order_and_function_can_be_replaced():
    @jax.jit
    def run(energy, state):
        staged = bind(energy)
        tilted = staged.with_function(lambda s: 0.1 * staged(s) - 100 * s["x"].sum() + 100 * s["h"].sum())
        return sweep(KEY, tilted, state, order=[["x"]])

    final = run(CASES["bernoulli"].build(), {"x": np.zeros((5, 2)), "h": np.ones((5, 2))})
    assert np.all(final["x"])
    assert np.all(final["h"])
