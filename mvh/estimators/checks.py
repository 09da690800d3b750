"""What a model tells its caller during a fit or a query: progress, warnings about its results, and refusals.

In order: the progress bar and `warn`; diagnostics of a fitted model, each of which suggests a remedy; the rules for
the input views of a conditional model; and the agreement that a fit across several processes needs.
"""

import contextlib
import hashlib
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from sklearn.utils.extmath import randomized_svd
from tqdm import tqdm

from mvh._encoded import Data
from mvh.data.containers import Name, Table
from mvh.errors import FitWarning
from mvh.estimators.registry import GENERAL_MODELS
from mvh.estimators.settings import describe_settings
from mvh.families import Family
from mvh.schema.limits import UnsuitableDataError
from mvh.schema.schema import Schema
from mvh.training import multihost
from mvh.training.sharding import chosen_devices, portable, spans_processes

CHAINS_TO_CHECK = 128
"""`check_mixing` needs about this many chains, over all rows, to tell autocorrelation from noise."""

NEGLIGIBLE_R_SQUARED = 0.005
"""An R squared up to this counts as no better than predicting the mean."""

HARMFUL_EXCESS_LOSS = 0.05
"""A view's predictions are clearly worse than its marginal distribution if their excess loss is above this.

It is in nats for binary and categorical columns, and otherwise a share of the training mean's squared error.
"""

_LARGE_GAP = 0.3
"""Predictions that are this many standard deviations from the model's own conditional means deserve a warning."""

_LONG_WORK_SECONDS = 2.0
_ROWS_TO_COMPARE = 64
_COLUMNS_TO_COMPARE = 256


def progress_bar(total: int | None, description: str, progress: bool | None) -> tqdm:
    """Make a progress bar on standard error.

    Args:
        total: The number of steps, or None if it isn't known.
        description: The label of the bar.
        progress: True to show it, False to hide it, or None to show it only on a terminal, once the work proves long.

    Returns:
        The bar, to be used as a context manager.
    """
    if progress is None:
        return tqdm(total=total, desc=description, disable=None, delay=_LONG_WORK_SECONDS, leave=False)
    return tqdm(total=total, desc=description, disable=not progress)


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the first caller outside mvh and scikit-learn, however deep the check ran."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("mvh", "sklearn"):
        frame = frame.f_back
        level += 1
    warnings.warn(message, FitWarning, stacklevel=level)


# Diagnostics of a fitted model.


def check_r_squared(score: float, rows: str = "held-out") -> None:
    """Warn if the model predicts no better than the training mean.

    Args:
        score: Its R squared on some rows. NaN means that they hold nothing to predict, and gives no warning.
        rows: What the warning calls those rows.
    """
    if score <= NEGLIGIBLE_R_SQUARED:
        warn(
            f"On {rows} rows the model predicts no better than the mean (score {score:.3f}). Check that the views'"
            " rows are paired correctly, and use mvh.compare to see whether any baseline does better. If one does, try"
            " the default trainer, epochs and sizes."
        )


def check_views(excess_losses: Mapping[Name, np.ndarray], rows: str = "held-out") -> None:
    """Warn of each view that has a block whose mean excess loss is large, and over three standard errors from zero.

    Args:
        excess_losses: The result of `scoring.excess_losses` on some rows: `(blocks, rows)` for each view.
        rows: What the warning calls those rows.
    """
    for view, losses in excess_losses.items():
        excess = losses.mean(axis=1)
        standard_error = losses.std(axis=1) / np.sqrt(losses.shape[1])
        if np.any((excess > HARMFUL_EXCESS_LOSS) & (excess > 3 * standard_error)):
            warn_of_view(view, rows)


def warn_of_view(view: Name, rows: str = "held-out") -> None:
    """Warn that the model predicts a view worse than the view's marginal distribution does."""
    warn(
        f"On {rows} rows, view {view!r} is predicted worse than its mean or its class shares would predict it, so"
        " don't rely on the model for this view. Try the default model, trainer and sizes, or make it the target."
    )


def check_collapse(features: Data) -> None:
    """Warn of each hidden block in which most units take the same value for every row.

    Args:
        features: Each hidden block's posterior means on some training rows, of shape `(rows, *family.shape)`.
    """
    for name, x in features.items():
        constant = np.ptp(x.reshape(len(x), -1), axis=0) < 1e-3
        if constant.mean() > 0.5:
            warn(
                f"{constant.sum()} of the {len(constant)} hidden units in {name!r} have collapsed: they take the same"
                " value for every row. Use fewer of them, or a smaller learning rate."
            )


