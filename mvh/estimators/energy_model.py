"""Any energy as an estimator."""

import inspect
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.data.messages import suggest
from mvh.energies.base import Blocks, inputs_of
from mvh.energies.base import Energy as BaseEnergy
from mvh.energies.structure import structure
from mvh.estimators import checks, queries, scoring
from mvh.estimators.base import Estimator
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.fitting import NO_SPLIT, Fitting, has_cheap_likelihood, likelihood_per_entry, validation_split
from mvh.estimators.saving import check_model_size, named_arrays, set_arrays
from mvh.estimators.train_config import (
    TrainConfig,
    check_settings,
    default_config,
    with_settings,
    without_optimizers,
)
from mvh.families.base import positive_integer
from mvh.inference.partition import log_partition
from mvh.inference.plan import graph_of, mean_field_holds
from mvh.inference.posterior import Moments, Posterior, is_exact, posterior_for
from mvh.schema.schema import Schema
from mvh.training.contrastive import Contrastive
from mvh.training.initializers import Initialization, Initializer, Quality, initializer_of
from mvh.training.loop import check_normalisable

SWEEPS = 20
_CHECK_SWEEPS = 3


class ModelSpec(NamedTuple):
    """What a model chooses from the data before its energy is built."""

    options: dict[str, Any]
    """The energy's keyword arguments."""
    initializer: Initializer | None = None
    """By default, the energy's `initialize` method or the initialisers of its terms."""


