"""Non-negative matrix factorisation of paired views, with shared and private factors."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import nnls
from sklearn.decomposition import non_negative_factorization
from sklearn.exceptions import ConvergenceWarning

from mvh.extend import Encoded, UnsuitableDataError, group_by_mask, progress_bar
from mvh.zoo._linalg import column_moments, fill
from mvh.zoo.baselines.columns import Moments, Name
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.latent import LatentBaseline, column_order, distinct_rows, whole_number

_MAX_SHARED = 50
_MAX_PRIVATE = 20
_MISSING_WEIGHT = 0.003
"""A missing value counts as its column's mean, with this weight. That pins down otherwise free activations."""
_MAX_OFFSET = 5.0
"""A column's minimum is subtracted from it if it is more than this many standard deviations above zero."""
_SAVED = ("bases", "floor", "noise", "prior_mean", "prior_root")


class GroupNMF(LatentBaseline):
    """Fit `V_m = C W_m + H_m P_m` by least squares over the observed entries, with every matrix non-negative.

    The views are paired row by row and share the activations C. (The group NMF of Lee and Choi (2009) instead has
    common basis vectors.) `scale=True` scales the columns but does not centre them. A new row's activations are their
    non-negative posterior mode, under a normal prior that is fitted to those of the training rows.

    Args:
        n_shared: The number of factors that load on every view. By default, twice the most principal components that
            stand above the noise in any view, and at most 50.
        n_private: The number that load on one view alone, or view -> number. By default, half the view's number of
            such components, and at most 20.
        steps: The number of multiplicative updates.
    """

    _bases: np.ndarray
    """(factors, columns), scaled so that each factor's training activations have a mean square of 1."""
    _floor: np.ndarray
    """(columns,): the offset that is subtracted before the factorisation."""
    _noise: np.ndarray
    """(columns,): the noise variance, which is constant within a view."""
    _prior_mean: np.ndarray
    """(factors,): the mean of the activations' prior."""
    _prior_root: np.ndarray
    """(factors, factors): the inverse Cholesky factor of its covariance."""

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int | Mapping[Name, int] | None = None,
        *,
        steps: int = 300,
        families: Any = None,
        scale: bool = False,
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.n_shared = n_shared
        self.n_private = n_private
        self.steps = steps

    def _fit_uncalibrated(self, data: Encoded) -> None:
        steps = whole_number("steps", self.steps, 1)
        x = self._uncentred(data)
        # A large offset would multiply the noise in the activations, and swamp the column's own variation.
        minimum = np.fmin.reduce(x)
        deviation = np.sqrt(column_moments(x)[1])
        self._floor = np.where((deviation > 0) & (minimum > _MAX_OFFSET * deviation), minimum, 0)
        x -= self._floor
        self._layout = self._choose_layout(x[distinct_rows(x, data.grouping)[0]])

        # Scaling each view to a total variance of 1 gives them equal weight, whatever their widths and units.
        mean, variance = column_moments(x)
        view_scale = np.empty(x.shape[1])
        for columns in self._views.values():
            view_scale[columns] = np.sqrt(variance[columns].sum()) or 1.0
        observed = ~np.isnan(x)
        activations, bases = self._factorise(fill(x, mean) / view_scale, observed, steps)
        norms = np.sqrt((activations**2).mean(axis=0)) + 1e-30
        activations = activations / norms
        self._bases = bases * norms[:, None] * view_scale

        errors = np.nansum((x - activations @ self._bases) ** 2, axis=0) / np.maximum(observed.sum(axis=0), 1)
        self._noise = np.empty_like(errors)
        for columns in self._views.values():
            self._noise[columns] = errors[columns].mean() + 0.01 * view_scale[columns] ** 2 / len(columns)

        # The prior is fitted to the rows that have every view, if there are enough of them.
        paired = np.all([observed[:, columns].any(axis=1) for columns in self._views.values()], axis=0)
        if paired.sum() > 2 * len(norms):
            activations = activations[paired]
        self._prior_mean = activations.mean(axis=0)
        covariance = (activations - self._prior_mean).T @ (activations - self._prior_mean) / len(activations)
        self._prior_root = np.linalg.inv(np.linalg.cholesky(covariance + 0.01 * np.eye(len(norms))))

    def _choose_layout(self, x: np.ndarray) -> FactorLayout:
        ranks = self._signal_ranks(x)
        given = self._given_private_sizes(self.n_private)
        if self.n_shared is None:
            n_shared = min(2 * max(ranks.values()), _MAX_SHARED)
        else:
            n_shared = whole_number("n_shared", self.n_shared, 1)
        n_private = {view: given.get(view, min((rank + 1) // 2, _MAX_PRIVATE)) for view, rank in ranks.items()}
        return FactorLayout(self._views, n_shared, n_private)

    def _factorise(self, x: np.ndarray, observed: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Run weighted multiplicative updates, which keep the zeros that confine each private factor to its view.

        Args:
            x: (rows, columns), with missing values at their column's mean.
            observed: (rows, columns), a mask of the other entries.
            steps: the number of updates.

        Returns:
            The activations h, (rows, factors), and the bases w, (factors, columns), with `x` close to `h @ w`.
        """
        h, w = self._initial_factors(x)
        weights = np.where(observed, 1.0, _MISSING_WEIGHT)
        weighted = x * weights
        complete = observed[:, observed.any(axis=0)].all()
        with progress_bar(steps, "GroupNMF", self.progress) as progress:
            for _ in range(steps):
                denominator = h.T @ h @ w if complete else h.T @ (h @ w * weights)
                w *= h.T @ weighted / (denominator + 1e-30)
                denominator = h @ (w @ w.T) if complete else (h @ w * weights) @ w.T
                h *= weighted @ w.T / (denominator + 1e-30)
                progress.update(1)
        return h, w

    def _initial_factors(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run ordinary NMF on all the columns. Each view then takes as private the factors most concentrated in it."""
        layout = self._layout
        ordered_columns = column_order(x)
        init = "nndsvda" if layout.n_factors <= min(x.shape) else "random"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            activations, bases, _ = non_negative_factorization(
                x[:, ordered_columns], n_components=layout.n_factors, init=init, max_iter=100, random_state=self.seed_
            )
        bases = bases[:, np.argsort(ordered_columns)]
        shared = list(range(layout.n_factors))
        private = []
        allowed = np.zeros_like(bases)
        for view, columns in layout.views.items():
            concentration = (bases[:, columns] ** 2).sum(axis=1) / ((bases**2).sum(axis=1) + 1e-30)
            shared.sort(key=concentration.__getitem__)
            private += [shared.pop() for _ in range(layout.n_private[view])]
            allowed[np.ix_(layout.factors(view), columns)] = 1.0
        order = sorted(shared) + private
        # Multiplicative updates can't leave zero, so every entry that is free is raised above it.
        return activations[:, order] + 0.01 * activations.mean(), (bases[order] + 0.01 * bases.mean()) * allowed

    def _transform(self, data: dict[str, Any]) -> np.ndarray:
        x = self._uncentred(data) - self._floor
        prior_precision = self._prior_root.T @ self._prior_root
        weighted_bases = self._bases / self._noise
        information = fill(x, 0.0) @ weighted_bases.T + prior_precision @ self._prior_mean
        activations = np.empty_like(information)
        for rows in group_by_mask(np.isnan(x)):
            observed = ~np.isnan(x[rows[0]])
            # Through the Cholesky factor of the posterior precision, the mode is a non-negative least-squares problem.
            root = np.linalg.cholesky(prior_precision + weighted_bases[:, observed] @ self._bases[:, observed].T)
            targets = scipy.linalg.solve_triangular(root, information[rows].T, lower=True).T
            for row, target in zip(rows, targets, strict=True):
                activations[row] = nnls(root.T, target, maxiter=30 * len(root))[0]
        return activations

    def _infer_uncalibrated(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        return self._columns.moments(blocks, self._transform(data) @ self._bases + self._floor + self._origin, None)

    @property
    def _origin(self) -> np.ndarray:
        """(columns,): the encoded value of a zero in the caller's units."""
        zero: dict[str, Any] = {}
        for view in self.schema_.views.values():
            for block, positions in view.positions.items():
                per_variable = -view.offset[positions] / view.scale[positions]
                zero[block] = np.repeat(per_variable, view.blocks[block].size // len(positions))
        return self._columns.join(zero)[0]

    def _uncentred(self, data: dict[str, Any]) -> np.ndarray:
        """Join the blocks and undo their centring. Refuse values that are negative by more than rounding."""
        x = self._columns.join(data) - self._origin
        negative = x < -1e-6 * np.abs(self._origin)
        for view, blocks in self.schema_.groups.items():
            for block in blocks:
                bad = np.flatnonzero(negative[:, self._columns.slices[block]].any(axis=0))
                if len(bad):
                    raise UnsuitableDataError(
                        f"GroupNMF needs non-negative values, but column {self.schema_.element_names(block)[bad[0]]} "
                        f"of view {view!r} has negative ones. Shift the view, or use LinearGaussian."
                    )
        return np.maximum(x, 0)

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        meta, arrays = super()._state()
        return meta, arrays | {name: getattr(self, f"_{name}") for name in _SAVED}

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        super()._restore(meta, arrays)
        for name in _SAVED:
            setattr(self, f"_{name}", arrays[name])
