"""A family's law by enumeration or quadrature in float64, from its support and its base measure alone."""

import functools
import itertools
import math

import jax
import numpy as np
from scipy import special

from mvh.families import Family, Natural
from mvh.testing.checklist import Inconclusive

_NODES, _MOST_VALUES = 2**13, 2**18
FAR = np.array([1e9, 1e12])
LEAST_FALL = 0.9 * math.log(FAR[1] / FAR[0])
"""A density that falls by less between these two points is no steeper than 1 / x, and has no finite integral."""


class UnitLaws:
    """Each unit's law at some natural parameters. Arrays are (parameters, units, ...), and a unit has some elements.

    A block with a fixed total is one unit.
    """

    def __init__(self, family: Family, natural: Natural) -> None:
        self.family, self.natural = family, natural
        self.n_units = 1 if family._has_fixed_total else math.prod(family.unit_shape)
        self.values, self.log_widths = nodes(family)
        self.log_weights = self._log_weights(self.values)
        log_masses = np.nan_to_num(self.log_weights + self.log_widths, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        self.log_partition = special.logsumexp(log_masses, axis=-1)
        self.masses = np.exp(log_masses - self.log_partition[..., None])
        self.mean = self.masses @ self.values
        self.variance = np.einsum("puk,puke->pue", self.masses, (self.values - self.mean[:, :, None]) ** 2)

    def by_unit(self, x: object) -> np.ndarray:
        """(..., *shape) -> (..., units, elements)."""
        x = np.asarray(x, float)
        return x.reshape(*x.shape[: -len(self.family.shape)], self.n_units, -1)

    def total(self, per_unit: object) -> np.ndarray:
        """(..., *unit_shape) -> (..., units)."""
        x = np.asarray(per_unit, float)
        return x.reshape(*x.shape[: -len(self.family.unit_shape)], self.n_units, -1).sum(axis=-1)

    @functools.cached_property
    def infinite(self) -> np.ndarray:
        """Where the weights are seen not to fall."""
        sides = [sign for sign, end in zip((-1, 1), self.family.bounds, strict=True) if math.isinf(end)]
        if not sides or self.family._has_fixed_total:
            return np.zeros(self.log_partition.shape, bool)
        far = self._log_weights(np.outer(sides, FAR).reshape(-1, 1))
        return np.any(far[..., 1::2] > far[..., ::2] - LEAST_FALL, axis=-1)

    @functools.cached_property
    def resolved(self) -> np.ndarray:
        """Where the sums can be trusted, the variance's included."""
        if self.family.n_values or self.family._has_fixed_total:
            return np.isfinite(self.log_partition)
        spread = self.masses * (self.values[:, 0] - self.mean) ** 2
        sound = ~self.infinite & (spread[..., -20:].sum(axis=-1) < 1e-6 * self.variance[..., 0])
        if self.family.discrete:
            return sound
        sound &= spread[..., :20].sum(axis=-1) < 1e-6 * self.variance[..., 0]
        return sound & (np.abs(self.masses[..., ::2].sum(axis=-1) - 0.5) < 2e-4)

    def typical(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Values at `n` quantiles, (n, parameters, *shape), and their log densities, (n, parameters, units)."""
        shares = np.linspace(0.02, 0.98, n).reshape(n, 1, 1, 1)
        index = np.argmax(self.masses.cumsum(axis=-1) >= shares, axis=-1)
        log_weights = np.take_along_axis(self.log_weights[None], index[..., None], axis=-1)[..., 0]
        return self.values[index].reshape(n, -1, *self.family.shape), log_weights - self.log_partition

    def _log_weights(self, values: np.ndarray) -> np.ndarray:
        every = np.tile(values, self.n_units).reshape(len(values), *self.family.shape)
        with jax.enable_x64(True):
            base = self.total(jax.jit(self.family.log_base)(every)).T
        found = self.by_unit(self.natural.field) @ values.T + base
        if self.natural.precision is not None:
            found -= 0.5 * self.by_unit(self.natural.precision) @ values.T**2
        return found


def nodes(family: Family) -> tuple[np.ndarray, np.ndarray]:
    """One unit's values, (values, elements), and the log of the length that each stands for."""
    low, high = family.bounds
    if family._has_fixed_total:
        values = shares_of(getattr(family, "total", None) or family.size, family.size, _MOST_VALUES)
    elif family.n_values:
        if family.n_values > _MOST_VALUES:
            raise Inconclusive
        values = np.asarray(family.values(), float).reshape(family.n_values, -1)
    elif family.discrete:
        values = np.arange(low, min(high + 1, low + _NODES), dtype=float)[:, None]
    else:
        # Even steps in a variable that crowds the nodes at the ends: a pole there or a slow tail does no harm.
        u, step = np.linspace(-30, 30, _NODES, retstep=True)
        if math.isfinite(high - low):
            x, slope = low + (high - low) * special.expit(u), (high - low) * special.expit(u) * special.expit(-u)
        elif math.isinf(low) and math.isinf(high):
            x, slope = np.sinh(u / 2), np.cosh(u / 2) / 2
        else:
            x, slope = low + np.exp(u) if math.isinf(high) else high - np.exp(-u), np.exp(u if math.isinf(high) else -u)
        return x[:, None], np.log(step * slope)
    return values, np.zeros(len(values))


def shares_of(total: int, kinds: int, most: int) -> np.ndarray:
    """Every way to deal `total` tokens among some kinds, if there are not too many."""
    if math.comb(total + kinds - 1, kinds - 1) * kinds > most:
        raise Inconclusive
    cuts = [(-1, *cuts, total + kinds - 1) for cuts in itertools.combinations(range(total + kinds - 1), kinds - 1)]
    return np.diff(np.array(cuts, float), axis=1) - 1
