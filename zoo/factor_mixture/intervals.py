"""Calibrate predictive variances, so that 90% intervals cover 90% of held-out values.

Shrinkage adds to every column's noise. That steadies the predictions, but it overstates their error where columns
predict each other well. With few rows, on the other hand, the fitted factors understate the error. So the variance
that is reported is the model's own plus a multiple of the column's noise variance. Each view has one multiple for
scattered missing values, and one for when the whole view is missing.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import special

from mvh.extend import Grouping
from mvh.zoo._linalg import inverse
from mvh.zoo._threads import concurrently
from mvh.zoo.factor_mixture.estimate import FactorEstimate
from mvh.zoo.factor_mixture.validation import row_softmax

_COVERAGE = 0.9
_COVERAGE_TOLERANCE = 0.015
_Z = special.ndtri(0.5 + _COVERAGE / 2)
"""The half-width of the interval, in standard deviations."""
_MIN_MULTIPLE = -0.95
_MAX_MULTIPLE = 10.0
_N_MASKS = 8
_HELD_OUT_ROWS = 100
_MIN_ROWS = 50
_SCATTERED, _WHOLE_VIEW = range(2)


def noise_multiples(
    tables: Sequence[np.ndarray], grouping: Grouping, fit: Callable[[list[np.ndarray], np.ndarray], FactorEstimate]
) -> np.ndarray:
    """Cross-validate the multiples of the noise variance, by hiding values of held-out rows.

    Args:
        tables: for each view, (rows, columns), standardised and without missing values.
        grouping: which rows must be held out together.
        fit: fits some rows of the tables, centred. Its second argument is the mask of those rows.

    Returns:
        (views, 2): the multiples for scattered missing values, and for a view that is missing whole.
    """
    view_of_column = np.repeat(np.arange(len(tables)), [table.shape[1] for table in tables])
    rng = np.random.default_rng(0)
    needed: list[list[list[np.ndarray]]] = [[[], []] for _ in tables]
    for held in grouping.held_out(_HELD_OUT_ROWS) if len(tables[0]) >= _MIN_ROWS else ():
        means = [table[~held].mean(axis=0) for table in tables]
        estimate = fit([table[~held] - mean for table, mean in zip(tables, means, strict=True)], ~held)
        stride = -(-held.sum() // (2 * _HELD_OUT_ROWS))
        rows = (np.hstack([table[held] for table in tables]) - np.concatenate(means))[::stride]
        kinds, masks = zip(*_masks(rng, view_of_column), strict=True)
        work = rows.size * max(estimate.centres.shape)
        found = concurrently(functools.partial(_multiples_to_cover, estimate, *estimate.joined(), rows), masks, work)
        for kind, missing, multiples in zip(kinds, masks, found, strict=True):
            for view in np.unique(view_of_column[missing]):
                needed[view][kind].append(multiples[:, view_of_column[missing] == view].ravel())
    return np.array([[_covering_multiple(parts) for parts in by_kind] for by_kind in needed])


def _masks(rng: np.random.Generator, view_of_column: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield masks of the columns to hide, each after its kind: random columns, single views, and sets of views."""
    n_views = view_of_column[-1] + 1
    for _ in range(_N_MASKS):
        yield _SCATTERED, rng.random(len(view_of_column)) < rng.uniform(0.1, 0.5)
    for view in range(min(n_views, 4 * _N_MASKS) if n_views > 1 else 0):
        yield _WHOLE_VIEW, view_of_column == view
        if n_views > 2:
            absent = (rng.random(n_views) < 0.5) | (np.arange(n_views) == view)
            if not absent.all():
                yield _WHOLE_VIEW, absent[view_of_column]


def _multiples_to_cover(
    estimate: FactorEstimate, loadings: np.ndarray, noise: np.ndarray, rows: np.ndarray, missing: np.ndarray
) -> np.ndarray:
    """(rows, missing columns): the least multiple of the noise whose addition puts the true value in the interval.

    `loadings` and `noise` are the estimate's, joined.
    """
    centres = estimate.centres
    shared = slice(centres.shape[1])
    # The posterior of the factors, for a mixture component whose centre is at zero.
    weighted = loadings[~missing] / noise[~missing, None]
    covariance = inverse(np.eye(loadings.shape[1]) + loadings[~missing].T @ weighted)
    factors = rows[:, ~missing] @ weighted @ covariance
    # The posterior of the mixture indicator.
    quadratic = 0.5 * np.sum((centres @ covariance[shared, shared] - centres) * centres, axis=1)
    responsibilities = row_softmax(np.log(estimate.weights) + factors[:, shared] @ centres.T + quadratic)
    # The predictive mean and variance. `shifts` is what each component adds to the mean.
    cross = loadings[missing] @ covariance
    shifts = centres @ cross[:, shared].T
    mean_shift = responsibilities @ shifts
    error = rows[:, missing] - factors @ loadings[missing].T - mean_shift
    within = noise[missing] + np.sum(cross * loadings[missing], axis=1)
    variance = within + responsibilities @ shifts**2 - mean_shift**2
    return ((error / _Z) ** 2 - variance) / noise[missing]


def _covering_multiple(parts: list[np.ndarray]) -> float:
    """The multiple that gives the coverage; 0 if the model's own intervals nearly do, or there are too few values."""
    needed = np.concatenate(parts or [np.zeros(0)])
    if len(needed) < 100 or abs(np.mean(needed <= 0) - _COVERAGE) <= _COVERAGE_TOLERANCE:
        return 0.0
    return float(np.clip(np.quantile(needed, _COVERAGE), _MIN_MULTIPLE, _MAX_MULTIPLE))
