"""An estimator's answers from a `Posterior`: predictions, draws and likelihoods, with their warnings.

`EnergyModel`, `Stack` and models of sequences differ in their posterior, and share what is here. All of it works on
encoded rows: block -> (rows, *shape), in scaled units, with NaN for a missing value.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.energies.base import Energy, inputs_of
from mvh.energies.marginals import MOST_STATES
from mvh.energies.sampled import sampler_of
from mvh.energies.structure import structure
from mvh.energies.tracing import AsWritten, trace
from mvh.estimators import checks, scoring
from mvh.estimators.base import Estimator
from mvh.families import Bernoulli, Categorical
from mvh.inference.enumeration import CHEAP_WORK
from mvh.inference.evidence import log_evidence
from mvh.inference.fixed_totals import multinomial_views
from mvh.inference.partition import log_likelihood_given_totals, log_partition
from mvh.inference.posterior import FIRST_RELEASE, EnergyPosterior, Moments, Posterior, check_inference, choose_method
from mvh.inference.rows import Rows, missing_units
from mvh.inference.summation import cheapest_plan
from mvh.schema.schema import Schema
from mvh.training import multihost

_ROWS_TO_CHECK = 16
_DRAWS_TO_CHECK = 8
"""Where moments come from sampling, its mixing is checked on this many rows, with at least this many draws of each."""

_SWEEPS_FOR_LIKELIHOOD = 20

_WORK_TO_SCORE_ONCE = 2**20
_ROWS_IF_SLOW = 128
"""The limit on enumeration in a fit's last check, and the rows that a fit scores where inference is slow."""

_TOLERATED_GAP = 0.1
"""Mean field agrees with a sampler if it is within this many of the data's standard deviations."""
_LEAST_GAIN = 0.005
"""The gain in R squared below which sampling is not worth its cost."""
_ROWS_TO_COMPARE = 64
_VIEWS_TO_COMPARE = 4
_WORK_TO_COMPARE = 10**6
"""The comparison's `sweeps` times the work of one sweep, which is counted in parameters. It takes a second or two."""
_WORK_PER_UNIT = 200
_GENERIC_SLOWDOWN = 20


def fitted_posterior(
    energy: Energy, fill: Rows, sweeps: int, inference: str | None, fitted: str | None
) -> EnergyPosterior:
    """The posterior of a fitted model.

    Args:
        energy: the model.
        fill: as for `posterior_for`.
        sweeps: as for `posterior_for`.
        inference: the method that the user insists on, if any.
        fitted: the model's `inference_`. Without `inference`, it serves the rows that have no exact method.
    """
    if inference is None and fitted == FIRST_RELEASE and not sampler_of(energy):
        return EnergyPosterior(AsWritten(energy) if trace(energy).linearised else energy, fill, sweeps, FIRST_RELEASE)
    return EnergyPosterior(energy, fill, sweeps, inference, approximation=fitted)


