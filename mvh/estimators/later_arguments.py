"""Constructor arguments that are newer than a checkpoint. At their defaults they are no reason to refuse it."""

import inspect
from typing import Any

_OF_EVERY_LAYER = "batch_size epochs families learning_rate optimizer random_state scale sweeps target trainer"
_RELEASED = {
    "EnergyModel": f"energy options {_OF_EVERY_LAYER}",
    "ConvolutionalHarmonium": f"filter_size n_filters n_shared stride {_OF_EVERY_LAYER}",
    "GatedHarmonium": f"n_factors n_hidden {_OF_EVERY_LAYER}",
    "MultimodalDBM": f"n_private n_shared {_OF_EVERY_LAYER}",
    "MultiViewHarmonium": f"hidden_family n_private n_shared {_OF_EVERY_LAYER}",
    "MultiWingHarmonium": f"hidden_family n_hidden {_OF_EVERY_LAYER}",
    "RBM": f"n_hidden {_OF_EVERY_LAYER}",
    "SpikeSlabHarmonium": f"n_hidden {_OF_EVERY_LAYER}",
    "CD": "k",
    "PCD": "chains k",
    "ParallelTempering": "chains k temperatures",
    "MultiPrediction": "entries likelihood noise sweeps weight",
}
"""The arguments that version 0.1.0 described, for each class that can itself be an argument. Never add to these.

A checkpoint holds only a hash of a layer's or a trainer's arguments, so it can't tell which ones it knew.
"""


def left_at_default(model: Any) -> set[str]:
    """The names of the arguments of a model or a trainer that have their default values."""
    parameters = inspect.signature(type(model).__init__).parameters
    return {
        name
        for name, value in model.get_params(deep=False).items()
        if name in parameters and _is_default(value, parameters[name].default)
    }


def unused_later_arguments(part: Any) -> set[str]:
    """The arguments that a layer or a trainer has gained since version 0.1.0, and that are at their defaults.

    The arguments that a user's own subclass adds are never among them.
    """
    for base in type(part).__mro__:
        if base.__module__.partition(".")[0] == "mvh" and base.__name__ in _RELEASED:
            later = inspect.signature(base).parameters.keys() - _RELEASED[base.__name__].split()
            return later & left_at_default(part)
    return set()


def _is_default(value: Any, default: Any) -> bool:
    """Comparing the types first keeps an array from being compared entry by entry."""
    return type(value) is type(default) and value == default
