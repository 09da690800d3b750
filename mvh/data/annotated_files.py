"""Read one matrix of an AnnData or MuData file. Nothing else in it is loaded, and a sparse one stays sparse."""

import math
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from mvh.data.binary_files import raw_column, row_number
from mvh.data.cells import as_text
from mvh.data.matrix_files import matrix_frame
from mvh.data.messages import listing, suggest
from mvh.data.reading import Reading, check_cells, check_sparse_size, choose_part, fold, require
from mvh.data.row_ids import check_ids, find_column
from mvh.data.wrapping import Frame


def modalities(path: Path) -> list[str]:
    """The modalities of an .h5mu file, in the order in which they were saved."""
    with require("h5py", "anndata").File(path, "r") as file:
        if "mod" not in file:
            return []
        order = [name for name in file["mod"].attrs.get("mod-order", ()) if name in file["mod"]]
        return list(dict.fromkeys([*map(str, order), *file["mod"]]))


def read_annotated(path: Path, part: str | None, reading: Reading) -> Frame:
    """`X`, a layer, `raw` or an entry of `obsm`. In an .h5mu file the modality comes first, as in "rna/counts"."""
    read = require("anndata.io", "anndata").read_elem
    with require("h5py", "anndata").File(path, "r") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="anndata")
        group, place = _locate(file, part, reading)
        _check_size(group[place])
        values = read(group[place])
        samples = read(group["obs"])
        if place.startswith("obsm/"):
            values, features = _embedding(values, reading)
        else:
            features = read(group["raw/var" if place == "raw/X" else "var"])
    if reading.transpose:
        values, samples, features = values.T, features, samples
    ids = _ids(samples, reading)
    if features.index.has_duplicates:
        twice = features.index[features.index.duplicated()][0]
        raise ValueError(f"more than one feature is named {twice!r}. var_names_make_unique() tells them apart.")
    names = [str(name) for name in features.index]
    if isinstance(values, pd.DataFrame):  # It may have columns of several types.
        values = values.set_axis(names, axis=1).set_axis(pd.RangeIndex(len(values)) if ids is None else ids)
    return matrix_frame(values, ids, names, reading)


def _locate(file: Any, part: str | None, reading: Reading) -> tuple[Any, str]:
    """The group that holds the samples, and where in it the matrix is."""
    group = file
    default = reading.view if reading.view in list(file.get("layers", ())) else "X"
    if "mod" in file:
        modality, _, inner = (part or "").partition("/")
        if modality != "obsm" or modality in file["mod"]:
            group = file["mod"][choose_part(list(file["mod"]), modality or None, reading, "modality")]
            part = inner
    places = _places(group)
    if part in places.values():
        place = str(part)
    else:
        wanted = part or (default if default in places else None)
        layers = [name for name, place in places.items() if not place.startswith(("raw/", "obsm/"))]
        place = places[choose_part(list(places) if wanted else layers or list(places), wanted, reading, "layer")]
    if place != "X":
        reading.notes.append(f"read {place}.")
    return group, place


def _places(group: Any) -> dict[str, str]:
    """Each matrix's short name -> its path. A layer keeps its name against `raw` and `obsm`."""
    places = {"X": "X"} if "X" in group else {}
    places.update({name: f"layers/{name}" for name in group.get("layers", ())})
    others = {"raw": "raw/X"} if "raw/X" in group else {}
    for name, place in [*others.items(), *((name, f"obsm/{name}") for name in group.get("obsm", ()))]:
        places[place if name in places else name] = place
    return places


def _check_size(matrix: Any) -> None:
    if hasattr(matrix, "shape"):
        check_cells(matrix.shape[0], math.prod(matrix.shape[1:]))
    elif "shape" in matrix.attrs:
        rows, columns = map(int, matrix.attrs["shape"])
        check_sparse_size(rows, columns, len(matrix["data"]))


def _embedding(values: Any, reading: Reading) -> tuple[Any, pd.DataFrame]:
    """An entry of `obsm`, and a table like `var` that names its columns, or else numbers them."""
    if isinstance(values, pd.DataFrame):
        return values, pd.DataFrame(index=values.columns)
    if values.ndim != 2:
        values = values.reshape(len(values), -1)
    reading.numbered = True
    return values, pd.DataFrame(index=range(values.shape[1]))


def _ids(samples: pd.DataFrame, reading: Reading) -> pd.Index | None:
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
        return None
    labels = samples.index.to_series()
    note = "ids are the obs_names."
    if isinstance(reading.id, str):
        names = [str(name) for name in samples.columns]
        if fold(reading.id) in map(fold, names):
            labels = samples.iloc[:, find_column(names, reading.id)]
            note = f"ids are in obs[{labels.name!r}], as asked."
        elif fold(reading.id) not in (fold(samples.index.name), "obs_names"):
            others = f", only {listing(names)}" if names else ""
            reading.absent_id = f"obs has no column {reading.id!r}{others}.{suggest(reading.id, names)}"
    texts = as_text(raw_column(labels))
    check_ids(texts, row_number)
    reading.notes.append(note)
    return pd.Index(texts.tolist(), name=labels.name)
