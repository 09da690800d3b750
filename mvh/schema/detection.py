"""Choose the families, the blocks and the scaling of a training view, from a survey of its columns."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from flax import nnx

from mvh._compat import HIDDEN_PREFIXES
from mvh.data.containers import Name, Table
from mvh.data.messages import count, listing, plain
from mvh.families import Binomial, Categorical, Family, Gaussian, Multinomial
from mvh.families.names import FAMILIES
from mvh.families.ordinal import Ordinal
from mvh.schema.encoding import Encoding, check_positive, family_name
from mvh.schema.floors import Floors
from mvh.schema.levels import Levels
from mvh.schema.limits import UnsuitableDataError, chunks
from mvh.schema.named_columns import Remainder
from mvh.schema.requests import Request, check_request
from mvh.schema.survey import Survey, looks_like_classes, sorted_classes, summary_of, survey, value_counts

_Block = tuple[Family, np.ndarray]
"""A block's family, and the flat column of each of its units."""

_MIN_COUNT_COLUMNS = 10

_LEVELS_IN_A_BLOCK = (8, 32)
"""Ordinal columns share a block, padded to one length, unless one of these numbers of levels separates them."""
_MIN_SHARE_OF_ZEROS = 0.05
_MIN_VALUES_FOR_FLOOR = 20

Chooser = Callable[..., str | None]
"""A model's choice of a family, given as keywords the fields of a `Column` that concern the column's own view."""


