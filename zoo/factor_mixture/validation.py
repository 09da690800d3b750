"""Choose the factor mixture's regularisation and its numbers of factors by cross-validation.

A `Fold` scores a candidate by how well it predicts held-out rows. A `Search` first tunes the regularisation (a
`Smoothing`) with a covariance of full rank, and then takes the fewest shared and private factors that predict as
well. Throughout, `tables` holds one standardised array (rows, columns) for each view, with NaN for missing values.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mvh.extend import Grouping
from mvh.zoo._linalg import fill, inverse
from mvh.zoo._search import tune
from mvh.zoo._threads import concurrently
from mvh.zoo.factor_mixture.components import column_weights, principal_components
from mvh.zoo.factor_mixture.estimate import (
    Mixture,
    MixtureComponents,
    SharedFactors,
    Smoothing,
    find_mixture_components,
    outside_variance,
    private_factors,
    shared_directions,
    shared_factors,
    smoothed_mixture,
)

# The grids of the fields of `Smoothing`, and of the numbers of factors.
SHRINKAGES = (0.003, 0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
DAMPINGS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0)
CROSS_VIEW_WEIGHTS = (0.1, 0.3, 0.55, 0.8, 1.0)
NEIGHBOURS = (4, 8, 16, 32, 64)
DIMENSIONS = (4, 10, 64)
RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)

MAX_SEARCHED_COMPONENTS = 450
"""The search sees only this many principal components of all the views, since its cost is their number cubed."""
MAX_VIEWS_TO_WEIGHT = 12
"""With more views than this, their cross-view weights are not tuned."""
TOLERANCE = 0.0005
"""The simpler of two candidates is preferred unless the other's error is lower by this fraction."""


class Choice(NamedTuple):
    """The result of a search.

    Attributes:
        smoothing: the regularisation.
        n_shared: the number of shared factors.
        n_private: the number of private factors of each view.
        score: the held-out R squared of each view given the others, averaged over views. With one view, it is that of
            each entry given the other entries.
        scores: that R squared for each view, if it was measured. It is NaN for a view that doesn't vary.
    """

    smoothing: Smoothing
    n_shared: int
    n_private: int
    score: float
    scores: Sequence[float] = ()


def choose(
    tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int, n_shared: int | None, prune: bool = False
) -> Choice:
    """Cross-validate the factor mixture on one or more views.

    Args:
        tables: the views.
        grouping: which rows must be held out together.
        max_prototypes: the most mixture components. With 0, only a single Gaussian is tried.
        n_shared: the number of shared factors, or None to choose it.
        prune: whether `n_shared` is only an upper limit.

    Returns:
        The chosen hyperparameters, and their held-out score.
    """
    if len(tables) > 1:
        return Search(tables, grouping, max_prototypes).choose(n_shared, prune)
    # When single entries are predicted, each helps to pick its own mixture component, which flatters a mixture. So
    # with one view, a mixture is judged by predicting one half of the columns from the other.
    choice = Search(tables, grouping, 0).choose(n_shared, prune)
    columns = _canonical_order(_kurtosis(tables[0]), grouping)
    halves = [tables[0][:, columns[::2]], tables[0][:, columns[1::2]]]
    if max_prototypes and halves[1].size:
        between = Search(halves, grouping, max_prototypes).choose(n_shared, prune)
        if between.smoothing.neighbours:
            smoothing = dataclasses.replace(between.smoothing, cross_view=(1.0,), damping=0.0)
            return Choice(smoothing, max(choice.n_shared, between.n_shared), choice.n_private, between.score)
    return choice


