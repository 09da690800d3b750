"""Infer the gaps of standardised tables under the factor model that is being started, by expectation-maximisation."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg

from mvh._folds import Grouping
from mvh._rows import alike
from mvh.training.starts.factor_start import FactorStart

_FOLDS = 4


def completed_tables(
    tables: Sequence[np.ndarray], grouping: Grouping, fit: Callable[[list[np.ndarray]], FactorStart]
) -> list[np.ndarray]:
    """The tables with no gaps. If there were many, each row appears twice: the first copies, then the second.

    A gap holds its conditional mean plus a draw of its error in one copy, and minus that draw in the other. Means
    alone would understate the covariances, and single draws would add noise to those with the observed entries.
    Each row is inferred from a fit to other rows, since a flexible fit to its own filling would give that back.
    """
    joined = np.hstack(tables)
    gaps, edges = np.isnan(joined), np.cumsum([table.shape[1] for table in tables])[:-1]
    share = max(np.isnan(table).mean() for table in tables)
    if share < 0.01 or len(joined) < 4 * _FOLDS:
        return np.split(np.nan_to_num(joined), edges, axis=1)

    both, rng = np.stack([np.nan_to_num(joined)] * 2), np.random.default_rng(0)
    folds = grouping.fold_numbers(_FOLDS)
    for turn in range(_FOLDS * (1 if share < 0.1 else 2 if share < 0.4 else 3)):
        fold = folds == turn % _FOLDS
        if not fold.any():  # There are fewer groups than folds.
            continue
        others = both[:, ~fold].reshape(-1, joined.shape[1])
        centre = others.mean(axis=0)
        loadings, noise = fit(np.split(others - centre, edges, axis=1)).joined()
        rows = np.flatnonzero(fold & gaps.any(axis=1))
        mean, error = _conditional(loadings, noise, joined[rows] - centre, rng)
        both[:, rows] = centre + mean + np.stack([error, -error])
    return np.split(both.reshape(-1, joined.shape[1]), edges, axis=1)


def _conditional(
    loadings: np.ndarray, noise: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Under N(0, LL' + diag(noise)): the rows with their gaps at their means, and a draw of those means' errors."""
    scale, gaps = np.sqrt(noise), np.isnan(rows)
    unit = loadings / scale[:, None]
    # In units of the noise the precision is I - GG'.
    g = linalg.solve_triangular(np.linalg.cholesky(np.eye(unit.shape[1]) + unit.T @ unit), unit.T, lower=True).T
    # A draw from the model, less its own prediction from the same entries, is a draw of the error.
    draws = rng.normal(size=(len(rows), unit.shape[1])) @ unit.T + rng.normal(size=rows.shape)
    values = np.where(gaps, 0, np.stack([rows / scale, draws]))
    fields = values @ g
    for members in alike(gaps):
        columns = np.flatnonzero(gaps[members[0]])
        part, field = g[columns], fields[:, members].reshape(-1, g.shape[1]).T
        if len(part) < part.shape[1]:  # Solve among the gaps or among the factors, whichever are fewer.
            means = np.linalg.solve(np.eye(len(part)) - part @ part.T, part @ field)
        else:
            means = part @ np.linalg.solve(np.eye(part.shape[1]) - part.T @ part, field)
        values[:, members[:, None], columns] = means.T.reshape(2, len(members), -1)
    return values[0] * scale, np.where(gaps, draws - values[1], 0) * scale
