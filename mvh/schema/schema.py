"""`Schema`, a fitted model's record of its views, and `learn_schema`, which infers it from training data.

Training data is returned as streams, so that a batch is encoded from the caller's own container when it is needed.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mvh._arrays import Rows, is_compact
from mvh._encoded import Data
from mvh._streams import Stream, Summary, as_stream, summary
from mvh.data.containers import Name, Table
from mvh.data.views import Views
from mvh.families import Categorical, Family
from mvh.schema import limits
from mvh.schema.detection import claim_block_name, detect_encoding, is_valid_block_name, raise_labels_error
from mvh.schema.encoding import Encoding
from mvh.schema.named_columns import match_parts, view_of
from mvh.schema.named_columns import resolve as resolve
from mvh.schema.requests import Column, requested_columns
from mvh.schema.requests import requested_families as requested_families
from mvh.training import multihost
from mvh.training.multihost import pooled

Ignored = Collection[Name | tuple[Name, int] | None]
"""What is not to be read of new data: views by name, and single columns as (view, flat column)."""


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """How each view is encoded as one or more blocks.

    Attributes:
        views: view name -> its encoding.
        stems: view name -> a form of it that is valid as a block name. A view with one block gives the block this name,
            and a view with several uses it as their prefix.
        means: block name -> its training mean in scaled units, with 0 where it was never observed.
        target: the name of the view that was given as the target, if any.
        covariates: the names of the views that are conditioned on, and neither modelled nor predicted.
    """

    views: dict[Name, Encoding]
    stems: dict[Name, str]
    means: Data
    target: Name | None = None
    covariates: tuple[Name, ...] = ()

    @functools.cached_property
    def blocks(self) -> dict[str, Family]:
        """The family of every block, in the order of the views."""
        return {block: family for view in self.views.values() for block, family in view.blocks.items()}

    @functools.cached_property
    def groups(self) -> dict[Name, tuple[str, ...]]:
        """The names of each view's blocks."""
        return {name: tuple(view.blocks) for name, view in self.views.items()}

    @property
    def size(self) -> int:
        """The number of values in one encoded row."""
        return sum(family.size for family in self.blocks.values())

    @property
    def table_names(self) -> list[Name]:
        """The names of the views as the caller gave them, without the columns that were split off as views."""
        separated = {name for view in self.views.values() for name in view.separated or ()}
        return [name for name in self.views if name not in separated]

    def view_name(self, key: object) -> Name:
        """Return the view name that `key` refers to, or raise `ValueError`."""
        return view_of(key, self.views)

    def feature_names(self, sizes: Mapping[str, int]) -> list[str]:
        """Name the units of hidden blocks of these sizes `<block>_<i>`.

        The units of a block that is private to a view are named `private_<view>_<i>`, with the view's original name.
        """
        shown = {f"private_{key}": view for view, stem in self.stems.items() for key in (stem, *self.groups[view])}
        used: Counter[str] = Counter()
        names = []
        for block, size in sizes.items():
            label = f"private_{shown[block]}" if block in shown else block
            names += [f"{label}_{i}" for i in range(used[label], used[label] + size)]
            used[label] += size
        return names

    def element_names(self, block: str) -> list[str]:
        """Name each element of a block's flattened values after its column, or `column=class` if it is one-hot."""
        view = next(view for view in self.views.values() if block in view.blocks)
        family = view.blocks[block]
        names = []
        for position in view.positions[block].tolist():
            column = str(position if view.columns is None else view.columns[position])
            if isinstance(family, Categorical):
                labels = view.element_labels(position)
                names += [f"{column}={c}" for c in (*labels, *range(len(labels), family.classes))]
            else:
                names.append(column)
        return names

    def match(self, views: Views, ignore: Ignored = ()) -> tuple[dict[Name, Table], list[str]]:
        """Match new data with the training views and columns.

        Args:
            views: any of the training views.
            ignore: the views to leave out, and the columns to read as missing.

        Returns:
            Training view name -> a table with the training columns, and notes on missing and extra columns.
        """
        tables: dict[Name, Table] = {}
        notes = []
        for key, table in views._tables.items():
            view = self.views[self.view_name(key)]
            if view.name not in ignore or view.separated:
                hidden = [item[1] for item in ignore if isinstance(item, tuple) and item[0] == view.name]
                parts, view_notes = match_parts(table, view, self.views, hidden)
                # A column that is also passed as a view of its own, such as y, is read from that view.
                tables = parts | tables | {view.name: parts[view.name]}
                notes += view_notes * (view.name not in ignore)
        order = [*map(self.view_name, views), *tables]
        return {name: tables[name] for name in order if name not in ignore}, notes

    def encode(self, tables: Mapping[Name, Table], rows: slice) -> Data:
        """Encode a slice of the rows of tables from `match`. The blocks of an absent view are all NaN."""
        data: Data = {}
        for name, view in self.views.items():
            data |= view.encode(tables[name].take(rows) if name in tables else None, rows.stop - rows.start)
        return data

    def encode_all(self, tables: Mapping[Name, Table], n_rows: int) -> Data:
        """Encode all the rows of tables from `match`, chunk by chunk, into one array for each block."""
        data = {block: limits.Gathered(n_rows) for block in self.blocks}
        for rows in limits.chunks(n_rows, self.size):
            for block, values in self.encode(tables, rows).items():
                data[block].add(values)
        return {block: buffer.values for block, buffer in data.items()}

    @classmethod
    def of_blocks(cls, blocks: Mapping[str, Family], data: Data) -> "Schema":
        """Build the schema of data that is already encoded, such as the input of an upper layer of a stack.

        Each block becomes a view of the same name, with no scaling.
        """
        views: dict[Name, Encoding] = {}
        for name, family in blocks.items():
            n = math.prod(family.unit_shape)
            classes = dict.fromkeys(range(n), list(range(family.shape[-1]))) if isinstance(family, Categorical) else {}  # noqa: RUF024
            views[name] = Encoding(
                name=name,
                shape=family.unit_shape,
                columns=None,
                blocks={name: family},
                positions={name: np.arange(n)},
                classes=classes,
                offset=np.zeros(n),
                scale=np.ones(n),
                modelled=np.ones(n, bool),
                constant=np.full(n, np.nan),
            )
        return cls(views, {name: name for name in blocks}, _block_means(data))


