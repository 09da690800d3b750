"""Views and columns by name, and the splitting of a named column off its table, as a view of its own.

A target or a covariate may be a column. It is split off before a fit, so that a model sees only views. New tables are
split in the same way, and results that cover every view are put together again.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.alignment import match_columns
from mvh.data.containers import BackedMatrix, Name, SparseFrame, Table, as_table
from mvh.data.messages import listing, plain, suggest
from mvh.data.views import Views
from mvh.schema.encoding import Encoding

Columned = Mapping[Name, Table] | Mapping[Name, Encoding]
"""View name -> its table or its encoding."""


@dataclasses.dataclass(frozen=True, eq=False)
class Remainder(Table):
    """A view from which some columns have been split off.

    Attributes:
        separated: the name of each view that was split off -> its position among the columns of the whole table.
    """

    separated: Mapping[Name, int] = dataclasses.field(default_factory=dict)


def resolve(key: object, names: Collection[Name], context: str = "") -> Name:
    """Return the view name that `key` refers to, treating 1 and "1" alike, or raise `ValueError`.

    `context` is inserted in the error message after the unknown name.
    """
    for name in names:
        if str(name) == str(plain(key)):
            return name
    raise ValueError(f"Unknown view {plain(key)!r}{context}.{suggest(key, names)} The views are {listing(names, 20)}.")


def column_names(view: Table | Encoding) -> list[str]:
    """The names of a view's flat columns as text, or an empty list if they have none."""
    return [] if view.columns is None else [str(plain(column)) for column in view.columns if column is not None]


def find(key: object, views: Columned, context: str = "") -> tuple[Name, int | None] | None:
    """Find the view or else the column that `key` names, as `locate` does, or return None if there is none."""
    text = str(plain(key))
    for name in views:
        if str(name) == text:
            return name, None
    owners = [name for name in views if text in column_names(views[name])]
    if len(owners) > 1:
        raise ValueError(
            f"The column {plain(key)!r}{context.partition(':')[0]} is ambiguous: the views {listing(owners, 20)} each"
            " have one. Rename it in all but one of them."
        )
    if not owners:
        return None
    view = views[owners[0]]
    return owners[0], None if view.width == 1 else column_names(view).index(text)


def locate(key: object, views: Columned, context: str = "") -> tuple[Name, int | None]:
    """Find the view or else the column that `key` names.

    Args:
        key: the name of a view, or of a column of exactly one view.
        views: the views to look in.
        context: what an error message says after the name, such as " in families".

    Returns:
        The view's name, and the flat column. That is None if `key` stands for the whole view.

    Raises:
        ValueError: if nothing has that name, or if several columns do.
    """
    found = find(key, views, context)
    if found is None:
        columns = [column for view in views.values() for column in column_names(view)]
        raise ValueError(
            f"Unknown view {plain(key)!r}{context}.{suggest(key, views) or suggest(key, columns)} The views are"
            f" {listing(views, 20)}{', and no column has that name' if columns else ''}."
        )
    return found


def view_of(key: object, views: Columned, context: str = "") -> Name:
    """Return the view that `key` names, by its own name or by that of its only column. Otherwise raise `ValueError`."""
    name, position = locate(key, views, context)
    if position is not None:
        raise ValueError(
            f"{plain(key)!r}{context.partition(':')[0]} is a column of view {name!r}, where a whole view is needed. The"
            f" views are {listing(views, 20)}."
        )
    return name


def separate(views: Views, keys: Iterable[object]) -> Views:
    """Make a view of each column that one of the keys names. Other keys, such as None or a view's, are passed over.

    >>> separate(Views({"loans": pd.DataFrame({"debt": [1, 2], "status": [0, 1]})}), ["status"])
    <Views of 2 rows; 'loans': (1,), 'status': ()>
    """
    tables = dict(views._tables)
    for key in keys:
        name, position = (None if key is None else find(key, tables)) or ("", None)
        if position is not None:
            tables[name], column = _split(tables[name], position)
            tables[column.name] = column
    return object.__new__(Views)._set(tables.values(), views._notes)


