"""Training data as streams: a batch is encoded from the caller's own container when it is asked for."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mvh._matrices import Rows, is_compact
from mvh._streams import Stream, as_stream
from mvh._summaries import Summary
from mvh.data.containers import Table
from mvh.estimators import limits
from mvh.estimators.encoding import Data, Encoding
from mvh.families import Categorical


class ViewStream(Stream):
    """A block of one of the caller's views."""

    table: Table
    """Where it comes from."""


def streams_of(view: Encoding, table: Table, found: Summary, *, keep: bool) -> dict[str, Stream]:
    """A training view's blocks, checked against the summary of its numbers.

    With `keep` they are encoded once, on first use, unless the view is sparse or mapped from a file.
    """
    keep = keep and not is_compact(table.matrix)
    return {block: _stream(view, block, table, found, keep) for block in view.blocks}


def in_memory(data: Mapping[str, Any]) -> Data:
    """Every block as one array."""
    return {block: _whole(x) if isinstance(x, Stream) else x for block, x in data.items()}


def _stream(view: Encoding, block: str, table: Table, found: Summary, keep: bool) -> Stream:
    family, used = view.blocks[block], view.modelled[view.positions[block]]
    columns, shape = view.positions[block][used], (len(table), *family.shape)
    unnamed = dataclasses.replace(table, ids=None)  # Ids serve only in errors.

    def read(rows: Rows) -> np.ndarray:
        if isinstance(family, Categorical):
            return view.encode_block(block, table.take(rows))
        return view.encode_block(block, unnamed.take(rows), checked=True)

    def summarise() -> Summary:
        scaled = found.scaled(columns, view.offset[columns], view.scale[columns])
        return scaled.placed(np.flatnonzero(used), family.shape)

    known = None if isinstance(family, Categorical) else summarise
    if known:
        view.check(block, table, found.low[columns], found.high[columns], found.whole[columns])
    kept = functools.cache(lambda: as_stream(_whole(Stream(read, shape))))
    stream = ViewStream((lambda rows: kept()[rows]) if keep else read, shape, known)
    stream.table = table
    return stream


def _whole(x: Stream) -> np.ndarray:
    parts = limits.chunks(len(x), math.prod(x.shape[1:]))
    return limits.gathered((x[rows] for rows in parts), len(x)) if len(x) else x[:]
