"""Choose the sizes and the smoothing of a `FactorMixture` term by cross-validation, for views of any family."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mvh import Family
from mvh.extend import Encoded, one_blas_thread
from mvh.zoo.factor_mixture.counts import tune_counts
from mvh.zoo.factor_mixture.energy import is_counts
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Smoothing, fit_factors
from mvh.zoo.factor_mixture.labels import ClassSearch, TargetSearch, calibrate_label
from mvh.zoo.factor_mixture.missing import Completed, as_class_probabilities, complete_target, target_sample
from mvh.zoo.factor_mixture.scaling import at_mean_total, standardised, with_discrete_noise
from mvh.zoo.factor_mixture.validation import choose

MAX_PROTOTYPES = 2000
MAX_COUNT_PROTOTYPES = 200
"""Each mixture component holds a rate for every count column, so there are fewer when a view is Poisson."""
MAX_PRIVATE_IN_ALL = 640


class FactorPlan(NamedTuple):
    """Sizes and smoothing that predicted held-out rows well."""

    n_shared: int
    n_private: dict[str, int]
    n_prototypes: int
    smoothing: Smoothing
    score: float
    scores: dict[str, float]
    """By how much some of the views each beat their marginal: as R squared, or in nats."""


class Selection(NamedTuple):
    """The result of model selection, with the rows that it was made on."""

    plan: FactorPlan
    sample: Completed
    """A sample of the training rows, with the target imputed where it is missing."""
    target: tuple[str, ...]
    is_subsample: bool
    """Whether there are so many rows that another sample might lose those that have the target."""
    has_mixture: bool
    """Whether the selection was free to use mixture components."""


def select(
    views: Mapping[str, Family],
    data: Encoded,
    n_shared: int | None,
    n_private: Mapping[str, int],
    most_components: int,
    target: tuple[str, ...],
    label: str | None,
    prune: bool = False,
    *,
    absorb: bool = False,
) -> Selection:
    """Choose the smoothing, and the sizes that are not given.

    Args:
        views: every block of the data.
        data: the training rows, with NaN for missing values.
        n_shared: the number of shared factors, or None to choose it.
        n_private: the numbers of private factors that are given.
        most_components: the largest mixture to consider; 0 for none.
        target: the blocks whose error counts most.
        label: the target's block, if it is a class label that is coupled to the mixture indicator alone.
        prune: whether the numbers of factors that are given are only upper limits.
        absorb: whether the model has no private units, and is to get more shared ones in their place.
    """
    sample = complete_target(views, target_sample(views, data, target) if target else data.sample(), target)
    if label:
        others = {name: family for name, family in views.items() if name != label}
        plan = plan_labelled_factors(
            others, sample.data, sample.data[label], n_shared, n_private, most_components, prune
        )
    else:
        plan = plan_factors(views, sample.data, n_shared, most_components, target, prune)
        if absorb:
            room = max(sum(family.size for family in views.values()) - plan.n_shared, 0)
            own = tuple(min(n, room) for n in plan.n_private.values())
            smoothing = dataclasses.replace(plan.smoothing, absorbed=own)
            plan = plan._replace(n_shared=plan.n_shared + sum(own), smoothing=smoothing)
        plan = plan._replace(n_private=_with_given(plan.n_private, n_private, prune))
    if sample.score is not None:  # Imputed targets are a function of the other views, and so too easy to predict.
        plan = plan._replace(score=sample.score)
    return Selection(plan, sample, target, bool(target) and data.sample_size() < data.n_rows, most_components > 0)


@one_blas_thread()
def plan_factors(
    views: Mapping[str, Family],
    data: Mapping[str, Any],
    n_shared: int | None,
    most_components: int,
    target: Sequence[str] = (),
    prune: bool = False,
) -> FactorPlan:
    """Cross-validate on the rows of `data`, whose missing values are NaN. The error in the `target` counts most.

    `n_shared` is kept if it is given, or with `prune` is an upper limit.
    """
    data = Encoded(data).sample()
    tables, counts = _tables(views, data)
    most = min(len(tables[0]), most_components, MAX_COUNT_PROTOTYPES if counts else MAX_PROTOTYPES)
    judged = [i for i, name in enumerate(views) if name in target]
    if judged:
        search = TargetSearch(tables, data.grouping, most, judged)
        smoothing, shared, private, score, scores = search.choose(n_shared, prune)
    else:
        smoothing, shared, private, score, scores = choose(tables, data.grouping, most, n_shared, prune)
    sizes = _private_sizes(views, private)

    def fit(part: list[np.ndarray], s: Smoothing) -> FactorEstimate:
        return fit_factors(part, s, shared, list(sizes.values()), min(most, len(part[0])))

    if counts and most:  # The mixture indicator is a Poisson view's only link to the others.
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
    most_components: int = MAX_PROTOTYPES,
    prune: bool = False,
) -> FactorPlan:
    """The same for the other `views` of a class label that has no missing values."""
    tables, counts = _tables(views, data)
    labels = as_class_probabilities(label)
    most = min(len(labels), most_components, MAX_COUNT_PROTOTYPES if counts else MAX_PROTOTYPES)
    smoothing, shared, private, *_ = ClassSearch(tables, Encoded(data).grouping, most, labels).choose(n_shared, prune)
    sizes = _with_given(_private_sizes(views, private), n_private, prune)
    count = max(most if smoothing.neighbours else 0, labels.shape[1])

    def fit(part: list[np.ndarray], own: np.ndarray) -> FactorEstimate:
        return with_discrete_noise(
            fit_factors(part, smoothing, shared, list(sizes.values()), count, own), views.values()
        )

    return FactorPlan(
        shared, sizes, count, *calibrate_label(tables, Encoded(data).grouping, counts, labels, smoothing, fit), {}
    )


def _tables(views: Mapping[str, Family], data: dict[str, np.ndarray]) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """The standardised views, and position -> raw values for those that are counts."""
    tables = [table for table, _, _ in standardised(views, data)]
    counts = {i: at_mean_total(f, data[n]) for i, (n, f) in enumerate(views.items()) if is_counts(f)}
    return tables, counts


def _with_given(chosen: Mapping[str, int], given: Mapping[str, int], prune: bool) -> dict[str, int]:
    """The chosen sizes, replaced by those that are given, or with `prune` limited by them."""
    return {name: min(n, given.get(name, n)) if prune else given.get(name, n) for name, n in chosen.items()}


def _private_sizes(views: Mapping[str, Family], wanted: int) -> dict[str, int]:
    each = min(wanted, max(MAX_PRIVATE_IN_ALL // len(views), 1))
    return {name: 0 if is_counts(f) else min(each, f.size) for name, f in views.items()}
