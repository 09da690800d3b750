"""Kernel ridge regression, with a width and a penalty for each task chosen by exact leave-one-out error."""

import numpy as np
import scipy.linalg

from mvh.extend import Grouping, group_by_mask
from mvh.zoo._leave_one_out import GramSpectrum
from mvh.zoo._linalg import column_moments, fill, nearest, squared_distances
from mvh.zoo._search import descend
from mvh.zoo.baselines.per_task import (
    PerBlockBaseline,
    Predictor,
    fill_targets,
    mean_square,
    scored_units,
    tuning_columns,
)

_WIDTHS = 2.0 ** np.arange(-7, 10)
"""In units of the typical squared distance between two rows."""
_PENALTIES = np.logspace(-6, 2, 17)
_TUNING_ROWS = 1500
"""Hyperparameters are compared in fits to this many rows."""
_SCORED_ROWS = 750
"""About this many of those are left out and scored."""
_LOCAL_ROWS = 200


class KernelRidgeBaseline(PerBlockBaseline):
    """Gaussian-kernel regression from the views that a row has to each view that it lacks.

    Each task gets its own width and penalty when it is first asked for. They are chosen by leave-one-out error on
    1,500 rows, and the regression is then solved on at most 5,000. Missing entries of a view that is partly observed
    are predicted by a regression on the row's 200 nearest training rows. The model keeps its training rows, and so
    does its saved file.
    """

    _max_rows = 5000

    def _tune(self, x: np.ndarray, targets: list[np.ndarray], units: np.ndarray) -> list[Predictor]:
        inputs = _Inputs(x, units)
        return [KernelRidge(inputs, y) for y in targets]

    def _impute_entries(self, train: np.ndarray, x: np.ndarray, proxy: "KernelRidge") -> np.ndarray:
        neighbours = np.sort(nearest(x, train, _LOCAL_ROWS)[0], axis=1)
        train = fill(train, column_moments(train)[0])
        missing = np.isnan(x)
        filled = x.copy()
        # Rows with the same missing entries and the same neighbours share one regression.
        for rows in group_by_mask(np.hstack([missing, np.unpackbits(neighbours.view(np.uint8), axis=1)])):
            local = train[neighbours[rows[0]]]
            is_target = missing[rows[0]]
            predicted = proxy.refit_and_predict(x[np.ix_(rows, ~is_target)], local[:, ~is_target], local[:, is_target])
            filled[np.ix_(rows, is_target)] = predicted
        return filled


class KernelRidge(Predictor):
    """A ridge regression with the kernel `exp(-mean squared difference / width)`.

    Attributes:
        width: the chosen width.
        penalty: the chosen penalty.
        origin: (inputs,), the mean of the inputs.
        x: (rows, inputs), the centred training inputs.
        weights: (rows, targets), the dual weights.
        mean: (targets,), the mean of the targets.
    """

    def __init__(self, inputs: "_Inputs", y: np.ndarray) -> None:
        self.mean = column_moments(y)[0]
        centred = y - self.mean
        tuning_targets = tuning_columns(centred[:_TUNING_ROWS])
        errors_by_penalty = {}

        def error(width: float) -> float:
            errors_by_penalty[width] = inputs.leave_one_out(tuning_targets, width, _PENALTIES).sum(axis=1)
            return errors_by_penalty[width].min()

        (relative_width,) = descend(error, [list(_WIDTHS)], [1.0])
        self.width = relative_width * inputs.typical_distance
        self.penalty = _PENALTIES[errors_by_penalty[relative_width].argmin()]
        (self.variance,) = inputs.leave_one_out(centred, relative_width, np.array([self.penalty]))
        self.origin = inputs.mean
        self.x = inputs.centred
        cholesky = self._cholesky(self.x)
        centred = fill_targets(centred, lambda values: scipy.linalg.cho_solve(cholesky, values, check_finite=False))
        self.weights = scipy.linalg.cho_solve(cholesky, centred)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.mean + self._kernel(x - self.origin, self.x) @ self.weights

    def refit_and_predict(self, x: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Predict at `x` with these hyperparameters, from other training `inputs` and `targets` that are complete."""
        mean = targets.mean(axis=0)
        return mean + scipy.linalg.cho_solve(self._cholesky(inputs), self._kernel(inputs, x)).T @ (targets - mean)

    def _kernel(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.exp(squared_distances(a, b) / -self.width)

    def _cholesky(self, x: np.ndarray) -> tuple[np.ndarray, bool]:
        """Factorise the regularised Gram matrix, in the form that `cho_solve` takes."""
        gram = self._kernel(x, x)
        gram[np.diag_indices(len(x))] += self.penalty
        return scipy.linalg.cho_factor(gram.T, overwrite_a=True)


class _Inputs:
    """The centred, mean-imputed inputs of a task. The spectra of their Gram matrices are cached for all its targets."""

    def __init__(self, x: np.ndarray, units: np.ndarray) -> None:
        self.members = scored_units(Grouping(len(x), units).take(slice(_TUNING_ROWS)).units(), _SCORED_ROWS)
        self.mean, variance = column_moments(x)
        self.centred = fill(x - self.mean, 0.0)
        self.typical_distance = 2 * variance.mean() or 1.0
        tuning = self.centred[:_TUNING_ROWS]
        self.distances = squared_distances(tuning, tuning) / self.typical_distance
        self.spectra: dict[float, GramSpectrum] = {}

    def leave_one_out(self, y: np.ndarray, width: float, penalties: np.ndarray) -> np.ndarray:
        """Return leave-one-out mean squared errors, (penalties, targets), of centred targets at one of `_WIDTHS`."""
        if width not in self.spectra:
            self.spectra[width] = GramSpectrum(np.exp(-self.distances / width))
        missing = np.isnan(y[np.concatenate(self.members, axis=None)])
        residuals = self.spectra[width].left_out_residuals(fill(y[:_TUNING_ROWS], 0.0), penalties, self.members)
        return np.array([mean_square(np.where(missing, np.nan, residual)) for residual in residuals])
