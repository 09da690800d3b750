"""`read_views`: choose a reader for each file, and check that the rows of the files can be paired safely."""

import itertools
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from mvh.data.containers import Frame, Table
from mvh.data.io.ids import BY_POSITION, is_id_name
from mvh.data.io.layout import find_table
from mvh.data.io.matrices import read_matrix_market, read_numpy
from mvh.data.io.parquet import read_parquet
from mvh.data.io.reading import Reading, folded, option
from mvh.data.io.single_cell import feature_types, files_beside, matrices_in, modalities, read_annotated, read_tenx
from mvh.data.io.tables import to_frame
from mvh.data.io.text import read_delimited
from mvh.data.io.workbooks import read_workbook
from mvh.data.messages import count, fold, listing, suggest
from mvh.data.views import Views

Frames = dict[str, Frame]

T = TypeVar("T")
PerView: TypeAlias = T | Mapping[str, T]
Paths = Mapping[str, str | os.PathLike[str]]

_WORKBOOKS = (".xlsx", ".xlsm")
_ARRAYS = (".npy", ".npz", ".mtx")
_READERS: dict[str, Callable[[Path, str | None, Reading], Frame]] = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".npy": read_numpy,
    ".npz": read_numpy,
    ".mtx": read_matrix_market,
    ".h5ad": read_annotated,
    ".h5mu": read_annotated,
}
_WITH_PARTS = (*_WORKBOOKS, ".npz", ".h5ad", ".h5mu", ".h5", ".mtx", ".mtx.gz")
_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".mat", ".rds", ".pkl", ".zip", ".mvh")


def read_views(
    paths: Paths | str | os.PathLike[str],
    *,
    id: PerView[str | bool | None] = None,
    transpose: PerView[bool] = False,
    header: PerView[int | None] = None,
    decimal: PerView[str | None] = None,
    encoding: PerView[str | None] = None,
    text: PerView[str | Sequence[str]] = (),
) -> Views:
    """Read one file for each view into DataFrames indexed by sample id.

    Every option is either one value for all the files, or a dict of view name -> value. Each DataFrame's
    `attrs["notes"]` says how it was read. Whatever is left out or assumed raises a `UserWarning`. Models read a sparse
    file or an .npy file a few rows at a time, and its DataFrame is built only when `views[name]` asks for it.

    Args:
        paths: view name -> a CSV or TSV (also compressed), xlsx, Parquet, npy, npz, mtx, h5ad or h5mu file, or a 10x
            Genomics folder or h5 file. `"book.xlsx:Sheet2"` picks a sheet, array, layer, modality or feature type. In
            place of the dict, a single h5mu or 10x path gives a view for each modality or feature type.
        id: the name of the column of ids, or False to pair rows by position. By default it is the first column, if that
            column's header is blank or looks like an id's, or if its values are unique text.
        transpose: whether the features are in rows.
        header: the header's row number, counted from 1, or 0 if there is no header. By default it is detected.
        decimal: the decimal mark, `"."` or `","`. By default it is inferred from the numbers.
        encoding: a text file's encoding, if it is neither Unicode nor Windows-1252.
        text: columns to read as categories whatever they hold. Among other words, `NA` is then a class.

    Returns:
        The views, with their rows joined by id.

    Raises:
        ValueError: if a file is malformed or ambiguous. The message names the option that settles an ambiguity.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "clinic.csv")
        ...     _ = path.write_text("id;weight\\na;61,5\\nb;70,25\\n")
        ...     views = read_views({"clinic": path})
        >>> views["clinic"]["weight"].to_dict()
        {'a': 61.5, 'b': 70.25}
    """
    if isinstance(paths, str | os.PathLike):
        paths = dict.fromkeys(views_in(os.fspath(paths)), paths)
    options = {"id": id, "transpose": transpose, "header": header, "decimal": decimal, "encoding": encoding}
    return read_all(paths, readings_for(paths, text=text, **options))


