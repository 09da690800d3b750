"""What a comparison asks of every model, settled and checked before any is fitted.

The caller's `groups` and `time`, checked once and handed on to each model and each part of the rows.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from mvh._encoded import Data
from mvh.data.containers import Name, Table
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation.scorers import Scorer, chosen_scorers, default_scorers
from mvh.evaluation.sheets import Layout
from mvh.families import Categorical
from mvh.schema.row_order import read_dependence
from mvh.schema.schema import Schema, learn_schema, requests, resolve
from mvh.schema.sequences import in_time_order, split_sequences, time_order
from mvh.schema.survey import looks_like_classes

ARROW = " -> "


@dataclasses.dataclass(frozen=True)
class Task:
    """A view to predict from others, with its training and true values and the metrics to take."""

    given: tuple[Name, ...]
    layout: Layout
    table: Table
    train: np.ndarray
    truth: np.ndarray
    scorers: dict[str, Scorer]

    @property
    def target(self) -> Name:
        """The view to predict."""
        return self.layout.view.name

    @property
    def name(self) -> str:
        """'a, b -> c'."""
        target = self.target
        given = f"other columns of {target}" if target in self.given else ", ".join(map(str, self.given))
        return f"{given or 'nothing'}{ARROW}{target}"


def is_sequential(model: Any) -> bool:
    """Whether a row's results depend on the rows before it."""
    return getattr(model, "_sequential", False)


def without_sequences(views: Views, models: Iterable[Any], but: Any = None) -> Views:
    """The views less those that only say which sequence a row is in, for any of these models `but` one."""
    for name in {getattr(model, "sequences", None) for model in models} - {None, getattr(but, "sequences", None)}:
        views = split_sequences(views, name)[0]
    return views


def plan(models: Collection[Estimator], train: Views, test: Views, tasks: Any, metrics: Any) -> list[Task]:
    """Check the input, and turn `compare`'s tasks and metrics into `Task`s."""
    scorers = None if metrics is None else chosen_scorers(metrics)
    schema, test = common_encoding(models, train)[0], without_sequences(test, models)
    tables, _ = schema.match(test)
    layouts = {name: Layout.of(view) for name, view in schema.views.items()}
    truths = {name: layouts[name].read(tables[name]) for name in schema.views if name in tables}
    shown = [name for name, truth in truths.items() if not np.isnan(truth).all()]
    pairs = _default_pairs(schema, shown) if tasks is None else _checked_pairs(tasks, schema, shown)
    training = {target: layouts[target].read(train._tables[target]) for target in {target for _, target in pairs}}
    return [
        Task(given, layouts[t], tables[t], training[t], truths[t], scorers or default_scorers(layouts[t]))
        for given, t in pairs
    ]


def common_encoding(models: Collection[Estimator], train: Views) -> tuple[Schema, Data]:
    """The views as any model would infer them, but with numbers as classes wherever one of the models has that."""
    classes, train = set(), without_sequences(train, models)
    for model in models:
        asked = requests(model.families, train)
        classes |= {name for name, r in asked.items() if r == "categorical" or isinstance(r, Categorical)}
        if model.target is not None:
            target = resolve(model.target, train, " as the target: it must be a view of train")
            if asked.get(target) is None and looks_like_classes(train._tables[target]):
                classes.add(target)
    return learn_schema(train, dict.fromkeys(classes, "categorical"), scale=True, target=None, supported=None)[:2]


def _default_pairs(schema: Schema, shown: list[Name]) -> list[tuple[tuple[Name, ...], Name]]:
    if len(schema.views) == 1 and shown:
        return [((shown[0],), shown[0])]
    if len(shown) < 2:
        raise ValueError("test needs values in two views or more: one to predict from, and one to check against.")
    targets = [name for name in shown if Layout.of(schema.views[name]).varies.any()] or shown
    return [(tuple(name for name in shown if name != target), target) for target in targets]


def _checked_pairs(tasks: Any, schema: Schema, shown: list[Name]) -> list[tuple[tuple[Name, ...], Name]]:
    form = "tasks must be a list of (given views, target view), such as [(['a', 'b'], 'c')]"
    pairs = []
    for task in tasks if isinstance(tasks, Iterable) else [tasks]:
        if not isinstance(task, tuple | list) or len(task) != 2:
            raise ValueError(f"{form}; got {task!r} as a task.")
        names = task[0] if isinstance(task[0], Iterable) and not isinstance(task[0], str) else [task[0]]
        given, target = tuple(dict.fromkeys(map(schema.view_name, names))), schema.view_name(task[1])
        if target in given:
            raise ValueError(f"The task {task!r} gives away its target. Take {target!r} out of the given views.")
        if absent := [name for name in (*given, target) if name not in shown]:
            raise ValueError(f"The task {task!r} needs view {absent[0]!r}, of which test has no values.")
        pairs.append((given, target))
    if not pairs:
        raise ValueError(f"{form}; got none.")
    return list(dict.fromkeys(pairs))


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
