"""Exact marginalisation: summing blocks out of an energy, in closed form or by enumeration, in bounded memory."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from mvh.energies.base import Blocks, Energy, State, checked_state, inputs_of, require_proper
from mvh.energies.binding import BoundEnergy, assert_batch, bind
from mvh.energies.conditionals import SpikeSlabConditional
from mvh.energies.structure import Structure, structure
from mvh.families import Gaussian
from mvh.families.base import n_states, states
from mvh.families.gaussian import LOG_SQRT_2PI

MOST_ELEMENTS = 2**24
"""How many numbers one chunk's temporaries may hold on a CPU."""

_ACCELERATOR_SCALE = 8

ROWS = 128
"""The batch size to budget for in a function of one example, which will itself be mapped over rows."""


MOST_STATES = 2**16
"""How many joint states of hidden blocks `free_energy` will enumerate."""


def free_energy(energy: Energy, visible: Mapping[str, ArrayLike]) -> Array:
    """The free energy of each row: minus the log of its unnormalised marginal probability.

    The log-likelihood is `-free_energy - log Z`. The hidden blocks are summed out exactly, and the visible families'
    base measures are included. Hidden blocks may interact if they are jointly Gaussian, or spikes and their slabs, or
    if enumerating up to 65,536 states of discrete ones leaves such a case.

    Args:
        energy: the model.
        visible: every visible block, `(rows, *shape)`. If the energy has inputs it holds them too, and log Z is then
            that of each row's inputs.

    Returns:
        `(rows,)`.

    Raises:
        ValueError: if the hidden blocks can't be summed out exactly, or `visible` lacks a block or has a wrong shape.
        DivergenceError: if the sum is infinite. Inside `jit` the result is NaN instead.

    Examples:
        >>> import mvh
        >>> class Tiny(mvh.Energy):
        ...     def __init__(self):
        ...         self.visible = {"x": mvh.Bernoulli(2)}
        ...         self.hidden = {"h": mvh.Bernoulli(1)}
        ...
        ...     def energy(self, s):
        ...         return -s["x"].sum() * s["h"].sum()
        >>> values = mvh.free_energy(Tiny(), {"x": jnp.array([[0, 0], [1, 1]])})
        >>> [round(float(value), 3) for value in values]  # -log(1 + exp(x.sum()))
        [-0.693, -2.127]
    """
    _blocks_to_enumerate(structure(energy), Blocks(energy.hidden))  # Raises if there is no exact way.
    if not energy.visible:
        raise ValueError(f"{type(energy).__name__} has no visible blocks, so it has no free energy.")
    inputs = inputs_of(energy)
    values = _free_energy(energy, checked_state(visible, inputs | energy.blocks, inputs | energy.visible, "visible"))
    require_proper(~jnp.isnan(values), f"The posterior of {list(energy.hidden)}" if energy.hidden else "The model")
    return values


def summed_out(bound: BoundEnergy, names: Collection[str], state: Mapping[str, Array]) -> Array:
    """One example's energy with some blocks summed out in closed form.

    Args:
        bound: the energy.
        names: the blocks to sum out. Each connected component of them must be one block of independent units, a
            spike-and-slab pair, or jointly Gaussian.
        state: one example of the remaining blocks. Their base measures are not included.

    Returns:
        A scalar, which is NaN if the sum is infinite.
    """
    if obstacle := _obstacle(bound.structure, bound.blocks, names):
        raise ValueError(f"{list(names)} can't be summed out in closed form: {obstacle}.")
    reference = {**state, **{name: bound.blocks[name]._reference_state() for name in names}}
    total = bound(reference)
    for component in _components(bound.structure, names):
        if _is_independent(bound.structure, component):
            family = bound.blocks[component[0]]
            natural = bound.natural(component[0], reference)
            log_sum = family._relative_log_partition(natural, reference[component[0]]).sum()
            total -= jnp.where(family._is_proper(natural).all(), log_sum, jnp.nan)
        elif pair := _as_pair(bound.structure, component):
            total -= SpikeSlabConditional(bound, pair, reference).log_sum()
        else:
            total -= log_gaussian_integral(*bound.quadratic(component, reference))
    return total


def log_gaussian_integral(field: Array, precision: Array) -> Array:
    """The log of the integral of `exp(field @ x - x @ precision @ x / 2)`, or NaN if that is infinite.

    Args:
        field: `(d,)`.
        precision: `(d, d)`.
    """
    cholesky = jnp.linalg.cholesky(precision)
    whitened = solve_triangular(cholesky, field, lower=True)
    return 0.5 * whitened @ whitened + len(field) * LOG_SQRT_2PI - jnp.log(cholesky.diagonal()).sum()


