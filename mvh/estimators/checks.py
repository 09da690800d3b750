"""The progress bar.

Warnings about a result that came back but should not be trusted. Each gives a remedy.

Views that a model conditions on. A gap in one takes the training mean; leaving one out is an error.
"""

import inspect
import warnings
from collections.abc import Collection, Mapping

import numpy as np
from sklearn.utils.extmath import randomized_svd
from tqdm import tqdm

from mvh._encoded import Data
from mvh.data.containers import Name
from mvh.errors import FitWarning
from mvh.families import Family
from mvh.schema.limits import UnsuitableDataError
from mvh.schema.schema import Schema

_LONG_WORK_SECONDS = 2.0


def bar(total: int | None, description: str, progress: bool | None) -> tqdm:
    """A bar on standard error, to use as a context manager.

    `progress` is True for always, False for never, and None for only once the work has proved long, on a terminal.
    """
    if progress is None:
        return tqdm(total=total, desc=description, disable=None, delay=_LONG_WORK_SECONDS, leave=False)
    return tqdm(total=total, desc=description, disable=not progress)


CHAINS_TO_CHECK = 128
"""`check_mixing` needs about this many chains, over all rows, to tell memory from chance."""
NO_SKILL = 0.005
"""A score up to this is no better than the mean's."""
RUINED = 0.05
"""By this share of the mean's error, or this many nats, a view's predictions are clearly worse than its marginal."""


def check_views(excess_losses: Mapping[Name, np.ndarray], rows: str = "held-out") -> None:
    """Given `scoring.excess_losses` on some rows. An excess must stand out from chance by three standard errors."""
    for view, losses in excess_losses.items():
        excess, error = losses.mean(axis=1), losses.std(axis=1) / np.sqrt(losses.shape[1])
        if np.any((excess > RUINED) & (excess > 3 * error)):
            warn_of_view(view, rows)


def warn_of_view(view: Name, rows: str = "held-out") -> None:
    """Say that a view is predicted worse than by its marginal."""
    warn(
        f"On {rows} rows, view {view!r} is predicted worse than its mean or its class shares would predict it, so"
        " don't rely on the model for this view. Try the default model, trainer and sizes, or make it the target."
    )


def check_skill(score: float, rows: str = "held-out") -> None:
    """Given `score` on some rows, which is NaN if they hold nothing to predict."""
    if score <= NO_SKILL:
        warn(
            f"On {rows} rows the model predicts no better than the mean (score {score:.3f}). Check that the views'"
            " rows are paired correctly, and use mvh.compare to see whether any baseline does better. If one does, try"
            " the default trainer, epochs and sizes."
        )


def check_collapse(features: Data) -> None:
    """Given each hidden block's posterior means over some training rows."""
    for name, x in features.items():
        still = np.ptp(x.reshape(len(x), -1), axis=0) < 1e-3
        if still.mean() > 0.5:
            warn(
                f"{still.sum()} of the {len(still)} hidden units in {name!r} have collapsed: they take the same value"
                " for every row. Use fewer of them, or a smaller learning rate."
            )


def check_convergence(change: np.ndarray, sweeps: int) -> None:
    """Given how far each row's mean field moved in its last sweep."""
    if (moving := change > 0.01).mean() > 0.05:
        warn(
            f"Inference has not converged in {moving.sum()} of {len(moving)} rows after {sweeps} sweeps. Raise them"
            f" with model.set_params(sweeps={4 * sweeps}), which needs no new fit."
        )


def check_mixing(halfway: Data, final: Data, sweeps: int, means: Mapping[str, np.ndarray] | None = None) -> None:
    """Given draws (chains, rows, ...) at two times, and the training `means` if the draws are unconditional.

    Chains that mix forget where they were. Chains that are all stuck in one mode miss the data's means instead.
    """
    for name, x in final.items():
        if (memory := _memory(halfway[name], x)) > 0.4:
            symptom = f"draws of {name!r} half a run apart have correlation {memory:.2f}"
        elif means is not None and np.sum((x.mean(axis=0) - means[name]) ** 2) > 0.5 * x.var(axis=0).sum() + 1e-3:
            symptom = f"draws of {name!r} stay far from the training data's mean"
        else:
            continue
        warn(
            f"The chains don't mix: {symptom}, so what is sampled depends on where they began. Run longer with"
            f" model.set_params(sweeps={8 * sweeps}), or fit with trainer=mvh.ParallelTempering()."
        )
        return


def _memory(before: np.ndarray, after: np.ndarray) -> float:
    """The correlation along the direction in which `before` varies most, where a slow mode shows first."""
    before, after = ((x - x.mean(axis=0, dtype=float)).reshape(len(x) * x.shape[1], -1) for x in (before, after))
    if not (np.isfinite(before).all() and before.any()):
        return 0.0
    direction = randomized_svd(before, 1, random_state=0)[2][0]
    a, b = before @ direction, after @ direction
    scale = np.sqrt((a @ a) * (b @ b))
    # A rare value that one chain happens to draw twice is no evidence.
    return float(a @ b / scale) if a @ b > 3 * np.linalg.norm(a * b) else 0.0


def warn(message: str) -> None:
    """Point at the caller's own line, however deep in the library the check ran."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("mvh", "sklearn"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def named(schema: Schema, inputs: Collection[str]) -> tuple[Name, ...]:
    """The views that these blocks make up."""
    return tuple(view for view, blocks in schema.groups.items() if blocks[0] in inputs)


def check_split(title: str, schema: Schema, inputs: Mapping[str, Family], visible: Mapping[str, Family]) -> None:
    """Refuse an energy that doesn't share out the schema's blocks, view by view, between inputs and visible ones."""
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
    if schema.target in named(schema, inputs):
        raise ValueError(
            f"The target {schema.target!r} is an input of {title}, and so can't be predicted. Use another."
        )


def require(title: str, inputs: Collection[Name], given: Collection[Name]) -> None:
    """Refuse a call that lacks an input."""
    for view in inputs:
        if view not in given:
            raise UnsuitableDataError(
                f"This {title} is conditional on the view {view!r}, which is missing. Pass it in X or, to sample, in"
                " given=."
            )


def check_gaps(schema: Schema, inputs: Collection[Name], data: Data) -> None:
    """Warn of gaps in these views. Columns that the model never sees, such as constant ones, are no gaps."""
    for name in inputs:
        view = schema.views[name]
        for block, positions in view.positions.items():
            gaps = np.isnan(data[block]).reshape(len(data[block]), len(positions), -1)[:, view.modelled[positions]]
            if gaps.any():
                warn(
                    f"The input {name!r} has gaps. An input is never inferred, so they take its training mean. To do"
                    " better, fill them first, for instance with MultiViewHarmonium's impute."
                )
                break
