"""`Views`, the collection of aligned views that every estimator works on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.alignment import align
from mvh.data.containers import Name, Table, as_table
from mvh.data.messages import count, listing, plain, suggest


class Views(Mapping[Name, Any]):
    """Several views of the same rows: a read-only mapping that scikit-learn can also split by rows.

    DataFrames are outer-joined on their indexes, and arrays are paired by position.

    - `views["rna"]` is one view, in the kind of container that it came in.
    - `views[rows]` is a `Views` of some rows. `rows` is a slice, a list, an integer array or a boolean mask. A boolean
      Series is matched by id.
    - `views.shape` is `(number of rows,)`, and `views.index` holds the joined ids, or None for arrays.

    Args:
        views: a dict of name -> array, DataFrame, Series, sparse matrix or AnnData object, or a MuData object. The
            views of a list are named `view0`, `view1`, ..., and a single view is named `view0`. A view that is None is
            left out.

    Examples:
        >>> rna = pd.DataFrame({"TP53": [1.0, 2.0]}, index=["a", "b"])
        >>> protein = pd.DataFrame({"CD4": [3.0, 4.0]}, index=["b", "c"])
        >>> views = Views({"rna": rna, "protein": protein})
        >>> views.index.tolist()
        ['a', 'b', 'c']
        >>> views["protein"]["CD4"].tolist()
        [nan, 3.0, 4.0]
        >>> views[:2].shape
        (2,)
    """

    def __init__(self, views: Any) -> None:
        if isinstance(views, Views):
            self._set(views._tables.values(), views._notes)
            return
        tables = [as_table(name, data) for name, data in named(views).items() if data is not None]
        if not tables:
            raise ValueError("There are no views. Pass a dict of name -> array or DataFrame.")
        self._set(*align(tables))

    def _set(self, tables: Iterable[Table], notes: Iterable[str] = ()) -> "Views":
        """Store tables that are already aligned, with the notes on them, and return `self`."""
        self._tables: dict[Name, Table] = {table.name: table for table in tables}
        self._notes: list[str] = list(notes)
        return self

    def _with(self, name: Name, data: Any) -> "Views":
        """Return these views with one added or replaced. A view without ids is paired with the joined rows."""
        new = as_table(name, data)
        tables = list({**self._tables, name: new}.values())
        if len(new) == self.shape[0] and (new.ids is None or self.index is None or new.ids.equals(self.index)):
            return object.__new__(Views)._set(tables, self._notes)
        return object.__new__(Views)._set(*align(tables))

    @property
    def shape(self) -> tuple[int]:
        """The tuple `(number of rows,)`, by which scikit-learn recognises something that it can split."""
        return (len(next(iter(self._tables.values()))),)

    @property
    def index(self) -> pd.Index | None:
        """The rows' ids, or None if no view came with any."""
        return next((table.ids for table in self._tables.values() if table.ids is not None), None)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str | int | np.integer):
            if key not in self:
                raise KeyError(f"There is no view {key!r}, only {listing(self)}.{suggest(key, self)}")
            return self._tables[key].container()  # type: ignore[index]
        if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
            key = key[0]
        if isinstance(key, pd.Series) and key.dtype.kind == "b":
            key = self._mask(key)
        if not isinstance(key, slice):
            key = np.atleast_1d(key) if np.size(key) else np.arange(0)
            if key.ndim != 1 or key.dtype.kind not in "biu":
                raise KeyError("Index Views with one view's name, or with rows: a slice, positions or a mask.")
        return object.__new__(Views)._set(table.take(key) for table in self._tables.values())

    def _mask(self, mask: pd.Series) -> np.ndarray:
        """Align a boolean Series with these rows by id. A row that it lacks, or for which it is NA, is not selected."""
        if self.index is not None and not mask.index.equals(self.index):
            if mask.index.has_duplicates or not mask.index.isin(self.index).any():
                raise KeyError(
                    f"The ids of the mask ({listing(mask.index, 3)}) must be unique, and among those of the views"
                    f" ({listing(self.index, 3)}). To select by position, pass an array."
                )
            mask = mask.reindex(self.index, fill_value=False)
        return mask.to_numpy(dtype=bool, na_value=False)

    def _blank_rows(self, ignore: Name | None) -> np.ndarray:
        """Return a boolean mask of the rows that are entirely missing in every view except `ignore`."""
        blank = np.ones(self.shape[0], bool)
        for name, table in self._tables.items():
            blank &= name == ignore or table.blank_rows()
        return blank

    def __contains__(self, key: object) -> bool:
        return key in self._tables

    def __iter__(self) -> Iterator[Name]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name!r}: {table.shape}" for name, table in self._tables.items())
        return f"<Views of {count(self.shape[0], 'row')}; {shapes}>"

    __eq__ = object.__eq__
    __hash__ = object.__hash__


def named(X: Any) -> dict[Name, Any]:
    """Convert any input that `Views` accepts to a dict of name -> view, without aligning the rows."""
    if is_one_view(X):
        return {"view0": X}
    if isinstance(X, list | tuple):
        return {f"view{i}": x for i, x in enumerate(X)}
    views: dict[Name, Any] = {}
    for key, data in (X.mod if _is_mudata(X) else X).items():
        name = plain(key)
        if not isinstance(name, str | int):
            raise ValueError(f"A view's name must be text or an integer; got {name!r}.")
        if str(name) in map(str, views):
            raise ValueError(f"Two views are called {name}, one as text and one as a number. Rename one of them.")
        views[name] = data
    return views


def is_one_view(X: Any) -> bool:
    """Return whether `X` is a single unnamed view, rather than a collection of views."""
    if isinstance(X, list | tuple):
        return any(x is not None for x in X) and all(_is_cell(x) or _is_row(x) for x in X)
    return not isinstance(X, Mapping) and not _is_mudata(X)


def _is_cell(x: Any) -> bool:
    return x is None or np.isscalar(x) or x is pd.NA


def _is_row(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(map(_is_cell, x))


def _is_mudata(X: Any) -> bool:
    return hasattr(X, "obs_names") and isinstance(getattr(X, "mod", None), Mapping)
