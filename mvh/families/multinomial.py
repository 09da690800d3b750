"""Counts given their total: the replicated softmax of Salakhutdinov and Hinton (2009).

Dealing any number of tokens among columns, in a time that is bounded however many there are.

Independent Poisson counts, given their sum, are multinomial. So a round of them that aims a little below the number of
tokens left deals nearly all: a million leaves about 3,000, then 160, then 40. A round that overshoots is thrown away,
which depends on its sum alone and so leaves the law as it is. Once few tokens are left, they are dealt one by one.

A multinomial block whose free columns are gaps in the data, so that their total is unknown.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, ndtri
from numpyro.distributions import Distribution, constraints

from mvh.families.base import MIN_SHARE, Family, FamilyDistribution, Natural, extended, extra_of, positive_integer
from mvh.families.poisson import LOW_RATE, MAX_LOG_RATE, by_inversion, log_poisson

_MARGIN = 3.0
"""How many deviations short a round aims."""
_HANDFUL = 64
"""How many single tokens a row is dealt at a time."""

Carry = tuple[Array, Array, Array]
"""The number of the round, the counts so far, and the tokens left."""


def deal(key: Array, shares: Array, totals: Array) -> Array:
    """Multinomial counts (rows, columns), from shares that sum to 1 and each row's finite, whole total (rows, 1)."""
    (rows, columns), dtype = shares.shape, shares.dtype
    few, edges = max(columns // 2, _HANDFUL), jnp.cumsum(shares, axis=1)
    rounds_key, singles_key = jax.random.split(key)

    def in_bulk(carry: Carry) -> Carry:
        number, counts, left = carry
        aim = jnp.where(left > few, jnp.minimum(left - _MARGIN * jnp.sqrt(left), left * (1 - 1e-5)), 0)
        drawn = poisson(jax.random.fold_in(rounds_key, number), aim * shares)
        fits = drawn.sum(1, keepdims=True) <= left
        return number + 1, counts + fits * drawn, left - fits * drawn.sum(1, keepdims=True)

    def singly(carry: Carry) -> Carry:
        number, counts, left = carry
        uniforms = jax.random.uniform(jax.random.fold_in(singles_key, number), (rows, _HANDFUL), dtype)
        return number + 1, jax.vmap(_handful)(counts, shares, edges, uniforms, left), left - _HANDFUL

    first = jnp.zeros((), int)
    _, counts, left = jax.lax.while_loop(lambda c: jnp.any(c[2] > few), in_bulk, (first, 0 * shares, totals))
    return jax.lax.while_loop(lambda c: jnp.any(c[2] > 0), singly, (first, counts, left))[1]


def poisson(key: Array, rate: Array) -> Array:
    """Poisson counts with no loop, to run inside one."""
    is_low = rate < LOW_RATE
    level = jax.random.uniform(key, rate.shape, rate.dtype)  # Each unit uses one of the two, so they may share the key.
    return jnp.where(is_low, by_inversion(key, is_low * rate), quantile(level, jnp.maximum(rate, LOW_RATE)))


def quantile(level: Array, rate: Array) -> Array:
    """The Poisson count at a level in [0, 1), by a Cornish-Fisher series. From a rate of 15, levels are off by 2e-5."""
    w, root, whole = ndtri(level + jnp.finfo(level.dtype).eps / 2), jnp.sqrt(rate), jnp.floor(rate)
    shift = root * w + (2 + w**2) / 6 - w * (2 + w**2) / (72 * root) + (3 * w**4 + 7 * w**2 - 16) / (810 * rate)
    return jnp.maximum(whole + jnp.floor(rate - whole + shift), 0)


def _handful(counts: Array, shares: Array, edges: Array, uniforms: Array, left: Array) -> Array:
    columns = jnp.searchsorted(edges, uniforms * edges[-1], side="right").clip(max=len(edges) - 1)
    columns = jnp.where(shares[columns] > 0, columns, shares.argmax())  # Rounding may pick a column that has no share.
    return counts.at[columns].add((jnp.arange(_HANDFUL) < left).astype(counts.dtype))


_NEVER = -1e4
"""A log share whose exponential is 0, and which unlike minus infinity has a gradient."""


class Bag(NamedTuple):
    """What extends a multinomial's `Natural`, in the field's shape: how many tokens go among which columns."""

    total: Array
    free: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Multinomial(Family):
    """Counts of `n` kinds (a number or a shape), given their total. The mean is total * softmax(field).

    Every row has its own total, which no update changes. `total` is for when there is no row to take it from: in a
    hidden block, `init_state`, `conditional` and `log_partition`. Left out, the first two have one token a column.
    """

    # Each column counts as a unit, so that it can be clamped or missing. The units are not independent, and a per-unit
    # logarithm is a column's part of the block's: only the sum has a meaning.
    total: int | None

    discrete = True
    _has_fixed_total = True

    def __init__(self, n: int | Sequence[int], *, total: int | None = None) -> None:
        super().__init__(n)
        object.__setattr__(self, "total", None if total is None else positive_integer(total, "Multinomial's total"))

    @property
    def options(self) -> dict[str, Any]:
        return {} if self.total is None else {"total": self.total}

    def log_base(self, x: Array) -> Array:
        return jnp.where(x < 0, -jnp.inf, gammaln(self._sum(x) + 1.0) / self.size - gammaln(x + 1.0))

    def log_partition(self, natural: Natural) -> Array:
        total, free = self._bag(natural)
        return total * self._log_sum(natural.field, free) / self.size

    def log_prob(self, natural: Natural, x: Array) -> Array:
        """Given the total of `x` itself. As Poisson counts over their sum, no term is much larger than the result."""
        free = self._bag(natural).free
        x = jnp.where(free, x, 0)
        total = self._sum(x)
        log_total = jnp.log(jnp.maximum(total, 1e-20))
        parts = log_poisson(log_total + self._log_shares(natural), x) - log_poisson(log_total, total) / self._count(
            free
        )
        return jnp.where(free, parts, 0)

    def mean(self, natural: Natural) -> Array:
        return self._bag(natural).total * jnp.exp(self._log_shares(natural))

    def variance(self, natural: Natural) -> Array:
        return -self.mean(natural) * jnp.expm1(self._log_shares(natural))

    def sample(self, key: Array, natural: Natural) -> Array:
        natural = jax.lax.stop_gradient(natural)
        log_shares = self._log_shares(natural).reshape(-1, self.size)
        total = jnp.round(self._bag(natural).total.reshape(-1, self.size)[:, :1])
        sound = ~jnp.isnan(log_shares).any(1, keepdims=True) & (total >= 0) & (total <= math.exp(MAX_LOG_RATE))
        counts = deal(key, jnp.where(sound, jnp.exp(log_shares), 0), jnp.where(sound, total, 0))
        return jnp.where(sound, counts, jnp.nan).reshape(natural.field.shape)

    def distribution(self, natural: Natural) -> Distribution:
        return CountsGivenTotal(self, natural)

    def match(self, mean: Array, variance: Array) -> Natural:
        """The shares of the mean. Its total is not a parameter."""
        floored = jnp.maximum(mean, MIN_SHARE * jnp.minimum(jnp.maximum(self._sum(mean), 1) / self.size, 1))
        return Natural(jnp.log(floored / self._sum(floored)))

    def _given(self, natural: Natural, x: Array, free: Array | bool = True) -> Natural:
        """The free columns share out what they hold now."""
        free = jnp.broadcast_to(free, natural.field.shape)
        total = jnp.broadcast_to(self._sum(jnp.where(free, x, 0)), free.shape)
        return extended(natural, Bag(total, free))

    def _anchor(self, x: Array | None = None) -> Array:
        total = (self.total or self.size) if x is None else x.sum()
        return jnp.zeros(self.size).at[0].set(total).reshape(self.shape)

    def _nearest(self, x: Array) -> Array:
        return x  # Rounding each column would change the total.

    def _bag(self, natural: Natural) -> Bag:
        total, free = extra_of(natural) or (self.total or self.size, True)
        shape, dtype = natural.field.shape, natural.field.dtype
        return Bag(jnp.broadcast_to(jnp.asarray(total, dtype), shape), jnp.broadcast_to(jnp.asarray(free) > 0, shape))

    def _log_shares(self, natural: Natural) -> Array:
        """Among the free columns. If there are none, the total is 0 and any shares will do."""
        free = self._bag(natural).free
        field = natural.field - self._peak(natural.field, free)
        return jnp.where(free, field - self._log_sum(field, free), _NEVER)

    def _log_sum(self, field: Array, where: Array) -> Array:
        peak = self._peak(field, where)
        return peak + jnp.log(jnp.maximum(self._sum(jnp.exp(jnp.where(where, field - peak, _NEVER))), 1e-30))

    def _peak(self, field: Array, where: Array) -> Array:
        peak = jnp.max(field, self._axes, keepdims=True, where=where, initial=-jnp.inf)
        return jax.lax.stop_gradient(jnp.where(peak == -jnp.inf, 0, peak))

    def _count(self, flags: Array) -> Array:
        return jnp.maximum(self._sum(flags), 1)

    def _sum(self, x: Array) -> Array:
        return jnp.sum(x, self._axes, keepdims=True)

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))


