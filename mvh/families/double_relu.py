"""The double rectified linear unit of Tubiana, Cocco and Monasson (2019)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mvh.families import normal_tail
from mvh.families.base import Natural, extended, extra_of
from mvh.families.gaussian import Gaussian, QuadraticFamily
from mvh.families.truncated_gaussian import TruncatedGaussian

_JUST_OFF_ZERO = 1e-15
"""Where each side's parameters are read: clear of the kink at zero, yet so near that the gradient is the field."""


@jax.tree_util.register_static
class DoubleReLU(QuadraticFamily):
    """Real units with one quadratic potential above zero and another below it.

    A unit's distribution is a mixture of two truncated Gaussians that meet at zero. It can be Gaussian, sparse,
    one-sided or bimodal.

    Args:
        n: the number of units, or their shape.
        learn_variance: whether the block's own `Unary` term learns a precision for each side. Otherwise both are 1.
    """

    # A `Natural` holds the parameters above zero, and is `extended` by those below. A plain one stands for the same
    # parameters on both sides, which is a Gaussian.
    is_piecewise_quadratic = True

    def _halves(self, natural: Natural) -> tuple[TruncatedGaussian, Natural]:
        """The family and parameters of |x| given its sign. They have a new first axis: positive, then negative."""
        below = extra_of(natural) or natural
        if natural.precision is None or below.precision is None:
            raise ValueError("DoubleReLU units need a precision beside their field.")
        halves = Natural(jnp.stack([natural.field, -below.field]), jnp.stack([natural.precision, below.precision]))
        return TruncatedGaussian(self.shape), halves

    def _log_odds(self, natural: Natural) -> Array:
        """The log-odds that each unit is positive."""
        half, halves = self._halves(natural)
        above, below = half.log_partition(halves)
        return above - below

    def log_partition(self, natural: Natural) -> Array:
        half, halves = self._halves(natural)
        return jnp.logaddexp(*half.log_partition(halves))

    def log_prob(self, natural: Natural, x: Array) -> Array:
        half = TruncatedGaussian(self.shape)
        side = self._side(natural, x >= 0)
        log_odds = self._log_odds(natural)
        return jax.nn.log_sigmoid(jnp.where(x >= 0, log_odds, -log_odds)) + half.log_prob(side, jnp.abs(x))

    def mean(self, natural: Natural) -> Array:
        half, halves = self._halves(natural)
        log_odds = self._log_odds(natural)
        above, below = half.mean(halves)
        return jax.nn.sigmoid(log_odds) * above - jax.nn.sigmoid(-log_odds) * below

    def variance(self, natural: Natural) -> Array:
        half, halves = self._halves(natural)
        log_odds = self._log_odds(natural)
        weights = jax.nn.sigmoid(jnp.stack([log_odds, -log_odds]))
        within = jnp.sum(weights * half.variance(halves), 0)
        between = weights[0] * weights[1] * half.mean(halves).sum(0) ** 2
        return within + between

    def sample(self, key: Array, natural: Natural) -> Array:
        side_key, magnitude_key = jax.random.split(key)
        p_positive = jax.nn.sigmoid(self._log_odds(natural))
        positive = jax.random.uniform(side_key, p_positive.shape, p_positive.dtype) < p_positive
        cut, scale = TruncatedGaussian(self.shape)._standardise(self._side(natural, positive))
        magnitude = jnp.where(jnp.isnan(p_positive), jnp.nan, scale * normal_tail.sample(magnitude_key, cut))
        return jnp.where(positive, magnitude, -magnitude)

    def match(self, mean: Array, variance: Array) -> Natural:
        return Gaussian(self.shape, learn_variance=self.learn_variance).match(mean, variance)

    def _side(self, natural: Natural, positive: Array) -> Natural:
        """The parameters of |x| given its sign: those above zero where `positive` is set, and else those below."""
        return jax.tree.map(lambda both: jnp.where(positive, both[0], both[1]), self._halves(natural)[1])

    def _natural_from_gradient(self, gradient: Callable[[Array], Array]) -> Natural:
        point = jnp.full(self.shape, _JUST_OFF_ZERO, float)
        tangent = -jnp.ones(self.shape)
        above = Natural(*jax.jvp(gradient, (point,), (tangent,)))
        below = Natural(*jax.jvp(gradient, (-point,), (tangent,)))
        return extended(above, below)

    def _is_proper(self, natural: Natural) -> Array:
        field, precision = self._halves(natural)[1]
        assert precision is not None
        decays = (precision > 0) | ((precision == 0) & (field < 0))  # At zero precision, a side is exponential.
        return jnp.all(jnp.isfinite(field) & jnp.isfinite(precision) & decays, axis=0)

    def _parameter_dict(self, natural: Natural) -> dict[str, Array]:
        below = super()._parameter_dict(extra_of(natural) or natural)
        return super()._parameter_dict(natural) | {f"{name}_below": x for name, x in below.items()}

    def _split_at_zero(self, x: Array) -> Array:
        return jnp.stack([jnp.maximum(x, 0), jnp.minimum(x, 0)])
