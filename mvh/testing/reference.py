"""Reference answers for an energy, from calls of its own `energy` method and nothing that mvh derives.

`EnergyCase` evaluates the energy at any states, and runs Gibbs chains to find typical ones. `Grid` gives the joint
distribution of a few units given all the others, by enumeration and quadrature.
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

from mvh._encoded import n_rows
from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.family_parameters import with_learned
from mvh.energies.structure import structure
from mvh.inference.gibbs import gibbs, init_state
from mvh.inference.partition import log_partition
from mvh.inference.summation import cheapest_plan
from mvh.testing.checklist import Inconclusive
from mvh.testing.unit_distributions import compositions

Rows = dict[str, Any]
"""Block -> (rows, *shape), as NumPy arrays."""
_WORK = 2**27
"""About how many multiplications one sweep of all the chains, or one pass over a grid, may take."""
_DRAW_COST = 1000
"""How many multiplications one random draw counts as."""
_SWEEPS = 16


class EnergyCase:
    """An energy under test, at one setting of its parameters.

    Attributes:
        energy: the model.
        seed: seeds every random choice.
        chains: how many chains can be run within the budget of work.
        points: how many states a grid may have within that budget.
        draws: independent draws of every block and input at a field of 0, `(rows, *shape)`.
    """

    def __init__(self, energy: Energy, seed: int) -> None:
        self.energy = energy
        self.seed = seed
        self.structure = structure(energy)
        self.blocks = energy.blocks
        self.inputs = inputs_of(energy)
        weights = sum(map(np.size, jax.tree.leaves(energy)))
        size = sum(family.size for family in self.blocks.values())
        sweep = max(weights, 1024) * sum(map(self._evaluations, self.blocks)) + _DRAW_COST * size
        self.chains = _power_of_two(_WORK / sweep, 32, 8192)
        self.points = _power_of_two(_WORK / (weights + 16 * size), 2**12, 2**19)
        self._chunk = self.points // 128
        # Each `partial` is a new function, so JAX traces the energy as it is now and reuses no earlier compilation.
        self._values = jax.jit(functools.partial(energies_and_bases))
        self._sweeps = jax.jit(functools.partial(_sweeps))
        self.draws: Rows = jax.device_get(init_state(jax.random.key(seed), energy, max(self.chains, 256)))

    def with_parameters(self, energy: Energy) -> "EnergyCase":
        """A case for the same energy with other values in its arrays. It shares this one's compiled code."""
        other = copy.copy(self)
        other.energy = energy
        vars(other).pop("typical", None)
        return other

    def perturbed(self, scale: float, only: int | None = None) -> "EnergyCase":
        """A case with `scale` times `noise` added to every parameter, or to the one whose number is `only`."""
        graph, params, *others = nnx.split(self.energy, nnx.Param, ...)
        leaves, tree = jax.tree.flatten(params)
        leaves = [
            x + scale * self.noise(i, x) if only in (None, i) else x for i, x in enumerate(map(np.asarray, leaves))
        ]
        params = jax.tree.unflatten(tree, jax.device_put(leaves))
        return self.with_parameters(nnx.merge(graph, params, *others, copy=True))

    def noise(self, number: int, x: np.ndarray) -> np.ndarray:
        """A fixed random direction for parameter `number`, shaped like `x`. A matrix's gives fields of about 1."""
        noise = np.random.default_rng([self.seed, number]).normal(size=x.shape) / (x.size**0.25 if x.ndim > 1 else 1)
        return np.asarray(noise * (x.dtype.kind == "f"), x.dtype)

    def energies(self, state: Rows) -> np.ndarray:
        """The energy of each row, `(rows,)`."""
        return self._evaluate(state)[:, 0]

    def log_mass(self, state: Rows) -> np.ndarray:
        """Each row's unnormalised log probability: minus its energy, plus the log base measures."""
        energies, bases = self._evaluate(state).T
        return bases - energies

    def sweep(self, state: Rows, steps: int, free: Mapping[str, np.ndarray] | None = None) -> Rows:
        """The state of `chains` chains after some Gibbs sweeps of the `free` units, which by default are all."""
        fixed = {n: np.zeros(f.unit_shape, bool) if free is None else ~free[n] for n, f in self.blocks.items()}
        return jax.device_get(self._sweeps(jax.random.key(self.seed + steps), self.energy, state, steps, fixed))

    @functools.cached_property
    def typical(self) -> Rows:
        """Typical states: where chains that start from `draws` are after some sweeps."""
        return self.sweep(take_rows(self.draws, slice(self.chains)), _SWEEPS)

    def exact_log_partition(self, row: Rows) -> float | None:
        """mvh's exact log Z at this row's inputs and totals, or None if there is none or it would be slow."""
        plan = cheapest_plan(self.blocks, self.structure, self.structure.names, self.points)
        if plan is None or plan.work > _WORK:
            return None
        inputs = {name: row[name][0] for name in self.inputs} or None
        totals = {
            name: row[name].sum() for name, family in self.energy.visible.items() if family.has_fixed_total
        } or None
        try:
            return log_partition(jax.random.key(0), self.energy, method="exact", inputs=inputs, totals=totals).value
        except ValueError:
            return None

    def finite_rows(self, state: Rows, n: int) -> Rows:
        """`n` rows of a state that have finite energy, repeated if there are fewer. It is empty if there are none."""
        state = take_rows(state, slice(256))
        finite = np.flatnonzero(np.isfinite(self.energies(state)))
        return take_rows(state, np.resize(finite, n) if len(finite) else finite)

    def _evaluate(self, state: Rows) -> np.ndarray:
        """`energies_and_bases` of any number of rows. They go in padded chunks of one size, to compile only once."""
        n = n_rows(state)
        chunks = np.minimum(np.arange(n + -n % self._chunk), n - 1).reshape(-1, self._chunk)
        return np.concatenate([self._values(self.energy, take_rows(state, rows)) for rows in chunks], dtype=float)[:n]

    def _evaluations(self, name: str) -> int:
        """About how many times a block's update evaluates the energy."""
        family = self.blocks[name]
        kind = self.structure.form[name].kind
        if kind == "generic":
            return math.prod(family.unit_shape) * (family.n_values or 4) if family.discrete else 100
        return family.size if kind == "gaussian" else 1


