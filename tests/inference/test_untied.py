"""Mixtures whose indicator sets precisions and couplings, or acts through a network."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params
from scipy import integrate, special, stats

import mvh
from mvh.energies.binding import bind
from mvh.inference import untied
from mvh.inference.normalisability import check_couplings
from mvh.inference.plan import InferencePlan, gibbs_plan, graph_of
from mvh.inference.posterior import posterior_for
from mvh.inference.solver import Solver
from mvh.inference.summation import core_plan, log_sum
from tests.energies.helpers import B, Formula, G, half
from tests.inference.core_models import K, Reference, assert_draws_match, row

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
MEANS, LOG_SCALES = RNG.normal(size=(2, 3, 2)).astype("float32") / 2
LOADINGS = RNG.normal(size=(3, 2, 2)).astype("float32")
COVARIANCES = LOADINGS @ LOADINGS.mT + np.eye(2, dtype="float32")


def full_covariances(p, x, k):
    return -jax.scipy.stats.multivariate_normal.logpdf(x, k[0] @ MEANS + p.a, jnp.tensordot(k[0], COVARIANCES, 1))


def factor_analysers(p, x, tags, z, k):
    residual = x - k[0] @ MEANS - jnp.einsum("k,kij,j", k[0], LOADINGS + p.w, z)
    return 0.5 * jnp.exp(k[0] @ LOG_SCALES + p.a) @ residual**2 + half(z) + tags @ jnp.tanh(k[0] @ MEANS)


def beside_tied_blocks(p, x, y, z, e, u, k):
    """The view x is coupled to tied blocks and to u. The binary view y is outside the core."""
    coupling, precision = jnp.tensordot(k[0], LOADINGS[:, :1] / 3, 1), k[0] @ jnp.exp(LOG_SCALES[:, :1]) + 1
    views = half(x - p.w @ z - p.a * e - p.b * u) + 0.3 * y @ (z + u + k[0] @ MEANS)
    return views + half(z - k[0] @ MEANS) + half(e) + half(z) - u @ coupling @ z + precision @ u**2


MODELS = {
    "full covariances": (
        (full_covariances, {"x": G}, {"k": K}),
        InferencePlan(("x",), (), "k", (), (), ("x",)),
    ),
    "factor analysers": (
        (factor_analysers, {"x": G, "tags": B}, {"z": G, "k": K}),
        InferencePlan(("z",), ("x",), "k", ("tags",), (), ("x", "z")),
    ),
    "beside tied blocks": (
        (beside_tied_blocks, {"x": G, "y": B}, {"z": G, "e": G, "u": mvh.Gaussian(1), "k": K}),
        InferencePlan(("z", "e", "u"), ("x",), "k", (), ("y",), ("u",)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_core_agrees_with_dense_algebra_for_any_mask(name, monkeypatch):
    monkeypatch.setattr(untied, "_CHUNK_ELEMENTS", 20)
    formula, plan = MODELS[name]
    truth, n = Reference(Formula(*formula)), 16
    assert gibbs_plan(graph_of(truth.energy)) == plan
    state, free = truth.examples(n)
    free |= {block: np.zeros_like(free[block]) for block in plan.rest}

    @jax.jit
    def solve(energy, state, free):
        solver = Solver(bind(energy))

        def one(free, state):
            core = solver.core_posterior(solver.factorise(free), state)
            draws = jax.vmap(core.sample)(jax.random.split(KEY, 3000))
            return core.log_evidence(), core.means(), core.variances(plan.core), draws

        return jax.vmap(one)(free, state)

    found = jax.device_get(solve(truth.energy, state, free))
    for i in range(n):
        evidence, means, variances, draws = row(found, i)
        expected = truth.given(row(state, i), row(free, i))
        np.testing.assert_allclose(evidence, expected[0], atol=2e-4)
        for block in plan.core:
            np.testing.assert_allclose(means[block], expected[1][block], atol=2e-4)
            np.testing.assert_allclose(variances[block], expected[2][block], atol=2e-4)
        assert_draws_match(draws, *expected[1:])


def test_the_gradient_of_the_evidence_is_that_of_the_marginal_density():
    energy = Formula(lambda p, x, z, k: factor_analysers(p, x, jnp.zeros(2), z, k), {"x": G}, {"z": G, "k": K})
    plan = core_plan(graph_of(energy), tuple(energy.blocks), masked=True)

    def by_engine(energy):
        return log_sum(bind(energy), plan, {"x": jnp.array([0.7, 9.0])}, {"x": jnp.array([True, False])})

    def by_formula(energy):
        log_precisions = LOG_SCALES + energy.a[...]
        variances = jnp.exp(-log_precisions[:, 0]) + jnp.sum((LOADINGS + energy.w[...])[:, 0] ** 2, axis=1)
        log_densities = jax.scipy.stats.norm.logpdf(0.7, MEANS[:, 0], jnp.sqrt(variances))
        return jax.nn.logsumexp(log_densities - 0.5 * log_precisions.sum(axis=1)) + 2 * math.log(2 * math.pi)

    found, expected = jax.jit(lambda e: [jax.value_and_grad(f)(e) for f in (by_engine, by_formula)])(energy)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_one_improper_component_is_found_without_a_chain_in_it():
    gains = np.array([0.5, 0.1, 1.5], "float32")
    energy = Formula(lambda p, x, z, k: half(x) + half(z) - k[0] @ gains * (x @ z), {"x": G}, {"z": G, "k": K})
    state = {"x": np.zeros((1, 2)), "z": np.zeros((1, 2)), "k": np.eye(3)[:1, None]}
    with pytest.raises(mvh.DivergenceError, match="at some class of 'k'"):
        check_couplings(energy, state)


class Die(mvh.Family):
    discrete = True
    n_values = 4


def through_a_network(p, x, counts, die, kinked, k):
    code = jnp.tanh(k[0] @ MEANS @ p.w)
    a, b = jax.nn.softplus(code @ p.t[0])
    own = -jax.scipy.stats.norm.logpdf(x, a, b).sum() + jnp.exp(a) - a * counts.sum() + (a - b) * die.sum()
    return own + a * half(jnp.maximum(kinked, 0)) + b * half(kinked) + code[0] * kinked.sum()


def test_every_family_can_take_its_parameters_from_a_network():
    views = {"x": mvh.Gaussian(1), "counts": mvh.Poisson(1), "die": Die(1), "kinked": mvh.DoubleReLU(1)}
    energy = Formula(through_a_network, views, {"k": K})
    assert gibbs_plan(graph_of(energy)).emissions == tuple(views)
    code = np.tanh(MEANS @ np.asarray(energy.w[...], float))
    a, b = np.logaddexp(0, code @ np.asarray(energy.t[0])).T

    def kinked(x):
        return np.exp(-0.5 * (b + a * (x > 0)) * x**2 - code[:, 0] * x)

    faces = np.exp(-np.outer(a - b, np.arange(4)))
    masses = integrate.quad_vec(kinked, -30, 30, points=[0])[0]
    log_z = np.log(faces.sum(1) @ masses)
    first = stats.norm.pdf(0.4, a, b) * faces[:, 2] * kinked(0.8)
    second = stats.poisson.pmf(3, np.exp(a)) * faces.sum(1) * kinked(-0.5)
    rows = [[0.4, np.nan], [np.nan, 3], [2, np.nan], [0.8, -0.5]]
    data = {name: np.array(x)[:, None] for name, x in zip(views, rows, strict=True)}
    posterior = posterior_for(energy, dict.fromkeys(views, np.zeros(1)), sweeps=1, inference="exact")
    np.testing.assert_allclose(posterior.log_prob(data), np.log([first.sum(), second.sum()]) - log_z, atol=1e-4)
    means = posterior.moments(data, tuple(views)).means
    np.testing.assert_allclose(means["counts"][0], first @ np.exp(a) / first.sum(), atol=1e-4)
    np.testing.assert_allclose(
        means["die"][1], second @ special.softmax(np.log(faces), 1) @ range(4) / second.sum(), atol=1e-4
    )


class Large(mvh.Energy):
    """Tied blocks, a small untied one, and a view whose means and precisions come from a network."""

    def __init__(self):
        self.visible = {"v": mvh.Gaussian(300), "x": mvh.Gaussian(30)}
        self.hidden = {"z": mvh.Gaussian(64), "u": mvh.Gaussian(4), "k": mvh.Categorical(1, classes=5000)}
        shapes = {"w": (300, 64), "mu": (5000, 64), "loadings": (5000, 64, 4), "net": (64, 60)}
        self.arrays = nnx.Dict({name: nnx.Param(jnp.zeros(shape)) for name, shape in shapes.items()})

    def energy(self, s):
        p, k = {name: x[...] for name, x in self.arrays.items()}, s["k"][0]
        mean, log_scale = jnp.split(jax.nn.relu(k @ p["mu"]) @ p["net"], 2)
        prior = half(s["z"] - k @ p["mu"] - jnp.einsum("k,kzu,u", k, p["loadings"], s["u"])) + half(s["u"])
        return prior + half(s["v"] - p["w"] @ s["z"]) + half((s["x"] - mean) / jnp.exp(log_scale)) + log_scale.sum()


def test_no_array_is_much_larger_than_the_parameters():
    def moments(energy, state):
        solver = Solver(bind(energy))
        free = {name: jnp.ones(family.unit_shape, bool) for name, family in energy.blocks.items()}
        return jax.vmap(lambda one: solver.infer(one, free, 1, ("v", "x")))(state)

    def largest(jaxpr):
        own = [var.aval.size for eqn in jaxpr.eqns for var in eqn.outvars]
        return max(own + [largest(inner) for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params)], default=0)

    energy = nnx.eval_shape(Large)
    state = {name: jax.ShapeDtypeStruct((16, *family.shape), "float32") for name, family in energy.blocks.items()}
    assert gibbs_plan(graph_of(energy)) == InferencePlan(("z", "u"), ("v",), "k", ("x",), (), ("u",))
    assert largest(jax.make_jaxpr(moments)(energy, state).jaxpr) <= 2 * 5000 * 64 * 4