def check_convergence(change: np.ndarray, sweeps: int) -> None:
    """Warn if mean-field inference has not converged in more than 5% of the rows.

    Args:
        change: How far each row's means moved in the last sweep, of shape `(rows,)`.
        sweeps: The number of sweeps that were run.
    """
    unconverged = change > 0.01
    if unconverged.mean() > 0.05:
        warn(
            f"Inference has not converged in {unconverged.sum()} of {len(unconverged)} rows after {sweeps} sweeps."
            f" Raise them with model.set_params(sweeps={4 * sweeps}), which needs no new fit."
        )


def report_disagreement(view: Name, gap: float, chosen: str) -> str:
    """Give the note on a model whose mean field is off its conditional means, and warn if that is large and in use.

    Args:
        view: The view on which mean field and Gibbs sampling differ most.
        gap: Their root-mean-square difference there, in standard deviations of the data.
        chosen: The method that the model will use.
    """
    found = f"Mean field and Gibbs sampling disagree about view {view!r} by {gap:.2f} standard deviations"
    if chosen == "gibbs":
        return (
            f"{found}, and sampling predicts better, so the model uses it. For faster and rougher answers, use"
            " model.set_params(inference='mean_field')."
        )
    note = (
        f"{found}. Mean field predicts no worse, so the model uses it, but its predictions are then not the conditional"
        " means of the distribution that sample and score_samples describe. For those, use"
        " model.set_params(inference='gibbs'), which needs no new fit."
    )
    if gap > _LARGE_GAP:
        warn(note)
    return note


def check_mixing(halfway: Data, final: Data, sweeps: int, means: Mapping[str, np.ndarray] | None = None) -> None:
    """Warn, at most once, if Markov chains don't mix.

    Chains that mix slowly have correlated states half a run apart. Chains that are all stuck in the same mode show no
    such correlation, but their mean is far from that of the training data.

    Args:
        halfway: Each block's state halfway through the run, of shape `(chains, rows, *family.shape)`.
        final: Each block's state at the end of the run, of the same shape.
        sweeps: The length of the run.
        means: Each block's training mean if the draws are unconditional, and otherwise None.
    """
    for name, x in final.items():
        correlation = _autocorrelation(halfway[name], x)
        if correlation > 0.4:
            symptom = f"draws of {name!r} half a run apart have correlation {correlation:.2f}"
        elif means is not None and np.sum((x.mean(axis=0) - means[name]) ** 2) > 0.5 * x.var(axis=0).sum() + 1e-3:
            symptom = f"draws of {name!r} stay far from the training data's mean"
        else:
            continue
        warn(
            f"The chains don't mix: {symptom}, so what is sampled depends on where they began. Run longer with"
            f" model.set_params(sweeps={8 * sweeps}), or fit with trainer=mvh.ParallelTempering()."
        )
        return


def _autocorrelation(before: np.ndarray, after: np.ndarray) -> float:
    """Correlate two states of the chains along the first principal axis of `before`, where a slow mode shows first."""
    before, after = ((x - x.mean(axis=0, dtype=float)).reshape(len(x) * x.shape[1], -1) for x in (before, after))
    if not (np.isfinite(before).all() and before.any()):
        return 0.0
    axis = randomized_svd(before, 1, random_state=0)[2][0]
    a = before @ axis
    b = after @ axis
    # The covariance must exceed three standard errors: a rare value that one chain happens to draw twice doesn't.
    significant = a @ b > 3 * np.linalg.norm(a * b)
    return float(a @ b / np.sqrt((a @ a) * (b @ b))) if significant else 0.0


# Input views, which a model conditions on. A missing value in one takes the training mean; a missing view is an error.


def views_of_blocks(schema: Schema, inputs: Collection[str]) -> tuple[Name, ...]:
    """Return the names of the views that these blocks make up."""
    return tuple(view for view, blocks in schema.groups.items() if blocks[0] in inputs)


def check_input_split(title: str, schema: Schema, inputs: Mapping[str, Family], visible: Mapping[str, Family]) -> None:
    """Raise ValueError unless an energy takes each view wholly as an input or wholly as visible units.

    At least one view must be visible, and so must the target.

    Args:
        title: The energy's name, for the message.
        schema: The schema of the training views.
        inputs: The energy's input blocks.
        visible: The energy's visible blocks.
    """
    if {**inputs, **visible} != schema.blocks or not visible:
        raise ValueError(
            f"{title} must set self.visible to the views that it is given, less any that it puts in self.inputs, and "
            f"keep at least one: {schema.blocks}."
        )
    for view, blocks in schema.groups.items():
        if len({block in inputs for block in blocks}) > 1:
            raise ValueError(
                f"The view {view!r} mixes kinds of column, so it is the blocks {list(blocks)}. {title} must put all of "
                "them in self.inputs, or none."
            )
    if schema.target in views_of_blocks(schema, inputs):
        raise ValueError(
            f"The target {schema.target!r} is an input of {title}, and so can't be predicted. Use another."
        )


