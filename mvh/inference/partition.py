"""The log normaliser: exact where the structure allows, and otherwise by annealed importance sampling.

log Z by annealed importance sampling, with checks on how far to trust it.

The likelihood of a model with multinomial views, given each row's totals.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Blocks, Energy, State, inputs_of
from mvh.energies.binding import Given, bind
from mvh.energies.structure import structure
from mvh.errors import DivergenceError, FitWarning
from mvh.families.base import positive_integer
from mvh.inference import ais
from mvh.inference.evidence import exact_rows, log_evidence, seed_of, visible_rows
from mvh.inference.fixed_totals import SHORT, conditions, counted, rescaled
from mvh.inference.normalisability import check_chains, check_couplings
from mvh.inference.posterior import Rows, gaps_of
from mvh.inference.summation import SummationPlan, cheapest_plan, log_sum
from mvh.inference.tempering import Base, neutral_base, without_heuristics

_CLOSE = 0.1
"""While the two directions are further apart than this, a longer annealing is tried."""
_PILOT_STEPS = 200
_FLOOR_MARGIN = 5.0


def annealed(key: Array, energy: Energy, data: dict | None, ladder: tuple[int, ...], chains: int) -> tuple[float, ...]:
    """The estimate, its standard error, the effective sample size and the reverse estimate, for lengths in `ladder`."""
    scout_key, fit_key, key = jax.random.split(key, 3)
    typical, floor = _scout(scout_key, energy, chains)
    if data is not None:  # Rows of any depth can show the shares.
        views = counted(energy).items()
        data = data | {name: np.asarray(rescaled(f, data[name], typical[name][0].sum())) for name, f in views}
    base, typical = _fitted_base(fit_key, energy, typical, data)
    for steps in ladder:
        start_key, forward_key, pick_key, settle_key, reverse_key = jax.random.split(jax.random.fold_in(key, steps), 5)
        start, log_z0 = _start(start_key, energy, base, chains)
        run = _run(forward_key, energy, base, start, (0, 1), steps)
        forward = ais.estimate(run.log_weights)
        if forward.ess < chains / 2 and steps != ladder[-1]:
            continue

        # The reverse run should start from exact samples. The nearest things are chains that began at the data or,
        # failing that, the forward chains resampled by weight.
        origin = typical if data is not None else _resample(pick_key, run)
        origin = _run(settle_key, energy, base, origin, (1, 1), max(steps // 10, 1)).state
        backward = ais.estimate(_run(reverse_key, energy, base, origin, (1, 0), steps).log_weights)
        value, reverse = float(log_z0) + forward.value, float(log_z0) - backward.value

        doubts = [f"only {forward.ess:.1f} of {chains} chains carry weight"] if forward.ess < chains / 5 else []
        if abs(value - reverse) > 4 * math.hypot(forward.stderr, backward.stderr) + 0.05:
            doubts.append(f"annealing in reverse gives {reverse:.2f}")
        if value < floor:
            doubts.append(f"a run from unfitted units found a mode that puts it above {floor:.2f}")
        if not doubts and (abs(value - reverse) < _CLOSE or steps == ladder[-1]):
            break
    else:
        warnings.warn(
            f"The AIS estimate of log Z, {value:.2f}, may be off by more than its standard error: "
            f"{' and '.join(doubts)}. Call mvh.log_partition with steps={4 * steps} and "
            f"{'with' if data is None else 'without'} data=, or train with PCD or ParallelTempering, whose models mix "
            "better.",
            FitWarning,
            stacklevel=3,
        )
    # The weights' own spread misses the rare heavy ones, which the gap between the two directions shows.
    return value, math.hypot(forward.stderr, (value - reverse) / 2), forward.ess, reverse


def _scout(key: Array, energy: Energy, chains: int) -> tuple[State, float]:
    """Anneal briefly from neutral units, which favour no mode. Returns the chains, and a floor for log Z.

    However poor, the estimate is unbiased for Z. So it exceeds log Z by b with probability at most exp(-b).
    """
    start_key, run_key = jax.random.split(key)
    base = neutral_base(energy.blocks)
    state, log_z0 = _start(start_key, energy, base, chains)
    check_couplings(energy, state)
    run = _run(run_key, energy, base, state, (0, 1), _PILOT_STEPS)
    check_couplings(energy, run.state)
    return run.state, float(log_z0) + ais.estimate(run.log_weights).value - _FLOOR_MARGIN


def _fitted_base(key: Array, energy: Energy, state: State, data: dict | None) -> tuple[Base, State]:
    """Independent units fitted to the data and to a short run of the model from it, and where that run ended."""
    row_key, warm_key, fit_key = jax.random.split(key, 3)
    base, chains = neutral_base(energy.blocks), len(next(iter(state.values())))
    if data is not None:
        rows = np.asarray(jax.random.randint(row_key, (chains,), 0, len(next(iter(data.values())))))
        state = state | {name: jnp.where(np.isnan(x[rows]), state[name], x[rows]) for name, x in data.items()}
        state = _run(warm_key, energy, base, state, (1, 1), _PILOT_STEPS // 10).state
    run = _run(fit_key, energy, base, state, (1, 1), _PILOT_STEPS // 2)

    moments = dict(run.moments)
    for name, x in (data or {}).items():  # The model's moments count as one row more, and so fill empty columns.
        (mean, variance), seen = map(np.asarray, moments[name]), np.sum(~np.isnan(x), 0) + 1
        mean = (np.nansum(x, 0, dtype=float) + mean) / seen
        variance = (np.nansum((x - mean) ** 2, 0) + variance) / seen
        moments[name] = ais.Moments(jnp.asarray(mean, x.dtype), jnp.asarray(variance, x.dtype))
    return _fit_base(energy.blocks, moments, chains), run.state


@functools.partial(jax.jit, static_argnums=3)
def _start(key: Array, energy: Energy, base: Base, chains: int) -> tuple[State, Array]:
    blocks = without_heuristics(bind(energy)).blocks
    totals = energy.totals if isinstance(energy, Given) else {}
    base = base | {name: blocks[name]._given(base[name], blocks[name]._anchor(x[...])) for name, x in totals.items()}
    return ais.draw_base(key, blocks, base, chains), ais.base_log_partition(blocks, base)


@functools.partial(jax.jit, static_argnums=0)
def _fit_base(blocks: Blocks, moments: dict[str, ais.Moments], count: int) -> Base:
    return ais.fit_base(blocks, moments, count)


@jax.jit
def _anneal(key: Array, energy: Energy, base: Base, state: State, ends: Array, steps: int) -> ais.Run:
    return ais.anneal(key, without_heuristics(bind(energy)), base, state, ends, steps)


def _run(key: Array, energy: Energy, base: Base, state: State, ends: tuple[int, int], steps: int) -> ais.Run:
    run = _anneal(key, energy, base, state, np.array(ends, float), steps)
    check_chains(run.state)
    return run


@jax.jit
def _resample(key: Array, run: ais.Run) -> State:
    rows = jax.random.categorical(key, run.log_weights, shape=run.log_weights.shape)
    return {name: x[rows] for name, x in run.state.items()}


_MAX_STATES = 2**25
_MAX_WORK = 2**35
"""Beyond this, a few minutes on a CPU, `method="auto"` prefers AIS."""
_MAX_ROW_WORK = 2**29
"""The same for an energy with inputs, where every row needs a sum of its own."""
_LADDER = (500, 2000, 8000)
"""The lengths of annealing to try, in turn."""


@dataclasses.dataclass(frozen=True)
class LogPartition:
    """log Z in nats, and how far to trust it. For a batch of inputs, each number is an array with one for each row."""

    value: Any
    stderr: Any
    """0 if exact."""
    method: str
    """Either "exact" or "ais"."""
    ess: Any = None
    """For AIS, the effective sample size of the chains' weights."""
    reverse: Any = None
    """For AIS, the estimate from annealing back from the model. It tends to err high, and `value` low."""


