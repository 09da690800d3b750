"""Where a fitted model answers questions."""

from typing import Any

import jax

from mvh.inference.placement import Model, replicated
from mvh.training.sharding import chosen_devices


def on_devices(model: Model, devices: Any) -> Model:
    """An energy or a stack, placed so that inference shards its rows over this process's share of `devices`.

    A fitted model is tied to no device. If it was loaded where these don't exist, it answers on the default one.
    """
    try:
        chosen = chosen_devices(devices)
    except ValueError:
        return model
    local = [device for device in chosen if device.process_index == jax.process_index()]
    return model if local == jax.local_devices()[:1] and jax.default_device.value is None else replicated(model, local)
