"""Conditioning a Gaussian with low-rank plus diagonal covariance on the observed entries of rows, in NumPy.

`conditional_means` gives only the means of the missing entries, and is cheap when a row has few of them, whatever
the rank. `factor_posteriors` gives the whole posterior of the factors, from which variances, samples and the
likelihood follow. Neither forms a matrix of columns by columns. Missing values are NaN, and rows with the same
pattern of them share a factorisation.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mvh.extend import group_by_mask
from mvh.zoo._linalg import chunks, fill


def conditional_means(root: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Fill in missing values under a zero-mean Gaussian whose precision is proportional to `I - root @ root.T`.

    Args:
        root: (columns, rank), with singular values below 1.
        x: (rows, columns), or (tables, rows, columns) for several tables in which the same entries are missing.

    Returns:
        A copy of `x` with each missing value replaced by its mean given the row's observed entries.
    """
    tables = x if x.ndim == 3 else x[None]
    missing = np.isnan(tables[0])
    filled = fill(tables, 0.0)
    projected = filled @ root
    rank = root.shape[1]
    for rows in group_by_mask(missing):
        columns = np.flatnonzero(missing[rows[0]])
        part = root[columns]
        stacked = np.concatenate(projected[:, rows]).T
        # The two forms are equal, by the push-through identity. Solve the smaller system.
        if len(columns) < rank:
            means = np.linalg.solve(np.eye(len(columns)) - part @ part.T, part @ stacked)
        else:
            means = part @ np.linalg.solve(np.eye(rank) - part.T @ part, stacked)
        filled[:, rows[:, None], columns] = means.T.reshape(len(tables), len(rows), len(columns))
    return filled.reshape(x.shape)


class FactorPosterior(NamedTuple):
    """The Gaussian posterior of the factors, for a batch of missingness patterns that have equally many rows each.

    Attributes:
        rows: (patterns, rows per pattern), the indices of the rows.
        precision: (patterns, factors, factors).
        information: (patterns, rows per pattern, factors), the precision times the mean.
    """

    rows: np.ndarray
    precision: np.ndarray
    information: np.ndarray

    def means(self) -> np.ndarray:
        """Return the posterior means, (patterns, rows per pattern, factors)."""
        return np.linalg.solve(self.precision, self.information.mT).mT


def factor_posteriors(loadings: np.ndarray, noise: np.ndarray, x: np.ndarray) -> Iterator[FactorPosterior]:
    """Compute the posterior of z in `x = loadings @ z + N(0, diag(noise))`, where z is standard normal.

    Args:
        loadings: (columns, factors).
        noise: (columns,), the noise variances.
        x: (rows, columns).

    Yields:
        Batches of bounded size, which together cover each row once.
    """
    n_columns, n_factors = loadings.shape
    missing = np.isnan(x)
    information = fill(x, 0.0) @ (loadings / noise[:, None])
    # The last row, of zeros, pads lists of columns to a common length.
    whitened = np.vstack([loadings / np.sqrt(noise)[:, None], np.zeros(n_factors)])
    full_gram = whitened.T @ whitened

    batches: dict[tuple[int, bool], list[np.ndarray]] = {}
    for group in group_by_mask(missing):
        mostly_observed = 2 * missing[group[0]].sum() < n_columns
        batches.setdefault((len(group), mostly_observed), []).append(group)
    for (group_size, mostly_observed), groups in batches.items():
        for part in chunks(len(groups), n_factors * (n_columns + n_factors + group_size)):
            rows = np.stack(groups[part])
            # Sum over the missing columns or over the observed ones, whichever are fewer.
            summed = missing[rows[:, 0]] == mostly_observed
            columns = np.sort(np.where(summed, np.arange(n_columns), n_columns), axis=1)
            taken = whitened[columns[:, : summed.sum(axis=1).max()]]
            gram = taken.mT @ taken
            precision = np.eye(n_factors) + (full_gram - gram if mostly_observed else gram)
            yield FactorPosterior(rows, precision, information[rows])
