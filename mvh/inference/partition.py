"""The log normaliser, log Z: exact where the structure allows, and otherwise by annealed importance sampling (AIS).

An AIS estimate is checked against its effective sample size, against annealing in reverse and against a stochastic
lower bound, and the annealing is lengthened until it passes.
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

from mvh._encoded import n_rows
from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.binding import Given, bind
from mvh.energies.family_parameters import with_learned
from mvh.errors import DivergenceError, FitWarning
from mvh.families.base import positive_integer
from mvh.inference import ais
from mvh.inference.evidence import Rows, checked_rows, exact_log_sums, log_evidence, row_seed
from mvh.inference.fixed_totals import MAX_MISSING_TOTAL, multinomial_views, normaliser_conditions, rescaled
from mvh.inference.kernels import assert_batch_shapes
from mvh.inference.normalisability import check_chains, check_couplings
from mvh.inference.plan import graph_of
from mvh.inference.rows import missing_units
from mvh.inference.summation import SummationPlan, best_plan, log_sum
from mvh.inference.tempering import Base, neutral_base, without_noisy_relu

_MAX_STATES = 2**25
"""The most joint states that an exact sum may enumerate."""
_MAX_WORK = 2**35
"""Beyond this many operations, a few minutes on a CPU, `method="auto"` prefers AIS."""
_MAX_ROW_WORK = 2**29
"""The same limit when Z depends on inputs or totals, so that every row needs a sum of its own."""

_ANNEALING_LENGTHS = (500, 2000, 8000)
"""The numbers of sweeps to try, in turn."""
_TOLERANCE = 0.1
"""While the forward and reverse estimates differ by more nats than this, a longer annealing is tried."""
_PILOT_STEPS = 200
_LOWER_BOUND_MARGIN = 5.0
"""Nats taken off the pilot estimate, which makes it a lower bound with probability at least 1 - exp(-5)."""


@dataclasses.dataclass(frozen=True)
class LogPartition:
    """log Z in nats, with its diagnostics. For a batch of inputs or totals, each number has the shape (rows,)."""

    value: Any
    stderr: Any
    """The standard error, which is 0 for an exact value."""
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
        key: A JAX random key, used by AIS only.
        energy: The model. Its NoisyReLU units count as TruncatedGaussian.
        method: "exact", "ais", or "auto" for exact wherever that is affordable.
        inputs: For an energy that has inputs, whose Z depends on them: name -> one example, or `(rows, *shape)`.
        totals: For multinomial views, whose Z depends on them: name -> one total, or one for each row.
        data: Typical examples: view -> `(rows, *shape)`, with NaN for missing values. AIS starts from independent units
            fitted to them and runs in reverse from them, which is more accurate and a stricter check.
        steps: The number of annealing sweeps. By default 500, 2,000 and 8,000 are tried until the checks pass.
        chains: The number of independent annealing runs.

    Returns:
        The value, its standard error and the method used. The numbers are floats, or arrays of shape `(rows,)` for a
        batch of inputs or totals.

    Raises:
        DivergenceError: If the normaliser is found to be infinite.

    Warns:
        FitWarning: If few chains carry the weight, or the two directions disagree.

    Examples:
        With all its parameters at zero, an RBM of 9 binary units has Z = 2^9.

        >>> import jax, math, mvh
        >>> from flax import nnx
        >>> energy = mvh.zoo.RBM.Energy({"x": mvh.Bernoulli(6)}, rngs=nnx.Rngs(0), n_hidden=3)
        >>> log_z = mvh.log_partition(jax.random.key(0), jax.tree.map(lambda p: 0 * p, energy))
        >>> log_z.method, round(math.exp(log_z.value))
        ('exact', 512)
    """
    if method not in ("auto", "exact", "ais"):
        raise ValueError(f"method must be 'auto', 'exact' or 'ais'; got {method!r}.")
    lengths = _ANNEALING_LENGTHS if steps is None else (positive_integer(steps, "steps"),)
    if positive_integer(chains, "chains") < 2:
        raise ValueError("chains must be at least 2, to give a standard error.")

    plan = None if method == "ais" else best_plan(graph_of(energy), tuple(energy.blocks), _MAX_STATES, masked=False)
    if method == "exact" and plan is None:
        raise ValueError(
            "This energy has no exact log Z: no set of blocks with at most 2^25 states leaves the rest in closed "
            "form. Use method='ais', or fewer hidden units."
        )
    conditional = inputs is not None or bool(totals or inputs_of(energy) or multinomial_views(energy))
    if method == "auto" and plan and plan.work > (_MAX_ROW_WORK if conditional else _MAX_WORK):
        plan = None

    with jax.default_matmul_precision("highest"):
        if not conditional and plan:
            return LogPartition(float(_require_finite(_exact_log_partition(energy, plan), plan)), 0.0, "exact")
        if not conditional:
            return _ais_log_partition(key, energy, _checked_examples(energy, data), lengths, chains)

        # Z is computed once for each distinct row of inputs and totals.
        rows, single = normaliser_conditions(energy, inputs, totals)
        assert_batch_shapes(inputs_of(energy), rows)
        flat = np.hstack([x.reshape(len(x), -1) for x in rows.values()])
        _, distinct, inverse = np.unique(flat, axis=0, return_index=True, return_inverse=True)
        if plan:
            values = exact_log_sums(energy, plan, {name: x[distinct] for name, x in rows.items()}, {})
            table = np.c_[_require_finite(values, plan), np.zeros(len(distinct))]
        else:
            table = np.empty((len(distinct), 4))
            views = data and {name: x for name, x in data.items() if name not in inputs_of(energy)}
            for i, row in enumerate(distinct):
                example = {name: x[row] for name, x in rows.items()}
                conditioned = Given(energy, example)
                row_key = jax.random.fold_in(key, row_seed(example))
                found = _ais_log_partition(row_key, conditioned, _checked_examples(conditioned, views), lengths, chains)
                table[i] = found.value, found.stderr, found.ess, found.reverse
    value, stderr, *diagnostics = table[0].tolist() if single else table[inverse.ravel()].T
    return LogPartition(value, stderr, "exact" if plan else "ais", *diagnostics)


