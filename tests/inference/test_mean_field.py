"""Mean field against closed forms, where its two refinements make it exact or find a mode."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import expit

import mvh
from mvh.extend import posterior_for

W = np.array([1.5, -2.0, 1.0], np.float32)
VARIANCE = np.array([0.5, 1.0, 2.0], np.float32)


class OneUnit(mvh.Energy):
    def __init__(self):
        self.visible, self.hidden = {"x": mvh.Gaussian(3)}, {"h": mvh.Bernoulli(1)}

    def energy(self, s):
        return jnp.sum(s["x"] ** 2 / (2 * VARIANCE)) - (s["x"] @ W - 3) * s["h"][0]


class Bent(mvh.Energy):
    def __init__(self):
        self.visible = {"x": mvh.Gaussian(1), "y": mvh.Gaussian(1)}

    def energy(self, s):
        return jnp.sum(s["x"] ** 2 + 2 * s["y"] ** 2 - 3 * s["x"] * jnp.tanh(s["y"]))


def test_a_unit_is_not_confirmed_by_its_own_prediction():
    x = np.array([[0.5, np.nan, np.nan], [np.nan, -0.5, 0.3], [np.nan, np.nan, np.nan]], np.float32)
    missing = np.isnan(x)
    on = expit(np.nan_to_num(x) @ W - 3 + 0.5 * missing @ (VARIANCE * W**2))
    posterior = posterior_for(OneUnit(), {"x": np.zeros(3)}, sweeps=20, inference="mean_field")
    means = posterior.moments({"x": x}, ("x", "h")).means
    assert_allclose(means["h"][:, 0], on, atol=1e-4)
    assert_allclose(means["x"], np.where(missing, on[:, None] * VARIANCE * W, x), atol=1e-3)


def test_a_block_with_no_closed_form_goes_to_its_mode():
    x = np.array([[-1.0], [0.4], [2.0]], np.float32)
    modes = [minimize_scalar(lambda y, a=a: 2 * y**2 - 3 * a * np.tanh(y)).x for a in x[:, 0]]
    posterior = posterior_for(Bent(), {"x": np.zeros(1), "y": np.zeros(1)}, sweeps=30, inference="mean_field")
    assert_allclose(posterior.moments({"x": x, "y": x * np.nan}, ("y",)).means["y"][:, 0], modes, atol=1e-3)
