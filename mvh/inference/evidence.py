"""The unnormalised probability of what each row observes."""

import functools
import warnings
import zlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Energy, State, inputs_of, require_known
from mvh.energies.binding import bind
from mvh.energies.structure import structure
from mvh.errors import DivergenceError, FitWarning
from mvh.families.base import positive_integer
from mvh.inference import ais
from mvh.inference.kernels import Clamp
from mvh.inference.summation import Masks, SummationPlan, cheapest_plan, log_sum
from mvh.inference.tempering import without_heuristics

Rows = dict[str, np.ndarray]

_MAX_STATES, _MAX_WORK = 2**16, 2**30
"""For one row. Beyond these, annealing is cheaper."""
_CHUNK_WORK, _CHUNK_ROWS = 2**24, 256
_LADDER = (200, 800, 3200)
_CHAINS = 32


def log_evidence(
    key: Array,
    energy: Energy,
    values: Mapping[str, ArrayLike],
    observed: Mapping[str, ArrayLike],
    *,
    steps: int | None = None,
) -> np.ndarray:
    """For each row, the log of exp(-energy) times the base measures, summed over its hidden units and its gaps.

    Less log Z, this is the log-likelihood of the observed entries. `values` is view -> (n, *shape), with anything in
    its gaps, and holds the inputs too. `observed` is view -> a per-unit mask, broadcastable to (n, *unit_shape); a view
    left out of it is fully observed. A row is exact where that is cheap, and otherwise annealed for `steps` sweeps (by
    default, longer until its weights are even). Its result depends on the key and its own entries alone. Call this
    outside `jit`.
    """
    ladder = _LADDER if steps is None else (positive_integer(steps, "steps"),)
    rows, masks = _observations(energy, values, observed)
    complete = np.all([mask.all(tuple(range(1, mask.ndim))) for mask in masks.values()], 0)
    result, ess = np.empty(len(complete)), np.full(len(complete), np.inf)

    with jax.default_matmul_precision("highest"):
        for group, open_views in (complete, {}), (~complete, masks):
            if not group.any():
                continue
            part, seen = jax.tree.map(lambda x, group=group: x[group], (rows, open_views))
            plan = cheapest_plan(energy.blocks, structure(energy), (*open_views, *energy.hidden), _MAX_STATES)
            if plan is not None and plan.work <= _MAX_WORK:
                result[group] = exact_rows(energy, plan, part, seen)
            else:
                result[group], ess[group] = _annealed_rows(key, energy, part, seen, ladder)

    if (bad := np.flatnonzero(~(result < np.inf))).size:
        raise DivergenceError(
            f"Row {bad[0]} has no finite evidence, so the energy is not a distribution. Check that its parameters are "
            "finite and its precisions positive, and bound the couplings between unbounded units."
        )
    if (weak := np.flatnonzero(ess < _CHAINS / 8)).size:
        warnings.warn(
            f"The likelihood of {weak.size} of {len(ess)} rows (the first is row {weak[0]}) rests on a few annealing "
            "chains and is probably too low. Score complete rows, or use fewer hidden units or more weight decay.",
            FitWarning,
            stacklevel=2,
        )
    return result


def visible_rows(energy: Energy, data: Mapping[str, ArrayLike], what: str) -> Rows:
    """A batch of every input and view as float arrays, or a ValueError that says how `what` falls short."""
    inputs = inputs_of(energy)
    blocks = inputs | energy.visible
    if not isinstance(data, Mapping) or set(data) != set(blocks) or not energy.visible:
        got = list(data) if isinstance(data, Mapping) else type(data).__name__
        wanted = f"the views {list(energy.visible)}" + (f" and the inputs {list(inputs)}" if inputs else "")
        raise ValueError(f"{what} must map each of {wanted} to an array; got {got}.")
    rows = {name: np.asarray(data[name], jnp.result_type(float)) for name in blocks}
    n = next(iter(rows.values())).shape[:1]
    for name, family in blocks.items():
        if rows[name].shape != (*n, *family.shape) or not n:
            raise ValueError(
                f"{what}[{name!r}] has shape {rows[name].shape}. It needs as many rows as the other views, each of "
                f"shape {family.shape}."
            )
        if name in inputs:
            require_known(rows[name], f"{what}[{name!r}]")
    return rows


