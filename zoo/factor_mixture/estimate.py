"""Estimate a mixture of factor analysers with shared and private factors from the moments of the data.

`fit_factors` is the entry point. It works on the principal components of each view, in four steps:

1. `find_mixture_components` makes mixture components by averaging neighbouring rows. They carry the structure that a
   covariance matrix cannot. With class labels, `class_mixture_components` does so within each class.
2. `smoothed_mixture` regularises the result, which is a mixture of Gaussians with one tied covariance.
3. `shared_directions` and `shared_factors` reduce what the views have in common to the shared factors.
4. `private_factors` fits probabilistic PCA to the covariance that each view has left.

The steps are separate functions so that cross-validation can reuse the early ones across candidates. In shapes,
"dimensions" is the number of principal components of all the views together.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse
from sklearn.neighbors import NearestNeighbors

from mvh.zoo._linalg import factor_signs, floored, inverse, leading_eigenpairs, matrix_power, padded, whitener
from mvh.zoo.factor_mixture.components import Components, column_weights, principal_components

_SINGLE_VIEW_SHARED_FRACTION = 0.25
"""The fraction of its within-component covariance that the only view beside a label gives to the shared factors."""
_CLASS_PRIORITY = 1e4
"""The weight of the between-class covariance, when directions are ranked for the shared factors."""


@dataclasses.dataclass(frozen=True)
class Smoothing:
    """The regularisation of the estimate: how far it departs from the raw moments of the data."""

    cross_view: tuple[float, ...]
    """For each view, the fraction that is kept of its within-component covariance with the other views."""
    shrinkage: float = 0.1
    """The weight of the identity matrix in the covariance."""
    damping: float = 0.0
    """Principal components whose variance is below about this lose their covariance with other views."""
    neighbours: int = 0
    """How many rows each mixture component averages; 0 for a single Gaussian."""
    dimensions: int = 64
    """How many of the directions in which the views agree are used to find neighbours."""
    strengths: tuple[float, ...] = ()
    """For each view of counts, the fraction that is kept of the components' deviations from its base rates.

    It has an entry for every view. If it is empty, the deviations are kept whole.
    """
    temperature: float = 1.0
    """With labels, the number by which the log-likelihoods of the mixture components are divided."""
    label_noise: float = 0.01
    """With labels, the probability that a row's label is independent of its mixture component."""
    absorbed: tuple[int, ...] = ()
    """For each of the first views, how many of the shared factors are estimated as if they were private to it."""


@dataclasses.dataclass(frozen=True)
class FactorEstimate:
    """`view = shared c + private h + N(0, noise)`, with `h ~ N(0, I)` and `c ~ sum_k weights[k] N(centres[k], I)`."""

    shared: list[np.ndarray]
    """For each view, (columns, shared factors)."""
    private: list[np.ndarray]
    """For each view, (columns, its private factors)."""
    noise: list[np.ndarray]
    """For each view, (columns,): the noise variances."""
    weights: np.ndarray
    """(mixture components,), summing to one."""
    centres: np.ndarray
    """(mixture components, shared factors)."""
    members: sparse.csr_array | None
    """(mixture components, rows): the weights with which each component averages the rows; None without a mixture."""
    class_probabilities: np.ndarray | None = None
    """(mixture components, classes): `p(class | component)`, if the rows have labels."""

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        """The loadings of all columns on all factors, shared ones first, and the noise variances of all columns."""
        return np.hstack([np.vstack(self.shared), linalg.block_diag(*self.private)]), np.concatenate(self.noise)


