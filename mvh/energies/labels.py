"""Factors whose prototypes also carry a class label."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import State
from mvh.energies.factors import PROTOTYPE, Factors
from mvh.families import Bernoulli, Categorical, Family


def n_classes(family: Family) -> int:
    """The number of classes of a block that is a single yes/no or categorical unit, and 0 for any other block."""
    if isinstance(family, Categorical):
        return family.classes if family.size == family.classes > 1 else 0
    return 2 if isinstance(family, Bernoulli) and family.size == 1 else 0


class LabelledFactors(Factors):
    """`Factors` of the other views, less `log p(label | k)`: each prototype k has its own chances of the classes.

    The label touches nothing but k, whose states are listed, so it is inferred exactly wherever k is. Summing over a
    missing label leaves the energy of the other views as it was.
    """

    def __init__(
        self, views: Mapping[str, Family], hidden: Mapping[str, Family], shared: str, label: str, *, rngs: nnx.Rngs
    ) -> None:
        if label not in views or not n_classes(views[label]) or len(views) < 2:
            raise ValueError(f"label must name a view that is one column of classes, beside others; got {label!r}.")
        if PROTOTYPE not in hidden or f"private_{label}" in hidden:
            raise ValueError(f"The label {label!r} hangs on prototypes alone: give n_prototypes, and it no n_private.")
        super().__init__({name: f for name, f in views.items() if name != label}, hidden, shared, rngs=rngs)
        self.label = label
        self.odds = nnx.Param(jnp.zeros((self.n_prototypes, n_classes(views[label]))))

    def __call__(self, s: State) -> Array:
        y = s[self.label].ravel()
        y = y if len(y) == self.odds.shape[1] else jnp.concatenate([1 - y, y])
        return super().__call__(s) - s[PROTOTYPE].ravel() @ jax.nn.log_softmax(self.odds[...]) @ y
