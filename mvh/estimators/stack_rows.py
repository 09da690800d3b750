"""The schema and the training rows of a stack's upper level: one draw of the private units below it."""

import math
import tempfile
from collections.abc import Mapping

import jax
import numpy as np

from mvh._streams import as_stream
from mvh.data.containers import Name
from mvh.estimators import limits
from mvh.estimators.encoding import Data, Encoding
from mvh.estimators.schema import Schema
from mvh.families import Family
from mvh.inference import tower_rows
from mvh.inference.tower import Tower
from mvh.training.pooling import pooled, share

_SWEEPS = 20
_MOST_CELLS_IN_MEMORY = 2**23


def upper_rows(key: jax.Array, level: Tower, blocks: Mapping[str, Family], data: Data) -> Data:
    """These blocks of the level above, drawn a chunk at a time. Large ones are kept in a file that has no name."""
    names = [*level.visible, *level.inputs]
    n, size = len(data[names[0]]), sum(family.size for family in blocks.values())
    own, most = share(n)  # Across processes, each draws and keeps a part. All must read equally often.
    mapped = len(own) * size > _MOST_CELLS_IN_MEMORY
    tables = {name: _table((len(own), *f.shape), mapped=mapped) for name, f in blocks.items()}
    for rows in limits.chunks(most, size + sum(math.prod(data[name].shape[1:]) for name in names)):
        part = own[rows]
        below = {name: data[name][part.start : part.stop] for name in names}
        for name, x in (tower_rows.upper_views(key, level, below, _SWEEPS, part.start) if part else {}).items():
            if name in tables:
                tables[name][rows] = x
    return pooled({name: as_stream(table) for name, table in tables.items()})


def upper_schema(views: Mapping[Name, Mapping[str, Family]], rows: Data, bottom: Schema) -> Schema:
    """The schema of these views, each of some blocks of `rows`."""
    flat = Schema.of_blocks({name: f for blocks in views.values() for name, f in blocks.items()}, rows)
    encodings = {view: _joined(view, [flat.views[name] for name in blocks]) for view, blocks in views.items()}
    target = bottom.target if bottom.target in views else None
    return Schema(encodings, {view: bottom.stems[view] for view in views}, flat.means, target)


def with_inputs(schema: Schema, bottom: Schema, inputs: tuple[Name, ...]) -> Schema:
    """An upper level's schema and these views of the `bottom` one, all in that one's order."""
    sources = {view: bottom if view in inputs else schema for view in bottom.views if view in (*inputs, *schema.views)}
    views = {view: source.views[view] for view, source in sources.items()}
    means = {block: source.means[block] for view, source in sources.items() for block in source.groups[view]}
    return Schema(views, {view: bottom.stems[view] for view in views}, means, schema.target)


def _table(shape: tuple[int, ...], *, mapped: bool) -> np.ndarray:
    if not mapped:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile() as file:  # The mapping keeps it for as long as it is needed.
        return np.memmap(file, np.float32, "w+", shape=shape)


def _joined(name: Name, parts: list[Encoding]) -> Encoding:
    """Encodings of one block each, side by side as one view."""
    starts = np.cumsum([0, *(math.prod(part.shape) for part in parts)]).tolist()
    placed = list(zip(parts, starts, strict=False))
    return Encoding(
        name,
        parts[0].shape if len(parts) == 1 else (starts[-1],),
        None,
        {block: family for part in parts for block, family in part.blocks.items()},
        {block: at + start for part, start in placed for block, at in part.positions.items()},
        {at + start: labels for part, start in placed for at, labels in part.classes.items()},
        offset=np.concatenate([part.offset for part in parts]),
        scale=np.concatenate([part.scale for part in parts]),
        modelled=np.concatenate([part.modelled for part in parts]),
        constant=np.concatenate([part.constant for part in parts]),
    )
