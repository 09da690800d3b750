"""Any energy as an estimator."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.data.messages import suggest
from mvh.data.views import Views
from mvh.energies.base import Blocks, has_penalty, inputs_of
from mvh.energies.base import Energy as BaseEnergy
from mvh.energies.sampled import with_sampler
from mvh.energies.shifted import DESIGN
from mvh.energies.structure import structure
from mvh.energies.tracing import AsWritten, trace
from mvh.estimators import checks, covariates, queries, scoring, trained
from mvh.estimators.base import Estimator
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.covariates import Adjustment, design_of
from mvh.estimators.devices import on_devices, on_first_device
from mvh.estimators.field_shifts import FieldShifts, conditional_on_design
from mvh.estimators.fitting import NO_SPLIT, Fitting, has_cheap_likelihood, likelihood_per_entry, validation_split
from mvh.estimators.saving import check_model_size, is_built_with, named_arrays, set_arrays
from mvh.estimators.settings import NotSaved, differ, digest_of, energy_digest
from mvh.estimators.train_config import (
    TrainConfig,
    check_settings,
    default_config,
    with_settings,
    without_optimizers,
)
from mvh.families.base import Family, positive_integer
from mvh.inference.partition import log_partition
from mvh.inference.plan import graph_of, mean_field_holds
from mvh.inference.posterior import (
    FIRST_RELEASE,
    EnergyPosterior,
    Moments,
    Posterior,
    check_inference,
    choose_method,
    is_exact,
)
from mvh.schema.covariates import covariate_names, without_covariates
from mvh.schema.schema import Schema, learn_schema, resolve
from mvh.training.contrastive import PCD, Contrastive, with_default_sampler
from mvh.training.divergence import check_normalisable, check_start
from mvh.training.exact_likelihood import ExactLikelihood
from mvh.training.initializers import (
    Initialization,
    Initializer,
    OwnMethod,
    Quality,
    TermInitializer,
    has_own_method,
    initialize_terms,
    initializer_of,
)

SWEEPS = 20
_CHECK_SWEEPS = 3

_OF_STEPS = ("trainer", "epochs", "learning_rate", "optimizer")
"""The arguments that only gradient steps can honour."""
_OF_THE_RUN = ("batch_size", "warm_start", "callback", "devices", "checkpoint", "random_state", "progress")
_OF_TRAINING = (*_OF_STEPS, *_OF_THE_RUN, "inference", "sampler", "sweeps")
"""The arguments that have no part in what the energy is, so that they may change freely before a warm start."""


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
            Each view goes into its `visible` or its `inputs`. Or a trained instance, which is copied and not
            initialised. It is trained further only if `epochs`, `trainer`, `learning_rate` or `optimizer` is set.
        options: its other arguments. With an instance they are optional, and let `mvh.load` rebuild it from its class.
        trainer: such as `mvh.PCD(k=5)`. By default, multi-prediction where the energy allows it.
        epochs: passes over the data. By default, training stops when held-out rows no longer improve.
        batch_size: rows in each step.
        learning_rate: for the default optimiser, or one given by name.
        optimizer: "sgd", "momentum", "adam", "adamw", "rmsprop" or an Optax transformation. The default is Adam with
            weight decay, and with the parameters averaged over the last steps.
        inference: "exact", "mean_field" or "gibbs" to insist on that method. By default it is chosen from the energy.
        sampler: block name -> a kernel with `init` and `step`, in place of the derived one. It serves predictions,
            draws, and the chains of a trainer that has no `sampler` of its own.
        sweeps: of mean field, where inference isn't exact. Sampling takes 25 times as many. It may be changed on a
            fitted model.
        warm_start: whether `fit` goes on from the fitted parameters, and keeps the views' encoding.
        callback: called as `callback(step, energy, metrics)` between compiled chunks of steps. It stops the fit by
            returning True.
        devices: how many JAX devices to share batches and chains among, a list of them, or "all".
        checkpoint: a file to keep the fit's progress in. If it exists, the fit resumes from it.
        covariates: the names of views, such as a batch or an age, that are conditioned on. They are neither modelled
            nor predicted, every call needs them, and the features are free of their effect.
        families: the family of each view, where it should not be inferred from its values.
        scale: whether to standardise Gaussian columns.
        target: the view that `predict` and `score` are about by default, and that training favours.
        random_state: the seed of the fit.
        progress: whether to show progress bars. By default, only for long work on a terminal.

    Examples:
        >>> import mvh
        >>> views, _ = mvh.datasets.load_digit_halves()
        >>> model = mvh.EnergyModel(mvh.zoo.RBM.Energy, options={"n_hidden": 8}, epochs=0).fit(views)
        >>> model.transform(views).shape
        (1797, 8)
    """

    Energy: ClassVar[type[BaseEnergy]]
    _streams = True
    _takes_levels = True
    _takes_validation = True
    _shared_by_clones = ("callback", "energy")  # The first may keep records, and the second is known by its identity.
    _takes_inputs: ClassVar[bool] = True
    """False if the energy never has inputs, so that a stack needn't build one to ask."""
    _corrections: Mapping[str, np.ndarray] = MappingProxyType({})
    """What a "fitted" initialiser adds to predicted variances. See `Initializer.estimate`."""
    _quality: Quality | None = None
    """That of the initialiser from which the parameters stem, if it is known."""
    _fitted_with: Mapping[str, Any] = MappingProxyType({})
    """The values that `_defining_arguments` had in the fit."""
    _adjustment: Adjustment | None = None
    """What the fit learned of the covariates, outside the energy."""
    _own_blocks: tuple[str, ...] = ()
    """What `_self_conditioned` gave in the fit, if there are covariates."""
    # A subclass's constructor needn't take these four, so the class has their defaults.
    inference: str | None = None
    sampler: Mapping[str, Any] | None = None
    warm_start: bool = False
    callback: Callable[..., Any] | None = None
    trainer: Any
    epochs: float | None
    optimizer: Any
    sweeps: int
    devices: Any
    checkpoint: Any
    energy_: BaseEnergy
    inference_: str
    """The method for the rows that have no exact one, unless `inference` is set."""
    history_: dict[str, np.ndarray]
    _log_z: float | None
    _input_variances: Data

    def __init__(
        self,
        energy: type[BaseEnergy] | BaseEnergy,
        *,
        options: Mapping[str, Any] | None = None,
        trainer: Any = None,
        epochs: float | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        optimizer: Any = None,
        inference: str | None = None,
        sampler: Mapping[str, Any] | None = None,
        sweeps: int = SWEEPS,
        warm_start: bool = False,
        callback: Callable[..., Any] | None = None,
        devices: Any = None,
        checkpoint: Any = None,
        covariates: Any = None,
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

    def _self_conditioned(self) -> Collection[str]:
        """The blocks that the energy itself conditions on covariates, which its constructor is then given."""
        is_named = "covariates" in inspect.signature(self._energy_class().__init__).parameters
        return tuple(self.schema_.blocks) if is_named and "covariates" not in (vars(self).get("options") or {}) else ()

    def _covariate_inputs(self) -> dict[str, Family]:
        """The energy's argument `covariates`: the input block of their design. It is empty if none is to be given."""
        return design_of(self.schema_) if self._own_blocks else {}

    # Fitting.

    def _encode_training(self, views: Views) -> tuple[Schema, Data, list[str]]:
        """A trained energy keeps the encoding that it was trained with, where that is known."""
        if not isinstance(self.warm_start, bool | np.bool_):
            raise ValueError(f"warm_start must be True or False; got {self.warm_start!r}.")
        if self.warm_start and "energy_" in vars(self):
            remedy = "To start afresh, set warm_start=False."
            for name in self._changed_arguments():
                if name in ("energy", "covariates", "families", "scale", "target"):
                    raise ValueError(f"{name} has changed since the last fit, which a warm start continues. {remedy}")
            return self.schema_, trained.encode_as(self.schema_, views, remedy), list(views._notes)
        instance = self._instance()
        if instance is None:
            return super()._encode_training(views)
        origin = trained.origin_of(instance)
        if covariate_names(self.covariates) or DESIGN in inputs_of(instance) or (origin and origin.schema.covariates):
            raise ValueError(
                "An energy alone doesn't hold the effects of covariates, so a trained instance can't be used with them."
                " Pass the energy's class or, to go on training a fitted model, set its warm_start=True."
            )
        if origin is not None and self.scale and self.families is None:
            data = trained.encode_as(origin.schema, views, "Give it the views and columns that it was trained on.")
            target = None if self.target is None else resolve(self.target, origin.schema.views, " as the target")
            return dataclasses.replace(origin.schema, target=target), data, list(views._notes)
        families = trained.families_of(instance, views) if self.families is None else self.families
        return learn_schema(views, families, scale=self.scale, target=self.target, supported=self._families)

    def _fit(self, data: Encoded) -> None:
        self._check_settings()
        earlier = self._earlier_fit()
        given = {
            "initial parameters, since a warm start begins a new fit": earlier and energy_digest(earlier["energy_"]),
            "validation rows": self._validation and digest_of(self._validation.values()),
        }
        checkpoint = Checkpoint(self.checkpoint, self, data, given=given)  # type: ignore[arg-type]
        with self._conditioning(data) as rows:
            self._train(rows, checkpoint)
        if self._adjustment:
            trained.record_origin(self.energy_, self._origin())

    def _conditioning(self, data: Encoded) -> AbstractContextManager[Encoded]:
        """Enclose the fit of the energy, whose rows and `schema_` have no covariates."""
        earlier = self._earlier_fit() or {}
        return covariates.conditioning(self, data, self._self_conditioned, earlier.get("_adjustment"))

    def _fit_layer(
        self, schema: Schema, data: Encoded, seed: int, checkpoint: Checkpoint, devices: Any, validation: Data | None
    ) -> Quality:
        """Fit this model as a layer of a stack, which has done the encoding. Returns its initialiser's quality."""
        self._check_settings()
        if self.sampler:
            raise ValueError("A stack can't use a layer's sampler. Give it to that layer's trainer instead.")
        self.schema_ = schema
        self.seed_ = seed
        self.notes_ = []
        self.devices = devices
        blocks = [*schema.blocks, *design_of(schema)]
        self._validation = validation and {name: validation[name] for name in blocks}
        rows = Encoded({name: data[name] for name in blocks}, data.grouping)
        quality = self._train(rows, checkpoint, is_layer=True)
        self.devices = None
        del self._validation
        return quality

    def _check_settings(self) -> None:
        """Refuse bad arguments before any work is done."""
        check_settings(self)
        check_inference(self.inference)
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function of (step, energy, metrics); got {self.callback!r}.")

    def _train(self, data: Encoded, checkpoint: Checkpoint, *, is_layer: bool = False) -> Quality:
        """Build the energy, initialise it, and take gradient steps unless the initialiser leaves none to take."""
        first_release = checkpoint.from_first_release
        self._log_z = None
        if self._earlier_fit() or self._instance() is not None:
            return self._train_further(data, checkpoint, is_layer=is_layer)
        self._corrections = {}
        with on_first_device(self.devices), checks.progress_bar(2, "Fitting", self.progress) as shown:
            self._own_blocks = tuple(self._self_conditioned()) if design_of(self.schema_) else ()
            shifts = FieldShifts(self.schema_, data, self._own_blocks, self.seed_)
            rows = shifts.initial_rows()
            self.options_, initializer = self._specify(rows)
            blank = self._build()
            whole = self._with_covariates(blank)
            self._record_inputs(whole, data)
            self._plan_inference(whole, naive=first_release or is_layer)
            if initializer is None and first_release:
                initializer = _first_release_initializer(blank)
            elif isinstance(initializer, TermInitializer) and has_own_method(blank) and not first_release:
                initializer = OwnMethod()
            initializer = initializer or initializer_of(blank, rows, self._target_blocks())
            initialization = Initialization(blank, rows, initializer, self.seed_)
            posterior_of = None if initializer.quality == "random" else self._trial_posterior
            shown.update()
            needs_steps = self._asks_for_steps() or (has_penalty(blank) and not initializer.includes_penalty)
            is_final = initializer.quality == "fitted" and not needs_steps and initializer.suffices(rows)
            if is_final:
                checkpoint.put("start", [], now=True)  # It records the seed, which a repeated fit then takes.
                estimate, self._corrections = initialization.estimate()
                self.energy_ = shifts.attach(estimate, posterior_of)
            shown.update()
        if is_final:
            self._report_estimate(initializer)
            self._report_no_steps()
        else:
            if self.epochs == 0 and initializer.score is not None and self._target_blocks():
                checks.check_r_squared(initializer.score)  # No held-out rows will be scored later.
            config = self._config(whole, initializer.quality, data, naive=first_release or is_layer)
            initialization.sparse = config.trains_mean_field(whole)

            def initial(held_out: np.ndarray | None) -> BaseEnergy:
                with on_first_device(self.devices):
                    return shifts.attach(initialization.energy(held_out), posterior_of)

            self._take_steps(whole, initial, config, data, checkpoint, self.seed_)
        self._record_fit(initializer.quality)
        return initializer.quality

    def _config(self, energy: BaseEnergy, quality: Quality, data: Encoded, *, naive: bool) -> TrainConfig:
        """The engine's settings for training, then this model's, then the user's."""
        incomplete = [name for name in data if data.has_missing(name)]
        # Naive mean field knows the structure of the energy as it is written, without its one-hot units linearised.
        analysed = AsWritten(energy) if naive and trace(energy).linearised else energy
        n_views = len(self.schema_.groups)
        default = default_config(analysed, n_views, quality, naive=naive, incomplete=incomplete, trainer=self.trainer)
        if self.sampler and isinstance(default.trainer, ExactLikelihood):  # It has no chains for the user's kernels.
            default = dataclasses.replace(default, trainer=PCD())
        config = with_settings(self._train_config(default, energy), self).resolved(energy, data.n_rows)
        return dataclasses.replace(config, trainer=with_default_sampler(config.trainer, self.sampler))

    def _take_steps(
        self,
        blank: BaseEnergy,
        initial: Callable[[np.ndarray | None], BaseEnergy],
        config: TrainConfig,
        data: Encoded,
        checkpoint: Checkpoint,
        seed: int,
    ) -> None:
        """Set `energy_` and `history_`. `initial` gives the energy to begin from, given the rows it must not see."""
        validation = self._validation
        split = validation_split(self.schema_, data, seed) if config.epochs is None and not validation else NO_SPLIT
        is_scored = bool(validation or len(split.held))
        by_likelihood = isinstance(config.trainer, Contrastive | ExactLikelihood) and self.schema_.target is None
        by_likelihood = by_likelihood and is_scored and has_cheap_likelihood(blank, validation or data)
        fitting = Fitting(
            self.schema_,
            data,
            config,
            seed,
            checkpoint,
            self.progress,
            self.devices,
            validate=likelihood_per_entry if by_likelihood else self._validate,
            validation=validation,
            callback=self.callback,
        )
        begun = initial(split.held if len(split.held) else None)
        check_start(begun, data)
        if is_scored and config.epochs is None:
            stopped = fitting.stop_early(begun, split)
            self.energy_ = fitting.refit(stopped, initial(None) if stopped.is_repeated else None)
            self.history_ = stopped.history
            validated = stopped.model, fitting.scored_rows(split)
            if not stopped.steps and has_penalty(blank):
                checks.warn(
                    "No gradient step improved the held-out score, so the energy keeps its initial parameters and its"
                    " penalty has had no effect. To train with the penalty anyway, set epochs."
                )
        else:
            self.energy_, self.history_ = fitting.train(begun)
            validated = (self.energy_, validation) if validation else None  # type: ignore[assignment]
        check_normalisable(self.energy_, int(self.history_["step"].max(initial=0)), data)
        if self.epochs != 0:
            self._check_inference(data)
            self._check_fit(data.sample(128), validated)

    def _report_no_steps(self) -> None:
        """Honour the validation rows and the callback as far as a fit without gradient steps can, and say so."""
        if self._validation:
            score = self._validate(self.energy_, self._validation)
            self.history_ = _without_steps(score)
        if self.callback is not None:
            metrics = {name: float(x[-1]) for name, x in self.history_.items() if name != "step" and len(x)}
            self.callback(0, nnx.clone(self.energy_), metrics)
        if self._validation or self.callback is not None:
            self.notes_.append(
                "This fit took no gradient steps, so validation rows and a callback saw only its result. To take steps,"
                " set epochs or trainer."
            )

    def _asks_for_steps(self) -> bool:
        """Whether the user has set an argument that only gradient steps could honour."""
        return any(getattr(self, name) is not None for name in _OF_STEPS)

    _has_penalty = staticmethod(has_penalty)

    def _energy_class(self) -> type[BaseEnergy]:
        given = vars(self).get("energy")
        cls = type(given) if isinstance(given, BaseEnergy) else given or getattr(self, "Energy", None)
        if not (isinstance(cls, type) and issubclass(cls, BaseEnergy)):
            raise ValueError(f"energy must be a subclass of mvh.Energy, or a trained instance of one; got {cls!r}.")
        return cls

    def _build(self) -> BaseEnergy:
        """The energy as its constructor leaves it, for `schema_` and `options_`; or a copy of the given instance."""
        instance = self._instance()
        if instance is not None:
            structure(instance)
            trained.check_blocks(instance, self.schema_)
            checks.check_input_split(type(instance).__name__, self.schema_, inputs_of(instance), instance.visible)
            return nnx.clone(instance)
        cls = self._energy_class()
        schema = without_covariates(self.schema_)
        views = Blocks(schema.blocks)
        handed = self._covariate_inputs()
        options = self.options_ | ({"covariates": Blocks(handed)} if handed else {})

        def build() -> BaseEnergy:
            return cls(views, rngs=nnx.Rngs(self.seed_), **options)  # type: ignore[call-arg]

        check_model_size(cls.__name__, build, (cls, views, repr(options)))
        energy = build()
        inputs = dict(inputs_of(energy))
        if any(inputs.pop(name, None) != family for name, family in handed.items()):
            raise ValueError(f"{cls.__name__} takes the argument covariates, so it must put them in self.inputs.")
        checks.check_input_split(cls.__name__, schema, inputs, energy.visible)
        structure(energy)
        return energy

    def _with_covariates(self, energy: BaseEnergy) -> BaseEnergy:
        """The result of `_build`, with a shift of zero for each block that covariates are to shift."""
        return conditional_on_design(energy, without_covariates(self.schema_), self._own_blocks)

    def _target_blocks(self) -> tuple[str, ...]:
        """The target's blocks; none unless it has been observed and there are other views to predict it from."""
        schema = self.schema_
        if schema.target is None or len(schema.groups) < 2 or not schema.views[schema.target].modelled.any():
            return ()
        return schema.groups[schema.target]

    def _record_inputs(self, energy: BaseEnergy, data: Encoded) -> None:
        """Keep the variances of the energy's inputs, and warn if they have missing values."""
        self._input_variances = {}
        inputs = [name for name in inputs_of(energy) if name != DESIGN]
        if inputs:
            rows = Encoded({name: data[name] for name in inputs})
            self._input_variances = rows.marginals().variances
            checks.check_missing_inputs(self.schema_, checks.views_of_blocks(self.schema_, inputs), rows.sample())
        for view in checks.views_of_blocks(self.schema_, inputs) if self._validation else ():
            if not Encoded(self._validation or {}).n_observed(self.schema_.groups[view]):
                raise ValueError(f"validation lacks the view {view!r}, on which the model is conditional. Add it.")

    # Beginning from trained parameters.

    def _instance(self) -> BaseEnergy | None:
        """The `energy` argument, if it is an instance."""
        given = vars(self).get("energy")
        return given if isinstance(given, BaseEnergy) else None

    def _earlier_fit(self) -> Mapping[str, Any] | None:
        """During a warm start, the attributes that the last fit left."""
        return self._previous if self.warm_start and "energy_" in (self._previous or ()) else None

    def _train_further(self, data: Encoded, checkpoint: Checkpoint, *, is_layer: bool) -> Quality:
        """`_train` from the last fit's energy or from the given instance, neither of which is changed."""
        earlier = self._earlier_fit()
        if design_of(self.schema_) and not earlier:
            raise ValueError("A trained energy can't be given a stack's covariates. Make the layer from its class.")
        start, quality = (self._warm_energy(earlier, data), self._quality) if earlier else self._given_energy(data)
        self._record_inputs(start, data)
        origin = trained.origin_of(earlier["energy_"] if earlier else self._instance())
        naive = is_layer or (origin is not None and origin.is_naive)
        self._plan_inference(start, naive=naive)
        if is_layer and origin is not None and not (origin.is_naive or is_exact(start) or self._asks_for_steps()):
            checks.warn(
                "This energy was trained outside a stack, and a stack infers by a simpler mean field, so its answers"
                " may be much worse here. Set the layer's epochs to train it further, or fine-tune the stack."
            )
        digest = energy_digest(start)
        if self._instance() is not None and not (self._asks_for_steps() and self.epochs != 0):
            check_normalisable(start, 0, data)
            self.energy_ = start
            self._check_inference(data)
            self.history_ = {"step": np.zeros(0, int), "loss": np.zeros(0)}
            self._report_no_steps()
        else:
            quality = quality or initializer_of(start, data, self._target_blocks()).quality
            config = self._config(start, quality, data, naive=naive)
            # With one seed, a series of short fits would see the same batches and the same noise every time.
            seed = (self.seed_ + int(digest[:8], 16)) % 2**31
            self._take_steps(start, lambda held_out: start, config, data, checkpoint, seed)
        is_unchanged = origin and origin.schema.views is self.schema_.views and energy_digest(self.energy_) == digest
        self._corrections = origin.corrections if origin and is_unchanged else {}
        self._record_fit(quality)
        return quality or "warm"

    def _given_energy(self, data: Encoded) -> tuple[BaseEnergy, Quality | None]:
        """A copy of the given instance, and the quality of its initialiser if that is known. Sets `options_`."""
        instance = vars(self)["energy"]
        origin = trained.origin_of(instance)
        energy = self._build()
        self.options_ = self._specify(data).options
        if self.options_ and not is_built_with(instance, self.options_):
            raise ValueError(
                f"options={self.options_} are not those that this {type(instance).__name__} was constructed with, and"
                " can't change an instance. Correct them, leave them out, or pass the class."
            )
        trained.check_units(instance, self.schema_, data)
        if origin is None:
            return energy, None
        self.options_ = dict(origin.options)
        return energy, origin.quality

    def _warm_energy(self, earlier: Mapping[str, Any], data: Encoded) -> BaseEnergy:
        """A copy of the last fit's energy, with any new options that leave its arrays alone. Sets `options_`."""
        self.options_ = earlier["options_"]
        changed = self._changed_arguments()
        if not changed:
            return nnx.clone(earlier["energy_"])
        before = self._with_covariates(self._build())
        rows = FieldShifts(self.schema_, data, self._own_blocks, self.seed_).initial_rows()
        self.options_ = self._specify(rows).options
        energy = self._with_covariates(self._build())
        is_alike = energy.hidden == before.hidden and energy_digest(energy) == energy_digest(before)
        if not is_alike or self._instance() is not None:
            raise ValueError(
                f"The change of {' and '.join(changed)} since the last fit gives an energy with other parameters, so a"
                " warm start can't continue that fit. Change it back, or set warm_start=False."
            )
        set_arrays(energy, named_arrays(earlier["energy_"]))
        return energy

    def _defining_arguments(self) -> dict[str, Any]:
        """The arguments that decide what the energy is. A dict is copied, so that a change in place shows."""
        arguments = {name: vars(self).get(name) for name in self._get_param_names() if name not in _OF_TRAINING}
        return {name: dict(x) if type(x) is dict else x for name, x in arguments.items()}

    def _changed_arguments(self) -> list[str]:
        """Those of the defining arguments that have changed since the fit."""
        now = self._defining_arguments()
        return [name for name, value in self._fitted_with.items() if differ(value, now.get(name))]

    def _record_fit(self, quality: Quality | None) -> None:
        """Keep what a later fit needs in order to begin from `energy_`."""
        self._quality = quality
        self._fitted_with = self._defining_arguments()
        trained.record_origin(self.energy_, self._origin())

    def _origin(self) -> trained.Origin:
        is_naive = self._fitted_inference == FIRST_RELEASE
        return trained.Origin(self.schema_, self.options_, self._quality, is_naive, self._corrections)

    def _record_restored_fit(self, quality: Quality | None, changed: Mapping[str, Any]) -> None:
        """`_record_fit` for a loaded or copied model. `changed` has the old values of arguments that were set since."""
        self._record_fit(quality)
        self._fitted_with = {**self._fitted_with, **changed}
        instance = self._instance()
        if instance is not None and "energy" not in changed and trained.origin_of(instance) is None:
            trained.record_origin(instance, self._origin())

    # Judging a fit.

    def _validate(self, energy: BaseEnergy, held_out: Data) -> float:
        """`score` of a candidate energy on encoded rows, with no warnings."""
        return scoring.r_squared(*queries.affordable(self._trial_posterior(energy), self.schema_, held_out))

    def _trial_posterior(self, energy: BaseEnergy) -> EnergyPosterior:
        """The posterior of a candidate energy during the fit. It insists on no method."""
        fitted = FIRST_RELEASE if self.inference_ == FIRST_RELEASE else None
        return queries.fitted_posterior(self._with_sampler(energy), self.schema_.means, self.sweeps, None, fitted)

    def _plan_inference(self, energy: BaseEnergy, *, naive: bool) -> None:
        """Refuse an `inference` that can't work, and set `inference_` from the energy's structure.

        A `naive` fit trains through the first release's mean field, and so it must answer by that.
        """
        energy = self._with_sampler(energy)
        queries.require_inference(energy, self.schema_, self.inference)
        self.inference_ = FIRST_RELEASE if naive else self.inference or choose_method(energy)

    def _check_inference(self, data: Encoded) -> None:
        """Revise `inference_` by checking the trained energy's mean field against a sampler."""
        if self.inference is None and self.inference_ != FIRST_RELEASE:
            self.inference_, note = queries.choose_inference(
                self._with_sampler(self.energy_), self.schema_, data, self.sweeps
            )
            self.notes_ += [note] if note else []

    def _check_fit(self, rows: Data, validated: tuple[BaseEnergy, Data] | None) -> None:
        """Warn of a useless model or view, from some training rows or from early stopping's energy and held-out rows.

        This must cost little beside a short fit: one small program serves all the checks.
        """
        energy = self.energy_
        # Exact inference has one program for all its uses, which prediction will need anyway.
        brief = not validated and not is_exact(energy) and mean_field_holds(graph_of(energy), tuple(energy.blocks))
        brief = brief and self.inference_ in (
            FIRST_RELEASE,
            self.inference,
        )  # Else the check has compiled the usual one.
        sweeps = min(self.sweeps, _CHECK_SWEEPS) if brief else self.sweeps

        def posterior_of(energy: BaseEnergy) -> EnergyPosterior:
            # The user's `inference` may be unable to predict some views, so here it is only a preference.
            found = queries.fitted_posterior(
                self._with_sampler(energy), self.schema_.means, sweeps, None, self.inference_
            )
            max_work = 0 if self.inference in ("mean_field", "gibbs") else found.max_work
            return dataclasses.replace(found, few_rows=brief, max_work=max_work)

        # A model that fails on the rows it saw will fail on others.
        judged, shown = validated or (energy, rows)
        candidate, shown = queries.affordable(posterior_of(judged), self.schema_, shown, once=True)
        scoring.check_predictions(candidate, shown, "held-out" if validated else "its own training")
        hidden = tuple(self._feature_sizes())
        if hidden:
            candidate, _ = queries.affordable(posterior_of(energy), self.schema_, rows, once=True)
            checks.check_collapse(candidate.posterior.moments(rows, hidden).means)

    def _report_estimate(self, initializer: Initializer) -> None:
        """Record a "fitted" initialiser's cross-validated score, and point out the views that it predicts badly."""
        score = np.nan if initializer.score is None else initializer.score
        self.history_ = _without_steps(score)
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

    def _with_sampler(self, energy: BaseEnergy) -> BaseEnergy:
        """The energy with the kernels of `sampler` that weren't lost in saving, unless `inference` rules them out."""
        sampler = self.sampler
        if isinstance(sampler, Mapping):
            sampler = {name: kernel for name, kernel in sampler.items() if not isinstance(kernel, NotSaved)}
        sampled = with_sampler(energy, sampler)
        return energy if self.inference in ("exact", "mean_field") else sampled

    def _posterior(self) -> Posterior:
        """The posterior behind every prediction, feature and draw."""
        return covariates.conditioned(self, self._energy_posterior())

    def _energy_posterior(self) -> Posterior:
        """`_posterior` for rows as the energy sees them."""
        sweeps = positive_integer(self.sweeps, "sweeps")
        energy = self._with_sampler(on_devices(self.energy_, self.devices))
        return queries.fitted_posterior(energy, self.schema_.means, sweeps, self.inference, self._fitted_inference)

    def _adjusted(self, data: Data) -> Data:
        """Some rows as the energy sees them, which is with the effects of any covariates removed."""
        return covariates.adjusted(self, data)

    @property
    def _fitted_inference(self) -> str:
        """`inference_`, which a subclass's own `_fit` or `_restore` may not set."""
        return vars(self).get("inference_", FIRST_RELEASE)

    def _moments_of(self, data: Data, names: tuple[str, ...], variance: bool = False) -> Moments:
        queries.warn_of_missing_inputs(self.schema_, inputs_of(self.energy_), data)
        return queries.checked_moments(self._posterior(), data, names, variance, self.seed_)

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        input_variances = self._input_variances if inputs_of(self.energy_) else {}
        input_variances = input_variances | (self._adjustment.variances if self._adjustment else {})
        found = queries.predict(self._moments_of, self.schema_, input_variances, data, blocks, variance)
        for name in self._corrections.keys() & set(blocks if variance else ()):
            found[name] = found[name][0], self._corrected(name, data[name], found[name][1])
        return found

    def _corrected(self, name: str, values: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """A block's predicted variances with the initialiser's correction, for rows that hold these values."""
        whole = np.isnan(values).reshape(len(values), -1).all(axis=1)
        correction = self._corrections[name][whole.astype(int)]
        correction = self._adjustment.rescaled(name, correction) if self._adjustment else correction
        return np.maximum(variances + correction, 0)

    def _feature_names(self) -> list[str]:
        return self.schema_.feature_names(self._feature_sizes())

    def _transform(self, data: Data) -> np.ndarray:
        names = tuple(self._feature_sizes())
        if not names:
            self._unsupported("give latent features without hidden units")
        means = self._moments_of(data, names).means
        return np.hstack([means[name].reshape(len(means[name]), -1) for name in names])

    def _sample(self, n: int, data: Data | None, seed: int) -> Data:
        drawn = queries.sample(self._posterior(), self.schema_, inputs_of(self.energy_), data, n, seed)
        if data is None or not self._corrections:
            return drawn
        # Conditional draws get the variances that `predict` reports.
        means, variances, _ = self._moments_of(data, tuple(self._corrections), True)
        for name in self._corrections:
            ratio = self._corrected(name, data[name], variances[name]) / np.maximum(variances[name], 1e-30)
            rescaled = means[name] + (drawn[name] - means[name]) * np.sqrt(ratio)
            drawn[name] = np.where(np.isnan(data[name]), rescaled, drawn[name])
        return drawn

    def _log_likelihood(self, data: Data) -> np.ndarray:
        values = self._energy_log_likelihood(self._adjusted(data))
        return values + self._adjustment.log_jacobian(data) if self._adjustment else values

    def _energy_log_likelihood(self, data: Data) -> np.ndarray:
        """`_log_likelihood` of rows as the energy sees them."""
        key = jax.random.key(self.seed_)

        def log_z() -> float:
            if self._log_z is None:
                self._log_z = log_partition(key, self.energy_).value
            return self._log_z

        queries.warn_of_missing_inputs(self.schema_, inputs_of(self.energy_), data)
        inference = self.inference or (FIRST_RELEASE if self._fitted_inference == FIRST_RELEASE else None)
        energy = on_devices(self.energy_, self.devices)
        return queries.log_likelihood(key, energy, data, self.schema_.means, log_z, inference=inference)

    def _input_views(self) -> tuple[Name, ...]:
        return (*queries.input_views(self.schema_, inputs_of(self.energy_)), *self.schema_.covariates)

    def _check_inputs(self, given: Collection[Name]) -> None:
        queries.require_inputs(self, given)

    # Saving.

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        meta: dict[str, Any] = {"options": self.options_, "history": self.history_, "quality": self._quality}
        meta["variance_corrections"] = dict(self._corrections)
        if inputs_of(self.energy_):
            meta["input_variances"] = self._input_variances
        if self._adjustment:
            meta["covariates"] = self._adjustment.state()
        if self._own_blocks:
            meta["self_conditioned"] = self._own_blocks
        meta["inference"] = self._fitted_inference
        return meta, named_arrays(self.energy_)

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.options_ = meta["options"]
        self.history_ = meta["history"]
        self.inference_ = meta.get("inference", FIRST_RELEASE)
        self._corrections = meta.get("variance_corrections", {})
        self._input_variances = meta.get("input_variances", {})
        self._log_z = None
        self._adjustment = Adjustment.from_state(meta.get("covariates"))
        self._own_blocks = meta.get("self_conditioned", ())
        self.energy_ = self._with_covariates(self._build())
        set_arrays(self.energy_, arrays)
        self._record_restored_fit(meta.get("quality"), {})

    def __getstate__(self) -> dict[str, Any]:
        state = without_optimizers(super().__getstate__())
        if "_fitted_with" in state:  # The others are in the state already, or a subclass has left them out of it.
            state["_fitted_with"] = {name: self._fitted_with[name] for name in self._changed_arguments()}
        callback = state.get("callback")
        if _is_local_code(callback):
            state["callback"] = NotSaved(getattr(callback, "__name__", type(callback).__name__))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.keys() >= {"energy_", "schema_", "options_"}:
            self.inference_ = self._fitted_inference
            self._record_restored_fit(self._quality, state.get("_fitted_with", {}))


def _is_local_code(function: Any) -> bool:
    """Whether a callable is a lambda, or is defined inside a function, so that pickle can't refer to it by name."""
    return "<" in getattr(function, "__qualname__", type(function).__qualname__)


def _without_steps(score: float) -> dict[str, np.ndarray]:
    """The `history_` of a fit that took no steps and has this held-out score."""
    return {"step": np.zeros(1, int), "loss": np.full(1, np.nan), "validation_score": np.full(1, score)}


def _first_release_initializer(energy: BaseEnergy) -> Initializer:
    """The initialiser of version 0.1.0: the energy's `initialize` method if it has any, and none of its terms'."""
    hook = type(energy).initialize
    if hook is BaseEnergy.initialize:
        return Initializer()
    initializer = OwnMethod()
    initializer.takes_missing_values = hook is initialize_terms and energy._initialize_takes_missing_values
    return initializer
