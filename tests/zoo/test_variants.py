"""The four variants against enumeration and quadrature. The conformance checks take them through the interface."""

import functools
import importlib
import itertools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special

import mvh
from mvh import Bernoulli, Categorical, Gaussian, Poisson, zoo
from mvh.energies.structure import structure
from mvh.inference import posterior
from mvh.inference.plan import graph_of, mean_field_holds
from tests.energies.helpers import Joint

TINY = {
    "dbm": (zoo.MultimodalDBM, {"x": Gaussian(1), "y": Bernoulli(1)}, {"n_shared": 2, "n_private": (2, 1)}),
    "gated": (zoo.GatedHarmonium, {"x": Gaussian(1), "y": Gaussian(1)}, {"n_hidden": 2, "n_factors": 2}),
    "spike-slab": (zoo.SpikeSlabHarmonium, {"x": Bernoulli(1), "y": Gaussian(1)}, {"n_hidden": 2}),
    "convolutional": (
        zoo.ConvolutionalHarmonium,
        {"x": Bernoulli((2, 3)), "y": Categorical(1, classes=2)},
        {"n_filters": 2, "filter_size": 3, "n_shared": 1},
    ),
}
MIXED = {"image": Gaussian((3, 4, 2)), "x": Gaussian(3), "label": Categorical(1, classes=3), "counts": Poisson(2)}


def blank(model, views, options):
    return nnx.eval_shape(lambda: model.Energy(views, rngs=nnx.Rngs(0), **options))


def redrawn(energy, scale, seed=0):
    """Every parameter is drawn, but the variances stay near 1."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        values = rng.normal(size=leaf.shape).astype("f")
        return 0.1 * np.abs(values) if "variance" in name else scale * values

    return jax.tree.map_with_path(draw, energy)


@functools.cache
def solved(name):
    energy = redrawn(blank(*TINY[name]), 0.5)
    return energy, Joint(energy)


@pytest.mark.parametrize("name", TINY)
def test_log_z_and_free_energy(name):
    energy, joint = solved(name)
    assert mvh.log_partition(jax.random.key(0), energy, method="exact").value == pytest.approx(joint.log_z, abs=1e-3)
    rows = joint.draw(5)
    mass = special.logsumexp(joint.log_mass[rows["x"], rows["y"]].reshape(5, -1), axis=1)
    mass -= joint.log_weights["x"][rows["x"]] + joint.log_weights["y"][rows["y"]]
    assert_allclose(-mvh.free_energy(energy, joint.state({view: rows[view] for view in "xy"})), mass, atol=1e-3)


@pytest.mark.parametrize("name", TINY)
def test_a_conditional_and_the_posterior(name):
    """Given every view, only the deep model's posterior is approximate."""
    energy, joint = solved(name)
    rows = joint.draw(5)
    state = joint.state(rows)
    weights = np.moveaxis(joint.probabilities, 1, -1)[tuple(rows[block] for block in joint.names if block != "y")]
    exact = np.tensordot(weights / weights.sum(1, keepdims=True), joint.values["y"], 1)
    assert_allclose(mvh.conditional(energy, "y", state).mean, exact, atol=1e-3)

    views, hidden = {view: state[view] for view in "xy"}, tuple(energy.hidden)
    found = posterior.moments(energy, views, dict.fromkeys(views, 0), hidden, sweeps=20, variance=False).means
    given = joint.probabilities[rows["x"], rows["y"]]
    for axis, block in enumerate(hidden, 1):
        weights = np.moveaxis(given, axis, 1).reshape(5, given.shape[axis], -1).sum(2)
        exact = np.tensordot(weights / weights.sum(1, keepdims=True), joint.values[block], 1)
        assert_allclose(found[block], exact, atol=0.02 if name == "dbm" else 1e-3)


@pytest.mark.parametrize("views", [MIXED, {"image": MIXED["image"]}, {"counts": Poisson((2, 2))}])
@pytest.mark.parametrize("name", TINY)
def test_every_block_has_a_closed_form(name, views):
    energy = redrawn(blank(TINY[name][0], views, {}), 1)
    assert {form.kind for form in structure(energy).forms} == {"independent"}
    assert mean_field_holds(graph_of(energy), tuple(energy.blocks))
    assert structure(energy).neighbours.get("counts", set()).isdisjoint({"image", "x", "hidden_slab", "hidden_partner"})


