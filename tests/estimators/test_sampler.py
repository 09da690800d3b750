"""A model's `sampler` reaches its training, its predictions and its draws."""

import jax.numpy as jnp
import numpy as np
import pytest

import mvh
from mvh.estimators.checkpoints import Checkpoint
from mvh.training.contrastive import WithKernels
from tests.inference.test_own_kernels import Independence
from tests.training.helpers import Wings, two_views

pytestmark = pytest.mark.filterwarnings("ignore::mvh.FitWarning")
DATA = two_views(20)


class Zeros(Independence):
    """Not a valid kernel, so that its use shows."""

    def step(self, key, log_density, x, state):
        return jnp.zeros_like(x), state


def test_a_models_kernel_is_used_in_place_of_enumeration_and_is_not_saved(tmp_path):
    model = mvh.EnergyModel(Wings, options={"n_hidden": 2}, epochs=0, sampler={"shared": Zeros()}).fit(DATA)
    assert not np.any(model.transform(DATA))
    config = model._config(model.energy_, "random", mvh.extend.Encoded(DATA), naive=True)
    assert config.trainer.likelihood.sampler is model.sampler

    model.save(tmp_path / "model.mvh")
    loaded = mvh.load(tmp_path / "model.mvh", energy=Wings)
    assert np.all(loaded.transform(DATA))
    with pytest.raises(ValueError, match=r"sampler \(Zeros\) could not be saved"):
        loaded.fit(DATA)


def test_a_sampler_that_could_not_be_honoured_is_refused():
    with pytest.raises(ValueError, match="`sampler` names 'h'"):
        mvh.EnergyModel(Wings, sampler={"h": Zeros()}).fit(DATA)
    with pytest.raises(ValueError, match="can't use a layer's sampler"):
        mvh.Stack([mvh.EnergyModel(Wings, sampler={"x": Zeros()})]).fit(DATA)


def test_a_checkpoint_without_kernel_states_resumes(tmp_path):
    model = mvh.EnergyModel(Wings, options={"n_hidden": 2}, epochs=0).fit(DATA)
    checkpoint = Checkpoint(tmp_path / "fit.ckpt", model, DATA)
    checkpoint.put("run", [{"x": 1}, 2])
    assert checkpoint.get("run", [WithKernels({"x": 0}, {"x": 0}), 0]) == [{"x": 1}, 2]
