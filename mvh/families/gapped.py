"""A multinomial block whose free columns are gaps in the data, so that their total is unknown."""

import jax
import jax.numpy as jnp
from jax import Array

from mvh.families.multinomial import Bag, Multinomial
from mvh.families.natural import Natural, extended
from mvh.families.tokens import poisson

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
