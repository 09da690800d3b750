"""Kernel ridge regression, tuned per task by the exact error on rows that are left out."""

import numpy as np
import scipy.linalg

from mvh._arrays import group_by_mask
from mvh._folds import Grouping
from mvh.zoo._kernel_ridge import left_out_errors
from mvh.zoo.baselines.columns import column_moments, fill
from mvh.zoo.baselines.hedging import Hedged
from mvh.zoo.baselines.per_task import (
    PerTaskBaseline,
    Predictor,
    fill_targets,
    mean_square,
    nearest,
    scored_units,
    squared_distances,
    tuning_columns,
)
from mvh.zoo.baselines.search import descend

_WIDTHS = 2.0 ** np.arange(-7, 10)
_PENALTIES = np.logspace(-6, 2, 17)
_TUNING_ROWS = 1500
_SCORED_ROWS = 750
_LOCAL_ROWS = 200


class _Kernels:
    """Eigendecompositions of the tuning rows' Gaussian kernel, one per width, each made when first needed."""

    def __init__(self, x: np.ndarray, units: np.ndarray) -> None:
        self.scored = scored_units(Grouping(len(x), units).take(slice(_TUNING_ROWS)).units(), _SCORED_ROWS)
        self.origin, variance = column_moments(x)
        self.x = fill(x - self.origin, 0.0)
        self.typical = 2 * variance.mean() or 1.0
        self.distances = squared_distances(self.x[:_TUNING_ROWS], self.x[:_TUNING_ROWS]) / self.typical
        self.spectra: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    def leave_one_out(self, y: np.ndarray, width: float, penalties: np.ndarray) -> np.ndarray:
        """For each penalty, every column's mean squared error on units left out of the fit. `y` is centred."""
        if width not in self.spectra:
            values, vectors = scipy.linalg.eigh(np.exp(-self.distances / width), driver="evd")
            self.spectra[width] = np.maximum(values, 0), vectors
        values, vectors = self.spectra[width]
        projected, parts = vectors.T @ fill(y[: len(values)], 0.0), [vectors[rows] for rows in self.scored]
        gaps = np.where(np.isnan(y[np.concatenate(self.scored, axis=None)]), np.nan, 0.0)
        squares = []
        for penalty in penalties:
            errors = [left_out_errors(part, 1 / (values + penalty), projected) for part in parts]
            squares.append(mean_square(np.vstack([found.reshape(-1, y.shape[1]) for found in errors]) + gaps))
        return np.array(squares)


class KernelRidge(Predictor):
    """Regression with the kernel exp(-mean squared difference / width)."""

    def __init__(self, kernels: _Kernels, y: np.ndarray) -> None:
        self.mean = column_moments(y)[0]
        centred = y - self.mean
        few, errors = tuning_columns(centred[:_TUNING_ROWS]), {}

        def error(width: float) -> float:
            errors[width] = kernels.leave_one_out(few, width, _PENALTIES).sum(axis=1)
            return errors[width].min()

        (width,) = descend(error, [list(_WIDTHS)], [1.0])
        self.width, self.penalty = width * kernels.typical, _PENALTIES[errors[width].argmin()]
        (self.variance,) = kernels.leave_one_out(centred, width, np.array([self.penalty]))
        self.origin, self.x = kernels.origin, kernels.x
        factor = self._factor(self.x)
        centred = fill_targets(centred, lambda values: scipy.linalg.cho_solve(factor, values, check_finite=False))
        self.weights = scipy.linalg.cho_solve(factor, centred)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.mean + self._kernel(x - self.origin, self.x) @ self.weights

    def between(self, x: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Predict with these settings from any complete training rows."""
        mean = targets.mean(axis=0)
        return mean + scipy.linalg.cho_solve(self._factor(inputs), self._kernel(inputs, x)).T @ (targets - mean)

    def _kernel(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.exp(squared_distances(a, b) / -self.width)

    def _factor(self, x: np.ndarray) -> tuple[np.ndarray, bool]:
        kernel = self._kernel(x, x)
        kernel[np.diag_indices(len(x))] += self.penalty
        return scipy.linalg.cho_factor(kernel.T, overwrite_a=True)


class KernelRidgeBaseline(Hedged, PerTaskBaseline):
    """Gaussian-kernel regression from the views that a row shows to each view that it lacks.

    Each task gets its own width and penalty, by the error on left-out rows among 1,500, when it is first asked
    for, and is then solved on at most 5,000. Gaps inside a shown view are regressed on the row's 200 nearest training
    rows. The model keeps its training rows, and so does its saved file.
    """

    _max_rows = 5000

    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> list[Predictor]:
        kernels = _Kernels(x, units)
        return [KernelRidge(kernels, y) for y in targets]

    def _complete(self, train: np.ndarray, x: np.ndarray, stand_in: KernelRidge) -> np.ndarray:
        index = np.sort(nearest(x, train, _LOCAL_ROWS)[0], axis=1)
        train, gaps, x = fill(train, column_moments(train)[0]), np.isnan(x), x.copy()
        for rows in group_by_mask(np.hstack([gaps, np.unpackbits(index.view(np.uint8), axis=1)])):
            local, missing = train[index[rows[0]]], gaps[rows[0]]
            x[np.ix_(rows, missing)] = stand_in.between(
                x[np.ix_(rows, ~missing)], local[:, ~missing], local[:, missing]
            )
        return x
