import jax
import numpy as np
import pytest

from mvh.energies import marginals as batching
from mvh.energies.binding import bind
from mvh.errors import DivergenceError
from mvh.families import Bernoulli
from mvh.inference.gibbs import gibbs
from mvh.inference.plan import InferencePlan, gibbs_plan, graph_of, mean_field_holds
from mvh.inference.solver import Solver
from tests.energies.helpers import CASES, Formula, G, half
from tests.inference.core_models import MODELS, assert_draws_match, reference, row

KEY = jax.random.key(0)
PLANS = {
    "factors": InferencePlan(("c", "h"), ("x", "y"), None, (), ()),
    "mixture": InferencePlan(("c",), ("x",), "k", ("tags",), ()),
    "gated emissions": InferencePlan((), (), "h", ("x", "counts", "labels"), ()),
    "lateral": InferencePlan(("x", "c"), ("image",), "n", (), ()),
    "self-interacting": InferencePlan(("c",), ("x",), None, (), ("tags", "labels")),
    "apart": InferencePlan(("c", "e"), ("x", "d"), None, (), ("y",)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_core_agrees_with_dense_algebra_for_any_mask(name):
    truth, n = reference(name), 12
    plan = gibbs_plan(graph_of(truth.energy))
    assert plan == PLANS[name]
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


def test_what_is_left_out_of_the_core():
    wide = Formula(lambda p, x, h: half(x) + x @ h[:2], {"x": G}, {"h": Bernoulli(9)})
    for energy in (wide, CASES["gated covariance"].build(), CASES["max"].build()):
        assert not gibbs_plan(graph_of(energy)).core
    assert gibbs_plan(graph_of(reference("mixture").energy), fixed=["k"]).indicator is None


@pytest.mark.parametrize(
    ("case", "free", "holds"),
    [("bernoulli", "xh", True), ("network", "h", True), ("network", "xh", False), ("lateral binary", "x", False)],
)
def test_where_mean_field_holds(case, free, holds):
    assert mean_field_holds(graph_of(CASES[case].build()), tuple(free)) == holds


def test_a_gated_precision_inside_the_core_needs_no_sampling():
    energy = reference("gated emissions").energy
    assert mean_field_holds(graph_of(energy), tuple(energy.blocks))


def test_gibbs_crosses_a_narrow_ridge_in_one_sweep():
    """Alternating between x and h would take thousands of sweeps."""
    energy = Formula(lambda p, x, h: half(100 * (x - h)) + half(h), {"x": G}, {"h": G})
    x = np.asarray(gibbs(KEY, energy, {"x": np.full((4000, 2), 9), "h": np.full((4000, 2), 9)}, steps=1)["x"])
    assert_draws_match({"x": x}, {"x": 0}, {"x": 1})


@pytest.mark.parametrize("name", ["mixture", "apart"])
def test_gibbs_with_a_mask_for_each_chain_in_chunks(name, monkeypatch):
    monkeypatch.setattr(batching, "MOST_ELEMENTS", 50_000)
    truth, copies = reference(name), 1000
    state, free = truth.examples(5, seed=1)
    free.pop("k", None)
    start, clamp = jax.tree.map(lambda x: np.repeat(x, copies, axis=0), (state, {n: ~m for n, m in free.items()}))
    final = jax.device_get(gibbs(KEY, truth.energy, start, steps=15, clamp=clamp))
    for block, mask in clamp.items():
        np.testing.assert_array_equal(final[block][mask], start[block][mask])
    for i in range(5):
        expected = truth.given(row(state, i), row(free, i) | {"k": np.ones(1, bool)})
        assert_draws_match(row(final, slice(i * copies, (i + 1) * copies)), *expected[1:])


def test_gibbs_holds_a_discrete_block_at_its_means():
    energy = Formula(lambda p, x, c, h: half(x - c) + half(c) - c @ h, {"x": G}, {"c": G, "h": Bernoulli(2)})
    start = {name: np.full((4000, 2), 0.3, "float32") for name in "xch"}
    final = gibbs(KEY, energy, start, steps=1, clamp={"h": True, "x": np.array([True, False])})
    means, variances = {"x": 0.3, "c": 0.3, "h": 0.3}, {"x": np.array([0, 2]), "c": np.array([0.5, 1]), "h": 0}
    assert_draws_match(final, means, variances)


def test_gibbs_refuses_an_improper_coupling_unless_a_clamp_makes_it_proper():
    energy = Formula(lambda p, x, h: half(x) + half(h) + 2 * x @ h, {"x": G}, {"h": G})
    start = {"x": np.ones((4000, 2)), "h": np.ones((4000, 2))}
    with pytest.raises(DivergenceError, match="At sweep 1"):
        gibbs(KEY, energy, start, steps=1)
    assert_draws_match(gibbs(KEY, energy, start, steps=1, clamp={"x": True}), {"x": 1, "h": -2}, {"x": 0, "h": 1})
