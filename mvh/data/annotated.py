"""Decide where a model's results go in AnnData or MuData, and add them to such an object.

`place` turns results into entries, each a path such as `("mod", "rna", "layers", "mvh_imputed")` with its value. It
needs only an outline of the container, so the same entries serve an object in memory and a file.
"""

import dataclasses
import re
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mvh.data.capacity import check_cells
from mvh.data.messages import count, listing

Place = tuple[str, ...]
Entries = dict[Place, Any]


class Axes(NamedTuple):
    """The names of the cells and of the features of one AnnData object."""

    obs: pd.Index
    var: pd.Index


class Outline(NamedTuple):
    """The shape of an AnnData or MuData container.

    Attributes:
        obs: the names of all its cells.
        modalities: the axes of each modality by name. An AnnData object is one modality, named None.
    """

    obs: pd.Index
    modalities: dict[str | None, Axes]


@dataclasses.dataclass
class Results:
    """What a model says about some rows.

    Attributes:
        ids: the rows' ids, or None if they have none.
        columns: view -> the names of its columns, or None if they have none.
        widths: view -> the number of its columns.
        factors: (rows, factors).
        loadings: view -> (columns, factors). A column of classes has a row for each class.
        filled: "imputed" or "std" -> view -> (rows, columns).
    """

    ids: pd.Index | None
    columns: dict[str, pd.Index | None]
    widths: dict[str, int]
    factors: pd.DataFrame | None = None
    loadings: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    filled: dict[str, dict[str, pd.DataFrame]] = dataclasses.field(default_factory=dict)


def outline_of(data: Any) -> Outline:
    """Return the outline of an AnnData or MuData object."""
    if not (hasattr(data, "obs_names") and hasattr(data, "obsm")):
        raise ValueError(f"data must be an AnnData or MuData object, not {type(data).__name__}.")
    parts = data.mod if hasattr(data, "mod") else {None: data}
    return Outline(data.obs_names, {name: Axes(part.obs_names, part.var_names) for name, part in parts.items()})


def place(results: Results, outline: Outline, key: str) -> Entries:
    """Align results with a container's cells and features, and give each its path. `mvh.annotate` lists the paths."""
    if not isinstance(key, str) or not re.fullmatch(r"\w[\w.-]*", key):
        raise ValueError(f"key must be a name of letters, digits and underscores, such as 'mvh'; got {key!r}.")
    tables = [results.factors, *(table for by_view in results.filled.values() for table in by_view.values())]
    ids = _matched_ids(results.ids, next(len(table) for table in tables if table is not None), outline.obs)
    cells = ids.get_indexer(outline.obs)
    homes = {view: _home(view, results, outline) for view in results.columns}
    entries: Entries = {}
    if results.factors is not None:
        entries["obsm", f"X_{key}"] = _aligned(results.factors, cells)
        entries["uns", f"{key}_factors"] = results.factors.columns.to_numpy(object)

    def name_of(kind: str, view: str, home: _Home | None) -> str:
        """An entry's name has the view's too, unless the view is plainly the one that its modality holds."""
        sharing = [other for other in homes.values() if home and other and other.modality == home.modality]
        is_plain = home is not None and (home.modality == view or len(sharing) == 1)
        return f"{key}_{kind}" if is_plain else f"{key}_{kind}_{view.replace('/', '_')}"

    for view, table in results.loadings.items():
        home = homes[view]
        if home is not None and len(table) == results.widths[view]:
            entries[*home.path, "varm", name_of("loadings", view, home)] = _aligned(table, home.columns)
        else:
            entries["uns", name_of("loadings", view, None)] = table.rename(index=str).rename_axis(
                index=None, columns=None
            )
    for kind, by_view in results.filled.items():
        for view, table in by_view.items():
            is_numeric = all(dtype.kind in "biuf" for dtype in table.dtypes)
            home = homes[view] if is_numeric else None
            if home is not None:
                own_cells = outline.modalities[home.modality].obs
                layer = _aligned(table, ids.get_indexer(own_cells), home.columns)
                entries[*home.path, "layers", name_of(kind, view, home)] = layer
                if outline.obs.isin(own_cells).all():
                    continue
            name = name_of(kind, view, None)
            if is_numeric:  # A wide DataFrame is slow to store, and HDF5 limits the size of its list of columns.
                entries["obsm", name] = _aligned(table, cells)
                entries["uns", f"{name}_columns"] = table.columns.map(str).to_numpy(object)
            else:
                entries["obsm", name] = _labels(table, cells, outline.obs)
    return entries


