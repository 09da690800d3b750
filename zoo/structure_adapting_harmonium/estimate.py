"""Variational EM for factors with switched, sparse loadings. It runs on the host, and uses no random numbers.

Column d of view m has the linear predictor `w_d . z`, plus a bias, covariates' effects and perhaps a size factor. If
the switch between view m and factor k is off, all of w_dk are 0. If it is on, each is 0 with probability 1 - π_mk, and
N(0, v_mk) otherwise. The switches, π and v maximise the evidence. A row's factors have a joint Gaussian posterior, and
the loadings independent ones. A view that is not Gaussian comes as Gaussian observations with known precisions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from mvh.extend import group_by_mask, one_blas_thread
from mvh.zoo._linalg import column_moments, evenly_spaced, factor_signs, fill, thin_svd
from mvh.zoo.structure_adapting_harmonium.rotation import best_basis

_SWITCH_COST = 5.0
"""The evidence, in nats, that turns a switch on."""
_MIN_NOISE = 1e-3
_NOISE_PRIOR_ROWS = 2.0
_RIDGE = 0.1
"""The prior precision of a covariate's effect."""
_STEPS_PER_ROUND = 4
_MOST_ROUNDS = 30
_SPARSE_ROUNDS = 3
_LAST_STEPS = 60


class Table(NamedTuple):
    """One view's training rows."""

    values: np.ndarray
    """(rows, columns), with NaN for a missing value. Those of a Gaussian view are standardised."""
    precisions: np.ndarray | None = None
    """(rows, columns), those of the values if they are known. None for a view whose noise is to be estimated."""
    has_size: bool = False


class SparseEstimate(NamedTuple):
    """The result, with the views' columns one after another, and the factors by falling variance explained."""

    loadings: np.ndarray
    """(columns, factors)."""
    effects: np.ndarray
    """(columns, 1 + covariates), the bias first."""
    noise: np.ndarray
    """(columns,): the noise variance, or its equivalent on the scale of the predictor."""
    slabs: np.ndarray
    """(views, factors), v."""
    factors: np.ndarray
    """(rows, factors), their posterior means."""
    sizes: np.ndarray
    """(rows, views that have a size), the posterior means of the log sizes."""
    size_covariance: np.ndarray
    """That of the size factors, for the views that have one."""


@one_blas_thread()
def estimate(
    tables: Sequence[Table], covariates: np.ndarray, most: int, min_share: float, row_weight: float = 1.0
) -> SparseEstimate:
    """Choose the factors under Gaussian loadings, turn them to their sparsest basis, and then select their loadings.

    Args:
        tables: the views.
        covariates: (rows, covariates), centred, with no missing values.
        most: the largest number of factors.
        min_share: the least sum of a factor's shares of the views' variances.
        row_weight: how many independent rows each row counts as.
    """
    fit = _Fit(tables, covariates, row_weight)
    fit.begin(most, min_share)
    calm = 0
    for remaining in reversed(range(_MOST_ROUNDS)):
        fit.rotate(sparse=False)
        fit.iterate(_STEPS_PER_ROUND, sparse=False)
        calm = 0 if fit.prune(most, min_share, gradually=remaining > 0) else calm + 1
        if calm == 2:
            break
    for _ in range(_SPARSE_ROUNDS):
        fit.rotate(sparse=True)
        fit.iterate(_STEPS_PER_ROUND, sparse=True)
    fit.iterate(_LAST_STEPS, sparse=True)
    while fit.prune(most, 0.0, gradually=True):
        fit.iterate(_STEPS_PER_ROUND, sparse=True)
    return fit.result()