class Fold:
    """One split into training and held-out rows, both in the training rows' principal components.

    Args:
        tables: the views.
        held: (rows,), a mask of the held-out rows.
        max_prototypes: the most mixture components.

    Attributes:
        components: the principal components of the training rows.
        scores: (held-out rows, all components).
        row_weights: (held-out rows, views), which turn the rows' squared errors into a mean per observed entry. A row
            counts by the fraction of the view that it has.
        outside_squares: (held-out rows, views), the squared length outside the principal components.
        n_prototypes: the number of mixture components.
    """

    def __init__(self, tables: Sequence[np.ndarray], held: np.ndarray, max_prototypes: int) -> None:
        train = [fill(table[~held], 0) for table in tables]
        means = [table.mean(axis=0) for table in train]
        test = [fill(table[held] - mean, 0) for table, mean in zip(tables, means, strict=True)]
        centred = [table - mean for table, mean in zip(train, means, strict=True)]
        self.components = principal_components(centred, MAX_SEARCHED_COMPONENTS)
        self.scores = self.components.project(test).astype(np.float32)
        self._starts = [span.start for span in self.components.spans]
        observed = np.column_stack([np.mean(~np.isnan(table[held]), axis=1) for table in tables])
        self.row_weights = observed / np.maximum(np.sum(observed**2, axis=0), 1e-9) / [x.shape[1] for x in tables]
        squares = np.column_stack([np.sum(table**2, axis=1) for table in test])
        self.outside_squares = np.maximum(squares - np.add.reduceat(self.scores**2, self._starts, axis=1), 0)
        self.n_prototypes = min(len(train[0]), max_prototypes)
        self._prototypes: dict[tuple[int, int], MixtureComponents] = {}

    def mixture(self, smoothing: Smoothing) -> Mixture:
        """Estimate a Gaussian mixture, with a tied covariance of full rank, from the training rows."""
        key = (smoothing.neighbours, smoothing.dimensions)
        if smoothing.neighbours and key not in self._prototypes:
            self._prototypes[key] = find_mixture_components(self.components, self.n_prototypes, *key)
        return smoothed_mixture(self.components, smoothing, self._prototypes.get(key))

    def errors_of_the_mean(self) -> np.ndarray:
        """Return each view's held-out mean squared error when it is predicted by its training mean."""
        return self._mean_squares(self.scores)

    def squared_errors(self, mixture: Mixture, smoothing: Smoothing) -> np.ndarray:
        """Compute a mixture's mean squared errors on the held-out rows, for three tasks.

        Returns:
            (3, views). Row 0 is for predicting the view from all other views; row 1 from one other view, averaged
            over those; and row 2 for predicting each entry from all other entries.
        """
        spans = self.components.spans
        centres = mixture.centres.astype(np.float32)
        log_weights = np.log(mixture.weights).astype(np.float32)
        precision64 = inverse(mixture.within)
        precision = precision64.astype(np.float32)
        information = self.scores @ precision
        centre_information = centres @ precision
        logits = log_weights + information @ centres.T - 0.5 * np.sum(centre_information * centres, axis=1)

        def residual_given_others(span: slice) -> np.ndarray:
            # Integrate the view out of the logits, by the Schur complement of its block of the precision.
            covariance = inverse(precision64[span, span]).astype(np.float32)
            shifts = centre_information[:, span] @ covariance
            marginal_logits = logits - information[:, span] @ shifts.T
            marginal_logits += 0.5 * np.sum(shifts * centre_information[:, span], axis=1)
            return information[:, span] @ covariance - row_softmax(marginal_logits) @ shifts

        def errors_given_only(span: slice) -> np.ndarray:
            own_precision = inverse(mixture.within[span, span]).astype(np.float32)
            fields = centres[:, span] @ own_precision
            own_logits = self.scores[:, span] @ fields.T
            own_logits += log_weights - 0.5 * np.sum(fields * centres[:, span], axis=1)
            residual = self.scores - row_softmax(own_logits) @ centres
            residual -= residual[:, span] @ own_precision @ mixture.within[span].astype(np.float32)
            return self._mean_squares(residual)

        work = self.scores.size * len(centres)
        from_others = from_one = self._mean_squares(np.hstack(concurrently(residual_given_others, spans, work)))
        if len(spans) > 2:
            by_given_view = np.array(concurrently(errors_given_only, spans, work))
            from_one = np.mean(by_given_view, axis=0, where=~np.eye(len(spans), dtype=bool))

        # This is minus the gradient of the log density. Over the precision's diagonal, it is an entry's residual.
        gradient = information - row_softmax(logits) @ centre_information
        # That diagonal, in each view's own columns, is approximated by its mean.
        n_columns, n_components = np.transpose([axes.shape for axes in self.components.axes])
        n_outside = n_columns - n_components
        outside = np.array([outside_variance(self.components, smoothing, view) for view in range(len(spans))])
        outside_precision = n_outside / np.where(n_outside, outside, 1)
        diagonal = (np.add.reduceat(np.diag(precision64), self._starts) + n_outside * outside_precision) / n_columns
        return np.array([from_others, from_one, self._mean_squares(gradient, outside_precision) / diagonal**2])

    def _mean_squares(self, residual: np.ndarray, outside_scale: np.ndarray | float = 1.0) -> np.ndarray:
        """Return each view's squared error per observed entry.

        `residual` is (held-out rows, all components). The residual outside the components is the rows' own part there,
        times each view's `outside_scale`.
        """
        per_row = np.add.reduceat(residual**2, self._starts, axis=1) + outside_scale**2 * self.outside_squares
        return np.sum(self.row_weights * per_row, axis=0)


