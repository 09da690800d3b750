"""Each view in its own principal components, where the rest of the factor start does its work."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack
from sklearn.utils.extmath import randomized_svd

MAX_COMPONENTS = 256
MAX_COMPONENTS_IN_ALL = 1280


@dataclasses.dataclass(frozen=True)
class Components:
    """The leading components of several centred tables, side by side."""

    axes: list[np.ndarray]
    """Per view, (columns, components), orthonormal."""
    scores: np.ndarray
    """(rows, all components)."""
    covariance: np.ndarray
    spans: list[slice]
    """Where each view's components lie."""
    leftover: list[float]
    """Per view, the variance that its components miss, summed over the columns."""

    def project(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """The scores of other rows."""
        return np.hstack([table @ axes for table, axes in zip(tables, self.axes, strict=True)])

    def weaken_across_views(self, matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Scale a covariance between views by `kept` on both sides.

        It stays positive semi-definite if, within each view, either it is diagonal or `kept` is constant.
        """
        out = matrix * kept * kept[:, None]
        for span in self.spans:
            out[span, span] = matrix[span, span]
        return out


def principal_components(tables: Sequence[np.ndarray]) -> Components:
    """Reduce each table to its leading components, within the two limits above."""
    limit = MAX_COMPONENTS
    while limit > 1 and sum(min(*table.shape, limit) for table in tables) > MAX_COMPONENTS_IN_ALL:
        limit -= 1
    axes = [_leading_axes(table, min(*table.shape, limit)) for table in tables]
    scores = np.hstack([table @ a for table, a in zip(tables, axes, strict=True)])
    edges = np.cumsum([0, *(a.shape[1] for a in axes)]).tolist()
    spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
    leftover = [max(np.sum(t**2) - np.sum(scores[:, s] ** 2), 0) / len(t) for t, s in zip(tables, spans, strict=True)]
    return Components(axes, scores, scores.T @ scores / len(scores), spans, leftover)


def column_weights(tables: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Per view, weights of unit mean square that give the columns about equal noise.

    A column's noise is the share of it that a few leading components of all the views leave unexplained.
    """
    joined = np.nan_to_num(np.hstack(tables, dtype=np.float32))
    count = min(10, len(joined) // 8, joined.shape[1] // 4)
    explained = np.sum((randomized_svd(joined, count, random_state=0)[0].T @ joined) ** 2, axis=0) if count else 0
    noise = np.maximum(1 - explained / np.maximum(np.sum(joined**2, axis=0), 1e-12), 0.1).astype(float)
    parts = np.split(1 / noise, np.cumsum([table.shape[1] for table in tables])[:-1])
    return [np.sqrt(part / part.mean()) for part in parts]


def inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse of a positive definite matrix."""
    upper = lapack.dtrtri(np.linalg.cholesky(matrix).T, overwrite_c=True)[0]
    return upper @ upper.T


def leading_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest eigenvalues of a symmetric matrix, floored at zero, and their vectors."""
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1][:count], 0.0), vectors[:, ::-1][:, :count]


def matrix_power(matrix: np.ndarray, power: float, floor: float = 1e-12) -> np.ndarray:
    """A power of a symmetric matrix whose eigenvalues are first raised to `floor`."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, floor) ** power @ vectors.T


def _leading_axes(table: np.ndarray, count: int) -> np.ndarray:
    rows, columns = table.shape
    if min(rows, columns) > 6 * MAX_COMPONENTS:
        return randomized_svd(table, count, n_iter=3, random_state=0)[2].T
    if columns <= rows:
        return leading_eigenpairs(table.T @ table, count)[1]
    return np.linalg.qr(table.T @ leading_eigenpairs(table @ table.T, count)[1])[0]
