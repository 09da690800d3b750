"""An interrupted fit resumes to the same result, and only with the same data and settings."""

import dataclasses
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import optax
import pytest

import mvh
from mvh.estimators import checkpoints, energy_model
from mvh.estimators.saving import named_arrays
from mvh.estimators.settings import describe_settings
from mvh.training.initializers import Initialization, Initializer, OwnMethod
from mvh.training.loop import TrainLoop
from tests.training.helpers import DataEnergy, Squares, Wings, two_views

DATA = two_views(120)
ONE_VIEW = {"x": DATA["x"][:, :2]}
pytestmark = pytest.mark.filterwarnings("ignore::mvh.FitWarning")


def wings(**changes):
    return mvh.EnergyModel(Wings, **{"options": {"n_hidden": 2}, "trainer": mvh.PCD()} | changes)


def squares(**changes):
    return mvh.EnergyModel(Squares, **{"trainer": DataEnergy(noise=1.0), "epochs": 300, "random_state": 0} | changes)


def assert_same(first, second):
    np.testing.assert_equal(named_arrays(first.energy_), named_arrays(second.energy_))
    np.testing.assert_equal(first.history_, second.history_)


def watch_chunks(monkeypatch, action):
    """Call `action(steps taken)` after each chunk of steps, and write the checkpoint whenever it changes."""
    advance, taken = TrainLoop.advance, [0]

    def watched(*arguments):
        for state, losses in advance(*arguments):
            taken[0] += len(losses)
            action(taken[0])
            yield state, losses

    monkeypatch.setattr(TrainLoop, "advance", watched)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 0)
    return taken


def interrupt(monkeypatch, model, data, after):
    def press_ctrl_c(taken):
        if taken > after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch_chunks(patch, press_ctrl_c)
        patch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 1e9)
        model.fit(data)


@pytest.mark.parametrize(("epochs", "longest_repeat"), [(500, 1500), (None, 1500), (None, 10)])
def test_ctrl_c_at_any_stage_resumes_to_the_same_result(epochs, longest_repeat, tmp_path, monkeypatch):
    def train_config(model, default, energy):
        return dataclasses.replace(default, longest_repeat=longest_repeat)

    monkeypatch.setattr(mvh.EnergyModel, "_train_config", train_config)
    with monkeypatch.context() as patch:
        total = watch_chunks(patch, lambda taken: None)
        unbroken = wings(epochs=epochs, random_state=0).fit(DATA)
    for after in (150, total[0] - 1):
        model = wings(epochs=epochs, random_state=0, checkpoint=tmp_path / str(after))
        interrupt(monkeypatch, model, DATA, after)
        with monkeypatch.context() as patch:
            taken = watch_chunks(patch, lambda taken: None)
            assert_same(model.fit(DATA), unbroken)
        assert taken[0] <= total[0] - after + 100


def test_a_carried_random_key_resumes_too(tmp_path, monkeypatch):
    model = squares(checkpoint=tmp_path / "fit")
    interrupt(monkeypatch, model, ONE_VIEW, 150)
    assert_same(model.fit(ONE_VIEW), squares().fit(ONE_VIEW))


@pytest.mark.parametrize("validation", [None, {"x": ONE_VIEW["x"][:30]}])
def test_more_epochs_give_what_an_unbroken_longer_run_gives(validation, tmp_path, monkeypatch):
    model = squares(checkpoint=tmp_path / "fit")
    model.set_params(epochs=110, callback=lambda step, energy, metrics: True).fit(ONE_VIEW, validation=validation)
    done = model.history_["step"][-1]
    taken = watch_chunks(monkeypatch, lambda taken: None)
    for epochs in (115, 120, 300, 300):
        model.set_params(epochs=epochs, callback=None).fit(ONE_VIEW, validation=validation)
    assert done + taken[0] == 360
    assert_same(model, squares().fit(ONE_VIEW, validation=validation))
    with pytest.raises(ValueError, match="epochs was 300, and is now 120"):
        model.set_params(epochs=120).fit(ONE_VIEW, validation=validation)
    with pytest.raises(ValueError, match="other validation rows"):
        model.set_params(epochs=300).fit(ONE_VIEW, validation=ONE_VIEW)
    with pytest.raises(ValueError, match="other initial parameters"):
        model.set_params(warm_start=True).fit(ONE_VIEW, validation=validation)