def log_partition(
    key: Array,
    energy: Energy,
    *,
    method: str = "auto",
    inputs: Mapping[str, ArrayLike] | None = None,
    totals: Mapping[str, ArrayLike] | None = None,
    data: Mapping[str, ArrayLike] | None = None,
    steps: int | None = None,
    chains: int = 100,
) -> LogPartition:
    """The log of the sum, over all states, of exp(-energy) times the base measures.

    Args:
        key: Used by AIS only.
        energy: NoisyReLU units in it count as TruncatedGaussian.
        method: "exact", "ais", or "auto" for exact wherever that is affordable.
        inputs: For an energy that has inputs, whose Z depends on them: name -> one example, or (rows, *shape).
        totals: For multinomial views, whose Z depends on them: name -> one total, or one for each row.
        data: View -> (rows, *shape), with NaN for gaps: typical examples. AIS starts from independent units fitted to
            them and runs in reverse from them, which is more accurate and a stricter check.
        steps: The length of the annealing. By default 500, 2,000 and 8,000 are tried until the estimate looks sound.
        chains: The number of independent annealing runs.

    Raises:
        DivergenceError: If the normaliser is found to be infinite.

    Warns:
        FitWarning: If few chains carry the weight, or the two directions disagree.
    """
    if method not in ("auto", "exact", "ais"):
        raise ValueError(f"method must be 'auto', 'exact' or 'ais'; got {method!r}.")
    ladder = _LADDER if steps is None else (positive_integer(steps, "steps"),)
    if positive_integer(chains, "chains") < 2:
        raise ValueError("chains must be at least 2, to give a standard error.")

    found = structure(energy)
    plan = None if method == "ais" else cheapest_plan(energy.blocks, found, found.names, _MAX_STATES)
    if method == "exact" and plan is None:
        raise ValueError(
            "This energy has no exact log Z: no set of blocks with at most 2^25 states leaves the rest in closed "
            "form. Use method='ais', or fewer hidden units."
        )
    conditional = inputs is not None or bool(totals or inputs_of(energy) or counted(energy))
    if method == "auto" and plan and plan.work > (_MAX_ROW_WORK if conditional else _MAX_WORK):
        plan = None

    with jax.default_matmul_precision("highest"):
        if not conditional and plan:
            return LogPartition(float(_finite(_log_sum(energy, plan), plan)), 0.0, "exact")
        if not conditional:
            value, stderr, *checks = annealed(key, energy, _examples(energy, data), ladder, chains)
            return LogPartition(value, stderr, "ais", *checks)

        rows, single = conditions(energy, inputs, totals)
        flat = np.hstack([x.reshape(len(x), -1) for x in rows.values()])
        _, first, copies = np.unique(flat, axis=0, return_index=True, return_inverse=True)
        if plan:
            values = exact_rows(energy, plan, {name: x[first] for name, x in rows.items()}, {})
            table = np.c_[_finite(values, plan), np.zeros(len(first))]
        else:
            table = np.empty((len(first), 4))
            for i, row in enumerate(first):
                example = {name: x[row] for name, x in rows.items()}
                given = Given(energy, example)
                typical = _examples(given, data and {n: x for n, x in data.items() if n not in inputs_of(energy)})
                table[i] = annealed(jax.random.fold_in(key, seed_of(example)), given, typical, ladder, chains)
    value, stderr, *checks = table[0].tolist() if single else table[copies.ravel()].T
    return LogPartition(value, stderr, "exact" if plan else "ais", *checks)


