"""Set the parameters of a `Factors` term, for views of any family."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from mvh._folds import Grouping, grouping_of
from mvh._threads import one_blas_thread
from mvh.energies.factors import LEAST_NOISE, Factors
from mvh.energies.labels import LabelledFactors
from mvh.families import Gaussian
from mvh.training.starts.calibration import noise_multiples
from mvh.training.starts.completion import completed_tables
from mvh.training.starts.confidence import doubted, tempered
from mvh.training.starts.counts import prototype_rates
from mvh.training.starts.depths import at_mean_depth
from mvh.training.starts.discrete import set_discrete_units
from mvh.training.starts.factor_plan import plan_labelled_factors
from mvh.training.starts.factor_start import FactorStart, fit_factors
from mvh.training.starts.loadings import as_modelled, as_parameter, standardised, start_loadings
from mvh.training.starts.marginals import spaced_rows
from mvh.training.starts.mixture import Smoothing
from mvh.training.starts.selection import choose
from mvh.training.starts.targets import as_chances


@one_blas_thread()
def start_factors(term: Factors, data: Mapping[str, Any], smoothing: Smoothing | None) -> None:
    """Set the term's parameters from rows whose gaps are NaN. Without a `smoothing`, one is cross-validated.

    A label has no gaps, but may hold the chances of its classes.
    """
    data = spaced_rows(data)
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
    if isinstance(term, LabelledFactors) and (chances := start.chances) is not None:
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


def widen_factors(term: Factors, variances: Mapping[str, np.ndarray]) -> None:
    """Add to the noise of some Gaussian views."""
    for name, variance in variances.items():
        view = term.loadings[name]
        noise = np.exp(np.asarray(view.log_noise[...])) + variance / np.asarray(view.scale[...]) ** 2
        view.log_noise[...] = as_parameter(np.log(noise))


@one_blas_thread()
def calibrate_factors(
    term: Factors, data: Mapping[str, Any], smoothing: Smoothing, widened: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """View -> (2, *shape): what to add to the variance of a scattered gap, and of a gap in a view missing whole.

    It takes complete rows of Gaussian views. For other data there are no corrections. `widened` is what
    `widen_factors` has added to the noise, which the data doesn't show.
    """
    data = spaced_rows(data)
    tables, labels = [table for table, _, _ in standardised(term.views, data)], _labels(term, data)
    complete = ~np.any([np.isnan(table).any(axis=1) for table in tables], axis=0)
    if complete.mean() < 0.8 or not all(isinstance(family, Gaussian) for family in term.views.values()):
        return {}

    def fit(part: list[np.ndarray], rows: np.ndarray) -> FactorStart:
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


def _labels(term: Factors, data: dict[str, np.ndarray]) -> np.ndarray | None:
    return as_chances(data[term.label]) if isinstance(term, LabelledFactors) else None


def _smoothing(term: Factors, data: dict[str, np.ndarray], tables: tuple[np.ndarray, ...]) -> Smoothing:
    if not isinstance(term, LabelledFactors):
        return choose(tables, grouping_of(data), term.n_prototypes, term.n_shared).smoothing
    private = dict(zip(term.views, term.n_private, strict=True))
    return plan_labelled_factors(term.views, data, data[term.label], term.n_shared, private).smoothing


def _completed(
    term: Factors, tables: tuple[np.ndarray, ...], grouping: Grouping, labels: np.ndarray | None, smoothing: Smoothing
) -> list[np.ndarray]:
    """The tables with their gaps inferred. Labels help as one more table, or the classes would blur in those rows."""
    extra = [] if labels is None else [2 * (labels - labels.mean(axis=0))]
    smoothing = dataclasses.replace(smoothing, trust=smoothing.trust + (1.0,) * len(extra))
    private = term.n_private + (0,) * len(extra)
    found = completed_tables(
        [*tables, *extra], grouping, lambda part: fit_factors(part, smoothing, term.n_shared, private, 0)
    )
    return found[: len(tables)]
