"""Fit several models on the same rows, and score them on the same tasks."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvh.data.views import Views
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators.base import Estimator
from mvh.estimators.energy_model import EnergyModel
from mvh.evaluation.metrics import UndefinedMetricError
from mvh.evaluation.scorers import Outcome, Scorer
from mvh.evaluation.tasks import Task, fit_arguments, plan, without_sequences
from mvh.schema.limits import UnsuitableDataError

COLUMNS = ["model", "task", "metric", "value", "fit_seconds", "note"]
FAILURES = (
    DivergenceError,
    NotImplementedError,
    np.linalg.LinAlgError,
    FloatingPointError,
    MemoryError,
    UnsuitableDataError,
)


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
        test: other rows of the same views. Gaps in the truth are skipped.
        tasks: a list of (given views, target view). By default, each view from all the others.
        metrics: names, or functions of (truth, prediction), in a list or a dict. By default, those that suit
            each target.
        groups, time: the group and the time of each row of `train`, as for `fit`.

    Returns:
        Rows of model, task, metric, value, fit_seconds and note. `fit_seconds` covers the fit and the predictions for
        all tasks, since some models put off their work until asked. A model that diverges or can't answer has the
        value NaN, with the reason in its note.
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
    """`compare`, and the fitted copies of the models that could be fitted."""
    _check_models(models)
    train, test = Views(train), Views(test)
    planned = plan(list(models.values()), train, test, tasks, metrics)
    arguments = {name: fit_arguments(model, train, groups=groups, time=time) for name, model in models.items()}
    rows, fitted = [], {}
    for name, model in models.items():
        notes: list[str] = []
        seen, unseen = (without_sequences(views, models.values(), but=model) for views in (train, test))
        start = perf_counter()
        with _noting(notes, name):
            fitted[name] = clone(model).fit(seen, **arguments[name])
        rows += score_model(name, fitted.get(name), unseen, planned, perf_counter() - start, notes)
    table = tabulate(rows, models)
    table.attrs["inputs"] = {n: [t.name for t in planned if t.target in m.inputs_] for n, m in fitted.items()}
    return table, fitted


def tabulate(rows: list[tuple], models: Mapping[str, Estimator]) -> pd.DataFrame:
    """The comparison. It remembers each model's class, so that a report can tell which is which."""
    table = pd.DataFrame(rows, columns=COLUMNS)
    table.attrs["classes"] = {name: title_of(model) for name, model in models.items()}
    return table


def title_of(model: Estimator) -> str:
    """The name of a model's class or, for a plain `EnergyModel`, of its energy's."""
    energy = vars(model).get("energy") if type(model) is EnergyModel else None
    return (energy if isinstance(energy, type) else type(model)).__name__


def score_model(
    name: str, model: Estimator | None, test: Views, tasks: list[Task], seconds: float, fit_notes: Sequence[str] = ()
) -> list[tuple]:
    """The comparison's rows for one fitted model, or for None if its fit failed."""
    rows = []
    for task in tasks:
        start = perf_counter()
        outcome, notes, why_no_std = (None, [], []) if model is None else _answer(name, model, test, task)
        seconds += perf_counter() - start
        for metric, scorer in task.scorers.items():
            value, note = _measure(scorer, outcome)
            remarks = [*fit_notes, *notes, *(why_no_std if scorer.needs_std else ()), note]
            rows.append((name, task.name, metric, value, " ".join(dict.fromkeys(filter(None, remarks)))))
    return [(*row[:-1], seconds, row[-1]) for row in rows]


def _answer(name: str, model: Estimator, test: Views, task: Task) -> tuple[Outcome | None, list[str], list[str]]:
    """A model's answer, notes on it, and why it lacks deviations if a metric needs them and it has none."""
    attempts: dict[bool, list[str]] = {True: [], False: []}
    outcome = None
    for std in (True, False) if any(scorer.needs_std for scorer in task.scorers.values()) else (False,):
        with _noting(attempts[std], name):
            answer = task.layout.predict(model, model._read(test), task.given, std=std)
            outcome = Outcome(task.layout, task.table, task.train, task.truth, *answer)
        if outcome is not None:
            break
    return outcome, attempts[std], attempts[True]


def _measure(scorer: Scorer, outcome: Outcome | None) -> tuple[float, str]:
    if outcome is None or (scorer.needs_std and outcome.std is None):
        return np.nan, ""
    try:
        return scorer.measure(outcome), scorer.note(outcome)
    except UndefinedMetricError as error:
        return np.nan, str(error)


def _check_models(models: Any) -> None:
    example = "such as {'ridge': zoo.RidgeBaseline()}"
    if not isinstance(models, Mapping) or not models:
        raise ValueError(f"models must be a dict of name -> estimator, {example}.")
    for name, model in models.items():
        if not isinstance(model, Estimator):
            raise ValueError(f"Model {name!r} is {model!r}. It must be an instance of an mvh estimator, {example}.")


@contextmanager
def _noting(notes: list[str], name: str) -> Iterator[None]:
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
