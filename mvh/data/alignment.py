"""Pairing the rows of views by id, and their columns by name."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mvh.data.containers import Table
from mvh.data.messages import count, listing, plain


def align(tables: Sequence[Table]) -> tuple[list[Table], list[str]]:
    """Outer-join tables on their ids, in order of first appearance. Returns them with equal rows, and notes."""
    ids = {table.name: table.ids for table in tables if table.ids is not None}
    for name, index in ids.items():
        _check_ids(name, index)
    indexes = list(ids.values())
    if all(index.equals(indexes[0]) for index in indexes):
        if len({len(table) for table in tables}) > 1:
            sizes = ", ".join(f"{table.name!r} has {len(table):,}" for table in tables)
            raise ValueError(
                f"The views have different numbers of rows: {sizes}. Arrays are paired by position: give a missing"
                " row as NaN, or pass DataFrames indexed by id."
            )
        return list(tables), [f"All {count(len(indexes[0]), 'id')} matched across the views."] if len(ids) > 1 else []
    if len(ids) < len(tables):
        arrays = listing(table.name for table in tables if table.ids is None)
        raise ValueError(
            f"The indexes of {listing(ids)} disagree, so the rows of {arrays}, which have no ids, can't be paired with"
            " them. Pass every view as a DataFrame or Series indexed by id."
        )

    ids = {name: index for name, index in ids.items() if len(index)}
    _check_connected(ids)
    first, *others = ids.values()
    joined = first.append(others).unique().set_names(first.names)
    aligned = []
    for table in tables:
        found = _positions(ids[table.name], joined) if len(table) else np.full(len(joined), -1)
        aligned.append(dataclasses.replace(table, rows=np.append(table.rows, -1)[found], ids=joined))
    matched = int(np.all([table.rows >= 0 for table in aligned], axis=0).sum())
    if matched == len(joined):
        return aligned, [f"All {count(matched, 'id')} matched across the views."]
    notes = [f"{matched:,} of {count(len(joined), 'id')} matched across all the views."]
    for table in aligned:
        if (absent := table.rows < 0).any():
            notes.append(f"View {table.name!r} lacks {count(absent.sum(), 'id')}: {listing(joined[absent], 3)}.")
    return aligned, notes


def _positions(index: pd.Index, wanted: pd.Index) -> np.ndarray:
    """Where each wanted label is, or -1. As objects, so that pandas doesn't read text as dates or intervals."""
    if index.dtype != wanted.dtype or isinstance(index, pd.MultiIndex | pd.IntervalIndex):
        index, wanted = (pd.Index(list(i), dtype=object, tupleize_cols=False) for i in (index, wanted))
    return index.get_indexer(wanted)


def _check_ids(name: object, index: pd.Index) -> None:
    if (blank := pd.isna(index.to_numpy())).any():
        raise ValueError(f"Row {blank.argmax()} of view {name!r} has no id. Give it one, or drop it.")
    if index.has_duplicates:
        raise ValueError(
            f"View {name!r} has duplicate ids: {listing(index[index.duplicated()].unique())}. Drop or merge those rows,"
            " or pass arrays to pair rows by position."
        )


def _check_connected(ids: dict) -> None:
    first, *waiting = ids
    reached = [first]
    for name in reached:
        linked = [other for other in waiting if (_positions(ids[name], ids[other]) >= 0).any()]
        reached += linked
        waiting = [other for other in waiting if other not in linked]
    if waiting:
        other = waiting[0]
        raise ValueError(
            f"View {other!r} has no ids in common with {listing(reached)}: its ids are {listing(ids[other], 3)}, and"
            f" those of {first!r} are {listing(ids[first], 3)}. Give them the same ids, of the same type, or pass"
            " arrays to pair rows by position."
        )


def match_columns(table: Table, shape: tuple[int, ...], columns: pd.Index | None) -> tuple[Table, list[str]]:
    """The table with the columns a model was fitted on, in their order, and notes on missing and extra ones."""
    width = int(np.prod(shape))
    single = table.width == width == 1 and not (shape and table.shape)
    if columns is None or table.columns is None or single:
        if table.shape != shape and not (table.width == width and min(len(shape), len(table.shape)) <= 1):
            hint = " For a single row, pass x[None] or frame.iloc[[i]]." if (len(table), *table.shape) == shape else ""
            raise ValueError(
                f"The rows of view {table.name!r} have shape {table.shape}, but the model was fitted on rows of shape"
                f" {shape}.{hint}"
            )
        return dataclasses.replace(table, shape=shape), []

    found = _positions(table.columns, columns)
    if (found < 0).any():
        # Spaces, letter case and 1 for "1" are forgiven where that leaves one candidate.
        spare = {i: _loose(table.columns[i]) for i in np.setdiff1d(np.arange(table.width), found)}
        wanted = {i: _loose(columns[i]) for i in np.flatnonzero(found < 0)}
        uses = Counter([*spare.values(), *wanted.values()])
        by_text = {text: i for i, text in spare.items()}
        for i, text in wanted.items():
            found[i] = by_text.get(text, -1) if uses[text] == 2 else -1
    if (found < 0).all():
        hint = " For a single row, pass frame.iloc[[i]]." if not table.shape else ""
        raise ValueError(
            f"View {table.name!r} has none of the columns that the model was fitted on. It has"
            f" {listing(table.columns)}; the model has {listing(columns)}.{hint}"
        )
    notes = []
    if len(missing := columns[found < 0]):
        notes.append(
            f"View {table.name!r} lacks {count(len(missing), 'column')}, taken as missing: {listing(missing)}."
        )
    if len(extra := table.columns.delete(found[found >= 0])):
        notes.append(f"View {table.name!r} has {count(len(extra), 'extra column')}, ignored: {listing(extra)}.")
    return dataclasses.replace(table, shape=shape, picks=found, columns=columns), notes


def _loose(label: object) -> str:
    return " ".join(str(plain(label)).split()).casefold()
