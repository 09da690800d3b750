"""Energy models on top of each other."""

import copy
import functools
import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from mvh.data.containers import Name
from mvh.errors import FitWarning
from mvh.estimators import diagnostics, scoring
from mvh.estimators.base import Data
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.recipes import Recipe, check_settings
from mvh.estimators.stack_candidates import score_candidates
from mvh.estimators.stack_levels import Level, Plan, links_of, naming_layer, tower_of, train_greedily
from mvh.estimators.stack_queries import TUNED_SWEEPS, StackQueries
from mvh.estimators.stack_tuning import FineTuning, tuning_recipe
from mvh.families.base import positive_integer
from mvh.inference.tower import Tower
from mvh.training.starts.marginals import spaced_rows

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

    # Fitting.

    def _plan(self, rows: int) -> Plan:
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

    def _fit(self, data: Data) -> None:
        self._check_inference()
        tune, plan = self.fine_tune, self._plan(len(next(iter(data.values()))))
        if not isinstance(tune, bool | np.bool_) and not (isinstance(tune, numbers.Real) and 0 <= tune < math.inf):
            raise ValueError(f"fine_tune must be True, False or a number of epochs; got {tune!r}.")
        for i, layer in enumerate(plan):  # Before the layers below have been trained.
            if isinstance(layer, EnergyModel):
                with naming_layer(i):
                    check_settings(layer)
        checkpoint, self._tuned = Checkpoint(self.checkpoint, self, data), bool(tune)
        self.history_: dict[str, np.ndarray] = {}
        doubts: list[tuple[int, str]] = []

        def greedy(rows: Data, checkpoint: Checkpoint) -> list[Level]:
            levels, doubts[:] = train_greedily(
                plan, self.schema_, rows, self.seed_, checkpoint, self.progress, self.devices
            )
            return levels

        if tune:
            epochs = self._tuning_epochs(data) if isinstance(tune, bool | np.bool_) else tune
            sweeps = TUNED_SWEEPS if self.sweeps is None or self.inference == "gibbs" else self.sweeps
            recipe = functools.partial(self._tuning_recipe, sweeps=sweeps, epochs=epochs)
            tuning = FineTuning(
                self.schema_, data, greedy, recipe, self._validate, checkpoint, self.devices, self._check_views
            )
            self._levels, self._tower, self.history_ = tuning.run(epochs is None, self.seed_, self.progress)
            if "validation_score" in self.history_:
                diagnostics.check_skill(self.history_["validation_score"].max())
        else:
            self._levels = greedy(data, checkpoint)
            self._tower = tower_of(self._levels, self.schema_.stems)
        gibbs, _ = self._method()
        # Sampling is too slow to check every fit by, and it is probabilities that a layer above can ruin.
        has_classes = any(family.n_values for family in self.schema_.blocks.values())
        if "validation_score" not in self.history_ and len(self._levels) > 1 and (has_classes or not gibbs):
            self._check_views(self._tower, spaced_rows(data, 128), "its own training", self.inference)
        # Private units may have nothing in common, so an upper layer that finds nothing is no cause for alarm.
        for level, doubt in doubts:
            if level or len(self.history_.get("step", ())):
                self.notes_.append(doubt)
            else:
                warnings.warn(doubt, FitWarning, stacklevel=4)

    def _tuning_epochs(self, data: Data) -> float | None:
        """What `fine_tune=True` means: None to stop early."""
        return None

    def _tuning_recipe(self, tower: Tower, sweeps: int, epochs: float | None) -> Recipe:
        return tuning_recipe(tower, sweeps, epochs)

    def _validate(self, tower: Tower, held: Data) -> float:
        return float(np.nan_to_num(scoring.skill(self._trial(tower, None), held)))

    def _check_views(self, tower: Tower, rows: Data, which: str = "held-out", inference: str | None = None) -> None:
        diagnostics.check_views(scoring.excess_losses(self._trial(tower, inference), rows), which)

    def _trial(self, tower: Tower, inference: str | None) -> "Stack":
        """A copy of the stack with this tower and this inference, which gives no warnings."""
        trial = copy.copy(self)
        trial._quiet, trial._tower, trial.inference = True, tower, inference
        trial.sweeps = None if self.inference == "gibbs" and inference is None else self.sweeps
        return trial

    # Saving.

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        trust = [np.asarray(part.trust[...]) for part in self._tower.parts if part.links]
        return {"levels": self._levels, "trust": trust, "tuned": self._tuned, "history": self.history_}, {}

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._levels, self._tuned, self.history_ = meta["levels"], meta["tuned"], meta["history"]
        self._tower = tower_of(self._levels, self.schema_.stems)
        for part, trust in zip((part for part in self._tower.parts if part.links), meta["trust"], strict=True):
            part.trust[...] = jnp.asarray(trust)
