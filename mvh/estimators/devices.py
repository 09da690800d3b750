"""Where a model is initialised, and where it answers questions once it is fitted."""

import contextlib
from typing import Any

import jax

from mvh.inference.placement import Model, replicated
from mvh.training.sharding import chosen_devices


def on_first_device(devices: Any) -> contextlib.AbstractContextManager[Any]:
    """Make this process's first of `devices` the default one, for work that isn't sharded, such as an initialiser's."""
    local = [device for device in chosen_devices(devices) if device.process_index == jax.process_index()]
    return jax.default_device(local[0]) if local else contextlib.nullcontext()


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
