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


def usual_width(data: Data) -> int:
    """How many binary hidden units this many rows can train."""
    rows = len(next(iter(data.values())))
    return 32 if rows < 300 else 128 if rows < 3000 else 256


class PredictiveModel(EnergyModel):
    """A model trained by multi-prediction with some likelihood mixed in, whatever the number of views."""

    def _sizes(self, **defaults: int) -> dict[str, Any]:
        """The constructor's arguments of these names, checked, with the defaults for those left out."""
        given = {name: getattr(self, name) for name in defaults}
        return {name: defaults[name] if n is None else positive_integer(n, name) for name, n in given.items()}

    def _recipe(self, energy: Energy, data: Data) -> Recipe:
        recipe = default_recipe(energy, len(self.schema_.groups), started=False)
        return dataclasses.replace(recipe, trainer=MultiPrediction(likelihood=PCD()), prior=100.0)