def joint_states(blocks: Blocks, names: Iterable[str], index: Array) -> State:
    """Enumerate joint states of several finite blocks.

    Args:
        blocks: the families, by name.
        names: the blocks to enumerate. The first varies fastest.
        index: `(n,)` numbers of states. A number beyond the last state wraps round.

    Returns:
        Block -> `(n, *shape)`.
    """
    found = {}
    place_value = 1
    for name in names:
        count = n_states(blocks[name]) or 1
        found[name] = states(blocks[name], index // place_value % count)
        place_value *= count
    return found


@jax.jit
def _free_energy(energy: Energy, visible: State) -> Array:
    """`free_energy` of checked rows, with NaN where the sum is infinite."""
    assert_batch(energy, visible)
    with jax.default_matmul_precision("highest"):
        bound = bind(energy)
        enumerated = _blocks_to_enumerate(bound.structure, Blocks(energy.hidden))
        n_joint_states = math.prod(enumerated.values())
        rest = [name for name in bound.hidden if name not in enumerated]
        elements = _elements_per_state(bound, rest)
        if bound.at_classes(enumerated) is bound:
            elements += bound.structure.workspace

        def closed_form(given: BoundEnergy, state: State) -> Array:
            bases = (bound.blocks[name].log_base(x).sum() for name, x in state.items() if name not in bound.inputs)
            return summed_out(given, rest, state) - sum(bases)

        def by_enumeration(example: State) -> Array:
            given = bound.given(example).at_classes(enumerated)

            def at(index: Array) -> Array:
                chosen = joint_states(bound.blocks, enumerated, index[None])
                return closed_form(given, example | {name: x[0] for name, x in chosen.items()})

            return -jax.nn.logsumexp(-bounded_map(at, jnp.arange(n_joint_states), elements=ROWS * elements))

        if enumerated:
            per_row = max(elements, min(elements * n_joint_states, MOST_ELEMENTS // ROWS))
            values = bounded_map(by_enumeration, visible, elements=per_row)
        else:
            values = bounded_map(lambda example: closed_form(bound.given(example), example), visible, elements=elements)
    return jnp.where(values == -jnp.inf, jnp.nan, values)


def _elements_per_state(bound: BoundEnergy, names: Collection[str]) -> int:
    """About how many numbers the temporaries hold when these blocks are summed out for one example."""
    elements = sum(family.size for family in (bound.inputs | bound.blocks).values())
    for component in _components(bound.structure, names):
        by_unit = _is_independent(bound.structure, component) or _as_pair(bound.structure, component)
        if not by_unit and not bound.structure.constant_curvature(component):
            elements *= sum(bound.blocks[name].size for name in component)  # Each row has a Hessian of its own.
    return elements


@functools.lru_cache(maxsize=256)
def _blocks_to_enumerate(structure: Structure, hidden: Blocks) -> Mapping[str, int]:
    """The discrete blocks with the fewest joint states whose enumeration leaves the rest in closed form.

    Returns:
        Block -> its number of states. It is empty if nothing need be enumerated.
    """
    intractable = [
        name
        for component in _components(structure, hidden)
        if _obstacle(structure, hidden, component)
        for name in component
    ]
    counts = [(name, count) for name in intractable if (count := n_states(hidden[name]))]
    for subset in sorted(_subsets(counts, MOST_STATES), key=lambda subset: math.prod(subset.values())):
        if not _obstacle(structure, hidden, [name for name in hidden if name not in subset]):
            return subset
    raise ValueError(
        f"The hidden blocks can't be summed out exactly: {_obstacle(structure, hidden, hidden)}, and listing up to "
        f"{MOST_STATES:,} discrete states doesn't get round that. mvh.gibbs can still sample them."
    )


def _subsets(counts: Sequence[tuple[str, int]], budget: int) -> Iterator[dict[str, int]]:
    """Every subset of the blocks with at most `budget` joint states."""
    yield {}
    for i, (name, count) in enumerate(counts):
        if count <= budget:
            yield from ({name: count} | others for others in _subsets(counts[i + 1 :], budget // count))


def _obstacle(structure: Structure, blocks: Blocks, names: Collection[str]) -> str | None:
    """Why these blocks can't be summed out in closed form, or None if they can."""
    for name in names:
        if structure.form[name].kind == "generic":
            return f"{name!r} has no closed-form conditional ({structure.form[name].reason})"
    for component in _components(structure, names):
        if _as_pair(structure, component):
            continue
        gaussian = all(isinstance(blocks[name], Gaussian) for name in component)
        if len(component) > 1 and (structure.degree(component) > 2 or not gaussian):
            return f"{list(component)} interact and are not jointly Gaussian"
    return None


def _is_independent(structure: Structure, component: Sequence[str]) -> bool:
    """Whether a component is one block of conditionally independent units."""
    return len(component) == 1 and structure.form[component[0]].kind == "independent"


def _as_pair(structure: Structure, component: Sequence[str]) -> tuple[str, str] | None:
    """The component as (spike, slab), if it is such a pair."""
    return next((pair for pair in structure.pairs if set(pair) == set(component)), None)


def _components(structure: Structure, names: Collection[str]) -> list[tuple[str, ...]]:
    """The connected components of the interaction graph on these blocks."""
    components: list[tuple[str, ...]] = []
    for name in names:
        joined = [component for component in components if not structure.neighbours[name].isdisjoint(component)]
        components = [component for component in components if component not in joined]
        components.append((*itertools.chain(*joined), name))
    return components


def device_scale() -> int:
    """How many times larger than on a CPU a chunk should be on the default device, to keep an accelerator busy."""
    device = jax.default_device.value or jax.default_backend()
    return 1 if getattr(device, "platform", device) == "cpu" else _ACCELERATOR_SCALE


def bounded_map(function: Callable[[Any], Any], items: Any, *, elements: int, count: Array | None = None) -> Any:
    """`jax.vmap(function)(items)`, evaluated in chunks if its temporaries would exceed `MOST_ELEMENTS`.

    Args:
        function: a function of one item.
        items: a pytree of arrays that share a leading axis.
        elements: about how many numbers the temporaries of one item hold.
        count: how many of the first items matter, if the others are padding. Chunks that hold only padding are then
            skipped, and give zeros. The result has no reverse-mode gradient.

    Returns:
        The function's results, with that leading axis.
    """
    n = jax.tree.leaves(items)[0].shape[0]
    if not isinstance(n, int):  # The length is symbolic, as when exporting for any number of rows.
        return jax.vmap(function)(items)
    chunks = -(-n // max(1, MOST_ELEMENTS * device_scale() // elements))
    if chunks <= 1:
        return jax.vmap(function)(items)
    # Items go to the chunks round-robin, so that if they are sharded over devices, each chunk is too. On one device,
    # padding that is to be skipped stays together.
    in_order = count is not None and jax.device_count() == 1
    size = -(-n // chunks)
    if jax.device_count() > 1:  # Round up by at most a quarter, so that a chunk divides evenly among devices.
        size += -size % (1 << max(size.bit_length() - 3, 0))

    def chunked(x: Array) -> Array:
        # Repeating the last item to fill the chunks spares a second compilation of the function.
        x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (size * chunks - n, *x.shape[1:]))])
        if in_order:
            return x.reshape(chunks, size, *x.shape[1:])
        return x.reshape(size, chunks, *x.shape[1:]).swapaxes(0, 1)

    if count is None:
        results = jax.lax.map(jax.vmap(function), jax.tree.map(chunked, items))
    else:
        needed = -(-count // size) if in_order else jnp.minimum(count, chunks)
        results = _map_first(jax.vmap(function), jax.tree.map(chunked, items), needed)
    return jax.tree.map(lambda x: (x if in_order else x.swapaxes(0, 1)).reshape(-1, *x.shape[2:])[:n], results)


def _map_first(function: Callable[[Any], Any], items: Any, count: Array) -> Any:
    """`jax.lax.map` over the first `count` items, with zeros for the others."""
    function = jax.jit(function)  # It is traced once, for its shapes and for the loop.

    def at(i: Array | int) -> Any:
        return function(jax.tree.map(lambda x: x[i], items))

    def step(i: Array, results: Any) -> Any:
        return jax.tree.map(lambda every, one: every.at[i].set(one), results, at(i))

    n = len(jax.tree.leaves(items)[0])
    empty = jax.tree.map(lambda x: jnp.zeros((n, *x.shape), x.dtype), jax.eval_shape(at, 0))
    return jax.lax.fori_loop(0, count, step, empty)
