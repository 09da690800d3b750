"""The caller's `groups` and `time`, checked once and handed on to each model and each part of the rows."""

from typing import Any

import numpy as np
import pandas as pd

from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.row_order import read_dependence
from mvh.estimators.sequences import in_time_order, split_sequences, time_order
from mvh.evaluation.tasks import is_sequential


def described(views: Views, rows: Any = slice(None), *, groups: Any = None, time: Any = None) -> dict[str, Any]:
    """The `groups` and `time` of `views[rows]`, as keyword arguments, from those of `views`.

    One that says nothing is left out, as are the groups if those rows are all of one.
    """
    dependence, found = read_dependence(views, groups, time), {}
    index = None if views.index is None else views.index[rows]
    if dependence.groups is not None and np.ptp(dependence.groups[rows]):
        found["groups"] = pd.Series(dependence.groups[rows], index)
    if dependence.serial:
        found["time"] = True if dependence.times is None else pd.Series(dependence.times[rows], index)
    return found


def fit_arguments(model: Estimator, views: Views, *, groups: Any = None, time: Any = None) -> dict[str, Any]:
    """What to pass to the model's `fit`. A model of sequences takes no times, so its rows must follow them already."""
    found = described(views, groups=groups, time=time)
    if is_sequential(model) and isinstance(times := found.pop("time", None), pd.Series):
        starts = split_sequences(in_time_order(views), getattr(model, "sequences", None))[1]
        backwards = np.flatnonzero(np.diff(times.to_numpy()[time_order(views)]) < 0) + 1
        if not np.isin(backwards, [] if starts is None else starts).all():
            raise ValueError(
                f"{type(model).__name__} takes its rows in time order, but they don't follow time. Sort them by"
                " sequence, and by time within each."
            )
    return found
