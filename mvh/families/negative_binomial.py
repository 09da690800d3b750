"""Counts that are more dispersed than a Poisson's."""

import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betaln, digamma

from mvh.families.base import MIN_MARGIN, Family, Natural, keep_nan
from mvh.families.poisson import Poisson

_LOG_2 = math.log(2)


@jax.tree_util.register_static
class NegativeBinomial(Family):
    """Counts with mean m and variance `m + m**2 / concentration`. The data may be any non-negative reals.

    The distribution is `scipy.stats.nbinom(concentration, 1 - exp(field) / 2)`. The block's `Unary` term learns a
    concentration for each unit. Its reciprocal is often called the dispersion.

    Args:
        n: the number of units, or their shape.
        concentration: the initial value of each unit's concentration. A large one approaches the Poisson.

    Examples:
        >>> family = NegativeBinomial(1, concentration=2.0)
        >>> round(float(family.variance(family.match(jnp.array([4.0]), jnp.ones(1)))[0]), 2)
        12.0
    """

    discrete = True
    field_bounds = (-math.inf, _LOG_2)
    learned_option = "concentration"
    concentration: float

    def __init__(self, n: int | Sequence[int], *, concentration: float = 2.0) -> None:
        super().__init__(n)
        if not isinstance(concentration, numbers.Real) or not 0 < concentration < math.inf:
            raise ValueError(f"NegativeBinomial's concentration must be a positive number; got {concentration!r}.")
        self.concentration = float(concentration)

    def log_base(self, x: Array) -> Array:
        return jnp.where(x < 0, -jnp.inf, self._log_ways(x) - x * _LOG_2)

    def log_prob(self, natural: Natural, x: Array) -> Array:
        value = self._log_ways(x) + x * (natural.field - _LOG_2) - self.log_partition(natural)
        return jnp.where(x < 0, -jnp.inf, value)

    def log_partition(self, natural: Natural) -> Array:
        return -self.concentration * jax.nn.log1mexp(_LOG_2 - natural.field)

    def mean(self, natural: Natural) -> Array:
        mean = self.concentration * jnp.exp(natural.field - _LOG_2) / -jnp.expm1(natural.field - _LOG_2)
        return jnp.where(natural.field < _LOG_2, mean, jnp.nan)

    def variance(self, natural: Natural) -> Array:
        mean = self.mean(natural)
        return mean + mean**2 / self.concentration

    def sample(self, key: Array, natural: Natural) -> Array:
        gamma_key, poisson_key = jax.random.split(key)
        mean = jax.lax.stop_gradient(self.mean(natural))
        concentration = jax.lax.stop_gradient(jnp.asarray(self.concentration, mean.dtype))
        log_rate = jax.random.loggamma(gamma_key, concentration, mean.shape, mean.dtype) + jnp.log(mean / concentration)
        return keep_nan(Poisson(self.unit_shape).sample(poisson_key, Natural(log_rate)), mean)

    def match(self, mean: Array, variance: Array) -> Natural:
        return self._from_predictor(jnp.log(jnp.maximum(mean, MIN_MARGIN)))

    def _from_predictor(self, predictor: Array) -> Natural:
        """The predictor is the log of the mean. The field stays a few roundings short of its bound."""
        return Natural(_LOG_2 - jnp.maximum(jax.nn.softplus(jnp.log(self.concentration) - predictor), 3e-7))

    def _moments_at_predictor(self, predictor: Array) -> tuple[Array, Array]:
        mean = jnp.exp(jnp.minimum(predictor, 30))
        return mean, mean + mean**2 / self.concentration

    def _log_prob_at_predictor(self, predictor: Array, x: Array) -> Array:
        log_odds = predictor - jnp.log(self.concentration)
        return self._log_ways(x) - x * jax.nn.softplus(-log_odds) - self.concentration * jax.nn.softplus(log_odds)

    def _derivatives_at_predictor(self, predictor: Array, x: Array) -> tuple[Array, Array]:
        odds = jnp.exp(jnp.minimum(predictor, 30)) / self.concentration
        failure = 1 / (1 + odds)
        return (x - self.concentration * odds) * failure, (x + self.concentration) * odds * failure**2

    def _log_ways(self, x: Array) -> Array:
        x, concentration = jnp.broadcast_arrays(jnp.maximum(jnp.asarray(x, float), 0), self.concentration)
        return _log_multiset_coefficient(concentration, x)


@jax.custom_jvp
def _log_multiset_coefficient(r: Array, x: Array) -> Array:
    """The log of `Gamma(x + r) / (Gamma(r) x!)`. Three log-gammas would cancel badly where x is large."""
    return -jnp.log(x + r) - betaln(r, x + 1)


_log_multiset_coefficient.defjvps(
    lambda tangent, _, r, x: tangent * (digamma(x + r) - digamma(r)),
    lambda tangent, _, r, x: tangent * (digamma(x + r) - digamma(x + 1)),
)
