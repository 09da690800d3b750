"""A block's conditional distribution, given all the others."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, MultivariateNormal

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.checks import check_names, checked_state, require_proper
from mvh.energies.staging import stage
from mvh.energies.structure import structure
from mvh.families.base import Natural


def conditional(energy: Energy, name: str, state: Mapping[str, ArrayLike]) -> Distribution:
    """The distribution of the block `name`, as a NumPyro distribution with a leading batch axis.

    `state` holds every other block and every input, each `(rows, *shape)`. Independent units give a distribution with
    one batch entry per unit. Gaussian units that interact give a `MultivariateNormal` over the flattened block.

    Raises `ValueError` if there is no closed form, and `DivergenceError` if the parameters define no distribution
    (inside `jit` the distribution's parameters are NaN instead).
    """
    forms, blocks = structure(energy).form, inputs_of(energy) | energy.blocks
    check_names([name], blocks, "name")
    if name not in forms:
        raise ValueError(f"{name!r} is an input: it is always given, and has no conditional.")
    if forms[name].kind == "generic":
        raise ValueError(f"{name!r} has no closed-form conditional: {forms[name].reason}. mvh.gibbs can sample it.")
    # A multinomial's own values give its total.
    own_total = blocks[name]._conserved and (name in state or (name in energy.visible and not blocks[name].options))
    others = checked_state(state, blocks, [other for other in blocks if other != name or own_total], "state")
    if not others:  # A lone block's own values can only say how many rows are wanted.
        own = jnp.zeros(jnp.shape(state[name])) if name in state else blocks[name]._anchor()[None]
        others = checked_state({name: own}, blocks, [name], "state")
    if forms[name].kind == "independent":
        natural, proper = naturals(energy, name, others)
        require_proper(proper, f"The conditional of {name!r}")
        return blocks[name].distribution(natural)
    mean, scale, proper = _gaussian(energy, name, others)
    require_proper(proper, f"The conditional of {name!r}")
    return MultivariateNormal(mean, scale_tril=scale)


@functools.partial(jax.jit, static_argnames="name")
def naturals(energy: Energy, name: str, state: State) -> tuple[Natural, Array]:
    """The parameters of a block of independent units in each row, and whether they define a distribution."""
    with jax.default_matmul_precision("highest"):
        natural = jax.vmap(functools.partial(stage(energy).natural, name))(state)
    proper = energy.blocks[name]._proper(natural)
    return jax.tree.map(lambda x: jnp.where(proper, x, jnp.nan), natural), proper.reshape(proper.shape[0], -1).all(1)


@functools.partial(jax.jit, static_argnames="name")
def _gaussian(energy: Energy, name: str, state: State) -> tuple[Array, Array, Array]:
    def moments(example: State) -> tuple[Array, Array, Array]:
        field, precision = staged.quadratic([name], example)
        # Factorising in reverse order makes the inverse factor lower triangular, as NumPyro wants it.
        upper = jnp.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]
        scale = solve_triangular(upper.T, jnp.eye(len(field)), lower=True)
        mean = scale @ (field @ scale)
        return mean, scale, jnp.isfinite(mean).all()

    with jax.default_matmul_precision("highest"):
        staged = stage(energy)
        mean, scale, proper = jax.vmap(moments)(state)
    return mean, scale[0] if staged.structure.constant_curvature([name]) else scale, proper
