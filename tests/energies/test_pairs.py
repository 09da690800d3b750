import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import mvh
from mvh.energies.structure import structure
from mvh.inference import posterior
from tests.energies.helpers import B, Formula, G, Joint, half


def build(function, view=B):
    return Formula(function, {"x": view}, {"h": B, "s": G})


def gated(p, x, h, s):
    """The spikes also set the slabs' precision, and the view reaches the slabs with or without them."""
    return half(s) + 0.5 * h @ s**2 + p.a @ h + p.b @ s + x @ p.w @ (2 * h * s + 0.5 * s)


@functools.cache
def truth():
    return Joint(build(gated))


@pytest.mark.parametrize(
    ("function", "paired"),
    [
        (gated, True),
        (lambda p, x, h, s: half(s - p.a * h) + x @ p.w @ s, True),
        (lambda p, x, h, s: half(s) + x @ p.w @ (h * s[::-1]), False),
        (lambda p, x, h, s: half(s) + h @ p.w @ s + x @ h, False),
        (lambda p, x, h, s: half(s) + half(x - p.w @ (h * s)), False),
        (lambda p, x, h, s: half(s) + x @ p.w @ (h + s), False),
        (lambda p, x, h, s: half(s) + x @ (h * jnp.tanh(s)), False),
    ],
)
def test_only_blocks_that_meet_unit_by_unit_are_paired(function, paired):
    assert structure(build(function)).pairs == ((("h", "s"),) if paired else ())


def test_a_pair_is_summed_out_exactly():
    joint = truth()
    found = mvh.free_energy(build(gated), {"x": joint.values["x"]})
    np.testing.assert_allclose(-found - joint.log_z, np.log(joint.marginal("x")), atol=1e-4)


def test_one_sweep_draws_a_pair_exactly_and_keeps_what_is_clamped():
    """From a start far out, where drawing the spikes given their slabs would keep them all off."""
    joint, n, energy = truth(), 4000, build(gated)
    start = {"x": np.ones((n, 2)), "h": np.zeros((n, 2)), "s": np.full((n, 2), 50.0)}
    chains = np.arange(n)[:, None] % 2
    clamp = {"x": True, "h": (chains == 1) & [True, False], "s": (chains == 1) & [False, True]}
    nodes = np.unique(joint.values["s"])
    start["s"][1::2, 1] = node = nodes[np.abs(nodes + 1).argmin()]
    final = mvh.gibbs(jax.random.key(0), energy, start, steps=1, clamp=clamp)
    free, held = ({name: x[i::2] for name, x in final.items()} for i in (0, 1))
    joint.assert_sampled_by(free, lambda s: s["x"].all(1))
    joint.assert_sampled_by(held, lambda s: s["x"].all(1) & (s["h"][:, 0] == 0) & (s["s"][:, 1] == node))


def test_mean_field_keeps_each_spike_with_its_slab():
    energy = build(lambda p, x, h, s: half(s) + p.a @ h - x @ p.w @ (2 * h * s + 0.5 * s))
    data, w = {"x": np.array([[1, np.nan]])}, np.asarray(energy.w[...])
    found = posterior.moments(energy, data, {"x": np.zeros(2)}, ("x", "h", "s"), sweeps=50, variance=False).means
    field = found["x"][0] @ w
    off, on = 0.5 * field, 2.5 * field
    chance = special.expit((on**2 - off**2) / 2 - np.asarray(energy.a[...]))
    slab = chance * on + (1 - chance) * off
    np.testing.assert_allclose([found["h"][0], found["s"][0]], [chance, slab], atol=1e-5)
    np.testing.assert_allclose(found["x"][0], [1, special.expit(w[1] @ (2 * chance * on + 0.5 * slab))], atol=1e-5)
