"""The factorisation that inference maps over rows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from mvh.inference.cholesky import inverse_cholesky

RNG = np.random.default_rng(0)
ROOTS = RNG.normal(size=(2, 3, 4, 9))
MATRICES = (ROOTS @ ROOTS.mT).astype(np.float32)


def test_it_inverts_numpys_factor_and_is_nan_for_an_improper_matrix():
    assert_allclose(inverse_cholesky(MATRICES), np.linalg.inv(np.linalg.cholesky(MATRICES)), atol=1e-5)
    assert np.isnan(np.diagonal(inverse_cholesky(-MATRICES[0, 0]))).all()


def test_its_derivatives_are_those_of_jaxs_own_routines():
    weights = RNG.normal(size=MATRICES.shape)

    def derivatives(function):
        gradient = jax.grad(lambda x: jnp.sum(weights * function(x)))
        return jax.jvp(gradient, (MATRICES,), (MATRICES[::-1],))

    expected = derivatives(lambda x: jnp.linalg.inv(jnp.linalg.cholesky(x)))
    assert_allclose(derivatives(inverse_cholesky), expected, atol=1e-4, rtol=1e-3)


def test_a_cpu_gets_no_batch_for_lapack_which_could_deadlock():
    gradient = jax.grad(lambda x: jnp.sum(inverse_cholesky(x) ** 2))
    text = jax.jit(jax.vmap(gradient)).trace(MATRICES).lower(lowering_platforms=("cpu",)).as_text()
    calls = [line for line in text.splitlines() if "custom_call @lapack" in line]
    assert calls and {shape for line in calls for shape in re.findall(r"tensor<([\dx]+)xf32>", line)} == {"4x4"}
