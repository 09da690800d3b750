"""Choose the rows to score on: one held-out part, or the folds of a cross-validation.

Rows that depend on each other stay on one side, and the choice doesn't depend on how the table is sorted.
"""

import numbers
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit, check_cv

from mvh._encoded import Data
from mvh.data.containers import Name
from mvh.data.messages import count
from mvh.data.views import Views
from mvh.errors import FitWarning
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import ColumnLayout
from mvh.evaluation.tasks import common_encoding, is_sequential
from mvh.evaluation.uncertainty import row_units
from mvh.schema.row_order import Dependence, read_dependence
from mvh.schema.schema import Schema, requested_families
from mvh.schema.sequences import time_order

HELD_OUT_FRACTION = 0.2
MIN_ROWS = 20
FOLDS = 5


class Fold(NamedTuple):
    """The positions of the rows to fit on, and of those to score on."""

    train: np.ndarray
    test: np.ndarray

    @classmethod
    def of_mask(cls, held: np.ndarray) -> "Fold":
        """The fold that scores on the rows of a mask, and fits on all the others."""
        return cls(np.flatnonzero(~held), np.flatnonzero(held))


def hold_out(
    models: Collection[Estimator], views: Views, seed: int = 0, *, groups: Any = None, time: Any = None
) -> np.ndarray:
    """Choose about a fifth of the rows to score on, at random but independently of how the table is sorted.

    A group, or without groups the duplicates of a row, stay on one side. With `time`, or if a model takes the rows as
    a time series, the rows or groups that begin last are held out.

    The training side keeps a row of every class, a row that shows each numeric column to hold more than 0 and 1, and
    a row with each binomial view's largest count. Otherwise a model would refuse the held-out rows.

    Args:
        models: the models that will be fitted on the other rows.
        views: all the rows.
        seed: the seed of the random choice.
        groups, time: the group and the time of each row, as for `fit`.

    Returns:
        (rows,): a mask of the held-out rows.
    """
    n = views.shape[0]
    if n < MIN_ROWS:
        raise ValueError(f"Held-out scores need at least {MIN_ROWS} rows; there are {n}.")
    schema, data = common_encoding(models, views)
    ranks = _hold_out_ranks(data, _dependence(models, views, groups, time), seed)
    # The number of rows that each rank would hold out. It is set to 0 for the ranks that training must keep.
    sizes = np.bincount(ranks)
    sizes[-1] = 0
    for flags in _needed_in_training(models, views, schema).values():
        for column in flags.T[flags.any(axis=0)]:
            sizes[ranks[column].max()] = 0
    available = np.flatnonzero(sizes)
    if not len(available):
        unit = "row" if groups is None else "group"
        raise ValueError(f"No {unit} can be held out: each has a class or an amount that no other {unit} shows.")
    last = np.abs(np.cumsum(sizes[available]) - HELD_OUT_FRACTION * n).argmin()
    return np.isin(ranks, available[: last + 1])


