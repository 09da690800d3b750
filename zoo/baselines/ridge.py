"""Ridge regression, tuned per task by the exact error on rows that are left out."""

from collections.abc import Callable

import numpy as np

from mvh._arrays import group_by_mask
from mvh._folds import Grouping
from mvh.zoo.baselines.columns import column_moments, fill
from mvh.zoo.baselines.hedging import Hedged
from mvh.zoo.baselines.per_task import (
    PerTaskBaseline,
    Predictor,
    fill_targets,
    mean_square,
    scored_units,
    tuning_columns,
)
from mvh.zoo.baselines.spectrum import thin_svd

_PENALTIES = np.logspace(-6, 4, 31)
_TUNING_ROWS = 2000
_LARGEST_SOLVED_UNIT = 64
"""Leaving out a unit takes a linear system of its size. If any is larger than this, refitting on folds is cheaper."""
_FOLDS = 10

_Errors = Callable[[float], np.ndarray]
"""From a penalty to the errors on some rows that were left out, (rows, targets)."""


class _Inputs:
    """The singular value decomposition of centred inputs, which serves every penalty and target."""

    def __init__(self, x: np.ndarray) -> None:
        self.mean = column_moments(x)[0]
        self.u, self.s, self.v = thin_svd(fill(x - self.mean, 0.0))

    def shrinkage(self, penalty: float) -> np.ndarray:
        return self.s**2 / (self.s**2 + penalty)

    def residuals(self, y: np.ndarray, penalty: float) -> np.ndarray:
        return y - y.mean(axis=0) - self.u @ (self.shrinkage(penalty)[:, None] * (self.u.T @ y))


class _Validation:
    """The errors of ridge regression on units of rows that are left out of the fit."""

    def __init__(self, inputs: _Inputs, units: np.ndarray) -> None:
        self.inputs, self.scored, self.folds = inputs, [], []
        if np.bincount(units).max() <= _LARGEST_SOLVED_UNIT:
            self.scored = scored_units(units, _TUNING_ROWS)
        else:
            numbers = Grouping(len(units), units).fold_numbers(_FOLDS)
            self.folds = [_Fold(inputs, np.flatnonzero(numbers == fold)) for fold in np.unique(numbers)]

    def mean_squares(self, y: np.ndarray, penalties: np.ndarray) -> list[np.ndarray]:
        """For each penalty, every column's mean squared error."""
        centred = y - column_moments(y)[0]
        projected = self.inputs.u.T @ fill(centred, 0.0)
        parts = [self._solved(rows, centred, projected) for rows in self.scored]
        parts += [fold.errors(centred, projected) for fold in self.folds]
        return [mean_square(np.vstack([errors(penalty) for errors in parts])) for penalty in penalties]

    def _solved(self, rows: np.ndarray, centred: np.ndarray, projected: np.ndarray) -> _Errors:
        """For `rows` of shape (units, size): the residuals, over each unit's block of the identity less the hat."""
        (n_units, size), u, truth = rows.shape, self.inputs.u[rows], centred[rows]
        known, gaps = fill(truth, 0.0), np.where(np.isnan(truth), np.nan, 0.0)

        def errors(penalty: float) -> np.ndarray:
            shrunk = u * self.inputs.shrinkage(penalty)
            residuals = known - (shrunk.reshape(rows.size, -1) @ projected).reshape(known.shape)
            blocks = np.eye(size) - 1 / len(centred) - shrunk @ u.mT
            found = residuals / np.maximum(blocks, 1e-12) if size == 1 else np.linalg.solve(blocks, residuals)
            return (found + gaps).reshape(n_units * size, -1)

        return errors


class _Fold:
    """Ridge regression without the rows `held`, from the scatter of all the rows less theirs."""

    def __init__(self, inputs: _Inputs, held: np.ndarray) -> None:
        self.held, self.s, self.n_kept = held, inputs.s, len(inputs.u) - len(held)
        self.scores = inputs.u[held] * inputs.s
        self.mean = -self.scores.sum(axis=0) / self.n_kept
        scatter = np.diag(inputs.s**2) - self.scores.T @ self.scores - self.n_kept * np.outer(self.mean, self.mean)
        self.values, self.vectors = np.linalg.eigh(scatter)

    def errors(self, centred: np.ndarray, projected: np.ndarray) -> _Errors:
        """The errors on the held rows that are among the tuning rows. `projected` is `u.T @ centred`."""
        known, scored = fill(centred[self.held], 0.0), self.held < _TUNING_ROWS
        mean = -known.sum(axis=0) / self.n_kept
        cross = self.s[:, None] * projected - self.scores.T @ known - self.n_kept * np.outer(self.mean, mean)
        places, turned = (self.scores[scored] - self.mean) @ self.vectors, self.vectors.T @ cross
        truth = centred[self.held[scored]] - mean
        return lambda penalty: truth - places / (self.values + penalty) @ turned


class Ridge(Predictor):
    """The ridge regression whose penalty has the least error on rows that are left out."""

    def __init__(self, inputs: _Inputs, validation: _Validation, y: np.ndarray) -> None:
        penalties = _PENALTIES * (np.mean(inputs.s**2) if len(inputs.s) else 1.0)
        self.penalty = penalties[np.argmin(np.sum(validation.mean_squares(tuning_columns(y), penalties), axis=1))]
        (self.variance,) = validation.mean_squares(y, np.array([self.penalty]))
        mean = column_moments(y)[0]
        centred = fill_targets(y - mean, lambda values: inputs.residuals(values, self.penalty))
        self.origin, self.axes, self.mean = inputs.mean, inputs.v, mean + centred.mean(axis=0)
        self.weights = (inputs.shrinkage(self.penalty) / inputs.s)[:, None] * (inputs.u.T @ centred)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.mean + (x - self.origin) @ self.axes @ self.weights


class RidgeBaseline(Hedged, PerTaskBaseline):
    """Linear regression from the views that a row shows to each view that it lacks.

    Each task gets its own penalty, by the error on left-out rows, when it is first asked for. A task uses at most
    20,000 training rows. The model keeps its training rows, and so does its saved file.
    """

    _max_rows = 20_000

    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> list[Predictor]:
        inputs = _Inputs(x)
        validation = _Validation(inputs, units)
        return [Ridge(inputs, validation, y) for y in targets]

    def _complete(self, train: np.ndarray, x: np.ndarray, stand_in: Ridge) -> np.ndarray:
        # Ridge from any columns to the rest conditions a Gaussian whose precision is proportional to I - root root'.
        inputs = _Inputs(train)
        root = inputs.v * np.sqrt(inputs.shrinkage(stand_in.penalty))
        gaps, centred = np.isnan(x), fill(x - inputs.mean, 0.0)
        pull = centred @ root
        for rows in group_by_mask(gaps):
            missing = np.flatnonzero(gaps[rows[0]])
            part = root[missing]
            if len(missing) <= root.shape[1]:
                values = np.linalg.solve(np.eye(len(missing)) - part @ part.T, part @ pull[rows].T)
            else:
                values = part @ np.linalg.solve(np.eye(root.shape[1]) - part.T @ part, pull[rows].T)
            centred[np.ix_(rows, missing)] = values.T
        return fill(x, centred + inputs.mean)