def readings_for(paths: Paths, **options: Any) -> dict[str, Reading]:
    """Validate the options of `read_views`, and return each view's own options as a `Reading`."""
    if not isinstance(paths, Mapping) or not paths:
        raise ValueError("Give a dict of view name -> path, such as {'rna': 'rna.csv'}, or one .h5mu or 10x path.")
    parsed: dict[str, Any] = {}
    readings = {view: Reading(view, parsed=parsed) for view in paths}
    for name, value in options.items():
        for view, setting in (value if isinstance(value, Mapping) else dict.fromkeys(paths, value)).items():
            if view not in readings:
                raise ValueError(f"{name} names the view {view!r}, which has no file.{suggest(view, list(paths))}")
            setattr(readings[view], name, setting)
    for reading in readings.values():
        reading.text = [reading.text] if isinstance(reading.text, str) else list(reading.text)
        if reading.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {reading.decimal!r}.")
        if not (reading.header is None or (isinstance(reading.header, int) and reading.header >= 0)):
            raise ValueError(f"header must be a row number from 1, or 0 for no header, not {reading.header!r}.")
        if not (reading.id is None or reading.id is False or isinstance(reading.id, str)):
            raise ValueError(f"id must be a column's name, or False to pair rows by position, not {reading.id!r}.")
        if reading.transpose not in (True, False):
            raise ValueError("transpose must be True, False, or a dict such as {'rna': True}.")
    return readings


def read_all(paths: Paths, readings: Mapping[str, Reading]) -> Views:
    """Read every file with its options, check that the rows can be paired, and join them."""
    asked = [name for reading in readings.values() for name in reading.text if name not in reading.features]
    frames = {}
    for view, path in paths.items():
        frames[view] = _read(os.fspath(path), readings[view])
    columns = [name for frame in frames.values() for name in frame.columns]
    for name in asked:
        if fold(name) not in folded(columns):
            raise ValueError(f"No file has the column {name!r} to read as text.{suggest(name, columns)}")
    _check_absent_ids(paths, readings)
    _check_pairing(frames, readings, _views_that_borrow_ids(paths, frames))
    for view, reading in readings.items():
        frames[view].attrs["notes"] = [f"{os.fspath(paths[view])}: {note}" for note in reading.notes + reading.cautions]
    views = Views(frames)
    # A model that is fitted to these views reports the notes in its `notes_`.
    views._notes[:0] = [note for frame in frames.values() for note in frame.attrs["notes"]]
    return views


def views_in(source: str) -> list[str]:
    """List the modalities of an .h5mu file or the feature types of 10x data.

    The list is empty for any other file, and for a source that already names one part.
    """
    path, part = split_part(source)
    if part is not None:
        return []
    _check_exists(path)
    try:
        if _suffix(path) == ".h5mu":
            return _call_reader(modalities, path)
        return _call_reader(feature_types, path) if _is_tenx(path) else []
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error.__cause__


def files_of(source: str) -> list[Path]:
    """List every file that reading `source` may open."""
    path, _ = split_part(source)
    if not _is_tenx(path):
        return [path]
    matrices = matrices_in(path) if path.is_dir() else [path]
    return [path, *matrices, *(file for matrix in matrices for file in files_beside(matrix).values())]


def split_part(source: str) -> tuple[Path, str | None]:
    """Split a source such as "book.xlsx:Sheet2" into the path and the part, which is None if it names none."""
    file, _, part = source.rpartition(":")
    is_drive = re.fullmatch("[A-Za-z]", file) and part.startswith(("/", "\\"))
    has_parts = file.lower().endswith(_WITH_PARTS) or (os.path.isdir(os.path.expanduser(file)) and not is_drive)
    if has_parts and not os.path.exists(os.path.expanduser(source)):
        return Path(file).expanduser(), part
    return Path(source).expanduser(), None


