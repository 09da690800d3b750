"""The law of a few of an energy's units given all the others, by enumeration and quadrature of the energy itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from mvh.testing.checklist import Inconclusive
from mvh.testing.specimen import Rows, Specimen, pick
from mvh.testing.unit_laws import shares_of

Unit = tuple[str, int]
"""A block, and the flat number of one of its units. A block with a fixed total is one unit."""

_PILOT_SWEEPS, _MOST_VALUES, _MOST_STATISTICS = 12, 256, 12
_REFINEMENTS = (0.75, 1, 1.5, 2.25)


class Axis(NamedTuple):
    """One unit's values, (values, elements), and the log of the length that each stands for."""

    values: np.ndarray
    log_widths: np.ndarray
    ends: list[int]
    """The values beyond which the support goes on."""


def units_of(s: Specimen, names: list[str]) -> list[Unit]:
    """All the units of these blocks."""
    return [(n, i) for n in names for i in range(1 if s.blocks[n]._conserved else math.prod(s.blocks[n].unit_shape))]


def length(s: Specimen, unit: Unit) -> int:
    """About how many values a unit needs."""
    family, kind = s.blocks[unit[0]], s.structure.form[unit[0]].kind
    if family._conserved:
        return math.comb((getattr(family, "total", None) or family.size) + family.size - 1, family.size - 1)
    smooth = family.bounds == (-math.inf, math.inf) and not family._kinked
    return family.n_values or (64 if kind == "generic" else 24 if smooth and family.quadratic else 40)


