"""A fitted model beside baselines on held-out rows, for a report that was given no comparison."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.registry import model_class
from mvh.estimators.schema import requests
from mvh.estimators.sequences import in_time_order
from mvh.evaluation.comparison import compare, score_model, tabulate, title_of
from mvh.evaluation.sheets import Layout
from mvh.evaluation.tasks import common_schema, is_sequential, plan, without_sequences

BASELINES = ("KernelRidgeBaseline", "NeighborsBaseline", "RidgeBaseline", "MeanBaseline")
HELD_OUT = 0.2
MIN_ROWS = 20


def hold_out(models: Collection[Estimator], views: Views, seed: int = 0) -> np.ndarray:
    """A mask of the rows to score on: a random fifth or so, or the last fifth if a model takes rows as a time series.

    Training keeps a row of every class, a row that shows a column of amounts to be more than 0 and 1, and a binomial
    view's largest count. Otherwise a model would refuse the held-out rows.
    """
    n = views.shape[0]
    if n < MIN_ROWS:
        raise ValueError(f"Held-out scores need at least {MIN_ROWS} rows; there are {n}.")
    order = np.random.default_rng(seed).permutation(n)
    if any(map(is_sequential, models)):
        order = (np.arange(n) if views.index is None else views.index.get_indexer(in_time_order(views).index))[::-1]
    held = np.isin(np.arange(n), order[: round(HELD_OUT * n)])
    binomial = {
        name for model in models for name, asked in requests(model.families, views).items() if asked == "binomial"
    }
    for name, view in common_schema(models, views).views.items():
        layout = Layout.of(view)
        values = layout.read(views._tables[name])
        amounts = layout.where("number") & ~np.isin(values, (0, 1)) & ~np.isnan(values)
        telling = amounts | (layout.where("class") & (values == 1))
        if name in binomial:
            telling = np.c_[telling, (values == np.nanmax(values)).any(axis=1)]
        for column in np.flatnonzero(telling.any(axis=0) & ~telling[~held].any(axis=0)):
            if not telling[~held, column].any():
                held[telling[:, column].argmax()] = False
    if not held.any():
        raise ValueError("No row can be held out: each has a class or an amount that no other row shows.")
    return held


def refit_without_some(model: Estimator, views: Views) -> tuple[Estimator, Views, Views]:
    """A copy of the model fitted on most of the rows; those rows; and the others."""
    held = hold_out([model], views, model.random_state if isinstance(model.random_state, int) else 0)
    train, test = views[~held], views[held]
    copy = clone(model)
    if "checkpoint" in copy.get_params():
        copy.set_params(checkpoint=None)
    return copy.fit(train), train, test


def beside_baselines(model: Estimator, train: Views, test: Views) -> pd.DataFrame:
    """The comparison of a model, as it was fitted, with baselines fitted now on `train`."""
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
    rows += compare(baselines, seen, unseen, tasks=tasks).itertuples(index=False, name=None)
    return tabulate(rows, {name: model} | baselines)