def _split(table: Table, position: int) -> tuple[Table, Table]:
    """Split a table into its other columns and this one."""
    assert table.columns is not None
    label = plain(table.columns[position])
    name = label if isinstance(label, str | int) else str(label)
    if isinstance(table.values, BackedMatrix):
        raise ValueError(
            f"The column {label!r} can't be split off view {table.name!r}, which is read from disk. Load the view into"
            " memory, or pass the column as a view of its own."
        )
    others = np.delete(np.arange(table.width), position)
    rest: Any
    if isinstance(table.values, pd.DataFrame):
        rest, column = table.values.iloc[:, others], table.values.iloc[:, position]
    else:
        index = pd.RangeIndex(table.values.shape[0])
        rest = SparseFrame(table.values[:, others], index, table.columns[others], table.attrs or {})
        column = pd.Series(dataclasses.replace(table, rows=range(len(index))).numbers(np.array([position]))[:, 0])
    placed: dict[str, Any] = {"rows": table.rows, "ids": table.ids}
    earlier = dict(table.separated) if isinstance(table, Remainder) else {}
    in_whole = np.delete(np.arange(table.width + len(earlier)), list(earlier.values()))[position]
    fields: dict[str, Any] = vars(as_table(table.name, rest)) | placed | {"attrs": table.attrs}
    remainder = Remainder(**fields, separated=earlier | {name: int(in_whole)})
    return remainder, Table(**vars(as_table(name, column.rename(label))) | placed)


def whole_columns(view: Encoding, views: Mapping[Name, Encoding]) -> pd.Index | None:
    """The columns of the training table that a view comes from, with those that were split off it in their places."""
    if not view.separated or view.columns is None:
        return view.columns
    labels = list(view.columns)
    for name, position in sorted(view.separated.items(), key=lambda item: item[1]):
        labels.insert(position, views[name].columns[0])  # type: ignore[index]
    if isinstance(view.columns, pd.MultiIndex):
        return pd.MultiIndex.from_tuples(labels, names=view.columns.names)
    return pd.Index(labels, name=view.columns.name, tupleize_cols=False)


def match_parts(
    table: Table, view: Encoding, views: Mapping[Name, Encoding], hidden: Sequence[int]
) -> tuple[dict[Name, Table], list[str]]:
    """Match a new table with a training view, and with those of the columns split off it that the table has.

    Args:
        table: the new table.
        view: the training view.
        views: all the training views.
        hidden: flat columns of the view that are to read as missing, whether or not the table has them.

    Returns:
        View name -> a table with its training columns, and notes on missing and extra columns.
    """
    whole = whole_columns(view, views)
    separated = view.separated or {}
    if whole is None or not (separated or hidden):
        matched, notes = match_columns(table, view.shape, view.columns)
        return {view.name: matched}, notes
    if table.columns is None and table.width == view.width:
        whole, separated = view.columns, {}
    assert whole is not None
    picks = match_columns(table, (len(whole),), whole)[0].picks
    own = np.delete(np.arange(len(whole)), list(separated.values()))
    optional = [*separated.values(), *own[list(hidden)]]
    expected = whole.delete([i for i in optional if picks[i] < 0])
    notes = match_columns(table, (len(expected),), expected)[1]

    def part(of: Encoding, columns: np.ndarray) -> Table:
        return dataclasses.replace(table, name=of.name, shape=of.shape, picks=columns, columns=of.columns)

    tables = {view.name: part(view, np.where(np.isin(np.arange(view.width), hidden), -1, picks[own]))}
    return tables | {name: part(views[name], picks[[i]]) for name, i in separated.items() if picks[i] >= 0}, notes


def rejoin(results: Mapping[Name, Any], views: Mapping[Name, Encoding]) -> dict[Name, Any]:
    """Put the result for each column that was split off back in its table, a DataFrame or an array (..., columns)."""
    joined = dict(results)
    for view in views.values():
        for name, position in sorted((view.separated or {}).items(), key=lambda item: item[1]):
            table, column = joined[view.name], joined.pop(name)
            if isinstance(table, pd.DataFrame):
                table.insert(position, views[name].columns[0], column)  # type: ignore[index]
            else:
                parts = [table[..., :position], column[..., None], table[..., position:]]
                joined[view.name] = np.concatenate(parts, axis=-1)
    return joined