class CountsGivenTotal(FamilyDistribution):
    """A multinomial distribution. Each row is one event. NumPyro's own takes longer to sample the larger the total."""

    family: Multinomial

    def __init__(self, family: Multinomial, natural: Natural, *, validate_args: bool | None = None) -> None:
        self.family, self.natural = family, natural
        split = natural.field.ndim - len(family.shape)
        Distribution.__init__(self, natural.field.shape[:split], family.shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.nonnegative_integer, len(self.event_shape))

    @property
    def total_count(self) -> Array:
        return self.family._bag(self.natural).total.max(self.family._axes)

    @property
    def probs(self) -> Array:
        return jnp.exp(self.family._log_shares(self.natural))

    def log_prob(self, value: Array) -> Array:
        axes, total = self.family._axes, self.total_count
        fits = jnp.abs(jnp.sum(value, axes) - total) <= 0.5 + 1e-6 * total
        return jnp.where(fits, self.family.log_prob(self.natural, value).sum(axes), -jnp.inf)


MAX_LOG_ODDS = 12.0
"""Gaps hold at most exp(12) tokens for each one observed."""


@jax.tree_util.register_static
class Gapped(Multinomial):
    """Beside observed columns, gaps are Poisson counts at the depth that those imply.

    A row with no observed column keeps the total that it was filled with.
    """

    def variance(self, natural: Natural) -> Array:
        return jnp.where(self._is_partial(natural), self.mean(natural), super().variance(natural))

    def sample(self, key: Array, natural: Natural) -> Array:
        total_key, key = jax.random.split(key)
        total, free = self._bag(natural)
        drawn = poisson(total_key, jax.lax.stop_gradient(total.max(self._axes, keepdims=True)))
        return super().sample(key, extended(natural, Bag(jnp.where(self._is_partial(natural), drawn, total), free)))

    def _given(self, natural: Natural, x: Array, free: Array | bool = True) -> Natural:
        natural = super()._given(natural, x, free)
        (kept, free), partial = self._bag(natural), self._is_partial(natural)
        log_odds = jnp.where(partial, self._log_sum(natural.field, free) - self._log_sum(natural.field, ~free), 0)
        implied = self._sum(jnp.where(free, 0, x)) * jnp.exp(jnp.minimum(log_odds, MAX_LOG_ODDS))
        return extended(natural, Bag(jnp.where(partial, implied, kept), free))

    def _is_partial(self, natural: Natural) -> Array:
        free = self._bag(natural).free
        return free.any(self._axes, keepdims=True) & ~free.all(self._axes, keepdims=True)
