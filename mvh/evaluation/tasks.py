"""What a comparison asks of each model: the prediction tasks, and the arguments of its fit.

All of it is settled and checked before any model is fitted, so that a mistake in the input is reported at once.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mvh._encoded import Data
from mvh.data.containers import Name, Table
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import ColumnLayout
from mvh.evaluation.metrics import column_std
from mvh.evaluation.scorers import Scorer, chosen_scorers, default_scorers
from mvh.evaluation.uncertainty import independent_units
from mvh.families import Categorical
from mvh.schema.named_columns import separate, view_of
from mvh.schema.requests import requested_columns, requested_families
from mvh.schema.row_order import read_dependence
from mvh.schema.schema import Schema, learn_schema
from mvh.schema.sequences import in_time_order, split_sequences, time_order
from mvh.schema.survey import looks_like_classes

ARROW = " -> "

_Pair = tuple[tuple[Name, ...], Name]
"""The views that are given, and the view to predict."""


@dataclasses.dataclass(frozen=True)
class Task:
    """One view to predict from some others.

    Attributes:
        given: the views to predict from. If the target is among them, half of its columns predict the other half.
        layout: the columns of the target view.
        table: the target view of the test rows, as the caller gave it.
        scale: (the layout's columns,), their standard deviations in training.
        n_train: the number of training rows that have a value of the target.
        truth: (test rows, the layout's columns), its true values, with NaN for a missing one.
        scorers: name -> the metrics to compute.
        units: (test rows,), equal for rows that depend on each other.
    """

    given: tuple[Name, ...]
    layout: ColumnLayout
    table: Table
    scale: np.ndarray
    n_train: int
    truth: np.ndarray
    scorers: dict[str, Scorer]
    units: np.ndarray

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the test rows that have a value of the target. Only they are evidence."""
        return ~np.isnan(self.truth).all(axis=1)

    @property
    def target(self) -> Name:
        """The view to predict."""
        return self.layout.view.name

    @property
    def name(self) -> str:
        """The task's name in a comparison, such as 'a, b -> c'."""
        target = self.target
        given = f"other columns of {target}" if target in self.given else ", ".join(map(str, self.given))
        return f"{given or 'nothing'}{ARROW}{target}"


class Question(NamedTuple):
    """A task apart from any rows: the given views, the target, and the metrics."""

    given: tuple[Name, ...]
    target: Name
    scorers: dict[str, Scorer]


def plan_questions(
    models: Collection[Estimator], train: Views, test: Views, tasks: Any, metrics: Any
) -> list[Question]:
    """Check the `tasks` and `metrics` that `compare` was given against the data, and fill in their defaults."""
    scorers = None if metrics is None else chosen_scorers(metrics)
    schema, _ = common_encoding(models, train)
    tables, _ = schema.match(without_sequences(test, models))
    layouts = {name: ColumnLayout.of(view) for name, view in schema.views.items()}
    observed = [name for name in layouts if name in tables and not np.isnan(layouts[name].read(tables[name])).all()]
    pairs = _default_pairs(schema, observed) if tasks is None else _checked_pairs(tasks, schema, observed)
    return [Question(given, target, scorers or default_scorers(layouts[target])) for given, target in pairs]


def plan_tasks(
    models: Collection[Estimator],
    train: Views,
    test: Views,
    questions: list[Question],
    *,
    groups: Any = None,
    time: Any = None,
) -> list[Task]:
    """Gather the true values that the questions are scored on. `groups` and `time` are those of the test rows."""
    schema, _ = common_encoding(models, train)
    tables, _ = schema.match(without_sequences(test, models))
    layouts = {name: ColumnLayout.of(view) for name, view in schema.views.items()}
    truths = {name: layouts[name].read(tables[name]) for name in schema.views if name in tables}
    is_series = time is None and any(map(is_sequential, models))
    units = independent_units(truths.values(), read_dependence(test, groups, True if is_series else time))
    planned = []
    for given, target, scorers in questions:
        training = layouts[target].read(train._tables[target])
        scale, n_train = column_std(training), int((~np.isnan(training)).any(axis=1).sum())
        truth = np.where(np.isnan(training).all(axis=0), np.nan, truths[target])  # No model can predict those columns.
        planned.append(Task(given, layouts[target], tables[target], scale, n_train, truth, scorers, units))
    return planned


def common_encoding(models: Collection[Estimator], train: Views) -> tuple[Schema, Data]:
    """The schema in which all the models are scored, and the training rows encoded by it.

    It is the one that any model would infer, except that a view of numbers is categorical if it is so for any model.
    """
    train = without_sequences(train, models)
    categorical = set()
    by_column: dict[Name, Any] = {}
    for model in models:
        for name, columns in requested_columns(model.families, train).items():
            table = train._tables[name]
            labels = table.columns if table.columns is not None else range(table.width)
            by_column.setdefault(name, {}).update({labels[i]: f for i, f in columns.items() if f == "categorical"})
        families: dict[Name, Any] = requested_families(model.families, train)
        categorical |= {name for name, f in families.items() if f == "categorical" or type(f) is Categorical}
        if model.target is not None:
            target = view_of(model.target, train._tables, " as the target: it must be a view of train")
            if families.get(target) is None and looks_like_classes(train._tables[target]):
                categorical.add(target)
    families = by_column | dict.fromkeys(categorical, "categorical")
    return learn_schema(train, families, scale=True, target=None, supported=None)[:2]


def with_named_columns(views: Any, models: Iterable[Estimator]) -> Views:
    """Make a view of each column that one of the models names as its target or as a covariate."""
    return separate(Views(views), [name for model in models for name in model._named_views()])


def _default_pairs(schema: Schema, observed: list[Name]) -> list[_Pair]:
    """Each view that varies, from all the others. `observed` are the views of which the test rows have values."""
    if len(schema.views) == 1 and observed:
        return [((observed[0],), observed[0])]
    if len(observed) < 2:
        raise ValueError("test needs values in two views or more: one to predict from, and one to check against.")
    targets = [name for name in observed if ColumnLayout.of(schema.views[name]).varies.any()] or observed
    return [(tuple(name for name in observed if name != target), target) for target in targets]


def _checked_pairs(tasks: Any, schema: Schema, observed: list[Name]) -> list[_Pair]:
    """The caller's tasks, with the schema's names for the views and without duplicates."""
    usage = "tasks must be a list of (given views, target view), such as [(['a', 'b'], 'c')]"
    pairs = []
    for task in tasks if isinstance(tasks, Iterable) else [tasks]:
        if not isinstance(task, tuple | list) or len(task) != 2:
            raise ValueError(f"{usage}; got {task!r} as a task.")
        names = task[0] if isinstance(task[0], Iterable) and not isinstance(task[0], str) else [task[0]]
        given = tuple(dict.fromkeys(map(schema.view_name, names)))
        target = schema.view_name(task[1])
        if target in given:
            raise ValueError(f"The task {task!r} gives away its target. Take {target!r} out of the given views.")
        for name in (*given, target):
            if name not in observed:
                raise ValueError(f"The task {task!r} needs view {name!r}, of which test has no values.")
        pairs.append((given, target))
    if not pairs:
        raise ValueError(f"{usage}; got none.")
    return list(dict.fromkeys(pairs))


# Rows that depend on each other: groups, times and sequences.


def is_sequential(model: object) -> bool:
    """Whether the model's results for a row depend on the rows before it. It need not be an mvh estimator."""
    return getattr(model, "_sequential", False)


def without_sequences(views: Views, models: Iterable[object], keep_for: object = None) -> Views:
    """Drop the views that only say which sequence a row is in, as named by the `sequences` of any of the models.

    The view that the model `keep_for` names is kept.
    """
    names = {getattr(model, "sequences", None) for model in models}
    for name in names - {None, getattr(keep_for, "sequences", None)}:
        views = split_sequences(views, name)[0]
    return views


def dependence_arguments(
    views: Views, rows: Any = slice(None), *, groups: Any = None, time: Any = None
) -> dict[str, Any]:
    """Check the `groups` and `time` of `views`, and return those of `views[rows]` as keyword arguments for `fit`.

    An argument that carries no information is left out. So are the groups if those rows are all in one.
    """
    dependence = read_dependence(views, groups, time)
    index = None if views.index is None else views.index[rows]
    arguments: dict[str, Any] = {}
    if dependence.groups is not None and np.ptp(dependence.groups[rows]):
        arguments["groups"] = pd.Series(dependence.groups[rows], index)
    if dependence.serial:
        arguments["time"] = True if dependence.times is None else pd.Series(dependence.times[rows], index)
    return arguments


def fit_arguments(model: Estimator, views: Views, *, groups: Any = None, time: Any = None) -> dict[str, Any]:
    """The keyword arguments that pass `groups` and `time` to this model's `fit`.

    A model of sequences takes no `time`. For such a model, ValueError is raised unless each sequence is in time order.
    """
    arguments = dependence_arguments(views, groups=groups, time=time)
    times = arguments.pop("time", None) if is_sequential(model) else None
    if isinstance(times, pd.Series):
        starts = split_sequences(in_time_order(views), getattr(model, "sequences", None))[1]
        steps_back = np.flatnonzero(np.diff(times.to_numpy()[time_order(views)]) < 0) + 1
        if not np.isin(steps_back, [] if starts is None else starts).all():
            raise ValueError(
                f"{type(model).__name__} takes its rows in time order, but they don't follow time. Sort them by"
                " sequence, and by time within each."
            )
    return arguments
