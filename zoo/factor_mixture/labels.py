"""Model selection and calibration of the factor mixture when one view is the target.

`TargetSearch` and `ClassSearch` cross-validate the smoothing and the sizes by how well the target is predicted.

For a class label, `calibrate_label` then calibrates the probabilities, since a mixture in many dimensions is far too
confident about its component. It applies a temperature and label noise to the *parameters* rather than to the
predictions, so that `predict_proba`, `sample` and the likelihood still describe one distribution.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from mvh.extend import Grouping
from mvh.zoo._linalg import inverse, matrix_power
from mvh.zoo.factor_mixture.counts import component_rates, count_log_likelihoods, strength_candidates
from mvh.zoo.factor_mixture.estimate import (
    FactorEstimate,
    Mixture,
    MixtureComponents,
    Smoothing,
    class_mixture_components,
    smoothed_mixture,
    upper_cholesky,
)
from mvh.zoo.factor_mixture.validation import Fold, Search, combined_error, row_softmax

_LABEL_NOISES = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.3])
_TEMPERATURES = 2 ** np.r_[-1.5:4:0.25, 4:11]
_HELD_OUT_ROWS = 600
_ENOUGH_LABELS = 200
"""With this many observed labels, the imputed ones are not used for validation."""
_ALL_VIEWS_WEIGHT = 0.2
"""The weight of the error on all the views, beside the error on the target."""
_NEGLIGIBLE_LOSS = 0.02
"""Added to a cross-entropy, so that relative differences between losses near zero don't count."""
_LOSS_EXPONENT = 0.2
"""A classification loss is raised to this power, which makes the search's relative tolerances five times wider."""

_Fit = Callable[[list[np.ndarray], np.ndarray], FactorEstimate]


# Scoring class probabilities on held-out rows.


class HeldOutLabels(NamedTuple):
    """The labels of some held-out rows, and what a mixture needs to predict them."""

    log_likelihoods: np.ndarray
    """(rows, mixture components), up to a constant for each row."""
    weights: np.ndarray
    """(mixture components,)."""
    class_probabilities: np.ndarray
    """(mixture components, classes)."""
    labels: np.ndarray
    """(rows, classes): one-hot where the label was observed, and probabilities where it was imputed."""

    def predicted(self) -> np.ndarray:
        """(rows, classes): each row's predicted class probabilities."""
        responsibilities = row_softmax(self.log_likelihoods + np.log(self.weights, dtype=np.float32))
        return responsibilities @ self.class_probabilities.astype(np.float32)


def with_label_noise(probabilities: np.ndarray, frequencies: np.ndarray, label_noise: float) -> np.ndarray:
    """Mix the overall class `frequencies` into some class probabilities, with the weight `label_noise`.

    A tenth of the noise is uniform, so that no class is left impossible.
    """
    return (1 - label_noise) * probabilities + label_noise * (0.9 * frequencies + 0.1 / len(frequencies))


def _rows_to_score(labels: np.ndarray, held: np.ndarray) -> np.ndarray:
    """A mask of the `held` rows to validate on: those with observed labels if there are many, and otherwise all."""
    observed = labels.max(axis=1) == 1
    return held & observed if observed.sum() >= _ENOUGH_LABELS and observed[held].mean() > 1 / 8 else held


def _cross_entropy(folds: Sequence[HeldOutLabels], log_temperature: float) -> tuple[float, float]:
    """The mean cross-entropy at the best label noise, and that label noise.

    Weak priors on the noise and the temperature keep a few easy rows from driving either to an extreme.
    """
    labels = np.vstack([fold.labels for fold in folds])
    predicted = np.vstack([fold.predicted() for fold in folds])
    losses = [
        -np.sum(labels * np.log(with_label_noise(predicted, labels.mean(axis=0), noise))) - 0.3 * np.log(noise)
        for noise in _LABEL_NOISES
    ]
    return float(min(losses) + 0.1 * log_temperature**2) / len(labels), float(_LABEL_NOISES[np.argmin(losses)])


