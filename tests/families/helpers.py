"""The one table of families that feeds every generic test, with SciPy's version of each distribution."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from mvh.families import Bernoulli, Binomial, Categorical, Gaussian, Natural, NoisyReLU, Poisson, TruncatedGaussian

N = 8
PRECISION = 4.0
SPREAD = np.array([-6.0, -2.0, -0.5, 0.0, 0.3, 1.0, 2.5, 6.0])
TAILS = np.array([-60.0, -26.4, -6.1, -5.9, -1.0, 0.0, 3.0, 40.0])


def truncated_normal(field):
    return stats.truncnorm(-field / PRECISION**0.5, np.inf, field / PRECISION, PRECISION**-0.5)


def normal(field):
    return stats.norm(field / PRECISION, PRECISION**-0.5)


# family, fields to test at, field -> SciPy's distribution
# (for NoisyReLU, before rectifying; for Categorical, that of each element)
TABLE = [
    (Bernoulli(N), SPREAD, lambda f: stats.bernoulli(special.expit(f))),
    (Gaussian(N), TAILS, normal),
    (TruncatedGaussian(N), TAILS, truncated_normal),
    (NoisyReLU(N), SPREAD, normal),
    (Poisson(N), np.array([-4.0, -0.5, 1.0, 2.3, 4.0, 6.9, 6.91, 14.0]), lambda f: stats.poisson(np.exp(f))),
    (Binomial(N, trials=5), SPREAD, lambda f: stats.binom(5, special.expit(f))),
    (Binomial(N, trials=100_000), 2 * SPREAD, lambda f: stats.binom(100_000, special.expit(f))),
    (Categorical(2, classes=4), SPREAD.reshape(2, 4), lambda f: stats.bernoulli(special.softmax(f, -1))),
]

every_family = pytest.mark.parametrize("family", [row[0] for row in TABLE], ids=repr)
every_law = pytest.mark.parametrize(("family", "field", "law"), TABLE, ids=[repr(row[0]) for row in TABLE])


def natural(family, field, precision=PRECISION):
    field = jnp.asarray(np.asarray(field, np.float32))
    return Natural(field, jnp.asarray(np.full(field.shape, precision, np.float32)) if family.quadratic else None)
