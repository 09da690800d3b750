"""Checks that detect an energy with no finite normaliser, for which AIS alone would often return a confident number.

They are one-sided: an energy that passes may still have none.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.errors import DivergenceError
from mvh.families import DoubleReLU, Family, Gaussian, Poisson, TruncatedGaussian
from mvh.inference.plan import gibbs_plan
from mvh.inference.untied import UntiedMixtureBlock

_MAX_MAGNITUDE = 1e10
"""A chain with a value this large has diverged."""
_CHAINS_CHECKED = 4
_MAX_HESSIAN_SIZE = 8192
"""The most units whose Hessian is formed."""
_POWER_RESTARTS = 32
_POWER_STEPS = 500

RAYS = 64
"""How many states `check_tails` should start from."""
FAR = np.array([1e9, 1e12])
"""Two points far out in a tail."""
LEAST_FALL = 0.9 * math.log(FAR[1] / FAR[0])
"""A log density that falls by less than this between them decays no faster than 1 / x, so its integral is infinite."""

Rows = dict[str, Any]
"""Block -> (rows, *shape), as NumPy arrays."""


def check_chains(state: State) -> None:
    """Raise DivergenceError if any chain holds NaN or a huge value. `state` is name -> (chains, *shape)."""
    for name, x in jax.device_get(state).items():
        if not (abs(x) < _MAX_MAGNITUDE).all():
            raise DivergenceError(
                f"Chains ran away in block {name!r}, so the energy seems to have no finite normaliser. Check that its "
                "parameters are finite, and bound the couplings between unbounded units or use Bernoulli hidden units."
            )


def check_tails(blocks: Mapping[str, Family], log_mass: Callable[[Rows], Any], start: Rows, seed: int = 0) -> None:
    """Raise DivergenceError if the density doesn't decay along some random ray through the unbounded blocks.

    Args:
        blocks: The energy's blocks.
        log_mass: Gives the unnormalised log density of some states, (rows,).
        start: The states from which the rays start, with any inputs.
        seed: Seeds the directions.
    """
    for names, *points in _rays(blocks, start, np.random.default_rng(seed)):
        near, far = (np.asarray(log_mass(point), float) for point in points)
        if np.any((far > near - LEAST_FALL) & np.isfinite(far) & np.isfinite(near)):
            raise DivergenceError(
                f"The energy has no finite normaliser: it doesn't rise far out in the blocks {names}. Give each"
                " unbounded block a term that outgrows the rest, such as mvh.Unary's, and bound the couplings between"
                " such blocks."
            )


def _rays(
    blocks: Mapping[str, Family], start: Rows, rng: np.random.Generator
) -> Iterator[tuple[list[str], Rows, Rows]]:
    """Pairs of distant points on rays along single units, whole blocks, and all blocks together.

    Yields:
        The unbounded blocks that move, the nearer points, and the farther ones.
    """
    names = [name for name, family in blocks.items() if not family._is_bounded]
    for moving in [[name] for name in names] + [names] * (len(names) > 1):
        near = dict(start)
        far = dict(start)
        for name in moving:
            low, high = blocks[name].bounds
            size = blocks[name].size
            direction = rng.normal(size=(len(start[name]), size))
            if len(moving) == 1:  # Every second ray moves a single element.
                single = direction[::2]
                direction[::2] = np.sign(single) * (rng.integers(size, size=(len(single), 1)) == np.arange(size))
            sign = 1 if math.isfinite(low) else -1 if math.isfinite(high) else np.sign(direction)
            step = (sign * np.abs(direction)).reshape(start[name].shape)
            near[name], far[name] = ((start[name] + t * step).astype(start[name].dtype) for t in FAR)
        yield moving, near, far


def check_couplings(energy: Energy, state: State) -> None:
    """Raise DivergenceError if the mass along some direction of the unbounded blocks is provably infinite.

    Args:
        energy: The model.
        state: Name -> (chains, *shape). Couplings may depend on the other blocks, so they are checked at each of the
            first few chains.
    """
    for reason, found in _faults(energy, state).items():
        if found:
            raise DivergenceError(f"The energy has no finite normaliser: {reason}.")


@jax.jit
def _faults(energy: Energy, state: State) -> dict[str, Array]:
    """The description of each possible fault -> whether it is present at any chain whose state is allowed."""
    # This factorises Hessians that no sampler does, so it needs full precision for every energy.
    with jax.default_matmul_precision("highest"):
        bound = bind(energy)
        state = {name: x[:_CHAINS_CHECKED] for name, x in state.items()}
        at_states = bound.at_classes(state)
        faults = jax.lax.map(lambda s: _field_faults(at_states, s) | _curvature_faults(at_states, s), state)
        faults |= jax.vmap(lambda s: _component_faults(bound.given(s)))(state)
        allowed = jax.vmap(at_states)(state) < jnp.inf
    return {reason: jnp.any(found & allowed) for reason, found in faults.items()}


def _component_faults(energy: BoundEnergy) -> dict[str, Array]:
    """Find a mixture component whose own precision is not positive definite, although no chain may be in it."""
    plan = gibbs_plan(energy)
    if not plan.untied:
        return {}
    free = {name: jnp.ones(family.unit_shape, bool) for name, family in energy.blocks.items()}
    log_volumes = UntiedMixtureBlock(energy, plan).factorise(free).untied.log_volume
    reason = (
        f"at some class of {plan.indicator!r}, it does not rise in every direction of the blocks"
        f" {[*plan.dense, *plan.diagonal]}. Write each class's energy as a sum of squares, or raise its precisions"
    )
    return {reason: ~jnp.isfinite(log_volumes).all()}


def _field_faults(energy: BoundEnergy, state: State) -> dict[str, Array]:
    """Find blocks whose field grows linearly with an unbounded block, in a direction that their family can't take.

    That is towards one of its `field_bounds`, or upwards for a Poisson block. Summing out a Poisson count leaves the
    factor exp(exp(field)), and no family's tail falls fast enough to make up for that.
    """
    faults = {}
    for name, family in energy.blocks.items():
        is_poisson = isinstance(family, Poisson)
        if not (is_poisson or family._has_field_bounds) or energy.structure.form[name].kind != "independent":
            continue
        ends = (False, True) if is_poisson else map(math.isfinite, family.field_bounds)
        barred = [sign for sign, is_barred in zip((-1, 1), ends, strict=True) if is_barred]
        for other in energy.structure.neighbours[name]:
            if energy.blocks[other]._is_bounded or energy.structure.degree([name, other]) > 2:
                continue
            slopes = jax.jacfwd(lambda x, a=name, b=other: energy.natural(a, {**state, b: x}).field)(state[other])
            moves = [sign for sign, end in zip((-1, 1), energy.blocks[other].bounds, strict=True) if math.isinf(end)]
            reason = (
                f"the rates of the Poisson block {name!r} grow exponentially with the unbounded block {other!r}. "
                "Couple counts only to bounded units: Bernoulli, Binomial or Categorical"
                if is_poisson
                else f"the unbounded block {other!r} can take the field of {name!r} out of its field_bounds. "
                f"Couple {name!r} only to bounded units: Bernoulli, Binomial or Categorical"
            )
            faults[reason] = jnp.any(jnp.array([(a * b * slopes > 0).any() for a in barred for b in moves]))
    return faults


def _curvature_faults(energy: BoundEnergy, state: State) -> dict[str, Array]:
    """Find a ray in the support along which a quadratic energy doesn't rise.

    The Hessian must be positive definite in the Gaussian units. Its Schur complement must then be copositive in the
    units that are restricted to be non-negative.
    """
    real = [name for name, family in energy.blocks.items() if isinstance(family, Gaussian)]
    truncated = [name for name, family in energy.blocks.items() if isinstance(family, TruncatedGaussian | DoubleReLU)]
    for names in (real + truncated, real, truncated):
        size = sum(energy.blocks[name].size for name in names)
        if names and energy.structure.degree(names) <= 2 and size <= _MAX_HESSIAN_SIZE:
            break
    else:
        return {}

    precision = two_sided_hessian(energy, names, state)
    scale = jax.lax.rsqrt(jnp.where(jnp.diag(precision) > 0, jnp.diag(precision), 1))
    precision *= scale * scale[:, None]
    n_real = sum(energy.blocks[name].size for name in names if name in real)
    factor = jnp.linalg.cholesky(precision[:n_real, :n_real])
    improper = ~jnp.all(jnp.diag(factor) > 0)
    if n_real < len(precision):
        cross = solve_triangular(factor, precision[:n_real, n_real:], lower=True)
        improper |= _minimum_on_orthant(precision[n_real:, n_real:] - cross.T @ cross) < -1e-4
    reason = (
        f"it does not rise in every direction of the blocks {names}. Bound the couplings between them, "
        "raise their precisions, or use Bernoulli hidden units"
    )
    return {reason: improper}


def two_sided_hessian(energy: BoundEnergy, names: Sequence[str], state: State) -> Array:
    """The Hessian in some blocks, with each piecewise quadratic (double ReLU) unit written as p - m for p, m >= 0.

    If this quadratic form is negative in some direction, the energy falls in that direction too, since a unit's own
    energy at p - m never exceeds the sum of its energies at p and at -m.

    Args:
        energy: The model.
        names: The blocks, which are flattened and concatenated.
        state: One example of the other blocks.

    Returns:
        (d + k, d + k), for d units of which k are piecewise quadratic. Each p takes its unit's place, and the m come
        last.
    """
    two_sided = [name for name in names if energy.blocks[name].is_piecewise_quadratic]
    if not two_sided:
        return energy.quadratic(names, state)[1]

    def hessian(side: float) -> Array:
        shifted = energy.with_function(lambda s: energy({**s, **{name: s[name] + side for name in two_sided}}))
        return shifted.quadratic(names, state)[1]

    positive = hessian(1.0)
    negative = hessian(-1.0)
    units = np.flatnonzero(np.concatenate([np.full(energy.blocks[name].size, name in two_sided) for name in names]))
    cross = (jnp.diag(jnp.diag(positive)) - positive)[units]
    return jnp.block([[positive, cross.T], [cross, negative[np.ix_(units, units)]]])


def _minimum_on_orthant(matrix: Array) -> Array:
    """An upper bound on the minimum of x' matrix x over non-negative unit vectors, by projected power iteration."""
    shift = jnp.maximum(jnp.linalg.eigvalsh(matrix)[-1], 0) + 0.1

    def descend(_: int, rays: Array) -> Array:
        rays = jnp.maximum(shift * rays - rays @ matrix, 0)
        return rays / jnp.linalg.norm(rays, axis=1, keepdims=True)

    # The initial directions range from uniform to nearly one-hot.
    powers = jnp.linspace(0, 4, _POWER_RESTARTS)[:, None]
    rays = jax.random.exponential(jax.random.key(0), (_POWER_RESTARTS, len(matrix))) ** powers
    rays = jax.lax.fori_loop(0, _POWER_STEPS, descend, rays)
    return jnp.minimum(jnp.nanmin(jnp.sum(rays @ matrix * rays, axis=1)), jnp.diag(matrix).min())