@pytest.mark.parametrize(
    ("name", "sizes"), [("gated", (3,)), ("gated", (1, 1)), ("gated", (2, 5, 1)), ("spike-slab", (2, 1))]
)
def test_any_parameters_give_a_normaliser(name, sizes):
    """Z is finite if, in every state of the binary units, the energy curves up in all the Gaussian ones together."""
    model, _, options = TINY[name]
    views = {f"x{i}": Gaussian(n) for i, n in enumerate(sizes)} | ({"tag": Bernoulli(1)} if len(sizes) > 2 else {})
    shapes = blank(model, views, options)
    blocks = shapes.blocks
    real, binary = ([n for n, f in blocks.items() if f.quadratic is flag] for flag in (True, False))

    def split(names, flat):
        return dict(zip(names, jax.numpy.split(flat, np.cumsum([blocks[n].size for n in names])[:-1]), strict=True))

    @jax.jit
    def hessians(energy, states):
        at = jax.hessian(lambda x, bits: energy.energy(split(real, x) | split(binary, bits)))
        return jax.vmap(at, (None, 0))(np.zeros(sum(blocks[n].size for n in real), "f"), states)

    states = np.array(list(itertools.product((0, 1), repeat=sum(blocks[n].size for n in binary))), "f")
    energies = [redrawn(shapes, scale, seed) for scale in (1, 30, 1e4) for seed in range(5)]
    least = np.array([np.linalg.eigvalsh(np.asarray(hessians(energy, states), float)).min() for energy in energies])
    assert (least > 0).all()
    assert len(sizes) > 2 or least.min() < 0.05  # The bound wastes little.


def test_gates_set_how_the_views_are_related():
    energy = redrawn(solved("gated")[0], 0.5)
    energy.gating[...], energy.steady[...] = np.ones((2, 2), "f"), np.zeros(2, "f")
    slopes = jax.jit(jax.hessian(energy.energy))
    off, on = (slopes({"x": np.ones(1), "y": np.ones(1), "hidden": np.full(2, h)})["x"]["y"].item() for h in (0.0, 1.0))
    assert on == pytest.approx(-off) and abs(on) > 0.01


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (zoo.ConvolutionalHarmonium(), r"needs an image.*'x': \(3,\)"),
        (zoo.ConvolutionalHarmonium(stride=0), "stride must be a positive integer"),
        (zoo.GatedHarmonium(n_factors=1.5), "n_factors must be a positive integer"),
        (zoo.SpikeSlabHarmonium(0), "n_hidden must be a positive integer"),
        (zoo.MultimodalDBM(n_private=(4, 0)), "Each layer of n_private must be a positive integer"),
        (zoo.MultimodalDBM(n_private=()), "at least one layer"),
    ],
)
def test_bad_input_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit({"x": np.random.default_rng(0).normal(size=(20, 3))})


def test_filters_see_pixels_in_one_unit_and_constant_ones_count_for_nothing():
    rng = np.random.default_rng(0)
    images = rng.normal(size=(30, 2, 2, 1)) * [[[1], [5]], [[2], [0]]] + 7
    model = zoo.ConvolutionalHarmonium(1, 2, 1, 1, epochs=0, random_state=0).fit({"x": images})
    energy, deviations = model.energy_, images.std(axis=0)
    gain = np.asarray(energy.gain["x"][...])
    assert_allclose(gain, deviations / np.sqrt(np.sum(deviations**2) / 3), rtol=1e-5)
    assert not energy.wing["x"].weight[...][-1].any()

    # The same density by hand: the constant pixel is summed out on a grid.
    nodes = np.linspace(-8, 8, 65)
    rows = np.tile((images[:1] - images.mean(axis=0)) / np.where(gain, deviations, 1), (65, 1, 1, 1))
    rows[:, 1, 1, 0] = nodes
    mass = special.logsumexp(-mvh.free_energy(energy, {"x": rows}), b=nodes[1] - nodes[0])
    exact = mass - mvh.log_partition(jax.random.key(0), energy).value - np.log(deviations[gain > 0]).sum()
    assert_allclose(model.score_samples({"x": images[:1]}), exact, atol=1e-3)


def test_the_experiment_sets_its_tasks(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    importlib.import_module("variants").main(["--quick", "--out", str(tmp_path), "--only", "Mean| Ridge"])
    values = pd.read_csv(tmp_path / "results.csv").set_index(["task", "model"])["value"]
    assert len(values) == 9 and np.isfinite(values).all()
    assert values["digits", "RidgeBaseline"] > 0.7 and values["moves", "RidgeBaseline"] < 0.2  # A move isn't linear.
