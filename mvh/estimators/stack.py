"""Energy models on top of each other, as one estimator. `stack_training.py` has the steps of its fit."""

import copy
import math
import numbers
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from mvh._encoded import Data, Encoded
from mvh.data.containers import Name
from mvh.errors import FitWarning
from mvh.estimators import checks, covariates, queries, scoring
from mvh.estimators.base import Estimator
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.covariates import Adjustment
from mvh.estimators.devices import on_devices
from mvh.estimators.energy_model import SWEEPS, EnergyModel
from mvh.estimators.fitting import NO_SPLIT, Fitting, validation_split
from mvh.estimators.settings import digest_of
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
from mvh.estimators.train_config import TrainConfig, without_optimizers
from mvh.families.base import positive_integer
from mvh.inference.posterior import GIBBS_SWEEPS, Moments, StackedPosterior, choose_method, posterior_for
from mvh.inference.rows import Rows
from mvh.inference.stacked import StackedEnergy, log_weights
from mvh.schema import limits

TUNED_SWEEPS = 3
"""The default number of mean-field sweeps in a fine-tuned stack."""

_LONGEST_RUN = 16
"""The most consecutive rows of a series that are held out together."""
_OF_THE_STACK = {
    "inference": None,
    "covariates": None,
    "families": None,
    "scale": True,
    "target": None,
    "devices": None,
    "checkpoint": None,
}
"""The arguments that only the stack may set, and the defaults that its layers must keep."""


