"""A view as one matrix of numbers in the caller's units, so that true and predicted values can be compared."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Name, Table
from mvh.estimators.arguments import Input
from mvh.estimators.base import Estimator
from mvh.families import Bernoulli
from mvh.schema.encoding import Encoding, class_codes

Prediction = tuple[np.ndarray, np.ndarray | None]
"""The predicted means and, if they were asked for, standard deviations. Both are (rows, matrix columns)."""


@dataclasses.dataclass(frozen=True)
class ColumnLayout:
    """The columns of a view's matrix: one for each column of the view, with columns of labels one-hot encoded."""

    view: Encoding
    positions: np.ndarray
    """(matrix columns,): the position, in the flattened view, of the column that each comes from."""
    kinds: np.ndarray
    """(matrix columns,): "number", "binary" or "class"; or "empty" for a column that had no values in training."""

    @classmethod
    def of(cls, view: Encoding) -> "ColumnLayout":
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
        """A mask of the matrix columns of these kinds."""
        return np.isin(self.kinds, kinds)

    @property
    def varies(self) -> np.ndarray:
        """A mask of the matrix columns that were neither constant nor empty in training."""
        return (self.view.modelled & np.isnan(self.view.constant))[self.positions]

    @property
    def class_columns(self) -> dict[int, np.ndarray]:
        """The position of a column of labels in the view -> the matrix columns of its classes."""
        return {int(i): np.flatnonzero(self.positions == i) for i in np.unique(self.positions[self.where("class")])}

    @property
    def source_names(self) -> list[str]:
        """A name for each of the view's own columns."""
        view = self.view
        if view.width == 1 and (view.columns is None or view.columns[0] is None):
            return [str(view.name)]
        return [f"column {i}" for i in range(view.width)] if view.columns is None else list(map(str, view.columns))

    @property
    def names(self) -> list[str]:
        """A name for each matrix column. That of a class is `column = class`."""
        source_names = self.source_names
        names = [source_names[i] for i in self.positions]
        for position, columns in self.class_columns.items():
            for column, label in zip(columns, self.view.classes[position], strict=True):
                names[column] += f" = {label}"
        return names

    def read(self, table: Table) -> np.ndarray:
        """(rows, matrix columns): the values of a table whose columns have been matched to the view's.

        Missing values are NaN. A class that did not occur in training is 0 in all the columns of its label.
        """
        values = np.full((len(table), len(self.positions)), np.nan)
        numeric = self.where("number", "binary")
        values[:, numeric] = table.numbers(self.positions[numeric])
        for position, columns in self.class_columns.items():
            labels = table.labels(np.array([position]))[:, 0]
            values[:, columns] = _one_hot(labels, self.view.classes[position])
            values[np.ix_(pd.isna(labels), columns)] = np.nan
        return values

    def predict(self, model: Estimator, source: Input, given: Collection[Name], *, std: bool = False) -> Prediction:
        """Predict this view: expected values for numbers, and probabilities for classes.

        Args:
            model: a fitted model.
            source: the rows, as the model has read them.
            given: the views to predict from. If this view is among them, its even columns are predicted from its odd
                ones and the reverse; for an image that is a chessboard pattern.
            std: whether to compute standard deviations too.

        Raises:
            NotImplementedError: if the model can't predict this view, or can't give class probabilities for it.
        """
        name = self.view.name
        if name in model.inputs_:
            raise NotImplementedError(f"{name!r} is an input of this model: it is always given, never predicted.")
        tables = {view: table for view, table in source.tables.items() if view in given}
        if name not in tables:
            return self._predict(model, source._replace(tables=tables), std)

        def with_hidden(columns: np.ndarray) -> Prediction:
            half = dataclasses.replace(tables[name], picks=np.where(columns, -1, tables[name].picks))
            return self._predict(model, source._replace(tables=tables | {name: half}), std)

        even = np.indices(self.view.shape or (1,)).sum(axis=0).ravel() % 2 == 0
        mean_even, std_even = with_hidden(even)
        mean_odd, std_odd = with_hidden(~even)
        is_even = even[self.positions]
        deviations = None if std_even is None or std_odd is None else np.where(is_even, std_even, std_odd)
        return np.where(is_even, mean_even, mean_odd), deviations

    def predict_from_others(self, model: Estimator, source: Input) -> Prediction:
        """`predict`, given the model's other views or, if it has none, this view's other columns."""
        name = self.view.name
        return self.predict(model, source, [other for other in model.schema_.views if other != name] or [name])

    def _predict(self, model: Estimator, source: Input, std: bool) -> Prediction:
        """The model's prediction in this layout. The model's own encoding of the view may have other classes."""
        own = model.schema_.views[self.view.name]
        mean_chunks, variance_chunks = zip(*model._moments(source, [own], std), strict=True)
        means = _concatenated(mean_chunks)
        variances = _concatenated(variance_chunks)
        values = own.expected(means, variances)[:, self.positions]
        for position, columns in self.class_columns.items():
            classes = self.view.classes[position]
            own_classes = own.classes.get(position, [])
            if len(classes) == 1:
                own_classes = classes
                probabilities = np.ones((len(values), 1))
            elif own_classes:
                probabilities = own.probabilities(means, variances, [position])[position]
            elif set(classes) == {0, 1}:
                own_classes = [0, 1]
                probabilities = np.c_[1 - values[:, columns[0]], values[:, columns[0]]]
            else:
                raise NotImplementedError(
                    f"This model takes view {own.name!r} as amounts, and another takes it as classes. Give it"
                    f" families={{{own.name!r}: 'categorical'}}."
                )
            probabilities = probabilities.clip(1e-12)
            probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
            values[:, columns] = probabilities @ _one_hot(own_classes, classes)
        return values, own.deviations(means, variances)[:, self.positions] if std else None


def read_view(model: Estimator, X: Any, view: Name | None) -> tuple[ColumnLayout, Input, np.ndarray]:
    """Read `X` for a fitted model, and take out one view; by default the one that `predict` would choose.

    Returns:
        The view's layout, all of `X` as the model has read it, and the view's values, (rows, matrix columns).
    """
    source = model._read(X)
    name = model._wanted(view)
    if name not in source.tables:
        raise ValueError(f"X has no view {name!r}. Pass rows that have it.")
    layout = ColumnLayout.of(model.schema_.views[name])
    return layout, source, layout.read(source.tables[name])


def _concatenated(chunks: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {block: np.concatenate([chunk[block] for chunk in chunks], dtype=float) for block in chunks[0]}


def _one_hot(labels: Any, classes: list[Any]) -> np.ndarray:
    return (class_codes(labels, classes)[:, None] == np.arange(len(classes))).astype(float)
