"""Choose the families, the blocks and the scaling of a training view, from a survey of its columns."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from flax import nnx

from mvh._compat import HIDDEN_PREFIXES
from mvh.data.containers import Name, Table
from mvh.data.messages import count, listing, plain, suggest
from mvh.families import Binomial, Categorical, Family, Gaussian, Multinomial
from mvh.families.names import FAMILIES
from mvh.schema.encoding import Encoding, family_name
from mvh.schema.limits import UnsuitableDataError
from mvh.schema.survey import Survey, looks_like_classes, sorted_classes, survey

_Block = tuple[Family, np.ndarray]
"""A block's family, and the flat column of each of its units."""

_MIN_COUNT_COLUMNS = 10

Request = str | Family | type[Family] | None
"""What `families` asks for a view: a built-in family's name, an instance, a user's class, or None to infer it."""


def detect_encoding(
    table: Table,
    request: Request,
    *,
    stem: str,
    taken: set[str],
    scale: bool,
    is_target: bool,
    supported: Sequence[str] | None,
) -> tuple[Encoding, list[str], Survey]:
    """Infer the encoding of one training view.

    Args:
        table: the view.
        request: the family that the user asked for, if any.
        stem: the name of the view's block, or the prefix of their names if it has several.
        taken: the block names that are in use. New names are added to it.
        scale: whether to standardise Gaussian columns.
        is_target: whether the view is the target, whose integers may be class labels.
        supported: the names of the families that the model can take, or None for all.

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
    stats = survey(table, all_labels=request == "categorical" or isinstance(request, Categorical))
    if stats.empty.all():
        raise ValueError(f"View {table.name!r} has no observed values. Leave it out.")

    if isinstance(request, Family):
        stats, parts = _block_from_instance(table, stats, request)
    else:
        if request == "categorical" and table.columns is None and table.values.dtype.kind in "biuf":
            stats = _with_classes(
                stats, sorted_classes({label for labels in stats.classes.values() for label in labels})
            )
        parts = _group_columns(table, stats, request, supported)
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
        modelled[units] = ~stats.empty[units] & (~stats.constant[units] | (family.discrete & ~stats.is_label[units]))
        varying = units[modelled[units] & ~stats.constant[units]]
        if scale and type(family) is Gaussian:
            offset[varying] = stats.mean[varying]
            spread[varying] = stats.std[varying]
        elif not is_categorical:
            _check_resolution(table, stats, varying)
        kind = f"{family_name(family)}{family.shape[-1] if is_categorical else ''}"
        name = stem if len(parts) == 1 else claim_block_name(f"{stem}_{kind}", taken)
        blocks[name] = family
        positions[name] = units
        if len(parts) > 1:
            notes.append(f"In view {table.name!r}, {family_name(family)}: {listing(map(table.column, units))}.")
    notes += _uninformative_notes(table, constant, "constant column", prediction="that constant")
    notes += _uninformative_notes(table, stats.empty, "empty column", prediction="NaN")
    if request is None:
        gaussian = [i for family, units in parts if type(family) is Gaussian for i in units[~constant[units]]]
        notes += _gaussian_notes(table, stats, np.array(gaussian, int))
    encoding = Encoding(
        name=table.name,
        shape=table.shape,
        columns=table.columns,
        blocks=blocks,
        positions=positions,
        classes=stats.classes,
        offset=offset,
        scale=spread,
        modelled=modelled,
        constant=np.where(constant, stats.low, np.nan),
        categories=_pandas_categories(table) if stats.classes else None,
        limits=(stats.plausible_range - offset) / spread,
    )
    return encoding, notes, stats


def check_request(request: object) -> Request:
    """Validate one value of `families`. A built-in class, or any spelling of its name, becomes its canonical name."""
    if request is None or isinstance(request, Family):
        return request
    for name, cls in FAMILIES.items():
        if request is cls or (isinstance(request, str) and request.lower().replace("-", "_") == name):
            return name
    if isinstance(request, type) and issubclass(request, Family):
        return request
    raise ValueError(f"Unknown family {request!r}.{suggest(request, FAMILIES)} The families are {', '.join(FAMILIES)}.")


def raise_labels_error(table: Table, classes: dict[int, list[Any]], request: object) -> NoReturn:
    """Raise the `ValueError` for a numeric family that was requested for a view of labels."""
    position, labels = next(iter(classes.items()))
    raise ValueError(
        f"Column {table.column(position)!r} of view {table.name!r} holds labels, such as {listing(labels, 3)}, so its"
        f" family can't be {request!r}. Convert it to numbers, or leave the view out of families."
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


def _group_columns(table: Table, stats: Survey, request: str | None, supported: Sequence[str] | None) -> list[_Block]:
    """Group a view's columns into blocks, one for each family, or for each number of classes.

    Columns of labels are categorical. Numeric columns get the requested family. Without a request they are Gaussian,
    except that 0/1 columns are Bernoulli if the whole view is binary, or if it is a table of mixed columns and not of
    counts. An inferred family that the model does not support is replaced by one that it does.
    """
    is_label = stats.is_label
    numeric = ~is_label & ~stats.empty
    varying = ~stats.constant & ~stats.empty
    # A column's kind is a family's name, a number of classes, or "" if it belongs to no block.
    kinds = np.full(table.width, "", object)
    if request is not None:
        kinds[numeric] = request
    elif stats.binary[numeric].all():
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
    if request is None and supported is not None:
        fallback = "gaussian" if "gaussian" in supported else next((s for s in supported if s != "categorical"), "")
        if fallback:
            kinds[[kind not in ("", *supported) for kind in kinds]] = fallback
    for position, labels in stats.classes.items():
        kinds[position] = len(labels) if len(labels) > 1 else ""

    # Columns with no information are left out, unless the view would lose its shape or its only block by that.
    discrete = np.array([kind != "" and (isinstance(kind, int) or FAMILIES[kind].discrete) for kind in kinds])
    kinds[~varying & ~discrete] = ""
    distinct = list(dict.fromkeys(kinds[kinds != ""]))
    if not distinct or (len(distinct) == 1 and len(table.shape) > 1):
        kind = distinct[0] if distinct else (supported or ["gaussian"])[0]
        stray = (kinds != kind) & ~stats.empty & (is_label | isinstance(kind, int) | (kind == "bernoulli"))
        if not distinct or not stray.any():
            return [(_make_family(kind, table.shape or (1,), stats, kinds != ""), np.arange(table.width))]
    return [
        (_make_family(k, (int(np.sum(kinds == k)),), stats, kinds == k), np.flatnonzero(kinds == k)) for k in distinct
    ]


def _make_family(kind: str | int, shape: tuple[int, ...], stats: Survey, columns: np.ndarray) -> Family:
    """Build the family of some columns. `kind` is a family's name, or a number of classes."""
    if isinstance(kind, int):
        return Categorical(shape, classes=kind)
    if kind == "binomial":
        return Binomial(shape, trials=int(stats.high[columns].max(initial=1)))
    return FAMILIES[kind](shape)


