"""Canonical correlation analysis."""

from typing import Any

import numpy as np

from mvh.extend import Grouping, UnsuitableDataError
from mvh.zoo._linalg import fill
from mvh.zoo._search import descend
from mvh.zoo.baselines.canonical import CanonicalAnalysis
from mvh.zoo.baselines.columns import Name
from mvh.zoo.baselines.factor_em import affordable_factors, fit_by_em
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel
from mvh.zoo.baselines.latent import distinct_rows, real_number, whole_number
from mvh.zoo.baselines.linear import (
    SIZES,
    LinearModel,
    prediction_error,
    search_grid,
    size_penalty,
    validation_columns,
    validation_splits,
)

_REGULARIZATIONS = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9)
_IMPUTER_STEPS = 25


class CCA(LinearModel):
    """Regularised CCA of two or more views, in the probabilistic form of Bach and Jordan (2005).

    View m is `v_m = W_m c + noise_m`, where c is standard normal and each view's noise has a full covariance.
    `transform` gives the posterior mean of c, strongest component first. Hyperparameters that are left at None are
    chosen by cross-validation.

    Args:
        n_components: The size of c. With two views, components beyond the narrower one's rank are zero.
        regularization: In (0, 1): how far the covariance is shrunk towards each view's mean variance times identity.
        inference: "fast" uses the eigendecomposition. "nuts" and "svi" are initialised there and draw from the
            posterior of `numpyro_model`; `posterior_` holds the draws.
        n_draws: The number of posterior draws, which also sets the length of the warm-up or of the SVI run.

    Attributes:
        correlations_: The regularised canonical correlations of the training rows, (n_components,).

    Examples:
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> c = rng.normal(size=(100, 2))
        >>> views = {name: c @ rng.normal(size=(2, 5)) + 0.3 * rng.normal(size=(100, 5)) for name in "ab"}
        >>> CCA(2, random_state=0).fit(views).transform(views).shape
        (100, 2)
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
        # The private factors only represent each view's noise covariance, and are not features.
        return super()._feature_names()[: self.n_components_]

    def _refit_settings(self) -> dict[str, Any]:
        return {"n_components": self.n_components_, "regularization": self.regularization_, "inference": "fast"}

    def _point_estimate(self, x: np.ndarray, grouping: Grouping) -> FactorModel:
        if len(self._views) < 2:
            raise UnsuitableDataError("CCA needs at least two views. For a single view use LinearGaussian.")
        distinct = distinct_rows(x, grouping)[0]
        ranks = list(self._signal_ranks(x[distinct]).values())
        n_components, self.regularization_ = self._hyperparameters(x, grouping, ranks, len(distinct))
        analysis = self._analysis(x, self._views, sum(ranks))
        self._layout = FactorLayout(self._views, n_components, analysis.ranks())
        self.correlations_ = analysis.correlations(self.regularization_, n_components)
        return analysis.model(self.regularization_, self._layout)

    def _hyperparameters(
        self, x: np.ndarray, grouping: Grouping, ranks: list[int], n_distinct: int
    ) -> tuple[int, float]:
        """Return the number of components and the regularisation: as given, or as best predict views from the rest."""
        n_components = None if self.n_components is None else whole_number("n_components", self.n_components, 1)
        strength = None if self.regularization is None else real_number("regularization", self.regularization)
        if strength is not None and strength >= 1:
            raise ValueError(f"regularization must be below 1, where the views become independent; got {strength}.")
        if n_components is not None and strength is not None:
            return n_components, strength

        widths = sorted(map(len, self._views.values()))
        max_components = max(1, min(sum(widths[:-1]), n_distinct - 1))
        sizes = tuple(sorted({min(size, max_components) for size in SIZES}))
        # Training rows span only part of a wide view. Its variance elsewhere comes from the regularisation alone.
        min_strength = 0.3 if widths[-1] > 2 * n_distinct else 0
        grids, initial = zip(
            search_grid(n_components, sizes, np.median(ranks)),
            search_grid(strength, tuple(value for value in _REGULARIZATIONS if value >= min_strength), 0.1),
            strict=True,
        )
        kept, views = validation_columns(self._views)
        splits = validation_splits(x[:, kept], grouping, self.seed_)
        folds = [(self._analysis(train, views, sum(ranks)), held) for train, held in splits]

        def error(size: int, regularization: float) -> float:
            errors = []
            for analysis, held in folds:
                model = analysis.model(regularization, FactorLayout(views, size, analysis.ranks()))
                errors.append(prediction_error(model, held, views, [*views.values()]))
            return np.mean(errors) * size_penalty(size)

        size, regularization = descend(error, grids, initial) if folds else initial
        return size, regularization

    def _analysis(self, x: np.ndarray, views: dict[Name, np.ndarray], rank: int) -> CanonicalAnalysis:
        """Estimate the covariance. With missing values, take its expectation under a factor model of about `rank`."""
        ever_observed = ~np.isnan(x).all(axis=0)
        incomplete = np.isnan(x[:, ever_observed]).any(axis=1)
        if not incomplete.any():
            x = fill(x, 0.0)
            return CanonicalAnalysis(x.mean(axis=0), x - x.mean(axis=0), len(x), views)
        n_factors = min(max(10, rank), affordable_factors(x), *x.shape)
        imputer = fit_by_em(x, FactorLayout(views, n_factors, dict.fromkeys(views, 0)), 0.01, _IMPUTER_STEPS)
        filled = imputer.expected(x) * ever_observed
        # One draw of each row's residual stands in for its conditional covariance, which is columns by columns.
        draws = imputer.sample(x[incomplete], 1, np.random.default_rng(self.seed_))[0]
        residuals = draws * ever_observed - filled[incomplete]
        mean = filled.mean(axis=0)
        return CanonicalAnalysis(mean, np.vstack([filled - mean, residuals]), len(x), views)

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        meta, arrays = super()._state()
        return meta, arrays | {"correlations": self.correlations_}

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        super()._restore(meta, arrays)
        self.correlations_ = arrays["correlations"]
