"""Bounded counts."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import BinomialLogits, Distribution

from mvh.families.base import MIN_MARGIN, Family, Natural, keep_nan, positive_integer
from mvh.families.poisson import log_poisson


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Binomial(Family):
    """Counts of successes in a fixed number of trials. The field is the log-odds of a success.

    Args:
        n: the number of units, or their shape.
        trials: the number of trials, which is the largest count.

    Examples:
        >>> Binomial(1, trials=6).mean(Natural(jnp.zeros(1))).tolist()
        [3.0]
    """

    trials: int

    discrete = True

    def __init__(self, n: int | Sequence[int], *, trials: int) -> None:
        super().__init__(n)
        object.__setattr__(self, "trials", positive_integer(trials, "Binomial's trials"))

    @property
    def n_values(self) -> int:
        return self.trials + 1

    def log_base(self, x: Array) -> Array:
        log_choose = math.lgamma(self.trials + 1) - gammaln(x + 1.0) - gammaln(self.trials - x + 1.0)
        return jnp.where((x < 0) | (x > self.trials), -jnp.inf, log_choose)

    def log_prob(self, natural: Natural, x: Array) -> Array:
        # Written as two Poisson counts conditioned on their sum. The textbook form has large terms that cancel.
        n = self.trials
        log_n = math.log(n)
        successes = log_poisson(log_n + jax.nn.log_sigmoid(natural.field), x)
        failures = log_poisson(log_n + jax.nn.log_sigmoid(-natural.field), n - x)
        return successes + failures - (n * log_n - n - math.lgamma(n + 1))

    def log_partition(self, natural: Natural) -> Array:
        return self.trials * jax.nn.softplus(natural.field)

    def mean(self, natural: Natural) -> Array:
        return self.trials * jax.nn.sigmoid(natural.field)

    def variance(self, natural: Natural) -> Array:
        return self.mean(natural) * jax.nn.sigmoid(-natural.field)

    def sample(self, key: Array, natural: Natural) -> Array:
        field = jax.lax.stop_gradient(natural.field)
        # Count the rarer outcome, because a probability near 1 would lose its precision.
        probability = jnp.fmax(jax.nn.sigmoid(-jnp.abs(field)), 1e-30)
        rare = jax.random.binomial(key, self.trials, probability, dtype=field.dtype)
        return keep_nan(jnp.where(field > 0, self.trials - rare, rare), field)

    def distribution(self, natural: Natural) -> Distribution:
        return BinomialLogits(natural.field, self.trials)

    def match(self, mean: Array, variance: Array) -> Natural:
        successes = jnp.maximum(mean, MIN_MARGIN)
        failures = jnp.maximum(self.trials - mean, MIN_MARGIN)
        return Natural(jnp.log(successes) - jnp.log(failures))
