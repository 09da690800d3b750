"""Energy models on top of each other.

What a fitted stack answers: posterior moments, features and draws.

The unnormalised probability of a view in a stack's bottom layer: equation 31 of Kang and Choi (2011).
"""

import copy
import math
import numbers
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.errors import FitWarning
from mvh.estimators import checks as diagnostics
from mvh.estimators import checks as input_views
from mvh.estimators import scoring
from mvh.estimators.base import Estimator
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.energy_model import SWEEPS, EnergyModel
from mvh.estimators.fitting import NO_SPLIT, Fitting, validation_split
from mvh.estimators.queries import SAMPLING_FACTOR
from mvh.estimators.stack_training import (
    TOP_DOWN_WEIGHTS,
    LayerTemplates,
    Level,
    Pretrained,
    fine_tuning_config,
    links_of,
    naming_layer,
    pretrain,
    stacked_energy,
)
from mvh.estimators.train_config import TrainConfig, check_settings, without_optimizers
from mvh.families import Bernoulli, Categorical
from mvh.families.base import positive_integer
from mvh.inference import stacked as tower_rows
from mvh.inference.posterior import Rows
from mvh.inference.stacked import StackedEnergy
from mvh.schema import limits

GIBBS_SWEEPS, TUNED_SWEEPS = 10, 3


class StackQueries(Estimator):
    """The hooks of an estimator that has levels of models, and the tower of their energies."""

    inference: str | None
    sweeps: int | None
    _levels: list[Level]
    _tower: StackedEnergy
    _tuned: bool
    _quiet = False
    """Set on a throwaway copy, to give no warnings."""

    def _check_inference(self) -> None:
        if self.inference not in (None, "mean_field", "gibbs"):
            raise ValueError(f"inference must be 'mean_field', 'gibbs' or None; got {self.inference!r}.")
        if self.sweeps is not None:
            positive_integer(self.sweeps, "sweeps")

    def _method(self) -> tuple[bool, int]:
        """Whether inference is by Gibbs sampling, and its sweeps."""
        self._check_inference()
        obstacle = self.inference != "gibbs" and self._tower.obstacle()
        if obstacle and self.inference:
            raise ValueError(f"Mean field through a stack needs a closed form. {obstacle}. Use inference='gibbs'.")
        if obstacle or self.inference == "gibbs":
            return True, int(self.sweeps or GIBBS_SWEEPS)
        return False, int(self.sweeps or (TUNED_SWEEPS if self._tuned else SWEEPS))

    def _means(self, data: Data) -> list[Rows]:
        gibbs, sweeps = self._method()
        self._note_input_gaps(data)
        means, change = tower_rows.means(self._tower, data, sweeps, gibbs=gibbs)
        if not (self._tuned or self._quiet):  # A fine-tuned stack has learned to answer in its number of sweeps.
            diagnostics.check_convergence(change, sweeps)
        return means

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        pairs, modelled = zip(self._tower.parts, self._means(data), strict=True), self._tower.visible.keys() & blocks
        means = {name: found[name] for part, found in pairs if not part.level for name in found if name in modelled}
        binary = [name for name in means if isinstance(self.schema_.blocks[name], Bernoulli | Categorical)]
        variances = {name: means[name] * (1 - means[name]) for name in binary}
        if variance and (centres := {name: x for name, x in means.items() if name not in binary}):
            gibbs, sweeps = self._method()
            variances |= tower_rows.spreads(self._tower, data, centres, max(sweeps, GIBBS_SWEEPS), trusting=gibbs)
        # Gaps in inputs have the training moments.
        means |= {name: np.broadcast_to(self.schema_.means[name], data[name].shape) for name in self._tower.inputs}
        for name in self._tower.inputs.keys() & blocks if variance else ():
            variances[name] = np.broadcast_to(self._levels[0][0]._input_variances[name], data[name].shape)
        return {name: (means[name], variances.get(name)) for name in blocks}

    def _features_by_part(self) -> list[tuple[EnergyModel, int, dict[str, int]]]:
        """Each model, its level, and the sizes of those of its hidden blocks that don't feed another layer."""
        models = (model for level in self._levels for model in level)
        return [
            (
                model,
                part.level,
                {n: k for n, k in model._feature_sizes().items() if all(n not in x.private for x in part.links)},
            )
            for model, part in zip(models, self._tower.parts, strict=True)
        ]

    def _feature_names(self) -> list[str]:
        return [
            f"_layer{level + 1}_".join(name.rsplit("_", 1))
            for model, level, sizes in self._features_by_part()
            for name in model.schema_.feature_names(sizes)
        ]

    def _transform(self, data: Data) -> np.ndarray:
        if not self._feature_names():
            self._unsupported("give latent features without hidden units")
        pairs = zip(self._features_by_part(), self._means(data), strict=True)
        return np.hstack(
            [means[name].reshape(-1, size) for (*_, sizes), means in pairs for name, size in sizes.items()]
        )

    def _sample(self, n: int, data: Data | None, seed: int) -> Data:
        blocks, (gibbs, sweeps) = self.schema_.blocks, self._method()
        given = (
            {name: np.full((1, *f.shape), np.nan, np.float32) for name, f in blocks.items()} if data is None else data
        )
        self._note_input_gaps(given)
        rows = {name: np.concatenate([x] * n) for name, x in given.items()}
        sweeps = SAMPLING_FACTOR * max(sweeps, GIBBS_SWEEPS)
        found = tower_rows.draws(jax.random.key(seed), self._tower, rows, sweeps, trusting=gibbs)
        found |= {n: np.where(np.isnan(rows[n]), self.schema_.means[n], rows[n]) for n in self._tower.inputs}
        return found if data is None else {name: x.reshape(n, *data[name].shape) for name, x in found.items()}

    def _input_views(self) -> tuple[Name, ...]:
        return input_views.named(self.schema_, self._tower.inputs)

    def _check_inputs(self, given: Collection[Name]) -> None:
        input_views.require(type(self).__name__, self._input_views(), given)

    def _note_input_gaps(self, data: Data) -> None:
        if not self._quiet:
            input_views.check_gaps(self.schema_, self._input_views(), data)


