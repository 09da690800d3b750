"""Read the rows of a backed AnnData object from its file as they are needed."""

import copy
from typing import Any

import numpy as np

from mvh._matrices import dense


def is_backed_by_rows(data: Any) -> bool:
    """Whether this is AnnData whose matrix lies in a file row by row. A row of a CSC matrix is all over the file."""
    if getattr(data, "isbacked", False) is not True or not hasattr(data, "X") or data.is_view:
        return False
    return data.X is not None and getattr(data.X, "format", "csr") == "csr"


class BackedMatrix:
    """The matrix of a backed AnnData object. Indexing it by rows gives them as an array."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._stored = data.X
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.dtype = np.dtype(self._stored.dtype)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        wanted = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        # HDF5 takes rows only in order and without repeats, and is much quicker with a slice.
        distinct, places = np.unique(wanted, return_inverse=True)
        if not len(distinct):
            return np.empty((0, *self.shape[1:]), self.dtype)
        is_run = distinct[-1] - distinct[0] + 1 == len(distinct)
        return dense(self._opened()[slice(int(distinct[0]), int(distinct[-1]) + 1) if is_run else distinct])[places]

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file can't be pickled, so a pickle holds the values."""
        stored = self._opened()
        return copy.copy, (stored.to_memory() if hasattr(stored, "to_memory") else stored[:],)

    def _opened(self) -> Any:
        if not getattr(self._stored, "group", self._stored):  # The file was closed, and AnnData opens it again.
            self._stored = self._data.X
        return self._stored
