"""`Encoding`, which converts one view between the caller's units and the blocks that a model sees."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh._encoded import Data
from mvh._streams import extremes
from mvh.data.containers import Name, Table
from mvh.data.messages import listing, suggest
from mvh.families import Categorical, Family
from mvh.families import base as support
from mvh.families.names import FAMILIES
from mvh.schema import limits

_CACHED_CELLS = 2**15
_MAX_MAGNITUDE = 1e18


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """The mapping between one view's columns and its blocks.

    A flat column is one position in a flattened row, and `offset`, `scale`, `modelled` and `constant` have an entry for
    each. Between the caller's values and the blocks, a view is represented by *codes*: a float64 matrix of shape (rows,
    flat columns) that holds numbers in the caller's units, and the index of its class in place of each label.

    Attributes:
        name: the view's name.
        shape: the shape of one row.
        columns: the names of the flat columns, if they had any in training.
        blocks: block name -> family.
        positions: block name -> the flat column of each unit. A column with no information may be in no block.
        classes: flat column -> its classes, for the columns of labels.
        offset: what is subtracted from a column, before it is divided by `scale`.
        scale: what a column is divided by.
        modelled: False for a column that the model never sees, because it is empty, or constant and not discrete.
        constant: the code of a column that had a single value in training, and NaN for the others.
        categories: flat column -> its categories in the caller's order and whether they are ordered, for the columns
            that were pandas categoricals.
        limits: (2, flat columns), the scaled values below and above which new data is far outside the training range.
    """

    name: Name
    shape: tuple[int, ...]
    columns: pd.Index | None
    blocks: dict[str, Family]
    positions: dict[str, np.ndarray]
    classes: dict[int, list[Any]]
    offset: np.ndarray
    scale: np.ndarray
    modelled: np.ndarray
    constant: np.ndarray
    categories: dict[int, tuple[list[Any], bool]] | None = None
    limits: np.ndarray | None = None

    @property
    def width(self) -> int:
        """The number of flat columns."""
        return math.prod(self.shape)

    def encode(self, table: Table | None, n_rows: int) -> Data:
        """Encode a table that has the training columns as blocks. If `table` is None, the blocks are all NaN."""
        if table is None:
            return {block: np.full((n_rows, *f.shape), np.nan, np.float32) for block, f in self.blocks.items()}
        return {block: self.encode_block(block, table) for block in self.blocks}

    def encode_block(self, block: str, table: Table, *, checked: bool = False) -> np.ndarray:
        """Encode one block: scale its numbers, or make its labels one-hot.

        Args:
            block: the block's name.
            table: rows of this view, with the training columns.
            checked: whether the numbers have already passed `check`, which is then skipped.

        Returns:
            A new float32 array of shape (rows, *family.shape), with NaN for missing values and for unmodelled columns.
        """
        family = self.blocks[block]
        used = self.modelled[self.positions[block]]
        columns = self.positions[block][used]
        if isinstance(family, Categorical):
            codes = np.full((len(table), len(used)), np.nan)
            codes[:, used] = self._class_codes(table, columns)
            values = (codes[..., None] == np.arange(family.classes)).astype(np.float32)
            values[np.isnan(codes)] = np.nan
        else:
            numbers = table.raw_numbers(columns)
            if not checked and numbers.size:
                self.check(block, table, *extremes(numbers))
            # Indexing by an array has made a copy, which can be scaled in place without changing the caller's data.
            is_copy = isinstance(table.rows, np.ndarray) and numbers.flags.writeable
            values = _scaled(numbers, self.offset[columns], self.scale[columns], copy=not is_copy)
            if not used.all():
                padded = np.full((len(table), len(used)), np.nan, np.float32)
                padded[:, used] = values
                values = padded
        return values.reshape(len(table), *family.shape)

    def check(self, block: str, table: Table, low: np.ndarray, high: np.ndarray, whole: np.ndarray) -> None:
        """Raise `ValueError` at the first number that is outside the block's support, or too large to compute with.

        `low`, `high` and `whole` are the `extremes` of the block's modelled columns. The table itself is read only if
        they do not prove that all its values are valid.
        """
        family = self.blocks[block]
        columns = self.positions[block][self.modelled[self.positions[block]]]

        def too_large(x: np.ndarray) -> np.ndarray:
            return np.abs(_scaled(x, self.offset[columns], self.scale[columns])) > _MAX_MAGNITUDE

        # The minimum, the maximum, and a fraction if the column has any, stand for all of a column's values.
        witnesses = np.stack([low, high, np.where(whole, low, np.floor(low) + 0.5)])
        interval = family._custom_values is None  # Extremes prove nothing about a support such as {-1, 1}.
        if interval and not too_large(witnesses[:2]).any() and not support.outside(family, witnesses).any():
            return
        for rows in limits.chunks(len(table), table.width):
            part = table.take(rows)
            codes = part.numbers(columns)
            outside = support.outside(family, codes)
            takes = support.describe_support(family)
            remedy = f"Correct it, or fit with another family: families={{{table.name!r}: 'gaussian'}}"
            _raise_at_first(
                outside, codes, part, columns, f"but the {family_name(family)} family takes {takes}. {remedy}"
            )
            remedy = "too large to compute with. Check its units, and fit with scale=True"
            _raise_at_first(too_large(codes), codes, part, columns, remedy)

    def decode(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        """Convert the means or samples of the blocks to codes, of shape (rows, flat columns).

        A column of labels gets its most probable class, a constant column its constant, and an empty column NaN.
        """
        n_rows = len(data[next(iter(self.blocks))])
        codes = np.full((n_rows, self.width), np.nan)
        for block, family in self.blocks.items():
            positions = self.positions[block]
            values = np.asarray(data[block], np.float64)
            values = values.argmax(-1) if isinstance(family, Categorical) else values
            codes[:, positions] = values.reshape(n_rows, -1) * self.scale[positions] + self.offset[positions]
        return np.where(self.modelled & np.isnan(self.constant), codes, self.constant)

    def decode_std(self, variances: Mapping[str, np.ndarray]) -> np.ndarray:
        """Convert the variances of the blocks to standard deviations in the caller's units, (rows, flat columns).

        A constant column gets 0, and other columns of labels and empty columns get NaN.
        """
        n_rows = len(variances[next(iter(self.blocks))])
        std = np.full((n_rows, self.width), np.nan)
        for block, family in self.blocks.items():
            if not isinstance(family, Categorical):
                variance = np.asarray(variances[block], np.float64).reshape(n_rows, -1)
                std[:, self.positions[block]] = np.sqrt(variance.clip(0)) * self.scale[self.positions[block]]
        return np.where(np.isnan(self.constant), np.where(self.modelled, std, np.nan), 0.0)

    def log_jacobian(self, data: Data) -> np.ndarray:
        """Return the term, of shape (rows,), that converts a log density from scaled units to the caller's units.

        Only the observed entries of a row contribute.
        """
        total = np.zeros(len(data[next(iter(self.blocks))]))
        for block, positions in self.positions.items():
            observed = ~np.isnan(data[block].reshape(len(total), len(positions), -1)[..., 0])
            total -= observed @ np.log(self.scale[positions])
        return total

    def _class_codes(self, table: Table, positions: np.ndarray) -> np.ndarray:
        """Return the class indices of some columns of labels. A class that was not seen in training is an error."""
        codes = np.empty((len(table), len(positions)))
        for i, (position, (inverse, labels)) in enumerate(zip(positions, table.factorized(positions), strict=True)):
            classes = self.classes[position]
            codes[:, i] = class_codes(labels, classes)[inverse]
            unseen = np.flatnonzero(codes[:, i] < 0)
            if len(unseen):
                label = labels[inverse[unseen[0]]]
                raise ValueError(
                    f"{table.where(unseen[0], position)} holds {label!r}, a class that wasn't in the training data"
                    f" ({listing(classes)}).{suggest(label, classes)} Use NaN to treat it as missing, or fit with a"
                    " pandas category that lists every class."
                )
        return codes


def family_name(family: Family) -> str:
    """Return the name of a block's family, such as "gaussian". A user's family is named after its class."""
    return next((name for name, cls in FAMILIES.items() if type(family) is cls), type(family).__name__.lower())


def class_codes(labels: Iterable[Any], classes: list[Any]) -> np.ndarray:
    """Return the index of each label among `classes`, as floats, with NaN for None and -1 for an unknown label.

    Failing an exact match, 1, 1.0 and "1" are the same label, because files turn integers into text, and missing values
    turn them into floats.
    """

    def text(label: Any) -> str:
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)

    known: dict[Any, float] = {None: np.nan}
    for spelling in (text, str, lambda label: label):
        known |= {spelling(label): code for code, label in enumerate(classes)}
    return np.array([known[x] if x in known else known.get(str(x), known.get(text(x), -1)) for x in labels], float)


def _scaled(x: np.ndarray, offset: np.ndarray, scale: np.ndarray, copy: bool = True) -> np.ndarray:
    """Return `(x - offset) / scale` as float32. It is computed in float64, in chunks that fit in the CPU cache.

    If `copy` is False, `x` may be overwritten.
    """
    with np.errstate(over="ignore"):
        if not offset.any() and np.all(scale == 1):
            return x.astype(np.float32, order="C", copy=copy)
        reusable = not copy and x.dtype == np.float32 and x.flags.c_contiguous
        values = x if reusable else np.empty(x.shape, np.float32)
        step = max(_CACHED_CELLS // x.shape[1], 1)
        for start in range(0, len(x), step):
            part = x[start : start + step].astype(float)
            part -= offset
            part /= scale
            values[start : start + step] = part
        return values


def _raise_at_first(bad: np.ndarray, codes: np.ndarray, table: Table, positions: np.ndarray, why: str) -> None:
    """Raise `ValueError`, naming the first cell where `bad` is true, if there is one."""
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(f"{table.where(row, positions[column])} holds {codes[row, column]:.10g}, {why}.")