def add_entries(data: Any, entries: Entries, *, overwrite: bool) -> None:
    """Add entries to an AnnData or MuData object. If any would replace another without leave, none is added."""

    def slot(path: Place) -> Any:
        return getattr(data.mod[path[1]] if path[0] == "mod" else data, path[-2])

    if not overwrite:
        refuse_to_replace(path for path in entries if path[-1] in slot(path))
    for path, value in entries.items():
        slot(path)[path[-1]] = value


def refuse_to_replace(taken: Iterable[Place]) -> None:
    """Raise ValueError if there are any paths."""
    if paths := ["/".join(path) for path in taken]:
        raise ValueError(
            f"There is already {listing(paths, 3)}. Choose other names with key= (--key), or replace what is there with"
            " overwrite=True (--overwrite)."
        )


class _Home(NamedTuple):
    """The modality that holds a view, and for each of its features the view's column, or -1 if it has none."""

    modality: str | None
    columns: np.ndarray

    @property
    def path(self) -> Place:
        return () if self.modality is None else ("mod", self.modality)


def _home(view: str, results: Results, outline: Outline) -> _Home | None:
    """Find the modality of a view: the one of its name, or else the only one that has all its columns.

    Proteins may be named like genes, so a modality that is named after another view is never chosen.
    """
    names = results.columns[view]
    found = []
    for modality, axes in outline.modalities.items():
        is_its_own = modality == view or (modality is None and len(results.columns) == 1)
        if names is None:
            columns = np.arange(len(axes.var)) if len(axes.var) == results.widths[view] else np.arange(0)
        else:
            columns = _as_text(names).get_indexer(axes.var)
        n_matched = len(np.unique(columns[columns >= 0]))
        if is_its_own and n_matched:
            return _Home(modality, columns)
        if names is not None and n_matched == len(names) and modality not in results.columns:
            found.append(_Home(modality, columns))
    return found[0] if len(found) == 1 else None


def _matched_ids(ids: pd.Index | None, n_rows: int, cells: pd.Index) -> pd.Index:
    """Return the name of the cell that each row of the results is about. Rows without ids go by position."""
    if cells.has_duplicates:
        twice = cells[cells.duplicated()][0]
        raise ValueError(f"More than one cell is named {twice!r}. obs_names_make_unique() tells them apart.")
    if ids is None or (isinstance(ids, pd.RangeIndex) and ids.equals(pd.RangeIndex(n_rows))):
        if n_rows != len(cells):
            raise ValueError(f"The views have {count(n_rows, 'row')} and no ids, but there are {len(cells):,} cells.")
        return cells
    ids = _as_text(ids)
    unmatched = ids[~ids.isin(cells)]
    if len(unmatched) == len(ids):
        raise ValueError(f"None of the views' ids ({listing(ids, 3)}) is among the cells ({listing(cells, 3)}).")
    if len(unmatched):
        warnings.warn(f"Left out {count(len(unmatched), 'row')} with no cell: {listing(unmatched, 3)}.", stacklevel=4)
    if len(absent := cells[~cells.isin(ids)]):
        warnings.warn(f"The views lack {count(len(absent), 'cell')}, given NaN: {listing(absent, 3)}.", stacklevel=4)
    return ids


def _as_text(names: pd.Index) -> pd.Index:
    return pd.Index([str(name) for name in names], dtype=object)


def _aligned(table: pd.DataFrame, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
    """Take rows and columns by position, with NaN for a position of -1."""
    columns = np.arange(table.shape[1]) if columns is None else columns
    check_cells(len(rows), len(columns))
    values = table.to_numpy(float)[np.ix_(rows, columns)]
    values[rows < 0] = values[:, columns < 0] = np.nan
    return values


def _labels(table: pd.DataFrame, rows: np.ndarray, cells: pd.Index) -> pd.DataFrame:
    """Take rows of a table that has labels. Those become categories of text, which AnnData can store with gaps."""
    frame = (
        table.reset_index(drop=True).reindex(rows).set_axis(cells).rename(columns=lambda x: str(x).replace("/", "_"))
    )
    for name in frame.columns[[dtype.kind not in "iuf" for dtype in frame.dtypes]]:
        frame[name] = frame[name].astype(object).map(str, na_action="ignore").astype("category")
    return frame
