"""Decompositions that never form a matrix larger than the data."""

import numpy as np
import scipy.linalg

from mvh.zoo.baselines.sameness import column_order


def thin_svd(x: np.ndarray, at_most: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`u, s, v` with `x = (u * s) @ v.T`, largest first, through the smaller Gram matrix. Null directions are cut."""
    if x.shape[1] > x.shape[0]:
        v, s, u = thin_svd(x.T, at_most)
        return u, s, v
    values, vectors = scipy.linalg.eigh(x.T @ x, driver="evd")
    keep = np.flatnonzero(values > max(1e-12 * values.max(initial=0), 1e-30))[::-1][:at_most]
    s, v = np.sqrt(values[keep]), vectors[:, keep]
    return x @ v / s, s, v


def signal_rank(x: np.ndarray, seed: int) -> int:
    """How many principal components of centred data exceed those of the same data with each column shuffled."""
    x = x / np.maximum(x.std(axis=0), 1e-12)
    values = thin_svd(x)[1]
    null = thin_svd(np.random.default_rng(seed).permuted(x[:, column_order(x)], axis=0))[1]
    return int(np.sum(values > null.max(initial=0)))


def padded(matrix: np.ndarray, width: int) -> np.ndarray:
    """The first `width` columns, with zeros in place of any that are lacking."""
    return np.pad(matrix[:, :width], ((0, 0), (0, max(0, width - matrix.shape[1]))))
