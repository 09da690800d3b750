"""Biases and gains that make the yes/no and class units of a `FactorMixture` term give calibrated probabilities.

The loadings come from treating these units as Gaussian. That leaves two things to settle. A unit's *bias* must cancel
the field that it sends to itself through the hidden units, which can be hundreds of nats. And its *gain*, a factor on
its precision, must make it as sure as held-out rows can bear: this is Platt scaling, applied to the parameters so
that predictions, samples and likelihoods stay those of one distribution.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from scipy import linalg, optimize, special

from mvh._encoded import Encoded
from mvh.families import Categorical, Family
from mvh.inference import posterior
from mvh.zoo.factor_mixture.components import inverse
from mvh.zoo.factor_mixture.energy import LEAST_NOISE, FactorMixture
from mvh.zoo.factor_mixture.scaling import as_parameter, discrete_scale

_MOST_ROWS, _LEAST_ROWS, _MOST_CELLS = 1000, 64, 20_000
_ROUNDS, _ROUNDS_WITH_GAINS, _DAMPING = 7, 4, 0.75
_LEAST_GAIN, _MOST_GAIN = 1e-4, 8.0
_SWEEPS = 20
_TOLERATED_LOSS = 0.01
"""How many nats worse than its class shares a unit may be on held-out rows before it is uncoupled."""


class Calibration(NamedTuple):
    """Corrections to one block."""

    gains: np.ndarray
    """(units,)."""
    offsets: np.ndarray
    """(units, values): what is added to the log-probability of each value."""


class _Scored(NamedTuple):
    """A block's hidden cells in some rows. Arrays are (rows, units, values)."""

    log_probabilities: np.ndarray
    truth: np.ndarray
    """One-hot; zeros for a cell that wasn't hidden, or isn't known."""


def two_valued(term: FactorMixture) -> dict[str, Family]:
    """The term's yes/no, spin and class views."""
    return {name: f for name, f in term.views.items() if name in term.loadings and f._midpoint is not None}


def set_discrete_units(term: FactorMixture, rows: int, calibrations: Mapping[str, Calibration]) -> None:
    """Apply the calibrations to a term that has just been started from this many rows, and set its discrete biases."""
    blocks = two_valued(term)
    if calibrations:
        _set_noise(term, {name: found.gains for name, found in calibrations.items()})
    if not blocks:
        return
    weights, covariance = _information(term, blocks)
    centres, logits = np.zeros((1, len(covariance))), np.zeros(1)
    if term.n_prototypes:
        centres = np.pad(np.asarray(term.centres[...], float), ((0, 0), (0, len(covariance) - term.n_shared)))
        logits = np.asarray(term.logits[...]) + 0.5 * np.sum((centres @ covariance - centres) * centres, axis=1)
    # With the other discrete units at their means, the bias gives each value of a unit its share of the rows.
    for name, family in blocks.items():
        view, values = term.loadings[name], _values(family)
        mean = np.asarray(view.offset[...], float)
        departures = (values - mean.reshape(-1, 1, values.shape[1])) / discrete_scale(family)
        fields = departures @ weights[name].reshape(len(departures), values.shape[1], -1)
        responses = fields @ covariance
        log_evidence = 0.5 * np.sum(responses * fields, axis=-1)
        log_evidence += special.logsumexp(logits + responses @ centres.T, axis=-1)
        offsets = calibrations[name].offsets if calibrations else 0
        bias = np.log(_smoothed_shares(family, mean, rows)) + offsets - log_evidence
        if not isinstance(family, Categorical):
            bias = np.diff(bias) / np.diff(values.ravel())
        view.bias[...] = as_parameter(bias.ravel())


def _set_noise(term: FactorMixture, gains: Mapping[str, np.ndarray]) -> None:
    """Divide each unit's variance given all the other columns by its gain, by changing its noise.

    Scaling its weights would temper its probabilities too, but would shrink what it says of other views as much.
    """
    weights, covariance = _information(term, term.loadings)
    for name, gain in gains.items():
        view, family = term.loadings[name], term.views[name]
        noise = np.asarray(view.noise(), float).reshape(len(gain), -1)
        weight, own = weights[name].reshape(*noise.shape, -1), np.mean(1 / noise, axis=1)
        directions = 1
        if isinstance(family, Categorical):  # Only contrasts between classes can vary.
            weight, directions = weight - weight.mean(axis=1, keepdims=True), max(family.classes - 1, 1)
        precision = np.maximum(own - np.sum(weight @ covariance * weight, axis=(1, 2)) / directions, 1e-3)
        noise = np.maximum(noise + ((1 / gain - 1) / precision)[:, None], noise / _MOST_GAIN)
        view.log_noise[...] = as_parameter(np.log(np.maximum(noise.ravel() - LEAST_NOISE, LEAST_NOISE)))


