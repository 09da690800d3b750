"""What keeps a fit the same when the table's rows are repeated, or its columns are reordered or rescaled."""

import numpy as np
import pandas as pd

from mvh._folds import Grouping
from mvh.zoo.baselines.columns import column_moments, fill

_KEY_ROWS = 1000


def distinct_rows(x: np.ndarray, grouping: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows that don't repeat an earlier row of their group, and each row's number among those."""
    if grouping.labels is None:
        return np.arange(len(x)), np.arange(len(x))
    # The sum turns -0 into 0, and infinity is the one spelling of a gap.
    hashes = pd.util.hash_array(np.array([(fill(row, np.inf) + 0.0).tobytes() for row in x], object))
    numbers = pd.factorize(hashes + grouping.labels.astype(np.uint64))[0]
    return np.unique(numbers, return_index=True)[1], numbers


def column_order(x: np.ndarray) -> np.ndarray:
    """An order of the columns that follows from their standardised values, for rows that are in a standard order."""
    x = x[:: -(-len(x) // _KEY_ROWS)]
    mean, variance = column_moments(x)
    keys = np.random.default_rng(0).standard_normal(len(x)) @ fill(x - mean, 0.0)
    return np.argsort(keys / np.sqrt(np.where(variance > 0, variance, 1.0)), kind="stable")


def factor_signs(loadings: np.ndarray) -> np.ndarray:
    """For each factor, the sign that makes the sum of its cubed loadings positive. They must be in standard units."""
    return np.where((loadings**3).sum(axis=0) < 0, -1.0, 1.0)
