"""Choosing a training view's families, blocks and scaling.

Which of a view's columns go into which block, and the checks that a block's columns must pass.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pandas as pd
from flax import nnx

from mvh.data.containers import Name, Table
from mvh.data.messages import count, listing, plain, suggest
from mvh.families import Binomial, Categorical, Family, Gaussian, Multinomial
from mvh.families.names import FAMILIES
from mvh.schema.encoding import Encoding, family_name
from mvh.schema.limits import UnsuitableDataError
from mvh.schema.survey import Survey, looks_like_classes, ordered, survey

Part = tuple[Family, np.ndarray]
"""A family, and the flat column of each of its units."""

_LEAST_COUNT_COLUMNS = 10


def parts_of(table: Table, found: Survey, request: str | None, supported: Sequence[str] | None) -> list[Part]:
    """Group a view's columns by kind."""
    is_label = found.is_label
    numeric = ~is_label & ~found.empty
    varying = ~found.constant & ~found.empty
    kinds = np.full(table.width, "", object)
    if request is not None:
        kinds[numeric] = request
    elif found.binary[numeric].all():
        kinds[numeric] = "bernoulli"
    else:
        kinds[numeric] = "gaussian"
        is_table = table.is_frame
        are_counts = not is_label.any() and np.all((found.whole & (found.low >= 0))[numeric])
        flags = np.array([dtype.kind == "b" for dtype in table.dtypes])
        if found.binary[numeric & varying].all() and (numeric & varying).any():
            kinds[numeric] = np.where(found.binary[numeric], "bernoulli", "")
        elif (is_table or is_label.any()) and (flags.any() or not are_counts):
            kinds[numeric & varying & found.binary] = "bernoulli"
    if request is None and supported is not None:
        fallback = "gaussian" if "gaussian" in supported else next((s for s in supported if s != "categorical"), "")
        if fallback:
            kinds[[kind not in ("", *supported) for kind in kinds]] = fallback
    for position, labels in found.classes.items():
        kinds[position] = len(labels) if len(labels) > 1 else ""

    # Columns without information are left out where that costs the view nothing: not its shape, and not its last block.
    discrete = np.array([kind != "" and (isinstance(kind, int) or FAMILIES[kind].discrete) for kind in kinds])
    kinds[~varying & ~discrete] = ""
    distinct = list(dict.fromkeys(kinds[kinds != ""]))
    if not distinct or (len(distinct) == 1 and len(table.shape) > 1):
        kind = distinct[0] if distinct else (supported or ["gaussian"])[0]
        stray = (kinds != kind) & ~found.empty & (is_label | isinstance(kind, int) | (kind == "bernoulli"))
        if not distinct or not stray.any():
            return [(_family(kind, table.shape or (1,), found, kinds != ""), np.arange(table.width))]
    return [(_family(k, (int(np.sum(kinds == k)),), found, kinds == k), np.flatnonzero(kinds == k)) for k in distinct]


def _family(kind: str | int, shape: tuple[int, ...], found: Survey, columns: np.ndarray) -> Family:
    """`kind` is a family's name, or a number of classes."""
    if isinstance(kind, int):
        return Categorical(shape, classes=kind)
    if kind == "binomial":
        return Binomial(shape, trials=int(found.high[columns].max(initial=1)))
    return FAMILIES[kind](shape)


def family_notes(table: Table, found: Survey, columns: np.ndarray) -> list[str]:
    """Notes on those of these columns, inferred to be Gaussian, that the family suits badly."""
    low, mean, high, std = (x[columns] for x in (found.low, found.mean, found.high, found.std))
    # A Gaussian of this mean and deviation has at least 5% of its mass below zero.
    skewed = (low >= 0) & (mean < 1.645 * std) & (high - mean > 2 * (mean - low))
    if len(columns) >= _LEAST_COUNT_COLUMNS and np.all(found.whole[columns] & (low >= 0)) and skewed.mean() > 0.5:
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


