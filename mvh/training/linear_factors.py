"""Fitting a `LinearFactors` term: variational EM as its initialiser, and the evidence lower bound as a trainer.

A view's loadings on a factor have a Gaussian prior whose variance is estimated, so a factor that a view doesn't need
fades from it. Each step of EM takes one Newton step in every row's factors, and one in every column's parameters. It
then moves to the basis in which the factors have mean 0 and covariance I whatever the covariates, which changes no
predictor and saves many steps (Liu, Rubin and Wu 1998).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.scipy.linalg import solve_triangular
from sklearn.utils.extmath import randomized_svd

from mvh._arrays import one_blas_thread
from mvh._encoded import Encoded
from mvh._streams import summary
from mvh.energies.base import Energy
from mvh.energies.linear_factors import Layout, LinearFactors, LinearParameters, has_size
from mvh.energies.sole_terms import is_whole_energy
from mvh.families import Family
from mvh.inference.variational import (
    FactorPosterior,
    Gaussians,
    Likelihood,
    Observed,
    chunk_rows,
    damping,
    inverse,
    linear_factors_of,
    pair_products,
    side_by_side,
    symmetric,
)
from mvh.training.batches import Batch
from mvh.training.initializers import TermInitializer, initializer_for
from mvh.training.trainer import Carry, Trainer

_FIRST_STEPS = 3
"""These steps fit the columns to the initial factors, and leave those alone."""
_STEPS = 10
_SMALL_CELLS = 2**19
"""Data with fewer cells than this gets three times as many steps."""
_LAST_STEPS = 2
"""These steps include the rows that were held out for the score."""
_HELD_OUT_ROWS = 256
_MOST_SCORED_VIEWS = 6
_EFFECT_PRECISION = 0.5
"""The prior precision of a covariate's effect."""
_SCALE_POWER = 1 / 8
_LEAST_NOISE = 1e-3
_NOISE_PRIOR_ROWS = 2.0


class _Estimate(NamedTuple):
    """What EM carries from step to step. Arrays for the rows are (chunks, rows in a chunk, ...)."""

    parameters: LinearParameters
    errors: Array
    """(columns, factors), the posterior variances of the loadings."""
    priors: Array
    """(columns, factors), their prior variances."""
    factors: Array
    """The posterior means of the rows' factors."""
    variances: Array
    """The posterior variances of the rows' predictors."""


