"""Semi-supervised regression: predict a target on unlabelled rows by a Gaussian process over all the rows.

The kernel is a weighted sum of linear kernels, a radial basis function, and regularised Laplacian kernels on the graph
of nearest neighbours (Smola and Kondor 2003). The weights maximise the marginal likelihood of the labelled rows, so
the graph counts only if the labels follow its clusters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph
from sklearn.utils.extmath import randomized_svd

from mvh.extend import Grouping
from mvh.zoo._leave_one_out import left_out_residuals
from mvh.zoo._linalg import inverse
from mvh.zoo.factor_mixture.components import column_weights, principal_components
from mvh.zoo.factor_mixture.estimate import agreement_coordinates

_GRAPH_NEIGHBOURS = 10
_GRAPH_EIGENVECTORS = 96
_GRAPH_KERNELS = ((0.1, 1), (0.01, 1), (0.02, 2))
"""Each pair (a, p) stands for the kernel (Laplacian + a)^-p."""
_MIN_TUNING_ROWS = 20
_MAX_TUNING_ROWS = 300
_MAX_LABELLED_ROWS = 2000
_BATCH_ROWS = 256
_PRIOR_INVERSE_TEMPERATURE = 8.0


class Propagated(NamedTuple):
    """The Gaussian process's predictions of the target.

    Attributes:
        predictions: (rows, targets), the posterior mean at every row.
        truth: (labelled rows, targets), the target of some of the labelled rows.
        left_out: (labelled rows, targets), the leave-one-out predictions of `truth`.
    """

    predictions: np.ndarray
    truth: np.ndarray
    left_out: np.ndarray

    def r_squared(self) -> float:
        """Return the R squared of the leave-one-out predictions, or NaN if the target doesn't vary."""
        total = np.sum((self.truth - self.truth.mean(axis=0)) ** 2) if len(self.truth) else 0
        return float(1 - np.sum((self.truth - self.left_out) ** 2) / total) if total else np.nan


