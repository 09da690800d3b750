"""Exact posteriors by enumeration: a sum over the joint states of some finite units, given which the rest factorise.

Usually the hidden units are enumerated, and the views are independent given them. In the mirror case the few missing
units of finite views are enumerated, and many hidden units are independent given those. A view with no missing value
can be *held*, and may then enter the energy in any way.

The states are visited in chunks, so memory is bounded. Where the other blocks' parameters depend on the state alone,
they are computed once for a batch of rows, and a chunk costs a few products of (rows, units) by (units, states).
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh._arrays import group_by_mask
from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.binding import BoundEnergy, bind
from mvh.energies.marginals import MOST_STATES, device_scale
from mvh.families import Categorical, Family
from mvh.families.base import Natural, extra_of, n_states
from mvh.inference.fixed_totals import allow_missing_counts, cap_totals, restore_totals
from mvh.inference.gaussian_mixture import Masks, MultinomialEmission
from mvh.inference.placement import row_sharding
from mvh.inference.plan import ModelGraph
from mvh.inference.rows import MAX_CHUNK_ROWS, RowGroup, Rows, map_rows

# Work is counted in elementwise operations for one row, of which a matrix product's count as a 64th.
MAX_WORK = 2**24
"""The most that a row may cost, unless exact inference is insisted on."""
CHEAP_WORK = 2**15
"""The most that a row may cost where many energies are scored in turn, as in early stopping."""
_MAX_WORK_OVER_VIEWS = 2**20
"""The limit for sums over missing values, which would otherwise make imputation slower than sampling is."""
_WORK_TO_COMPILE = 2**14
"""What a plan must save on each row to be worth compiling, beside one that serves every pattern of missing values."""
_PRODUCT_SPEED = 64

_MAX_PLANS = 64
_MAX_ELEMENTS = 2**21
_MAX_DRAWS = 1024
_NOT_FINITE = 1e30
"""Stands for a log normaliser that is not finite, in a matrix product that must ignore those of observed units."""


class EnumerationPlan(NamedTuple):
    """A way to sum over the free units of a row. The views that it doesn't name are held."""

    enumerated: tuple[str, ...]
    """Finite blocks, whose free units' joint states are enumerated."""
    independent: tuple[str, ...]
    """Blocks whose units are independent given those, each in its family's closed form."""
    work: float
    """What one state costs one row."""
    chunk: int
    """The number of states that are evaluated together."""
    chunk_rows: int
    """The number of rows that are evaluated together."""


def enumeration_groups(
    graph: ModelGraph, missing: Rows, rows: np.ndarray, max_work: float = MAX_WORK, *, one_program: bool = False
) -> list[RowGroup]:
    """Give each row its cheapest plan, which depends on its own missing values alone.

    Args:
        graph: the energy's blocks and structure.
        missing: view -> (all rows, *unit_shape).
        rows: the numbers of the rows to consider.
        max_work: the most that a row may cost. If it is infinite, only the number of states is limited.
        one_program: whether to use only a plan that serves every pattern of missing values.

    Returns:
        Groups whose context is their plan. The rows that have no affordable plan are in none.
    """
    if not len(rows) or not graph.visible:
        return []
    n_free = {name: missing[name].reshape(len(missing[name]), -1).sum(axis=1)[rows] for name in graph.visible}
    complete = np.stack([count == 0 for count in n_free.values()], axis=1)
    # Scattered missing values make many patterns. They share a plan if no finite view is held.
    scattered = np.any([count % math.prod(graph.visible[name].unit_shape) for name, count in n_free.items()], axis=0)
    complete &= ~np.outer(scattered, [family.n_values is not None for family in graph.visible.values()])
    general = [plan for plan in _plans(graph, frozenset()) if graph.visible.keys().isdisjoint(plan.enumerated)]

    chosen: dict[EnumerationPlan, list[tuple[np.ndarray, np.ndarray]]] = {}
    for same in group_by_mask(complete):
        held = frozenset(itertools.compress(graph.visible, complete[same[0]]))
        plans = general if one_program else [*general, *_plans(graph, held)]
        costs = np.full((len(plans) + 1, len(same)), np.inf)
        for i, plan in enumerate(plans):
            log_states = np.zeros(len(same))
            for name in plan.enumerated:
                family = graph.blocks[name]
                units = n_free[name][same] if name in n_free else math.prod(family.unit_shape)
                log_states += units * math.log(family.n_values or 1)
            states = np.exp(np.minimum(log_states, math.log(2 * MOST_STATES))).round()
            over_views = math.isfinite(max_work) and not n_free.keys().isdisjoint(plan.enumerated)
            limit = min(max_work, _MAX_WORK_OVER_VIEWS) if over_views else max_work
            affordable = (states <= MOST_STATES) & ((states * plan.work <= limit) | (states == 1))
            costs[i, affordable] = states[affordable] * plan.work + (plan not in general) * _WORK_TO_COMPILE
        best = np.where(np.isfinite(costs.min(axis=0)), costs.argmin(axis=0), -1)
        for i in np.unique(best[best >= 0]):
            chosen.setdefault(plans[i], []).append((rows[same[best == i]], costs[i, best == i]))

    groups = []
    for plan, parts in chosen.items():
        numbers, work = map(np.concatenate, zip(*parts, strict=True))
        # A chunk of rows takes as long as the one with most states.
        size = plan.chunk_rows * device_scale()
        groups.append(RowGroup(numbers[np.argsort(work, kind="stable")], size, frozenset(), plan))
    return groups


