"""Read single-cell data: AnnData and MuData files, and the output of 10x Genomics' Cell Ranger.

From an .h5ad or .h5mu file, only one matrix and the tables that name its rows and columns are loaded. Cell Ranger's
output is either a folder with a matrix, barcodes and features, or an .h5 file. Sparse matrices stay sparse.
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

from mvh.data.capacity import check_cells, check_sparse_size
from mvh.data.containers import Frame
from mvh.data.io.cells import as_text, raw_column
from mvh.data.io.ids import check_ids, find_column
from mvh.data.io.matrices import load_matrix_market, matrix_frame
from mvh.data.io.reading import TEXT, Reading, choose_part, folded, require, row_number
from mvh.data.io.text import read_text
from mvh.data.messages import count, fold, listing, suggest

_VIEW_NAMES = {"Gene Expression": "rna", "Antibody Capture": "adt", "Peaks": "atac", "CRISPR Guide Capture": "crispr"}
# GEO puts a sample's name before each file's, as in GSM1_matrix.mtx.gz.
_MATRIX = re.compile(r"(.*)matrix\.mtx(\.gz)?", re.I)
_LIST_FILES = {"barcodes": ("barcodes.tsv",), "features": ("features.tsv", "genes.tsv", "peaks.bed")}


def read_annotated(path: Path, part: str | None, reading: Reading) -> Frame:
    """Read one matrix of an .h5ad or .h5mu file.

    `part` names `X`, a layer, `raw` or an entry of `obsm`. In an .h5mu file it starts with the modality, as in
    "rna/counts".
    """
    read = require("anndata.io", "anndata").read_elem
    with require("h5py", "anndata").File(path, "r") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="anndata")
        group, matrix_path = _locate(file, part, reading)
        _check_size(group[matrix_path])
        values = read(group[matrix_path])
        samples = read(group["obs"])
        if matrix_path.startswith("obsm/"):
            values, features = _embedding(values, reading)
        else:
            features = read(group["raw/var" if matrix_path == "raw/X" else "var"])
    if reading.transpose:
        values, samples, features = values.T, features, samples
    ids = _annotated_ids(samples, reading)
    if features.index.has_duplicates:
        twice = features.index[features.index.duplicated()][0]
        raise ValueError(f"more than one feature is named {twice!r}. var_names_make_unique() tells them apart.")
    names = [str(name) for name in features.index]
    if isinstance(values, pd.DataFrame):  # It may have columns of several types.
        values = values.set_axis(names, axis=1).set_axis(pd.RangeIndex(len(values)) if ids is None else ids)
    return matrix_frame(values, ids, names, reading)


def modalities(path: Path) -> list[str]:
    """List the modalities of an .h5mu file, in the order in which they were saved."""
    with require("h5py", "anndata").File(path, "r") as file:
        if "mod" not in file:
            return []
        order = [name for name in file["mod"].attrs.get("mod-order", ()) if name in file["mod"]]
        return list(dict.fromkeys([*map(str, order), *file["mod"]]))


def _locate(file: Any, part: str | None, reading: Reading) -> tuple[Any, str]:
    """Return the HDF5 group of the AnnData object that `part` refers to, and the matrix's path within that group."""
    group = file
    default = reading.view if reading.view in list(file.get("layers", ())) else "X"
    if "mod" in file:
        modality, _, inner = (part or "").partition("/")
        if modality != "obsm" or modality in file["mod"]:
            group = file["mod"][choose_part(list(file["mod"]), modality or None, reading, "modality")]
            part = inner
    paths = _matrix_paths(group)
    if part in paths.values():
        matrix_path = str(part)
    else:
        wanted = part or (default if default in paths else None)
        layers = [name for name, matrix_path in paths.items() if not matrix_path.startswith(("raw/", "obsm/"))]
        matrix_path = paths[choose_part(list(paths) if wanted else layers or list(paths), wanted, reading, "layer")]
    if matrix_path != "X":
        reading.notes.append(f"read {matrix_path}.")
    return group, matrix_path


def _matrix_paths(group: Any) -> dict[str, str]:
    """Map each matrix's short name to its path. Where names clash, a layer takes precedence over `raw` and `obsm`."""
    paths = {"X": "X"} if "X" in group else {}
    paths.update({name: f"layers/{name}" for name in group.get("layers", ())})
    others = {"raw": "raw/X"} if "raw/X" in group else {}
    for name, matrix_path in [*others.items(), *((name, f"obsm/{name}") for name in group.get("obsm", ()))]:
        paths[matrix_path if name in paths else name] = matrix_path
    return paths


