"""Make a start's probabilities of classes as sure as held-out rows can bear, and no surer.

A mixture in many dimensions is far too sure of its prototypes. Its parameters are changed to mend that, rather than
its answers, so that `predict_proba`, `sample` and the likelihood stay those of one distribution.

Cross-validation of the start when one view matters most.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from mvh._arrays import group_by_mask
from mvh._folds import Grouping
from mvh.zoo.factor_mixture.components import inverse, matrix_power
from mvh.zoo.factor_mixture.counts import STRENGTHS, count_evidence, prototype_rates
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Mixture, Smoothing, class_prototypes, smoothed_mixture
from mvh.zoo.factor_mixture.validation import Fold, Search, combined_error, row_softmax

_DOUBTS = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.3])
_TEMPERATURES = 2 ** np.r_[-1.5:4:0.25, 4:11]
_HELD_ROWS, _ENOUGH_LABELS = 600, 200


class Evidence(NamedTuple):
    """What some held-out rows say for each prototype."""

    logits: np.ndarray
    """(rows, prototypes): the log-likelihood, plus a constant for each row."""
    weights: np.ndarray
    chances: np.ndarray
    labels: np.ndarray

    def predicted(self) -> np.ndarray:
        """Each row's chances of the classes."""
        return row_softmax(self.logits + np.log(self.weights, dtype=np.float32)) @ self.chances.astype(np.float32)


