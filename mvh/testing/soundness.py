"""Checks that an energy, at its present parameters, defines a distribution that can be trained."""

import functools

import jax
import numpy as np
from flax import nnx

from mvh._encoded import n_rows
from mvh.energies.base import Energy, State
from mvh.errors import DivergenceError
from mvh.inference.normalisability import RAYS, check_chains, check_couplings, check_tails
from mvh.testing.checklist import Fault, Inconclusive, require
from mvh.testing.reference import EnergyCase, Rows, energies_and_bases, take_rows

_ROWS = 16
_BOTH_BRANCHES = (
    "Keep logarithms, roots and divisions off 0 with a small constant, and keep both branches of a jnp.where finite."
)


def finite_values(case: EnergyCase) -> None:
    """The energy is a number at every state, or +inf where a state is forbidden."""
    for keys, x in jax.tree.leaves_with_path(nnx.state(case.energy, nnx.Param)):
        path = jax.tree_util.keystr(keys[:-1], simple=True, separator=".")
        require(np.isfinite(x).all(), f"the parameter {path} holds NaN or infinity", "Start it at finite values.")
    found = case.energies(_random_and_extreme_states(case))
    wrong = ~(found > -np.inf)
    words = f"the energy is {found[np.argmax(wrong)]} at {wrong.sum()} of {len(found)} random states"
    require(not wrong.any(), words, _BOTH_BRANCHES)


def normaliser(case: EnergyCase) -> None:
    """The partition function is finite."""
    try:
        check_tails(case.blocks, case.log_mass, take_rows(case.draws, slice(RAYS)), case.seed)
        if not all(family._is_bounded for family in case.blocks.values()):
            for state in _random_and_extreme_states(case), case.typical:
                check_couplings(case.energy, take_rows(state, slice(4)))
            case.exact_log_partition(take_rows(case.draws, slice(1)))
        check_chains(case.typical)
    except DivergenceError as error:
        raise Fault(str(error)) from None
    remedy = "Use +inf only for states that are impossible, and a large finite penalty to lead chains out of them."
    require(np.isfinite(case.energies(case.typical)).any(), "no chain finds a state of finite energy", remedy)


def finite_gradients(case: EnergyCase) -> None:
    """The energy has finite gradients in its parameters, and in its continuous blocks if it has any at all."""
    state = _finite_states(case)
    for keys, x in jax.tree.leaves_with_path(_parameter_gradient(case.energy, state)):
        path = jax.tree_util.keystr(keys[:-1], simple=True, separator=".")
        require(np.isfinite(x).all(), f"the gradient in the parameter {path} is not finite", _BOTH_BRANCHES)
    # Blocks with a closed form are compared with the energy later. A sampling rule with no energy, such as a noisy
    # ReLU, often draws exactly 0, where the gradient may rightly be infinite.
    names = [
        name
        for name, family in case.blocks.items()
        if case.structure.form[name].kind == "generic" and not family.discrete and family.has_energy
    ]
    try:
        gradients = _state_gradient(case.energy, state, {name: state[name] for name in names}) if names else {}
    except (ValueError, NotImplementedError):  # The energy has no reverse mode, so the sampler uses no gradient.
        return
    for name, x in gradients.items():
        require(np.isfinite(x).all(), f"the gradient in the block {name!r} is not finite", _BOTH_BRANCHES)


def true_gradients(case: EnergyCase) -> None:
    """The gradient in each parameter that is trained agrees with finite differences of the energy."""
    state = _finite_states(case)
    unperturbed = case.energies(state)
    leaves = jax.tree.leaves_with_path(jax.device_get(_parameter_gradient(case.energy, state)))
    if not leaves:
        raise Inconclusive
    for i, (keys, x) in enumerate(leaves[:64]):
        slope = np.sum(x * case.noise(i, x), dtype=float)
        differences = [
            (case.perturbed(step, i).energies(state) - unperturbed).sum() / step
            for step in (0.005, -0.005, 0.02, -0.02)
        ]
        fine = np.mean(differences[:2])
        coarse = np.mean(differences[2:])
        # The energy may have a kink nearby, so the tolerance grows with the disagreement among the differences.
        tolerance = (
            20 * abs(fine - coarse)
            + 2 * abs(differences[0] - differences[1])
            + 1e-6 * np.abs(unperturbed).sum() / 0.005
        )
        wrong = x.any() and abs(fine - slope) > tolerance + 0.2 * abs(fine)
        path = jax.tree_util.keystr(keys[:-1], simple=True, separator=".")
        found = f"along {path} the gradient gives a slope of {slope:.4g}, and differences give {fine:.4g}"
        require(not wrong, found, "Mend its custom derivative, or its stop_gradient: training follows the gradient.")


def fault_of(case: EnergyCase) -> Fault | None:
    """Why the case's parameters define no distribution, or None if they seem to define one."""
    try:
        finite_values(case)
        normaliser(case)
    except Fault as fault:
        return fault
    return None


def _random_and_extreme_states(case: EnergyCase) -> Rows:
    """Random states, of which the first two have every discrete unit at its first or its last value.

    Random draws of a large block would never reach those.
    """
    state = {name: x[:256].copy() for name, x in case.draws.items()}
    for name, family in case.blocks.items():
        if family.n_values:
            state[name][0], state[name][1] = np.asarray(family.values())[[0, -1]]
        elif family.discrete and not family.has_fixed_total:
            state[name][0] = family.bounds[0]
    return state


def _finite_states(case: EnergyCase) -> Rows:
    """A few states of finite energy: random ones if there are any, and else those that chains have found."""
    state = case.finite_rows(_random_and_extreme_states(case), _ROWS)
    return state if n_rows(state) else case.finite_rows(case.typical, _ROWS)


@jax.jit
def _parameter_gradient(energy: Energy, state: State) -> nnx.State:
    """The gradient in the parameters of the rows' total energy."""
    graph, params, *others = nnx.split(energy, nnx.Param, ...)
    return jax.grad(lambda params: energies_and_bases(nnx.merge(graph, params, *others, copy=True), state)[:, 0].sum())(
        params
    )


@jax.jit
@functools.partial(jax.grad, argnums=2)
def _state_gradient(energy: Energy, state: State, blocks: State) -> jax.Array:
    """The gradient of each row's energy in `blocks`, which replace their entries in `state`."""
    return jax.vmap(energy.energy)(state | blocks).sum()
