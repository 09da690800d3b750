"""Checks that an energy, at some parameters, defines a distribution that can be trained."""

import functools
import math
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

from mvh.energies.base import Energy, State
from mvh.errors import DivergenceError
from mvh.families import NoisyReLU
from mvh.inference.normalisability import check_chains, check_couplings
from mvh.testing.checklist import Fault, Inconclusive, require
from mvh.testing.reference import EnergyCase, Rows, pick, values
from mvh.testing.unit_distributions import FAR, LEAST_FALL

_RAYS, _ROWS = 64, 16
_BOTH_BRANCHES = (
    "Keep logarithms, roots and divisions off 0 with a small constant, and keep both branches of a jnp.where finite."
)


def finite_values(s: EnergyCase) -> None:
    """The energy is a number at every state, or +inf where a state is forbidden."""
    for keys, x in jax.tree.leaves_with_path(nnx.state(s.energy, nnx.Param)):
        path = jax.tree_util.keystr(keys[:-1], simple=True, separator=".")
        require(np.isfinite(x).all(), f"the parameter {path} holds NaN or infinity", "Start it at finite values.")
    found = s.energies(_extremes(s))
    wrong = ~(found > -np.inf)
    words = f"the energy is {found[np.argmax(wrong)]} at {wrong.sum()} of {len(found)} random states"
    require(not wrong.any(), words, _BOTH_BRANCHES)


def normaliser(s: EnergyCase) -> None:
    """The weights of all states have a finite sum."""
    remedy = (
        "Give each unbounded block a term that outgrows the rest, such as mvh.Unary's, and bound the couplings between"
        " such blocks."
    )
    for names, near, far in _rays(s):
        flat = s.log_mass(far) > s.log_mass(near) - LEAST_FALL
        flat &= np.isfinite(s.log_mass(far)) & np.isfinite(s.log_mass(near))
        require(not flat.any(), f"it has no finite normaliser: it doesn't rise far out in the blocks {names}", remedy)
    try:
        if not all(family._bounded for family in s.blocks.values()):
            for state in _extremes(s), s.typical:
                check_couplings(s.energy, pick(state, slice(4)))
            s.exact_log_partition(pick(s.draws, slice(1)))
        check_chains(s.typical)
    except DivergenceError as error:
        raise Fault(str(error)) from None
    remedy = "Use +inf only for states that are impossible, and a large finite penalty to lead chains out of them."
    require(np.isfinite(s.energies(s.typical)).any(), "no chain finds a state of finite energy", remedy)


def finite_gradients(s: EnergyCase) -> None:
    """The energy has finite gradients in its parameters, and in its continuous blocks if it has any at all."""
    state = _probe(s)
    for keys, x in jax.tree.leaves_with_path(_gradient(s.energy, state)):
        path = jax.tree_util.keystr(keys[:-1], simple=True, separator=".")
        require(np.isfinite(x).all(), f"the gradient in the parameter {path} is not finite", _BOTH_BRANCHES)
    # Closed forms are compared with the energy later. A noisy ReLU is often 0, where a slope may be infinite.
    names = [
        name
        for name, family in s.blocks.items()
        if s.structure.form[name].kind == "generic" and not family.discrete and not isinstance(family, NoisyReLU)
    ]
    try:
        slopes = _slopes(s.energy, state, {name: state[name] for name in names}) if names else {}
    except (ValueError, NotImplementedError):  # There is no reverse mode, and the sampler does without.
        return
    for name, x in slopes.items():
        require(np.isfinite(x).all(), f"the gradient in the block {name!r} is not finite", _BOTH_BRANCHES)


def true_gradients(s: EnergyCase) -> None:
    """The gradient in each parameter that is trained agrees with differences of the energy."""
    state = _probe(s)
    usual = s.energies(state)
    leaves = jax.tree.leaves_with_path(jax.device_get(_gradient(s.energy, state)))
    if not leaves:
        raise Inconclusive
    for i, (keys, x) in enumerate(leaves[:64]):
        slope = np.sum(x * s.noise(i, x), dtype=float)
        sides = [(s.shaken(step, i).energies(state) - usual).sum() / step for step in (0.005, -0.005, 0.02, -0.02)]
        fine, coarse = np.mean(sides[:2]), np.mean(sides[2:])
        # Differences are believed only as far as they agree with each other: the energy may have a kink nearby.
        doubt = 20 * abs(fine - coarse) + 2 * abs(sides[0] - sides[1]) + 1e-6 * np.abs(usual).sum() / 0.005
        wrong = x.any() and abs(fine - slope) > doubt + 0.2 * abs(fine)
        path = jax.tree_util.keystr(keys[:-1], simple=True, separator=".")
        found = f"along {path} the gradient gives a slope of {slope:.4g}, and differences give {fine:.4g}"
        require(not wrong, found, "Mend its custom derivative, or its stop_gradient: training follows the gradient.")


def fault_of(s: EnergyCase) -> Fault | None:
    """Why these parameters give no distribution, if they don't."""
    try:
        finite_values(s)
        normaliser(s)
    except Fault as fault:
        return fault
    return None


def _extremes(s: EnergyCase) -> Rows:
    """Random states, after two with all discrete units at their first or last value, as in a large block none is."""
    state = {name: x[:256].copy() for name, x in s.draws.items()}
    for name, family in s.blocks.items():
        if family.n_values:
            state[name][0], state[name][1] = np.asarray(family.values())[[0, -1]]
        elif family.discrete and not family._has_fixed_total:
            state[name][0] = family.bounds[0]
    return state


def _probe(s: EnergyCase) -> Rows:
    state = s.allowed(_extremes(s), _ROWS)
    return state if len(next(iter(state.values()))) else s.allowed(s.typical, _ROWS)


def _rays(s: EnergyCase) -> Iterator[tuple[list[str], Rows, Rows]]:
    """Pairs of far points on rays from random states: along single units, in whole blocks, and in all together."""
    names = [name for name, family in s.blocks.items() if not family._bounded]
    rng, start = np.random.default_rng(s.seed), pick(s.draws, slice(_RAYS))
    for moving in [[name] for name in names] + [names] * (len(names) > 1):
        near, far = dict(start), dict(start)
        for name in moving:
            (low, high), size = s.blocks[name].bounds, s.blocks[name].size
            direction = rng.normal(size=(_RAYS, size))
            if len(moving) == 1:
                direction[::2] = np.sign(direction[::2]) * (rng.integers(size, size=(_RAYS // 2, 1)) == np.arange(size))
            sign = 1 if math.isfinite(low) else -1 if math.isfinite(high) else np.sign(direction)
            step = (sign * np.abs(direction)).reshape(start[name].shape)
            near[name], far[name] = ((start[name] + t * step).astype(start[name].dtype) for t in FAR)
        yield moving, near, far


@jax.jit
def _gradient(energy: Energy, state: State) -> nnx.State:
    graph, params, *others = nnx.split(energy, nnx.Param, ...)
    return jax.grad(lambda params: values(nnx.merge(graph, params, *others, copy=True), state)[:, 0].sum())(params)


@jax.jit
@functools.partial(jax.grad, argnums=2)
def _slopes(energy: Energy, state: State, blocks: State) -> jax.Array:
    return jax.vmap(energy.energy)(state | blocks).sum()
