"""A view as one matrix of numbers in the caller's units, whether it holds the truth or a model's prediction."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Name, Table
from mvh.estimators.arguments import Input
from mvh.estimators.base import Estimator
from mvh.families import Bernoulli
from mvh.schema.encoding import Encoding, class_codes


@dataclasses.dataclass(frozen=True)
class Layout:
    """The matrix's columns: one for each of the view's, except that a column of labels has one for each class."""

    view: Encoding
    positions: np.ndarray
    """The view's flat column behind each column."""
    kinds: np.ndarray
    """For each column "number", "binary" or "class"; or "empty" if training never showed it."""

    @classmethod
    def of(cls, view: Encoding) -> "Layout":
        """The layout of a view as it was in training."""
        kinds = np.full(view.width, "number", object)
        for block, family in view.blocks.items():
            if isinstance(family, Bernoulli):
                kinds[view.positions[block]] = "binary"
        kinds[list(view.classes)] = "class"
        kinds[~view.modelled & np.isnan(view.constant)] = "empty"
        widths = [len(view.classes[i]) if kind == "class" else 1 for i, kind in enumerate(kinds)]
        positions = np.repeat(np.arange(view.width), widths)
        return cls(view, positions, kinds[positions])

    def where(self, *kinds: str) -> np.ndarray:
        """A mask of the columns of these kinds."""
        return np.isin(self.kinds, kinds)

    @property
    def varies(self) -> np.ndarray:
        """A mask of the columns that were neither constant nor empty in training."""
        return (self.view.modelled & np.isnan(self.view.constant))[self.positions]

    @property
    def labelled(self) -> dict[int, np.ndarray]:
        """A flat column of labels -> the columns of its classes."""
        return {int(i): np.flatnonzero(self.positions == i) for i in np.unique(self.positions[self.where("class")])}

    @property
    def stems(self) -> list[str]:
        """A name for each of the view's own columns."""
        view = self.view
        if view.width == 1 and (view.columns is None or view.columns[0] is None):
            return [str(view.name)]
        return [f"column {i}" for i in range(view.width)] if view.columns is None else list(map(str, view.columns))

    @property
    def names(self) -> list[str]:
        """Each column's name; `column = class` for a class."""
        view, stems = self.view, self.stems
        names = [stems[i] for i in self.positions]
        for position, columns in self.labelled.items():
            for column, label in zip(columns, view.classes[position], strict=True):
                names[column] += f" = {label}"
        return names

    def read(self, table: Table) -> np.ndarray:
        """A table whose columns have been matched. A class that training never showed is 0 in every column."""
        values = np.full((len(table), len(self.positions)), np.nan)
        numeric = self.where("number", "binary")
        values[:, numeric] = table.numbers(self.positions[numeric])
        for position, columns in self.labelled.items():
            labels = table.labels(np.array([position]))[:, 0]
            values[:, columns] = _one_hot(labels, self.view.classes[position])
            values[np.ix_(pd.isna(labels), columns)] = np.nan
        return values

    def predict(
        self, model: Estimator, source: Input, given: Collection[Name], *, std: bool = False
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The model's expected values and class probabilities for this view, and deviations if asked.

        If the view is among those given, its even columns are predicted from its odd ones and the reverse.
        """
        name = self.view.name
        if name in model.inputs_:
            raise NotImplementedError(f"{name!r} is an input of this model: it is always given, never predicted.")
        tables = {view: table for view, table in source.tables.items() if view in given}
        if name not in tables:
            return self._fill(model, source._replace(tables=tables), std)
        even = np.indices(self.view.shape or (1,)).sum(axis=0).ravel() % 2 == 0
        halves = (dataclasses.replace(tables[name], picks=np.where(h, -1, tables[name].picks)) for h in (even, ~even))
        answers = [self._fill(model, source._replace(tables=tables | {name: half}), std) for half in halves]
        (mean_even, std_even), (mean_odd, std_odd) = answers
        pick = even[self.positions]
        spread = None if std_even is None or std_odd is None else np.where(pick, std_even, std_odd)
        return np.where(pick, mean_even, mean_odd), spread

    def predict_from_others(self, model: Estimator, source: Input) -> tuple[np.ndarray, np.ndarray | None]:
        """`predict`, given the model's other views or, if it has none, this view's other columns."""
        name = self.view.name
        return self.predict(model, source, [other for other in model.schema_.views if other != name] or [name])

    def _fill(self, model: Estimator, source: Input, std: bool) -> tuple[np.ndarray, np.ndarray | None]:
        own = model.schema_.views[self.view.name]
        chunks = zip(*model._moments(source, [own], std), strict=True)
        means, variances = (
            {b: np.concatenate([p[b] for p in parts], dtype=float) for b in parts[0]} for parts in chunks
        )
        values = own.decode(means)[:, self.positions]
        units = {int(p): (block, i) for block, positions in own.positions.items() for i, p in enumerate(positions)}
        for position, columns in self.labelled.items():
            classes = self.view.classes[position]
            if len(classes) == 1:
                chances, own_classes = np.ones((len(values), 1)), classes
            elif own_classes := own.classes.get(position, []):
                block, unit = units[position]
                chances = means[block].reshape(len(values), -1, len(own_classes))[:, unit]
            elif set(classes) == {0, 1}:
                chances, own_classes = np.c_[1 - values[:, columns[0]], values[:, columns[0]]], [0, 1]
            else:
                raise NotImplementedError(
                    f"This model takes view {own.name!r} as amounts, and another takes it as classes. Give it"
                    f" families={{{own.name!r}: 'categorical'}}."
                )
            chances = chances.clip(1e-12)
            values[:, columns] = chances / chances.sum(axis=1, keepdims=True) @ _one_hot(own_classes, classes)
        return values, own.decode_std(variances)[:, self.positions] if std else None


def _one_hot(labels: Any, classes: list[Any]) -> np.ndarray:
    return (class_codes(labels, classes)[:, None] == np.arange(len(classes))).astype(float)


def read_view(model: Estimator, X: Any, view: Name | None) -> tuple[Layout, Input, np.ndarray]:
    """A view's layout in a fitted model, all of `X` matched to that model, and the view's values."""
    source = model._read(X)
    name = model._wanted(view)
    if name not in source.tables:
        raise ValueError(f"X has no view {name!r}. Pass rows that have it.")
    layout = Layout.of(model.schema_.views[name])
    return layout, source, layout.read(source.tables[name])
