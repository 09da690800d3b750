"""Infer the gaps of standardised tables under the factor model that is being started, by expectation-maximisation.

Carry a target from the rows that have it to those that don't, by a Gaussian process over all the rows.

Its kernel is a sum: linear ones, a radial one, and diffusion on the graph of nearest neighbours (Smola and Kondor
2003). The labelled rows' marginal likelihood weighs them, so the graph counts only if the labels follow its clusters.

A sample of rows that keeps the few which have a target, and the target filled in for the others.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse, special
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph
from sklearn.utils.extmath import randomized_svd

from mvh._arrays import group_by_mask, one_blas_thread, pieces
from mvh._encoded import Encoded
from mvh._folds import Grouping, left_out_residuals, units_to_leave_out
from mvh._streams import summary
from mvh.families import Family, Gaussian
from mvh.zoo.factor_mixture.components import column_weights, inverse, principal_components
from mvh.zoo.factor_mixture.energy import n_classes
from mvh.zoo.factor_mixture.estimate import FactorEstimate, Smoothing, agreement, fit_factors
from mvh.zoo.factor_mixture.scaling import standardised

_FOLDS = 4


def completed_tables(
    tables: Sequence[np.ndarray], grouping: Grouping, fit: Callable[[list[np.ndarray]], FactorEstimate]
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
    for members in group_by_mask(gaps):
        columns = np.flatnonzero(gaps[members[0]])
        part, field = g[columns], fields[:, members].reshape(-1, g.shape[1]).T
        if len(part) < part.shape[1]:  # Solve among the gaps or among the factors, whichever are fewer.
            means = np.linalg.solve(np.eye(len(part)) - part @ part.T, part @ field)
        else:
            means = part @ np.linalg.solve(np.eye(part.shape[1]) - part.T @ part, field)
        values[:, members[:, None], columns] = means.T.reshape(2, len(members), -1)
    return values[0] * scale, np.where(gaps, draws - values[1], 0) * scale


_NEIGHBOURS, _MODES = 10, 96
_DIFFUSIONS = ((0.1, 1), (0.01, 1), (0.02, 2))
"""Each (a, p) is the kernel (Laplacian + a)^-p."""
_LEAST_ROWS_TO_WEIGH, _ROWS_TO_WEIGH, _MOST_ROWS = 20, 300, 2000
_USUAL_SHARPNESS = 8.0


class Spread(NamedTuple):
    """What the process expects of the target."""

    everywhere: np.ndarray
    """For every row."""
    truth: np.ndarray
    left_out: np.ndarray
    """For some labelled rows, their target, and what the other labels made of them."""


def spread(tables: Sequence[np.ndarray], target: np.ndarray, known: np.ndarray, grouping: Grouping) -> Spread:
    """Regress the `known` rows of a standardised target on complete, standardised tables."""
    components = principal_components([t * w for t, w in zip(tables, column_weights(tables), strict=True)])
    places = _unit(components.scores)
    features = [places, _unit(agreement(components, 64)), _unit(agreement(components, 16)), *_diffusions(places)]

    def kernels(rows: np.ndarray, others: np.ndarray) -> list[np.ndarray]:
        return [rbf_kernel(places[rows], places[others], 0.5), *(x[rows] @ x[others].T for x in features)]

    def kernel(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.tensordot(weights, kernels(rows, others), 1)

    shuffled = np.random.default_rng(0).permutation(known)
    # The marginal likelihood would take rows that repeat each other for a sign that there is no noise.
    distinct = shuffled[np.sort(np.unique(grouping.units()[shuffled], return_index=True)[1])]
    few = np.sort((distinct if len(distinct) >= _LEAST_ROWS_TO_WEIGH else shuffled)[:_ROWS_TO_WEIGH])
    rows = np.sort(shuffled[:_MOST_ROWS])
    truth, mean = target[rows], target[known].mean(axis=0)
    *weights, noise = _weigh(kernels(few, few), _unit(target[few] - mean) * np.sqrt(target.shape[1]))
    parts = np.split(np.arange(len(places)), range(256, len(places), 256))
    gram = np.vstack([kernel(part, rows) for part in np.array_split(rows, -(-len(rows) // 256))])
    precision = inverse(gram + noise * np.eye(len(rows)))
    dual = precision @ (truth - mean)
    everywhere = mean + np.vstack([kernel(part, rows) @ dual for part in parts])
    return Spread(everywhere, truth, truth - left_out_residuals(precision, dual, units_to_leave_out(grouping)[rows]))


def class_chances(found: Spread) -> Spread:
    """Turn the regression of one-hot labels into probabilities, as sharp as the rows left out can bear.

    A class's only row says nothing on that, so it is dropped from those.
    """
    fair = found.truth @ found.truth.sum(axis=0) > 1.5
    truth, left_out = found.truth[fair], found.left_out[fair]

    def loss(t: float) -> float:
        fit = np.sum(truth * special.log_softmax(np.exp(t) * left_out, axis=1))
        return float((t - np.log(_USUAL_SHARPNESS)) ** 2 - fit)

    sharpness = np.exp(optimize.minimize_scalar(loss, bounds=(-2, 4), method="bounded").x)
    everywhere, left_out = (special.softmax(sharpness * x, axis=1) if len(x) else x for x in (found[0], left_out))
    return Spread(everywhere, truth, left_out)


def _unit(x: np.ndarray) -> np.ndarray:
    """With rows of mean squared length 1."""
    return x / np.sqrt(np.sum(x**2) / len(x) + 1e-30)


def _diffusions(places: np.ndarray) -> list[np.ndarray]:
    """Features whose inner products are the graph's kernels, in its smoothest modes."""
    n = len(places)
    graph = sparse.csr_array(kneighbors_graph(places, min(_NEIGHBOURS, max(n // 4, 1))))
    graph += graph.T
    root = graph.sum(axis=1)[:, None] ** -0.5
    lazy_walk = sparse.csr_array(graph * root * root.T + sparse.eye_array(n)) / 2
    modes, values, _ = randomized_svd(lazy_walk, min(_MODES, n), n_iter=40, random_state=0)
    modes = modes * root - np.mean(modes * root, axis=0)
    return [_unit(modes * (2 - 2 * values + a) ** (-p / 2)) for a, p in _DIFFUSIONS]


def _weigh(kernels: list[np.ndarray], y: np.ndarray) -> np.ndarray:
    """The likeliest weights of these kernels, and last of the identity, for columns of unit variance."""
    stack = np.array([*kernels, np.eye(len(y))])

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        gram = np.tensordot(np.exp(logs), stack, 1)
        precision = inverse(gram)
        dual = precision @ y
        value = np.sum(dual * y) / y.shape[1] + np.linalg.slogdet(gram)[1]
        return value, np.exp(logs) * np.tensordot(stack, precision - dual @ dual.T / y.shape[1], 2)

    start, bounds = np.full(len(stack), -1.5), [(-7, 4)] * len(stack)
    return np.exp(optimize.minimize(loss, start, jac=True, bounds=bounds, options={"maxiter": 40, "ftol": 1e-6}).x)


_EACH_CLASS = 20


class Completed(NamedTuple):
    """Rows that all have the target."""

    data: dict[str, np.ndarray]
    """Where it was missing, the target holds its expected value. For a class label that is each class's chance."""
    variances: dict[str, np.ndarray]
    """Gaussian block of the target -> the variance that its columns lack, for holding expected values."""
    score: float | None
    """`score` of the real labels, each predicted from the others; None if nothing was filled in."""


def labelled_count(data: Mapping[str, Any], target: Sequence[str]) -> int:
    """How many rows have the target's best-known column."""
    return max(int(summary(data[name]).count.max()) for name in target)


def labelled_rows(data: Mapping[str, Any], target: Sequence[str], most: int) -> np.ndarray:
    """The numbers of the rows that have any of the target: all, or from `most` to half as many, evenly spaced."""
    blocks, stride, seen = [data[name] for name in target], 1, 0
    found = np.zeros(0, int)
    for run in pieces(range(len(blocks[0])), sum(math.prod(x.shape[1:]) for x in blocks)):
        rows = run[0] + np.flatnonzero(_has_any([x[run[0] : run[-1] + 1] for x in blocks]))
        found, seen = np.r_[found, rows[-seen % stride :: stride]], seen + len(rows)
        while len(found) > most:
            found, stride = found[::2], 2 * stride
    return found


def target_sample(views: Mapping[str, Family], data: Mapping[str, Any], target: Sequence[str]) -> dict[str, np.ndarray]:
    """Like `spaced_rows`, but labelled rows come first, and no class is lost for being rare."""
    n, size = len(data[target[0]]), Encoded(data).sample_size()
    rows = np.arange(n if n == size else 0)
    if n > size:
        rows = np.union1d(labelled_rows(data, target, size - 1), _of_each_class(views, data, target))[:size]
        rows = np.union1d(rows, Encoded(data).sample_positions(size - len(rows)))
    return Encoded(data).take(rows)


@one_blas_thread()
def complete_target(views: Mapping[str, Family], data: dict[str, np.ndarray], target: Sequence[str]) -> Completed:
    """Fill in the target of the rows that have none of it. Other gaps are left."""
    known = _has_any([data[name] for name in target]) if target else np.ones(1, bool)
    if known.all() or not known.any():
        return Completed(data, {}, None)
    others = {name: family for name, family in views.items() if name not in target}
    grouping = Encoded(data).grouping
    tables = _without_gaps([table for table, *_ in standardised(others, data)], grouping)
    if len(target) == 1 and n_classes(views[target[0]]):
        found = class_chances(spread(tables, as_chances(data[target[0]]), np.flatnonzero(known), grouping))
        guesses, variances = {target[0]: found.everywhere[:, -views[target[0]].size :]}, {}
    else:
        joined = np.hstack([data[name].reshape(len(known), -1) for name in target])
        own = summary(joined)
        scale, edges = np.where(own.std > 0, own.std, 1), np.cumsum([views[name].size for name in target])[:-1]
        found = spread(tables, np.nan_to_num((joined - own.mean) / scale), np.flatnonzero(known), grouping)
        values = np.split(found.everywhere * scale + own.mean, edges, axis=1)
        lacking = np.split(np.mean(~known) * np.mean((found.truth - found.left_out) ** 2, axis=0) * scale**2, edges)
        variances = {name: x for name, x in zip(target, lacking, strict=True) if isinstance(views[name], Gaussian)}
        guesses = {}
        for name, x in zip(target, values, strict=True):
            low, high = summary(data[name]).low.ravel(), summary(data[name]).high.ravel()
            guesses[name] = np.where(np.isnan(low), np.nan, x) if name in variances else x.clip(low, high)
    filled = {name: data[name].copy() for name in target}
    for name, x in filled.items():
        x[~known] = guesses[name][~known].reshape(-1, *x.shape[1:])
    total = np.sum((found.truth - found.truth.mean(axis=0)) ** 2) if len(found.truth) else 0
    score = float(1 - np.sum((found.truth - found.left_out) ** 2) / total) if total else np.nan
    return Completed(data | filled, variances, score)


def as_chances(label: np.ndarray) -> np.ndarray:
    """A yes/no or categorical block as (rows, classes)."""
    flat = label.reshape(len(label), -1).astype(float)
    return np.hstack([1 - flat, flat]) if flat.shape[1] == 1 else flat


def _has_any(blocks: list[np.ndarray]) -> np.ndarray:
    return np.any([~np.isnan(x).reshape(len(x), -1).all(axis=1) for x in blocks], axis=0)


def _of_each_class(views: Mapping[str, Family], data: Mapping[str, Any], target: Sequence[str]) -> np.ndarray:
    """The numbers of the first few rows of each class, if the target is a class label."""
    x, found = data[target[0]], [np.zeros(0, int)] * (n_classes(views[target[0]]) if len(target) == 1 else 0)
    for run in pieces(range(len(x) if found else 0), max(len(found), 1)):
        chances = as_chances(x[run[0] : run[-1] + 1])
        found = [np.r_[old, run[0] + np.flatnonzero(chances[:, c] == 1)][:_EACH_CLASS] for c, old in enumerate(found)]
    return np.concatenate([np.zeros(0, int), *found])


def _without_gaps(tables: list[np.ndarray], grouping: Grouping) -> list[np.ndarray]:
    """Roughly filled, or else rows that lack the same view would be each other's neighbours."""
    rough, private = Smoothing(trust=(1.0,) * len(tables), shrinkage=0.3), [min(16, t.shape[1]) for t in tables]
    copies = completed_tables(tables, grouping, lambda part: fit_factors(part, rough, 24, private, 0))
    means = [x.reshape(-1, *table.shape).mean(axis=0) for x, table in zip(copies, tables, strict=True)]
    return [x - x.mean(axis=0) for x in means]
