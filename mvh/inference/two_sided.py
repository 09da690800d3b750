"""The curvature of an energy with double ReLU units, in a form whose sign decides whether it is normalisable."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.energies.base import State
from mvh.energies.staging import Staged


def precision_by_sides(staged: Staged, names: Sequence[str], state: State) -> Array:
    """The Hessian in these blocks, with each two-sided unit written as p - m for non-negative p and m.

    The p stand in the unit's place, and the m come last. A direction in which this form falls is one in which the
    energy does, since no unit's own energy at p - m exceeds that of p and m apart.
    """
    kinked = [name for name in names if staged.blocks[name]._kinked]
    if not kinked:
        return staged.quadratic(names, state)[1]

    def hessian(side: float) -> Array:
        moved = staged.with_function(lambda s: staged({**s, **{name: s[name] + side for name in kinked}}))
        return moved.quadratic(names, state)[1]

    above, below = hessian(1.0), hessian(-1.0)
    units = np.flatnonzero(np.concatenate([np.full(staged.blocks[name].size, name in kinked) for name in names]))
    across = (jnp.diag(jnp.diag(above)) - above)[units]
    return jnp.block([[above, across.T], [across, below[np.ix_(units, units)]]])
