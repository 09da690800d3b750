"""A multi-view harmonium for time series, after the conditional RBM of Taylor, Hinton and Roweis (2007).

Its rows are frames, and each is modelled given the frames before it. It is fitted as a static `MultiViewHarmonium` of
whole windows of frames, and it answers by filtering.
"""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NoReturn, Self

import jax
import numpy as np
from flax import nnx
from jax import Array

from mvh import Family, FitWarning
from mvh.extend import (
    Encoded,
    Estimator,
    Schema,
    Sequences,
    State,
    UnsuitableDataError,
    choose_method,
    log_likelihood,
    positive_integer,
)
from mvh.zoo._harmoniums import HarmoniumModel, Sizes
from mvh.zoo.factor_mixture.energy import is_counts
from mvh.zoo.multi_view_harmonium import MultiViewEnergy, MultiViewHarmonium
from mvh.zoo.temporal_harmonium.energy import NoisyHistoryEnergy, Windows, past_of
from mvh.zoo.temporal_harmonium.filter import Filter, FrameChunk
from mvh.zoo.temporal_harmonium.initializer import (
    add_jitter,
    choose_lags,
    initialize_temporal,
    initialize_windows,
    sampled_frames,
    window_streams,
)

_PASSED_ON = ("trainer", "epochs", "batch_size", "learning_rate", "optimizer", "sweeps", "devices", "checkpoint")
"""The arguments that the static model takes over."""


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
        self.visible = views
        self.inputs = self.windows.past

    def energy(self, s: State) -> Array:
        return self.factors(self.windows(s))

    def initialize(self, data: State) -> None:
        initialize_temporal(self.windows, self.factors, data)


