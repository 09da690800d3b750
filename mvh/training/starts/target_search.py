"""Cross-validation of the start when one view matters most."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg, optimize

from mvh._folds import Grouping
from mvh.training.starts.confidence import Evidence, judges, label_loss, label_skill
from mvh.training.starts.mixture import Mixture, Smoothing, smoothed_mixture
from mvh.training.starts.prototypes import class_prototypes
from mvh.training.starts.selection import Search
from mvh.training.starts.validation import Fold, combined_error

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