class VariationalEM:
    """The state of an estimate of a `LinearFactors` term from some rows.

    Args:
        term: the term, which is only read.
        data: the rows, with NaN for a missing value.
        start: parameters to begin from, with their zeros kept, and the rows' factors, (rows, factors). By default they
            come from principal components, and any loading that the term has is free.
    """

    def __init__(
        self, term: LinearFactors, data: Encoded, start: tuple[LinearParameters, np.ndarray] | None = None
    ) -> None:
        self.layout = layout = term.layout
        self.n = data.n_rows
        values = np.hstack([data[name].reshape(self.n, -1) for name in term.views])
        inputs = [data[name].reshape(self.n, -1) for name in term.covariates]
        design = np.hstack([np.ones((self.n, 1)), *(np.where(np.isnan(x), summary(x).mean, x) for x in inputs)])
        self.size = min(chunk_rows(layout), 1 << (self.n - 1).bit_length())
        self.rows = Observed(*map(self._chunked, (np.nan_to_num(values), ~np.isnan(values), design)))

        self.free, self.mixing = _structure(term)
        self.n_fixed_steps = 0 if start else _FIRST_STEPS
        parameters, factors = start or _principal_start(term, values, design)
        if start:
            self.free = self.free & (np.asarray(parameters.loadings) != 0)
            self.mixing = self.mixing & _is_size(term)[:, None] & _is_size(term) | np.eye(len(self.mixing), dtype=bool)
        stats = summary(values)
        is_gaussian = np.repeat([f.quadratic for f in layout.views.values()], [f.size for f in layout.views.values()])
        self.units = np.where(is_gaussian & (stats.std > 0), stats.std**2, 1.0)
        """Each predictor's natural variance, in which priors are measured."""
        priors = 0.1 * self.units[:, None] * np.ones(self.free.shape)
        arrays = jax.tree.map(lambda x: np.asarray(x, np.float32), (parameters, np.zeros_like(priors), priors))
        self.estimate = _Estimate._make([*arrays, self._chunked(factors), self._chunked(np.zeros_like(values))])

    @one_blas_thread()
    def iterate(self, steps: int, held_out: np.ndarray | None = None) -> "VariationalEM":
        """Take steps of EM. The rows of the mask `held_out` have no say in the parameters."""
        weights = self._chunked(np.ones(self.n) if held_out is None else 1.0 - held_out)
        constants = self.free, self.mixing, self.units.astype(np.float32)
        for step in range(self.n_fixed_steps + steps):
            self.estimate = _step(
                self.layout, self.estimate, self.rows, weights, *constants, step >= self.n_fixed_steps
            )
        self.n_fixed_steps = 0
        jax.block_until_ready(self.estimate)
        return self

    @property
    def parameters(self) -> LinearParameters:
        """The current parameters, as NumPy arrays."""
        return jax.device_get(self.estimate.parameters)

    def gaussian_sites(self) -> tuple[np.ndarray, np.ndarray]:
        """The Gaussian observations of the predictors that stand in for the data: their values and their precisions."""
        found = _sites(self.layout, self.estimate, self.rows)
        values, precisions = (np.concatenate(np.asarray(x, float))[: self.n] for x in found)
        return values, precisions

    def working_noise(self) -> np.ndarray:
        """Each column's noise variance on the scale of its predictor: one over its mean curvature, (columns,)."""
        precisions = self.gaussian_sites()[1]
        return (np.count_nonzero(precisions, axis=0) + 1e-9) / (precisions.sum(axis=0) + 1e-9)

    def _chunked(self, x: np.ndarray) -> Array:
        padded = np.pad(x, [(0, -self.n % self.size)] + [(0, 0)] * (x.ndim - 1))
        return jnp.asarray(padded.reshape(-1, self.size, *x.shape[1:]).astype(bool if x.dtype == bool else np.float32))


def _is_size(term: LinearFactors) -> np.ndarray:
    """Which factors belong to the block of sizes."""
    return np.repeat([name == term.size for name in term.hidden], [family.size for family in term.hidden.values()])


def _structure(term: LinearFactors) -> tuple[np.ndarray, np.ndarray]:
    """The loadings that a term has, (columns, factors); and which factors each may absorb in a change of basis."""
    layout = term.layout
    blocks = np.repeat(list(term.hidden), [family.size for family in term.hidden.values()])
    private = dict(term.private)
    by_view = [(blocks == term.shared) | (blocks == private.get(name, "")) for name in term.views]
    free = np.repeat(by_view, [family.size for family in layout.views.values()], axis=0)
    return free, np.tril((blocks[:, None] == blocks) | (blocks == term.shared))


@one_blas_thread()
def _principal_start(
    term: LinearFactors, values: np.ndarray, design: np.ndarray
) -> tuple[LinearParameters, np.ndarray]:
    """Parameters without loadings, and factors from each view's principal components.

    The shared factors are the directions on which those components agree, and the private ones are what they leave.
    """
    layout, n = term.layout, len(values)
    spans, private = layout.spans, dict(term.private)
    factors = np.zeros((n, sum(family.size for family in term.hidden.values())))
    sizes = np.zeros((len(layout.sized), factors.shape[1]))
    effects = np.zeros((values.shape[1], design.shape[1]))
    spreads = np.ones(values.shape[1])
    components = {}
    for name, columns in layout.columns.items():
        family = layout.views[name]
        x, log_size, effects[columns, 0], spreads[columns] = _linearised(
            family, values[:, columns], name in layout.sized
        )
        if name in layout.sized:
            i = layout.sized.index(name)
            j = spans[str(term.size)].start + i
            sizes[i, j] = max(log_size.std(), 0.05)
            factors[:, j] = log_size / sizes[i, j]
        has_view = x.any(axis=1)
        x[has_view] -= design[has_view] @ np.linalg.lstsq(design[has_view], x[has_view], rcond=1e-5)[0]
        rank = sum(term.hidden[block].size for block in (term.shared, private.get(name)) if block)
        u, s, _ = randomized_svd(x, min(rank, *x.shape), random_state=0)
        noise_edge = np.mean(x**2) * (n**0.5 + x.shape[1] ** 0.5) ** 2 + 1e-12
        components[name] = u, s, u * np.sqrt(s**2 / (s**2 + noise_edge))

    def leading(x: np.ndarray, block: str) -> np.ndarray:
        u, s, _ = np.linalg.svd(x, full_matrices=False)
        u = u[:, s > 1e-4 * s[0]][:, : term.hidden[block].size]
        factors[:, spans[block].start : spans[block].start + u.shape[1]] = u * n**0.5
        return u

    shared = leading(np.hstack([weighted for _, _, weighted in components.values()]), term.shared)
    for name, block in private.items():
        u, s, _ = components[name]
        leading((u - shared @ (shared.T @ u)) * s, block)
    return LinearParameters(np.zeros((len(effects), factors.shape[1])), sizes, effects, spreads), factors  # type: ignore[arg-type]


