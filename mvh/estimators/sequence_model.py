"""A harmonium over sequences, as an estimator: its rows are frames, and each is modelled given those before it."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np
from flax import nnx

from mvh._folds import Grouped, grouping_of
from mvh.energies.base import Energy
from mvh.energies.factors import is_counts
from mvh.energies.windows import Doubting, Windows, past_of
from mvh.errors import FitWarning
from mvh.estimators.arguments import join
from mvh.estimators.base import Data
from mvh.estimators.harmonium_model import HarmoniumModel
from mvh.estimators.limits import UnsuitableDataError
from mvh.estimators.recipes import check_settings
from mvh.estimators.row_order import Dependence, read_dependence
from mvh.estimators.schema import Schema, resolve
from mvh.estimators.sequence_calls import SequenceCalls
from mvh.estimators.sequences import in_time_order, split_sequences, time_order
from mvh.families.base import positive_integer
from mvh.inference.layout import MAX_DENSE_UNITS, mean_field_holds, outline
from mvh.training import peers
from mvh.training.devices import chosen_devices, spans_processes
from mvh.training.starts import autoregression

_PASSED_ON = ("trainer", "epochs", "batch_size", "learning_rate", "optimizer", "sweeps", "devices", "checkpoint")


class SequenceModel(SequenceCalls, HarmoniumModel):
    """The energy has `windows` and `factors`. The latter are those of a `Static` model, fitted to whole windows."""

    Static: type[Any]
    lags: int | None

    _families = ("gaussian", "bernoulli", "categorical", "poisson", "binomial")

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, time: Any = None) -> Self:
        """Learn from the views `X`, whose rows are in time order. `y` and `groups` are as for any model."""
        if np.ndim(time):
            raise ValueError(f"{type(self).__name__} takes its rows in time order. Sort them, and leave time out.")
        with peers.together(spans_processes(chosen_devices(self.devices))):
            joined = join(X, y, self.target)
            views = in_time_order(joined)
            if groups is not None and views is not joined:
                groups = read_dependence(joined, groups, None).groups[time_order(joined)]  # type: ignore[index]
            if self.sequences is not None:
                resolve(self.sequences, views, " as sequences: pass it in X")
            views, starts = split_sequences(views, self.sequences)
            self._starts = _pooled_starts(starts, *views.shape)
            try:
                return super().fit(views, groups=groups)
            finally:
                del self._starts

    def _arranged(self, data: Data, dependence: Dependence) -> tuple[Grouped, list[str]]:
        rows, notes = super()._arranged(data, Dependence(serial=True))
        return Grouped(rows, dataclasses.replace(rows.grouping, labels=dependence.groups)), notes

    def _fit(self, data: Data) -> None:
        check_settings(self)
        starts, title = vars(self).get("_starts", np.zeros(1, int)), type(self).__name__
        if len(starts) == len(next(iter(data.values()))):
            raise UnsuitableDataError(f"Every sequence in {self.sequences!r} is one row long, so no frame has a past.")
        lags = autoregression.choose_lags(data, starts) if self.lags is None else positive_integer(self.lags, "lags")
        windows = Windows(self.schema_.blocks, lags)
        autoregression.start_windows(windows, autoregression.sampled_frames(data, starts, lags))
        tables = Grouped(autoregression.window_streams(windows, data, starts), grouping_of(data))
        static = self._fit_static(windows, tables)
        autoregression.allow_for_rounding(windows, static.energy_.factors)

        sizes = {name: static.options_[name] for name in ("n_shared", "n_private", "n_prototypes")}
        self.options_, self.history_, self._corrections = sizes | {"lags": lags}, static.history_, {}
        self.energy_, self._input_variances = self._build(), {}
        self.energy_.windows, self.energy_.factors = windows, static.energy_.factors
        if not mean_field_holds(outline(Doubting(self.energy_)), tuple(self.energy_.blocks)):
            raise ValueError(f"{title} takes at most {MAX_DENSE_UNITS:,} hidden units. Lower n_shared or n_private.")

    def _fit_static(self, windows: Windows, tables: Data) -> Any:
        asked = self._private_sizes(self._sizes().n_private)
        private: dict[str, int] = {}
        for window in (window for window in windows.each if window.name in asked):
            n = asked[window.name]  # Counts can have no Gaussian units, but their past can.
            private |= {window.name: 0 if is_counts(window.family) else n, window.block: n}
        settings = {name: getattr(self, name) for name in _PASSED_ON}
        static = self.Static(
            self._sizes().n_shared, private, random_state=self.seed_, progress=self.progress, **settings
        )
        with warnings.catch_warnings():
            # Columns that follow their own past are predicted well, even if the hidden units add nothing.
            if any(np.mean(np.asarray(window.persistence[...]) ** 2) > 0.1 for window in windows.each):
                warnings.filterwarnings("ignore", ".*(no better|worse) than (the|its) mean", FitWarning)
            return static._fit_encoded(Schema.of_blocks(windows.tables, tables), tables)

    def _train(self, data: Data, checkpoint: Any) -> None:
        raise ValueError(f"{type(self).__name__} can't be a layer of a stack. Fit the stack to its transform.")

    def _build(self) -> Energy:
        return self.Energy(self.schema_.blocks, rngs=nnx.Rngs(self.seed_), **self.options_)  # type: ignore[call-arg]

    def _feature_sizes(self) -> dict[str, int]:
        of_the_past = {f"private_{past_of(name)}" for name in self.schema_.blocks}
        return {name: size for name, size in super()._feature_sizes().items() if name not in of_the_past}


def _pooled_starts(starts: np.ndarray | None, n_rows: int) -> np.ndarray:
    """Where sequences start among the rows of all the processes. A named sequence ends with its process's rows."""
    found, offset = [np.zeros(1, int)], 0
    for theirs, count in peers.gather((starts, n_rows), "the sequences"):
        found += [] if theirs is None or not count else [offset + theirs]
        offset += count
    return np.unique(np.concatenate(found))
