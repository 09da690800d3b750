"""Fine-tuning a stack: greedy training gives the start, and the whole tower is then trained through its inference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from mvh._folds import Grouped, grouping_of
from mvh._streams import without
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.encoding import Data
from mvh.estimators.fitting import Fitting, History
from mvh.estimators.recipes import Recipe, decayed_adam
from mvh.estimators.schema import Schema
from mvh.estimators.stack_levels import Level, tower_of
from mvh.estimators.validation_rows import NO_SPLIT, validation_split
from mvh.families import Gaussian
from mvh.inference.tower import Tower
from mvh.training.fine_tuning import TowerPrediction

TRUSTS = (0.5, 0.0, 0.25, 0.75, 1.0)
"""Where trust may start. The first is for when no rows are held out to choose on."""

_LONGEST_RUN = 16
"""Of held-out rows in a series."""
_WORK = 3e9
"""About the most steps times weights that fine-tuning spends when its length is left to it."""


@dataclasses.dataclass
class FineTuning:
    """One stack's training on encoded data.

    Rows that are held out to stop it early are kept from greedy training too, or they would flatter the start.
    """

    schema: Schema
    data: Data
    greedy: Callable[[Data, Checkpoint], list[Level]]
    recipe: Callable[[Tower], Recipe]
    validate: Callable[[Tower, Data], float]
    checkpoint: Checkpoint
    devices: Any
    review: Callable[[Tower, Data], None]
    """Is shown the tower that early stopping chose, and the held-out rows."""

    def run(self, stops_early: bool, seed: int, progress: bool | None) -> tuple[list[Level], Tower, History]:
        """The levels, which hold the trained tower's energies; the tower; and its history."""
        split = validation_split(self.schema, self.data, seed, _LONGEST_RUN) if stops_early else NO_SPLIT
        trust, held, seen = TRUSTS[0], split.held, self.data
        if len(held):
            seen = Grouped({name: without(x, held) for name, x in seen.items()}, grouping_of(seen).without(held))
        levels = self.greedy(seen, self.checkpoint.within("first"))
        if obstacle := (first := self._tower(levels, trust)).obstacle():
            raise ValueError(
                f"Fine-tuning differentiates through mean field, which needs a closed form. {obstacle}. Set"
                " fine_tune=False."
            )
        if len(held) and len(levels) > 1:
            unseen = {name: x[split.scored] for name, x in self.data.items()}
            trust = max(TRUSTS, key=lambda trust: self.validate(self._tower(levels, trust), unseen))

        def start(rows: np.ndarray | None) -> Tower:
            nonlocal levels
            if rows is None and len(held):
                levels = self.greedy(self.data, self.checkpoint.within("again"))
            return self._tower(levels, trust)

        recipe, checkpoint = self.recipe(first), self.checkpoint.within("fine-tuning")
        fitting = Fitting(
            self.schema,
            self.data,
            recipe,
            seed,
            checkpoint,
            progress,
            start,
            self.validate,
            self.review,
            split,
            self.devices,
        )
        tower, history = fitting.run()
        for model, part in zip((model for level in levels for model in level), tower.parts, strict=True):
            model.energy_ = part.energy
        return levels, tower, history

    def _tower(self, levels: list[Level], trust: float) -> Tower:
        return tower_of(levels, self.schema.stems, trust)


def tuning_recipe(tower: Tower, sweeps: int, epochs: float | None) -> Recipe:
    """Factors that were started from the data need small steps, if any. Other units need noise and weight decay."""
    started = hasattr(tower.parts[0].energy, "factors")
    gaussian = all(isinstance(family, Gaussian) for family in tower.visible.values())
    weights = sum(x.size for x in jax.tree.leaves(nnx.state(tower, nnx.Param)))
    return Recipe(
        TowerPrediction(sweeps=sweeps, entries=0.25 if started else 0.1, noise=0.0 if started else 0.3),
        decayed_adam(0.0 if started else 0.1),
        rate=(1e-4 if gaussian else 1e-3) if started else 1e-2,
        average=True,
        batch_size=100,
        epochs=epochs,
        least_steps=50 if started else 300,
        most_steps=int(np.clip(_WORK / weights / (6 if started else 1), 300, 20_000)),
    )
