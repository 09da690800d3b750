"""Carry a target from the rows that have it to those that don't, by a Gaussian process over all the rows.

Its kernel is a sum: linear ones, a radial one, and diffusion on the graph of nearest neighbours (Smola and Kondor
2003). The labelled rows' marginal likelihood weighs them, so the graph counts only if the labels follow its clusters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph
from sklearn.utils.extmath import randomized_svd

from mvh._folds import Grouping, left_out_residuals, units_to_leave_out
from mvh.training.starts.components import column_weights, inverse, principal_components
from mvh.training.starts.prototypes import agreement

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
