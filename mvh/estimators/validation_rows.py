"""Which rows early stopping holds out."""

import numpy as np

from mvh.estimators.encoding import Data
from mvh.estimators.schema import Schema
from mvh.training.starts.targets import labelled_count, labelled_rows

LEAST_ROWS_TO_VALIDATE = 16
MOST_VALIDATION_ROWS = 1000
_LEAST_LABELS_TO_VALIDATE = 48
_FOLDS = 8


def held_rows(schema: Schema, data: Data, seed: int, longest: int = 40) -> np.ndarray:
    """The rows to hold out; none if there are too few. Where only some rows have the target, they are among those."""
    n, target = len(next(iter(data.values()))), () if schema.target is None else schema.groups[schema.target]
    if not target or labelled_count(data, target) in (0, n):
        return validation_rows(n, seed, longest) if n >= LEAST_ROWS_TO_VALIDATE else np.zeros(0, int)
    rows = labelled_rows(data, target, 2 * _FOLDS * MOST_VALIDATION_ROWS)
    return rows[validation_rows(len(rows), seed, longest)] if len(rows) >= _LEAST_LABELS_TO_VALIDATE else rows[:0]


def validation_rows(n: int, seed: int, longest: int = 40) -> np.ndarray:
    """A fold of `held_out_rows`, thinned, without an entry for every row."""
    run = min(max(n // (10 * _FOLDS), 1), longest)
    period, offset = _FOLDS * run, seed % _FOLDS * run
    count = n // period * run + min(max(n % period - offset, 0), run)
    places = np.arange(0, count, -(-count // MOST_VALIDATION_ROWS))
    return places // run * period + offset + places % run
