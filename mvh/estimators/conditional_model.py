"""A stack whose layers are all conditioned on the same views: which views, how large, and how it is trained."""

import dataclasses
import numbers
from typing import Any, ClassVar

from mvh.energies.base import Energy
from mvh.estimators.deep_model import TRAINING, DeepModel
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.limits import UnsuitableDataError
from mvh.estimators.recipes import Recipe
from mvh.estimators.stack_levels import Plan, naming_layer
from mvh.families.base import positive_integer
from mvh.inference.tower import Tower
from mvh.training.contrastive import CD
from mvh.training.fine_tuning import TowerPrediction

MOST_LANDMARKS = 8192
_USUAL_LANDMARKS = 5120
_GREEDY_STEPS, _RATE = 200, 1e-3


class ConditionalModel(DeepModel):
    """Its `Energy` takes `inputs`, `network`, `n_landmarks`, `n_shared` and `n_private`."""

    Energy: ClassVar[type[Energy]]
    inputs: Any
    network: Any
    n_landmarks: int | None

    def _plan(self, rows: int) -> Plan:
        layers, given = [], {"inputs": self._input_blocks()}
        for i, settings in enumerate(self._per_layer("n_shared", "n_private", "network", *TRAINING)):
            options = given | {"network": settings.pop("network"), "n_landmarks": 0 if i else self._landmarks(rows)}
            with naming_layer(i):
                for name, usual in (("n_shared", 64), ("n_private", 32)):
                    size = settings.pop(name)
                    options[name] = usual // (2 if rows < 500 else 1) if size is None else positive_integer(size, name)
            if self.fine_tune and all(value is None for value in settings.values()):
                # Greedy training need only give fine-tuning a start.
                settings |= {"trainer": CD(), "epochs": _GREEDY_STEPS * min(100, rows) / rows}
            if settings["optimizer"] is None and settings["learning_rate"] is None:
                settings["learning_rate"] = _RATE / 3
            layers.append(EnergyModel(self.Energy, options=options, **settings))
        return layers

    def _input_blocks(self) -> list[str]:
        schema, asked = self.schema_, self.inputs
        if len(schema.groups) < 2:
            raise UnsuitableDataError(
                f"{type(self).__name__} needs an input view and an output view. For one, use RDBN."
            )
        if asked is None:
            asked = [view for view in schema.groups if view != schema.target][: 1 if schema.target is None else None]
        views = {schema.view_name(view) for view in (asked if isinstance(asked, list | tuple | set) else [asked])}
        if schema.target in views:
            raise ValueError(
                f"The target {schema.target!r} is among the inputs, which are never predicted. Take it out."
            )
        if not 0 < len(views) < len(schema.groups):
            raise ValueError(f"inputs must name some of the views {list(schema.groups)}, but not all; got {asked!r}.")
        return [block for view, blocks in schema.groups.items() if view in views for block in blocks]

    def _landmarks(self, rows: int) -> int:
        """By default a round number, so that data of about one size share compiled code."""
        n = self.n_landmarks
        if n is None:
            own = any(layer["network"] is not None for layer in self._per_layer("network"))
            return 0 if own else min(-(-rows // 256) * 256, _USUAL_LANDMARKS)
        if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 0 <= n <= MOST_LANDMARKS:
            raise ValueError(f"n_landmarks must be a whole number from 0 to {MOST_LANDMARKS:,}, or None; got {n!r}.")
        return int(n)

    def _tuning_recipe(self, tower: Tower, sweeps: int, epochs: float | None) -> Recipe:
        recipe = super()._tuning_recipe(tower, sweeps, epochs)
        if self._landmarks(1) == 0:
            return dataclasses.replace(recipe, rate=3 * _RATE)
        # Radial layers leave only small corrections to learn. With noise, they wouldn't know a training row for one.
        trainer = TowerPrediction(sweeps=sweeps, entries=0.25, noise=0.0)
        return dataclasses.replace(recipe, trainer=trainer, rate=_RATE, least_steps=150)
