"""What a fitted model of sequences answers. Each hook continues a filter from where the last chunk left it.

How a model of sequences reads the caller's rows, and the one call that it adds.
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

from mvh._encoded import Data
from mvh.data.containers import Name
from mvh.data.views import is_one_view
from mvh.estimators import checks as diagnostics
from mvh.estimators.arguments import Input, join
from mvh.estimators.queries import EnergyQueries
from mvh.families.base import positive_integer
from mvh.inference.evidence import log_evidence
from mvh.inference.partition import log_partition
from mvh.inference.posterior import Moments, gaps_of
from mvh.schema import results
from mvh.schema.encoding import Encoding
from mvh.schema.sequences import Frames, Trail, in_time_order, split_sequences
from mvh.zoo.temporal_harmonium.energy import NoisyHistoryEnergy
from mvh.zoo.temporal_harmonium.filter import CHAINS, Filter, Job

TRAIL = ".trail"
"""The key of a chunk's `Trail`. Rows without one are a sequence of their own."""


class SequenceQueries(EnergyQueries):
    """The hooks of an estimator whose `energy_` has `windows` of earlier frames."""

    def _parts(self, source: Any, copies: int = 1, *, check_range: bool = True) -> Iterator[Data]:
        filters: dict[Any, Any] = {}
        stop = 0
        for data in super()._parts(source, copies, check_range=check_range):
            start, stop = stop, stop + len(next(iter(data.values())))
            first = np.zeros(stop - start, bool)
            first[source.starts[slice(*np.searchsorted(source.starts, [start, stop]))] - start] = True
            yield _with_trail(data, Trail(first, filters))

    def _filtered(self, data: Data, job: Job, **options: Any) -> dict[str, Any]:
        trail = _trail(data)
        if job not in trail.filters:
            sweeps = positive_integer(self.sweeps, "sweeps")
            trail.filters[job] = Filter(self.energy_, job, self.schema_.means, sweeps=sweeps, **options)
        if job not in trail.found:
            trail.found[job] = trail.filters[job].run(data, trail.first)
        return trail.found[job]

    def _moments_of(self, data: Data, names: tuple[str, ...], variance: bool = False) -> Moments:
        found = self._filtered(data, "means")
        diagnostics.check_convergence(found["change"][:, 0], self.sweeps)
        means, variances = {name: found["values"][name][:, 0] for name in names}, {}
        if variance:  # Chains that feed back their own draws carry the past's uncertainty into each frame.
            chains = self._filtered(data, "spread", chains=CHAINS)
            for name, mean in means.items():
                variances[name] = np.mean(chains["variances"][name] + (chains["means"][name] - mean[:, None]) ** 2, 1)
        return Moments(means, variances, found["change"][:, 0])

    def _draws(self, data: Data | None, n: int, seed: int) -> Data:
        drawn = self._filtered(self._nothing_observed() if data is None else data, "draws", chains=n, seed=seed)
        return {name: x.swapaxes(0, 1) for name, x in drawn["values"].items()}

    def _log_likelihood(self, data: Data) -> np.ndarray:
        found = self._filtered(data, "likelihood")
        if "likelihood" in found:
            return found["likelihood"][:, 0]
        energy, key = NoisyHistoryEnergy(self.energy_), jax.random.key(self.seed_)
        inputs = {name: x[:, 0] for name, x in found["inputs"].items()}
        observed = {name: ~gaps_of(family, data[name]) for name, family in energy.visible.items()}
        evidence = log_evidence(key, energy, {name: data[name] for name in observed} | inputs, observed)
        return evidence - log_partition(key, energy, inputs=inputs).value

    def _for_task(self, given: Data, task: object) -> Data:
        trail = _trail(given)
        given = _with_trail(given, Trail(trail.first, trail.filters.setdefault(task, {})))
        self._filtered(given, "means")  # It must see even a chunk that has nothing to score.
        return given

    def _forecasts(self, source: Any, steps: int, variance: bool) -> Iterator[dict[str, tuple[Any, Any]]]:
        """For each sequence, what `_infer` gives for the frames after its last."""
        blocks, ends, stop = tuple(self.schema_.blocks), np.append(source.starts[1:], source.n_rows), 0
        blank = {name: np.repeat(x, steps, axis=0) for name, x in self._nothing_observed().items()}
        for data in self._parts(source):
            trail = _trail(data)
            for rows in np.split(np.arange(len(trail.first)), np.flatnonzero(trail.first[1:]) + 1):
                piece = {name: data[name][rows] for name in blocks}
                self._infer(_with_trail(piece, Trail(trail.first[rows], trail.filters)), blocks, variance)
                stop += len(rows)
                if ends[np.searchsorted(ends, stop)] == stop:
                    yield self._infer(_with_trail(blank, Trail(np.zeros(steps, bool), trail.filters)), blocks, variance)


def _trail(data: Any) -> Trail:
    return data.get(TRAIL) or Trail(np.arange(len(next(iter(data.values())))) == 0, {})


def _with_trail(data: Data, trail: Any) -> Data:
    return data | {TRAIL: trail}


class SequenceCalls(SequenceQueries):
    """The view named by `sequences` is taken out of `X` before anything else sees it."""

    sequences: Name | None
    _sequential = True

    def forecast(self, X: Any, steps: int, *, return_std: bool = False) -> Any:
        """Name -> each view's expected values in the `steps` frames after those of `X`, `(steps, *shape)`.

        If `X` names its sequences, each is continued, and the shape is `(sequences, steps, *shape)`.
        """
        source, steps = self._read(X), positive_integer(steps, "steps")
        self._check_result_size(2.0 * len(source.starts) * steps * self.schema_.size)
        found = list(self._forecasts(source, steps, bool(return_std)))
        index = None if source.labelled or source.ids is None else pd.RangeIndex(1, steps + 1, name="step")
        batch = (len(found), steps) if source.labelled else (steps,)
        means, deviations = {}, {}
        for name, view in self.schema_.views.items():
            moments = [
                {block: self._finite(np.concatenate([one[block][i] for one in found])) for block in view.blocks}
                for i in range(1 + bool(return_std))
            ]
            means[name] = results.contain_values(
                view, results.to_values(view, view.decode(moments[0]).reshape(*batch, -1)), index
            )
            if return_std:
                deviations[name] = results.contain(view, view.decode_std(moments[1]).reshape(*batch, -1), index)
        return (means, deviations) if return_std else means

    def _read(self, X: Any, y: Any = None, ignore: Collection[Name | None] = ()) -> Any:
        if is_one_view(X):
            return _as_frames(super()._read(X, y, ignore), None)
        views, starts = split_sequences(in_time_order(join(X, y, self._schema.target)), self.sequences)
        return _as_frames(super()._read(views, None, ignore), starts)

    def _question(self, X: Any, view: Name | None) -> tuple[Encoding, Any]:
        if self.sequences is not None and str(view) == str(self.sequences):
            raise NotImplementedError(f"{view!r} names the sequences, and isn't predicted. MultiViewHarmonium can.")
        starts = None
        if not is_one_view(X):
            X, starts = split_sequences(in_time_order(join(X, None, None)), self.sequences)
        encoding, source = super()._question(X, view)
        return encoding, _as_frames(source, starts)

    def _input_views(self) -> tuple[Name, ...]:
        return () if self.sequences is None else (self.sequences,)

    def _check_inputs(self, given: Collection[Name]) -> None:
        """Rows whose sequences aren't named are one sequence."""


def _as_frames(source: Input, starts: np.ndarray | None) -> Frames:
    return Frames(*source, np.zeros(1, int) if starts is None else starts, starts is not None)
