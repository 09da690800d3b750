"""A user's kernels, the adaptive kernel and traces, against quadrature and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import diagnostics
from scipy import stats

import mvh
from mvh.energies.binding import bind
from mvh.energies.sampled import with_sampler
from mvh.inference.solver import Solver
from mvh.training.contrastive import with_default_sampler, without_kernel_states
from tests.energies.helpers import B, Formula, G, P, half, solved
from tests.training.helpers import KEY, one_batch


class Independence:
    """Metropolis with normal proposals around 1. Restoring clamped units after its move would bias the free ones."""

    def init(self, x):
        return None

    def step(self, key, log_density, x, state):
        key, accept_key = jax.random.split(key)
        new = 1 + 1.5 * jax.random.normal(key, x.shape)
        log_ratio = log_density(new) - log_density(x) + half((new - 1) / 1.5) - half((x - 1) / 1.5)
        return jnp.where(-jax.random.exponential(accept_key) < log_ratio, new, x), state


class Walk(Independence):
    """A random walk on the integers."""

    def step(self, key, log_density, x, state):
        key, accept_key = jax.random.split(key)
        new = x + jax.random.randint(key, x.shape, -1, 2)
        return jnp.where(-jax.random.exponential(accept_key) < log_density(new) - log_density(x), new, x), state


class Counter:
    """Fills its block with a multiple of the number of steps so far."""

    def __init__(self, factor=1):
        self.factor = factor

    def init(self, x):
        return 0

    def step(self, key, log_density, x, count):
        return jnp.full(x.shape, self.factor * (count + 1)), count + 1


class Returning(Independence):
    def __init__(self, result):
        self.result = result

    def step(self, key, log_density, x, state):
        return self.result(x)


FACTORS = Formula(lambda p, x, h: half(h) + half(x - p.w @ h), {"x": G}, {"h": G})
ZEROS = {name: np.zeros((3, 2), "float32") for name in "xh"}


@pytest.mark.parametrize(
    ("case", "sampler"),
    [
        ("network", {"x": Independence()}),
        ("poisson", {"x": Walk(), "h": Walk()}),
        ("lateral truncated", None),
    ],
)
def test_chains_reach_the_distribution_with_and_without_a_clamp(case, sampler):
    (energy, joint), n = solved(case), 2000
    value = joint.values["x"][joint.draw(1)["x"][0], 0]
    start, mask = {name: np.zeros((2 * n, 2), "float32") for name in "xh"}, np.zeros((2 * n, 2), bool)
    start["x"][n:, 0], mask[n:, 0] = value, True
    final = jax.device_get(mvh.gibbs(KEY, energy, start, steps=120, clamp={"x": mask}, sampler=sampler))
    assert (final["x"][n:, 0] == value).all()
    joint.assert_sampled_by({name: x[:n] for name, x in final.items()})
    joint.assert_sampled_by({name: x[n:] for name, x in final.items()}, lambda s: s["x"][:, 0] == value)


def test_the_adaptive_kernel_learns_the_scale_of_every_unit():
    scales = np.logspace(-2, 2, 20)
    energy = Formula(lambda p, x: 2 * jnp.logaddexp(x / scales / 2, -x / scales / 2).sum(), {"x": mvh.Gaussian(20)})
    x = np.asarray(mvh.gibbs(KEY, energy, {"x": np.ones((50, 20))}, steps=100, burn_in=150, trace=True)["x"])
    assert stats.kstest((x[:, -1] / scales).ravel(), "logistic").pvalue > 1e-4
    assert diagnostics.effective_sample_size(x).min() > 0.25 * 50 * 100


def test_a_kernel_replaces_the_exact_core_keeps_its_state_and_is_traced_after_the_burn_in():
    kernel = Counter()
    for factor in 1, 2:  # A changed setting must not reuse the compiled code.
        kernel.factor = factor
        trace = mvh.gibbs(KEY, FACTORS, ZEROS, steps=3, burn_in=2, trace=True, sampler={"h": kernel})
        assert trace["x"].shape == (3, 3, 2)
        np.testing.assert_array_equal(trace["h"][..., 0], factor * np.array([[3, 4, 5]] * 3))


def test_a_trace_beside_a_core_ends_at_the_final_state():
    energy = Formula(lambda p, x, h, z: half(h) + half(x - p.w @ h) + half(z - x), {"x": G}, {"h": G, "z": G})
    arguments = {"state": ZEROS | {"z": ZEROS["x"]}, "steps": 3, "clamp": {"x": np.array([True, False])}}
    trace = mvh.gibbs(KEY, energy, **arguments, sampler={"z": Counter()}, trace=True)
    np.testing.assert_array_equal(trace["z"][..., 0], [[1, 2, 3]] * 3)
    for name, x in mvh.gibbs(KEY, energy, **arguments, sampler={"z": Counter()}).items():
        np.testing.assert_allclose(trace[name][:, -1], x, atol=1e-5)


def test_a_solver_samples_what_it_would_have_solved_or_enumerated():
    binary = Formula(lambda p, x, h: half(h) - x @ p.w @ h, {"x": B}, {"h": G})
    free = dict.fromkeys("xh", np.ones(2, bool))

    def run(energy):
        assert Solver(bind(binary)).exact
        assert not Solver(bind(with_sampler(binary, {"x": Walk()}))).exact
        solver = Solver(bind(energy))
        state = {name: jnp.zeros(2) for name in "xh"}
        return solver.draw(KEY, None, state, free, 5)["h"], solver.gibbs_moments(KEY, state, free, 4)[0]["h"]

    np.testing.assert_allclose(jax.jit(run)(with_sampler(FACTORS, {"h": Counter()})), [[5, 5], [3.5, 3.5]])


@pytest.mark.parametrize("trainer", [mvh.CD(2), mvh.PCD(2), mvh.ParallelTempering(2, temperatures=2)], ids=repr)
def test_a_trainer_keeps_its_kernels_states_from_step_to_step(trainer):
    batch = one_batch(FACTORS, {"x": ZEROS["x"]})
    own = with_default_sampler(trainer, {"x": Counter()})
    step = jax.jit(lambda carry, batch: jax.grad(own.loss, 1, has_aux=True)(KEY, FACTORS, carry, batch)[1])
    carry = step(step(jax.jit(own.init)(KEY, FACTORS, batch), batch), batch)
    assert (carry.kernel_states["x"] == 4).all()
    assert jax.tree.structure(without_kernel_states(carry)) == jax.tree.structure(
        jax.eval_shape(trainer.init, KEY, FACTORS, batch)
    )


def test_persistent_chains_that_keep_adapting_follow_the_model():
    energy, joint = solved("network")
    batch = one_batch(energy, {"x": ZEROS["x"]})
    trainer = mvh.PCD(chains=2000)

    @jax.jit
    def run(batch):
        def step(t, carry):
            return trainer.loss(jax.random.fold_in(KEY, t), energy, carry, batch)[1]

        return jax.lax.fori_loop(0, 200, step, trainer.init(KEY, energy, batch))

    chains, kernel_states = run(batch)
    assert (kernel_states["x"].sweeps == 200).all()
    joint.assert_sampled_by(chains)


def test_a_default_sampler_reaches_nested_trainers_that_have_none():
    mine, default = {"x": Walk()}, {"x": Counter()}
    outer = mvh.MultiPrediction(likelihood=mvh.PCD())
    assert with_default_sampler(outer, default).likelihood.sampler is default
    assert outer.likelihood.sampler is None
    assert with_default_sampler(mvh.CD(sampler=mine), default).sampler is mine


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sampler": Walk()}, "must map block names to kernels"),
        ({"sampler": {"z": Walk()}}, "`sampler` names 'z'"),
        ({"sampler": {"x": Walk}}, r"sampler\['x'\] must be an object"),
        ({"sampler": {"x": type("Other", (Walk,), {"step": lambda self, key, state: 0})()}}, "must take the arguments"),
        ({"sampler": {"x": Returning(lambda x: x)}}, "must return the pair"),
        ({"sampler": {"x": Returning(lambda x: (x[0], None))}}, "the block's shape"),
        ({"sampler": {"x": Returning(lambda x: (x, 1))}}, "but init gave None"),
        ({"burn_in": -1}, "`burn_in` must be"),
        ({"trace": ["x"]}, "`trace` must be"),
        ({"trace": True, "steps": 0}, "at least 1"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        mvh.gibbs(KEY, FACTORS, ZEROS, **{"steps": 1} | change)


def test_a_kernel_that_leaves_the_support_is_named():
    energy = Formula(lambda p, x: x.sum(), {"x": P})
    with pytest.raises(mvh.DivergenceError, match=r"At sweep 1, sampler\['x'\] left chain 0"):
        mvh.gibbs(KEY, energy, {"x": ZEROS["x"]}, steps=1, sampler={"x": Counter(0.5)})
