"""By default a GPU multiplies matrices with 10 bits of mantissa and a TPU with 7.

Likelihoods and factorisations must ask for all of them.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mvh
from mvh._snapshot import Snapshot
from mvh.estimators.fitting import likelihood_per_entry
from mvh.inference.evidence import log_evidence
from mvh.inference.normalisability import _faults
from mvh.inference.posterior import exact_log_likelihood
from mvh.training.batches import BatchLoader
from mvh.training.loop import init_train_state, take_steps
from tests.zoo.test_lowering import lowered

KEY = jax.random.key(0)
ROWS = {"x": np.float32([[0, 1, 1], [1, 0, 1]])}


def products_in(text):
    """The matrix products and convolutions of a lowered program."""
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)


def rounded(products):
    return [line for line in products if line.count("HIGHEST") != 2]


def assert_precise(text):
    assert products_in(text)
    assert rounded(products_in(text)) == []


class Filtered(mvh.Energy):
    """No other test has this class, so each of its programs is lowered here."""

    def __init__(self, family):
        self.visible, self.hidden = {"x": family(3)}, {"h": family(2)}
        self.filter = nnx.Conv(1, 1, 2, padding="VALID", kernel_init=nnx.initializers.constant(0.2), rngs=nnx.Rngs(0))

    def energy(self, s):
        return jnp.sum(s["x"] ** 2) + jnp.sum(s["h"] ** 2) - self.filter(s["x"][:, None])[:, 0] @ s["h"]


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
@pytest.mark.parametrize(
    ("family", "call"),
    [
        pytest.param(mvh.Bernoulli, lambda e: mvh.free_energy(e, ROWS), id="free energy"),
        pytest.param(mvh.Bernoulli, lambda e: mvh.log_partition(KEY, e, method="exact"), id="exact"),
        pytest.param(mvh.Bernoulli, lambda e: mvh.log_partition(KEY, e, method="ais", steps=2, chains=2), id="AIS"),
        pytest.param(mvh.Bernoulli, lambda e: log_evidence(KEY, e, ROWS, {"x": [True, False, True]}), id="evidence"),
        pytest.param(mvh.Bernoulli, lambda e: likelihood_per_entry(e, ROWS), id="held out"),
        pytest.param(mvh.Gaussian, lambda e: exact_log_likelihood(e, ROWS, {"x": np.zeros(3)}), id="Gaussian"),
    ],
)
def test_every_product_and_convolution_asks_for_the_highest_precision(family, call, tmp_path):
    own_class = type("Own", (Filtered,), {})  # Two cases that share a program would otherwise lower it once.
    energy, before = own_class(family), jax.config.values["jax_dump_ir_to"]
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        call(energy)
    finally:
        jax.config.update("jax_dump_ir_to", before)
    text = "".join(file.read_text() for file in tmp_path.glob("*.mlir"))
    assert any("convolution" in line for line in products_in(text))
    assert_precise(text)


class Coupled(mvh.Energy):
    """A user's own energy, which says nothing of precision."""

    def __init__(self, visible, hidden):
        self.visible, self.hidden = {"x": visible}, {"h": hidden}
        self.weight = nnx.Param(jnp.full((visible.size, hidden.size), 0.1))

    def weights(self):
        return self.weight[...]

    def energy(self, s):
        return jnp.sum(s["x"] ** 2) - s["x"] @ self.weights() @ s["h"].ravel()


class Interacting(Coupled):
    def energy(self, s):
        return super().energy(s) + jnp.sum((s["x"] @ self.weight[...]) ** 2)


class Whitened(Coupled):
    def weights(self):
        w = self.weight[...]
        return jax.lax.cond(w.sum() > 0, lambda: w @ jnp.linalg.inv(jnp.eye(w.shape[1]) + w.T @ w), lambda: w)


class Projected(Coupled):
    def constrain(self):
        w = self.weight[...]
        self.weight[...] = w / jnp.maximum(jnp.linalg.eigvalsh(w.T @ w)[-1], 1)


def default_energy():
    views = {"x": mvh.Gaussian(3), "y": mvh.Gaussian(2)}
    return mvh.zoo.MultiViewHarmonium.Energy(views, rngs=nnx.Rngs(0), n_shared=2, n_private=1, hidden_family="gaussian")


FACTORISING = {
    "the default energy": default_energy,
    "jointly Gaussian blocks": lambda: Filtered(mvh.Gaussian),
    "Gaussian units that interact": lambda: Interacting(mvh.Gaussian(3), mvh.Bernoulli(12)),
    "an inverse in a branch of the formula": lambda: Whitened(mvh.Bernoulli(3), mvh.Bernoulli(12)),
}


def gibbs_program(energy):
    return jax.jit(lambda: mvh.gibbs(KEY, energy, mvh.init_state(KEY, energy, 4), steps=2)).lower().as_text()


def training_program(energy, trainer):
    """The start of training, and a step with its gradient."""
    loader = BatchLoader(energy.visible, {name: np.ones((4, f.size)) for name, f in energy.visible.items()}, 4, 0)
    snapshot, optimizer = Snapshot(trainer), optax.sgd(0.1)

    def train():
        state = init_train_state(KEY, energy, loader.batch(0), snapshot, optimizer, False)
        return take_steps(KEY, state, loader.batches(0, 2), 0, 1.0, snapshot, optimizer, None, 2)

    return jax.jit(train).lower().as_text()


@pytest.mark.parametrize("name", FACTORISING)
def test_an_energy_that_factorises_is_sampled_and_trained_at_the_highest_precision(name):
    energy = FACTORISING[name]()
    assert_precise(gibbs_program(energy))
    assert_precise(training_program(energy, mvh.PCD()))


@pytest.mark.parametrize("trainer", [mvh.CD(), mvh.ParallelTempering(), mvh.MultiPrediction()], ids=repr)
def test_so_it_is_by_every_trainer_whatever_the_callers_setting(trainer):
    with jax.default_matmul_precision("bfloat16"):
        assert_precise(training_program(Filtered(mvh.Gaussian), trainer))


def test_so_are_its_exported_functions():
    exported = mvh.export(default_energy())
    assert "gibbs" in exported
    for function in exported.values():
        assert_precise(function.mlir_module())


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
def test_so_is_the_fine_tuning_of_a_stack_of_such_energies(monkeypatch):
    assert_precise(lowered(mvh.zoo.RDBN(n_shared=(2, 2), n_private=1, epochs=0, fine_tune=1), monkeypatch))


def test_the_check_for_a_finite_normaliser_is_always_precise():
    energy = Coupled(mvh.Gaussian(3), mvh.TruncatedGaussian(2))
    assert_precise(_faults.lower(energy, mvh.init_state(KEY, energy, 2)).as_text())


@pytest.mark.parametrize("visible", [mvh.Bernoulli(3), mvh.Gaussian(3)], ids=repr)
def test_an_rbm_keeps_the_devices_fast_products(visible):
    energy = Coupled(visible, mvh.Bernoulli(12))
    for text in gibbs_program(energy), training_program(energy, mvh.PCD()):
        assert rounded(products_in(text)) == products_in(text) != []


def test_a_constraint_is_precise_among_fast_products():
    products = products_in(training_program(Projected(mvh.Bernoulli(3), mvh.Bernoulli(12)), mvh.CD()))
    (precise,) = set(products) - set(rounded(products))
    assert precise.endswith("-> tensor<12x12xf32>")
