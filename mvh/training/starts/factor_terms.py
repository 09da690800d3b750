"""Plan the sizes of a `Factors` term, and set its parameters, for views of any family."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mvh._threads import one_blas_thread
from mvh.energies.factors import LEAST_NOISE, Factors, Loadings
from mvh.families import Bernoulli, Categorical, Gaussian, Poisson
from mvh.families.base import Family
from mvh.training.starts.calibration import noise_multiples
from mvh.training.starts.completion import completed_tables
from mvh.training.starts.counts import prototype_rates, tune_counts
from mvh.training.starts.factor_start import FactorStart, fit_factors
from mvh.training.starts.marginals import marginals, spaced_rows
from mvh.training.starts.mixture import Smoothing
from mvh.training.starts.selection import choose

MAX_PROTOTYPES = 2000
MAX_COUNT_PROTOTYPES = 200
"""Each prototype holds a rate for every count column, so there are fewer when a view is Poisson."""
MAX_PRIVATE_IN_ALL = 640
LEAST_DISCRETE_SCALE = 0.5
"""A fair coin's deviation. Blown up to unit variance, rare events would get weights too strong for mean field."""


class FactorPlan(NamedTuple):
    """Sizes and smoothing that predicted held-out rows well."""

    n_shared: int
    n_private: dict[str, int]
    n_prototypes: int
    smoothing: Smoothing
    score: float


