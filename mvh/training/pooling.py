"""The rows of all the processes as one source, in the order of the processes. Each reads only its own."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mvh.training import peers


class Pooled:
    """One block's rows. Indexing is a meeting: every process must ask at the same point, each for any rows it likes."""

    dtype = np.dtype(np.float32)

    def __init__(self, name: str, own: Any, counts: list[int]) -> None:
        self.name, self.own, self.starts = name, own, np.cumsum([0, *counts])
        self.shape = (sum(counts), *own.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or np.any((numbers < 0) | (numbers >= len(self))):
            raise IndexError(f"Rows are chosen by a slice, or by numbers from 0 to {len(self) - 1}; got {rows!r}.")
        wanted, places = np.unique(numbers, return_inverse=True)
        by_owner = np.split(wanted, np.searchsorted(wanted, self.starts[1:-1]))
        asked = peers.exchange(by_owner, f"a request for rows of {self.name!r}")
        needed = np.unique(np.concatenate(asked))
        values = self._read(needed - self.starts[jax.process_index()])
        answers = peers.exchange([values[np.searchsorted(needed, part)] for part in asked], f"rows of {self.name!r}")
        return np.concatenate(answers)[places]

    def _read(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.own[rows], self.dtype) if len(rows) else np.zeros((0, *self.shape[1:]), self.dtype)


def pooled(data: Mapping[str, Any]) -> dict[str, Any]:
    """This process's rows of each block, joined to those of the others if there are any."""
    if peers.alone():
        return dict(data)
    counts = peers.gather(len(next(iter(data.values()))), "the count of rows")
    return {name: Pooled(name, x, counts) for name, x in data.items()}


def own_rows(x: Any) -> Any:
    """The part of a block that this process holds. Sums over all rows go through it, and then `peers.gather`."""
    return x.own if isinstance(x, Pooled) else x
