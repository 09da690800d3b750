"""What the zoo's variants share: they start from random weights, and learn to predict part of a row from the rest."""

import dataclasses
from typing import Any

from mvh.energies.base import Energy
from mvh.estimators.base import Data
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.recipes import Recipe, default_recipe
from mvh.families.base import positive_integer
from mvh.training.contrastive import PCD
from mvh.training.prediction import MultiPrediction

MOST_STEPS = 3000


def usual_width(data: Data) -> int:
    """How many binary hidden units this many rows can train, in a few minutes at most."""
    return 32 if len(next(iter(data.values()))) < 300 else 128


class PredictiveModel(EnergyModel):
    """A model trained by multi-prediction with some likelihood mixed in, whatever the number of views."""

    def _sizes(self, **defaults: int) -> dict[str, Any]:
        """The constructor's arguments of these names, checked, with the defaults for those left out."""
        given = {name: getattr(self, name) for name in defaults}
        return {name: defaults[name] if n is None else positive_integer(n, name) for name, n in given.items()}

    def _recipe(self, energy: Energy, data: Data) -> Recipe:
        recipe = default_recipe(energy, len(self.schema_.groups), started=False)
        trainer, steps = MultiPrediction(likelihood=PCD()), min(recipe.most_steps, MOST_STEPS)
        return dataclasses.replace(recipe, trainer=trainer, prior=100.0, most_steps=steps)