@one_blas_thread()
def plan_factors(
    views: Mapping[str, Family], data: Mapping[str, np.ndarray], n_shared: int | None, prototypes: bool
) -> FactorPlan:
    """Cross-validate on the rows of `data`, whose gaps are NaN. `n_shared` is kept if it is given."""
    data = spaced_rows(data)
    tables = [table for table, _, _ in _standardised(views, data)]
    rows = len(tables[0])
    counts = {i: data[n].reshape(rows, -1) for i, (n, f) in enumerate(views.items()) if isinstance(f, Poisson)}
    most = min(rows, MAX_COUNT_PROTOTYPES if counts else MAX_PROTOTYPES) if prototypes else 0
    smoothing, shared, private, score = choose(tables, most, n_shared)
    private = min(private, max(MAX_PRIVATE_IN_ALL // len(views), 1))
    sizes = {name: 0 if isinstance(f, Poisson) else min(private, f.size) for name, f in views.items()}

    def fit(part: list[np.ndarray], s: Smoothing) -> FactorStart:
        return fit_factors(part, s, shared, list(sizes.values()), min(most, len(part[0])))

    if counts and prototypes:  # Prototypes are a Poisson view's only link to the others.
        smoothing = dataclasses.replace(smoothing, dimensions=int(np.clip(shared, 4, 16)))
        smoothing, score = tune_counts(tables, counts, smoothing, fit)
    return FactorPlan(shared, sizes, most if smoothing.neighbours else 0, smoothing, score)


@one_blas_thread()
def start_factors(term: Factors, data: Mapping[str, Any], smoothing: Smoothing | None) -> None:
    """Set the term's parameters from rows whose gaps are NaN. Without a `smoothing`, one is cross-validated."""
    data = spaced_rows(data)
    gappy, offsets, scales = zip(*_standardised(term.views, data), strict=True)
    rows = len(gappy[0])
    chosen = smoothing or choose(gappy, term.n_prototypes, term.n_shared).smoothing
    tables = completed_tables(gappy, lambda part: fit_factors(part, chosen, term.n_shared, term.n_private, 0))
    copies, centres = len(tables[0]) // rows, [table.mean(axis=0) for table in tables]
    smoothing = dataclasses.replace(chosen, neighbours=copies * (chosen.neighbours or min(32, rows // 2)))
    centred = [table - centre for table, centre in zip(tables, centres, strict=True)]
    start = fit_factors(centred, smoothing, term.n_shared, term.n_private, term.n_prototypes)
    for i, (name, family) in enumerate(term.views.items()):
        if name in term.loadings:
            # Inferred gaps may move a mean. That of a discrete column stays, so as to stay inside its support.
            offset = offsets[i] if family.discrete else offsets[i] + scales[i] * centres[i]
            _start_loadings(
                term.loadings[name], rows, offset, scales[i], start.shared[i], start.private[i], start.noise[i]
            )
        else:
            usual, departures = prototype_rates(np.tile(data[name].reshape(rows, -1), (copies, 1)), start)
            strength = smoothing.strengths[i] if smoothing.strengths else 1.0
            term.rates[name].usual[...] = _array(np.log(usual))
            term.rates[name].departures[...] = _array(np.log1p(strength * departures))
    if term.n_prototypes:
        term.centres[...], term.logits[...] = _array(start.centres), _array(np.log(start.weights))


@one_blas_thread()
def calibrate_factors(term: Factors, data: Mapping[str, np.ndarray], smoothing: Smoothing) -> dict[str, np.ndarray]:
    """View -> (2, *shape): what to add to the variance of a scattered gap, and of a gap in a view missing whole.

    It takes complete rows of Gaussian views. For other data there are no corrections.
    """
    tables = [table for table, _, _ in _standardised(term.views, data)]
    complete = ~np.any([np.isnan(table).any(axis=1) for table in tables], axis=0)
    if complete.mean() < 0.8 or not all(isinstance(family, Gaussian) for family in term.views.values()):
        return {}

    def fit(part: list[np.ndarray]) -> FactorStart:
        return fit_factors(part, smoothing, term.n_shared, term.n_private, min(term.n_prototypes, len(part[0])))

    corrections = {}
    for name, multiples in zip(term.views, noise_multiples([t[complete] for t in tables], fit), strict=True):
        view = term.loadings[name]
        noise = (np.exp(np.asarray(view.log_noise[...])) + LEAST_NOISE) * np.asarray(view.scale[...]) ** 2
        corrections[name] = np.outer(multiples, noise).reshape(2, *view.family.shape).astype(np.float32)
    return corrections


def _standardised(views: Mapping[str, Family], data: Mapping[str, np.ndarray]) -> list[tuple[np.ndarray, ...]]:
    """For each view: its flattened table in standard units, and the offset and scale that gave it."""
    found: list[tuple[np.ndarray, ...]] = []
    for name, x in spaced_rows({name: data[name] for name in views}).items():
        family, table = views[name], x.reshape(len(x), -1)
        table = np.log1p(table) if isinstance(family, Poisson) else table
        (offset,), (variance,) = (moment.values() for moment in marginals({name: table}))
        scale = np.maximum(np.sqrt(variance), LEAST_DISCRETE_SCALE if family.discrete else 0)
        found.append(((table - offset.astype(float)) / scale, offset, scale))
    return found


def _start_loadings(
    view: Loadings, rows: int, offset: np.ndarray, scale: np.ndarray, a: np.ndarray, b: np.ndarray, noise: np.ndarray
) -> None:
    family = view.family
    if not view.learns_noise:
        a, b, scale = a * scale[:, None], b * scale[:, None], np.ones_like(scale)
    if family.discrete:
        # A discrete unit answers a field with its whole variance, not with its noise alone. Many of them with little
        # noise would reinforce each other until they lock, so the more there are, the nearer their noise is to 1.
        noise = noise ** (np.prod(family.unit_shape) ** -0.5)
        view.bias[...] = _array(_discrete_bias(family, rows, offset, scale, np.hstack([a, b]), noise))
    view.offset[...], view.scale[...] = _array(offset), _array(scale)
    view.log_noise[...] = _array(np.log(np.maximum(noise - LEAST_NOISE, LEAST_NOISE)))
    # A trace of the random start stays, so that a factor with zero loadings can still learn.
    view.shared[...] = _array(a + 0.01 * np.asarray(view.shared[...]))
    view.private[...] = _array(b + 0.01 * np.asarray(view.private[...]))


def _discrete_bias(
    family: Family, rows: int, mean: np.ndarray, scale: np.ndarray, loadings: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """The field that gives each unit its mean, less the field that it sends to itself through the hidden units."""
    middle = 1 / family.classes if isinstance(family, Categorical) else 0.5
    smoothed = ((rows * mean + 0.5 * middle) / (rows + 0.5)).reshape(family.shape)
    field = np.asarray(family.match(_array(smoothed), _array(scale.reshape(family.shape) ** 2)).field)
    weighted = loadings / noise[:, None]
    root = np.linalg.cholesky(np.eye(loadings.shape[1]) + loadings.T @ weighted)
    echo = (np.linalg.solve(root, weighted.T).T / scale[:, None]).reshape(*family.shape, -1)
    if isinstance(family, Categorical):
        field = field - 0.5 * np.sum((echo - np.sum(smoothed[..., None] * echo, axis=-2, keepdims=True)) ** 2, axis=-1)
    elif isinstance(family, Bernoulli):
        field = field - np.sum(echo**2, axis=-1) * (0.5 - smoothed)
    return field.ravel()


def _array(x: np.ndarray) -> jnp.ndarray:
    return jnp.asarray(np.asarray(x, jnp.result_type(float)))