def require_inputs(title: str, inputs: Collection[Name], given: Collection[Name]) -> None:
    """Raise UnsuitableDataError unless every input view of the model called `title` is among those `given`."""
    for view in inputs:
        if view not in given:
            raise UnsuitableDataError(
                f"This {title} is conditional on the view {view!r}, which is missing. Pass it in X or, to sample, in"
                " given=."
            )


def check_missing_inputs(schema: Schema, inputs: Collection[Name], data: Data) -> None:
    """Warn of missing values in these input views. Columns that aren't modelled, such as constant ones, don't count."""
    for name in inputs:
        view = schema.views[name]
        for block, positions in view.positions.items():
            missing = np.isnan(data[block]).reshape(len(data[block]), len(positions), -1)
            if missing[:, view.modelled[positions]].any():
                warn(
                    f"The input {name!r} has gaps. An input is never inferred, so they take its training mean. To do"
                    f" better, fill them first, for instance with {GENERAL_MODELS[0]}'s impute."
                )
                break


# A fit across several processes. Each gives its own rows, and all must give the same settings and columns.


@contextlib.contextmanager
def fitting_together(model: Any) -> Iterator[None]:
    """Enclose a fit. If the model's `devices` span several processes, join those and compare their settings."""
    requested = getattr(model, "devices", None)
    if requested is None and "devices" in vars(model) and jax.distributed.is_initialized() and jax.process_count() > 1:
        warn(
            f"This is one of {jax.process_count()} processes, and it fits a model of its own rows alone. For one model"
            " of all the rows pass devices='all'; or, if this is meant, devices=jax.local_devices()."
        )
    devices = chosen_devices(requested)
    with multihost.context(spans_processes(devices)):
        if not multihost.is_single_process():
            environment = {
                "JAX's version": jax.__version__,
                "jax_enable_x64": jax.config.read("jax_enable_x64"),
                "devices": portable(devices),
                "checkpoint": str(model.checkpoint),
            }
            multihost.agree(describe_settings(model) | environment, "Give all the same settings and software.")
        yield


def check_alike(tables: Mapping[Name, Table]) -> None:
    """Raise an error if the processes were given different views or columns, and warn if they got the same rows."""
    if multihost.is_single_process():
        return
    multihost.agree(
        {"their views": list(tables)}, "Give all the same views in the same order, with NaN for a missing one."
    )
    for name, table in tables.items():
        remedy = "Give all the same columns in the same order, with NaN for a missing one."
        multihost.agree({f"the shape of a row of view {name!r}": table.shape}, remedy)
        columns = [] if table.columns is None else map(repr, map(table.column, range(table.width)))
        multihost.agree({f"column {i} of view {name!r}": column for i, column in enumerate(columns)}, remedy)
        multihost.agree(_type_facts(table), "A family is inferred from it. Convert the view to the same types in all.")
    digests = [digest for digest in multihost.gather(_row_digest(tables), "a comparison of rows") if digest]
    if len(set(digests)) < len(digests):
        warn(
            "Some processes seem to have been given the same rows, which then count several times, and flatter the"
            " held-out score. Give each only its own."
        )


def _type_facts(table: Table) -> dict[str, Any]:
    """Describe what the choice of families reads from a table's dtypes, as opposed to its values."""
    kinds = np.array([dtype.kind for dtype in table.dtypes])
    boolean = [table.column(i) for i in np.flatnonzero(kinds == "b")]
    numeric = table.columns is not None or table.width == 1 or kinds[0] in "biuf"
    return {f"the boolean columns of view {table.name!r}": boolean, f"whether view {table.name!r} is numeric": numeric}


def _row_digest(tables: Mapping[Name, Table]) -> str:
    """Hash the number of rows and a grid of cells. It is empty if the rows are too few for a match to mean anything."""
    n = max(map(len, tables.values()))
    if n < 8:
        return ""
    rows = np.linspace(0, n - 1, _ROWS_TO_COMPARE).astype(int)
    cells = []
    for table in tables.values():
        stride = -(-table.width // _COLUMNS_TO_COMPARE)
        cells.append(table.take(rows).labels(np.arange(0, table.width, stride)).tolist())
    return hashlib.sha256(repr((n, cells)).encode()).hexdigest()