def _check_size(matrix: Any) -> None:
    """Raise `ValueError` if a stored matrix, dense or sparse, would not fit in memory."""
    if hasattr(matrix, "shape"):
        check_cells(matrix.shape[0], math.prod(matrix.shape[1:]))
    elif "shape" in matrix.attrs:
        rows, columns = map(int, matrix.attrs["shape"])
        check_sparse_size(rows, columns, len(matrix["data"]))


def _embedding(values: Any, reading: Reading) -> tuple[Any, pd.DataFrame]:
    """Return an entry of `obsm` as a matrix, and a table like `var` whose index names or numbers its columns."""
    if isinstance(values, pd.DataFrame):
        return values, pd.DataFrame(index=values.columns)
    if values.ndim != 2:
        values = values.reshape(len(values), -1)
    reading.numbered = True
    return values, pd.DataFrame(index=range(values.shape[1]))


def _annotated_ids(samples: pd.DataFrame, reading: Reading) -> pd.Index | None:
    """Return the ids: the column of `obs` that the user named, or else `obs_names`. None pairs rows by position."""
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
        return None
    labels = samples.index.to_series()
    note = "ids are the obs_names."
    if isinstance(reading.id, str):
        names = [str(name) for name in samples.columns]
        if fold(reading.id) in folded(names):
            labels = samples.iloc[:, find_column(names, reading.id)]
            note = f"ids are in obs[{labels.name!r}], as asked."
        elif fold(reading.id) not in (fold(samples.index.name), "obs_names"):
            others = f", only {listing(names)}" if names else ""
            reading.absent_id = f"obs has no column {reading.id!r}{others}.{suggest(reading.id, names)}"
    texts = as_text(raw_column(labels))
    check_ids(texts, row_number)
    reading.notes.append(note)
    return pd.Index(texts.tolist(), name=labels.name)


@dataclass
class _Feature:
    """A gene, an antibody or a peak, as Cell Ranger lists it."""

    id: str
    symbol: str
    type: str = "Gene Expression"


def read_tenx(path: Path, part: str | None, reading: Reading) -> Frame:
    """Read 10x counts as cells by features.

    The features are those of the type that `part` names, or else that the view is named after, or else all of them.
    """
    if str(path) not in reading.parsed:
        reading.parsed[str(path)] = _load_tenx(path, reading)
    matrix, barcodes, features = reading.parsed[str(path)]
    numbers = [str(j) for j in range(matrix.shape[1])]
    # Columns are numbered if no features are listed, or if the model was fitted to the matrix without its lists.
    if (not features and part is None) or list(reading.features) == numbers:
        reading.numbered = True
        names = numbers
    else:
        columns = _choose_columns(features, part, reading)
        names = _distinct_names([features[j] for j in columns], reading)
        matrix = matrix if len(columns) == len(features) else matrix[:, columns]
    return matrix_frame(matrix, _tenx_ids(barcodes, reading), names, reading)


def feature_types(path: Path) -> list[str]:
    """List a view name for each type of feature in 10x data, such as "rna" for "Gene Expression"."""
    return list(dict.fromkeys(_view_name(feature.type) for feature in _read_features(path, Reading(""))))


def matrices_in(folder: Path) -> list[Path]:
    """List the 10x matrix files in a folder. Of a file and its gzipped copy, only the first is listed."""
    found: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        match = _MATRIX.fullmatch(file.name)
        if match and not file.name.startswith("."):
            found.setdefault(match[1], file)
    return list(found.values())


def files_beside(matrix: Path) -> dict[str, Path]:
    """Find the lists that belong to a matrix file, under the keys "barcodes" and "features" where they exist."""
    match = _MATRIX.fullmatch(matrix.name)
    if match is None:
        return {}
    found: dict[str, Path] = {}
    for role, names in _LIST_FILES.items():
        files = (matrix.with_name(match[1] + name + packed) for name in names for packed in (match[2] or "", "", ".gz"))
        file = next(filter(Path.is_file, files), None)
        if file:
            found[role] = file
    return found