def make_folds(
    models: Collection[Estimator],
    views: Views,
    cv: Any = FOLDS,
    seed: int = 0,
    *,
    groups: Any = None,
    time: Any = None,
    targets: Collection[Name] = (),
) -> list[Fold]:
    """Divide the rows for a cross-validation.

    Given a number, the folds are random, and balanced in the classes of a class target or else in which views the rows
    have. A group, or without groups the duplicates of a row, lie in one fold. A time series is cut into one more part
    than there are folds, and each fold is fitted on the parts before it. A row that training needs, as for `hold_out`,
    is never scored.

    Args:
        models: the models that will be fitted.
        views: all the rows.
        cv: the number of folds, a scikit-learn splitter, or pairs of training and test positions.
        seed: the seed of the random choice.
        groups, time: the group and the time of each row, as for `fit`.
        targets: the views that will be predicted.
    """
    is_number = isinstance(cv, numbers.Integral) and not isinstance(cv, bool) and int(cv) >= 2
    if isinstance(cv, str | type) or not (is_number or hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise ValueError(f"cv must be a number of folds, 2 or more, or a scikit-learn splitter; got {cv!r}.")
    schema, data = common_encoding(models, views)
    dependence = _dependence(models, views, groups, time)
    classes = _class_codes(models, views, schema, targets)
    needed = _needed_in_training(models, views, schema)
    if not is_number:
        folds = _splitter_folds(cv, views, classes, groups, dependence)
        _check_separation(folds, row_units(data, dependence.groups), has_groups=groups is not None)
        given = [flags for name, flags in needed.items() if list(targets) != [name]]
        return _without_unreadable_rows(folds, given)

    ranks = _hold_out_ranks(data, dependence, seed)
    is_series = dependence.times is not None and bool(np.ptp(dependence.times))
    if ranks.max() + 1 < cv + is_series:
        unit = "group" if groups is not None else "time" if is_series else "distinct row"
        raise ValueError(f"There are too few {unit}s for {cv} folds: {ranks.max() + 1}. Ask for fewer folds.")
    if is_series:
        parts = _consecutive_parts(ranks, cv + 1)
        sides = [(parts < part, parts == part) for part in range(1, cv + 1)]
    else:
        blank = np.column_stack([views._tables[name].blank_rows() for name in schema.views])
        strata = np.unique(blank if classes is None else classes[:, None], axis=0, return_inverse=True)[1].ravel()
        parts = _balanced_parts(ranks, strata, cv)
        sides = [(parts != part, parts == part) for part in range(cv)]
    folds = [_with_needed_rows(train, test, ranks, needed.values()) for train, test in sides]
    folds = [fold for fold in folds if len(fold.test)]
    if len(folds) < 2:
        unit = "row" if groups is None else "group"
        raise ValueError(f"Too few {unit}s can be held out: most have a class or an amount that no other {unit} shows.")
    return folds


def _dependence(models: Collection[Estimator], views: Views, groups: Any, time: Any) -> Dependence:
    """Read `groups` and `time`. Rows that are a series for the caller or for a model get their positions as times."""
    dependence = read_dependence(views, groups, time)
    if dependence.times is None and (dependence.serial or any(map(is_sequential, models))):
        return dependence._replace(times=np.argsort(time_order(views)))
    return dependence


def _hold_out_ranks(data: Data, dependence: Dependence, seed: int) -> np.ndarray:
    """(rows,): the order, from 0, in which rows are held out. Rows that must stay together have the same rank."""
    units = row_units(data, dependence.groups)
    ranks = np.random.default_rng(seed).permutation(units.max() + 1)[units]
    if dependence.times is None or not np.ptp(dependence.times):
        return ranks
    first_times = pd.Series(dependence.times).groupby(units).transform("min").to_numpy()
    # Rows of the same time stay together. Groups may all begin at once, so ties between groups are broken at random.
    tie_breaks = 0 if dependence.groups is None and np.ptp(first_times) else ranks
    return np.unique(tie_breaks - first_times * len(ranks), return_inverse=True)[1]


def _needed_in_training(models: Collection[Estimator], views: Views, schema: Schema) -> dict[Name, np.ndarray]:
    """View -> a boolean table, (rows, conditions). Training must keep one row for each condition that any row meets."""
    binomial = {
        name
        for model in models
        for name, family in requested_families(model.families, views).items()
        if family == "binomial"
    }
    needed = {}
    for name, view in schema.views.items():
        layout = ColumnLayout.of(view)
        values = layout.read(views._tables[name])
        not_binary = layout.where("number") & ~np.isin(values, (0, 1)) & ~np.isnan(values)
        needed[name] = not_binary | (layout.where("class") & (values == 1))
        if name in binomial:
            needed[name] = np.c_[needed[name], (values == np.nanmax(values)).any(axis=1)]
    return needed


def _class_codes(
    models: Collection[Estimator], views: Views, schema: Schema, targets: Collection[Name]
) -> np.ndarray | None:
    """(rows,): the codes of the first target that is one column of classes or of yes and no; -1 if unlabelled."""
    for name in [*(schema.view_name(model.target) for model in models if model.target is not None), *targets]:
        layout = ColumnLayout.of(schema.views[name])
        if layout.view.width == 1 and layout.where("class", "binary").all():
            values = layout.read(views._tables[name])
            codes = values.argmax(axis=1) if layout.class_columns else values[:, 0] == 1
            return np.where(np.isnan(values[:, 0]), -1, codes)
    return None


def _balanced_parts(ranks: np.ndarray, strata: np.ndarray, n_parts: int) -> np.ndarray:
    """(rows,): a part for each row. Each unit, the largest first, goes to the part that has least of its strata."""
    order = np.argsort(ranks, kind="stable")
    members = np.split(strata[order], np.cumsum(np.bincount(ranks))[:-1])
    totals = np.bincount(strata)
    filled = np.zeros((n_parts, len(totals)), int)
    sizes = np.zeros(n_parts, int)
    parts = np.empty(len(members), int)
    for unit in np.argsort([-len(rows) for rows in members], kind="stable"):
        own = members[unit]
        part = np.lexsort([sizes, (filled[:, own] / totals[own]).sum(axis=1).round(9)])[0]
        np.add.at(filled[part], own, 1)
        sizes[part] += len(own)
        parts[unit] = part
    return parts[ranks]


def _consecutive_parts(ranks: np.ndarray, n_parts: int) -> np.ndarray:
    """(rows,): parts with equal numbers of units, numbered from the earliest. The latest unit has rank 0."""
    return (ranks.max() - ranks) * n_parts // (ranks.max() + 1)


def _with_needed_rows(train: np.ndarray, test: np.ndarray, ranks: np.ndarray, needed: Collection[np.ndarray]) -> Fold:
    """Make a fold from two masks, after moving to training one unit for each condition that only test rows meet."""
    for flags in needed:
        for column in flags.T[flags[test].any(axis=0) & ~flags[train].any(axis=0)]:
            if not column[train].any():
                moved = ranks == ranks[column & test].max()
                train, test = train | moved, test & ~moved
    return Fold(np.flatnonzero(train), np.flatnonzero(test))


def _splitter_folds(
    cv: Any, views: Views, classes: np.ndarray | None, groups: Any, dependence: Dependence
) -> list[Fold]:
    """The folds of a scikit-learn splitter. `TimeSeriesSplit` gets the rows in the order of their times."""
    order = np.arange(views.shape[0])
    if isinstance(cv, TimeSeriesSplit) and dependence.times is not None:
        order = np.argsort(dependence.times, kind="stable")
    if classes is None and "Stratified" in type(cv).__name__:
        raise ValueError(
            f"{type(cv).__name__} needs classes, but no view to predict is one column of classes. Give the models a"
            " target=, or pass cv as a number."
        )
    if isinstance(groups, pd.Series | pd.DataFrame) and views.index is not None:
        groups = groups.reindex(views.index)
    labels = None if groups is None else np.ravel(groups)[order]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")  # `_check_separation` says more.
        pairs = list(check_cv(cv).split(order[:, None], None if classes is None else classes[order], labels))
    folds = [Fold(np.sort(order[train]), np.sort(order[test])) for train, test in pairs]
    if not folds or not all(len(fold.train) and len(fold.test) for fold in folds):
        raise ValueError("cv must give at least one fold, and each must have training rows and test rows.")
    return folds


def _check_separation(folds: list[Fold], units: np.ndarray, *, has_groups: bool) -> None:
    """Raise ValueError if a row or a group is on both sides of a fold, and warn if copies of a row are."""
    if any(np.isin(fold.test, fold.train).any() for fold in folds):
        raise ValueError("cv has a fold whose test rows are among its training rows. Keep them apart.")
    if any(np.isin(units[fold.test], units[fold.train]).any() for fold in folds):
        if has_groups:
            raise ValueError(
                "cv puts rows of one group on both sides of a fold. Use a splitter that takes groups, such as"
                " GroupKFold, or pass cv as a number."
            )
        warnings.warn(
            "cv puts copies of a row on both sides of a fold, which favours a model that memorises. Pass cv as a number"
            " to keep them together.",
            FitWarning,
            stacklevel=4,
        )


def _without_unreadable_rows(folds: list[Fold], needed: list[np.ndarray]) -> list[Fold]:
    """Drop the test rows that meet a condition that no training row does, since a model would refuse them."""
    kept = []
    for train, test in folds:
        for flags in needed:
            test = test[~flags[np.ix_(test, ~flags[train].any(axis=0))].any(axis=1)]
        kept.append(Fold(train, test))
    lost = sum(len(before.test) - len(after.test) for before, after in zip(folds, kept, strict=True))
    reason = "a class, or a value other than 0 and 1, that the fold's training rows lack in that column"
    if not all(len(fold.test) for fold in kept):
        raise ValueError(f"cv has a fold in which every test row has {reason}. Drop the column, or use other folds.")
    if lost:
        warnings.warn(f"Left out {count(lost, 'test row')} with {reason}.", FitWarning, stacklevel=4)
    return kept