def _linearised(family: Family, x: np.ndarray, is_sized: bool) -> tuple[np.ndarray, ...]:
    """A view as roughly Gaussian columns, with 0 for a missing value; its rows' log sizes; its biases and spreads."""
    stats = summary(x)
    log_size = np.zeros(len(x))
    spreads = np.full(x.shape[1], 1.0 if family.learned_option is None else family._initial_option())
    if has_size(family):
        mean = stats.mean + 0.5 / stats.count.clip(1)
        if is_sized:
            log_size = np.log((np.nansum(x, axis=1) + 0.5) / (~np.isnan(x) @ mean + 0.5))
        bias = np.log(mean)
        x = np.log1p(x * np.exp(-log_size)[:, None].astype(np.float32))
        return np.nan_to_num(x - summary(x).mean).astype(np.float32), log_size, bias, spreads
    if family.quadratic:
        bias = stats.mean
        spreads = np.where((stats.std > 0) & getattr(family, "learn_variance", False), stats.std**2, 1.0)
    else:
        mean = stats.mean.reshape(family.shape).astype(np.float32)
        bias = np.asarray(jax.jit(family.match)(mean, np.ones_like(mean)).field).ravel()
    standardised = np.nan_to_num((x - stats.mean) / np.where(stats.std > 0, stats.std, 1))
    return standardised.astype(np.float32), log_size, bias, spreads


class _Sums(NamedTuple):
    """Sums over the rows. A row's regressors are its factors and then its design."""

    grams: Array
    """(columns, pairs of regressors): their second moments, weighted by each column's curvature."""
    targets: Array
    """(columns, regressors): their products with each column's weighted working response."""
    moments: Array
    """(pairs of regressors,), unweighted."""
    spread_scores: Array
    """(3, columns): the number of values, and the sums of the slope in the log spread and of its square."""


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _step(
    layout: Layout,
    old: _Estimate,
    rows: Observed,
    weights: Array,
    free: Array,
    mixing: Array,
    units: Array,
    moves: bool,
) -> _Estimate:
    """One step of EM. The rows' factors stay as they are unless it `moves` them."""
    likelihood = Likelihood(layout, old.parameters)
    k, width = free.shape[1], rows.design.shape[-1]
    first, second = np.triu_indices(k + width)

    def add_chunk(sums: _Sums, chunk: tuple[Observed, Array, Array, Array]) -> tuple[_Sums, tuple[Array, Array]]:
        part, weight, factors, variances = chunk
        curvatures = likelihood.derivatives(part, likelihood.means(factors, part.design), variances)[1]
        posterior = likelihood.improved(part, factors, variances, 1 + curvatures @ old.errors)
        factors, covariances = jnp.where(moves, posterior.means, factors), moves * posterior.covariances
        variances = likelihood.variances(covariances) + (factors**2 + jnp.diagonal(covariances, 0, 1, 2)) @ old.errors.T
        means = likelihood.means(factors, part.design)
        slopes, curvatures = (weight[:, None] * x for x in likelihood.derivatives(part, means, variances))
        regressors = jnp.hstack([factors, part.design])
        seconds = pair_products(regressors) + jnp.pad(covariances, ((0, 0), (0, width), (0, width)))[:, first, second]

        def at_spreads(log_spreads: Array) -> Array:
            changed = Likelihood(layout, old.parameters._replace(spreads=jnp.exp(log_spreads)))
            return changed.expected(part, means, variances)

        scores = jax.jvp(at_spreads, (jnp.log(old.parameters.spreads),), (jnp.ones(len(free)),))[1]
        new = _Sums(
            curvatures.T @ seconds,
            (slopes + curvatures * means).T @ regressors,
            weight @ seconds,
            jnp.stack([weight @ x for x in (part.seen.astype(float), scores, scores**2)]),
        )
        return jax.tree.map(jnp.add, sums, new), (factors, variances)

    n = len(free)
    zeros = _Sums(jnp.zeros((n, len(first))), jnp.zeros((n, k + width)), jnp.zeros(len(first)), jnp.zeros((3, n)))
    sums, of_rows = jax.lax.scan(add_chunk, zeros, (rows, weights, old.factors, old.variances))
    factors, variances = of_rows
    new = _updated_columns(likelihood, old._replace(factors=factors, variances=variances), sums, rows, free, units)
    return _standardised(layout, new, symmetric(sums.moments[None])[0] / weights.sum(), rows, free, mixing, units)


