"""`Encoding`, which converts one view between the caller's units and the blocks that a model sees."""

import dataclasses
import functools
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
from mvh.schema.floors import Floors
from mvh.schema.levels import Levels

_CACHED_CELLS = 2**15
_MAX_MAGNITUDE = 1e18
_MAX_LOGARITHM = 700.0
_DRAWS_FOR_MOMENTS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """The mapping between one view's columns and its blocks.

    A flat column is one position in a flattened row, and `offset`, `scale`, `modelled` and `constant` have an entry for
    each. Between the caller's values and the blocks, a view is represented by *codes*: a float64 matrix of shape (rows,
    flat columns) that holds numbers in the caller's units, and the index of its class in place of each label.

    A Gaussian block may hold a function of a column: the logarithm of a log-normal column, or the score of an ordinal
    column's level. `expected`, `deviations`, `probabilities` and `drawn` undo that, and describe one distribution.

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
        levels: flat column -> its levels, for the ordinal columns.
        logged: a mask of the log-normal columns, whose `offset`, `scale` and `limits` apply to their logarithms.
        floors: the Gaussian columns that are never predicted or drawn below zero.
        separated: the name of each view that was a column of this one -> its position in the whole table.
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
    levels: dict[int, Levels] | None = None
    logged: np.ndarray | None = None
    floors: Floors | None = None
    separated: dict[Name, int] | None = None

    @property
    def width(self) -> int:
        """The number of flat columns."""
        return math.prod(self.shape)

    @property
    def family_names(self) -> list[str]:
        """The names of the families of the view's columns, in the order of its blocks."""
        names: list[str] = []
        for block, family in self.blocks.items():
            columns = self.positions[block][self.modelled[self.positions[block]]]
            is_ordinal, is_logged = self._is_ordinal[columns], self._is_logged[columns]
            is_plain = not len(columns) or not np.all(is_ordinal | is_logged)
            names += [family_name(family)] * is_plain + ["ordinal"] * bool(is_ordinal.any())
            names += ["lognormal"] * bool(is_logged.any())
        return list(dict.fromkeys(names))

    @functools.cached_property
    def scored(self) -> dict[int, tuple[str, int]]:
        """Map each ordinal column that a Gaussian block holds as a score to that block, and its flat unit there."""
        units = {position: self._units[position] for position in self.levels or ()}
        return {p: unit for p, unit in units.items() if not isinstance(self.blocks[unit[0]], Categorical)}

    @property
    def needs_variances(self) -> bool:
        """Whether the means of some columns depend on the variances of their block."""
        return bool(self.scored) or self.logged is not None

    @property
    def least_draws(self) -> int:
        """How many draws of each row `drawn` needs. For some columns it estimates the moments of the draws."""
        return _DRAWS_FOR_MOMENTS if self.scored or self.floors is not None else 1

    def element_labels(self, position: int) -> list[Any]:
        """What each element of a one-hot column stands for, without any padding."""
        if not self._is_ordinal[position]:
            return self.classes.get(position, [])
        return (
            self.categories[position][0]
            if self.categories and position in self.classes
            else self._levels(position).names
        )

    def is_rescaled(self, block: str) -> bool:
        """Whether a block's values are just the caller's numbers, shifted and scaled."""
        is_transformed = (self._is_ordinal | self._is_logged)[self.positions[block]].any()
        return not is_transformed and not isinstance(self.blocks[block], Categorical)

    @functools.cached_property
    def _is_ordinal(self) -> np.ndarray:
        return np.isin(np.arange(self.width), list(self.levels or ()))

    @property
    def _is_logged(self) -> np.ndarray:
        return np.zeros(self.width, bool) if self.logged is None else self.logged

    # From the caller's values to blocks.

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
            is_ordinal = self._is_ordinal[columns].any()
            codes[:, used] = self._level_indices(table, columns) if is_ordinal else self._class_codes(table, columns)
            values = (codes[..., None] == np.arange(family.classes)).astype(np.float32)
            values[np.isnan(codes)] = np.nan
        else:
            numbers = table.raw_numbers(columns) if self.is_rescaled(block) else self._transformed(table, columns)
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

    def ordinal_values(self, table: Table, positions: np.ndarray) -> np.ndarray:
        """Read some ordinal columns as float64, with its rank in place of each label."""
        is_label = np.isin(positions, list(self.classes))
        values = np.empty((len(table), len(positions)))
        values[:, ~is_label] = table.numbers(positions[~is_label])
        for i, codes in zip(np.flatnonzero(is_label), self._class_codes(table, positions[is_label]).T, strict=True):
            ranks = np.argsort(self._codes_by_rank(positions[i]))
            values[:, i] = np.where(np.isnan(codes), np.nan, ranks[np.nan_to_num(codes).astype(int)])
        return values

    def _codes_by_rank(self, position: int) -> np.ndarray:
        """The index among the sorted `classes` of each level of an ordered pandas categorical."""
        assert self.categories is not None
        return class_codes(self.categories[position][0], self.classes[position]).astype(int)

    def _level_indices(self, table: Table, positions: np.ndarray) -> np.ndarray:
        """Read some ordinal columns as the index of each value's level, with NaN for a missing value."""
        values = self.ordinal_values(table, positions)
        for i, position in enumerate(positions):
            values[:, i] = self._levels(position).index(values[:, i])
        return values

    def _levels(self, position: int) -> Levels:
        assert self.levels is not None
        return self.levels[position]

    def _transformed(self, table: Table, positions: np.ndarray) -> np.ndarray:
        """Read some columns of a Gaussian block, with scores for ordinal columns and logarithms for log-normal ones."""
        is_ordinal, is_logged = self._is_ordinal[positions], self._is_logged[positions]
        values = np.empty((len(table), len(positions)))
        values[:, ~is_ordinal] = table.numbers(positions[~is_ordinal])
        check_positive(values[:, is_logged], table, positions[is_logged])
        values[:, is_logged] = np.log(values[:, is_logged])
        indices = self._level_indices(table, positions[is_ordinal])
        for i, index in zip(np.flatnonzero(is_ordinal), indices.T, strict=True):
            scores = self._levels(positions[i]).scores
            values[:, i] = np.where(np.isnan(index), np.nan, scores[np.nan_to_num(index).astype(int)])
        return values

    # From a model's answers to the caller's units. Moments are block -> (rows, *family.shape).

    def expected(self, means: Data, variances: Data) -> np.ndarray:
        """Return each cell's mean or its most probable class, as codes. `variances` is read if `needs_variances`."""
        codes = self.decode(means)
        if self.floors is not None:
            codes[:, self.floors.positions] = self.floors.raised_mean(codes[:, self.floors.positions])
        if self.logged is not None:
            codes[:, self.logged] = _exp(codes[:, self.logged] + self.decode_std(variances)[:, self.logged] ** 2 / 2)
        for position, p in self.probabilities(means, variances, self.levels or ()).items():
            codes[:, position] = p.argmax(axis=1) if position in self.classes else self._levels(position).mean(p)
        return codes

    def deviations(self, means: Data, variances: Data) -> np.ndarray:
        """Return each cell's standard deviation, of shape (rows, flat columns). It is NaN for a column of labels."""
        std = self.decode_std(variances)
        if self.floors is not None:
            floored = self.floors.positions
            std[:, floored] = self.floors.capped_std(self.decode(means)[:, floored], std[:, floored])
        if self.logged is not None:
            variance = std[:, self.logged] ** 2
            std[:, self.logged] = _exp(self.decode(means)[:, self.logged] + variance) * np.sqrt(-np.expm1(-variance))
        for position, p in self.probabilities(means, variances, self.levels or ()).items():
            std[:, position] = np.nan if position in self.classes else self._levels(position).std(p)
        return std

    def probabilities(self, means: Data, variances: Data, positions: Iterable[int]) -> dict[int, np.ndarray]:
        """Map each of some modelled categorical or ordinal columns to its probabilities, (rows, classes or levels).

        Those of labels are in the order of `classes`. `variances` is read only if `needs_variances`.
        """
        found = {}
        for position in positions:
            block, unit = self._units[position]
            family = self.blocks[block]
            if isinstance(family, Categorical):
                # A model that regresses on the one-hot values can leave the probability simplex.
                p = _unit(means[block], unit, family.classes).clip(1e-12)
                p /= p.sum(axis=1, keepdims=True)
                if self._is_ordinal[position]:  # Padding stands for the top level.
                    p = np.add.reduceat(p, np.arange(len(self._levels(position))), axis=1)
            else:
                moments = (_unit(x[block], unit, 1)[:, 0] for x in (means, variances))
                p = np.exp(self._levels(position).log_given_score(*moments))
            is_ranked = self._is_ordinal[position] and position in self.classes
            found[position] = p[:, np.argsort(self._codes_by_rank(position))] if is_ranked else p
        return found

    def drawn(self, draws: Data, rng: np.random.Generator) -> np.ndarray:
        """Convert draws, block -> (n, rows, *family.shape), to codes of shape (n, rows, flat columns).

        `n` must be at least `least_draws`.
        """
        batch = draws[next(iter(self.blocks))].shape[:2]
        codes = self.decode({block: draws[block].reshape(-1, *family.shape) for block, family in self.blocks.items()})
        codes = codes.reshape(*batch, self.width)
        if self.floors is not None:
            codes[..., self.floors.positions] = self.floors.rectified(codes[..., self.floors.positions])
        if self.logged is not None:
            codes[..., self.logged] = _exp(codes[..., self.logged])
        for position, levels in (self.levels or {}).items():
            x = codes[..., position]
            level = levels.from_scores(x, rng) if position in self.scored else x.astype(int).clip(0, len(levels) - 1)
            is_label = position in self.classes
            codes[..., position] = self._codes_by_rank(position)[level] if is_label else levels.draw(level, rng)
        return codes

    @functools.cached_property
    def _units(self) -> dict[int, tuple[str, int]]:
        """Map each flat column that is in a block to that block, and its flat unit there."""
        return {p: (block, i) for block, columns in self.positions.items() for i, p in enumerate(columns.tolist())}

    def decode(self, data: Mapping[str, np.ndarray]) -> np.ndarray:
        """Undo the scaling of the blocks' means or samples, giving a matrix of shape (rows, flat columns).

        A one-hot unit gives its most probable index, a constant column its constant, and an empty column NaN.
        Logarithms and scores are left as they are.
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
        """Convert the variances of the blocks to the standard deviations of what `decode` gives, (rows, flat columns).

        A constant column gets 0, and other columns of labels and empty columns get NaN.
        """
        n_rows = len(variances[next(iter(self.blocks))])
        std = np.full((n_rows, self.width), np.nan)
        for block, family in self.blocks.items():
            if not isinstance(family, Categorical):
                variance = np.asarray(variances[block], np.float64).reshape(n_rows, -1)
                std[:, self.positions[block]] = np.sqrt(variance.clip(0)) * self.scale[self.positions[block]]
        return np.where(np.isnan(self.constant), np.where(self.modelled, std, np.nan), 0.0)

    def log_jacobian(self, data: Data, table: Table | None) -> np.ndarray:
        """Return the term, of shape (rows,), that converts the log density of some rows' blocks to that of `table`.

        It is the log Jacobian of the scaling and of any logarithms, and the log density of each ordinal value given its
        level. Only the observed entries of a row contribute, and `table` is None if there are none.
        """
        total = np.zeros(len(data[next(iter(self.blocks))]))
        for block, positions in self.positions.items():
            observed = ~np.isnan(data[block].reshape(len(total), len(positions), -1)[..., 0])
            total -= observed @ np.log(self.scale[positions])
        if table is not None and self.logged is not None:
            total -= np.nansum(np.log(table.numbers(np.flatnonzero(self.logged))), axis=1)
        if table is not None and self.levels is not None:
            values = self.ordinal_values(table, np.array(list(self.levels)))
            total += sum(levels.log_density_within(x) for levels, x in zip(self.levels.values(), values.T, strict=True))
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


def check_positive(values: np.ndarray, table: Table, positions: np.ndarray) -> None:
    """Raise `ValueError` at the first of the values of some log-normal columns that has no logarithm."""
    why = "but the lognormal family takes only positive values. Correct it, or fit the column as 'ordinal'"
    _raise_at_first(values <= 0, values, table, positions, why)


def _exp(x: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(x, _MAX_LOGARITHM))


def _unit(values: np.ndarray, unit: int, size: int) -> np.ndarray:
    """Take one flat unit, of `size` elements, from a block's values, as float64 of shape (rows, size)."""
    return np.asarray(np.reshape(values, (len(values), -1, size))[:, unit], np.float64)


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