def test_a_fit_that_the_first_release_began_keeps_that_releases_initialiser(tmp_path, monkeypatch):
    class Hooked(Squares):
        initialize = mvh.extend.initialize_terms

    with monkeypatch.context() as patch:
        patch.setattr(mvh, "__version__", "0.1.0")
        patch.setattr(energy_model, "initializer_of", None)
        for energy, kind in (Squares, Initializer), (Hooked, OwnMethod):
            model = squares(epochs=0, checkpoint=tmp_path / "fit").set_params(energy=energy)
            with mock.patch.object(energy_model, "Initialization", wraps=Initialization) as spy:
                model.fit(ONE_VIEW)
            assert type(spy.call_args.args[2]) is kind
    assert not checkpoints.Checkpoint(tmp_path / "fit", model, model._encode(ONE_VIEW)).from_first_release
    assert not checkpoints.Checkpoint(None, model, {}).from_first_release


def fit_until_killed(path):
    """Run in another process, which stalls in mid-fit and says so."""

    def stall(taken):
        if taken > 150:
            print("stalled", flush=True)
            sys.stdin.read()

    watch_chunks(pytest.MonkeyPatch(), stall)
    wings(checkpoint=path).fit(DATA)


def test_a_killed_process_with_no_seed_resumes_to_its_own_result(tmp_path, monkeypatch):
    path = tmp_path / "fit"
    code = f"from tests.estimators.test_checkpoints import fit_until_killed; fit_until_killed({str(path)!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True, **pipes) as process:
        said = process.stdout.readline()
        process.kill()
    assert (said, process.returncode) == ("stalled\n", -signal.SIGKILL)
    taken = watch_chunks(monkeypatch, lambda taken: None)
    resumed, rest = wings(checkpoint=path).fit(DATA), taken[0]
    assert_same(resumed, wings(random_state=resumed.seed_).fit(DATA))
    assert taken[0] - 2 * rest == 150


def test_other_data_settings_and_files_are_refused_and_left_alone(tmp_path):
    path = tmp_path / "fit"
    model = squares(checkpoint=path).fit(ONE_VIEW)
    before = path.read_bytes()
    for data in ({"x": ONE_VIEW["x"][::-1]}, {"x": 2 * ONE_VIEW["x"]}):
        with pytest.raises(ValueError, match=r"other data.*delete it"):
            model.fit(data)
    for change in ({"epochs": 299}, {"random_state": 1}, {"trainer": DataEnergy(2.0)}, {"optimizer": optax.sgd(1)}):
        with pytest.raises(ValueError, match=f"other settings: {next(iter(change))} was"):
            squares(checkpoint=path, **change).fit(ONE_VIEW)
    assert path.read_bytes() == before
    model.set_params(trainer=None).save(path)
    with pytest.raises(ValueError, match="a saved model, not a checkpoint"):
        model.fit(ONE_VIEW)


def test_settings_that_are_code_count_by_what_they_do():
    def define(size):
        class Sized(Wings):
            def __init__(self, views, *, rngs, n_hidden=size):
                super().__init__(views, rngs=rngs, n_hidden=n_hidden)

        return Sized

    def described(size, rate):
        return describe_settings(mvh.EnergyModel(define(size), optimizer=optax.adam(optax.linear_schedule(rate, 0, 9))))

    assert described(3, 0.1) == described(3, 0.1)
    assert described(3, 0.2) != described(3, 0.1) != described(4, 0.1)


def test_a_bad_path_is_found_before_training(tmp_path, monkeypatch):
    monkeypatch.delattr(TrainLoop, "begin")
    for path, message in [
        (tmp_path / "no" / "fit", "doesn't exist"),
        (tmp_path, "a folder"),
        (True, "must be the path"),
    ]:
        with pytest.raises(ValueError, match=message):
            squares(checkpoint=path).fit(ONE_VIEW)