@functools.lru_cache(maxsize=1024)
def _plans(graph: ModelGraph, held: frozenset[str]) -> tuple[EnumerationPlan, ...]:
    """The choices of blocks to enumerate that leave the others independent, with these views held."""
    structure = graph.structure
    blocks = graph.blocks
    moving = [name for name in (*graph.hidden, *graph.visible) if name not in held]

    def has_closed_form(name: str) -> bool:
        family = blocks[name]
        if family.has_fixed_total and (name in graph.hidden or structure.degree([name]) > 1):
            return False
        return family.has_energy and structure.form[name].kind == "independent"

    def search(enumerated: frozenset[str]) -> Iterator[frozenset[str]]:
        if any(blocks[name].n_values is None or not blocks[name].has_energy for name in enumerated):
            return
        if math.prod(n_states(blocks[name]) or 1 for name in enumerated & graph.hidden.keys()) > MOST_STATES:
            return
        rest = [name for name in moving if name not in enumerated]
        for name in rest:
            coupled = structure.neighbours[name].intersection(rest)
            if coupled or not has_closed_form(name):
                # Either this block is enumerated, or all of its neighbours are.
                yield from search(enumerated | {name})
                if has_closed_form(name):
                    yield from search(enumerated | coupled)
                return
        yield enumerated

    choices = dict.fromkeys(itertools.islice(search(frozenset()), _MAX_PLANS))
    return tuple(_costed(graph, choice, held) for choice in choices)


def _costed(graph: ModelGraph, choice: Collection[str], held: frozenset[str]) -> EnumerationPlan:
    """The plan that enumerates these blocks, with its cost and the sizes of its chunks."""
    blocks = graph.blocks
    enumerated = tuple(name for name in blocks if name in choice)
    independent = tuple(name for name in blocks if name not in choice and name not in held)
    over_views = not graph.visible.keys().isdisjoint(enumerated)
    states = min(math.prod(n_states(blocks[name]) or 1 for name in enumerated), MOST_STATES)

    def size(names: Collection[str]) -> int:
        return sum(blocks[name].size for name in names)

    def varies_by_row(name: str) -> bool:
        given = graph.structure.reads[name] or graph.structure.neighbours[name] & held
        return bool(given) or blocks[name].is_piecewise_quadratic

    by_row = size([*enumerated, *independent] if over_views else list(filter(varies_by_row, independent)))
    products = size(blocks) + over_views * size(enumerated) * size(independent)
    work = 4 + by_row + products / _PRODUCT_SPEED
    # A held view is counted in full, since the energy may combine it with each state, as in |x - h @ w|^2.
    elements = 1 + by_row + size(held) * bool(enumerated)
    chunk = min(states, 16 if over_views else 256, _power_of_two(_MAX_ELEMENTS / size(blocks)))
    # Padding to a full chunk of rows must cost little, unless it is only in matrix products.
    most_rows = 32 if over_views else MAX_WORK / (states * work) if by_row else MAX_CHUNK_ROWS
    rows = min(most_rows, MAX_CHUNK_ROWS, _MAX_ELEMENTS / max(chunk * elements, size(blocks)))
    return EnumerationPlan(enumerated, independent, work, chunk, _power_of_two(rows))