def take_rows(state: Mapping[str, np.ndarray], rows: np.ndarray | slice) -> Rows:
    """Some rows of every block."""
    return {name: x[rows] for name, x in state.items()}


def energies_and_bases(energy: Energy, state: State) -> jax.Array:
    """`(rows, 2)`: each row's energy, and the sum of its log base measures."""
    blocks = with_learned(energy, energy.blocks)

    def one(s: State) -> jax.Array:
        bases = sum(family.log_base(s[name]).sum() for name, family in blocks.items())
        return jnp.array([energy.energy(dict(s)), bases], float)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(state)


def _sweeps(key: jax.Array, energy: Energy, state: State, steps: int, fixed: State) -> State:
    """`gibbs` with positional arguments, so that one compilation serves every number of steps and every mask."""
    return gibbs(key, energy, state, steps=steps, clamp=fixed)


def _power_of_two(n: float, least: int, most: int) -> int:
    """`n` clipped to a range, and rounded down to a power of two."""
    return 2 ** int(math.log2(min(max(n, least), most)))


Unit = tuple[str, int]
"""A block, and the flat number of one of its units. A block with a fixed total is one unit."""

_PILOT_SWEEPS = 12
_MOST_VALUES = 256
_MOST_STATISTICS = 12
_SMOOTH_NODES = 24
"""The number of nodes for a unit whose conditional is Gaussian."""
_REFINEMENTS = (0.75, 1, 1.5, 2.25)
"""The factors by which successive grids scale each continuous unit's number of nodes."""


class Axis(NamedTuple):
    """One unit's quadrature rule.

    Attributes:
        values: the nodes, `(nodes, elements)`.
        log_widths: the log of their weights, `(nodes,)`.
        ends: the positions (0, -1) of the end nodes beyond which the support continues.
    """

    values: np.ndarray
    log_widths: np.ndarray
    ends: list[int]


def units_of(case: EnergyCase, names: list[str]) -> list[Unit]:
    """All the units of these blocks."""
    return [(name, i) for name in names for i in range(case.blocks[name]._n_independent_units())]


