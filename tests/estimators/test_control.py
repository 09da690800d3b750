"""A user's control of a fit: callbacks, validation rows, warm starts and trained instances."""

import copy
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone

import mvh
from mvh.estimators.saving import named_arrays
from mvh.extend import Initializer, ModelSpec
from tests.saved.answers import answer, training_views
from tests.training.helpers import DataEnergy, Squares, Wings, two_views

pytestmark = pytest.mark.filterwarnings("ignore:On .* rows:mvh.FitWarning", "ignore:.*collapsed:mvh.FitWarning")
DATA = two_views(120)
HELD = two_views(40, seed=1)
X = {"x": DATA["x"][:, :2]}
MEAN = X["x"].mean(0)
SGD = optax.sgd(0.001)


class Shrunk(Squares):
    def __init__(self, views, *, rngs=None, strength=0.0, start=0.0):
        super().__init__(views)
        self.strength = strength
        self.mean[...] = jnp.full(2, start)

    def penalty(self):
        return 0.5 * self.strength * jnp.sum(self.mean[...] ** 2)


def descent(energy=Squares, **changes):
    """Gradient descent on all the rows, so that the mean after t steps is `MEAN * (1 - 0.999**t)`."""
    settings = {"trainer": DataEnergy(), "optimizer": SGD, "batch_size": 120, "epochs": 250, "scale": False}
    return mvh.EnergyModel(energy, random_state=0, **settings | changes)


def wings(**changes):
    return mvh.EnergyModel(Wings, **{"options": {"n_hidden": 2}, "trainer": mvh.PCD(), "random_state": 0} | changes)


def assert_steps(energy, steps):
    assert_allclose(energy.mean[...], MEAN * (1 - 0.999**steps), rtol=1e-4)


class Recorder:
    def __init__(self, last=np.inf):
        self.last = last
        self.calls = []

    def __call__(self, step, energy, metrics):
        self.calls.append((step, energy, metrics))
        return np.bool_(step >= self.last)


@pytest.fixture(scope="module")
def fitted():
    return wings(epochs=100).fit(DATA)


def test_a_subclass_needs_none_of_the_later_arguments():
    class Own(mvh.EnergyModel):
        Energy = Squares

        def __init__(self, trainer=None, epochs=0, batch_size=None, learning_rate=None, optimizer=None, sweeps=20):
            self._store(locals())
            vars(self).update(devices=None, checkpoint=None, families=None, scale=True, target=None)
            vars(self).update(random_state=0, progress=None)

    model = copy.deepcopy(clone(Own()).fit(X))
    assert (model.inference, model.sampler, model.warm_start, model.callback) == (None, None, False, None)


def test_a_callback_sees_each_chunk_and_only_true_stops_the_fit(tmp_path):
    recorder = Recorder(last=200)
    model = clone(descent(callback=recorder)).fit(X)
    assert [(step, list(metrics)) for step, _, metrics in recorder.calls] == [(100, ["loss"]), (200, ["loss"])]
    assert_steps(recorder.calls[0][1], 100)
    assert_steps(model.energy_, 200)
    assert_steps(model.set_params(callback=lambda *_: 17).fit(X).energy_, 250)
    model.save(tmp_path / "model")
    for again in (pickle.loads(pickle.dumps(model)), mvh.load(tmp_path / "model", energy=Squares)):
        with pytest.raises(ValueError, match="could not be saved"):
            again.fit(X)
    with pytest.raises(ValueError, match="callback must be a function"):
        descent(callback="print").fit(X)


def test_a_callback_counts_on_through_the_refit_and_can_end_early_stopping():
    recorder = Recorder()
    model = wings(callback=recorder).fit(DATA)
    steps = [step for step, _, _ in recorder.calls]
    assert steps == sorted(set(steps))
    assert steps[-1] > model.history_["step"][-1]
    recorder = Recorder(last=50)
    model = wings(callback=recorder).fit(DATA)
    assert [metrics["validation_score"] for *_, metrics in recorder.calls] == [*model.history_["validation_score"][1:]]
    assert_equal(named_arrays(model.energy_), named_arrays(recorder.calls[-1][1]))


def test_validation_rows_are_scored_with_fixed_epochs_and_change_nothing():
    model = wings(epochs=50, target="y")
    plain = clone(model).fit(DATA)
    model.fit({"x": DATA["x"]}, DATA["y"], validation=({"x": HELD["x"]}, HELD["y"]))
    assert_equal(named_arrays(model.energy_), named_arrays(plain.energy_))
    assert model.history_["step"].tolist() == [0, 25, 50, 60]
    assert_allclose(model.history_["validation_score"][-1], model.score(HELD), atol=1e-6)


