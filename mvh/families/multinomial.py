"""Counts given their total: the replicated softmax of Salakhutdinov and Hinton (2009)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution, constraints

from mvh.families.base import MIN_MARGIN, Family, FamilyDistribution, Natural, extended, extra_of, positive_integer
from mvh.families.multinomial_sampler import sample_multinomial, sample_poisson
from mvh.families.poisson import MAX_LOG_RATE, log_poisson

_LOG_ZERO = -1e4
"""A log probability whose exponential is 0, and which has a gradient, unlike minus infinity."""

MAX_LOG_ODDS = 12.0
"""The missing columns of a row are expected to hold at most exp(12) counts for each observed count."""


class _Allocation(NamedTuple):
    """The further parameters of a multinomial, in the field's shape: the count to allocate, and among which columns."""

    total: Array
    free: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Multinomial(Family):
    """Counts that are conditioned on their total, such as the words of a document. The mean is total * softmax(field).

    Every row has its own total, which no update changes.

    Args:
        n: the number of columns, or their shape.
        total: the total to use when there is no row to take it from: in a hidden block, `init_state`, `conditional`
            and `log_partition`. If it is left out, the first two use the number of columns.

    Examples:
        >>> Multinomial(2, total=10).mean(Natural(jnp.zeros(2))).round(3).tolist()
        [5.0, 5.0]
    """

    # Each column counts as a unit, so that it can be clamped or missing. The units are not independent: the block's log
    # probability, log base measure and log normaliser are each split among its columns, and only the sum has a meaning.
    total: int | None

    discrete = True
    has_fixed_total = True

    def __init__(self, n: int | Sequence[int], *, total: int | None = None) -> None:
        super().__init__(n)
        object.__setattr__(self, "total", None if total is None else positive_integer(total, "Multinomial's total"))

    @property
    def options(self) -> dict[str, Any]:
        return {} if self.total is None else {"total": self.total}

    def log_base(self, x: Array) -> Array:
        return jnp.where(x < 0, -jnp.inf, gammaln(self._sum(x) + 1.0) / self.size - gammaln(x + 1.0))

    def log_partition(self, natural: Natural) -> Array:
        total, free = self._allocation(natural)
        return total * self._masked_logsumexp(natural.field, free) / self.size

    def log_prob(self, natural: Natural, x: Array) -> Array:
        """The log probability given the total of `x` itself, split among the free columns.

        It is computed as Poisson counts conditioned on their sum, so that no large terms cancel.
        """
        free = self._allocation(natural).free
        x = jnp.where(free, x, 0)
        total = self._sum(x)
        log_total = jnp.log(jnp.maximum(total, 1e-20))
        log_joint = log_poisson(log_total + self._log_probs(natural), x)
        log_evidence = log_poisson(log_total, total) / self._count(free)
        return jnp.where(free, log_joint - log_evidence, 0)

    def mean(self, natural: Natural) -> Array:
        return self._allocation(natural).total * jnp.exp(self._log_probs(natural))

    def variance(self, natural: Natural) -> Array:
        return -self.mean(natural) * jnp.expm1(self._log_probs(natural))

    def sample(self, key: Array, natural: Natural) -> Array:
        natural = jax.lax.stop_gradient(natural)
        log_probs = self._log_probs(natural).reshape(-1, self.size)
        total = jnp.round(self._allocation(natural).total.reshape(-1, self.size)[:, :1])
        valid = ~jnp.isnan(log_probs).any(1, keepdims=True) & (total >= 0) & (total <= math.exp(MAX_LOG_RATE))
        counts = sample_multinomial(key, jnp.where(valid, jnp.exp(log_probs), 0), jnp.where(valid, total, 0))
        return jnp.where(valid, counts, jnp.nan).reshape(natural.field.shape)

    def distribution(self, natural: Natural) -> Distribution:
        return CountsGivenTotal(self, natural)

    def match(self, mean: Array, variance: Array) -> Natural:
        """The log proportions of the mean. Its total is not a parameter."""
        floored = jnp.maximum(mean, MIN_MARGIN * jnp.minimum(jnp.maximum(self._sum(mean), 1) / self.size, 1))
        return Natural(jnp.log(floored / self._sum(floored)))

    def _condition_on(self, natural: Natural, x: Array, free: Array | bool = True) -> Natural:
        """The free columns are multinomial, with the total that they hold in `x`."""
        free = jnp.broadcast_to(free, natural.field.shape)
        total = jnp.broadcast_to(self._sum(jnp.where(free, x, 0)), free.shape)
        return extended(natural, _Allocation(total, free))

    def _declared_total(self) -> int | None:
        return self.total

    def _reference_state(self, x: Array | None = None) -> Array:
        """The state with the whole total in its first column."""
        total = self._default_total() if x is None else x.sum()
        return jnp.zeros(self.size).at[0].set(total).reshape(self.shape)

    def _round_to_support(self, x: Array) -> Array:
        return x  # Rounding each column would change the total.

    def _allocation(self, natural: Natural) -> _Allocation:
        """The total and the free columns. By default every column is free, and the total is the family's."""
        total, free = extra_of(natural) or (self._default_total(), True)
        total = jnp.broadcast_to(jnp.asarray(total, natural.field.dtype), natural.field.shape)
        free = jnp.broadcast_to(jnp.asarray(free) > 0, natural.field.shape)
        return _Allocation(total, free)

    def _log_probs(self, natural: Natural) -> Array:
        """The log softmax of the field over the free columns. If none is free, the total is 0 and any result serves."""
        free = self._allocation(natural).free
        field = natural.field - self._masked_max(natural.field, free)
        return jnp.where(free, field - self._masked_logsumexp(field, free), _LOG_ZERO)

    def _masked_logsumexp(self, field: Array, where: Array) -> Array:
        """Each row's logsumexp over the columns in `where`, with the block's axes kept at length 1."""
        peak = self._masked_max(field, where)
        return peak + jnp.log(jnp.maximum(self._sum(jnp.exp(jnp.where(where, field - peak, _LOG_ZERO))), 1e-30))

    def _masked_max(self, field: Array, where: Array) -> Array:
        """Each row's largest field among the columns in `where`, or 0 if there are none. It has no gradient."""
        peak = jnp.max(field, self._axes, keepdims=True, where=where, initial=-jnp.inf)
        return jax.lax.stop_gradient(jnp.where(peak == -jnp.inf, 0, peak))

    def _count(self, flags: Array) -> Array:
        """How many flags are set in each row, but at least 1."""
        return jnp.maximum(self._sum(flags), 1)

    def _sum(self, x: Array) -> Array:
        """Each row's sum, with the block's axes kept at length 1."""
        return jnp.sum(x, self._axes, keepdims=True)

    @property
    def _axes(self) -> tuple[int, ...]:
        """The trailing axes that belong to the block."""
        return tuple(range(-len(self.shape), 0))


