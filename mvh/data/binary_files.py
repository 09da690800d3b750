"""Read Parquet files."""

from pathlib import Path

import numpy as np
import pandas as pd

from mvh.data.reading import TEXT, RawTable, Reading, check_cells, require
from mvh.data.row_ids import is_id_name
from mvh.data.tables import to_frame


def read_parquet(path: Path, part: str | None, reading: Reading) -> pd.DataFrame:
    """A Parquet file. An index that pandas stored in it counts as its first column."""
    size = require("pyarrow.parquet", "parquet").read_metadata(path)
    check_cells(size.num_rows, size.num_columns)
    frame = pd.read_parquet(path.resolve())
    if frame.index.nlevels > 1:
        frame = frame.reset_index()
    indexed = not isinstance(frame.index, pd.RangeIndex) or frame.index.name is not None
    if reading.transpose:
        first = frame.columns[0]
        if not indexed and (is_id_name(str(first)) or not pd.api.types.is_numeric_dtype(frame[first])):
            frame = frame.set_index(first)
        frame, indexed = frame.T.infer_objects(), True
    names = [str(name).strip() for name in frame.columns]
    columns = [raw_column(values) for _, values in frame.items()]
    coded = [name for name, values in frame.items() if values.dtype == "category" and values.duplicated().any()]
    reading.text = [*reading.text, *map(str, coded)]
    keyed = None
    if indexed:
        names.insert(0, str(frame.index.name or ""))
        columns.insert(0, raw_column(frame.index.to_series()))
        if frame.index.name or frame.index.dtype.kind != "i":  # bare integers may be left-over row numbers
            keyed = "ids are the table's column names" if reading.transpose else "ids are the table's index"
    return to_frame(RawTable(names, columns, row_number, keyed), reading)


def row_number(i: int) -> str:
    """Where a sample is, for a message."""
    return f"row {i + 1}"


def raw_column(values: pd.Series) -> np.ndarray:
    """A column as a `RawTable` holds it: numbers, or else text."""
    if values.dtype.kind in "iu" and not values.hasnans:
        return values.to_numpy(dtype=f"{values.dtype.kind}8")  # long ids don't survive float64
    if values.dtype.kind in "iufb":
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    texts = ["" if gap else str(value).strip() for value, gap in zip(values, values.isna(), strict=True)]
    return np.array(texts, dtype=TEXT)
