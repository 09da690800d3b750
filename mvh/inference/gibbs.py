"""Starting and running Gibbs chains."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import (
    Blocks,
    Energy,
    State,
    check_names,
    checked_state,
    concrete,
    inputs_of,
    laid_out_freely,
    require_proper,
)
from mvh.energies.binding import bind
from mvh.energies.structure import structure
from mvh.families.base import Family, Natural, positive_integer
from mvh.inference.kernels import Clamp, sweep
from mvh.inference.plan import gibbs_plan, graph_of
from mvh.inference.precision import precise_if_factorising
from mvh.inference.solver import Solver, solve_rows


def init_state(key: Array, energy: Energy, n: int) -> State:
    """Starting points of `n` chains, name -> `(n, *shape)`: independent draws at field 0 and precision 1.

    Inputs get such draws too, as placeholders: replace them with the values to condition on.
    """
    structure(energy)  # Refuses a faulty energy here, where it is first used.
    blocks = energy.blocks | inputs_of(energy)
    return dict(zip(blocks, _neutral_draws(key, tuple(blocks.values()), positive_integer(n, "n")), strict=True))


def gibbs(
    key: Array,
    energy: Energy,
    state: Mapping[str, ArrayLike],
    *,
    steps: int,
    clamp: Mapping[str, ArrayLike] | None = None,
) -> State:
    """The state of a batch of chains after `steps` sweeps over every block.

    `clamp` maps a block's name to `True`, or to a boolean mask of the units that stay fixed. A mask broadcasts to
    `(chains, *units)`, so it may differ between chains. A categorical unit is clamped as a whole. Inputs are
    read from `state`, and always stay fixed.

    Blocks that are jointly Gaussian are drawn together, along with a small discrete block that shifts their means.

    Raises `DivergenceError` if a chain meets a conditional that is not a distribution. Inside `jit`, that chain's
    values in the block come back as NaN instead.
    """
    order = [name for group in structure(energy).groups for name in group]
    blocks, clamp = energy.blocks, {} if clamp is None else clamp
    every = blocks | inputs_of(energy)
    start = checked_state(state, every, every, "state")
    count = concrete(steps)
    if count is not None and (count.shape or count.dtype.kind not in "iu" or count < 0):
        raise ValueError(f"`steps` must be a whole number, 0 or more; got {steps!r}.")
    if not isinstance(clamp, Mapping):
        raise TypeError(f"`clamp` must map block names to True or to boolean masks, as in {{{order[-1]!r}: True}}.")
    check_names(clamp, every, "clamp")
    masks = {name: _checked_mask(name, every[name], len(start[name]), mask) for name, mask in clamp.items()}
    for name in masks.keys() - blocks.keys():
        if (flags := concrete(masks.pop(name))) is not None and not flags.all():
            raise ValueError(f"clamp[{name!r}] frees some units, but an input can't be sampled. Leave it out.")
    whole = frozenset(name for name, mask in masks.items() if (flags := concrete(mask)) is not None and flags.all())

    final, failures = _run(key, energy, start, steps, {name: masks[name] for name in masks.keys() - whole}, whole)
    if all(concrete(failure) is not None for failure in failures.values()):
        failures = jax.device_get(failures)
        order = [
            *gibbs_plan(graph_of(energy), masks).dense,
            *order,
        ]  # These are drawn first, and the core fails with them.
        name = min(order, key=lambda name: failures[name].min())  # Later failures follow from the first.
        sweep_number = failures[name].min()
        if sweep_number < steps:
            require_proper(failures[name] > sweep_number, f"At sweep {sweep_number + 1}, the conditional of {name!r}")
    return {name: final[name] if name in blocks else start[name] for name in every}


@functools.partial(jax.jit, static_argnames=("families", "n"))
def _neutral_draws(key: Array, families: tuple[Family, ...], n: int) -> list[Array]:
    def draw(key: Array, family: Family) -> Array:
        field = jnp.zeros((n, *family.shape))
        return family.sample(key, Natural(field, jnp.ones_like(field) if family.quadratic else None))

    return list(map(draw, jax.random.split(key, len(families)), families))


@functools.partial(jax.jit, static_argnames="whole")
@precise_if_factorising
def _run(
    key: Array, energy: Energy, state: State, steps: int, masks: State, whole: frozenset[str]
) -> tuple[State, State]:
    """The final state, and for each block and chain the first sweep that left it non-finite (`steps` if none did)."""
    staged, blocks, n = bind(energy), energy.blocks, next(iter(state.values())).shape[0]
    plan = gibbs_plan(staged, (*masks, *whole))
    if set(plan.dense) <= whole and not staged.inputs:
        clamp: Clamp = {**masks, **dict.fromkeys(whole, True)}
        return _watched(key, blocks, lambda key, state: sweep(key, staged, state, clamp), state, steps)

    free = {}
    for name, family in blocks.items():
        mask, units = masks.get(name, jnp.asarray(name in whole)), family.unit_shape
        shared = mask.ndim <= len(units) or len(mask) == 1
        free[name] = ~jnp.broadcast_to(mask, (1, *units))[0] if shared else ~jnp.broadcast_to(mask, (n, *units))

    def chain(solver: Solver, free: State, state: State, key: Array) -> tuple[State, State]:
        pattern, state = solver.pattern(free), {name: state[name] for name in blocks}
        final, failures = _watched(key, blocks, lambda key, s: solver.sweep(key, pattern, s, free), state, steps)
        return final | {name: state[name] for name in whole}, failures | dict.fromkeys(whole, jnp.asarray(steps))

    return solve_rows(staged, whole, chain, free, state, jax.random.split(key, n), plan=plan)


def _watched(
    key: Array, blocks: Blocks, move: Callable[[Array, State], State], state: State, steps: int
) -> tuple[State, State]:
    """`_run` for one way of moving a chain, or a batch of them."""
    axes = {name: tuple(range(-len(family.shape), 0)) for name, family in blocks.items()}

    def advance(step: Array, carry: tuple[State, State]) -> tuple[State, State]:
        state = move(jax.random.fold_in(key, step), carry[0])
        now = {name: jnp.where(jnp.isfinite(x).all(axes[name]), steps, step) for name, x in state.items()}
        return state, jax.tree.map(jnp.minimum, carry[1], now)

    never = {name: jnp.full(x.shape[: -len(axes[name])], steps) for name, x in state.items()}
    state, failures = jax.lax.fori_loop(0, steps, advance, (state, never))
    failed = {name: jnp.expand_dims(failures[name] < steps, axes[name]) for name in state}
    return {name: jnp.where(failed[name], jnp.nan, x) for name, x in state.items()}, failures


def _checked_mask(name: str, family: Family, n: int, mask: ArrayLike) -> Array | np.ndarray:
    """A per-unit mask. A categorical block's may also have the shape of its one-hot values."""
    flags = laid_out_freely(mask) if isinstance(mask, Array) else np.asarray(mask)
    if flags.dtype != bool:
        raise ValueError(f"clamp[{name!r}] must be True or a boolean mask of what stays fixed; got {flags.dtype}.")
    units = (n, *family.unit_shape)
    if _broadcasts(flags.shape, units):
        return flags
    if not _broadcasts(flags.shape, (n, *family.shape)):
        raise ValueError(
            f"clamp[{name!r}] has shape {flags.shape}, which doesn't broadcast to (chains, units) = {units}."
        )
    if (values := concrete(flags)) is not None and (values.any(-1) != values.all(-1)).any():
        raise ValueError(f"clamp[{name!r}] fixes only some classes of a unit. Give one flag a unit, in shape {units}.")
    return flags[..., 0]


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))
