"""Read one matrix of an AnnData or MuData file. Nothing else in it is loaded, and a sparse one stays sparse.

Read the counts that 10x Genomics' Cell Ranger writes: a folder with a matrix, barcodes and features, or an .h5.
"""

import math
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mvh.data.containers import Frame
from mvh.data.io.cells import as_text
from mvh.data.io.headers import check_ids, find_column
from mvh.data.io.matrices import load_matrix_market, matrix_frame
from mvh.data.io.parquet import raw_column, row_number
from mvh.data.io.reading import TEXT, Reading, check_cells, check_sparse_size, choose_part, fold, require
from mvh.data.io.text import read_text
from mvh.data.messages import count, listing, suggest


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


_VIEW_NAMES = {"Gene Expression": "rna", "Antibody Capture": "adt", "Peaks": "atac", "CRISPR Guide Capture": "crispr"}
# GEO puts a sample's name before each file's, as in GSM1_matrix.mtx.gz.
_MATRIX = re.compile(r"(.*)matrix\.mtx(\.gz)?", re.I)
_LISTS = {"barcodes": ("barcodes.tsv",), "features": ("features.tsv", "genes.tsv", "peaks.bed")}


@dataclass
class Feature:
    """A row of the matrix: a gene, an antibody or a peak."""

    id: str
    symbol: str
    type: str = "Gene Expression"


def matrices_in(folder: Path) -> list[Path]:
    """The matrix files of a folder. Of a file and its gzipped copy, only the first is listed."""
    found: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if not file.name.startswith(".") and (match := _MATRIX.fullmatch(file.name)):
            found.setdefault(match[1], file)
    return list(found.values())


def files_beside(matrix: Path) -> dict[str, Path]:
    """The "barcodes" and "features" files that belong to a matrix file, where they exist."""
    match = _MATRIX.fullmatch(matrix.name)
    if match is None:
        return {}
    found: dict[str, Path] = {}
    for role, names in _LISTS.items():
        files = (matrix.with_name(match[1] + name + packed) for name in names for packed in (match[2] or "", "", ".gz"))
        if file := next(filter(Path.is_file, files), None):
            found[role] = file
    return found


def feature_types(path: Path) -> list[str]:
    """A view's name for each type of feature in the data."""
    return list(dict.fromkeys(_view_name(feature.type) for feature in _features(path, Reading(""))))


def read_tenx(path: Path, part: str | None, reading: Reading) -> Frame:
    """Cells by the features of the type that `part` or the view's name gives, or else by all the features."""
    if str(path) not in reading.parsed:
        reading.parsed[str(path)] = _load(path, reading)
    matrix, barcodes, features = reading.parsed[str(path)]
    numbers = [str(j) for j in range(matrix.shape[1])]
    if (not features and part is None) or list(reading.features) == numbers:  # or a model fitted on the bare matrix
        reading.numbered = True
        names = numbers
    else:
        columns = _choose_columns(features, part, reading)
        names = _distinct_names([features[j] for j in columns], reading)
        matrix = matrix if len(columns) == len(features) else matrix[:, columns]
    return matrix_frame(matrix, _ids_tenx(barcodes, reading), names, reading)


def _load(path: Path, reading: Reading) -> tuple[Any, list[str], list[Feature]]:
    """The counts with a cell in each row, the barcodes, and the features."""
    features = _features(path, reading)
    if _is_hdf5(path):
        with require("h5py", "anndata").File(path, "r") as file:
            group = _matrix_group(file)
            barcodes = _strings(group["barcodes"])
            shape = tuple(map(int, group["shape"][:]))
            check_sparse_size(shape[1], shape[0], len(group["data"]))
            matrix = sparse.csc_array((group["data"][:], group["indices"][:], group["indptr"][:]), shape=shape)
        matrix.check_format()  # SciPy trusts a file's indices.
    else:
        file = _matrix_file(path)
        barcodes = [row[0] for row in _rows(files_beside(file)["barcodes"], reading)]
        matrix = load_matrix_market(file)
    # Cell Ranger puts the features in rows. Some programs that copy its layout put the cells there.
    for cells in (matrix.T, matrix):
        if cells.shape[0] == len(barcodes) and len(features) in (0, cells.shape[1]):
            return sparse.csr_array(cells), barcodes, features
    raise ValueError(
        f"the matrix is {matrix.shape[0]:,} by {matrix.shape[1]:,}, but {count(len(features), 'feature')} and"
        f" {count(len(barcodes), 'barcode')} are listed. The lists must come from the same run, and have no header."
    )


