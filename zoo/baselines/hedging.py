"""Mix a baseline's class probabilities with the class shares, by as much as held-out rows call for."""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from scipy.optimize import minimize_scalar

from mvh._encoded import Encoded
from mvh.estimators.base import Estimator
from mvh.families import Bernoulli, Categorical, Family
from mvh.zoo.baselines.columns import Columns, Data, Moments, spread

_LEAST_ROWS = 20
_ENOUGH_ROWS = 150
_MOST_ROWS = 500
_TURNS = 4
_MANY_COLUMNS = 32
"""In blocks of so many columns, as of tags, the first turn stands for the others."""


class Hedged(Estimator):
    """Least squares can be certain and wrong about a class; this guards against it.

    If the data has class or yes/no columns, a copy of the model is fitted without some rows and asked for theirs. The
    weight of the shares is the one with the least log-loss there. The shares alone are among the choices, so the
    mixture is no worse than they are, up to the noise in that choice.

    A baseline lists this before the class that does its fitting.
    """

    _most_refits: ClassVar[int] = 5
    _hedges: dict[str, list[float]] | None = None
    """Block -> the weight of the shares in rows that show none of its view, and in rows that show some."""

    def _fit(self, data: Data) -> None:
        super()._fit(data)
        blocks = tuple(name for name, family in self.schema_.blocks.items() if _is_classes(family))
        trials = list(self._trials(data, blocks)) if blocks else []
        self._hedges = {name: self._weights(name, trials) for name in blocks} if trials else None

    def _refit_settings(self) -> dict[str, Any]:
        """The arguments to change in the copy, so that it needn't repeat a search."""
        return {}

    def _trials(self, data: Data, blocks: tuple[str, ...]) -> Iterator[tuple[Data, Data, Moments]]:
        """Held-out rows; those rows with some classes hidden; and what a fit to the other rows makes of that."""
        sample, columns = Encoded(data).sample(), Columns(self.schema_.blocks)
        if sample.grouping.n_rows < _LEAST_ROWS:
            return
        for held in sample.grouping.held_out(_ENOUGH_ROWS)[: self._most_refits]:
            twin = copy.copy(self)
            twin.__dict__.update(self._refit_settings(), notes_=[], progress=False)
            super(Hedged, twin)._fit(Encoded(sample).take(~held))
            truth = Encoded(sample).take(np.flatnonzero(held)[spread(int(held.sum()), _MOST_ROWS)])
            for hidden in self._columns_to_hide(blocks):
                x = columns.join(truth)
                x[:, hidden] = np.nan
                given = {name: columns.cut(x, name) for name in columns.blocks}
                asked = tuple(name for name in blocks if np.isin(columns.of([name]), hidden).any())
                yield truth, given, super(Hedged, twin)._infer(given, asked, False)

    def _columns_to_hide(self, blocks: tuple[str, ...]) -> list[np.ndarray]:
        """Each view that has classes, whole; and by turns, the class columns that share a view with other columns."""
        columns = Columns(self.schema_.blocks)
        units, classes = columns.units(), columns.of(blocks)
        views = [columns.of(names) for names in self.schema_.groups.values() if set(names) & set(blocks)]
        accompanied = [
            unit for view in views if np.ptp(units[view]) for unit in np.intersect1d(units[view], units[classes])
        ]
        turns = [np.flatnonzero(np.isin(units, accompanied[turn::_TURNS])) for turn in range(_TURNS)]
        enough = all(np.isin(units[columns.of([name])], accompanied).sum() >= _MANY_COLUMNS for name in blocks)
        return [hidden for hidden in views + (turns[:1] if enough else turns) if 0 < len(hidden) < columns.width]

    def _weights(self, name: str, trials: list[tuple[Data, Data, Moments]]) -> list[float]:
        family, shares = self.schema_.blocks[name], self.schema_.means[name]
        found: list[list[np.ndarray]] = [[np.zeros((2, 0))], [np.zeros((2, 0))]]
        for truth, given, answers in (trial for trial in trials if name in trial[2]):
            hidden = np.where(np.isnan(given[name]), truth[name], np.nan)
            chances = np.stack([_chances(family, hidden, guess) for guess in (answers[name][0], shares)])
            for shown, parts in enumerate(found):
                part = chances[:, self._shows_view(given, name) == shown].reshape(2, -1)
                parts.append(part[:, ~np.isnan(part[0])])
        return [_best_weight(*np.hstack(parts)) for parts in found]

    def _shows_view(self, data: Data, block: str) -> np.ndarray:
        """For each row, whether it shows any entry of the block's view."""
        names = next(names for names in self.schema_.groups.values() if block in names)
        return np.any([~np.isnan(data[name]).all(axis=tuple(range(1, data[name].ndim))) for name in names], axis=0)

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> Moments:
        moments = super()._infer(data, blocks, variance)
        for name, (absent, shown) in (self._hedges or {}).items():
            if name in moments:
                mean, spreads = moments[name]
                weight = np.where(self._shows_view(data, name), shown, absent).reshape(-1, *[1] * (mean.ndim - 1))
                mean = (1 - weight) * mean + weight * self.schema_.means[name]
                moments[name] = mean, None if spreads is None else mean * (1 - mean)
        return moments

    def _state(self) -> tuple[dict[str, Any], Data]:
        meta, arrays = super()._state()
        return meta | ({} if self._hedges is None else {"hedges": self._hedges}), arrays

    def _restore(self, meta: dict[str, Any], arrays: Data) -> None:
        super()._restore(meta, arrays)
        self._hedges = meta.get("hedges")


def _is_classes(family: Family) -> bool:
    return isinstance(family, Bernoulli | Categorical)


def _chances(family: Family, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The probability given to each true value; NaN where there is none."""
    if isinstance(family, Categorical):
        return (truth * probabilities).sum(axis=-1)
    return truth * probabilities + (1 - truth) * (1 - probabilities)


def _best_weight(own: np.ndarray, shares: np.ndarray) -> float:
    """The weight of the shares that makes the true values likeliest, given the chance of each under the two guesses.

    One imagined value that only the shares get right, and one that only the model does, keep it away from 0 and 1.
    """
    if not len(own):
        return 0.0

    def loss(weight: float) -> float:
        return -np.log((1 - weight) * own + weight * shares + 1e-30).sum() - np.log(weight * (1 - weight))

    return float(minimize_scalar(loss, bounds=(0, 1), method="bounded").x)