def fit_factors(
    tables: Sequence[np.ndarray],
    smoothing: Smoothing,
    n_shared: int,
    n_private: Sequence[int],
    n_prototypes: int,
    labels: np.ndarray | None = None,
) -> FactorEstimate:
    """Estimate the loadings, the noise and the mixture components.

    Args:
        tables: for each view, (rows, columns), centred, standardised and without missing values.
        smoothing: the regularisation.
        n_shared: the number of shared factors.
        n_private: the number of private factors of each view.
        n_prototypes: the number of mixture components; 0 for a single Gaussian.
        labels: (rows, classes), each row's class probabilities. If given, each component keeps to one class.

    Returns:
        The estimate, with exactly the sizes asked for. Factors beyond the rank of the data get zero loadings.
    """
    if smoothing.absorbed:
        own = [*smoothing.absorbed, *[0] * (len(tables) - len(smoothing.absorbed))]
        plain = dataclasses.replace(smoothing, absorbed=())
        apart = fit_factors(tables, plain, n_shared - sum(own), own, n_prototypes, labels)
        shared = np.split(apart.joined()[0], np.cumsum([table.shape[1] for table in tables])[:-1])
        private = [x[:, :0] for x in shared]
        return dataclasses.replace(apart, shared=shared, private=private, centres=padded(apart.centres, n_shared))
    weights = column_weights(tables)
    tables = [table * w for table, w in zip(tables, weights, strict=True)]
    components = principal_components(tables)
    neighbourhood = smoothing.neighbours, smoothing.dimensions
    if labels is None:
        clusters = find_mixture_components(components, n_prototypes, *neighbourhood) if n_prototypes else None
    else:
        clusters = class_mixture_components(components, labels, n_prototypes, *neighbourhood)
    mixture = smoothed_mixture(components, smoothing, clusters)
    floor = smoothing.shrinkage / 2
    factors = shared_factors(components, mixture, *shared_directions(components, mixture, n_shared, floor))

    shared, private, noise = [], [], []
    for view, (table, axes, spectrum) in enumerate(zip(tables, components.axes, factors.spectra, strict=True)):
        outside = outside_variance(components, smoothing, view)
        a = axes @ factors.loadings[components.spans[view]]
        b = axes @ private_factors(spectrum, n_private[view], len(axes), outside, floor)[0]
        variance = (1 - smoothing.shrinkage) * np.mean(table**2, axis=0) + smoothing.shrinkage
        psi = np.maximum(variance - np.sum(a**2, axis=1) - np.sum(b**2, axis=1), floor)
        shared.append(a)
        private.append(b @ np.linalg.eigh(b.T / psi @ b)[1][:, ::-1])  # Uncorrelated given the view, strongest first.
        noise.append(psi)

    rotation, upper = _canonical_basis(shared, private, noise, factors.within)
    shared = [a @ rotation @ upper / w[:, None] for a, w in zip(shared, weights, strict=True)]
    private = [b / w[:, None] for b, w in zip(private, weights, strict=True)]
    signs = factor_signs(np.vstack(shared))
    return FactorEstimate(
        shared=[padded(a * signs, n_shared) for a in shared],
        private=[padded(b * factor_signs(b), count) for b, count in zip(private, n_private, strict=True)],
        noise=[psi / w**2 for psi, w in zip(noise, weights, strict=True)],
        weights=factors.weights,
        centres=padded(np.linalg.solve(upper, rotation.T @ factors.centres.T).T * signs, n_shared),
        members=clusters.members if clusters else None,
        class_probabilities=mixture.class_probabilities,
    )


