"""What keeps derived code fast, as counts: products, temporary bytes, loops and compilations."""

import contextlib
import math

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params

import mvh
from mvh._snapshot import Snapshot
from mvh.training.batches import BatchLoader
from mvh.training.loop import TrainLoop, take_steps
from tests.training.helpers import KEY

BATCH, SGD = 100, optax.sgd(0.1)
TWO_VIEWS = {"a": mvh.Gaussian(1024), "b": mvh.Poisson(1024)}
CASES = {
    "RBM, CD": (mvh.CD(), {"x": mvh.Bernoulli(784)}, {"n_shared": 500, "n_private": 0}),
    "RBM, PCD": (mvh.PCD(), {"x": mvh.Bernoulli(784)}, {"n_shared": 500, "n_private": 0}),
    "two views": (mvh.CD(), TWO_VIEWS, {"n_shared": 800, "n_private": 200}),
}


def traced_step(trainer, views, sizes):
    energy = mvh.zoo.MultiViewHarmonium.Energy(views, rngs=nnx.Rngs(0), hidden_family="bernoulli", **sizes)
    loader = BatchLoader(views, {name: np.ones((BATCH, family.size)) for name, family in views.items()}, BATCH, 0)
    state = jax.eval_shape(TrainLoop(KEY, loader, trainer, SGD).begin, energy)
    return take_steps.trace(KEY, state, loader.batches(0, 2), 0, 1.0, Snapshot(trainer), SGD, None, 2)


@pytest.mark.parametrize("case", CASES)
def test_a_step_takes_five_products_and_little_memory(case):
    _, views, sizes = CASES[case]
    weights = sum(family.size for family in views.values()) * sum(sizes.values())
    compiled = traced_step(*CASES[case]).lower().compile()
    assert 5 <= compiled.cost_analysis()["flops"] / (2 * BATCH * weights) < 5.5  # A loop's body counts once.
    # A gradient for each row would take a hundred times the weights.
    assert compiled.memory_analysis().temp_size_in_bytes < 5 * 4 * weights


def test_the_default_generator_stays_out_of_the_loop():
    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner)

    (loop,) = (e for e in equations(traced_step(*CASES["RBM, CD"]).jaxpr.jaxpr) if e.primitive.name == "while")
    drawing = ("random_bits", "random_split", "random_fold_in")
    draws = [e for e in equations(loop.params["body_jaxpr"].jaxpr) if e.primitive.name in drawing]
    assert {str(e.invars[0].aval.dtype) for e in draws} == {"key<mvh>"}
    assert sum(math.prod(e.params["shape"]) for e in draws if e.primitive.name == "random_bits") == BATCH * (784 + 500)


@contextlib.contextmanager
def compilations():
    """The names of the programs that are lowered, which happens even if their compiled code is in a cache."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
def test_new_parameters_seeds_masks_and_row_counts_compile_nothing():
    def use(seed, rows, asked):
        rng = np.random.default_rng(seed)
        X = {name: rng.normal(size=(rows, 7)) for name in "ab"}
        settings = {"epochs": seed + 1, "learning_rate": 0.01 / (seed + 1), "random_state": seed, "optimizer": "sgd"}
        model = mvh.zoo.MultiViewHarmonium(
            3, 2, hidden_family="bernoulli", trainer=mvh.CD(), batch_size=20, **settings
        ).fit(X)
        whole = {name: x[:asked] for name, x in X.items()}
        for new in whole, {name: np.where(rng.random(x.shape) < 0.2, np.nan, x) for name, x in whole.items()}:
            model.transform(new), model.predict(new, "b")

    with compilations() as first:
        use(0, 50, 9)
    with compilations() as later:
        use(1, 333, 300)
        use(2, 21, 4)
    assert first and later == []


def test_gibbs_compiles_once_for_any_parameters_seed_mask_and_number_of_sweeps():
    def run(seed):
        energy = mvh.zoo.RBM.Energy({"x": mvh.Bernoulli(7)}, rngs=nnx.Rngs(seed), n_hidden=3)
        state = mvh.init_state(key := jax.random.key(seed), energy, 5)
        mvh.gibbs(key, energy, state, steps=seed + 1, clamp={"x": np.arange(7) <= seed})

    with compilations() as first:
        run(0)
    with compilations() as later:
        run(3)
    assert first and later == []
