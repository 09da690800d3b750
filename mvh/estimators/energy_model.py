"""Any energy as an estimator."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from mvh.data.containers import Name
from mvh.data.messages import suggest
from mvh.energies.base import Blocks
from mvh.energies.base import Energy as BaseEnergy
from mvh.energies.structure import structure
from mvh.estimators import diagnostics, held_out, scoring
from mvh.estimators.base import Data, Estimator
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.fitting import Fitting
from mvh.estimators.parameters import check_model_size, named_arrays, set_arrays
from mvh.estimators.recipes import Recipe, check_settings, default_recipe, with_settings
from mvh.estimators.starting import Initialize, Starter
from mvh.estimators.unsaved import NotSaved
from mvh.families import Bernoulli, Categorical
from mvh.families.base import positive_integer
from mvh.inference import posterior
from mvh.inference.evidence import log_evidence
from mvh.inference.layout import mean_field_holds, outline
from mvh.inference.partition import log_partition
from mvh.training.contrastive import Contrastive
from mvh.training.divergence import check_normalisable
from mvh.training.starts.marginals import spaced_rows

SWEEPS = 20
SAMPLING_FACTOR = 25
"""Drawing a sample takes this many times `sweeps`."""


class Design(NamedTuple):
    """What a model makes of the data before training."""

    options: dict[str, Any]
    """The energy's keyword arguments."""
    initialize: Initialize | None
    """What to call in place of the energy's own hook."""