def _features(path: Path, reading: Reading) -> list[Feature]:
    if _is_hdf5(path):
        with require("h5py", "anndata").File(path, "r") as file:
            group = _matrix_group(file)
            new = ("features/id", "features/name", "features/feature_type")
            fields = new if "features" in group else ("genes", "gene_names")
            return [Feature(*row) for row in zip(*(_strings(group[name]) for name in fields), strict=True)]
    listed = files_beside(_matrix_file(path)).get("features")
    if listed is None:
        return []
    rows = _rows(listed, reading)
    if ".bed" in listed.suffixes:
        return [Feature(peak, peak, "Peaks") for peak in (f"{row[0]}:{row[1]}-{row[2]}" for row in rows)]
    return [Feature(*row[:3]) if len(row) > 1 else Feature(row[0], row[0]) for row in rows]


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() == ".h5" and not path.is_dir()


def _matrix_group(file: Any) -> Any:
    """Cell Ranger calls it "matrix" since version 3, and named it after the genome before."""
    names = [name for name in file if f"{name}/barcodes" in file and f"{name}/indptr" in file]
    if not names:
        raise ValueError("it holds no 10x feature-barcode matrix. If it is AnnData or MuData, name it .h5ad or .h5mu.")
    if len(names) > 1:
        raise ValueError(f"it has a matrix for each of the genomes {listing(names)}. Name one genome's folder instead.")
    return file[names[0]]


def _strings(dataset: Any) -> list[str]:
    return dataset.asstr("utf-8")[:].tolist()


def _matrix_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    matrices = matrices_in(path)
    if not matrices:
        raise ValueError("it is a folder, with no 10x matrix.mtx in it. Name a file, or the folder that has one.")
    if len(matrices) > 1:
        raise ValueError(f"it is a folder with several matrices: {listing(file.name for file in matrices)}. Name one.")
    if "barcodes" not in files_beside(matrices[0]):
        raise ValueError(f"it has no barcodes.tsv. Add that, or name {matrices[0].name} to read it without ids.")
    return matrices[0]


def _rows(path: Path, reading: Reading) -> list[list[str]]:
    """The lines of a list of barcodes or features, split at tabs."""
    try:
        lines = read_text(path, reading).splitlines()
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error.__cause__
    return [[cell.strip(' "') for cell in line.rstrip().split("\t")] for line in lines if line.strip()]


def _view_name(feature_type: str) -> str:
    return _VIEW_NAMES.get(feature_type, "_".join(feature_type.lower().split()))


def _choose_columns(features: list[Feature], part: str | None, reading: Reading) -> list[int]:
    types = list(dict.fromkeys(feature.type for feature in features))
    names = [_view_name(kind) for kind in types]
    wanted = fold(reading.view if part is None else part)
    chosen = [kind for kind in types if wanted in (fold(kind), _view_name(kind))]
    if part is not None and not chosen:
        raise ValueError(f"there is no feature type {part!r}, only {listing(names)}.{suggest(part, names)}")
    if len(types) > 1 and chosen:
        reading.notes.append(f"read the features of type {chosen[0]!r}. Its types are {listing(names)}.")
    elif len(types) > 1:
        reading.cautions.append(
            f"its feature types {listing(names)} were read as one view. To keep them apart, name a view after each."
        )
    return [j for j, feature in enumerate(features) if feature.type in (chosen or types)]


def _distinct_names(features: list[Feature], reading: Reading) -> list[str]:
    """Each feature's symbol. A shared symbol is followed by the id, so that a name never depends on the order."""
    uses = Counter(feature.symbol for feature in features)
    names = [f"{feature.symbol} ({feature.id})" if uses[feature.symbol] > 1 else feature.symbol for feature in features]
    if shared := [name for name in names if name not in uses]:
        reading.notes.append(f"features that share a symbol are told apart by their ids: {listing(shared, 2)}.")
    return names


def _ids_tenx(barcodes: list[str], reading: Reading) -> pd.Index | None:
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
        return None
    if isinstance(reading.id, str) and fold(reading.id) not in ("barcode", "barcodes"):
        reading.absent_id = f"10x data has barcodes, and no column {reading.id!r}."
    check_ids(np.array(barcodes, TEXT), lambda i: f"barcode {i + 1}")
    reading.notes.append("ids are the barcodes, with a cell in each row.")
    return pd.Index(barcodes, name="barcode")
