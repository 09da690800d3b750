"""Set the binary and categorical units of a `FactorMixture` so that they give calibrated probabilities.

Their loadings come from treating them as Gaussian, which leaves two things to settle. A unit's *bias* must cancel its
self-interaction through the hidden units, which can be hundreds of nats. And its *gain*, a factor on its precision,
must make it as confident as held-out rows justify. The second is Platt scaling, applied to the parameters so that
predictions, samples and likelihoods still describe one distribution.

`calibrate` cross-validates the corrections, and `set_discrete_units` applies them. In shapes, "values" is the number
of values that one unit can take: 2, or its number of classes.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from scipy import linalg, optimize, special

from mvh import Categorical, Family
from mvh.extend import Encoded, posterior_for
from mvh.zoo._linalg import inverse
from mvh.zoo.factor_mixture.energy import FactorMixture
from mvh.zoo.factor_mixture.scaling import as_parameter, discrete_scale, set_noise

_MIN_HELD_OUT_ROWS = 64
_MAX_HELD_OUT_ROWS = 1000
_MAX_HELD_OUT_CELLS = 20_000
_ROUNDS = 7
_ROUNDS_WITH_GAINS = 4
"""Gains change only in so many rounds at the beginning. The later rounds settle the offsets."""
_STEP_SIZE = 0.75
_MIN_GAIN = 1e-4
_MAX_GAIN = 8.0
_SWEEPS = 20
_TOLERATED_LOSS = 0.01
"""How many nats worse than its class frequencies a unit may be on held-out rows before it is uncoupled."""


class Calibration(NamedTuple):
    """The corrections to one block."""

    gains: np.ndarray
    """(units,): the factor on each unit's precision."""
    offsets: np.ndarray
    """(units, values): what is added to the log-probability of each value."""


def binary_and_categorical_views(term: FactorMixture) -> dict[str, Family]:
    """The term's Bernoulli, spin and categorical views: those whose elements take only two values."""
    return {name: f for name, f in term.views.items() if name in term.loadings and f._binary_midpoint is not None}


# Setting the parameters.


def set_discrete_units(term: FactorMixture, rows: int, calibrations: Mapping[str, Calibration]) -> None:
    """Apply the gains, and set the biases of the binary and categorical views, in place.

    With the other discrete units at their means, the bias gives each value of a unit its frequency in the data.

    Args:
        term: a term whose loadings have just been initialised. Gains compound if they are applied twice.
        rows: the number of rows that it was initialised from.
        calibrations: block -> its corrections, for all the `binary_and_categorical_views`; or empty, for none.
    """
    blocks = binary_and_categorical_views(term)
    if calibrations:
        _apply_gains(term, {name: calibration.gains for name, calibration in calibrations.items()})
    if not blocks:
        return
    weights, covariance = _factor_posterior(term, blocks)
    if term.n_prototypes:
        centres = np.pad(np.asarray(term.centres[...], float), ((0, 0), (0, len(covariance) - term.n_shared)))
        logits = np.asarray(term.logits[...]) + 0.5 * np.sum((centres @ covariance - centres) * centres, axis=1)
    else:
        centres = np.zeros((1, len(covariance)))
        logits = np.zeros(1)
    for name, family in blocks.items():
        view = term.loadings[name]
        support = _support(family)
        mean = np.asarray(view.offset[...], float)
        # What each value of each unit adds to the log-probability, once the hidden units are integrated out.
        deviations = (support - mean.reshape(-1, 1, support.shape[1])) / discrete_scale(family)
        fields = deviations @ weights[name].reshape(len(deviations), support.shape[1], -1)
        factor_means = fields @ covariance
        self_interaction = 0.5 * np.sum(factor_means * fields, axis=-1)
        self_interaction += special.logsumexp(logits + factor_means @ centres.T, axis=-1)
        offsets = calibrations[name].offsets if calibrations else 0
        bias = np.log(_smoothed_frequencies(family, mean, rows)) + offsets - self_interaction
        if not isinstance(family, Categorical):
            bias = np.diff(bias) / np.diff(support.ravel())
        view.bias[...] = as_parameter(bias.ravel())