def propagate(tables: Sequence[np.ndarray], target: np.ndarray, labelled: np.ndarray, grouping: Grouping) -> Propagated:
    """Regress a target on some views, using the unlabelled rows to shape the kernel.

    Args:
        tables: for each view, (rows, columns), standardised and with no missing values.
        target: (rows, targets), standardised or one-hot. Only the labelled rows are read.
        labelled: the indices of the labelled rows.
        grouping: which rows must be left out together.

    Returns:
        Predictions for all rows, and leave-one-out predictions for the labelled rows that were used.
    """
    components = principal_components([table * w for table, w in zip(tables, column_weights(tables), strict=True)])
    points = _normalised(components.scores)
    features = [
        points,
        _normalised(agreement_coordinates(components, 64)),
        _normalised(agreement_coordinates(components, 16)),
        *_graph_features(points),
    ]

    def kernels(rows: np.ndarray, others: np.ndarray) -> list[np.ndarray]:
        return [rbf_kernel(points[rows], points[others], 0.5), *(x[rows] @ x[others].T for x in features)]

    # The weights are tuned on one row of each unit. The marginal likelihood would take rows that repeat each other as
    # evidence that there is no noise.
    shuffled = np.random.default_rng(0).permutation(labelled)
    distinct = shuffled[np.sort(np.unique(grouping.units()[shuffled], return_index=True)[1])]
    tuning = np.sort((distinct if len(distinct) >= _MIN_TUNING_ROWS else shuffled)[:_MAX_TUNING_ROWS])
    mean = target[labelled].mean(axis=0)
    tuning_target = _normalised(target[tuning] - mean) * np.sqrt(target.shape[1])
    *weights, noise = _kernel_weights(kernels(tuning, tuning), tuning_target)

    train = np.sort(shuffled[:_MAX_LABELLED_ROWS])

    def kernel(rows: np.ndarray) -> np.ndarray:
        return np.tensordot(weights, kernels(rows, train), 1)

    gram = np.vstack([kernel(rows) for rows in np.array_split(train, -(-len(train) // _BATCH_ROWS))])
    precision = inverse(gram + noise * np.eye(len(train)))
    truth = target[train]
    dual = precision @ (truth - mean)
    batches = np.split(np.arange(len(points)), range(_BATCH_ROWS, len(points), _BATCH_ROWS))
    predictions = mean + np.vstack([kernel(rows) @ dual for rows in batches])
    residuals = left_out_residuals(precision, dual, grouping.units_to_leave_out()[train])
    return Propagated(predictions, truth, truth - residuals)


def calibrated(regression: Propagated) -> Propagated:
    """Turn a regression of one-hot labels into class probabilities, by temperature scaling.

    The temperature is fitted to the leave-one-out predictions, under a log-normal prior. A row that is the only one of
    its class says nothing about it, and is dropped from `truth` and `left_out`.
    """
    has_classmate = regression.truth @ regression.truth.sum(axis=0) > 1.5
    truth = regression.truth[has_classmate]
    left_out = regression.left_out[has_classmate]

    def loss(log_scale: float) -> float:
        log_likelihood = np.sum(truth * special.log_softmax(np.exp(log_scale) * left_out, axis=1))
        return float((log_scale - np.log(_PRIOR_INVERSE_TEMPERATURE)) ** 2 - log_likelihood)

    scale = np.exp(optimize.minimize_scalar(loss, bounds=(-2, 4), method="bounded").x)

    def probabilities(scores: np.ndarray) -> np.ndarray:
        return special.softmax(scale * scores, axis=1) if len(scores) else scores

    return Propagated(probabilities(regression.predictions), truth, probabilities(left_out))


def _normalised(x: np.ndarray) -> np.ndarray:
    """Scale a matrix so that its rows have a mean squared length of 1."""
    return x / np.sqrt(np.sum(x**2) / len(x) + 1e-30)


def _graph_features(points: np.ndarray) -> list[np.ndarray]:
    """Return features whose inner products are the graph kernels, truncated to the smoothest eigenvectors."""
    n = len(points)
    graph = sparse.csr_array(kneighbors_graph(points, min(_GRAPH_NEIGHBOURS, max(n // 4, 1))))
    graph += graph.T
    scale = graph.sum(axis=1)[:, None] ** -0.5
    # The lazy random walk is I - Laplacian / 2, so its leading singular vectors are the Laplacian's smoothest.
    lazy_walk = sparse.csr_array(graph * scale * scale.T + sparse.eye_array(n)) / 2
    vectors, values, _ = randomized_svd(lazy_walk, min(_GRAPH_EIGENVECTORS, n), n_iter=40, random_state=0)
    vectors = vectors * scale - np.mean(vectors * scale, axis=0)
    return [_normalised(vectors * (2 - 2 * values + a) ** (-p / 2)) for a, p in _GRAPH_KERNELS]


def _kernel_weights(kernels: list[np.ndarray], y: np.ndarray) -> np.ndarray:
    """Maximise the marginal likelihood of unit-variance targets. Return each kernel's weight, and last the noise."""
    stack = np.array([*kernels, np.eye(len(y))])

    def loss_and_gradient(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        gram = np.tensordot(np.exp(log_weights), stack, 1)
        precision = inverse(gram)
        dual = precision @ y
        loss = np.sum(dual * y) / y.shape[1] + np.linalg.slogdet(gram)[1]
        return loss, np.exp(log_weights) * np.tensordot(stack, precision - dual @ dual.T / y.shape[1], 2)

    result = optimize.minimize(
        loss_and_gradient,
        np.full(len(stack), -1.5),
        jac=True,
        bounds=[(-7, 4)] * len(stack),
        options={"maxiter": 40, "ftol": 1e-6},
    )
    return np.exp(result.x)
