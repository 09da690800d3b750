"""Fit copies of a model with some rows held out, and score them beside baselines, as a report does."""

from collections.abc import Sequence
from time import process_time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.registry import REPORT_BASELINES, model_class
from mvh.evaluation.comparison import fit_and_compare, score_folds, title_of, unfitted_copy
from mvh.evaluation.splits import FOLDS, MIN_ROWS, Fold, hold_out, make_folds
from mvh.evaluation.tasks import dependence_arguments, fit_arguments, is_sequential, plan_questions, without_sequences
from mvh.schema.sequences import time_order

ENOUGH_ROWS = 400
"""With at least this many labelled rows, a fifth of them is evidence enough, and a report doesn't cross-validate."""
SLOW_SECONDS = 30.0
"""A report doesn't cross-validate a model whose fit takes more processor time than this."""


class Trial(NamedTuple):
    """A fitted model, its training rows, and rows that it has not seen.

    Attributes:
        fold: the positions of both in the table that they were taken from, or None for the caller's own test rows.
    """

    model: Estimator
    train: Views
    test: Views
    fold: Fold | None = None


def refit(model: Estimator, views: Views, fold: Fold, *, groups: Any = None, time: Any = None) -> Trial:
    """Fit a copy of the model on the training rows of a fold. `groups` and `time` are those of all the `views`."""
    train = views[fold.train]
    arguments = fit_arguments(model, train, **dependence_arguments(views, fold.train, groups=groups, time=time))
    return Trial(unfitted_copy(model).fit(train, **arguments), train, views[fold.test], fold)


def run_trials(model: Estimator, views: Views, *, groups: Any = None, time: Any = None) -> list[Trial]:
    """Fit copies of a fitted model without a fifth of the rows: for each fifth if the table is small, or else for one.

    A time series, and a model that is slow to fit, get one copy. The model's `random_state` seeds the choice of rows.
    """
    seed = model.random_state if isinstance(model.random_state, int) else 0
    target = model.schema_.target
    labelled = [table for name, table in views._tables.items() if str(name) == str(target)]
    n_labelled = int((~labelled[0].blank_rows()).sum()) if labelled else views.shape[0]
    few_groups = groups is not None and len(np.unique(groups)) < FOLDS
    if n_labelled >= ENOUGH_ROWS or views.shape[0] < MIN_ROWS or few_groups or time is not None or is_sequential(model):
        folds = [Fold.of_mask(hold_out([model], views, seed, groups=groups, time=time))]
    else:
        folds = make_folds([model], views, FOLDS, seed, groups=groups)
    start = process_time()
    trials = [refit(model, views, folds[0], groups=groups, time=time)]
    if process_time() - start < SLOW_SECONDS:
        trials += [refit(model, views, fold, groups=groups, time=time) for fold in folds[1:]]
    return trials


def beside_baselines(trials: Sequence[Trial], views: Views, *, groups: Any = None, time: Any = None) -> pd.DataFrame:
    """Compare models that are already fitted with baselines that are fitted now, on the same rows.

    Args:
        trials: one trial, or the folds of a cross-validation. If the model has a target, that is the only task.
        views: the rows that the trials were taken from or, for a trial with no fold, its training rows.
        groups, time: those of `views`. Beside a model of sequences, the baselines too take it as a time series.

    Returns:
        A table like that of `compare`.
    """
    model, train, test, fold = trials[0]
    if time is None and is_sequential(model):
        time = np.argsort(time_order(views))
    name = title_of(model)
    options = {"families": model.families, "target": model.target, "random_state": 0, "progress": model.progress}
    models = {name: model} | {other: model_class(other)(**options) for other in REPORT_BASELINES if other != name}

    train, test = (views, views) if len(trials) > 1 else (train, test)
    target = model.schema_.target
    tasks = None
    if target is not None and len(without_sequences(train, [model])) > 1:
        tasks = [([view for view in without_sequences(test, [model]) if str(view) != str(target)], target)]
    elif model.inputs_:
        questions = plan_questions([model], train, test, None, None)
        tasks = [(list(given), view) for given, view, _ in questions if view not in model.inputs_]

    if len(trials) > 1:
        folds = [(trial.fold, {name: trial.model}) for trial in trials if trial.fold is not None]
        questions = plan_questions([model], views, views, tasks, None)
        return score_folds(models, views, folds, questions, groups=groups, time=time)
    dependence = dependence_arguments(views, slice(None) if fold is None else fold.train, groups=groups, time=time)
    of_test = None if fold is None else dependence_arguments(views, fold.test, groups=groups, time=time)
    table, _ = fit_and_compare(
        models, train, test, tasks=tasks, test_dependence=of_test, fitted={name: model}, **dependence
    )
    return table
