"""Prototypes: averages of neighbouring rows, which carry the structure that a covariance cannot.

A mixture of Gaussians with one covariance, and its reduction to shared and private factors.

Loadings, noise and prototypes for a model of shared and private Gaussian factors.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse
from sklearn.neighbors import NearestNeighbors

from mvh.zoo.factor_mixture.components import (
    Components,
    column_weights,
    leading_eigenpairs,
    matrix_power,
    principal_components,
)


@dataclasses.dataclass(frozen=True)
class Prototypes:
    """Weighted centres among the components, whose covariance is at most the data's."""

    weights: np.ndarray
    centres: np.ndarray
    covariance: np.ndarray
    members: sparse.csr_array
    """(prototypes, rows), each row of it summing to one."""
    chances: np.ndarray | None = None
    """(prototypes, classes), if the rows have labels."""


def find_prototypes(components: Components, count: int, neighbours: int, dimensions: int = 64) -> Prototypes:
    """Make `count` overlapping prototypes of about `neighbours` rows each, near in so many `dimensions`."""
    joint = _memberships(agreement(components, dimensions), count, neighbours)
    weights = joint.sum(axis=1)
    members = sparse.csr_array(joint / weights[:, None])
    centres = members @ components.scores
    centres = _less_noise(centres, weights, components.covariance)
    return Prototypes(weights, centres, centres.T * weights @ centres, members)


def class_prototypes(
    components: Components, labels: np.ndarray, count: int, neighbours: int, dimensions: int = 64
) -> Prototypes:
    """The same within each class; or with no `neighbours`, at each class's mean.

    `labels` are each row's chances of the classes, and it joins its likeliest. Every class gets a prototype.
    """
    (n, classes), own = labels.shape, labels.argmax(axis=1)
    edges = np.round(np.cumsum([0, *np.bincount(own, minlength=classes)]) * (count - classes) / n).astype(int)
    owner = np.repeat(np.arange(classes), np.diff(edges) + 1)
    places = agreement(components, dimensions) if neighbours else np.zeros((n, 1))
    blocks, means = [], np.zeros((classes, components.scores.shape[1]))
    for c, seats in enumerate(np.bincount(owner)):
        if not len(rows := np.flatnonzero(own == c)):
            blocks.append(sparse.csr_array((seats, n)))
            continue
        to_rows = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), rows)), shape=(len(rows), n))
        blocks.append(_memberships(places[rows], seats, neighbours or n) @ to_rows * (len(rows) / n))
        means[c] = components.scores[rows].mean(axis=0)
    joint = sparse.csr_array(sparse.vstack(blocks))
    empty, weights = joint.sum(axis=1) == 0, np.maximum(joint.sum(axis=1), 1e-3 / n)
    members, centres = sparse.csr_array(joint / weights[:, None]), means[owner]
    if neighbours:
        within = components.covariance - centres.T * (weights * ~empty) @ centres
        centres = centres + _less_noise(members @ components.scores - centres, weights, within)
    # Doubt about guessed labels is kept where it is local. Averaged over a class, it would blur even clear rows.
    chances = np.where(empty[:, None] | (not neighbours), np.eye(classes)[owner], members @ labels)
    return Prototypes(weights / weights.sum(), centres, centres.T * weights @ centres, members, chances)


