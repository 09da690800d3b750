"""Block Gibbs sampling from any energy: the public `init_state` and `gibbs`, which check arguments and run chains."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import chex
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
from mvh.energies.sampled import Sampler, sampler_of, with_sampler
from mvh.energies.structure import structure
from mvh.errors import DivergenceError
from mvh.families.base import Family, Natural, positive_integer
from mvh.inference.continuous import MIN_BURN_IN
from mvh.inference.kernels import Clamp, KernelStates, assert_batch_shapes, derive_sweep
from mvh.inference.plan import gibbs_plan, graph_of
from mvh.inference.precision import precise_if_factorising
from mvh.inference.solver import Solver, solve_rows


def init_state(key: Array, energy: Energy, n: int) -> State:
    """Initial states for Gibbs chains: independent draws from each family, at field 0 and precision 1.

    Args:
        key: A JAX random key.
        energy: The model. Only its blocks matter, not its parameters.
        n: The number of chains.

    Returns:
        Name -> `(n, *shape)`, for every block and input. The draws for inputs are placeholders: replace them with the
        values to condition on.
    """
    structure(energy)  # This rejects a faulty energy here, where it is first used.
    blocks = energy.blocks | inputs_of(energy)
    draws = _neutral_draws(key, tuple(blocks.values()), positive_integer(n, "n"))
    return dict(zip(blocks, draws, strict=True))


def gibbs(
    key: Array,
    energy: Energy,
    state: Mapping[str, ArrayLike],
    *,
    steps: int,
    clamp: Mapping[str, ArrayLike] | None = None,
    sampler: Sampler | None = None,
    burn_in: int = 0,
    trace: bool = False,
) -> State:
    """Run a batch of chains for some block-Gibbs sweeps.

    Each block is drawn exactly where its conditional has a closed form, and otherwise moved by a generic Markov
    kernel. Blocks that are jointly Gaussian are drawn together, along with a small discrete block that shifts their
    means. The generic kernel of a continuous block adapts during `burn_in` and, without `trace`, during the
    first half of a static number of `steps`. That needs 40 sweeps, without which it mixes far more slowly.

    Args:
        key: A JAX random key.
        energy: The model.
        state: Name -> `(chains, *shape)`, for every block and input, as from `init_state`. Inputs always stay fixed.
        steps: The number of sweeps over every block.
        clamp: Block name -> `True`, or a boolean mask of the units that stay fixed. A mask broadcasts to
            `(chains, *units)`, so it may differ between chains. A categorical unit is clamped as a whole.
        sampler: Block name -> a kernel to use in place of the derived one. A kernel has the methods `init(x) -> state`
            and `step(key, log_density, x, state) -> (x, state)`, for one chain.
        burn_in: The number of further sweeps to run first, which are never traced.
        trace: Whether to return the state after every sweep. Inside `jit`, `steps` must then be static.

    Returns:
        The state after the last sweep, with the names and shapes of `state`. With `trace`, name ->
        `(chains, steps, *shape)`, which is the layout that NumPyro's and ArviZ's diagnostics take.

    Raises:
        DivergenceError: If a chain meets a conditional that is not a distribution. Inside `jit`, that chain's values
            in the block are NaN instead.

    Examples:
        Draw the hidden units of an RBM, given its visible ones.

        >>> import jax, mvh
        >>> from flax import nnx
        >>> energy = mvh.zoo.RBM.Energy({"x": mvh.Bernoulli(6)}, rngs=nnx.Rngs(0), n_hidden=3)
        >>> start = mvh.init_state(jax.random.key(0), energy, 100)
        >>> final = mvh.gibbs(jax.random.key(1), energy, start, steps=10, clamp={"x": True})
        >>> final["x"].shape, bool((final["x"] == start["x"]).all())
        ((100, 6), True)
        >>> mvh.gibbs(jax.random.key(1), energy, start, steps=10, burn_in=5, trace=True)["x"].shape
        (100, 10, 6)
    """
    structure(energy)  # This rejects a faulty energy before its blocks are read.
    families = energy.blocks | inputs_of(energy)
    start = checked_state(state, families, families, "state")
    energy = with_sampler(energy, sampler)
    for argument, value in ("steps", steps), ("burn_in", burn_in):
        count = concrete(value)
        if count is not None and (count.shape or count.dtype.kind not in "iu" or count < 0):
            raise ValueError(f"`{argument}` must be a whole number, 0 or more; got {value!r}.")
    if not isinstance(trace, bool | np.bool_):
        raise ValueError(f"`trace` must be True or False; got {trace!r}.")
    if trace and (concrete(steps) is None or steps == 0):
        raise ValueError("With `trace`, `steps` is the number of draws: it must be at least 1, and static under jit.")
    masks = _checked_clamp(energy, start, {} if clamp is None else clamp)
    held = frozenset(name for name, mask in masks.items() if _known_to_be_full(mask))
    partial = {name: mask for name, mask in masks.items() if name not in held}

    adapting = burn_in if trace or concrete(steps) is None else burn_in + int(steps) // 2
    length = _Length(burn_in + steps, adapting if _can_adapt(energy, adapting) else None)
    draws = int(steps) if trace else None
    found, failures = _run_chains(key, energy, start, length, partial, held, draws)
    if all(concrete(failure) is not None for failure in failures.values()):
        _raise_first_failure(energy, masks, jax.device_get(failures), length.sweeps)
    inputs = {name: jnp.repeat(start[name][:, None], draws, 1) if draws else start[name] for name in inputs_of(energy)}
    return {name: found[name] for name in energy.blocks} | inputs


class _Length(NamedTuple):
    """The number of sweeps in all, and how many of them the kernels may adapt in. None leaves out that code."""

    sweeps: int
    burn_in: int | None


def _can_adapt(energy: Energy, sweeps: int) -> bool:
    """Whether any kernel could be tuned in this many sweeps. If none could, every length shares one compilation."""
    forms = structure(energy).form
    generic = (
        f for name, f in energy.blocks.items() if forms[name].kind == "generic" and name not in sampler_of(energy)
    )
    return any(not family.discrete for family in generic) and (concrete(sweeps) is None or sweeps >= MIN_BURN_IN)


@functools.partial(jax.jit, static_argnames=("families", "n"))
def _neutral_draws(key: Array, families: tuple[Family, ...], n: int) -> list[Array]:
    def draw(key: Array, family: Family) -> Array:
        field = jnp.zeros((n, *family.shape))
        return family.sample(key, Natural(field, jnp.ones_like(field) if family.quadratic else None))

    return list(map(draw, jax.random.split(key, len(families)), families))


@functools.partial(jax.jit, static_argnames=("held", "draws"))
@precise_if_factorising
def _run_chains(
    key: Array, energy: Energy, state: State, length: _Length, masks: State, held: frozenset[str], draws: int | None
) -> tuple[State, State]:
    """The compiled part of `gibbs`. The blocks in `held` are wholly clamped, and those in `masks` may be in part.

    Returns:
        As for `_iterate`.
    """
    bound = bind(energy)
    blocks = energy.blocks
    assert_batch_shapes(blocks | bound.inputs, state)
    chains = jax.tree.leaves(state)[0].shape[0]  # It is symbolic during export, where `len` would fail.
    for name, mask in masks.items():
        chex.assert_is_broadcastable(mask.shape, (chains, *blocks[name].unit_shape))

    burn_in = 0 if length.burn_in is None else length.burn_in
    plan = gibbs_plan(bound, (*masks, *held))
    is_joint = not set(plan.dense) <= held or plan.untied or (plan.indicator and bound.structure.workspace)
    if not is_joint and not bound.inputs:  # No blocks are drawn jointly, so a plain sweep will do.
        clamp: Clamp = {**masks, **dict.fromkeys(held, True)}
        sweep = derive_sweep(bound)

        def advance(key: Array, state: State, kernel_states: KernelStates) -> tuple[State, KernelStates]:
            return sweep.step(key, bound, state, clamp, kernel_states)

        return _iterate(key, blocks, advance, state, sweep.init(state, burn_in), length.sweeps, draws)

    # A mask that all chains share gets no axis for them, so that they can share a factorisation too.
    free = {}
    for name, family in blocks.items():
        mask = masks.get(name, jnp.asarray(name in held))
        units = family.unit_shape
        shared = mask.ndim <= len(units) or len(mask) == 1
        free[name] = ~jnp.broadcast_to(mask, (1, *units))[0] if shared else ~jnp.broadcast_to(mask, (chains, *units))

    def run_chain(solver: Solver, free: State, state: State, key: Array) -> tuple[State, State]:
        factorisation = solver.factorise(free)
        state = {name: state[name] for name in blocks}

        def advance(key: Array, moving: State, kernel_states: KernelStates) -> tuple[State, KernelStates]:
            moved, kernel_states = solver.advance(key, factorisation, moving, free, kernel_states)
            return moved | {name: state[name] for name in held}, kernel_states

        return _iterate(key, blocks, advance, state, solver.init_kernels(state, burn_in), length.sweeps, draws)

    return solve_rows(bound, held, run_chain, free, state, jax.random.split(key, chains), plan=plan)


def _iterate(
    key: Array,
    blocks: Blocks,
    advance: Callable[[Array, State, KernelStates], tuple[State, KernelStates]],
    state: State,
    kernel_states: KernelStates,
    sweeps: int,
    draws: int | None,
) -> tuple[State, State]:
    """Advance one chain or a batch by some sweeps, and record where values stop being finite.

    Returns:
        The final state or, given `draws`, that many last states, on an axis just before each block's own. They have
        NaN in each block of a chain that was ever non-finite. Also, for each block and chain, the index of the first
        sweep that left it so, or `sweeps` if none did.
    """
    axes = {name: tuple(range(-len(family.shape), 0)) for name, family in blocks.items()}

    def step(t: Array, carry: tuple[State, KernelStates, State, State]) -> tuple[State, KernelStates, State, State]:
        state, kernel_states, failures, trace = carry
        state, kernel_states = advance(jax.random.fold_in(key, t), state, kernel_states)
        latest = {name: jnp.where(jnp.isfinite(x).all(axes[name]), sweeps, t) for name, x in state.items()}
        # The burn-in is written to the first place, which the first draw then takes.
        trace = {name: x.at[jnp.maximum(t - sweeps + len(x), 0)].set(state[name]) for name, x in trace.items()}
        return state, kernel_states, jax.tree.map(jnp.minimum, failures, latest), trace

    no_failures = {name: jnp.full(x.shape[: -len(axes[name])], sweeps) for name, x in state.items()}
    empty = {name: jnp.zeros((draws, *x.shape), x.dtype) for name, x in state.items()} if draws else {}
    state, _, failures, trace = jax.lax.fori_loop(0, sweeps, step, (state, kernel_states, no_failures, empty))
    failed = {name: jnp.expand_dims(failures[name] < sweeps, axes[name]) for name in state}
    found = {name: jnp.where(failed[name], jnp.nan, x) for name, x in (trace or state).items()}
    if draws:
        found = {name: jnp.moveaxis(x, 0, axes[name][0] - 1) for name, x in found.items()}
    return found, failures


def _raise_first_failure(energy: Energy, masks: Mapping[str, ArrayLike], failures: State, steps: int) -> None:
    """Raise DivergenceError for the block that failed first, if any did. Later failures are its consequences."""
    # The jointly Gaussian blocks are drawn first, and whatever is drawn along with them fails when they do.
    order = list(gibbs_plan(graph_of(energy), masks).dense)
    order += [name for group in structure(energy).groups for name in group]
    name = min(order, key=lambda name: failures[name].min())
    first = failures[name].min()
    if first < steps and name in sampler_of(energy):
        raise DivergenceError(
            f"At sweep {first + 1}, sampler[{name!r}] left chain {np.argmin(failures[name])} at values that"
            f" {energy.blocks[name]!r} can't take, or at which the energy is undefined. Check that the kernel suits"
            " that family, and that the parameters are finite."
        )
    if first < steps:
        require_proper(failures[name] > first, f"At sweep {first + 1}, the conditional of {name!r}")


def _checked_clamp(energy: Energy, state: State, clamp: Mapping[str, ArrayLike]) -> dict[str, Array | np.ndarray]:
    """A caller's `clamp` as per-unit masks of the modelled blocks."""
    if not isinstance(clamp, Mapping):
        example = structure(energy).groups[-1][-1]
        raise TypeError(f"`clamp` must map block names to True or to boolean masks, as in {{{example!r}: True}}.")
    families = energy.blocks | inputs_of(energy)
    check_names(clamp, families, "clamp")
    masks = {name: _checked_mask(name, families[name], len(state[name]), mask) for name, mask in clamp.items()}
    for name in masks.keys() - energy.blocks.keys():
        flags = concrete(masks.pop(name))
        if flags is not None and not flags.all():
            raise ValueError(f"clamp[{name!r}] frees some units, but an input can't be sampled. Leave it out.")
    return masks


def _checked_mask(name: str, family: Family, chains: int, mask: ArrayLike) -> Array | np.ndarray:
    """One block's mask, with a flag for each unit. A categorical block's may be given in its one-hot shape."""
    flags = laid_out_freely(mask) if isinstance(mask, Array) else np.asarray(mask)
    if flags.dtype != bool:
        raise ValueError(f"clamp[{name!r}] must be True or a boolean mask of what stays fixed; got {flags.dtype}.")
    units = (chains, *family.unit_shape)
    if _broadcasts(flags.shape, units):
        return flags
    if not _broadcasts(flags.shape, (chains, *family.shape)):
        raise ValueError(
            f"clamp[{name!r}] has shape {flags.shape}, which doesn't broadcast to (chains, units) = {units}."
        )
    values = concrete(flags)
    if values is not None and (values.any(-1) != values.all(-1)).any():
        raise ValueError(f"clamp[{name!r}] fixes only some classes of a unit. Give one flag a unit, in shape {units}.")
    return flags[..., 0]


def _known_to_be_full(mask: ArrayLike) -> bool:
    """Whether every flag is set. A traced mask's flags are unknown."""
    flags = concrete(mask)
    return flags is not None and bool(flags.all())


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))
