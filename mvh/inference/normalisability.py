"""The curvature of an energy with double ReLU units, in a form whose sign decides whether it is normalisable.

Proofs that an energy has no finite normaliser. Annealing alone would often return a confident number for one.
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


def precision_by_sides(staged: BoundEnergy, names: Sequence[str], state: State) -> Array:
    """The Hessian in these blocks, with each two-sided unit written as p - m for non-negative p and m.

    The p stand in the unit's place, and the m come last. A direction in which this form falls is one in which the
    energy does, since no unit's own energy at p - m exceeds that of p and m apart.
    """
    kinked = [name for name in names if staged.blocks[name]._is_piecewise_quadratic]
    if not kinked:
        return staged.quadratic(names, state)[1]

    def hessian(side: float) -> Array:
        moved = staged.with_function(lambda s: staged({**s, **{name: s[name] + side for name in kinked}}))
        return moved.quadratic(names, state)[1]

    above, below = hessian(1.0), hessian(-1.0)
    units = np.flatnonzero(np.concatenate([np.full(staged.blocks[name].size, name in kinked) for name in names]))
    across = (jnp.diag(jnp.diag(above)) - above)[units]
    return jnp.block([[above, across.T], [across, below[np.ix_(units, units)]]])


_MAX_ORDER = 8192
"""The most units whose Hessian is formed."""
_PROBES = 4
_RUNAWAY = 1e10
_RAYS, _RAY_STEPS = 32, 500


def check_chains(state: State) -> None:
    """Raise DivergenceError if a chain has run away."""
    for name, x in jax.device_get(state).items():
        if not (abs(x) < _RUNAWAY).all():
            raise DivergenceError(
                f"Chains ran away in block {name!r}, so the energy seems to have no finite normaliser. Check that its "
                "parameters are finite, and bound the couplings between unbounded units or use Bernoulli hidden units."
            )


def check_couplings(energy: Energy, state: State) -> None:
    """Raise DivergenceError if, at any of the first few chains, some direction provably holds infinite mass."""
    for reason, found in _faults(energy, state).items():
        if found:
            raise DivergenceError(f"The energy has no finite normaliser: {reason}.")


@jax.jit
def _faults(energy: Energy, state: State) -> dict[str, Array]:
    with jax.default_matmul_precision("highest"):  # It factorises Hessians that no sampler does.
        staged, state = bind(energy), {name: x[:_PROBES] for name, x in state.items()}
        faults = jax.lax.map(lambda s: _count_faults(staged, s) | _curvature_faults(staged, s), state)
        possible = jax.vmap(staged)(state) < jnp.inf
    return {reason: jnp.any(found & possible) for reason, found in faults.items()}


def _count_faults(staged: BoundEnergy, state: State) -> dict[str, Array]:
    """Summing out a count leaves exp(exp(field)). If the field can grow linearly, no family's tail makes up for it."""
    faults = {}
    for counts, family in staged.blocks.items():
        if not isinstance(family, Poisson) or staged.structure.form[counts].kind != "independent":
            continue
        for name in staged.structure.neighbours[counts]:
            if not staged.blocks[name]._bounded and staged.structure.degree([counts, name]) <= 2:
                slopes = jax.jacfwd(lambda x, c=counts, n=name: staged.natural(c, {**state, n: x}).field)(state[name])
                reason = (
                    f"the rates of the Poisson block {counts!r} grow exponentially with the unbounded block {name!r}. "
                    "Couple counts only to bounded units: Bernoulli, Binomial or Categorical"
                )
                faults[reason] = jnp.any((jnp.abs(slopes) if staged.blocks[name].bounds[0] < 0 else slopes) > 0)
    return faults


def _curvature_faults(staged: BoundEnergy, state: State) -> dict[str, Array]:
    """A quadratic energy must rise along every ray: in any direction for Gaussian units, upwards for truncated ones."""
    real = [name for name, family in staged.blocks.items() if isinstance(family, Gaussian)]
    truncated = [name for name, family in staged.blocks.items() if isinstance(family, TruncatedGaussian | DoubleReLU)]
    for names in (real + truncated, real, truncated):
        if names and staged.structure.degree(names) <= 2 and sum(staged.blocks[n].size for n in names) <= _MAX_ORDER:
            break
    else:
        return {}

    precision = precision_by_sides(staged, names, state)
    scale = jax.lax.rsqrt(jnp.where(jnp.diag(precision) > 0, jnp.diag(precision), 1))
    precision *= scale * scale[:, None]
    k = sum(staged.blocks[name].size for name in names if name in real)
    root = jnp.linalg.cholesky(precision[:k, :k])
    falls = ~jnp.all(jnp.diag(root) > 0)
    if k < len(precision):
        through = solve_triangular(root, precision[:k, k:], lower=True)
        falls |= _least_on_orthant(precision[k:, k:] - through.T @ through) < -1e-4
    reason = (
        f"it does not rise in every direction of the blocks {names}. Bound the couplings between them, "
        "raise their precisions, or use Bernoulli hidden units"
    )
    return {reason: falls}


def _least_on_orthant(matrix: Array) -> Array:
    """An upper bound on the least x' matrix x over non-negative unit vectors, by projected power iteration."""
    shift = jnp.maximum(jnp.linalg.eigvalsh(matrix)[-1], 0) + 0.1

    def descend(_: int, rays: Array) -> Array:
        rays = jnp.maximum(shift * rays - rays @ matrix, 0)
        return rays / jnp.linalg.norm(rays, axis=1, keepdims=True)

    rays = jax.random.exponential(jax.random.key(0), (_RAYS, len(matrix))) ** jnp.linspace(0, 4, _RAYS)[:, None]
    rays = jax.lax.fori_loop(0, _RAY_STEPS, descend, rays)
    return jnp.minimum(jnp.nanmin(jnp.sum(rays @ matrix * rays, axis=1)), jnp.diag(matrix).min())