def _less_noise(centres: np.ndarray, weights: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Where neighbours differ little from any other rows, their average is mostly their own noise.

    So each direction is scaled down by the fourth root of the share of its variance that the centres explain.
    """
    total = covariance + 1e-3 * np.eye(len(covariance))  # less than any shrinkage adds
    share, directions = linalg.eigh(centres.T * weights @ centres, total)
    return (centres @ directions * np.clip(share, 0, 1) ** 0.25) @ (total @ directions).T


def agreement(components: Components, dimensions: int) -> np.ndarray:
    """Place the rows so that distance counts most where the views agree."""
    raw = components.covariance
    scale = 1 / np.sqrt(np.diag(raw) + 1)  # regularised whitening: a view's own covariance is diagonal here
    values, vectors = leading_eigenpairs(raw * scale * scale[:, None], dimensions)
    return components.scores * scale @ vectors * np.sqrt(values)


def _memberships(places: np.ndarray, count: int, neighbours: int) -> sparse.csr_array:
    """A joint distribution over (prototype, row) in which every row has the same total weight.

    Prototypes sit on evenly spaced rows, and each row is shared among the nearest ones. Because it is a joint
    distribution, the covariance left within prototypes is positive semi-definite.
    """
    n = len(places)
    seats = np.linspace(0, n - 1, count).round().astype(int)
    each = int(np.clip(round(neighbours * count / n), 1, count))
    nearest = NearestNeighbors(n_neighbors=each, algorithm="brute").fit(places[seats]).kneighbors(places)[1]
    joint = sparse.csr_array((np.ones(n * each), (nearest.ravel(), np.repeat(np.arange(n), each))), shape=(count, n))
    joint += sparse.csr_array((np.full(count, 1e-3), (np.arange(count), seats)), shape=(count, n))  # for tied rows
    for _ in range(10):
        joint = joint / joint.sum(axis=1)[:, None]
        joint = joint / (n * joint.sum(axis=0))
    return sparse.csr_array(joint)


_LONE_SHARE, _CLASS_PRIORITY = 0.25, 1e4


@dataclasses.dataclass(frozen=True)
class Smoothing:
    """How far the start departs from the raw moments of the data."""

    trust: tuple[float, ...]
    """Per view, the share that is kept of its linear covariance with the others."""
    shrinkage: float = 0.1
    """The weight of the identity in the covariance."""
    damping: float = 0.0
    """Components whose variance is below about this lose their covariance with other views."""
    neighbours: int = 0
    """How many rows each prototype averages; 0 for no prototypes."""
    dimensions: int = 64
    """How many of the directions in which views agree decide who is a neighbour."""
    strengths: tuple[float, ...] = ()
    """Per view, if it is Poisson, the share that is kept of its prototypes' departures. Empty for all of them."""
    temperature: float = 1.0
    """With labels, what the evidence for a prototype is divided by."""
    doubt: float = 0.01
    """With labels, the chance that one has nothing to do with its row's prototype."""


@dataclasses.dataclass(frozen=True)
class Mixture:
    """`sum_k weights[k] N(centres[k], within)` over the components. `between` is the covariance of the centres."""

    weights: np.ndarray
    centres: np.ndarray
    within: np.ndarray
    between: np.ndarray
    chances: np.ndarray | None = None
    """(centres, classes), if the rows have labels."""


@dataclasses.dataclass(frozen=True)
class SharedFactors:
    """Standardised factors `c ~ sum_k weights[k] N(centres[k], within)`, and the covariance each view has left."""

    loadings: np.ndarray
    weights: np.ndarray
    centres: np.ndarray
    within: np.ndarray
    rest: list[np.ndarray]


def smoothed_mixture(components: Components, smoothing: Smoothing, prototypes: Prototypes | None) -> Mixture:
    """Split the regularised covariance into that of the prototypes and what is left within them."""
    raw, share = components.covariance, 1 - smoothing.shrinkage
    if prototypes is None:
        weights, centres, between = np.ones(1), np.zeros((1, len(raw))), np.zeros_like(raw)
    else:
        weights, centres, between = prototypes.weights, prototypes.centres, prototypes.covariance
    if smoothing.damping:
        kept = np.diag(raw) ** 2 / (np.diag(raw) ** 2 + smoothing.damping**2)
        raw, centres, between = (
            components.weaken_across_views(raw, kept),
            centres * kept,
            between * kept * kept[:, None],
        )
    trust = np.repeat(smoothing.trust, [span.stop - span.start for span in components.spans])
    within = share * components.weaken_across_views(raw - between, trust) + smoothing.shrinkage * np.eye(len(raw))
    chances = prototypes.chances if prototypes else None
    return Mixture(weights, centres * np.sqrt(share), within, share * between, chances)


def shared_directions(components: Components, mixture: Mixture, rank: int, floor: float) -> tuple[np.ndarray, ...]:
    """Loadings for the `rank` strongest things that views have in common, and the map from scores to them.

    They are ordered by signal to noise, so the leading columns serve for any smaller rank.
    """
    spans = components.spans
    if mixture.chances is not None:
        return _labelled_directions(spans, mixture, mixture.chances, rank, floor)
    linear = _linear_loadings(spans, mixture.within, rank, floor)
    noise = _noise_blocks(spans, mixture.within, linear, floor)
    values, vectors = _relative_eigenpairs(
        linear @ linear.T + mixture.between, noise := linalg.block_diag(*noise), rank
    )
    size = np.sqrt(values + 1e-9)
    return noise @ vectors * size, vectors / size


def shared_factors(components: Components, mixture: Mixture, loadings: np.ndarray, reader: np.ndarray) -> SharedFactors:
    """Express the mixture through some of its shared directions. Each view keeps its total covariance."""
    centres = mixture.centres @ reader
    within = matrix_power(np.eye(reader.shape[1]) - reader.T @ mixture.between @ reader, 1.0, floor=0.01)
    rest = [mixture.within[s, s] + mixture.between[s, s] - loadings[s] @ loadings[s].T for s in components.spans]
    return SharedFactors(loadings, mixture.weights, centres, within, rest)


def private_factors(
    rest: np.ndarray, rank: int, columns: int, outside: float, floor: float
) -> tuple[np.ndarray, float]:
    """Probabilistic PCA of what a view has left, given the variance `outside` its components: loadings and noise."""
    values, vectors = leading_eigenpairs(rest, rank)
    others = columns - len(values)
    noise = max((np.trace(rest) - values.sum() + outside) / others, floor) if others else max(values[-1], floor)
    return vectors * np.sqrt(np.maximum(values - noise, 0)), noise


def outside_variance(components: Components, smoothing: Smoothing, view: int) -> float:
    """The smoothed variance of a view that lies outside its components, summed over the columns."""
    columns, count = components.axes[view].shape
    return (1 - smoothing.shrinkage) * components.leftover[view] + smoothing.shrinkage * (columns - count)


def _labelled_directions(
    spans: list[slice], mixture: Mixture, chances: np.ndarray, rank: int, floor: float
) -> tuple[np.ndarray, ...]:
    """`shared_directions`, with those that tell the classes apart first, however strong the others are."""
    if len(spans) == 1:  # A lone view shares only the label. Some of its noise keeps features from being all centre.
        common, noise = _LONE_SHARE * mixture.within, (1 - _LONE_SHARE) * mixture.within
    else:
        linear = _linear_loadings(spans, mixture.within, rank, floor)
        common, noise = linear @ linear.T, linalg.block_diag(*_noise_blocks(spans, mixture.within, linear, floor))
    means = (chances.T * mixture.weights) @ mixture.centres / np.sqrt(mixture.weights @ chances + 1e-12)[:, None]
    signal = common + mixture.between
    vectors = _relative_eigenpairs(signal + _CLASS_PRIORITY * means.T @ means, noise, rank)[1]
    root = np.linalg.cholesky(vectors.T @ signal @ vectors + 1e-9 * np.eye(vectors.shape[1]))
    return noise @ vectors @ root, linalg.solve_triangular(root, vectors.T, lower=True).T


def _linear_loadings(spans: list[slice], covariance: np.ndarray, rank: int, floor: float) -> np.ndarray:
    """Fit `covariance` as `A A'` plus one free block per view. With one view, A is its leading components."""
    if len(spans) == 1:
        values, vectors = leading_eigenpairs(covariance, rank)
        return vectors * np.sqrt(np.maximum(values - 2 * floor, 0))
    own = linalg.block_diag(*(covariance[s, s] for s in spans))
    values, vectors = _relative_eigenpairs(covariance, own, rank)
    # Probabilistic CCA: exact for two views, and for more the place where expectation-maximisation starts.
    loadings = own @ vectors * np.sqrt(np.maximum(values - 1, 0) * len(spans) / (len(spans) - 1))
    for _ in range(5 if len(spans) > 2 else 0):
        noise = _noise_blocks(spans, covariance, loadings, floor)
        weighted = np.vstack([np.linalg.solve(psi, loadings[s]) for psi, s in zip(noise, spans, strict=True)])
        posterior = np.linalg.inv(np.eye(loadings.shape[1]) + loadings.T @ weighted)
        cross = covariance @ weighted @ posterior
        loadings = cross @ matrix_power(posterior + posterior @ weighted.T @ cross, -0.5)
    return loadings


def _relative_eigenpairs(matrix: np.ndarray, metric: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest solutions of `matrix v = value metric v`, with `v' metric v = 1`."""
    values, vectors = linalg.eigh(matrix, metric)
    return np.maximum(values[::-1][:count], 0.0), vectors[:, ::-1][:, :count]


def _noise_blocks(spans: list[slice], covariance: np.ndarray, loadings: np.ndarray, floor: float) -> list[np.ndarray]:
    return [matrix_power(covariance[s, s] - loadings[s] @ loadings[s].T, 1.0, floor) for s in spans]


@dataclasses.dataclass(frozen=True)
class FactorEstimate:
    """`view = shared c + private h + N(0, noise)`, with `h ~ N(0, I)` and `c ~ sum_k weights[k] N(centres[k], I)`."""

    shared: list[np.ndarray]
    private: list[np.ndarray]
    noise: list[np.ndarray]
    weights: np.ndarray
    centres: np.ndarray
    members: sparse.csr_array | None
    """Which rows each prototype averages."""
    chances: np.ndarray | None = None
    """(prototypes, classes), if the rows have labels."""

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        """The loadings of all columns on all factors, shared ones first, and the noise of all columns."""
        return np.hstack([np.vstack(self.shared), linalg.block_diag(*self.private)]), np.concatenate(self.noise)


def fit_factors(
    tables: Sequence[np.ndarray],
    smoothing: Smoothing,
    n_shared: int,
    n_private: Sequence[int],
    n_prototypes: int,
    labels: np.ndarray | None = None,
) -> FactorEstimate:
    """Fit centred, standardised, complete tables. Factors that the data cannot fill get zero loadings.

    With `labels`, each row's chances of some classes, prototypes keep to one class each.
    """
    weights = column_weights(tables)
    tables = [table * w for table, w in zip(tables, weights, strict=True)]
    components = principal_components(tables)
    near = smoothing.neighbours, smoothing.dimensions
    if labels is None:
        prototypes = find_prototypes(components, n_prototypes, *near) if n_prototypes else None
    else:
        prototypes = class_prototypes(components, labels, n_prototypes, *near)
    mixture, floor = smoothed_mixture(components, smoothing, prototypes), smoothing.shrinkage / 2
    factors = shared_factors(components, mixture, *shared_directions(components, mixture, n_shared, floor))

    shared, private, noise = [], [], []
    for view, (table, axes, rest) in enumerate(zip(tables, components.axes, factors.rest, strict=True)):
        outside = outside_variance(components, smoothing, view)
        shared.append(axes @ factors.loadings[components.spans[view]])
        private.append(axes @ private_factors(rest, n_private[view], len(axes), outside, floor)[0])
        variance = (1 - smoothing.shrinkage) * np.mean(table**2, axis=0) + smoothing.shrinkage
        noise.append(np.maximum(variance - np.sum(shared[-1] ** 2, axis=1) - np.sum(private[-1] ** 2, axis=1), floor))

    # Choose the basis in which the factors are uncorrelated, both over the rows and given one row, strongest first.
    information = np.zeros_like(factors.within)
    for view, (a, b, psi) in enumerate(zip(shared, private, noise, strict=True)):
        private[view] = b = b @ np.linalg.eigh(b.T / psi @ b)[1][:, ::-1]
        cross = b.T / psi @ a
        information += a.T / psi @ a - cross.T @ np.linalg.solve(np.eye(len(cross)) + b.T / psi @ b, cross)
    turn = np.linalg.eigh(information + np.linalg.inv(factors.within))[1][:, ::-1]
    upper = linalg.cholesky((turn.T @ factors.within @ turn)[::-1, ::-1], lower=True)[::-1, ::-1]
    shared = [a @ turn @ upper / w[:, None] for a, w in zip(shared, weights, strict=True)]
    private = [b / w[:, None] for b, w in zip(private, weights, strict=True)]
    signs = _signs(np.vstack(shared))
    return FactorEstimate(
        [_padded(a * signs, n_shared) for a in shared],
        [_padded(b * _signs(b), count) for b, count in zip(private, n_private, strict=True)],
        [psi / w**2 for psi, w in zip(noise, weights, strict=True)],
        factors.weights,
        _padded(np.linalg.solve(upper, turn.T @ factors.centres.T).T * signs, n_shared),
        prototypes.members if prototypes else None,
        mixture.chances,
    )


def _signs(loadings: np.ndarray) -> np.ndarray:
    """For each factor, the sign that makes the sum of its cubed loadings positive, whatever the columns' order."""
    return np.where(np.sum(loadings**3, axis=0) < 0, -1.0, 1.0)


def _padded(matrix: np.ndarray, columns: int) -> np.ndarray:
    return np.pad(matrix, ((0, 0), (0, columns - matrix.shape[1])))
