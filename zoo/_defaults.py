"""Defaults that several models of the zoo share: sizes, training settings, and the layers of the stacks."""

import dataclasses
from typing import Any

from mvh import CD, EnergyModel, Stack
from mvh.extend import Schema, TrainConfig, naming_layer, positive_integer
from mvh.zoo._harmoniums import FACTOR_FAMILIES, hidden_units
from mvh.zoo.factor_mixture.energy import n_classes, suits_factors

MOST_STEPS = 3000
DEPTH = 2
TRAINING = ("trainer", "epochs", "batch_size", "learning_rate", "optimizer")
"""The arguments of a stack that are passed on to its layers, for greedy training."""

_LEAST_ROWS_FOR_BINARY = 1000
_FEWEST_UNITS = 32
_MOST_UNITS = 512
_PRETRAINING_STEPS = 200


def usual_width(n_rows: int) -> int:
    """How many binary hidden units this many rows can train, in a few minutes at most."""
    return 32 if n_rows < 300 else 128


def sizes_of(model: EnergyModel, **defaults: int) -> dict[str, Any]:
    """The model's arguments of these names, checked, with the defaults for those left out."""
    given = {name: getattr(model, name) for name in defaults}
    return {name: defaults[name] if n is None else positive_integer(n, name) for name, n in given.items()}


def by_prediction(model: EnergyModel, default: TrainConfig) -> TrainConfig:
    """Train by multi-prediction whatever the number of views, for a few minutes at most."""
    config = default.by_prediction(len(model.schema_.groups))
    return dataclasses.replace(config, most_steps=min(default.most_steps, MOST_STEPS))


def brief_pretraining(n_rows: int) -> dict[str, Any]:
    """A layer's training arguments where fine-tuning follows, so that greedy training need only initialise it."""
    return {"trainer": CD(), "epochs": _PRETRAINING_STEPS * min(100, n_rows) / n_rows}


def per_layer(stack: Stack, *names: str) -> list[dict[str, Any]]:
    """Each layer's value of these arguments of a stack. Each is one value for all layers, or a tuple of them."""
    given = {name: getattr(stack, name) for name in names}
    # An Optax transformation is a subclass of tuple.
    lengths = {name: len(value) for name, value in given.items() if type(value) in (tuple, list)}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"Each tuple needs one entry for each hidden layer, but {found}.")
    return [
        {name: value[i] if name in lengths else value for name, value in given.items()}
        for i in range(max(lengths.values(), default=DEPTH))
    ]


def harmonium_layers(stack: Stack, n_rows: int, width: str, *other_sizes: str) -> list[dict[str, Any]]:
    """Each layer's arguments, for a stack of harmoniums. `width` names the one that sizes the shared block."""
    layers = per_layer(stack, width, *other_sizes, "hidden_family", *TRAINING)
    family = "bernoulli" if _suits_binary_units(stack.schema_, n_rows) else None
    for i, layer in enumerate(layers):
        with naming_layer(i):  # Now, rather than after the layers below have been trained.
            size = 1 if layer[width] is None else positive_integer(layer[width], width)
            hidden_units("gaussian" if layer["hidden_family"] is None else layer["hidden_family"], size)
        # Above binary units the views are binary, so a layer follows the one below.
        layer["hidden_family"] = layer["hidden_family"] or family
        has_factors = layer["hidden_family"] in (None, *FACTOR_FAMILIES)
        family = None if has_factors else "bernoulli"
        if not has_factors and layer[width] is None:
            layer[width] = max(min(n_rows // 10, _MOST_UNITS) // (4 if i and other_sizes else 1), _FEWEST_UNITS)
        if stack.fine_tune and all(layer[name] is None for name in TRAINING):
            layer |= {"epochs": 0} if has_factors else brief_pretraining(n_rows)
    return layers


def _suits_binary_units(schema: Schema, n_rows: int) -> bool:
    """Counts can't have unbounded private units; and with enough rows, binary ones suit wide discrete views."""
    blocks = schema.blocks.values()
    target = [] if schema.target is None else [schema.blocks[name] for name in schema.groups[schema.target]]
    discrete = sum(f.size for f in blocks if f.discrete) - (n_classes(target[0]) if len(target) == 1 else 0)
    wide = discrete >= 50 and 3 * discrete >= schema.size and n_rows >= _LEAST_ROWS_FOR_BINARY
    return wide or not all(map(suits_factors, blocks))