class CountsGivenTotal(FamilyDistribution):
    """A multinomial distribution in which each row is one event. NumPyro's sampler slows down as the total grows."""

    family: Multinomial

    def __init__(self, family: Multinomial, natural: Natural, *, validate_args: bool | None = None) -> None:
        self.family = family
        self.natural = natural
        n_batch_axes = natural.field.ndim - len(family.shape)
        Distribution.__init__(self, natural.field.shape[:n_batch_axes], family.shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.nonnegative_integer, len(self.event_shape))

    @property
    def total_count(self) -> Array:
        return self.family._allocation(self.natural).total.max(self.family._axes)

    @property
    def probs(self) -> Array:
        return jnp.exp(self.family._log_probs(self.natural))

    def log_prob(self, value: Array) -> Array:
        axes = self.family._axes
        total = self.total_count
        has_total = jnp.abs(jnp.sum(value, axes) - total) <= 0.5 + 1e-6 * total
        return jnp.where(has_total, self.family.log_prob(self.natural, value).sum(axes), -jnp.inf)


@jax.tree_util.register_static
class PartlyObservedMultinomial(Multinomial):
    """A multinomial block whose free columns are missing values, so that their total is unknown.

    In a partly observed row, the missing columns are independent Poisson counts, at the rates that the observed counts
    imply. A row with no observed column keeps the total that it was filled with.
    """

    def variance(self, natural: Natural) -> Array:
        return jnp.where(self._is_partial(natural), self.mean(natural), super().variance(natural))

    def sample(self, key: Array, natural: Natural) -> Array:
        total_key, key = jax.random.split(key)
        total, free = self._allocation(natural)
        drawn = sample_poisson(total_key, jax.lax.stop_gradient(total.max(self._axes, keepdims=True)))
        return super().sample(
            key, extended(natural, _Allocation(jnp.where(self._is_partial(natural), drawn, total), free))
        )

    def _condition_on(self, natural: Natural, x: Array, free: Array | bool = True) -> Natural:
        natural = super()._condition_on(natural, x, free)
        current_total, free = self._allocation(natural)
        partial = self._is_partial(natural)
        log_odds = jnp.where(
            partial, self._masked_logsumexp(natural.field, free) - self._masked_logsumexp(natural.field, ~free), 0
        )
        implied = self._sum(jnp.where(free, 0, x)) * jnp.exp(jnp.minimum(log_odds, MAX_LOG_ODDS))
        return extended(natural, _Allocation(jnp.where(partial, implied, current_total), free))

    def _is_partial(self, natural: Natural) -> Array:
        """Whether each row has both missing and observed columns."""
        free = self._allocation(natural).free
        return free.any(self._axes, keepdims=True) & ~free.all(self._axes, keepdims=True)