def _updated_columns(
    likelihood: Likelihood, old: _Estimate, sums: _Sums, rows: Observed, free: Array, units: Array
) -> _Estimate:
    """One Newton step in each column's loadings and effects, and one step in its spread."""
    parameters, k = old.parameters, free.shape[1]
    width = parameters.effects.shape[1]
    grams = symmetric(sums.grams)
    is_free = jnp.hstack([free, jnp.ones((len(free), width), bool)])
    precisions = jnp.hstack([1 / old.priors, np.r_[1e-3, np.full(width - 1, _EFFECT_PRECISION)] / units[:, None]])
    slopes = sums.targets - jnp.einsum("dij,dj->di", grams, jnp.hstack([likelihood.loadings, parameters.effects]))
    slopes -= precisions * jnp.hstack([parameters.loadings, parameters.effects])
    covariances = inverse(grams * (is_free[:, None] & is_free[..., None]) + precisions[..., None] * jnp.eye(k + width))
    step = jnp.einsum("dij,dj->di", covariances, slopes * is_free)

    def reach(chunk: tuple[Observed, Array]) -> Array:
        part, factors = chunk
        return jnp.max(jnp.where(part.seen, jnp.abs(jnp.hstack([factors, part.design]) @ step.T), 0), axis=0)

    step *= damping(likelihood.is_curved * jax.lax.map(reach, (rows, old.factors)).max(axis=0))[:, None]

    spreads = []
    for name, columns in likelihood.layout.columns.items():
        family, spread = likelihood.layout.views[name], parameters.spreads[columns]
        count, score, square = sums.spread_scores[:, columns]
        if getattr(family, "learn_variance", False):
            errors = spread * (count + 2 * score) / units[columns]
            typical = (errors.sum() + 1e-6) / (count.sum() + 1e-6)
            noise = (errors + _NOISE_PRIOR_ROWS * typical) / (count + _NOISE_PRIOR_ROWS)
            spread = units[columns] * jnp.maximum(noise, _LEAST_NOISE)
        elif family.learned_option is not None:  # Scoring, under a log-normal prior about the view's typical value.
            log_spread = jnp.log(spread)
            typical = (square + 1e-6) @ log_spread / (square + 1e-6).sum()
            information = square - score**2 / jnp.maximum(count, 1) + 1
            spread = jnp.clip(
                spread * jnp.exp(jnp.clip((score + typical - log_spread) / information, -1, 1)), 1e-2, 1e3
            )
        spreads.append(spread)
    changed = parameters._replace(
        loadings=parameters.loadings + step[:, :k],
        effects=parameters.effects + step[:, k:],
        spreads=jnp.hstack(spreads),
    )
    return old._replace(parameters=changed, errors=jnp.diagonal(covariances, 0, 1, 2)[:, :k] * free)


