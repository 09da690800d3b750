"""A mixture of Gaussians with one covariance, and its reduction to shared and private factors."""

import dataclasses

import numpy as np
from scipy import linalg

from mvh.training.starts.components import Components, leading_eigenpairs, matrix_power
from mvh.training.starts.prototypes import Prototypes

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
