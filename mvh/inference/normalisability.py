"""Checks that detect an energy with no finite normaliser, for which AIS alone would often return a confident number.

They are one-sided: an energy that passes may still have none.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.errors import DivergenceError
from mvh.families import DoubleReLU, Gaussian, Poisson, TruncatedGaussian

_MAX_MAGNITUDE = 1e10
"""A chain with a value this large has diverged."""
_CHAINS_CHECKED = 4
_MAX_HESSIAN_SIZE = 8192
"""The most units whose Hessian is formed."""
_POWER_RESTARTS = 32
_POWER_STEPS = 500


def check_chains(state: State) -> None:
    """Raise DivergenceError if any chain holds NaN or a huge value. `state` is name -> (chains, *shape)."""
    for name, x in jax.device_get(state).items():
        if not (abs(x) < _MAX_MAGNITUDE).all():
            raise DivergenceError(
                f"Chains ran away in block {name!r}, so the energy seems to have no finite normaliser. Check that its "
                "parameters are finite, and bound the couplings between unbounded units or use Bernoulli hidden units."
            )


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
        faults = jax.lax.map(lambda s: _poisson_faults(bound, s) | _curvature_faults(bound, s), state)
        allowed = jax.vmap(bound)(state) < jnp.inf
    return {reason: jnp.any(found & allowed) for reason, found in faults.items()}


def _poisson_faults(energy: BoundEnergy, state: State) -> dict[str, Array]:
    """Find Poisson blocks whose field grows linearly with an unbounded block.

    Summing out a count leaves the factor exp(exp(field)), and no family's tail falls fast enough to make up for that.
    """
    faults = {}
    for counts, family in energy.blocks.items():
        if not isinstance(family, Poisson) or energy.structure.form[counts].kind != "independent":
            continue
        for name in energy.structure.neighbours[counts]:
            if not energy.blocks[name]._is_bounded and energy.structure.degree([counts, name]) <= 2:
                slopes = jax.jacfwd(lambda x, c=counts, n=name: energy.natural(c, {**state, n: x}).field)(state[name])
                reason = (
                    f"the rates of the Poisson block {counts!r} grow exponentially with the unbounded block {name!r}. "
                    "Couple counts only to bounded units: Bernoulli, Binomial or Categorical"
                )
                can_be_negative = energy.blocks[name].bounds[0] < 0
                faults[reason] = jnp.any((jnp.abs(slopes) if can_be_negative else slopes) > 0)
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