def detect_encoding(
    table: Table,
    request: Request,
    by_column: Mapping[int, str],
    *,
    stem: str,
    taken: set[str],
    scale: bool,
    is_target: bool,
    supported: Sequence[str] | None,
    takes_levels: bool,
    choose: Chooser | None,
) -> tuple[Encoding, list[str], Survey]:
    """Infer the encoding of one training view.

    Args:
        table: the view.
        request: the family that the user asked for, if any.
        by_column: flat column -> the family that the user asked for it, which overrides `request`.
        stem: the name of the view's block, or the prefix of their names if it has several.
        taken: the block names that are in use. New names are added to it.
        scale: whether to standardise Gaussian columns.
        is_target: whether the view is the target, whose integers may be class labels.
        supported: the names of the families that the model can take, or None for all.
        takes_levels: whether ordinal columns become `Ordinal` blocks, rather than scores in the Gaussian block.
        choose: the model's own choice of family for a column that the user has left open, if it makes one.

    Returns:
        The encoding, notes for the user, and the survey of the columns.

    Raises:
        UnsuitableDataError: if the view needs a family that the model does not support.
    """
    notes = []
    if isinstance(request, type):
        request = _instantiate(table, request)
    if request is None and is_target and "categorical" in (supported or FAMILIES) and looks_like_classes(table):
        request = "categorical"
        notes.append(
            f"The whole numbers of target {table.name!r} are taken as classes. To take them as amounts, pass"
            f" families={{{table.name!r}: 'gaussian'}}."
        )
    asked = np.full(table.width, request if isinstance(request, str) else "", object)
    asked[list(by_column)] = list(by_column.values())
    takes_labels = isinstance(request, Categorical) and not isinstance(request, Ordinal)
    stats = survey(table, (asked == "categorical") | takes_labels)
    if stats.empty.all():
        raise ValueError(f"View {table.name!r} has no observed values. Leave it out.")

    if request == "categorical" and table.columns is None and table.values.dtype.kind in "biuf":
        stats = _with_classes(stats, sorted_classes({label for labels in stats.classes.values() for label in labels}))
    categories = _pandas_categories(table) if stats.classes else None
    # The encoding has no blocks yet, but it can read ordinal columns.
    encoding = Encoding(
        name=table.name,
        shape=table.shape,
        columns=table.columns,
        blocks={},
        positions={},
        classes=stats.classes,
        offset=np.zeros(table.width),
        scale=np.ones(table.width),
        modelled=np.zeros(table.width, bool),
        constant=np.full(table.width, np.nan),
        categories=categories,
        separated=dict(table.separated) if isinstance(table, Remainder) else None,
    )
    is_ordered = np.isin(np.arange(table.width), [i for i, (_, ordered) in (categories or {}).items() if ordered])
    for position, name in by_column.items():
        if position in stats.classes and name != "categorical" and not (name == "ordinal" and is_ordered[position]):
            raise_labels_error(table, {position: stats.classes[position]}, name)

    levels: dict[int, Levels] = {}
    logged = np.zeros(table.width, bool)
    if isinstance(request, Ordinal):
        levels = _levels_of_instance(encoding, table, stats, request, is_ordered)
        parts: list[_Block] = [(request, np.arange(table.width))]
    elif isinstance(request, Family):
        stats, parts = _block_from_instance(table, stats, request)
    else:
        kinds = _infer_kinds(table, stats, supported)
        applies = (asked != "") & ~stats.empty & (~stats.is_label | (is_ordered & (asked == "ordinal")))
        kinds[applies] = asked[applies]
        if choose is not None:
            _apply_choices(kinds, asked == "", table, stats, is_ordered, choose)
        varying = ~stats.constant & ~stats.empty
        levels = _learn_levels(encoding, table, np.flatnonzero((kinds == "ordinal") & varying), asked)
        logged = (kinds == "lognormal") & varying
        kinds[kinds == "lognormal"] = "gaussian"
        if not takes_levels or "ordinal" not in (supported or FAMILIES):
            kinds[kinds == "ordinal"] = "gaussian"
        parts = _group_columns(table, stats, kinds, levels, supported)
    seen = _as_transformed(table, stats, logged, list(levels))
    for family, _ in parts:
        if supported is not None and family_name(family) not in supported:
            raise UnsuitableDataError(
                f"View {table.name!r} needs the {family_name(family)} family, and this model takes only"
                f" {', '.join(supported)}. Recode the view, or use MultiViewHarmonium, which takes every family."
            )

    modelled = np.zeros(table.width, bool)
    offset = np.zeros(table.width)
    spread = np.ones(table.width)
    blocks = {}
    positions = {}
    constant = stats.constant
    for family, units in parts:
        if isinstance(family, Multinomial):
            _check_multinomial(table, stats, units)
            constant[units] = False  # A category that never occurred in training still has a probability.
        is_categorical = isinstance(family, Categorical)
        # A constant continuous column has no density, whereas a constant discrete one has an ordinary probability.
        modelled[units] = ~stats.empty[units] & (~stats.constant[units] | (family.discrete and not is_categorical))
        modelled[units] &= ~(stats.constant & stats.is_label)[units]
        varying = units[modelled[units] & ~stats.constant[units]]
        if scale and type(family) is Gaussian:
            offset[varying] = seen.mean[varying]
            spread[varying] = seen.std[varying]
        elif not is_categorical:
            _check_resolution(table, seen, varying)
        kind = f"{family_name(family)}{family.shape[-1] if is_categorical else ''}"
        name = stem if len(parts) == 1 else claim_block_name(f"{stem}_{kind}", taken)
        blocks[name] = family
        positions[name] = units
        if len(parts) > 1:
            notes.append(f"In view {table.name!r}, {family_name(family)}: {listing(map(table.column, units))}.")
    notes += _uninformative_notes(table, constant, "constant column", prediction="that constant")
    notes += _uninformative_notes(table, stats.empty, "empty column", prediction="NaN")
    is_inferred = np.zeros(table.width, bool)
    for family, units in parts:
        is_inferred[units] = type(family) is Gaussian and request is None
    is_inferred[list(levels)] = False
    gaussian = np.flatnonzero(is_inferred & modelled & ~logged & (asked == ""))
    floors = _find_floors(table, stats, gaussian)
    notes += _gaussian_notes(table, stats, gaussian, floors)
    limits = (seen.plausible_range - offset) / spread
    limits[:, list(levels)] = [[-np.inf], [np.inf]]
    encoding = dataclasses.replace(
        encoding,
        blocks=blocks,
        positions=positions,
        classes=stats.classes,
        offset=offset,
        scale=spread,
        modelled=modelled,
        constant=np.where(constant, stats.low, np.nan),
        limits=limits,
        levels=levels or None,
        logged=logged if logged.any() else None,
        floors=floors,
    )
    return encoding, notes, stats


