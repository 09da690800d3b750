"""The base class of the least-squares baselines, which calibrates their class probabilities on held-out rows."""

import abc
import copy
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from mvh import Bernoulli, Categorical, Family
from mvh.extend import Encoded, Estimator
from mvh.zoo._linalg import evenly_spaced
from mvh.zoo.baselines.columns import Columns, Moments

_MIN_ROWS = 20
"""With fewer training rows than this, nothing is calibrated."""
_HELD_OUT_ROWS = 150
_MAX_ROWS_PER_FOLD = 500
_N_MASKS = 4
"""Class variables that share a view with other variables are hidden in this many subsets, one at a time."""
_MANY_COLUMNS = 32
"""If every class block has this many such columns, as a block of tags does, the first subset stands for them all."""


class _Trial(NamedTuple):
    """Held-out rows, the same rows with some class columns hidden, and the uncalibrated predictions of those."""

    truth: dict[str, Any]
    given: dict[str, Any]
    predicted: Moments


class CalibratedBaseline(Estimator):
    """A baseline whose class probabilities are mixed with the training frequencies of the classes.

    A least-squares prediction of a class can be certain and wrong. So if the data has categorical or binary columns, a
    copy of the model is fitted without some rows and predicts theirs, and the frequencies get the mixing weight that
    has the least log-loss there. The frequencies alone are among the candidates, so the mixture is no worse than they
    are, up to the noise in that choice.

    A subclass defines `_fit_uncalibrated` and `_infer_uncalibrated`, and extends `_state` and `_restore`.
    """

    _max_refits: ClassVar[int] = 5
    """The most folds to fit a copy of the model for."""
    _hedges: dict[str, list[float]] | None = None
    """Block -> the weight of the frequencies in rows where its view is wholly missing, and in rows where it is not."""

    @abc.abstractmethod
    def _fit_uncalibrated(self, data: Encoded) -> None:
        """Fit the model itself. It must replace fitted attributes, not change them in place, as copies share them."""

    @abc.abstractmethod
    def _infer_uncalibrated(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        """Return the model's own predictions, as `Estimator._infer` describes them."""

    def _refit_settings(self) -> dict[str, Any]:
        """Return the constructor arguments to override in the copy, so that it needn't search for them again."""
        return {}

    def _fit(self, data: dict[str, Any]) -> None:
        encoded = Encoded(data)
        self._fit_uncalibrated(encoded)
        modelled = [view for name, view in self.schema_.views.items() if name not in self._input_views()]
        blocks = tuple(b for view in modelled for b, f in view.blocks.items() if isinstance(f, Bernoulli | Categorical))
        trials = list(self._trials(encoded.sample(), blocks)) if blocks else []
        self._hedges = {name: self._mixing_weights(name, trials) for name in blocks} if trials else None

    def _infer(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        moments = self._infer_uncalibrated(data, blocks, variance)
        for name, (if_absent, if_observed) in (self._hedges or {}).items():
            if name in moments:
                mean, own_variance = moments[name]
                weight = np.where(self._view_is_observed(data, name), if_observed, if_absent)
                weight = weight.reshape(-1, *[1] * (mean.ndim - 1))
                mean = (1 - weight) * mean + weight * self.schema_.means[name]
                moments[name] = mean, None if own_variance is None else mean * (1 - mean)
        return moments

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {} if self._hedges is None else {"hedges": self._hedges}, {}

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        self._hedges = meta.get("hedges")

    def _trials(self, sample: Encoded, blocks: tuple[str, ...]) -> Iterator[_Trial]:
        """Cross-validate the class `blocks`, with one trial for each fold and each set of hidden columns."""
        if sample.n_rows < _MIN_ROWS:
            return
        columns = Columns(self.schema_.blocks)
        for held in sample.grouping.held_out(_HELD_OUT_ROWS)[: self._max_refits]:
            model = copy.copy(self)
            model.__dict__.update(self._refit_settings(), notes_=[], progress=False)
            model._fit_uncalibrated(sample.take(~held))
            truth = sample.take(np.flatnonzero(held)[evenly_spaced(int(held.sum()), _MAX_ROWS_PER_FOLD)])
            for hidden in self._columns_to_hide(blocks):
                x = columns.join(truth)
                x[:, hidden] = np.nan
                given = {name: columns.block(x, name) for name in columns.blocks}
                wanted = tuple(name for name in blocks if np.isin(columns.indices([name]), hidden).any())
                yield _Trial(truth, given, model._infer_uncalibrated(given, wanted, False))

    def _columns_to_hide(self, blocks: tuple[str, ...]) -> list[np.ndarray]:
        """List the sets of columns that trials hide.

        These are each whole view that has a class block, and subsets of the class variables that share their view
        with other variables.
        """
        columns = Columns(self.schema_.blocks)
        variables = columns.variables()
        class_variables = variables[columns.indices(blocks)]
        views = [columns.indices(names) for names in self.schema_.groups.values() if set(names) & set(blocks)]
        accompanied = [
            variable
            for view in views
            if np.ptp(variables[view])
            for variable in np.intersect1d(variables[view], class_variables)
        ]
        subsets = [np.flatnonzero(np.isin(variables, accompanied[i::_N_MASKS])) for i in range(_N_MASKS)]
        if all(np.isin(variables[columns.indices([name])], accompanied).sum() >= _MANY_COLUMNS for name in blocks):
            subsets = subsets[:1]
        return [hidden for hidden in views + subsets if 0 < len(hidden) < columns.width]

    def _mixing_weights(self, name: str, trials: list[_Trial]) -> list[float]:
        """Fit a block's two weights: for rows where its view is wholly missing, and for rows where it is not."""
        family = self.schema_.blocks[name]
        frequencies = self.schema_.means[name]
        collected = {False: [np.zeros((2, 0))], True: [np.zeros((2, 0))]}
        for trial in trials:
            if name not in trial.predicted:
                continue
            hidden = np.where(np.isnan(trial.given[name]), trial.truth[name], np.nan)
            likelihoods = np.stack([_likelihoods(family, hidden, p) for p in (trial.predicted[name][0], frequencies)])
            observed = self._view_is_observed(trial.given, name)
            for case, parts in collected.items():
                part = likelihoods[:, observed == case].reshape(2, -1)
                parts.append(part[:, ~np.isnan(part[0])])
        return [_best_weight(*np.hstack(parts)) for parts in collected.values()]

    def _view_is_observed(self, data: dict[str, Any], block: str) -> np.ndarray:
        """Return a mask of the rows in which any entry of the block's view is observed."""
        names = next(names for names in self.schema_.groups.values() if block in names)
        return np.any([~np.isnan(data[name]).all(axis=tuple(range(1, data[name].ndim))) for name in names], axis=0)


def _likelihoods(family: Family, truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the probability that is given to each true value, or NaN where that value is missing."""
    if isinstance(family, Categorical):
        return (truth * probabilities).sum(axis=-1)
    return truth * probabilities + (1 - truth) * (1 - probabilities)


def _best_weight(of_model: np.ndarray, of_frequencies: np.ndarray) -> float:
    """Find the most probable weight of the frequencies, given each true value's likelihood under the two predictors.

    A Beta(2, 2) prior keeps the weight away from 0 and 1. It amounts to one more value that only the frequencies
    predict, and one that only the model does.
    """
    if not len(of_model):
        return 0.0

    def loss(weight: float) -> float:
        mixed = (1 - weight) * of_model + weight * of_frequencies
        return -np.log(mixed + 1e-30).sum() - np.log(weight * (1 - weight))

    return float(minimize_scalar(loss, bounds=(0, 1), method="bounded").x)
