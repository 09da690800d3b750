"""Prepare training rows that have missing values for the factor mixture's estimator, which needs complete tables.

Missing entries are imputed by stochastic expectation-maximisation under the factor model itself. A target that only
some rows have is handled first: the labelled rows are kept in the sample, and the target of the others is predicted
by semi-supervised regression.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from mvh import Family, Gaussian
from mvh.extend import Encoded, Grouping, one_blas_thread, summary
from mvh.zoo._gaussian import conditional_means
from mvh.zoo._linalg import chunks
from mvh.zoo.factor_mixture.energy import n_classes
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Smoothing, fit_factors
from mvh.zoo.factor_mixture.propagation import calibrated, propagate
from mvh.zoo.factor_mixture.scaling import standardised

_IMPUTATION_FOLDS = 4
_ROWS_PER_CLASS = 20
"""A sample has this many rows of each class of the target, if the data does."""
_CELLS_PER_READ = 2**18
"""How much of a streamed block is read at a time."""


def imputed_tables(
    tables: Sequence[np.ndarray], grouping: Grouping, fit: Callable[[list[np.ndarray]], FactorEstimate]
) -> list[np.ndarray]:
    """Impute missing values with antithetic draws from their conditional distribution.

    Each row is copied twice. A missing value is its conditional mean plus a draw of the error in one copy, and minus
    the same draw in the other. Means alone would understate the variances, and single draws would add noise to the
    covariances with the observed entries. Each row is imputed by a model fitted to other folds, since a flexible model
    would only reproduce the imputations that it was fitted to.

    Args:
        tables: for each view, (rows, columns), standardised, with NaN for missing values.
        grouping: which rows must fall in the same fold.
        fit: estimates a factor model from centred, complete tables.

    Returns:
        For each view, (2 * rows, columns): all the first copies, then all the second. If there are very few missing
        values or very few rows, it is (rows, columns) instead, with zeros for the missing values.
    """
    joined = np.hstack(tables)
    edges = np.cumsum([table.shape[1] for table in tables])[:-1]
    missing_fraction = max(np.isnan(table).mean() for table in tables)
    if missing_fraction < 0.01 or len(joined) < 4 * _IMPUTATION_FOLDS:
        return np.split(np.nan_to_num(joined), edges, axis=1)

    incomplete = np.isnan(joined).any(axis=1)
    copies = np.stack([np.nan_to_num(joined)] * 2)
    rng = np.random.default_rng(0)
    fold_numbers = grouping.fold_numbers(_IMPUTATION_FOLDS)
    n_sweeps = 1 if missing_fraction < 0.1 else 2 if missing_fraction < 0.4 else 3
    for step in range(n_sweeps * _IMPUTATION_FOLDS):
        fold = fold_numbers == step % _IMPUTATION_FOLDS
        if not fold.any():  # There are fewer groups than folds.
            continue
        others = copies[:, ~fold].reshape(-1, joined.shape[1])
        centre = others.mean(axis=0)
        loadings, noise = fit(np.split(others - centre, edges, axis=1)).joined()
        rows = np.flatnonzero(fold & incomplete)
        mean, error = _means_and_errors(loadings, noise, joined[rows] - centre, rng)
        copies[:, rows] = centre + mean + np.stack([error, -error])
    return np.split(copies.reshape(-1, joined.shape[1]), edges, axis=1)


def _means_and_errors(
    loadings: np.ndarray, noise: np.ndarray, x: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Condition `N(0, loadings @ loadings.T + diag(noise))` on the observed entries of each row.

    Returns:
        The rows with their missing values at the conditional means, and one draw of the errors of those means, which
        is zero at observed entries. Both are (rows, columns).
    """
    scale = np.sqrt(noise)
    whitened = loadings / scale[:, None]
    n_factors = loadings.shape[1]
    # In units of the noise, the precision is I - root @ root.T, by the Woodbury identity.
    cholesky = np.linalg.cholesky(np.eye(n_factors) + whitened.T @ whitened)
    root = linalg.solve_triangular(cholesky, whitened.T, lower=True).T
    # Matheron's rule: a draw from the model, less its own prediction from the same entries, is a draw of the error.
    draws = rng.normal(size=(len(x), n_factors)) @ whitened.T + rng.normal(size=x.shape)
    masked_draws = np.where(np.isnan(x), np.nan, draws)
    means, predicted_draws = conditional_means(root, np.stack([x / scale, masked_draws]))
    return means * scale, (draws - predicted_draws) * scale


class Completed(NamedTuple):
    """Training rows in which the target has been filled in.

    Attributes:
        data: the blocks. On unlabelled rows the target holds its expected value, which for a class label is the
            probability of each class.
        variances: for each Gaussian block of the target, the variance by which its columns fall short, because
            expected values vary less than real ones.
        score: the leave-one-out R squared on the labelled rows, or None if nothing was filled in.
    """

    data: dict[str, np.ndarray]
    variances: dict[str, np.ndarray]
    score: float | None