def raise_labels_error(table: Table, classes: dict[int, list[Any]], request: object) -> NoReturn:
    """Raise the `ValueError` for a numeric family that was requested for a view of labels."""
    position, labels = next(iter(classes.items()))
    remedy = "Convert it to numbers, or leave it out of families."
    if request == "ordinal" or isinstance(request, Ordinal):
        remedy = "Give their order, as in pd.Categorical(column, categories=[...], ordered=True), or number them."
    raise ValueError(
        f"Column {table.column(position)!r} of view {table.name!r} holds labels, such as {listing(labels, 3)}, so its"
        f" family can't be {request!r}. {remedy}"
    )


def is_valid_block_name(name: Name) -> bool:
    """Return whether a view's name can name a block: it must be a key of an `nnx.Dict`, and unlike a hidden block's."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"[^\W\d_][\w -]*", name) is not None
        and not name.startswith(HIDDEN_PREFIXES)
        and not hasattr(nnx.Dict, name)
    )


def claim_block_name(name: Name, taken: set[str]) -> str:
    """Return a valid block name that resembles `name` and is not in `taken`, and add it to `taken`."""
    safe = str(name) if is_valid_block_name(name) else "view_" + re.sub(r"\W+", "_", str(name))
    while safe in taken:
        safe += "_"
    taken.add(safe)
    return safe


def _infer_kinds(table: Table, stats: Survey, supported: Sequence[str] | None) -> np.ndarray:
    """Infer the name of each column's family, which is "" for a column that belongs to no block.

    Columns of labels are categorical. Numeric columns are Gaussian, except that 0/1 columns are Bernoulli if the whole
    view is binary, or if it is a table of mixed columns and not of counts. A numeric family that the model does not
    support is replaced by one that it does.
    """
    is_label = stats.is_label
    numeric = ~is_label & ~stats.empty
    varying = ~stats.constant & ~stats.empty
    kinds = np.full(table.width, "", object)
    if stats.binary[numeric].all():
        kinds[numeric] = "bernoulli"
    else:
        kinds[numeric] = "gaussian"
        is_table = table.is_frame
        are_counts = not is_label.any() and np.all((stats.whole & (stats.low >= 0))[numeric])
        flags = np.array([dtype.kind == "b" for dtype in table.dtypes])
        if stats.binary[numeric & varying].all() and (numeric & varying).any():
            kinds[numeric] = np.where(stats.binary[numeric], "bernoulli", "")
        elif (is_table or is_label.any()) and (flags.any() or not are_counts):
            kinds[numeric & varying & stats.binary] = "bernoulli"
    if supported is not None:
        fallback = "gaussian" if "gaussian" in supported else next((s for s in supported if s != "categorical"), "")
        if fallback:
            kinds[[kind not in ("", *supported) for kind in kinds]] = fallback
    kinds[is_label] = "categorical"
    return kinds


def _apply_choices(
    kinds: np.ndarray, is_open: np.ndarray, table: Table, stats: Survey, is_ordered: np.ndarray, choose: Chooser
) -> None:
    """Let the model choose the family of each varying column of the mask `is_open`. `kinds` is changed in place."""
    for i in np.flatnonzero(is_open & ~stats.constant & ~stats.empty):
        moments = {name: getattr(stats, name)[i].item() for name in ("low", "high", "mean", "std", "whole")}
        column = {"view": table.name, "name": table.column(i), "view_shape": table.shape}
        moments["n_observed"] = int(stats.count[i])
        choice = check_request(choose(family=kinds[i], is_ordered=bool(is_ordered[i]), **column, **moments))
        if choice is None or choice == kinds[i]:
            continue
        suits = (choice == "ordinal" and is_ordered[i]) if i in stats.classes else choice != "categorical"
        if not isinstance(choice, str) or not suits:
            raise ValueError(
                f"_default_family chose {choice!r} for the {kinds[i]} column {table.column(i)!r} of view"
                f" {table.name!r}. It may name a numeric family for numbers, and 'ordinal' for an ordered category."
            )
        kinds[i] = choice


def _learn_levels(view: Encoding, table: Table, positions: np.ndarray, asked: np.ndarray) -> dict[int, Levels]:
    """Choose the levels of some flat columns. An ordered category has a level for each label that it declares."""
    levels = {}
    for i, (values, counts) in (value_counts(table, positions, view.ordinal_values) if len(positions) else {}).items():
        found = _atoms(np.arange(len(view.classes[i])), values, counts) if i in view.classes else None
        levels[i] = dataclasses.replace(found or Levels.learn(values, counts), is_requested=asked[i] != "")
    return levels


def _atoms(atoms: np.ndarray, values: np.ndarray, counts: np.ndarray) -> Levels:
    """Make a level of each of the `atoms`, which include all the `values` that have these `counts`."""
    return Levels.atoms(atoms.astype(float), np.bincount(np.searchsorted(atoms, values), counts, len(atoms)))


def _levels_of_instance(
    view: Encoding, table: Table, stats: Survey, family: Ordinal, is_ordered: np.ndarray
) -> dict[int, Levels]:
    """Choose the levels of a view whose family is an instance, so that each unit has as many as the instance says.

    They are a column's own or, failing that, the distinct values of the whole view, or the numbers from 0.
    """
    _check_size(table, family)
    if unordered := {i: labels for i, labels in stats.classes.items() if not is_ordered[i]}:
        raise_labels_error(table, unordered, family)
    positions = np.flatnonzero(~stats.constant & ~stats.empty)
    levels = _learn_levels(view, table, positions, np.full(table.width, "ordinal"))
    wanted = family.is_level.sum(axis=-1).ravel()
    tallies = value_counts(table, positions, view.ordinal_values)
    pooled = np.unique(np.concatenate([np.zeros(0), *(values for values, _ in tallies.values())]))
    for i in (i for i in levels if len(levels[i]) != wanted[i]):
        atoms = pooled if len(pooled) == wanted[i] else np.arange(wanted[i])
        if i in stats.classes or not np.isin(tallies[i][0], atoms).all():
            raise ValueError(
                f"Column {table.column(i)!r} of view {table.name!r} has {len(levels[i])} levels, but its family is"
                f" {family!r}. Give just the name 'ordinal'."
            )
        levels[i] = _atoms(atoms, *tallies[i])
    return levels


def _as_transformed(table: Table, stats: Survey, logged: np.ndarray, ordinal: list[int]) -> Survey:
    """Return the survey with the statistics of logarithms in the `logged` columns, and of scores in `ordinal` ones."""
    fields = {name: getattr(stats, name).copy() for name in ("low", "high", "mean", "std", "whole")}
    fields["mean"][ordinal] = 0
    fields["std"][ordinal] = 1
    if logged.any():
        positions = np.flatnonzero(logged)
        for rows in chunks(len(table), table.width) if (stats.low[logged] <= 0).any() else ():
            check_positive(table.take(rows).numbers(positions), table.take(rows), positions)
        logarithms = summary_of(table, positions, np.log)
        for name, values in fields.items():
            values[logged] = getattr(logarithms, name)
    return dataclasses.replace(stats, **fields)


def _find_floors(table: Table, stats: Survey, columns: np.ndarray) -> Floors | None:
    """Find those of some Gaussian columns that are non-negative by nature: skewed to the right, or often exactly 0.

    A symmetric column may only happen to be positive, so a model is free to extrapolate it below zero.
    """
    columns = columns[(stats.low[columns] >= 0) & (stats.count[columns] >= _MIN_VALUES_FOR_FLOOR)]
    low, mean, high, std, n = (x[columns] for x in (stats.low, stats.mean, stats.high, stats.std, stats.count))
    has_floor = (high - mean > (2 + 20 / n) * (mean - low)) | ((low == 0) & (mean < 1.5 * std))
    # By Cantelli's inequality, a column whose mean is further from 0 can't have enough zeros.
    unsure = ~has_floor & (low == 0) & (mean < std / np.sqrt(_MIN_SHARE_OF_ZEROS))
    if unsure.any():
        share = summary_of(table, columns[unsure], lambda x: 1 - np.sign(x)).mean
        has_floor[unsure] = (share >= _MIN_SHARE_OF_ZEROS) & (share * n[unsure] > 2.5)
    return Floors(*(x[has_floor] for x in (columns, low, mean, std))) if has_floor.any() else None


def _group_columns(
    table: Table, stats: Survey, names: np.ndarray, levels: Mapping[int, Levels], supported: Sequence[str] | None
) -> list[_Block]:
    """Group a view's columns into blocks, given the name of each one's family.

    There is a block for each family, for each number of classes, and for each range of numbers of levels.
    """
    varying = ~stats.constant & ~stats.empty
    # A column's kind is a family's name, a number of classes, a range of levels, or "" if it belongs to no block.
    kinds = names.copy()
    for position in np.flatnonzero(names == "categorical").tolist():
        kinds[position] = len(stats.classes[position]) if len(stats.classes[position]) > 1 else ""
    for position in np.flatnonzero(names == "ordinal").tolist():
        group = np.searchsorted(_LEVELS_IN_A_BLOCK, len(levels.get(position, ()))) if len(table.shape) <= 1 else 0
        kinds[position] = f"ordinal {group}" if varying[position] else ""

    # Columns with no information are left out, unless the view would lose its shape or its only block by that.
    discrete = np.array([isinstance(kind, int) or (kind in FAMILIES and FAMILIES[kind].discrete) for kind in kinds])
    kinds[~varying & ~discrete] = ""
    distinct = list(dict.fromkeys(kinds[kinds != ""]))
    if not distinct or (len(distinct) == 1 and len(table.shape) > 1):
        kind = distinct[0] if distinct else (supported or ["gaussian"])[0]
        stray = (kinds != kind) & ~stats.empty & (stats.is_label | isinstance(kind, int) | (kind == "bernoulli"))
        if not distinct or not stray.any():
            everything = np.arange(table.width)
            return [(_make_family(kind, table.shape or (1,), stats, everything, levels), everything)]
    groups = {kind: np.flatnonzero(kinds == kind) for kind in distinct}
    return [(_make_family(kind, units.shape, stats, units, levels), units) for kind, units in groups.items()]


def _make_family(
    kind: str | int, shape: tuple[int, ...], stats: Survey, units: np.ndarray, levels: Mapping[int, Levels]
) -> Family:
    """Build the family of the flat columns `units`, which are of one kind."""
    if isinstance(kind, int):
        return Categorical(shape, classes=kind)
    if kind.startswith("ordinal"):
        scores = [levels[i].scores if i in levels else np.zeros(1) for i in units]
        most = max(map(len, scores))
        return Ordinal(shape, classes=most, scores=[np.pad(x, (0, most - len(x)), "edge") for x in scores])
    if kind == "binomial":
        return Binomial(shape, trials=int(np.nanmax(stats.high[units], initial=1)))
    return FAMILIES[kind](shape)


def _check_size(table: Table, family: Family) -> None:
    """Raise `ValueError` unless a family instance has a unit for each of the view's columns."""
    if math.prod(family.unit_shape) != table.width:
        hint = " Give one label for each unit, not one-hot rows." if isinstance(family, Categorical) else ""
        raise ValueError(
            f"View {table.name!r} has {count(table.width, 'column')}, but its family is {family!r}. Give that size, or"
            f" just the name {family_name(family)!r}.{hint}"
        )