def _power_of_two(limit: float) -> int:
    """The largest power of two up to this limit, and at least 1."""
    return 1 << (max(int(limit), 1).bit_length() - 1)


# Tables of rows. Each function takes some `enumeration_groups`, and its results for rows in none are undefined.


def enumerated_moments(
    energy: Energy, groups: list[RowGroup], data: Rows, fill: Rows, names: tuple[str, ...], *, variance: bool
) -> tuple[Rows, Rows]:
    """The means of some blocks and, if asked, their variances, each (rows, *shape)."""
    centres = {name: np.asarray(fill[name], np.float32) for name in energy.visible}

    def of_chunk(chunk: RowGroup, values: Rows, free: Rows, _: None) -> tuple:
        found = _moments(chunk.context, names if variance else (), energy, values, free, centres)
        return tuple({name: part[name] for name in names if name in part} for part in found)

    return _map(of_chunk, energy, groups, data, fill)


def enumerated_log_evidence(energy: Energy, groups: list[RowGroup], data: Rows, fill: Rows) -> np.ndarray:
    """The log of `exp(-energy)` times the base measures, summed over each row's free units, (rows,)."""

    def of_chunk(chunk: RowGroup, values: Rows, free: Rows, _: None) -> Array:
        return _log_evidence(chunk.context, energy, values, free)

    return _map(of_chunk, energy, groups, data, fill)