def learn_schema(
    views: Views,
    families: Any,
    *,
    scale: bool,
    target: object,
    supported: Sequence[str] | None,
    takes_levels: bool = False,
    default_family: Callable[[Column], str | None] | None = None,
) -> tuple[Schema, Data, list[str]]:
    """Infer the schema of training data, and encode the data with it.

    Args:
        views: the training data. In a multi-process fit, these are this process's rows.
        families: the model's `families` argument: None, one family for all the views, or a dict by view or column.
        scale: whether to standardise Gaussian columns.
        target: the name of the target view, or None.
        supported: the names of the families that the model can take, or None for all.
        takes_levels: whether ordinal columns become `Ordinal` blocks, rather than scores in a Gaussian block.
        default_family: the model's own choice for a column that `families` leaves open, if it makes one.

    Returns:
        The schema; block name -> a stream of shape (rows, *family.shape), over the rows of all the processes; and notes
        for the user.
    """
    tables = views._tables
    (n_rows,) = views.shape
    limits.check_training_size(len(tables), sum(table.width for table in tables.values()))
    total = sum(multihost.gather(n_rows, "the number of rows"))
    if total < 2:
        raise ValueError(f"Fitting needs at least 2 rows; got {total}.")
    target = None if target is None else view_of(target, tables, " as the target: pass it as y, or in X")
    requested = requested_families(families, tables)
    by_column = requested_columns(families, tables)

    taken = {str(name) for name in tables if is_valid_block_name(name)}
    stems = {name: str(name) if is_valid_block_name(name) else claim_block_name(name, taken) for name in tables}
    encodings = {}
    summaries = {}
    notes = list(views._notes)
    sizes = {"n_rows": total, "n_columns": sum(table.width for table in tables.values())}
    for name, table in tables.items():
        request = requested.get(name)
        encodings[name], view_notes, surveyed = detect_encoding(
            table,
            request,
            by_column.get(name, {}),
            stem=stems[name],
            taken=taken,
            scale=scale,
            is_target=name == target,
            supported=supported,
            takes_levels=takes_levels,
            choose=default_family and _chooser(default_family, is_target=name == target, **sizes),
        )
        notes += view_notes
        summaries[name] = surveyed.summary
        # A family that is given for all the views applies only to their numeric columns. One that is given for this
        # view in particular is a mistake if the view has nothing but labels.
        is_explicit = isinstance(families, Mapping) and isinstance(request, str) and request != "categorical"
        if is_explicit and len(encodings[name].classes) == table.width and not encodings[name].levels:
            raise_labels_error(table, encodings[name].classes, request)
    if not any(np.any(view.modelled & np.isnan(view.constant)) for view in encodings.values()):
        raise ValueError("Every column is constant or empty, so there is nothing to learn.")
    schema = Schema(encodings, stems, {}, target)
    limits.check_training_size(len(tables), schema.size)
    data: Data = {}
    for name, view in encodings.items():
        data |= _view_streams(view, tables[name], summaries[name], keep=n_rows * schema.size <= limits.KEPT_CELLS)
    data = pooled(data)
    return dataclasses.replace(schema, means=_block_means(data)), data, notes