def log_likelihood_given_totals(key: Array, energy: Energy, data: Rows, fill: Rows) -> np.ndarray:
    """The log-likelihood of each row under a model with multinomial views, conditional on the row's totals.

    Args:
        key: A random key, used where a sum needs AIS.
        energy: The model.
        data: Name -> (rows, *shape) for every view and input, with NaN for missing values. In each row, a multinomial
            view must be complete or wholly missing. A missing one is summed out at a small total.
        fill: Name -> values to stand in for the missing ones, such as column means.

    Returns:
        (rows,), in nats.
    """
    observed = {name: ~missing_units(family, data[name]) for name, family in energy.visible.items()}
    values = {name: np.where(np.isnan(x), fill[name], x) for name, x in data.items()}
    totals = {}
    for name, family in multinomial_views(energy).items():
        seen = observed[name].reshape(-1, family.size)
        if np.any(seen.any(axis=1) != seen.all(axis=1)):
            raise ValueError(
                f"The likelihood of the multinomial view {name!r} is given each row's total, which a gap in some of its"
                " columns leaves unknown. Fill those gaps, or make the whole view NaN in such rows."
            )
        counts = values[name].reshape(-1, family.size).astype(float)
        total = counts.sum(axis=1)
        # Z is a sum over integer counts, so fractional ones are scaled to the nearest integer total.
        totals[name] = np.round(np.where(seen[:, 0], total, np.minimum(total, MAX_MISSING_TOTAL)))
        values[name] = (counts * (totals[name] / np.where(total > 0, total, 1))[:, None]).reshape(-1, *family.shape)
    inputs = {name: values[name] for name in inputs_of(energy)} or None
    return log_evidence(key, energy, values, observed) - log_partition(key, energy, inputs=inputs, totals=totals).value


