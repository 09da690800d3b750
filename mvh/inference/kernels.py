"""Markov kernels that each update one block of a batch of chains, and the Gibbs sweep that applies them in turn.

`derive_kernel` chooses a block's kernel from the form of its conditional and from its family:

    independent units                   IndependentGibbs   exact draw
    Gaussian units that interact        GaussianGibbs      exact draw
    no closed form, finite support      SiteGibbs          exact draws, one unit at a time
    no closed form, unbounded counts    CountMetropolis    Metropolis, one unit at a time
    no closed form, multinomial         CountExchange      Metropolis, at a fixed total
    no closed form, continuous          Hamiltonian        adaptive Hamiltonian Monte Carlo
    named in the user's `sampler`       UserKernel         the user's own

A spike block and its slab block share one `SpikeSlabGibbs` kernel. Blocks that are jointly Gaussian can also be drawn
together, which `mvh.inference.solver` does before it sweeps over the others.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.energies.conditionals import draw_pair
from mvh.energies.marginals import ROWS, bounded_map
from mvh.energies.sampled import Kernel
from mvh.families.base import Family
from mvh.inference.continuous import MIN_BURN_IN, Tuning, continuous_step
from mvh.inference.user_kernels import initial_state, user_step

Clamp = Mapping[str, Array | bool]
"""Block name -> a mask of the units that stay fixed, broadcastable to (chains, *unit_shape). `True` fixes them all."""

KernelState = Any
"""A pytree that a kernel carries from one step to the next, such as a step size. None if it needs nothing.

Every leaf has a leading axis for the chains.
"""

KernelStates = dict[str, KernelState]
"""The first block of each kernel that carries a state -> that state."""

BlockEnergy = Callable[[Array], Array]
"""The energy of one chain as a function of one block, with all the other blocks held fixed."""


class BlockKernel(Protocol):
    """A Markov transition that leaves the conditional distribution of some blocks, given the others, invariant.

    Both methods run inside `jit`. A kernel holds settings only. The energy is an argument because it changes between
    steps, in training and in annealing.
    """

    @property
    def blocks(self) -> tuple[str, ...]:
        """The names of the blocks that it updates."""

    def init(self, state: State, burn_in: Array | float) -> KernelState:
        """The kernel's own state, for chains that start at `state`. It may adapt in its first `burn_in` steps."""

    def step(
        self, key: Array, energy: BoundEnergy, state: State, clamp: Clamp, kernel_state: KernelState
    ) -> tuple[State, KernelState]:
        """Update the blocks once in every chain.

        Args:
            key: A random key for this step alone.
            energy: The energy of one example.
            state: Name -> (chains, *shape), for every block and input.
            clamp: The units to condition on. The sweep discards whatever the kernel returns for them.
            kernel_state: From `init` or from the previous step.

        Returns:
            Name -> (chains, *shape) for the names in `blocks`, with NaN where a chain's conditional is not a
            distribution; and the next kernel state.
        """


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One block-Gibbs sweep: a sequence of kernels, applied in turn.

    Attributes:
        kernels: In the order in which they are applied.
        positions: For each kernel, the position of its first block in the order of updates. Its random key is derived
            from that, so merging or replacing some kernels leaves the keys of the others as they were.
    """

    kernels: tuple[BlockKernel, ...]
    positions: tuple[int, ...]

    def init(self, state: State, burn_in: Array | float = 0) -> KernelStates:
        """The initial states of the kernels that carry one. The arguments are as for `BlockKernel.init`."""
        states = {kernel.blocks[0]: kernel.init(state, burn_in) for kernel in self.kernels}
        return {name: own for name, own in states.items() if own is not None}

    def step(
        self, key: Array, energy: BoundEnergy, state: State, clamp: Clamp, kernel_states: KernelStates
    ) -> tuple[State, KernelStates]:
        """Apply every kernel once. The arguments are as for `BlockKernel.step`, and the whole state is returned.

        A kernel that has no entry in `kernel_states` starts afresh, and gets none in the result.
        """
        state = dict(state)
        kernel_states = dict(kernel_states)
        for kernel, position in zip(self.kernels, self.positions, strict=True):
            if all(clamp.get(name) is True for name in kernel.blocks):
                continue
            first = kernel.blocks[0]
            own = kernel_states[first] if first in kernel_states else kernel.init(state, 0)
            drawn, own = kernel.step(jax.random.fold_in(key, position), energy, state, clamp, own)
            if first in kernel_states:
                kernel_states[first] = own
            for name in kernel.blocks:
                state[name] = _keep_clamped(energy.blocks[name], state[name], drawn[name], clamp.get(name, False))
        return state, kernel_states


def derive_sweep(energy: BoundEnergy, order: Sequence[Sequence[str]] | None = None) -> Sweep:
    """The sweep that an energy's structure implies.

    Args:
        energy: Only its structure, families and sampler are read.
        order: Groups of the blocks to update. By default all blocks: the hidden ones, then the visible ones.
    """
    groups = energy.structure.groups if order is None else order
    names = tuple(name for group in groups for name in group)
    slabs = {spike: slab for spike, slab in energy.structure.pairs if spike in names and slab in names}
    kernels: dict[int, BlockKernel] = {}
    for position, name in enumerate(names):
        if name in slabs:
            kernels[position] = SpikeSlabGibbs((name, slabs[name]))
        elif name not in slabs.values():
            kernels[position] = derive_kernel(energy, name)
    return Sweep(tuple(kernels.values()), tuple(kernels))


def derive_kernel(energy: BoundEnergy, name: str) -> BlockKernel:
    """The kernel for one block: the user's, or an exact draw if there is a closed form, or else a generic kernel."""
    if name in energy.sampler:
        return UserKernel(name, energy.sampler[name])
    kind = energy.structure.form[name].kind
    if kind == "independent":
        return IndependentGibbs(name)
    if kind == "gaussian":
        return GaussianGibbs(name)
    family = energy.blocks[name]
    return _discrete_kernel(name, family) if family.discrete else Hamiltonian(name)