def _r_squared(folds: Sequence[HeldOutLabels]) -> float:
    """The R squared of the one-hot labels, which is what a model's `score` reports; NaN if they don't vary."""
    ours = sum(np.sum((fold.labels - fold.predicted()) ** 2) for fold in folds)
    of_mean = sum(np.sum((fold.labels - fold.weights @ fold.class_probabilities) ** 2) for fold in folds)
    return float(1 - ours / of_mean) if of_mean > 1e-6 else np.nan


def _at_best_temperature(folds: Sequence[HeldOutLabels]) -> tuple[float, list[HeldOutLabels]]:
    """The least cross-entropy at any temperature, and the folds with their log-likelihoods divided by that one."""

    def at(log_temperature: float) -> list[HeldOutLabels]:
        factor = np.float32(np.exp(-log_temperature))
        return [fold._replace(log_likelihoods=fold.log_likelihoods * factor) for fold in folds]

    best = optimize.minimize_scalar(
        lambda t: _cross_entropy(at(t), t)[0], bounds=(-1, 6), method="bounded", options={"xatol": 0.05}
    )
    return float(best.fun) + _NEGLIGIBLE_LOSS, at(best.x)


# Choosing the smoothing and the sizes.


class TargetSearch(Search):
    """The search when the target is some of the tables: those at the positions `judged`."""

    def __init__(
        self, tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int, judged: list[int]
    ) -> None:
        self.judged = judged
        super().__init__(tables, grouping, max_prototypes)

    def _combined(self, errors: list[Any], entries: float = 0.1) -> float:
        target_error = np.sqrt(np.mean(errors, axis=0)[0, self.judged]).mean()
        return float(target_error + _ALL_VIEWS_WEIGHT * combined_error(errors, entries))


class ClassFold(Fold):
    """A fold whose rows have `labels`, (rows, classes): each row's class probabilities."""

    def __init__(self, tables: Sequence[np.ndarray], held: np.ndarray, max_prototypes: int, labels: np.ndarray) -> None:
        super().__init__(tables, held, max_prototypes)
        scored = _rows_to_score(labels, held)
        self.train_labels = labels[~held]
        self.test_labels = labels[scored]
        self.test_scores = self.scores[scored[held]]
        self._by_neighbourhood: dict[tuple[int, int], MixtureComponents] = {}

    def mixture(self, smoothing: Smoothing) -> Mixture:
        """The mixture of the training rows, with each component in one class."""
        key = smoothing.neighbours, smoothing.dimensions
        if key not in self._by_neighbourhood:
            count = max(self.n_prototypes if smoothing.neighbours else 0, self.train_labels.shape[1])
            self._by_neighbourhood[key] = class_mixture_components(self.components, self.train_labels, count, *key)
        return smoothed_mixture(self.components, smoothing, self._by_neighbourhood[key])

    def held_out_labels(self, mixture: Mixture) -> HeldOutLabels:
        """The held-out rows' labels, and their log-likelihoods under each component of the mixture."""
        assert mixture.class_probabilities is not None
        fields = linalg.cho_solve(linalg.cho_factor(mixture.within), mixture.centres.T)
        log_likelihoods = self.test_scores @ fields - 0.5 * np.sum(fields.T * mixture.centres, axis=1)
        return HeldOutLabels(
            log_likelihoods.astype(np.float32), mixture.weights, mixture.class_probabilities, self.test_labels
        )