def affordable(
    posterior: EnergyPosterior, schema: Schema, rows: Data, *, once: bool = False
) -> "tuple[Candidate, Data]":
    """A cheaper form of a posterior to score during a fit, and as many of the rows as it can quickly be scored on.

    Args:
        posterior: that of the energy to judge. It insists on no method, so that every view can be predicted.
        schema: the model's schema.
        rows: the rows to score.
        once: whether it is scored only once, and so may enumerate more states than early stopping can.
    """
    inputs = inputs_of(posterior.energy)
    blank = {name: np.full((1, *family.shape), np.nan) for name, family in posterior.energy.visible.items()}
    cheap = dataclasses.replace(posterior, max_work=min(posterior.max_work, CHEAP_WORK))
    chosen = dataclasses.replace(posterior, max_work=min(posterior.max_work, _WORK_TO_SCORE_ONCE)) if once else cheap
    (method,) = chosen.methods(blank)
    if method == "gibbs":  # Long chains would cost more than training.
        chosen = dataclasses.replace(chosen, sweeps=max(chosen.sweeps // 5, 1))
    if method == "gibbs" or method != cheap.methods(blank)[0]:
        rows = Encoded(rows).sample(_ROWS_IF_SLOW)
    return Candidate(schema, chosen, inputs), rows


def require_inference(energy: Energy, schema: Schema, inference: str | None) -> None:
    """Refuse, before training, an `inference` that can predict no view from the others, or not the target."""
    check_inference(inference)
    views = _predicted_views(energy, schema)
    refusals = []
    for view in [schema.target] if schema.target in views else views:
        try:
            choose_method(energy, inference, energy.visible.keys() - set(schema.groups[view]))
        except ValueError as error:
            refusals.append(error)
        else:
            return
    if refusals:
        raise refusals[0]


def choose_inference(energy: Energy, schema: Schema, data: Data, sweeps: int) -> tuple[str, str | None]:
    """Choose a trained energy's `inference_`, by checking mean field against Gibbs sampling where it would be used.

    Some views of a few rows are predicted from the others, by mean field and by two independent chains. Sampling is
    chosen if it differs by more than its Monte Carlo error and a tenth of a standard deviation, and predicts better.

    Args:
        energy: the trained model.
        schema: its schema.
        data: the training rows.
        sweeps: of mean field.

    Returns:
        The method, and a note for the user if the two disagree.

    Warns:
        FitWarning: if mean field is chosen although it is far from the model's own conditional means.
    """
    method = choose_method(energy)
    if method == "exact":
        return method, None
    found = _compare_with_sampler(EnergyPosterior(energy, schema.means, sweeps), schema, Encoded(data))
    found = multihost.first(found, "a check of mean field")
    if found is None:
        return method, None
    if found.gap <= _TOLERATED_GAP:
        return "mean_field", None
    method = "gibbs" if found.sampling_is_better else "mean_field"
    return method, checks.report_disagreement(found.view, found.gap, method)


class _Comparison(NamedTuple):
    """How mean field compares with Gibbs sampling."""

    view: Name
    """The view on which they differ most."""
    gap: float
    """Their root-mean-square difference there, in standard deviations; 0 if Monte Carlo error could explain it."""
    sampling_is_better: bool


def _compare_with_sampler(posterior: EnergyPosterior, schema: Schema, data: Encoded) -> _Comparison | None:
    """See `choose_inference`. None if no view is predicted by mean field."""
    energy = posterior.energy
    generic = any(form.kind == "generic" for form in structure(energy).forms)
    sample = data.sample(1000)
    tasks = _mean_field_tasks(posterior, schema, sample, 2 if generic else _VIEWS_TO_COMPARE)
    if not tasks:
        return None
    given = {name: np.concatenate([shown[name] for _, _, shown in tasks]) for name in sample}

    work = sum(np.size(x) for x in jax.tree.leaves(energy))
    work += _WORK_PER_UNIT * sum(family.size for family in energy.blocks.values())
    sweeps = int(np.clip(_WORK_TO_COMPARE / (work * (_GENERIC_SLOWDOWN if generic else 1)), 1, posterior.sweeps))
    samplers = [dataclasses.replace(posterior, sweeps=sweeps, inference="gibbs", seed=seed) for seed in (1, 2)]
    answers = [method.moments(given, tuple(energy.visible)).means for method in (posterior, *samplers)]

    variances = sample.marginals().variances
    gaps: dict[Name, float] = {}
    gains = []
    start = 0
    for view, truth, shown in tasks:
        rows = slice(start, start + truth.n_rows)
        start = rows.stop
        scale = 0.0
        columns = []
        for name in schema.groups[view]:
            scored = np.isnan(shown[name]) & ~np.isnan(truth[name])
            values = [np.where(scored, x, 0.0) for x in (truth[name], *(answer[name][rows] for answer in answers))]
            flat = np.reshape(values, (4, truth.n_rows, -1)).astype(float)
            if schema.blocks[name].has_fixed_total:  # A multinomial predicts proportions, and not the total.
                flat[0] *= flat[2].sum(axis=1, keepdims=True) / flat[0].sum(axis=1, keepdims=True).clip(1e-30)
            columns.append(flat)
            scale += np.sum(scored * variances[name]) / truth.n_rows
        y, mean_field, a, b = np.concatenate(columns, axis=2) / np.sqrt(scale)
        # The two chains' errors are independent, so these products are free of Monte Carlo variance on average.
        squared_gap = np.sum((mean_field - a) * (mean_field - b), axis=1).mean()
        noise = np.sum((a - b) ** 2, axis=1).mean() / 2
        gaps[view] = max(gaps.get(view, 0.0), np.sqrt(squared_gap) if squared_gap > noise else 0.0)
        gain = np.sum((mean_field - y) ** 2 - (a - y) * (b - y), axis=1)
        gains.append(gain - noise * sweeps / posterior.sweeps)  # The model's own chains will have this much noise.
        if np.isfinite(noise) and not np.isfinite(mean_field).all():
            return _Comparison(view, np.inf, True)
    gain = np.concatenate(gains)
    worst = max(gaps, key=lambda view: gaps[view])
    is_better = gain.mean() > max(gain.std() / np.sqrt(len(gain)), _LEAST_GAIN)
    return _Comparison(worst, float(gaps[worst]), bool(is_better))


def _mean_field_tasks(
    posterior: EnergyPosterior, schema: Schema, sample: Encoded, most: int
) -> list[tuple[Name, Encoded, Data]]:
    """Some predictions that rest on mean field: each a view, a few rows that have it, and what is shown of those."""
    tasks = []
    for view in _predicted_views(posterior.energy, schema):
        for shown in scoring.tasks(schema, sample, view):
            scored = [np.isnan(shown[name]) & ~np.isnan(sample[name]) for name in schema.groups[view]]
            has_answer = np.any([mask.reshape(len(mask), -1).any(axis=1) for mask in scored], axis=0)
            rows = np.flatnonzero(has_answer & (posterior.methods(shown) == "mean_field"))
            if len(rows):
                tasks.append((view, rows, shown))
    tasks = [task for task in tasks if task[0] == schema.target] or tasks
    tasks = tasks[:: max(-(-len(tasks) // most), 1)]
    chosen = []
    for view, rows, shown in tasks:
        few = rows[np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_TO_COMPARE // len(tasks))).astype(int)]
        chosen.append((view, sample.take(few), {name: x[few] for name, x in shown.items()}))
    return chosen


def _predicted_views(energy: Energy, schema: Schema) -> list[Name]:
    return [view for view, blocks in schema.groups.items() if blocks[0] in energy.visible]


def predict(
    moments: Callable[[Data, tuple[str, ...], bool], Moments],
    schema: Schema,
    input_variances: Mapping[str, np.ndarray],
    data: Data,
    blocks: tuple[str, ...],
    variance: bool,
) -> dict[str, tuple[Any, Any]]:
    """What `Estimator._infer` returns: block -> its mean and its variance or None, each (rows, *shape).

    Args:
        moments: `(data, names, variance) -> Moments`, for the views that the model has a distribution for.
        schema: the model's schema.
        input_variances: input block -> its training variances. An input is never inferred, so its missing values
            have the training moments.
        data: the rows.
        blocks: the blocks to predict.
        variance: whether variances are needed.
    """
    modelled = tuple(name for name in blocks if name not in input_variances)
    # The variance of a unit that is 0 or 1 follows from its mean, and needs no sampling.
    binary = [name for name in modelled if isinstance(schema.blocks[name], Bernoulli | Categorical)]
    means, variances, _ = moments(data, modelled, variance and len(binary) < len(modelled))
    variances |= {name: means[name] * (1 - means[name]) for name in binary}
    for name in input_variances.keys() & blocks:
        means[name] = np.broadcast_to(schema.means[name], data[name].shape)
        variances[name] = np.broadcast_to(input_variances[name], data[name].shape)
    return {name: (means[name], variances.get(name)) for name in blocks}


def checked_moments(posterior: Posterior, data: Data, names: tuple[str, ...], variance: bool, seed: int) -> Moments:
    """`posterior.moments`, with a warning if mean field has not converged, or if the chains behind them don't mix."""
    found = posterior.moments(data, names, variance=variance)
    checks.check_convergence(found.change, posterior.sweeps)
    rows = posterior.sampled_rows(data, variance=variance)
    if len(rows):
        some = Encoded({name: x[rows] for name, x in data.items()}).sample(_ROWS_TO_CHECK)
        _checked_draws(posterior, some, _DRAWS_TO_CHECK, seed)
    return found


def sample(posterior: Posterior, schema: Schema, inputs: Collection[str], data: Data | None, n: int, seed: int) -> Data:
    """What `Estimator._sample` returns: block -> (n, *shape), or (n, rows, *shape) given some rows.

    It warns if the chains don't mix, or if one of the blocks in `inputs` has missing values.
    """
    if data is not None:
        warn_of_missing_inputs(schema, inputs, data)
        return _checked_draws(posterior, data, n, seed)
    blank = {name: np.full((1, *family.shape), np.nan, np.float32) for name, family in schema.blocks.items()}
    return {name: x[:, 0] for name, x in _checked_draws(posterior, blank, n, seed, schema.means).items()}


def _checked_draws(posterior: Posterior, data: Data, n: int, seed: int, means: Rows | None = None) -> Data:
    """Block -> (n, rows, *shape). If the draws are unconditional, they should come near the training `means`."""
    final, halfway = posterior.sample(seed, data, n, min_chains=checks.CHAINS_TO_CHECK)
    if halfway is not None:
        checks.check_mixing(halfway, {name: final[name] for name in halfway}, posterior.sweeps, means)
    return {name: x[:n] for name, x in final.items()}


def log_likelihood(
    key: jax.Array,
    energy: Energy,
    data: Data,
    fill: Rows,
    log_z: Callable[[], float] | None = None,
    *,
    inference: str | None = None,
) -> np.ndarray:
    """The log-probability of each row's observed entries, (rows,): exact if it can be, and otherwise estimated.

    Args:
        key: a random key, for annealed importance sampling.
        energy: the model.
        data: the rows, with the energy's inputs.
        fill: as for `posterior_for`.
        log_z: a way to get log Z that remembers it. It is used only if log Z is the same for all rows.
        inference: "exact" refuses an energy whose log Z has no exact sum. The approximate methods give no likelihood,
            and so they change nothing.

    Raises:
        ValueError: if `inference` is "exact", and can't be.
    """
    posterior = EnergyPosterior(energy, fill, 1, inference if inference in ("exact", FIRST_RELEASE) else None)
    if not multinomial_views(energy) and posterior.has_log_prob(data):
        return posterior.log_prob(data)
    if inference == "exact" and not cheapest_plan(energy.blocks, structure(energy), tuple(energy.blocks), MOST_STATES):
        raise ValueError(
            f"inference='exact' can't give a likelihood: log Z has no closed form, even over {MOST_STATES:,} enumerated"
            " states. Use inference=None to estimate it."
        )
    if factors := posterior.of_factors():
        return factors._replace(sweeps=_SWEEPS_FOR_LIKELIHOOD).log_likelihood(data)
    if multinomial_views(energy):
        return log_likelihood_given_totals(key, energy, data, fill)
    inputs: Data = {name: data[name] for name in inputs_of(energy)}
    inputs |= {name: np.where(np.isnan(x), fill[name], x) for name, x in inputs.items() if name in fill}
    if inputs:
        normaliser = log_partition(key, energy, inputs=inputs).value
    else:
        normaliser = log_z() if log_z else log_partition(key, energy).value
    observed = {name: ~missing_units(family, data[name]) for name, family in energy.visible.items()}
    return log_evidence(key, energy, data | inputs, observed) - normaliser


def input_views(schema: Schema, inputs: Collection[str]) -> tuple[Name, ...]:
    """The views that these input blocks make up."""
    return checks.views_of_blocks(schema, inputs)


def require_inputs(model: Estimator, given: Collection[Name]) -> None:
    """Refuse a call that is given only these views, if it lacks one that the model is conditional on."""
    checks.require_inputs(type(model).__name__, model._input_views(), given)


def warn_of_missing_inputs(schema: Schema, inputs: Collection[str], data: Data) -> None:
    """Warn if one of these input blocks has missing values, which take the training mean."""
    checks.check_missing_inputs(schema, input_views(schema, inputs), data)


class Candidate(Estimator):
    """A posterior in the shape that the functions of `scoring` take, to judge a model during its fit. It never warns.

    Args:
        schema: the schema of the model that is being fitted.
        posterior: that of the energy to judge.
        inputs: the energy's input blocks.
    """

    def __init__(self, schema: Schema, posterior: Posterior, inputs: Collection[str]) -> None:
        self.schema_ = schema
        self.posterior = posterior
        self.inputs = inputs

    def _input_views(self) -> tuple[Name, ...]:
        return input_views(self.schema_, self.inputs)

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        means, variances, _ = self.posterior.moments(data, blocks, variance=variance)
        return {name: (means[name], variances.get(name)) for name in blocks}