@one_blas_thread()
def complete_target(views: Mapping[str, Family], data: dict[str, np.ndarray], target: Sequence[str]) -> Completed:
    """Fill in the target on the rows that have none of it. Other missing values are left as they are.

    Args:
        views: the family of each visible block, the target's included.
        data: block -> (rows, *shape), with NaN for missing values.
        target: the names of the target's blocks. It may be empty.

    Returns:
        The completed rows. They are `data` itself if all of the rows are labelled, or none.
    """
    if not target:
        return Completed(data, {}, None)
    labelled = _any_observed([data[name] for name in target])
    if labelled.all() or not labelled.any():
        return Completed(data, {}, None)
    inputs = {name: family for name, family in views.items() if name not in target}
    grouping = Encoded(data).grouping
    tables = _roughly_imputed([table for table, *_ in standardised(inputs, data)], grouping)

    expected = {}
    variances = {}
    if len(target) == 1 and n_classes(views[target[0]]):
        (name,) = target
        result = calibrated(propagate(tables, as_class_probabilities(data[name]), np.flatnonzero(labelled), grouping))
        expected[name] = result.predictions[:, -views[name].size :]
    else:
        joined = np.hstack([data[name].reshape(len(labelled), -1) for name in target])
        moments = summary(joined)
        scale = np.where(moments.std > 0, moments.std, 1)
        result = propagate(tables, np.nan_to_num((joined - moments.mean) / scale), np.flatnonzero(labelled), grouping)
        predictions = result.predictions * scale + moments.mean
        lost_variance = np.mean(~labelled) * np.mean((result.truth - result.left_out) ** 2, axis=0) * scale**2
        edges = np.cumsum([views[name].size for name in target])[:-1]
        blocks = zip(target, np.split(predictions, edges, axis=1), np.split(lost_variance, edges), strict=True)
        for name, values, variance in blocks:
            observed = summary(data[name])
            if isinstance(views[name], Gaussian):  # A column that is never observed stays missing.
                expected[name] = np.where(np.isnan(observed.low.ravel()), np.nan, values)
                variances[name] = variance
            else:
                expected[name] = values.clip(observed.low.ravel(), observed.high.ravel())

    filled = {name: data[name].copy() for name in target}
    for name, block in filled.items():
        block[~labelled] = expected[name][~labelled].reshape(-1, *block.shape[1:])
    return Completed(data | filled, variances, result.r_squared())


def _roughly_imputed(tables: list[np.ndarray], grouping: Grouping) -> list[np.ndarray]:
    """Fill missing values with their means under an untuned factor model, and centre the tables.

    If they were filled with zeros, rows that lack the same view would be each other's nearest neighbours.
    """
    smoothing = Smoothing(cross_view=(1.0,) * len(tables), shrinkage=0.3)
    n_private = [min(16, table.shape[1]) for table in tables]
    copies = imputed_tables(tables, grouping, lambda part: fit_factors(part, smoothing, 24, n_private, 0))
    means = [x.reshape(-1, *table.shape).mean(axis=0) for x, table in zip(copies, tables, strict=True)]
    return [x - x.mean(axis=0) for x in means]


def as_class_probabilities(label: np.ndarray) -> np.ndarray:
    """Return a binary or categorical block as class probabilities, (rows, classes). A binary one has two classes."""
    flat = label.reshape(len(label), -1).astype(float)
    return np.hstack([1 - flat, flat]) if flat.shape[1] == 1 else flat


def target_sample(views: Mapping[str, Family], data: Mapping[str, Any], target: Sequence[str]) -> dict[str, np.ndarray]:
    """Sample rows as `Encoded.sample` does, but take labelled rows first, and some of each class however rare it is.

    Args:
        views: the family of each visible block.
        data: block -> (rows, *shape), as arrays or streams.
        target: the names of the target's blocks.

    Returns:
        Block -> (sampled rows, *shape), as arrays.
    """
    encoded = Encoded(data)
    size = encoded.sample_size()
    if size == encoded.n_rows:
        return encoded.take(np.arange(size))
    rows = np.union1d(Encoded(data).observed_rows(target, size - 1), _first_rows_of_each_class(views, data, target))[
        :size
    ]
    return encoded.take(np.union1d(rows, encoded.sample_positions(size - len(rows))))


def _first_rows_of_each_class(
    views: Mapping[str, Family], data: Mapping[str, Any], target: Sequence[str]
) -> np.ndarray:
    """Find the indices of the first few rows of each class. There are none unless the target is a class label."""
    count = n_classes(views[target[0]]) if len(target) == 1 else 0
    if not count:
        return np.zeros(0, int)
    label = data[target[0]]
    by_class = [np.zeros(0, int)] * count
    for part in chunks(len(label), count, _CELLS_PER_READ):
        one_hot = as_class_probabilities(label[part])
        for c in range(count):
            by_class[c] = np.r_[by_class[c], part.start + np.flatnonzero(one_hot[:, c] == 1)][:_ROWS_PER_CLASS]
    return np.concatenate(by_class)


def _any_observed(blocks: list[np.ndarray]) -> np.ndarray:
    """Return a mask of the rows in which any entry of these blocks is observed."""
    return np.any([~np.isnan(x).reshape(len(x), -1).all(axis=1) for x in blocks], axis=0)