def _chooser(default_family: Callable[[Column], str | None], **shared: Any) -> Callable[..., str | None]:
    """Wrap a model's choice of family as a function of the fields of a `Column` that are not in `shared`."""
    return lambda **fields: default_family(Column(**shared, **fields))


class ViewStream(Stream):
    """A stream that encodes one block of a view on demand."""

    table: Table
    """The view that the block is read from."""


def in_memory(data: Mapping[str, Any]) -> Data:
    """Read every block that is a stream into one array."""
    return {block: _read_all(x) if isinstance(x, Stream) else x for block, x in data.items()}


def _view_streams(view: Encoding, table: Table, stats: Summary, *, keep: bool) -> dict[str, Stream]:
    """Return a stream for each block of a training view, after checking its values against their summary `stats`.

    With `keep`, each block is encoded once, on first use, and cached, unless the view is sparse or memory-mapped.
    """
    keep = keep and not is_compact(table.matrix)
    return {block: _block_stream(view, block, table, stats, keep) for block in view.blocks}


def _block_stream(view: Encoding, block: str, table: Table, stats: Summary, keep: bool) -> Stream:
    """Return one block as a stream. A numeric block is checked once, and its summary is derived from `stats`."""
    family = view.blocks[block]
    used = view.modelled[view.positions[block]]
    columns = view.positions[block][used]
    shape = (len(table), *family.shape)
    without_ids = dataclasses.replace(table, ids=None)  # Ids are needed only for error messages.
    is_rescaled = view.is_rescaled(block)

    def read(rows: Rows) -> np.ndarray:
        if not is_rescaled:
            return view.encode_block(block, table.take(rows))
        return view.encode_block(block, without_ids.take(rows), checked=True)

    def summarise() -> Summary:
        scaled = stats.scaled(columns, view.offset[columns], view.scale[columns])
        return scaled.placed(np.flatnonzero(used), family.shape)

    derive_summary = summarise if is_rescaled else None
    if derive_summary:
        view.check(block, table, stats.low[columns], stats.high[columns], stats.whole[columns])
    cached = functools.cache(lambda: as_stream(_read_all(Stream(read, shape))))
    stream = ViewStream((lambda rows: cached()[rows]) if keep else read, shape, derive_summary)
    stream.table = table
    return stream


def _read_all(x: Stream) -> np.ndarray:
    parts = limits.chunks(len(x), math.prod(x.shape[1:]))
    return limits.gathered((x[rows] for rows in parts), len(x)) if len(x) else x[:]


def _block_means(data: Data) -> Data:
    return {block: summary(x).mean.astype(np.float32) for block, x in data.items()}
