"""Hold out some rows, and score a model on them beside baselines. A report does this if it is given no comparison."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvh._encoded import Data
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.registry import REPORT_BASELINES, model_class
from mvh.evaluation.columns import ColumnLayout
from mvh.evaluation.comparison import Result, compare, score_model, tabulate, title_of
from mvh.evaluation.tasks import (
    common_encoding,
    dependence_arguments,
    fit_arguments,
    is_sequential,
    plan_tasks,
    without_sequences,
)
from mvh.schema.row_order import Dependence, arrange_rows, read_dependence
from mvh.schema.schema import Schema, requested_families
from mvh.schema.sequences import time_order

HELD_OUT_FRACTION = 0.2
MIN_ROWS = 20


def hold_out(
    models: Collection[Estimator], views: Views, seed: int = 0, *, groups: Any = None, time: Any = None
) -> np.ndarray:
    """Choose about a fifth of the rows to score on, at random but independently of how the table is sorted.

    A group, or without groups the duplicates of a row, stay on one side. With `time`, or if a model takes the rows as
    a time series, the rows or groups that begin last are held out.

    The training side keeps a row of every class, a row that shows each numeric column to hold more than 0 and 1, and
    a row with each binomial view's largest count. Otherwise a model would refuse the held-out rows.

    Args:
        models: the models that will be fitted on the other rows.
        views: all the rows.
        seed: the seed of the random choice.
        groups, time: the group and the time of each row, as for `fit`.

    Returns:
        (rows,): a mask of the held-out rows.
    """
    n = views.shape[0]
    if n < MIN_ROWS:
        raise ValueError(f"Held-out scores need at least {MIN_ROWS} rows; there are {n}.")
    dependence = read_dependence(views, groups, time)
    if dependence.times is None and (dependence.serial or any(map(is_sequential, models))):
        dependence = dependence._replace(times=np.argsort(time_order(views)))
    schema, data = common_encoding(models, views)
    ranks = _hold_out_ranks(data, dependence, seed)
    # The number of rows that each rank would hold out. It is set to 0 for the ranks that training must keep.
    sizes = np.bincount(ranks)
    sizes[-1] = 0
    for flags in _needed_in_training(models, views, schema):
        for column in flags.T[flags.any(axis=0)]:
            sizes[ranks[column].max()] = 0
    available = np.flatnonzero(sizes)
    if not len(available):
        unit = "row" if groups is None else "group"
        raise ValueError(f"No {unit} can be held out: each has a class or an amount that no other {unit} shows.")
    last = np.abs(np.cumsum(sizes[available]) - HELD_OUT_FRACTION * n).argmin()
    return np.isin(ranks, available[: last + 1])


def _hold_out_ranks(data: Data, dependence: Dependence, seed: int) -> np.ndarray:
    """(rows,): the order, from 0, in which rows are held out. Rows that must stay together have the same rank."""
    rows, _ = arrange_rows(data, Dependence(dependence.groups), streams=False)
    units = rows.grouping.units()[np.argsort(rows.positions)]
    ranks = np.random.default_rng(seed).permutation(rows.grouping.n_units)[units]
    if dependence.times is None or not np.ptp(dependence.times):
        return ranks
    first_times = pd.Series(dependence.times).groupby(units).transform("min").to_numpy()
    # Rows of the same time stay together. Groups may all begin at once, so ties between groups are broken at random.
    tie_breaks = 0 if dependence.groups is None and np.ptp(first_times) else ranks
    return np.unique(tie_breaks - first_times * len(ranks), return_inverse=True)[1]


def _needed_in_training(models: Collection[Estimator], views: Views, schema: Schema) -> Iterator[np.ndarray]:
    """Yield boolean tables, (rows, conditions). Training must keep one row for each condition that any row meets."""
    binomial = {
        name
        for model in models
        for name, family in requested_families(model.families, views).items()
        if family == "binomial"
    }
    for name, view in schema.views.items():
        layout = ColumnLayout.of(view)
        values = layout.read(views._tables[name])
        not_binary = layout.where("number") & ~np.isin(values, (0, 1)) & ~np.isnan(values)
        yield not_binary | (layout.where("class") & (values == 1))
        if name in binomial:
            yield (values == np.nanmax(values)).any(axis=1, keepdims=True)


def split_seed(model: Estimator) -> int:
    """The seed of `hold_out` when this model is the only one: its `random_state` if that is an integer, or else 0."""
    return model.random_state if isinstance(model.random_state, int) else 0


def refit_without_some(
    model: Estimator, views: Views, *, groups: Any = None, time: Any = None, held: np.ndarray | None = None
) -> tuple[Estimator, Views, Views]:
    """Fit a copy of the model with some rows held out. The copy neither reads nor writes the model's checkpoint.

    Args:
        model: the model to copy.
        views: all the rows.
        groups, time: the group and the time of each row, as for `fit`.
        held: a mask of the rows to hold out. By default `hold_out` chooses them.

    Returns:
        The fitted copy, its training rows, and the held-out rows.
    """
    if held is None:
        held = hold_out([model], views, split_seed(model), groups=groups, time=time)
    train = views[~held]
    copy = clone(model)
    if "checkpoint" in copy.get_params():
        copy.set_params(checkpoint=None)
    arguments = fit_arguments(model, train, **dependence_arguments(views, ~held, groups=groups, time=time))
    return copy.fit(train, **arguments), train, views[held]


def beside_baselines(
    model: Estimator, train: Views, test: Views, *, groups: Any = None, time: Any = None
) -> pd.DataFrame:
    """Compare a model that is already fitted with baselines that are fitted now.

    Args:
        model: a model that was fitted on `train`. If it has a target, predicting that is the only task.
        train: the rows to fit the baselines on.
        test: the rows to score on.
        groups, time: those of `train`. Beside a model of sequences, the baselines too take it as a time series.

    Returns:
        A table like that of `compare`.
    """
    if time is None and is_sequential(model):
        time = np.argsort(time_order(train))
    name = title_of(model)
    options = {"families": model.families, "target": model.target, "random_state": 0, "progress": model.progress}
    baselines = {other: model_class(other)(**options) for other in REPORT_BASELINES if other != name}
    baseline_train = without_sequences(train, [model])
    baseline_test = without_sequences(test, [model])

    target = model.schema_.target
    tasks = None
    if target is not None and len(baseline_train) > 1:
        tasks = [([view for view in baseline_test if str(view) != str(target)], target)]
    elif model.inputs_:
        default_tasks = plan_tasks([model], train, test, None, None)
        tasks = [(list(task.given), task.target) for task in default_tasks if task.target not in model.inputs_]

    rows = score_model(name, model, test, plan_tasks([model], train, test, tasks, None), np.nan)
    others = compare(baselines, baseline_train, baseline_test, tasks=tasks, groups=groups, time=time)
    rows += map(Result._make, others.itertuples(index=False))
    return tabulate(rows, {name: model} | baselines)
