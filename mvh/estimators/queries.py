"""What a fitted energy answers: posterior moments, features, draws and likelihoods."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.energies.base import Energy, inputs_of
from mvh.estimators import checks as diagnostics
from mvh.estimators import checks as input_views
from mvh.estimators.base import Estimator
from mvh.families import Bernoulli, Categorical
from mvh.families.base import positive_integer
from mvh.inference import posterior
from mvh.inference.evidence import log_evidence
from mvh.inference.fixed_totals import counted
from mvh.inference.partition import log_likelihood_given_totals, log_partition

SAMPLING_FACTOR = 25
"""Drawing a sample takes this many times `sweeps`."""


class EnergyQueries(Estimator):
    """The hooks of an estimator that has an `energy_` over its blocks."""

    sweeps: int
    energy_: Energy
    history_: dict[str, np.ndarray]
    _log_z: float | None
    _input_variances: Data
    _quiet = _few = False
    """Set on a throwaway copy: to give no warnings, and to take the cheapest way for a few rows."""

    def score(self, X: Any, y: Any = None) -> float:
        value = super().score(X, y)
        if "validation_score" not in self.history_:  # Otherwise the fit has had its say on held-out rows.
            diagnostics.check_skill(value, "these")
        return value

    def _moments_of(self, data: Data, names: tuple[str, ...], variance: bool = False) -> posterior.Moments:
        sweeps = positive_integer(self.sweeps, "sweeps")
        means = self.schema_.means
        found = posterior.moments(self.energy_, data, means, names, sweeps=sweeps, variance=variance, few=self._few)
        self._note_input_gaps(data)
        if not self._quiet:
            diagnostics.check_convergence(found.change, sweeps)
            if len(rows := posterior.sampled_rows(self.energy_, data, variance=variance)):
                self._draws(Encoded({name: x[rows] for name, x in data.items()}).sample(16), 8, self.seed_)
        return found

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        modelled = tuple(name for name in blocks if name in self.energy_.visible)
        binary = [name for name in modelled if isinstance(self.schema_.blocks[name], Bernoulli | Categorical)]
        means, variances, _ = self._moments_of(data, modelled, variance and len(binary) < len(modelled))
        variances |= {name: means[name] * (1 - means[name]) for name in binary}
        for name in (name for name in blocks if name not in modelled):  # Gaps in inputs have the training moments.
            means[name] = np.broadcast_to(self.schema_.means[name], data[name].shape)
            variances[name] = np.broadcast_to(self._input_variances[name], data[name].shape)
        return {name: (means[name], variances.get(name)) for name in blocks}

    def _feature_sizes(self) -> dict[str, int]:
        return {name: family.size for name, family in self.energy_.hidden.items()}

    def _feature_names(self) -> list[str]:
        return self.schema_.feature_names(self._feature_sizes())

    def _transform(self, data: Data) -> np.ndarray:
        if not (names := tuple(self._feature_sizes())):
            self._unsupported("give latent features without hidden units")
        means = self._moments_of(data, names).means
        return np.hstack([means[name].reshape(len(means[name]), -1) for name in names])

    def _sample(self, n: int, data: Data | None, seed: int) -> Data:
        if data is not None:
            self._note_input_gaps(data)
        final = self._draws(data, n, seed)
        return {name: x[:, 0] for name, x in final.items()} if data is None else final

    def _draws(self, data: Data | None, n: int, seed: int) -> Data:
        """(n, rows, *shape), each from a chain of its own. Warns if the chains don't mix."""
        given, sweeps = self._nothing_observed() if data is None else data, positive_integer(self.sweeps, "sweeps")
        energy, means, exact = self.energy_, self.schema_.means, posterior.is_tractable(self.energy_)
        chains = n if exact else max(n, -(-diagnostics.CHAINS_TO_CHECK // len(next(iter(given.values())))))
        rows = {name: np.concatenate([x] * chains) for name, x in given.items()}
        pair = posterior.draws(jax.random.key(seed), energy, rows, means, sweeps=SAMPLING_FACTOR * sweeps)
        halfway, final = ({name: x.reshape(chains, *given[name].shape) for name, x in part.items()} for part in pair)
        if not exact:
            modelled = {name: final[name] for name in energy.visible}
            diagnostics.check_mixing(halfway, modelled, sweeps, means if data is None else None)
        return {name: x[:n] for name, x in final.items()}

    def _log_likelihood(self, data: Data) -> np.ndarray:
        energy, means, key = self.energy_, self.schema_.means, jax.random.key(self.seed_)
        self._note_input_gaps(data)
        if counted(energy):
            return log_likelihood_given_totals(key, energy, data, means)
        if posterior.is_tractable(energy):
            return posterior.exact_log_likelihood(energy, data, means)
        inputs: Data = {k: np.where(np.isnan(data[k]), means[k], data[k]) for k in inputs_of(energy)}
        if self._log_z is None and not inputs:
            self._log_z = log_partition(key, energy).value
        log_z = log_partition(key, energy, inputs=inputs).value if inputs else self._log_z
        observed = {name: ~posterior.gaps_of(family, data[name]) for name, family in energy.visible.items()}
        return log_evidence(key, energy, data | inputs, observed) - log_z

    def _nothing_observed(self) -> Data:
        return {name: np.full((1, *f.shape), np.nan, np.float32) for name, f in self.schema_.blocks.items()}

    def _input_views(self) -> tuple[Name, ...]:
        return input_views.named(self.schema_, inputs_of(self.energy_))

    def _check_inputs(self, given: Collection[Name]) -> None:
        input_views.require(type(self).__name__, self._input_views(), given)

    def _note_input_gaps(self, data: Data) -> None:
        if not self._quiet:
            input_views.check_gaps(self.schema_, input_views.named(self.schema_, inputs_of(self.energy_)), data)
