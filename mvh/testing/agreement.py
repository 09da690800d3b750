"""Checks that what mvh derives from an energy agrees with direct evaluation of that energy."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from mvh.energies import marginals
from mvh.energies.base import Energy, State
from mvh.energies.conditionals import conditional
from mvh.errors import DivergenceError
from mvh.testing.checklist import Inconclusive, require
from mvh.testing.reference import EnergyCase, Grid, Rows, Unit, n_nodes, take_rows, units_of

_ROWS = 8
_SWEEPS = 4
_MOST_DENSE = 2048
"""The size of the largest block whose full-covariance conditional is checked."""
_REMEDY = (
    "If it reads a global or an attribute that has changed since its first use, keep that in an nnx.Variable. Otherwise"
    " this is a fault in mvh: please report it."
)


def conditionals(case: EnergyCase) -> None:
    """Between two values of a block, a closed-form conditional's log density changes as the energy does."""
    state, before, after = _log_densities(case)
    if not before:
        raise Inconclusive
    for name in before:
        ends = case.log_mass(state), case.log_mass(_swapped(state, [name]))
        _compare(
            f"the change in log p({name} | the rest)", after[name] - before[name], ends[1] - ends[0], _rounding(*ends)
        )


def update_groups(case: EnergyCase) -> None:
    """Blocks that are updated together don't interact."""
    state = case.finite_rows(case.typical, _ROWS)
    pairs = [pair for group in case.structure.groups for pair in itertools.combinations(group, 2)]
    if not pairs:
        raise Inconclusive
    for a, b in pairs[:64]:
        ends = [case.energies(_swapped(state, names)) for names in ([], [a], [b], [a, b])]
        neither, first, second, both = ends
        known = np.isfinite(ends).all(axis=0)
        if known.any():
            change = (both - second)[known], (first - neither)[known]
            _compare(f"after a change of {b!r}, the effect of {a!r}", *change, _rounding(*ends))


def free_energy(case: EnergyCase) -> None:
    """`mvh.free_energy` agrees with Bayes' rule, and with a direct sum over the hidden blocks if they are small."""
    state, densities, _ = _log_densities(case)
    try:
        found = np.asarray(
            marginals.free_energy(case.energy, {n: state[n] for n in case.inputs | case.energy.visible}), float
        )
    except (ValueError, DivergenceError):  # Perturbed parameters may diverge, which is no fault of the energy.
        raise Inconclusive from None
    hidden = list(case.energy.hidden)
    log_mass = case.log_mass(state)
    # If the posterior factorises over the hidden blocks, then p(visible) = p(visible, hidden) / p(hidden | visible).
    factorises = all(case.structure.neighbours[name].isdisjoint(hidden) and name in densities for name in hidden)
    by_bayes = factorises and _has_energy(case)
    if by_bayes:
        _compare("the free energy", found, sum(densities[name] for name in hidden) - log_mass, _rounding(log_mass))
    try:
        grid = Grid(case, units_of(case, hidden), take_rows(state, slice(1))) if hidden else None
    except Inconclusive:
        if not by_bayes:
            raise
    else:
        truth = -log_mass[:1] if grid is None else np.array([-grid.log_sum])
        _compare("the free energy", found[:1], truth, 5e-3 + _rounding(log_mass))


def log_partition(case: EnergyCase) -> None:
    """If every unit fits on one grid, an exact `mvh.log_partition` is the grid's sum."""
    if len(_units_for_grid(case)) < len(units_of(case, list(case.blocks))):
        raise Inconclusive
    grid = _joint_grid(case)
    found = case.exact_log_partition(grid.base)
    if found is None:
        raise Inconclusive
    _compare("log Z", np.array([found]), np.array([grid.log_sum]), 5e-3 + _rounding(case.log_mass(grid.base)))


