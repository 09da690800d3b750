"""An estimator's answers from a `Posterior`: predictions, draws and likelihoods, with their warnings.

`EnergyModel`, `Stack` and models of sequences differ in their posterior, and share what is here. All of it works on
encoded rows: block -> (rows, *shape), in scaled units, with NaN for a missing value.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.energies.base import Energy, inputs_of
from mvh.estimators import checks
from mvh.estimators.base import Estimator
from mvh.families import Bernoulli, Categorical
from mvh.inference.evidence import log_evidence
from mvh.inference.fixed_totals import multinomial_views
from mvh.inference.partition import log_likelihood_given_totals, log_partition
from mvh.inference.posterior import Moments, Posterior, choose_method, exact_log_likelihood
from mvh.inference.rows import Rows, missing_units
from mvh.schema.schema import Schema

_ROWS_TO_CHECK = 16
_DRAWS_TO_CHECK = 8
"""Where moments come from sampling, its mixing is checked on this many rows, with at least this many draws of each."""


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
    key: jax.Array, energy: Energy, data: Data, fill: Rows, log_z: Callable[[], float] | None = None
) -> np.ndarray:
    """The log-probability of each row's observed entries, (rows,): exact if it can be, and otherwise estimated.

    Args:
        key: a random key, for annealed importance sampling.
        energy: the model.
        data: the rows, with the energy's inputs.
        fill: as for `posterior_for`.
        log_z: a way to get log Z that remembers it. It is used only if log Z is the same for all rows.
    """
    if multinomial_views(energy):
        return log_likelihood_given_totals(key, energy, data, fill)
    if choose_method(energy) == "exact":
        return exact_log_likelihood(energy, data, fill)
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
