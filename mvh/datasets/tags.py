"""TF-IDF weighting of tag counts."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


def tfidf(counts: Any, *, train: Any) -> np.ndarray | pd.DataFrame:
    """Weight each tag count by how rare the tag is in the rows of `train`.

    The weight is log((1 + rows) / (1 + rows with the tag)) + 1, and rows are not normalised, so a tag that is
    present is worth at least 1. Missing values stay missing, and don't count among a tag's rows.

    Args:
        counts: (rows, tags), the counts to weight, with NaN for a missing value.
        train: (training rows, tags), the counts that set the weights. It is required so that test rows never set them
            by accident. If both tables are DataFrames, their columns are matched by name.

    Returns:
        (rows, tags): a DataFrame if `counts` is one, and otherwise an array.

    Examples:
        >>> tfidf([[1, 1]], train=[[1, 0], [1, 0], [1, 1]]).round(2).tolist()
        [[1.0, 1.69]]
    """
    if isinstance(counts, pd.DataFrame) and isinstance(train, pd.DataFrame):
        unknown = [tag for tag in counts.columns if tag not in train.columns]
        if unknown:
            raise ValueError(f"train has no column for the tag {unknown[0]!r}. Give both tables the same columns.")
        train = train[counts.columns]
    values = _checked(counts, "counts")
    reference = _checked(train, "train")
    if values.shape[1] != reference.shape[1]:
        raise ValueError(f"counts has {values.shape[1]} tags and train has {reference.shape[1]}. They must match.")
    rows = (~np.isnan(reference)).sum(axis=0)
    rows_with_tag = (reference > 0).sum(axis=0)
    weighted = values * (np.log((1 + rows) / (1 + rows_with_tag)) + 1)
    return pd.DataFrame(weighted, counts.index, counts.columns) if isinstance(counts, pd.DataFrame) else weighted


def _checked(table: Any, name: str) -> np.ndarray:
    """The argument of this name as a dense matrix, once it is known to hold counts."""
    if isinstance(table, pd.DataFrame):
        table = table.astype(float)
    values = np.asarray(table.toarray() if sparse.issparse(table) else table, dtype=float)
    if values.ndim != 2 or len(values) == 0:
        raise ValueError(f"{name} must have one or more rows and a column for each tag, not shape {values.shape}.")
    bad = np.argwhere((values < 0) | np.isinf(values))
    if bad.size:
        row, column = bad[0]
        raise ValueError(f"{name} has {values[row, column]} in row {row}, column {column}. Counts must be 0 or more.")
    return values
