"""Checks on how the rows of several files or tables pair up."""

import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from mvh.data.containers import Table
from mvh.data.messages import listing
from mvh.data.reading import Reading, fold, option
from mvh.data.row_ids import BY_POSITION, is_id_name
from mvh.data.wrapping import Frame

Frames = dict[str, Frame]


def check_pairing(frames: Frames, readings: Mapping[str, Reading], arrays: Collection[str]) -> None:
    """Refuse files whose rows can't be paired safely. The views in `arrays` take the ids that all the others list."""
    _key_by_row_numbers(frames, readings, arrays)
    for pair in itertools.combinations(frames, 2):
        _check_overlooked_ids(*pair, frames, readings)
    keyed = {view: frame for view, frame in frames.items() if not isinstance(frame.index, pd.RangeIndex)}
    plain = [view for view in frames if view not in keyed]
    if plain and keyed:
        index = next(iter(keyed.values())).index
        if not set(plain) <= set(arrays) or not all(frame.index.equals(index) for frame in keyed.values()):
            raise ValueError(
                f"There are ids in {listing(keyed)} but none in {listing(plain)}. Name the column of ids with "
                "id= (--id), or pair all rows by position with id=False (--no-id)."
            )
    if plain and len({len(frame) for frame in frames.values()}) > 1:
        sizes = ", ".join(f"{view!r} has {len(frame):,}" for view, frame in frames.items())
        raise ValueError(f"Rows without ids are paired by position, but their numbers differ: {sizes}.")
    for view in plain if keyed else ():
        frames[view].index = index
    for view, frame in keyed.items():
        others = [other for name, other in keyed.items() if name != view]
        if others and not any(frame.index.isin(other.index).any() for other in others):
            turned = any(
                frame.columns.isin([*other.index, *other.columns]).mean() > 0.5 or frame.index.isin(other.columns).any()
                for other in others
            )
            hint = " If a file has features in rows, pass transpose=True (--transpose, or --transpose-view VIEW)."
            raise ValueError(
                f"No id in {view!r} ({listing(frame.index, 3)}) is in another file ({listing(others[0].index, 3)})."
                + (hint if turned else " Name the column of ids with id= (--id).")
            )


def ids_among_features(tables: Iterable[Table]) -> Iterator[str]:
    """A sentence on each column of integers that seems to name the rows of a DataFrame indexed by row number."""
    keys: dict[str, pd.Series] = {}
    for table in tables:
        frame = table.values
        if not isinstance(frame, pd.DataFrame) or frame.index.dtype.kind != "i" or frame.index.name is not None:
            continue
        for position in np.flatnonzero([dtype.kind in "iu" for dtype in table.dtypes] if len(frame) > 4 else []):
            name = table.column(position)
            if isinstance(name, str) and (values := frame.iloc[:, position]).is_unique:
                twin = keys.setdefault(fold(name), values)
                if is_id_name(name) or (twin is not values and values.isin(twin).mean() > 0.5):
                    yield (
                        f"Column {name!r} of view {table.name!r} seems to hold ids, but is used as a feature, and rows"
                        f" are paired by the index. Use set_index({name!r})."
                    )


def _key_by_row_numbers(frames: Frames, readings: Mapping[str, Reading], arrays: Collection[str]) -> None:
    """Make ids of the row numbers that pandas stored in Parquet files, if those are slices of a larger table."""
    ranges = {view: rows for view in frames if (rows := readings[view].row_numbers) is not None}
    others = [frame.index for view, frame in frames.items() if view not in ranges and view not in arrays]
    if any(index.name is not None for index in others):  # Real ids may be small numbers too, but aren't these.
        return
    by_position = any(isinstance(index, pd.RangeIndex) for index in others)
    if by_position and len(set(ranges.values())) == 1:
        return
    sliced = any(rows != range(len(rows)) for rows in ranges.values())
    if not sliced and not any(reading.integer_index for reading in readings.values()):
        return
    for view, rows in ranges.items():
        frames[view].index = pd.Index([str(row) for row in rows[: len(frames[view])]])
        notes = readings[view].notes
        notes[notes.index(BY_POSITION)] = f"ids are the row numbers of the table's index, from {rows[0]}."


def _check_overlooked_ids(one: str, other: str, frames: Frames, readings: Mapping[str, Reading]) -> None:
    """A column that two files share, with much the same unrepeated values in both, names the samples."""
    theirs = {fold(name): values for name, values in readings[other].possible_ids.items()}
    for name, values in readings[one].possible_ids.items():
        if fold(name) not in theirs:
            continue
        a, b = pd.Series(values, frames[one].index), pd.Series(theirs[fold(name)], frames[other].index)
        a, b = a[a != ""], b[b != ""]
        if a.isin(b).sum() <= min(len(a), len(b)) / 2:
            continue
        finding = f"Column {name!r} seems to name the samples in {one!r} and {other!r}"
        rows = a.index.intersection(b.index)
        if (a.loc[rows] != b.loc[rows]).any():
            raise ValueError(
                f"{finding}, and their orders differ. Pass {option('id', name)} to join them by it, or id=False"
                " (--no-id) to pair rows by position."
            )
        if name in frames[one].columns:
            warnings.warn(
                f"{finding}, but is read as a feature. To join by it, pass {option('id', name)}.", stacklevel=5
            )
