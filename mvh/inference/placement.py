"""Inference on several devices: each holds all of a model's parameters, and a share of every chunk of rows.

`replicated` places a model. The loop over rows then finds that placement with `row_sharding`, and the compiler divides
the work. Rows are independent, so the devices need not communicate.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Model = TypeVar("Model")

_AXIS = "inferred_rows"


def replicated(model: Model, devices: Sequence[Any]) -> Model:
    """A copy of an energy or a stack with its arrays on each of these devices; or itself, if there are none."""
    if not devices:
        return model
    mesh = Mesh(devices, _AXIS, axis_types=(AxisType.Auto,))
    return jax.device_put(model, NamedSharding(mesh, PartitionSpec()))


def row_sharding(model: Any) -> NamedSharding | None:
    """How to divide rows among the devices of a `replicated` model. None for any other model."""
    for x in jax.tree.leaves(model)[:1]:
        sharding = getattr(x, "sharding", None)
        if isinstance(sharding, NamedSharding) and _AXIS in sharding.mesh.axis_names:
            return NamedSharding(sharding.mesh, PartitionSpec(_AXIS))
    return None
