"""The posterior of a `LinearFactors` term: for each row, the Gaussian over its factors that is nearest the true one.

Under a Gaussian, each column's predictor is Gaussian too, so the evidence lower bound is a sum of one-dimensional
integrals, which quadrature gives. The bound is concave for the built-in families. Its best covariance is the inverse of
the expected curvature, and Newton steps find its best mean. A step that would move some predictor by b is scaled by
`log(1 + b) / b`, which ensures progress for logistic, Poisson and negative-binomial likelihoods (Bach 2010).

A categorical unit's likelihood is not a sum over its classes, so its expectations take MacKay's probit approximation.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve
from numpy.polynomial.hermite_e import hermegauss
from scipy.stats import norm, qmc

from mvh._encoded import n_rows
from mvh.energies.base import Energy, State
from mvh.energies.linear_factors import Layout, LinearFactors, LinearParameters
from mvh.energies.marginals import device_scale
from mvh.energies.sole_terms import sole_term
from mvh.families import Family, Natural
from mvh.inference.placement import row_sharding
from mvh.inference.rows import RowGroup, Rows, map_rows

_MANY_COLUMNS = 256
"""With more columns than this the posterior is narrow, and few quadrature nodes are enough."""
_NODES_TO_PREDICT = 15
_DRAWS = 64
_TOLERANCE = 2e-3
"""Inference has converged when a step moves no factor by more than this."""
_CHUNK_ELEMENTS = 2**19


class Observed(NamedTuple):
    """Some rows, with their views side by side."""

    values: Array
    """(rows, columns). Missing values may hold anything finite."""
    seen: Array
    """(rows, columns), false where a value is missing."""
    design: Array
    """(rows, 1 + covariates): a constant, and the covariates."""


class Gaussians(NamedTuple):
    """A Gaussian distribution of each row's factors."""

    means: Array
    """(rows, factors)."""
    covariances: Array
    """(rows, factors, factors)."""


def linear_factors_of(energy: Energy) -> LinearFactors | None:
    """The energy's `LinearFactors` term, if it is that term and nothing else."""
    return sole_term(energy, LinearFactors)


def side_by_side(term: LinearFactors, values: State, gaps: State) -> Observed:
    """Join a batch's blocks. `gaps` is view -> (rows, *unit_shape), and may lack the views that are complete."""
    n = n_rows(values)
    missing = [
        family.per_element(jnp.broadcast_to(gaps.get(name, False), (n, *family.unit_shape)))
        for name, family in term.views.items()
    ]
    seen = ~jnp.hstack([x.reshape(n, -1) for x in missing])
    design = jnp.hstack([jnp.ones((n, 1)), *(values[name].reshape(n, -1) for name in term.covariates)])
    return Observed(jnp.where(seen, jnp.hstack([values[name].reshape(n, -1) for name in term.views]), 0), seen, design)


