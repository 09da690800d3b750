"""The initialiser of a `FactorMixture` term: a regularised estimate of a mixture of factor analysers.

Large views are reduced to principal components on JAX's device, and the rest is computed on the host with NumPy. For
most data it is the final fit, and no gradient steps follow.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from mvh import Bernoulli, Categorical, Energy, Family, Gaussian, Spin
from mvh.extend import Encoded, Grouping, State, TermInitializer, initializer_for, is_whole_energy, one_blas_thread
from mvh.zoo.factor_mixture.counts import component_rates
from mvh.zoo.factor_mixture.discrete import Calibration, binary_and_categorical_views, calibrate, set_discrete_units
from mvh.zoo.factor_mixture.energy import MIN_NOISE, Coordinates, FactorMixture, is_counts
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Smoothing, fit_factors
from mvh.zoo.factor_mixture.intervals import noise_multiples
from mvh.zoo.factor_mixture.labels import tempered, with_label_noise
from mvh.zoo.factor_mixture.missing import (
    Completed,
    as_class_probabilities,
    complete_target,
    imputed_tables,
)
from mvh.zoo.factor_mixture.model_selection import Selection, plan_labelled_factors, select
from mvh.zoo.factor_mixture.pruning import copy_padded, pruned
from mvh.zoo.factor_mixture.scaling import (
    as_parameter,
    at_mean_total,
    initialize_loadings,
    standardised,
    with_discrete_noise,
)
from mvh.zoo.factor_mixture.validation import choose


@one_blas_thread()
def start_factors(term: FactorMixture, data: Mapping[str, Any], smoothing: Smoothing | None) -> None:
    """Set the term's parameters from rows with NaN for missing values. Without a `smoothing`, one is cross-validated.

    A label has no missing values, but may hold the probabilities of its classes.
    """
    data = Encoded(data).sample()
    incomplete, offsets, scales = zip(*standardised(term.views, data), strict=True)
    rows = len(incomplete[0])
    labels = _labels(term, data)
    chosen = smoothing or _smoothing(term, data, incomplete)
    tables = _completed(term, incomplete, data.grouping, labels, chosen)
    copies = len(tables[0]) // rows  # Each row may have been imputed several times.
    centres = [table.mean(axis=0) for table in tables]
    smoothing = dataclasses.replace(chosen, neighbours=copies * (chosen.neighbours or min(32, rows // 2)))
    if labels is not None:
        labels = np.tile(labels, (copies, 1))
        smoothing = dataclasses.replace(chosen, neighbours=copies * chosen.neighbours)
    centred = [table - centre for table, centre in zip(tables, centres, strict=True)]
    estimate = fit_factors(centred, smoothing, term.n_shared, term.n_private, term.n_prototypes, labels)
    estimate = with_discrete_noise(estimate, term.views.values())
    if (class_probabilities := estimate.class_probabilities) is not None:
        estimate = tempered(
            estimate, [i for i, name in enumerate(term.views) if name in term.loadings], chosen.temperature
        )
        term.odds[...] = as_parameter(
            np.log(with_label_noise(class_probabilities, estimate.weights @ class_probabilities, chosen.label_noise))
        )
    for i, (name, family) in enumerate(term.views.items()):
        if name in term.loadings:
            # Imputed values may move a mean. That of a discrete column stays, so as to stay inside its support.
            offset = offsets[i] + scales[i] * centres[i] if family.quadratic else offsets[i]
            initialize_loadings(
                term.loadings[name], rows, offset, scales[i], estimate.shared[i], estimate.private[i], estimate.noise[i]
            )
        else:
            usual, departures = component_rates(np.tile(at_mean_total(family, data[name]), (copies, 1)), estimate)
            strength = smoothing.strengths[i] if smoothing.strengths else 1.0
            term.rates[name].usual[...] = as_parameter(np.log(usual))
            term.rates[name].departures[...] = as_parameter(np.log1p(strength * departures))
    if term.n_prototypes:
        term.centres[...], term.logits[...] = as_parameter(estimate.centres), as_parameter(np.log(estimate.weights))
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
    """View -> (2, *shape): what to add to the variance of a scattered missing value, and of one in a missing view.

    It takes complete rows of Gaussian views. For other data there are no corrections. `widened` is what
    `widen_factors` has added to the noise, which the data doesn't show.
    """
    data = Encoded(data).sample()
    tables = [table for table, _, _ in standardised(term.views, data)]
    labels = _labels(term, data)
    complete = ~np.any([np.isnan(table).any(axis=1) for table in tables], axis=0)
    if complete.mean() < 0.8 or not all(isinstance(family, Gaussian) for family in term.views.values()):
        return {}

    def fit(part: list[np.ndarray], rows: np.ndarray) -> FactorEstimate:
        sizes = term.n_shared, term.n_private
        if labels is None:
            return fit_factors(part, smoothing, *sizes, min(term.n_prototypes, len(part[0])))
        estimate = fit_factors(part, smoothing, *sizes, term.n_prototypes, labels[complete][rows])
        return tempered(estimate, range(len(part)), smoothing.temperature)

    corrections = {}
    found = noise_multiples([table[complete] for table in tables], data.grouping.take(complete), fit)
    for name, multiples in zip(term.views, found, strict=True):
        view = term.loadings[name]
        noise = (np.exp(np.asarray(view.log_noise[...])) + MIN_NOISE) * np.asarray(view.scale[...]) ** 2
        noise -= (widened or {}).get(name, 0)
        corrections[name] = np.outer(multiples, noise).reshape(2, *view.family.shape).astype(np.float32)
    return corrections


def _labels(term: FactorMixture, data: dict[str, np.ndarray]) -> np.ndarray | None:
    return None if term.label is None else as_class_probabilities(data[term.label])


def _smoothing(term: FactorMixture, data: dict[str, np.ndarray], tables: tuple[np.ndarray, ...]) -> Smoothing:
    if term.label is None:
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
    """The tables with missing values imputed. Labels count as one more table, or the classes would blur."""
    extra = [] if labels is None else [2 * (labels - labels.mean(axis=0))]
    smoothing = dataclasses.replace(smoothing, cross_view=smoothing.cross_view + (1.0,) * len(extra))
    private = term.n_private + (0,) * len(extra)
    found = imputed_tables(
        [*tables, *extra], grouping, lambda part: fit_factors(part, smoothing, term.n_shared, private, 0)
    )
    return found[: len(tables)]


def is_fully_estimated(views: Mapping[str, Family]) -> bool:
    """Whether the estimate is made for all these families. For any other it is only a rough initialisation."""
    return all(
        f == Gaussian(f.shape) or is_counts(f) or isinstance(f, Bernoulli | Spin | Categorical | Coordinates)
        for f in views.values()
    )


def estimate_suffices(views: Mapping[str, Family], data: Encoded, target: tuple[str, ...]) -> bool:
    """Whether gradient steps from the estimate are not worth taking.

    They only overfit, unless there are more rows than the estimate reads. With a target, only the rows that have it
    count. With missing values in a Gaussian view, every row of every step would need a factorisation of its own.
    """
    has_missing = any(data.has_missing(name) for name, family in views.items() if isinstance(family, Gaussian))
    n_rows = data.n_observed(target) if target else data.n_rows
    return has_missing or n_rows <= data.sample_size()


class FactorInitializer(TermInitializer):
    """Estimates a `FactorMixture` term with the smoothing that `selection` found, and its sizes if the term is pruned.

    Args:
        energy: the energy as its constructor left it.
        term: the term, a submodule of it.
        selection: the result of model selection for the term's blocks.

    Unless the energy is this term and nothing else, the estimate is only a warm start.
    """

    def __init__(self, energy: Energy, term: FactorMixture, selection: Selection) -> None:
        self.views = {name: family for name, family in energy.visible.items() if name in term.visible_names}
        hidden = {name: family for name, family in energy.hidden.items() if name in term.hidden_names}
        is_gaussian = all(isinstance(hidden[name], Gaussian) for name in term.units)
        is_final = is_gaussian and is_fully_estimated(self.views) and is_whole_energy(term, energy)
        super().__init__(energy, term, "fitted" if is_final else "warm")
        self.selection = selection
        self.score = selection.plan.score
        self.block_scores = selection.plan.scores
        self.calibrations: Mapping[str, Calibration] = {}
        if term.prune:
            term, hidden = pruned(term, self.views, hidden, selection.plan)
        self.blank = _TermAlone(self.views, hidden, term)
        self._calibrate_discrete_views(self.blank)

    def __call__(self, energy: Energy, data: Encoded) -> None:
        self._set_in(energy, self._completed(data))

    def suffices(self, data: Encoded) -> bool:
        return estimate_suffices(self.views, data, self.selection.target)

    def estimate(self, energy: Energy, data: Encoded) -> dict[str, Any]:
        sample = self.selection.sample  # It has the target imputed already.
        term = self._set_in(energy, sample if self.selection.target else self._completed(data))
        if not self.selection.has_mixture:
            return {}
        return calibrate_factors(term, sample.data, self.selection.plan.smoothing, sample.variances)

    def _completed(self, data: Encoded) -> Completed:
        """These rows with the target imputed, or the selection's own if these may have too little of the target."""
        target = self.selection.target
        if self.selection.is_subsample or (target and not data.n_observed(target)):
            return self.selection.sample
        return complete_target(self.views, _blocks_of(data, self.views), target)

    def _set_in(self, energy: Energy, sample: Completed) -> FactorMixture:
        """Set the energy's term. Returns the term that was estimated, which is a smaller one if that is pruned."""
        term = self.term_in(energy)
        estimated = nnx.clone(self.blank.factors) if term.prune else term
        self._set(estimated, sample)
        if term.prune:
            copy_padded(estimated, term)
        return estimated

    def _set(self, term: FactorMixture, sample: Completed) -> None:
        start_factors(term, sample.data, self.selection.plan.smoothing)
        widen_factors(term, sample.variances)
        if self.calibrations:
            set_discrete_units(term, Encoded(sample.data).n_rows, self.calibrations)

    def _calibrate_discrete_views(self, blank: "_TermAlone") -> None:
        """Cross-validate corrections for binary and categorical views.

        With a target, the other views keep their gains, which were chosen for predicting it.
        """
        blocks = binary_and_categorical_views(blank.factors)
        if not blocks:
            return

        def estimated_from(rows: Encoded) -> Energy:
            energy = nnx.clone(blank)
            self._set(energy.factors, self.selection.sample._replace(data=rows))
            return energy

        rows = Encoded(self.selection.sample.data).sample()
        self.calibrations, margins = calibrate(estimated_from, blocks, rows, self.selection.target or blocks)
        self.block_scores = {**self.block_scores, **margins}


@initializer_for.register
def _(term: FactorMixture, energy: Energy, data: Encoded, target: tuple[str, ...]) -> FactorInitializer | None:
    views = {name: family for name, family in energy.visible.items() if name in term.visible_names}
    if len(views) < len(term.visible_names) or not energy.hidden.keys() >= set(term.hidden_names):
        return None  # The energy passes it other blocks under these names, so the data doesn't describe them.
    target = tuple(name for name in target if name in views) if term.label is None else (term.label,)
    private = dict(zip(term.views, term.n_private, strict=True))
    sizes = term.n_shared, private, term.n_prototypes
    selection = select(views, _blocks_of(data, views), *sizes, target, term.label, term.prune)
    return FactorInitializer(energy, term, selection)


class _TermAlone(Energy):
    """The energy that has nothing but a `FactorMixture` term."""

    def __init__(self, visible: Mapping[str, Family], hidden: Mapping[str, Family], term: FactorMixture) -> None:
        self.visible = visible
        self.hidden = hidden
        self.factors = term

    def energy(self, s: State) -> Array:
        return self.factors(s)


def _blocks_of(data: Encoded, names: Iterable[str]) -> Encoded:
    return Encoded({name: data[name] for name in names}, data.grouping)
