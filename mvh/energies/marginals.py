"""Summing blocks out of an energy exactly.

Mapping over many rows or states in bounded memory.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from mvh.energies.base import Blocks, Energy, State, checked_state, inputs_of, require_proper
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.conditionals import SpikeSlabConditional
from mvh.energies.structure import Structure, structure
from mvh.families import Gaussian
from mvh.families.base import n_states, states
from mvh.families.gaussian import LOG_SQRT_2PI

MOST_ELEMENTS = 2**24
"""How many numbers one chunk's temporaries may hold."""

ROWS = 128
"""The batch size to budget for in a function of one example, which will itself be mapped over rows."""


def bounded_map(function: Callable[[Any], Any], items: Any, *, elements: int) -> Any:
    """`vmap(function)(items)`, in chunks if need be. One item's temporaries hold about `elements` numbers."""
    n = jax.tree.leaves(items)[0].shape[0]
    if not isinstance(n, int):  # Exported for any number of rows.
        return jax.vmap(function)(items)
    chunks = -(-n // max(1, MOST_ELEMENTS // elements))
    if chunks <= 1:
        return jax.vmap(function)(items)
    # Items are dealt to the chunks in turn, so that if they are sharded over devices, each chunk is too.
    size = -(-n // chunks)
    if jax.device_count() > 1:  # Up to a quarter more, to divide evenly among them.
        size += -size % (1 << max(size.bit_length() - 3, 0))

    def dealt(x: Any) -> Any:
        # Repeating the last item to fill the chunks spares a second compilation of the function.
        x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (size * chunks - n, *x.shape[1:]))])
        return x.reshape(size, chunks, *x.shape[1:]).swapaxes(0, 1)

    results = jax.lax.map(jax.vmap(function), jax.tree.map(dealt, items))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:n], results)


MOST_STATES = 2**16
"""How many joint states of hidden blocks `free_energy` will list."""


def free_energy(energy: Energy, visible: Mapping[str, ArrayLike]) -> Array:
    """Minus the log of each row's unnormalised probability, `(rows,)`: the log-likelihood is `-free_energy - log Z`.

    The hidden blocks are summed out exactly, and the visible families' base measures are included. Hidden blocks may
    interact if they are jointly Gaussian, or spikes and their slabs, or if listing up to 65,536 states of discrete
    ones leaves such a case. If the energy has inputs, `visible` holds them too, and log Z is that of each row's.

    Raises `ValueError` for other hidden blocks, and `DivergenceError` if the sum is infinite (NaN inside `jit`).
    """
    _blocks_to_list(structure(energy), Blocks(energy.hidden))
    if not energy.visible:
        raise ValueError(f"{type(energy).__name__} has no visible blocks, so it has no free energy.")
    inputs = inputs_of(energy)
    values = _free_energy(energy, checked_state(visible, inputs | energy.blocks, inputs | energy.visible, "visible"))
    require_proper(~jnp.isnan(values), f"The posterior of {list(energy.hidden)}" if energy.hidden else "The model")
    return values


def summed_out(staged: BoundEnergy, names: Collection[str], state: Mapping[str, Array]) -> Array:
    """One example's energy with these blocks summed out, or NaN if the sum is infinite.

    Each must be "independent" and adjacent to none of the others, or belong to a jointly Gaussian set. `state` holds
    the remaining blocks, whose base measures are not included.
    """
    if obstacle := _obstacle(staged.structure, staged.blocks, names):
        raise ValueError(f"{list(names)} can't be summed out in closed form: {obstacle}.")
    origin = {**state, **{name: staged.blocks[name]._anchor() for name in names}}
    total = staged(origin)
    for part in _connected(staged.structure, names):
        if _is_independent(staged.structure, part):
            family, natural = staged.blocks[part[0]], staged.natural(part[0], origin)
            gain = family._log_gain(natural, origin[part[0]]).sum()
            total -= jnp.where(family._proper(natural).all(), gain, jnp.nan)
        elif pair := _as_pair(staged.structure, part):
            total -= SpikeSlabConditional(staged, pair, origin).log_sum()
        else:
            total -= log_gaussian_integral(*staged.quadratic(part, origin))
    return total


def log_gaussian_integral(field: Array, precision: Array) -> Array:
    """The log of the integral of `exp(field @ x - x @ precision @ x / 2)`, or NaN if that is infinite."""
    root = jnp.linalg.cholesky(precision)
    whitened = solve_triangular(root, field, lower=True)
    return 0.5 * whitened @ whitened + len(field) * LOG_SQRT_2PI - jnp.log(root.diagonal()).sum()