def _load_tenx(path: Path, reading: Reading) -> tuple[Any, list[str], list[_Feature]]:
    """Return the counts, of shape (cells, features), with the barcodes and the features."""
    features = _read_features(path, reading)
    if _is_hdf5(path):
        with require("h5py", "anndata").File(path, "r") as file:
            group = _matrix_group(file)
            barcodes = _strings(group["barcodes"])
            shape = tuple(map(int, group["shape"][:]))
            check_sparse_size(shape[1], shape[0], len(group["data"]))
            matrix = sparse.csc_array((group["data"][:], group["indices"][:], group["indptr"][:]), shape=shape)
        matrix.check_format()  # SciPy does not validate the indices that it is given.
    else:
        file = _matrix_file(path)
        barcodes = [row[0] for row in _read_list(files_beside(file)["barcodes"], reading)]
        matrix = load_matrix_market(file)
    # Cell Ranger puts the features in rows. Some programs that copy its layout put the cells there.
    for cells in (matrix.T, matrix):
        if cells.shape[0] == len(barcodes) and len(features) in (0, cells.shape[1]):
            return sparse.csr_array(cells), barcodes, features
    raise ValueError(
        f"the matrix is {matrix.shape[0]:,} by {matrix.shape[1]:,}, but {count(len(features), 'feature')} and"
        f" {count(len(barcodes), 'barcode')} are listed. The lists must come from the same run, and have no header."
    )


def _read_features(path: Path, reading: Reading) -> list[_Feature]:
    """Read the features of 10x data. The list is empty if a folder has no file of features."""
    if _is_hdf5(path):
        with require("h5py", "anndata").File(path, "r") as file:
            group = _matrix_group(file)
            new = ("features/id", "features/name", "features/feature_type")
            fields = new if "features" in group else ("genes", "gene_names")
            return [_Feature(*row) for row in zip(*(_strings(group[name]) for name in fields), strict=True)]
    listed = files_beside(_matrix_file(path)).get("features")
    if listed is None:
        return []
    rows = _read_list(listed, reading)
    if ".bed" in listed.suffixes:
        return [_Feature(peak, peak, "Peaks") for peak in (f"{row[0]}:{row[1]}-{row[2]}" for row in rows)]
    return [_Feature(*row[:3]) if len(row) > 1 else _Feature(row[0], row[0]) for row in rows]


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() == ".h5" and not path.is_dir()


def _matrix_group(file: Any) -> Any:
    """Find the matrix's HDF5 group, which is "matrix" since Cell Ranger 3 and was named after the genome before."""
    names = [name for name in file if f"{name}/barcodes" in file and f"{name}/indptr" in file]
    if not names:
        raise ValueError("it holds no 10x feature-barcode matrix. If it is AnnData or MuData, name it .h5ad or .h5mu.")
    if len(names) > 1:
        raise ValueError(f"it has a matrix for each of the genomes {listing(names)}. Name one genome's folder instead.")
    return file[names[0]]


def _strings(dataset: Any) -> list[str]:
    return dataset.asstr("utf-8")[:].tolist()


def _matrix_file(path: Path) -> Path:
    """Return the only matrix file of a 10x folder. The path of a file is returned as it is."""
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


def _read_list(path: Path, reading: Reading) -> list[list[str]]:
    """Read a file of barcodes or features, and split each line at tabs."""
    try:
        lines = read_text(path, reading).splitlines()
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error.__cause__
    return [[cell.strip(' "') for cell in line.rstrip().split("\t")] for line in lines if line.strip()]


def _view_name(feature_type: str) -> str:
    return _VIEW_NAMES.get(feature_type, "_".join(feature_type.lower().split()))


def _choose_columns(features: list[_Feature], part: str | None, reading: Reading) -> list[int]:
    """Return the indices of the features of the requested type, or of all the features if no type is requested."""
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


def _distinct_names(features: list[_Feature], reading: Reading) -> list[str]:
    """Name features by their symbols. A shared symbol is followed by the id, so that no name depends on the order."""
    uses = Counter(feature.symbol for feature in features)
    names = [f"{feature.symbol} ({feature.id})" if uses[feature.symbol] > 1 else feature.symbol for feature in features]
    shared = [name for name in names if name not in uses]
    if shared:
        reading.notes.append(f"features that share a symbol are told apart by their ids: {listing(shared, 2)}.")
    return names


def _tenx_ids(barcodes: list[str], reading: Reading) -> pd.Index | None:
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
        return None
    if isinstance(reading.id, str) and fold(reading.id) not in ("barcode", "barcodes"):
        reading.absent_id = f"10x data has barcodes, and no column {reading.id!r}."
    check_ids(np.array(barcodes, TEXT), lambda i: f"barcode {i + 1}")
    reading.notes.append("ids are the barcodes, with a cell in each row.")
    return pd.Index(barcodes, name="barcode")
