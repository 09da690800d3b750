"""Metrics of a prediction.

All of them take (rows, columns) arrays, sparse matrices or DataFrames, and skip the missing values (NaN) of the truth.
DataFrames are matched to the truth by their row ids and column names.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats


class UndefinedMetricError(ValueError):
    """The metric is not defined for these true values."""


def rmse(truth: Any, prediction: Any) -> float:
    """Root mean squared error."""
    truth, prediction = paired(truth, prediction)
    return _observed_mean((truth - prediction) ** 2, truth) ** 0.5


def mae(truth: Any, prediction: Any) -> float:
    """Mean absolute error."""
    truth, prediction = paired(truth, prediction)
    return _observed_mean(np.abs(truth - prediction), truth)


def scaled_rmse(truth: Any, prediction: Any, *, train: Any) -> float:
    """Root mean squared error, in units of each column's standard deviation in the training rows.

    Args:
        truth: (rows, columns), with NaN for a missing value.
        prediction: (rows, columns).
        train: (training rows, columns). Columns that don't vary in it are left out.

    Returns:
        The error. Predicting the training mean gives about 1.

    Examples:
        >>> scaled_rmse([[1.0, 10.0]], [[2.0, 20.0]], train=[[0.0, 0.0], [4.0, 40.0]])
        0.5
    """
    std = column_std(_array(_aligned(train, truth, rows=False)))
    truth, prediction = paired(truth, prediction)
    if std.shape != truth.shape[1:]:
        raise ValueError(f"train has {len(std)} columns and the truth has {truth.shape[1]}. They must match.")
    if np.isnan(std).all():
        raise UndefinedMetricError("No column varies in the training rows.")
    return rmse(truth / std, prediction / std)


def interval_coverage(truth: Any, mean: Any, std: Any, *, level: float = 0.9) -> float:
    """The fraction of true values that lie inside their central Gaussian prediction intervals.

    Args:
        truth: (rows, columns), with NaN for a missing value.
        mean: (rows, columns), the predicted means.
        std: (rows, columns), the predicted standard deviations.
        level: the nominal coverage of the intervals.

    Returns:
        The observed coverage. It is close to `level` if the predictions are calibrated.

    Examples:
        >>> interval_coverage([0.5, -1.0, 1.5, 3.0], mean=[0, 0, 0, 0], std=[1, 1, 1, 1])
        0.75
    """
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level}.")
    truth, mean, std = paired(truth, mean, std)
    return _observed_mean(np.abs(truth - mean) <= stats.norm.ppf(0.5 + level / 2) * std, truth)


def auc(truth: Any, scores: Any) -> float:
    """Area under the ROC curve, averaged over the columns in which both outcomes occur."""
    truth, scores = paired(truth, scores)
    positive = _positives(truth)
    n_positive = positive.sum(axis=0)
    n_negative = (truth == 0).sum(axis=0)
    both = n_positive * n_negative > 0
    if not both.any():
        raise UndefinedMetricError("No column has both a yes and a no.")
    ranks = stats.rankdata(np.where(np.isnan(truth), np.inf, scores), axis=0)
    wins = (ranks * positive).sum(axis=0) - n_positive * (n_positive + 1) / 2
    return float(np.mean(wins[both] / (n_positive * n_negative)[both]))


def average_precision(truth: Any, scores: Any) -> float:
    """Each row's average precision when its tags are ranked by score, averaged over the rows that have a tag.

    Tied tags all take the worst of their ranks, as in scikit-learn's `label_ranking_average_precision_score`.

    Args:
        truth: (rows, tags). A tag is present where this is above 0, and unknown where it is NaN.
        scores: (rows, tags), higher for a more likely tag.

    Returns:
        The mean average precision. It is 1 if the true tags of every row are ranked first.

    Examples:
        >>> average_precision([[1, 0, 0], [0, 1, 0]], [[0.9, 0.2, 0.1], [0.9, 0.2, 0.1]])
        0.75
    """
    positive, keys = _ranking(truth, scores)
    rank = stats.rankdata(keys, "max", axis=1)
    hits = stats.rankdata(np.where(positive, keys, np.inf), "max", axis=1)
    return float(np.mean(np.mean(hits / rank, axis=1, where=positive)))


def precision_recall_curve(truth: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """The precision and recall of each row's top j tags, for j = 1, 2, ..., averaged over the rows that have a tag.

    The result is averaged over all ways to break ties, so the order of the columns doesn't matter.

    Args:
        truth, scores: (rows, tags), as for `average_precision`.

    Returns:
        The precision and the recall, each (tags,).

    Examples:
        >>> precision, recall = precision_recall_curve([[1, 0, 1, 0]], [[0.9, 0.8, 0.7, 0.1]])
        >>> precision.round(2).tolist(), recall.tolist()
        ([1.0, 0.5, 0.67, 0.5], [0.5, 0.5, 1.0, 1.0])
    """
    positive, keys = _ranking(truth, scores)
    top_j = np.arange(1, keys.shape[1] + 1)
    hits = np.empty(keys.shape)
    for i, row in enumerate(keys):
        _, group, sizes = np.unique(row, return_inverse=True, return_counts=True)
        hits[i] = np.repeat(np.bincount(group, positive[i]) / sizes, sizes).cumsum()
    n_known = np.isfinite(keys).sum(axis=1, keepdims=True)
    return (hits / np.minimum(top_j, n_known)).mean(axis=0), (hits / hits[:, -1:]).mean(axis=0)


def precision_recall_area(truth: Any, scores: Any) -> float:
    """The area under `precision_recall_curve`: the sum over j of the precision times the recall gained at j.

    Args:
        truth, scores: (rows, tags), as for `average_precision`.

    Returns:
        The area, from 0 to 1.
    """
    return area(*precision_recall_curve(truth, scores))


def area(precision: np.ndarray, recall: np.ndarray) -> float:
    """The area under a precision-recall curve, taken as a step function."""
    return float(precision @ np.diff(recall, prepend=0))


def column_std(values: np.ndarray) -> np.ndarray:
    """(columns,): each column's standard deviation over its observed values, or NaN if it doesn't vary."""
    table = pd.DataFrame(values)
    return table.std(ddof=0).where(table.max() > table.min()).to_numpy()


def paired(truth: Any, *others: Any) -> tuple[np.ndarray, ...]:
    """Convert the truth and its predictions to float matrices of one shape, and check that they can be compared."""
    known = _array(truth)
    arrays = [_array(_aligned(other, truth)) for other in others]
    if np.isinf(known).any():
        raise ValueError("The truth holds an infinity. Use NaN for a missing value.")
    for array in arrays:
        if array.shape != known.shape:
            raise ValueError(f"The truth has shape {known.shape} and the prediction {array.shape}. They must match.")
        bad = np.argwhere(~np.isfinite(array) & ~np.isnan(known))
        if bad.size:
            raise ValueError(f"The prediction is missing or infinite in row {bad[0, 0]}, column {bad[0, 1]}.")
    return known, *arrays


def _aligned(table: Any, truth: Any, *, rows: bool = True) -> Any:
    """The table in the order of the truth's columns and, if `rows`, of its rows. Only pandas objects are reordered."""
    if not (isinstance(table, pd.DataFrame | pd.Series) and isinstance(truth, pd.DataFrame | pd.Series)):
        return table
    for axis in range(0 if rows else 1, min(table.ndim, truth.ndim)):
        wanted = truth.axes[axis]
        if not wanted.equals(table.axes[axis]):
            absent = wanted.difference(table.axes[axis], sort=False)
            if len(absent):
                raise ValueError(f"Only the truth has the {('row', 'column')[axis]} {absent[0]!r}. Tables must match.")
            table = table.reindex(wanted, axis=axis)
    return table


