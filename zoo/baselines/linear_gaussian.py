"""The linear-Gaussian model with shared and private factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh._folds import Grouping
from mvh.data.containers import Name
from mvh.zoo.baselines import validation
from mvh.zoo.baselines.columns import column_moments, real_number, whole_number
from mvh.zoo.baselines.factor_em import affordable_factors, fit_factors, mean_filled, step_cost
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel
from mvh.zoo.baselines.hedging import Hedged
from mvh.zoo.baselines.linear import LinearModel
from mvh.zoo.baselines.sameness import column_order, distinct_rows
from mvh.zoo.baselines.search import descend

_REGULARIZATIONS = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3)
_TRIAL_STEPS = 10
_TRIAL_ROWS = 2000
_FIT_BUDGET = 1e10


class LinearGaussian(Hedged, LinearModel):
    """v_m = W_m c + P_m h_m + noise, with standard normal factors and a noise variance for each column.

    Conditionals and the likelihood are exact. Settings left at None are chosen by prediction of held-out rows.

    Args:
        n_shared: The number of factors that reach every view.
        n_private: The number that reach one view alone, or view -> number.
        regularization: About this share of each column's variance is added to its noise.
        inference: "fast" finds the posterior mode by EM. "nuts" and "svi" start there and draw from the posterior of
            `numpyro_model`; `posterior_` holds the draws.
        n_draws: The number of posterior draws, which also sets the length of the warm-up or of the SVI run.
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
        """View -> the number of its private factors."""
        return dict(self._layout.n_private)

    def _refit_settings(self) -> dict[str, Any]:
        sizes = {"n_shared": self.n_shared_, "n_private": self.n_private_}
        return sizes | {"regularization": self.regularization_, "inference": "fast"}

    def _fit_fast(self, x: np.ndarray, grouping: Grouping) -> FactorModel:
        self._layout, self.regularization_ = self._choose(x, grouping)
        steps = int(np.clip(_FIT_BUDGET / step_cost(x, self._layout.n_factors), 30, 400))
        return fit_factors(x, self._layout, self.regularization_, steps)

    def _choose(self, x: np.ndarray, grouping: Grouping) -> tuple[FactorLayout, float]:
        views, given = self._views, self._private_sizes(self.n_private)
        n_shared = None if self.n_shared is None else whole_number("n_shared", self.n_shared, 1)
        strength = None if self.regularization is None else real_number("regularization", self.regularization)

        def layout(shared: int, private: int, places: dict[Name, np.ndarray] = views) -> FactorLayout:
            return FactorLayout(places, shared, {v: given.get(v, min(private, len(c) - 1)) for v, c in views.items()})

        if n_shared is not None and strength is not None and len(given) == len(views):
            return layout(n_shared, 0), strength

        distinct = distinct_rows(x, grouping)[0]
        ranks, most = self._signal_ranks(x[distinct]), min(affordable_factors(x), len(distinct))
        shared_sizes = tuple(size for size in validation.SIZES if size <= max(1, min(most // 2, x.shape[1])))
        private_sizes = tuple(size for size in (0, *validation.SIZES) if size * len(views) <= most // 2)
        typical = np.median(list(ranks.values()))
        grids, start = zip(
            validation.grid(n_shared, shared_sizes, typical),
            validation.grid(0 if len(given) == len(views) or len(views) == 1 else None, private_sizes, typical),
            validation.grid(strength, _REGULARIZATIONS, 0.01),
            strict=True,
        )
        (kept, narrow), trials = validation.narrowed(views), []
        for train, held in validation.folds(x[:, kept], grouping, self.seed_):
            train = validation.without_scattered_gaps(train[:_TRIAL_ROWS], column_moments(train)[0], narrow)
            trials.append((train, mean_filled(train, narrow), held))
        # Private factors show only in predictions within a view, so a quarter of the units is a task too.
        units = self._columns.units()[kept]
        ordered = [own[column_order(x[:, kept[own]])] for own in narrow.values()]
        quarter = pd.unique(units[np.concatenate(ordered)])[::4]
        tasks = [np.flatnonzero(np.isin(units, quarter)), *(narrow.values() if len(views) > 1 else ())]

        def error(shared: int, private: int, regularization: float) -> float:
            trial = layout(shared, private, narrow)
            errors = [
                validation.prediction_error(
                    fit_factors(train, trial, regularization, _TRIAL_STEPS, begin), held, narrow, tasks
                )
                for train, begin, held in trials
            ]
            return np.mean(errors) * validation.size_cost(shared, private)

        shared, private, regularization = descend(error, grids, start) if trials else start
        return layout(shared, private), regularization
