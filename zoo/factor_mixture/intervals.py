"""Corrections that make a start's 90% intervals cover 90% of held-out values.

Shrinkage adds to every column's noise. That steadies the predictions, but where columns predict each other well it
overstates their error, and with few rows the fitted factors understate it. So the variance that is reported is the
model's plus a multiple of the column's noise, with one multiple for each view and kind of gap.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import special

from mvh._folds import Grouping
from mvh.zoo.factor_mixture.components import inverse
from mvh.zoo.factor_mixture.estimate import FactorEstimate
from mvh.zoo.factor_mixture.validation import row_softmax

_COVERAGE, _SLACK = 0.9, 0.015
_Z = special.ndtri(0.5 + _COVERAGE / 2)
_LEAST, _MOST = -0.95, 10.0
_MASKS, _ROWS, _LEAST_ROWS = 8, 100, 50


def noise_multiples(
    tables: Sequence[np.ndarray], grouping: Grouping, fit: Callable[[list[np.ndarray], np.ndarray], FactorEstimate]
) -> np.ndarray:
    """(views, 2): for scattered gaps, and for a view that is missing whole. `tables` are standardised and complete.

    `fit` is given some of their rows, centred, and the mask of those rows.
    """
    n, widths = len(tables[0]), [table.shape[1] for table in tables]
    needed: list[list[list[np.ndarray]]] = [[[], []] for _ in tables]
    owner, rng = np.repeat(np.arange(len(tables)), widths), np.random.default_rng(0)
    for held in grouping.held_out(_ROWS) if n >= _LEAST_ROWS else ():
        means = [table[~held].mean(axis=0) for table in tables]
        start = fit([table[~held] - mean for table, mean in zip(tables, means, strict=True)], ~held)
        rows = (np.hstack([table[held] for table in tables]) - np.concatenate(means))[:: -(-held.sum() // (2 * _ROWS))]
        for kind, gaps in _gaps(rng, owner):
            multiples = _multiples_to_cover(start, rows, gaps)
            for view in np.unique(owner[gaps]):
                needed[view][kind].append(multiples[:, owner[gaps] == view].ravel())
    return np.array([[_quantile(kind) for kind in view] for view in needed])


def _gaps(rng: np.random.Generator, owner: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    views = owner[-1] + 1
    for _ in range(_MASKS):
        yield 0, rng.random(len(owner)) < rng.uniform(0.1, 0.5)
    for view in range(min(views, 4 * _MASKS) if views > 1 else 0):
        yield 1, owner == view
        if views > 2 and not (absent := (rng.random(views) < 0.5) | (np.arange(views) == view)).all():
            yield 1, absent[owner]


def _multiples_to_cover(start: FactorEstimate, rows: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """For each row and gap, the least multiple of the noise whose addition puts the truth inside the interval."""
    loadings, noise = start.joined()
    centres, shared = start.centres, slice(start.centres.shape[1])
    weighted = loadings[~gaps] / noise[~gaps, None]
    covariance = inverse(np.eye(loadings.shape[1]) + loadings[~gaps].T @ weighted)
    latent, response = rows[:, ~gaps] @ weighted @ covariance, loadings[gaps] @ covariance
    own = 0.5 * np.sum((centres @ covariance[shared, shared] - centres) * centres, axis=1)
    logits = np.log(start.weights) + latent[:, shared] @ centres.T + own
    weights = row_softmax(logits)
    shifts = centres @ response[:, shared].T
    error = rows[:, gaps] - latent @ loadings[gaps].T - weights @ shifts
    variance = noise[gaps] + np.sum(response * loadings[gaps], axis=1) + weights @ shifts**2 - (weights @ shifts) ** 2
    return ((error / _Z) ** 2 - variance) / noise[gaps]


def _quantile(parts: list[np.ndarray]) -> float:
    """The multiple that gives the coverage, or 0 where the model's own intervals nearly do."""
    needed = np.concatenate(parts or [np.zeros(0)])
    if len(needed) < 100 or abs(np.mean(needed <= 0) - _COVERAGE) <= _SLACK:
        return 0.0
    return float(np.clip(np.quantile(needed, _COVERAGE), _LEAST, _MOST))
