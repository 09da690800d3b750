"""Ridge regression, tuned per task by exact leave-one-out error."""

from collections.abc import Iterable

import numpy as np

from mvh._rows import alike
from mvh.zoo.baselines.columns import column_moments, fill
from mvh.zoo.baselines.per_task import PerTaskBaseline, Predictor, fill_targets, mean_square, tuning_columns
from mvh.zoo.baselines.spectrum import thin_svd

_PENALTIES = np.logspace(-6, 4, 31)
_TUNING_ROWS = 2000


class _Inputs:
    """The singular value decomposition of centred inputs, which serves every penalty and target."""

    def __init__(self, x: np.ndarray) -> None:
        self.mean = column_moments(x)[0]
        self.u, self.s, self.v = thin_svd(fill(x - self.mean, 0.0))

    def shrinkage(self, penalty: float) -> np.ndarray:
        return self.s**2 / (self.s**2 + penalty)

    def residuals(self, y: np.ndarray, penalty: float) -> np.ndarray:
        return y - y.mean(axis=0) - self.u @ (self.shrinkage(penalty)[:, None] * (self.u.T @ y))

    def leave_one_out(self, y: np.ndarray, penalties: Iterable[float]) -> list[np.ndarray]:
        """For each penalty, every column's mean squared error on rows left out of the fit."""
        centred = y - column_moments(y)[0]
        projected = self.u.T @ fill(centred, 0.0)
        u, truth = self.u[:_TUNING_ROWS], centred[:_TUNING_ROWS]
        errors = []
        for shrinkage in map(self.shrinkage, penalties):
            leverage = 1 / len(y) + u**2 @ shrinkage
            errors.append(mean_square((truth - (u * shrinkage) @ projected) / np.maximum(1 - leverage, 1e-12)[:, None]))
        return errors


class Ridge(Predictor):
    """The ridge regression whose penalty has the least leave-one-out error."""

    def __init__(self, inputs: _Inputs, y: np.ndarray) -> None:
        penalties = _PENALTIES * (np.mean(inputs.s**2) if len(inputs.s) else 1.0)
        self.penalty = penalties[np.argmin(np.sum(inputs.leave_one_out(tuning_columns(y), penalties), axis=1))]
        (self.variance,) = inputs.leave_one_out(y, [self.penalty])
        mean = column_moments(y)[0]
        centred = fill_targets(y - mean, lambda values: inputs.residuals(values, self.penalty))
        self.origin, self.axes, self.mean = inputs.mean, inputs.v, mean + centred.mean(axis=0)
        self.weights = (inputs.shrinkage(self.penalty) / inputs.s)[:, None] * (inputs.u.T @ centred)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.mean + (x - self.origin) @ self.axes @ self.weights


class RidgeBaseline(PerTaskBaseline):
    """Linear regression from the views that a row shows to each view that it lacks.

    Each task gets its own penalty, by exact leave-one-out error, when it is first asked for. A task uses at most
    20,000 training rows. The model keeps its training rows, and so does its saved file.
    """

    _max_rows = 20_000

    def _tune(self, x: np.ndarray, targets: list[np.ndarray]) -> list[Predictor]:
        inputs = _Inputs(x)
        return [Ridge(inputs, y) for y in targets]

    def _complete(self, train: np.ndarray, x: np.ndarray, stand_in: Ridge) -> np.ndarray:
        # Ridge from any columns to the rest conditions a Gaussian whose precision is proportional to I - root root'.
        inputs = _Inputs(train)
        root = inputs.v * np.sqrt(inputs.shrinkage(stand_in.penalty))
        gaps, centred = np.isnan(x), fill(x - inputs.mean, 0.0)
        pull = centred @ root
        for rows in alike(gaps):
            missing = np.flatnonzero(gaps[rows[0]])
            part = root[missing]
            if len(missing) <= root.shape[1]:
                values = np.linalg.solve(np.eye(len(missing)) - part @ part.T, part @ pull[rows].T)
            else:
                values = part @ np.linalg.solve(np.eye(root.shape[1]) - part.T @ part, pull[rows].T)
            centred[np.ix_(rows, missing)] = values.T
        return fill(x, centred + inputs.mean)
