"""Loadings, noise and prototypes for a model of shared and private Gaussian factors."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse

from mvh.training.starts.components import column_weights, principal_components
from mvh.training.starts.mixture import (
    Smoothing,
    outside_variance,
    private_factors,
    shared_directions,
    shared_factors,
    smoothed_mixture,
)
from mvh.training.starts.prototypes import class_prototypes, find_prototypes


@dataclasses.dataclass(frozen=True)
class FactorStart:
    """`view = shared c + private h + N(0, noise)`, with `h ~ N(0, I)` and `c ~ sum_k weights[k] N(centres[k], I)`."""

    shared: list[np.ndarray]
    private: list[np.ndarray]
    noise: list[np.ndarray]
    weights: np.ndarray
    centres: np.ndarray
    members: sparse.csr_array | None
    """Which rows each prototype averages."""
    chances: np.ndarray | None = None
    """(prototypes, classes), if the rows have labels."""

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        """The loadings of all columns on all factors, shared ones first, and the noise of all columns."""
        return np.hstack([np.vstack(self.shared), linalg.block_diag(*self.private)]), np.concatenate(self.noise)


def fit_factors(
    tables: Sequence[np.ndarray],
    smoothing: Smoothing,
    n_shared: int,
    n_private: Sequence[int],
    n_prototypes: int,
    labels: np.ndarray | None = None,
) -> FactorStart:
    """Fit centred, standardised, complete tables. Factors that the data cannot fill get zero loadings.

    With `labels`, each row's chances of some classes, prototypes keep to one class each.
    """
    weights = column_weights(tables)
    tables = [table * w for table, w in zip(tables, weights, strict=True)]
    components = principal_components(tables)
    near = smoothing.neighbours, smoothing.dimensions
    if labels is None:
        prototypes = find_prototypes(components, n_prototypes, *near) if n_prototypes else None
    else:
        prototypes = class_prototypes(components, labels, n_prototypes, *near)
    mixture, floor = smoothed_mixture(components, smoothing, prototypes), smoothing.shrinkage / 2
    factors = shared_factors(components, mixture, *shared_directions(components, mixture, n_shared, floor))

    shared, private, noise = [], [], []
    for view, (table, axes, rest) in enumerate(zip(tables, components.axes, factors.rest, strict=True)):
        outside = outside_variance(components, smoothing, view)
        shared.append(axes @ factors.loadings[components.spans[view]])
        private.append(axes @ private_factors(rest, n_private[view], len(axes), outside, floor)[0])
        variance = (1 - smoothing.shrinkage) * np.mean(table**2, axis=0) + smoothing.shrinkage
        noise.append(np.maximum(variance - np.sum(shared[-1] ** 2, axis=1) - np.sum(private[-1] ** 2, axis=1), floor))

    # Choose the basis in which the factors are uncorrelated, both over the rows and given one row, strongest first.
    information = np.zeros_like(factors.within)
    for view, (a, b, psi) in enumerate(zip(shared, private, noise, strict=True)):
        private[view] = b = b @ np.linalg.eigh(b.T / psi @ b)[1][:, ::-1]
        cross = b.T / psi @ a
        information += a.T / psi @ a - cross.T @ np.linalg.solve(np.eye(len(cross)) + b.T / psi @ b, cross)
    turn = np.linalg.eigh(information + np.linalg.inv(factors.within))[1][:, ::-1]
    upper = linalg.cholesky((turn.T @ factors.within @ turn)[::-1, ::-1], lower=True)[::-1, ::-1]
    shared = [a @ turn @ upper / w[:, None] for a, w in zip(shared, weights, strict=True)]
    private = [b / w[:, None] for b, w in zip(private, weights, strict=True)]
    signs = _signs(np.vstack(shared))
    return FactorStart(
        [_padded(a * signs, n_shared) for a in shared],
        [_padded(b * _signs(b), count) for b, count in zip(private, n_private, strict=True)],
        [psi / w**2 for psi, w in zip(noise, weights, strict=True)],
        factors.weights,
        _padded(np.linalg.solve(upper, turn.T @ factors.centres.T).T * signs, n_shared),
        prototypes.members if prototypes else None,
        mixture.chances,
    )


def _signs(loadings: np.ndarray) -> np.ndarray:
    """For each factor, the sign that makes the sum of its cubed loadings positive, whatever the columns' order."""
    return np.where(np.sum(loadings**3, axis=0) < 0, -1.0, 1.0)


def _padded(matrix: np.ndarray, columns: int) -> np.ndarray:
    return np.pad(matrix, ((0, 0), (0, columns - matrix.shape[1])))
