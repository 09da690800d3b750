"""Pairing the rows of views by id, and their columns by name."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mvh._arrays import as_array
from mvh.data.containers import Table
from mvh.data.io.reading import fold
from mvh.data.messages import count, listing


def align(tables: Sequence[Table]) -> tuple[list[Table], list[str]]:
    """Outer-join tables on their ids, in order of first appearance. Returns them with equal rows, and notes."""
    tables = _levels_in_one_order(tables)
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
        aligned.append(dataclasses.replace(table, rows=np.append(as_array(table.rows), -1)[found], ids=joined))
    matched = int(np.all([as_array(table.rows) >= 0 for table in aligned], axis=0).sum())
    if matched == len(joined):
        return aligned, [f"All {count(matched, 'id')} matched across the views."]
    notes = [f"{matched:,} of {count(len(joined), 'id')} matched across all the views."]
    for table in aligned:
        if (absent := as_array(table.rows) < 0).any():
            notes.append(f"View {table.name!r} lacks {count(absent.sum(), 'id')}: {listing(joined[absent], 3)}.")
    if caution := _respelt_ids(aligned, joined):
        warnings.warn(caution, stacklevel=3)
        notes.append(caution)
    return aligned, notes


def _levels_in_one_order(tables: Sequence[Table]) -> list[Table]:
    """The levels of a MultiIndex match by name, where the views have the same names."""
    names: list = next((table.ids.names for table in tables if isinstance(table.ids, pd.MultiIndex)), [])
    return [
        dataclasses.replace(table, ids=table.ids.reorder_levels(names))
        if isinstance(table.ids, pd.MultiIndex)
        and table.ids.names != names
        and Counter(table.ids.names) == Counter(set(names))
        else table
        for table in tables
    ]


def _gist(label: object) -> tuple[str, ...]:
    """What is left of an id after spreadsheets and R change its case, punctuation and leading zeros, or prefix an X."""
    if isinstance(label, float):
        return (f"{label:.12g}",)
    text = re.sub(r"^x(?=\d)", "", str(label).strip().casefold())
    return tuple(word.lstrip("0") for word in re.findall(r"^-(?=\d)|\d+|[^\W\d_]+", text))


def _respelt_ids(tables: Sequence[Table], ids: pd.Index) -> str:
    """A sentence on ids that failed to match but look like the same, such as "007" and 7. They are never merged."""
    present = np.array([as_array(table.rows) >= 0 for table in tables])
    unmatched = np.flatnonzero(~present.all(axis=0))
    seen: dict[tuple[str, ...], int] = {}
    twins = []
    for row, label in zip(unmatched.tolist(), ids[unmatched], strict=True):
        first = seen.setdefault(gist := _gist(label), row)
        if gist and not (present[:, first] & present[:, row]).any():
            twins.append((first, row))
    if not twins:
        return ""
    one, other = (f"{listing([ids[row]])} in view {tables[int(present[:, row].argmax())].name!r}" for row in twins[0])
    return (
        f"{count(len(twins), 'id')} nearly matched, such as {one} and {other}, and counted as different samples."
        " If they are the same, spell them alike."
    )


def _positions(index: pd.Index, wanted: pd.Index) -> np.ndarray:
    """Where each wanted label is, or -1. As objects, so that pandas doesn't read text as dates or intervals."""
    if index.dtype != wanted.dtype or isinstance(index, pd.MultiIndex | pd.IntervalIndex):
        index, wanted = (pd.Index(list(i), dtype=object, tupleize_cols=False) for i in (index, wanted))
    return index.get_indexer(wanted)


def _check_ids(name: object, index: pd.Index) -> None:
    if isinstance(index, pd.RangeIndex):
        return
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
    # Spaces, letter case and 1 for "1" are forgiven where that leaves one candidate. The nearer spelling goes first.
    for spelling in (_tidy, fold) if (found < 0).any() else ():
        spare = {i: spelling(table.columns[i]) for i in np.setdiff1d(np.arange(table.width), found)}
        wanted = {i: spelling(columns[i]) for i in np.flatnonzero(found < 0)}
        for i, j in _sole_matches(wanted, spare):
            found[i] = j
    if (found < 0).all():
        hint = " For a single row, pass frame.iloc[[i]]." if not table.shape else ""
        if table.shape and table.ids is not None and (_positions(table.ids, columns) >= 0).any():
            hint = " Its features seem to be in rows: transpose it (--transpose)."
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


def _tidy(label: object) -> str:
    return " ".join(str(label).split()).casefold()


def _sole_matches(ours: dict[Any, str], theirs: dict[Any, str]) -> list[tuple[Any, Any]]:
    """Pairs of keys, one from each side, that have the same text and share it with no other key."""
    uses = Counter([*ours.values(), *theirs.values()])
    by_text = {text: key for key, text in theirs.items()}
    return [(key, by_text[text]) for key, text in ours.items() if text in by_text and uses[text] == 2]
