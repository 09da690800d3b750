"""The log normaliser: exact where the structure allows, and otherwise by annealed importance sampling."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Energy, inputs_of
from mvh.energies.given import Given
from mvh.energies.staging import stage
from mvh.energies.structure import structure
from mvh.energies.totals import conditions, counted
from mvh.errors import DivergenceError
from mvh.families.base import positive_integer
from mvh.inference.annealing import annealed
from mvh.inference.evidence import exact_rows, log_evidence, seed_of, visible_rows
from mvh.inference.exact import Plan, cheapest_plan, log_sum

__all__ = ["LogPartition", "log_evidence", "log_partition"]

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


def _finite(values: ArrayLike, plan: Plan) -> np.ndarray:
    found = np.asarray(values, float)
    if not np.isfinite(found).all():
        raise DivergenceError(
            f"The energy has no finite normaliser: summing over {[*plan.listed, *plan.independent, *plan.gaussian]} "
            f"gave {found[~np.isfinite(found)][0]}. Check that its parameters are finite and its precisions positive, "
            "and bound the couplings between Gaussian blocks."
        )
    return found


@functools.partial(jax.jit, static_argnums=1)
def _log_sum(energy: Energy, plan: Plan) -> Array:
    return log_sum(stage(energy), plan, {}, {})


def _examples(energy: Energy, data: Mapping[str, ArrayLike] | None) -> dict[str, np.ndarray] | None:
    if data is None:
        return None
    examples = visible_rows(energy, data, "data")
    if not len(next(iter(examples.values()))):
        raise ValueError("data has no rows. Leave it out, or pass some typical examples.")
    return examples
