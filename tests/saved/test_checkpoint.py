"""Checkpoints that earlier releases wrote in mid-fit must resume. Never regenerate them."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mvh
from mvh._compat import FIRST_ARGUMENTS
from mvh.estimators.settings import changed_settings, describe_settings
from mvh.training.loop import TrainLoop
from tests.saved.answers import training_views
from tests.saved.interrupted import FITS, STEPS_BEFORE_INTERRUPTION, outcome

FOLDER = Path(__file__).parent / "checkpoints-1"
pytestmark = pytest.mark.filterwarnings("ignore::mvh.FitWarning")


def views():
    """Made by arithmetic that is the same on every machine."""
    values = (np.arange(150).reshape(50, 3) ** 2 % 97) / 7 + [0, 100, -3]
    values[3, 1] = np.nan
    return {"a": pd.DataFrame(values, columns=["p", "q", "r"]).assign(kind=np.where(values[:, 0] > 6, "hi", "lo"))}


def model(path):
    return mvh.zoo.RBM(2, trainer=mvh.PCD(), epochs=150, checkpoint=path, random_state=0)


def test_it_goes_on_from_step_100_with_the_same_data_and_no_other(tmp_path, monkeypatch):
    path, starts = shutil.copy(Path(__file__).parent / "format-1" / "rbm.ckpt", tmp_path), []
    with pytest.raises(ValueError, match="other data"):
        model(path).fit({"a": views()["a"].assign(p=lambda frame: frame["p"] + 1e-9)})

    def advance(loop, state, start, stop):
        starts.append((start, stop))
        raise KeyboardInterrupt  # Which writes the file anew.

    monkeypatch.setattr(TrainLoop, "advance", advance)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model(path).fit(views())
    assert starts == [(100, 150)] * 2


@pytest.mark.parametrize("name", FITS)
def test_it_reaches_the_result_of_that_releases_unbroken_fit(name, tmp_path, monkeypatch):
    """So the rows that were held out, and the order of the batches, must be those that the fit began with."""
    advance, starts = TrainLoop.advance, []

    def watched(loop, state, start, stop):
        starts.append(start)
        return advance(loop, state, start, stop)

    monkeypatch.setattr(TrainLoop, "advance", watched)
    found = outcome(FITS[name](shutil.copy(FOLDER / f"{name}.ckpt", tmp_path)).fit(training_views()))
    assert starts[0] >= STEPS_BEFORE_INTERRUPTION
    for what, numbers in json.loads((FOLDER / "expected.json").read_text())[name].items():
        assert_allclose(found[what], numbers, atol=2e-3, err_msg=what)


class ResumedError(Exception):
    """Ends a fit once its checkpoint has been accepted."""


def stop_at_the_first_step(monkeypatch):
    def begin(loop, model):
        raise ResumedError

    monkeypatch.setattr(TrainLoop, "begin", begin)


def add_argument(cls, monkeypatch):
    """Give a class the argument `novelty=1`, as a later release might."""
    construct, signature = cls.__init__, inspect.signature(cls.__init__)

    def with_novelty(self, *arguments, novelty=1, **named):
        construct(self, *arguments, **named)
        self.novelty = novelty

    added = inspect.Parameter("novelty", inspect.Parameter.KEYWORD_ONLY, default=1)
    with_novelty.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(cls, "__init__", with_novelty)


def test_a_later_argument_of_a_model_its_layer_or_its_trainer_counts_only_if_it_is_set(tmp_path, monkeypatch):
    path = shutil.copy(FOLDER / "stack.ckpt", tmp_path)
    stop_at_the_first_step(monkeypatch)
    for cls in mvh.Stack, mvh.zoo.RBM, mvh.MultiPrediction:
        add_argument(cls, monkeypatch)
    stack = FITS["stack"](path)
    with pytest.raises(ResumedError):
        stack.fit(training_views())
    for part, setting in (stack, "novelty"), (stack.layers[0], "layers"), (stack.layers[0].trainer, "layers"):
        part.set_params(novelty=2)
        with pytest.raises(ValueError, match=f"other settings: {setting} was"):
            stack.fit(training_views())
        part.set_params(novelty=1)


@pytest.mark.parametrize("cls", [mvh.Stack, mvh.zoo.RBM, mvh.CD])
def test_the_same_holds_for_classes_that_are_newer_than_the_first_release(cls, monkeypatch):
    def stack():
        return mvh.Stack([mvh.zoo.RBM(2, trainer=mvh.CD())])

    monkeypatch.delitem(FIRST_ARGUMENTS, cls.__name__, raising=False)
    stored = describe_settings(stack())
    add_argument(cls, monkeypatch)
    model = stack()
    assert changed_settings(stored, model) == []
    (part,) = (part for part in (model, model.layers[0], model.layers[0].trainer) if type(part) is cls)
    part.set_params(novelty=2)
    assert len(changed_settings(stored, model)) == 1


def test_an_argument_that_the_file_has_is_compared_even_at_its_default(tmp_path):
    model = FITS["early-stopping"](shutil.copy(FOLDER / "early-stopping.ckpt", tmp_path))
    with pytest.raises(ValueError, match="batch_size was 10, and is now None"):
        model.set_params(batch_size=None).fit(training_views())


def test_a_checkpoint_from_a_newer_release_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(mvh, "__version__", "0.0.12")
    with pytest.raises(ValueError, match=r"newer mvh 0\.1\.0.*Upgrade"):
        FITS["stack"](shutil.copy(FOLDER / "stack.ckpt", tmp_path)).fit(training_views())