def score_candidates(stack: "Stack", X: Any, view: Name | None) -> Any:
    """See `Stack.score_candidates`."""
    schema = stack._schema
    if (name := stack._wanted(view)) in stack._input_views():
        raise NotImplementedError(f"The view {name!r} is an input, so this stack has no law for it. An RDBN has.")
    blocks, source = schema.groups[name], stack._read(X)
    index, part = next((i, p) for i, p in enumerate(stack._tower.parts) if blocks[0] in p.energy.visible)
    clamped = next((link.private for link in part.links if link.view == blocks), ())
    summed = tuple(name for name in part.energy.hidden if name not in clamped)

    def of_chunk(data: Data) -> np.ndarray:
        state: dict[str, Any] = {}
        for name, encoding in schema.views.items():
            for block in encoding.blocks.keys() & part.fill.keys():
                gaps = np.isnan(data[block]).reshape(len(data[block]), len(encoding.positions[block]), -1)
                if gaps[:, encoding.modelled[encoding.positions[block]]].any():
                    raise ValueError(f"score_candidates needs complete rows, and view {name!r} has gaps. Impute them.")
                state[block] = np.where(np.isnan(data[block]), schema.means[block], data[block])
        if clamped:
            means = stack._means(scoring.hide(data, blocks))[index]
            state |= {name: means[name] for name in clamped}
        try:
            return stack._finite(np.asarray(tower_rows.log_weights(part.energy, summed, state), np.float64))
        except ValueError as error:
            raise ValueError(f"{error} Give the bottom layer Bernoulli hidden units.") from None

    values = limits.gathered(map(of_chunk, stack._parts(source)), source.n_rows)
    return values if source.ids is None else pd.Series(values, source.ids, name="log_weight")


_LONGEST_RUN = 16
"""The most consecutive rows of a series that are held out together."""
_OF_THE_STACK = {"families": None, "scale": True, "target": None, "devices": None, "checkpoint": None}