class Likelihood:
    """The columns' likelihood as a function of their predictors. Make and use it inside one `jit`."""

    def __init__(self, layout: Layout, parameters: LinearParameters) -> None:
        self.layout = layout
        self.parameters = parameters
        self.loadings = layout.total_loadings(parameters)
        self.products = pair_products(self.loadings)
        self.is_curved = np.repeat(
            [not f.quadratic for f in layout.views.values()], [f.size for f in layout.views.values()]
        )
        """Which columns have a log-likelihood that is not a quadratic in the predictor."""
        self.n_nodes = 3 if len(self.loadings) > _MANY_COLUMNS else 9

    def means(self, factors: Array, design: Array) -> Array:
        """The predictors, (..., rows, columns), at some values of the factors."""
        return factors @ self.loadings.T + design @ self.parameters.effects.T

    def variances(self, covariances: Array) -> Array:
        """The predictors' variances, (rows, columns)."""
        first, second = np.triu_indices(covariances.shape[1])
        return jnp.maximum((covariances[:, first, second] * np.where(first == second, 1, 2)) @ self.products.T, 0)

    def family(self, name: str) -> tuple[Family, Array]:
        """A view's family with its learned option, and its `spreads` in its own shape."""
        family = self.layout.views[name]
        spreads = self.parameters.spreads[self.layout.columns[name]].reshape(family.shape)
        return family if family.learned_option is None else family._with_learned(spreads), spreads

    def by_view(self, function: Callable[..., Any], *matrices: Array) -> Any:
        """Apply `function(family, spreads, *parts)` to each view's part of some matrices, and join the results."""
        results = []
        for name, span in self.layout.columns.items():
            family, spreads = self.family(name)
            found = function(family, spreads, *(x[:, span].reshape(-1, *family.shape) for x in matrices))
            results.append(jax.tree.map(lambda x: x.reshape(len(x), -1), found))
        return jax.tree.map(lambda *parts: jnp.hstack(parts), *results)

    def expected(self, rows: Observed, means: Array, variances: Array) -> Array:
        """The expected log-likelihood of each entry, (rows, columns), if its predictor has these moments."""

        def of_view(family: Family, spreads: Array, x: Array, mean: Array, variance: Array) -> Array:
            if family.shape != family.unit_shape:
                return x * jax.nn.log_softmax(mean) - 0.5 * jax.lax.stop_gradient(_class_weights(mean)) * variance
            n_nodes = 2 if family.quadratic else self.n_nodes
            return _average(lambda predictor: _log_prob(family, spreads, predictor, x), mean, variance, n_nodes)

        return jnp.where(rows.seen, self.by_view(of_view, rows.values, means, variances), 0)

    def derivatives(self, rows: Observed, means: Array, variances: Array) -> tuple[Array, Array]:
        """The slope of `expected` in each predictor's mean, and minus its curvature. Both are (rows, columns)."""

        def of_view(family: Family, spreads: Array, x: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
            if family.quadratic:
                return (x - mean) / spreads, jnp.broadcast_to(1 / spreads, x.shape)
            if family.shape != family.unit_shape:
                flattening = jax.lax.rsqrt(1 + np.pi / 8 * variance)
                return x - jax.nn.softmax(flattening * mean), flattening * _class_weights(flattening * mean)
            return _average(
                lambda predictor: family._derivatives_at_predictor(predictor, x), mean, variance, self.n_nodes
            )

        slopes, weights = self.by_view(of_view, rows.values, means, variances)
        return jnp.where(rows.seen, slopes, 0), jnp.where(rows.seen, weights, 0)

    def improved(self, rows: Observed, factors: Array, variances: Array, prior: Array | float = 1.0) -> Gaussians:
        """One Newton step from these means of the factors. `prior` is their prior precision, (rows, factors)."""
        slopes, weights = self.derivatives(rows, self.means(factors, rows.design), variances)
        prior = jnp.broadcast_to(prior, factors.shape)
        covariances = inverse(symmetric(weights @ self.products) + prior[..., None] * jnp.eye(factors.shape[1]))
        step = jnp.einsum("nij,nj->ni", covariances, slopes @ self.loadings - prior * factors)
        reach = jnp.max(jnp.where(rows.seen & self.is_curved, jnp.abs(step @ self.loadings.T), 0), axis=1)
        return Gaussians(factors + damping(reach)[:, None] * step, covariances)

    def posterior(self, rows: Observed, most_steps: int) -> tuple[Gaussians, Array]:
        """Each row's posterior, and how far its last step moved it. It has no gradient.

        A row stops when it has converged, so its result doesn't depend on the other rows.
        """

        def step(carry: tuple[Gaussians, Array, Array]) -> tuple[Gaussians, Array, Array]:
            old, change, count = carry
            new = self.improved(rows, old.means, self.variances(old.covariances))
            # Where little is observed, the covariance and the curvature that it implies could otherwise oscillate.
            share = jnp.where(count < 8, 1.0, 0.5)
            new = new._replace(covariances=share * new.covariances + (1 - share) * old.covariances)
            moves = jnp.hstack([new.means - old.means, jnp.diagonal(new.covariances - old.covariances, 0, 1, 2)])
            is_done = change <= _TOLERANCE
            kept = jax.tree.map(lambda a, b: jnp.where(is_done.reshape(-1, *[1] * (a.ndim - 1)), a, b), old, new)
            return kept, jnp.where(is_done, change, jnp.abs(moves).max(axis=1)), count + 1

        n, k = len(rows.values), self.loadings.shape[1]
        start = Gaussians(jnp.zeros((n, k)), jnp.zeros((n, k, k))), jnp.ones(n), jnp.zeros((), int)
        found, change, _ = jax.lax.while_loop(lambda c: (c[1] > _TOLERANCE).any() & (c[2] < most_steps), step, start)
        return found, change


def pair_products(x: Array) -> Array:
    """The upper triangle of each row's outer product with itself: (n, k) -> (n, k (k + 1) / 2)."""
    first, second = np.triu_indices(x.shape[1])
    return x[:, first] * x[:, second]


def symmetric(triangles: Array) -> Array:
    """The symmetric matrices, (n, k, k), that have these upper triangles."""
    k = int((2 * triangles.shape[1]) ** 0.5)
    first, second = np.triu_indices(k)
    place = np.zeros((k, k), int)
    place[first, second] = place[second, first] = np.arange(len(first))
    return triangles[:, place]


def inverse(matrices: Array) -> Array:
    """Invert positive definite matrices. A little is added to the diagonal, to cover their rounding."""
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1]), matrices.shape)
    return cho_solve((jnp.linalg.cholesky(matrices * (1 + 1e-5 * identity)), True), identity)


