"""Checks of what is derived from an energy against the energy itself."""

import functools
import itertools
import math

import jax
import numpy as np

from mvh.energies import conditionals as closed_forms
from mvh.energies import marginals
from mvh.energies.base import Energy, State
from mvh.errors import DivergenceError
from mvh.families import NoisyReLU
from mvh.testing.checklist import Inconclusive, require
from mvh.testing.reference import EnergyCase, Grid, Rows, Unit, length, pick, units_of

_ROWS, _SWEEPS, _MOST_DENSE = 8, 4, 2048
_REMEDY = (
    "If it reads a global or an attribute that has changed since its first use, keep that in an nnx.Variable. Otherwise"
    " this is a fault in mvh: please report it."
)


def conditionals(s: EnergyCase) -> None:
    """Between two values of a block, a closed-form conditional's log density changes as the energy does."""
    state, before, after = _log_densities(s)
    if not before:
        raise Inconclusive
    for name in before:
        ends = s.log_mass(state), s.log_mass(_swapped(state, [name]))
        _compare(
            f"the change in log p({name} | the rest)", after[name] - before[name], ends[1] - ends[0], _rounding(*ends)
        )


def update_groups(s: EnergyCase) -> None:
    """Blocks that are updated together don't interact."""
    state = s.allowed(s.typical, _ROWS)
    pairs = [pair for group in s.structure.groups for pair in itertools.combinations(group, 2)]
    if not pairs:
        raise Inconclusive
    for a, b in pairs[:64]:
        neither, first, second, both = ends = [s.energies(_swapped(state, names)) for names in ([], [a], [b], [a, b])]
        if (known := np.isfinite(ends).all(axis=0)).any():
            change = (both - second)[known], (first - neither)[known]
            _compare(f"after a change of {b!r}, the effect of {a!r}", *change, _rounding(*ends))


def free_energy(s: EnergyCase) -> None:
    """`mvh.free_energy` is the sum over the hidden blocks: directly if they are small, or by Bayes' rule."""
    state, densities, _ = _log_densities(s)
    try:
        found = np.asarray(marginals.free_energy(s.energy, {n: state[n] for n in s.inputs | s.energy.visible}), float)
    except (ValueError, DivergenceError):  # The latter can come of the noise that was added to the parameters.
        raise Inconclusive from None
    hidden, log_mass = list(s.energy.hidden), s.log_mass(state)
    apart = all(s.structure.neighbours[name].isdisjoint(hidden) and name in densities for name in hidden)
    if apart := apart and not _has_heuristic(s):
        _compare("the free energy", found, sum(densities[name] for name in hidden) - log_mass, _rounding(log_mass))
    try:
        grid = Grid(s, units_of(s, hidden), pick(state, slice(1))) if hidden else None
    except Inconclusive:
        if not apart:
            raise
    else:
        truth = -log_mass[:1] if grid is None else np.array([-grid.log_sum])
        _compare("the free energy", found[:1], truth, 5e-3 + _rounding(log_mass))


def log_partition(s: EnergyCase) -> None:
    """If every unit fits on one grid, an exact `mvh.log_partition` is the grid's sum."""
    if len(_window(s)) < len(units_of(s, list(s.blocks))):
        raise Inconclusive
    grid = _joint(s)
    if (found := s.exact_log_partition(grid.base)) is None:
        raise Inconclusive
    _compare("log Z", np.array([found]), np.array([grid.log_sum]), 5e-3 + _rounding(s.log_mass(grid.base)))


def sampler(s: EnergyCase) -> None:
    """`mvh.gibbs` leaves the law of the free units as it is, and the clamped ones alone."""
    if _has_heuristic(s):
        raise Inconclusive
    grid = _joint(s)
    start = grid.states(np.random.default_rng(s.seed).choice(len(grid.shares), s.chains, p=grid.shares))
    final = s.sweep(start, _SWEEPS, grid.free)
    for name, free in grid.free.items():
        require(
            np.array_equal(final[name][:, ~free], start[name][:, ~free]), f"clamped units of {name!r} move", _REMEDY
        )
    statistics = grid.statistics(final)
    # Bernstein's bound on the mean of bounded terms, at odds of exp(-20) for each statistic.
    bound = np.sqrt(40 * (grid.squares - grid.moments**2).clip(0) / s.chains) + 27 / s.chains + 3 * grid.error
    _compare(
        "a moment of the chains", (statistics.T @ statistics / s.chains).ravel(), grid.moments.ravel(), bound.ravel()
    )


def _window(s: EnergyCase) -> list[Unit]:
    """As many units as fit on a grid, taken from the blocks in turn."""
    rng, points = np.random.default_rng(s.seed), 1
    chosen: list[Unit] = []
    blocks = [units_of(s, [name]) for name in s.blocks]
    for unit in itertools.chain(
        *itertools.zip_longest(*([b[i] for i in rng.permutation(len(b))[:20]] for b in blocks))
    ):
        if unit is not None and points * length(s, unit) <= s.points // 4 and len(chosen) < 24:
            chosen.append(unit)
            points *= length(s, unit)
    return chosen


@functools.lru_cache(maxsize=1)
def _joint(s: EnergyCase) -> Grid:
    if not (units := _window(s)):
        raise Inconclusive
    return Grid(s, units, s.allowed(s.typical, 1))


@functools.lru_cache(maxsize=1)
def _log_densities(s: EnergyCase) -> tuple[Rows, Rows, Rows]:
    """Some states; and each closed-form block's conditional log density there, at its own value and at another's."""
    state = s.allowed(s.typical, _ROWS)
    for name, family in s.blocks.items():
        if isinstance(family, NoisyReLU):  # Off its atom at 0, its density has the energy's shape.
            state[name] = state[name] + 0.1
    kinds = {name: s.structure.form[name].kind for name in s.blocks}
    names = [
        n
        for n, kind in kinds.items()
        if kind == "independent" or (kind == "gaussian" and s.blocks[n].size <= _MOST_DENSE)
    ]
    found = jax.device_get(_conditionals(s.energy, state, {name: _swapped(state, [name])[name] for name in names}))
    return state, {name: x[0].astype(float) for name, x in found.items()}, {name: x[1] for name, x in found.items()}


@jax.jit
def _conditionals(energy: Energy, state: State, others: State) -> State:
    found = {}
    for name, other in others.items():
        law = closed_forms.conditional(energy, name, state)
        both = jax.numpy.stack([state[name], other]).reshape(2, len(other), *law.shape()[1:])
        found[name] = law.log_prob(both).reshape(2, len(other), -1).sum(axis=-1)
    return found


def _swapped(state: Rows, names: list[str]) -> Rows:
    """With each row's values of these blocks taken from the row before."""
    return state | {name: np.roll(state[name], 1, axis=0) for name in names}


def _has_heuristic(s: EnergyCase) -> bool:
    return any(isinstance(family, NoisyReLU) for family in s.blocks.values())


def _rounding(*energies: np.ndarray) -> float:
    return 2e-3 + 1e-4 * float(np.abs(np.nan_to_num(energies, posinf=0, neginf=0)).max())


def _compare(what: str, found: np.ndarray, truth: np.ndarray, tolerance: float | np.ndarray) -> None:
    wrong = np.isfinite(truth) & ~(np.abs(found - truth) <= tolerance)
    at = np.argmax(wrong)
    remedy = "Keep both branches of any jnp.where finite." if math.isnan(found[at]) else _REMEDY
    require(not wrong.any(), f"{what} is {found[at]:.5g}, but the energy itself gives {truth[at]:.5g}", remedy)
