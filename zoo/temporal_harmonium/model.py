"""A harmonium over sequences, as an estimator: its rows are frames, and each is modelled given those before it.

A multi-view harmonium for time series, after the conditional RBM of Taylor, Hinton and Roweis (2007).
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from flax import nnx
from jax import Array

import mvh.zoo.temporal_harmonium.initializer as autoregression
from mvh._encoded import Data, Encoded
from mvh.energies.base import Energy, State
from mvh.errors import FitWarning
from mvh.estimators.arguments import join
from mvh.estimators.energy_model import SWEEPS
from mvh.estimators.train_config import check_settings
from mvh.families import Family
from mvh.families.base import positive_integer
from mvh.inference.plan import MAX_DENSE_UNITS, graph_of, mean_field_holds
from mvh.schema.limits import UnsuitableDataError
from mvh.schema.row_order import Dependence, read_dependence
from mvh.schema.schema import Schema, resolve
from mvh.schema.sequences import in_time_order, split_sequences, time_order
from mvh.training import multihost
from mvh.training.sharding import chosen_devices, spans_processes
from mvh.zoo._harmoniums import HarmoniumModel, Sizes
from mvh.zoo.factor_mixture.energy import is_counts
from mvh.zoo.multi_view_harmonium import MultiViewEnergy, MultiViewHarmonium
from mvh.zoo.temporal_harmonium.energy import NoisyHistoryEnergy, Windows, past_of
from mvh.zoo.temporal_harmonium.initializer import start_temporal
from mvh.zoo.temporal_harmonium.queries import SequenceCalls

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
        with multihost.context(spans_processes(chosen_devices(self.devices))):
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

    def _arranged(self, data: Data, dependence: Dependence) -> tuple[Encoded, list[str]]:
        rows, notes = super()._arranged(data, Dependence(serial=True))
        return Encoded(rows, dataclasses.replace(rows.grouping, labels=dependence.groups)), notes

    def _fit(self, data: Data) -> None:
        check_settings(self)
        starts, title = vars(self).get("_starts", np.zeros(1, int)), type(self).__name__
        if len(starts) == len(next(iter(data.values()))):
            raise UnsuitableDataError(f"Every sequence in {self.sequences!r} is one row long, so no frame has a past.")
        lags = autoregression.choose_lags(data, starts) if self.lags is None else positive_integer(self.lags, "lags")
        windows = Windows(self.schema_.blocks, lags)
        autoregression.start_windows(windows, autoregression.sampled_frames(data, starts, lags))
        tables = Encoded(autoregression.window_streams(windows, data, starts), Encoded(data).grouping)
        static = self._fit_static(windows, tables)
        autoregression.allow_for_rounding(windows, static.energy_.factors)

        sizes = {name: static.options_[name] for name in ("n_shared", "n_private", "n_prototypes")}
        self.options_, self.history_, self._corrections = sizes | {"lags": lags}, static.history_, {}
        self.energy_, self._input_variances = self._build(), {}
        self.energy_.windows, self.energy_.factors = windows, static.energy_.factors
        if not mean_field_holds(graph_of(NoisyHistoryEnergy(self.energy_)), tuple(self.energy_.blocks)):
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
    for theirs, count in multihost.gather((starts, n_rows), "the sequences"):
        found += [] if theirs is None or not count else [offset + theirs]
        offset += count
    return np.unique(np.concatenate(found))


class TemporalEnergy(MultiViewEnergy):
    """`U(c) + sum over views of [U(v - Au) + U(h) - v'Wc - v'Ph - u'Bc - u'Ch]`, given each view's earlier frames u.

    A is each column's own autoregression. This is the multi-view energy of a whole window of frames, with the earlier
    ones clamped, so it is normalisable whatever its parameters. The inputs are `<view>.past`, latest frame first.
    """

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        lags: int = 2,
        n_shared: int = 16,
        n_private: int | Mapping[str, int] = 4,
        n_prototypes: int = 0,
    ) -> None:
        self.windows = Windows(views, lags)
        super().__init__(
            self.windows.tables, rngs=rngs, n_shared=n_shared, n_private=n_private, n_prototypes=n_prototypes
        )
        self.visible, self.inputs = views, self.windows.past

    def energy(self, s: State) -> Array:
        return self.factors(self.windows(s))

    def initialize(self, data: State) -> None:
        start_temporal(self.windows, self.factors, data)


class TemporalHarmonium(SequenceModel):
    """Shared and private units conditioned on earlier frames. Rows are frames, in time order.

    A row's result depends on it and on the earlier rows of its sequence, and never on later ones.

    Args:
        n_shared: the number of shared units. By default it is chosen from the data.
        n_private: the number of private units for every view, or view -> number.
        lags: how many earlier frames each frame depends on. By default 2 to 8, chosen from the data.
        sequences: the name of a view with one column that says which sequence each row is in. It is not modelled.
            Without it, the rows are one sequence.

    The other arguments are those of `mvh.EnergyModel`.
    """

    Energy, Static = TemporalEnergy, MultiViewHarmonium

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int | Mapping[Any, int] | None = None,
        *,
        lags: int | None = None,
        sequences: Any = None,
        trainer: Any = None,
        epochs: float | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        optimizer: Any = None,
        sweeps: int = SWEEPS,
        devices: Any = None,
        checkpoint: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.n_shared, self.n_private = n_shared, n_private
        self._store(locals())

    def _sizes(self) -> Sizes:
        return Sizes("n_shared", self.n_shared, self.n_private, None)
