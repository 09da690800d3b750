"""Ridge regression, with a penalty for each task chosen by exact leave-one-out error."""

from collections.abc import Callable

import numpy as np

from mvh.extend import Grouping
from mvh.zoo._gaussian import conditional_means
from mvh.zoo._linalg import column_moments, fill, thin_svd
from mvh.zoo.baselines.per_task import (
    PerBlockBaseline,
    Predictor,
    fill_targets,
    mean_square,
    scored_units,
    tuning_columns,
)

_PENALTIES = np.logspace(-6, 4, 31)
"""In units of the inputs' mean squared singular value."""
_TUNING_ROWS = 2000
_MAX_UNIT_SIZE = 64
"""Leaving out a unit takes a linear system of its size. If any is larger than this, refitting on folds is cheaper."""
_FOLDS = 10

_Errors = Callable[[float], np.ndarray]
"""A function from a penalty to the errors on some held-out rows, (rows, targets). They are NaN at missing targets."""


class RidgeBaseline(PerBlockBaseline):
    """Linear regression from the views that a row has to each view that it lacks.

    Each task gets its own penalty, chosen by leave-one-out error when the task is first asked for. A task uses at most
    20,000 training rows. The model keeps its training rows, and so does its saved file.

    Examples:
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> a = rng.normal(size=(100, 3))
        >>> b = a @ rng.normal(size=(3, 2)) + 0.1 * rng.normal(size=(100, 2))
        >>> RidgeBaseline(random_state=0).fit({"a": a, "b": b}).predict({"a": a[:5]}, "b").shape
        (5, 2)
    """

    _max_rows = 20_000

    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> list[Predictor]:
        inputs = _InputSVD(x)
        validation = _CrossValidation(inputs, units)
        return [Ridge(inputs, validation, y) for y in targets]

    def _impute_entries(self, train: np.ndarray, x: np.ndarray, proxy: "Ridge") -> np.ndarray:
        # Ridge regression from any columns to the rest is the conditional mean of one Gaussian, whose covariance is
        # the scatter matrix plus the penalty. Its precision is proportional to I - root @ root.T.
        inputs = _InputSVD(train)
        root = inputs.v * np.sqrt(inputs.shrinkage(proxy.penalty))
        return fill(x, inputs.mean + conditional_means(root, x - inputs.mean))


class Ridge(Predictor):
    """A ridge regression with an intercept, at the penalty that has the least cross-validated error.

    Attributes:
        penalty: the chosen penalty.
        origin: (inputs,), the mean of the inputs.
        axes: (inputs, rank), their principal axes.
        weights: (rank, targets), the coefficients along those axes.
        mean: (targets,), the intercept.
    """

    def __init__(self, inputs: "_InputSVD", validation: "_CrossValidation", y: np.ndarray) -> None:
        penalties = _PENALTIES * (np.mean(inputs.s**2) if len(inputs.s) else 1.0)
        self.penalty = penalties[np.argmin(np.sum(validation.mean_squares(tuning_columns(y), penalties), axis=1))]
        (self.variance,) = validation.mean_squares(y, np.array([self.penalty]))
        mean = column_moments(y)[0]
        centred = fill_targets(y - mean, lambda values: inputs.residuals(values, self.penalty))
        self.origin = inputs.mean
        self.axes = inputs.v
        self.mean = mean + centred.mean(axis=0)
        self.weights = (inputs.shrinkage(self.penalty) / inputs.s)[:, None] * (inputs.u.T @ centred)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.mean + (x - self.origin) @ self.axes @ self.weights


class _InputSVD:
    """The singular value decomposition of the centred, mean-imputed inputs, which serves every penalty and target."""

    def __init__(self, x: np.ndarray) -> None:
        self.mean = column_moments(x)[0]
        self.u, self.s, self.v = thin_svd(fill(x - self.mean, 0.0))

    def shrinkage(self, penalty: float) -> np.ndarray:
        """Return the eigenvalues of the hat matrix, (rank,)."""
        return self.s**2 / (self.s**2 + penalty)

    def residuals(self, y: np.ndarray, penalty: float) -> np.ndarray:
        """Return the training residuals of complete targets, (rows, targets)."""
        return y - y.mean(axis=0) - self.u @ (self.shrinkage(penalty)[:, None] * (self.u.T @ y))