def _canonical_basis(
    shared: list[np.ndarray], private: list[np.ndarray], noise: list[np.ndarray], within: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The basis in which the shared factors are uncorrelated, both over the rows and given one row, strongest first.

    Returns:
        The rotation into that basis, and an upper-triangular square root of the rotated within-component covariance.
    """
    information = np.zeros_like(within)
    for a, b, psi in zip(shared, private, noise, strict=True):
        cross = b.T / psi @ a
        information += a.T / psi @ a - cross.T @ np.linalg.solve(np.eye(len(cross)) + b.T / psi @ b, cross)
    rotation = np.linalg.eigh(information + np.linalg.inv(within))[1][:, ::-1]
    return rotation, upper_cholesky(rotation.T @ within @ rotation)


def upper_cholesky(matrix: np.ndarray) -> np.ndarray:
    """The upper-triangular U with `U @ U.T == matrix`, for a positive definite matrix."""
    return linalg.cholesky(matrix[::-1, ::-1], lower=True)[::-1, ::-1]


# Step 1: mixture components from neighbouring rows.


@dataclasses.dataclass(frozen=True)
class MixtureComponents:
    """The means and weights of the mixture components, in the space of the principal components."""

    weights: np.ndarray
    """(mixture components,), summing to one."""
    centres: np.ndarray
    """(mixture components, dimensions)."""
    covariance: np.ndarray
    """(dimensions, dimensions): the covariance of the centres, which is at most that of the data."""
    members: sparse.csr_array
    """(mixture components, rows): the weights with which each component averages the rows. They sum to one."""
    class_probabilities: np.ndarray | None = None
    """(mixture components, classes): `p(class | component)`, if the rows have labels."""


def find_mixture_components(
    components: Components, count: int, neighbours: int, dimensions: int = 64
) -> MixtureComponents:
    """Make overlapping mixture components, each of which averages some neighbouring rows.

    Args:
        components: the principal components of the views.
        count: the number of mixture components.
        neighbours: about how many rows each of them averages.
        dimensions: how many of the coordinates in which the views agree are used to find neighbours.
    """
    joint = _memberships(agreement_coordinates(components, dimensions), count, neighbours)
    weights = joint.sum(axis=1)
    members = sparse.csr_array(joint / weights[:, None])
    centres = _shrink_centres(members @ components.scores, weights, components.covariance)
    return MixtureComponents(weights, centres, centres.T * weights @ centres, members)


def class_mixture_components(
    components: Components, labels: np.ndarray, count: int, neighbours: int, dimensions: int = 64
) -> MixtureComponents:
    """Like `find_mixture_components`, but within each class. With `neighbours=0`, components lie at their class's mean.

    `labels` is (rows, classes), each row's class probabilities. A row belongs to its most probable class. Every class
    gets one mixture component, and the remainder of `count` is divided in proportion to the sizes of the classes.
    """
    n, n_classes = labels.shape
    class_of_row = labels.argmax(axis=1)
    cumulative_sizes = np.cumsum([0, *np.bincount(class_of_row, minlength=n_classes)])
    edges = np.round(cumulative_sizes * (count - n_classes) / n).astype(int)
    class_of_component = np.repeat(np.arange(n_classes), np.diff(edges) + 1)
    points = agreement_coordinates(components, dimensions) if neighbours else np.zeros((n, 1))

    blocks = []
    class_means = np.zeros((n_classes, components.scores.shape[1]))
    for c, n_components in enumerate(np.bincount(class_of_component)):
        rows = np.flatnonzero(class_of_row == c)
        if not len(rows):
            blocks.append(sparse.csr_array((n_components, n)))
            continue
        to_rows = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), rows)), shape=(len(rows), n))
        blocks.append(_memberships(points[rows], n_components, neighbours or n) @ to_rows * (len(rows) / n))
        class_means[c] = components.scores[rows].mean(axis=0)
    joint = sparse.csr_array(sparse.vstack(blocks))
    empty = joint.sum(axis=1) == 0
    weights = np.maximum(joint.sum(axis=1), 1e-3 / n)
    members = sparse.csr_array(joint / weights[:, None])

    centres = class_means[class_of_component]
    if neighbours:
        within_classes = components.covariance - centres.T * (weights * ~empty) @ centres
        centres = centres + _shrink_centres(members @ components.scores - centres, weights, within_classes)
    # The uncertainty of imputed labels is kept only where components are local. Averaged over a whole class, it would
    # blur the predictions even for rows whose class is clear.
    is_pure = empty[:, None] | (not neighbours)
    probabilities = np.where(is_pure, np.eye(n_classes)[class_of_component], members @ labels)
    return MixtureComponents(weights / weights.sum(), centres, centres.T * weights @ centres, members, probabilities)


def agreement_coordinates(components: Components, dimensions: int) -> np.ndarray:
    """(rows, at most `dimensions`): coordinates in which distance counts most along directions where views agree."""
    covariance = components.covariance
    # This is a regularised whitening of each view, because a view's own covariance is diagonal here.
    scale = 1 / np.sqrt(np.diag(covariance) + 1)
    values, vectors = leading_eigenpairs(covariance * scale * scale[:, None], dimensions)
    return components.scores * scale @ vectors * np.sqrt(values)


def _memberships(points: np.ndarray, count: int, neighbours: int) -> sparse.csr_array:
    """(count, rows): a joint distribution of mixture component and row, in which all rows have the same marginal.

    The components are anchored at evenly spaced rows. Each row is shared among the nearest ones, and Sinkhorn
    iterations then balance the weights. Because the result is a joint distribution, the covariance that is left
    within the components is positive semi-definite.
    """
    n = len(points)
    anchors = np.linspace(0, n - 1, count).round().astype(int)
    per_row = int(np.clip(round(neighbours * count / n), 1, count))
    nearest = NearestNeighbors(n_neighbors=per_row, algorithm="brute").fit(points[anchors]).kneighbors(points)[1]
    rows = np.repeat(np.arange(n), per_row)
    joint = sparse.csr_array((np.ones(n * per_row), (nearest.ravel(), rows)), shape=(count, n))
    # Where rows are tied, a component may be the nearest to none of them, so each keeps a little of its anchor.
    joint += sparse.csr_array((np.full(count, 1e-3), (np.arange(count), anchors)), shape=(count, n))
    for _ in range(10):
        joint = joint / joint.sum(axis=1)[:, None]
        joint = joint / (n * joint.sum(axis=0))
    return sparse.csr_array(joint)


def _shrink_centres(centres: np.ndarray, weights: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Scale each direction by the fourth root of the fraction of its variance that the centres explain.

    Along a direction in which neighbours are hardly more alike than any other rows, their average is mostly noise.
    """
    total = covariance + 1e-3 * np.eye(len(covariance))  # This jitter is less than any shrinkage adds.
    white = centres @ whitener(total)
    if len(white) < len(total):  # The smaller Gram matrix has the same eigenvalues, and scales from the other side.
        root = np.sqrt(weights)[:, None]
        explained, mixtures = np.linalg.eigh((root * white) @ (root * white).T)
        return (mixtures * np.clip(explained, 0, 1) ** 0.25) @ (mixtures.T @ (root * centres)) / root
    explained, directions = np.linalg.eigh(white.T * weights @ white)
    return white @ (directions * np.clip(explained, 0, 1) ** 0.25 @ (np.linalg.cholesky(total) @ directions).T)


# Step 2: a regularised mixture of Gaussians with a tied covariance.


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The distribution `sum_k weights[k] N(centres[k], within)` of the principal component scores."""

    weights: np.ndarray
    """(mixture components,), summing to one."""
    centres: np.ndarray
    """(mixture components, dimensions)."""
    within: np.ndarray
    """(dimensions, dimensions): the tied covariance."""
    between: np.ndarray
    """(dimensions, dimensions): the covariance of the centres."""
    class_probabilities: np.ndarray | None = None
    """(mixture components, classes): `p(class | component)`, if the rows have labels."""


def smoothed_mixture(components: Components, smoothing: Smoothing, prototypes: MixtureComponents | None) -> Mixture:
    """Regularise the covariance, and split it into its parts between and within the mixture components.

    Without `prototypes` the result is a single Gaussian.
    """
    total = components.covariance
    if prototypes is None:
        weights, centres, between = np.ones(1), np.zeros((1, len(total))), np.zeros_like(total)
    else:
        weights, centres, between = prototypes.weights, prototypes.centres, prototypes.covariance
    if smoothing.damping:
        kept = np.diag(total) ** 2 / (np.diag(total) ** 2 + smoothing.damping**2)
        total = components.shrink_cross_covariance(total, kept)
        centres = centres * kept
        between = between * kept * kept[:, None]
    kept = np.repeat(smoothing.cross_view, [span.stop - span.start for span in components.spans])
    data_weight = 1 - smoothing.shrinkage
    within = data_weight * components.shrink_cross_covariance(total - between, kept)
    within = within + smoothing.shrinkage * np.eye(len(total))
    probabilities = prototypes.class_probabilities if prototypes else None
    return Mixture(weights, centres * np.sqrt(data_weight), within, data_weight * between, probabilities)


# Step 3: the shared factors.


@dataclasses.dataclass(frozen=True)
class SharedFactors:
    """Standardised shared factors, `c ~ sum_k weights[k] N(centres[k], within)`, and what they leave unexplained."""

    loadings: np.ndarray
    """(dimensions, shared factors)."""
    weights: np.ndarray
    """(mixture components,), summing to one."""
    centres: np.ndarray
    """(mixture components, shared factors)."""
    within: np.ndarray
    """(shared factors, shared factors)."""
    spectra: list[tuple[np.ndarray, np.ndarray]]
    """For each view, the eigenvalues and vectors of its principal components' residual covariance, largest first."""


def shared_directions(components: Components, mixture: Mixture, rank: int, floor: float) -> tuple[np.ndarray, ...]:
    """Find the strongest directions that the views have in common.

    They are ordered by signal-to-noise ratio, so the leading columns of the result serve for any smaller rank.

    Args:
        components: the principal components of the views.
        mixture: their distribution.
        rank: the most directions to find.
        floor: the least noise variance in any direction.

    Returns:
        The loadings, and the projection from principal component scores to factors. Both are (dimensions, factors).
    """
    spans = components.spans
    if mixture.class_probabilities is not None:
        return _discriminant_directions(spans, mixture, mixture.class_probabilities, rank, floor)
    linear = _linear_loadings(spans, mixture.within, rank, floor)
    noise = _noise_blocks(spans, mixture.within, linear, floor)
    if not mixture.between.any():  # The directions are then a rotation of the linear loadings.
        weighted = _by_blocks(list(map(inverse, noise)), linear)
        values, rotation = leading_eigenpairs(linear.T @ weighted, rank)
        return linear @ rotation, weighted @ rotation / (values + 1e-9)
    values, vectors = _generalised_eigenpairs(linear @ linear.T + mixture.between, noise, rank)
    deviations = np.sqrt(values + 1e-9)
    return _by_blocks(noise, vectors) * deviations, vectors / deviations


def shared_factors(
    components: Components, mixture: Mixture, loadings: np.ndarray, projection: np.ndarray
) -> SharedFactors:
    """Express the mixture through some of its `shared_directions`. Each view keeps its total covariance."""
    centres = mixture.centres @ projection
    within = floored(np.eye(projection.shape[1]) - projection.T @ mixture.between @ projection, 0.01)
    residuals = [mixture.within[s, s] + mixture.between[s, s] - loadings[s] @ loadings[s].T for s in components.spans]
    spectra = [(values[::-1], vectors[:, ::-1]) for values, vectors in map(np.linalg.eigh, residuals)]
    return SharedFactors(loadings, mixture.weights, centres, within, spectra)


def _discriminant_directions(
    spans: list[slice], mixture: Mixture, probabilities: np.ndarray, rank: int, floor: float
) -> tuple[np.ndarray, ...]:
    """`shared_directions`, with those that separate the classes first, however strong the others are."""
    if len(spans) == 1:
        # A single view has only the label to share with. Counting some of its own variance as shared keeps a row's
        # features from collapsing onto the centre of its mixture component.
        common = _SINGLE_VIEW_SHARED_FRACTION * mixture.within
        noise = [(1 - _SINGLE_VIEW_SHARED_FRACTION) * mixture.within]
    else:
        linear = _linear_loadings(spans, mixture.within, rank, floor)
        common = linear @ linear.T
        noise = _noise_blocks(spans, mixture.within, linear, floor)
    # Each class mean is scaled by the root of its frequency, so that `means.T @ means` is the between-class covariance.
    frequencies = mixture.weights @ probabilities
    means = (probabilities.T * mixture.weights) @ mixture.centres / np.sqrt(frequencies + 1e-12)[:, None]
    signal = common + mixture.between
    vectors = _generalised_eigenpairs(signal + _CLASS_PRIORITY * means.T @ means, noise, rank)[1]
    lower = np.linalg.cholesky(vectors.T @ signal @ vectors + 1e-9 * np.eye(vectors.shape[1]))
    return _by_blocks(noise, vectors) @ lower, linalg.solve_triangular(lower, vectors.T, lower=True).T


def _linear_loadings(spans: list[slice], covariance: np.ndarray, rank: int, floor: float) -> np.ndarray:
    """Fit `covariance` as `A A'` plus one free block for each view, and return A. With one view this is PCA."""
    if len(spans) == 1:
        values, vectors = leading_eigenpairs(covariance, rank)
        return vectors * np.sqrt(np.maximum(values - 2 * floor, 0))
    blocks = [covariance[s, s] for s in spans]
    values, vectors = _generalised_eigenpairs(covariance, blocks, rank)
    # This is probabilistic CCA. It is exact for two views, and for more it initialises expectation-maximisation.
    loadings = _by_blocks(blocks, vectors) * np.sqrt(np.maximum(values - 1, 0) * len(spans) / (len(spans) - 1))
    for _ in range(5 if len(spans) > 2 else 0):
        noise = _noise_blocks(spans, covariance, loadings, floor)
        weighted = _by_blocks(list(map(inverse, noise)), loadings)
        posterior = inverse(np.eye(loadings.shape[1]) + loadings.T @ weighted)
        cross = covariance @ weighted @ posterior
        loadings = cross @ matrix_power(posterior + posterior @ weighted.T @ cross, -0.5)
    return loadings


def _generalised_eigenpairs(matrix: np.ndarray, blocks: list[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest solutions of `matrix v = value metric v`, with `v' metric v = 1` and values floored at 0.

    The metric is block-diagonal, with these blocks.
    """
    whiteners = list(map(whitener, blocks))
    transposed = [upper.T for upper in whiteners]
    values, vectors = leading_eigenpairs(_by_blocks(transposed, _by_blocks(transposed, matrix).T), count)
    return values, _by_blocks(whiteners, vectors)


def _by_blocks(blocks: list[np.ndarray], matrix: np.ndarray) -> np.ndarray:
    """The product of a block-diagonal matrix, given as its blocks, and another matrix."""
    parts = np.split(matrix, np.cumsum([len(block) for block in blocks])[:-1])
    return np.vstack([block @ part for block, part in zip(blocks, parts, strict=True)])


def _noise_blocks(spans: list[slice], covariance: np.ndarray, loadings: np.ndarray, floor: float) -> list[np.ndarray]:
    """For each view, the covariance that the loadings leave unexplained, with eigenvalues of at least `floor`."""
    return [floored(covariance[s, s] - loadings[s] @ loadings[s].T, floor) for s in spans]


# Step 4: the private factors.


def private_factors(
    spectrum: tuple[np.ndarray, np.ndarray], rank: int, columns: int, outside: float, floor: float
) -> tuple[np.ndarray, float]:
    """Fit probabilistic PCA to the covariance that the shared factors leave in one view.

    Args:
        spectrum: its eigenvalues and vectors among the view's principal components, from `SharedFactors.spectra`.
        rank: the most private factors to find.
        columns: the view's number of columns.
        outside: its `outside_variance`.
        floor: the least noise variance.

    Returns:
        The loadings, (the view's principal components, factors), and the isotropic noise variance.
    """
    values, vectors = np.maximum(spectrum[0][:rank], 0), spectrum[1][:, :rank]
    n_discarded = columns - len(values)
    noise = (spectrum[0].sum() - values.sum() + outside) / n_discarded if n_discarded else values[-1]
    noise = max(noise, floor)
    return vectors * np.sqrt(np.maximum(values - noise, 0)), noise


def outside_variance(components: Components, smoothing: Smoothing, view: int) -> float:
    """The regularised variance of a view that its principal components miss, summed over the columns."""
    columns, count = components.axes[view].shape
    return (1 - smoothing.shrinkage) * components.residual_variance[view] + smoothing.shrinkage * (columns - count)
