"""Choose the start's smoothing and sizes by cross-validation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import linalg

from mvh.training.starts.mixture import (
    Mixture,
    Smoothing,
    outside_variance,
    private_factors,
    shared_directions,
    shared_factors,
)
from mvh.training.starts.validation import Fold, combined_error, held_out_rows

SHRINKAGES = (0.003, 0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
DAMPINGS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0)
TRUSTS = (0.1, 0.3, 0.55, 0.8, 1.0)
NEIGHBOURS = (4, 8, 16, 32, 64)
RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
TOLERANCE = 0.002
"""A simpler start is preferred unless the other is better by this share of the error."""


class Search:
    """Cross-validation of starts on standardised tables, whose gaps are NaN."""

    def __init__(self, tables: Sequence[np.ndarray], max_prototypes: int) -> None:
        n = len(tables[0])
        folds = range(min(n, 5, -(-600 * 5 // n)))  # enough for about 600 held-out rows
        self.folds = [Fold(tables, held_out_rows(n, fold), min(max_prototypes, max(600, n // 4))) for fold in folds]
        self.rows, self.views, self.max_prototypes = n, len(tables), max_prototypes

    def smoothing(self) -> Smoothing:
        """The best smoothing found, one setting at a time."""

        @functools.cache
        def error(s: Smoothing) -> float:
            return combined_error([fold.squared_errors(fold.mixture(s), s) for fold in self.folds])

        def tune(s: Smoothing, name: str, grid: Sequence[Any]) -> Smoothing:
            options = [dataclasses.replace(s, **{name: value}) for value in grid]
            return _descend(error, options, options.index(s))

        def refine(s: Smoothing) -> Smoothing:
            for _ in range(2):
                s = tune(tune(s, "shrinkage", SHRINKAGES), "damping", DAMPINGS)
                for view in range(self.views if self.views > 1 else 0):
                    s = tune(s, "trust", [(*s.trust[:view], t, *s.trust[view + 1 :]) for t in TRUSTS])
            return s

        plain = refine(Smoothing(trust=(1.0,) * self.views))
        grid = [k for k in NEIGHBOURS if 4 * k <= self.rows and 2 * k * self.max_prototypes >= self.rows]
        if self.max_prototypes < 2 or self.rows < 4 * NEIGHBOURS[0]:
            return plain
        grid = grid or [NEIGHBOURS[-1]]
        mixed = tune(dataclasses.replace(plain, neighbours=grid[len(grid) // 2]), "neighbours", grid)
        mixed = tune(refine(mixed), "neighbours", grid)
        return mixed if error(mixed) < (1 - TOLERANCE) * error(plain) else plain

    def ranks(self, smoothing: Smoothing, n_shared: int | None) -> tuple[int, int]:
        """The fewest shared factors, then the fewest private ones per view, that predict as well as any number."""
        floor = smoothing.shrinkage / 2
        mixtures = [fold.mixture(smoothing) for fold in self.folds]
        directions = [
            shared_directions(fold.components, mixture, n_shared or RANKS[-1], floor)
            for fold, mixture in zip(self.folds, mixtures, strict=True)
        ]

        def fold_errors(index: int, shared: int, private: int) -> np.ndarray:
            fold, components = self.folds[index], self.folds[index].components
            factors = shared_factors(components, mixtures[index], *(d[:, :shared] for d in directions[index]))
            blocks = []
            for view, rest in enumerate(factors.rest):
                outside = outside_variance(components, smoothing, view)
                own, noise = private_factors(rest, private, len(components.axes[view]), outside, floor)
                blocks.append(own @ own.T + noise * np.eye(len(rest)))
            within = factors.loadings @ factors.within @ factors.loadings.T + linalg.block_diag(*blocks)
            mixture = Mixture(factors.weights, factors.centres @ factors.loadings.T, within, mixtures[index].between)
            return fold.squared_errors(mixture, smoothing)

        @functools.cache
        def error(shared: int, private: int) -> float:
            return combined_error([fold_errors(index, shared, private) for index in range(len(self.folds))])

        shared = n_shared or _fewest(lambda rank: error(rank, RANKS[-1]))
        return shared, _fewest(lambda rank: error(shared, rank))


def _descend(error: Callable[[Smoothing], float], options: list[Smoothing], at: int) -> Smoothing:
    """Walk along a grid for as long as the error falls."""
    for step in (1, -1):
        while 0 <= at + step < len(options) and error(options[at + step]) < (1 - 1e-4) * error(options[at]):
            at += step
    return options[at]


def _fewest(error: Callable[[int], float]) -> int:
    """The smallest rank within tolerance of the best. Once the error has clearly turned up, it stops looking."""
    errors: dict[int, float] = {}
    for rank in reversed(RANKS):
        errors[rank] = error(rank)
        if errors[rank] > (1 + 5 * TOLERANCE) * min(errors.values()):
            break
    return min(rank for rank, value in errors.items() if value <= (1 + TOLERANCE) * min(errors.values()))
