"""How well a candidate start predicts rows that it did not see.

Choose the start's smoothing and sizes by cross-validation.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from mvh._folds import Grouping
from mvh.zoo.factor_mixture.components import column_weights, inverse, principal_components
from mvh.zoo.factor_mixture.estimate import (
    Mixture,
    Prototypes,
    Smoothing,
    find_prototypes,
    outside_variance,
    private_factors,
    shared_directions,
    shared_factors,
    smoothed_mixture,
)


class Fold:
    """One split of standardised tables, whose gaps are NaN."""

    def __init__(self, tables: Sequence[np.ndarray], held: np.ndarray, max_prototypes: int) -> None:
        seen = [np.nan_to_num(table[~held]) for table in tables]
        means = [table.mean(axis=0) for table in seen]
        self.components = principal_components([table - mean for table, mean in zip(seen, means, strict=True)])
        unseen = [np.nan_to_num(table[held] - mean) for table, mean in zip(tables, means, strict=True)]
        self.scores = self.components.project(unseen).astype(np.float32)
        self.present = [np.mean(~np.isnan(table[held]), axis=1) for table in tables]
        self.unreachable = [
            np.maximum(np.sum(table**2, axis=1) - np.sum(self.scores[:, span] ** 2, axis=1), 0)
            for table, span in zip(unseen, self.components.spans, strict=True)
        ]
        self.n_prototypes = min(len(seen[0]), max_prototypes)
        self._prototypes: dict[tuple[int, int], Prototypes] = {}

    def mixture(self, smoothing: Smoothing) -> Mixture:
        """The mixture that the rows outside the fold give."""
        near = smoothing.neighbours, smoothing.dimensions
        if smoothing.neighbours and near not in self._prototypes:
            self._prototypes[near] = find_prototypes(self.components, self.n_prototypes, *near)
        return smoothed_mixture(self.components, smoothing, self._prototypes.get(near))

    def errors_of_the_mean(self) -> np.ndarray:
        """Each view's mean squared error when it is predicted by its mean."""
        return np.array([self._error(view, self.scores[:, span]) for view, span in enumerate(self.components.spans)])

    def squared_errors(self, mixture: Mixture, smoothing: Smoothing) -> np.ndarray:
        """Mean squared errors (3, views): from all other views, from each other view alone, from all other entries."""
        spans, x, centres = self.components.spans, self.scores, mixture.centres.astype(np.float32)
        exact, log_weights = inverse(mixture.within), np.log(mixture.weights).astype(np.float32)
        precision = exact.astype(np.float32)
        fields, centre_fields = x @ precision, centres @ precision
        logits = log_weights + fields @ centres.T - 0.5 * np.sum(centre_fields * centres, axis=1)
        surprise = fields - row_softmax(logits) @ centre_fields
        errors = np.zeros((3, len(spans)))
        for view, span in enumerate(spans):
            spread = inverse(exact[span, span]).astype(np.float32)
            shifts = centre_fields[:, span] @ spread
            unseen = logits - fields[:, span] @ shifts.T + 0.5 * np.sum(shifts * centre_fields[:, span], axis=1)
            errors[0, view] = self._error(view, fields[:, span] @ spread - row_softmax(unseen) @ shifts)

            columns, count = self.components.axes[view].shape
            beyond = (columns - count) / outside_variance(self.components, smoothing, view) if columns > count else 0.0
            diagonal = (np.trace(precision[span, span]) + (columns - count) * beyond) / columns
            errors[2, view] = self._error(view, surprise[:, span] / diagonal, beyond / diagonal)
        errors[1] = self._from_single_views(mixture) if len(spans) > 2 else errors[0]
        return errors

    def _from_single_views(self, mixture: Mixture) -> np.ndarray:
        spans, x, centres = self.components.spans, self.scores, mixture.centres.astype(np.float32)
        log_weights = np.log(mixture.weights).astype(np.float32)
        errors = np.zeros(len(spans))
        for given, span in enumerate(spans):
            precision = inverse(mixture.within[span, span]).astype(np.float32)
            fields = centres[:, span] @ precision
            logits = log_weights + x[:, span] @ fields.T - 0.5 * np.sum(fields * centres[:, span], axis=1)
            residual = x - row_softmax(logits) @ centres
            residual -= residual[:, span] @ precision @ mixture.within[span].astype(np.float32)
            errors += [0 if view == given else self._error(view, residual[:, s]) for view, s in enumerate(spans)]
        return errors / (len(spans) - 1)

    def _error(self, view: int, residual: np.ndarray, beyond: float = 1.0) -> float:
        per_row = np.sum(residual**2, axis=1) + beyond**2 * self.unreachable[view]
        present = self.present[view]
        return present @ per_row / max(present @ present, 1e-9) / len(self.components.axes[view])