def _block_from_instance(table: Table, stats: Survey, family: Family) -> tuple[Survey, list[_Block]]:
    """Make the whole view one block of the family instance that the user gave, after checking that it fits."""
    _check_size(table, family)
    if isinstance(family, Categorical):
        pooled = sorted_classes({label for labels in stats.classes.values() for label in labels})
        if all(label in range(family.classes) for label in pooled) and len(pooled) < family.classes:
            pooled = list(range(family.classes))
        if len(pooled) == family.classes:
            stats = _with_classes(stats, pooled)
        elif any(len(labels) != family.classes for labels in stats.classes.values()):
            raise ValueError(
                f"View {table.name!r} has {len(pooled)} classes ({listing(pooled)}), but its family is {family!r}."
                " Give just the name 'categorical'."
            )
    elif stats.classes:
        raise_labels_error(table, stats.classes, family)
    return stats, [(family, np.arange(table.width))]


def _instantiate(table: Table, cls: type[Family]) -> Family:
    """Build a user's family from the shape of the view alone."""
    try:
        return cls(table.shape or (1,))
    except TypeError as error:
        raise ValueError(
            f"Can't make the family of view {table.name!r} from its size alone ({error}). Give an instance, as in"
            f" families={{{table.name!r}: {cls.__name__}({table.width}, ...)}}."
        ) from error


