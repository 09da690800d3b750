"""An energy's parameters before training, from the data."""

from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from mvh.energies.base import Energy
from mvh.estimators.encoding import Data
from mvh.inference.posterior import draws
from mvh.training.starts.marginals import MAX_ROWS, marginals, spaced_rows, start_terms

Initialize = Callable[[Energy, Data], None]

_FOLDS = 4
_SWEEPS = 20


class Starter:
    """Makes started copies of an energy, from all rows or some. `initialize` is given complete rows.

    Gaps first hold their column's mean. They are then drawn from the start itself, a few rows at a time, each from a
    start that did not see those rows: a flexible one that had seen them would only give the means back.
    """

    def __init__(self, blank: Energy, data: Data, initialize: Initialize | None, seed: int) -> None:
        self.blank, self.initialize, self.moments = blank, initialize, marginals(data)
        self.n = len(next(iter(data.values())))
        if initialize is None:
            return
        sample = spaced_rows(data)
        self.numbers = (
            np.linspace(0, self.n - 1, min(self.n, MAX_ROWS)).astype(int) if self.n > MAX_ROWS else np.arange(self.n)
        )
        self.filled = {name: np.where(np.isnan(x), self.moments.means[name], x) for name, x in sample.items()}
        gappy = np.any([np.isnan(x).reshape(len(x), -1).any(axis=1) for x in sample.values()], axis=0)
        share = max(np.isnan(x).mean() for x in sample.values())
        rounds = 0 if share < 0.02 or self.n < 4 * _FOLDS else 1 if share < 0.2 else 2
        for turn in range(rounds * _FOLDS):
            fold = np.arange(len(gappy)) % _FOLDS == turn % _FOLDS
            if (rows := fold & gappy).any():
                key, part = (
                    jax.random.fold_in(jax.random.key(seed), turn),
                    {name: x[rows] for name, x in sample.items()},
                )
                for name, x in draws(key, self(self.numbers[~fold]), part, self.moments.means, sweeps=_SWEEPS)[
                    1
                ].items():
                    self.filled[name][rows] = np.where(np.isfinite(x), x, self.filled[name][rows])

    def __call__(self, rows: np.ndarray | None) -> Energy:
        energy = nnx.clone(self.blank)
        start_terms(energy, self.moments, self.n)
        if self.initialize:
            chosen = slice(None) if rows is None else np.isin(self.numbers, rows)
            self.initialize(energy, {name: x[chosen].copy() for name, x in self.filled.items()})
        energy.constrain()
        return energy