def _observations(energy: Energy, values: Mapping, observed: Mapping) -> tuple[Rows, Rows]:
    """The rows with their gaps zeroed, and full masks."""
    rows, masks = visible_rows(energy, values, "values"), {}
    if unknown := sorted(set(observed) - set(energy.visible)):
        raise ValueError(f"observed names {unknown[0]!r}, which is not one of the views {list(energy.visible)}.")
    for name, family in energy.visible.items():
        x, shape = rows[name], (len(rows[name]), *family.unit_shape)
        try:
            masks[name] = np.broadcast_to(np.asarray(observed.get(name, True), bool), shape)
        except ValueError:
            raise ValueError(f"observed[{name!r}] must broadcast to {shape}; got {np.shape(observed[name])}.") from None
        kept = masks[name] | family._has_fixed_total  # A multinomial's gaps hold its total.
        rows[name] = np.where(kept.reshape(shape + (1,) * (x.ndim - len(shape))), x, 0)
        if not np.isfinite(rows[name]).all():
            row = np.argwhere(~np.isfinite(rows[name]))[0, 0]
            raise ValueError(f"Row {row} of {name!r} has an observed value that isn't finite. Mark it as a gap.")
    return rows, masks


def exact_rows(energy: Energy, plan: SummationPlan, rows: Rows, masks: Rows) -> np.ndarray:
    """Chunks have one size whatever the batch, so that one compilation, with one order of rounding, serves all."""
    n, chunk = len(next(iter(rows.values()))), int(np.clip(_CHUNK_WORK // plan.work, 1, _CHUNK_ROWS))
    chunks = np.minimum(np.arange(n + -n % chunk), n - 1).reshape(-1, chunk)
    parts = [_exact_chunk(energy, plan, *jax.tree.map(lambda x, i=i: x[i], (rows, masks))) for i in chunks]
    return np.concatenate(parts)[:n]


@functools.partial(jax.jit, static_argnums=1)
def _exact_chunk(energy: Energy, plan: SummationPlan, values: State, observed: Masks) -> Array:
    return jax.vmap(functools.partial(log_sum, bind(energy), plan))(values, observed)


def seed_of(row: object) -> np.uint32:
    """A seed that depends on one row's arrays alone."""
    return np.uint32(zlib.crc32(b"".join(x.tobytes() for x in jax.tree.leaves(row))))


def _annealed_rows(key: Array, energy: Energy, rows: Rows, masks: Rows, ladder: tuple[int, ...]) -> np.ndarray:
    """The estimates and their effective sample sizes. Each row's entries seed its chains, so errors are independent."""
    results = np.empty((2, len(next(iter(rows.values())))))
    for i in range(results.shape[1]):
        row = jax.tree.map(lambda x, i=i: x[i], (rows, masks))
        seed = seed_of(row)
        for steps in ladder:
            log_weights = np.asarray(_log_weights(key, seed, energy, *row, steps))
            if np.all(log_weights == -np.inf):  # an observation outside the support
                results[:, i] = -np.inf, np.inf
                break
            value, _, ess = ais.estimate(log_weights)
            results[:, i] = value, ess
            if ess >= _CHAINS / 4:
                break
    return results


@jax.jit
def _log_weights(key: Array, seed: Array, energy: Energy, values: State, observed: Masks, steps: Array) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(key, seed), steps)
    clamp: Clamp = {name: observed.get(name, True) for name in energy.visible}
    return ais.clamped_log_weights(key, without_heuristics(bind(energy).given(values)), values, clamp, steps, _CHAINS)
