"""Reduce each view to its leading principal components, the basis in which the factor mixture is estimated.

This is the part of the estimate whose cost grows fastest with the data, so for a large view it runs on JAX's default
device, in float32. All that follows works on at most `MAX_COMPONENTS_IN_ALL` dimensions.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.extmath import randomized_svd

from mvh.extend import quick_jit
from mvh.zoo._linalg import fill

MAX_COMPONENTS = 256
"""The most principal components that are kept of one view."""
MAX_COMPONENTS_IN_ALL = 1280
"""The most that are kept of all views together."""
_LEAST_DEVICE_WORK = 2e9
"""From this many multiplications, an analysis repays the time to compile it for JAX's device."""
_POWER_ITERATIONS = 3
_OVERSAMPLING = 10


@dataclasses.dataclass(frozen=True)
class Components:
    """The leading principal components of several centred views, concatenated.

    Attributes:
        axes: for each view, its orthonormal principal axes, (columns, components of the view).
        scores: (rows, all components), the coordinates of the rows along those axes.
        covariance: (all components, all components), of the scores. Each view's own block is diagonal.
        spans: for each view, the slice of all components that belongs to it.
        residual_variance: for each view, the variance that its components don't capture, summed over its columns.
    """

    axes: list[np.ndarray]
    scores: np.ndarray
    covariance: np.ndarray
    spans: list[slice]
    residual_variance: list[float]

    def project(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Return the scores, (rows, all components), of other centred rows of the same views."""
        return np.hstack([table @ axes for table, axes in zip(tables, self.axes, strict=True)])

    def shrink_cross_covariance(self, matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Shrink the blocks of a covariance that lie between views, and leave each view's own block as it is.

        The result is positive semi-definite if, within each view, the block is diagonal or `kept` is constant.

        Args:
            matrix: (all components, all components).
            kept: (all components,), in [0, 1]. An entry (i, j) between views is multiplied by `kept[i] * kept[j]`.
        """
        shrunk = matrix * kept * kept[:, None]
        for span in self.spans:
            shrunk[span, span] = matrix[span, span]
        return shrunk


def principal_components(tables: Sequence[np.ndarray], most: int = MAX_COMPONENTS_IN_ALL) -> Components:
    """Run a principal component analysis of each view.

    Args:
        tables: for each view, (rows, columns), centred and with no missing values.
        most: the most components of all the views together.

    Returns:
        As many components of each as `MAX_COMPONENTS` and `most` allow.
    """
    limit = MAX_COMPONENTS
    while limit > 1 and sum(min(*table.shape, limit) for table in tables) > most:
        limit -= 1
    analyses = [_axes_and_scores(table, min(*table.shape, limit)) for table in tables]
    axes = [own for own, _ in analyses]
    scores = np.hstack([own for _, own in analyses])
    edges = np.cumsum([0, *(own.shape[1] for own in axes)]).tolist()
    spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
    residual_variances = [
        max(np.einsum("ij,ij->", table, table) - np.sum(scores[:, span] ** 2), 0) / len(table)
        for table, span in zip(tables, spans, strict=True)
    ]
    return Components(axes, scores, scores.T @ scores / len(scores), spans, residual_variances)


def column_weights(tables: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Find weights that give the columns of each view about equal noise variance.

    A column's noise is estimated as the fraction of its variance that a few leading principal components of all the
    views together leave unexplained.

    Args:
        tables: for each view, (rows, columns), standardised. Missing values count as zero.

    Returns:
        For each view, (columns,), with a mean square of 1.
    """
    joined = fill(np.hstack(tables, dtype=np.float32), 0)
    count = min(10, len(joined) // 8, joined.shape[1] // 4)
    explained = np.sum((randomized_svd(joined, count, random_state=0)[0].T @ joined) ** 2, axis=0) if count else 0
    noise = np.maximum(1 - explained / np.maximum(np.sum(joined**2, axis=0), 1e-12), 0.1).astype(float)
    precisions = np.split(1 / noise, np.cumsum([table.shape[1] for table in tables])[:-1])
    return [np.sqrt(precision / precision.mean()) for precision in precisions]


def _axes_and_scores(table: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find `count` principal axes, (columns, count), and the rows' scores on them, (rows, count)."""
    if table.size * min(table.shape) < _LEAST_DEVICE_WORK:
        axes = _leading_axes(np, table, count)
        return axes, table @ axes
    axes, scores = _analyse_on_device(table.astype(np.float32), count)
    return np.asarray(axes, float), np.asarray(scores, float)


@functools.partial(quick_jit, static_argnums=1)
@jax.default_matmul_precision("highest")
def _analyse_on_device(table: Any, count: int) -> tuple[Any, Any]:
    is_large = min(table.shape) > 6 * MAX_COMPONENTS
    axes = _randomised_axes(table, count) if is_large else _leading_axes(jnp, table, count)
    return axes, table @ axes


def _randomised_axes(table: Any, count: int) -> Any:
    """Find principal axes by subspace iteration (Halko, Martinsson and Tropp 2011), without either Gram matrix.

    The random directions are those of scikit-learn's `randomized_svd`. A fit that resumes from a checkpoint repeats
    its choice of sizes, so other directions could leave an old checkpoint with sizes that no longer match.
    """
    is_wide = table.shape[0] < table.shape[1]
    tall = table.T if is_wide else table
    directions = np.random.RandomState(0).normal(size=(tall.shape[1], count + _OVERSAMPLING))
    basis = jnp.linalg.qr(tall @ directions.astype(table.dtype))[0]
    for _ in range(_POWER_ITERATIONS):
        basis = jnp.linalg.qr(tall @ jnp.linalg.qr(tall.T @ basis)[0])[0]
    reduced = basis.T @ tall
    return basis @ _leading_axes(jnp, reduced.T, count) if is_wide else _leading_axes(jnp, reduced, count)


def _leading_axes(xp: Any, table: Any, count: int) -> Any:
    """Find `count` principal axes from the smaller Gram matrix. `xp` is `numpy` or `jax.numpy`."""
    n_rows, n_columns = table.shape
    if n_columns <= n_rows:
        return xp.linalg.eigh(table.T @ table)[1][:, ::-1][:, :count]
    return xp.linalg.qr(table.T @ _leading_axes(xp, table.T, count))[0]
