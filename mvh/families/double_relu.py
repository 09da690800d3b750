"""The double rectified linear unit of Tubiana, Cocco and Monasson (2019)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mvh.families import truncated_gaussian as normal_tail
from mvh.families.base import Natural, extended, extra_of
from mvh.families.gaussian import Gaussian, QuadraticFamily
from mvh.families.truncated_gaussian import TruncatedGaussian

_JUST_OFF_ZERO = 1e-15
"""Far enough from the kink to tell its sides apart, and near enough that the slope there is the field."""


@jax.tree_util.register_static
class DoubleReLU(QuadraticFamily):
    """`n` real units (a number or a shape), with one quadratic potential above zero and another below it.

    A unit's law is a mixture of two truncated Gaussians that meet at zero. It can be Gaussian, sparse, one-sided or
    bimodal. With `learn_variance=False` the block's own precision stays at 1 on both sides.
    """

    # A `Natural` is extended by the one below zero. Without that both sides are alike, and the law is Gaussian.
    _is_piecewise_quadratic = True

    def _halves(self, natural: Natural) -> tuple[TruncatedGaussian, Natural]:
        """The law of |x| given its sign, along a new first axis: positive, then negative."""
        below = extra_of(natural) or natural
        if natural.precision is None or below.precision is None:
            raise ValueError("DoubleReLU units need a precision beside their field.")
        halves = Natural(jnp.stack([natural.field, -below.field]), jnp.stack([natural.precision, below.precision]))
        return TruncatedGaussian(self.shape), halves

    def _log_odds(self, natural: Natural) -> Array:
        """Of a positive value."""
        half, halves = self._halves(natural)
        above, below = half.log_partition(halves)
        return above - below

    def log_partition(self, natural: Natural) -> Array:
        half, halves = self._halves(natural)
        return jnp.logaddexp(*half.log_partition(halves))

    def log_prob(self, natural: Natural, x: Array) -> Array:
        half, side = TruncatedGaussian(self.shape), self._side(natural, x >= 0)
        log_odds = self._log_odds(natural)
        return jax.nn.log_sigmoid(jnp.where(x >= 0, log_odds, -log_odds)) + half.log_prob(side, jnp.abs(x))

    def mean(self, natural: Natural) -> Array:
        (half, halves), log_odds = self._halves(natural), self._log_odds(natural)
        above, below = half.mean(halves)
        return jax.nn.sigmoid(log_odds) * above - jax.nn.sigmoid(-log_odds) * below

    def variance(self, natural: Natural) -> Array:
        (half, halves), log_odds = self._halves(natural), self._log_odds(natural)
        chances = jax.nn.sigmoid(jnp.stack([log_odds, -log_odds]))
        return jnp.sum(chances * half.variance(halves), 0) + chances[0] * chances[1] * half.mean(halves).sum(0) ** 2

    def sample(self, key: Array, natural: Natural) -> Array:
        side_key, size_key = jax.random.split(key)
        chance = jax.nn.sigmoid(self._log_odds(natural))
        positive = jax.random.uniform(side_key, chance.shape, chance.dtype) < chance
        cut, scale = TruncatedGaussian(self.shape)._standardise(self._side(natural, positive))
        size = jnp.where(jnp.isnan(chance), jnp.nan, scale * normal_tail.sample(size_key, cut))
        return jnp.where(positive, size, -size)

    def match(self, mean: Array, variance: Array) -> Natural:
        return Gaussian(self.shape, learn_variance=self.learn_variance).match(mean, variance)

    def _side(self, natural: Natural, positive: Array) -> Natural:
        """The law of |x| on the side that each flag picks."""
        return jax.tree.map(lambda both: jnp.where(positive, both[0], both[1]), self._halves(natural)[1])

    def _read(self, slope: Callable[[Array], Array]) -> Natural:
        point, down = jnp.full(self.shape, _JUST_OFF_ZERO, float), -jnp.ones(self.shape)
        return extended(Natural(*jax.jvp(slope, (point,), (down,))), Natural(*jax.jvp(slope, (-point,), (down,))))

    def _proper(self, natural: Natural) -> Array:
        field, precision = self._halves(natural)[1]
        assert precision is not None
        falls = (precision > 0) | ((precision == 0) & (field < 0))  # With no curvature, a side is exponential.
        return jnp.all(jnp.isfinite(field) & jnp.isfinite(precision) & falls, axis=0)

    def _named(self, natural: Natural) -> dict[str, Array]:
        below = super()._named(extra_of(natural) or natural)
        return super()._named(natural) | {f"{name}_below": x for name, x in below.items()}

    def _sides(self, x: Array) -> Array:
        return jnp.stack([jnp.maximum(x, 0), jnp.minimum(x, 0)])
