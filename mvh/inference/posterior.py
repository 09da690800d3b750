"""Posterior means, variances, draws and exact likelihoods for tables whose gaps are NaN.

Rows go through in chunks of a fixed size, so memory is bounded and a new number of rows compiles nothing. The
tables include the energy's inputs, whose gaps take the values in `fill`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh._arrays import group_by_mask, one_blas_thread
from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.binding import bind
from mvh.families.base import Family, Natural
from mvh.inference.fixed_totals import lengthened, shortened, with_gaps
from mvh.inference.gaussian_mixture import Masks
from mvh.inference.plan import ModelGraph, enumerated_blocks, gibbs_plan, graph_of, mean_field_holds, posterior_plan
from mvh.inference.solver import Solver, settle, solve_rows

Rows = dict[str, np.ndarray]

_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**23, 256
_SLOW_CHUNK_ROWS = 32
"""Where a generic kernel runs, a row costs too much to pad with many."""
_COMMON_PATTERN = 32
"""From this many rows with the same gaps, they share one factorisation."""


class Moments(NamedTuple):
    """Posterior moments of some blocks, (rows, *shape)."""

    means: Rows
    variances: Rows
    change: np.ndarray
    """How far each row's mean field moved in its last sweep; 0 where it wasn't needed."""


@dataclasses.dataclass(frozen=True)
class _Route:
    """What is known at compile time about a chunk of rows."""

    held: frozenset[str]
    """Views with no gaps."""
    shared: frozenset[str]
    """Views whose gaps are the same in every row."""


def gaps_of(family: Family, x: np.ndarray) -> np.ndarray:
    """Which units of a table are missing."""
    return np.isnan(x).reshape(len(x), *family.unit_shape, -1).any(axis=-1)


def with_hidden(hidden: Mapping[str, Family], values: Mapping[str, Array], free: Masks) -> tuple[State, Masks]:
    """Add the hidden blocks to one example: free, and at their means under a zero field."""
    start = {
        n: f.mean(Natural(jnp.zeros(f.shape), jnp.ones(f.shape) if f.quadratic else None)) for n, f in hidden.items()
    }
    return {**values, **start}, {**free, **{name: jnp.ones(f.unit_shape, bool) for name, f in hidden.items()}}


def is_exact(energy: Energy) -> bool:
    """Whether every posterior of this energy has a closed form, with no sweeps and no enumeration of views."""
    return not gibbs_plan(graph_of(energy)).rest


def is_tractable(energy: Energy) -> bool:
    """Whether every posterior of this energy is exact: in closed form, or as a sum over a few states of its views."""
    model = graph_of(energy)
    plan = posterior_plan(model)
    return not plan.rest or bool(enumerated_blocks(model, plan))


def sampled_rows(energy: Energy, data: Rows, *, variance: bool) -> np.ndarray:
    """The numbers of the rows with gaps whose `moments` come from Gibbs sampling."""
    model = graph_of(energy)
    gappy = np.stack([np.isnan(data[name]).reshape(len(data[name]), -1).any(axis=1) for name in model.visible], axis=1)
    sampled = np.zeros(len(gappy), bool)
    for rows in [] if is_tractable(energy) else group_by_mask(gappy):
        free = (*(name for name, flag in zip(model.visible, gappy[rows[0]], strict=True) if flag), *model.hidden)
        inexact = not set(free).isdisjoint(gibbs_plan(model).rest)
        sampled[rows] = gappy[rows[0]].any() and inexact and (variance or not mean_field_holds(model, free))
    return np.flatnonzero(sampled)


def moments(
    energy: Energy, data: Rows, fill: Rows, names: tuple[str, ...], *, sweeps: int, variance: bool, few: bool = False
) -> Moments:
    """Moments given each row's observed entries: exact, or by mean field, or failing that by Gibbs sampling.

    Gaps start from `fill`. Outside the exact case variances always come from sampling, since mean field's are too
    small. Every row uses the same random numbers, so its result doesn't depend on the others. With `few`,
    compiling counts for more than running: chunks are short, and complete rows get no program of their own.
    """
    return Moments(
        *_each_row(_moments, energy, data, fill, (sweeps, names if variance else ()), names, few=few, one_program=few)
    )


def draws(key: Array, energy: Energy, data: Rows, fill: Rows, *, sweeps: int) -> tuple[Rows, Rows]:
    """Each row's views with their gaps drawn by its own chain: halfway through `sweeps`, and at the end."""
    n, words = len(next(iter(data.values()))), np.asarray(jax.random.key_data(key))
    # The key is split inside the compiled chunk: splitting it here would compile for each number of rows.
    seeds = np.column_stack([np.broadcast_to(words, (n, len(words))), np.arange(n, dtype=words.dtype)])
    return _each_row(_draw, energy, data, fill, (sweeps,), tuple(data), seeds)


