"""Linear filters whose responses may multiply unbounded units, because they can't outgrow the views' own energy."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, State
from mvh.energies.factors import whiten
from mvh.families.base import Family

MARGIN = 0.01
"""The share of the views' own curvature that the filters leave alone. With less, Gibbs chains would crawl."""
_ROUNDING = 1e-6
"""Covers the rounding of a Gram matrix in float32, relative to its trace."""


class Filters(nnx.Module):
    """`n` responses `r = sum_m z_m'A_m L^-T`, where `z_m` is view m standardised by its `Unary` term.

    With `LL' = I + sum A_m'A_m` over the views of a Gaussian kind, their part of `r` is shorter than their `z`,
    whatever the parameters. The A are then the loadings of a factor analyser, in units of its noise.
    """

    def __init__(self, views: Mapping[str, Family], n: int, *, rngs: nnx.Rngs, scale: float = 0.01) -> None:
        self.views, self.n = Blocks(views), n
        draws = {name: jax.random.normal(rngs.params(), (family.size, n)) for name, family in views.items()}
        self.loadings = nnx.Dict({name: nnx.Param(scale * draw) for name, draw in draws.items()})

    def __call__(self, s: State, own: nnx.Dict) -> Array:
        """`own` is name -> the `Unary` term that the energy has for that view."""
        loadings = {name: self.loadings[name][...] for name in self.views}
        if grams := [loadings[name].T @ loadings[name] for name, family in self.views.items() if family.quadratic]:
            gram = jnp.asarray(sum(grams))
            root = jnp.linalg.cholesky((1 + _ROUNDING * jnp.trace(gram)) * jnp.eye(self.n) + gram / (1 - MARGIN))
            loadings = {name: whiten(a, root) for name, a in loadings.items()}
        return sum((own[name]._standardise(s[name]).ravel() @ a for name, a in loadings.items()), jnp.zeros(self.n))
