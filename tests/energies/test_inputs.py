"""Everything that is derived from an energy with inputs, against enumeration or the Gaussian closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import mvh
from mvh.energies.base import inputs_of
from mvh.energies.structure import structure
from mvh.inference import posterior
from tests.energies.conditioned import INPUTS, STATES, Driven, Spread, law, numbers
from tests.energies.helpers import B, Formula, G

KEY, N = jax.random.key(0), 2000
DRIVEN = Driven()


class Networks(mvh.Energy):
    """An image goes through convolution, attention, normalisation and a sort."""

    def __init__(self, rngs):
        self.inputs, self.visible, self.hidden = {"image": mvh.Gaussian((4, 4))}, {"x": G}, {"h": B, "g": B}
        self.conv, self.norm = nnx.Conv(1, 2, (2, 2), rngs=rngs), nnx.LayerNorm(2, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs)

    def energy(self, s):
        maps = nnx.gelu(self.conv(s["image"][..., None])).reshape(16, 2)
        drive = jnp.sort(self.norm(self.attention(maps)), axis=0)[-1]
        return jnp.sum(jnp.exp(drive) * s["x"] ** 2) - drive @ s["h"] - s["x"] @ (s["h"] + s["g"])


def test_a_network_on_the_inputs_spoils_no_closed_form():
    energy = nnx.eval_shape(lambda: Networks(nnx.Rngs(0)))
    found = structure(energy)
    assert {form.kind for form in found.forms} == {"independent"} and found.groups == (("h", "g"), ("x",))
    assert dict(found.reads) == {"x": ("image",), "h": ("image",), "g": ()}
    assert found.constant_curvature(["x"], given_inputs=True) and not found.constant_curvature(["x"])
    row = mvh.describe(energy).splitlines()[1]
    assert row.split()[:2] == ["image", "input"] and "x, h" in row


@pytest.mark.parametrize("value", [3, nnx.Param(np.ones(2)), ["x"], {}, {"x": 2}, {"x": B}])
def test_an_attribute_called_inputs_may_be_something_else(value):
    energy = Formula(lambda p, x: p.a @ x, {"x": B})
    energy.inputs = value
    assert not inputs_of(energy) and " input " not in mvh.describe(energy)


def test_a_block_in_two_roles():
    energy = Formula(lambda p, x, y, h: x @ y + y @ h, {"x": B, "y": B}, {"h": B})
    energy.inputs = {"y": B}
    with pytest.warns(UserWarning, match=r"take them out of self\.visible"):
        assert structure(energy).names == ("x", "y", "h")
    energy.inputs = {"h": B}
    with pytest.raises(ValueError, match="both an input and a hidden"):
        mvh.describe(energy)


def test_conditional_free_energy_and_log_z():
    p, log_z = law(DRIVEN)
    x = STATES[[1, 3, 0]]
    joint = p[np.arange(3), numbers(x)]
    found = mvh.conditional(DRIVEN, "h", {"u": INPUTS, "x": x}).mean
    np.testing.assert_allclose(found, joint @ STATES / joint.sum(1, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(-mvh.free_energy(DRIVEN, {"u": INPUTS, "x": x}) - log_z, np.log(joint.sum(1)), atol=1e-4)
    many = mvh.log_partition(KEY, DRIVEN, inputs={"u": INPUTS[[2, 0, 1, 2]]})
    np.testing.assert_allclose(many.value, log_z[[2, 0, 1, 2]], atol=1e-5)
    one = mvh.log_partition(KEY, DRIVEN, inputs={"u": INPUTS[1]})
    assert (one.value, one.stderr, one.method) == (many.value[2], 0, "exact")


def test_annealing_is_for_each_rows_inputs():
    found = mvh.log_partition(KEY, DRIVEN, inputs={"u": INPUTS}, method="ais", steps=200)
    np.testing.assert_array_less(np.abs(found.value - law(DRIVEN)[1]), 4 * found.stderr + 0.01)
    assert np.ptp(found.value) > 1


def test_gibbs_follows_each_chains_inputs_and_keeps_them():
    inputs = np.repeat(INPUTS, N, axis=0)
    state = mvh.gibbs(KEY, DRIVEN, mvh.init_state(KEY, DRIVEN, 3 * N) | {"u": inputs}, steps=50, clamp={"u": True})
    np.testing.assert_array_equal(state["u"], inputs)
    cells = 4 * numbers(state["x"]) + numbers(state["h"])
    for drawn, p in zip(cells.reshape(3, N), law(DRIVEN)[0].reshape(3, 16), strict=True):
        np.testing.assert_array_less(np.abs(np.bincount(drawn, minlength=16) / N - p), 4.5 * np.sqrt(p / N) + 1 / N)


def test_a_precision_that_depends_on_the_inputs_is_not_shared_between_rows():
    energy, fill = Spread(), {"u": np.zeros(2), "x": np.zeros(2)}
    mean, covariance, _ = map(np.asarray, jax.jit(jax.vmap(energy.parts))(INPUTS))
    data = {"u": INPUTS, "x": np.float32([[1, np.nan]] * 3)}
    means, variances, _ = posterior.moments(energy, data, fill, ("x",), sweeps=1, variance=True)
    slope = covariance[:, 0, 1] / covariance[:, 0, 0]
    np.testing.assert_allclose(means["x"][:, 1], mean[:, 1] + slope * (1 - mean[:, 0]), atol=1e-5)
    np.testing.assert_allclose(variances["x"][:, 1], covariance[:, 1, 1] - slope * covariance[:, 0, 1], atol=1e-5)
    expected = stats.norm.logpdf(1, mean[:, 0], np.sqrt(covariance[:, 0, 0]))
    np.testing.assert_allclose(posterior.exact_log_likelihood(energy, data, fill), expected, atol=1e-4)

    state = {"u": np.repeat(INPUTS, N, axis=0), "x": np.zeros((3 * N, 2)), "h": np.zeros((3 * N, 1))}
    draws = np.asarray(mvh.gibbs(KEY, energy, state, steps=1)["x"]).reshape(3, N, 2)
    for x, wanted in zip(draws, covariance, strict=True):
        np.testing.assert_allclose(np.cov(x.T), wanted, atol=4.5 * wanted.max() * np.sqrt(2 / N))


def test_a_full_gaussian_conditional_has_each_rows_covariance():
    class Tilted(mvh.Energy):
        inputs, visible = {"u": G}, {"x": G}

        def energy(self, s):
            return 0.5 * s["x"] @ s["x"] + 0.5 * (s["u"] @ s["x"]) ** 2

    found = mvh.conditional(Tilted(), "x", {"u": INPUTS}).scale_tril
    expected = np.linalg.inv(np.eye(2) + INPUTS[:, :, None] * INPUTS[:, None])
    np.testing.assert_allclose(found, np.linalg.cholesky(expected), atol=1e-5)


def test_rows_share_a_factorisation_that_the_inputs_leave_alone():
    def factorised(energy):
        values, free = {"u": INPUTS, "x": INPUTS}, {"x": np.ones(2, bool)}
        text = posterior._run.trace(
            posterior._Job(posterior._exact_moments, (1, ())), frozenset(), energy, values, free, None, 0
        ).jaxpr.pretty_print()
        return next(line for line in text.splitlines() if "= custom_jvp_call" in line)

    assert "[3,1,1]" in factorised(Spread()) and "[1,1]" in factorised(Spread(varying=False))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mvh.conditional(DRIVEN, "u", {}), "'u' is an input"),
        (lambda: mvh.conditional(DRIVEN, "h", {"x": STATES}), "lacks the block 'u'"),
        (lambda: mvh.free_energy(DRIVEN, {"x": STATES}), "lacks the block 'u'"),
        (lambda: mvh.log_partition(KEY, DRIVEN), "depends on its inputs"),
        (lambda: mvh.log_partition(KEY, DRIVEN, inputs={"u": np.zeros(3)}), r"has shape \(3,\)"),
        (lambda: mvh.log_partition(KEY, DRIVEN, inputs={"u": [[0, 0], [np.nan, 0]]}), "NaN or infinity in row 1"),
        (lambda: mvh.log_partition(KEY, Formula(lambda p, x: p.a @ x, {"x": B}), inputs={}), "no input blocks"),
        (lambda: mvh.gibbs(KEY, DRIVEN, dict.fromkeys("uxh", STATES), steps=1, clamp={"u": False}), "can't be sampled"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
