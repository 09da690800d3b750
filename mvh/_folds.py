"""Cross-validation that keeps dependent rows together: folds, and closed-form leave-one-group-out residuals."""

import dataclasses
from typing import Any

import numpy as np

FOLDS = 5
_MAX_RUN_LENGTH = 40
_SERIES_SEGMENTS = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """The dependence among rows, which says what must fall on the same side of a validation split.

    Attributes:
        n_rows: the number of rows.
        labels: (rows,), an integer group label for each row, or None if the rows form no groups.
        serial: whether the rows are in time order, so that neighbours are correlated.
        legacy: whether to make folds as version 0.1.0 did, so that a fit can resume from a checkpoint of that version.

    Examples:
        >>> grouping = Grouping(4, labels=np.array([7, 7, 3, 5]))
        >>> grouping.units().tolist()
        [2, 2, 0, 1]
    """

    n_rows: int
    labels: np.ndarray | None = None
    serial: bool = False
    legacy: bool = False

    def take(self, rows: Any) -> "Grouping":
        """Return the grouping of some rows, given by a slice, integer positions or a boolean mask."""
        if self.labels is not None:
            return dataclasses.replace(self, n_rows=len(self.labels[rows]), labels=self.labels[rows])
        if isinstance(rows, slice):
            return dataclasses.replace(self, n_rows=len(range(self.n_rows)[rows]))
        rows = np.asarray(rows)
        return dataclasses.replace(self, n_rows=int(rows.sum()) if rows.dtype == bool else len(rows))

    def without(self, rows: np.ndarray) -> "Grouping":
        """Return the grouping that remains when some rows, given as distinct indices, are removed."""
        labels = None if self.labels is None else np.delete(self.labels, rows)
        return dataclasses.replace(self, n_rows=self.n_rows - len(rows), labels=labels)

    def units(self) -> np.ndarray:
        """Return the index of each row's validation unit, of shape (rows,) and numbered from 0.

        A unit is the smallest set of rows that may be held out: a group, a run of neighbouring rows in a time series,
        or otherwise a single row. Rows that all belong to one group cannot be split without leakage, and are treated as
        ungrouped.
        """
        if self.labels is not None and len(self.labels) and np.ptp(self.labels):
            return np.unique(self.labels, return_inverse=True)[1]
        run = np.clip(self.n_rows // (10 * FOLDS), 1, _MAX_RUN_LENGTH) if self.serial else 1
        return np.arange(self.n_rows) // run

    @property
    def n_units(self) -> int:
        """The number of validation units."""
        return int(self.units().max(initial=-1)) + 1

    def fold_numbers(self, folds: int = FOLDS) -> np.ndarray:
        """Return each row's fold, of shape (rows,). Units are assigned in turn in a time series, and else at random."""
        units = self.units()
        if self.legacy and folds != FOLDS:  # Version 0.1.0 validated its imputation on every fourth row.
            return np.arange(self.n_rows) % folds
        if self.serial:
            return units % folds
        return np.random.default_rng(0).permutation(self.n_units)[units] % folds

    def held_out(self, enough: int) -> list[np.ndarray]:
        """Return a boolean mask of the held-out rows for each fold that is needed.

        Args:
            enough: about how many independent observations (rows, or else groups) to hold out in all. Large data
                reaches this number with fewer than the five folds.
        """
        numbers = self.fold_numbers()
        independent = self.n_rows if self.labels is None else self.n_units
        count = min(FOLDS, self.n_units, -(-FOLDS * enough // max(independent, 1)))
        return [numbers == fold for fold in range(count)]

    def units_to_leave_out(self) -> np.ndarray:
        """Return each row's unit for leave-one-out validation, of shape (rows,).

        These are `units()`, except that a time series is cut into ten long segments. A smoother can interpolate a
        short run from the rows around it, which would understate its error.
        """
        if self.serial and self.labels is None:
            return np.arange(self.n_rows) * min(_SERIES_SEGMENTS, self.n_rows) // self.n_rows
        return self.units()