class ClassSearch(Search):
    """The search when the target is a class label, which is not among the tables.

    `labels` is (rows, classes), each row's class probabilities. Each candidate is scored at its best temperature.
    """

    held_out = _HELD_OUT_ROWS

    def __init__(
        self, tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int, labels: np.ndarray
    ) -> None:
        self.labels = labels
        super().__init__(tables, grouping, max_prototypes)
        self.breaks_ties = False

    def _fold(self, tables: Sequence[np.ndarray], held: np.ndarray) -> ClassFold:
        return ClassFold(tables, held, self.n_prototypes, self.labels)

    def _errors(self, fold: ClassFold, mixture: Mixture, s: Smoothing) -> tuple[HeldOutLabels, np.ndarray]:
        return fold.held_out_labels(mixture), fold.squared_errors(mixture, s)

    def _combined(self, errors: list[Any], entries: float = 0.1) -> float:
        held_out_labels, view_errors = zip(*errors, strict=True)
        return (_at_best_temperature(held_out_labels)[0] * combined_error(view_errors, entries)) ** _LOSS_EXPONENT

    def _full_rank_error(self, s: Smoothing) -> float:
        # Only the few rows near a class boundary decide the loss, so it is noisy. Each departure from the simplest
        # model is therefore charged some nats.
        penalty = 3 * bool(s.neighbours) + (s.dimensions != Smoothing.dimensions) + sum(x < 1 for x in s.cross_view)
        loss = _at_best_temperature(self._on_each_fold(lambda fold: fold.held_out_labels(fold.mixture(s))))[0]
        n_scored = sum(len(fold.test_labels) for fold in self.folds)
        n_observed = np.sum(self.labels == 1)  # Imputed labels don't count.
        return float(loss + penalty / min(n_scored, n_observed)) ** _LOSS_EXPONENT

    def _uncoupled(self, s: Smoothing) -> Smoothing:
        return s  # If the views say nothing about the label, a high temperature will uncouple them from it.

    def _scores(self, errors: list[Any]) -> list[float]:
        return []

    def _score(self, errors: list[Any]) -> float:
        return _r_squared(_at_best_temperature([held_out_labels for held_out_labels, _ in errors])[1])


# Calibrating the class probabilities.


def tempered(estimate: FactorEstimate, views: Sequence[int], temperature: float) -> FactorEstimate:
    """Divide the log-likelihood ratios between mixture components by about `temperature`.

    Along each direction that separates the components, their centres move towards the overall mean, and the variance
    within them grows by as much as the variance between them falls. So the covariance of the views is unchanged.

    Args:
        estimate: a fitted mixture.
        views: the positions of the views whose likelihood is tempered.
        temperature: above 1, the posterior of the mixture indicator becomes less confident.
    """
    identity = np.eye(estimate.centres.shape[1])
    information = sum((_information_map(estimate, view) @ estimate.shared[view] for view in views), 0 * identity)
    # The square of `whitening` is the precision with which these views see a component's centre.
    whitening = matrix_power(identity - inverse(identity + information), 0.5, floor=0)
    between = estimate.centres.T * estimate.weights @ estimate.centres
    # `ratios` are the variances between components, relative to those within, along the separating directions.
    ratios, directions = np.linalg.eigh(whitening @ between @ whitening)
    separating = ratios > 1e-6
    ratios = ratios[separating]
    to_directions = whitening @ directions[:, separating]
    from_directions = between @ to_directions / ratios
    kept = 2 * (ratios + 1) / (temperature + np.sqrt(temperature**2 + 4 * ratios * (ratios + 1)))
    centres = estimate.centres + estimate.centres @ to_directions * (kept - 1) @ from_directions.T
    within = matrix_power(identity + from_directions * (temperature * kept - 1) @ from_directions.T, 1.0, floor=0.05)
    # Change the basis of the factors so that their covariance within a component is the identity again.
    upper = upper_cholesky(within)
    shared = [a @ upper for a in estimate.shared]
    return dataclasses.replace(estimate, shared=shared, centres=np.linalg.solve(upper, centres.T).T)


