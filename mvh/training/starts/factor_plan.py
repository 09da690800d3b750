"""Plan the sizes and the smoothing of a `Factors` term by cross-validation, for views of any family."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mvh._folds import grouping_of
from mvh._threads import one_blas_thread
from mvh.energies.factors import is_counts
from mvh.families import Family
from mvh.training.starts.confidence import tune_confidence
from mvh.training.starts.counts import tune_counts
from mvh.training.starts.depths import at_mean_depth
from mvh.training.starts.factor_start import FactorStart, fit_factors
from mvh.training.starts.loadings import as_modelled, standardised
from mvh.training.starts.marginals import spaced_rows
from mvh.training.starts.mixture import Smoothing
from mvh.training.starts.selection import choose
from mvh.training.starts.target_search import ClassSearch, TargetSearch
from mvh.training.starts.targets import as_chances

MAX_PROTOTYPES = 2000
MAX_COUNT_PROTOTYPES = 200
"""Each prototype holds a rate for every count column, so there are fewer when a view is Poisson."""
MAX_PRIVATE_IN_ALL = 640


class FactorPlan(NamedTuple):
    """Sizes and smoothing that predicted held-out rows well."""

    n_shared: int
    n_private: dict[str, int]
    n_prototypes: int
    smoothing: Smoothing
    score: float
    scores: dict[str, float]
    """By how much some of the views each beat their marginal: in the share of variance explained, or in nats."""


@one_blas_thread()
def plan_factors(
    views: Mapping[str, Family],
    data: Mapping[str, Any],
    n_shared: int | None,
    prototypes: bool,
    target: Sequence[str] = (),
) -> FactorPlan:
    """Cross-validate on the rows of `data`, whose gaps are NaN. `n_shared` is kept if it is given.

    The error in the `target` blocks counts most.
    """
    data = spaced_rows(data)
    tables, counts = _tables(views, data)
    most = min(len(tables[0]), MAX_COUNT_PROTOTYPES if counts else MAX_PROTOTYPES) if prototypes else 0
    judged = [i for i, name in enumerate(views) if name in target]
    if judged:
        smoothing, shared, private, score, scores = TargetSearch(tables, data.grouping, most, judged).choose(n_shared)
    else:
        smoothing, shared, private, score, scores = choose(tables, data.grouping, most, n_shared)
    sizes = _private_sizes(views, private)

    def fit(part: list[np.ndarray], s: Smoothing) -> FactorStart:
        return fit_factors(part, s, shared, list(sizes.values()), min(most, len(part[0])))

    if counts and prototypes:  # Prototypes are a Poisson view's only link to the others.
        smoothing = dataclasses.replace(smoothing, dimensions=int(np.clip(shared, 4, 16)))
        smoothing, score = tune_counts(tables, data.grouping, counts, smoothing, fit, judged or slice(None))
    by_view = {name: x for name, x in zip(views, scores, strict=False) if views[name].quadratic and not counts}
    return FactorPlan(shared, sizes, most if smoothing.neighbours else 0, smoothing, score, by_view)


@one_blas_thread()
def plan_labelled_factors(
    views: Mapping[str, Family],
    data: dict[str, np.ndarray],
    label: np.ndarray,
    n_shared: int | None,
    n_private: Mapping[str, int],
) -> FactorPlan:
    """The same for the other `views` of a class label, whose block has no gaps. Sizes that are given are kept."""
    (tables, counts), labels = _tables(views, data), as_chances(label)
    most = min(len(labels), MAX_COUNT_PROTOTYPES if counts else MAX_PROTOTYPES)
    smoothing, shared, private, *_ = ClassSearch(tables, grouping_of(data), most, labels).choose(n_shared)
    sizes = {name: n_private.get(name, n) for name, n in _private_sizes(views, private).items()}
    count = max(most if smoothing.neighbours else 0, labels.shape[1])

    def fit(part: list[np.ndarray], own: np.ndarray) -> FactorStart:
        return as_modelled(fit_factors(part, smoothing, shared, list(sizes.values()), count, own), views.values())

    return FactorPlan(
        shared, sizes, count, *tune_confidence(tables, grouping_of(data), counts, labels, smoothing, fit), {}
    )


def _tables(views: Mapping[str, Family], data: dict[str, np.ndarray]) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """The standardised views, and position -> raw values for those that are counts."""
    tables = [table for table, _, _ in standardised(views, data)]
    counts = {i: at_mean_depth(f, data[n]) for i, (n, f) in enumerate(views.items()) if is_counts(f)}
    return tables, counts


def _private_sizes(views: Mapping[str, Family], wanted: int) -> dict[str, int]:
    each = min(wanted, max(MAX_PRIVATE_IN_ALL // len(views), 1))
    return {name: 0 if is_counts(f) else min(each, f.size) for name, f in views.items()}
