"""Write a model's results to an .h5ad or .h5mu file, beside everything that the user's own file holds.

That file is copied as it is and the results are added to the copy, so nothing is loaded, converted or left behind.
"""

import dataclasses
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mvh._arrays import as_array
from mvh.data.annotated import Axes, Entries, Outline, Results, place, refuse_to_replace
from mvh.data.containers import Table
from mvh.data.io.atomic import atomic_write
from mvh.data.io.cells import as_text, raw_column
from mvh.data.io.files import split_part
from mvh.data.io.reading import require
from mvh.data.messages import fold
from mvh.data.views import Views

_MUDATA_HEADER = b"MuData (format-version=0.1.0;creator=mvh)"
_HEADER_BYTES = 512


def is_annotated_path(path: str | os.PathLike[str]) -> bool:
    """Return whether a path names an .h5ad or .h5mu file."""
    return Path(path).suffix.lower() in (".h5ad", ".h5mu")


def write_annotated(
    path: str, results: Results, views: Views, sources: Mapping[str, str], *, key: str, overwrite: bool
) -> list[str]:
    """Write results to an .h5ad or .h5mu file, atomically.

    They are added to the file if it exists, and otherwise to a copy of the first source of the same format. Failing
    that, the file is made from the views: an .h5mu file has a modality for each numeric view, and an .h5ad file has
    the first of them.

    Args:
        path: the destination.
        results: what to write.
        views: the rows that the results are about.
        sources: view -> the file that it was read from.
        key: what stands for "mvh" in the names of the results.
        overwrite: whether results may replace entries of the same names.

    Returns:
        The paths of the results within the file.
    """
    h5py = require("h5py", "anndata")
    target = Path(path).expanduser()
    suffix = target.suffix.lower()
    files = {view: split_part(source)[0] for view, source in sources.items()}
    base = next((file for file in [target, *files.values()] if file.is_file() and file.suffix.lower() == suffix), None)
    if base is not None and not h5py.is_hdf5(base):
        raise ValueError(
            f"{base} exists, and is not an {suffix} file that results can be added to. Choose another name."
        )
    with atomic_write(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="anndata")
        if base is not None:
            shutil.copyfile(base, temporary)
        elif suffix == ".h5mu":
            _create_mudata(temporary, views, files)
        else:
            with h5py.File(temporary, "w") as file:
                first = next(filter(_is_numeric, views._tables.values()), None)
                _write(file, "/", _as_anndata(first, _names(views), present_only=False))
        with h5py.File(temporary, "r+") as file:
            outline = _outline(file)
            entries = place(_by_obs_names(results, file, outline), outline, key)
            _add(file, entries, overwrite=overwrite)
    return ["/".join(entry) for entry in entries]


def read_cell_table(path: Path) -> pd.DataFrame:
    """Read `obs` from an .h5ad or .h5mu file. The columns of a modality's own are named as in "rna:cell_type"."""
    with require("h5py", "anndata").File(path, "r") as file:
        if "obs" not in file:
            raise ValueError(f"{path} holds neither AnnData nor MuData.")
        table = _read(file["obs"])
        for name, group in file.get("mod", {}).items():
            own = _read(group["obs"])
            own = own.drop(columns=own.columns.intersection(table.columns)).add_prefix(f"{name}:")
            table = table.join(own.drop(columns=own.columns.intersection(table.columns)))
    return table


def _outline(file: Any) -> Outline:
    if "obs" not in file:
        raise ValueError("The output file exists, and holds neither AnnData nor MuData. Choose another name.")
    groups = _modalities(file)
    axes = {name: Axes(_read(group["obs"]).index, _read(group["var"]).index) for name, group in groups.items()}
    return Outline(_read(file["obs"]).index, axes)


def _modalities(file: Any) -> dict[str | None, Any]:
    return dict(file["mod"]) if "mod" in file else {None: file}


def _by_obs_names(results: Results, file: Any, outline: Outline) -> Results:
    """Translate the ids to obs_names, if they were read from a column of `obs`. They are then named after it."""
    if results.ids is None or results.ids.name is None:
        return results
    names: dict[str, str] = {}
    for group in _modalities(file).values():
        obs = _read(group["obs"])
        for column in (column for column in obs if fold(column) == fold(results.ids.name)):
            names |= dict(zip(as_text(raw_column(obs[column])).tolist(), obs.index, strict=True))
    if results.ids.isin(names).sum() < results.ids.isin(outline.obs).sum():
        return results
    return dataclasses.replace(results, ids=results.ids.map(lambda name: names.get(name, name)))