class Stack(Estimator):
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
        covariates: as in `EnergyModel`. Their effect is taken out in the bottom layer.

    Examples:
        >>> from mvh import zoo
        >>> rng = np.random.default_rng(0)
        >>> cause = rng.normal(size=(200, 1))
        >>> views = {name: cause + 0.3 * rng.normal(size=(200, 4)) for name in ("a", "b")}
        >>> layers = [zoo.MultiViewHarmonium(2, 1), zoo.MultiViewHarmonium(1, 0)]
        >>> stack = Stack(layers, random_state=0).fit(views)
        >>> stack.predict({"a": views["a"][:5]}, "b").shape
        (5, 4)
    """

    _streams = True
    _takes_validation = True

    _levels: list[Level]
    """The fitted models of each level."""
    _tower: StackedEnergy
    """Their energies, joined for inference."""
    _tuned: bool
    _adjustment: Adjustment | None = None

    def __init__(
        self,
        layers: Sequence[EnergyModel],
        *,
        inference: str | None = None,
        sweeps: int | None = None,
        fine_tune: bool | float = False,
        devices: Any = None,
        checkpoint: Any = None,
        covariates: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.layers = layers
        self.inference = inference
        self.sweeps = sweeps
        self.fine_tune = fine_tune
        self.devices = devices
        self.checkpoint = checkpoint
        self.covariates = covariates

    @property
    def _takes_levels(self) -> bool:  # type: ignore[override]
        """Whether the bottom layer takes ordinal columns as levels. The zoo's stacks are made of layers that do."""
        layers = vars(self).get("layers")
        return getattr(layers[0], "_takes_levels", True) if isinstance(layers, list | tuple) and layers else True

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
        weights = []
        for level in self._levels[:-1]:
            by_view: dict[Name, float] = {}
            for model in level:
                views = links_of(model, self.schema_.stems)
                by_view.update(zip(views, next(parts).trust[...].tolist(), strict=True))
            weights.append(by_view)
        return weights

    def truncate(self, depth: int) -> "Stack":
        """A fitted `Stack` of the lowest `depth` layers, as they are now. Nothing is trained again."""
        kept = self.layers_[: positive_integer(depth, "depth")]
        if depth > len(kept) or any(isinstance(layer, dict) for layer in kept):
            raise ValueError(
                f"depth must be at most {len(self._levels)}, and each layer must be one model of all views."
            )
        lower = Stack([])
        inherited = {name: value for name, value in self.get_params(deep=False).items() if name in lower.get_params()}
        lower.set_params(**inherited | {"layers": clone(kept), "checkpoint": None})
        lower.schema_ = self.schema_
        lower.notes_ = list(self.notes_)
        lower.seed_ = self.seed_
        meta, _ = self._state()
        lower._restore(meta | {"levels": copy.deepcopy(self._levels[:depth]), "trust": meta["trust"][: depth - 1]}, {})
        return lower

    def score_candidates(self, X: Any, view: Name | None = None) -> Any:
        """`log p(view | the other views, the view's private units)` in the bottom layer, plus a constant.

        This is equation 31 of Kang and Choi (2011). The private units come from the layers above, given the other
        views alone; in a stack of one layer they are summed out, like the shared ones. The constant depends on the
        other views, so compare only rows in which those are the same.

        Args:
            X: complete rows, each with one candidate for the view.
            view: the view that the candidates are for. The default is the target.

        Returns:
            One score for each row: a Series if the rows have ids, and otherwise an array.
        """
        schema = self._schema
        name = self._wanted(view)
        if name in self._input_views():
            raise NotImplementedError(
                f"The view {name!r} is an input, so this stack has no distribution for it. An RDBN has."
            )
        blocks = schema.groups[name]
        source = self._read(X)
        index, layer = next((i, x) for i, x in enumerate(self._tower.parts) if blocks[0] in x.energy.visible)
        clamped = next((link.private for link in layer.links if link.view == blocks), ())
        summed = tuple(block for block in layer.energy.hidden if block not in clamped)

        def of_chunk(data: Data) -> np.ndarray:
            state = self._adjusted(data | self._complete_blocks(data, layer.fill.keys()))
            state = {block: np.nan_to_num(state[block]) for block in layer.fill}
            if clamped:
                means = self._layer_means(scoring.hide(data, blocks))[index]
                state |= {block: means[block] for block in clamped}
            try:
                return self._finite(np.asarray(log_weights(layer.energy, summed, state), np.float64))
            except ValueError as error:
                raise ValueError(f"{error} Give the bottom layer Bernoulli hidden units.") from None

        values = limits.gathered(map(of_chunk, self._parts(source)), source.n_rows)
        return values if source.ids is None else pd.Series(values, source.ids, name="log_weight")

    def _complete_blocks(self, data: Data, blocks: Collection[str]) -> Data:
        """These blocks, which must have no missing value. Columns that aren't modelled take their training means."""
        complete = {}
        for name, encoding in self.schema_.views.items():
            for block in encoding.blocks.keys() & blocks:
                positions = encoding.positions[block]
                missing = np.isnan(data[block])
                if missing.reshape(len(missing), len(positions), -1)[:, encoding.modelled[positions]].any():
                    raise ValueError(f"score_candidates needs complete rows, and view {name!r} has gaps. Impute them.")
                complete[block] = np.where(missing, self.schema_.means[block], data[block])
        return complete

    # Inference.

    def _check_inference(self) -> None:
        if self.inference not in (None, "mean_field", "gibbs"):
            raise ValueError(f"inference must be 'mean_field', 'gibbs' or None; got {self.inference!r}.")
        if self.sweeps is not None:
            positive_integer(self.sweeps, "sweeps")

    def _posterior(self) -> StackedPosterior:
        self._check_inference()
        return self._posterior_of(on_devices(self._tower, self.devices), self.inference, self.sweeps)

    def _posterior_of(self, energy: StackedEnergy, inference: str | None, sweeps: int | None) -> StackedPosterior:
        """The posterior of this or a candidate energy, with the defaults for the settings that are None."""
        method = choose_method(energy, inference)
        default = GIBBS_SWEEPS if method == "gibbs" else TUNED_SWEEPS if self._tuned else SWEEPS
        return posterior_for(energy, self.schema_.means, sweeps=int(sweeps or default), inference=method)

    def _adjusted(self, data: Data) -> Data:
        """Some rows as the bottom layer sees them, which is with the effects of any covariates removed."""
        return covariates.adjusted(self, data)

    def _moments_of(self, data: Data, names: tuple[str, ...], variance: bool) -> Moments:
        posterior = self._posterior()
        found = covariates.conditioned(self, posterior).moments(data, names, variance=variance)
        self._check_answer(data, found.change, posterior.sweeps)
        return found

    def _layer_means(self, data: Data) -> list[Rows]:
        posterior = self._posterior()
        means, change = posterior.layer_means(self._adjusted(data))
        self._check_answer(data, change, posterior.sweeps)
        return means

    def _check_answer(self, data: Data, change: np.ndarray, sweeps: int) -> None:
        """Warn of missing inputs, and of mean field that has not converged."""
        queries.warn_of_missing_inputs(self.schema_, self._tower.inputs, data)
        if not self._tuned:  # A fine-tuned stack has learned to answer in its number of sweeps.
            checks.check_convergence(change, sweeps)

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        input_variances = self._levels[0][0]._input_variances if self._tower.inputs else {}
        input_variances = input_variances | (self._adjustment.variances if self._adjustment else {})
        return queries.predict(self._moments_of, self.schema_, input_variances, data, blocks, variance)

    def _sample(self, n: int, data: Data | None, seed: int) -> Data:
        posterior = covariates.conditioned(self, self._posterior())
        return queries.sample(posterior, self.schema_, self._tower.inputs, data, n, seed)

    def _transform(self, data: Data) -> np.ndarray:
        if not self._feature_names():
            self._unsupported("give latent features without hidden units")
        layers = zip(self._feature_sizes_by_layer(), self._layer_means(data), strict=True)
        return np.hstack([means[name].reshape(-1, size) for sizes, means in layers for name, size in sizes.items()])

    def _feature_names(self) -> list[str]:
        models = [(depth, model) for depth, level in enumerate(self._levels, 1) for model in level]
        return [
            f"_layer{depth}_".join(name.rsplit("_", 1))
            for (depth, model), sizes in zip(models, self._feature_sizes_by_layer(), strict=True)
            for name in model.schema_.feature_names(sizes)
        ]

    def _feature_sizes_by_layer(self) -> list[dict[str, int]]:
        """For each model, the sizes of those of its feature blocks that don't feed the level above."""
        models = [model for level in self._levels for model in level]
        sizes = []
        for model, layer in zip(models, self._tower.parts, strict=True):
            passed_up = {name for link in layer.links for name in link.private}
            sizes.append({name: size for name, size in model._feature_sizes().items() if name not in passed_up})
        return sizes

    def _input_views(self) -> tuple[Name, ...]:
        return (*queries.input_views(self.schema_, self._tower.inputs), *self.schema_.covariates)

    def _check_inputs(self, given: Collection[Name]) -> None:
        queries.require_inputs(self, given)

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
            if layer._sequential:
                raise ValueError(f"Layer {i + 1} models rows in time order, which a stack can't. Fit it on its own.")
            if layer.warm_start:
                raise ValueError(
                    f"Layer {i + 1} sets warm_start, but a stack fits new copies of its layers. To begin from a fitted"
                    " model, make the layer mvh.EnergyModel(model.energy_)."
                )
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
        given = {"validation rows": digest_of(self._validation.values()) if self._validation else None}
        with covariates.conditioning(self, data) as rows:
            templates = self._checked_templates(rows)
            self._train(templates, rows, Checkpoint(self.checkpoint, self, data, length="fine_tune", given=given))

    def _train(self, templates: LayerTemplates, data: Encoded, checkpoint: Checkpoint) -> None:
        """Split the rows, pretrain greedily, fine-tune, and refit on all rows."""
        validation = self._validation
        self._tuned = bool(self.fine_tune)
        self.history_: dict[str, np.ndarray] = {}

        def pretrain_on(rows: Encoded, section: Checkpoint) -> Pretrained:
            return pretrain(templates, self.schema_, rows, self.seed_, section, self.progress, self.devices, validation)

        if not self._tuned:
            greedy = pretrain_on(data, checkpoint)
            self._finish(greedy, stacked_energy(greedy.levels, self.schema_.stems), data)
            return

        # Split. Pretraining must not see the held-out rows either, or they would favour taking no steps.
        epochs = self._fine_tuning_epochs(data) if isinstance(self.fine_tune, bool | np.bool_) else self.fine_tune
        holds_out = epochs is None and not validation
        split = validation_split(self.schema_, data, self.seed_, _LONGEST_RUN) if holds_out else NO_SPLIT
        held_out = split.scored_rows(data) if len(split.held) else validation if epochs is None else None

        # Pretrain.
        greedy = pretrain_on(split.training_rows(data), checkpoint.within("first"))
        weight = self._initial_top_down_weight(greedy, held_out)
        stacked = stacked_energy(greedy.levels, self.schema_.stems, weight)

        # Fine-tune.
        sweeps = TUNED_SWEEPS if self.sweeps is None or self.inference == "gibbs" else self.sweeps
        config = self._train_config(fine_tuning_config(stacked, greedy.quality, sweeps, epochs))
        section = checkpoint.within("fine-tuning")
        fitting = Fitting(
            self.schema_, data, config, self.seed_, section, self.progress, self.devices, self._validate, validation
        )
        if held_out is None:
            stacked, self.history_ = fitting.train(stacked)
            self._finish(greedy, stacked, data)
            return
        stopped = fitting.stop_early(stacked, split)
        self.history_ = stopped.history
        self._check_views(self._candidate(stopped.model), held_out, "held-out")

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
                    layer._check_settings()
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
        gibbs = self._posterior().method == "gibbs"
        # Sampling is too slow to check every fit by, and it is class probabilities that a layer above can ruin.
        has_classes = any(family.n_values for family in self.schema_.blocks.values())
        if "validation_score" in self.history_:
            checks.check_r_squared(self.history_["validation_score"].max())
        elif len(self._levels) > 1 and (has_classes or not gibbs):
            self._check_views(self._candidate(stacked, self.inference), data.sample(128), "its own training")
        # Private units may have nothing in common, so an upper layer that finds nothing is no cause for alarm.
        for level, message in greedy.warnings:
            if level or len(self.history_.get("step", ())):
                self.notes_.append(message)
            else:
                warnings.warn(message, FitWarning, stacklevel=5)

    def _validate(self, stacked: StackedEnergy, held_out: Data) -> float:
        return float(np.nan_to_num(scoring.r_squared(self._candidate(stacked), held_out)))

    def _check_views(self, candidate: queries.Candidate, rows: Data, which: str) -> None:
        checks.check_views(scoring.excess_losses(candidate, rows), which)

    def _candidate(self, stacked: StackedEnergy, inference: str | None = None) -> queries.Candidate:
        """A stack to be scored: by mean field unless told otherwise, since that is what fine-tuning trains."""
        sweeps = None if self.inference == "gibbs" and inference is None else self.sweeps
        return queries.Candidate(self.schema_, self._posterior_of(stacked, inference, sweeps), stacked.inputs)

    # Saving.

    def __getstate__(self) -> dict[str, Any]:
        return without_optimizers(super().__getstate__())

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        weights = [np.asarray(layer.trust[...]) for layer in self._tower.parts if layer.links]
        meta = {"levels": self._levels, "trust": weights, "tuned": self._tuned, "history": self.history_}
        return meta | ({"covariates": self._adjustment.state()} if self._adjustment else {}), {}

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._levels = meta["levels"]
        self._tuned = meta["tuned"]
        self._adjustment = Adjustment.from_state(meta.get("covariates"))
        self.history_ = meta["history"]
        self._tower = stacked_energy(self._levels, self.schema_.stems)
        linked = [layer for layer in self._tower.parts if layer.links]
        for layer, weights in zip(linked, meta["trust"], strict=True):
            layer.trust[...] = jnp.asarray(weights)
