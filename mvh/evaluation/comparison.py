"""Fit several models on the same rows, and score them on the same tasks."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvh.data.views import Views
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators.base import Estimator
from mvh.estimators.energy_model import EnergyModel
from mvh.evaluation.metrics import UndefinedMetricError
from mvh.evaluation.scorers import Outcome, Scorer
from mvh.evaluation.tasks import Task, fit_arguments, plan_tasks, with_named_columns, without_sequences
from mvh.schema.limits import UnsuitableDataError

FAILURES = (
    DivergenceError,
    NotImplementedError,
    np.linalg.LinAlgError,
    FloatingPointError,
    MemoryError,
    UnsuitableDataError,
)
"""The errors that mean a model can't handle this data. They are recorded as notes; any other error is raised."""


class Result(NamedTuple):
    """One row of a comparison."""

    model: str
    task: str
    metric: str
    value: float
    fit_seconds: float
    note: str


COLUMNS = list(Result._fields)


def compare(
    models: Mapping[str, Estimator],
    train: Any,
    test: Any,
    *,
    tasks: Any = None,
    metrics: Any = None,
    groups: Any = None,
    time: Any = None,
) -> pd.DataFrame:
    """Fit a copy of each model on `train`, and score its predictions for `test`.

    Args:
        models: name -> estimator. They are cloned, and left as they were.
        train: views, in any form that `fit` takes.
        test: other rows of the same views. Missing true values are skipped.
        tasks: a list of (given views, target view). By default, each view from all the others.
        metrics: names, or functions of (truth, prediction), in a list or a dict. By default, those that suit
            each target.
        groups, time: the group and the time of each row of `train`, as for `fit`.

    Returns:
        A table with the columns model, task, metric, value, fit_seconds and note. `fit_seconds` covers the fit and the
        predictions for all tasks, since some models defer their work until prediction. A model that diverges or can't
        do a task has the value NaN, with the reason in its note.
    """
    return fit_and_compare(models, train, test, tasks=tasks, metrics=metrics, groups=groups, time=time)[0]


def fit_and_compare(
    models: Mapping[str, Estimator],
    train: Any,
    test: Any,
    *,
    tasks: Any = None,
    metrics: Any = None,
    groups: Any = None,
    time: Any = None,
) -> tuple[pd.DataFrame, dict[str, Estimator]]:
    """Return the table of `compare`, and name -> fitted copy for each model whose fit succeeded."""
    _check_models(models)
    train = with_named_columns(train, models.values())
    test = with_named_columns(test, models.values())
    planned = plan_tasks(list(models.values()), train, test, tasks, metrics)
    arguments = {name: fit_arguments(model, train, groups=groups, time=time) for name, model in models.items()}
    rows: list[Result] = []
    fitted = {}
    for name, model in models.items():
        notes: list[str] = []
        own_train = without_sequences(train, models.values(), keep_for=model)
        own_test = without_sequences(test, models.values(), keep_for=model)
        start = perf_counter()
        with _recording_notes(notes, name):
            fitted[name] = clone(model).fit(own_train, **arguments[name])
        rows += score_model(name, fitted.get(name), own_test, planned, perf_counter() - start, notes)
    table = tabulate(rows, models)
    # A conditional model is not to be judged on the tasks that ask for one of its inputs.
    table.attrs["inputs"] = {
        name: [task.name for task in planned if task.target in model.inputs_] for name, model in fitted.items()
    }
    return table, fitted


def tabulate(rows: list[Result], models: Mapping[str, Estimator]) -> pd.DataFrame:
    """Make the table of a comparison. Its `attrs` record each model's class, by which a report recognises it."""
    table = pd.DataFrame(rows, columns=COLUMNS)
    table.attrs["classes"] = {name: title_of(model) for name, model in models.items()}
    return table


def title_of(model: Estimator) -> str:
    """The name of a model's class or, for a plain `EnergyModel`, of its energy's."""
    energy = vars(model).get("energy") if type(model) is EnergyModel else None
    return (energy if isinstance(energy, type) else type(model)).__name__


def score_model(
    name: str, model: Estimator | None, test: Views, tasks: list[Task], seconds: float, fit_notes: Sequence[str] = ()
) -> list[Result]:
    """Score one model on every task and metric.

    Args:
        name: the model's name in the comparison.
        model: the fitted model, or None if its fit failed. Every value is then NaN.
        test: the rows to predict.
        tasks: what to predict from what.
        seconds: how long the fit took. The time taken by the predictions is added to it.
        fit_notes: the warnings or the failure of the fit, which go in the note of every row.
    """
    rows = []
    for task in tasks:
        start = perf_counter()
        outcome, notes, std_notes = (None, [], []) if model is None else _predict(name, model, test, task)
        seconds += perf_counter() - start
        for metric, scorer in task.scorers.items():
            value, metric_note = _measure(scorer, outcome)
            remarks = [*fit_notes, *notes, *(std_notes if scorer.needs_std else ()), metric_note]
            note = " ".join(dict.fromkeys(filter(None, remarks)))
            rows.append(Result(name, task.name, metric, value, np.nan, note))
    return [row._replace(fit_seconds=seconds) for row in rows]


def _predict(name: str, model: Estimator, test: Views, task: Task) -> tuple[Outcome | None, list[str], list[str]]:
    """Predict a task's target, with standard deviations if a metric needs them and the model can give them.

    Returns:
        The outcome, or None if the model failed; the notes from the last attempt; and the notes from the attempt with
        standard deviations, which say why there are none if that attempt failed.
    """
    notes: dict[bool, list[str]] = {True: [], False: []}
    outcome = None
    for std in (True, False) if any(scorer.needs_std for scorer in task.scorers.values()) else (False,):
        with _recording_notes(notes[std], name):
            prediction = task.layout.predict(model, model._read(test), task.given, std=std)
            outcome = Outcome(task.layout, task.table, task.train, task.truth, *prediction)
        if outcome is not None:
            break
    return outcome, notes[std], notes[True]


def _measure(scorer: Scorer, outcome: Outcome | None) -> tuple[float, str]:
    """A metric's value, which is NaN if it can't be computed, and a note on it."""
    if outcome is None or (scorer.needs_std and outcome.std is None):
        return np.nan, ""
    try:
        return scorer.measure(outcome), scorer.note(outcome)
    except UndefinedMetricError as error:
        return np.nan, str(error)


def _check_models(models: Any) -> None:
    if not isinstance(models, Mapping) or not models:
        raise ValueError("models must be a dict of name -> estimator. mvh.zoo has estimators to choose from.")
    for name, model in models.items():
        if not isinstance(model, Estimator):
            raise ValueError(f"Model {name!r} is {model!r}. It must be an instance of an mvh estimator; see mvh.zoo.")


@contextmanager
def _recording_notes(notes: list[str], name: str) -> Iterator[None]:
    """Turn a model's failure and its `FitWarning`s into notes. Other errors and warnings reach the caller."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        try:
            yield
        except FAILURES as error:
            notes.append(str(error) or type(error).__name__)
        except Exception as error:
            error.add_note(f"Raised by the model {name!r}.")
            raise
    for warning in caught:
        if issubclass(warning.category, FitWarning):
            notes.append(str(warning.message))
        else:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
