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
from mvh.evaluation.splits import FOLDS, Fold, make_folds
from mvh.evaluation.tasks import (
    Question,
    Task,
    dependence_arguments,
    fit_arguments,
    plan_questions,
    plan_tasks,
    with_named_columns,
    without_sequences,
)
from mvh.evaluation.uncertainty import jackknife_rows, paired_margins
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
    test: Any = None,
    *,
    cv: Any = None,
    tasks: Any = None,
    metrics: Any = None,
    groups: Any = None,
    time: Any = None,
) -> pd.DataFrame:
    """Fit a copy of each model and score its predictions, on `test` or else by cross-validation.

    `mvh.evaluation.differences` says which of the differences in the result are more than chance.

    Args:
        models: name -> estimator. They are cloned, and left as they were.
        train: views, in any form that `fit` takes.
        test: other rows of the same views. Missing true values are skipped.
        cv: without `test`, the number of folds (5 by default), or a scikit-learn splitter. Given a number, the folds
            are stratified for a class target, keep groups and repeated rows together, and go forward in time.
        tasks: a list of (given views, target view). By default, each view from all the others.
        metrics: names, or functions of (truth, prediction), in a list or a dict. By default, those that suit
            each target.
        groups, time: the group and the time of each row of `train`, as for `fit`. If `groups` is a Series that has
            the ids of `test` too, the uncertainty of the differences allows for the groups of those rows.

    Returns:
        A table with the columns model, task, metric, value, fit_seconds and note. A cross-validation adds fold, and
        train_rows and test_rows, which count the rows that have a value of the target. `fit_seconds` covers the fit and
        the predictions for all tasks, since some models defer their work until prediction. A model that diverges or
        can't do a task has the value NaN, with the reason in its note.
    """
    if test is None:
        cv = FOLDS if cv is None else cv
        return cross_validate(models, train, cv, tasks=tasks, metrics=metrics, groups=groups, time=time)
    if cv is not None:
        raise ValueError("Pass test or cv, not both: a cross-validation takes its test rows from the data.")
    if isinstance(test, int) or hasattr(test, "get_n_splits"):
        raise ValueError(f"The third argument is the test rows. To cross-validate, pass cv={test!r}.")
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
    test_dependence: Mapping[str, Any] | None = None,
    fitted: Mapping[str, Estimator] | None = None,
) -> tuple[pd.DataFrame, dict[str, Estimator]]:
    """Compare models on one set of test rows.

    Args:
        models, train, test, tasks, metrics, groups, time: as for `compare`.
        test_dependence: the `groups` and `time` of the test rows. By default they follow from those of `train`.
        fitted: those of the models that are already fitted on `train`.

    Returns:
        The table of `compare`, and name -> fitted copy for each model whose fit succeeded.
    """
    _check_models(models)
    train = with_named_columns(train, models.values())
    test = with_named_columns(test, models.values())
    dependence = dependence_arguments(train, groups=groups, time=time)
    if test_dependence is None:
        test_dependence = _dependence_of_test(test, groups, is_series="time" in dependence)
    questions = plan_questions(models.values(), train, test, tasks, metrics)
    planned = plan_tasks(models.values(), train, test, questions, **test_dependence)
    rows: list[Result] = []
    copies = dict(fitted or {})
    resampled: dict[str, dict[str, dict[str, np.ndarray]]] = {}
    for name, own_rows, outcomes in _fit_and_score(models, train, test, planned, dependence, copies):
        rows += own_rows
        for task, outcome in zip(planned, outcomes, strict=True) if len(models) > 1 else ():
            for metric, values in _resample(task, outcome).items():
                resampled.setdefault(task.name, {}).setdefault(str(metric), {})[str(name)] = values
    table = _annotated(pd.DataFrame(rows, columns=COLUMNS), models, planned, copies)
    table.attrs["rows"] = {task.name: int(task.labelled.sum()) for task in planned}
    table.attrs["margins"] = {
        task: {metric: paired_margins(values) for metric, values in by_metric.items()}
        for task, by_metric in resampled.items()
    }
    return table, copies


def cross_validate(
    models: Mapping[str, Estimator],
    data: Any,
    cv: Any,
    *,
    seed: int = 0,
    tasks: Any = None,
    metrics: Any = None,
    groups: Any = None,
    time: Any = None,
) -> pd.DataFrame:
    """Compare models by cross-validation. `seed` chooses the folds, and the other arguments are those of `compare`."""
    _check_models(models)
    views = with_named_columns(data, models.values())
    questions = plan_questions(models.values(), views, views, tasks, metrics)
    targets = list(dict.fromkeys(question.target for question in questions))
    folds = make_folds(models.values(), views, cv, seed, groups=groups, time=time, targets=targets)
    return score_folds(models, views, [(fold, {}) for fold in folds], questions, groups=groups, time=time)


def score_folds(
    models: Mapping[str, Estimator],
    views: Views,
    folds: Sequence[tuple[Fold, Mapping[str, Estimator]]],
    questions: list[Question],
    *,
    groups: Any = None,
    time: Any = None,
) -> pd.DataFrame:
    """Make the table of a cross-validation. Each fold comes with those models that are already fitted on it."""
    models = {name: unfitted_copy(model) for name, model in models.items()}
    rows = []
    for number, (fold, fitted) in enumerate(folds):
        train, test, copies = views[fold.train], views[fold.test], dict(fitted)
        planned = plan_tasks(models.values(), train, test, questions)
        sizes = {task.name: (task.n_train, int(task.labelled.sum())) for task in planned}
        dependence = dependence_arguments(views, fold.train, groups=groups, time=time)
        for _, own_rows, _ in _fit_and_score(models, train, test, planned, dependence, copies):
            rows += [(*row, number, *sizes[row.task]) for row in own_rows]
    table = pd.DataFrame(rows, columns=[*COLUMNS, "fold", "train_rows", "test_rows"])
    return _annotated(table, models, planned, copies)