class TemporalHarmonium(HarmoniumModel):
    """Shared and private units conditioned on earlier frames. Rows are frames, in time order.

    A row's result depends on it and on the earlier rows of its sequence, and never on later ones.

    Args:
        n_shared: the number of shared units. By default it is chosen from the data.
        n_private: the number of private units for every view, or view -> number.
        lags: how many earlier frames each frame depends on. By default 2 to 8, chosen from the data.
        sequences: the name of a view with one column that says which sequence each row is in. It is not modelled.
            Without it, the rows are one sequence.

    The other arguments are those of `mvh.EnergyModel`.

    Examples:
        >>> phase = 0.2 * np.arange(200)[:, None] + np.array([0, 1])
        >>> noise = 0.05 * np.random.default_rng(0).normal(size=(2, 200, 2))
        >>> views = {"a": np.sin(phase) + noise[0], "b": np.cos(phase) + noise[1]}
        >>> model = TemporalHarmonium(2, 1, lags=2, random_state=0).fit(views)
        >>> model.forecast(views, 5)["b"].shape
        (5, 2)
    """

    Energy = TemporalEnergy
    Static = MultiViewHarmonium
    """The model that is fitted to whole windows of frames."""

    lags: int | None
    sequences: Any
    _families = ("gaussian", "bernoulli", "categorical", "poisson", "binomial")
    _sequential = True
    _takes_validation = False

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
        inference: str | None = None,
        sampler: Mapping[str, Any] | None = None,
        sweeps: int = 20,
        warm_start: bool = False,
        callback: Callable[..., Any] | None = None,
        devices: Any = None,
        checkpoint: Any = None,
        covariates: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.n_shared = n_shared
        self.n_private = n_private
        self._store(locals())

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, time: Any = None, validation: Any = None) -> Self:
        """Learn from the views `X`, whose rows are in time order. `y` and `groups` are as for any model."""
        if self.warm_start:
            raise ValueError(
                f"{type(self).__name__} can't take warm_start, since it estimates its windows anew from each series. To"
                " go on training on the same rows, set checkpoint and raise epochs."
            )
        if np.ndim(time):
            raise ValueError(f"{type(self).__name__} takes its rows in time order. Sort them, and leave time out.")
        reading = Sequences.for_training(X, y, groups, target=self.target, name=self.sequences, devices=self.devices)
        with reading as (views, groups, starts):
            self._starts = starts
            try:
                return super().fit(views, groups=groups, validation=validation)
            finally:
                del self._starts

    def forecast(self, X: Any, steps: int, *, return_std: bool = False) -> Any:
        """Each view's expected values in the frames that follow those of `X`.

        Args:
            X: the frames so far. If it names its sequences, each of them is continued.
            steps: how many frames to forecast.
            return_std: whether to give standard deviations too.

        Returns:
            View -> (steps, *shape), or (sequences, steps, *shape) if `X` names its sequences. With `return_std`, a
            pair of such dicts.
        """
        if self._schema.covariates:
            raise NotImplementedError(
                "A forecast needs the covariates of the frames to come. Add those frames to X, with their covariates"
                " and with NaN in the other views, and use impute."
            )
        source = self._read(X)
        steps = positive_integer(steps, "steps")
        self._check_result_size(2.0 * len(source.starts) * steps * self.schema_.size)
        with_variances = bool(return_std) or any(view.needs_variances for view in self.schema_.views.values())
        found = list(self._forecasts(source, steps, with_variances))
        means = [{block: self._finite(mean) for block, (mean, _) in one.items()} for one in found]
        variances = [{block: self._finite(v) for block, (_, v) in one.items()} for one in found if with_variances]
        expected = source.decode_forecast(self.schema_, means, other=variances)
        if not return_std:
            return expected
        return expected, source.decode_forecast(self.schema_, variances, variances=True, other=means)

    # Fitting.

    def _sizes(self) -> Sizes:
        return Sizes("n_shared", self.n_shared, self.n_private, None)

    def _arranged(self, data: dict[str, Any], dependence: Any) -> tuple[Encoded, list[str]]:
        """The rows stay in time order, and groups only decide which of them are held out together."""
        rows, notes = super()._arranged(data, type(dependence)(serial=True))
        return Encoded(rows, dataclasses.replace(rows.grouping, labels=dependence.groups)), notes

    def _fit(self, data: Encoded) -> None:
        self._check_settings()
        if self.sampler:
            raise ValueError(f"{type(self).__name__}'s filter takes no sampler. Give it to the trainer instead.")
        with self._conditioning(data) as frames:
            if frames.keys() != self.schema_.blocks.keys():
                raise UnsuitableDataError(
                    f"{type(self).__name__} takes covariates only if all its other views are Gaussian. Leave out the"
                    " rest, or fit them with families='gaussian'."
                )
            self._fit_frames(frames)

    def _self_conditioned(self) -> Collection[str]:
        return ()

    def _fit_frames(self, data: Encoded) -> None:
        starts = vars(self).get("_starts", np.zeros(1, int))
        if len(starts) == data.n_rows:
            raise UnsuitableDataError(f"Every sequence in {self.sequences!r} is one row long, so no frame has a past.")
        lags = choose_lags(data, starts) if self.lags is None else positive_integer(self.lags, "lags")
        windows = Windows(self.schema_.blocks, lags)
        initialize_windows(windows, sampled_frames(data, starts, lags))
        static = self._fit_static(windows, Encoded(window_streams(windows, data, starts), data.grouping))
        add_jitter(windows, static.energy_.factors)

        sizes = {name: static.options_[name] for name in ("n_shared", "n_private", "n_prototypes")}
        self.options_ = sizes | {"lags": lags}
        self.history_ = static.history_
        self._input_variances: dict[str, Any] = {}
        self.energy_ = self._build()
        if self._has_penalty(self.energy_) and not self._has_penalty(static.energy_):
            raise ValueError(
                f"{type(self).__name__} trains the energy of its Static model, so {self.Energy.__name__}.penalty would"
                " have no effect. Define the penalty on Static.Energy."
            )
        self.energy_.windows = windows
        self.energy_.factors = static.energy_.factors
        # Only Gibbs sampling is left when the Gaussian units are too many to factorise, and the filter can't use it.
        self.inference_ = self._filter_method()
        if self.inference_ == "gibbs":
            raise ValueError(
                f"{type(self).__name__} has too many hidden units to factorise. Lower n_shared or n_private."
            )

    def _fit_static(self, windows: Windows, tables: dict[str, Any]) -> Any:
        """The `Static` model, fitted to the blocks of `windows.tables`."""
        asked = self._private_sizes(self._sizes().n_private)
        private: dict[str, int] = {}
        for window in windows.each:
            if window.name in asked:
                n = asked[window.name]  # Counts can have no Gaussian units, but their past can.
                private |= {window.name: 0 if is_counts(window.family) else n, window.block: n}
        settings = {name: getattr(self, name) for name in _PASSED_ON}
        static = self.Static(
            self._sizes().n_shared, private, random_state=self.seed_, progress=self.progress, **settings
        )
        static.callback = self.callback
        with warnings.catch_warnings():
            # Columns that follow their own past are predicted well, even if the hidden units add nothing.
            if any(np.mean(np.asarray(window.persistence[...]) ** 2) > 0.1 for window in windows.each):
                warnings.filterwarnings("ignore", ".*(no better|worse) than (the|its) mean", FitWarning)
            return static._fit_encoded(Schema.of_blocks(windows.tables, tables), tables)

    def _train(self, data: Encoded, checkpoint: Any, *, is_layer: bool = False) -> NoReturn:
        raise ValueError(f"{type(self).__name__} can't be a layer of a stack. Fit the stack to its transform.")

    def _build(self) -> Any:
        views = [view for name, view in self.schema_.views.items() if name not in self.schema_.covariates]
        blocks = {name: family for view in views for name, family in view.blocks.items()}
        return self.Energy(blocks, rngs=nnx.Rngs(self.seed_), **self.options_)

    def _feature_sizes(self) -> dict[str, int]:
        of_the_past = {f"private_{past_of(name)}" for name in self.schema_.blocks}
        return {name: size for name, size in super()._feature_sizes().items() if name not in of_the_past}

    # Reading rows as sequences.

    def _read(self, X: Any, y: Any = None, ignore: Collection[Any] = ()) -> Any:
        X, y, starts = Sequences.split(X, y, self._schema.target, self.sequences)
        return Sequences.of(super()._read(X, y, ignore), starts)

    def _question(self, X: Any, view: Any) -> tuple[Any, Any]:
        if self.sequences is not None and str(view) == str(self.sequences):
            raise NotImplementedError(f"{view!r} names the sequences, and isn't predicted. MultiViewHarmonium can.")
        X, _, starts = Sequences.split(X, None, None, self.sequences)
        encoding, source = super()._question(X, view)
        return encoding, Sequences.of(source, starts)

    def _parts(self, source: Any, copies: int = 1, *, check_range: bool = True) -> Iterator[FrameChunk]:
        """The chunks of one pass through some `Sequences`. They share a carry, so each continues the one before."""
        carry: dict[Hashable, Any] = {}
        start = 0
        for data in super()._parts(source, copies, check_range=check_range):
            stop = start + Encoded(data).n_rows
            yield FrameChunk(data, source.is_first(start, stop), carry)
            start = stop

    def _input_views(self) -> tuple[Any, ...]:
        return self.schema_.covariates + (() if self.sequences is None else (self.sequences,))

    def _check_inputs(self, given: Collection[Any]) -> None:
        """Only covariates are required: rows whose sequences aren't named are one sequence."""
        Estimator._check_inputs(self, given)

    # Filtering.

    def _filter_method(self) -> str:
        """The method of the filter, which follows from the energy's structure. `inference` can only confirm it."""
        method = choose_method(NoisyHistoryEnergy(self.energy_), "first_release")
        if self.inference not in (None, method):
            raise ValueError(
                f"inference={self.inference!r} can't filter this {type(self).__name__}, whose method is {method!r}. Use"
                " inference=None."
            )
        return method

    def _energy_posterior(self) -> Filter:
        if self.inference is not None:
            self._filter_method()
        return Filter(self.energy_, self.schema_.means, sweeps=positive_integer(self.sweeps, "sweeps"))

    def _for_task(self, given: dict[str, Any], task: Hashable) -> dict[str, Any]:
        """Each task of `score` hides other values, so each has a carry of its own."""
        chunk = FrameChunk.of(given).branch(task)
        # The filter must pass even through a chunk with nothing to score.
        self._energy_posterior().results(self._adjusted(chunk), "means")
        return chunk

    def _adjusted(self, data: dict[str, Any]) -> dict[str, Any]:
        """A chunk is adjusted only once, since it remembers what the filter has found in it."""
        if not self.schema_.covariates:
            return data
        chunk = FrameChunk.of(data)
        if chunk.adjusted is None:
            chunk.adjusted = FrameChunk(super()._adjusted(chunk), chunk.first, chunk.carry)
        return chunk.adjusted

    def _energy_log_likelihood(self, data: dict[str, Any]) -> np.ndarray:
        posterior = self._energy_posterior()
        found = posterior.results(data, "likelihood")
        if "likelihood" in found:
            return found["likelihood"][:, 0]
        inputs = {name: x[:, 0] for name, x in found["inputs"].items()}
        return log_likelihood(jax.random.key(self.seed_), posterior.energy, {**data, **inputs}, posterior.fill)

    def _forecasts(self, source: Sequences, steps: int, variance: bool) -> Iterator[dict[str, tuple[Any, Any]]]:
        """For each sequence, what `_infer` gives for `steps` missing frames after its last."""
        blocks = tuple(self.schema_.blocks)
        blank = {name: np.full((steps, *f.shape), np.nan, np.float32) for name, f in self.schema_.blocks.items()}
        ends = {*source.starts[1:].tolist(), source.n_rows}
        done = 0
        for chunk in self._parts(source):
            for rows in np.split(np.arange(len(chunk.first)), np.flatnonzero(chunk.first[1:]) + 1):
                frames = {name: chunk[name][rows] for name in blocks}
                self._infer(FrameChunk(frames, chunk.first[rows], chunk.carry), blocks, variance)
                done += len(rows)
                if done in ends:
                    yield self._infer(FrameChunk(blank, np.zeros(steps, bool), chunk.carry), blocks, variance)