def row_softmax(logits: np.ndarray) -> np.ndarray:
    """Over each row. The floor keeps out subnormal numbers, which make a matrix product many times slower."""
    weights = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -30))
    return weights / weights.sum(axis=1, keepdims=True)


def combined_error(squared_errors: Sequence[np.ndarray], entries: float = 0.1) -> float:
    """One figure from several folds' errors: root mean squares, averaged over views and weighted over tasks.

    Predicting a view from the others comes first. `entries` is the weight of predicting single entries beside it.
    """
    errors = np.sqrt(np.mean(squared_errors, axis=0))
    return float(errors.mean(axis=1) @ [1.0, 0.5, entries] if errors.shape[1] > 1 else errors[2, 0])


T = TypeVar("T")

SHRINKAGES = (0.003, 0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
DAMPINGS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0)
TRUSTS = (0.1, 0.3, 0.55, 0.8, 1.0)
NEIGHBOURS = (4, 8, 16, 32, 64)
DIMENSIONS = (4, 10, 64)
RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
MOST_VIEWS_TO_WEIGH = 12
TOLERANCE = 0.0005
"""A simpler start is preferred unless the other is better by this share of the error."""


class Choice(NamedTuple):
    """What the search settled on."""

    smoothing: Smoothing
    n_shared: int
    n_private: int
    score: float
    """The share of held-out variance that it predicts, view from views (or with one view, entry from entries)."""
    scores: Sequence[float] = ()
    """That share for each view, if it was measured; NaN for one that doesn't vary."""


def choose(tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int, n_shared: int | None) -> Choice:
    """Smoothing and sizes for standardised tables, whose gaps are NaN. `n_shared` is kept if it is given."""
    if len(tables) > 1:
        return Search(tables, grouping, max_prototypes).choose(n_shared)
    # An entry would help to pick its own prototype, so those are judged by predicting half of the columns.
    choice = Search(tables, grouping, 0).choose(n_shared)
    columns = _in_standard_order(_kurtosis(tables[0]), grouping)
    halves = [tables[0][:, columns[::2]], tables[0][:, columns[1::2]]]
    if max_prototypes and halves[1].size:
        between = Search(halves, grouping, max_prototypes).choose(n_shared)
        if between.smoothing.neighbours:
            smoothing = dataclasses.replace(between.smoothing, trust=(1.0,), damping=0.0)
            return Choice(smoothing, max(choice.n_shared, between.n_shared), choice.n_private, between.score)
    return choice


def _kurtosis(table: np.ndarray) -> np.ndarray:
    """The fourth moment of each standardised column."""
    return np.mean(np.square(np.nan_to_num(table) ** 2), axis=0)


def _in_standard_order(statistics: ArrayLike, grouping: Grouping) -> np.ndarray:
    """The positions of some columns or views, sorted by a statistic so that the caller's order has no effect."""
    return np.arange(np.size(statistics)) if grouping.legacy else np.argsort(statistics, kind="stable")


