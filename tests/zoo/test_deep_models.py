"""The RDBN and the deep multi-wing harmonium, against enumeration and plain NumPy."""

import copy
import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logsumexp, softmax

import mvh
from mvh import zoo

BITS = np.array(list(itertools.product([0.0, 1.0], repeat=2)))
X, Y = np.repeat(BITS, 4, axis=0), np.tile(BITS, (4, 1))


def scrambled(model):
    """Binary units throughout, with random weights and biases and no offsets."""
    model.set_params(hidden_family="bernoulli", epochs=0, fine_tune=False, random_state=0).fit({"x": X, "y": Y})
    rng = np.random.default_rng(0)
    for part in model._tower.parts:
        for _, node in nnx.iter_graph(part.energy):
            if isinstance(node, nnx.Variable):
                node[...] = jnp.asarray(rng.normal(size=node.shape) * isinstance(node, nnx.Param), jnp.float32)
    return model


def arrays(layer):
    """Block -> bias, view -> weights to the shared units, and view -> weights to its private ones."""
    energy = layer.energy_
    biases = {name: np.asarray(term.bias[...], float) for name, term in energy.own.items()}
    return biases, *(
        {n: np.asarray(t.weight[...], float) for n, t in d.items()} for d in (energy.to_shared, energy.to_private)
    )


def log_table(layer):
    """Minus the energy at every state, with axes x, y, shared, private x, private y."""
    b, w, p = arrays(layer)
    table = np.zeros((4,) * 5)
    for at in np.ndindex(table.shape):
        x, y, c, g, h = BITS[list(at)]
        own = b["x"] @ x + b["y"] @ y + b["shared"] @ c + b["private_x"] @ g + b["private_y"] @ h
        table[at] = own + x @ (w["x"] @ c + p["x"] @ g) + y @ (w["y"] @ c + p["y"] @ h)
    return table


def mean_field(layer, x):
    """The fixed point given x: y, shared, private x, private y."""
    (b, w, p), y = arrays(layer), np.full((len(x), 2), 0.5)
    for _ in range(200):
        c, h = expit(b["shared"] + x @ w["x"] + y @ w["y"]), expit(b["private_y"] + y @ p["y"])
        y = expit(b["y"] + c @ w["y"].T + h @ p["y"].T)
    return y, c, expit(b["private_x"] + x @ p["x"]), h


def y_given(layer, x, h):
    """p(y | x, private y) for one x, over the four values of y. `h` may hold means."""
    b, w, p = arrays(layer)
    return softmax(
        BITS @ (b["y"] + p["y"] @ h) + logsumexp((b["shared"] + x @ w["x"] + BITS @ w["y"]) @ BITS.T, axis=1)
    )


@pytest.fixture(scope="module")
def rdbn():
    return scrambled(zoo.RDBN(2, 2))


def test_mean_field_goes_up_and_comes_down(rdbn):
    bottom, top = rdbn.layers_
    alone, c, g, _ = mean_field(bottom, BITS)
    h, *features = mean_field(top, g)
    b, w, p = arrays(bottom)
    assert_allclose(rdbn.predict({"x": BITS}, "y"), expit(b["y"] + c @ w["y"].T + h @ p["y"].T), atol=1e-4)
    assert_allclose(rdbn.transform({"x": BITS}), np.hstack([c, *features]), atol=1e-4)
    stems = ["shared_layer1", "shared_layer2", "private_x_layer2", "private_y_layer2"]
    assert list(rdbn.get_feature_names_out()) == [f"{stem}_{i}" for stem in stems for i in range(2)]

    doubting = copy.deepcopy(rdbn)
    doubting._tower.parts[0].trust[...] = jnp.zeros(2)
    for model in doubting, rdbn.truncate(1):
        assert_allclose(model.predict({"x": BITS}, "y"), alone, atol=1e-4)


def test_equation_31(rdbn):
    bottom, top = rdbn.layers_
    h = mean_field(top, mean_field(bottom, BITS)[2])[0]
    found = softmax(rdbn.score_candidates({"x": X, "y": Y}, "y").reshape(4, 4), axis=1)
    assert_allclose(found, [y_given(bottom, *pair) for pair in zip(BITS, h, strict=True)], atol=1e-4)

    scores = rdbn.truncate(1).score_candidates({"x": pd.DataFrame(X), "y": pd.DataFrame(Y)}, "y")
    expected = softmax(logsumexp(log_table(bottom), axis=(2, 3, 4)), axis=1)
    assert_allclose(softmax(scores.to_numpy().reshape(4, 4), axis=1), expected, atol=1e-5)
    with pytest.raises(ValueError, match="view 'x' has gaps"):
        rdbn.score_candidates({"y": Y}, "y")