class Stack(StackQueries):
    """Energy models trained greedily: each on draws of the private hidden units of the one below.

    A hidden block is private if it is coupled to exactly one view. In the next layer it is a view of that view's name.
    The bottom layer's inputs are the stack's, and are shown to each upper layer whose energy takes them as inputs.

    Args:
        layers: `EnergyModel`s, from the bottom up. They are cloned; the fitted copies are `layers_`.
        inference: "mean_field", or "gibbs" for the three steps of Kang and Choi (2011). By default, mean field where
            every layer has a closed form for it. It may be changed on a fitted model.
        sweeps: in each layer. By default 10 of Gibbs, and 20 of mean field, or 3 if the stack is fine-tuned.
        fine_tune: whether to go on to train all the layers together, through mean field. True stops when held-out
            rows no longer improve; a number is a number of epochs.
        devices: as in `EnergyModel`, for every layer and for fine-tuning.
        checkpoint: a file to keep the fit's progress in. If it exists, the fit resumes from it.
    """

    _streams = True
    devices: Any = None  # Older pickles lack it.

    def __init__(
        self,
        layers: Sequence[EnergyModel],
        *,
        inference: str | None = None,
        sweeps: int | None = None,
        fine_tune: bool | float = False,
        devices: Any = None,
        checkpoint: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.layers, self.inference, self.sweeps = layers, inference, sweeps
        self.fine_tune, self.devices, self.checkpoint = fine_tune, devices, checkpoint

    @property
    def layers_(self) -> list[Any]:
        """The fitted layers, in scaled units. One that models each view on its own is a dict of view -> model."""
        check_is_fitted(self)
        return [
            level[0] if len(level) == 1 else {next(iter(model.schema_.views)): model for model in level}
            for level in self._levels
        ]

    @property
    def trust_(self) -> list[dict[Name, float]]:
        """For each layer but the top, view -> the weight of the layer above when that view is inferred."""
        check_is_fitted(self)
        parts = iter(self._tower.parts)
        return [
            {
                view: trust
                for model in level
                for view, trust in zip(
                    links_of(model, self.schema_.stems), next(parts).trust[...].tolist(), strict=True
                )
            }
            for level in self._levels[:-1]
        ]

    def truncate(self, depth: int) -> "Stack":
        """A fitted `Stack` of the lowest `depth` layers, as they are now. Nothing is trained again."""
        kept = self.layers_[: positive_integer(depth, "depth")]
        if depth > len(kept) or any(isinstance(layer, dict) for layer in kept):
            raise ValueError(
                f"depth must be at most {len(self._levels)}, and each layer must be one model of all views."
            )
        shared = {name: value for name, value in self.get_params(deep=False).items() if name in Stack([]).get_params()}
        lower = Stack([]).set_params(**shared | {"layers": clone(kept), "checkpoint": None})
        lower.schema_, lower.notes_, lower.seed_ = self.schema_, list(self.notes_), self.seed_
        meta = self._state()[0]
        lower._restore(meta | {"levels": copy.deepcopy(self._levels[:depth]), "trust": meta["trust"][: depth - 1]}, {})
        return lower

    def score_candidates(self, X: Any, view: Name | None = None) -> Any:
        """`log p(view | the other views, the view's private units)` in the bottom layer, plus a constant.

        This is equation 31 of Kang and Choi (2011). The private units come from the layers above, given the other
        views alone; in a stack of one layer they are summed out, like the shared ones. The constant depends on the
        other views, so compare only rows in which those are the same.
        """
        return score_candidates(self, X, view)

    # What a stack of the zoo declares.

    def _layer_templates(self, data: Encoded) -> LayerTemplates:
        """The unfitted layers, from the bottom up, given the training rows and `self.schema_`."""
        layers = self.layers
        if not isinstance(layers, list | tuple) or not layers or not all(isinstance(x, EnergyModel) for x in layers):
            raise ValueError(
                "layers must be a list of energy models, such as [zoo.MultiViewHarmonium(), mvh.EnergyModel(Wings)];"
                f" got {layers!r}."
            )
        for i, layer in enumerate(layers):
            if getattr(layer, "_sequential", False):
                raise ValueError(f"Layer {i + 1} models rows in time order, which a stack can't. Fit it on its own.")
            for name, default in _OF_THE_STACK.items():
                if getattr(layer, name) is not default:
                    raise ValueError(
                        f"Layer {i + 1} sets {name}, which belongs to the stack. Pass it to Stack instead."
                    )
        return layers

    def _fine_tuning_epochs(self, data: Encoded) -> float | None:
        """What `fine_tune=True` means: a number of epochs, or None to stop early."""
        return None

    def _train_config(self, default: TrainConfig) -> TrainConfig:
        """This model's settings for fine-tuning, given the engine's."""
        return default

    # Fitting.

    def _fit(self, data: Encoded) -> None:
        """Split the rows, pretrain greedily, fine-tune, and refit on all rows."""
        templates = self._checked_templates(data)
        checkpoint = Checkpoint(self.checkpoint, self, data)
        self._tuned = bool(self.fine_tune)
        self.history_: dict[str, np.ndarray] = {}

        def pretrain_on(rows: Encoded, section: Checkpoint) -> Pretrained:
            return pretrain(templates, self.schema_, rows, self.seed_, section, self.progress, self.devices)

        if not self._tuned:
            greedy = pretrain_on(data, checkpoint)
            self._finish(greedy, stacked_energy(greedy.levels, self.schema_.stems), data)
            return

        # Split. Pretraining must not see the held-out rows either, or they would favour taking no steps.
        epochs = self._fine_tuning_epochs(data) if isinstance(self.fine_tune, bool | np.bool_) else self.fine_tune
        split = validation_split(self.schema_, data, self.seed_, _LONGEST_RUN) if epochs is None else NO_SPLIT
        held_out = split.scored_rows(data) if len(split.held) else None

        # Pretrain.
        greedy = pretrain_on(split.training_rows(data), checkpoint.within("first"))
        weight = self._initial_top_down_weight(greedy, held_out)
        stacked = stacked_energy(greedy.levels, self.schema_.stems, weight)

        # Fine-tune.
        sweeps = TUNED_SWEEPS if self.sweeps is None or self.inference == "gibbs" else self.sweeps
        config = self._train_config(fine_tuning_config(stacked, greedy.quality, sweeps, epochs))
        section = checkpoint.within("fine-tuning")
        fitting = Fitting(self.schema_, data, config, self.seed_, section, self.progress, self.devices)
        if held_out is None:
            stacked, self.history_ = fitting.train(stacked)
            self._finish(greedy, stacked, data)
            return
        stopped = fitting.stop_early(stacked, split, self._validate)
        self.history_ = stopped.history
        self._check_views(stopped.model, held_out)

        # Refit on all rows.
        if stopped.is_repeated:
            greedy = pretrain_on(data, checkpoint.within("again"))
            stacked = stacked_energy(greedy.levels, self.schema_.stems, weight)
        self._finish(greedy, fitting.refit(stopped, stacked), data)

    def _checked_templates(self, data: Encoded) -> LayerTemplates:
        """The layers, with every argument checked before any of them is trained."""
        self._check_inference()
        templates = self._layer_templates(data)
        tune = self.fine_tune
        if not isinstance(tune, bool | np.bool_) and not (isinstance(tune, numbers.Real) and 0 <= tune < math.inf):
            raise ValueError(f"fine_tune must be True, False or a number of epochs; got {tune!r}.")
        for i, layer in enumerate(templates):
            if isinstance(layer, EnergyModel):
                with naming_layer(i):
                    check_settings(layer)
        return templates

    def _initial_top_down_weight(self, greedy: Pretrained, held_out: Data | None) -> float:
        """The weight of each level above from which fine-tuning begins: the best on the held-out rows."""
        stems = self.schema_.stems
        obstacle = stacked_energy(greedy.levels, stems).obstacle()
        if obstacle:
            raise ValueError(
                f"Fine-tuning differentiates through mean field, which needs a closed form. {obstacle}. Set"
                " fine_tune=False."
            )
        if held_out is None or len(greedy.levels) == 1:
            return TOP_DOWN_WEIGHTS[0]
        return max(TOP_DOWN_WEIGHTS, key=lambda w: self._validate(stacked_energy(greedy.levels, stems, w), held_out))

    def _finish(self, greedy: Pretrained, stacked: StackedEnergy, data: Encoded) -> None:
        """Keep the trained energies in their layers, and warn of a stack that predicts badly."""
        self._levels = greedy.levels
        self._tower = stacked
        for model, part in zip((model for level in self._levels for model in level), stacked.parts, strict=True):
            model.energy_ = part.energy
        gibbs, _ = self._method()
        # Sampling is too slow to check every fit by, and it is class probabilities that a layer above can ruin.
        has_classes = any(family.n_values for family in self.schema_.blocks.values())
        if "validation_score" in self.history_:
            diagnostics.check_skill(self.history_["validation_score"].max())
        elif len(self._levels) > 1 and (has_classes or not gibbs):
            self._check_views(stacked, data.sample(128), "its own training", self.inference)
        # Private units may have nothing in common, so an upper layer that finds nothing is no cause for alarm.
        for level, message in greedy.warnings:
            if level or len(self.history_.get("step", ())):
                self.notes_.append(message)
            else:
                warnings.warn(message, FitWarning, stacklevel=5)

    def _validate(self, tower: StackedEnergy, held: Data) -> float:
        return float(np.nan_to_num(scoring.skill(self._trial(tower, None), held)))

    def _check_views(
        self, tower: StackedEnergy, rows: Data, which: str = "held-out", inference: str | None = None
    ) -> None:
        diagnostics.check_views(scoring.excess_losses(self._trial(tower, inference), rows), which)

    def _trial(self, tower: StackedEnergy, inference: str | None) -> "Stack":
        """A copy of the stack with this tower and this inference, which gives no warnings."""
        trial = copy.copy(self)
        trial._quiet, trial._tower, trial.inference = True, tower, inference
        trial.sweeps = None if self.inference == "gibbs" and inference is None else self.sweeps
        return trial

    # Saving.

    def __getstate__(self) -> dict[str, Any]:
        return without_optimizers(super().__getstate__())

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        trust = [np.asarray(part.trust[...]) for part in self._tower.parts if part.links]
        return {"levels": self._levels, "trust": trust, "tuned": self._tuned, "history": self.history_}, {}

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._levels, self._tuned, self.history_ = meta["levels"], meta["tuned"], meta["history"]
        self._tower = stacked_energy(self._levels, self.schema_.stems)
        for part, trust in zip((part for part in self._tower.parts if part.links), meta["trust"], strict=True):
            part.trust[...] = jnp.asarray(trust)
