"""The evidence of a row: the unnormalised probability of its observed entries, by an exact sum or by AIS."""

import functools
import warnings
import zlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh._encoded import n_rows
from mvh.energies.base import Energy, State, inputs_of, require_known
from mvh.energies.binding import bind
from mvh.energies.marginals import device_scale
from mvh.errors import DivergenceError, FitWarning
from mvh.families.base import positive_integer
from mvh.inference import ais
from mvh.inference.kernels import Clamp
from mvh.inference.placement import row_sharding
from mvh.inference.plan import graph_of
from mvh.inference.rows import RowGroup, map_rows
from mvh.inference.summation import Masks, SummationPlan, best_plan, log_sum
from mvh.inference.tempering import without_noisy_relu

Rows = dict[str, np.ndarray]
"""Block name -> a NumPy array whose first axis is the rows."""

# The limits on one row's exact sum. Beyond them, annealing is cheaper.
_MAX_STATES = 2**16
_MAX_WORK = 2**30

# The limits on one compiled chunk of exact sums.
_CHUNK_WORK = 2**24
_CHUNK_ROWS = 256

_ANNEALING_LENGTHS = (200, 800, 3200)
"""The numbers of sweeps to try for a row, in turn."""
_CHAINS = 32


def log_evidence(
    key: Array,
    energy: Energy,
    values: Mapping[str, ArrayLike],
    observed: Mapping[str, ArrayLike],
    *,
    steps: int | None = None,
) -> np.ndarray:
    """For each row, the log of exp(-energy) times the base measures, summed over its hidden and missing units.

    Subtracting log Z gives the log-likelihood of the observed entries. The sum is exact where that is cheap, and is
    otherwise estimated by AIS. A row's result depends on the key and its own entries alone. Call this outside `jit`.

    Args:
        key: A random key, used by AIS only.
        energy: The model.
        values: Name -> (rows, *shape), for every view and input. Missing entries may hold anything, except in a
            multinomial view, where they make up the total.
        observed: View -> a mask of its observed units, broadcastable to (rows, *unit_shape). A view that is left out
            is fully observed.
        steps: The number of annealing sweeps. By default it is raised until the effective sample size is adequate.

    Returns:
        (rows,), in nats.

    Raises:
        DivergenceError: If a row's sum is infinite.

    Warns:
        FitWarning: If the estimate for some rows rests on a few chains.
    """
    lengths = _ANNEALING_LENGTHS if steps is None else (positive_integer(steps, "steps"),)
    rows, masks = _checked_observations(energy, values, observed)
    complete = np.all([mask.all(tuple(range(1, mask.ndim))) for mask in masks.values()], 0)
    result = np.empty(len(complete))
    ess = np.full(len(complete), np.inf)

    with jax.default_matmul_precision("highest"):
        # Complete rows need a sum over the hidden blocks only, which is often exact where that for the others is not.
        for group, summed_views in (complete, {}), (~complete, masks):
            if not group.any():
                continue
            group_rows, group_masks = jax.tree.map(lambda x, group=group: x[group], (rows, summed_views))
            plan = best_plan(graph_of(energy), (*summed_views, *energy.hidden), _MAX_STATES, masked=bool(summed_views))
            if plan is not None and plan.work <= _MAX_WORK:
                result[group] = exact_log_sums(energy, plan, group_rows, group_masks)
            else:
                result[group], ess[group] = _annealed_log_sums(key, energy, group_rows, group_masks, lengths)

    infinite = np.flatnonzero(~(result < np.inf))
    if infinite.size:
        raise DivergenceError(
            f"Row {infinite[0]} has no finite evidence, so the energy is not a distribution. Check that its parameters "
            "are finite and its precisions positive, and bound the couplings between unbounded units."
        )
    weak = np.flatnonzero(ess < _CHAINS / 8)
    if weak.size:
        warnings.warn(
            f"The likelihood of {weak.size} of {len(ess)} rows (the first is row {weak[0]}) rests on a few annealing "
            "chains and is probably too low. Score complete rows, or use fewer hidden units or more weight decay.",
            FitWarning,
            stacklevel=2,
        )
    return result


