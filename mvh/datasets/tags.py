"""Tags as features."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


def tfidf(counts: Any, *, train: Any) -> np.ndarray | pd.DataFrame:
    """Weight each tag count by how rare the tag is in the rows of `train`.

    The weight is log((1 + rows) / (1 + rows with the tag)) + 1, and rows are not normalised, so a tag that is
    present is worth at least 1. Gaps stay gaps and don't count as rows. DataFrames match by column name, and give
    a DataFrame. `train` is required so that test rows never set the weights: `tfidf(test_tags, train=train_tags)`.
    """
    if isinstance(counts, pd.DataFrame) and isinstance(train, pd.DataFrame):
        if unknown := [tag for tag in counts.columns if tag not in train.columns]:
            raise ValueError(f"train has no column for the tag {unknown[0]!r}. Give both tables the same columns.")
        train = train[counts.columns]
    values, reference = _checked(counts, "counts"), _checked(train, "train")
    if values.shape[1] != reference.shape[1]:
        raise ValueError(f"counts has {values.shape[1]} tags and train has {reference.shape[1]}. They must match.")
    rows, rows_with_tag = (~np.isnan(reference)).sum(axis=0), (reference > 0).sum(axis=0)
    weighted = values * (np.log((1 + rows) / (1 + rows_with_tag)) + 1)
    return pd.DataFrame(weighted, counts.index, counts.columns) if isinstance(counts, pd.DataFrame) else weighted


def _checked(table: Any, name: str) -> np.ndarray:
    if isinstance(table, pd.DataFrame):
        table = table.astype(float)
    values = np.asarray(table.toarray() if sparse.issparse(table) else table, dtype=float)
    if values.ndim != 2 or len(values) == 0:
        raise ValueError(f"{name} must have one or more rows and a column for each tag, not shape {values.shape}.")
    if (bad := np.argwhere((values < 0) | np.isinf(values))).size:
        row, column = bad[0]
        raise ValueError(f"{name} has {values[row, column]} in row {row}, column {column}. Counts must be 0 or more.")
    return values