def _add(file: Any, entries: Entries, *, overwrite: bool) -> None:
    if not overwrite:
        refuse_to_replace(path for path in entries if "/".join(path) in file)
    for (*owner, slot, name), value in entries.items():
        group = file["/".join(owner) or "/"]
        if slot not in group:
            _write(group, slot, {})
        _write(group[slot], name, value)


def _create_mudata(path: Path, views: Views, files: Mapping[str, Path]) -> None:
    """Write the views as MuData. One that came from an .h5ad file brings all of that file."""
    h5py = require("h5py", "anndata")
    cells = _names(views)
    tables = {str(name).replace("/", "_"): table for name, table in views._tables.items() if _is_numeric(table)}
    if not tables:
        raise ValueError("An .h5mu file needs a view of numbers, and there is none. Write an .h5ad file or a table.")
    with h5py.File(path, "w", userblock_size=_HEADER_BYTES) as file:
        file.attrs.update({"encoding-type": "MuData", "encoding-version": "0.1.0", "encoder": "mvh", "axis": 0})
        group = file.create_group("mod")
        group.attrs["mod-order"] = list(tables)
        for name, table in tables.items():
            modality = _as_anndata(table, cells, present_only=True)
            source = files[str(table.name)]
            if source.suffix.lower() == ".h5ad":
                with h5py.File(source, "r") as original:
                    if set(_read(original["obs"]).index) == set(modality.obs_names):
                        original.copy(original["/"], group, name)
                        continue
            _write(group, name, modality)
        axes = {name: Axes(_read(group[name]["obs"]).index, _read(group[name]["var"]).index) for name in tables}
        owners = np.repeat(list(axes), [len(own.var) for own in axes.values()])
        # A map gives each cell's or feature's position in a modality, counted from 1, or 0 if it isn't there.
        obsmap = {name: (own.obs.get_indexer(cells) + 1).astype(np.uint32) for name, own in axes.items()}
        varmap = {name: (np.cumsum(owners == name) * (owners == name)).astype(np.uint32) for name in axes}
        _write(file, "obs", pd.DataFrame(index=cells))
        _write(file, "var", pd.DataFrame(index=np.concatenate([own.var for own in axes.values()])))
        for axis, maps in [("obs", obsmap), ("var", varmap)]:
            _write(file, f"{axis}map", maps)
            _write(file, f"{axis}m", {name: positions > 0 for name, positions in maps.items()})
    with path.open("r+b") as stream:
        stream.write(_MUDATA_HEADER.ljust(_HEADER_BYTES, b"\0"))


def _as_anndata(table: Table | None, cells: pd.Index, *, present_only: bool) -> Any:
    """Make an AnnData object of a numeric view, with NaN for a missing value. With no view it has only the cells."""
    anndata = require("anndata", "anndata")
    if table is None:
        return anndata.AnnData(obs=pd.DataFrame(index=cells))
    if present_only:
        present = as_array(table.rows) >= 0
        table, cells = table.take(present), cells[present]
    stays_sparse = sparse.issparse(table.matrix) and len(table.present_rows()) == len(table)
    values = table.matrix[as_array(table.rows)] if stays_sparse else table.numbers(np.arange(table.width))
    features = [str(name) for name in (range(table.width) if table.columns is None else table.columns)]
    return anndata.AnnData(values, obs=pd.DataFrame(index=cells), var=pd.DataFrame(index=features))


def _is_numeric(table: Table) -> bool:
    return all(dtype.kind in "biuf" for dtype in table.dtypes)


def _names(views: Views) -> pd.Index:
    """The rows' ids as text, or their numbers if they have none."""
    return pd.Index([str(name) for name in (range(views.shape[0]) if views.index is None else views.index)])


def _read(element: Any) -> Any:
    return require("anndata.io", "anndata").read_elem(element)


def _write(group: Any, name: str, value: Any) -> None:
    require("anndata.io", "anndata").write_elem(group, name, value)
