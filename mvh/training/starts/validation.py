"""How well a candidate start predicts rows that it did not see."""

from collections.abc import Sequence

import numpy as np

from mvh.training.starts.components import inverse, principal_components
from mvh.training.starts.mixture import Mixture, Smoothing, outside_variance, smoothed_mixture
from mvh.training.starts.prototypes import Prototypes, find_prototypes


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
