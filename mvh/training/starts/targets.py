"""A sample of rows that keeps the few which have a target, and the target filled in for the others."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mvh._folds import Grouping, grouping_of, take_rows
from mvh._matrices import pieces
from mvh._streams import summary
from mvh._threads import one_blas_thread
from mvh.energies.labels import n_classes
from mvh.families import Family, Gaussian
from mvh.training.starts.completion import completed_tables
from mvh.training.starts.factor_start import fit_factors
from mvh.training.starts.loadings import standardised
from mvh.training.starts.marginals import sample_size, spaced_positions
from mvh.training.starts.mixture import Smoothing
from mvh.training.starts.propagation import class_chances, spread

_EACH_CLASS = 20


class Completed(NamedTuple):
    """Rows that all have the target."""

    data: dict[str, np.ndarray]
    """Where it was missing, the target holds its expected value. For a class label that is each class's chance."""
    variances: dict[str, np.ndarray]
    """Gaussian block of the target -> the variance that its columns lack, for holding expected values."""
    score: float | None
    """`score` of the real labels, each predicted from the others; None if nothing was filled in."""


def labelled_count(data: Mapping[str, Any], target: Sequence[str]) -> int:
    """How many rows have the target's best-known column."""
    return max(int(summary(data[name]).count.max()) for name in target)


def labelled_rows(data: Mapping[str, Any], target: Sequence[str], most: int) -> np.ndarray:
    """The numbers of the rows that have any of the target: all, or from `most` to half as many, evenly spaced."""
    blocks, stride, seen = [data[name] for name in target], 1, 0
    found = np.zeros(0, int)
    for run in pieces(range(len(blocks[0])), sum(math.prod(x.shape[1:]) for x in blocks)):
        rows = run[0] + np.flatnonzero(_has_any([x[run[0] : run[-1] + 1] for x in blocks]))
        found, seen = np.r_[found, rows[-seen % stride :: stride]], seen + len(rows)
        while len(found) > most:
            found, stride = found[::2], 2 * stride
    return found


def target_sample(views: Mapping[str, Family], data: Mapping[str, Any], target: Sequence[str]) -> dict[str, np.ndarray]:
    """Like `spaced_rows`, but labelled rows come first, and no class is lost for being rare."""
    n, size = len(data[target[0]]), sample_size(data)
    rows = np.arange(n if n == size else 0)
    if n > size:
        rows = np.union1d(labelled_rows(data, target, size - 1), _of_each_class(views, data, target))[:size]
        rows = np.union1d(rows, spaced_positions(grouping_of(data), size - len(rows)))
    return take_rows(data, rows)


@one_blas_thread()
def complete_target(views: Mapping[str, Family], data: dict[str, np.ndarray], target: Sequence[str]) -> Completed:
    """Fill in the target of the rows that have none of it. Other gaps are left."""
    known = _has_any([data[name] for name in target]) if target else np.ones(1, bool)
    if known.all() or not known.any():
        return Completed(data, {}, None)
    others = {name: family for name, family in views.items() if name not in target}
    grouping = grouping_of(data)
    tables = _without_gaps([table for table, *_ in standardised(others, data)], grouping)
    if len(target) == 1 and n_classes(views[target[0]]):
        found = class_chances(spread(tables, as_chances(data[target[0]]), np.flatnonzero(known), grouping))
        guesses, variances = {target[0]: found.everywhere[:, -views[target[0]].size :]}, {}
    else:
        joined = np.hstack([data[name].reshape(len(known), -1) for name in target])
        own = summary(joined)
        scale, edges = np.where(own.std > 0, own.std, 1), np.cumsum([views[name].size for name in target])[:-1]
        found = spread(tables, np.nan_to_num((joined - own.mean) / scale), np.flatnonzero(known), grouping)
        values = np.split(found.everywhere * scale + own.mean, edges, axis=1)
        lacking = np.split(np.mean(~known) * np.mean((found.truth - found.left_out) ** 2, axis=0) * scale**2, edges)
        variances = {name: x for name, x in zip(target, lacking, strict=True) if isinstance(views[name], Gaussian)}
        guesses = {}
        for name, x in zip(target, values, strict=True):
            low, high = summary(data[name]).low.ravel(), summary(data[name]).high.ravel()
            guesses[name] = np.where(np.isnan(low), np.nan, x) if name in variances else x.clip(low, high)
    filled = {name: data[name].copy() for name in target}
    for name, x in filled.items():
        x[~known] = guesses[name][~known].reshape(-1, *x.shape[1:])
    total = np.sum((found.truth - found.truth.mean(axis=0)) ** 2) if len(found.truth) else 0
    score = float(1 - np.sum((found.truth - found.left_out) ** 2) / total) if total else np.nan
    return Completed(data | filled, variances, score)


def as_chances(label: np.ndarray) -> np.ndarray:
    """A yes/no or categorical block as (rows, classes)."""
    flat = label.reshape(len(label), -1).astype(float)
    return np.hstack([1 - flat, flat]) if flat.shape[1] == 1 else flat


def _has_any(blocks: list[np.ndarray]) -> np.ndarray:
    return np.any([~np.isnan(x).reshape(len(x), -1).all(axis=1) for x in blocks], axis=0)


def _of_each_class(views: Mapping[str, Family], data: Mapping[str, Any], target: Sequence[str]) -> np.ndarray:
    """The numbers of the first few rows of each class, if the target is a class label."""
    x, found = data[target[0]], [np.zeros(0, int)] * (n_classes(views[target[0]]) if len(target) == 1 else 0)
    for run in pieces(range(len(x) if found else 0), max(len(found), 1)):
        chances = as_chances(x[run[0] : run[-1] + 1])
        found = [np.r_[old, run[0] + np.flatnonzero(chances[:, c] == 1)][:_EACH_CLASS] for c, old in enumerate(found)]
    return np.concatenate([np.zeros(0, int), *found])


def _without_gaps(tables: list[np.ndarray], grouping: Grouping) -> list[np.ndarray]:
    """Roughly filled, or else rows that lack the same view would be each other's neighbours."""
    rough, private = Smoothing(trust=(1.0,) * len(tables), shrinkage=0.3), [min(16, t.shape[1]) for t in tables]
    copies = completed_tables(tables, grouping, lambda part: fit_factors(part, rough, 24, private, 0))
    means = [x.reshape(-1, *table.shape).mean(axis=0) for x, table in zip(copies, tables, strict=True)]
    return [x - x.mean(axis=0) for x in means]