def checked_rows(energy: Energy, data: Mapping[str, ArrayLike], argument: str) -> Rows:
    """Every input and view as a float array of shape (rows, *shape), or a ValueError that names the `argument`."""
    inputs = inputs_of(energy)
    blocks = inputs | energy.visible
    if not isinstance(data, Mapping) or set(data) != set(blocks) or not energy.visible:
        got = list(data) if isinstance(data, Mapping) else type(data).__name__
        wanted = f"the views {list(energy.visible)}" + (f" and the inputs {list(inputs)}" if inputs else "")
        raise ValueError(f"{argument} must map each of {wanted} to an array; got {got}.")
    rows = {name: np.asarray(data[name], jnp.result_type(float)) for name in blocks}
    batch_shape = next(iter(rows.values())).shape[:1]  # It is empty if a scalar was passed.
    for name, family in blocks.items():
        if rows[name].shape != (*batch_shape, *family.shape) or not batch_shape:
            raise ValueError(
                f"{argument}[{name!r}] has shape {rows[name].shape}. It needs as many rows as the other views, each of "
                f"shape {family.shape}."
            )
        if name in inputs:
            require_known(rows[name], f"{argument}[{name!r}]")
    return rows


def _checked_observations(
    energy: Energy, values: Mapping[str, ArrayLike], observed: Mapping[str, ArrayLike]
) -> tuple[Rows, Rows]:
    """The rows with zeros in their missing entries, and a mask of shape (rows, *unit_shape) for every view."""
    rows = checked_rows(energy, values, "values")
    unknown = sorted(set(observed) - set(energy.visible))
    if unknown:
        raise ValueError(f"observed names {unknown[0]!r}, which is not one of the views {list(energy.visible)}.")
    masks = {}
    for name, family in energy.visible.items():
        x = rows[name]
        shape = (len(x), *family.unit_shape)
        try:
            masks[name] = np.broadcast_to(np.asarray(observed.get(name, True), bool), shape)
        except ValueError:
            raise ValueError(f"observed[{name!r}] must broadcast to {shape}; got {np.shape(observed[name])}.") from None
        kept = masks[name] | family.has_fixed_total  # The missing entries of a multinomial make up its total.
        rows[name] = np.where(kept.reshape(shape + (1,) * (x.ndim - len(shape))), x, 0)
        if not np.isfinite(rows[name]).all():
            row = np.argwhere(~np.isfinite(rows[name]))[0, 0]
            raise ValueError(f"Row {row} of {name!r} has an observed value that isn't finite. Mark it as a gap.")
    return rows, masks


def exact_log_sums(energy: Energy, plan: SummationPlan, rows: Rows, masks: Rows) -> np.ndarray:
    """`log_sum` for each row: (rows,).

    Rows are padded to chunks whose size doesn't depend on the batch. One compilation then serves every batch, and a
    row is always rounded the same way.
    """
    size = int(np.clip(_CHUNK_WORK // plan.work, 1, _CHUNK_ROWS)) * device_scale()
    group = RowGroup(np.arange(n_rows(rows)), size, frozenset())

    def of_chunk(_chunk: RowGroup, _values: Rows, _free: Rows, own: tuple[Rows, Rows]) -> Array:
        return _exact_chunk(energy, plan, *own)

    return map_rows(of_chunk, [group], {}, rows, {}, (rows, masks), sharding=row_sharding(energy))


@functools.partial(jax.jit, static_argnums=1)
def _exact_chunk(energy: Energy, plan: SummationPlan, values: State, observed: Masks) -> Array:
    return jax.vmap(functools.partial(log_sum, bind(energy), plan))(values, observed)


def row_seed(row: object) -> np.uint32:
    """A seed that depends only on the contents of one row, given as a pytree of NumPy arrays."""
    return np.uint32(zlib.crc32(b"".join(x.tobytes() for x in jax.tree.leaves(row))))


def _annealed_log_sums(key: Array, energy: Energy, rows: Rows, masks: Rows, lengths: tuple[int, ...]) -> np.ndarray:
    """(2, rows): the AIS estimates, and their effective sample sizes.

    Each row's entries seed its chains, so that the errors of different rows are independent.
    """
    results = np.empty((2, n_rows(rows)))
    for i in range(n_rows(rows)):
        row = jax.tree.map(lambda x, i=i: x[i], (rows, masks))
        seed = row_seed(row)
        for steps in lengths:
            log_weights = np.asarray(_log_weights(key, seed, energy, *row, steps))
            if np.all(log_weights == -np.inf):  # The observation is outside the support.
                results[:, i] = -np.inf, np.inf
                break
            value, _, ess = ais.estimate(log_weights)
            results[:, i] = value, ess
            if ess >= _CHAINS / 4:
                break
    return results


@jax.jit
def _log_weights(key: Array, seed: Array, energy: Energy, values: State, observed: Masks, steps: Array) -> Array:
    """The AIS log weights for one row: (chains,)."""
    key = jax.random.fold_in(jax.random.fold_in(key, seed), steps)
    clamp: Clamp = {name: observed.get(name, True) for name in energy.visible}
    return ais.clamped_log_weights(key, without_noisy_relu(bind(energy).given(values)), values, clamp, steps, _CHAINS)
