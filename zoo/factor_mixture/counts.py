"""Estimate the rates of count views in each mixture component, and regularise them by cross-validation.

Real counts are heavily overdispersed, so under a Poisson likelihood one view would put all the posterior on a single
component, right or wrong. Each view therefore keeps only a fraction of the components' deviations from its base
rates. That fraction is called the view's *strength*.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mvh.extend import Grouping
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Smoothing
from mvh.zoo.factor_mixture.validation import row_softmax

STRENGTHS = (1.0, 0.7, 0.45, 0.25, 0.1, 0.01)
"""The strengths that cross-validation tries."""
_NEIGHBOURS = (16, 40)
_HELD_OUT_ROWS = 200

_Fit = Callable[[list[np.ndarray], Smoothing], FactorEstimate]


def component_rates(counts: np.ndarray, estimate: FactorEstimate) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the rates of one count view. In component k they are `base * (1 + deviations[k])`.

    Args:
        counts: (rows, columns), with NaN for a missing value.
        estimate: a mixture that was fitted to the same rows.

    Returns:
        The base rates, (columns,), and the relative deviations, (mixture components, columns). A column's deviations
        are shrunk by the fraction of their variance that is due to averaging only a few rows.
    """
    members = estimate.members
    assert members is not None
    observed = ~np.isnan(counts)
    n_observed = np.maximum(observed.sum(axis=0), 1)
    base = (np.nansum(counts, axis=0, dtype=float) + 0.5) / n_observed
    counts = np.where(observed, counts, base)
    # Winsorise the largest few counts of each column, so that a single outlier doesn't set a component's rate.
    rank = len(counts) - 1 - min(max(len(counts) // 200, 2), len(counts) - 1)
    counts = np.minimum(counts, np.partition(counts, rank, axis=0)[rank])
    mean = np.sum(counts * observed, axis=0) / n_observed
    shifts = members @ ((counts - mean) * observed) / (members @ observed.astype(float) + 0.01)
    sampling_variance = estimate.weights @ (members**2).sum(axis=1) * counts.var(axis=0)
    kept = np.clip(1 - sampling_variance / np.maximum(estimate.weights @ shifts**2, 1e-12), 0.02, 0.98)
    return base, kept * shifts / np.maximum(base, mean)


def count_log_likelihoods(counts: np.ndarray, base: np.ndarray, deviations: np.ndarray) -> dict[float, np.ndarray]:
    """The Poisson log-likelihood of some rows under each mixture component, at each of the `STRENGTHS`.

    Args:
        counts: (rows, columns), with NaN for a missing value.
        base, deviations: the result of `component_rates`.

    Returns:
        Strength -> (rows, mixture components), up to a constant for each row.
    """
    log_ratios = {strength: np.log1p((strength * deviations).astype(np.float32)) for strength in STRENGTHS}
    excess_rates = ~np.isnan(counts) @ (base * deviations).T
    return {strength: np.nan_to_num(counts) @ x.T - strength * excess_rates for strength, x in log_ratios.items()}


def strength_candidates(strengths: tuple[float, ...], view: int) -> list[tuple[float, ...]]:
    """The strengths of all the views, with each of the `STRENGTHS` in turn for the view at this position."""
    return [(*strengths[:view], value, *strengths[view + 1 :]) for value in STRENGTHS]


def tune_counts(
    tables: Sequence[np.ndarray],
    grouping: Grouping,
    counts: Mapping[int, np.ndarray],
    smoothing: Smoothing,
    fit: _Fit,
    judged: slice | list[int] = slice(None),
) -> tuple[Smoothing, float]:
    """Cross-validate the number of neighbours, and the strength of each count view by coordinate descent.

    Args:
        tables: all the standardised views, each (rows, columns), with NaN for a missing value.
        grouping: which rows must be held out together.
        counts: position in `tables` -> the raw values, for the count views.
        smoothing: the other settings, which are kept.
        fit: fits some rows of the tables with a given smoothing.
        judged: the positions of the views whose errors count.

    Returns:
        The smoothing with its `neighbours` and `strengths` set, and the held-out R squared of predicting each view
        from the others. With one view or under 10 rows nothing is validated, and the R squared is NaN.
    """
    n_rows = len(tables[0])
    grid = [k for k in _NEIGHBOURS if 3 * k <= n_rows] or [max(n_rows // 3, 1)]
    if len(tables) == 1 or n_rows < 10:
        return dataclasses.replace(smoothing, neighbours=smoothing.neighbours or grid[0]), np.nan
    results = []
    for neighbours in grid:
        candidate = dataclasses.replace(smoothing, neighbours=neighbours)
        folds = [_CountFold(tables, counts, held, candidate, fit) for held in grouping.held_out(_HELD_OUT_ROWS)]
        unexplained = functools.partial(_unexplained_fraction, folds, judged)
        strengths = tuple(STRENGTHS[2] if view in counts else 1.0 for view in range(len(tables)))
        for view in [*counts] * 2:
            strengths = min(strength_candidates(strengths, view), key=unexplained)
        results.append((unexplained(strengths), dataclasses.replace(candidate, strengths=strengths)))
    least, best = min(results, key=lambda pair: pair[0])
    return best, 1 - least


class _HeldOutView(NamedTuple):
    """What is needed of one view in some held-out rows, both to predict from it and to score a prediction of it.

    A prediction is a weighted sum of the components' means. Its squared error needs only the inner products below,
    however many columns there are.
    """

    log_likelihoods: dict[float, np.ndarray]
    """Strength -> (rows, mixture components), up to a constant for each row."""
    present: np.ndarray
    """(rows,): whether the row has any value of the view."""
    sum_of_squares: float
    cross: np.ndarray
    """(rows, mixture components): the inner products of the true values with the components' means."""
    gram: np.ndarray
    """(mixture components, mixture components): the inner products of those means."""


class _CountFold:
    """One fold, in which each view of the held-out rows is predicted from the others through the mixture indicator."""

    def __init__(
        self,
        tables: Sequence[np.ndarray],
        counts: Mapping[int, np.ndarray],
        held: np.ndarray,
        smoothing: Smoothing,
        fit: _Fit,
    ) -> None:
        estimate = fit([np.nan_to_num(table[~held]) for table in tables], smoothing)
        stride = -(-held.sum() // _HELD_OUT_ROWS)
        rows = np.flatnonzero(held)[::stride]
        self.log_weights = np.log(estimate.weights)
        self.views: list[_HeldOutView] = []
        for view, table in enumerate(tables):
            if view in counts:
                x = counts[view]
                base, deviations = component_rates(x[~held], estimate)
                scale = np.sqrt(np.mean((np.where(np.isnan(x), base, x) - base) ** 2, axis=0))
                truth = (x[rows] - base) / scale
                means = base * deviations / scale
                log_likelihoods = count_log_likelihoods(x[rows], base, deviations)
            else:
                truth = table[rows]
                means = estimate.centres @ estimate.shared[view].T
                log_likelihoods = {1.0: _gaussian_log_likelihoods(truth, means, estimate, view)}
            present = ~np.isnan(truth).all(axis=1)
            truth = np.nan_to_num(truth)
            self.views.append(
                _HeldOutView(log_likelihoods, present, np.sum(truth**2), truth @ means.T, means @ means.T)
            )

    def errors(self, strengths: tuple[float, ...]) -> np.ndarray:
        """(2, views): the summed squared errors of the prediction, and those of predicting the mean."""
        terms = [view.log_likelihoods[strength] for view, strength in zip(self.views, strengths, strict=True)]
        logits = self.log_weights + sum(terms)
        errors = []
        for view, own_term, strength in zip(self.views, terms, strengths, strict=True):
            weights = strength * row_softmax(logits - own_term) * view.present[:, None]
            error = view.sum_of_squares + np.sum(weights * (weights @ view.gram - 2 * view.cross))
            errors.append([error, view.sum_of_squares])
        return np.transpose(errors)


def _gaussian_log_likelihoods(x: np.ndarray, means: np.ndarray, estimate: FactorEstimate, view: int) -> np.ndarray:
    """(rows, mixture components): the log-likelihood of one Gaussian view, up to a constant for each row.

    `means` is (mixture components, columns). Missing values are handled approximately, by scaling the quadratic term
    by the fraction of the row that is observed.
    """
    loadings = np.hstack([estimate.shared[view], estimate.private[view]])
    noise = estimate.noise[view]
    factor_precision = np.eye(loadings.shape[1]) + loadings.T / noise @ loadings
    fields = (means - means / noise @ loadings @ np.linalg.solve(factor_precision, loadings.T)) / noise
    fraction_observed = np.mean(~np.isnan(x), axis=1, keepdims=True)
    return np.nan_to_num(x) @ fields.T - 0.5 * fraction_observed * np.sum(fields * means, axis=1)


def _unexplained_fraction(folds: list[_CountFold], judged: slice | list[int], strengths: tuple[float, ...]) -> float:
    """One minus the held-out R squared, averaged over the `judged` views."""
    ours, of_mean = np.sum([fold.errors(strengths) for fold in folds], axis=0)[:, judged]
    return float(np.mean((ours + 1e-12) / (of_mean + 1e-12)))