def _checked_examples(energy: Energy, data: Mapping[str, ArrayLike] | None) -> Rows | None:
    """The `data` argument of `log_partition` as float arrays."""
    if data is None:
        return None
    examples = checked_rows(energy, data, "data")
    if not n_rows(examples):
        raise ValueError("data has no rows. Leave it out, or pass some typical examples.")
    assert_batch_shapes(energy.visible, examples)
    return examples


@functools.partial(jax.jit, static_argnums=1)
def _exact_log_partition(energy: Energy, plan: SummationPlan) -> Array:
    return log_sum(bind(energy), plan, {}, {})


def _require_finite(log_sums: ArrayLike, plan: SummationPlan) -> np.ndarray:
    """The results of exact sums as a NumPy array, or a DivergenceError if any is not finite."""
    values = np.asarray(log_sums, float)
    if not np.isfinite(values).all():
        names = [*plan.enumerated, *plan.independent, *plan.gaussian]
        raise DivergenceError(
            f"The energy has no finite normaliser: summing over {names} "
            f"gave {values[~np.isfinite(values)][0]}. Check that its parameters are finite and its precisions "
            "positive, and bound the couplings between Gaussian blocks."
        )
    return values


def _ais_log_partition(
    key: Array, energy: Energy, data: Rows | None, lengths: tuple[int, ...], chains: int
) -> LogPartition:
    """Anneal forwards and in reverse for each number of sweeps in turn, until the estimate passes its checks.

    The energy must have no inputs. If even the longest annealing fails a check, its result comes with a warning.
    """
    pilot_key, fit_key, key = jax.random.split(key, 3)
    typical, lower_bound = _pilot_run(pilot_key, energy, chains)
    if data is not None:
        # Multinomial rows of any total show the proportions, once they are scaled to the total that Z is given.
        data = dict(data)
        for name, family in multinomial_views(energy).items():
            data[name] = np.asarray(rescaled(family, jnp.asarray(data[name]), typical[name][0].sum()))
    base, typical = _base_from_short_run(fit_key, energy, typical, data)

    for steps in lengths:
        is_last = steps == lengths[-1]
        keys = jax.random.split(jax.random.fold_in(key, steps), 5)
        start_key, forward_key, resample_key, burn_in_key, reverse_key = keys
        start, base_log_z = _draw_base(start_key, energy, base, chains)
        run = _checked_anneal(forward_key, energy, base, start, (0, 1), steps)
        forward = ais.estimate(run.log_weights)
        if forward.ess < chains / 2 and not is_last:
            continue

        # The reverse run should start from exact samples. The nearest things are chains that began at the data or,
        # failing that, the forward chains resampled by weight.
        samples = typical if data is not None else _resample(resample_key, run)
        samples = _checked_anneal(burn_in_key, energy, base, samples, (1, 1), max(steps // 10, 1)).state
        backward = ais.estimate(_checked_anneal(reverse_key, energy, base, samples, (1, 0), steps).log_weights)
        value = float(base_log_z) + forward.value
        reverse = float(base_log_z) - backward.value

        problems = []
        if forward.ess < chains / 5:
            problems.append(f"only {forward.ess:.1f} of {chains} chains carry weight")
        if abs(value - reverse) > 4 * math.hypot(forward.stderr, backward.stderr) + 0.05:
            problems.append(f"annealing in reverse gives {reverse:.2f}")
        if value < lower_bound:
            problems.append(f"a run from unfitted units found a mode that puts it above {lower_bound:.2f}")
        if not problems and (abs(value - reverse) < _TOLERANCE or is_last):
            break
    else:
        warnings.warn(
            f"The AIS estimate of log Z, {value:.2f}, may be off by more than its standard error: "
            f"{' and '.join(problems)}. Call mvh.log_partition with steps={4 * steps} and "
            f"{'with' if data is None else 'without'} data=, or train with PCD or ParallelTempering, whose models mix "
            "better.",
            FitWarning,
            stacklevel=3,
        )
    # The weights' sample variance misses rare heavy weights, which show in the difference between the two directions.
    stderr = math.hypot(forward.stderr, (value - reverse) / 2)
    return LogPartition(value, stderr, "ais", forward.ess, reverse)


def _pilot_run(key: Array, energy: Energy, chains: int) -> tuple[State, float]:
    """Anneal briefly from the neutral base, which favours no mode. Returns the chains, and a lower bound on log Z.

    However poor, the estimate is unbiased for Z. By Markov's inequality it therefore exceeds log Z by b with
    probability at most exp(-b).
    """
    start_key, run_key = jax.random.split(key)
    base = neutral_base(energy.blocks)
    state, base_log_z = _draw_base(start_key, energy, base, chains)
    check_couplings(energy, state)
    run = _checked_anneal(run_key, energy, base, state, (0, 1), _PILOT_STEPS)
    check_couplings(energy, run.state)
    return run.state, float(base_log_z) + ais.estimate(run.log_weights).value - _LOWER_BOUND_MARGIN


def _base_from_short_run(key: Array, energy: Energy, state: State, data: Rows | None) -> tuple[Base, State]:
    """A base fitted to the data and to a short Gibbs run that starts from it, and the final state of that run."""
    row_key, burn_in_key, fit_key = jax.random.split(key, 3)
    base = neutral_base(energy.blocks)
    chains = n_rows(state)
    if data is not None:
        rows = np.asarray(jax.random.randint(row_key, (chains,), 0, n_rows(data)))
        state = state | {name: jnp.where(np.isnan(x[rows]), state[name], x[rows]) for name, x in data.items()}
        state = _checked_anneal(burn_in_key, energy, base, state, (1, 1), _PILOT_STEPS // 10).state
    run = _checked_anneal(fit_key, energy, base, state, (1, 1), _PILOT_STEPS // 2)

    moments = dict(run.moments)
    for name, x in (data or {}).items():
        # The model's moments count as one more row, so they stand in for columns that are never observed.
        mean, variance = map(np.asarray, moments[name])
        count = np.sum(~np.isnan(x), 0) + 1
        mean = (np.nansum(x, 0, dtype=float) + mean) / count
        variance = (np.nansum((x - mean) ** 2, 0) + variance) / count
        moments[name] = ais.Moments(jnp.asarray(mean, x.dtype), jnp.asarray(variance, x.dtype))
    return _fit_base(energy, moments, chains), run.state


def _checked_anneal(
    key: Array, energy: Energy, base: Base, state: State, ends: tuple[int, int], steps: int
) -> ais.AnnealingRun:
    """`ais.anneal`, compiled. Raises DivergenceError if a chain diverges."""
    run = _anneal(key, energy, base, state, np.array(ends, float), steps)
    check_chains(run.state)
    return run


@jax.jit
def _anneal(key: Array, energy: Energy, base: Base, state: State, ends: Array, steps: int) -> ais.AnnealingRun:
    return ais.anneal(key, without_noisy_relu(bind(energy)), base, state, ends, steps)


@functools.partial(jax.jit, static_argnums=3)
def _draw_base(key: Array, energy: Energy, base: Base, chains: int) -> tuple[State, Array]:
    """Draws from the base and its log Z, both at the totals that the energy is conditioned on."""
    blocks = without_noisy_relu(bind(energy)).blocks
    totals = energy.totals if isinstance(energy, Given) else {}
    base = base | {
        name: blocks[name]._condition_on(base[name], blocks[name]._reference_state(x[...]))
        for name, x in totals.items()
    }
    return ais.draw_base(key, blocks, base, chains), ais.base_log_partition(blocks, base)


@jax.jit
def _fit_base(energy: Energy, moments: dict[str, ais.Moments], count: int) -> Base:
    return ais.fit_base(with_learned(energy, energy.blocks), moments, count)


@jax.jit
def _resample(key: Array, run: ais.AnnealingRun) -> State:
    """The chains' final states, drawn with replacement in proportion to their weights."""
    rows = jax.random.categorical(key, run.log_weights, shape=run.log_weights.shape)
    return {name: x[rows] for name, x in run.state.items()}
