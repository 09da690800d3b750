import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mvh
from mvh.training.sharding import chosen_devices
from tests.training.four_devices import POINTS
from tests.training.helpers import DataEnergy, Squares

pytestmark = pytest.mark.filterwarnings("ignore::mvh.FitWarning")


def test_four_devices_share_the_work_and_give_the_model_of_one(tmp_path):
    code = "import sys; from tests.training.four_devices import main; main(sys.argv[1])"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], env=env, check=True)

    data = POINTS
    expected = mvh.EnergyModel(Squares, trainer=DataEnergy(), epochs=3, random_state=0).fit(data)
    for model in (mvh.load(tmp_path / "model", energy=Squares), pickle.loads((tmp_path / "pickle").read_bytes())):
        np.testing.assert_allclose(model.energy_.mean[...], expected.energy_.mean[...], atol=1e-5)
        np.testing.assert_allclose(
            model.impute({"x": [[np.nan, 0]]})["x"], expected.impute({"x": [[np.nan, 0]]})["x"], atol=1e-5
        )
        if jax.device_count() == 1:
            with pytest.raises(ValueError, match=r"no device 'cpu:1' here.*Set devices anew"):
                model.fit(data)


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        *((value, "must be None, a number") for value in (0, -1, True, 1.5, "gpu", [], {}, [0])),
        (10_000, "JAX has only"),
        (jax.devices()[:1] * 2, "distinct"),
    ],
)
@pytest.mark.parametrize("model", [mvh.zoo.MultiViewHarmonium, mvh.zoo.RDBN])
def test_bad_devices_are_refused_before_any_work(model, devices, message):
    with pytest.raises(ValueError, match=message):
        model(devices=devices).fit(None)


def test_the_default_device_alone_takes_the_plain_path():
    assert chosen_devices(None) == chosen_devices(1) == chosen_devices(jax.devices()[:1]) == ()