def sweep(
    key: Array,
    energy: BoundEnergy,
    state: State,
    clamp: Clamp | None = None,
    order: Sequence[Sequence[str]] | None = None,
) -> State:
    """One step of the derived sweep, where no state can be carried: every kernel starts afresh.

    Args:
        key: A random key.
        energy: The energy of one example.
        state: Name -> (chains, *shape), for every block and input.
        clamp: The units that stay fixed. By default none.
        order: As for `derive_sweep`.

    Returns:
        The new state. Units whose conditional is not a distribution are NaN.
    """
    return derive_sweep(energy, order).step(key, energy, state, clamp or {}, {})[0]


def assert_batch_shapes(blocks: Mapping[str, Family], arrays: Mapping[str, Any]) -> None:
    """Assert that each of these blocks has an array of shape (rows, *shape), all with the same number of rows.

    This states the engine's own contract, and costs nothing in compiled code. Public functions first reject a caller's
    mistakes with a ValueError that says what to do.
    """
    for name, family in blocks.items():
        chex.assert_shape(arrays[name], (None, *family.shape), custom_message=f"In block {name!r}.")
    if blocks:
        chex.assert_equal_shape_prefix([arrays[name] for name in blocks], 1)


def _keep_clamped(family: Family, old: Array, new: Array, mask: Array | bool) -> Array:
    """A block's new values, with the old ones in its clamped units."""
    chex.assert_equal_shape([old, new])
    new = new.astype(old.dtype)
    if mask is False:
        return new
    return jnp.where(family.per_element(jnp.broadcast_to(mask, (old.shape[0], *family.unit_shape))), old, new)


@dataclasses.dataclass(frozen=True)
class SingleBlockKernel(abc.ABC):
    """A `BlockKernel` for the block `name` that carries no state. A subclass defines `draw`."""

    name: str

    @property
    def blocks(self) -> tuple[str, ...]:
        return (self.name,)

    def init(self, state: State, burn_in: Array | float) -> None:
        return None

    def step(
        self, key: Array, energy: BoundEnergy, state: State, clamp: Clamp, kernel_state: None
    ) -> tuple[State, None]:
        fixed = jnp.asarray(clamp.get(self.name, False), bool)
        return {self.name: self.draw(key, energy, state, fixed)}, None

    @abc.abstractmethod
    def draw(self, key: Array, energy: BoundEnergy, state: State, fixed: Array) -> Array:
        """The block's new values, (chains, *shape). `fixed` is the block's entry in the clamp."""


