"""Every registered energy model's training step is lowered for CUDA and TPU. Nothing is compiled or run there."""

import contextlib

import jax
import numpy as np
import pytest

import mvh
from mvh.estimators.fitting import Fitting
from mvh.estimators.registry import model_class, model_names
from mvh.training.loop import take_steps
from tests.estimators.test_conformance import MODELS

RNG = np.random.default_rng(0)
DATA = {"image": RNG.normal(size=(12, 3, 3)), "tags": RNG.random((12, 2)) < 0.5}
TRAINED = [name for name in model_names() if issubclass(model_class(name), mvh.EnergyModel | mvh.Stack)]
OTHER_TRAINERS = [mvh.CD(), mvh.PCD(), mvh.ParallelTempering()]


class LoweredError(Exception):
    """Ends a fit once its step has been lowered."""


def lowered(model, monkeypatch):
    """The first training step that the model's fit would take."""
    train, found = Fitting.train, []

    def lower(fitting, model):
        if fitting.config.epochs == 0:
            return train(fitting, model)
        loop = fitting.loop()
        state, batches = jax.eval_shape(loop.begin, model), loop.loader.batches(0, 2)
        arguments = loop.key, state, batches, 0, 1.0, loop._snapshot, loop.optimizer, None, 2
        found.append(jax.export.export(take_steps, platforms=("cuda", "tpu"))(*arguments))
        raise LoweredError

    monkeypatch.setattr(Fitting, "train", lower)
    with contextlib.suppress(LoweredError):
        model.fit(DATA)
    (exported,) = found
    assert exported.platforms == ("cuda", "tpu")
    return exported.mlir_module()


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
@pytest.mark.parametrize("name", TRAINED)
def test_a_models_own_step(name, monkeypatch):
    """For a stack that is fine-tuning. Its layers are other models of the zoo."""
    model = model_class(name)(**MODELS[name].arguments if name in MODELS else {})
    changes = {"fine_tune": 1, "epochs": 0} if isinstance(model, mvh.Stack) else {"epochs": 1}
    changes |= {"trainer": None, "target": "tags" if name.startswith("conditional") else None}
    changes |= {"sequences": None} if hasattr(model, "sequences") else {}
    text = lowered(model.set_params(**changes), monkeypatch)
    assert "stablehlo.while" in text and "stablehlo.dot_general" in text


@pytest.mark.parametrize("trainer", OTHER_TRAINERS, ids=lambda trainer: type(trainer).__name__)
def test_each_trainers_step(trainer, monkeypatch):
    assert "stablehlo.while" in lowered(mvh.zoo.RBM(2, trainer=trainer, epochs=1), monkeypatch)
