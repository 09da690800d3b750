"""Read Parquet files, with the index and the categories that pandas stored, and with columns of lists."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.capacity import check_cells
from mvh.data.io.cells import as_text, is_number, raw_column
from mvh.data.io.ids import is_id_name
from mvh.data.io.reading import RawTable, Reading, folded, require, row_number
from mvh.data.io.tables import to_frame
from mvh.data.messages import count, fold, listing


def read_parquet(path: Path, part: str | None, reading: Reading) -> pd.DataFrame:
    """Read a Parquet file. An index that pandas stored in it counts as its first column."""
    metadata = require("pyarrow.parquet", "parquet").read_metadata(path)
    check_cells(metadata.num_rows, metadata.num_columns)
    from_pandas = metadata.schema.to_arrow_schema().pandas_metadata or {}
    frame = _expand_lists(_restore_categories(pd.read_parquet(path.resolve()), from_pandas), reading)
    if frame.index.nlevels > 1:
        frame = frame.reset_index()
    indexed = not isinstance(frame.index, pd.RangeIndex) or frame.index.name is not None
    if reading.transpose:
        first = frame.columns[0]
        if not indexed and (is_id_name(str(first)) or not pd.api.types.is_numeric_dtype(frame[first])):
            frame = frame.set_index(first)
        frame = frame.T.infer_objects()
        indexed = True
    names = [str(name).strip() for name in frame.columns]
    columns = [raw_column(values) for _, values in frame.items()]
    categorical = {
        name: values.dtype
        for name, (_, values) in zip(names, frame.items(), strict=True)
        if _holds_classes(name, values) and fold(name) not in folded(reading.numbers)
    }
    asked = folded(reading.text)
    reading.text = [*reading.text, *categorical]
    id_reason = None
    if indexed:
        names.insert(0, str(frame.index.name or ""))
        columns.insert(0, raw_column(frame.index.to_series()))
        if frame.index.name or frame.index.dtype.kind != "i":  # Unnamed integers may be left-over row numbers.
            id_reason = "ids are the table's column names" if reading.transpose else "ids are the table's index"
    result = to_frame(RawTable(names, columns, row_number, id_reason, literal=True), reading)
    for name, dtype in categorical.items():
        if name in result.columns and fold(name) not in asked:
            result[name] = _restore_label_dtype(result[name], dtype)
    if reading.id is None and from_pandas.get("index_columns"):
        if not indexed and isinstance(result.index, pd.RangeIndex):
            reading.row_numbers = range(frame.index.start, frame.index.stop, frame.index.step)
        reading.integer_index = indexed and not id_reason and result.index.name is None
    return result


def _restore_categories(frame: pd.DataFrame, from_pandas: dict[str, Any]) -> pd.DataFrame:
    """Restore categorical columns of numbers, which Parquet returns as plain values, from pandas' metadata."""
    for column in from_pandas.get("columns", ()):
        name = column["name"]
        if column["pandas_type"] == "categorical" and name in frame.columns and frame[name].dtype.kind in "iuf":
            ordered = bool((column["metadata"] or {}).get("ordered"))
            labels = pd.Categorical(frame[name].convert_dtypes().astype(object), ordered=ordered)
            frame[name] = labels.rename_categories(labels.categories.infer_objects())
    return frame


def _holds_classes(name: str, values: pd.Series) -> bool:
    """Return whether a column is categorical, and does not merely hold ids."""
    if values.dtype != "category":
        return False
    numbered = all(is_number(str(label)) for label in values.cat.categories)
    return bool(values.duplicated().any()) or (numbered and not is_id_name(name))


def _restore_label_dtype(labels: pd.Series, dtype: pd.CategoricalDtype) -> pd.Series:
    """Give labels that were read as text the type and the order that they have in the file."""
    texts = as_text(raw_column(dtype.categories.to_series())).tolist()
    stored = {text: label for text, label in zip(texts, dtype.categories, strict=True) if text in labels.cat.categories}
    if len(stored) < len(labels.cat.categories):
        return labels
    labels = labels.cat.reorder_categories(list(stored), ordered=dtype.ordered)
    return labels.cat.rename_categories(stored) if dtype.categories.dtype.kind in "iuf" else labels


def _expand_lists(frame: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Expand each column of equally long lists of numbers, such as embeddings, into columns. Drop other lists."""
    asked = folded(reading.text)
    nested = [name for name, values in frame.items() if _is_nested(values) and fold(name) not in asked]
    if not nested:
        return frame
    parts = []
    for name, values in frame.items():
        if name not in nested:
            parts.append(values)
            continue
        problem = _why_not_vectors(values)
        if problem:
            problem = f"column {name!r} holds lists or records, and {problem}. Give each number a column of its own."
            if all(other == name or is_id_name(str(other)) for other in frame.columns):
                raise ValueError(problem)
            reading.cautions.append(f"{problem} It was left out.")
        else:
            parts.append(_lists_to_columns(values))
            reading.notes.append(f"the lists in column {name!r} became the columns {listing(parts[-1].columns, 2)}.")
    return pd.concat(parts, axis=1) if parts else frame[[]]


def _is_nested(values: pd.Series) -> bool:
    first = next(iter(values.dropna()), None) if values.dtype.kind == "O" else None
    return isinstance(first, np.ndarray | list | dict)


def _why_not_vectors(values: pd.Series) -> str:
    """Return the reason why a column of collections is not a matrix, or an empty string if it is one."""
    rows = np.flatnonzero(values.notna()).tolist()
    cells = [np.asarray(cell) for cell in values.dropna().to_numpy()]
    for i, cell in zip(rows, cells, strict=True):
        if cell.ndim != 1 or cell.dtype.kind not in "biuf" or not cell.size:
            return f"{row_number(i)} is no list of numbers"
        if len(cell) != len(cells[0]):
            return f"{row_number(i)} has {count(len(cell), 'number')} where {row_number(rows[0])} has {len(cells[0])}"
    return ""


def _lists_to_columns(values: pd.Series) -> pd.DataFrame:
    vectors = values.dropna().tolist()
    width = len(vectors[0])
    check_cells(len(values), width)
    matrix = np.full((len(values), width), np.nan)
    matrix[values.notna().to_numpy()] = vectors
    return pd.DataFrame(matrix, values.index, [f"{values.name}_{j}" for j in range(width)])