def n_nodes(case: EnergyCase, unit: Unit) -> int:
    """About how many nodes a unit needs on a grid."""
    family = case.blocks[unit[0]]
    kind = case.structure.form[unit[0]].kind
    if family.has_fixed_total:
        return math.comb(family._default_total() + family.size - 1, family.size - 1)
    smooth = family.bounds == (-math.inf, math.inf) and not family.is_piecewise_quadratic
    return family.n_values or (64 if kind == "generic" else _SMOOTH_NODES if smooth and family.quadratic else 40)


class Grid:
    """The joint distribution of some units given all the others, on a product grid.

    The grid is refined until two successive ones agree.

    Args:
        case: the energy.
        units: the units that vary.
        base: one row of every block and input, which gives the values of the rest.

    Attributes:
        free: block -> a mask of the units that vary, in its `unit_shape`.
        log_sum: the log of the sum, or integral, of the unnormalised probability.
        probabilities: that of each point, flattened.
        moments: the expected product of each two `statistics`.
        squares: the expected square of each such product.
        error: how far the last two grids were apart, in `log_sum` or in a moment.

    Raises:
        Inconclusive: if the grid would be too large, doesn't converge, or has mass at its edges.
    """

    axes: list[Axis]
    shape: tuple[int, ...]
    error: float

    def __init__(self, case: EnergyCase, units: list[Unit], base: Rows) -> None:
        if math.prod(n_nodes(case, unit) for unit in units) > case.points:
            raise Inconclusive
        self.case = case
        self.units = units
        self.base = base
        self.free = {name: np.zeros(family.unit_shape, bool) for name, family in case.blocks.items()}
        for name, i in units:
            self.free[name].ravel()[slice(None) if case.blocks[name].has_fixed_total else i] = True
        pilots = self._pilots()
        flat = np.hstack(self._values_in(pilots[0]))
        self._centre = np.median(flat, axis=0)
        self._scale = np.ptp(np.percentile(flat, [5, 95], axis=0), axis=0) / 3
        self._scale[self._scale == 0] = 1
        samples = [np.concatenate(parts) for parts in zip(*map(self._values_in, pilots), strict=True)]
        previous = None
        for factor in _REFINEMENTS if any(not case.blocks[name].discrete for name, _ in units) else (1,):
            self.axes = [self._axis(unit, x, factor) for unit, x in zip(units, samples, strict=True)]
            self.shape = tuple(len(axis.values) for axis in self.axes)
            if math.prod(self.shape) > 2 * case.points:
                break
            self._sum()
            self.error = 0.0
            if previous is not None:
                self.error = max(abs(self.log_sum - previous[0]), np.abs(self.moments - previous[1]).max())
            if factor >= 1 and self.error < (0.03 if self._is_rough else 1e-3):
                return
            previous = self.log_sum, self.moments
        raise Inconclusive

    def states(self, index: np.ndarray) -> Rows:
        """The states at these flat positions of the grid."""
        state = take_rows(self.base, np.zeros(len(index), int))
        places = np.unravel_index(index, self.shape)
        for values, axis, place in zip(self._values_in(state), self.axes, places, strict=True):
            values[:] = axis.values[place]
        return state

    def statistics(self, state: Rows) -> np.ndarray:
        """Statistics `(rows, 1 + k)` of the varying units: a column of ones, then standardised values through tanh."""
        flat = (np.hstack(self._values_in(state)) - self._centre) / self._scale
        kept = np.linspace(0, flat.shape[1] - 1, min(flat.shape[1], _MOST_STATISTICS)).astype(int)
        return np.c_[np.ones(len(flat)), np.tanh(flat[:, kept] / 2)]

    @property
    def _is_rough(self) -> bool:
        """Whether a continuous unit has no closed form. Its density may have kinks, which slow convergence."""
        return any(
            not self.case.blocks[n].discrete and self.case.structure.form[n].kind == "generic" for n, _ in self.units
        )

    def _values_in(self, state: Rows) -> list[np.ndarray]:
        """Each varying unit's (rows, elements), as a view of the state."""
        counts = {name: self.case.blocks[name]._n_independent_units() for name in {name for name, _ in self.units}}
        return [state[name].reshape(len(state[name]), counts[name], -1)[:, i] for name, i in self.units]

    def _pilots(self) -> list[Rows]:
        """Pilot chains that show where the mass lies. Some clamp finite units at random values, to visit every mode."""
        case = self.case
        start = take_rows(self.base, np.zeros(case.chains, int))
        for values, draws in zip(self._values_in(start), self._values_in(case.draws), strict=True):
            values[:] = draws[: case.chains]
        infinite_units = {name: mask & (not case.blocks[name].n_values) for name, mask in self.free.items()}
        if not any(map(np.any, infinite_units.values())):
            return [start]
        forbidden = ~np.isfinite(case.energies(start))  # From there Metropolis accepts any jump, however far.
        for name, x in start.items():
            x[forbidden] = self.base[name]
        mixed = any(case.blocks[name].n_values for name, _ in self.units)
        pilots = [case.sweep(start, _PILOT_SWEEPS, free) for free in [self.free, *[infinite_units] * mixed]]
        if not all(np.isfinite(x).all() for pilot in pilots for x in pilot.values()):
            raise Inconclusive
        return pilots

    def _axis(self, unit: Unit, samples: np.ndarray, factor: float) -> Axis:
        """A rule for one unit that covers the pilots' `samples` with a margin. `factor` scales its number of nodes."""
        family = self.case.blocks[unit[0]]
        if family.has_fixed_total:
            values = compositions(round(samples[0].sum()), family.size, 2**20)
            return Axis(values, np.zeros(len(values)), [])
        if family.n_values:
            values = np.asarray(family.values(), float)
            return Axis(values.reshape(len(values), -1), np.zeros(len(values)), [])
        middle = (samples.max() + samples.min()) / 2
        reach = max(0.85 * np.ptp(samples), 6.5 * samples.std(), 8 * family.discrete)
        low = max(middle - reach, family.bounds[0])
        high = min(middle + reach, family.bounds[1])
        ends = [place for place, end, bound in zip((0, -1), (low, high), family.bounds, strict=True) if end != bound]
        if family.discrete:
            if high - low > _MOST_VALUES:
                raise Inconclusive
            values = np.arange(math.ceil(low), math.floor(high) + 1.0)
            return Axis(values[:, None], np.zeros(len(values)), ends)
        n = round(factor * n_nodes(self.case, unit))
        if len(ends) == 2 and n_nodes(self.case, unit) == _SMOOTH_NODES:
            # The trapezoid rule is the best one for a smooth peak.
            values, step = np.linspace(low, high, n, retstep=True)
            return Axis(values[:, None], np.full(n, np.log(step)), ends)
        # Gauss-Legendre, on each side of 0 separately because that is where kinks usually are.
        cuts = np.array([low, 0, high] if low < 0 < high else [low, high])
        nodes, widths = np.polynomial.legendre.leggauss(n // (len(cuts) - 1))
        halves = np.diff(cuts)[:, None] / 2
        return Axis((cuts[:-1, None] + halves * (nodes + 1)).reshape(-1, 1), np.log(halves * widths).ravel(), ends)

    def _chunks(self) -> Iterator[np.ndarray]:
        """The flat positions of the grid, in runs whose states fit in memory."""
        size = math.prod(self.shape)
        step = max(2**22 // sum(x.size for x in self.base.values()), 1)
        return (np.arange(start, min(start + step, size)) for start in range(0, size, step))

    def _sum(self) -> None:
        """Evaluate the energy on the present axes, and set `log_sum`, `probabilities`, `moments` and `squares`."""
        parts = [(self.case.log_mass(state), self.statistics(state)) for state in map(self.states, self._chunks())]
        log_mass, statistics = (np.concatenate(part) for part in zip(*parts, strict=True))
        log_mass = log_mass.reshape(self.shape) + sum(np.ix_(*(axis.log_widths for axis in self.axes)))
        self.log_sum = float(special.logsumexp(log_mass))
        probabilities = np.exp(log_mass - self.log_sum)
        edges = sum(np.take(probabilities, axis.ends, axis=i).sum() for i, axis in enumerate(self.axes) if axis.ends)
        if not (math.isfinite(self.log_sum) and edges < 1e-5):
            raise Inconclusive
        self.probabilities = probabilities.ravel()
        self.moments = (statistics.T * self.probabilities) @ statistics
        self.squares = (statistics.T**2 * self.probabilities) @ statistics**2
