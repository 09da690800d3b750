"""Training settings: the user's, checked, and defaults chosen from the energy and the data for the rest."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import optax

from mvh.data.messages import suggest
from mvh.energies.base import Energy
from mvh.estimators.settings import NotSaved, unsaved_arguments
from mvh.families.base import positive_integer
from mvh.inference.fixed_totals import multinomial_views
from mvh.inference.mean_field import applies
from mvh.inference.plan import gibbs_plan, graph_of, mean_field_holds
from mvh.inference.posterior import is_exact
from mvh.inference.variational import linear_factors_of
from mvh.training.contrastive import CD, PCD, ParallelTempering
from mvh.training.exact_likelihood import ExactLikelihood, is_cheap, obstacle
from mvh.training.initializers import Quality, n_parameters
from mvh.training.linear_factors import LowerBound
from mvh.training.mixtures import mixtures_in
from mvh.training.optimizers import adam_for_networks, adam_on_loadings, decayed_adam
from mvh.training.prediction import MultiPrediction
from mvh.training.trainer import Trainer, check_trainer

OPTIMIZERS = {
    "sgd": optax.sgd(1.0),
    "momentum": optax.sgd(1.0, momentum=0.9),
    "adam": optax.adam(1.0),
    "adamw": optax.adamw(1.0, weight_decay=0.01),
    "rmsprop": optax.rmsprop(1.0),
}
"""Each at a learning rate of 1, which the loop scales."""

_WORK = 2e12
"""About the most multiplications that a fit spends when `epochs` is left to it."""


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """Everything about how to train. Change one with `dataclasses.replace`."""

    trainer: Trainer
    optimizer: optax.GradientTransformation
    """At a learning rate of 1."""
    rate: float
    """The learning rate, by which the loop scales the optimiser's updates."""
    average: bool
    """Whether the result is the parameters averaged over the last steps."""
    batch_size: int
    epochs: float | None
    """None for early stopping, which the next two fields govern."""
    least_steps: int
    """The patience of early stopping, and the length of a fit that has too few rows to hold any out."""
    most_steps: int
    prior: float = 0.0
    """If above 0, the optimiser becomes Adam with a weight decay of about this over the number of rows."""
    naive: bool = False
    """Whether to train for naive mean field, with the settings that suit it. A stack's layers are, and so are fits that
    version 0.1.0 began."""
    longest_repeat: int = 1500
    """After early stopping, a run of up to this many steps is repeated on all rows. A longer one goes on with them."""
    patience: float = 1.0
    """Early stopping ignores small gains in the held-out score. This divides the size of those that it ignores."""
    quick_steps: int = 0
    """Under early stopping, this many steps are taken before it is worth compiling a faster program for the rest."""

    def by_prediction(self, n_views: int) -> "TrainConfig":
        """These settings with the default trainer of multi-prediction, which has some likelihood mixed in."""
        if self.naive:
            trainer = MultiPrediction(likelihood=PCD())
        else:
            noise = 0.2 if n_views > 1 else 0.0  # Columns of one view may predict each other almost exactly.
            trainer = MultiPrediction(sweeps=5, entries=0.15, noise=noise, likelihood=PCD(), weight=0.04)
        return dataclasses.replace(self, trainer=trainer, prior=100.0)

    def trains_mean_field(self, energy: Energy) -> bool:
        """Whether the default optimiser is to train this energy from random weights through corrected mean field."""
        return isinstance(self.trainer, MultiPrediction) and self.prior > 0 and not self.naive and not is_exact(energy)

    def resolved(self, energy: Energy, n_rows: int) -> "TrainConfig":
        """The settings for a fit, with `prior` turned into an optimiser.

        The weight decay is a power of two, so that data of similar sizes share compiled code.
        """
        config = self
        if self.naive and isinstance(self.trainer, MultiPrediction):
            trainer = copy.copy(self.trainer)
            trainer._naive = True
            config = dataclasses.replace(config, trainer=trainer)
        if not self.prior:
            return config
        decay = min(2.0 ** round(math.log2(self.prior / n_rows)), 0.5)
        if self.trains_mean_field(energy):
            return dataclasses.replace(config, optimizer=adam_on_loadings(energy, decay), longest_repeat=300)
        return dataclasses.replace(
            config, optimizer=(adam_for_networks if mixtures_in(energy) else decayed_adam)(decay)
        )