def _finite(values: ArrayLike, plan: SummationPlan) -> np.ndarray:
    found = np.asarray(values, float)
    if not np.isfinite(found).all():
        raise DivergenceError(
            f"The energy has no finite normaliser: summing over {[*plan.listed, *plan.independent, *plan.gaussian]} "
            f"gave {found[~np.isfinite(found)][0]}. Check that its parameters are finite and its precisions positive, "
            "and bound the couplings between Gaussian blocks."
        )
    return found


@functools.partial(jax.jit, static_argnums=1)
def _log_sum(energy: Energy, plan: SummationPlan) -> Array:
    return log_sum(bind(energy), plan, {}, {})


def _examples(energy: Energy, data: Mapping[str, ArrayLike] | None) -> dict[str, np.ndarray] | None:
    if data is None:
        return None
    examples = visible_rows(energy, data, "data")
    if not len(next(iter(examples.values()))):
        raise ValueError("data has no rows. Leave it out, or pass some typical examples.")
    return examples


def log_likelihood_given_totals(key: Array, energy: Energy, data: Rows, fill: Rows) -> np.ndarray:
    """Each row's, for tables whose gaps are NaN. A view that is wholly missing counts as a short one."""
    observed = {name: ~gaps_of(family, data[name]) for name, family in energy.visible.items()}
    values = {name: np.where(np.isnan(x), fill[name], x) for name, x in data.items()}
    totals = {}
    for name, family in counted(energy).items():
        seen, x = observed[name].reshape(-1, family.size), values[name].reshape(-1, family.size).astype(float)
        if np.any(seen.any(axis=1) != seen.all(axis=1)):
            raise ValueError(
                f"The likelihood of the multinomial view {name!r} is given each row's total, which a gap in some of its"
                " columns leaves unknown. Fill those gaps, or make the whole view NaN in such rows."
            )
        total = x.sum(axis=1)
        # Z is a sum over whole counts, so fractional ones are scaled to the nearest whole total.
        totals[name] = np.round(np.where(seen[:, 0], total, np.minimum(total, SHORT)))
        values[name] = (x * (totals[name] / np.where(total > 0, total, 1))[:, None]).reshape(-1, *family.shape)
    inputs = {name: values[name] for name in inputs_of(energy)} or None
    return log_evidence(key, energy, values, observed) - log_partition(key, energy, inputs=inputs, totals=totals).value