def judges(labels: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Which `held` rows to judge a start on: those with real labels if these are many, and otherwise all."""
    real = labels.max(axis=1) == 1
    return held & real if real.sum() >= _ENOUGH_LABELS and real[held].mean() > 1 / 8 else held


def doubted(chances: np.ndarray, usual: np.ndarray, doubt: float) -> np.ndarray:
    """Mix the `usual` shares of the classes into some chances of them. No class is left impossible."""
    return (1 - doubt) * chances + doubt * (0.9 * usual + 0.1 / len(usual))


def label_loss(folds: Sequence[Evidence], log_temperature: float) -> tuple[float, float]:
    """The mean cross-entropy at the best doubt, and that doubt. Weak priors keep a few easy rows from settling both."""
    labels, predicted = np.vstack([f.labels for f in folds]), np.vstack([f.predicted() for f in folds])
    losses = [-np.sum(labels * np.log(doubted(predicted, labels.mean(axis=0), d))) - 0.3 * np.log(d) for d in _DOUBTS]
    return float(min(losses) + 0.1 * log_temperature**2) / len(labels), float(_DOUBTS[np.argmin(losses)])


def label_skill(folds: Sequence[Evidence]) -> float:
    """`score` on the held-out rows."""
    ours = sum(np.sum((fold.labels - fold.predicted()) ** 2) for fold in folds)
    of_mean = sum(np.sum((fold.labels - fold.weights @ fold.chances) ** 2) for fold in folds)
    return float(1 - ours / of_mean) if of_mean > 1e-6 else np.nan


def tempered(start: FactorEstimate, views: Sequence[int], temperature: float) -> FactorEstimate:
    """Divide these views' evidence for the prototypes by about `temperature`, and keep their covariance.

    Along each direction that tells the centres apart, they move in and the spread about them grows to match.
    """
    information = sum((_reader(start, view) @ start.shared[view] for view in views), 0 * _eye(start))
    root = matrix_power(_eye(start) - inverse(_eye(start) + information), 0.5, floor=0)
    between = start.centres.T * start.weights @ start.centres
    b, turn = np.linalg.eigh(root @ between @ root)
    b, read = b[b > 1e-6], root @ turn[:, b > 1e-6]
    write = between @ read / b
    kept = 2 * (b + 1) / (temperature + np.sqrt(temperature**2 + 4 * b * (b + 1)))
    centres = start.centres + start.centres @ read * (kept - 1) @ write.T
    within = matrix_power(_eye(start) + write * (temperature * kept - 1) @ write.T, 1.0, floor=0.05)
    upper = linalg.cholesky(within[::-1, ::-1], lower=True)[::-1, ::-1]
    shared = [a @ upper for a in start.shared]
    return dataclasses.replace(start, shared=shared, centres=np.linalg.solve(upper, centres.T).T)


def tune_confidence(
    tables: Sequence[np.ndarray],
    grouping: Grouping,
    counts: Mapping[int, np.ndarray],
    labels: np.ndarray,
    smoothing: Smoothing,
    fit: Callable[[list[np.ndarray], np.ndarray], FactorEstimate],
) -> tuple[Smoothing, float]:
    """The smoothing with its `temperature`, `doubt` and `strengths` set, and the held-out score that it then has.

    `tables` are all the standardised views, and `counts` the raw values of those at these positions.
    """
    n = len(labels)
    if n < 5:
        return dataclasses.replace(smoothing, doubt=_DOUBTS[-2]), np.nan
    folds = [_Fold(tables, counts, labels, held, fit) for held in grouping.held_out(_HELD_ROWS)]

    def loss(s: Smoothing) -> tuple[float, float]:
        return label_loss([fold.evidence(s) for fold in folds], np.log(s.temperature))

    best = dataclasses.replace(smoothing, strengths=tuple(0.25 if v in counts else 1.0 for v in range(len(tables))))
    for _ in range(2 if counts else 1):
        if len(counts) < len(tables):
            best = min((dataclasses.replace(best, temperature=t) for t in _TEMPERATURES), key=loss)
        for view in counts:
            options = [(*best.strengths[:view], value, *best.strengths[view + 1 :]) for value in STRENGTHS]
            best = min((dataclasses.replace(best, strengths=option) for option in options), key=loss)
    return dataclasses.replace(best, doubt=loss(best)[1]), label_skill([fold.evidence(best) for fold in folds])


class _Fold:
    """Held-out rows, and a start from the others."""

    def __init__(
        self,
        tables: Sequence[np.ndarray],
        counts: Mapping[int, np.ndarray],
        labels: np.ndarray,
        held: np.ndarray,
        fit: Callable[[list[np.ndarray], np.ndarray], FactorEstimate],
    ) -> None:
        means = [np.nan_to_num(table[~held]).mean(axis=0) for table in tables]
        self.start = fit([np.nan_to_num(t[~held]) - mean for t, mean in zip(tables, means, strict=True)], labels[~held])
        rows = np.flatnonzero(judges(labels, held))
        rows = rows[:: -(-len(rows) // (2 * _HELD_ROWS))]
        self.labels, self.views = labels[rows], [view for view in range(len(tables)) if view not in counts]
        self.rows = {view: np.nan_to_num(tables[view][rows] - means[view]) for view in self.views}
        self.present = np.transpose([~np.isnan(table[rows]).all(axis=1) for table in tables])
        self.counted = {v: count_evidence(x[rows], *prototype_rates(x[~held], self.start)) for v, x in counts.items()}

    def evidence(self, s: Smoothing) -> Evidence:
        start = tempered(self.start, self.views, s.temperature)
        assert start.chances is not None
        logits, readers = np.zeros((len(self.labels), len(start.weights))), {v: _reader(start, v) for v in self.views}
        for rows in group_by_mask(self.present):
            if views := [view for view in self.views if self.present[rows[0], view]]:
                fields = start.centres @ inverse(_eye(start) + sum(readers[v] @ start.shared[v] for v in views))
                logits[rows] = sum(self.rows[view][rows] @ readers[view].T for view in views) @ fields.T
                logits[rows] += 0.5 * np.sum((fields - start.centres) * start.centres, axis=1)
        logits += sum(found[s.strengths[view]] for view, found in self.counted.items())
        logits -= logits.max(axis=1, keepdims=True)
        return Evidence(logits.astype(np.float32), start.weights, start.chances, self.labels)


def _eye(start: FactorEstimate) -> np.ndarray:
    return np.eye(start.centres.shape[1])


def _reader(start: FactorEstimate, view: int) -> np.ndarray:
    """What takes a view to its field on the shared factors, with its private ones summed out."""
    a, b = start.shared[view].T / start.noise[view], start.private[view].T / start.noise[view]
    return a - a @ start.private[view] @ np.linalg.solve(np.eye(len(b)) + b @ start.private[view], b)


_OTHERS = 0.2
"""The weight of the usual error, of every view, beside the target's."""
_NEGLIGIBLE_LOSS = 0.02
_POWER = 0.2
"""Of a loss, which widens the search's tolerances fivefold."""


class TargetSearch(Search):
    """The target is some of the tables, at the positions `judged`."""

    def __init__(
        self, tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int, judged: list[int]
    ) -> None:
        self.judged = judged
        super().__init__(tables, grouping, max_prototypes)

    def _combined(self, errors: list[Any], entries: float = 0.1) -> float:
        own = np.sqrt(np.mean(errors, axis=0)[0, self.judged]).mean()
        return float(own + _OTHERS * combined_error(errors, entries))


class ClassFold(Fold):
    """A split of rows that have `labels`: each one's chances of the classes."""

    def __init__(self, tables: Sequence[np.ndarray], held: np.ndarray, max_prototypes: int, labels: np.ndarray) -> None:
        super().__init__(tables, held, max_prototypes)
        judged = judges(labels, held)
        self.seen, self.unseen, self.judged = labels[~held], labels[judged], self.scores[judged[held]]

    def mixture(self, smoothing: Smoothing) -> Mixture:
        near, classes = (smoothing.neighbours, smoothing.dimensions), self.seen.shape[1]
        if near not in self._prototypes:
            count = max(self.n_prototypes if smoothing.neighbours else 0, classes)
            self._prototypes[near] = class_prototypes(self.components, self.seen, count, *near)
        return smoothed_mixture(self.components, smoothing, self._prototypes[near])

    def evidence(self, mixture: Mixture) -> Evidence:
        """What the held-out rows say for each prototype."""
        assert mixture.chances is not None
        fields = linalg.cho_solve(linalg.cho_factor(mixture.within), mixture.centres.T)
        logits = self.judged @ fields - 0.5 * np.sum(fields.T * mixture.centres, axis=1)
        return Evidence(logits.astype(np.float32), mixture.weights, mixture.chances, self.unseen)


class ClassSearch(Search):
    """The target is a class label, and none of the tables. Each candidate is judged at its best temperature."""

    held_out = 600

    def __init__(
        self, tables: Sequence[np.ndarray], grouping: Grouping, max_prototypes: int, labels: np.ndarray
    ) -> None:
        self.labels = labels
        super().__init__(tables, grouping, max_prototypes)
        self.breaks_ties = False

    def _fold(self, tables: Sequence[np.ndarray], held: np.ndarray) -> ClassFold:
        return ClassFold(tables, held, self.n_prototypes, self.labels)

    def _errors(self, fold: ClassFold, mixture: Mixture, s: Smoothing) -> tuple[Evidence, np.ndarray]:
        return fold.evidence(mixture), fold.squared_errors(mixture, s)

    def _combined(self, errors: list[Any], entries: float = 0.1) -> float:
        evidence, of_views = zip(*errors, strict=True)
        return (_tempered(evidence)[0] * combined_error(of_views, entries)) ** _POWER

    def _full_rank_error(self, s: Smoothing) -> float:
        # Few rows are ever in doubt, so the loss is noisy. Each departure from the plainest start must earn some nats.
        nats = 3 * bool(s.neighbours) + (s.dimensions != Smoothing.dimensions) + sum(trust < 1 for trust in s.trust)
        loss = _tempered([fold.evidence(fold.mixture(s)) for fold in self.folds])[0]
        rows = min(
            sum(len(fold.unseen) for fold in self.folds), np.sum(self.labels == 1)
        )  # Guessed labels don't count.
        return float(loss + nats / rows) ** _POWER

    def _uncoupled(self, s: Smoothing) -> Smoothing:
        return s  # The temperature will see to it.

    def _scores(self, errors: list[Any]) -> list[float]:
        return []

    def _score(self, errors: list[Any]) -> float:
        return label_skill(_tempered([evidence for evidence, _ in errors])[1])


def _tempered(folds: Sequence[Evidence]) -> tuple[float, list[Evidence]]:
    """The least loss at any temperature, and the evidence at that one."""

    def at(t: float) -> list[Evidence]:
        return [fold._replace(logits=fold.logits * np.float32(np.exp(-t))) for fold in folds]

    found = optimize.minimize_scalar(
        lambda t: label_loss(at(t), t)[0], bounds=(-1, 6), method="bounded", options={"xatol": 0.05}
    )
    return float(found.fun) + _NEGLIGIBLE_LOSS, at(found.x)