def row_softmax(logits: np.ndarray) -> np.ndarray:
    """Apply softmax to each row. A floor keeps out subnormal numbers, which make matrix products many times slower."""
    weights = logits - logits.max(axis=1, keepdims=True)
    np.exp(np.maximum(weights, -30, out=weights), out=weights)
    weights *= 1 / weights.sum(axis=1, keepdims=True)
    return weights


def combined_error(squared_errors: Sequence[np.ndarray], entries: float = 0.1) -> float:
    """Reduce several folds' errors to one number: root mean squares, averaged over views and summed over tasks.

    Args:
        squared_errors: for each fold, the result of `Fold.squared_errors`.
        entries: the weight of predicting single entries. Predicting a view from all the others has weight 1, and
            from one other 0.5. With a single view, only entries count.
    """
    errors = np.sqrt(np.mean(squared_errors, axis=0))
    return float(errors.mean(axis=1) @ [1.0, 0.5, entries] if errors.shape[1] > 1 else errors[2, 0])


class Search:
    """A cross-validated search for the hyperparameters that predict held-out views best.

    A subclass searches for another objective by overriding the methods from `_fold` to `_score`. What `_errors`
    returns for each fold is read only by `_combined`, `_scores` and `_score`, so it may be of any type.

    Args:
        tables: the views.
        grouping: which rows must be held out together.
        max_prototypes: the most mixture components. With 0, only a single Gaussian is tried.
    """

    held_out = 300
    """About how many rows to hold out, over all folds."""
    judged: slice | list[int] = slice(None)
    """The positions of the views whose R squared makes up the score."""

    def __init__(self, tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int) -> None:
        self.n_rows = len(tables[0])
        self.n_views = len(tables)
        self.n_columns = sum(table.shape[1] for table in tables)
        self.n_independent_rows = self.n_rows if grouping.labels is None else grouping.n_units
        self.n_prototypes = min(max_prototypes, max(400, self.n_rows // 4))
        self.breaks_ties = not grouping.legacy
        self.view_order = _canonical_order([_kurtosis(table).sum() for table in tables], grouping).tolist()
        weighted = [table * weights for table, weights in zip(tables, column_weights(tables), strict=True)]
        masks = grouping.held_out(self.held_out) if self.n_rows > 2 else []
        self.folds = [self._fold(weighted, held) for held in masks]

    def choose(self, n_shared: int | None, prune: bool = False) -> Choice:
        """Run the search. The number of shared factors is chosen if `n_shared` is None, or up to it with `prune`."""
        if not self.folds:
            return Choice(Smoothing(cross_view=(1.0,) * self.n_views, shrinkage=0.5), n_shared or 1, 1, np.nan)
        smoothing = self._tuned_smoothing()
        if prune and n_shared is not None:
            choice = self._with_ranks(smoothing, None)
            if choice.n_shared <= n_shared:
                return choice
        return self._with_ranks(smoothing, n_shared)

    def _with_ranks(self, smoothing: Smoothing, n_shared: int | None) -> Choice:
        """Choose the numbers of factors that are not given, and adjust the regularisation to them."""

        @functools.cache
        def full_rank(fold: Fold, s: Smoothing) -> tuple[Mixture, tuple[np.ndarray, ...]]:
            """Return a fold's mixture with its shared directions, whose leading ones serve any smaller rank."""
            mixture = fold.mixture(s)
            return mixture, shared_directions(fold.components, mixture, n_shared or RANKS[-1], s.shrinkage / 2)

        @functools.cache
        def factors(fold: Fold, s: Smoothing, shared: int) -> SharedFactors:
            mixture, directions = full_rank(fold, s)
            return shared_factors(fold.components, mixture, *(matrix[:, :shared] for matrix in directions))

        @functools.cache
        def errors(s: Smoothing, shared: int, private: int) -> list[Any]:
            def of_fold(fold: Fold) -> Any:
                mixture = _low_rank(fold, full_rank(fold, s)[0], factors(fold, s, shared), s, private)
                return self._errors(fold, mixture, s)

            return self._on_each_fold(of_fold)

        shared = n_shared or _smallest_rank(lambda rank: self._combined(errors(smoothing, rank, RANKS[-1])))
        # Private factors show mostly in how well a view's entries predict each other.
        private = _smallest_rank(lambda rank: self._combined(errors(smoothing, shared, rank), entries=0.5))
        if shared <= self.n_rows / 4 and shared < 64:  # A low rank does some of the work of shrinkage.
            smoothing = tune(lambda s: self._combined(errors(s, shared, private)), smoothing, "shrinkage", SHRINKAGES)
        score = self._score(errors(smoothing, shared, private))
        # On pure noise, the best of so many candidates reaches up to about this R squared by luck.
        noise_level = min(1 + 40 / self.n_columns, 4) / self.n_independent_rows
        if score < noise_level and self.n_views > 1:
            smoothing = self._uncoupled(smoothing)
            score = self._score(errors(smoothing, shared, private))
        return Choice(smoothing, shared, private, score, self._scores(errors(smoothing, shared, private)))

    def _tuned_smoothing(self) -> Smoothing:
        """Find the best regularisation for a covariance of full rank, by coordinate descent."""
        error = functools.cache(self._full_rank_error)

        def tune_shrinkage(s: Smoothing) -> Smoothing:
            return tune(error, tune(error, s, "shrinkage", SHRINKAGES), "damping", DAMPINGS)

        best = tune_shrinkage(tune_shrinkage(Smoothing(cross_view=(1.0,) * self.n_views)))

        if self.n_prototypes > 1 and self.n_rows >= 4 * NEIGHBOURS[0]:
            rows_per_component = self.n_rows / self.n_prototypes
            grid = [k for k in NEIGHBOURS if rows_per_component <= 1.5 * k and 4 * k <= self.n_rows] or [64]
            mixed = tune(error, dataclasses.replace(best, neighbours=grid[len(grid) // 2]), "neighbours", grid)
            # Finding neighbours in fewer dimensions helps where most are noise. It loses detail, so must win clearly.
            coarser = tune(error, mixed, "dimensions", DIMENSIONS)
            mixed = tune_shrinkage(coarser if error(coarser) < (1 - 20 * TOLERANCE) * error(mixed) else mixed)
            if error(mixed) < (1 - 4 * TOLERANCE) * error(best):
                best = mixed

        if 1 < self.n_views <= MAX_VIEWS_TO_WEIGHT:
            for view in self.view_order:
                weights = [
                    (*best.cross_view[:view], weight, *best.cross_view[view + 1 :]) for weight in CROSS_VIEW_WEIGHTS
                ]
                best = tune(error, best, "cross_view", weights)
        best = tune_shrinkage(best)
        if self.n_views == 1 or self.judged != slice(None) or not self.breaks_ties:
            return best

        # Errors on whole views often can't tell one shrinkage from the next, where errors on single entries can.
        tied = [dataclasses.replace(best, shrinkage=value) for value in SHRINKAGES if value <= best.shrinkage][-2:]
        tied = [s for s in tied if error(s) <= (1 + 10 * TOLERANCE) * error(best)]
        return min(tied, key=lambda s: self._combined(self._full_rank_errors(s), entries=0.5))

    def _full_rank_errors(self, s: Smoothing) -> list[Any]:
        """Return each fold's errors with a covariance of full rank."""
        return self._on_each_fold(lambda fold: self._errors(fold, fold.mixture(s), s))

    def _on_each_fold(self, function: Callable[[Any], Any]) -> list[Any]:
        """Apply a function that factorises a covariance to each fold."""
        return concurrently(function, self.folds, work=len(self.folds[0].components.covariance) ** 3)

    def _fold(self, tables: Sequence[np.ndarray], held: np.ndarray) -> Any:
        """Make the `Fold` that holds out the masked rows."""
        return Fold(tables, held, self.n_prototypes)

    def _errors(self, fold: Any, mixture: Mixture, s: Smoothing) -> Any:
        """Evaluate a candidate on one fold."""
        return fold.squared_errors(mixture, s)

    def _combined(self, errors: list[Any], entries: float = 0.1) -> float:
        """Reduce all folds' `_errors` to the number to minimise. `entries` is as in `combined_error`."""
        return combined_error(errors, entries)

    def _full_rank_error(self, s: Smoothing) -> float:
        """Return the number to minimise while the regularisation is tuned."""
        return self._combined(self._full_rank_errors(s))

    def _uncoupled(self, s: Smoothing) -> Smoothing:
        """Make the scored views nearly independent of the others, for data in which no dependence was found."""
        weights = np.array(s.cross_view)
        weights[self.judged] = CROSS_VIEW_WEIGHTS[0]
        return dataclasses.replace(s, cross_view=tuple(weights.tolist()), neighbours=0)

    def _scores(self, errors: list[Any]) -> list[float]:
        """Return each view's held-out R squared."""
        of_model = np.sum(errors, axis=0)[0 if self.n_views > 1 else 2]
        of_mean = np.sum([fold.errors_of_the_mean() for fold in self.folds], axis=0)
        return (1 - of_model / np.where(of_mean > 0, of_mean, np.nan)).tolist()

    def _score(self, errors: list[Any]) -> float:
        """Return the mean held-out R squared of the scored views."""
        scores = np.array(self._scores(errors))[self.judged]
        return np.nan if np.isnan(scores).all() else float(np.nanmean(scores))


def _low_rank(fold: Fold, mixture: Mixture, factors: SharedFactors, s: Smoothing, n_private: int) -> Mixture:
    """Approximate a mixture by one with these shared factors, some private ones, and isotropic noise in each view."""
    components = fold.components
    within = factors.loadings @ factors.within @ factors.loadings.T
    for view, (span, spectrum) in enumerate(zip(components.spans, factors.spectra, strict=True)):
        outside = outside_variance(components, s, view)
        private, noise = private_factors(spectrum, n_private, len(components.axes[view]), outside, s.shrinkage / 2)
        within[span, span] += private @ private.T + noise * np.eye(len(private))
    return dataclasses.replace(mixture, centres=factors.centres @ factors.loadings.T, within=within)


def _smallest_rank(error: Callable[[int], float]) -> int:
    """Find the smallest rank within `TOLERANCE` of the best, going down until the error has clearly risen."""
    errors: dict[int, float] = {}
    for rank in reversed(RANKS):
        errors[rank] = error(rank)
        if errors[rank] > (1 + 16 * TOLERANCE) * min(errors.values()):
            break
    return min(rank for rank, value in errors.items() if value <= (1 + TOLERANCE) * min(errors.values()))


def _kurtosis(table: np.ndarray) -> np.ndarray:
    """Return the fourth moment of each standardised column."""
    return np.mean(np.square(fill(table, 0) ** 2), axis=0)


def _canonical_order(statistics: ArrayLike, grouping: Grouping) -> np.ndarray:
    """Order some columns or views by a statistic of each, so that the order they were given in has no effect."""
    return np.arange(np.size(statistics)) if grouping.legacy else np.argsort(statistics, kind="stable")
