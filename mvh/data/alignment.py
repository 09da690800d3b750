"""Align the rows of several views by id, and the columns of new data with the training columns by name."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mvh._arrays import as_array
from mvh.data.containers import Name, Table
from mvh.data.messages import count, fold, listing


def align(tables: Sequence[Table]) -> tuple[list[Table], list[str]]:
    """Outer-join tables on their ids, in order of first appearance. Tables without ids are paired by position.

    Args:
        tables: one table for each view.

    Returns:
        The tables, all with the same rows, and notes on how many ids matched. A row that a view lacks reads as missing.

    Raises:
        ValueError: if ids are missing or repeated, if a view shares no id with the others, or if views that must be
            paired by position cannot be.
    """
    tables = _match_index_levels(tables)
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
        positions = _positions(ids[table.name], joined) if len(table) else np.full(len(joined), -1)
        aligned.append(dataclasses.replace(table, rows=np.append(as_array(table.rows), -1)[positions], ids=joined))
    matched = int(np.all([as_array(table.rows) >= 0 for table in aligned], axis=0).sum())
    if matched == len(joined):
        return aligned, [f"All {count(matched, 'id')} matched across the views."]
    notes = [f"{matched:,} of {count(len(joined), 'id')} matched across all the views."]
    for table in aligned:
        absent = as_array(table.rows) < 0
        if absent.any():
            notes.append(f"View {table.name!r} lacks {count(absent.sum(), 'id')}: {listing(joined[absent], 3)}.")
    warning = _describe_near_matches(aligned, joined)
    if warning:
        warnings.warn(warning, stacklevel=3)
        notes.append(warning)
    return aligned, notes


def _match_index_levels(tables: Sequence[Table]) -> list[Table]:
    """Put the levels of every MultiIndex in the same order, where the views give them the same names."""
    names: list[Hashable] = next((table.ids.names for table in tables if isinstance(table.ids, pd.MultiIndex)), [])
    return [
        dataclasses.replace(table, ids=table.ids.reorder_levels(names))
        if isinstance(table.ids, pd.MultiIndex)
        and table.ids.names != names
        and Counter(table.ids.names) == Counter(set(names))
        else table
        for table in tables
    ]


def _check_ids(name: object, index: pd.Index) -> None:
    """Raise `ValueError` if an id is missing or repeated."""
    if isinstance(index, pd.RangeIndex):
        return
    blank = pd.isna(index.to_numpy())
    if blank.any():
        raise ValueError(f"Row {blank.argmax()} of view {name!r} has no id. Give it one, or drop it.")
    if index.has_duplicates:
        raise ValueError(
            f"View {name!r} has duplicate ids: {listing(index[index.duplicated()].unique())}. Drop or merge those rows,"
            " or pass arrays to pair rows by position."
        )


def _check_connected(ids: dict[Name, pd.Index]) -> None:
    """Raise `ValueError` unless every view is linked to the first through a chain of views that share ids."""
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


def _describe_near_matches(tables: Sequence[Table], ids: pd.Index) -> str:
    """Return a warning about unmatched ids that look the same, such as "007" and 7, or "" if there are none.

    Such ids are only reported. They are never merged.
    """
    present = np.array([as_array(table.rows) >= 0 for table in tables])
    unmatched = np.flatnonzero(~present.all(axis=0))
    seen: dict[tuple[str, ...], int] = {}
    pairs = []
    for row, label in zip(unmatched.tolist(), ids[unmatched], strict=True):
        normalised = _normalise_id(label)
        first = seen.setdefault(normalised, row)
        if normalised and not (present[:, first] & present[:, row]).any():
            pairs.append((first, row))
    if not pairs:
        return ""
    one, other = (f"{listing([ids[row]])} in view {tables[int(present[:, row].argmax())].name!r}" for row in pairs[0])
    return (
        f"{count(len(pairs), 'id')} nearly matched, such as {one} and {other}, and counted as different samples."
        " If they are the same, spell them alike."
    )


def _normalise_id(label: object) -> tuple[str, ...]:
    """Strip an id of what spreadsheets and R tend to alter: case, punctuation, leading zeros and a prefixed X."""
    if isinstance(label, float):
        return (f"{label:.12g}",)
    text = re.sub(r"^x(?=\d)", "", str(label).strip().casefold())
    return tuple(word.lstrip("0") for word in re.findall(r"^-(?=\d)|\d+|[^\W\d_]+", text))


def match_columns(table: Table, shape: tuple[int, ...], columns: pd.Index | None) -> tuple[Table, list[str]]:
    """Arrange a table's columns as they were in training: by name if both have names, and otherwise by position.

    Args:
        table: a view of new data.
        shape: the shape of one training row.
        columns: the names of the training columns, if they had any.

    Returns:
        The table with the training columns, and notes on the columns that it lacks, which read as missing, and on its
        extra columns, which are ignored.
    """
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

    positions = _positions(table.columns, columns)
    # Differences in spacing, case and type (1 for "1") are ignored where that leaves exactly one candidate.
    # The milder normalisation is tried first.
    for normalise in (_normalise_spaces, fold) if (positions < 0).any() else ():
        unclaimed = {i: normalise(table.columns[i]) for i in np.setdiff1d(np.arange(table.width), positions)}
        wanted = {i: normalise(columns[i]) for i in np.flatnonzero(positions < 0)}
        for i, j in _unique_matches(wanted, unclaimed):
            positions[i] = j
    if (positions < 0).all():
        hint = " For a single row, pass frame.iloc[[i]]." if not table.shape else ""
        if table.shape and table.ids is not None and (_positions(table.ids, columns) >= 0).any():
            hint = " Its features seem to be in rows: transpose it (--transpose)."
        raise ValueError(
            f"View {table.name!r} has none of the columns that the model was fitted on. It has"
            f" {listing(table.columns)}; the model has {listing(columns)}.{hint}"
        )
    notes = []
    missing = columns[positions < 0]
    if len(missing):
        notes.append(
            f"View {table.name!r} lacks {count(len(missing), 'column')}, taken as missing: {listing(missing)}."
        )
    extra = table.columns.delete(positions[positions >= 0])
    if len(extra):
        notes.append(f"View {table.name!r} has {count(len(extra), 'extra column')}, ignored: {listing(extra)}.")
    return dataclasses.replace(table, shape=shape, picks=positions, columns=columns), notes


def _positions(index: pd.Index, wanted: pd.Index) -> np.ndarray:
    """Return the position in `index` of each wanted label, or -1 if it is absent.

    Labels of different types are compared as objects, so that pandas does not parse text as dates or intervals.
    """
    if index.dtype != wanted.dtype or isinstance(index, pd.MultiIndex | pd.IntervalIndex):
        index, wanted = (pd.Index(list(i), dtype=object, tupleize_cols=False) for i in (index, wanted))
    return index.get_indexer(wanted)


def _normalise_spaces(label: object) -> str:
    return " ".join(str(label).split()).casefold()


def _unique_matches(ours: dict[Any, str], theirs: dict[Any, str]) -> list[tuple[Any, Any]]:
    """Return the pairs of keys, one from each dict, whose values are equal and occur under no other key."""
    uses = Counter([*ours.values(), *theirs.values()])
    by_text = {text: key for key, text in theirs.items()}
    return [(key, by_text[text]) for key, text in ours.items() if text in by_text and uses[text] == 2]