def _standardised(
    layout: Layout, old: _Estimate, moments: Array, rows: Observed, free: Array, mixing: Array, units: Array
) -> _Estimate:
    """Change the basis of the factors, given the regressors' second moments, and estimate the loadings' priors."""
    parameters, k = old.parameters, free.shape[1]
    explained = jnp.linalg.solve(moments[k:, k:] + 1e-5 * jnp.eye(len(moments) - k), moments[k:, :k])
    root = mixing * jnp.linalg.cholesky(moments[:k, :k] - moments[:k, k:] @ explained + 1e-3 * jnp.eye(k))
    factors = (old.factors - rows.design @ explained) @ solve_triangular(root, jnp.eye(k), lower=True).T
    effects = parameters.effects + layout.total_loadings(parameters) @ explained.T
    loadings, sizes, errors = parameters.loadings @ root, parameters.sizes @ root, old.errors * jnp.diag(root) ** 2

    parts, priors = [], []
    for name, columns in layout.columns.items():
        own = loadings[columns]
        if name in layout.sized:  # What a factor does to all of a view's columns alike is a change of size.
            precisions = free[columns] / (errors[columns] + old.priors[columns])
            common = mixing[-1] * jnp.sum(precisions * own, axis=0) / (precisions.sum(axis=0) + 1e-12)
            own, sizes = own - common * free[columns], sizes.at[layout.sized.index(name)].add(common)
        squares = (own**2 + errors[columns]) / units[columns, None]
        parts.append(own)
        priors.append(units[columns, None] * jnp.maximum(squares.sum(0) / jnp.maximum(free[columns].sum(0), 1), 1e-5))
    changed = LinearParameters(jnp.vstack(parts), sizes, effects, parameters.spreads)
    return _Estimate(changed, errors, jnp.vstack(priors), factors, old.variances)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _sites(layout: Layout, estimate: _Estimate, rows: Observed) -> tuple[Array, Array]:
    likelihood = Likelihood(layout, estimate.parameters)

    def of_chunk(chunk: tuple[Observed, Array, Array]) -> tuple[Array, Array]:
        part, factors, variances = chunk
        means = likelihood.means(factors, part.design)
        slopes, precisions = likelihood.derivatives(part, means, variances)
        return means + slopes / jnp.maximum(precisions, 1e-12), precisions

    return jax.lax.map(of_chunk, (rows, estimate.factors, estimate.variances))


def _assign_in_canonical_basis(term: LinearFactors, parameters: LinearParameters, noise: np.ndarray) -> None:
    """Set a term, with each block of factors on its principal axes, strongest first, and with fixed signs.

    A factor's strength is the sum of its squared correlations with the columns, given their `noise` on the scale of
    the predictors. Its unit's deviation grows with that, so that weak factors don't swamp distances between rows.
    """
    loadings, sizes = np.array(parameters.loadings, float), np.array(parameters.sizes, float)
    correlations = loadings / np.sqrt(np.sum(loadings**2, axis=1) + noise)[:, None]
    strongest = np.linalg.norm(correlations, 2) ** 2 + 1e-30
    for name, span in term.layout.spans.items():
        if name != term.size:
            strengths, axes = (x[..., ::-1] for x in np.linalg.eigh(correlations[:, span].T @ correlations[:, span]))
            axes = axes * np.where(np.sum((correlations[:, span] @ axes) ** 3, axis=0) < 0, -1, 1)
            loadings[:, span], sizes[:, span] = loadings[:, span] @ axes, sizes[:, span] @ axes
            term.scales[name][...] = jnp.asarray(np.maximum(strengths / strongest, 1e-6) ** _SCALE_POWER, float)
    if term.size is not None:
        # A shared factor that the columns say little about would stand for depth, so its part passes to the sizes' own.
        shared, own = term.layout.spans[term.shared], term.layout.spans[term.size]
        information = (1 / noise) @ loadings[:, shared] ** 2
        covariance = sizes @ sizes.T
        sizes[:, shared] *= information**2 / (1 + information**2)
        sizes[:, own] = np.linalg.cholesky(
            covariance - sizes[:, shared] @ sizes[:, shared].T + 1e-8 * np.eye(len(sizes))
        )
    term.assign(parameters._replace(loadings=loadings, sizes=sizes))  # type: ignore[arg-type]


