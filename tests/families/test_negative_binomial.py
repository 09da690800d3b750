import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import mvh


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(-5, 12), st.sampled_from([0.05, 2.0, 300.0]), st.floats(0.01, 0.99))
def test_it_agrees_with_scipy_at_any_mean(log_mean, concentration, quantile):
    family = mvh.NegativeBinomial(1, concentration=concentration)
    law = stats.nbinom(concentration, concentration / (concentration + np.exp(log_mean)))
    x, predictor = jnp.array([law.ppf(quantile)]), jnp.array([log_mean])
    np.testing.assert_allclose(family._log_prob_at_predictor(predictor, x), law.logpmf(x), atol=5e-3)
    np.testing.assert_allclose(np.ravel(family._moments_at_predictor(predictor)), law.stats(), rtol=1e-4)
    if log_mean < 5:
        natural = family._from_predictor(predictor)
        np.testing.assert_allclose(family.log_prob(natural, x), law.logpmf(x), atol=2e-3)
        np.testing.assert_allclose([family.mean(natural)[0], family.variance(natural)[0]], law.stats(), rtol=1e-3)


def test_the_derivatives_in_the_predictor_and_the_concentration():
    x, predictor = jnp.array([0.0, 3.0, 500.0]), jnp.array([0.3, -1.0, 6.0])

    def log_prob(predictor, concentration):
        return stats.nbinom.logpmf(x, concentration, concentration / (concentration + np.exp(np.float64(predictor))))

    at, h = np.asarray(predictor, float), 1e-3
    slope, curvature = mvh.NegativeBinomial(3)._derivatives_at_predictor(predictor, x)
    np.testing.assert_allclose(slope, (log_prob(at + h, 2) - log_prob(at - h, 2)) / (2 * h), atol=1e-4)
    second = (log_prob(at + h, 2) - 2 * log_prob(at, 2) + log_prob(at - h, 2)) / h**2
    np.testing.assert_allclose(curvature, -second, atol=1e-4)
    found = jax.grad(lambda r: mvh.NegativeBinomial(3)._with_learned(r)._log_prob_at_predictor(predictor, x).sum())
    np.testing.assert_allclose(
        found(jnp.full(3, 2.0)), (log_prob(at, 2 + h) - log_prob(at, 2 - h)) / (2 * h), atol=1e-4
    )


def test_a_concentration_must_be_positive():
    with pytest.raises(ValueError, match="concentration must be a positive number"):
        mvh.NegativeBinomial(2, concentration=0)
