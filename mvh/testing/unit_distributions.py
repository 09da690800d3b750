"""The reference distribution of a family's units, by enumeration or quadrature in float64.

It is computed from the support and the base measure alone, so it is independent of the formulas that are under test.
"""

import functools
import itertools
import math

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from mvh.families import Family, Natural
from mvh.inference.normalisability import FAR, LEAST_FALL
from mvh.testing.checklist import Inconclusive

_NODES = 2**13
_MOST_VALUES = 2**18


class UnitDistributions:
    """Each unit's distribution, at several settings of the natural parameters.

    A unit has one element, or several if it is one-hot. A block with a fixed total counts as one unit.

    Args:
        family: gives the support and the base measure.
        natural: `(settings, *family.shape)`.

    Attributes:
        values: the quadrature nodes, `(nodes, elements)`.
        log_widths: the log of each node's quadrature weight, `(nodes,)`.
        log_weights: the unnormalised log density, `(settings, units, nodes)`.
        masses: each node's probability, `(settings, units, nodes)`.
        log_partition: `(settings, units)`.
        mean: `(settings, units, elements)`.
        variance: `(settings, units, elements)`.
    """

    def __init__(self, family: Family, natural: Natural) -> None:
        self.family = family
        self.natural = natural
        self.n_units = family._n_independent_units()
        self.values, self.log_widths = quadrature_nodes(family)
        self.log_weights = self._log_weights(self.values)
        log_masses = np.nan_to_num(self.log_weights + self.log_widths, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        self.log_partition = special.logsumexp(log_masses, axis=-1)
        self.masses = np.exp(log_masses - self.log_partition[..., None])
        self.mean = self.masses @ self.values
        self.variance = np.einsum("puk,puke->pue", self.masses, (self.values - self.mean[:, :, None]) ** 2)

    def by_unit(self, x: ArrayLike) -> np.ndarray:
        """Group elements by unit: `(..., *shape)` -> `(..., units, elements)`."""
        x = np.asarray(x, float)
        return x.reshape(*x.shape[: -len(self.family.shape)], self.n_units, -1)

    def total(self, per_unit: ArrayLike) -> np.ndarray:
        """Flatten a per-unit logarithm, and sum it if the block is one unit: `(..., *unit_shape)` -> `(..., units)`."""
        x = np.asarray(per_unit, float)
        return x.reshape(*x.shape[: -len(self.family.unit_shape)], self.n_units, -1).sum(axis=-1)

    @functools.cached_property
    def infinite(self) -> np.ndarray:
        """`(settings, units)`: whether a tail falls too slowly for the normaliser to be finite."""
        sides = [sign for sign, end in zip((-1, 1), self.family.bounds, strict=True) if math.isinf(end)]
        if not sides or self.family.has_fixed_total:
            return np.zeros(self.log_partition.shape, bool)
        far = self._log_weights(np.outer(sides, FAR).reshape(-1, 1))
        return np.any(far[..., 1::2] > far[..., ::2] - LEAST_FALL, axis=-1)

    @functools.cached_property
    def resolved(self) -> np.ndarray:
        """`(settings, units)`: whether the quadrature is accurate, up to the variance.

        The outermost nodes must add almost nothing to the variance, and for a continuous unit every second node must
        hold half of the mass.
        """
        if self.family.n_values or self.family.has_fixed_total:
            return np.isfinite(self.log_partition)
        squares = self.masses * (self.values[:, 0] - self.mean) ** 2
        accurate = ~self.infinite & (squares[..., -20:].sum(axis=-1) < 1e-6 * self.variance[..., 0])
        if self.family.discrete:
            return accurate
        accurate &= squares[..., :20].sum(axis=-1) < 1e-6 * self.variance[..., 0]
        return accurate & (np.abs(self.masses[..., ::2].sum(axis=-1) - 0.5) < 2e-4)

    def typical(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The values at `n` quantiles, `(n, settings, *shape)`, and their log densities, `(n, settings, units)`."""
        levels = np.linspace(0.02, 0.98, n).reshape(n, 1, 1, 1)
        index = np.argmax(self.masses.cumsum(axis=-1) >= levels, axis=-1)
        log_weights = np.take_along_axis(self.log_weights[None], index[..., None], axis=-1)[..., 0]
        return self.values[index].reshape(n, -1, *self.family.shape), log_weights - self.log_partition

    def _log_weights(self, values: np.ndarray) -> np.ndarray:
        """The unnormalised log density at `(n, elements)` values, as `(settings, units, n)`."""
        every = np.tile(values, self.n_units).reshape(len(values), *self.family.shape)
        with jax.enable_x64(True):
            base = self.total(jax.jit(self.family.log_base)(every)).T
        found = self.by_unit(self.natural.field) @ values.T + base
        if self.natural.precision is not None:
            found -= 0.5 * self.by_unit(self.natural.precision) @ values.T**2
        return found


def quadrature_nodes(family: Family) -> tuple[np.ndarray, np.ndarray]:
    """One unit's nodes, `(nodes, elements)`, and the log of their weights, which are 1 for a discrete unit."""
    low, high = family.bounds
    if family.has_fixed_total:
        values = compositions(family._default_total(), family.size, _MOST_VALUES)
    elif family.n_values:
        if family.n_values > _MOST_VALUES:
            raise Inconclusive
        values = np.asarray(family.values(), float).reshape(family.n_values, -1)
    elif family.discrete:
        values = np.arange(low, min(high + 1, low + _NODES), dtype=float)[:, None]
    else:
        # The trapezoid rule after a change of variable that crowds the nodes at finite ends and spreads them far along
        # infinite ones, so that it copes with a pole at an end and with a heavy tail.
        u, step = np.linspace(-30, 30, _NODES, retstep=True)
        if math.isfinite(high - low):
            x = low + (high - low) * special.expit(u)
            jacobian = (high - low) * special.expit(u) * special.expit(-u)
        elif math.isinf(low) and math.isinf(high):
            x = np.sinh(u / 2)
            jacobian = np.cosh(u / 2) / 2
        elif math.isinf(high):
            jacobian = np.exp(u)
            x = low + jacobian
        else:
            jacobian = np.exp(-u)
            x = high - jacobian
        return x[:, None], np.log(step * jacobian)
    return values, np.zeros(len(values))


def compositions(total: int, columns: int, most: int) -> np.ndarray:
    """Every vector of `columns` counts that sum to `total`. Inconclusive if they hold more than `most` numbers."""
    if math.comb(total + columns - 1, columns - 1) * columns > most:
        raise Inconclusive
    cuts = [
        (-1, *cuts, total + columns - 1) for cuts in itertools.combinations(range(total + columns - 1), columns - 1)
    ]
    return np.diff(np.array(cuts, float), axis=1) - 1