def _apply_gains(term: FactorMixture, gains: Mapping[str, np.ndarray]) -> None:
    """Divide each unit's variance given all the other columns by its gain, by changing its noise.

    Scaling its weights would temper its probabilities too, but would shrink its predictions of other views as much.
    """
    weights, covariance = _factor_posterior(term, term.loadings)
    for name, gain in gains.items():
        view = term.loadings[name]
        family = term.views[name]
        noise = np.asarray(view.noise(), float).reshape(len(gain), -1)
        weight = weights[name].reshape(*noise.shape, -1)
        degrees_of_freedom = 1
        if isinstance(family, Categorical):  # Only contrasts between the classes can vary.
            weight = weight - weight.mean(axis=1, keepdims=True)
            degrees_of_freedom = max(family.classes - 1, 1)
        through_factors = np.sum(weight @ covariance * weight, axis=(1, 2)) / degrees_of_freedom
        precision = np.maximum(np.mean(1 / noise, axis=1) - through_factors, 1e-3)
        noise = np.maximum(noise + ((1 / gain - 1) / precision)[:, None], noise / _MAX_GAIN)
        set_noise(view, noise.ravel())


def _factor_posterior(term: FactorMixture, names: Iterable[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The posterior of the shared factors and of these views' private ones, given these views as if Gaussian.

    Returns:
        View -> (columns, factors), its loadings divided by its noise; and the covariance, (factors, factors).
    """
    views = {name: term.loadings[name] for name in names}
    shared = np.vstack([np.asarray(view.shared[...], float) for view in views.values()])
    private = linalg.block_diag(*(np.asarray(view.private[...], float) for view in views.values()))
    loadings = np.hstack([shared, private])
    weighted = loadings / np.concatenate([np.asarray(view.noise()) for view in views.values()])[:, None]
    edges = np.cumsum([view.family.size for view in views.values()])[:-1]
    covariance = inverse(np.eye(loadings.shape[1]) + loadings.T @ weighted)
    return dict(zip(views, np.split(weighted, edges), strict=True)), covariance


# Cross-validating the corrections.


class _Predictions(NamedTuple):
    """The predictions of a block's masked cells in some held-out rows. Both arrays are (rows, units, values)."""

    log_probabilities: np.ndarray
    truth: np.ndarray
    """One-hot; all zeros for a cell that was not masked, or whose value is not known."""


def calibrate(
    initialized: Callable[[Encoded], Any], blocks: Mapping[str, Family], data: Encoded, scaled: Collection[str]
) -> tuple[dict[str, Calibration], dict[str, float]]:
    """Cross-validate the corrections, through the same inference that predictions use.

    Each round predicts masked cells of the held-out rows and takes a damped step of Platt scaling. The best round is
    kept. A unit that is still worse than its class frequencies is then uncoupled, if its gain may change.

    Args:
        initialized: some training rows -> a new energy, whose `factors` term is initialised from them.
        blocks: the `binary_and_categorical_views` of that term.
        data: the training rows, with NaN for a missing value.
        scaled: the blocks whose gains may change. The others get only offsets.

    Returns:
        Block -> its corrections, and block -> the nats by which a held-out unit then beats its class frequencies.
        With too few independent rows to validate on, the corrections do nothing and the second dict is empty.
    """
    current = {name: _no_correction(family) for name, family in blocks.items()}
    if data.grouping.n_units < 10:
        return current, {}
    means = data.marginals().means
    frequencies = {name: _smoothed_frequencies(family, means[name], data.n_rows) for name, family in blocks.items()}
    n_units = sum(map(len, frequencies.values()))
    n_held_out = np.clip(_MAX_HELD_OUT_CELLS // n_units, _MIN_HELD_OUT_ROWS, _MAX_HELD_OUT_ROWS)
    splits = data.grouping.held_out(n_held_out)
    per_fold = -(-n_held_out // len(splits))
    folds = [
        _MaskedFold(initialized(data.take(~held)), data.take(held).sample(per_fold), frequencies) for held in splits
    ]
    fraction_held_out = sum(fold.n_rows for fold in folds) / data.n_rows

    best = current
    best_loss = np.inf
    best_margins: dict[str, np.ndarray] = {}
    step = _STEP_SIZE
    for i in range(_ROUNDS):
        by_fold = [fold.predict(data.n_rows, current, means) for fold in folds]
        predictions = {name: _concatenated([fold[name] for fold in by_fold]) for name in blocks}
        margins = {name: _margin_over_frequencies(predictions[name], frequencies[name]) for name in blocks}
        loss = -sum(margin.sum() for margin in margins.values())
        if loss < best_loss:
            best, best_loss, best_margins = current, loss, margins
        elif i > _ROUNDS_WITH_GAINS:  # Units that reinforce each other overshoot when all are corrected at once.
            step /= 2
        rescaled = scaled if i < _ROUNDS_WITH_GAINS else ()
        current = {
            name: _platt_step(now, predictions[name], frequencies[name], fraction_held_out, step, name in rescaled)
            for name, now in current.items()
        }

    for name, margin in best_margins.items():
        if name in scaled:
            uncoupled = margin < -_TOLERATED_LOSS
            gains, offsets = best[name]
            best[name] = Calibration(np.where(uncoupled, _MIN_GAIN, gains), offsets * ~uncoupled[:, None])
            margin[uncoupled] = 0
    return best, {name: float(margin.mean()) for name, margin in best_margins.items()}


class _MaskedFold:
    """An energy, and rows that it has not seen. The rows are repeated, each time with other discrete units masked."""

    def __init__(self, energy: Any, held: Encoded, frequencies: Mapping[str, np.ndarray]) -> None:
        self.energy = energy
        self.n_rows = held.n_rows
        self.blocks: dict[str, Family] = {name: energy.visible[name] for name in frequencies}
        masks = _masks(frequencies, all_discrete=len(energy.factors.views) == len(frequencies))
        self.rows = {name: np.concatenate([_as_evidence(energy, name, x)] * len(masks)) for name, x in held.items()}
        self.truth: dict[str, np.ndarray] = {}
        for name, family in self.blocks.items():
            masked = np.repeat([mask[name] for mask in masks], self.n_rows, axis=0)
            truth = np.nan_to_num(_probabilities(family, self.rows[name]))
            self.truth[name] = (truth == 1) * masked[..., None]  # An imputed target is below 1, and is not scored.
            self.rows[name][masked.reshape(-1, *family.unit_shape)] = np.nan

    def predict(
        self, n_rows: int, calibrations: Mapping[str, Calibration], fill: Mapping[str, np.ndarray]
    ) -> dict[str, _Predictions]:
        """Predict the masked cells with these corrections. Inference initialises missing values at `fill`."""
        energy = nnx.clone(self.energy)
        set_discrete_units(energy.factors, n_rows, calibrations)
        found = posterior_for(energy, dict(fill), sweeps=_SWEEPS).moments(self.rows, (*self.blocks,))
        return {
            name: _Predictions(np.log(_probabilities(family, found.means[name]).clip(1e-30)), self.truth[name])
            for name, family in self.blocks.items()
        }


def _masks(frequencies: Mapping[str, np.ndarray], *, all_discrete: bool) -> list[dict[str, np.ndarray]]:
    """The sets of discrete units to mask, each as block -> (units,): all of them, and each half of them.

    If the model has no other views, masking all would leave no evidence, so each half of the blocks is masked instead.
    Units alternate between the halves in the order of their entropy, so the order of the columns has no effect.
    """
    entropy = {name: special.entr(p).sum(axis=1) for name, p in frequencies.items()}
    edges = np.cumsum([len(x) for x in entropy.values()])
    by_unit = np.argsort(np.argsort(np.concatenate(list(entropy.values())))) % 2
    by_block = np.repeat(np.argsort(np.argsort([x.sum() for x in entropy.values()])) % 2, np.diff(edges, prepend=0))
    masks = [by_block == 0, by_block == 1] if all_discrete else [np.ones(edges[-1], bool)]
    masks += [by_unit == 0, by_unit == 1]
    distinct = np.unique([mask for mask in masks if mask.any()], axis=0)
    return [dict(zip(frequencies, np.split(mask, edges[:-1]), strict=True)) for mask in distinct]


def _as_evidence(energy: Any, name: str, x: np.ndarray) -> np.ndarray:
    """A held-out block as inference is to see it. A class label is left out, as it is in prediction.

    Scattered missing values of a Gaussian view take its mean, since each such row would need its own factorisation.
    """
    if name not in energy.factors.views:
        return np.full_like(x, np.nan)
    if not energy.visible[name].quadratic:
        return x
    view_is_missing = np.isnan(x).all(axis=tuple(range(1, x.ndim)), keepdims=True)
    mean = np.asarray(energy.factors.loadings[name].offset[...]).reshape(x.shape[1:])
    return np.where(np.isnan(x) & ~view_is_missing, mean, x)


def _platt_step(
    current: Calibration,
    predictions: _Predictions,
    frequencies: np.ndarray,
    fraction_held_out: float,
    step: float,
    with_gains: bool,
) -> Calibration:
    """One damped step of Platt scaling for every unit of a block.

    It fits `logits = slope * evidence + shift + log(frequencies)`, where the evidence is the log-ratio of the predicted
    probabilities to the frequencies. The held-out rows are only a fraction of all the rows, so their class counts are
    shrunk towards the frequencies in all of them.
    """
    n_units = len(frequencies)
    truth = predictions.truth
    evidence = predictions.log_probabilities - np.log(frequencies)
    is_scored = truth.sum(axis=-1, keepdims=True)
    shrinkage = (1 - fraction_held_out) / (2 - fraction_held_out)
    counts = truth.sum(axis=0)
    counts = counts + shrinkage * (is_scored.sum(axis=0) * frequencies - counts)
    evidence_for_truth = np.sum(truth * evidence, axis=(0, 2))

    def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat[:n_units], flat[n_units:].reshape(frequencies.shape)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, shifts = unpack(flat)
        logits = slopes[:, None] * evidence + shifts + np.log(frequencies)
        log_normalisers = special.logsumexp(logits, axis=-1, keepdims=True)
        expected = is_scored * np.exp(logits - log_normalisers)
        loss = np.sum(is_scored * log_normalisers) - slopes @ evidence_for_truth - np.sum(counts * shifts)
        # Weak priors keep the step short where the rows say little.
        excess = slopes - 1
        loss += excess @ excess + 0.01 * np.sum(shifts**2)
        by_slope = np.sum(expected * evidence, axis=(0, 2)) - evidence_for_truth + 2 * excess
        by_shift = expected.sum(axis=0) - counts + 0.02 * shifts
        return loss, np.r_[by_slope, by_shift.ravel()]

    bounds = [(0.2, 2) if with_gains else (1, 1)] * n_units + [(None, None)] * frequencies.size
    initial = np.r_[np.ones(n_units), np.zeros(frequencies.size)]
    slopes, shifts = unpack(
        optimize.minimize(loss_and_gradient, initial, jac=True, bounds=bounds, options={"maxiter": 50}).x
    )
    gains = np.clip(current.gains * slopes**step, _MIN_GAIN, _MAX_GAIN)
    return Calibration(gains, current.offsets * (gains / current.gains)[:, None] + step * shifts)


def _margin_over_frequencies(predictions: _Predictions, frequencies: np.ndarray) -> np.ndarray:
    """(units,): the mean log-probability of the true value, minus that under the unit's class frequencies."""
    total = np.sum(predictions.truth * (predictions.log_probabilities - np.log(frequencies)), axis=(0, 2))
    return total / np.maximum(predictions.truth.sum(axis=(0, 2)), 1)


def _concatenated(parts: list[_Predictions]) -> _Predictions:
    return _Predictions(*map(np.concatenate, zip(*parts, strict=True)))


def _no_correction(family: Family) -> Calibration:
    n_units = math.prod(family.unit_shape)
    return Calibration(np.ones(n_units), np.zeros((n_units, len(_support(family)))))


# Binary and categorical units in one form.


def _support(family: Family) -> np.ndarray:
    """(values, elements of one unit): the values that a unit can take."""
    return np.eye(family.classes) if isinstance(family, Categorical) else np.array(family.bounds, float)[:, None]


def _probabilities(family: Family, means: np.ndarray) -> np.ndarray:
    """(rows, units, values): the probability of each value, from means of shape (rows, *family.shape)."""
    flat = means.reshape(len(means), math.prod(family.unit_shape), -1).astype(float)
    if isinstance(family, Categorical):
        return flat
    upper = (flat - family.bounds[0]) / (family.bounds[1] - family.bounds[0])
    return np.concatenate([1 - upper, upper], axis=-1)


def _smoothed_frequencies(family: Family, mean: np.ndarray, n_rows: int) -> np.ndarray:
    """(units, values): each value's frequency. A pseudocount of half a row keeps an unseen value possible."""
    frequencies = _probabilities(family, mean[None])[0]
    return (n_rows * frequencies + 0.5 / frequencies.shape[1]) / (n_rows + 0.5)