def default_config(
    energy: Energy,
    n_views: int,
    quality: Quality = "random",
    *,
    naive: bool = False,
    incomplete: Collection[str] = (),
    trainer: Trainer | None = None,
) -> TrainConfig:
    """The settings that suit an energy's structure, its initialiser's quality and its `incomplete` blocks.

    `trainer` is the user's, if there is one. It is not among the results, but it has a say in the rate.
    """
    graph = graph_of(energy)
    exact = is_exact(energy)
    warm = quality != "random"
    # Adam moves every weight by about the rate, so a hidden unit's field by more the more columns it has.
    columns = sum(family.size for family in energy.visible.values())
    rate = min(0.2 / math.sqrt(columns), 0.02)
    if gibbs_plan(graph).dense:  # A long step could cross to where Gaussian blocks have no normaliser.
        rate /= 8
    elif multinomial_views(energy):  # A step moves a hidden unit's field once for each token.
        rate /= 4
    if warm:  # Longer steps would lose much of what the initialiser found before they gained anything.
        rate = 2e-4 if quality == "fitted" else 1e-3 if exact else 3e-3
    is_near_optimum = quality == "fitted" or (warm and exact)
    affordable = max(_WORK / (4000 * n_parameters(energy)), 1000)
    config = TrainConfig(
        ExactLikelihood() if not naive and is_cheap(energy, incomplete) else _likelihood_trainer(energy),
        decayed_adam(0.0),
        rate=rate,
        average=True,
        batch_size=100,
        epochs=None,
        least_steps=50 if is_near_optimum else 300,
        most_steps=int(min(affordable, 3000 if _has_generic_block(energy) else 20_000)),
        prior=0.0 if warm else 0.2 * columns,
        naive=naive,
        quick_steps=quick_steps_from_estimate(energy) if is_near_optimum else 0,
    )
    if mixtures_in(energy) and not warm and not obstacle(energy, incomplete):
        # Its steps share the work on the components among the rows, and can't leave the set of distributions.
        # Views of several kinds are there to be predicted from each other. One block alone is fitted as a density.
        trainer = ExactLikelihood(prediction=0.5 if len(energy.visible) > 1 else 0.0)
        settings: dict[str, Any] = {"rate": 0.005, "batch_size": 256, "prior": 500.0, "longest_repeat": 300}
        return dataclasses.replace(config, trainer=trainer, patience=4.0, **settings)
    if not exact and linear_factors_of(energy):
        return dataclasses.replace(config, trainer=LowerBound())
    if multinomial_views(energy) and not warm:
        # Large totals saturate hidden units: chains stick, and errors have no gradient.
        return dataclasses.replace(config, trainer=CD())
    if not _suits_prediction(energy, naive):
        return config
    if warm:
        return dataclasses.replace(config, trainer=MultiPrediction())
    if n_views == 1:
        return config
    if exact or naive:
        return dataclasses.replace(config, trainer=MultiPrediction(likelihood=PCD()), prior=100.0)
    predicts = trainer is None or isinstance(trainer, MultiPrediction)
    return dataclasses.replace(config.by_prediction(n_views), rate=0.6 * rate if predicts else rate)


def quick_steps_from_estimate(model: Any) -> int:
    """`TrainConfig.quick_steps` for a model that begins near its optimum, and so will probably stop after 50 steps.

    Unoptimised code loses about 30 ns for each parameter and step, and these steps may lose a few seconds in all.
    """
    steps = min(int(1.5e8 / n_parameters(model)), 500)
    return steps if steps >= 100 else 0


def _suits_prediction(energy: Energy, naive: bool) -> bool:
    """Whether mean field has a closed form, or lacks one only for continuous blocks, where a gradient means much."""
    graph = graph_of(energy)
    blocks = tuple(graph.blocks)
    if mean_field_holds(graph, blocks):
        return True
    generic = [graph.blocks[name] for name, form in graph.structure.form.items() if form.kind == "generic"]
    return not naive and not any(family.discrete for family in generic) and applies(energy, blocks)


def _likelihood_trainer(energy: Energy) -> Trainer:
    if any(not family.has_energy for family in energy.blocks.values()):
        return CD()  # These units have no energy to temper, and long chains of them can run away.
    if is_exact(energy) or _has_generic_block(energy):  # One sweep is enough, or all that is affordable.
        return PCD()
    return PCD(k=5) if gibbs_plan(graph_of(energy)).dense else ParallelTempering(chains=50)


def _has_generic_block(energy: Energy) -> bool:
    return any(form.kind == "generic" for form in graph_of(energy).structure.forms)


def with_settings(config: TrainConfig, model: Any) -> TrainConfig:
    """The config, overridden by whichever training arguments of the model are set."""
    changes: dict[str, Any] = {} if model.trainer is None else {"trainer": model.trainer}
    if model.batch_size is not None:
        changes["batch_size"] = model.batch_size
    if model.learning_rate is not None:
        changes["rate"] = float(model.learning_rate)
    if isinstance(model.optimizer, str):
        changes |= {"optimizer": OPTIMIZERS[model.optimizer.lower()], "average": False, "prior": 0.0}
    elif model.optimizer is not None:
        changes |= {"optimizer": model.optimizer, "average": False, "prior": 0.0, "rate": 1.0}
    return dataclasses.replace(config, epochs=model.epochs, **changes)


def check_settings(model: Any) -> None:
    """Refuse bad training arguments before any work is done."""
    for problem in unsaved_arguments(model):
        raise ValueError(problem)
    positive_integer(model.sweeps, "sweeps")
    if model.batch_size is not None:
        positive_integer(model.batch_size, "batch_size")
    for name, least in (("epochs", "0 or more"), ("learning_rate", "above 0")):
        value = getattr(model, name)
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if value is not None and not (number and 0 <= value < math.inf and (value or name == "epochs")):
            raise ValueError(f"{name} must be a number, {least}, or None for the default; got {value!r}.")
    optimizer = model.optimizer
    if isinstance(optimizer, optax.GradientTransformation):
        if model.learning_rate is not None:
            raise ValueError("An Optax optimizer has its own learning rate. Set it there, and leave learning_rate out.")
    elif optimizer is not None and not (isinstance(optimizer, str) and optimizer.lower() in OPTIMIZERS):
        raise ValueError(
            f"Unknown optimizer {optimizer!r}.{suggest(optimizer, OPTIMIZERS)} Give an Optax transformation or one of"
            f" {', '.join(OPTIMIZERS)}."
        )
    if model.trainer is not None:
        check_trainer(model.trainer)


def without_optimizers(state: Mapping[str, Any]) -> dict[str, Any]:
    """A model's attributes with placeholders for Optax transformations, whose closures don't pickle."""

    def saved(value: Any) -> Any:
        if isinstance(value, optax.GradientTransformation):
            return NotSaved(type(value).__name__)
        return type(value)(map(saved, value)) if type(value) in (tuple, list) else value

    return {name: saved(value) if name == "optimizer" else value for name, value in state.items()}
