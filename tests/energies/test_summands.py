"""A conditional is derived from only the terms that its block enters."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mvh
from mvh.energies.binding import bind

STATE = dict(zip("xyu", np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32), strict=True))
OPERATIONS = {"+": jnp.add, "-": jnp.subtract, "*": jnp.multiply, "neg": lambda a, _: -a}


class Combined(mvh.Energy):
    """Each operation combines two earlier values, so a partial sum may be used again, also in a product."""

    def __init__(self, operations):
        self.visible, self.hidden, self.inputs = {"x": mvh.Gaussian(2)}, {"y": mvh.Gaussian(2)}, {"u": mvh.Gaussian(2)}
        self.operations = operations

    def energy(self, s):
        values = [s["x"] @ s["x"], jnp.sin(s["y"]).sum(), s["x"] @ s["y"], s["u"] @ s["x"], s["u"].sum()]
        for name, first, second in self.operations:
            values.append(OPERATIONS[name](values[-1 - first % len(values)], values[second % len(values)]))
        return values[-1] + values[0]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 1), st.integers(0, 9)), max_size=6))
def test_leaving_terms_out_keeps_the_gradient(operations):
    energy = Combined(tuple(operations))
    expected = jax.grad(energy.energy)(STATE)
    for bound in bind(energy), bind(energy).given(STATE):
        for name in "xy":
            found = jax.grad(bound.involving, 1)([name], STATE)[name]
            assert_allclose(found, expected[name], rtol=1e-5, atol=1e-6)


def test_a_term_of_other_blocks_is_not_traced():
    bound = bind(Combined((("-", 0, 1), ("+", 0, 2))))
    assert "sin" in str(jax.make_jaxpr(bound)(STATE))
    assert "sin" not in str(jax.make_jaxpr(lambda s: bound.natural("x", s))(STATE))


def test_a_replaced_function_is_evaluated_whole():
    bound = bind(Combined(())).with_function(lambda s: s["y"].sum())
    assert bound.involving(["x"], STATE) == STATE["y"].sum()
