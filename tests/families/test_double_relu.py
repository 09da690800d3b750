import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import mvh
from mvh.energies.binding import bind
from mvh.energies.structure import structure
from mvh.families import DoubleReLU, Natural
from mvh.families.base import extended
from mvh.inference.normalisability import two_sided_hessian
from mvh.inference.plan import graph_of, mean_field_holds
from tests.families.harmoniums import KEY, assert_follows, log_joint, pair, product

# Field and precision above zero, then below: Gaussian, bimodal, sparse, one-sided, Laplace, and far out on each side.
CASES = [
    (1, 2, 1, 2),
    (3, 1, -4, 2),
    (-30, 1, 20, 1),
    (0.5, 1, 1000, 1),
    (-2, 0, 1, 0),
    (60, 4, 60, 1),
    (-1000, 9, -40, 1),
]


@jax.jit
def evaluate(parameters):
    natural = extended(Natural(*parameters[:2]), Natural(*parameters[2:]))
    law = DoubleReLU(len(CASES)).distribution(natural)
    draws = law.sample(KEY, (4000,))
    slopes = jax.grad(lambda natural: law.family.log_partition(natural).sum())(natural)
    return draws, law.log_prob(draws), law.mean, law.variance, law.family.log_partition(natural), slopes


@pytest.mark.parametrize("unit", range(len(CASES)), ids=map(str, CASES))
def test_the_distribution_agrees_with_quadrature(unit):
    found = jax.tree.map(lambda a: np.asarray(a, float)[..., unit], evaluate(np.array(CASES, np.float32).T))
    (draws, log_prob, mean, variance, log_z, slopes), (a, b, c, d) = found, CASES[unit]

    def exponent(x):
        return np.where(x > 0, a * x - b * x**2 / 2, c * x - d * x**2 / 2)

    grid = np.sinh(np.linspace(-12, 12, 200_001)) / 1000
    peak = exponent(grid).max()
    cdf = integrate.cumulative_trapezoid(np.exp(exponent(grid) - peak), grid, initial=0)
    expected_log_z, cdf = peak + np.log(cdf[-1]), cdf / cdf[-1]
    middles, masses = (grid[1:] + grid[:-1]) / 2, np.diff(cdf)
    np.testing.assert_allclose(log_z, expected_log_z, rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose([mean, slopes.field + slopes.extra.field], masses @ middles, rtol=1e-4)
    np.testing.assert_allclose(variance, masses @ (middles - masses @ middles) ** 2, rtol=5e-4)
    np.testing.assert_allclose(log_prob, exponent(draws) - expected_log_z, atol=2e-4)
    assert stats.kstest(np.interp(draws, grid, cdf), "uniform").pvalue > 1e-4


def test_a_side_that_is_no_distribution_gives_nan():
    parameters = np.array(CASES, np.float32).T
    parameters[3, 0], parameters[0, 1] = -1, np.nan
    draws = np.asarray(evaluate(parameters)[0])
    assert np.isnan(draws[:, :2]).all()
    assert np.isfinite(draws[:, 2:]).all()


@pytest.mark.parametrize(
    ("extra", "closed", "mean_field"),
    [
        (lambda s: jnp.abs(s["h"]).sum() + jnp.sum(jnp.maximum(0.0, -s["h"]) ** 2), True, True),
        (lambda s: s["x"] @ jnp.maximum(s["h"], 0), True, False),
        (lambda s: jnp.maximum(s["h"], 1).sum(), False, False),
        (lambda s: jnp.abs(s["h"] - 1).sum(), False, False),
        (lambda s: jnp.abs(s["h"].sum()), False, False),
        (lambda s: jnp.maximum(s["h"], s["x"]).sum(), False, False),
        (lambda s: jnp.maximum(s["h"], 0).sum() ** 2, False, False),
        (lambda s: jnp.sum(jnp.abs(s["h"]) ** 3), False, False),
        (lambda s: jnp.where(s["h"] > 0, 1.0, 0.0).sum(), False, False),
    ],
)
def test_a_closed_form_only_for_kinks_at_zero(extra, closed, mean_field):
    energy = pair(mvh.Spin(2), DoubleReLU(2), extra)
    assert (structure(energy).form["h"].kind == "independent") == closed
    assert mean_field_holds(graph_of(energy), ("x", "h")) == mean_field


def test_a_kink_costs_a_gaussian_its_closed_form():
    energy = pair(mvh.Gaussian(2), DoubleReLU(2), lambda s: jnp.abs(s["x"]).sum())
    assert [form.kind for form in structure(energy).forms] == ["generic", "independent"]


def test_a_harmonium_agrees_with_quadrature():
    energy = pair(mvh.Spin(3), DoubleReLU(1), lambda s: -0.4 * s["x"][0] * jnp.abs(s["h"][0]))
    x, grid = product([-1, 1], 3), np.linspace(-20, 20, 8001, dtype=np.float32)[:, None]
    table = log_joint(energy, x, grid) + np.log(40 / 8000)
    np.testing.assert_allclose(mvh.log_partition(KEY, energy).value, special.logsumexp(table), atol=1e-4)
    state = mvh.gibbs(KEY, energy, {"x": np.ones((4000, 3)), "h": np.ones((4000, 1))}, steps=100)
    assert_follows(state["x"], x, special.softmax(table).sum(1))
    levels = np.interp(np.asarray(state["h"]), grid[:, 0] + 20 / 8000, special.softmax(table).sum(0).cumsum())
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 1e-4


def test_the_curvature_check_sees_each_side():
    energy, point = pair(mvh.Gaussian(1), DoubleReLU(1)), {"x": np.zeros(1), "h": np.zeros(1)}
    found = jax.jit(lambda energy: two_sided_hessian(bind(energy), ["x", "h"], point))(energy)
    own, above, below = np.concatenate([1 / np.ravel(jax.jit(mvh.Unary._variance)(u)) for u in (energy.x, energy.h)])
    w = np.asarray(energy.link.weight).item()
    np.testing.assert_allclose(found, [[own, -w, w], [-w, above, 0], [w, 0, below]], atol=1e-6)
