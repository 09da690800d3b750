import jax
import numpy as np
from scipy import special

import mvh
from mvh.inference import posterior
from mvh.inference.rows import group_rows, scan_rows
from tests.energies.helpers import Formula, solved
from tests.inference.core_models import assert_draws_match, reference, row


def table(truth, n):
    """Rows with random missing values, and the exact evidence, means and variances for each."""
    state, free = truth.examples(n)
    data = {name: state[name].copy() for name in truth.energy.visible}
    for name, x in data.items():
        x[free[name]] = np.nan
    free |= {name: np.ones_like(free[name]) for name in truth.energy.hidden}
    exact = [truth.given(row(state, i), row(free, i)) for i in range(n)]
    fill = {name: np.full(x.shape[1:], 0.5) for name, x in data.items()}
    return data, fill, jax.tree.map(lambda *x: np.stack(x), *exact)


def test_exact_moments_and_likelihoods_whatever_the_batch():
    truth = reference("mixture")
    data, fill, (evidence, means, variances) = table(truth, 10)
    for rows in (np.arange(10), np.tile(np.arange(10), 40), np.array([4])):  # Common masks share a factorisation.
        found = posterior.moments(truth.energy, row(data, rows), fill, tuple(means), sweeps=1, variance=True)
        for name in means:
            np.testing.assert_allclose(found.means[name], means[name][rows], atol=1e-4)
            np.testing.assert_allclose(found.variances[name], variances[name][rows], atol=1e-4)
    whole = row(data, slice(2))
    np.testing.assert_allclose(
        posterior.exact_log_likelihood(truth.energy, whole, fill), evidence[:2] - evidence[0], atol=1e-4
    )


def test_mean_field_is_exact_for_one_free_unit_beside_gaussian_ones():
    """Plain mean field would make that unit overconfident."""
    truth = reference("self-interacting")
    state, _ = truth.examples(2)
    free = {name: np.full((2, *family.unit_shape), name in "xc") for name, family in truth.blocks.items()}
    free["tags"][0, 0] = free["labels"][1, 1] = True
    data = {name: state[name].copy() for name in truth.energy.visible}
    for name, x in data.items():
        x[free[name]] = np.nan
    fill = {name: np.full(x.shape[1:], 0.5) for name, x in data.items()}
    found = posterior.moments(truth.energy, data, fill, tuple(truth.blocks), sweeps=20, variance=False)
    for i in range(2):
        for name, mean in truth.given(row(state, i), row(free, i))[1].items():
            np.testing.assert_allclose(found.means[name][i], mean, atol=1e-4)


def test_mean_field_solves_its_equations_and_says_when_it_has_not():
    w = np.random.default_rng(0).normal(size=(3, 9)).astype("float32")
    energy = Formula(lambda p, x, h: -(x - 0.4) @ w @ (h - 0.5), {"x": mvh.Bernoulli(3)}, {"h": mvh.Bernoulli(9)})
    data, fill = {"x": np.array([[1, np.nan, np.nan]])}, {"x": np.zeros(3)}
    early, late = (posterior.moments(energy, data, fill, ("x", "h"), sweeps=n, variance=False) for n in (2, 60))
    x, h = late.means["x"][0], late.means["h"][0]
    np.testing.assert_allclose(h, special.expit((x - 0.4) @ w), atol=1e-5)
    np.testing.assert_allclose(x, [1, *special.expit(w @ (h - 0.5))[1:]], atol=1e-5)
    assert early.change > 0.01 > 1e-5 > late.change


def test_sampling_stands_in_where_mean_field_has_no_closed_form():
    energy, joint = solved("lateral binary")
    data, fill = {"x": np.array([[np.nan, np.nan], [1, np.nan]])}, {"x": np.full(2, 0.3)}
    sampler = posterior.posterior_for(energy, fill, sweeps=1, inference="gibbs")
    assert list(sampler.sampled_rows(data, variance=False)) == [0, 1]
    found = posterior.moments(energy, data, fill, ("x",), sweeps=100, variance=True)
    draws = posterior.draws(jax.random.key(0), energy, row(data, np.ones(2000, int)), fill, sweeps=10)[1]
    for i, allowed in enumerate([1, joint.values["x"][:, 0]]):
        weights = joint.marginal("x") * allowed
        mean = weights @ joint.values["x"] / weights.sum()
        np.testing.assert_allclose(found.means["x"][i], mean, atol=0.03)  # Five errors of 6,400 sweeps
        np.testing.assert_allclose(found.variances["x"][i], mean * (1 - mean), atol=0.03)
    assert_draws_match(draws, {"x": mean}, {"x": mean * (1 - mean)})


def test_the_method_follows_from_the_structure_and_from_what_is_observed():
    binary = Formula(lambda p, x, h: x.sum() * h.sum(), {"x": mvh.Bernoulli(3)}, {"h": mvh.Bernoulli(9)})
    lateral = solved("lateral binary")[0]
    energies = reference("mixture").energy, reference("self-interacting").energy, binary, lateral
    methods = [posterior.choose_method(energy, posterior.FIRST_RELEASE) for energy in energies]
    assert methods == ["exact", "exact", "mean_field", "gibbs"]
    assert {posterior.choose_method(energy) for energy in energies} == {"exact"}
    assert posterior.choose_method(lateral, posterior.FIRST_RELEASE, held={"x"}) != "gibbs"


def test_the_row_loop_shares_common_masks_pads_chunks_and_keeps_the_order():
    x = np.arange(150, dtype="float32").reshape(50, 3)
    x[5:45, 0] = x[0] = x[1, 1] = x[2, 2] = np.nan
    groups = group_rows({"x": np.isnan(x)}, np.arange(50), factorised=[("x",)], width=3, dense=1, max_rows=16)

    def step(seen, chunk, values, free, extra):
        assert len(values["x"]) == len(extra) == 16
        return [*seen, (len(chunk.rows), free["x"].ndim == 1)], (values["x"], extra)

    seen, (values, numbers) = scan_rows(step, [], groups, {"x": mvh.Gaussian(3)}, {"x": x}, {"x": -1}, np.arange(50))
    assert seen == [(1, True), (7, True), (16, True), (16, True), (8, True), (2, False)]
    np.testing.assert_array_equal(values, np.nan_to_num(x, nan=-1))
    np.testing.assert_array_equal(numbers, np.arange(50))