def check_resolution(table: Table, found: Survey, columns: np.ndarray) -> None:
    """Refuse unscaled columns whose variation float32 would round away."""
    for position in columns[found.std[columns] < 1e-6 * np.abs(found.mean[columns])]:
        raise ValueError(
            f"Column {table.column(position)!r} of view {table.name!r} varies by only {found.std[position]:.3g} around"
            f" {found.mean[position]:.3g}, which float32 can't resolve. Subtract the offset, or fit it as Gaussian with"
            " scale=True."
        )


def check_bag(table: Table, found: Survey, columns: np.ndarray) -> None:
    """Refuse a multinomial view whose shares or totals could never be known."""
    if len(columns) < 2:
        raise ValueError(
            f"View {table.name!r} has one column of counts, and the multinomial family shares a total among several."
            f" Use families={{{table.name!r}: 'poisson'}}."
        )
    for position in columns[found.empty[columns]]:
        raise ValueError(
            f"Column {table.column(position)!r} of view {table.name!r} is empty, so no row of this multinomial view"
            " has a known total. Leave the column out, or fill it with 0."
        )


_HIDDEN_PREFIXES = ("shared", "hidden", "private_", "prototype")

Request = str | Family | type[Family] | None
"""A built-in family's name, a block, a user's own class, or nothing."""


def is_safe(name: Name) -> bool:
    """Whether a view's name can be a block's: a key of an `nnx.Dict`, and unlike any hidden block's."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"[^\W\d_][\w -]*", name) is not None
        and not name.startswith(_HIDDEN_PREFIXES)
        and not hasattr(nnx.Dict, name)
    )


def claim(name: Name, taken: set[str]) -> str:
    """A safe name like this one that isn't taken yet. It is added to `taken`."""
    safe = str(name) if is_safe(name) else "view_" + re.sub(r"\W+", "_", str(name))
    while safe in taken:
        safe += "_"
    taken.add(safe)
    return safe


def check_request(request: object) -> Request:
    """One value of `families`, in its normal spelling."""
    if request is None or isinstance(request, Family):
        return request
    for name, cls in FAMILIES.items():
        if request is cls or (isinstance(request, str) and request.lower().replace("-", "_") == name):
            return name
    if isinstance(request, type) and issubclass(request, Family):
        return request
    raise ValueError(f"Unknown family {request!r}.{suggest(request, FAMILIES)} The families are {', '.join(FAMILIES)}.")


