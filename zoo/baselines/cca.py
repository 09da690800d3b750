"""Canonical correlation analysis."""

from typing import Any

import numpy as np

from mvh._folds import Grouping
from mvh.data.containers import Name
from mvh.schema.limits import UnsuitableDataError
from mvh.zoo.baselines import validation
from mvh.zoo.baselines.canonical import Canonical
from mvh.zoo.baselines.columns import Data, fill, real_number, whole_number
from mvh.zoo.baselines.factor_em import affordable_factors, fit_factors
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel
from mvh.zoo.baselines.hedging import Hedged
from mvh.zoo.baselines.linear import LinearModel
from mvh.zoo.baselines.sameness import distinct_rows
from mvh.zoo.baselines.search import descend

_REGULARIZATIONS = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9)
_IMPUTER_STEPS = 25


class CCA(Hedged, LinearModel):
    """Regularised CCA of two or more views, in the probabilistic form of Bach and Jordan (2005).

    v_m = W_m c + noise_m, where each view's noise has a full covariance. `transform` gives the posterior mean of c,
    strongest component first. Settings left at None are chosen by prediction of held-out rows.

    Args:
        n_components: The size of c. With two views, components beyond the narrower one's rank are zero.
        regularization: In (0, 1): how far the covariance is shrunk towards each view's mean variance times identity.
        inference: "fast" uses the eigendecomposition. "nuts" and "svi" start there and draw from the posterior of
            `numpyro_model`; `posterior_` holds the draws.
        n_draws: The number of posterior draws, which also sets the length of the warm-up or of the SVI run.

    Attributes:
        correlations_: The regularised canonical correlations of the training rows.
    """

    _learns_noise = False

    def __init__(
        self,
        n_components: int | None = None,
        *,
        regularization: float | None = None,
        inference: str = "fast",
        n_draws: int = 300,
        families: Any = None,
        scale: bool = True,
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.n_components = n_components
        self.regularization = regularization
        self.inference = inference
        self.n_draws = n_draws

    @property
    def n_components_(self) -> int:
        """The number of components."""
        return self._layout.n_shared

    def _feature_names(self) -> list[str]:
        return super()._feature_names()[: self.n_components_]

    def _refit_settings(self) -> dict[str, Any]:
        return {"n_components": self.n_components_, "regularization": self.regularization_, "inference": "fast"}

    def _fit_fast(self, x: np.ndarray, grouping: Grouping) -> FactorModel:
        if len(self._views) < 2:
            raise UnsuitableDataError("CCA needs at least two views. For a single view use LinearGaussian.")
        distinct = distinct_rows(x, grouping)[0]
        ranks = list(self._signal_ranks(x[distinct]).values())
        n_components, self.regularization_ = self._choose(x, grouping, ranks, len(distinct))
        canonical = self._covariance(x, self._views, sum(ranks))
        self._layout = FactorLayout(self._views, n_components, canonical.ranks())
        self.correlations_ = canonical.correlations(self.regularization_, n_components)
        return canonical.model(self.regularization_, self._layout)

    def _choose(self, x: np.ndarray, grouping: Grouping, ranks: list[int], n_distinct: int) -> tuple[int, float]:
        n_components = None if self.n_components is None else whole_number("n_components", self.n_components, 1)
        strength = None if self.regularization is None else real_number("regularization", self.regularization)
        if strength is not None and strength >= 1:
            raise ValueError(f"regularization must be below 1, where the views become independent; got {strength}.")
        if n_components is not None and strength is not None:
            return n_components, strength

        views = self._views
        widths = sorted(map(len, views.values()))
        most = max(1, min(sum(widths[:-1]), n_distinct - 1))
        sizes = tuple(sorted({min(size, most) for size in validation.SIZES}))
        # Training rows span only part of a wide view. Its variance elsewhere comes from the regularisation alone.
        least = 0.3 if widths[-1] > 2 * n_distinct else 0
        grids, start = zip(
            validation.grid(n_components, sizes, np.median(ranks)),
            validation.grid(strength, tuple(r for r in _REGULARIZATIONS if r >= least), 0.1),
            strict=True,
        )
        kept, views = validation.narrowed(views)
        folds = validation.folds(x[:, kept], grouping, self.seed_)
        trials = [(self._covariance(fit, views, sum(ranks)), held) for fit, held in folds]

        def error(size: int, regularization: float) -> float:
            errors = [
                validation.prediction_error(
                    fit.model(regularization, FactorLayout(views, size, fit.ranks())), held, views, [*views.values()]
                )
                for fit, held in trials
            ]
            return np.mean(errors) * validation.size_cost(size)

        n_components, regularization = descend(error, grids, start) if trials else start
        return n_components, regularization

    def _covariance(self, x: np.ndarray, views: dict[Name, np.ndarray], rank: int) -> Canonical:
        """With gaps, the expected covariance under a factor analysis of the observed entries."""
        used = ~np.isnan(x).all(axis=0)
        gappy = np.isnan(x[:, used]).any(axis=1)
        if not gappy.any():
            x = fill(x, 0.0)
            return Canonical(x.mean(axis=0), x - x.mean(axis=0), len(x), views)
        size = min(max(10, rank), affordable_factors(x), *x.shape)
        imputer = fit_factors(x, FactorLayout(views, size, dict.fromkeys(views, 0)), 0.01, _IMPUTER_STEPS)
        filled = imputer.expected(x) * used
        # One draw per row stands in for its conditional covariance, which would be D x D.
        doubt = imputer.sample(x[gappy], 1, np.random.default_rng(self.seed_))[0] * used - filled[gappy]
        return Canonical(filled.mean(axis=0), np.vstack([filled - filled.mean(axis=0), doubt]), len(x), views)

    def _state(self) -> tuple[dict[str, Any], Data]:
        meta, arrays = super()._state()
        return meta, arrays | {"correlations": self.correlations_}

    def _restore(self, meta: dict[str, Any], arrays: Data) -> None:
        super()._restore(meta, arrays)
        self.correlations_ = arrays["correlations"]
