"""The digest of training data in the first release's checkpoints, so that those still resume.

It covers every bit of the scaling, so the sums here must stay exactly as that release took them.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from mvh.data.containers import Name, Table
from mvh.estimators.encoding import Data, Encoding
from mvh.estimators.packing import pack
from mvh.estimators.schema import Schema
from mvh.families import Gaussian


def first_digest(schema: Schema, data: Data, scale: bool) -> str | None:
    """None if the blocks don't come straight from the caller's views."""
    tables: dict[Name, Any] = {name: getattr(data[blocks[0]], "table", None) for name, blocks in schema.groups.items()}
    if any(table is None for table in tables.values()):
        return None
    views = {name: _rescaled(view, tables[name]) if scale else view for name, view in schema.views.items()}
    blocks = {block: (view, tables[name]) for name, view in views.items() for block in view.blocks}

    def encoded(block: str) -> Iterator[np.ndarray]:
        view, table = blocks[block]
        return (view.encode_block(block, part) for part in _chunks(table, view.blocks[block].size))

    content, arrays = pack(dataclasses.replace(schema, views=views, means={b: _mean(encoded(b)) for b in blocks}))
    digest = hashlib.sha256(json.dumps(content).encode())
    for parts in (arrays.values(), *map(encoded, blocks)):
        for x in parts:
            digest.update(np.ascontiguousarray(x).tobytes())
    return digest.hexdigest()


def _chunks(table: Table, width: int) -> Iterator[Table]:
    step = max(1, min(4096, 2**24 // width))
    return (table.take(slice(start, start + step)) for start in range(0, len(table), step))


def _rescaled(view: Encoding, table: Table) -> Encoding:
    """The view with that release's means and deviations for its standardised columns."""
    numeric = np.setdiff1d(np.arange(table.width), list(view.classes))
    gaussian = [i for block, f in view.blocks.items() if type(f) is Gaussian for i in view.positions[block]]
    if not (scaled := np.isin(numeric, gaussian) & (view.modelled & np.isnan(view.constant))[numeric]).any():
        return view
    count, mean, squares = np.zeros((3, len(numeric)))
    low, high = np.full((2, len(numeric)), np.nan)
    for part in _chunks(table, table.width):
        x = part.numbers(numeric)
        count += np.sum(~np.isnan(x), axis=0)
        low, high = np.fmin(low, np.fmin.reduce(x)), np.fmax(high, np.fmax.reduce(x))
    span = np.where(high > low, high - low, 1.0)
    for part in _chunks(table, table.width):
        x = (part.numbers(numeric) - low) / span
        mean += np.nansum(x, axis=0) / count.clip(1)
        squares += np.nansum(x**2, axis=0) / count.clip(1)
    offset, scale = view.offset.copy(), view.scale.copy()
    offset[numeric[scaled]] = (low + mean * span)[scaled]
    scale[numeric[scaled]] = (np.sqrt((squares - mean**2).clip(0)) * span)[scaled]
    return dataclasses.replace(view, offset=offset, scale=scale)


def _mean(parts: Iterator[np.ndarray]) -> np.ndarray:
    total = seen = np.zeros(())
    for x in parts:
        total, seen = total + np.nansum(x, axis=0, dtype=np.float64), seen + np.sum(~np.isnan(x), axis=0)
    return (total / seen.clip(1)).astype(np.float32)
