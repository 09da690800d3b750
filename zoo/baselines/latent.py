"""The base class of the baselines that have shared and private latent factors, and the helpers that size them."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh.extend import Grouping
from mvh.zoo._linalg import column_moments, evenly_spaced, fill, thin_svd
from mvh.zoo.baselines.calibration import CalibratedBaseline
from mvh.zoo.baselines.columns import Columns, Name
from mvh.zoo.baselines.factor_model import FactorLayout

_RANK_ROWS = 1000
_ORDERING_ROWS = 1000


class LatentBaseline(CalibratedBaseline):
    """A latent variable model of all the columns as one matrix. Its factors are the features that `transform` gives."""

    _layout: FactorLayout
    """Which factors load on which view. A subclass sets it when it is fitted."""

    @property
    def _columns(self) -> Columns:
        return Columns(self.schema_.blocks)

    @property
    def _views(self) -> dict[Name, np.ndarray]:
        """The column indices of each view."""
        return {view: self._columns.indices(blocks) for view, blocks in self.schema_.groups.items()}

    def _feature_names(self) -> list[str]:
        return self._layout.feature_names()

    def _given_private_sizes(self, n_private: int | Mapping[Name, int] | None) -> dict[Name, int]:
        """Check the argument `n_private`, and return the size of each view that it covers."""
        if isinstance(n_private, Mapping):
            return {self.schema_.view_name(v): whole_number(f"n_private[{v!r}]", n, 0) for v, n in n_private.items()}
        return {} if n_private is None else dict.fromkeys(self._views, whole_number("n_private", n_private, 0))

    def _signal_ranks(self, x: np.ndarray) -> dict[Name, int]:
        """Count each view's principal components that stand above the noise. The count is at least 1."""
        ranks = {}
        for view, columns in self._views.items():
            y = x[:, columns][~np.isnan(x[:, columns]).all(axis=1)]
            y = y[evenly_spaced(len(y), _RANK_ROWS)]
            ranks[view] = max(1, _parallel_analysis(fill(y - column_moments(y)[0], 0.0), self.seed_)) if len(y) else 1
        return ranks

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        meta, arrays = super()._state()
        n_private = [self._layout.n_private[view] for view in self._views]
        return meta | {"n_shared": self._layout.n_shared, "n_private": n_private}, arrays

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        super()._restore(meta, arrays)
        views = self._views
        self._layout = FactorLayout(views, meta["n_shared"], dict(zip(views, meta["n_private"], strict=True)))


def _parallel_analysis(x: np.ndarray, seed: int) -> int:
    """Count the singular values of centred data that exceed the largest one after each column is shuffled."""
    x = x / np.maximum(x.std(axis=0), 1e-12)
    values = thin_svd(x)[1]
    null_values = thin_svd(np.random.default_rng(seed).permuted(x[:, column_order(x)], axis=0))[1]
    return int(np.sum(values > null_values.max(initial=0)))


def column_order(x: np.ndarray) -> np.ndarray:
    """Order the columns by their standardised values, so that a fit doesn't depend on their given order or units.

    The rows must themselves be in a canonical order, as `fit` leaves them. Returns a permutation of the columns.
    """
    x = x[:: -(-len(x) // _ORDERING_ROWS)]
    mean, variance = column_moments(x)
    keys = np.random.default_rng(0).standard_normal(len(x)) @ fill(x - mean, 0.0)
    return np.argsort(keys / np.sqrt(np.where(variance > 0, variance, 1.0)), kind="stable")


def distinct_rows(x: np.ndarray, grouping: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows that don't repeat an earlier row of their group, so that a fit can ignore copies.

    Returns:
        The indices of those rows, and for each row of `x` the position among them of the one that it equals.
    """
    if grouping.labels is None:
        return np.arange(len(x)), np.arange(len(x))
    # Equal rows must have equal bytes: every NaN becomes infinity, and adding zero turns -0 into 0.
    hashes = pd.util.hash_array(np.array([(fill(row, np.inf) + 0.0).tobytes() for row in x], object))
    positions = pd.factorize(hashes + grouping.labels.astype(np.uint64))[0]
    return np.unique(positions, return_index=True)[1], positions


def whole_number(name: str, value: object, minimum: int) -> int:
    """Check that the argument called `name` is an integer of at least `minimum`, and return it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def real_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Check that the argument called `name` is a finite, positive number, and return it."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < np.inf or (value == 0 and not allow_zero):
        raise ValueError(f"{name} must be a {'non-negative' if allow_zero else 'positive'} number; got {value!r}.")
    return float(value)
