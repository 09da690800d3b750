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


def find_prototypes(components: Components, count: int, neighbours: int, dimensions: int = 64) -> Prototypes:
    """Make `count` overlapping prototypes of about `neighbours` rows each, near in so many `dimensions`."""
    joint = _memberships(_agreement(components, dimensions), count, neighbours)
    weights = joint.sum(axis=1)
    members = sparse.csr_array(joint / weights[:, None])
    centres = members @ components.scores
    # Where neighbours differ little from any other rows, their average is mostly their own noise. So each direction
    # is scaled down by the fourth root of the share of its variance that the centres explain.
    total = components.covariance + 1e-3 * np.eye(len(components.covariance))  # less than any shrinkage adds
    share, directions = linalg.eigh(centres.T * weights @ centres, total)
    centres = (centres @ directions * np.clip(share, 0, 1) ** 0.25) @ (total @ directions).T
    return Prototypes(weights, centres, centres.T * weights @ centres, members)


def _agreement(components: Components, dimensions: int) -> np.ndarray:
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