class _CrossValidation:
    """The held-out errors of ridge regression: leaving out one unit at a time, or ten-fold if some unit is large."""

    def __init__(self, inputs: _InputSVD, units: np.ndarray) -> None:
        self.inputs = inputs
        self.members: list[np.ndarray] = []
        self.folds: list[_Fold] = []
        if np.bincount(units).max() <= _MAX_UNIT_SIZE:
            self.members = scored_units(units, _TUNING_ROWS)
        else:
            numbers = Grouping(len(units), units).fold_numbers(_FOLDS)
            self.folds = [_Fold(inputs, np.flatnonzero(numbers == fold)) for fold in np.unique(numbers)]

    def mean_squares(self, y: np.ndarray, penalties: np.ndarray) -> list[np.ndarray]:
        """Return, for each penalty, the held-out mean squared error of each column of `y`."""
        centred = y - column_moments(y)[0]
        projected = self.inputs.u.T @ fill(centred, 0.0)
        parts = [self._leave_one_out(rows, centred, projected) for rows in self.members]
        parts += [fold.errors(centred, projected) for fold in self.folds]
        return [mean_square(np.vstack([errors(penalty) for errors in parts])) for penalty in penalties]

    def _leave_one_out(self, rows: np.ndarray, centred: np.ndarray, projected: np.ndarray) -> _Errors:
        """Leave out each unit of `rows`, (units, size). `projected` is `u.T @ centred`.

        With H the hat matrix, the errors on a unit U are `inv((I - H)[U, U])` times its training residuals.
        """
        size = rows.shape[1]
        u = self.inputs.u[rows]
        truth = centred[rows]
        missing = np.isnan(truth)
        filled = fill(truth, 0.0)

        def errors(penalty: float) -> np.ndarray:
            shrunk = u * self.inputs.shrinkage(penalty)
            residuals = filled - (shrunk.reshape(rows.size, -1) @ projected).reshape(filled.shape)
            blocks = np.eye(size) - 1 / len(centred) - shrunk @ u.mT
            solved = residuals / np.maximum(blocks, 1e-12) if size == 1 else np.linalg.solve(blocks, residuals)
            return np.where(missing, np.nan, solved).reshape(rows.size, -1)

        return errors


class _Fold:
    """Ridge regression without the rows `held`, by subtracting their scatter matrix from that of all the rows."""

    def __init__(self, inputs: _InputSVD, held: np.ndarray) -> None:
        self.held = held
        self.s = inputs.s
        self.n_train = len(inputs.u) - len(held)
        self.scores = inputs.u[held] * inputs.s
        self.mean = -self.scores.sum(axis=0) / self.n_train  # Of the other rows, since all the scores sum to zero.
        scatter = np.diag(inputs.s**2) - self.scores.T @ self.scores - self.n_train * np.outer(self.mean, self.mean)
        self.values, self.vectors = np.linalg.eigh(scatter)

    def errors(self, centred: np.ndarray, projected: np.ndarray) -> _Errors:
        """Predict the held rows that are among the tuning rows. `projected` is `u.T @ centred`."""
        held_targets = fill(centred[self.held], 0.0)
        target_mean = -held_targets.sum(axis=0) / self.n_train
        cross = self.s[:, None] * projected - self.scores.T @ held_targets
        cross -= self.n_train * np.outer(self.mean, target_mean)
        scored = self.held < _TUNING_ROWS
        rotated_inputs = (self.scores[scored] - self.mean) @ self.vectors
        rotated_cross = self.vectors.T @ cross
        truth = centred[self.held[scored]] - target_mean
        return lambda penalty: truth - rotated_inputs / (self.values + penalty) @ rotated_cross
