"""The linear-Gaussian model with shared and private factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh.extend import Grouping
from mvh.zoo._linalg import column_moments
from mvh.zoo._search import descend
from mvh.zoo.baselines.columns import Name
from mvh.zoo.baselines.factor_em import affordable_factors, fit_by_em, mean_imputed_cca, step_cost
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel
from mvh.zoo.baselines.latent import column_order, distinct_rows, real_number, whole_number
from mvh.zoo.baselines.linear import (
    SIZES,
    LinearModel,
    fill_within_views,
    prediction_error,
    search_grid,
    size_penalty,
    validation_columns,
    validation_splits,
)

_REGULARIZATIONS = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3)
_VALIDATION_STEPS = 10
_VALIDATION_ROWS = 2000
_FIT_BUDGET = 1e10
"""The multiplications that the final fit aims to spend, within 30 to 400 EM steps."""


class LinearGaussian(LinearModel):
    """Factor analysis of several views, with factors that they share and factors that are private to each.

    View m is `v_m = W_m c + P_m h_m + noise`, with standard normal factors c and h_m, and a noise variance for each
    column. Conditionals and the likelihood are exact. Hyperparameters that are left at None are chosen by
    cross-validation.

    Args:
        n_shared: The number of factors that load on every view.
        n_private: The number that load on one view alone, or view -> number.
        regularization: About this fraction of each column's variance is added to its noise.
        inference: "fast" finds the posterior mode by EM. "nuts" and "svi" are initialised there and draw from the
            posterior of `numpyro_model`; `posterior_` holds the draws.
        n_draws: The number of posterior draws, which also sets the length of the warm-up or of the SVI run.

    Examples:
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> c = rng.normal(size=(100, 1))
        >>> views = {name: c @ rng.normal(size=(1, 5)) + 0.3 * rng.normal(size=(100, 5)) for name in "ab"}
        >>> LinearGaussian(1, 1, random_state=0).fit(views).get_feature_names_out().tolist()
        ['shared_0', 'private_a_0', 'private_b_0']
    """

    _learns_noise = True

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int | Mapping[Name, int] | None = None,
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
        self.n_shared = n_shared
        self.n_private = n_private
        self.regularization = regularization
        self.inference = inference
        self.n_draws = n_draws

    @property
    def n_shared_(self) -> int:
        """The number of shared factors."""
        return self._layout.n_shared

    @property
    def n_private_(self) -> dict[Name, int]:
        """The number of private factors of each view."""
        return dict(self._layout.n_private)

    def _refit_settings(self) -> dict[str, Any]:
        sizes = {"n_shared": self.n_shared_, "n_private": self.n_private_}
        return sizes | {"regularization": self.regularization_, "inference": "fast"}

    def _point_estimate(self, x: np.ndarray, grouping: Grouping) -> FactorModel:
        self._layout, self.regularization_ = self._hyperparameters(x, grouping)
        steps = int(np.clip(_FIT_BUDGET / step_cost(x, self._layout.n_factors), 30, 400))
        return fit_by_em(x, self._layout, self.regularization_, steps)

    def _hyperparameters(self, x: np.ndarray, grouping: Grouping) -> tuple[FactorLayout, float]:
        """Return the numbers of factors and the regularisation: as given, or as best predict held-out rows."""
        views = self._views
        given = self._given_private_sizes(self.n_private)
        n_shared = None if self.n_shared is None else whole_number("n_shared", self.n_shared, 1)
        strength = None if self.regularization is None else real_number("regularization", self.regularization)

        def private_sizes(size: int) -> dict[Name, int]:
            return {view: given.get(view, min(size, len(columns) - 1)) for view, columns in views.items()}

        all_private_given = len(given) == len(views)
        if n_shared is not None and strength is not None and all_private_given:
            return FactorLayout(views, n_shared, private_sizes(0)), strength

        distinct = distinct_rows(x, grouping)[0]
        typical_rank = np.median(list(self._signal_ranks(x[distinct]).values()))
        max_of_each_kind = min(affordable_factors(x), len(distinct)) // 2
        shared_grid = tuple(size for size in SIZES if size <= max(1, min(max_of_each_kind, x.shape[1])))
        private_grid = tuple(size for size in (0, *SIZES) if size * len(views) <= max_of_each_kind)
        grids, initial = zip(
            search_grid(n_shared, shared_grid, typical_rank),
            search_grid(0 if all_private_given or len(views) == 1 else None, private_grid, typical_rank),
            search_grid(strength, _REGULARIZATIONS, 0.01),
            strict=True,
        )
        kept, kept_views = validation_columns(views)
        tasks = self._validation_tasks(x, kept, kept_views)
        folds = []
        for train, held in validation_splits(x[:, kept], grouping, self.seed_):
            train = fill_within_views(train[:_VALIDATION_ROWS], column_moments(train)[0], kept_views)
            folds.append((train, mean_imputed_cca(train, kept_views), held))

        def error(shared: int, private: int, regularization: float) -> float:
            layout = FactorLayout(kept_views, shared, private_sizes(private))
            errors = []
            for train, cca, held in folds:
                model = fit_by_em(train, layout, regularization, _VALIDATION_STEPS, cca)
                errors.append(prediction_error(model, held, kept_views, tasks))
            return np.mean(errors) * size_penalty(shared, private)

        shared, private, regularization = descend(error, grids, initial) if folds else initial
        return FactorLayout(views, shared, private_sizes(private)), regularization

    def _validation_tasks(self, x: np.ndarray, kept: np.ndarray, views: dict[Name, np.ndarray]) -> list[np.ndarray]:
        """List the sets of columns to predict, as positions among the `kept` ones.

        Each view is one, if there are several. Private factors help only in predictions within a view, so a quarter
        of the variables of all views is another.
        """
        variables = self._columns.variables()[kept]
        ordered = [own[column_order(x[:, kept[own]])] for own in views.values()]
        quarter = pd.unique(variables[np.concatenate(ordered)])[::4]
        return [np.flatnonzero(np.isin(variables, quarter)), *(views.values() if len(views) > 1 else ())]