def test_early_stopping_on_validation_rows_trains_on_all_the_others_and_keeps_the_best():
    model = descent(epochs=None).fit(X, validation={"x": X["x"] - 0.8 * MEAN})
    best = model.history_["step"][model.history_["validation_score"].argmax()]
    assert abs(best - np.log(0.8) / np.log(0.999)) < 20
    assert_steps(model.energy_, best)


@pytest.mark.parametrize(
    ("model", "validation", "message"),
    [
        (wings(), {"x": HELD["x"]}, "too few views"),
        (wings(target="y"), {"x": HELD["x"]}, "no values of the target"),
        (wings(), {"z": HELD["x"]}, "In validation.*Unknown view"),
        (wings(), 0.1, "In validation, which takes views"),
        (mvh.zoo.CCA(), HELD, "can't take validation"),
        (mvh.zoo.TemporalHarmonium(), HELD, "can't take validation"),
        (mvh.zoo.TemporalHarmonium(warm_start=True), None, "can't take warm_start"),
        (mvh.Stack([wings(warm_start=True)]), None, "Layer 1 sets warm_start"),
        (wings(warm_start="yes"), None, "True or False"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, validation, message):
    with pytest.raises(ValueError, match=message):
        model.fit(DATA, validation=validation)


class Estimate(Initializer):
    quality = "fitted"
    score = 0.5

    def __call__(self, energy, data):
        energy.mean[...] = jnp.asarray(data["x"].mean(0))


class Estimated(mvh.EnergyModel):
    def _specify(self, data):
        return ModelSpec(self.options or {}, Estimate())

    def _train_config(self, default, energy):
        return type(default)(**vars(default) | {"trainer": DataEnergy()})


def test_a_fitted_initialiser_does_not_silently_drop_a_penalty_or_a_callback():
    recorder = Recorder()
    model = Estimated(Squares, callback=recorder).fit(X, validation=X)
    assert [step for step, _, _ in recorder.calls] == [0]
    assert "no gradient steps" in model.notes_[-1]
    with pytest.warns(mvh.FitWarning) as caught:
        model = Estimated(Shrunk, options={"strength": 1.0}, scale=False, random_state=0).fit(X)
    assert model.history_["step"][-1] > 0
    assert any("penalty has had no effect" in str(warning.message) for warning in caught)


def test_a_stack_uses_validation_rows_in_every_stage_and_its_fine_tuning_can_be_lengthened(tmp_path):
    layers = [mvh.zoo.MultiViewHarmonium(2, n, hidden_family="bernoulli", trainer=mvh.CD(), epochs=0) for n in (1, 0)]
    stack = mvh.Stack(layers, fine_tune=5, random_state=0, checkpoint=tmp_path / "fit").fit(DATA, validation=HELD)
    assert all(np.isfinite(layer.history_["validation_score"]).all() for layer in stack.layers_)
    stack.set_params(fine_tune=25).fit(DATA, validation=HELD)
    assert_equal(stack.history_, clone(stack).set_params(checkpoint=None).fit(DATA, validation=HELD).history_)
    stack.set_params(fine_tune=True, checkpoint=None).fit(DATA, validation=HELD)
    assert np.isclose(stack.history_["validation_score"], stack.score(HELD), atol=1e-6).any()


def test_a_warm_start_goes_on_from_the_fitted_parameters():
    model = descent(Shrunk, epochs=100, warm_start=True).fit(X)
    first = model.energy_
    assert_steps(model.fit(X).energy_, 200)
    assert_steps(first, 100)
    model.set_params(options={"strength": 1.0}).fit(X)
    expected = MEAN / 2 + (MEAN * (1 - 0.999**200) - MEAN / 2) * 0.998**100
    assert_allclose(model.energy_.mean[...], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="change of options"):
        model.set_params(options={"start": 1.0}).fit(X)
    assert_steps(clone(model).set_params(options=None).fit(X).energy_, 100)


def test_a_warm_start_keeps_the_schema_and_refuses_another(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    model = mvh.load(tmp_path / "model", energy=Wings).set_params(warm_start=True, epochs=0)
    model.fit({"y": HELD["y"], "x": HELD["x"] + 1})
    assert_array_equal(model.predict(HELD, "x"), fitted.predict(HELD, "x"))
    for views in ({"x": DATA["x"]}, DATA | {"z": DATA["x"]}, DATA | X):
        with pytest.raises(ValueError, match=r"warm_start=False|fitted on rows of shape"):
            model.fit(views)
    for change in ({"scale": False}, {"options": {"n_hidden": 3}}):
        with pytest.raises(ValueError, match=f"{next(iter(change))} .*warm_start=False"):
            copy.deepcopy(copy.deepcopy(model).set_params(**change)).fit(DATA)
    frame = pd.DataFrame(X["x"], columns=["p", "q"])
    with pytest.raises(ValueError, match="'q'"):
        descent(epochs=0, warm_start=True).fit({"x": frame}).fit({"x": frame[["p"]]})


def test_a_models_energy_keeps_its_parameters_and_its_units(fitted, tmp_path):
    model = clone(mvh.EnergyModel(fitted.energy_)).fit({"x": 3 * HELD["x"], "y": HELD["y"]})
    model.save(tmp_path / "model")
    loaded = mvh.load(tmp_path / "model", energy=Wings)
    for same in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert same.energy_ is not fitted.energy_
        assert_array_equal(same.predict(HELD, "x"), fitted.predict(HELD, "x"))
        refitted = clone(same).fit(HELD)
        assert_array_equal(refitted.predict(HELD, "x"), fitted.predict(HELD, "x"))
    with pytest.warns(mvh.FitWarning, match="standardised.*scale=False"):
        mvh.EnergyModel(nnx.clone(fitted.energy_)).fit(DATA)
    with pytest.warns(mvh.FitWarning, match="scaled view 'x' otherwise"):
        mvh.EnergyModel(fitted.energy_, scale=False).fit(DATA)


def test_an_instance_is_trained_on_request_and_never_changed(tmp_path):
    energy = descent(epochs=100).fit(X).energy_
    model = descent(energy, epochs=100, checkpoint=tmp_path / "fit").fit(X)
    assert_steps(model.energy_, 200)
    assert_steps(energy, 100)
    with pytest.raises(ValueError, match="other settings: energy was"):
        model.set_params(energy=model.energy_).fit(X)
    with pytest.raises(ValueError, match="has the blocks"):
        descent(energy).fit({"z": X["x"]})


def test_loading_an_instance_never_guesses_its_arguments(tmp_path):
    views = {"x": mvh.Gaussian(2)}
    energy = Shrunk(views, strength=2.0, start=3.0)
    path = tmp_path / "model"
    mvh.EnergyModel(energy, scale=False).fit(X).save(path)
    for wrong in (Shrunk, Shrunk(views, strength=1.0)):
        with pytest.raises(ValueError, match=r"energy=Shrunk\(\.\.\.\)"):
            mvh.load(path, energy=wrong)
    template = Shrunk(views, strength=2.0)
    assert mvh.load(path, energy=template).energy_.mean[0] == 3
    assert template.mean[0] == 0
    mvh.EnergyModel(energy, options={"strength": 2.0}, scale=False).fit(X).save(path)
    assert mvh.load(path, energy=Shrunk).energy_.strength == 2
    with pytest.raises(ValueError, match="can't change an instance"):
        mvh.EnergyModel(energy, options={"strength": 1.0}, scale=False).fit(X)


def test_a_wrapped_energy_keeps_the_inference_that_it_was_trained_for():
    old = pickle.loads((Path(__file__).parents[1] / "saved" / "pickles-1" / "rbm.fitted.pickle").read_bytes())
    wrapped = mvh.EnergyModel(old.energy_).fit(training_views())
    assert wrapped.inference_ == "first_release"
    assert_allclose(answer(wrapped, "mean"), answer(old, "mean"), atol=1e-6)


def test_a_wrapped_energy_keeps_its_calibrated_deviations():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 6, (120, 1))
    views = {name: np.sin(angle * [1, 2, 3] + i) + 0.1 * rng.normal(size=(120, 3)) for i, name in enumerate("ab")}
    model = mvh.zoo.MultiViewHarmonium(2, 1, random_state=0).fit(views)
    assert np.any(model._corrections["b"])
    wrapped = mvh.EnergyModel(model.energy_).fit(views)
    assert_allclose(wrapped.predict(views, "b", return_std=True), model.predict(views, "b", return_std=True), atol=1e-5)


def test_a_trainer_that_adds_the_penalty_itself_has_it_once():
    class Hundred(Squares):
        def penalty(self):
            return 100.0

    class OnlyPenalty:
        def init(self, key, energy, batch):
            return None

        def loss(self, key, energy, carry, batch):
            return jnp.asarray(energy.penalty()), carry

    assert_allclose(descent(Hundred, trainer=OnlyPenalty(), epochs=1).fit(X).history_["loss"], 100)
