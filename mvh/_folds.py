"""Cross-validation folds that keep dependent rows together, and training rows that carry their grouping."""

import dataclasses
from typing import Any

import numpy as np

FOLDS = 5
_LONGEST_RUN = 40
_STRETCHES = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """Which of some rows depend on each other, and so must fall on the same side of a validation split.

    Attributes:
        n_rows: the number of rows.
        labels: an integer for each row, equal within a group; None if the rows form no groups.
        serial: whether the rows are in time order, so that each resembles its neighbours.
        legacy: whether to validate as version 0.1.0 did, so that a fit resumes from one of its checkpoints.
    """

    n_rows: int
    labels: np.ndarray | None = None
    serial: bool = False
    legacy: bool = False

    def take(self, rows: Any) -> "Grouping":
        """The grouping of some of the rows, given by a slice, by positions or by a mask."""
        if self.labels is not None:
            return dataclasses.replace(self, n_rows=len(self.labels[rows]), labels=self.labels[rows])
        if isinstance(rows, slice):
            return dataclasses.replace(self, n_rows=len(range(self.n_rows)[rows]))
        rows = np.asarray(rows)
        return dataclasses.replace(self, n_rows=int(rows.sum()) if rows.dtype == bool else len(rows))

    def without(self, rows: np.ndarray) -> "Grouping":
        """The grouping of all the rows but these distinct ones."""
        labels = None if self.labels is None else np.delete(self.labels, rows)
        return dataclasses.replace(self, n_rows=self.n_rows - len(rows), labels=labels)

    def units(self) -> np.ndarray:
        """For each row, the number from 0 of the smallest set of rows that may be held out with it.

        That set is the row's group; in a series, a run of neighbouring rows; and otherwise the row alone. Rows that
        are all of one group can't be split honestly, and count as ungrouped.
        """
        if self.labels is not None and len(self.labels) and np.ptp(self.labels):
            return np.unique(self.labels, return_inverse=True)[1]
        run = np.clip(self.n_rows // (10 * FOLDS), 1, _LONGEST_RUN) if self.serial else 1
        return np.arange(self.n_rows) // run

    @property
    def n_units(self) -> int:
        """How many `units` there are."""
        return int(self.units().max(initial=-1)) + 1

    def fold_numbers(self, folds: int = FOLDS) -> np.ndarray:
        """Each row's fold. The folds take turns along a series, and draw their units at random otherwise."""
        units = self.units()
        if self.legacy and folds != FOLDS:  # That version filled in missing values from every fourth row.
            return np.arange(self.n_rows) % folds
        if self.serial:
            return units % folds
        return np.random.default_rng(0).permutation(self.n_units)[units] % folds

    def held_out(self, enough: int) -> list[np.ndarray]:
        """Masks of the rows in as many of the five folds as it takes to hold out about `enough` rows in all."""
        numbers = self.fold_numbers()
        independent = self.n_rows if self.labels is None else self.n_units
        count = min(FOLDS, self.n_units, -(-FOLDS * enough // max(independent, 1)))
        return [numbers == fold for fold in range(count)]


def units_to_leave_out(grouping: Grouping) -> np.ndarray:
    """`Grouping.units`, but with a series in ten stretches: a smoother bridges a short run from the rows around it."""
    if grouping.serial and grouping.labels is None:
        return np.arange(grouping.n_rows) * min(_STRETCHES, grouping.n_rows) // grouping.n_rows
    return grouping.units()


def members_by_size(units: np.ndarray) -> list[np.ndarray]:
    """For each size of unit, the rows of the units of that size, as an array (units, size)."""
    order = np.argsort(units, kind="stable")
    _, starts, sizes = np.unique(units[order], return_index=True, return_counts=True)
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def left_out_residuals(operator: np.ndarray, residuals: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The errors of a linear smoother on each unit of rows when it is fitted without that unit.

    Args:
        operator: (rows, rows), any multiple of the identity less the hat matrix. For kernel ridge regression, the
            inverse of the regularised Gram matrix is one.
        residuals: (rows, targets), that operator applied to the targets.
        units: an integer for each row, as from `Grouping.units`.
    """
    errors = np.empty_like(residuals)
    for rows in members_by_size(units):
        errors[rows] = np.linalg.solve(operator[rows[:, :, None], rows[:, None]], residuals[rows])
    return errors