class EnergyModel(Estimator):
    """A model made from your own `Energy` subclass, with inference and training derived from it.

    Args:
        energy: the class. It is called as `energy(views, rngs=rngs, **options)`, where `views` is name -> family.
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
    trainer: Any
    epochs: float | None
    optimizer: Any
    sweeps: int
    devices: Any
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

    def _design(self, data: Data) -> Design:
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
        return Design(dict(options), hook)

    def _recipe(self, energy: BaseEnergy, data: Data) -> Recipe:
        return default_recipe(energy, len(self.schema_.groups), started=False)

    def _validate(self, energy: BaseEnergy, held: Data) -> float:
        """`score` of a candidate energy on encoded rows, with no warnings."""
        trial = copy.copy(self)
        trial.energy_, trial._quiet = energy, True
        if not mean_field_holds(outline(energy), tuple(energy.blocks)):  # Long chains would cost more than training.
            trial.sweeps, held = max(self.sweeps // 5, 1), spaced_rows(held, 128)
        return scoring.skill(trial, held)

    # Fitting.

    def _fit(self, data: Data) -> None:
        check_settings(self)
        self._train(data, Checkpoint(self.checkpoint, self, data))

    def _train(self, data: Data, checkpoint: Checkpoint) -> None:
        self.options_, initialize = self._design(data)
        self._log_z: float | None = None
        blank = self._build()
        recipe = with_settings(self._recipe(blank, data), self).for_rows(len(next(iter(data.values()))))
        start = Starter(blank, data, initialize, self.seed_)
        by_likelihood = isinstance(recipe.trainer, Contrastive) and self.schema_.target is None
        by_likelihood = by_likelihood and held_out.has_cheap_likelihood(blank, data)
        validate = held_out.likelihood_per_entry if by_likelihood else self._validate
        skills: list[float] = []

        def review(energy: BaseEnergy, held: Data) -> None:
            skills.append(self._validate(energy, held))

        fitting = Fitting(
            self.schema_, data, recipe, self.seed_, checkpoint, self.progress, start, validate, review, None, self.devices
        )
        self.energy_, self.history_ = fitting.run()
        check_normalisable(self.energy_, int(self.history_["step"].max(initial=0)))
        if self.epochs == 0:
            return
        rows = spaced_rows(data, 256)
        if skills:
            diagnostics.check_skill(skills[0])
        else:  # A model that fails on the rows it saw will fail on others.
            diagnostics.check_skill(self._validate(self.energy_, rows), "its own training")
        if hidden := tuple(self._feature_sizes()):
            diagnostics.check_collapse(self._moments_of(rows, hidden).means)

    def _build(self) -> BaseEnergy:
        cls, views = self._energy_class(), Blocks(self.schema_.blocks)

        def build() -> BaseEnergy:
            return cls(views, rngs=nnx.Rngs(self.seed_), **self.options_)  # type: ignore[call-arg]

        check_model_size(cls.__name__, build)
        energy = build()
        if dict(energy.visible) != dict(views):
            raise ValueError(f"{cls.__name__} must set self.visible to the views that it is given: {views}.")
        structure(energy)
        return energy

    # Using the model.

    def score(self, X: Any, y: Any = None) -> float:
        value = super().score(X, y)
        if "validation_score" not in self.history_:  # Otherwise the fit has had its say on held-out rows.
            diagnostics.check_skill(value, "these")
        return value

    def _moments_of(self, data: Data, names: tuple[str, ...], variance: bool = False) -> posterior.Moments:
        sweeps = positive_integer(self.sweeps, "sweeps")
        found = posterior.moments(self.energy_, data, self.schema_.means, names, sweeps=sweeps, variance=variance)
        if not getattr(self, "_quiet", False):
            diagnostics.check_convergence(found.change, sweeps)
            if len(rows := posterior.sampled_rows(self.energy_, data, variance=variance)):
                self._draws(spaced_rows({name: x[rows] for name, x in data.items()}, 16), 8, self.seed_)
        return found

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        binary = [name for name in blocks if isinstance(self.schema_.blocks[name], Bernoulli | Categorical)]
        means, variances, _ = self._moments_of(data, blocks, variance and len(binary) < len(blocks))
        variances |= {name: means[name] * (1 - means[name]) for name in binary}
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
        final = self._draws(data, n, seed)
        return {name: x[:, 0] for name, x in final.items()} if data is None else final

    def _draws(self, data: Data | None, n: int, seed: int) -> Data:
        """(n, rows, *shape), each from a chain of its own. Warns if the chains don't mix."""
        given, sweeps = self._nothing_observed() if data is None else data, positive_integer(self.sweeps, "sweeps")
        energy, means, exact = self.energy_, self.schema_.means, posterior.is_exact(self.energy_)
        chains = n if exact else max(n, -(-diagnostics.CHAINS_TO_CHECK // len(next(iter(given.values())))))
        rows = {name: np.concatenate([x] * chains) for name, x in given.items()}
        pair = posterior.draws(jax.random.key(seed), energy, rows, means, sweeps=SAMPLING_FACTOR * sweeps)
        halfway, final = ({name: x.reshape(chains, *given[name].shape) for name, x in part.items()} for part in pair)
        if not exact:
            diagnostics.check_mixing(halfway, final, sweeps, means if data is None else None)
        return {name: x[:n] for name, x in final.items()}

    def _log_likelihood(self, data: Data) -> np.ndarray:
        energy, means, key = self.energy_, self.schema_.means, jax.random.key(self.seed_)
        if posterior.is_exact(energy):
            return posterior.exact_log_likelihood(energy, data, means)
        if self._log_z is None:
            self._log_z = log_partition(key, energy).value
        observed = {name: ~posterior.gaps_of(family, data[name]) for name, family in energy.visible.items()}
        return log_evidence(key, energy, data, observed) - self._log_z

    def _nothing_observed(self) -> Data:
        return {name: np.full((1, *f.shape), np.nan, np.float32) for name, f in self.schema_.blocks.items()}

    # Saving.

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {"options": self.options_, "history": self.history_}, named_arrays(self.energy_)

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.options_, self.history_, self._log_z = meta["options"], meta["history"], None
        self.energy_ = self._build()
        set_arrays(self.energy_, arrays)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if isinstance(self.optimizer, optax.GradientTransformation):  # Its closures don't pickle.
            state["optimizer"] = NotSaved(type(self.optimizer).__name__)
        return state
