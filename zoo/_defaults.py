"""What the zoo's variants share: they start from random weights, and learn to predict part of a row from the rest.

What the zoo's stacks share: settings given for each layer, and defaults chosen from the data.
"""

import dataclasses
from typing import Any

import optax

from mvh._encoded import Data
from mvh.energies.base import Energy
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.fitting import TrainConfig, default_config
from mvh.estimators.settings import NotSaved
from mvh.estimators.stack import Stack
from mvh.estimators.stack_training import naming_layer
from mvh.families.base import positive_integer
from mvh.training.contrastive import CD, PCD
from mvh.training.prediction import MultiPrediction
from mvh.zoo.factor_mixture.energy import n_classes, suits_factors
from mvh.zoo.factor_mixture.model import FACTOR_FAMILIES, hidden_units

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

    def _recipe(self, energy: Energy, data: Data) -> TrainConfig:
        recipe = default_config(energy, len(self.schema_.groups), started=False)
        trainer, steps = MultiPrediction(likelihood=PCD()), min(recipe.most_steps, MOST_STEPS)
        return dataclasses.replace(recipe, trainer=trainer, prior=100.0, most_steps=steps)


DEPTH = 2
TRAINING = ("trainer", "epochs", "batch_size", "learning_rate", "optimizer")

_LEAST_ROWS_FOR_BINARY = 1000
_FEWEST_UNITS, _MOST_UNITS = 32, 512
_PRETRAINING_STEPS = 200


class DeepModel(Stack):
    """A stack whose layers are made from its own arguments. Each is one value for all layers, or a tuple of them."""

    def _per_layer(self, *names: str) -> list[dict[str, Any]]:
        """Each layer's value of these arguments."""
        given = {name: getattr(self, name) for name in names}
        # An Optax transformation is a subclass of tuple.
        lengths = {name: len(value) for name, value in given.items() if type(value) in (tuple, list)}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ValueError(f"Each tuple needs one entry for each hidden layer, but {found}.")
        return [
            {name: value[i] if name in lengths else value for name, value in given.items()}
            for i in range(max(lengths.values(), default=DEPTH))
        ]

    def _settings(self, rows: int, *sizes: str) -> list[dict[str, Any]]:
        """Each layer's arguments, for a stack of harmoniums."""
        layers = self._per_layer(*sizes, "hidden_family", *TRAINING)
        family = "bernoulli" if self._suits_binary_units(rows) else None
        for i, layer in enumerate(layers):
            with naming_layer(i):  # Now, rather than after the layers below have been trained.
                size = 1 if layer[sizes[0]] is None else positive_integer(layer[sizes[0]], sizes[0])
                hidden_units("gaussian" if layer["hidden_family"] is None else layer["hidden_family"], size)
            # Above binary units the views are binary, so a layer follows the one below.
            layer["hidden_family"] = layer["hidden_family"] or family
            started = layer["hidden_family"] in (None, *FACTOR_FAMILIES)
            family = None if started else "bernoulli"
            if not started and layer[sizes[0]] is None:
                layer[sizes[0]] = max(min(rows // 10, _MOST_UNITS) // (4 if i and len(sizes) > 1 else 1), _FEWEST_UNITS)
            if self.fine_tune and all(layer[name] is None for name in TRAINING):
                # Greedy training need only give fine-tuning a start.
                layer["epochs"] = 0 if started else _PRETRAINING_STEPS * min(100, rows) / rows
                layer["trainer"] = None if started else CD()
        return layers

    def _suits_binary_units(self, rows: int) -> bool:
        """Counts can't have unbounded private units; and with enough rows, binary ones suit wide discrete views."""
        schema, blocks = self.schema_, self.schema_.blocks.values()
        target = [] if schema.target is None else [schema.blocks[name] for name in schema.groups[schema.target]]
        discrete = sum(f.size for f in blocks if f.discrete) - (n_classes(target[0]) if len(target) == 1 else 0)
        wide = discrete >= 50 and 3 * discrete >= schema.size and rows >= _LEAST_ROWS_FOR_BINARY
        return wide or not all(map(suits_factors, blocks))

    def __getstate__(self) -> dict[str, Any]:
        def saved(value: Any) -> Any:
            if isinstance(value, optax.GradientTransformation):  # Its closures don't pickle.
                return NotSaved(type(value).__name__)
            return type(value)(map(saved, value)) if type(value) in (tuple, list) else value

        state = dict(super().__getstate__())
        return state | {"optimizer": saved(state["optimizer"])}
