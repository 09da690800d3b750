"""Which rows early stopping holds out."""

from typing import NamedTuple

import numpy as np

from mvh._folds import Grouping, grouping_of
from mvh.estimators.encoding import Data
from mvh.estimators.schema import Schema
from mvh.training.starts.targets import labelled_count, labelled_rows

LEAST_ROWS_TO_VALIDATE = 16
MOST_VALIDATION_ROWS = 1000
_LEAST_LABELS_TO_VALIDATE = 48
_FOLDS = 8


class Split(NamedTuple):
    """The positions of the rows that training leaves out, and of those among them that are scored."""

    held: np.ndarray
    scored: np.ndarray


NO_SPLIT = Split(np.zeros(0, int), np.zeros(0, int))


def validation_split(schema: Schema, data: Data, seed: int, longest: int = 40) -> Split:
    """About an eighth of the rows, of which at most 1,000 are scored; none if there are too few.

    Where only some rows have the target, the scored rows are among those. A group is held out whole, and a series in
    runs of at most `longest` rows.
    """
    grouping = grouping_of(data)
    target = () if schema.target is None else schema.groups[schema.target]
    if not target or labelled_count(data, target) in (0, grouping.n_rows):
        if grouping.n_rows < LEAST_ROWS_TO_VALIDATE:
            return NO_SPLIT
        scored = _one_fold(grouping, seed, longest)
    else:
        rows = labelled_rows(data, target, 2 * _FOLDS * MOST_VALIDATION_ROWS)
        if len(rows) < _LEAST_LABELS_TO_VALIDATE:
            return NO_SPLIT
        scored = rows[_one_fold(grouping.take(rows), seed, longest)]
    if grouping.labels is None:
        return Split(scored, scored)
    held = np.flatnonzero(np.isin(grouping.labels, grouping.labels[scored]))
    return Split(held, scored) if len(held) < grouping.n_rows else NO_SPLIT


def _one_fold(grouping: Grouping, seed: int, longest: int) -> np.ndarray:
    """The sorted positions of a fold, thinned. Without groups, this takes no memory for each row."""
    n, rng = grouping.n_rows, np.random.default_rng(seed)
    if grouping.labels is not None:
        chosen = rng.permutation(grouping.n_units)[: min(max(grouping.n_units // _FOLDS, 1), MOST_VALIDATION_ROWS)]
        rows = np.flatnonzero(np.isin(grouping.units(), chosen))
        return rows[:: -(-len(rows) // MOST_VALIDATION_ROWS)]
    if not grouping.serial:
        return np.sort(rng.choice(n, min(n // _FOLDS, MOST_VALIDATION_ROWS), replace=False))
    run = min(max(n // (10 * _FOLDS), 1), longest)
    period, offset = _FOLDS * run, seed % _FOLDS * run
    count = n // period * run + min(max(n % period - offset, 0), run)
    places = np.arange(0, count, -(-count // MOST_VALIDATION_ROWS))
    return places // run * period + offset + places % run