@pytest.mark.slow
def test_the_three_steps_average_the_right_chains(rdbn):
    model = copy.copy(rdbn).set_params(inference="gibbs", sweeps=4000)
    bottom, top = model.layers_
    across = softmax(logsumexp(log_table(top), axis=(2, 3, 4)), axis=1) @ BITS
    predicted = model.predict({"x": BITS}, "y")
    for x, y in zip(BITS, predicted, strict=True):  # The first step is one draw, so any of four may follow.
        assert min(np.abs(y - y_given(bottom, x, h) @ BITS).max() for h in across) < 0.015
    assert_array_equal(model.predict({"x": BITS[[2]]}, "y"), predicted[[2]])


def test_samples_follow_the_three_steps(rdbn):
    bottom, top = map(log_table, rdbn.layers_)
    n, ups = 1500, softmax(logsumexp(bottom, axis=(1, 2, 4)), axis=1)
    across = softmax(logsumexp(top, axis=(2, 3, 4)), axis=1)
    down = softmax(logsumexp(bottom, axis=(2, 3)), axis=1)
    given = rdbn.sample(n, given={"x": BITS[[1]]}, random_state=0)["y"][:, 0] @ [2, 1]

    prior = softmax(logsumexp(top, axis=(2, 3, 4)))
    joint = np.einsum("gh,xygh->xy", prior, softmax(logsumexp(bottom, axis=2), axis=(0, 1))).ravel()
    free = np.hstack(list(rdbn.sample(n, random_state=0).values())) @ [8, 4, 2, 1]
    for draws, p in (given, down[1] @ (ups[1] @ across)), (free, joint):
        shares = np.bincount(draws.astype(int), minlength=len(p)) / n
        assert (np.abs(shares - p) < 4 * np.sqrt(p * (1 - p) / n) + 1 / n).all()


def test_the_deep_wing_goes_up_across_and_down(tmp_path):
    model = scrambled(zoo.DeepMultiWingHarmonium((2, 2), optimizer=optax.sgd(0.1)))
    wings, top = model.layers_
    (bx, wx, _), (by, wy, _), (b, w, _) = arrays(wings["x"]), arrays(wings["y"]), arrays(top)
    up = expit(bx["hidden"] + BITS @ wx["x"])
    fields = b["y"] + BITS @ w["y"].T  # The top is small enough to be inferred exactly.
    across = softmax((b["shared"] + up @ w["x"]) @ BITS.T + np.logaddexp(0, fields).sum(axis=1), axis=1) @ expit(fields)
    model.save(tmp_path / "deep.mvh")
    for other in model, mvh.load(tmp_path / "deep.mvh"), pickle.loads(pickle.dumps(model)):
        assert_allclose(other.predict({"x": BITS}, "y"), expit(by["y"] + across @ wy["y"].T), atol=1e-4)
    assert model.trust_ == [{"x": 1, "y": 1}]
    assert list(model.get_feature_names_out()) == ["shared_layer2_0", "shared_layer2_1"]
    with pytest.raises(ValueError, match="one model of all views"):
        model.truncate(1)


def test_gaussian_layers_give_calibrated_deviations():
    rng = np.random.default_rng(0)
    z = rng.standard_normal((700, 3))
    views = mvh.Views(
        {name: z[:, [0, i]] @ rng.normal(size=(2, 5)) + rng.normal(0, 0.5, (700, 5)) for i, name in enumerate("xy", 1)}
    )
    model = zoo.RDBN(1, 1, hidden_family="gaussian", epochs=0, fine_tune=False, random_state=0).fit(views[:500])
    mean, std = model.predict(views[500:], "y", return_std=True)
    assert 0.8 < mvh.evaluation.interval_coverage(views["y"][500:], mean, std) < 0.97
    assert model.score(views[500:]) > zoo.RidgeBaseline().fit(views[:500]).score(views[500:]) - 0.05
