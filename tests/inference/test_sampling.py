import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from mvh.errors import DivergenceError
from mvh.families import Gaussian, NoisyReLU
from mvh.inference.gibbs import gibbs, init_state
from tests.energies.helpers import CASES, B, C, Formula, G, N, P, T, half, solved

KEY = jax.random.key(0)

# One case for each family's own sampler and for each kernel on each family, then those with misleading derivatives.
SAMPLED = ["truncated", "poisson", "categorical hidden", "gaussian", "lateral gaussian", "gated covariance"]
SAMPLED += ["poisson square", "binomial square", "lateral categorical", "lateral truncated", "overflow"]
SAMPLED += ["max", "while", "custom_vjp on a real block"]


def corner(energy, n):
    """Chains that all start at zero, or in the first class."""
    state = {name: np.zeros((n, *family.shape), "float32") for name, family in energy.blocks.items()}
    return {name: x + np.eye(2)[0] if x.ndim == 3 else x for name, x in state.items()}


@pytest.mark.parametrize("case", SAMPLED)
def test_chains_reach_the_distribution_with_and_without_a_clamp(case):
    """Half the chains are free; the others have their first unit of x fixed at a likely value."""
    (energy, joint), n = solved(case), 1000
    value = joint.values["x"][joint.draw(1)["x"][0], 0]
    start, mask = corner(energy, 2 * n), np.zeros((2 * n, 2), bool)
    start["x"][n:, 0], mask[n:, 0] = value, True
    final = jax.device_get(gibbs(KEY, energy, start, steps=15, clamp={"x": mask}))

    assert (final["x"][n:, 0] == value).all()
    joint.assert_sampled_by({name: x[:n] for name, x in final.items()})
    joint.assert_sampled_by(
        {name: x[n:] for name, x in final.items()}, lambda s: (s["x"][:, 0] == value).reshape(len(s["x"]), -1).all(1)
    )


def test_a_mask_shared_by_all_chains_conditions_a_full_gaussian():
    precision = np.array([[2, 1, 0.5], [1, 2, -0.8], [0.5, -0.8, 3]])
    energy = Formula(lambda p, x: 0.5 * x @ precision @ x, {"x": Gaussian(3)})
    x = np.asarray(gibbs(KEY, energy, {"x": np.full((4000, 3), 2)}, steps=1, clamp={"x": [False, True, False]})["x"])
    covariance = np.linalg.inv(precision[::2, ::2])
    np.testing.assert_allclose(x[:, ::2].mean(0), -2 * covariance @ precision[::2, 1], atol=5 * np.sqrt(0.53 / 4000))
    np.testing.assert_allclose(np.cov(x[:, ::2].T), covariance, atol=5 * 0.53 * np.sqrt(2 / 4000))


def test_whole_blocks_and_one_hot_masks_can_be_clamped():
    energy, joint = solved("categorical")
    start = corner(energy, 2000)
    for mask in (True, np.ones((2000, 2, 2), bool)):
        final = gibbs(KEY, energy, start, steps=1, clamp={"x": mask})
        assert list(final) == ["x", "h"]
        joint.assert_sampled_by(final, lambda s: s["x"][:, :, 0].all(1))
    np.testing.assert_array_equal(gibbs(KEY, energy, start, steps=0, clamp={"x": True})["h"], start["h"])


def test_langevin_mixes_when_scales_are_far_from_one_and_from_each_other():
    energy = Formula(lambda p, x: jnp.abs(x / p.a).sum(), {"x": G})
    for scales in ([1e-3, 1e-3], [1e3, 1e3], [1e-2, 1e2]):
        energy.a[...] = jnp.array(scales)
        x = np.asarray(gibbs(KEY, energy, {"x": np.ones((300, 2))}, steps=40)["x"])
        assert stats.kstest((x / scales).ravel(), "laplace").pvalue > 1e-4