# Exact draws from conditionals that have a closed form.


class IndependentGibbs(SingleBlockKernel):
    """Draws conditionally independent units all at once, with their family's sampler."""

    def draw(self, key: Array, energy: BoundEnergy, state: State, fixed: Array) -> Array:
        family = energy.blocks[self.name]
        natural = jax.vmap(lambda example: energy.natural(self.name, example))(state)
        natural = family._condition_on(natural, state[self.name], ~fixed)
        proper = family._is_proper(natural)
        # A rejection sampler might never terminate on NaN, so improper parameters are replaced before the draw.
        safe = jax.tree.map(lambda x: jnp.where(proper, x, 1), natural)
        return jnp.where(proper, family.sample(key, safe), jnp.nan)


class GaussianGibbs(SingleBlockKernel):
    """Draws Gaussian units that interact, through a Cholesky factor of their precision matrix."""

    def draw(self, key: Array, energy: BoundEnergy, state: State, fixed: Array) -> Array:
        family = energy.blocks[self.name]
        chains = state[self.name].shape[0]
        shared_mask = fixed.ndim <= len(family.shape) or len(fixed) == 1
        free = ~jnp.broadcast_to(fixed, (1 if shared_mask else chains, *family.shape)).reshape(-1, family.size)

        def draw_chain(chain: tuple[State, Array, Array | None]) -> Array:
            example, noise, own_mask = chain
            moves = free[0] if own_mask is None else own_mask
            field, precision = energy.quadratic([self.name], example)
            # Fixed units move into the field, and their rows and columns become those of the identity.
            field -= precision @ jnp.where(moves, 0, example[self.name].ravel())
            factor = jnp.linalg.cholesky(jnp.where(moves & moves[:, None], precision, jnp.eye(family.size)))
            whitened = solve_triangular(factor, jnp.where(moves, field, 0), lower=True)
            return solve_triangular(factor, whitened + noise, lower=True, trans=1).reshape(family.shape)

        rows = (state, jax.random.normal(key, (chains, family.size)), None if shared_mask else free)
        if shared_mask and energy.structure.constant_curvature([self.name]):  # One factorisation serves every chain.
            return jax.vmap(draw_chain)(rows)
        n_units = sum(block.size for block in energy.blocks.values())
        return bounded_map(draw_chain, rows, elements=family.size * (n_units + energy.structure.workspace))


@dataclasses.dataclass(frozen=True)
class SpikeSlabGibbs:
    """Draws spikes with their slabs integrated out, and then the slabs. Given its slab, a spike would hardly ever flip.

    Attributes:
        blocks: The names of the spike block and of the slab block.
    """

    blocks: tuple[str, str]

    def init(self, state: State, burn_in: Array | float) -> None:
        return None

    def step(
        self, key: Array, energy: BoundEnergy, state: State, clamp: Clamp, kernel_state: None
    ) -> tuple[State, None]:
        return draw_pair(key, energy, self.blocks, state, clamp), None


# Kernels for conditionals that have no closed form.


