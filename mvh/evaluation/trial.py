"""A fitted model beside baselines on held-out rows, for a report that was given no comparison."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvh._encoded import Data, Encoded
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.registry import model_class
from mvh.evaluation.comparison import compare, score_model, tabulate, title_of
from mvh.evaluation.sheets import Layout
from mvh.evaluation.tasks import common_encoding, described, fit_arguments, is_sequential, plan, without_sequences
from mvh.schema.row_order import Dependence, arranged, read_dependence
from mvh.schema.schema import Schema, requests
from mvh.schema.sequences import time_order

BASELINES = ("KernelRidgeBaseline", "NeighborsBaseline", "RidgeBaseline", "MeanBaseline")
HELD_OUT = 0.2
MIN_ROWS = 20


def hold_out(
    models: Collection[Estimator], views: Views, seed: int = 0, *, groups: Any = None, time: Any = None
) -> np.ndarray:
    """A mask of the rows to score on: a random fifth or so, which is the same however the table is sorted.

    `groups` and `time` are as for `fit`. A group, or without groups the copies of a row, stay on one side. With `time`,
    or if a model takes rows as a time series, the rows or groups that start last are held out.

    Training keeps a row of every class, a row that shows a column of amounts to be more than 0 and 1, and a binomial
    view's largest count. Otherwise a model would refuse the held-out rows.
    """
    n = views.shape[0]
    if n < MIN_ROWS:
        raise ValueError(f"Held-out scores need at least {MIN_ROWS} rows; there are {n}.")
    dependence = read_dependence(views, groups, time)
    if dependence.times is None and (dependence.serial or any(map(is_sequential, models))):
        dependence = dependence._replace(times=np.argsort(time_order(views)))
    schema, data = common_encoding(models, views)
    turns = _turns(data, dependence, seed)
    sizes = np.bincount(turns)
    sizes[-1] = 0
    for telling in _telling_entries(models, views, schema):
        for column in telling.T[telling.any(axis=0)]:
            sizes[turns[column].max()] = 0
    spare = np.flatnonzero(sizes)
    if not len(spare):
        unit = "row" if groups is None else "group"
        raise ValueError(f"No {unit} can be held out: each has a class or an amount that no other {unit} shows.")
    last = np.abs(np.cumsum(sizes[spare]) - HELD_OUT * n).argmin()
    return np.isin(turns, spare[: last + 1])


def _turns(data: Data, dependence: Dependence, seed: int) -> np.ndarray:
    """For each row, its turn from 0 to be held out. Rows that must stay together have the same turn."""
    rows, _ = arranged(data, Dependence(dependence.groups), streams=False)
    units = rows.grouping.units()[np.argsort(Encoded(rows).positions)]
    turns = np.random.default_rng(seed).permutation(rows.grouping.n_units)[units]
    if dependence.times is None or not np.ptp(dependence.times):
        return turns
    starts = pd.Series(dependence.times).groupby(units).transform("min").to_numpy()
    # Rows of one time go together. Groups may all start at once, so chance decides between them.
    ties = 0 if dependence.groups is None and np.ptp(starts) else turns
    return np.unique(ties - starts * len(turns), return_inverse=True)[1]


def _telling_entries(models: Collection[Estimator], views: Views, schema: Schema) -> Iterator[np.ndarray]:
    """For each view, a table of flags with a row for each of its rows. Training needs a flag from every column."""
    binomial = {
        name for model in models for name, asked in requests(model.families, views).items() if asked == "binomial"
    }
    for name, view in schema.views.items():
        layout = Layout.of(view)
        values = layout.read(views._tables[name])
        amounts = layout.where("number") & ~np.isin(values, (0, 1)) & ~np.isnan(values)
        yield amounts | (layout.where("class") & (values == 1))
        if name in binomial:
            yield (values == np.nanmax(values)).any(axis=1, keepdims=True)


def refit_without_some(
    model: Estimator, views: Views, *, groups: Any = None, time: Any = None, held: np.ndarray | None = None
) -> tuple[Estimator, Views, Views]:
    """A copy of the model fitted on most of the rows; those rows; and the others, which are `held` if that is given."""
    if held is None:
        held = hold_out([model], views, split_seed(model), groups=groups, time=time)
    train, test = views[~held], views[held]
    copy = clone(model)
    if "checkpoint" in copy.get_params():
        copy.set_params(checkpoint=None)
    arguments = fit_arguments(model, train, **described(views, ~held, groups=groups, time=time))
    return copy.fit(train, **arguments), train, test


def split_seed(model: Estimator) -> int:
    """The seed of the split for a trial of this model alone."""
    return model.random_state if isinstance(model.random_state, int) else 0


def beside_baselines(
    model: Estimator, train: Views, test: Views, *, groups: Any = None, time: Any = None
) -> pd.DataFrame:
    """The comparison of a model, as it was fitted, with baselines fitted now on `train`.

    `groups` and `time` describe `train`. Beside a model of sequences, the baselines too take it as a series.
    """
    if time is None and is_sequential(model):
        time = np.argsort(time_order(train))
    name, target = title_of(model), model.schema_.target
    options = {"families": model.families, "target": model.target, "random_state": 0, "progress": model.progress}
    baselines = {other: model_class(other)(**options) for other in BASELINES if other != name}
    seen, unseen = (without_sequences(views, [model]) for views in (train, test))
    tasks = None
    if target is not None and len(seen) > 1:
        tasks = [([view for view in unseen if str(view) != str(target)], target)]
    elif model.inputs_:
        asked = [task for task in plan([model], train, test, None, None) if task.target not in model.inputs_]
        tasks = [(list(task.given), task.target) for task in asked]
    rows = score_model(name, model, test, plan([model], train, test, tasks, None), np.nan)
    rows += compare(baselines, seen, unseen, tasks=tasks, groups=groups, time=time).itertuples(index=False, name=None)
    return tabulate(rows, {name: model} | baselines)
