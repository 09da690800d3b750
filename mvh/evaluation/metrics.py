"""Measures of a prediction. All take `(rows, columns)` arrays and skip the gaps (NaN) in the truth."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats


class UndefinedMetricError(ValueError):
    """The truth holds nothing that this measure could be taken on."""


def rmse(truth: Any, prediction: Any) -> float:
    """Root mean squared error."""
    truth, prediction = paired(truth, prediction)
    return _mean((truth - prediction) ** 2, truth) ** 0.5


def mae(truth: Any, prediction: Any) -> float:
    """Mean absolute error."""
    truth, prediction = paired(truth, prediction)
    return _mean(np.abs(truth - prediction), truth)


def scaled_rmse(truth: Any, prediction: Any, *, train: Any) -> float:
    """RMSE in units of each column's standard deviation in `train`. Columns that don't vary there are left out."""
    truth, prediction, std = *paired(truth, prediction), spread(_array(_like(train, truth, rows=False)))
    if std.shape != truth.shape[1:]:
        raise ValueError(f"train has {len(std)} columns and the truth has {truth.shape[1]}. They must match.")
    if np.isnan(std).all():
        raise UndefinedMetricError("No column varies in the training rows.")
    return rmse(truth / std, prediction / std)


def interval_coverage(truth: Any, mean: Any, std: Any, *, level: float = 0.9) -> float:
    """The share of true values inside the central normal interval that should hold `level` of them."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level}.")
    truth, mean, std = paired(truth, mean, std)
    return _mean(np.abs(truth - mean) <= stats.norm.ppf(0.5 + level / 2) * std, truth)


def auc(truth: Any, scores: Any) -> float:
    """Area under the ROC curve, averaged over the columns in which both outcomes occur."""
    truth, scores = paired(truth, scores)
    positive = _present(truth)
    n_positive, n_negative = positive.sum(axis=0), (truth == 0).sum(axis=0)
    both = n_positive * n_negative > 0
    if not both.any():
        raise UndefinedMetricError("No column has both a yes and a no.")
    ranks = stats.rankdata(np.where(np.isnan(truth), np.inf, scores), axis=0)
    wins = (ranks * positive).sum(axis=0) - n_positive * (n_positive + 1) / 2
    return float(np.mean(wins[both] / (n_positive * n_negative)[both]))


def average_precision(truth: Any, scores: Any) -> float:
    """Each row's average precision when its tags are ranked by score, averaged over the rows that have a tag.

    A tag is present where the truth is above 0. Tied tags all take the worst of their ranks, as in scikit-learn.
    """
    positive, costs = _ranking(truth, scores)
    rank = stats.rankdata(costs, "max", axis=1)
    hits = stats.rankdata(np.where(positive, costs, np.inf), "max", axis=1)
    return float(np.mean(np.mean(hits / rank, axis=1, where=positive)))


def precision_recall_curve(truth: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return precision and recall of each row's top j tags, for j = 1, 2, ..., averaged over rows that have a tag.

    Ties count as if broken at random, so the order of the columns doesn't matter.
    """
    positive, costs = _ranking(truth, scores)
    chosen = np.arange(1, costs.shape[1] + 1)
    hits = np.empty(costs.shape)
    for i, row in enumerate(costs):
        _, group, sizes = np.unique(row, return_inverse=True, return_counts=True)
        hits[i] = np.repeat(np.bincount(group, positive[i]) / sizes, sizes).cumsum()
    n_known = np.isfinite(costs).sum(axis=1, keepdims=True)
    return (hits / np.minimum(chosen, n_known)).mean(axis=0), (hits / hits[:, -1:]).mean(axis=0)


def precision_recall_area(truth: Any, scores: Any) -> float:
    """The area under `precision_recall_curve`: each precision times the recall gained at that j."""
    return area(*precision_recall_curve(truth, scores))


def area(precision: np.ndarray, recall: np.ndarray) -> float:
    """The area under a curve of steps."""
    return float(precision @ np.diff(recall, prepend=0))


def spread(values: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or NaN where it doesn't vary."""
    table = pd.DataFrame(values)
    return table.std(ddof=0).where(table.max() > table.min()).to_numpy()


def paired(truth: Any, *others: Any) -> tuple[np.ndarray, ...]:
    """Return float matrices of one shape. DataFrames are matched to the truth's ids and column names."""
    known, *arrays = _array(truth), *(_array(_like(other, truth)) for other in others)
    if np.isinf(known).any():
        raise ValueError("The truth holds an infinity. Use NaN for a gap.")
    for array in arrays:
        if array.shape != known.shape:
            raise ValueError(f"The truth has shape {known.shape} and the prediction {array.shape}. They must match.")
        if (bad := np.argwhere(~np.isfinite(array) & ~np.isnan(known))).size:
            raise ValueError(f"The prediction is missing or infinite in row {bad[0, 0]}, column {bad[0, 1]}.")
    return known, *arrays


def _like(table: Any, truth: Any, *, rows: bool = True) -> Any:
    if not (isinstance(table, pd.DataFrame | pd.Series) and isinstance(truth, pd.DataFrame | pd.Series)):
        return table
    for axis in range(0 if rows else 1, min(table.ndim, truth.ndim)):
        wanted, held = truth.axes[axis], table.axes[axis]
        if not wanted.equals(held):
            if len(absent := wanted.difference(held, sort=False)):
                raise ValueError(f"Only the truth has the {('row', 'column')[axis]} {absent[0]!r}. Tables must match.")
            table = table.reindex(wanted, axis=axis)
    return table


def _array(table: Any) -> np.ndarray:
    if isinstance(table, pd.DataFrame | pd.Series):
        table = table.astype(float)
    array = np.atleast_1d(np.asarray(table.toarray() if sparse.issparse(table) else table, dtype=float))
    return array.reshape(len(array), np.prod(array.shape[1:], dtype=int))


def _mean(values: np.ndarray, truth: np.ndarray) -> float:
    if np.isnan(truth).all():
        raise UndefinedMetricError("There is no true value to compare with.")
    return float(values[~np.isnan(truth)].mean())


def _present(truth: np.ndarray) -> np.ndarray:
    if (truth < 0).any():
        raise UndefinedMetricError("The truth must be 0 for no and above 0 for yes, but it has negative values.")
    return truth > 0


def _ranking(truth: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return, for the rows that have a tag, which tags are present and a key that sorts unknown tags last."""
    truth, scores = paired(truth, scores)
    positive = _present(truth)
    tagged = positive.any(axis=1)
    if not tagged.any():
        raise UndefinedMetricError("No row has a tag.")
    return positive[tagged], np.where(np.isnan(truth), np.inf, -scores)[tagged]
