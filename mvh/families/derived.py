"""What follows from a family's log-partition or its list of values, for families that don't say it themselves."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_LARGEST_FIELD = 1e6


def slope(function: Callable[[Array], Array], field: Array) -> Array:
    """The derivative of a function of each unit's own field. It is NaN where the function is not finite."""
    value, tangent = jax.jvp(function, (field,), (jnp.ones_like(field),))
    return jnp.where(jnp.isfinite(value), tangent, jnp.nan)


def inverse(increasing: Callable[[Array], Array], target: Array) -> Array:
    """The field at which a mean meets its target. The mean may be NaN outside an interval that holds 0."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        value = increasing(jnp.sinh(middle))
        below = jnp.where(jnp.isnan(value), middle < 0, value < target)
        return jnp.where(below, middle, low), jnp.where(below, high, middle)

    edge = jnp.full_like(target, jnp.arcsinh(_LARGEST_FIELD))
    low, high = jnp.sinh(jnp.stack(jax.lax.stop_gradient(jax.lax.fori_loop(0, 40, halve, (-edge, edge)))))
    field = jnp.where(high > 0, low, high)  # the end nearer 0, which is inside the interval
    # A Newton step of length zero, which gives the result its derivative.
    gap = target - increasing(field)
    spread = jax.lax.stop_gradient(jnp.fmax(slope(increasing, field), 1e-12))
    return field + (gap - jax.lax.stop_gradient(gap)) / spread