def _with_classes(stats: Survey, labels: list[Any]) -> Survey:
    """Return the survey with the same classes in every column of labels."""
    high = np.where(stats.empty, np.nan, len(labels) - 1)
    return dataclasses.replace(stats, classes=dict.fromkeys(stats.classes, labels), high=high)


def _check_multinomial(table: Table, stats: Survey, columns: np.ndarray) -> None:
    """Raise `ValueError` if a multinomial view has a single column, or an empty one, which hides every row's total."""
    if len(columns) < 2:
        raise ValueError(
            f"View {table.name!r} has one column of counts, and the multinomial family shares a total among several."
            f" Use families={{{table.name!r}: 'poisson'}}."
        )
    for position in columns[stats.empty[columns]]:
        raise ValueError(
            f"Column {table.column(position)!r} of view {table.name!r} is empty, so no row of this multinomial view"
            " has a known total. Leave the column out, or fill it with 0."
        )


def _check_resolution(table: Table, stats: Survey, columns: np.ndarray) -> None:
    """Raise `ValueError` if float32 would round away the variation of a column that is not standardised."""
    for position in columns[stats.std[columns] < 1e-6 * np.abs(stats.mean[columns])]:
        raise ValueError(
            f"Column {table.column(position)!r} of view {table.name!r} varies by only {stats.std[position]:.3g} around"
            f" {stats.mean[position]:.3g}, which float32 can't resolve. Subtract the offset, or fit it as Gaussian with"
            " scale=True."
        )


