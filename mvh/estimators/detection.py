"""Choosing a training view's families, blocks and scaling."""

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
from mvh.estimators.column_kinds import Part, check_bag, check_resolution, family_notes, parts_of
from mvh.estimators.encoding import Encoding, family_name
from mvh.estimators.limits import UnsuitableDataError
from mvh.estimators.survey import Survey, looks_like_classes, ordered, survey
from mvh.families import Categorical, Family, Gaussian, Multinomial
from mvh.families.names import FAMILIES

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