def enumerated_draws(key: Array, energy: Energy, groups: list[RowGroup], data: Rows, fill: Rows, n: int) -> Rows:
    """`n` independent draws of each row: view or input -> (n, rows, *shape). One sum serves many draws."""
    at_once = min(4 ** math.ceil(math.log2(n) / 2), _MAX_DRAWS)
    most_rows = _power_of_two(_MAX_ELEMENTS / (at_once * sum(family.size for family in energy.blocks.values())))
    # A chunk's rows seed its draws, so its size must not depend on the device.
    groups = [group._replace(chunk_size=min(group.context.chunk_rows, most_rows)) for group in groups]

    def of_chunk(key: Array, chunk: RowGroup, values: Rows, free: Rows, _: None) -> State:
        return _draws(chunk.context, at_once, jax.random.fold_in(key, chunk.rows[0]), energy, values, free)

    keys = [jax.random.fold_in(key, i) for i in range(-(-n // at_once))]
    parts = [_map(functools.partial(of_chunk, own), energy, groups, data, fill) for own in keys]
    return {name: np.concatenate([part[name].swapaxes(0, 1) for part in parts])[:n] for name in parts[0]}


def _map(function: Callable[..., Any], energy: Energy, groups: list[RowGroup], data: Rows, fill: Rows) -> Any:
    given = {name: fill[name] for name in inputs_of(energy) | energy.visible}
    return map_rows(function, groups, energy.visible, data, given, sharding=row_sharding(energy))


# The compiled work on one chunk of rows.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _moments(
    plan: EnumerationPlan, with_variance: tuple[str, ...], energy: Energy, values: State, free: Masks, centres: State
) -> tuple[State, State]:
    def one(bound: BoundEnergy, state: State, free: Masks) -> tuple[State, State]:
        found = StateSum(bound, plan, cap_totals(bound, state, free), free).moments(with_variance, centres)
        return restore_totals(bound, state, free, *found)

    return _over_rows(one, energy, values, free)


@functools.partial(jax.jit, static_argnums=0)
def _log_evidence(plan: EnumerationPlan, energy: Energy, values: State, free: Masks) -> Array:
    return _over_rows(lambda bound, *row: StateSum(bound, plan, *row).log_evidence(), energy, values, free)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draws(plan: EnumerationPlan, n: int, key: Array, energy: Energy, values: State, free: Masks) -> State:
    def one(bound: BoundEnergy, state: State, free: Masks, key: Array) -> State:
        drawn = StateSum(bound, plan, state, free).sample(key, n)
        return {name: drawn.get(name, jnp.broadcast_to(x, (n, *x.shape))) for name, x in state.items()}

    return _over_rows(one, energy, values, free, jax.random.split(key, len(jax.tree.leaves(values)[0])))


def _over_rows(function: Callable[..., Any], energy: Energy, *rows: Any) -> Any:
    """Map `function(bound, state, free, ...)` over rows, with the energy bound to each row's inputs."""
    with jax.default_matmul_precision("highest"):
        bound = allow_missing_counts(bind(energy))
        return jax.vmap(lambda state, *others: function(bound.given(state), state, *others))(*rows)


class _Chunk(NamedTuple):
    """Some joint states of the enumerated units, with a leading axis for them."""

    values: State
    """Those of the enumerated blocks."""
    naturals: dict[str, Natural]
    """The parameters of the independent blocks."""
    multinomials: dict[str, MultinomialEmission]
    logits: Array
    """The log weight of each state, without the base measures of the observed units."""


class StateSum:
    """One example's posterior, as a mixture with a component for each joint state of the enumerated units.

    Under `vmap`, whatever reads neither the example nor its inputs is computed once. So the independent blocks are
    evaluated at a reference value that is the same in every row, and their observed values enter by inner products.

    Args:
        energy: the energy, with no inputs left to give.
        plan: from `enumeration_groups`.
        state: view -> (*shape). The values of free units matter only through a multinomial's total.
        free: view -> (*unit_shape). Every hidden unit is free.
    """

    def __init__(self, energy: BoundEnergy, plan: EnumerationPlan, state: State, free: Masks) -> None:
        self.energy = energy.at_classes(plan.enumerated)
        self.plan = plan
        self.blocks = energy.blocks
        self.state = state | {name: jnp.zeros(family.shape) for name, family in energy.hidden.items()}
        self.free = {**free, **{name: jnp.ones(family.unit_shape, bool) for name, family in energy.hidden.items()}}
        self.references = {name: _reference(self.blocks[name]) for name in plan.independent}

        # A state's number is written with one digit for each free unit.
        self.place_values = {}
        self.n_states: Any = 1
        for name in plan.enumerated:
            family = self.blocks[name]
            mask = self.free[name].ravel()
            radix = family.n_values or 1
            self.place_values[name] = self.n_states * radix ** (jnp.cumsum(mask) - mask)
            self.n_states *= radix ** (mask.size if name in energy.hidden else mask.sum())

    def log_evidence(self) -> Array:
        """The log of `exp(-energy)` summed over the free units, with all the base measures."""
        log_total, _ = self._reduce(lambda *_: None, None)
        for name, family in self.energy.visible.items():
            if not (family.has_fixed_total and name in self.plan.independent):
                log_total += jnp.where(self.free[name], 0, family.log_base(self.state[name])).sum()
        return log_total

    def moments(self, with_variance: tuple[str, ...], centres: State) -> tuple[State, State]:
        """The mean of every block, and the variances of those in `with_variance`.

        Second moments of unbounded views are taken about `centres`, so that a large mean doesn't cancel the variance.
        """
        moving = (*self.plan.enumerated, *self.plan.independent)
        centre = {name: 0.0 if self.blocks[name]._is_bounded else centres.get(name, 0.0) for name in moving}

        def add(sums: tuple[State, State], chunk: _Chunk, weights: Array, kept: Array, _: Array) -> tuple[State, State]:
            first, second = jax.tree.map(lambda x: kept * x, sums)
            for name in moving:
                mean, square = self._weighted_moments(name, chunk, weights, centre[name])
                first[name] += mean
                if name in second:
                    second[name] += square
            return first, second

        zero = {name: jnp.zeros(self.blocks[name].shape) for name in moving}
        log_total, (first, second) = self._reduce(add, (zero, {n: zero[n] for n in with_variance if n in zero}))
        means = {name: self.state[name] for name in self.blocks}
        variances = {name: jnp.zeros(self.blocks[name].shape) for name in with_variance}
        for name in moving:
            family = self.blocks[name]
            mean = jnp.where(jnp.isfinite(log_total), jnp.clip(first[name], *family.bounds), jnp.nan)
            means[name] = self._where_free(name, mean, self.state[name])
            if name in second:
                variances[name] = self._where_free(name, jnp.maximum(second[name] - (mean - centre[name]) ** 2, 0), 0)
        return means, variances

    def sample(self, key: Array, n: int) -> State:
        """`n` independent draws of each view that is not held, (n, *shape)."""
        state_key, *block_keys = jax.random.split(key, 1 + len(self.plan.independent))

        def choose(chosen: Array, _: _Chunk, weights: Array, kept: Array, first: Array) -> Array:
            # Each draw moves to this chunk with the chunk's share of the mass so far.
            moves, position = jax.random.uniform(jax.random.fold_in(state_key, first), (2, n))
            cumulative = jnp.cumsum(weights)
            within = jnp.searchsorted(cumulative, (1 - position) * cumulative[-1]).astype(chosen.dtype)
            return jnp.where(moves >= kept, first + within, chosen)

        log_total, numbers = self._reduce(choose, jnp.zeros(n, int))
        draws = self._values(numbers)
        naturals = self._naturals(draws, n)
        for name, own_key in zip(self.plan.independent, block_keys, strict=True):
            if name in self.energy.visible:
                family = self.blocks[name]
                natural = jax.vmap(family._condition_on, (0, None, None))(
                    naturals[name], self.state[name], self.free[name]
                )
                proper = family._is_proper(natural)  # A rejection sampler might never terminate on NaN.
                drawn = family.sample(own_key, jax.tree.map(functools.partial(_or_one, proper), natural))
                draws[name] = self._where_free(name, jnp.where(proper, drawn, jnp.nan), self.state[name])
        views = draws.keys() & self.energy.visible.keys()
        return {name: jnp.where(jnp.isfinite(log_total), draws[name], jnp.nan) for name in views}

    def _reduce(self, update: Callable[[Any, _Chunk, Array, Array, Array], Any], initial: Any) -> tuple[Array, Any]:
        """Fold over the chunks of states, and return the log of the total mass with the result.

        `update(result, chunk, weights, kept, first)` gets the shares of the mass so far that belong to each state of
        the chunk and to all the earlier chunks, and the number of the chunk's first state.
        """
        size = self.plan.chunk

        def step(i: Array, carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            old_peak, old_mass, result = carry
            # The barrier stops the compiler from working out every state ahead of time, which it does very slowly.
            numbers = i * size + jax.lax.optimization_barrier(jnp.arange(size))
            chunk = self._chunk(numbers % self.n_states)
            logits = jnp.where(numbers < self.n_states, chunk.logits, -jnp.inf)
            peak = jnp.maximum(old_peak, logits.max())
            masses = jnp.exp(logits - peak)
            earlier = old_mass * jnp.exp(old_peak - peak)
            mass = earlier + masses.sum()
            divisor = jnp.where(mass > 0, mass, 1)  # All the states so far may be forbidden.
            return peak, mass, update(result, chunk, masses / divisor, earlier / divisor, i * size)

        empty = jnp.full((), -_NOT_FINITE), jnp.zeros(()), initial
        peak, mass, result = jax.lax.fori_loop(0, -(-self.n_states // size), step, empty)
        return peak + jnp.log(mass), result

    def _values(self, numbers: Array) -> State:
        """The enumerated blocks in the states with these numbers, (states, *shape)."""
        values = {}
        for name, place_values in self.place_values.items():
            family = self.blocks[name]
            digits = (numbers[:, None] // place_values % (family.n_values or 1)).reshape(-1, *family.unit_shape)
            x = jax.nn.one_hot(digits, family.classes) if isinstance(family, Categorical) else family.values()[digits]
            values[name] = self._where_free(name, jnp.asarray(x, float), self.state[name])
        return values

    def _naturals(self, values: State, n: int) -> dict[str, Natural]:
        """The parameters of the independent blocks in each of `n` states."""

        def at(values: State) -> dict[str, Natural]:
            point = self.state | self.references | values
            return {
                name: self.energy.natural(name, {other: x for other, x in point.items() if other != name})
                for name in self.plan.independent
            }

        return jax.vmap(at, axis_size=n)(values)

    def _chunk(self, numbers: Array) -> _Chunk:
        values = self._values(numbers)
        naturals = self._naturals(values, len(numbers))
        logits = -jax.vmap(lambda x: self.energy(self.state | self.references | x), axis_size=len(numbers))(values)
        for name, x in values.items():
            logits += _by_state(jnp.where(self.free[name], self.blocks[name].log_base(x), 0))
        multinomials = {}
        for name, natural in naturals.items():
            family = self.blocks[name]
            if family.has_fixed_total:
                multinomials[name] = MultinomialEmission(family, natural.field, self.state[name], self.free[name])
                logits += multinomials[name].logits
            else:
                logits += self._log_ratio(name, natural)
        return _Chunk(values, naturals, multinomials, logits)

    def _log_ratio(self, name: str, natural: Natural) -> Array:
        """In each state, the log mass of an independent block, relative to the weight of its reference value."""
        family = self.blocks[name]
        free = self.free[name]
        reference = self.references[name]
        log_sums = family._relative_log_partition(natural, reference)
        if name in self.energy.hidden:
            return _by_state(log_sums)
        x = self._where_free(name, reference, self.state[name])
        if extra_of(natural) is not None:  # Its sufficient statistics are the family's own affair.
            return _by_state(log_sums + jnp.where(free, 0, family.log_prob(natural, x) - family.log_base(x)))
        of_free = jnp.tensordot(jnp.where(jnp.isfinite(log_sums), log_sums, _NOT_FINITE), free * 1.0, free.ndim)
        log_ratio = jnp.where(of_free < _NOT_FINITE / 2, of_free, jnp.nan)
        log_ratio += jnp.tensordot(natural.field, x - reference, x.ndim)
        if natural.precision is None:
            return log_ratio
        is_shared = self.energy.structure.constant_curvature([name], given_inputs=True)
        precision = natural.precision[0] if is_shared else natural.precision
        return log_ratio - 0.5 * jnp.tensordot(precision, x**2 - reference**2, x.ndim)

    def _weighted_moments(self, name: str, chunk: _Chunk, weights: Array, centre: Array | float) -> tuple[Array, Array]:
        """The weighted sums over a chunk of a block's mean, and of its second moment about `centre`."""
        if name in chunk.multinomials:
            mass = weights.sum()
            shares = weights / jnp.maximum(mass, 1 / _NOT_FINITE)
            mean = chunk.multinomials[name].mean(shares)
            return mass * mean, mass * (chunk.multinomials[name].variance(shares) + (mean - centre) ** 2)
        if name in chunk.values:
            means = chunk.values[name]
            squares = (means - centre) ** 2
        else:
            means = self.blocks[name].mean(chunk.naturals[name])
            squares = (means - centre) ** 2 + self.blocks[name].variance(chunk.naturals[name])
        return jnp.tensordot(weights, means, 1), jnp.tensordot(weights, squares, 1)

    def _where_free(self, name: str, if_free: Array | float, if_fixed: Array | float) -> Array:
        return jnp.where(self.blocks[name].per_element(self.free[name]), if_free, if_fixed)


def _reference(family: Family) -> Array:
    """The value at which an independent block is evaluated. An energy is linear in a multinomial, so 0 will do."""
    return jnp.zeros(family.shape) if family.has_fixed_total else family._reference_state()


def _by_state(x: Array) -> Array:
    """The sum over all axes but the first."""
    return x.reshape(len(x), -1).sum(axis=1)


def _or_one(keep: Array, x: Array) -> Array:
    return jnp.where(keep, x, 1)
