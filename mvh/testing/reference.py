"""An energy under examination: its own values at any states, and chains of it.

The law of a few of an energy's units given all the others, by enumeration and quadrature of the energy itself.
"""

import copy
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import special

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.structure import structure
from mvh.inference.gibbs import gibbs, init_state
from mvh.inference.partition import log_partition
from mvh.inference.summation import cheapest_plan
from mvh.testing.checklist import Inconclusive
from mvh.testing.unit_distributions import shares_of

Rows = dict[str, Any]
"""Block -> (rows, *shape), as NumPy arrays."""
_WORK = 2**27
"""About how many multiplications one sweep of all the chains, or one pass over a grid, may take."""
_DRAW = 1000
"""What a random number counts as."""
_SWEEPS = 16


class EnergyCase:
    """One setting of an energy's parameters. Those made from it by `like` share its compiled code."""

    def __init__(self, energy: Energy, seed: int) -> None:
        self.energy, self.seed, self.structure = energy, seed, structure(energy)
        self.blocks, self.inputs = energy.blocks, inputs_of(energy)
        weights, size = sum(map(np.size, jax.tree.leaves(energy))), sum(f.size for f in self.blocks.values())
        sweep = max(weights, 1024) * sum(map(self._evaluations, self.blocks)) + _DRAW * size
        self.chains = _power_of_two(_WORK / sweep, 32, 8192)
        self.points = _power_of_two(_WORK / (weights + 16 * size), 2**12, 2**19)
        """How many states a grid may have."""
        self._chunk = self.points // 128
        # New functions, so that what was compiled before this check can't stand in for the energy as it is now.
        self._values, self._sweeps = jax.jit(functools.partial(values)), jax.jit(functools.partial(_sweeps))
        self.draws: Rows = jax.device_get(init_state(jax.random.key(seed), energy, max(self.chains, 256)))
        """Independent draws at field 0, of the inputs too."""

    def like(self, energy: Energy) -> "EnergyCase":
        """The same energy with other values in its arrays."""
        other = copy.copy(self)
        other.energy = energy
        vars(other).pop("typical", None)
        return other

    def shaken(self, scale: float, only: int | None = None) -> "EnergyCase":
        """With a fixed noise, times `scale`, added to every parameter or to one."""
        graph, params, *others = nnx.split(self.energy, nnx.Param, ...)
        leaves, tree = jax.tree.flatten(params)
        leaves = [
            x + scale * self.noise(i, x) if only in (None, i) else x for i, x in enumerate(map(np.asarray, leaves))
        ]
        return self.like(nnx.merge(graph, jax.tree.unflatten(tree, jax.device_put(leaves)), *others, copy=True))

    def noise(self, number: int, x: np.ndarray) -> np.ndarray:
        """A direction for one parameter. A matrix's is scaled so that it gives fields of about 1."""
        noise = np.random.default_rng([self.seed, number]).normal(size=x.shape) / (x.size**0.25 if x.ndim > 1 else 1)
        return np.asarray(noise * (x.dtype.kind == "f"), x.dtype)

    def energies(self, state: Rows) -> np.ndarray:
        """The energy of each row, from calls of its own method and nothing derived."""
        return self._evaluate(state)[:, 0]

    def log_mass(self, state: Rows) -> np.ndarray:
        """Each row's unnormalised log probability: minus its energy, plus the log base measures."""
        energies, bases = self._evaluate(state).T
        return bases - energies

    def sweep(self, state: Rows, steps: int, free: Mapping[str, np.ndarray] | None = None) -> Rows:
        """`chains` chains after some Gibbs sweeps of the `free` units: by default, all."""
        fixed = {n: np.zeros(f.unit_shape, bool) if free is None else ~free[n] for n, f in self.blocks.items()}
        return jax.device_get(self._sweeps(jax.random.key(self.seed + steps), self.energy, state, steps, fixed))

    @functools.cached_property
    def typical(self) -> Rows:
        """Where chains go from the draws."""
        return self.sweep(pick(self.draws, slice(self.chains)), _SWEEPS)

    def exact_log_partition(self, row: Rows) -> float | None:
        """mvh's log Z at this row's inputs and totals, if it is exact and quick."""
        plan = cheapest_plan(self.blocks, self.structure, self.structure.names, self.points)
        if plan is None or plan.work > _WORK:
            return None
        inputs = {name: row[name][0] for name in self.inputs} or None
        totals = {
            name: row[name].sum() for name, family in self.energy.visible.items() if family._has_fixed_total
        } or None
        try:
            return log_partition(jax.random.key(0), self.energy, method="exact", inputs=inputs, totals=totals).value
        except ValueError:
            return None

    def allowed(self, state: Rows, n: int) -> Rows:
        """`n` rows of a state whose energy is finite, repeated if there are fewer. There may be none."""
        finite = np.flatnonzero(np.isfinite(self.energies(state := pick(state, slice(256)))))
        return pick(state, np.resize(finite, n) if len(finite) else finite)

    def _evaluate(self, state: Rows) -> np.ndarray:
        n = len(next(iter(state.values())))
        chunks = np.minimum(np.arange(n + -n % self._chunk), n - 1).reshape(-1, self._chunk)
        return np.concatenate([self._values(self.energy, pick(state, rows)) for rows in chunks], dtype=float)[:n]

    def _evaluations(self, name: str) -> int:
        """About how many times a block's update evaluates the energy."""
        family, kind = self.blocks[name], self.structure.form[name].kind
        if kind == "generic":
            return math.prod(family.unit_shape) * (family.n_values or 4) if family.discrete else 100
        return family.size if kind == "gaussian" else 1


