"""Stacks of any energies: their wiring, their training, and their lives in files."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import mvh
from mvh import zoo
from mvh.estimators import checkpoints, queries, scoring
from mvh.estimators import stack_training as stack_levels


class Twins(mvh.Energy):
    """One shared block, and two private ones for each view but the labels."""

    def __init__(self, views, *, rngs):
        self.visible = views
        self.pairs = tuple((v, f"{side}_{v}") for v in views if v != "label" for side in ("left", "right"))
        self.pairs += tuple((view, "common") for view in views)
        self.hidden = {name: mvh.Bernoulli(3) for _, name in self.pairs}
        self.own = nnx.Dict({name: mvh.Unary(family) for name, family in self.blocks.items()})
        self.wires = nnx.List([mvh.Coupling(views[v], self.hidden[h], rngs=rngs, scale=0.3) for v, h in self.pairs])

    def energy(self, s):
        own = sum(self.own[name](s[name]) for name in self.blocks)
        return own + sum(wire(s[v], s[h]) for wire, (v, h) in zip(self.wires, self.pairs, strict=True))


class Bent(mvh.Energy):
    """Its view x has no closed-form conditional."""

    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"h": mvh.Bernoulli(2)}
        self.weight = nnx.Param(jnp.ones((views["x"].size, 2)))

    def energy(self, s):
        return jnp.sum(s["x"] ** 2) - jnp.tanh(s["x"]) @ self.weight[...] @ s["h"]


def make_views(n, seed=0):
    rng = np.random.default_rng(seed)
    sign = rng.choice([-1, 1], (n, 1))
    x, y = sign + 0.5 * rng.standard_normal((2, n, 4))
    return {"x": x, "y": (y > 0).astype(float)}, np.where(sign[:, 0] > 0, "up", "down")


@pytest.fixture(scope="module")
def own():
    """A user's energy under a zoo model, with missing values, absent views and a target, and fine-tuned."""
    views, labels = make_views(120)
    views["x"][::5, 0] = views["y"][::7] = np.nan
    layers = [mvh.EnergyModel(Twins, epochs=0), zoo.MultiWingHarmonium(9, hidden_family="bernoulli", epochs=0)]
    return mvh.Stack(layers, fine_tune=150, sweeps=2, target="label", random_state=0).fit(views, labels)


def test_private_blocks_become_the_views_above(own):
    upper = own.layers_[1]
    assert list(upper.schema_.groups) == ["x", "y"] and all(len(g) == 2 for g in upper.schema_.groups.values())
    names = [f"common_layer1_{i}" for i in range(3)] + [f"shared_layer2_{i}" for i in range(9)]
    assert list(own.get_feature_names_out()) == names
    assert own.transform(make_views(5)[0]).shape == (5, 12)
    assert not hasattr(own.layers[0], "energy_")


def test_fine_tuning_learns_in_every_layer(own):
    views, labels = make_views(100, seed=1)
    assert np.mean(own.predict({"x": views["x"]}) == labels) > 0.9
    assert np.mean((own.predict({"x": views["x"]}, "y") > 0.5) == views["y"]) > 0.9
    assert np.abs(own.layers_[1].energy_.own["y_left_y"].bias[...]).max() > 0
    assert own.history_["loss"][-5:].mean() < 0.8 * own.history_["loss"][0]
    assert 0.5 != own.trust_[0]["y"] >= 0


def test_rows_are_independent_whatever_is_missing(own):
    views = mvh.Views(make_views(6, seed=2)[0])
    x, y = views["x"].copy(), views["y"].copy()
    x[0, :2] = x[1] = y[1] = y[2] = np.nan
    filled = own.impute({"x": x, "y": y})
    for i in range(3):
        alone = own.impute({"x": x[[i]], "y": y[[i]]})
        assert_allclose(np.c_[alone["x"], alone["y"]][0], np.c_[filled["x"], filled["y"]][i], atol=1e-5)


def test_a_candidate_scores_as_the_stack_does(own):
    views, labels = make_views(30, seed=3)
    candidate = queries.Candidate(own.schema_, own._posterior(), ())
    assert scoring.r_squared(candidate, own._encode(views, labels)) == pytest.approx(own.score(views, labels))


def test_saving_and_pickling(own, tmp_path):
    own.save(tmp_path / "stack.mvh")
    with pytest.raises(ValueError, match="energy=Twins"):
        mvh.load(tmp_path / "stack.mvh")
    given = {"x": make_views(9)[0]["x"]}
    for other in mvh.load(tmp_path / "stack.mvh", energy=Twins), pickle.loads(pickle.dumps(own)):
        assert_array_equal(other.predict(given, "y"), own.predict(given, "y"))
        assert other.trust_ == own.trust_


