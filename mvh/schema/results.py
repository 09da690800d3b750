"""Results in the caller's containers: labels in place of codes, with ids and column names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Table, are_words
from mvh.families import Bernoulli, Categorical, Multinomial
from mvh.schema.encoding import Encoding


class ClassTable(pd.DataFrame):
    """Rows by classes. It also takes `table[:, j]`, which is how scikit-learn's scorers read a class's column."""

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], slice)
        return self.iloc[key] if by_position else super().__getitem__(key)


def label_array(labels: list[Any]) -> np.ndarray:
    """Labels as a vector: of numbers if they all are, else of objects."""
    if len({type(label) for label in labels}) == 1 and isinstance(labels[0], int | float):
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def to_values(view: Encoding, codes: np.ndarray) -> np.ndarray:
    """Codes with each class's label in place of its position. The rows may have more axes before them."""
    if not view.classes:
        return codes
    labels = {position: label_array(classes) for position, classes in view.classes.items()}
    dtypes = {x.dtype for x in labels.values()} | (set() if len(labels) == view.width else {codes.dtype})
    values = (
        np.zeros(codes.shape, dtypes.pop()) if len(labels) == view.width and len(dtypes) == 1 else codes.astype(object)
    )
    for position, classes in labels.items():
        values[..., position] = classes[codes[..., position].astype(int)]
    return values


def keep_observed(view: Encoding, values: np.ndarray, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The values with the table's own entries wherever it has any, and a mask of those entries."""
    everything = np.arange(view.width)
    # A column that was empty in training may hold anything now.
    unknown = everything[~view.modelled & np.isnan(view.constant)]
    text = np.union1d(list(view.classes), unknown[are_words(table.labels(unknown)).any(axis=0)]).astype(int)
    if not len(text):
        own = table.numbers(everything)
    else:
        own = np.empty((len(table), view.width), object)
        own[:, text] = table.labels(text)
        own[:, np.delete(everything, text)] = table.numbers(np.delete(everything, text))
    observed = ~pd.isna(own)
    merged = np.where(observed, own, values)
    if merged.dtype != values.dtype and values.dtype != object and not are_words(merged).any():
        narrow = merged.astype(np.float64).astype(values.dtype)
        merged = narrow if np.all(narrow == merged) else merged
    return merged, observed


def contain(view: Encoding, values: np.ndarray, index: pd.Index | None, table: Table | None = None) -> Any:
    """Flat rows in the view's shape: a DataFrame or Series if the rows have ids and the shape allows."""
    if index is None or len(view.shape) > 1:
        return values.reshape(*values.shape[:-1], *view.shape)
    columns = view.columns if view.columns is not None or table is None else table.columns
    if not view.shape:
        name = view.name if columns is None or columns[0] is None else columns[0]
        result = pd.Series(values[:, 0], index, name=name, copy=False)
    else:
        result = pd.DataFrame(values, index, columns, copy=False)
    return result.infer_objects() if values.dtype == object else result


def contain_values(view: Encoding, values: np.ndarray, index: pd.Index | None, table: Table | None = None) -> Any:
    """`contain`, with each column that was a pandas category made one again: as in `table`, or as in training."""
    result = contain(view, values, index, table)
    if not isinstance(result, pd.DataFrame | pd.Series):
        return result
    frame, given = pd.DataFrame(result, copy=False), [] if table is None else table.dtypes
    for position in view.classes:
        choices = [given[table.picks[position]]] if table is not None and table.picks[position] >= 0 else []
        if position in (trained := view.categories or {}):
            choices.append(pd.CategoricalDtype(*trained[position]))
        column = frame.iloc[:, position]
        for dtype in choices:
            if isinstance(dtype, pd.CategoricalDtype) and column.isin(dtype.categories).all():
                frame.isetitem(position, column.astype(dtype))
                break
    return frame if isinstance(result, pd.DataFrame) else frame.iloc[:, 0].rename(result.name)


def probabilities(view: Encoding, means: Mapping[str, np.ndarray]) -> np.ndarray:
    """Side by side: the class probabilities of a view's columns of labels, and that of 1 in its yes/no columns."""
    codes = view.decode(means)
    if _is_binary(view):
        return codes.clip(0, 1)
    if _is_multinomial(view):
        return codes / np.nansum(codes, axis=1, keepdims=True)
    by_column = {position: np.ones((len(codes), 1)) for position in _class_counts(view)}
    for block, family in view.blocks.items():
        positions = view.positions[block].tolist()
        if isinstance(family, Categorical):
            # A model that regresses on the one-hot values can stray outside the simplex.
            p = np.asarray(means[block], np.float64).reshape(len(codes), len(positions), -1).clip(1e-12)
            p /= p.sum(axis=-1, keepdims=True)
            by_column |= {position: p[:, i] for i, position in enumerate(positions) if view.modelled[position]}
        elif isinstance(family, Bernoulli):
            by_column |= {position: codes[:, [position]].clip(0, 1) for position in positions}
    return np.hstack(list(by_column.values()))


def contain_probabilities(view: Encoding, p: np.ndarray, index: pd.Index | None) -> Any:
    """`probabilities` in the container that suits the view."""
    if _is_binary(view) or _is_multinomial(view):
        return contain(view, p, index)
    counts = _class_counts(view)
    if index is not None and len(view.shape) <= 1:
        heads = [pd.DataFrame(columns=view.classes.get(position, [1])) for position in counts]
        if view.width == 1:
            return ClassTable(p, index, heads[0].columns, copy=False)
        keys = list(counts) if view.columns is None else view.columns.to_flat_index()[list(counts)]
        return pd.DataFrame(p, index, pd.concat(heads, axis=1, keys=keys).columns, copy=False)
    if view.width == 1:
        return p
    if len(counts) == view.width and len(set(counts.values())) == 1:
        return p.reshape(len(p), *view.shape, -1)
    return np.split(p, np.cumsum(list(counts.values()))[:-1], axis=1)


def _is_binary(view: Encoding) -> bool:
    return not view.classes and all(isinstance(family, Bernoulli) for family in view.blocks.values())


def _is_multinomial(view: Encoding) -> bool:
    return not view.classes and all(isinstance(family, Multinomial) for family in view.blocks.values())


def _class_counts(view: Encoding) -> dict[int, int]:
    """Flat column -> its number of probabilities, in order, for the columns that have any."""
    counts = {position: 1 for position, labels in view.classes.items() if len(labels) == 1}
    for block, family in view.blocks.items():
        positions = view.positions[block]
        if isinstance(family, Categorical):
            counts |= dict.fromkeys(positions[view.modelled[positions]].tolist(), family.classes)
        elif isinstance(family, Bernoulli):
            counts |= dict.fromkeys(positions.tolist(), 1)
    if not counts:
        raise ValueError(f"View {view.name!r} has no classes or yes/no columns, so no probabilities. Use predict.")
    return dict(sorted(counts.items()))