def joint_states(blocks: Blocks, names: Iterable[str], index: Array) -> State:
    """The joint states of these finite blocks that a vector of numbers picks. The numbering wraps round."""
    found, place = {}, 1
    for name in names:
        count = n_states(blocks[name]) or 1
        found[name], place = states(blocks[name], index // place % count), place * count
    return found


@jax.jit
def _free_energy(energy: Energy, visible: State) -> Array:
    with jax.default_matmul_precision("highest"):
        staged = bind(energy)
        listed = _blocks_to_list(staged.structure, staged.hidden)
        rest = [name for name in staged.hidden if name not in listed]
        width = sum(family.size for family in (staged.inputs | staged.blocks).values())
        for part in _connected(staged.structure, rest):
            by_unit = _is_independent(staged.structure, part) or _as_pair(staged.structure, part)
            if not by_unit and not staged.structure.constant_curvature(part):
                width *= sum(staged.blocks[name].size for name in part)  # Each row has a Hessian of its own.

        def closed(given: BoundEnergy, state: State) -> Array:
            bases = (staged.blocks[name].log_base(x).sum() for name, x in state.items() if name not in staged.inputs)
            return summed_out(given, rest, state) - sum(bases)

        def enumerated(example: State) -> Array:
            given = staged.given(example)

            def at(index: Array) -> Array:
                chosen = joint_states(staged.blocks, listed, index[None])
                return closed(given, example | {name: x[0] for name, x in chosen.items()})

            every = jnp.arange(math.prod(listed.values()))
            return -jax.nn.logsumexp(-bounded_map(at, every, elements=ROWS * width))

        if listed:
            per_row = max(width, min(width * math.prod(listed.values()), MOST_ELEMENTS // ROWS))
            values = bounded_map(enumerated, visible, elements=per_row)
        else:
            values = bounded_map(lambda example: closed(staged.given(example), example), visible, elements=width)
    return jnp.where(values == -jnp.inf, jnp.nan, values)


@functools.lru_cache(maxsize=256)
def _blocks_to_list(structure: Structure, hidden: Blocks) -> Mapping[str, int]:
    """Block -> number of states, for the cheapest discrete blocks whose listing leaves the rest in closed form."""
    awkward = [name for part in _connected(structure, hidden) if _obstacle(structure, hidden, part) for name in part]
    counts = [(name, count) for name in awkward if (count := n_states(hidden[name]))]
    for listed in sorted(_choices(counts, MOST_STATES), key=lambda listed: math.prod(listed.values())):
        if not _obstacle(structure, hidden, [name for name in hidden if name not in listed]):
            return listed
    raise ValueError(
        f"The hidden blocks can't be summed out exactly: {_obstacle(structure, hidden, hidden)}, and listing up to "
        f"{MOST_STATES:,} discrete states doesn't get round that. mvh.gibbs can still sample them."
    )


def _choices(counts: Sequence[tuple[str, int]], budget: int) -> Iterator[dict[str, int]]:
    """Every subset of the blocks with at most `budget` joint states."""
    yield {}
    for i, (name, count) in enumerate(counts):
        if count <= budget:
            yield from ({name: count} | others for others in _choices(counts[i + 1 :], budget // count))


def _obstacle(structure: Structure, blocks: Blocks, names: Collection[str]) -> str | None:
    """Why these blocks can't be summed out in closed form, if they can't."""
    for name in names:
        if structure.form[name].kind == "generic":
            return f"{name!r} has no closed-form conditional ({structure.form[name].reason})"
    for part in _connected(structure, names):
        if _as_pair(structure, part):
            continue
        if len(part) > 1 and (structure.degree(part) > 2 or not all(isinstance(blocks[n], Gaussian) for n in part)):
            return f"{list(part)} interact and are not jointly Gaussian"
    return None


def _is_independent(structure: Structure, part: Sequence[str]) -> bool:
    return len(part) == 1 and structure.form[part[0]].kind == "independent"


def _as_pair(structure: Structure, part: Sequence[str]) -> tuple[str, str] | None:
    return next((pair for pair in structure.pairs if set(pair) == set(part)), None)


def _connected(structure: Structure, names: Collection[str]) -> list[tuple[str, ...]]:
    """The connected parts of the interaction graph on these blocks."""
    parts: list[tuple[str, ...]] = []
    for name in names:
        joined = [part for part in parts if not structure.neighbours[name].isdisjoint(part)]
        parts = [part for part in parts if part not in joined] + [(*(n for part in joined for n in part), name)]
    return parts