def _block_from_instance(table: Table, stats: Survey, family: Family) -> tuple[Survey, list[_Block]]:
    """Make the whole view one block of the family instance that the user gave, after checking that it fits."""
    if math.prod(family.unit_shape) != table.width:
        hint = " Give one label for each unit, not one-hot rows." if isinstance(family, Categorical) else ""
        raise ValueError(
            f"View {table.name!r} has {count(table.width, 'column')}, but its family is {family!r}. Give that size, or"
            f" just the name {family_name(family)!r}.{hint}"
        )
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


def _gaussian_notes(table: Table, stats: Survey, columns: np.ndarray) -> list[str]:
    """Return a note if columns that were inferred to be Gaussian look like counts, or are positive and skewed."""
    low, mean, high, std = (x[columns] for x in (stats.low, stats.mean, stats.high, stats.std))
    # A Gaussian of this mean and deviation has at least 5% of its mass below zero.
    skewed = (low >= 0) & (mean < 1.645 * std) & (high - mean > 2 * (mean - low))
    if len(columns) >= _MIN_COUNT_COLUMNS and np.all(stats.whole[columns] & (low >= 0)) and skewed.mean() > 0.5:
        return [
            f"View {table.name!r} looks like raw counts, and is fitted as Gaussian. So predictions can be negative, and"
            " the leading factor may only be each row's total, such as its sequencing depth. Divide each row by its"
            f" total and take log1p, or pass families={{{table.name!r}: 'multinomial'}} (--family)."
        ]
    if not skewed.any():
        return []
    return [
        f"View {table.name!r} has {count(skewed.sum(), 'positive, skewed column')} fitted as Gaussian, so predictions"
        f" can be negative: {listing(map(table.column, columns[skewed]))}. Fit the log1p of such a column, and undo"
        " it with expm1."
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
