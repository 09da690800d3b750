"""Exact leave-one-out errors of kernel ridge regression, computed without refitting.

What is left out is a *unit*: a set of rows that depend on each other, as numbered by `Grouping.units`. Where rows
are independent, each is a unit of its own. With A the inverse of the regularised Gram matrix and y the targets, the
errors on a unit U of the fit to all other rows are `inv(A[U, U]) @ (A @ y)[U]`.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import scipy.linalg
from numpy.typing import DTypeLike


def members_by_size(units: np.ndarray) -> list[np.ndarray]:
    """Group units by their size, so that those of one size can be solved as a batch.

    Args:
        units: (rows,), an integer that is equal within a unit.

    Returns:
        For each size that occurs, the row indices of the units of that size, as (units, size).
    """
    order = np.argsort(units, kind="stable")
    _, firsts, sizes = np.unique(units[order], return_index=True, return_counts=True)
    return [order[firsts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def left_out_residuals(precision: np.ndarray, weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Compute the leave-one-out errors of a regression that has been fitted with one penalty.

    Args:
        precision: (rows, rows), the inverse of the regularised Gram matrix.
        weights: (rows, targets), the dual weights `precision @ y`.
        units: (rows,), an integer that is equal within a unit.

    Returns:
        (rows, targets): each row's target less its prediction from the other units.
    """
    errors = np.empty_like(weights)
    for rows in members_by_size(units):
        errors[rows] = np.linalg.solve(precision[rows[:, :, None], rows[:, None]], weights[rows])
    return errors


class GramSpectrum:
    """The eigendecomposition of a Gram matrix, which gives leave-one-out errors for any penalty with no inversion.

    Args:
        gram: (rows, rows), positive semi-definite.
        dtype: the precision in which errors are computed.
    """

    def __init__(self, gram: np.ndarray, dtype: DTypeLike = np.float64) -> None:
        values, vectors = scipy.linalg.eigh(gram, driver="evd")
        self.values = np.maximum(values, 0).astype(dtype, copy=False)
        self.vectors = vectors.astype(dtype, copy=False)

    def left_out_residuals(
        self, y: np.ndarray, penalties: Iterable[float], members: list[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Compute the leave-one-out errors on some units, for each penalty in turn.

        Args:
            y: (rows, targets), centred, with no missing values.
            penalties: the values to add to the diagonal of the Gram matrix.
            members: the units to leave out, as from `members_by_size`.

        Yields:
            (rows of those units, targets), in the order of `np.concatenate(members, axis=None)`.
        """
        projected = self.vectors.T @ y.astype(self.vectors.dtype, copy=False)
        batches = [self.vectors[rows] for rows in members]
        for penalty in penalties:
            inverse_values = 1 / (self.values + self.values.dtype.type(penalty))
            errors = []
            for vectors in batches:
                n_units, size, n_rows = vectors.shape
                scaled = vectors * inverse_values
                weights = (scaled.reshape(-1, n_rows) @ projected).reshape(n_units, size, -1)
                blocks = scaled @ vectors.mT
                solved = weights / blocks if size == 1 else np.linalg.solve(blocks, weights)
                errors.append(solved.reshape(n_units * size, -1))
            yield np.vstack(errors)
