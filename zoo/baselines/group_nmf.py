"""Non-negative matrix factorisation of paired views, with shared and private factors."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import nnls
from sklearn.decomposition import non_negative_factorization
from sklearn.exceptions import ConvergenceWarning

from mvh._arrays import group_by_mask
from mvh._encoded import Encoded
from mvh.data.containers import Name
from mvh.estimators.checks import bar
from mvh.schema.limits import UnsuitableDataError
from mvh.zoo.baselines.columns import Data, Moments, column_moments, fill, whole_number
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.hedging import Hedged
from mvh.zoo.baselines.latent import LatentBaseline
from mvh.zoo.baselines.sameness import column_order, distinct_rows

_MAX_SHARED, _MAX_PRIVATE = 50, 20
_GAP_WEIGHT = 0.003
"""A gap counts this much, at its column's mean. That settles the activations which no observed entry reaches."""
_HEADROOM = 5.0
"""How many deviations above zero a column's least value may lie. Beyond that it is an offset, and is taken off."""
_SAVED = ("bases", "floor", "noise", "prior_mean", "prior_root")


class _Factorisation(LatentBaseline):
    """The fit and the answers of `GroupNMF`, before its class probabilities are hedged."""

    n_shared: int | None
    n_private: int | Mapping[Name, int] | None
    steps: int

    @property
    def _origin(self) -> np.ndarray:
        """Where the caller's zero lies in each column, after standardisation."""
        zero: Data = {}
        for view in self.schema_.views.values():
            for block, positions in view.positions.items():
                per_unit = -view.offset[positions] / view.scale[positions]
                zero[block] = np.repeat(per_unit, view.blocks[block].size // len(positions))
        return self._columns.join(zero)[0]

    def _uncentred(self, data: Data) -> np.ndarray:
        x = self._columns.join(data) - self._origin
        negative = x < -1e-6 * np.abs(self._origin)
        for view, blocks in self.schema_.groups.items():
            for block in blocks:
                if len(found := np.flatnonzero(negative[:, self._columns.slices[block]].any(axis=0))):
                    raise UnsuitableDataError(
                        f"GroupNMF needs non-negative values, but column {self.schema_.element_names(block)[found[0]]} "
                        f"of view {view!r} has negative ones. Shift the view, or use LinearGaussian."
                    )
        return np.maximum(x, 0)

    def _choose_layout(self, x: np.ndarray) -> FactorLayout:
        ranks, given = self._signal_ranks(x), self._private_sizes(self.n_private)
        if self.n_shared is None:
            n_shared = min(2 * max(ranks.values()), _MAX_SHARED)
        else:
            n_shared = whole_number("n_shared", self.n_shared, 1)
        private = {view: given.get(view, min((rank + 1) // 2, _MAX_PRIVATE)) for view, rank in ranks.items()}
        return FactorLayout(self._views, n_shared, private)

    def _fit(self, data: Data) -> None:
        steps, x = whole_number("steps", self.steps, 1), self._uncentred(data)
        # An offset would multiply the noise in the activations, and swamp the column's own variation.
        least, deviation = np.fmin.reduce(x), np.sqrt(column_moments(x)[1])
        self._floor = np.where((deviation > 0) & (least > _HEADROOM * deviation), least, 0)
        x -= self._floor
        self._layout = self._choose_layout(x[distinct_rows(x, Encoded(data).grouping)[0]])
        (mean, variance), spread = column_moments(x), np.empty(x.shape[1])
        for columns in self._views.values():  # every view gets the same weight, whatever its width and units
            spread[columns] = np.sqrt(variance[columns].sum()) or 1.0
        filled, seen = fill(x, mean) / spread, ~np.isnan(x)
        codes, bases = self._start(filled)
        weights = np.where(seen, 1.0, _GAP_WEIGHT)
        known = filled * weights
        complete = seen[:, seen.any(axis=0)].all()
        with bar(steps, "GroupNMF", self.progress) as progress:
            for _ in range(steps):
                # Multiplicative updates keep the zeros that confine each private factor to its view.
                below = codes.T @ codes @ bases if complete else codes.T @ (codes @ bases * weights)
                bases *= codes.T @ known / (below + 1e-30)
                below = codes @ (bases @ bases.T) if complete else (codes @ bases * weights) @ bases.T
                codes *= known @ bases.T / (below + 1e-30)
                progress.update(1)

        size = np.sqrt((codes**2).mean(axis=0)) + 1e-30
        codes, self._bases = codes / size, bases * size[:, None] * spread
        errors = np.nansum((x - codes @ self._bases) ** 2, axis=0) / np.maximum(seen.sum(axis=0), 1)
        self._noise = np.empty_like(errors)
        for columns in self._views.values():
            self._noise[columns] = errors[columns].mean() + 0.01 * spread[columns] ** 2 / len(columns)
        paired = np.all([seen[:, columns].any(axis=1) for columns in self._views.values()], axis=0)
        codes = codes[paired] if paired.sum() > 2 * len(size) else codes
        self._prior_mean = codes.mean(axis=0)
        covariance = (codes - self._prior_mean).T @ (codes - self._prior_mean) / len(codes)
        self._prior_root = np.linalg.inv(np.linalg.cholesky(covariance + 0.01 * np.eye(len(size))))

    def _start(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A plain factorisation of the joined views. Each view then takes the factors most confined to it."""
        layout, standard = self._layout, column_order(x)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            init = "nndsvda" if layout.n_factors <= min(x.shape) else "random"
            codes, bases, _ = non_negative_factorization(
                x[:, standard], n_components=layout.n_factors, init=init, max_iter=100, random_state=self.seed_
            )
        bases = bases[:, np.argsort(standard)]
        free, private = list(range(layout.n_factors)), []
        for view, columns in layout.views.items():
            share = (bases[:, columns] ** 2).sum(axis=1) / ((bases**2).sum(axis=1) + 1e-30)
            free.sort(key=share.__getitem__)
            private += [free.pop() for _ in range(layout.n_private[view])]
        order, allowed = sorted(free) + private, np.zeros_like(bases)
        for view, columns in layout.views.items():
            allowed[np.ix_(layout.factors(view), columns)] = 1.0
        return codes[:, order] + 0.01 * codes.mean(), (bases[order] + 0.01 * bases.mean()) * allowed

    def _transform(self, data: Data) -> np.ndarray:
        x, prior = self._uncentred(data) - self._floor, self._prior_root.T @ self._prior_root
        weighted, codes = self._bases / self._noise, np.empty((len(x), len(prior)))
        pull = fill(x, 0.0) @ weighted.T + prior @ self._prior_mean
        for rows in group_by_mask(np.isnan(x)):
            seen = ~np.isnan(x[rows[0]])
            root = np.linalg.cholesky(prior + weighted[:, seen] @ self._bases[:, seen].T)
            for row, wanted in zip(rows, scipy.linalg.solve_triangular(root, pull[rows].T, lower=True).T, strict=True):
                codes[row] = nnls(root.T, wanted, maxiter=30 * len(prior))[0]
        return codes

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> Moments:
        return self._columns.moments(blocks, self._transform(data) @ self._bases + self._floor + self._origin, None)

    def _state(self) -> tuple[dict[str, Any], Data]:
        return self._sizes(), {name: getattr(self, f"_{name}") for name in _SAVED}

    def _restore(self, meta: dict[str, Any], arrays: Data) -> None:
        self._restore_sizes(meta)
        self._bases, self._floor, self._noise, self._prior_mean, self._prior_root = (arrays[name] for name in _SAVED)


class GroupNMF(Hedged, _Factorisation):
    """V_m = C W_m + H_m P_m in least squares over the observed entries, with every matrix non-negative.

    The views are paired row by row and share the activations C. (The group NMF of Lee and Choi (2009) instead has
    common basis vectors.) `scale=True` scales but does not centre.
    A new row's activations are their non-negative posterior mode under a normal prior fitted to the training rows'.

    Args:
        n_shared: The number of factors that reach every view. By default twice the most components above noise in a
            view, at most 50.
        n_private: The number that reach one view alone, or view -> number. By default half the view's components
            above noise, at most 20.
        steps: The number of multiplicative updates.
    """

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
