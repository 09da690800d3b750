"""The rows of all the processes as one stream, in the order of the processes. Each reads only its own."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mvh._matrices import Rows, as_array
from mvh._streams import Stream, as_stream
from mvh._summaries import merged
from mvh.training import peers


def pooled(data: Mapping[str, Any]) -> dict[str, Any]:
    """This process's rows of each block, joined to those of the others if there are any.

    Reading is then a meeting: every process must ask for rows at the same point, though each for any that it likes.
    """
    if peers.alone():
        return dict(data)
    own = {name: as_stream(x) for name, x in data.items()}
    starts = np.cumsum([0, *peers.gather(len(next(iter(own.values()))), "the count of rows")])
    summaries = {name: merged(peers.gather(x.summary, "a summary"), x.shape[1:]) for name, x in own.items()}
    return {
        name: Stream(
            functools.partial(_fetch, name, x, starts),
            (int(starts[-1]), *x.shape[1:]),
            functools.partial(summaries.__getitem__, name),
        )
        for name, x in own.items()
    }


def share(n: int) -> tuple[range, int]:
    """The rows that fall to this process when work on `n` rows is divided, and the most that fall to any."""
    process, processes = (0, 1) if peers.alone() else (jax.process_index(), jax.process_count())
    most = -(-n // processes)
    return range(n)[process * most : (process + 1) * most], most


def _fetch(name: str, own: Stream, starts: np.ndarray, rows: Rows) -> np.ndarray:
    wanted, places = np.unique(as_array(rows), return_inverse=True)
    by_owner = np.split(wanted, np.searchsorted(wanted, starts[1:-1]))
    asked = peers.exchange(by_owner, f"a request for rows of {name!r}")
    needed = np.unique(np.concatenate(asked))
    values = own[needed - starts[jax.process_index()]]
    answers = peers.exchange([values[np.searchsorted(needed, part)] for part in asked], f"rows of {name!r}")
    return np.concatenate(answers)[places]