def exact_log_evidence(energy: Energy, data: Rows, fill: Rows) -> np.ndarray:
    """The log of each row's unnormalised probability, if `is_tractable`. A row that is all gaps gives log Z."""
    # Complete rows take the program of the others, since one that holds a view fixed leaves out its base measure.
    return _each_row(_log_evidence, energy, data, fill, (), (), one_program=True)[0]


def exact_log_likelihood(energy: Energy, data: Rows, fill: Rows) -> np.ndarray:
    """The log-probability of each row's observed entries, if `is_tractable`."""
    inputs, n = inputs_of(energy), len(next(iter(data.values())))
    blank = slice(n if inputs else 1)  # Rows that observe nothing give log Z, which depends on the inputs.
    rows = {k: np.concatenate([x, x if k in inputs else np.full_like(x[blank], np.nan)]) for k, x in data.items()}
    evidence = exact_log_evidence(energy, rows, fill).astype(float)
    return evidence[:n] - evidence[n:]


def _moments(solver: Solver, state: State, free: Masks, _: None, sweeps: int, spread: tuple[str, ...]) -> tuple:
    key, chain = jax.random.key(0), 16 * sweeps
    full, state = functools.partial(lengthened, solver.staged, state, free), shortened(solver.staged, state, free)
    if not solver.exact and not mean_field_holds(solver.staged, solver.moving):
        means, variances = full(*solver.averages(key, settle(solver.staged, state, free), free, 4 * chain))
        return means, {name: variances[name] for name in spread}, jnp.zeros(())
    means, _naturals, variances, change = solver.infer(state, free, sweeps, spread if solver.exact else ())
    if solver.exact or not spread:
        means, exact = full(means, variances)
        return means, {name: exact.get(name, jnp.zeros_like(means[name])) for name in spread}, change
    sampled, variances = full(*solver.averages(key, settle(solver.staged, means, free), free, chain))
    means = full(means, {})[0]
    # The spread about the mean that is reported, which is mean field's.
    return means, {name: variances[name] + (sampled[name] - means[name]) ** 2 for name in spread}, change


def _draw(solver: Solver, state: State, free: Masks, seed: Array, sweeps: int) -> tuple[State, State]:
    key, pattern = jax.random.fold_in(jax.random.wrap_key_data(seed[:-1]), seed[-1]), solver.pattern(free)
    if solver.exact:
        state = solver.advance(key, pattern, state, free)
        return state, state

    def step(t: Array, pair: tuple[State, State]) -> tuple[State, State]:
        state = solver.sweep(jax.random.fold_in(key, t), pattern, pair[1], free)
        return jax.tree.map(lambda now, then: jnp.where(2 * t < sweeps, now, then), state, pair[0]), state

    state = settle(solver.staged, state, free)
    return jax.lax.fori_loop(0, sweeps, step, (state, state))


def _log_evidence(solver: Solver, state: State, free: Masks, _: None) -> tuple[Array]:
    return (solver.log_evidence(solver.pattern(free), state, free),)


