"""One view's passage between the caller's units and the blocks that a model sees."""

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
_LARGEST = 1e18


def family_name(family: Family) -> str:
    """'gaussian', 'bernoulli', ..."""
    return next((name for name, cls in FAMILIES.items() if type(family) is cls), type(family).__name__.lower())


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """How one view is encoded. Arrays have one entry for each flat column.

    Between the two ends, a view is a float64 matrix of *codes*: numbers in the caller's units, and for a column of
    labels the position of the label among its classes.
    """

    name: Name
    shape: tuple[int, ...]
    columns: pd.Index | None
    blocks: dict[str, Family]
    positions: dict[str, np.ndarray]
    """Block -> the flat column of each unit. A column that carries no information may be in no block."""
    classes: dict[int, list[Any]]
    """Flat column -> its labels, for the columns of labels."""
    offset: np.ndarray
    scale: np.ndarray
    modelled: np.ndarray
    """False for a column that the model never sees: one that is empty, or constant and not discrete."""
    constant: np.ndarray
    """The code of a column that held one value in training, else NaN."""
    categories: dict[int, tuple[list[Any], bool]] | None = None
    """Flat column -> its categories in the caller's order and whether they are ordered, if it is a pandas category."""
    limits: np.ndarray | None = None
    """(2, flat columns): the scaled values below and above which a new row is far outside the training range."""

    @property
    def width(self) -> int:
        """The number of flat columns."""
        return math.prod(self.shape)

    def encode(self, table: Table | None, n_rows: int) -> Data:
        """A table whose columns have been matched, as blocks. No table gives blocks of gaps."""
        if table is None:
            return {block: np.full((n_rows, *f.shape), np.nan, np.float32) for block, f in self.blocks.items()}
        return {block: self.encode_block(block, table) for block in self.blocks}

    def encode_block(self, block: str, table: Table, *, checked: bool = False) -> np.ndarray:
        """One block of a matched table, as a new array. Numbers that were `checked` before aren't checked again."""
        family, used = self.blocks[block], self.modelled[self.positions[block]]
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
            gathered = isinstance(table.rows, np.ndarray) and numbers.flags.writeable  # So not the caller's memory.
            values = _scaled(numbers, self.offset[columns], self.scale[columns], copy=not gathered)
            if not used.all():
                values, some = np.full((len(table), len(used)), np.nan, np.float32), values
                values[:, used] = some
        return values.reshape(len(table), *family.shape)

    def check(self, block: str, table: Table, low: np.ndarray, high: np.ndarray, whole: np.ndarray) -> None:
        """Refuse a number that the block can't take. The cells are read only if its columns' extremes look wrong."""
        family, columns = self.blocks[block], self.positions[block][self.modelled[self.positions[block]]]

        def too_large(x: np.ndarray) -> np.ndarray:
            return np.abs(_scaled(x, self.offset[columns], self.scale[columns])) > _LARGEST

        witnesses = np.stack([low, high, np.where(whole, low, np.floor(low) + 0.5)])
        interval = family._listed is None  # Extremes can't vouch for a list of values such as -1 and 1.
        if interval and not too_large(witnesses[:2]).any() and not support.outside(family, witnesses).any():
            return
        for rows in limits.chunks(len(table), table.width):
            codes = (part := table.take(rows)).numbers(columns)
            outside, takes = support.outside(family, codes), support.in_words(family)
            remedy = f"Correct it, or fit with another family: families={{{table.name!r}: 'gaussian'}}"
            _refuse(outside, codes, part, columns, f"but the {family_name(family)} family takes {takes}. {remedy}")
            remedy = "too large to compute with. Check its units, and fit with scale=True"
            _refuse(too_large(codes), codes, part, columns, remedy)

    def decode(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        """Means or draws, as codes: the likeliest class of a column of labels, and the constant of a constant one."""
        n_rows = len(data[next(iter(self.blocks))])
        codes = np.full((n_rows, self.width), np.nan)
        for block, family in self.blocks.items():
            positions, values = self.positions[block], np.asarray(data[block], np.float64)
            values = values.argmax(-1) if isinstance(family, Categorical) else values
            codes[:, positions] = values.reshape(n_rows, -1) * self.scale[positions] + self.offset[positions]
        return np.where(self.modelled & np.isnan(self.constant), codes, self.constant)

    def decode_std(self, variances: Mapping[str, np.ndarray]) -> np.ndarray:
        """Standard deviations in the caller's units. Labels have none."""
        n_rows = len(variances[next(iter(self.blocks))])
        std = np.full((n_rows, self.width), np.nan)
        for block, family in self.blocks.items():
            if not isinstance(family, Categorical):
                variance = np.asarray(variances[block], np.float64).reshape(n_rows, -1)
                std[:, self.positions[block]] = np.sqrt(variance.clip(0)) * self.scale[self.positions[block]]
        return np.where(np.isnan(self.constant), np.where(self.modelled, std, np.nan), 0.0)

    def log_jacobian(self, data: Data) -> np.ndarray:
        """What turns each row's log density in scaled units into one in the caller's units."""
        total = np.zeros(len(data[next(iter(self.blocks))]))
        for block, positions in self.positions.items():
            observed = ~np.isnan(data[block].reshape(len(total), len(positions), -1)[..., 0])
            total -= observed @ np.log(self.scale[positions])
        return total

    def _class_codes(self, table: Table, positions: np.ndarray) -> np.ndarray:
        codes = np.empty((len(table), len(positions)))
        for i, (position, (found, labels)) in enumerate(zip(positions, table.factorized(positions), strict=True)):
            classes = self.classes[position]
            codes[:, i] = class_codes(labels, classes)[found]
            if len(unseen := np.flatnonzero(codes[:, i] < 0)):
                label = labels[found[unseen[0]]]
                raise ValueError(
                    f"{table.where(unseen[0], position)} holds {label!r}, a class that wasn't in the training data"
                    f" ({listing(classes)}).{suggest(label, classes)} Use NaN to treat it as missing, or fit with a"
                    " pandas category that lists every class."
                )
        return codes


def class_codes(labels: Iterable[Any], classes: list[Any]) -> np.ndarray:
    """Each label's position among the classes: NaN for None, and -1 for a stranger.

    1, 1.0 and "1" are the same where need be, since files turn labels into text and gaps turn them into floats.
    """

    def text(label: Any) -> str:
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)

    known: dict[Any, float] = {None: np.nan}
    for spelling in (text, str, lambda label: label):
        known |= {spelling(label): code for code, label in enumerate(classes)}
    return np.array([known[x] if x in known else known.get(str(x), known.get(text(x), -1)) for x in labels], float)


def _scaled(x: np.ndarray, offset: np.ndarray, scale: np.ndarray, copy: bool = True) -> np.ndarray:
    """As float32. The arithmetic is in float64, a few rows at a time."""
    with np.errstate(over="ignore"):
        if not offset.any() and np.all(scale == 1):
            return x.astype(np.float32, order="C", copy=copy)
        reusable = not copy and x.dtype == np.float32 and x.flags.c_contiguous
        values, step = x if reusable else np.empty(x.shape, np.float32), max(_CACHED_CELLS // x.shape[1], 1)
        for start in range(0, len(x), step):
            part = x[start : start + step].astype(float)
            part -= offset
            part /= scale
            values[start : start + step] = part
        return values


def _refuse(bad: np.ndarray, codes: np.ndarray, table: Table, positions: np.ndarray, why: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(f"{table.where(row, positions[column])} holds {codes[row, column]:.10g}, {why}.")
