"""A multinomial block that touches only the switch of an exact core, for one example.

The family's own methods would make an array of states by columns for each row. Here a row costs matrix products.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from mvh.families.base import Family
from mvh.families.gapped import MAX_LOG_ODDS, Gapped


class CountLeaf:
    """The block at `x`, given its field in each state of the switch, `(states, *shape)`."""

    def __init__(self, family: Family, fields: Array, x: Array, free: Array) -> None:
        self.shape, fields, x, free = family.shape, fields.reshape(len(fields), -1), x.ravel(), free.ravel()
        peak = jax.lax.stop_gradient(fields.max(axis=1))
        self.odds = jnp.exp(fields - peak[:, None])
        log_free, log_seen = (jnp.log(jnp.maximum(self.odds @ m.astype(x.dtype), 1e-30)) for m in (free, ~free))
        seen, kept = jnp.where(free, 0, x), jnp.where(free, x, 0).sum()

        self.unknown_total = isinstance(family, Gapped) & free.any() & ~free.all()
        log_odds = jnp.where(self.unknown_total, log_free - log_seen, 0)
        # Beside gaps, the observed columns are a multinomial of their own, at the depth that they have.
        unseen = jnp.where(self.unknown_total, seen.sum() * jax.nn.softplus(log_odds), kept * (log_free + peak))
        self.logits = fields @ seen + unseen + family.log_base(seen.reshape(self.shape)).sum()
        """What the block adds to the log weight of each state."""

        implied = seen.sum() * jnp.exp(jnp.minimum(log_odds, MAX_LOG_ODDS))
        self.totals = jnp.where(self.unknown_total, implied, kept) * free.any()
        self.scales = self.totals * jnp.exp(-jnp.maximum(log_free, math.log(1e-9)))
        """Times the odds, each state's expected counts in the free columns."""

    def mean(self, weights: Array) -> Array:
        """Of the free columns, given the probability of each state."""
        return ((weights * self.scales) @ self.odds).reshape(self.shape)

    def variance(self, weights: Array) -> Array:
        """The same for their variance. It is taken about the likeliest state, or deep counts would cancel it."""
        best, squares = weights.argmax(), self.odds**2
        centre, others = self.scales[best] * self.odds[best], weights.at[best].set(0)
        first, second = (others * self.scales) @ self.odds, (others * self.scales**2) @ squares
        between = second - 2 * centre * first + centre**2 * others.sum() - (first - centre * others.sum()) ** 2
        fixed_total = (weights * self.scales**2 / jnp.maximum(self.totals, 1e-20)) @ squares
        within = self.mean(weights).ravel() - jnp.where(self.unknown_total, 0, fixed_total)
        return jnp.maximum(within + between, 0).reshape(self.shape)
