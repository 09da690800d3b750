"""One step of a user's `Kernel` on one chain: the density that it is given, and the checks on what it returns."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.sampled import Kernel
from mvh.families import Family, Natural, NoisyReLU, TruncatedGaussian


def initial_state(name: str, kernel: Kernel, x: Array) -> Any:
    """`kernel.init(x)`, once both of the kernel's methods are known to take the right arguments."""
    for method, arguments in ("init", ["x"]), ("step", ["key", "log_density", "x", "state"]):
        try:
            inspect.signature(getattr(kernel, method)).bind(*arguments)
        except TypeError:
            raise ValueError(
                f"sampler[{name!r}].{method} must take the arguments ({', '.join(arguments)}). A kernel of another"
                " library needs a small class around it."
            ) from None
    return kernel.init(x)


def user_step(
    key: Array,
    name: str,
    kernel: Kernel,
    family: Family,
    energy: Callable[[Array], Array],
    x: Array,
    free: Array | None,
    state: Any,
) -> tuple[Array, Any]:
    """Move one chain's block with a kernel that knows nothing of clamps.

    In place of the clamped units, the kernel sees auxiliary variables that are drawn afresh, are independent of the
    free units, and are discarded afterwards. Whatever leaves that joint density invariant also leaves invariant the
    conditional of the free units. Merely restoring the clamped values after the move would not.

    Args:
        key: A random key.
        name: The block's name, for errors.
        kernel: The user's kernel.
        family: The block's family. The target is exp(-energy) times its base measure.
        energy: The energy as a function of this block.
        x: The current value, of shape `family.shape`.
        free: Which units may change, of shape `family.unit_shape`. None if all may.
        state: The kernel's state.

    Returns:
        The new value, which is NaN if it is outside the support or its density is undefined; and the next state.
    """
    if isinstance(family, NoisyReLU):  # Its sampling rule has no density.
        family = TruncatedGaussian(family.shape)
    auxiliary_key, step_key = jax.random.split(key)
    is_free = jnp.ones(family.unit_shape, bool) if free is None else free
    moves = family.per_element(is_free)
    start = jnp.where(moves, _into_support(family, x), x)
    auxiliary = None if free is None or family.has_fixed_total else _auxiliary(family, jnp.where(moves, 0, x))
    if auxiliary is not None:
        start = jnp.where(moves, start, family.sample(auxiliary_key, auxiliary)).astype(x.dtype)

    def raw_log_density(y: Array) -> Array:
        y = jnp.asarray(y, x.dtype)
        per_unit = family.log_base(y)
        if auxiliary is not None:
            per_unit = jnp.where(is_free, per_unit, family.log_prob(auxiliary, y))
        allowed = ~family._out_of_bounds(y).any()
        if family.has_fixed_total:  # The total ties the units together, so a change to a clamped one is forbidden.
            allowed &= jnp.isclose(y.sum(), x.sum(), rtol=1e-6) & jnp.all(moves | (y == x))
        return jnp.where(allowed, per_unit.sum() - energy(jnp.where(moves, y, x)), -jnp.inf)

    def log_density(y: Array) -> Array:
        value = raw_log_density(y)
        return jnp.where(value < jnp.inf, value, -jnp.inf)  # A proposal may be far enough out to overflow.

    new, state = _checked_result(name, kernel.step(step_key, log_density, start, state), x, state)
    valid = (raw_log_density(new) < jnp.inf) & jnp.all(~moves | (new == _into_support(family, new)))
    if family.has_fixed_total:
        valid &= jnp.isclose(jnp.where(moves, new - x, 0).sum() + x.sum(), x.sum(), rtol=1e-6)
    return jnp.where(valid, new, jnp.nan), state


def _into_support(family: Family, x: Array) -> Array:
    """The nearest values that the units can take. Fractional counts with a fixed total are left as they are."""
    inside = jnp.clip(x, *family.bounds)
    return family._round_to_support(inside) if family.discrete and not family.has_fixed_total else inside


def _auxiliary(family: Family, clamped: Array) -> Natural:
    """The distribution of the auxiliary variables. It is as wide as the clamped values, so as not to limit steps."""
    field = jnp.zeros_like(clamped)
    scale = jnp.maximum(jnp.abs(clamped).max(), 1)
    return Natural(field, jnp.ones_like(field) / scale**2 if family.quadratic else None)


def _checked_result(name: str, result: Any, x: Array, state: Any) -> tuple[Array, Any]:
    """What a kernel's `step` returned, or a ValueError if that doesn't match what it was given."""
    subject = f"sampler[{name!r}].step"
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError(f"{subject} must return the pair (x, state); got {_layout(result)}.")
    new, new_state = result
    if getattr(new, "shape", None) != x.shape:
        raise ValueError(f"{subject} must return an array x in the block's shape, {x.shape}; got {_layout(new)}.")
    if _layout(new_state) != _layout(state):
        raise ValueError(
            f"{subject} returned the state {_layout(new_state)}, but init gave {_layout(state)}. Give both the same"
            " structure, shapes and dtypes."
        )
    return jnp.asarray(new, x.dtype), new_state


def _layout(tree: Any) -> Any:
    """A pytree with the dtype and shape of each leaf in its place, as text."""
    return jax.tree.map(lambda x: f"{jax.typeof(x).dtype}{list(jnp.shape(x))}", tree)