def unfitted_copy(model: Estimator) -> Estimator:
    """A clone to fit on other rows, which neither reads nor writes the model's checkpoint."""
    copy = clone(model)
    return copy.set_params(checkpoint=None) if "checkpoint" in copy.get_params() else copy


def title_of(model: Estimator) -> str:
    """The name of a model's class or, for a plain `EnergyModel`, of its energy's."""
    energy = vars(model).get("energy") if type(model) is EnergyModel else None
    return (energy if isinstance(energy, type) else type(model)).__name__


def _dependence_of_test(test: Views, groups: Any, *, is_series: bool) -> dict[str, Any]:
    """What the training rows' dependence says of the test rows: they continue a series, or `groups` has their ids."""
    dependence: dict[str, Any] = {"time": True} if is_series else {}
    ids = test.index
    if isinstance(groups, pd.Series) and ids is not None and groups.index.is_unique:
        own = groups.reindex(ids)
        if own.notna().all() and own.nunique() > 1 and not isinstance(ids, pd.RangeIndex):
            dependence["groups"] = own
    return dependence


def _annotated(
    table: pd.DataFrame, models: Mapping[str, Estimator], tasks: list[Task], fitted: Mapping[str, Estimator]
) -> pd.DataFrame:
    """Record in `attrs` each model's class, by which a report recognises it, and the tasks that ask for its inputs."""
    table.attrs["classes"] = {name: title_of(model) for name, model in models.items()}
    table.attrs["inputs"] = {
        name: [task.name for task in tasks if task.target in model.inputs_] for name, model in fitted.items()
    }
    return table


def _fit_and_score(
    models: Mapping[str, Estimator],
    train: Views,
    test: Views,
    tasks: list[Task],
    dependence: Mapping[str, Any],
    fitted: dict[str, Estimator],
) -> Iterator[tuple[str, list[Result], list[Outcome | None]]]:
    """Yield each model's name, its rows of the table, and its outcome for each task.

    A model that isn't in `fitted` is cloned, fitted, and added to it if that succeeds.
    """
    arguments = {name: fit_arguments(m, train, **dependence) for name, m in models.items() if name not in fitted}
    for name, model in models.items():
        notes: list[str] = []
        seconds = np.nan
        if name in arguments:
            own_train = without_sequences(train, models.values(), keep_for=model)
            start = perf_counter()
            with _recording_notes(notes, name):
                fitted[name] = clone(model).fit(own_train, **arguments[name])
            seconds = perf_counter() - start
        own_test = without_sequences(test, models.values(), keep_for=model)
        yield name, *_score_model(name, fitted.get(name), own_test, tasks, seconds, notes)


def _score_model(
    name: str, model: Estimator | None, test: Views, tasks: list[Task], seconds: float, fit_notes: Sequence[str]
) -> tuple[list[Result], list[Outcome | None]]:
    """Score one model on every task and metric.

    Args:
        name: the model's name in the comparison.
        model: the fitted model, or None if its fit failed. Every value is then NaN.
        test: the rows to predict.
        tasks: what to predict from what.
        seconds: how long the fit took. The time taken by the predictions is added to it.
        fit_notes: the warnings or the failure of the fit, which go in the note of every row.

    Returns:
        Its rows of the table, and its outcome for each task.
    """
    rows, outcomes = [], []
    for task in tasks:
        start = perf_counter()
        outcome, notes, std_notes = (None, [], []) if model is None else _predict(name, model, test, task)
        seconds += perf_counter() - start
        outcomes.append(outcome)
        for metric, scorer in task.scorers.items():
            value, metric_note = _measure(scorer, outcome)
            remarks = [*fit_notes, *notes, *(std_notes if scorer.needs_std else ()), metric_note]
            note = " ".join(dict.fromkeys(filter(None, remarks)))
            rows.append(Result(name, task.name, metric, value, np.nan, note))
    return [row._replace(fit_seconds=seconds) for row in rows], outcomes


def _resample(task: Task, outcome: Outcome | None) -> dict[str, np.ndarray]:
    """Metric -> its jackknife pseudo-values. A user's function is left out, since it may fail on fewer rows."""
    scorers = {metric: scorer for metric, scorer in task.scorers.items() if scorer.title}
    if outcome is None or not scorers:
        return {}
    parts = map(outcome.take, jackknife_rows(task.units, task.labelled, task.truth.size))
    without_each = [[_measure(scorer, part)[0] for scorer in scorers.values()] for part in parts]
    whole = np.array([_measure(scorer, outcome)[0] for scorer in scorers.values()])
    n_parts = len(without_each)
    pseudo_values = n_parts * whole - (n_parts - 1) * np.reshape(without_each, (n_parts, len(scorers)))
    return dict(zip(scorers, pseudo_values.T, strict=True))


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
            outcome = Outcome(task.layout, task.table, task.scale, task.truth, *prediction)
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
