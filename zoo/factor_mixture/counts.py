"""Poisson views as rates attached to prototypes.

Real counts vary far more than a Poisson's, so at face value one view's evidence would pick a single prototype, right or
wrong. Each view therefore keeps only a share of its prototypes' departures, chosen by cross-validation.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mvh._folds import Grouping
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Smoothing
from mvh.zoo.factor_mixture.validation import row_softmax

STRENGTHS = (1.0, 0.7, 0.45, 0.25, 0.1, 0.01)
_NEIGHBOURS = (16, 40)
_HELD_ROWS = 200


def prototype_rates(counts: np.ndarray, start: FactorEstimate) -> tuple[np.ndarray, np.ndarray]:
    """Each column's usual rate, and each prototype's relative departure from it, less what its few rows owe to luck."""
    members, seen = start.members, ~np.isnan(counts)
    assert members is not None
    usual = (np.nansum(counts, axis=0, dtype=float) + 0.5) / np.maximum(seen.sum(axis=0), 1)
    counts = np.where(seen, counts, usual)
    # One extreme count is no pattern: the largest few are cut down to the next.
    rank = len(counts) - 1 - min(max(len(counts) // 200, 2), len(counts) - 1)
    counts = np.minimum(counts, np.partition(counts, rank, axis=0)[rank])
    centre = np.sum(counts * seen, axis=0) / np.maximum(seen.sum(axis=0), 1)
    shifts = members @ ((counts - centre) * seen) / (members @ seen.astype(float) + 0.01)
    luck = start.weights @ (members**2).sum(axis=1) * counts.var(axis=0)
    kept = np.clip(1 - luck / np.maximum(start.weights @ shifts**2, 1e-12), 0.02, 0.98)
    return usual, kept * shifts / np.maximum(usual, centre)


def count_evidence(counts: np.ndarray, usual: np.ndarray, departures: np.ndarray) -> dict[float, np.ndarray]:
    """Strength -> (rows, prototypes): the log-likelihood, plus a constant for each row."""
    fields = {b: np.log1p((b * departures).astype(np.float32)) for b in STRENGTHS}
    totals = ~np.isnan(counts) @ (usual * departures).T
    return {b: np.nan_to_num(counts) @ field.T - b * totals for b, field in fields.items()}


def tune_counts(
    tables: Sequence[np.ndarray],
    grouping: Grouping,
    counts: Mapping[int, np.ndarray],
    smoothing: Smoothing,
    fit: Callable[[list[np.ndarray], Smoothing], FactorEstimate],
    judged: slice | list[int] = slice(None),
) -> tuple[Smoothing, float]:
    """The smoothing with its `neighbours` and `strengths` set, and the share of held-out variance then predicted.

    `tables` are all the standardised views, and `counts` the raw values of those at these positions. Only the
    errors in the `judged` views count.
    """
    n, views = len(tables[0]), len(tables)
    grid = [k for k in _NEIGHBOURS if 3 * k <= n] or [max(n // 3, 1)]
    if views == 1 or n < 10:
        return dataclasses.replace(smoothing, neighbours=smoothing.neighbours or grid[0]), np.nan
    found = []
    for neighbours in grid:
        s = dataclasses.replace(smoothing, neighbours=neighbours)
        folds = [_Fold(tables, counts, held, s, fit) for held in grouping.held_out(_HELD_ROWS)]

        def errors(strengths: tuple[float, ...], folds: list[_Fold] = folds) -> np.ndarray:
            return np.sum([fold.errors(strengths) for fold in folds], axis=0)[:, judged]

        strengths = tuple(STRENGTHS[2] if view in counts else 1.0 for view in range(views))
        for view in [*counts] * 2:
            options = [(*strengths[:view], value, *strengths[view + 1 :]) for value in STRENGTHS]
            strengths = min(options, key=lambda option: _unexplained(errors(option)))
        found.append((_unexplained(errors(strengths)), dataclasses.replace(s, strengths=strengths)))
    unexplained, best = min(found, key=lambda pair: pair[0])
    return best, 1 - unexplained


def _unexplained(errors: np.ndarray) -> float:
    return float(np.mean((errors[0] + 1e-12) / (errors[1] + 1e-12)))


class _Fold:
    """Held-out rows, predicted view from views through the prototypes alone."""

    def __init__(
        self,
        tables: Sequence[np.ndarray],
        counts: Mapping[int, np.ndarray],
        held: np.ndarray,
        smoothing: Smoothing,
        fit: Callable[[list[np.ndarray], Smoothing], FactorEstimate],
    ) -> None:
        start = fit([np.nan_to_num(table[~held]) for table in tables], smoothing)
        rows = np.flatnonzero(held)[:: -(-held.sum() // _HELD_ROWS)]
        self.log_weights = np.log(start.weights)
        self.evidence: list[dict[float, np.ndarray]] = []
        self.present: list[np.ndarray] = []
        self.products: list[tuple[float, np.ndarray, np.ndarray]] = []
        for view, table in enumerate(tables):
            if view in counts:
                x, (usual, departures) = counts[view][rows], prototype_rates(counts[view][~held], start)
                scale = np.sqrt(np.mean((np.where(np.isnan(counts[view]), usual, counts[view]) - usual) ** 2, axis=0))
                truth, shifts = (x - usual) / scale, usual * departures / scale
                self.evidence.append(count_evidence(x, usual, departures))
            else:
                truth, shifts = table[rows], start.centres @ start.shared[view].T
                loadings, noise = np.hstack([start.shared[view], start.private[view]]), start.noise[view]
                inner = np.eye(loadings.shape[1]) + loadings.T / noise @ loadings
                field = (shifts - shifts / noise @ loadings @ np.linalg.solve(inner, loadings.T)) / noise
                share = np.mean(~np.isnan(truth), axis=1, keepdims=True)
                self.evidence.append(
                    {1.0: np.nan_to_num(truth) @ field.T - 0.5 * share * np.sum(field * shifts, axis=1)}
                )
            # Squared errors need only these inner products, however many columns there are.
            present, truth = ~np.isnan(truth).all(axis=1), np.nan_to_num(truth)
            self.products.append((np.sum(truth**2), truth @ shifts.T, shifts @ shifts.T))
            self.present.append(present)

    def errors(self, strengths: tuple[float, ...]) -> np.ndarray:
        """(2, views): the squared errors of the prediction, and of the mean."""
        evidence = [table[b] for table, b in zip(self.evidence, strengths, strict=True)]
        logits, errors = self.log_weights + sum(evidence), []
        for own, b, present, (total, cross, gram) in zip(evidence, strengths, self.present, self.products, strict=True):
            weights = b * row_softmax(logits - own) * present[:, None]
            errors.append([total + np.sum(weights * (weights @ gram - 2 * cross)), total])
        return np.transpose(errors)