def detect(
    table: Table,
    request: Request,
    *,
    stem: str,
    taken: set[str],
    scale: bool,
    is_target: bool,
    supported: Sequence[str] | None,
) -> tuple[Encoding, list[str], Survey]:
    """A view's encoding, notes on it, and its survey. Its blocks are named after `stem`, avoiding the names `taken`."""
    notes = []
    if isinstance(request, type):
        request = _of_class(table, request)
    if request is None and is_target and "categorical" in (supported or FAMILIES) and looks_like_classes(table):
        request = "categorical"
        notes.append(
            f"The whole numbers of target {table.name!r} are taken as classes. To take them as amounts, pass"
            f" families={{{table.name!r}: 'gaussian'}}."
        )
    found = survey(table, all_labels=request == "categorical" or isinstance(request, Categorical))
    if found.empty.all():
        raise ValueError(f"View {table.name!r} has no observed values. Leave it out.")

    if isinstance(request, Family):
        found, parts = _given_part(table, found, request)
    else:
        if request == "categorical" and table.columns is None and table.values.dtype.kind in "biuf":
            found = _with_classes(found, ordered({label for labels in found.classes.values() for label in labels}))
        parts = parts_of(table, found, request, supported)
    for family, _ in parts:
        if supported is not None and family_name(family) not in supported:
            raise UnsuitableDataError(
                f"View {table.name!r} needs the {family_name(family)} family, and this model takes only"
                f" {', '.join(supported)}. Recode the view, or use MultiViewHarmonium, which takes every family."
            )

    modelled = np.zeros(table.width, bool)
    offset, spread = np.zeros(table.width), np.ones(table.width)
    blocks, positions, constant = {}, {}, found.constant
    for family, units in parts:
        if isinstance(family, Multinomial):
            check_bag(table, found, units)
            constant[units] = False  # A word that training never met still has a share of the total.
        is_categorical = isinstance(family, Categorical)
        # A constant has no density, but among discrete values it has an ordinary probability.
        modelled[units] = ~found.empty[units] & (~found.constant[units] | (family.discrete & ~found.is_label[units]))
        varying = units[modelled[units] & ~found.constant[units]]
        if scale and type(family) is Gaussian:
            offset[varying], spread[varying] = found.mean[varying], found.std[varying]
        elif not is_categorical:
            check_resolution(table, found, varying)
        kind = f"{family_name(family)}{family.shape[-1] if is_categorical else ''}"
        name = stem if len(parts) == 1 else claim(f"{stem}_{kind}", taken)
        blocks[name], positions[name] = family, units
        if len(parts) > 1:
            notes.append(f"In view {table.name!r}, {family_name(family)}: {listing(map(table.column, units))}.")
    for which, kind, fate in [(constant, "constant", "that constant"), (found.empty, "empty", "NaN")]:
        if which.any():
            names = listing(map(table.column, np.flatnonzero(which)))
            notes.append(
                f"View {table.name!r} has {count(which.sum(), f'{kind} column')}, predicted as {fate}: {names}."
            )
    if request is None:
        gaussian = [i for family, units in parts if type(family) is Gaussian for i in units[~constant[units]]]
        notes += family_notes(table, found, np.array(gaussian, int))
    categories = {
        position: ([plain(label) for label in dtype.categories], bool(dtype.ordered))
        for position, dtype in enumerate(table.dtypes if found.classes else ())
        if isinstance(dtype, pd.CategoricalDtype)
    }
    encoding = Encoding(
        table.name,
        table.shape,
        table.columns,
        blocks,
        positions,
        found.classes,
        offset,
        spread,
        modelled,
        constant=np.where(constant, found.low, np.nan),
        categories=categories or None,
        limits=(found.plausible_range - offset) / spread,
    )
    return encoding, notes, found


def refuse_labels(table: Table, classes: dict[int, list], request: object) -> NoReturn:
    """Raise, because a family of numbers was asked for where there are labels."""
    position, labels = next(iter(classes.items()))
    raise ValueError(
        f"Column {table.column(position)!r} of view {table.name!r} holds labels, such as {listing(labels, 3)}, so its"
        f" family can't be {request!r}. Convert it to numbers, or leave the view out of families."
    )


def _of_class(table: Table, cls: type[Family]) -> Family:
    try:
        return cls(table.shape or (1,))
    except TypeError as error:
        raise ValueError(
            f"Can't make the family of view {table.name!r} from its size alone ({error}). Give an instance, as in"
            f" families={{{table.name!r}: {cls.__name__}({table.width}, ...)}}."
        ) from error


def _with_classes(found: Survey, labels: list) -> Survey:
    """The survey with the same classes in every observed column."""
    high = np.where(found.empty, np.nan, len(labels) - 1)
    return dataclasses.replace(found, classes=dict.fromkeys(found.classes, labels), high=high)


def _given_part(table: Table, found: Survey, family: Family) -> tuple[Survey, list[Part]]:
    """The whole view as the block that the user gave."""
    if math.prod(family.unit_shape) != table.width:
        hint = " Give one label for each unit, not one-hot rows." if isinstance(family, Categorical) else ""
        raise ValueError(
            f"View {table.name!r} has {count(table.width, 'column')}, but its family is {family!r}. Give that size, or"
            f" just the name {family_name(family)!r}.{hint}"
        )
    if isinstance(family, Categorical):
        pooled = ordered({label for labels in found.classes.values() for label in labels})
        if all(label in range(family.classes) for label in pooled) and len(pooled) < family.classes:
            pooled = list(range(family.classes))
        if len(pooled) == family.classes:
            found = _with_classes(found, pooled)
        elif any(len(labels) != family.classes for labels in found.classes.values()):
            raise ValueError(
                f"View {table.name!r} has {len(pooled)} classes ({listing(pooled)}), but its family is {family!r}."
                " Give just the name 'categorical'."
            )
    elif found.classes:
        refuse_labels(table, found.classes, family)
    return found, [(family, np.arange(table.width))]