class GenericKernel(SingleBlockKernel):
    """A kernel that needs only to evaluate the energy. A subclass defines `move`, for one chain.

    An energy of +inf forbids a state. NaN or -inf at the chain's current state makes the result NaN. At a Metropolis
    proposal, which may be far enough out to overflow, it only causes a rejection.
    """

    def draw(self, key: Array, energy: BoundEnergy, state: State, fixed: Array) -> Array:
        family = energy.blocks[self.name]
        chains = state[self.name].shape[0]

        def move_chain(key: Array, example: State, free: Array) -> Array:
            return self.move(key, family, lambda x: energy({**example, self.name: x}), example[self.name], free)

        free = ~jnp.broadcast_to(fixed, (chains, *family.unit_shape))
        return jax.vmap(move_chain)(jax.random.split(key, chains), state, free)

    @abc.abstractmethod
    def move(self, key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
        """The next value of one chain's block.

        Args:
            key: A random key.
            family: The block's family. The target is exp(-energy) times its base measure.
            energy: The energy as a function of this block.
            x: The current value, of shape `family.shape`.
            free: Which units may change, of shape `family.unit_shape`.
        """


def generic_update(key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
    """`GenericKernel.move` with the kernel that suits the family, for a block that is no part of a model."""
    if not family.discrete:
        return continuous_step(key, family, energy, x, free, None)[0]
    return _discrete_kernel("x", family).move(key, family, energy, x, free)


def _discrete_kernel(name: str, family: Family) -> GenericKernel:
    if family.has_fixed_total:
        return CountExchange(name)
    return CountMetropolis(name) if family.n_values is None else SiteGibbs(name)


class SiteGibbs(GenericKernel):
    """Single-site Gibbs sampling: draws each unit in turn, by evaluating the energy at every one of its values."""

    def move(self, key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
        values = jnp.asarray(family.values(), x.dtype)
        # A learned option gives each unit a base measure of its own.
        every = values.reshape(len(values), *(1,) * len(family.unit_shape), *values.shape[1:])
        log_bases = family.log_base(jnp.broadcast_to(every, (len(values), *x.shape))).reshape(len(values), -1)

        def update(units: Array, i: Array) -> tuple[Array, Array]:
            energies = bounded_map(
                lambda value: energy(units.at[i].set(value).reshape(x.shape)), values, elements=ROWS * x.size
            )
            # A chain that starts in a forbidden region moves at random until it leaves that region.
            logits = log_bases[:, i] - jnp.where(jnp.all(energies == jnp.inf), 0, energies)
            drawn = values[jax.random.categorical(jax.random.fold_in(key, i), logits - logits.max())]
            is_free = free.ravel()[i]
            proper = ~is_free | jnp.all(energies > -jnp.inf)
            return units.at[i].set(jnp.where(is_free, drawn, units[i])), proper

        units, proper = jax.lax.scan(update, x.reshape(free.size, *values.shape[1:]), jnp.arange(free.size))
        return jnp.where(proper.all(), units.reshape(x.shape), jnp.nan)


_PROPOSALS_PER_COUNT = 4


class CountMetropolis(GenericKernel):
    """Random-walk Metropolis on each count in turn. Jumps are heavy-tailed: often by one, sometimes by thousands."""

    def move(self, key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
        size_key, sign_key, accept_key = jax.random.split(key, 3)
        sites = jnp.repeat(jnp.arange(x.size), _PROPOSALS_PER_COUNT)
        sizes = jnp.floor(jax.random.uniform(size_key, sites.shape, minval=1e-4) ** -1.5)
        jumps = (sizes * jax.random.rademacher(sign_key, sites.shape)).astype(x.dtype)
        log_uniforms = -jax.random.exponential(accept_key, sites.shape)

        def update(carry: tuple[Array, Array], move: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
            counts, current = carry
            i, jump, log_uniform = move
            count = jnp.maximum(counts[i] + jump, 0)
            proposed = energy(counts.at[i].set(count).reshape(x.shape))
            new, old = (family.log_base(jnp.full(x.shape, value)).ravel()[i] for value in (count, counts[i]))
            log_ratio = current - proposed + new - old
            accept = free.ravel()[i] & (counts[i] + jump >= 0) & jnp.isfinite(proposed) & (log_ratio > log_uniform)
            return (counts.at[i].set(jnp.where(accept, count, counts[i])), jnp.where(accept, proposed, current)), None

        # Integer jumps would never reach the support from a fractional value.
        start = jnp.where(free, jnp.maximum(jnp.round(x), 0), x)
        (counts, final), _ = jax.lax.scan(update, (start.ravel(), energy(start)), (sites, jumps, log_uniforms))
        return jnp.where(final > -jnp.inf, counts.reshape(x.shape), jnp.nan)


class CountExchange(GenericKernel):
    """Metropolis moves that keep the total of a multinomial block. See `exchange`."""

    def move(self, key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array) -> Array:
        return exchange(key, energy, x, free)


def exchange(key: Array, energy: BlockEnergy, x: Array, free: Array) -> Array:
    """Propose to move counts from one free column to another: often one count, sometimes thousands.

    The arguments and the result are as for `GenericKernel.move`, with the multinomial base measure.
    """
    pair_key, size_key, accept_key = jax.random.split(key, 3)
    free = free.ravel()
    n_proposals = _PROPOSALS_PER_COUNT * x.size
    ranks = jax.random.randint(pair_key, (n_proposals, 2), 0, jnp.maximum(free.sum(), 1))
    pairs = jnp.argsort(~free, stable=True)[ranks]
    sizes = jnp.floor(jax.random.uniform(size_key, (n_proposals,), x.dtype, minval=1e-4) ** -1.5)
    log_uniforms = -jax.random.exponential(accept_key, (n_proposals,))

    def update(carry: tuple[Array, Array], move: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        counts, current = carry
        pair, size, log_uniform = move
        size = jnp.where((pair[0] != pair[1]) & (counts[pair[0]] >= size), size, 0)
        moved = counts.at[pair].add(jnp.stack([-size, size]))
        proposed = energy(moved.reshape(x.shape))
        log_ratio = current - proposed + jnp.sum(gammaln(counts[pair] + 1) - gammaln(moved[pair] + 1))
        accept = jnp.isfinite(proposed) & (log_ratio > log_uniform)
        return (jnp.where(accept, moved, counts), jnp.where(accept, proposed, current)), None

    # Integer moves would never reach the support from fractional values. Rounding the cumulative sum keeps the total.
    rounded = jnp.diff(jnp.round(jnp.cumsum(jnp.where(free, x.ravel(), 0))), prepend=0)
    start = jnp.where(free, jnp.maximum(rounded, 0), x.ravel())
    (counts, final), _ = jax.lax.scan(update, (start, energy(start.reshape(x.shape))), (pairs, sizes, log_uniforms))
    return jnp.where(final > -jnp.inf, counts.reshape(x.shape), jnp.nan)


# Kernels that carry a state for each chain.


@dataclasses.dataclass(frozen=True)
class StatefulKernel(abc.ABC):
    """A `BlockKernel` for the block `name` that needs only to evaluate the energy. A subclass defines `move`."""

    name: str

    @property
    def blocks(self) -> tuple[str, ...]:
        return (self.name,)

    def step(
        self, key: Array, energy: BoundEnergy, state: State, clamp: Clamp, kernel_state: KernelState
    ) -> tuple[State, KernelState]:
        family = energy.blocks[self.name]
        chains = state[self.name].shape[0]

        def move_chain(key: Array, example: State, free: Array | None, own: KernelState) -> tuple[Array, KernelState]:
            return self.move(key, family, lambda x: energy({**example, self.name: x}), example[self.name], free, own)

        fixed = clamp.get(self.name, False)
        free = None if fixed is False else ~jnp.broadcast_to(fixed, (chains, *family.unit_shape))
        moved, kernel_state = jax.vmap(move_chain)(jax.random.split(key, chains), state, free, kernel_state)
        return {self.name: moved}, kernel_state

    @abc.abstractmethod
    def move(
        self, key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array | None, own: KernelState
    ) -> tuple[Array, KernelState]:
        """As `GenericKernel.move`, with one chain's kernel state. `free` is None if nothing is clamped."""


class Hamiltonian(StatefulKernel):
    """Hamiltonian Monte Carlo that is tuned during the burn-in. See `mvh.inference.continuous`."""

    def init(self, state: State, burn_in: Array | float) -> Tuning | None:
        if isinstance(burn_in, int | float) and burn_in < MIN_BURN_IN:
            return None
        return jax.vmap(lambda x: Tuning.initial(x, burn_in))(state[self.name])

    def move(
        self, key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array | None, own: Tuning | None
    ) -> tuple[Array, Tuning | None]:
        return continuous_step(key, family, energy, x, jnp.ones(x.shape, bool) if free is None else free, own)


@dataclasses.dataclass(frozen=True)
class UserKernel(StatefulKernel):
    """A user's `Kernel`, applied to every chain. See `mvh.inference.user_kernels`."""

    kernel: Kernel

    def init(self, state: State, burn_in: Array | float) -> KernelState:
        return jax.vmap(lambda x: initial_state(self.name, self.kernel, x))(state[self.name])

    def move(
        self, key: Array, family: Family, energy: BlockEnergy, x: Array, free: Array | None, own: KernelState
    ) -> tuple[Array, KernelState]:
        return user_step(key, self.name, self.kernel, family, energy, x, free, own)
