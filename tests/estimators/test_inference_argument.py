import pickle

import jax
import numpy as np
import pytest

import mvh

RNG = np.random.default_rng(0)
SIGNAL = RNG.normal(size=(200, 1))
VIEWS = {name: SIGNAL + 0.3 * RNG.normal(size=(200, 2)) for name in "xy"}


def rbm(n_hidden, **arguments):
    return mvh.EnergyModel(mvh.zoo.RBM.Energy, options={"n_hidden": n_hidden}, random_state=0, **arguments)


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
def test_the_fitted_method_is_stored_and_can_be_overridden(tmp_path):
    model = rbm(10, epochs=0).fit(VIEWS)
    model.energy_ = jax.tree.map(lambda x: x + RNG.normal(0, 0.3, x.shape) * (x.ndim == 2), model.energy_)
    exact = model.predict(VIEWS, "y")
    model.save(tmp_path / "model.mvh")
    loaded = mvh.load(tmp_path / "model.mvh")
    assert model.inference_ == loaded.inference_ == "exact"
    np.testing.assert_allclose(loaded.predict(VIEWS, "y"), exact, atol=1e-5)

    del loaded.inference_
    old = pickle.loads(pickle.dumps(loaded))
    assert old.inference_ == "first_release" and abs(old.predict(VIEWS, "y") - exact).max() > 1e-3
    np.testing.assert_allclose(old.set_params(inference="exact").predict(VIEWS, "y"), exact, atol=1e-5)


def test_a_method_that_cannot_work_is_refused_before_training():
    with pytest.raises(ValueError, match="inference='exact' can't"):
        rbm(17, inference="exact").fit(VIEWS)
    with pytest.raises(ValueError, match="inference must be"):
        rbm(17, inference="fast").fit(VIEWS)