class Search:
    """Cross-validation of starts on standardised tables, whose gaps are NaN."""

    held_out = 300
    """About how many rows to hold out, over all folds."""
    judged: slice | list[int] = slice(None)
    """The views that the score is about."""

    def __init__(self, tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int) -> None:
        n = self.rows = len(tables[0])
        self.independent_rows = n if grouping.labels is None else grouping.n_units
        self.breaks_ties = not grouping.legacy
        self.view_order = _in_standard_order([_kurtosis(table).sum() for table in tables], grouping).tolist()
        tables = [table * w for table, w in zip(tables, column_weights(tables), strict=True)]
        self.n_prototypes = min(max_prototypes, max(400, n // 4))
        self.folds = [self._fold(tables, held) for held in grouping.held_out(self.held_out)] if n > 2 else []
        self.views, self.columns = len(tables), sum(table.shape[1] for table in tables)

    def choose(self, n_shared: int | None) -> Choice:
        """Smoothing and sizes. `n_shared` is kept if it is given."""
        if not self.folds:
            return Choice(Smoothing(trust=(1.0,) * self.views, shrinkage=0.5), n_shared or 1, 1, np.nan)
        smoothing = self._smoothing()

        @functools.cache
        def reduced(s: Smoothing, most: int) -> list[tuple[Mixture, tuple[np.ndarray, ...]]]:
            pairs = [(fold, fold.mixture(s)) for fold in self.folds]
            return [
                (mixture, shared_directions(fold.components, mixture, most, s.shrinkage / 2)) for fold, mixture in pairs
            ]

        @functools.cache
        def errors(s: Smoothing, shared: int, private: int) -> list[Any]:
            parts = zip(self.folds, reduced(s, n_shared or RANKS[-1]), strict=True)
            return [self._errors(fold, _cut_down(fold, *part, s, shared, private), s) for fold, part in parts]

        shared = n_shared or _fewest(lambda rank: self._combined(errors(smoothing, rank, RANKS[-1])))
        # Private factors show mostly in how well a view's entries predict each other.
        private = _fewest(lambda rank: self._combined(errors(smoothing, shared, rank), entries=0.5))
        if shared <= self.rows / 4 and shared < 64:  # Having few factors does some of the work of shrinkage.
            smoothing = _tune(lambda s: self._combined(errors(s, shared, private)), smoothing, "shrinkage", SHRINKAGES)
        score = self._score(errors(smoothing, shared, private))
        # In pure noise, the best of so many candidates seems to explain up to about this much.
        if score < min(1 + 40 / self.columns, 4) / self.independent_rows and self.views > 1:
            smoothing = self._uncoupled(smoothing)
            score = self._score(errors(smoothing, shared, private))
        return Choice(smoothing, shared, private, score, self._scores(errors(smoothing, shared, private)))

    def _fold(self, tables: Sequence[np.ndarray], held: np.ndarray) -> Any:
        return Fold(tables, held, self.n_prototypes)

    def _errors(self, fold: Any, mixture: Mixture, s: Smoothing) -> Any:
        return fold.squared_errors(mixture, s)

    def _combined(self, errors: list[Any], entries: float = 0.1) -> float:
        return combined_error(errors, entries)

    def _full_rank_error(self, s: Smoothing) -> float:
        return self._combined([self._errors(fold, fold.mixture(s), s) for fold in self.folds])

    def _uncoupled(self, s: Smoothing) -> Smoothing:
        weak = np.array(s.trust)
        weak[self.judged] = TRUSTS[0]
        return dataclasses.replace(s, trust=tuple(weak.tolist()), neighbours=0)

    def _scores(self, errors: list[Any]) -> list[float]:
        ours = np.sum(errors, axis=0)[0 if self.views > 1 else 2]
        of_mean = np.sum([fold.errors_of_the_mean() for fold in self.folds], axis=0)
        return (1 - ours / np.where(of_mean > 0, of_mean, np.nan)).tolist()

    def _score(self, errors: list[Any]) -> float:
        scores = np.array(self._scores(errors))[self.judged]
        return np.nan if np.isnan(scores).all() else float(np.nanmean(scores))

    def _smoothing(self) -> Smoothing:
        """The best for a covariance of full rank, found one setting at a time."""
        error = functools.cache(self._full_rank_error)

        def shrink(s: Smoothing) -> Smoothing:
            return _tune(error, _tune(error, s, "shrinkage", SHRINKAGES), "damping", DAMPINGS)

        best = shrink(shrink(Smoothing(trust=(1.0,) * self.views)))
        if self.n_prototypes > 1 and self.rows >= 4 * NEIGHBOURS[0]:
            grid = [k for k in NEIGHBOURS if self.rows / self.n_prototypes <= 1.5 * k and 4 * k <= self.rows] or [64]
            mixed = _tune(error, dataclasses.replace(best, neighbours=grid[len(grid) // 2]), "neighbours", grid)
            # Fewer dimensions help where most are noise. They lose detail, so they must win clearly.
            plainer = _tune(error, mixed, "dimensions", DIMENSIONS)
            mixed = shrink(plainer if error(plainer) < (1 - 20 * TOLERANCE) * error(mixed) else mixed)
            best = mixed if error(mixed) < (1 - 4 * TOLERANCE) * error(best) else best
        for view in self.view_order if 1 < self.views <= MOST_VIEWS_TO_WEIGH else ():
            best = _tune(error, best, "trust", [(*best.trust[:view], t, *best.trust[view + 1 :]) for t in TRUSTS])
        best = shrink(best)
        if self.views == 1 or self.judged != slice(None) or not self.breaks_ties:
            return best
        # Whole views often can't tell one shrinkage from the next, where single entries clearly can.
        close = [dataclasses.replace(best, shrinkage=x) for x in SHRINKAGES if x <= best.shrinkage][-2:]
        close = [s for s in close if error(s) <= (1 + 10 * TOLERANCE) * error(best)]
        return min(close, key=lambda s: self._combined([self._errors(f, f.mixture(s), s) for f in self.folds], 0.5))


def _cut_down(
    fold: Fold, mixture: Mixture, directions: tuple[np.ndarray, ...], s: Smoothing, shared: int, private: int
) -> Mixture:
    """The mixture with only so many factors."""
    components, blocks = fold.components, []
    factors = shared_factors(components, mixture, *(d[:, :shared] for d in directions))
    for view, rest in enumerate(factors.rest):
        outside = outside_variance(components, s, view)
        own, noise = private_factors(rest, private, len(components.axes[view]), outside, s.shrinkage / 2)
        blocks.append(own @ own.T + noise * np.eye(len(rest)))
    within = factors.loadings @ factors.within @ factors.loadings.T + linalg.block_diag(*blocks)
    centres = factors.centres @ factors.loadings.T
    return dataclasses.replace(mixture, centres=centres, within=within)


def _tune(error: Callable[[Smoothing], float], s: Smoothing, name: str, grid: Sequence[Any]) -> Smoothing:
    """Walk one setting along its grid for as long as the error falls."""
    options = [dataclasses.replace(s, **{name: value}) for value in grid]
    return walk(error, options, options.index(s), 1e-4)


def walk(error: Callable[[T], float], options: Sequence[T], at: int, tolerance: float) -> T:
    """Go along the options from one of them, up and then down, while each step lowers the error by this share."""
    for step in (1, -1):
        while 0 <= at + step < len(options) and error(options[at + step]) < (1 - tolerance) * error(options[at]):
            at += step
    return options[at]


def _fewest(error: Callable[[int], float]) -> int:
    """The smallest rank within tolerance of the best. Once the error has clearly turned up, it stops looking."""
    errors: dict[int, float] = {}
    for rank in reversed(RANKS):
        errors[rank] = error(rank)
        if errors[rank] > (1 + 16 * TOLERANCE) * min(errors.values()):
            break
    return min(rank for rank, value in errors.items() if value <= (1 + TOLERANCE) * min(errors.values()))