def _array(table: Any) -> np.ndarray:
    """Any table as a dense float matrix, with each row flattened."""
    if isinstance(table, pd.DataFrame | pd.Series):
        table = table.astype(float)
    array = np.atleast_1d(np.asarray(table.toarray() if sparse.issparse(table) else table, dtype=float))
    return array.reshape(len(array), np.prod(array.shape[1:], dtype=int))


def _observed_mean(values: np.ndarray, truth: np.ndarray) -> float:
    """The mean of the values at the entries where the truth is observed."""
    if np.isnan(truth).all():
        raise UndefinedMetricError("There is no true value to compare with.")
    return float(values[~np.isnan(truth)].mean())


def _positives(truth: np.ndarray) -> np.ndarray:
    """A mask of the positive entries."""
    if (truth < 0).any():
        raise UndefinedMetricError("The truth must be 0 for no and above 0 for yes, but it has negative values.")
    return truth > 0


def _ranking(truth: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """For the rows that have a tag: which tags are present, and a key that sorts by falling score, unknown last."""
    truth, scores = paired(truth, scores)
    positive = _positives(truth)
    tagged = positive.any(axis=1)
    if not tagged.any():
        raise UndefinedMetricError("No row has a tag.")
    return positive[tagged], np.where(np.isnan(truth), np.inf, -scores)[tagged]
