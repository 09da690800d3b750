"""What the baselines with shared and private factors have in common."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mvh.data.containers import Name
from mvh.estimators.base import Estimator
from mvh.zoo.baselines.columns import Columns, column_moments, fill, spread, whole_number
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.spectrum import signal_rank

_RANK_ROWS = 1000


class LatentBaseline(Estimator):
    """A model of all the columns as one matrix. `_layout` says which factors reach which view."""

    _layout: FactorLayout

    @property
    def _columns(self) -> Columns:
        return Columns(self.schema_.blocks)

    @property
    def _views(self) -> dict[Name, np.ndarray]:
        return {view: self._columns.of(blocks) for view, blocks in self.schema_.groups.items()}

    def _feature_names(self) -> list[str]:
        return self._layout.feature_names()

    def _private_sizes(self, n_private: int | Mapping[Name, int] | None) -> dict[Name, int]:
        """The private sizes that the caller gave. The other views' are to be chosen."""
        if isinstance(n_private, Mapping):
            return {self.schema_.view_name(v): whole_number(f"n_private[{v!r}]", n, 0) for v, n in n_private.items()}
        return {} if n_private is None else dict.fromkeys(self._views, whole_number("n_private", n_private, 0))

    def _signal_ranks(self, x: np.ndarray) -> dict[Name, int]:
        """For each view, the number of principal components that stand above noise: at least 1."""
        ranks = {}
        for view, columns in self._views.items():
            y = x[:, columns][~np.isnan(x[:, columns]).all(axis=1)]
            y = y[spread(len(y), _RANK_ROWS)]
            ranks[view] = max(1, signal_rank(fill(y - column_moments(y)[0], 0.0), self.seed_)) if len(y) else 1
        return ranks

    def _sizes(self) -> dict[str, Any]:
        return {"n_shared": self._layout.n_shared, "n_private": [self._layout.n_private[v] for v in self._views]}

    def _restore_sizes(self, meta: dict[str, Any]) -> None:
        views = self._views
        self._layout = FactorLayout(views, meta["n_shared"], dict(zip(views, meta["n_private"], strict=True)))
