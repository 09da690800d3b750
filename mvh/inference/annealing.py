"""log Z by annealed importance sampling, with checks on how far to trust it."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.energies.base import Blocks, Energy, State
from mvh.energies.given import Given
from mvh.energies.staging import stage
from mvh.energies.totals import counted
from mvh.errors import FitWarning
from mvh.inference import ais
from mvh.inference.depths import rescaled
from mvh.inference.improper import check_chains, check_couplings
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
    blocks = without_heuristics(stage(energy)).blocks
    totals = energy.totals if isinstance(energy, Given) else {}
    base = base | {name: blocks[name]._given(base[name], blocks[name]._anchor(x[...])) for name, x in totals.items()}
    return ais.draw_base(key, blocks, base, chains), ais.base_log_partition(blocks, base)


@functools.partial(jax.jit, static_argnums=0)
def _fit_base(blocks: Blocks, moments: dict[str, ais.Moments], count: int) -> Base:
    return ais.fit_base(blocks, moments, count)


@jax.jit
def _anneal(key: Array, energy: Energy, base: Base, state: State, ends: Array, steps: int) -> ais.Run:
    return ais.anneal(key, without_heuristics(stage(energy)), base, state, ends, steps)


def _run(key: Array, energy: Energy, base: Base, state: State, ends: tuple[int, int], steps: int) -> ais.Run:
    run = _anneal(key, energy, base, state, np.array(ends, float), steps)
    check_chains(run.state)
    return run


@jax.jit
def _resample(key: Array, run: ais.Run) -> State:
    rows = jax.random.categorical(key, run.log_weights, shape=run.log_weights.shape)
    return {name: x[rows] for name, x in run.state.items()}
