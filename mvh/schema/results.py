"""Return results in the caller's kind of container, with labels in place of codes and with ids and column names."""

from typing import Any

import numpy as np
import pandas as pd

from mvh._encoded import Data
from mvh.data.containers import Table, is_non_numeric
from mvh.families import Bernoulli, Multinomial
from mvh.schema.encoding import Encoding


class ClassTable(pd.DataFrame):
    """A DataFrame of rows by classes that also accepts `table[:, j]`, as scikit-learn's scorers require."""

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], slice)
        return self.iloc[key] if by_position else super().__getitem__(key)


def label_array(labels: list[Any]) -> np.ndarray:
    """Convert labels to a vector, which is numeric if they are all numbers of one type and holds objects otherwise."""
    if len({type(label) for label in labels}) == 1 and isinstance(labels[0], int | float):
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def to_values(view: Encoding, codes: np.ndarray) -> np.ndarray:
    """Replace each class index in `codes`, of shape (..., flat columns), with its label."""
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
    """Overwrite predictions with the values that were observed.

    Args:
        view: the view's encoding.
        values: (rows, flat columns), the predictions, as `to_values` returns them.
        table: the caller's rows, with the training columns.

    Returns:
        The merged values, and a mask of the observed entries, both of shape (rows, flat columns).
    """
    all_columns = np.arange(view.width)
    # A column that was empty in training may hold anything now.
    unknown = all_columns[~view.modelled & np.isnan(view.constant)]
    text = np.union1d(list(view.classes), unknown[is_non_numeric(table.labels(unknown)).any(axis=0)]).astype(int)
    if not len(text):
        given = table.numbers(all_columns)
    else:
        given = np.empty((len(table), view.width), object)
        given[:, text] = table.labels(text)
        given[:, np.delete(all_columns, text)] = table.numbers(np.delete(all_columns, text))
    observed = ~pd.isna(given)
    merged = np.where(observed, given, values)
    if merged.dtype != values.dtype and values.dtype != object and not is_non_numeric(merged).any():
        narrow = merged.astype(np.float64).astype(values.dtype)
        merged = narrow if np.all(narrow == merged) else merged
    return merged, observed


def contain(view: Encoding, values: np.ndarray, index: pd.Index | None, table: Table | None = None) -> Any:
    """Put flat rows in the view's shape: a DataFrame or Series if they have ids and at most one axis each.

    Args:
        view: the view's encoding.
        values: (..., flat columns). There must be exactly one leading axis if `index` is given.
        index: the ids of the rows. With None, or with rows of more than one axis, the result is an array.
        table: the caller's input, which supplies the column names if the training data had none.
    """
    if index is None or len(view.shape) > 1:
        return values.reshape(*values.shape[:-1], *view.shape)
    columns = view.columns if view.columns is not None or table is None else table.columns
    if not view.shape:
        name = view.name if columns is None or columns[0] is None else columns[0]
        result = pd.Series(values[:, 0], index, name=name, copy=False)
    else:
        result = pd.DataFrame(values, index, columns, copy=False)
    return result.infer_objects() if values.dtype == object else result


def wrap_values(view: Encoding, values: np.ndarray, index: pd.Index | None, table: Table | None = None) -> Any:
    """Wrap values as `contain` does, and restore the dtype of each column that was a pandas categorical.

    The dtype is the column's in `table` if that has all the labels, and otherwise the one that it had in training.
    """
    result = contain(view, values, index, table)
    if not isinstance(result, pd.DataFrame | pd.Series):
        return result
    frame = pd.DataFrame(result, copy=False)
    given = [] if table is None else table.dtypes
    for position in view.classes:
        choices = [given[table.picks[position]]] if table is not None and table.picks[position] >= 0 else []
        if view.categories and position in view.categories:
            choices.append(pd.CategoricalDtype(*view.categories[position]))
        column = frame.iloc[:, position]
        for dtype in choices:
            if isinstance(dtype, pd.CategoricalDtype) and column.isin(dtype.categories).all():
                frame.isetitem(position, column.astype(dtype))
                break
    return frame if isinstance(result, pd.DataFrame) else frame.iloc[:, 0].rename(result.name)


