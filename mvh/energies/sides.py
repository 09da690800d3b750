"""The term that makes a Gaussian unit a double ReLU without endangering the normaliser."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.families.base import Family


class Sides(nnx.Module):
    """A kink at zero and more curvature on each side, never less. Both start at 0."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.kink = nnx.Param(jnp.zeros(family.size))
        if getattr(family, "learn_variance", False):
            self.curvatures = nnx.Param(jnp.zeros((2, family.size)))

    def __call__(self, x: Array, scale: Array | float = 1.0) -> Array:
        sides = self.family._sides(x.ravel()) * (1 / scale)
        total = self.kink[...] @ (sides[0] - sides[1])
        return total + 0.5 * jnp.sum(jnp.abs(self.curvatures[...]) * sides**2) if hasattr(self, "curvatures") else total