def pick(state: Mapping[str, np.ndarray], rows: np.ndarray | slice) -> Rows:
    """Some rows of every block."""
    return {name: x[rows] for name, x in state.items()}


def values(energy: Energy, state: State) -> jax.Array:
    """(rows, 2): the energy, and the sum of the log base measures."""

    def one(s: State) -> jax.Array:
        bases = sum(family.log_base(s[name]).sum() for name, family in energy.blocks.items())
        return jnp.array([energy.energy(dict(s)), bases], float)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(state)


def _sweeps(key: jax.Array, energy: Energy, state: State, steps: int, fixed: State) -> State:
    return gibbs(key, energy, state, steps=steps, clamp=fixed)


def _power_of_two(n: float, least: int, most: int) -> int:
    return 2 ** int(math.log2(min(max(n, least), most)))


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


def units_of(s: EnergyCase, names: list[str]) -> list[Unit]:
    """All the units of these blocks."""
    return [
        (n, i) for n in names for i in range(1 if s.blocks[n]._has_fixed_total else math.prod(s.blocks[n].unit_shape))
    ]


def length(s: EnergyCase, unit: Unit) -> int:
    """About how many values a unit needs."""
    family, kind = s.blocks[unit[0]], s.structure.form[unit[0]].kind
    if family._has_fixed_total:
        return math.comb((getattr(family, "total", None) or family.size) + family.size - 1, family.size - 1)
    smooth = family.bounds == (-math.inf, math.inf) and not family._is_piecewise_quadratic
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

    def __init__(self, s: EnergyCase, units: list[Unit], base: Rows) -> None:
        if math.prod(length(s, unit) for unit in units) > s.points:
            raise Inconclusive
        self.s, self.units, self.base = s, units, base
        self.free = {name: np.zeros(family.unit_shape, bool) for name, family in s.blocks.items()}
        for name, i in units:
            self.free[name].ravel()[slice(None) if s.blocks[name]._has_fixed_total else i] = True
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
        if family.n_values or family._has_fixed_total:
            total = round(seen[0].sum())
            values = (
                shares_of(total, family.size, 2**20) if family._has_fixed_total else np.asarray(family.values(), float)
            )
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
