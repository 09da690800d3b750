"""Read people's files into views."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from mvh.data.binary_files import read_parquet
from mvh.data.delimited import read_delimited
from mvh.data.layout import find_table
from mvh.data.matrix_files import read_annotated, read_matrix_market, read_numpy
from mvh.data.messages import count, listing, suggest
from mvh.data.pairing import check_pairing
from mvh.data.reading import Reading, fold
from mvh.data.tables import to_frame
from mvh.data.views import Views
from mvh.data.workbooks import read_workbook
from mvh.data.wrapping import Frame

T = TypeVar("T")
PerView: TypeAlias = T | Mapping[str, T]
Paths = Mapping[str, str | os.PathLike[str]]

_WORKBOOKS = (".xlsx", ".xlsm")
_ARRAYS = (".npy", ".npz", ".mtx")
_CONTAINERS = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".npy": read_numpy,
    ".npz": read_numpy,
    ".mtx": read_matrix_market,
    ".h5ad": read_annotated,
    ".h5mu": read_annotated,
}
_WITH_PARTS = (*_WORKBOOKS, ".npz", ".h5ad", ".h5mu")
_FOREIGN = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".mat", ".rds", ".pkl", ".zip", ".mvh")


def read_views(
    paths: Paths,
    *,
    id: PerView[str | bool | None] = None,
    transpose: PerView[bool] = False,
    header: PerView[int | None] = None,
    decimal: PerView[str | None] = None,
    encoding: PerView[str | None] = None,
    text: PerView[str | Sequence[str]] = (),
) -> Views:
    """Read one file per view into DataFrames indexed by sample id.

    Every option is one value for all files, or a dict of view name -> value. Each DataFrame's `attrs["notes"]`
    says how it was read. Whatever is left out or assumed raises a `UserWarning`, and a file that could mean
    two things raises a `ValueError` naming the option that settles it. Models read a sparse file or an .npy file a few
    rows at a time; its DataFrame is built only by `views[name]`.

    Args:
        paths: view name -> CSV or TSV (also compressed), xlsx, Parquet, npy, npz, mtx, h5ad or h5mu file.
            `"book.xlsx:Sheet2"` picks a sheet, array, layer or modality.
        id: the column of ids, or False to pair rows by position. By default it is the first column if its
            header is blank or id-like, or its values are unique text.
        transpose: whether features are in rows.
        header: the header's row number, from 1, or 0 if there is none. By default it is found.
        decimal: `"."` or `","`. By default the numbers themselves tell.
        encoding: a text file's encoding, if it is not Unicode or Windows-1252.
        text: columns to read as categories whatever they hold.
    """
    options = {"id": id, "transpose": transpose, "header": header, "decimal": decimal, "encoding": encoding}
    return read_all(paths, readings_for(paths, text=text, **options))


def readings_for(paths: Paths, **options: Any) -> dict[str, Reading]:
    """Check the options of `read_views`, and deal them out to the views."""
    if not isinstance(paths, Mapping) or not paths:
        raise ValueError("Give a dict of view name -> path, such as {'rna': 'rna.csv'}.")
    readings = {view: Reading(view) for view in paths}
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
    """Read every file, and check that their rows can be paired."""
    asked = [name for reading in readings.values() for name in reading.text if name not in reading.features]
    frames = {}
    for view, path in paths.items():
        frames[view] = _read(os.fspath(path), readings[view])
    columns = [name for frame in frames.values() for name in frame.columns]
    for name in asked:
        if fold(name) not in map(fold, columns):
            raise ValueError(f"No file has the column {name!r} to read as text.{suggest(name, columns)}")
    arrays = [view for view, path in paths.items() if _suffix(split_part(os.fspath(path))[0]) in _ARRAYS]
    check_pairing(frames, readings, arrays)
    views = Views(frames)
    views._notes[:0] = [note for frame in frames.values() for note in frame.attrs["notes"]]  # for a model's notes_
    return views


def split_part(source: str) -> tuple[Path, str | None]:
    """Separate "book.xlsx:Sheet2" into the file and the part of it."""
    file, _, part = source.rpartition(":")
    if file.lower().endswith(_WITH_PARTS) and not os.path.exists(source):
        return Path(file).expanduser(), part
    return Path(source).expanduser(), None


def _suffix(path: Path) -> str:
    return ".mtx" if path.name.lower().endswith(".mtx.gz") else path.suffix.lower()


def _read(source: str, reading: Reading) -> Frame:
    path, part = split_part(source)
    suffix = _suffix(path)
    if not path.exists():
        near = suggest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
        raise FileNotFoundError(f"{path}: there is no such file.{near}")
    try:
        if path.is_dir():
            raise ValueError("it is a folder. Name a file.")
        if path.is_file() and not path.stat().st_size:
            raise ValueError("the file is empty.")
        if suffix in _FOREIGN:
            raise ValueError(f"{suffix} files can't be read as tables. Save it as CSV, xlsx or Parquet.")
        if suffix in _CONTAINERS:
            frame = _binary(_CONTAINERS[suffix], path, part, reading)
        else:
            grid = (
                _binary(read_workbook, path, part, reading) if suffix in _WORKBOOKS else read_delimited(path, reading)
            )
            frame = to_frame(find_table(grid, reading), reading)
        _check_numbered(frame, reading)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error.__cause__
    frame.attrs["notes"] = [f"{source}: {note}" for note in (*reading.notes, *reading.cautions)]
    for caution in reading.cautions:
        warnings.warn(f"{source}: {caution}", stacklevel=4)
    return frame


def _check_numbered(frame: Frame, reading: Reading) -> None:
    """Without names, a column more or less would shift the others onto the wrong features."""
    if reading.numbered and reading.features and list(frame.columns) != list(reading.features):
        raise ValueError(
            f"its columns have no names, so they go by position: {count(frame.shape[1], 'column')}"
            f" ({listing(frame.columns, 3)}). The model has {len(reading.features):,} ({listing(reading.features, 3)})."
            " Lay the file out as in training, or give its header's row number with header= (--header)."
        )


def _binary(reader: Any, path: Path, part: str | None, reading: Reading) -> Any:
    try:
        return reader(path, part, reading)
    except (ValueError, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # each library reports a broken file in its own way
        raise ValueError(
            f"it is damaged, protected by a password, or not a {path.suffix} file ({type(error).__name__}: {error})."
        ) from error