def test_an_energy_without_mean_field_is_sampled():
    x = {"x": make_views(30)[0]["x"]}
    stack = mvh.Stack([mvh.EnergyModel(Bent, epochs=0)], random_state=0).fit(x)
    fields = np.tanh(stack._encode(x)["x"]).sum(axis=1, keepdims=True)
    assert_allclose(stack.transform(x), np.tile(1 / (1 + np.exp(-fields)), 2), atol=1e-5)
    with pytest.raises(ValueError, match=r"Bent, in layer 1.*inference='gibbs'"):
        stack.set_params(inference="mean_field").transform(x)
    with pytest.raises(ValueError, match="Set fine_tune=False"):
        stack.set_params(fine_tune=1).fit(x)


def test_an_interrupted_fit_resumes_to_the_same_result(tmp_path, monkeypatch):
    views = {name: (x > 0).astype(float) for name, x in make_views(64)[0].items()}
    model = zoo.RDBN(4, 4, hidden_family="bernoulli", trainer=mvh.CD(), epochs=3, sweeps=2, progress=False)
    model.set_params(checkpoint=tmp_path / "fit.checkpoint")
    put, calls = checkpoints.Checkpoint.put, []

    def failing(self, name, tree, *, now=False):
        put(self, name, tree, now=True)
        calls.append(name)
        if len(calls) in (1, 6):  # After one layer, and during fine-tuning.
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpoint, "put", failing)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            clone(model).fit(views)
    assert calls[:4] == ["all rows", "all rows", "held out", "held out"]
    resumed = model.fit(views)
    straight = clone(model).set_params(checkpoint=None, random_state=resumed.seed_).fit(views)
    assert_array_equal(resumed.predict(views, "y"), straight.predict(views, "y"))
    assert_array_equal(resumed.history_["validation_score"], straight.history_["validation_score"])
    assert resumed.score(views) > 0.6


def test_held_out_rows_are_kept_from_greedy_training(monkeypatch):
    sizes = []

    def spy(plan, schema, data, *rest):
        sizes.append(len(data["x"]))
        raise KeyboardInterrupt

    monkeypatch.setattr("mvh.estimators.stack.pretrain", spy)
    for fine_tune in True, 2, False:
        with pytest.raises(KeyboardInterrupt):
            zoo.RDBN(fine_tune=fine_tune).fit(make_views(80)[0])
    assert sizes == [70, 80, 80]


def test_upper_views_are_draws_and_absent_where_the_view_is(own):
    views = make_views(400)[0]
    views["y"][:200] = views["x"][:, 1] = np.nan
    streams = stack_levels._above(own._levels[0], 1, own.schema_, own._encode(views), jax.random.key(0))[1]
    data = {name: x[:] for name, x in streams.items()}
    assert np.isnan(data["y_left_y"][:200]).all() and set(data["y_left_y"][200:].ravel()) == {0, 1}
    assert set(data["x_left_x"].ravel()) == {0, 1}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mvh.Stack([]), "list of energy models"),
        (mvh.Stack(zoo.RBM()), "list of energy models"),
        (mvh.Stack([zoo.CCA()]), "list of energy models"),
        (mvh.Stack([zoo.RBM(), zoo.RBM(target="y")]), "Layer 2 sets target"),
        (mvh.Stack([zoo.RBM(), zoo.RBM(epochs=-1)]), "epochs must be"),
        (mvh.Stack([zoo.RBM()], inference="exact"), "inference must be"),
        (mvh.Stack([zoo.RBM()], sweeps=0), "sweeps must be"),
        (mvh.Stack([zoo.RBM()], fine_tune="yes"), "fine_tune must be"),
        (mvh.Stack([zoo.MultiWingHarmonium(2, hidden_family="bernoulli", epochs=0)] * 2), "Layer 1 has no private"),
        (zoo.RDBN((4, 4), (2, 2, 2)), "n_shared has 2, n_private has 3"),
        (zoo.RDBN(()), "n_shared has 0"),
        (zoo.RDBN(hidden_family=("bernoulli", "bernouli")), "Layer 2: .*Did you mean 'bernoulli'"),
        (zoo.RDBN((4, 0)), "Layer 2: n_shared must be"),
        (zoo.DeepMultiWingHarmonium((4, 4), epochs=(-1, 1)), "Layer 1: epochs must be"),
    ],
)
def test_mistakes_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(make_views(20)[0])
