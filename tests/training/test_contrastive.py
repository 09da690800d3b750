"""Each trainer's mean gradient against sums over every state, made from calls to `energy.energy` alone."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import mvh
from tests.energies.helpers import Formula, G, half, solved
from tests.training.helpers import KEY, one_batch

N = 10_000


class Exact:
    """Tables over (x, h): the model's probabilities, and the energy's gradient."""

    def __init__(self, case):
        self.energy, self.joint = solved(case)
        self.p, self.values = self.joint.probabilities, self.joint.values
        slope = jax.vmap(
            lambda x, h: ravel_pytree(jax.grad(lambda e: e.energy({"x": x, "h": h}))(self.energy))[0], (None, 0)
        )
        self.slopes = np.asarray(jax.jit(jax.vmap(slope, (0, None)))(self.values["x"], self.values["h"]), float)

    def rows(self, missing):
        """Copies of two likely rows, and p(x, h) given them. With `missing`, the second lacks its first unit."""
        chosen, x = np.unique(self.joint.draw(50)["x"])[[0, -1]], self.values["x"]
        data, distribution = x[np.repeat(chosen, N // 2)], 0
        for second, number in enumerate(chosen):
            seen = slice(1 if missing and second else 0, None)
            agrees = (x[:, seen] == x[number, seen]).reshape(len(x), -1).all(1)
            distribution += 0.5 * self.p * agrees[:, None] / self.p[agrees].sum()
        data[N // 2 :, 0] += np.nan if missing else 0
        return data, distribution

    def after_sweeps(self, distribution, k):
        """The distribution of (x, h) after drawing x given h and h given x, k times."""
        for _ in range(k):
            x = self.p @ (distribution.sum(0) / np.maximum(self.p.sum(0), 1e-300))
            distribution = self.p * (x / np.maximum(self.p.sum(1), 1e-300))[:, None]
        return distribution

    def assert_gradient(self, found, data_distribution, model_distribution):
        means = [np.tensordot(distribution, self.slopes, 2) for distribution in (data_distribution, model_distribution)]
        spread = sum(
            np.sqrt(np.tensordot(distribution, (self.slopes - m) ** 2, 2))
            for distribution, m in zip((data_distribution, model_distribution), means, strict=True)
        )
        bound = 4.5 * spread / np.sqrt(N) + 1e-4
        assert np.max(np.abs(means[0] - means[1]) / bound) > 1.5, "a zero gradient would pass"
        np.testing.assert_array_less(np.abs(found - (means[0] - means[1])), bound)


def gradient(trainer, energy, data, start=None):
    """One step's gradient, with persistent chains at `start`."""
    batch = one_batch(energy, {"x": data})
    slope = jax.jit(lambda energy, start, batch: jax.grad(trainer.loss, 1, has_aux=True)(KEY, energy, start, batch)[0])
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(slope(energy, start, batch))])


FAMILIES = ["bernoulli", "truncated", "poisson", "categorical", "gaussian hidden", "truncated hidden"]
FAMILIES += ["poisson hidden", "categorical hidden"]


@pytest.mark.parametrize(
    ("case", "k", "missing"),
    [*((case, 1, False) for case in FAMILIES), ("bernoulli", 2, True), ("quotient", 1, False)],
)
def test_cd_follows_the_data_less_k_sweeps_from_it(case, k, missing):
    exact = Exact(case)
    data, distribution = exact.rows(missing)
    exact.assert_gradient(gradient(mvh.CD(k), exact.energy, data), distribution, exact.after_sweeps(distribution, k))


@pytest.mark.parametrize(
    ("case", "missing"),
    [
        ("categorical", True),
        ("categorical hidden", True),
        ("gaussian hidden", True),
        ("lateral gaussian", True),
        ("max", True),
    ],
)
def test_pcd_follows_the_likelihood_of_what_is_observed(case, missing):
    exact = Exact(case)
    (data, distribution), start = exact.rows(missing), exact.joint.state(exact.joint.draw(N, seed=1))
    start = jax.tree.map(lambda x: np.repeat(x[:1], N, axis=0), start)  # Far from the model's distribution
    exact.assert_gradient(gradient(mvh.PCD(10), exact.energy, data, start), distribution, exact.p)


@pytest.mark.parametrize("case", ["truncated", "lateral categorical"])
def test_tempering_follows_the_likelihood(case):
    exact = Exact(case)
    data, distribution = exact.rows(False)
    start = jax.tree.map(lambda x: np.tile(x[:1], (3, N) + (1,) * (x.ndim - 1)), exact.joint.state(exact.joint.draw(1)))
    exact.assert_gradient(
        gradient(mvh.ParallelTempering(8, temperatures=3), exact.energy, data, start), distribution, exact.p
    )


def test_noisy_relu_units_give_the_statistics_of_their_sampling_rule():
    energy = Formula(lambda p, x, h: half(x) + half(h) - x @ p.w @ h, {"x": G}, {"h": mvh.NoisyReLU(2)}, scale=0.3)
    rng, w, x = np.random.default_rng(0), np.asarray(energy.w[...]), np.tile(np.float32([1, -2]), (N, 1))

    def statistics(x):
        return np.einsum("ni,nj->nij", x, stats.norm.cdf(x @ w) * (x @ w) + stats.norm.pdf(x @ w))

    again = np.maximum(x[0] @ w + rng.normal(size=(10 * N, 2)), 0) @ w.T + rng.normal(size=(10 * N, 2))
    expected = statistics(again) - statistics(x[:1])
    found = gradient(mvh.CD(), energy, x)[-4:].reshape(2, 2)
    np.testing.assert_array_less(np.abs(found - expected.mean(0)), 5 * expected.std(0) / np.sqrt(N))


def test_the_number_of_chains_and_bad_settings():
    energy = solved("bernoulli")[0]
    batch = one_batch(energy, {"x": np.zeros((5, 2), "float32")})

    def chains(trainer):
        return jax.eval_shape(trainer.init, KEY, energy, batch)["x"].shape

    assert chains(mvh.PCD()) == (5, 2)
    assert chains(mvh.ParallelTempering(temperatures=3, chains=7)) == (3, 7, 2)
    for trainer, name in [(mvh.PCD(chains=0), "chains"), (mvh.ParallelTempering(temperatures=1.5), "temperatures")]:
        with pytest.raises(ValueError, match=f"{name} must be a positive integer"):
            chains(trainer)
    with pytest.raises(ValueError, match="k must be a positive integer"):
        gradient(mvh.CD(0), energy, np.zeros((5, 2), "float32"))
