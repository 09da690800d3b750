"""An energy's parameters before training, from the data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from mvh._folds import grouping_of, take_rows
from mvh.energies.base import Energy
from mvh.estimators.encoding import Data
from mvh.inference.posterior import draws
from mvh.training.starts.marginals import marginals, sample_size, spaced_positions, start_terms

Initialize = Callable[[Energy, Data], None]

_FOLDS = 4
_SWEEPS = 20


@dataclasses.dataclass(frozen=True)
class InfersGaps:
    """A start that is given the data with its gaps as NaN."""

    initialize: Initialize

    def __call__(self, energy: Energy, data: Data) -> None:
        self.initialize(energy, data)

    def __get__(self, energy: Energy | None, _: type | None = None) -> Any:
        """As a decorator, it leaves `initialize` a method."""
        return self if energy is None else functools.partial(self, energy)


class Starter:
    """Makes started copies of an energy, from all rows or some. Unless it `InfersGaps`, a hook gets complete rows."""

    def __init__(self, blank: Energy, data: Data, initialize: Initialize | None, seed: int) -> None:
        self.blank, self.initialize, self.moments = blank, initialize, marginals(data)
        self.n = len(next(iter(data.values())))
        self.numbers = spaced_positions(grouping_of(data), sample_size(data))
        self.sample: Data = take_rows(data, self.numbers) if initialize else {}
        if initialize and not isinstance(initialize, InfersGaps):
            self._fill(seed)

    def __call__(self, held: np.ndarray | None) -> Energy:
        """A start from all rows but those that are held out."""
        chosen = ~np.isin(self.numbers, [] if held is None else held)
        energy = nnx.clone(self.blank)
        start_terms(energy, self.moments, self.n)
        with jax.default_matmul_precision("highest"):  # A start or a constraint may factorise.
            if self.initialize:
                self.initialize(energy, take_rows(self.sample, chosen))
            energy.constrain()
        return energy

    def _fill(self, seed: int) -> None:
        """Give gaps their column's mean, then draw them from starts that did not see their rows."""
        gappy, means = self.sample, self.moments.means
        self.sample = gappy | {name: np.where(np.isnan(x), means[name], x) for name, x in gappy.items()}
        incomplete = np.any([np.isnan(x).reshape(len(x), -1).any(axis=1) for x in gappy.values()], axis=0)
        share = max(np.isnan(x).mean() for x in gappy.values())
        for turn in range(0 if share < 0.02 or self.n < 4 * _FOLDS else _FOLDS if share < 0.2 else 2 * _FOLDS):
            fold = grouping_of(gappy).fold_numbers(_FOLDS) == turn % _FOLDS
            if (rows := fold & incomplete).any():
                key, part = jax.random.fold_in(jax.random.key(seed), turn), {n: x[rows] for n, x in gappy.items()}
                for name, x in draws(key, self(self.numbers[fold]), part, means, sweeps=_SWEEPS)[1].items():
                    self.sample[name][rows] = np.where(np.isfinite(x), x, self.sample[name][rows])