def probabilities(view: Encoding, means: Data, variances: Data, column: int | None = None) -> np.ndarray:
    """Convert the moments of a view's blocks to probabilities, of shape (rows, probabilities), in column order.

    A column of labels contributes a probability for each class, an ordinal column one for each level, and a binary
    column the probability of 1. A multinomial view gives each column's share of the total. With `column`, the result
    has only those of that flat column.
    """
    codes = view.decode(means)
    if _is_binary(view) or _is_multinomial(view):
        p = codes.clip(0, 1) if _is_binary(view) else codes / np.nansum(codes, axis=1, keepdims=True)
        return p if column is None else p[:, [column]]
    outcomes = _outcomes(view, column)
    several = view.probabilities(means, variances, [i for i, labels in outcomes.items() if len(labels) > 1])
    single = {i: np.ones((len(codes), 1)) if i in view.classes else codes[:, [i]].clip(0, 1) for i in outcomes}
    return np.hstack(list((single | several).values()))


def wrap_probabilities(view: Encoding, p: np.ndarray, index: pd.Index | None, column: int | None = None) -> Any:
    """Put the result of `probabilities` in the container that suits the view, or this flat column of it.

    A binary or multinomial view keeps its own shape. Otherwise, rows with ids give a DataFrame with a column for each
    class, under a level for the view's columns if it has several. Rows without ids give an array whose last axis is the
    class, or a list with an array for each column if the columns differ in their numbers of classes.
    """
    if column is None and (_is_binary(view) or _is_multinomial(view)):
        return contain(view, p, index)
    if column is not None and (_is_multinomial(view) or column in _binary_columns(view)):
        return p[:, 0] if index is None else pd.Series(p[:, 0], index, name=view.columns[column])  # type: ignore[index]
    outcomes = _outcomes(view, column)
    is_one_column = view.width == 1 or column is not None
    if index is not None and len(view.shape) <= 1:
        heads = [pd.DataFrame(columns=labels) for labels in outcomes.values()]
        if is_one_column:
            return ClassTable(p, index, heads[0].columns, copy=False)
        keys = list(outcomes) if view.columns is None else view.columns.to_flat_index()[list(outcomes)]
        return pd.DataFrame(p, index, pd.concat(heads, axis=1, keys=keys).columns, copy=False)
    if is_one_column:
        return p
    counts = list(map(len, outcomes.values()))
    if len(counts) == view.width and len(set(counts)) == 1:
        return p.reshape(len(p), *view.shape, -1)
    return np.split(p, np.cumsum(counts)[:-1], axis=1)


def one_column(result: Any, column: int | None) -> Any:
    """Take a flat column from a result of `contain`, or all of it for None."""
    if column is None:
        return result
    return result.iloc[:, column] if isinstance(result, pd.DataFrame) else result[:, column]


def _is_binary(view: Encoding) -> bool:
    return not view.classes and all(isinstance(family, Bernoulli) for family in view.blocks.values())


def _is_multinomial(view: Encoding) -> bool:
    return not view.classes and all(isinstance(family, Multinomial) for family in view.blocks.values())


def _binary_columns(view: Encoding) -> list[int]:
    blocks = [block for block, family in view.blocks.items() if isinstance(family, Bernoulli)]
    return [position for block in blocks for position in view.positions[block].tolist()]


def _outcomes(view: Encoding, column: int | None) -> dict[int, list[Any]]:
    """Map each flat column that has probabilities, or just `column`, to the names of their outcomes, in column order.

    Levels that the model chose for a column of numbers count only if that column is asked for.
    """
    levels = {i: x for i, x in (view.levels or {}).items() if x.is_requested or i == column}
    outcomes = {i: x.names for i, x in levels.items()} | view.classes | {i: [1] for i in _binary_columns(view)}
    if column is not None:
        outcomes = {column: outcomes[column]} if column in outcomes else {}
    if not outcomes:
        what = "View" if column is None else f"Column {view.columns[column]!r} of view"  # type: ignore[index]
        raise ValueError(f"{what} {view.name!r} has no classes or yes/no columns, so no probabilities. Use predict.")
    return dict(sorted(outcomes.items()))