def _information(term: FactorMixture, names: Iterable[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each of these views' loadings on all their factors over its noise, and the factors' covariance given them."""
    views = {name: term.loadings[name] for name in names}
    shared = np.vstack([np.asarray(view.shared[...], float) for view in views.values()])
    private = linalg.block_diag(*(np.asarray(view.private[...], float) for view in views.values()))
    loadings = np.hstack([shared, private])
    weighted = loadings / np.concatenate([np.asarray(view.noise()) for view in views.values()])[:, None]
    edges = np.cumsum([view.family.size for view in views.values()])[:-1]
    covariance = inverse(np.eye(loadings.shape[1]) + loadings.T @ weighted)
    return dict(zip(views, np.split(weighted, edges), strict=True)), covariance


def calibrate(
    started: Callable[[Encoded], Any], blocks: Mapping[str, Family], data: Encoded, scaled: Collection[str]
) -> tuple[dict[str, Calibration], dict[str, float]]:
    """Cross-validate the corrections, through the same inference that predictions use.

    Args:
        started: some training rows -> a new energy, whose `factors` are started from them.
        blocks: the `two_valued` views.
        data: the training rows, with NaN for missing values.
        scaled: the blocks whose gains may change. The others get only offsets.

    Returns:
        Block -> its corrections, and block -> the nats by which a held-out unit then beats its class shares.
    """
    best = current = {name: _neutral(family) for name, family in blocks.items()}
    if data.grouping.n_units < 10:
        return best, {}
    means, n_rows = Encoded(data).marginals().means, data.grouping.n_rows
    shares = {name: _smoothed_shares(family, means[name], n_rows) for name, family in blocks.items()}
    most = np.clip(_MOST_CELLS // sum(map(len, shares.values())), _LEAST_ROWS, _MOST_ROWS)
    splits = data.grouping.held_out(most)
    folds = [
        _Fold(
            started(Encoded(data).take(~held)),
            Encoded(Encoded(data).take(held)).sample(-(-most // len(splits))),
            shares,
        )
        for held in splits
    ]
    share_seen = sum(fold.n_rows for fold in folds) / n_rows
    least, margins, step = np.inf, {}, _DAMPING
    for turn in range(_ROUNDS):
        parts = [fold.scored(n_rows, current, means) for fold in folds]
        scored = {name: _Scored(*map(np.concatenate, zip(*(p[name] for p in parts), strict=True))) for name in blocks}
        gained = {name: _gain_over_shares(scored[name], shares[name]) for name in blocks}
        if (loss := -sum(x.sum() for x in gained.values())) < least:
            best, least, margins = current, loss, gained
        elif turn > _ROUNDS_WITH_GAINS:  # Units that reinforce each other overshoot when all are corrected at once.
            step /= 2
        current = {
            name: _corrected(
                current[name],
                scored[name],
                shares[name],
                share_seen,
                step,
                name in scaled and turn < _ROUNDS_WITH_GAINS,
            )
            for name in blocks
        }
    for name, margin in margins.items():
        ruined = margin < -_TOLERATED_LOSS
        if name in scaled:
            gains, offsets = best[name]
            best[name] = Calibration(np.where(ruined, _LEAST_GAIN, gains), offsets * ~ruined[:, None])
            margin[ruined] = 0
    return best, {name: float(margin.mean()) for name, margin in margins.items()}


class _Fold:
    """An energy, and questions about rows that it has not seen."""

    def __init__(self, energy: Any, held: Encoded, shares: Mapping[str, np.ndarray]) -> None:
        self.energy, self.n_rows = energy, held.grouping.n_rows
        self.blocks = {name: energy.visible[name] for name in shares}
        tasks = _tasks(shares, alone=len(energy.factors.views) == len(shares))
        self.questions = {
            name: np.concatenate([_as_evidence(energy, name, x)] * len(tasks)) for name, x in held.items()
        }
        self.truth = {}
        for name, family in self.blocks.items():
            hidden = np.repeat([task[name] for task in tasks], self.n_rows, axis=0)
            truth = np.nan_to_num(_probabilities(family, self.questions[name]))
            self.truth[name] = (truth == 1) * hidden[..., None]  # A target that was filled in is no evidence.
            self.questions[name][hidden.reshape(-1, *family.unit_shape)] = np.nan

    def scored(self, rows: int, calibrations: Mapping[str, Calibration], fill: Mapping[str, Any]) -> dict[str, _Scored]:
        """The answers to the questions, with these corrections."""
        energy = nnx.clone(self.energy)
        set_discrete_units(energy.factors, rows, calibrations)
        found = posterior.moments(energy, self.questions, dict(fill), (*self.blocks,), sweeps=_SWEEPS, variance=False)
        return {
            name: _Scored(np.log(_probabilities(family, found.means[name]).clip(1e-30)), self.truth[name])
            for name, family in self.blocks.items()
        }


def _tasks(shares: Mapping[str, np.ndarray], *, alone: bool) -> list[dict[str, np.ndarray]]:
    """Which discrete units to hide: all of them, and each half. If they are `alone`, each half of the blocks for all.

    Units take turns in the order of their entropy, so the halves don't depend on the order of the columns.
    """
    entropy = {name: special.entr(p).sum(axis=1) for name, p in shares.items()}
    edges = np.cumsum([len(x) for x in entropy.values()])
    of_unit = np.argsort(np.argsort(np.concatenate(list(entropy.values())))) % 2
    of_block = np.repeat(np.argsort(np.argsort([x.sum() for x in entropy.values()])) % 2, np.diff(edges, prepend=0))
    masks = [of_block == 0, of_block == 1] if alone else [np.ones(edges[-1], bool)]
    masks += [of_unit == 0, of_unit == 1]
    distinct = np.unique([mask for mask in masks if mask.any()], axis=0)
    return [dict(zip(shares, np.split(mask, edges[:-1]), strict=True)) for mask in distinct]


def _as_evidence(energy: Any, name: str, x: np.ndarray) -> np.ndarray:
    """A block as the questions show it. A label is hidden, as it is in prediction.

    Scattered missing values of a Gaussian view take its mean, since each such row would need a factorisation.
    """
    if name not in energy.factors.views:
        return np.full_like(x, np.nan)
    if not energy.visible[name].quadratic:
        return x
    absent = np.isnan(x).all(axis=tuple(range(1, x.ndim)), keepdims=True)
    return np.where(
        np.isnan(x) & ~absent, np.asarray(energy.factors.loadings[name].offset[...]).reshape(x.shape[1:]), x
    )


def _corrected(
    now: Calibration, scored: _Scored, shares: np.ndarray, share_seen: float, step: float, with_gains: bool
) -> Calibration:
    """One damped step of Platt scaling for every unit of a block.

    The held-out rows are `share_seen` of all, so their class counts are drawn towards the shares in all the rows.
    """
    evidence, counted = scored.log_probabilities - np.log(shares), scored.truth.sum(axis=-1, keepdims=True)
    unseen = (1 - share_seen) / (2 - share_seen)
    totals = scored.truth.sum(axis=0)
    totals = totals + unseen * (counted.sum(axis=0) * shares - totals)
    agreement = np.sum(scored.truth * evidence, axis=(0, 2))

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, shifts = flat[: len(shares)], flat[len(shares) :].reshape(shares.shape)
        logits = slopes[:, None] * evidence + shifts + np.log(shares)
        log_totals = special.logsumexp(logits, axis=-1, keepdims=True)
        expected = counted * np.exp(logits - log_totals)
        # Weak priors keep the step short where the rows say little.
        excess = slopes - 1
        value = np.sum(counted * log_totals) - slopes @ agreement - np.sum(totals * shifts)
        value += excess @ excess + 0.01 * np.sum(shifts**2)
        by_slope = np.sum(expected * evidence, axis=(0, 2)) - agreement + 2 * excess
        return value, np.r_[by_slope, (expected.sum(axis=0) - totals + 0.02 * shifts).ravel()]

    bounds = [(0.2, 2) if with_gains else (1, 1)] * len(shares) + [(None, None)] * shares.size
    start = np.r_[np.ones(len(shares)), np.zeros(shares.size)]
    found = optimize.minimize(loss, start, jac=True, bounds=bounds, options={"maxiter": 50}).x
    gains = np.clip(now.gains * found[: len(shares)] ** step, _LEAST_GAIN, _MOST_GAIN)
    shifts = found[len(shares) :].reshape(shares.shape)
    return Calibration(gains, now.offsets * (gains / now.gains)[:, None] + step * shifts)


def _gain_over_shares(scored: _Scored, shares: np.ndarray) -> np.ndarray:
    """For each unit, the mean log-probability of the truth less that of its class shares."""
    gained = np.sum(scored.truth * (scored.log_probabilities - np.log(shares)), axis=(0, 2))
    return gained / np.maximum(scored.truth.sum(axis=(0, 2)), 1)


def _values(family: Family) -> np.ndarray:
    """(values, elements): what one unit can be."""
    return np.eye(family.classes) if isinstance(family, Categorical) else np.array(family.bounds, float)[:, None]


def _probabilities(family: Family, means: np.ndarray) -> np.ndarray:
    """(rows, units, values), from means of shape (rows, *family.shape)."""
    flat = means.reshape(len(means), math.prod(family.unit_shape), -1).astype(float)
    if isinstance(family, Categorical):
        return flat
    upper = (flat - family.bounds[0]) / (family.bounds[1] - family.bounds[0])
    return np.concatenate([1 - upper, upper], axis=-1)


def _smoothed_shares(family: Family, mean: np.ndarray, rows: int) -> np.ndarray:
    """(units, values). Half an imagined row keeps a value that was never seen possible."""
    shares = _probabilities(family, mean[None])[0]
    return (rows * shares + 0.5 / shares.shape[1]) / (rows + 0.5)


def _neutral(family: Family) -> Calibration:
    units = math.prod(family.unit_shape)
    return Calibration(np.ones(units), np.zeros((units, len(_values(family)))))
