"""Set the parameters of a `FactorMixture` term, for views of any family.

The whole start of a harmonium with Gaussian hidden units: a sample of rows, a plan, and then the parameters.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from mvh._arrays import one_blas_thread
from mvh._encoded import Encoded
from mvh._folds import Grouping
from mvh.families import Family, Gaussian
from mvh.zoo.factor_mixture.counts import prototype_rates
from mvh.zoo.factor_mixture.discrete import Calibration, calibrate, set_discrete_units, two_valued
from mvh.zoo.factor_mixture.energy import LEAST_NOISE, FactorMixture, LabelledFactorMixture
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Smoothing, fit_factors
from mvh.zoo.factor_mixture.intervals import noise_multiples
from mvh.zoo.factor_mixture.labels import doubted, tempered
from mvh.zoo.factor_mixture.missing import (
    Completed,
    as_chances,
    complete_target,
    completed_tables,
    labelled_count,
    target_sample,
)
from mvh.zoo.factor_mixture.model_selection import FactorPlan, plan_factors, plan_labelled_factors
from mvh.zoo.factor_mixture.scaling import as_modelled, as_parameter, at_mean_depth, standardised, start_loadings
from mvh.zoo.factor_mixture.validation import choose


@one_blas_thread()
def start_factors(term: FactorMixture, data: Mapping[str, Any], smoothing: Smoothing | None) -> None:
    """Set the term's parameters from rows whose gaps are NaN. Without a `smoothing`, one is cross-validated.

    A label has no gaps, but may hold the chances of its classes.
    """
    data = Encoded(data).sample()
    gappy, offsets, scales = zip(*standardised(term.views, data), strict=True)
    rows, labels, chosen = len(gappy[0]), _labels(term, data), smoothing or _smoothing(term, data, gappy)
    tables = _completed(term, gappy, data.grouping, labels, chosen)
    copies, centres = len(tables[0]) // rows, [table.mean(axis=0) for table in tables]
    smoothing = dataclasses.replace(chosen, neighbours=copies * (chosen.neighbours or min(32, rows // 2)))
    if labels is not None:
        labels = np.tile(labels, (copies, 1))
        smoothing = dataclasses.replace(chosen, neighbours=copies * chosen.neighbours)
    centred = [table - centre for table, centre in zip(tables, centres, strict=True)]
    start = fit_factors(centred, smoothing, term.n_shared, term.n_private, term.n_prototypes, labels)
    start = as_modelled(start, term.views.values())
    if isinstance(term, LabelledFactorMixture) and (chances := start.chances) is not None:
        start = tempered(start, [i for i, name in enumerate(term.views) if name in term.loadings], chosen.temperature)
        term.odds[...] = as_parameter(np.log(doubted(chances, start.weights @ chances, chosen.doubt)))
    for i, (name, family) in enumerate(term.views.items()):
        if name in term.loadings:
            # Inferred gaps may move a mean. That of a discrete column stays, so as to stay inside its support.
            offset = offsets[i] + scales[i] * centres[i] if family.quadratic else offsets[i]
            start_loadings(
                term.loadings[name], rows, offset, scales[i], start.shared[i], start.private[i], start.noise[i]
            )
        else:
            usual, departures = prototype_rates(np.tile(at_mean_depth(family, data[name]), (copies, 1)), start)
            strength = smoothing.strengths[i] if smoothing.strengths else 1.0
            term.rates[name].usual[...] = as_parameter(np.log(usual))
            term.rates[name].departures[...] = as_parameter(np.log1p(strength * departures))
    if term.n_prototypes:
        term.centres[...], term.logits[...] = as_parameter(start.centres), as_parameter(np.log(start.weights))
    set_discrete_units(term, rows, {})


def widen_factors(term: FactorMixture, variances: Mapping[str, np.ndarray]) -> None:
    """Add to the noise of some Gaussian views."""
    for name, variance in variances.items():
        view = term.loadings[name]
        noise = np.exp(np.asarray(view.log_noise[...])) + variance / np.asarray(view.scale[...]) ** 2
        view.log_noise[...] = as_parameter(np.log(noise))


@one_blas_thread()
def calibrate_factors(
    term: FactorMixture, data: Mapping[str, Any], smoothing: Smoothing, widened: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """View -> (2, *shape): what to add to the variance of a scattered gap, and of a gap in a view missing whole.

    It takes complete rows of Gaussian views. For other data there are no corrections. `widened` is what
    `widen_factors` has added to the noise, which the data doesn't show.
    """
    data = Encoded(data).sample()
    tables, labels = [table for table, _, _ in standardised(term.views, data)], _labels(term, data)
    complete = ~np.any([np.isnan(table).any(axis=1) for table in tables], axis=0)
    if complete.mean() < 0.8 or not all(isinstance(family, Gaussian) for family in term.views.values()):
        return {}

    def fit(part: list[np.ndarray], rows: np.ndarray) -> FactorEstimate:
        sizes = term.n_shared, term.n_private
        if labels is None:
            return fit_factors(part, smoothing, *sizes, min(term.n_prototypes, len(part[0])))
        start = fit_factors(part, smoothing, *sizes, term.n_prototypes, labels[complete][rows])
        return tempered(start, range(len(part)), smoothing.temperature)

    corrections = {}
    found = noise_multiples([table[complete] for table in tables], data.grouping.take(complete), fit)
    for name, multiples in zip(term.views, found, strict=True):
        view = term.loadings[name]
        noise = (np.exp(np.asarray(view.log_noise[...])) + LEAST_NOISE) * np.asarray(view.scale[...]) ** 2
        noise -= (widened or {}).get(name, 0)
        corrections[name] = np.outer(multiples, noise).reshape(2, *view.family.shape).astype(np.float32)
    return corrections


def _labels(term: FactorMixture, data: dict[str, np.ndarray]) -> np.ndarray | None:
    return as_chances(data[term.label]) if isinstance(term, LabelledFactorMixture) else None


def _smoothing(term: FactorMixture, data: dict[str, np.ndarray], tables: tuple[np.ndarray, ...]) -> Smoothing:
    if not isinstance(term, LabelledFactorMixture):
        return choose(tables, Encoded(data).grouping, term.n_prototypes, term.n_shared).smoothing
    private = dict(zip(term.views, term.n_private, strict=True))
    return plan_labelled_factors(term.views, data, data[term.label], term.n_shared, private).smoothing


def _completed(
    term: FactorMixture,
    tables: tuple[np.ndarray, ...],
    grouping: Grouping,
    labels: np.ndarray | None,
    smoothing: Smoothing,
) -> list[np.ndarray]:
    """The tables with their gaps inferred. Labels help as one more table, or the classes would blur in those rows."""
    extra = [] if labels is None else [2 * (labels - labels.mean(axis=0))]
    smoothing = dataclasses.replace(smoothing, trust=smoothing.trust + (1.0,) * len(extra))
    private = term.n_private + (0,) * len(extra)
    found = completed_tables(
        [*tables, *extra], grouping, lambda part: fit_factors(part, smoothing, term.n_shared, private, 0)
    )
    return found[: len(tables)]


@dataclasses.dataclass(frozen=True)
class FactorRecipe:
    """How to start an energy that has a `factors` term."""

    plan: FactorPlan
    sample: Completed
    target: tuple[str, ...]
    keeps_sample: bool
    """Whether there are so many rows that another sample might lose the labelled ones."""
    calibrations: Mapping[str, Calibration] = dataclasses.field(default_factory=dict)
    """For the yes/no and class views."""

    def calibrated(self, blank: Any) -> "FactorRecipe":
        """The recipe with its `calibrations` cross-validated, on copies of an energy of the planned sizes.

        With a target, the other views keep their gains, which were chosen for predicting it.
        """
        if not (blocks := two_valued(blank.factors)):
            return self

        def started(rows: Encoded) -> Any:
            energy = nnx.clone(blank)
            dataclasses.replace(self, sample=self.sample._replace(data=rows)).from_sample(energy)
            return energy

        calibrations, margins = calibrate(started, blocks, Encoded(self.sample.data).sample(), self.target or blocks)
        plan = self.plan._replace(scores={**self.plan.scores, **margins})
        return dataclasses.replace(self, plan=plan, calibrations=calibrations)

    def from_sample(self, energy: Any) -> None:
        """Start from the rows that the plan saw."""
        start_factors(energy.factors, self.sample.data, self.plan.smoothing)
        widen_factors(energy.factors, self.sample.variances)
        if self.calibrations:
            set_discrete_units(energy.factors, Encoded(self.sample.data).grouping.n_rows, self.calibrations)

    def corrections(self, energy: Any) -> dict[str, np.ndarray]:
        """Those of `calibrate_factors`. The energy must have been started."""
        return calibrate_factors(energy.factors, self.sample.data, self.plan.smoothing, self.sample.variances)

    def from_rows(self, energy: Any, data: dict[str, np.ndarray]) -> None:
        """Start from these rows, whose gaps are NaN."""
        if self.keeps_sample or (self.target and not labelled_count(data, self.target)):
            self.from_sample(energy)
        else:
            dataclasses.replace(self, sample=complete_target(energy.visible, data, self.target)).from_sample(energy)


def recipe_for(
    views: Mapping[str, Family],
    data: Mapping[str, Any],
    n_shared: int | None,
    n_private: Mapping[str, int],
    prototypes: bool,
    target: tuple[str, ...],
    label: str | None,
) -> FactorRecipe:
    """Plan a start around the sizes that are given. `label` is the target's block, if prototypes are to carry it."""
    sample = complete_target(views, target_sample(views, data, target) if target else Encoded(data).sample(), target)
    if label:
        others = {name: family for name, family in views.items() if name != label}
        plan = plan_labelled_factors(others, sample.data, sample.data[label], n_shared, n_private)
    else:
        plan = plan_factors(views, sample.data, n_shared, prototypes, target)
    many = bool(target) and Encoded(data).sample_size() < len(data[target[0]])
    # Filled-in labels are a function of the other views, so predicting those is too easy to count.
    return FactorRecipe(plan._replace(score=plan.score if sample.score is None else sample.score), sample, target, many)