def damping(reach: Array) -> Array:
    """The share to take of a Newton step that would move some predictor this far."""
    return jnp.log1p(reach + 1e-6) / (reach + 1e-6)


def _average(function: Callable[[Array], Any], mean: Array, variance: Array, n_nodes: int) -> Any:
    """The mean of an elementwise function of Gaussian variables, by Gauss-Hermite quadrature."""
    nodes, weights = hermegauss(n_nodes)
    deviation = jnp.sqrt(variance + 1e-12)
    shape = (-1, *[1] * mean.ndim)
    values = function(mean + nodes.reshape(shape) * deviation)
    shares = (weights / weights.sum()).tolist()
    return jax.tree.map(lambda x: sum(share * x[i] for i, share in enumerate(shares)), values)


def _log_prob(family: Family, spreads: Array, predictor: Array, x: Array) -> Array:
    """The log probability of each element's value. Those of a categorical unit sum to that of its class."""
    if family.quadratic:
        return -0.5 * ((x - predictor) ** 2 / spreads + jnp.log(2 * jnp.pi * spreads))
    if family.shape != family.unit_shape:
        return x * jax.nn.log_softmax(predictor)
    return family._log_prob_at_predictor(predictor, x)


def _class_weights(logits: Array) -> Array:
    """A diagonal stand-in for a categorical unit's curvature. It is exact for two classes with opposite loadings."""
    p = jax.nn.softmax(logits)
    return p * (1 - p) * (p.shape[-1] / max(p.shape[-1] - 1, 1))