def _gaussian_notes(table: Table, stats: Survey, columns: np.ndarray, floors: Floors | None) -> list[str]:
    """Return a note if columns that were inferred to be Gaussian look like counts, or are positive and skewed."""
    low, mean, high, std = (x[columns] for x in (stats.low, stats.mean, stats.high, stats.std))
    # A Gaussian of this mean and deviation has at least 5% of its mass below zero.
    skewed = (low >= 0) & (mean < 1.645 * std) & (high - mean > 2 * (mean - low))
    if len(columns) >= _MIN_COUNT_COLUMNS and np.all(stats.whole[columns] & (low >= 0)) and skewed.mean() > 0.5:
        return [
            f"View {table.name!r} looks like raw counts, and is fitted as Gaussian. So the leading factor may only"
            " be each row's total, such as its sequencing depth. Pass"
            f" families={{{table.name!r}: 'negative_binomial'}} (--family), which gives each row a size factor."
        ]
    named = np.intersect1d(columns[skewed], [] if floors is None else floors.positions).astype(int)
    if not len(named):
        return []
    return [
        f"View {table.name!r} has {count(len(named), 'skewed column')} fitted as Gaussian, and kept from being"
        f" negative: {listing(map(table.column, named))}. The family 'ordinal', or 'lognormal' if there are no zeros,"
        " gives such a column truer intervals and samples."
    ]


def _uninformative_notes(table: Table, mask: np.ndarray, noun: str, prediction: str) -> list[str]:
    """Return a note on what will be predicted for the columns in `mask`, if there are any."""
    if not mask.any():
        return []
    names = listing(map(table.column, np.flatnonzero(mask)))
    return [f"View {table.name!r} has {count(mask.sum(), noun)}, predicted as {prediction}: {names}."]


def _pandas_categories(table: Table) -> dict[int, tuple[list[Any], bool]] | None:
    """Map each categorical column to its categories and whether they are ordered, or return None if there is none."""
    categories = {
        position: ([plain(label) for label in dtype.categories], bool(dtype.ordered))
        for position, dtype in enumerate(table.dtypes)
        if isinstance(dtype, pd.CategoricalDtype)
    }
    return categories or None