class EnergyModel(Estimator):
    """A model made from your own `Energy` subclass, with inference and training derived from it.

    Args:
        energy: the class. It is called as `energy(views, rngs=rngs, **options)`, where `views` is name -> family.
            Each view goes into its `visible` or its `inputs`.
        options: its other arguments.
        trainer: such as `mvh.PCD(k=5)`. By default, multi-prediction where the energy allows it.
        epochs: passes over the data. By default, training stops when held-out rows no longer improve.
        batch_size: rows in each step.
        learning_rate: for the default optimiser, or one given by name.
        optimizer: "sgd", "momentum", "adam", "adamw", "rmsprop" or an Optax transformation. The default is Adam with
            weight decay, and with the parameters averaged over the last steps.
        sweeps: of mean field, where inference isn't exact. Sampling takes 25 times as many. It may be changed on a
            fitted model.
        devices: how many JAX devices to share batches and chains among, a list of them, or "all".
        checkpoint: a file to keep the fit's progress in. If it exists, the fit resumes from it.
        families: the family of each view, where it should not be inferred from its values.
        scale: whether to standardise Gaussian columns.
        target: the view that `predict` and `score` are about by default, and that training favours.
        random_state: the seed of the fit.
        progress: whether to show progress bars. By default, only for long work on a terminal.

    Example:
        >>> import mvh
        >>> views, _ = mvh.datasets.load_digit_halves()
        >>> model = mvh.EnergyModel(mvh.zoo.RBM.Energy, options={"n_hidden": 8}, epochs=0).fit(views)
        >>> model.transform(views).shape
        (1797, 8)
    """

    Energy: ClassVar[type[BaseEnergy]]
    _streams = True
    _takes_inputs: ClassVar[bool] = True
    """False if the energy never has inputs, so that a stack needn't build one to ask."""
    _corrections: Mapping[str, np.ndarray] = MappingProxyType({})
    """What a "fitted" initialiser adds to predicted variances. See `Initializer.estimate`."""
    trainer: Any
    epochs: float | None
    optimizer: Any
    sweeps: int
    devices: Any
    checkpoint: Any
    energy_: BaseEnergy
    history_: dict[str, np.ndarray]
    _log_z: float | None
    _input_variances: Data

    def __init__(
        self,
        energy: type[BaseEnergy],
        *,
        options: Mapping[str, Any] | None = None,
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
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())

    def score(self, X: Any, y: Any = None) -> float:
        value = super().score(X, y)
        if "validation_score" not in self.history_:  # Otherwise the fit has already judged it on held-out rows.
            checks.check_r_squared(value, "these")
        return value

    # What a model of the zoo declares, beside its `Energy`.

    def _specify(self, data: Encoded) -> ModelSpec:
        """The energy's options, and perhaps its initialiser, given the training rows and `self.schema_`."""
        cls = self._energy_class()
        options = vars(self).get("options") or {}
        if not isinstance(options, Mapping):
            raise ValueError(f"options must map the names of {cls.__name__}'s arguments to values; got {options!r}.")
        accepted = inspect.signature(cls.__init__).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            known = [name for name in list(accepted)[2:] if name != "rngs"]
            for name in options.keys() - known:
                raise ValueError(
                    f"{cls.__name__} has no option {name!r}.{suggest(name, known)} Its options are {known}."
                )
        return ModelSpec(dict(options))

    def _train_config(self, default: TrainConfig, energy: BaseEnergy) -> TrainConfig:
        """This model's training defaults, given the engine's. The user's arguments are applied afterwards."""
        return default

    def _feature_sizes(self) -> dict[str, int]:
        """The hidden blocks that `transform` returns, and their sizes."""
        return {name: family.size for name, family in self.energy_.hidden.items()}

    # Fitting.

    def _fit(self, data: Encoded) -> None:
        check_settings(self)
        self._train(data, Checkpoint(self.checkpoint, self, data))

    def _fit_layer(self, schema: Schema, data: Encoded, seed: int, checkpoint: Checkpoint, devices: Any) -> Quality:
        """Fit this model as a layer of a stack, which has done the encoding. Returns its initialiser's quality."""
        check_settings(self)
        self.schema_ = schema
        self.seed_ = seed
        self.notes_ = []
        self.devices = devices
        quality = self._train(Encoded({name: data[name] for name in schema.blocks}, data.grouping), checkpoint)
        self.devices = None
        return quality

    def _train(self, data: Encoded, checkpoint: Checkpoint) -> Quality:
        """Build the energy, initialise it, and take gradient steps unless the initialiser leaves none to take."""
        self._log_z = None
        self._corrections = {}
        with checks.progress_bar(2, "Fitting", self.progress) as shown:
            self.options_, initializer = self._specify(data)
            blank = self._build()
            self._record_inputs(blank, data)
            initializer = initializer or initializer_of(blank, data, self._target_blocks())
            initialization = Initialization(blank, data, initializer, self.seed_)
            shown.update()
            is_final = initializer.quality == "fitted" and not self._asks_for_steps() and initializer.suffices(data)
            if is_final:
                checkpoint.put("start", [], now=True)  # It records the seed, which a repeated fit then takes.
                self.energy_, self._corrections = initialization.estimate()
            shown.update()
        if is_final:
            self._report_estimate(initializer)
        else:
            if self.epochs == 0 and initializer.score is not None and self._target_blocks():
                checks.check_r_squared(initializer.score)  # No held-out rows will be scored later.
            self._take_steps(initialization, data, checkpoint)
        return initializer.quality

    def _take_steps(self, initialization: Initialization, data: Encoded, checkpoint: Checkpoint) -> None:
        blank = initialization.blank
        default = default_config(blank, len(self.schema_.groups), initialization.initializer.quality)
        config = with_settings(self._train_config(default, blank), self).resolved(blank, data.n_rows)
        initialization.sparse = config.trains_mean_field(blank)
        fitting = Fitting(self.schema_, data, config, self.seed_, checkpoint, self.progress, self.devices)
        split = validation_split(self.schema_, data, self.seed_) if config.epochs is None else NO_SPLIT
        validated = None
        if len(split.held):
            by_likelihood = isinstance(config.trainer, Contrastive) and self.schema_.target is None
            validate = likelihood_per_entry if by_likelihood and has_cheap_likelihood(blank, data) else self._validate
            stopped = fitting.stop_early(initialization.energy(split.held), split, validate)
            self.energy_ = fitting.refit(stopped, initialization.energy() if stopped.is_repeated else None)
            self.history_ = stopped.history
            validated = stopped.model, split.scored_rows(data)
        else:
            self.energy_, self.history_ = fitting.train(initialization.energy())
        check_normalisable(self.energy_, int(self.history_["step"].max(initial=0)), data)
        if self.epochs != 0:
            self._check_fit(data.sample(128), validated)

    def _asks_for_steps(self) -> bool:
        """Whether the user has set an argument that only gradient steps could honour."""
        return any(getattr(self, name) is not None for name in ("trainer", "epochs", "learning_rate", "optimizer"))

    def _energy_class(self) -> type[BaseEnergy]:
        cls = vars(self).get("energy") or getattr(self, "Energy", None)
        if not (isinstance(cls, type) and issubclass(cls, BaseEnergy)):
            raise ValueError(f"energy must be a subclass of mvh.Energy (the class, not an instance); got {cls!r}.")
        return cls

    def _build(self) -> BaseEnergy:
        """The energy as its constructor leaves it, for `schema_` and `options_`."""
        cls = self._energy_class()
        views = Blocks(self.schema_.blocks)

        def build() -> BaseEnergy:
            return cls(views, rngs=nnx.Rngs(self.seed_), **self.options_)  # type: ignore[call-arg]

        check_model_size(cls.__name__, build, (cls, views, repr(self.options_)))
        energy = build()
        checks.check_input_split(cls.__name__, self.schema_, inputs_of(energy), energy.visible)
        structure(energy)
        return energy

    def _target_blocks(self) -> tuple[str, ...]:
        """The target's blocks; none unless it has been observed and there are other views to predict it from."""
        schema = self.schema_
        if schema.target is None or len(schema.groups) < 2 or not schema.views[schema.target].modelled.any():
            return ()
        return schema.groups[schema.target]

    def _record_inputs(self, energy: BaseEnergy, data: Encoded) -> None:
        """Keep the variances of the energy's inputs, and warn if they have missing values."""
        self._input_variances = {}
        inputs = inputs_of(energy)
        if inputs:
            rows = Encoded({name: data[name] for name in inputs})
            self._input_variances = rows.marginals().variances
            checks.check_missing_inputs(self.schema_, checks.views_of_blocks(self.schema_, inputs), rows.sample())

    # Judging a fit.

    def _validate(self, energy: BaseEnergy, held_out: Data) -> float:
        """`score` of a candidate energy on encoded rows, with no warnings."""
        return scoring.r_squared(*self._affordable(energy, held_out, self.sweeps))

    def _affordable(
        self, energy: BaseEnergy, rows: Data, sweeps: int, few_rows: bool = False
    ) -> tuple[queries.Candidate, Data]:
        """An energy to be scored, and as many of the rows as it can quickly be scored on."""
        if not mean_field_holds(graph_of(energy), tuple(energy.blocks)):  # Long chains would cost more than training.
            sweeps = max(sweeps // 5, 1)
            rows = Encoded(rows).sample(128)
        posterior = posterior_for(energy, self.schema_.means, sweeps=sweeps, few_rows=few_rows)
        return queries.Candidate(self.schema_, posterior, inputs_of(energy)), rows

    def _check_fit(self, rows: Data, validated: tuple[BaseEnergy, Data] | None) -> None:
        """Warn of a useless model or view, from some training rows or from early stopping's energy and held-out rows.

        This must cost little beside a short fit: one small program serves all the checks.
        """
        energy = self.energy_
        # Exact inference has one program for all its uses, which prediction will need anyway.
        brief = not validated and not is_exact(energy) and mean_field_holds(graph_of(energy), tuple(energy.blocks))
        sweeps = min(self.sweeps, _CHECK_SWEEPS) if brief else self.sweeps
        # A model that fails on the rows it saw will fail on others.
        candidate, shown = self._affordable(*(validated or (energy, rows)), sweeps, brief)
        scoring.check_predictions(candidate, shown, "held-out" if validated else "its own training")
        hidden = tuple(self._feature_sizes())
        if hidden:
            posterior = posterior_for(energy, self.schema_.means, sweeps=sweeps, few_rows=brief)
            checks.check_collapse(posterior.moments(rows, hidden).means)

    def _report_estimate(self, initializer: Initializer) -> None:
        """Record a "fitted" initialiser's cross-validated score, and point out the views that it predicts badly."""
        score = np.nan if initializer.score is None else initializer.score
        self.history_ = {"step": np.zeros(1, int), "loss": np.full(1, np.nan), "validation_score": np.full(1, score)}
        checks.check_r_squared(score)
        if not score > checks.NEGLIGIBLE_R_SQUARED:
            return
        for view, blocks in self.schema_.groups.items():
            scores = [initializer.block_scores.get(block, np.inf) for block in blocks]
            if min(scores) < -checks.HARMFUL_EXCESS_LOSS:
                checks.warn_of_view(view)
            elif max(scores) <= checks.NEGLIGIBLE_R_SQUARED:
                self.notes_.append(
                    f"On held-out rows, view {view!r} is predicted no better than by its mean or its class shares, so"
                    " its predictions stay near those. Check that its rows are paired with the right samples."
                )

    # Answering.

    def _posterior(self) -> Posterior:
        """The posterior behind every prediction, feature and draw."""
        return posterior_for(self.energy_, self.schema_.means, sweeps=positive_integer(self.sweeps, "sweeps"))

    def _moments_of(self, data: Data, names: tuple[str, ...], variance: bool = False) -> Moments:
        queries.warn_of_missing_inputs(self.schema_, inputs_of(self.energy_), data)
        return queries.checked_moments(self._posterior(), data, names, variance, self.seed_)

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        input_variances = self._input_variances if inputs_of(self.energy_) else {}
        found = queries.predict(self._moments_of, self.schema_, input_variances, data, blocks, variance)
        for name in self._corrections.keys() & set(blocks if variance else ()):
            whole = np.isnan(data[name]).reshape(len(data[name]), -1).all(axis=1)
            found[name] = found[name][0], np.maximum(found[name][1] + self._corrections[name][whole.astype(int)], 0)
        return found

    def _feature_names(self) -> list[str]:
        return self.schema_.feature_names(self._feature_sizes())

    def _transform(self, data: Data) -> np.ndarray:
        names = tuple(self._feature_sizes())
        if not names:
            self._unsupported("give latent features without hidden units")
        means = self._moments_of(data, names).means
        return np.hstack([means[name].reshape(len(means[name]), -1) for name in names])

    def _sample(self, n: int, data: Data | None, seed: int) -> Data:
        return queries.sample(self._posterior(), self.schema_, inputs_of(self.energy_), data, n, seed)

    def _log_likelihood(self, data: Data) -> np.ndarray:
        key = jax.random.key(self.seed_)

        def log_z() -> float:
            if self._log_z is None:
                self._log_z = log_partition(key, self.energy_).value
            return self._log_z

        queries.warn_of_missing_inputs(self.schema_, inputs_of(self.energy_), data)
        return queries.log_likelihood(key, self.energy_, data, self.schema_.means, log_z)

    def _input_views(self) -> tuple[Name, ...]:
        return queries.input_views(self.schema_, inputs_of(self.energy_))

    def _check_inputs(self, given: Collection[Name]) -> None:
        queries.require_inputs(self, given)

    # Saving.

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        meta = {"options": self.options_, "history": self.history_, "variance_corrections": dict(self._corrections)}
        if inputs_of(self.energy_):
            meta["input_variances"] = self._input_variances
        return meta, named_arrays(self.energy_)

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.options_ = meta["options"]
        self.history_ = meta["history"]
        self._corrections = meta.get("variance_corrections", {})
        self._input_variances = meta.get("input_variances", {})
        self._log_z = None
        self.energy_ = self._build()
        set_arrays(self.energy_, arrays)

    def __getstate__(self) -> dict[str, Any]:
        return without_optimizers(super().__getstate__())