def test_counts_reach_a_large_rate_from_a_fractional_start():
    energy = Formula(lambda p, x: -np.log(500) * jnp.abs(x).sum(), {"x": P})
    x = np.asarray(gibbs(KEY, energy, {"x": np.full((300, 2), 0.37)}, steps=100)["x"])
    assert (x == np.round(x)).all()
    assert abs(x.mean() - 500) < 5 * np.sqrt(500 / x.size)
    assert abs(x.var() / 500 - 1) < 5 * np.sqrt(2 / x.size)


def test_infinite_energy_forbids_a_state():
    energy = Formula(lambda p, x: jnp.where(x.sum() > 0, jnp.inf, 0), {"x": B})
    assert not np.any(gibbs(KEY, energy, {"x": np.ones((50, 2))}, steps=30)["x"])


def test_starting_points_lie_in_each_support():
    families = {"b": B, "g": G, "t": T, "r": NoisyReLU(2), "p": P, "n": N, "c": C}
    state = jax.device_get(init_state(KEY, Formula(lambda p, *blocks: 0.0, families), 50))
    assert {name: x.shape for name, x in state.items()} == {name: (50, *f.shape) for name, f in families.items()}
    assert all(x.dtype == np.float32 and x.std() > 0 for x in state.values())
    assert all(state[name].min() >= 0 for name in "btrpnc")
    assert all((state[name] % 1 == 0).all() for name in "bpnc")
    assert (state["b"].max(), state["n"].max(), set(state["c"].sum(-1).ravel())) == (1, 3, {1})


@pytest.mark.parametrize(
    ("family", "function"),
    [
        (G, lambda p, x, h: -half(x) + x @ h),
        (G, lambda p, x, h: half(x) + 3 * x[0] * x[1] + x @ h),
        (B, lambda p, x, h: x @ jnp.sqrt(p.a - 9) + x @ h),
        (B, lambda p, x, h: jnp.sqrt(x - 9).sum()),
        (P, lambda p, x, h: jnp.sqrt(-x - 9).sum()),
        (G, lambda p, x, h: jnp.sqrt(-half(x) - 9)),
    ],
    ids=["negative precision", "indefinite precision", "NaN field", "site Gibbs", "Metropolis", "Langevin"],
)
def test_improper_conditionals_never_give_samples(family, function):
    energy = Formula(function, {"x": family}, {"h": B})
    with pytest.raises(DivergenceError, match="At sweep 1, the conditional of 'x'"):
        gibbs(KEY, energy, corner(energy, 3), steps=3)


def test_under_jit_a_failed_chain_is_nan_and_the_others_are_not():
    energy = Formula(lambda p, x, h: (0.5 - h) @ x**2, {"x": G}, {"h": B})
    run = jax.jit(lambda state, mask, steps: gibbs(KEY, energy, state, steps=steps, clamp={"h": mask}))
    x = run({"x": np.zeros((2, 2)), "h": np.array([[0, 0], [0, 1]])}, True, 2)["x"]
    np.testing.assert_array_equal(np.isnan(x), [[False, False], [True, True]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clamp": {"z": True}}, r"`clamp` names 'z'.*\['x', 'h'\]"),
        ({"clamp": {"h": [0, 1]}}, "boolean mask"),
        ({"clamp": {"h": np.ones(3, bool)}}, r"shape \(3,\).*\(3, 2\)"),
        ({"clamp": {"x": np.arange(12).reshape(3, 2, 2) > 0}}, "only some classes"),
        ({"steps": -1}, "`steps` must be"),
        ({"steps": 1.5}, "`steps` must be"),
        ({"state": {"h": np.zeros((3, 2))}}, "lacks the block 'x'"),
        ({"state": {"x": np.zeros((3, 2)), "h": np.zeros((3, 2))}}, r"needs \(rows, 2, 2\)"),
        ({"state": {"x": np.zeros((3, 2, 2)), "h": np.zeros((4, 2))}}, "same number of rows"),
    ],
)
def test_bad_arguments(change, message):
    energy = CASES["categorical"].build()
    with pytest.raises(ValueError, match=message):
        gibbs(KEY, energy, **{"state": corner(energy, 3), "steps": 1} | change)