def _fixed_draws(posterior: Gaussians) -> tuple[Array, np.ndarray, Array]:
    """Antithetic quasi-random draws, (draws, rows, factors); the normals behind them; and the Cholesky factors."""
    k = posterior.means.shape[1]
    half = norm.ppf(qmc.Sobol(k, seed=0).random(_DRAWS // 2))
    normals = np.vstack([half, -half]) / np.sqrt(np.mean(half**2, axis=0))
    roots = jnp.linalg.cholesky(posterior.covariances * (1 + 1e-5 * jnp.eye(k)))
    return posterior.means + jnp.einsum("nij,sj->sni", roots, normals), normals, roots


# The compiled work on one chunk of rows.


@functools.partial(jax.jit, static_argnums=3)
@jax.default_matmul_precision("highest")
def _posterior(term: LinearFactors, values: State, gaps: State, most_steps: int) -> tuple[Gaussians, Array]:
    return Likelihood(term.layout, term.parameters()).posterior(side_by_side(term, values, gaps), most_steps)


@jax.jit
@jax.default_matmul_precision("highest")
def _moments(term: LinearFactors, values: State, gaps: State, posterior: Gaussians) -> dict[str, tuple[Array, Array]]:
    likelihood = Likelihood(term.layout, term.parameters())
    design = side_by_side(term, values, gaps).design
    means, variances = likelihood.means(posterior.means, design), likelihood.variances(posterior.covariances)
    found = {}
    for name, span in term.layout.columns.items():
        family, spreads = likelihood.family(name)
        mean, variance = (x[:, span].reshape(-1, *family.shape) for x in (means, variances))
        if family.quadratic:
            variance += spreads
        elif family.shape != family.unit_shape:
            shifts = (_fixed_draws(posterior)[0] - posterior.means) @ likelihood.loadings[span].T
            mean = jax.nn.softmax(mean + shifts.reshape(-1, *mean.shape)).mean(axis=0)
            variance = mean * (1 - mean)
        else:
            mean, variance = _predictive_moments(family, mean, variance)
        is_missing = family.per_element(gaps[name])
        found[name] = jnp.where(is_missing, mean, values[name]), jnp.where(is_missing, variance, 0)
    for name, span in term.layout.spans.items():
        scales = term.scales[name][...]
        found[name] = (
            scales * posterior.means[:, span],
            scales**2 * jnp.diagonal(posterior.covariances, 0, 1, 2)[:, span],
        )
    return found


def _predictive_moments(family: Family, mean: Array, variance: Array) -> tuple[Array, Array]:
    """The mean and variance of units whose predictors are Gaussian with these moments."""
    centre = family._moments_at_predictor(mean)[0]

    def about_centre(predictor: Array) -> tuple[Array, Array]:
        own_mean, own_variance = family._moments_at_predictor(predictor)
        return own_mean - centre, own_variance + (own_mean - centre) ** 2

    shift, square = _average(about_centre, mean, variance, _NODES_TO_PREDICT)
    return centre + shift, jnp.maximum(square - shift**2, 0)


@jax.jit
@jax.default_matmul_precision("highest")
def _log_likelihood(term: LinearFactors, values: State, gaps: State, posterior: Gaussians) -> Array:
    """Each row's log-likelihood, by importance sampling from its posterior."""
    likelihood = Likelihood(term.layout, term.parameters())
    rows = side_by_side(term, values, gaps)
    draws, normals, roots = _fixed_draws(posterior)

    def log_joint(factors: Array) -> Array:
        terms = likelihood.by_view(_log_prob, likelihood.means(factors, rows.design), rows.values)
        return jnp.where(rows.seen, terms, 0).sum(axis=1) - 0.5 * jnp.sum(factors**2, axis=1)

    log_weights = jax.lax.map(log_joint, draws) + 0.5 * np.sum(normals**2, axis=1, keepdims=True)
    return jax.nn.logsumexp(log_weights, axis=0) - np.log(_DRAWS) + jnp.log(jnp.diagonal(roots, 0, 1, 2)).sum(axis=1)


@jax.jit
@jax.default_matmul_precision("highest")
def _draws(key: Array, term: LinearFactors, values: State, gaps: State, factors: Array) -> State:
    """The views, with their missing values drawn given the factors."""
    likelihood = Likelihood(term.layout, term.parameters())
    predictors = likelihood.means(factors, side_by_side(term, values, gaps).design)
    drawn = dict(values)
    for i, (name, span) in enumerate(term.layout.columns.items()):
        family, spreads = likelihood.family(name)
        x = predictors[:, span].reshape(-1, *family.shape)
        natural = Natural(x / spreads, jnp.ones_like(x) / spreads) if family.quadratic else family._from_predictor(x)
        new = family.sample(jax.random.fold_in(key, i), natural)
        drawn[name] = jnp.where(family.per_element(gaps[name]), new, values[name])
    return drawn


class FactorPosterior(NamedTuple):
    """The answers of a `LinearFactors` term for tables of rows, which are as for `Posterior`."""

    term: LinearFactors
    fill: Rows
    sweeps: int
    """Inference takes up to three times this many Newton steps."""

    def moments(self, data: Rows, names: tuple[str, ...]) -> tuple[Rows, Rows, np.ndarray]:
        """The means and the variances of some blocks, and how far each row's last step moved it."""

        def of_chunk(_chunk: RowGroup, values: Rows, gaps: Rows, _: None) -> tuple[dict, Array]:
            posterior, change = _posterior(self.term, values, gaps, 3 * self.sweeps)
            found = _moments(self.term, values, gaps, posterior)
            return {name: found[name] for name in names}, change

        found, change = self._map(of_chunk, data)
        return {name: x[0] for name, x in found.items()}, {name: x[1] for name, x in found.items()}, change

    def log_likelihood(self, data: Rows) -> np.ndarray:
        """An estimate of the log probability of each row's observed entries, (rows,)."""

        def of_chunk(_chunk: RowGroup, values: Rows, gaps: Rows, _: None) -> Array:
            return _log_likelihood(self.term, values, gaps, _posterior(self.term, values, gaps, 3 * self.sweeps)[0])

        return self._map(of_chunk, data).astype(float)

    def sample(self, seed: int, data: Rows, n: int) -> Rows:
        """View or input -> (n, rows, *shape), with the missing values drawn independently each time."""
        posterior = self._map(lambda _, values, gaps, __: _posterior(self.term, values, gaps, 3 * self.sweeps)[0], data)
        variances, axes = np.linalg.eigh(posterior.covariances)
        normals = np.random.default_rng(seed).normal(size=(n, *variances.shape)) * np.sqrt(variances.clip(0))
        factors = (posterior.means + np.einsum("nij,snj->sni", axes, normals)).astype(np.float32)

        def of_chunk(chunk: RowGroup, values: Rows, gaps: Rows, own: np.ndarray) -> State:
            return _draws(jax.random.fold_in(jax.random.key(seed), chunk.rows[0]), self.term, values, gaps, own)

        repeated = {name: np.concatenate([x] * n) for name, x in data.items()}
        drawn = self._map(of_chunk, repeated, np.concatenate(factors), scale=1)
        return {name: x.reshape(n, -1, *x.shape[1:]) for name, x in drawn.items()}

    def _map(self, function: Callable[..., Any], data: Rows, extra: Any = None, scale: int | None = None) -> Any:
        """`map_rows` over all rows. Draws fix `scale`, since their chunks must not depend on the device."""
        term = self.term
        group = RowGroup(np.arange(n_rows(data)), chunk_rows(term.layout) * (scale or device_scale()), frozenset())
        fill = {name: self.fill[name] for name in term.covariates | term.views}
        return map_rows(function, [group], term.views, data, fill, extra, sharding=row_sharding(term))


def chunk_rows(layout: Layout) -> int:
    """How many rows to take at a time on a CPU: a power of two from 32 to 256."""
    width = sum(family.size for family in layout.views.values()) + sum(f.size for f in layout.factors.values()) ** 2
    return 1 << int(np.clip(np.log2(_CHUNK_ELEMENTS / width), 5, 8))