def _read(source: str, reading: Reading) -> Frame:
    """Read one file with the reader for its format. Errors and warnings are prefixed with the file's name."""
    path, part = split_part(source)
    suffix = _suffix(path)
    _check_exists(path)
    try:
        if path.is_file() and not path.stat().st_size:
            raise ValueError("the file is empty.")
        if _is_tenx(path):
            frame = _call_reader(read_tenx, path, part, reading)
        elif suffix in _UNSUPPORTED:
            raise ValueError(f"{suffix} files can't be read as tables. Save it as CSV, xlsx or Parquet.")
        elif suffix in _READERS:
            frame = _call_reader(_READERS[suffix], path, part, reading)
        elif suffix in _WORKBOOKS:
            frame = to_frame(find_table(_call_reader(read_workbook, path, part, reading), reading), reading)
        else:
            frame = to_frame(find_table(read_delimited(path, reading), reading), reading)
        _check_unnamed_columns(frame, reading)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error.__cause__
    for caution in reading.cautions:
        warnings.warn(f"{source}: {caution}", stacklevel=4)
    return frame


def _call_reader(reader: Callable[..., T], path: Path, *arguments: Any) -> T:
    """Call the reader of a binary format, and report a damaged file as a `ValueError`."""
    try:
        return reader(path, *arguments)
    except (ValueError, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Each library reports a damaged file in its own way.
        raise ValueError(
            f"it is damaged, protected by a password, or not a {path.suffix or '10x'} file "
            f"({type(error).__name__}: {error})."
        ) from error


def _suffix(path: Path) -> str:
    return ".mtx" if path.name.lower().endswith(".mtx.gz") else path.suffix.lower()


def _is_tenx(path: Path) -> bool:
    return path.is_dir() or _suffix(path) == ".h5" or (_suffix(path) == ".mtx" and "barcodes" in files_beside(path))


def _check_exists(path: Path) -> None:
    if not path.exists():
        near = suggest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
        raise FileNotFoundError(f"{path}: there is no such file.{near}")


def _check_unnamed_columns(frame: Frame, reading: Reading) -> None:
    """Require a file without column names to have exactly the columns that a fitted model expects.

    One column more or fewer would shift the others onto the wrong features.
    """
    if reading.numbered and reading.features and list(frame.columns) != list(reading.features):
        raise ValueError(
            f"its columns have no names, so they go by position: {count(frame.shape[1], 'column')}"
            f" ({listing(frame.columns, 3)}). The model has {len(reading.features):,} ({listing(reading.features, 3)})."
            " Lay the file out as in training, or give its header's row number with header= (--header)."
        )


def _check_absent_ids(paths: Paths, readings: Mapping[str, Reading]) -> None:
    """Allow a file with ids of its own to lack the column that `id` names, but only if another file has that column."""
    found = [reading.id for reading in readings.values() if not reading.absent_id]
    for view, reading in readings.items():
        if reading.absent_id and reading.id not in found:
            raise ValueError(f"{paths[view]}: {reading.absent_id} Without id= (--id), the file's own ids are used.")
        if reading.absent_id:
            reading.cautions.append(f"{reading.absent_id} The file's own ids are used.")
            warnings.warn(f"{paths[view]}: {reading.cautions[-1]}", stacklevel=4)


def _views_that_borrow_ids(paths: Paths, frames: Mapping[str, Frame]) -> list[str]:
    """List the views without ids that may take the other views' ids by position.

    These are the array formats. If all the ids come from .mtx files, they are all the views without ids.
    """
    suffixes = {view: _suffix(split_part(os.fspath(path))[0]) for view, path in paths.items()}
    without_ids = [view for view in paths if isinstance(frames[view].index, pd.RangeIndex)]
    if {suffixes[view] for view in paths if view not in without_ids} == {".mtx"}:
        return without_ids
    return [view for view in without_ids if suffixes[view] in _ARRAYS]


def _check_pairing(frames: Frames, readings: Mapping[str, Reading], arrays: Collection[str]) -> None:
    """Raise `ValueError` if the rows of the files cannot be paired safely.

    The views in `arrays` have no ids. They are given those of the other views, provided that those all list the same
    ids in the same order.
    """
    _use_row_numbers_as_ids(frames, readings, arrays)
    for pair in itertools.combinations(frames, 2):
        _check_overlooked_ids(*pair, frames, readings)
    with_ids = {view: frame for view, frame in frames.items() if not isinstance(frame.index, pd.RangeIndex)}
    without_ids = [view for view in frames if view not in with_ids]
    if without_ids and with_ids:
        index = next(iter(with_ids.values())).index
        if not set(without_ids) <= set(arrays) or not all(frame.index.equals(index) for frame in with_ids.values()):
            raise ValueError(
                f"There are ids in {listing(with_ids)} but none in {listing(without_ids)}. Name the column of ids with "
                "id= (--id), or pair all rows by position with id=False (--no-id)."
            )
    if without_ids and len({len(frame) for frame in frames.values()}) > 1:
        sizes = ", ".join(f"{view!r} has {len(frame):,}" for view, frame in frames.items())
        raise ValueError(f"Rows without ids are paired by position, but their numbers differ: {sizes}.")
    for view in without_ids if with_ids else ():
        frames[view].index = index
    for view, frame in with_ids.items():
        others = [other for name, other in with_ids.items() if name != view]
        if others and not any(frame.index.isin(other.index).any() for other in others):
            seems_transposed = any(
                frame.columns.isin([*other.index, *other.columns]).mean() > 0.5 or frame.index.isin(other.columns).any()
                for other in others
            )
            hint = " If a file has features in rows, pass transpose=True (--transpose, or --transpose-view VIEW)."
            raise ValueError(
                f"No id in {view!r} ({listing(frame.index, 3)}) is in another file ({listing(others[0].index, 3)})."
                + (hint if seems_transposed else " Name the column of ids with id= (--id).")
            )


def _use_row_numbers_as_ids(frames: Frames, readings: Mapping[str, Reading], arrays: Collection[str]) -> None:
    """Use the row numbers that pandas stored in Parquet files as ids, if the files are slices of a larger table."""
    ranges = {view: rows for view in frames if (rows := readings[view].row_numbers) is not None}
    others = [frame.index for view, frame in frames.items() if view not in ranges and view not in arrays]
    if any(index.name is not None for index in others):
        # Another file has real ids. They may be small integers too, but must not be matched with row numbers.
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
    """Detect a column of ids that two files share, but that is not being used to pair their rows.

    Such a column has no repeats, and mostly the same values in both files. It is an error if the files list those
    values in different orders, and otherwise a warning if the column is read as a feature.
    """
    theirs = {fold(name): values for name, values in readings[other].possible_ids.items()}
    for name, values in readings[one].possible_ids.items():
        if fold(name) not in theirs:
            continue
        a = pd.Series(values, frames[one].index)
        b = pd.Series(theirs[fold(name)], frames[other].index)
        a = a[a != ""]
        b = b[b != ""]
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


def ids_among_features(tables: Iterable[Table]) -> Iterator[str]:
    """Yield a warning for each integer column that seems to hold the ids of a DataFrame indexed by row number.

    Such a column has no repeated value, and either has a name like an id's or shares its name and most of its values
    with a column of another view.
    """
    first_seen: dict[str, pd.Series] = {}
    for table in tables:
        frame = table.values
        if not isinstance(frame, pd.DataFrame) or frame.index.dtype.kind != "i" or frame.index.name is not None:
            continue
        for position in np.flatnonzero([dtype.kind in "iu" for dtype in table.dtypes] if len(frame) > 4 else []):
            name = table.column(position)
            values = frame.iloc[:, position]
            if isinstance(name, str) and values.is_unique:
                namesake = first_seen.setdefault(fold(name), values)
                if is_id_name(name) or (namesake is not values and values.isin(namesake).mean() > 0.5):
                    yield (
                        f"Column {name!r} of view {table.name!r} seems to hold ids, but is used as a feature, and rows"
                        f" are paired by the index. Use set_index({name!r})."
                    )
