"""The exact part of an energy: its matrices, read off by autodiff, and their factorisation for a pattern of gaps.

With the other blocks fixed, the energy of dense Gaussian units h, diagonal ones v and the switch's state k is

    h'Ah / 2 + v'diag(d)v / 2 - h'Wv - (a + N_k)'h - b'v - e_k,

where only a, b and e depend on those other blocks. Summing out the missing v leaves h with the precision
A - W diag(missing / d) W', which is the same for every k.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from mvh.energies.base import State
from mvh.energies.staging import Staged
from mvh.families.enumeration import n_states, states
from mvh.inference.layout import Layout, is_one_class, reacting_blocks

LOG_2PI = math.log(2 * math.pi)

Masks = Mapping[str, Array]
"""Block -> a boolean for each unit."""


class Link(NamedTuple):
    """A block's coupling to the dense units numbered `rows`: the energy has `-h[rows]' weight x`."""

    rows: np.ndarray
    weight: Array


class Pattern(NamedTuple):
    """What follows from which units are free, whatever the values of the others."""

    free: Masks
    dense: Array
    """Which dense units are free."""
    slack: dict[str, Array]
    """Per diagonal block, 1 / d where free and 0 elsewhere."""
    root: Array
    """The covariance of the dense units is `root' root`."""
    log_volume: Array
    """The log of the integral of the quadratic term alone."""
    shifts: Array
    """(dense units, states): the switch's fields, whitened by `root`."""


class Core:
    """The core of one staged energy. Make and use it inside one `jit`."""

    def __init__(self, staged: Staged, plan: Layout) -> None:
        self.staged, self.plan, blocks = staged, plan, staged.blocks
        ends = np.cumsum([0, *(blocks[name].size for name in plan.dense)])
        self.size = int(ends[-1])
        self.places = {name: np.arange(ends[i], ends[i + 1]) for i, name in enumerate(plan.dense)}
        self.zero = zero = {name: jnp.zeros(family.shape) for name, family in blocks.items()}
        self.reacting = reacting_blocks(staged, plan)

        outer = [*plan.diagonal, *self.reacting, *([plan.switch] if plan.switch else [])]
        hessian = self._hessian([*plan.dense, *outer])
        self.precision = jnp.hstack([hessian[name][:-1] for name in plan.dense] or [jnp.zeros((0, 0))])
        self.links = {name: self._link(name, hessian[name]) for name in outer}
        self.diagonal = {name: hessian[name][-1] for name in plan.diagonal}

        self.listing: Array | None = None
        """The switch's states, flattened; None when they are the rows of the identity."""
        self.switch_fields = Link(np.zeros(0, int), jnp.zeros((0, 1)))
        if switch := plan.switch:
            family = blocks[switch]
            # The barrier stops the compiler from working out every state ahead of time, which it does very slowly.
            numbers = jax.lax.optimization_barrier(jnp.arange(n_states(family) or 0))
            if is_one_class(family):
                self.states = jax.nn.one_hot(numbers, family.size).reshape(-1, *family.shape)
            else:
                self.states = states(family, numbers)
                self.listing = self.states.reshape(-1, family.size)
            rows, weight = self.links[switch]
            self.switch_fields = Link(rows, self.per_state(weight))
            at = jax.vmap(lambda x: {n: staged.natural(n, {**zero, switch: x}) for n in plan.leaves})
            self.leaves = at(self.states)

    def per_state(self, linear: Array) -> Array:
        """Evaluate linear functions of the switch, (..., its size), at each of its states."""
        return linear if self.listing is None else linear @ self.listing.T

    def pattern(self, free: Masks) -> Pattern:
        """Factorise for one example's free units. An improper energy gives NaN."""
        slack = {name: free[name].ravel() / d for name, d in self.diagonal.items()}
        precision = self.precision
        for name, s in slack.items():
            rows, weight = self.links[name]
            precision -= self.spread(rows, self.spread(rows, weight * s @ weight.T).T)
        dense = self.join(free).astype(bool)
        lower = jnp.linalg.cholesky(jnp.where(dense & dense[:, None], precision, jnp.eye(self.size)))
        root = solve_triangular(lower, jnp.eye(self.size), lower=True) * dense
        log_volume = 0.5 * LOG_2PI * dense.sum() - jnp.log(jnp.diag(lower)).sum()
        for name, d in self.diagonal.items():
            log_volume += 0.5 * jnp.where(free[name].ravel(), LOG_2PI - jnp.log(d), 0).sum()
        rows, weight = self.switch_fields
        return Pattern(free, dense, slack, root, log_volume, self.gather(rows, root.T).T @ weight)

    def join(self, values: Mapping[str, Array]) -> Array:
        """The dense blocks as one vector."""
        return jnp.concatenate([values[name].ravel() for name in self.plan.dense] or [jnp.zeros(0)])

    def split(self, vector: Array) -> State:
        """The inverse of `join`."""
        return {name: self.gather(rows, vector).reshape(self.zero[name].shape) for name, rows in self.places.items()}

    def gather(self, rows: np.ndarray, x: Array) -> Array:
        """`x[rows]` for increasing rows, by slices, which are faster than a gather and so is their gradient."""
        return jnp.concatenate([x[run[0] : run[-1] + 1] for run in _runs(rows)] or [x[:0]])

    def spread(self, rows: np.ndarray, x: Array) -> Array:
        """The transpose of `gather`: put `x` at `rows` among the dense units, with zeros elsewhere."""
        pieces, filled, used = [], 0, 0
        for run in _runs(rows):
            pieces += [jnp.zeros((run[0] - filled, *x.shape[1:])), x[used : used + len(run)]]
            filled, used = run[-1] + 1, used + len(run)
        return jnp.concatenate([*pieces, jnp.zeros((self.size - filled, *x.shape[1:]))])

    def _hessian(self, columns: list[str]) -> dict[str, Array]:
        """The Hessian's columns for these blocks: a row for each dense unit, and last the sum of the diagonal units'.

        The diagonal units don't interact, so in their own columns that sum is their precision. One pass for all of it
        compiles several times faster than one for each block.
        """

        def slopes(x: Array) -> State:
            point = {**self.zero, **self.split(x[:-1]), **{n: self.zero[n] + x[-1] for n in self.plan.diagonal}}
            found = jax.grad(lambda part: self.staged({**point, **part}))({name: point[name] for name in columns})
            return {name: slope.ravel() for name, slope in found.items()}

        return {name: x.T for name, x in jax.jacfwd(slopes)(jnp.zeros(self.size + 1)).items()}

    def _link(self, name: str, hessian: Array) -> Link:
        near = [other for other in self.plan.dense if other in self.staged.structure.neighbours[name]]
        rows = np.concatenate([self.places[other] for other in near] or [np.zeros(0, int)])
        return Link(rows, -self.gather(rows, hessian))


def _runs(rows: np.ndarray) -> list[np.ndarray]:
    return [run for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(run)]