def calibrate_label(
    tables: Sequence[np.ndarray],
    grouping: Grouping,
    counts: Mapping[int, np.ndarray],
    labels: np.ndarray,
    smoothing: Smoothing,
    fit: _Fit,
) -> tuple[Smoothing, float]:
    """Choose the temperature, the label noise and the strengths of count views by held-out cross-entropy.

    Args:
        tables: all the standardised views but the label, each (rows, columns), with NaN for a missing value.
        grouping: which rows must be held out together.
        counts: position in `tables` -> the raw values, for the count views.
        labels: (rows, classes), each row's class probabilities.
        smoothing: the other settings, which are kept.
        fit: fits some rows of the tables, centred, with the labels of those rows.

    Returns:
        The smoothing with those three set, and the held-out R squared of the labels; NaN with under 5 rows.
    """
    if len(labels) < 5:
        return dataclasses.replace(smoothing, label_noise=_LABEL_NOISES[-2]), np.nan
    folds = [_CalibrationFold(tables, counts, labels, held, fit) for held in grouping.held_out(_HELD_OUT_ROWS)]

    def loss_and_noise(s: Smoothing) -> tuple[float, float]:
        return _cross_entropy([fold.held_out_labels(s) for fold in folds], np.log(s.temperature))

    best = dataclasses.replace(smoothing, strengths=tuple(0.25 if v in counts else 1.0 for v in range(len(tables))))
    for _ in range(2 if counts else 1):
        if len(counts) < len(tables):
            best = min((dataclasses.replace(best, temperature=t) for t in _TEMPERATURES), key=loss_and_noise)
        for view in counts:
            candidates = [dataclasses.replace(best, strengths=x) for x in strength_candidates(best.strengths, view)]
            best = min(candidates, key=loss_and_noise)
    score = _r_squared([fold.held_out_labels(best) for fold in folds])
    return dataclasses.replace(best, label_noise=loss_and_noise(best)[1]), score


class _CalibrationFold:
    """Some held-out rows, and an estimate from the other rows. Views that aren't counts are taken as Gaussian."""

    def __init__(
        self,
        tables: Sequence[np.ndarray],
        counts: Mapping[int, np.ndarray],
        labels: np.ndarray,
        held: np.ndarray,
        fit: _Fit,
    ) -> None:
        train = [np.nan_to_num(table[~held]) for table in tables]
        means = [table.mean(axis=0) for table in train]
        self.estimate = fit([table - mean for table, mean in zip(train, means, strict=True)], labels[~held])
        rows = np.flatnonzero(_rows_to_score(labels, held))
        stride = -(-len(rows) // (2 * _HELD_OUT_ROWS))
        rows = rows[::stride]
        self.labels = labels[rows]
        self.gaussian_views = [view for view in range(len(tables)) if view not in counts]
        self.values = {view: np.nan_to_num(tables[view][rows] - means[view]) for view in self.gaussian_views}
        present = np.transpose([~np.isnan(table[rows]).all(axis=1) for table in tables])
        # Rows that have the same views share one posterior covariance.
        self.rows_by_views = [
            (np.flatnonzero((present == mask).all(axis=1)), [view for view in self.gaussian_views if mask[view]])
            for mask in np.unique(present, axis=0)
        ]
        self.count_terms = {
            view: count_log_likelihoods(x[rows], *component_rates(x[~held], self.estimate))
            for view, x in counts.items()
        }

    def held_out_labels(self, s: Smoothing) -> HeldOutLabels:
        """The labels, and the rows' log-likelihoods at the temperature and the strengths of this smoothing."""
        estimate = tempered(self.estimate, self.gaussian_views, s.temperature)
        assert estimate.class_probabilities is not None
        centres = estimate.centres
        maps = {view: _information_map(estimate, view) for view in self.gaussian_views}
        total = np.zeros((len(self.labels), len(centres)))
        for rows, views in self.rows_by_views:
            if views:
                precision = np.eye(centres.shape[1]) + sum(maps[view] @ estimate.shared[view] for view in views)
                fields = centres @ inverse(precision)
                total[rows] = sum(self.values[view][rows] @ maps[view].T for view in views) @ fields.T
                total[rows] += 0.5 * np.sum((fields - centres) * centres, axis=1)
        total += sum(by_strength[s.strengths[view]] for view, by_strength in self.count_terms.items())
        total -= total.max(axis=1, keepdims=True)
        return HeldOutLabels(total.astype(np.float32), estimate.weights, estimate.class_probabilities, self.labels)


def _information_map(estimate: FactorEstimate, view: int) -> np.ndarray:
    """(shared factors, columns): `A' (BB' + diag(noise))^-1`, for one view.

    It takes the view's values to their information vector on the shared factors, with the private ones integrated out.
    """
    private = estimate.private[view]
    a = estimate.shared[view].T / estimate.noise[view]
    b = private.T / estimate.noise[view]
    return a - a @ private @ np.linalg.solve(np.eye(len(b)) + b @ private, b)
