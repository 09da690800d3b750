"""The two terms that most energies are made of."""

import contextvars
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.families.base import Family, Natural

listener: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar("listener", default=None)
"""If set, is told of every call of a term, with its arguments. It is how a term's blocks are found."""


class Unary(nnx.Module):
    """A block's own energy: `-bias . x`, or `|x - bias|^2 / (2 variance)` less a constant for Gaussian kinds.

    The variance starts at 1, and stays there if the family has `learn_variance=False`.
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        self.bias = nnx.Param(jnp.zeros(family.shape))
        if getattr(family, "learn_variance", False):
            self.log_variance = nnx.Param(jnp.zeros(family.shape))
            self.least_variance = nnx.Variable(jnp.zeros(family.shape))

    def __call__(self, x: Array) -> Array:
        _announce(self, (self.family,), x)
        if not self.family.quadratic:
            return -jnp.sum(self.bias[...] * x)
        return jnp.sum((0.5 * x - self.bias[...]) * x * (1 / self._variance()))

    def _variance(self) -> Array | float:
        return jnp.exp(self.log_variance[...]) + self.least_variance[...] if hasattr(self, "log_variance") else 1.0

    def _standardise(self, x: Array) -> Array:
        """`x` less its mean under this term alone. For Gaussian kinds, the term is half the squared length of it."""
        if not self.family.quadratic:
            return x - self.family.mean(Natural(self.bias[...]))
        return (x - self.bias[...]) * self._variance() ** -0.5

    def _start(self, natural: Natural) -> None:
        self.bias[...] = natural.field if natural.precision is None else natural.field / natural.precision
        if natural.precision is not None and hasattr(self, "log_variance"):
            # Without a floor, a column that the hidden units can copy has unbounded likelihood.
            self.least_variance[...] = 0.01 / natural.precision
            self.log_variance[...] = jnp.log(0.99 / natural.precision)


class Coupling(nnx.Module):
    """`-x' weight y` between two blocks, with a weight of shape `(first.size, second.size)`.

    Each block is first centred on a fixed offset. Offsets are zero until an estimator starts the energy from data.
    They leave the family of distributions as it is, and make it much easier to train.
    """

    def __init__(self, first: Family, second: Family, *, rngs: nnx.Rngs, scale: float = 0.01) -> None:
        self.first, self.second = first, second
        self.weight = nnx.Param(scale * jax.random.normal(rngs.params(), (first.size, second.size)))
        self.first_offset = nnx.Variable(jnp.zeros(first.shape))
        self.second_offset = nnx.Variable(jnp.zeros(second.shape))

    def __call__(self, x: Array, y: Array) -> Array:
        _announce(self, (self.first, self.second), x, y)
        return -((x - self.first_offset[...]).ravel() @ self.weight[...]) @ (y - self.second_offset[...]).ravel()


def _announce(term: nnx.Module, families: tuple[Family, ...], *values: Array) -> None:
    wanted, got = [family.shape for family in families], [jnp.shape(x) for x in values]
    if wanted != got:
        raise ValueError(f"This {type(term).__name__} was made for values of shape {wanted}, and was given {got}.")
    if hear := listener.get():
        hear(term, *values)
