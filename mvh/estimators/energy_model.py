"""Any energy as an estimator."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import optax
from flax import nnx

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.data.messages import suggest
from mvh.energies.base import Blocks, inputs_of
from mvh.energies.base import Energy as BaseEnergy
from mvh.energies.structure import structure
from mvh.estimators import checks as diagnostics
from mvh.estimators import checks as input_views
from mvh.estimators import fitting as held_out
from mvh.estimators import scoring
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.fitting import Fitting, TrainConfig, check_settings, default_config, with_settings
from mvh.estimators.queries import EnergyQueries
from mvh.estimators.saving import check_model_size, named_arrays, set_arrays
from mvh.estimators.settings import NotSaved
from mvh.inference.plan import graph_of, mean_field_holds
from mvh.inference.posterior import is_exact
from mvh.training.contrastive import Contrastive
from mvh.training.initializers import Initialize, Starter
from mvh.training.loop import check_normalisable

SWEEPS = 20
_CHECK_SWEEPS = 3


class ModelSpec(NamedTuple):
    """What a model makes of the data before training."""

    options: dict[str, Any]
    """The energy's keyword arguments."""
    initialize: Initialize | None
    """What to call in place of the energy's own hook."""


class EnergyModel(EnergyQueries):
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
    """

    Energy: ClassVar[type[BaseEnergy]]
    _streams = True
    _takes_inputs: ClassVar[bool] = True
    trainer: Any
    epochs: float | None
    optimizer: Any
    devices: Any = None  # Older pickles lack it.
    checkpoint: Any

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

    # What a zoo model may override.

    def _energy_class(self) -> type[BaseEnergy]:
        cls = vars(self).get("energy") or getattr(self, "Energy", None)
        if not (isinstance(cls, type) and issubclass(cls, BaseEnergy)):
            raise ValueError(f"energy must be a subclass of mvh.Energy (the class, not an instance); got {cls!r}.")
        return cls

    def _design(self, data: Data) -> ModelSpec:
        cls = self._energy_class()
        if not isinstance(options := vars(self).get("options") or {}, Mapping):
            raise ValueError(f"options must map the names of {cls.__name__}'s arguments to values; got {options!r}.")
        accepted = inspect.signature(cls.__init__).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            known = [name for name in list(accepted)[2:] if name != "rngs"]
            for name in options.keys() - known:
                raise ValueError(
                    f"{cls.__name__} has no option {name!r}.{suggest(name, known)} Its options are {known}."
                )
        hook: Any = None if cls.initialize is BaseEnergy.initialize else cls.initialize
        return ModelSpec(dict(options), hook)

    def _recipe(self, energy: BaseEnergy, data: Data) -> TrainConfig:
        return default_config(energy, len(self.schema_.groups), started=False)

    def _validate(self, energy: BaseEnergy, held: Data) -> float:
        """`score` of a candidate energy on encoded rows, with no warnings."""
        return scoring.skill(*self._affordable(energy, held))

    def _affordable(self, energy: BaseEnergy, held: Data) -> tuple[Self, Data]:
        """A quiet copy of the model with this energy, and as many of the rows as it can quickly be scored on."""
        trial = self._trial(energy)
        if not mean_field_holds(graph_of(energy), tuple(energy.blocks)):  # Long chains would cost more than training.
            trial.sweeps, held = max(self.sweeps // 5, 1), Encoded(held).sample(128)
        return trial, held

    def _trial(self, energy: BaseEnergy) -> Self:
        trial = copy.copy(self)
        trial.energy_, trial._quiet = energy, True
        return trial

    # Fitting.

    def _fit(self, data: Data) -> None:
        check_settings(self)
        self._train(data, Checkpoint(self.checkpoint, self, data))

    def _train(self, data: Data, checkpoint: Checkpoint) -> None:
        self.options_, initialize = self._design(data)
        blank, self._log_z = self._build(), None
        inputs = inputs_of(blank)
        self._input_variances = Encoded({name: data[name] for name in inputs}).marginals().variances if inputs else {}
        if inputs:
            sample = Encoded({name: data[name] for name in inputs}).sample()
            input_views.check_gaps(self.schema_, input_views.named(self.schema_, inputs), sample)
        recipe = with_settings(self._recipe(blank, data), self).for_rows(len(next(iter(data.values()))))
        start = Starter(blank, data, initialize, self.seed_)
        by_likelihood = isinstance(recipe.trainer, Contrastive) and self.schema_.target is None
        by_likelihood = by_likelihood and held_out.has_cheap_likelihood(blank, data)
        validate = held_out.likelihood_per_entry if by_likelihood else self._validate
        validated: list[tuple[BaseEnergy, Data]] = []

        def review(energy: BaseEnergy, held: Data) -> None:
            validated.append((energy, held))

        fitting = Fitting(
            self.schema_,
            data,
            recipe,
            self.seed_,
            checkpoint,
            self.progress,
            start,
            validate,
            review,
            None,
            self.devices,
        )
        self.energy_, self.history_ = fitting.run()
        check_normalisable(self.energy_, int(self.history_["step"].max(initial=0)), data)
        if self.epochs != 0:
            self._check_fit(Encoded(data).sample(128), validated[0] if validated else None)

    def _check_fit(self, rows: Data, validated: tuple[BaseEnergy, Data] | None) -> None:
        """Warn of a useless model or view, from some training rows or from early stopping's energy and held-out rows.

        This must cost little beside a short fit: one small program serves all the checks.
        """
        trial, energy = self._trial(self.energy_), self.energy_
        # Exact inference has one program for all its uses, which prediction will need anyway.
        if validated is None and not is_exact(energy) and mean_field_holds(graph_of(energy), tuple(energy.blocks)):
            trial.sweeps, trial._few = min(self.sweeps, _CHECK_SWEEPS), True
        # A model that fails on the rows it saw will fail on others.
        judge, shown = trial._affordable(*(validated or (energy, rows)))
        scoring.check_predictions(judge, shown, "held-out" if validated else "its own training")
        if hidden := tuple(self._feature_sizes()):
            diagnostics.check_collapse(trial._moments_of(rows, hidden).means)

    def _build(self) -> BaseEnergy:
        cls, views = self._energy_class(), Blocks(self.schema_.blocks)

        def build() -> BaseEnergy:
            return cls(views, rngs=nnx.Rngs(self.seed_), **self.options_)  # type: ignore[call-arg]

        check_model_size(cls.__name__, build, (cls, views, repr(self.options_)))
        energy = build()
        input_views.check_split(cls.__name__, self.schema_, inputs_of(energy), energy.visible)
        structure(energy)
        return energy

    # Saving.

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        inputs = {"input_variances": self._input_variances} if inputs_of(self.energy_) else {}
        return {"options": self.options_, "history": self.history_} | inputs, named_arrays(self.energy_)

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.options_, self.history_, self._log_z = meta["options"], meta["history"], None
        self.energy_, self._input_variances = self._build(), meta.get("input_variances", {})
        set_arrays(self.energy_, arrays)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if isinstance(self.optimizer, optax.GradientTransformation):  # Its closures don't pickle.
            state["optimizer"] = NotSaved(type(self.optimizer).__name__)
        return state