def correlations(loadings: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each column's correlation with each independent factor, (columns, factors), given its noise variance."""
    return loadings / np.sqrt(np.sum(loadings**2, axis=1) + noise)[:, None]


class _Fit:
    """The state of the estimate.

    A row's regressors are its k factors, its size factors, a constant and its covariates, in that order. The first two
    kinds are latent. Rows that weight every entry alike form a pattern, and share a posterior covariance.
    """

    def __init__(self, tables: Sequence[Table], covariates: np.ndarray, row_weight: float) -> None:
        self.tables = tables
        self.row_weight = row_weight
        self.n = len(covariates)
        self.known = np.c_[np.ones(self.n), covariates]
        self.widths = np.array([table.values.shape[1] for table in tables])
        self.starts = np.cumsum(self.widths) - self.widths
        self.parts = [slice(start, start + width) for start, width in zip(self.starts, self.widths, strict=True)]
        self.view_of = np.repeat(np.arange(len(tables)), self.widths)
        self.is_gaussian = np.repeat([table.precisions is None for table in tables], self.widths)
        self.sized = np.flatnonzero([table.has_size for table in tables])

        seen = [~np.isnan(table.values) for table in tables]
        self.counts = np.concatenate([mask.sum(axis=0) for mask in seen])
        self.patterns = group_by_mask(np.hstack(seen)) if self.is_gaussian.all() else list(np.arange(self.n)[:, None])
        self.first_rows = np.array([rows[0] for rows in self.patterns])
        self.pattern_of = np.empty(self.n, int)
        for i, rows in enumerate(self.patterns):
            self.pattern_of[rows] = i
        self.weights = []
        """For each view (patterns, columns), or (patterns, 1) if all its columns are alike. Noise is not included."""
        for table, mask in zip(tables, seen, strict=True):
            own = mask[self.first_rows, : 1 if (mask == mask[:, :1]).all() else None].astype(float)
            self.weights.append(own if table.precisions is None else table.precisions * mask)
        self.responses = [fill(t.values, 0.0) * (1 if t.precisions is None else t.precisions) for t in tables]
        """For each view (rows, columns), already multiplied by the weights."""
        self.squares = np.concatenate([np.sum(y**2, axis=0) for y in self.responses])
        offsets = np.cumsum([0, *(w.shape[1] for w in self.weights)])
        own = [np.arange(width) % w.shape[1] for width, w in zip(self.widths, self.weights, strict=True)]
        self.gram_of = np.concatenate(own) + offsets[self.view_of]
        self.noise = np.ones(len(self.view_of))
        self.independence = np.ones(len(tables))

    def begin(self, most: int, min_share: float) -> None:
        """Start from the leading principal components of each view, merged, which are more than will be kept."""
        self.k = 0
        self.coefficients = np.zeros((len(self.view_of), len(self.sized) + self.known.shape[1]))
        self.means = np.zeros((self.n, len(self.sized)))
        components = []
        for m, table in enumerate(self.tables):
            if table.precisions is not None:
                weights, responses = self.weights[m], self.responses[m]
                self.coefficients[self.parts[m], len(self.sized)] = bias = responses.sum(0) / weights.sum(0).clip(1e-12)
                if table.has_size:
                    i = int(np.searchsorted(self.sized, m))
                    self.coefficients[self.parts[m], i] = 1
                    self.means[:, i] = (responses.sum(axis=1) - weights @ bias) / (weights.sum(axis=1) + 1)
            x = self._residuals(m, slice(None))
            x -= self.known @ np.linalg.lstsq(self.known, x, rcond=None)[0]
            u, s, _ = thin_svd(x, (x.shape[1] + 1) // 2)
            count = max(np.sum(s**2 > min_share / 2 * np.sum(x**2)), 3)
            noise_edge = (self.n**0.5 + x.shape[1] ** 0.5) ** 2
            components.append((u * np.sqrt(np.log1p(s**2 / noise_edge)))[:, :count])
        z = thin_svd(np.hstack(components), min(most + most // 2 + 10, max(self.n // 2, 1)))[0] * self.n**0.5
        self.k = z.shape[1]
        self.size_covariance = self.means.T @ self.means / self.n + 0.01 * np.eye(len(self.sized))
        self.means = np.c_[z * factor_signs(z), self.means]
        self.covariances = np.zeros((len(self.patterns), *2 * self.means.shape[1:]))
        self.coefficients = np.c_[np.zeros((len(self.view_of), self.k)), self.coefficients]
        self.variances = np.zeros((len(self.view_of), self.k))
        self.inclusions = np.ones_like(self.variances)
        self.slabs = np.full((len(self.tables), self.k), 0.1)
        self.rates = np.ones_like(self.slabs)
        self.gains = np.zeros(self.k)
        self._accumulate()
        self._update_columns(sparse=False, switched=False)
        self.iterate(_STEPS_PER_ROUND, sparse=False, switched=False)

    def iterate(self, steps: int, *, sparse: bool, switched: bool = True) -> None:
        """Take steps of EM. Unless they are `sparse`, all the loadings under a switch that is on are Gaussian."""
        for _ in range(steps):
            self._update_rows()
            self._accumulate()
            self._update_columns(sparse=sparse, switched=switched)

    def rotate(self, *, sparse: bool) -> None:
        """Move to the best basis for loadings that no switch constrains."""
        k = self.k
        if not k:
            return
        self.independence = np.array([self._independence(m) for m in range(len(self.tables))])
        scale = self.row_weight / self.noise
        others = np.c_[np.zeros((len(scale), k)), self.coefficients[:, k:]]
        targets = (self.products - self._times(self.grams, others))[:, :k]
        ridges = 1 / (np.bincount(self.gram_of, scale) / np.bincount(self.gram_of))  # A standard normal prior.
        free = self._times(np.linalg.inv(self.grams[:, :k, :k] + ridges[:, None, None] * np.eye(k)), targets)
        noise = self._working_noise()
        n = self.row_weight * self.n
        unexplained = noise / (noise + np.sum(free**2, axis=1))
        doubts = self._by_view(unexplained / (self.row_weight * self.counts).clip(1)) / self.widths
        standardised = correlations(free, noise)
        basis = best_basis(standardised, doubts, self.widths, self.independence, self.moments[:k, :k], n, sparse=sparse)

        change = np.eye(self.means.shape[1])
        change[:k, :k] = basis
        self.means = self.means @ change
        self.covariances = change.T @ self.covariances @ change
        self.coefficients[:, :k] = np.linalg.solve(basis, free.T).T
        self.slabs = self._by_view(self.coefficients[:, :k] ** 2) / self.widths[:, None]
        self.rates = np.full_like(self.slabs, 0.5 if sparse else 1.0)
        self.slabs /= self.rates
        self._accumulate()
        self._update_columns(sparse=sparse, switched=True)

    def prune(self, most: int, min_share: float, *, gradually: bool) -> bool:
        """Drop factors that lack evidence or explain too little, and return whether there were any.

        The others take up some of what they explained, so `gradually` drops only the weaker half.
        """
        k = self.k
        shares = self._shares(self.coefficients[:, :k])
        rows = np.bincount(self.pattern_of)
        spread = rows @ np.log(np.einsum("pkk->pk", np.linalg.inv(self.covariances))[:, :k])
        costs = self.row_weight * (spread + self.n * (np.diag(self.moments)[:k] - 1)) / 2
        is_supported = (self.gains > costs) & shares.any(axis=0)
        strengths = np.where(is_supported, shares.sum(axis=0), shares.sum(axis=0) - len(shares))
        surplus = max(np.sum(strengths < min_share), k - most)
        if not surplus:
            return False
        kept = np.sort(np.argsort(strengths)[(surplus + 1) // 2 if gradually else surplus :])
        latent = np.r_[kept, k : self.means.shape[1]]
        self.k = len(kept)
        self.means = self.means[:, latent]
        self.covariances = self.covariances[:, latent[:, None], latent]
        self.coefficients = self.coefficients[:, np.r_[kept, k : self.coefficients.shape[1]]]
        for name in "variances", "inclusions", "slabs", "rates", "gains":
            setattr(self, name, getattr(self, name)[..., kept])
        self._accumulate()
        self._update_columns(sparse=bool(np.any(self.rates < 1)), switched=True)
        return True

    def result(self) -> SparseEstimate:
        """Set the loadings that are more probably zero to zero, and fix the order and the signs of the factors."""
        k = self.k
        loadings = np.where(self.inclusions > 0.5, self.coefficients[:, :k], 0) * np.sqrt(np.diag(self.moments)[:k])
        noise = self._working_noise()
        standardised = correlations(loadings, noise)
        order = np.argsort(-self._shares(loadings).sum(axis=0), kind="stable")
        order = order[loadings[:, order].any(axis=0)]
        signs = factor_signs(standardised)
        return SparseEstimate(
            (loadings * signs)[:, order],
            self.coefficients[:, self.means.shape[1] :],
            noise,
            self.slabs[:, order],
            (self.means[:, :k] * signs / np.sqrt(np.diag(self.moments)[:k]))[:, order],
            self.means[:, k:],
            self.size_covariance,
        )

    # The steps of EM.

    def _update_rows(self) -> None:
        k, n_latent = self.k, self.means.shape[1]
        precisions = np.zeros_like(self.covariances)
        precisions[:, :k, :k] = np.eye(k)
        precisions[:, k:, k:] = np.linalg.inv(self.size_covariance)
        fields = np.zeros_like(self.means)
        for part, weights, responses in zip(self.parts, self.weights, self.responses, strict=True):
            latent, effects = np.split(self.coefficients[part], [n_latent], axis=1)
            scaled = latent / self.noise[part, None]
            doubts = self.variances[part] / self.noise[part, None]
            if weights.shape[1] == 1:
                precisions += weights[..., None] * (scaled.T @ latent)
                precisions[:, range(k), range(k)] += weights * doubts.sum(axis=0)
                fields += responses @ scaled - weights[self.pattern_of] * (self.known @ (effects.T @ scaled))
            else:
                precisions += _weighted_sums(weights, scaled[:, :, None] * latent[:, None])
                precisions[:, range(k), range(k)] += weights @ doubts
                fields += (responses - weights[self.pattern_of] * (self.known @ effects.T)) @ scaled
        self.covariances = np.linalg.inv(precisions)
        self.means = np.einsum("nij,nj->ni", self.covariances[self.pattern_of], fields)
        # Moving what the covariates explain from the factors to their effects changes no predictor.
        shift = np.linalg.lstsq(self.known, self.means, rcond=1e-6)[0]
        self.means -= self.known @ shift
        self.coefficients[:, n_latent:] += self.coefficients[:, :n_latent] @ shift.T

    def _accumulate(self) -> None:
        """Sum the regressors' weighted second moments, and their products with the responses."""
        u = self._regressors()
        n_latent = self.means.shape[1]
        seconds = u[self.first_rows, :, None] * u[self.first_rows, None]
        seconds[:, :n_latent, :n_latent] += self.covariances
        for i, rows in enumerate(self.patterns):
            if len(rows) > 1:
                seconds[i] = u[rows].T @ u[rows]
                seconds[i, :n_latent, :n_latent] += len(rows) * self.covariances[i]
        self.grams = np.concatenate([_weighted_sums(weights.T, seconds) for weights in self.weights])
        self.products = np.concatenate([responses.T @ u for responses in self.responses])
        self.moments = seconds.sum(axis=0) / self.n
        sizes = slice(self.k, n_latent)
        self.size_covariance = self.moments[sizes, sizes] + 1e-4 * np.eye(len(self.sized))

    def _update_columns(self, *, sparse: bool, switched: bool) -> None:
        b = self.coefficients
        n_latent = self.means.shape[1]
        scale = self.row_weight / self.noise
        for k in range(self.k):
            gram = self.grams[self.gram_of, k]
            b[:, k] = 0
            fields = scale * (self.products[:, k] - np.einsum("dp,dp->d", gram, b))
            self._update_factor(k, fields, scale * gram[:, k], sparse=sparse, switched=switched)

        grams = self.grams[:, n_latent:]
        ridge = np.diag(np.r_[1e-6, np.full(self.known.shape[1] - 1, _RIDGE)])
        targets = self.products[:, n_latent:] - self._times(grams[..., :n_latent], b[:, :n_latent])
        b[:, n_latent:] = self._times(np.linalg.inv(grams[..., n_latent:] + ridge), targets)

        fitted = np.sum(b * self._times(self.grams, b), axis=1)
        doubts = np.sum(self.variances * np.einsum("gpp->gp", self.grams)[self.gram_of, : self.k], axis=1)
        errors = self.row_weight * (self.squares - 2 * np.sum(b * self.products, axis=1) + fitted + doubts).clip(0)
        counts = self.row_weight * self.counts
        typical = (self._by_view(errors) + 1e-9) / (self._by_view(counts) + 1e-9)
        noise = (errors + _NOISE_PRIOR_ROWS * typical[self.view_of]) / (counts + _NOISE_PRIOR_ROWS)
        self.noise = np.where(self.is_gaussian, noise.clip(_MIN_NOISE), 1.0)

    def _update_factor(
        self, k: int, fields: np.ndarray, precisions: np.ndarray, *, sparse: bool, switched: bool
    ) -> None:
        """Update a factor's priors, switches and loadings, whose log-likelihood is `fields w - precisions w² / 2`."""
        is_seen = self.counts > 0
        widths = self._by_view(is_seen.astype(float))
        least_slab = widths / (self._by_view(precisions) + 1e-12) + 1e-12  # A narrower slab would pass for the spike.
        rates, slabs = self.rates[:, k], np.maximum(self.slabs[:, k], least_slab)
        for remaining in reversed(range(3)):
            variances = 1 / (precisions + 1 / slabs[self.view_of])
            means = fields * variances
            log_ratios = (fields * means + np.log(variances / slabs[self.view_of])) / 2
            inclusions = is_seen * (expit(log_ratios + logit(rates)[self.view_of]) if sparse else 1.0)
            if remaining:
                included = self._by_view(inclusions)
                slabs = np.maximum(self._by_view(inclusions * (means**2 + variances)) / (included + 1e-12), least_slab)
                rates = (included + 0.5) / (widths + 2) if sparse else rates
        if sparse:
            log_ratios = np.logaddexp(np.log1p(-rates)[self.view_of], np.log(rates)[self.view_of] + log_ratios)
        is_on = (self.independence * self._by_view(log_ratios) > _SWITCH_COST) | (not switched)
        inclusions = inclusions * is_on[self.view_of]
        self.rates[:, k], self.slabs[:, k], self.inclusions[:, k] = rates, slabs, inclusions
        self.coefficients[:, k] = inclusions * means
        self.variances[:, k] = inclusions * (variances + (1 - inclusions) * means**2)
        # Without this factor a Gaussian column's noise would grow, which makes up for some of the loss.
        half = self.row_weight * self.counts.clip(1) / 2
        gains = np.where(self.is_gaussian & (log_ratios > 0), half * np.log1p(np.abs(log_ratios) / half), log_ratios)
        self.gains[k] = self._by_view(gains) @ is_on

    # Summaries.

    def _regressors(self) -> np.ndarray:
        return np.hstack([self.means, self.known])

    def _times(self, matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Multiply each column's vector by its matrix, of which there is one for each of `grams`."""
        products = []
        for part in self.parts:
            own = matrices[self.gram_of[part.start] : self.gram_of[part.stop - 1] + 1]
            products.append(vectors[part] @ own[0].T if len(own) == 1 else np.einsum("dij,dj->di", own, vectors[part]))
        return np.concatenate(products)

    def _by_view(self, by_column: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_column, self.starts)

    def _working_noise(self) -> np.ndarray:
        constant = self.means.shape[1]
        return self.noise * (self.counts + 1e-9) / (self.grams[self.gram_of, constant, constant] + 1e-9)

    def _shares(self, loadings: np.ndarray) -> np.ndarray:
        """(views, factors): the mean over a view's observed columns of their squared correlations with a factor."""
        n_columns = self._by_view(np.sign(self.counts)).clip(1)
        return self._by_view(correlations(loadings, self._working_noise()) ** 2) / n_columns[:, None]

    def _residuals(self, m: int, rows: slice | np.ndarray) -> np.ndarray:
        """A view's weighted residuals in some rows, with unit variance in each column, and 0 where they are missing."""
        weights = self.weights[m][self.pattern_of[rows]]
        predictors = self._regressors()[rows] @ self.coefficients[self.parts[m]].T
        x = (self.responses[m][rows] - weights * predictors) / np.sqrt(weights.clip(1e-12))
        return x / np.sqrt(column_moments(x)[1].clip(1e-12))

    def _independence(self, m: int) -> float:
        """How many independent columns each of a view's columns counts as, from the correlations of their residuals.

        Structure that no factor has taken up would otherwise correlate with a factor by chance, and turn its switch on.
        """
        x = self._residuals(m, evenly_spaced(self.n, 500))
        x = x[:, x.any(axis=0)]
        if not x.size:
            return 1.0
        gram = x.T @ x if len(x) > x.shape[1] else x @ x.T
        # Products within one row are left out, since they would be positive for independent columns too.
        within_rows = np.sum(np.sum(x**2, axis=1) ** 2) - np.sum(x**4)
        return float(np.clip(np.sum(np.sum(x**2, axis=0) ** 2) / max(np.sum(gram**2) - within_rows, 1e-12), 0, 1))


def _weighted_sums(weights: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Sum symmetric matrices, (n, p, p), with each row of `weights`, (sums, n). Only one triangle is computed."""
    rows, columns = np.triu_indices(matrices.shape[1])
    place = np.zeros(matrices.shape[1:], int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return (weights @ matrices[:, rows, columns])[:, place]