def sampler(case: EnergyCase) -> None:
    """`mvh.gibbs` leaves the distribution of the free units invariant, and doesn't move the clamped ones."""
    if not _has_energy(case):
        raise Inconclusive
    grid = _joint_grid(case)
    start = grid.states(
        np.random.default_rng(case.seed).choice(len(grid.probabilities), case.chains, p=grid.probabilities)
    )
    final = case.sweep(start, _SWEEPS, grid.free)
    for name, free in grid.free.items():
        require(
            np.array_equal(final[name][:, ~free], start[name][:, ~free]), f"clamped units of {name!r} move", _REMEDY
        )
    statistics = grid.statistics(final)
    # Bernstein's inequality for a mean of bounded terms, at a false-alarm rate of about exp(-20) for each moment.
    bound = np.sqrt(40 * (grid.squares - grid.moments**2).clip(0) / case.chains) + 27 / case.chains + 3 * grid.error
    _compare(
        "a moment of the chains", (statistics.T @ statistics / case.chains).ravel(), grid.moments.ravel(), bound.ravel()
    )


def _units_for_grid(case: EnergyCase) -> list[Unit]:
    """As many units as fit on a grid, chosen at random from each block in turn."""
    rng = np.random.default_rng(case.seed)
    points = 1
    chosen: list[Unit] = []
    blocks = [units_of(case, [name]) for name in case.blocks]
    shuffled = [[units[i] for i in rng.permutation(len(units))[:20]] for units in blocks]
    for unit in itertools.chain(*itertools.zip_longest(*shuffled)):
        if unit is not None and points * n_nodes(case, unit) <= case.points // 4 and len(chosen) < 24:
            chosen.append(unit)
            points *= n_nodes(case, unit)
    return chosen


@functools.lru_cache(maxsize=1)
def _joint_grid(case: EnergyCase) -> Grid:
    """The distribution of those units, given a typical state of the others."""
    units = _units_for_grid(case)
    if not units:
        raise Inconclusive
    return Grid(case, units, case.finite_rows(case.typical, 1))


@functools.lru_cache(maxsize=1)
def _log_densities(case: EnergyCase) -> tuple[Rows, Rows, Rows]:
    """Evaluate the closed-form conditionals at some typical states.

    Returns:
        The states; block -> its conditional log density at its own value, `(rows,)`; and the same at the value that
        the block has in the previous row.
    """
    state = case.finite_rows(case.typical, _ROWS)
    for name, family in case.blocks.items():
        if not family.has_energy and not family.discrete:
            # A noisy ReLU has an atom at 0. Above that, its density is proportional to the energy's.
            state[name] = state[name] + 0.1
    kinds = {name: case.structure.form[name].kind for name in case.blocks}
    names = [
        n
        for n, kind in kinds.items()
        if kind == "independent" or (kind == "gaussian" and case.blocks[n].size <= _MOST_DENSE)
    ]
    found = jax.device_get(_conditionals(case.energy, state, {name: _swapped(state, [name])[name] for name in names}))
    return state, {name: x[0].astype(float) for name, x in found.items()}, {name: x[1] for name, x in found.items()}


@jax.jit
def _conditionals(energy: Energy, state: State, others: State) -> State:
    """Block -> `(2, rows)`: its conditional log density given `state`, at its value there and at that in `others`."""
    found = {}
    for name, other in others.items():
        distribution = conditional(energy, name, state)
        both = jnp.stack([state[name], other]).reshape(2, len(other), *distribution.shape()[1:])
        found[name] = distribution.log_prob(both).reshape(2, len(other), -1).sum(axis=-1)
    return found


def _swapped(state: Rows, names: list[str]) -> Rows:
    """The state with each row's values of these blocks taken from the previous row."""
    return state | {name: np.roll(state[name], 1, axis=0) for name in names}


def _has_energy(case: EnergyCase) -> bool:
    """Whether every block's sampler follows the energy."""
    return all(family.has_energy for family in case.blocks.values())


def _rounding(*energies: np.ndarray) -> float:
    """The float32 rounding error to allow in a difference of these energies."""
    return 2e-3 + 1e-4 * float(np.abs(np.nan_to_num(energies, posinf=0, neginf=0)).max())


def _compare(what: str, found: np.ndarray, truth: np.ndarray, tolerance: float | np.ndarray) -> None:
    """Require a derived quantity to agree with the reference wherever that is finite."""
    wrong = np.isfinite(truth) & ~(np.abs(found - truth) <= tolerance)
    at = np.argmax(wrong)
    remedy = "Keep both branches of any jnp.where finite." if math.isnan(found[at]) else _REMEDY
    require(not wrong.any(), f"{what} is {found[at]:.5g}, but the energy itself gives {truth[at]:.5g}", remedy)
