"""Prototypes: averages of neighbouring rows, which carry the structure that a covariance cannot."""

import dataclasses

import numpy as np
from scipy import linalg, sparse
from sklearn.neighbors import NearestNeighbors

from mvh.training.starts.components import Components, leading_eigenpairs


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