class LinearFactorsInitializer(TermInitializer):
    """Estimates a `LinearFactors` term by variational EM. Unless the term is the whole energy, that is a warm start."""

    def __init__(self, energy: Energy, term: LinearFactors) -> None:
        super().__init__(energy, term, "fitted" if is_whole_energy(term, energy) else "warm")

    def __call__(self, energy: Energy, data: Encoded) -> None:
        self._fit(self.term_in(energy), data, None)

    def suffices(self, data: Encoded) -> bool:
        """A linear model gains little from more rows than the estimate reads."""
        return True

    def estimate(self, energy: Energy, data: Encoded) -> dict[str, np.ndarray]:
        folds = data.grouping.fold_numbers(max(data.n_rows // _HELD_OUT_ROWS, 8))
        self._fit(self.term_in(energy), data, folds == 0 if min(np.sum(folds == 0), np.sum(folds > 0)) >= 5 else None)
        return {}

    def _fit(self, term: LinearFactors, data: Encoded, held_out: np.ndarray | None) -> None:
        fit = VariationalEM(term, data)
        scale = 3 if fit.n * len(fit.free) < _SMALL_CELLS else 1
        fit.iterate(scale * _STEPS, held_out)
        if held_out is not None:
            term.assign(fit.parameters)
            self.block_scores = _held_out_scores(term, data.take(held_out), data.take(~held_out).marginals().means)
            self.score = float(np.mean(list(self.block_scores.values()))) if self.block_scores else None
        fit.iterate(scale * _LAST_STEPS)
        _assign_in_canonical_basis(term, fit.parameters, fit.working_noise())


def _held_out_scores(term: LinearFactors, rows: Encoded, means: dict[str, np.ndarray]) -> dict[str, float]:
    """Some views' R squared given the others or, if there is only one, that of every second unit given the rest.

    Counts are scored by their square roots, since a few large ones would otherwise decide the score.
    """
    posterior = FactorPosterior(nnx.clone(term), means, 20)
    scores = {}
    for name, family in list(term.views.items())[:_MOST_SCORED_VIEWS]:
        turns = np.argsort(np.argsort(family.per_unit(means[name] ** 2), axis=None)).reshape(family.unit_shape) % 2
        hidden = np.asarray(family.per_element((turns == 0) | (len(term.views) > 1)))
        predicted = posterior.moments(rows | {name: np.where(hidden, np.float32("nan"), rows[name])}, (name,))[0][name]
        truth, *guesses = (np.sqrt(x) if has_size(family) else x for x in (rows[name], predicted, means[name]))
        ours, of_mean = (np.nansum(hidden * (truth - guess) ** 2, dtype=float) for guess in guesses)
        if of_mean > 0:
            scores[name] = 1 - ours / of_mean
    return scores


@initializer_for.register
def _(term: LinearFactors, energy: Energy, data: Encoded, target: tuple[str, ...]) -> TermInitializer | None:
    return LinearFactorsInitializer(energy, term) if data.keys() >= {*term.views, *term.covariates} else None


class LowerBound(Trainer):
    """Gradient ascent of the evidence lower bound, for an energy that is a `LinearFactors` term and nothing else."""

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        term = linear_factors_of(energy)
        assert term is not None
        with jax.default_matmul_precision("highest"):
            rows, parameters = side_by_side(term, batch.values, batch.gaps), term.parameters()
            # At its optimum, the bound has no slope in the posterior.
            posterior: Gaussians = Likelihood(term.layout, jax.lax.stop_gradient(parameters)).posterior(rows, 30)[0]
            likelihood = Likelihood(term.layout, parameters)
            means, variances = (
                likelihood.means(posterior.means, rows.design),
                likelihood.variances(posterior.covariances),
            )
            squares = jnp.sum(posterior.means**2 + jnp.diagonal(posterior.covariances, 0, 1, 2) - 1, axis=1)
            divergence = 0.5 * (squares - jnp.linalg.slogdet(posterior.covariances)[1])
            return jnp.mean(divergence - likelihood.expected(rows, means, variances).sum(axis=1)), carry
