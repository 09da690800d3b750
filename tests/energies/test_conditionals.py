import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from mvh.energies.conditionals import conditional
from mvh.errors import DivergenceError
from mvh.families import Gaussian, NoisyReLU
from tests.energies.helpers import CASES, B, Formula, G, half, solved

CLOSED = [(case, name) for case in CASES for name in "xh" if CASES[case].kind(name) != "generic"]


@pytest.mark.parametrize("case", sorted({case for case, _ in CLOSED}))
def test_closed_forms_match_brute_force(case):
    energy, joint = solved(case)
    rows, names = joint.draw(6), [name for other, name in CLOSED if other == case]

    @jax.jit
    def log_densities(energy, state):
        return {name: conditional(energy, name, state).log_prob(state[name]).reshape(6, -1).sum(1) for name in names}

    for name, found in log_densities(energy, joint.state(rows)).items():
        mass = joint.log_mass - special.logsumexp(joint.log_mass, "xh".index(name), keepdims=True)
        width = 0 if energy.blocks[name].discrete else joint.log_weights[name][rows[name]]
        np.testing.assert_allclose(found, mass[rows["x"], rows["h"]] - width, atol=2e-4)


def test_no_closed_form_names_the_operation():
    with pytest.raises(ValueError, match=r"'x' has no closed-form conditional.*abs"):
        conditional(CASES["abs"].build(), "x", {"h": np.zeros((1, 2))})


def test_own_values_are_ignored_and_integers_are_accepted():
    energy = CASES["bernoulli"].build()
    law = conditional(energy, "h", {"x": [[1, 0]], "h": np.full((7, 2), np.nan)})
    np.testing.assert_allclose(law.mean[0], special.expit(-energy.w[0] - energy.b[...]), rtol=1e-5)


def test_a_lone_matrix_shaped_block_gives_a_flat_multivariate_normal():
    energy = Formula(lambda p, x: half(x - p.w) + half(x.sum() - p.w.sum()), {"x": Gaussian((2, 2))})
    law = conditional(energy, "x", {"x": np.zeros((3, 2, 2))})
    assert (law.batch_shape, law.event_shape) == ((3,), (4,))
    np.testing.assert_allclose(law.mean[0], energy.w[...].ravel(), atol=1e-5)
    np.testing.assert_allclose(law.covariance_matrix.reshape(-1, 4, 4)[0], np.linalg.inv(np.eye(4) + 1), atol=1e-5)


def test_noisy_relu_gets_its_own_distribution():
    energy = Formula(lambda p, x, h: half(h) - 50 * x @ h, {"x": B}, {"h": NoisyReLU(2)})
    np.testing.assert_allclose(conditional(energy, "h", {"x": [[1, 1]]}).mean, 50, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "state", "message"),
    [
        ("z", {"x": np.zeros((1, 2))}, "'z', which is not a block"),
        ("h", {}, "lacks the block 'x'"),
        ("h", {"x": np.zeros((1, 2)), "y": 0}, "'y', which is not a block"),
        ("h", {"x": np.zeros(2)}, r"shape \(2,\).*needs \(rows, 2\)"),
        ("h", {"x": np.zeros((3, 1))}, r"shape \(3, 1\)"),
        ("h", {"x": np.array([[0, 0], [0, np.nan]])}, "NaN or infinity in row 1"),
    ],
)
def test_bad_arguments(name, state, message):
    with pytest.raises(ValueError, match=message):
        conditional(CASES["bernoulli"].build(), name, state)


@pytest.mark.parametrize(
    ("family", "function"),
    [
        (G, lambda p, x, h: x @ h),
        (G, lambda p, x, h: (0.5 - h) @ x**2),
        (G, lambda p, x, h: half(x) + 3 * h[0] * x[0] * x[1]),
        (B, lambda p, x, h: x @ jnp.sqrt(0.5 - h)),
    ],
    ids=["zero precision", "negative precision", "indefinite precision", "NaN field"],
)
def test_improper_conditionals_raise_or_are_nan_under_jit(family, function):
    energy, state = Formula(function, {"x": family}, {"h": B}), {"h": np.ones((1, 2))}
    with pytest.raises(DivergenceError, match="conditional of 'x' is not a distribution in row 0"):
        conditional(energy, "x", state)
    assert np.isnan(jax.jit(lambda energy: conditional(energy, "x", state).mean)(energy)).all()
