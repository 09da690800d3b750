"""The values that a family's units can take."""

import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.families.value import Value


class Support(Value):
    """A finite list of values, the whole numbers from 0 up, or an interval of the reals."""

    discrete: ClassVar[bool]

    _conserved: ClassVar[bool] = False
    """Whether the block's values have a total that is given, and that no update changes."""

    @property
    def n_values(self) -> int | None:
        """How many values one unit can take, or None if infinitely many."""
        return None

    def values(self) -> Array:
        """The values one unit can take, along the first axis."""
        if self.n_values is None:
            raise ValueError(f"A {type(self).__name__} unit has infinitely many values.")
        return jnp.arange(self.n_values, dtype=float)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value of an element."""
        if self.n_values is None:
            return 0 if self.discrete else -math.inf, math.inf
        if self.shape != self.unit_shape:
            return 0, 1
        listed = self._listed
        return (0, self.n_values - 1) if listed is None else (min(listed), max(listed))

    def per_element(self, per_unit: Array) -> Array:
        """Spread a per-unit array, such as a mask, over the elements of the values."""
        return per_unit

    def per_unit(self, per_element: Array) -> Array:
        """Sum an array over the elements of each unit."""
        return per_element

    @property
    def _listed(self) -> tuple[float, ...] | None:
        """A scalar unit's values, if they are finitely many and not just 0, 1, 2, ..."""
        usual = self.n_values is None or self.shape != self.unit_shape or type(self).values is Support.values
        return None if usual else _concrete_values(self)

    @property
    def _bounded(self) -> bool:
        """Whether no coupling can send the block to infinity."""
        return self._conserved or all(map(math.isfinite, self.bounds))

    @property
    def _midpoint(self) -> float | None:
        """The point between an element's values, if it has only two. Then x^2 is a linear function of x."""
        return sum(self.bounds) / 2 if self.n_values == 2 or self.shape != self.unit_shape else None

    def _anchor(self, x: Array | None = None) -> Array:
        """One example at which to take an energy's constant term: the first value, or zeros. It has `x`'s total."""
        return jnp.broadcast_to(jnp.asarray(self.values(), float)[0] if self.n_values else 0.0, self.shape)

    def _beyond(self, x: Array) -> Array:
        """Which units lie outside the bounds."""
        return self.per_unit((x < self.bounds[0]) | (x > self.bounds[1])) > 0

    def _nearest(self, x: Array) -> Array:
        """Discrete values near these means."""
        if self.shape != self.unit_shape:
            return jax.nn.one_hot(x.argmax(-1), x.shape[-1])
        if self._listed is None:
            return jnp.round(x)
        values = jnp.asarray(self._listed, x.dtype)
        return values[jnp.abs(x[..., None] - values).argmin(-1)]


@functools.lru_cache(maxsize=256)
def _concrete_values(family: Support) -> tuple[float, ...]:
    with jax.ensure_compile_time_eval():
        values = np.asarray(family.values(), float)
    if values.shape != (family.n_values,):
        raise ValueError(f"{family!r} has n_values = {family.n_values}, but its values() have shape {values.shape}.")
    return tuple(values.tolist())


def outside(family: Support, x: np.ndarray) -> np.ndarray:
    """Which of these data a family of scalar units refuses. Gaps pass, and unbounded counts may be fractions."""
    (low, high), listed = family.bounds, family._listed
    if listed is not None:
        return ~np.isin(x.astype(np.float32), np.array(listed, np.float32)) & ~np.isnan(x)
    return (x < low) | (x > high) | (np.abs(x - x.round()) > 0 if family.n_values else False)


def in_words(family: Support) -> str:
    """What `outside` lets through, to follow "the family takes"."""
    (low, high), listed = family.bounds, family._listed
    if listed is not None or family.n_values == 2:
        *most, last = (f"{value:g}" for value in listed or (low, high))
        return f"{', '.join(most)} or {last}" if most else last
    if family.n_values:
        return f"whole numbers from 0 to {high}"
    return "no negative values" if (low, high) == (0, math.inf) else f"values from {low:g} to {high:g}"