@one_blas_thread()
def _each_row(
    job: Callable[..., tuple],
    energy: Energy,
    data: Rows,
    fill: Rows,
    settings: tuple,
    keep: tuple,
    extra: Any = None,
    *,
    few: bool = False,
    one_program: bool = False,
) -> tuple:
    """Run `job(solver, state, free, extra, *settings)` on every row. Of each dict that it returns, keep some blocks."""
    model, n = graph_of(energy), len(next(iter(data.values())))
    gaps = {name: gaps_of(family, data[name]) for name, family in model.visible.items()}
    results, read = None, inputs_of(energy) | model.visible
    for route, rows in _chunks(model, gaps, few, one_program):
        values = {name: np.where(np.isnan(x := data[name][rows]), fill[name], x).astype(np.float32) for name in read}
        free = {name: mask[rows[0] if name in route.shared else rows] for name, mask in gaps.items()}
        part = _run(job, route, settings, energy, values, free, None if extra is None else np.asarray(extra)[rows])
        part = tuple({k: x[k] for k in keep if k in x} if isinstance(x, dict) else x for x in part)
        results = results or jax.tree.map(lambda x: np.empty((n, *x.shape[1:]), x.dtype), part)
        for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            whole[rows] = piece
    assert results is not None
    return results


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    job: Callable, route: _Route, settings: tuple, energy: Energy, values: State, free: Masks, extra: Any
) -> tuple:
    def one(solver: Solver, free: Masks, values: State, extra: Any) -> tuple:
        return job(solver, *with_hidden(energy.hidden, values, free), extra, *settings)

    with jax.default_matmul_precision("highest"):
        return solve_rows(with_gaps(bind(energy)), route.held, one, free, values, extra)


def _chunks(model: ModelGraph, gaps: Rows, few: bool, one_program: bool) -> Iterator[tuple[_Route, np.ndarray]]:
    """Group rows by the route they take. The last row of a group is repeated to fill its last chunk."""
    plan, names = posterior_plan(model), list(gaps)
    flat = {name: mask.reshape(len(mask), -1) for name, mask in gaps.items()}
    complete = np.stack([~flat[name].any(axis=1) for name in names], axis=1)
    if not plan.rest or one_program:
        complete[:] = False  # In closed form, knowing that a view is complete would save nothing.
    elif mean_field_holds(model, tuple(model.blocks)):
        complete &= complete.all(axis=1, keepdims=True)  # Two programs serve every pattern.
    gaussian = [name for name in names if name in (*plan.dense, *plan.diagonal)]
    width, dense = sum(f.size for f in model.blocks.values()), sum(model.blocks[name].size for name in plan.dense)

    for rows in group_by_mask(complete):
        held = frozenset(name for name, flag in zip(names, complete[rows[0]], strict=True) if flag)
        groups, odd = [], []
        for same in group_by_mask(np.hstack([flat[name][rows] for name in gaussian] or [complete[rows]])):
            whole_views = all(np.ptp(flat[name][rows[same[0]]].astype(int)) == 0 for name in gaussian)
            if whole_views or len(same) >= _COMMON_PATTERN:
                groups.append((_Route(held, frozenset(gaussian)), rows[same], width))
            else:
                odd.append(rows[same])
        if odd:
            groups.append((_Route(held, frozenset()), np.concatenate(odd), width * (1 + dense)))
        slow = any(form.kind == "generic" for name, form in model.structure.form.items() if name not in held)
        for route, members, elements in groups:
            size = int(np.clip(_CHUNK_ELEMENTS // elements, 1, _SLOW_CHUNK_ROWS if slow or few else _CHUNK_ROWS))
            size = 1 << size.bit_length() - 1  # It then divides the estimators' own chunks.
            padded = members[np.minimum(np.arange(len(members) + -len(members) % size), len(members) - 1)]
            yield from ((route, chunk) for chunk in padded.reshape(-1, size))
