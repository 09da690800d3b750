"""The conditional RDBN: a small one against enumeration, its radial layer against scikit-learn, and a whole fit."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logsumexp, softmax
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_ridge import KernelRidge

import mvh
from mvh import zoo
from mvh._encoded import Encoded
from mvh._folds import Grouping
from mvh.estimators import stack_training as stack_rows
from mvh.zoo.conditional_rdbn import kernel_ridge as kernels
from mvh.zoo.conditional_rdbn.terms import KernelRidgeLayer

BITS = np.array(list(itertools.product([0.0, 1.0], repeat=2)))
X = np.array([[-1.0, 0.5], [0.3, 2.0], [1.5, -1.0], [0.0, 0.1]])


class Waves(nnx.Module):
    def __init__(self, inputs, *, rngs):
        self.weight = nnx.Param(jnp.ones((inputs["x"].size, 3)))

    def __call__(self, inputs):
        return jnp.sin(inputs["x"] @ self.weight[...])


@pytest.fixture(scope="module")
def small():
    """Two layers of binary units, with random parameters and no offsets."""
    model = zoo.ConditionalRDBN(2, 2, network=Waves, epochs=0, fine_tune=False, scale=False, random_state=0)
    rng = np.random.default_rng(0)
    for part in model.fit({"x": X, "y": BITS})._tower.parts:
        for _, node in nnx.iter_graph(part.energy):
            if isinstance(node, nnx.Variable):
                node[...] = jnp.asarray(0.7 * rng.normal(size=node.shape) * isinstance(node, nnx.Param), jnp.float32)
    return model


def terms(layer, x):
    """The fields on y, the shared and the private units for one x; and the two weights."""
    energy = layer.energy_
    features = np.sin(x @ np.asarray(energy.conditioning.network.weight[...]))
    drives = energy.conditioning.drives
    fields = [energy.own[n].bias[...] + features @ drives[n].weight[...] for n in ("y", "shared", "private_y")]
    return *map(np.asarray, fields), *(np.asarray(w["y"].weight[...]) for w in (energy.to_shared, energy.to_private))


def log_table(layer, x):
    """Minus the energy at every state, with axes y, shared, private."""
    a, b, c, w, p = terms(layer, x)
    return (BITS @ a)[:, None, None] + (BITS @ (b + BITS @ w).T).T[:, :, None] + (BITS @ (c + BITS @ p).T).T[:, None]


def test_one_layer_has_the_law_that_enumeration_gives(small):
    rows = {"x": np.repeat(X, 4, axis=0), "y": np.tile(BITS, (4, 1))}
    found = softmax(small.truncate(1).score_candidates(rows, "y").reshape(4, 4), axis=1)
    assert_allclose(found, [softmax(logsumexp(log_table(small.layers_[0], x), axis=(1, 2))) for x in X], atol=1e-5)


def test_samples_come_down_from_the_top_given_the_input(small):
    n, (bottom, top) = 2000, (log_table(layer, X[1]) for layer in small.layers_)
    p = softmax(logsumexp(bottom, axis=1), axis=0) @ softmax(logsumexp(top, axis=(1, 2)))
    draws = small.sample(n, given={"x": X[[1]]}, random_state=0)
    shares = np.bincount((draws["y"][:, 0] @ [2, 1]).astype(int), minlength=4) / n
    assert (np.abs(shares - p) < 4 * np.sqrt(p * (1 - p) / n)).all() and (draws["x"] == X[1]).all()


def test_mean_field_hears_the_input_in_both_layers(small, tmp_path):
    def fixed_point(layer, x):
        (a, b, c, w, p), y = terms(layer, x), np.full(2, 0.5)
        for _ in range(200):
            y = expit(a + w @ expit(b + y @ w) + p @ expit(c + y @ p))
        return y, a + w @ expit(b + y @ w), p

    bottom, top = small.layers_
    expected = [expit(field + p @ fixed_point(top, x)[0]) for x in X for _, field, p in [fixed_point(bottom, x)]]
    small.save(tmp_path / "model.mvh")
    for model in small, mvh.load(tmp_path / "model.mvh", energy=Waves):
        assert_allclose(model.predict({"x": X}, "y"), expected, atol=1e-4)
    stems = ["shared_layer1", "shared_layer2", "private_y_layer2"]
    assert list(small.get_feature_names_out()) == [f"{stem}_{i}" for stem in stems for i in range(2)]


def test_inputs_are_needed_and_never_predicted(small):
    assert small.inputs_ == ("x",)
    for call in small.predict, small.score_candidates:
        with pytest.raises(NotImplementedError, match="input"):
            call({"x": X, "y": BITS}, "x")
    for call in lambda: small.transform({"y": BITS}), lambda: small.sample(2):
        with pytest.raises(ValueError, match="conditional on the view 'x'"):
            call()
    with pytest.warns(mvh.FitWarning, match="'x' has gaps"):
        filled = small.impute({"x": np.array([[np.nan, 1.0]])})
    assert_allclose(filled["x"], [[X[:, 0].mean(), 1]], atol=1e-6)
    assert_allclose(filled["y"], small.predict({"x": filled["x"]}, "y"), atol=1e-6)


def test_upper_rows_are_the_same_in_a_file_and_in_any_chunks(small, monkeypatch):
    data = {"x": np.tile(X, (9, 1)).astype(np.float32), "y": np.tile(BITS, (9, 1)).astype(np.float32)}
    level = stack_rows.stacked_energy(small._levels[:1], small.schema_.stems, open_top=True)
    whole = stack_rows.upper_rows(jax.random.key(0), level, {"y": mvh.Bernoulli(2)}, data)["y"][:]
    monkeypatch.setattr(stack_rows, "_MOST_CELLS_IN_MEMORY", 0)
    monkeypatch.setattr(stack_rows.limits, "CHUNK_ROWS", 8)
    assert_array_equal(stack_rows.upper_rows(jax.random.key(0), level, {"y": mvh.Bernoulli(2)}, data)["y"][:], whole)
    assert 0 < whole.mean() < 1


def test_an_upper_layer_without_inputs_is_not_shown_them():
    bottom = mvh.EnergyModel(zoo.ConditionalRDBN.Energy, options={"n_shared": 2, "n_private": 2, "network": Waves})
    layers = [bottom.set_params(epochs=0), zoo.RBM(2, epochs=0)]
    stack = mvh.Stack(layers, scale=False, random_state=0).fit({"x": X, "y": BITS})
    assert list(stack.layers_[1].schema_.views) == ["y"] and stack.inputs_ == ("x",)


@pytest.mark.parametrize("units", [np.arange(20), np.arange(20) ** 2 // 50], ids=["rows", "groups"])
def test_the_radial_layer_is_kernel_ridge_and_leaves_its_own_unit_out(monkeypatch, units):
    monkeypatch.setattr(kernels, "_choose", lambda *_: (kernels.Kernel(), 0.1))
    rng, layer = np.random.default_rng(0), KernelRidgeLayer(3, 2, 32)
    x, y = rng.normal(size=(25, 3)), rng.normal(size=(20, 2))
    errors = kernels.fit_kernel_ridge_layer(layer, x[:20], y, units)
    found, places = jax.jit(jax.vmap(lambda x: layer(x)[1]))(x), x @ np.asarray(layer.projection[...], float)
    gram = Matern(3**0.5, nu=1.5)(places)

    def ridge(seen, asked):
        return (
            KernelRidge(0.1, kernel="precomputed").fit(gram[np.ix_(seen, seen)], y[seen]).predict(gram[asked][:, seen])
        )

    assert_allclose(found[20:], ridge(np.arange(20), slice(20, None)), atol=1e-4)
    assert_allclose(found[:20], [ridge(np.flatnonzero(units != units[i]), [i])[0] for i in range(20)], atol=1e-4)
    assert_allclose(errors, y - found[:20], atol=1e-4)


@pytest.mark.parametrize("jitter", [0, 0.05], ids=["copies", "groups"])
def test_repeated_rows_do_not_hide_the_radial_layers_error(jitter):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(80), 3)
    x = rng.normal(size=(80, 4))
    rows = {"x": x, "y": x[:, :3] + rng.normal(size=(80, 3))}
    rows = {name: v[labels] + jitter * rng.normal(size=v[labels].shape) for name, v in rows.items()}
    energy = zoo.ConditionalRDBN.Energy({"x": mvh.Gaussian(4), "y": mvh.Gaussian(3)}, rngs=nnx.Rngs(0), n_landmarks=256)
    energy.initialize(Encoded(rows, Grouping(240, labels)))
    term = energy.conditioning
    guess = jax.jit(jax.vmap(lambda x: term.radial["y"](term.flat({"x": x}))[1]))(rows["x"])
    # The noise has deviation 1, which 240 independent values give to within 0.05.
    assert 0.85 < np.std(rows["y"] - rows["y"].mean(axis=0) - guess) < 1.2
    assert 0.85 < term.drives["y"].scale[...].mean() < 1.2


def test_it_learns_a_curve_its_error_and_a_label():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (450, 2))
    curve, inside = np.c_[np.sin(2 * x[:, 0]), x[:, 0] * x[:, 1]], np.sum(x**2, axis=1) < 2
    views = mvh.Views({"x": x, "y": curve + rng.normal(0, 0.2, curve.shape), "in": inside[:, None] * 1.0})
    model = zoo.ConditionalRDBN((9,), 9, epochs=0, fine_tune=20, random_state=0).fit(views[:250])
    filled = model.impute({"x": x[250:]})
    std = model.layers_[0].energy_.conditioning.drives["y"].scale[...] * views["y"][:250].std(axis=0)
    assert np.sqrt(np.mean((filled["y"] - curve[250:]) ** 2)) < 0.15 and 0.16 < std.mean() < 0.3
    assert np.mean((filled["in"][:, 0] > 0.5) == inside[250:]) > 0.93
    assert model.history_["loss"][-3:].mean() < model.history_["loss"][:3].mean()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": "z"}, "Unknown view 'z'"),
        ({"inputs": ["x", "y"]}, "but not all"),
        ({"inputs": []}, "some of the views"),
        ({"inputs": "y", "target": "y"}, "is among the inputs"),
        ({"n_landmarks": -1}, "n_landmarks must be"),
        ({"n_private": (2, 0)}, "Layer 2: n_private must be"),
        ({"network": "mlp"}, "network must be a Flax class"),
        ({"network": nnx.Linear}, "network must be a Flax class"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        zoo.ConditionalRDBN(**arguments).fit({"x": X, "y": BITS})