class Grid:
    """Raises Inconclusive unless two grids of different spacing agree, and nothing lies at their edges.

    Args:
        s: the energy.
        units: what varies.
        base: one row of every block and input, for the rest.
    """

    axes: list[Axis]
    shape: tuple[int, ...]
    error: float
    """How far the last two grids were apart, in the log sum or in a moment."""

    def __init__(self, s: Specimen, units: list[Unit], base: Rows) -> None:
        if math.prod(length(s, unit) for unit in units) > s.points:
            raise Inconclusive
        self.s, self.units, self.base = s, units, base
        self.free = {name: np.zeros(family.unit_shape, bool) for name, family in s.blocks.items()}
        for name, i in units:
            self.free[name].ravel()[slice(None) if s.blocks[name]._conserved else i] = True
        pilots = self._pilots()
        flat = np.hstack(self._values_in(pilots[0]))
        self._centre, self._scale = np.median(flat, axis=0), np.ptp(np.percentile(flat, [5, 95], axis=0), axis=0) / 3
        self._scale[self._scale == 0] = 1
        seen = [np.concatenate(parts) for parts in zip(*map(self._values_in, pilots), strict=True)]
        before = None
        for factor in _REFINEMENTS if any(not s.blocks[name].discrete for name, _ in units) else (1,):
            self.axes = [self._axis(unit, x, factor) for unit, x in zip(units, seen, strict=True)]
            self.shape = tuple(len(axis.values) for axis in self.axes)
            if math.prod(self.shape) > 2 * s.points:
                break
            self._sum()
            self.error = (
                0.0 if before is None else max(abs(self.log_sum - before[0]), np.abs(self.moments - before[1]).max())
            )
            if factor >= 1 and self.error < (0.03 if self._is_rough else 1e-3):
                return
            before = self.log_sum, self.moments
        raise Inconclusive

    def states(self, index: np.ndarray) -> Rows:
        """The states at these flat positions of the grid."""
        state = pick(self.base, np.zeros(len(index), int))
        places = np.unravel_index(index, self.shape)
        for values, axis, place in zip(self._values_in(state), self.axes, places, strict=True):
            values[:] = axis.values[place]
        return state

    def statistics(self, state: Rows) -> np.ndarray:
        """Numbers between -1 and 1 that tell of the varying units, after a column of ones."""
        flat = (np.hstack(self._values_in(state)) - self._centre) / self._scale
        kept = np.linspace(0, flat.shape[1] - 1, min(flat.shape[1], _MOST_STATISTICS)).astype(int)
        return np.c_[np.ones(len(flat)), np.tanh(flat[:, kept] / 2)]

    @property
    def _is_rough(self) -> bool:
        return any(not self.s.blocks[n].discrete and self.s.structure.form[n].kind == "generic" for n, _ in self.units)

    def _values_in(self, state: Rows) -> list[np.ndarray]:
        """Each varying unit's (rows, elements), as a view of the state."""
        counts = {name: len(units_of(self.s, [name])) for name in {name for name, _ in self.units}}
        return [state[name].reshape(len(state[name]), counts[name], -1)[:, i] for name, i in self.units]

    def _pilots(self) -> list[Rows]:
        """Chains that show where the mass lies. Some hold discrete units at random values, to visit every mode."""
        s = self.s
        start = pick(self.base, np.zeros(s.chains, int))
        for values, draws in zip(self._values_in(start), self._values_in(s.draws), strict=True):
            values[:] = draws[: s.chains]
        unlisted = {name: mask & (not s.blocks[name].n_values) for name, mask in self.free.items()}
        if not any(map(np.any, unlisted.values())):
            return [start]
        forbidden = ~np.isfinite(s.energies(start))  # From there a chain would take any jump, however far.
        for name, x in start.items():
            x[forbidden] = self.base[name]
        mixed = any(s.blocks[name].n_values for name, _ in self.units)
        pilots = [s.sweep(start, _PILOT_SWEEPS, free) for free in [self.free, *[unlisted] * mixed]]
        if not all(np.isfinite(x).all() for pilot in pilots for x in pilot.values()):
            raise Inconclusive
        return pilots

    def _axis(self, unit: Unit, seen: np.ndarray, factor: float) -> Axis:
        family = self.s.blocks[unit[0]]
        if family.n_values or family._conserved:
            total = round(seen[0].sum())
            values = shares_of(total, family.size, 2**20) if family._conserved else np.asarray(family.values(), float)
            return Axis(values.reshape(len(values), -1), np.zeros(len(values)), [])
        middle, reach = (seen.max() + seen.min()) / 2, max(0.85 * np.ptp(seen), 6.5 * seen.std(), 8 * family.discrete)
        low, high = max(middle - reach, family.bounds[0]), min(middle + reach, family.bounds[1])
        ends = [place for place, end, bound in zip((0, -1), (low, high), family.bounds, strict=True) if end != bound]
        if family.discrete:
            if high - low > _MOST_VALUES:
                raise Inconclusive
            values = np.arange(math.ceil(low), math.floor(high) + 1.0)
            return Axis(values[:, None], np.zeros(len(values)), ends)
        n = round(factor * length(self.s, unit))
        if len(ends) == 2 and length(self.s, unit) == 24:  # Even steps are the best rule for a smooth bump.
            values, step = np.linspace(low, high, n, retstep=True)
            return Axis(values[:, None], np.full(n, np.log(step)), ends)
        cuts = np.array([low, 0, high] if low < 0 < high else [low, high])  # Kinks are mostly at 0.
        nodes, widths = np.polynomial.legendre.leggauss(n // (len(cuts) - 1))
        halves = np.diff(cuts)[:, None] / 2
        return Axis((cuts[:-1, None] + halves * (nodes + 1)).reshape(-1, 1), np.log(halves * widths).ravel(), ends)

    def _chunks(self) -> Iterator[np.ndarray]:
        size, step = math.prod(self.shape), max(2**22 // sum(x.size for x in self.base.values()), 1)
        return (np.arange(start, min(start + step, size)) for start in range(0, size, step))

    def _sum(self) -> None:
        """Set `log_sum`, each point's share of it, and the means of the statistics' products and of their squares."""
        parts = [(self.s.log_mass(state), self.statistics(state)) for state in map(self.states, self._chunks())]
        log_mass, statistics = (np.concatenate(part) for part in zip(*parts, strict=True))
        log_mass = log_mass.reshape(self.shape) + sum(np.ix_(*(axis.log_widths for axis in self.axes)))
        self.log_sum = float(special.logsumexp(log_mass))
        shares = np.exp(log_mass - self.log_sum)
        edges = sum(np.take(shares, axis.ends, axis=i).sum() for i, axis in enumerate(self.axes) if axis.ends)
        if not (math.isfinite(self.log_sum) and edges < 1e-5):
            raise Inconclusive
        self.shares = shares.ravel()
        self.moments, self.squares = ((x.T * self.shares) @ x for x in (statistics, statistics**2))
