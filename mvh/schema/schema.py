"""What a fitted model remembers about its input: the views, their blocks and their scaling.

Training data as streams: a batch is encoded from the caller's own container when it is asked for.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mvh._arrays import Rows, is_compact
from mvh._encoded import Data
from mvh._streams import Stream, Summary, as_stream, summary
from mvh.data.alignment import match_columns
from mvh.data.containers import Name, Table
from mvh.data.messages import listing, plain, suggest
from mvh.data.views import Views
from mvh.families import Categorical, Family
from mvh.schema import limits
from mvh.schema.detection import Request, check_request, claim, detect, is_safe, refuse_labels
from mvh.schema.encoding import Encoding
from mvh.training import multihost
from mvh.training.multihost import pooled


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


def resolve(key: object, names: Collection[Name], context: str = "") -> Name:
    """The view that the user means. 1 and "1" are the same."""
    for name in names:
        if str(name) == str(plain(key)):
            return name
    raise ValueError(f"Unknown view {plain(key)!r}{context}.{suggest(key, names)} The views are {listing(names, 20)}.")


def requests(families: Any, names: Collection[Name]) -> dict[Name, Request]:
    """A model's `families` argument, checked, as view -> the family asked for."""
    if isinstance(families, Mapping):
        return {resolve(key, names, " in families"): check_request(value) for key, value in families.items()}
    return dict.fromkeys(names, check_request(families))


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """Views, each encoded as one block or more."""

    views: dict[Name, Encoding]
    stems: dict[Name, str]
    """View -> a safe name for it; the name of its block, if it has only one."""
    means: Data
    """Block -> its training mean, in scaled units; 0 where it was never observed."""
    target: Name | None = None

    @functools.cached_property
    def blocks(self) -> dict[str, Family]:
        """Block -> family, in order."""
        return {block: family for view in self.views.values() for block, family in view.blocks.items()}

    @functools.cached_property
    def groups(self) -> dict[Name, tuple[str, ...]]:
        """View -> its blocks."""
        return {name: tuple(view.blocks) for name, view in self.views.items()}

    @property
    def size(self) -> int:
        """The number of values in one encoded row."""
        return sum(family.size for family in self.blocks.values())

    def view_name(self, key: object) -> Name:
        """The view that the user means by `key`, or a ValueError."""
        return resolve(key, self.views)

    def feature_names(self, sizes: Mapping[str, int]) -> list[str]:
        """`<block>_<i>` for hidden blocks of these sizes. In `private_<stem or block>`, the view's own name shows."""
        shown = {f"private_{key}": view for view, stem in self.stems.items() for key in (stem, *self.groups[view])}
        used: Counter[str] = Counter()
        names = []
        for block, size in sizes.items():
            label = f"private_{shown[block]}" if block in shown else block
            names += [f"{label}_{i}" for i in range(used[label], used[label] + size)]
            used[label] += size
        return names

    def element_names(self, block: str) -> list[str]:
        """A name for each element of a block's flattened values: its column's, or `column=class`."""
        view = next(view for view in self.views.values() if block in view.blocks)
        family, names = view.blocks[block], []
        for position in view.positions[block].tolist():
            column = str(position if view.columns is None else view.columns[position])
            if isinstance(family, Categorical):
                labels = view.classes.get(position, [])
                names += [f"{column}={c}" for c in (labels if len(labels) == family.classes else range(family.classes))]
            else:
                names.append(column)
        return names

    def match(self, views: Views, ignore: Collection[Name | None] = ()) -> tuple[dict[Name, Table], list[str]]:
        """The caller's tables under the training names and columns, and notes on missing and extra columns."""
        tables, notes = {}, []
        for key, table in views._tables.items():
            if (name := self.view_name(key)) not in ignore:
                tables[name], found = match_columns(table, self.views[name].shape, self.views[name].columns)
                notes += found
        return tables, notes

    def encode(self, tables: Mapping[Name, Table], rows: slice) -> Data:
        """Some rows of matched tables, as every block."""
        data: Data = {}
        for name, view in self.views.items():
            data |= view.encode(tables[name].take(rows) if name in tables else None, rows.stop - rows.start)
        return data

    def encode_all(self, tables: Mapping[Name, Table], n_rows: int) -> Data:
        """All the rows of matched tables, as every block."""
        data = {block: limits.Gathered(n_rows) for block in self.blocks}
        for rows in limits.chunks(n_rows, self.size):
            for block, values in self.encode(tables, rows).items():
                data[block].add(values)
        return {block: whole.values for block, whole in data.items()}

    @classmethod
    def of_blocks(cls, blocks: Mapping[str, Family], data: Data) -> "Schema":
        """The schema of data that is already encoded, such as the input of a stack's upper layer: a view a block."""
        views: dict[Name, Encoding] = {}
        for name, family in blocks.items():
            n = math.prod(family.unit_shape)
            classes = dict.fromkeys(range(n), list(range(family.shape[-1]))) if isinstance(family, Categorical) else {}  # noqa: RUF024
            arrays = np.zeros(n), np.ones(n), np.ones(n, bool), np.full(n, np.nan)
            views[name] = Encoding(
                name, family.unit_shape, None, {name: family}, {name: np.arange(n)}, classes, *arrays
            )
        return cls(views, {name: name for name in blocks}, _means(data))


def learn_schema(
    views: Views, families: Any, *, scale: bool, target: object, supported: Sequence[str] | None
) -> tuple[Schema, Data, list[str]]:
    """The schema of training data, the data as encoded streams, and notes on it."""
    tables, (n_rows,) = views._tables, views.shape
    limits.check_training_size(len(tables), sum(table.width for table in tables.values()))
    if (total := sum(multihost.gather(n_rows, "the number of rows"))) < 2:
        raise ValueError(f"Fitting needs at least 2 rows; got {total}.")
    target = None if target is None else resolve(target, tables, " as the target: pass it as y, or in X")
    asked = requests(families, tables)

    taken = {str(name) for name in tables if is_safe(name)}
    stems = {name: str(name) if is_safe(name) else claim(name, taken) for name in tables}
    encodings, summaries, notes = {}, {}, list(views._notes)
    for name, table in tables.items():
        request = asked.get(name)
        encodings[name], found, surveyed = detect(
            table, request, stem=stems[name], taken=taken, scale=scale, is_target=name == target, supported=supported
        )
        notes += found
        summaries[name] = surveyed.summary
        # One name for all views is meant for their numbers; a name for this very view is meant for it.
        meant = isinstance(families, Mapping) and isinstance(request, str) and request != "categorical"
        if meant and len(encodings[name].classes) == table.width:
            refuse_labels(table, encodings[name].classes, request)
    if not any(np.any(view.modelled & np.isnan(view.constant)) for view in encodings.values()):
        raise ValueError("Every column is constant or empty, so there is nothing to learn.")
    schema = Schema(encodings, stems, {}, target)
    limits.check_training_size(len(tables), schema.size)
    data: Data = {}
    for name, view in encodings.items():
        data |= streams_of(view, tables[name], summaries[name], keep=n_rows * schema.size <= limits.KEPT_CELLS)
    data = pooled(data)
    return dataclasses.replace(schema, means=_means(data)), data, notes


def _means(data: Data) -> Data:
    return {block: summary(x).mean.astype(np.float32) for block, x in data.items()}
