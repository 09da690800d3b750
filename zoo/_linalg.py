"""NumPy routines on matrices that several models of the zoo use. NaN marks a missing value where one is allowed."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg


def fill(x: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Return a copy of `x` whose missing values are taken from `values`, which is broadcast against it."""
    return np.where(np.isnan(x), values, x)


def column_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of each column's observed entries. A column with none gets 0 and 1."""
    observed = ~np.isnan(x)
    count = observed.sum(axis=0)
    mean = np.sum(x, axis=0, where=observed, dtype=np.float64) / np.maximum(count, 1)
    variance = np.sum((x - mean) ** 2, axis=0, where=observed) / np.maximum(count, 1)
    return mean, np.where(count > 0, variance, 1.0)


def padded(matrix: np.ndarray, n_columns: int) -> np.ndarray:
    """Cut a matrix to `n_columns` columns, or extend it to that many with zeros."""
    return np.pad(matrix[:, :n_columns], ((0, 0), (0, max(0, n_columns - matrix.shape[1]))))


def evenly_spaced(n: int, at_most: int) -> np.ndarray:
    """Return up to `at_most` evenly spaced indices in `range(n)`."""
    count = min(n, at_most)
    return np.arange(count) * n // max(1, count)


def chunks(n_rows: int, numbers_per_row: int, budget: int = 2**22) -> Iterator[slice]:
    """Split `n_rows` rows into slices that each need memory for about `budget` numbers."""
    step = max(1, budget // max(1, numbers_per_row))
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a positive definite matrix through its Cholesky factor."""
    upper = whitener(matrix)
    return upper @ upper.T


def leading_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` largest eigenvalues of a symmetric matrix, clipped at zero, and their vectors as columns."""
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1][:count], 0.0), vectors[:, ::-1][:, :count]


def matrix_power(matrix: np.ndarray, power: float, floor: float = 1e-12) -> np.ndarray:
    """Raise a symmetric matrix to a real power, after clipping its eigenvalues from below at `floor`."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, floor) ** power @ vectors.T


def floored(matrix: np.ndarray, floor: float) -> np.ndarray:
    """Clip a symmetric matrix's eigenvalues from below. A Cholesky factor shows cheaply if none needs it."""
    try:
        np.linalg.cholesky(matrix - floor * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return matrix_power(matrix, 1.0, floor)
    return matrix


def whitener(matrix: np.ndarray) -> np.ndarray:
    """Return the upper-triangular U with `U.T @ matrix @ U` the identity, for a positive definite matrix."""
    return scipy.linalg.lapack.dtrtri(np.linalg.cholesky(matrix).T, overwrite_c=True)[0]


def thin_svd(x: np.ndarray, at_most: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute a singular value decomposition from the smaller Gram matrix, which is never larger than `x`.

    Args:
        x: (rows, columns), with no missing values.
        at_most: the most singular values to keep. Those that are numerically zero are always dropped.

    Returns:
        `u` (rows, rank), `s` (rank,) in decreasing order, and `v` (columns, rank), with `x = (u * s) @ v.T`.
    """
    if x.shape[1] > x.shape[0]:
        v, s, u = thin_svd(x.T, at_most)
        return u, s, v
    values, vectors = scipy.linalg.eigh(x.T @ x, driver="evd")
    keep = np.flatnonzero(values > max(1e-12 * values.max(initial=0), 1e-30))[::-1][:at_most]
    s = np.sqrt(values[keep])
    v = vectors[:, keep]
    return x @ v / s, s, v


def factor_signs(loadings: np.ndarray) -> np.ndarray:
    """Return, for each factor, the sign that makes the sum of its cubed loadings positive.

    A factor's sign is not identified, and this convention doesn't depend on the order of the columns. `loadings` is
    (columns, factors), and must be in standardised units for the signs not to depend on the columns' units either.
    """
    return np.where((loadings**3).sum(axis=0) < 0, -1.0, 1.0)


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the mean squared difference between each row of `a` and each row of `b`, as (len(a), len(b)).

    The mean is over the columns that are observed in both rows. It is infinite if there are none.
    """
    if not (np.isnan(a).any() or np.isnan(b).any()):
        return np.maximum((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T, 0) / a.shape[1]
    in_a = 1.0 - np.isnan(a)
    in_b = 1.0 - np.isnan(b)
    a = fill(a, 0.0)
    b = fill(b, 0.0)
    total = np.maximum(a**2 @ in_b.T + in_a @ (b**2).T - 2 * a @ b.T, 0)
    count = in_a @ in_b.T
    return np.divide(total, count, out=np.full_like(total, np.inf), where=count > 0)


def nearest(x: np.ndarray, train: np.ndarray, k: int, units: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Find the `k` nearest training rows of each row, by `squared_distances`.

    Distances get a small offset and are rounded to float32, and ties go to the earlier training row. So rounding
    errors, which vary with the batch, don't decide between rows that are equally far.

    Args:
        x: (rows, columns), the queries.
        train: (training rows, columns).
        k: the number of neighbours. It is cut to the number of training rows.
        units: for cross-validation, an integer for each training row. `x` must then be the first training rows, and
            each is taken to be infinitely far from the rows of its own unit.

    Returns:
        The neighbours' indices and their mean squared distances, both (rows, k), nearest first.
    """
    k = min(k, len(train))
    offset = 1e-6 * column_moments(train[:1000])[1].mean() + 1e-30
    keys = np.empty((len(x), k), np.int64)
    for part in chunks(len(x), len(train)):
        squared = squared_distances(x[part], train)
        if units is not None:
            squared[units[: len(x)][part, None] == units] = np.inf
        # Positive floats sort as their bits do, so one integer key holds the distance and, below it, the index.
        bits = (squared + offset).astype(np.float32).view(np.int32)
        all_keys = bits.astype(np.int64) << 32 | np.arange(len(train))
        keys[part] = np.sort(np.partition(all_keys, k - 1, axis=1)[:, :k], axis=1)
    return keys & 0xFFFFFFFF, (keys >> 32).astype(np.int32).view(np.float32).astype(np.float64)
