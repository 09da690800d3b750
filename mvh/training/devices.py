"""The `devices` argument."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

Devices = tuple[Any, ...]
"""JAX devices, in the order of their processes. Empty for the default device alone."""

_FORMS = "devices must be None, a number of devices, a list from jax.devices(), or 'all'"


def chosen_devices(devices: Any) -> Devices:
    """What the argument stands for in this job."""
    if devices is None:
        return ()
    if isinstance(devices, str) and devices == "all":
        found = jax.devices()
    elif isinstance(devices, numbers.Integral) and not isinstance(devices, bool) and int(devices) >= 1:
        found = _counted(int(devices))
    elif isinstance(devices, list | tuple | np.ndarray) and len(devices):
        found = [_listed(device) for device in (devices.flat if isinstance(devices, np.ndarray) else devices)]
    else:
        raise ValueError(f"{_FORMS}; got {devices!r}.")
    if len(set(found)) < len(found) or len({device.platform for device in found}) > 1:
        raise ValueError(f"devices must be distinct, and all of one kind; got {portable(found)}.")
    counts = np.bincount([device.process_index for device in found], minlength=jax.process_count())
    if spans_processes(tuple(found)) and counts.min() < counts.max():
        raise ValueError(
            "devices must be this process's own, or equally many of every process; the processes have"
            f" {counts.tolist()} of these. Pass devices='all', or jax.local_devices() to fit on this process alone."
        )
    if found == jax.local_devices()[:1] and jax.default_device.value is None:
        return ()
    return tuple(sorted(found, key=lambda device: device.process_index))


def devices_holding(data: Any) -> list[Any] | None:
    """The devices that these arrays are spread over, if there are several."""
    arrays = data.values() if isinstance(data, Mapping) else ()
    found = {device for x in arrays if isinstance(x, jax.Array) for device in x.devices()}
    if spans_processes(tuple(found)):
        raise ValueError("The data lies in several processes. Give each its own rows instead, and pass devices='all'.")
    return sorted(found, key=lambda device: device.id) if len(found) > 1 else None


def spans_processes(devices: Devices) -> bool:
    """Whether some of the devices belong to another process."""
    return any(device.process_index != jax.process_index() for device in devices)


def portable(devices: Any) -> Any:
    """The argument with a name, such as 'gpu:1', for each device. A device itself can't be copied or stored."""
    if isinstance(devices, np.ndarray):
        return portable(devices.ravel().tolist())
    if type(devices) in (list, tuple):
        return type(devices)(map(portable, devices))
    return f"{devices.platform}:{devices.id}" if isinstance(devices, jax.Device) else devices


def _counted(count: int) -> list[Any]:
    processes, there = jax.process_count(), jax.device_count()
    if count > there:
        flag = f"XLA_FLAGS=--xla_force_host_platform_device_count={count}"
        hint = f" To split a CPU, start Python with {flag}." if jax.default_backend() == "cpu" else ""
        raise ValueError(f"devices={count}, but JAX has only {there} here. Ask for fewer, or for 'all'.{hint}")
    if count % processes:
        raise ValueError(
            f"devices={count} can't be taken equally from {processes} processes. Pass a multiple of {processes} or"
            " 'all'; or, to fit on this process alone, a list from jax.local_devices()."
        )
    return [device for process in range(processes) for device in jax.local_devices(process)[: count // processes]]


def _listed(device: Any) -> Any:
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise ValueError(f"{_FORMS}; the list holds {device!r}.")
    known = {portable(device): device for device in jax.devices()}
    if device not in known:
        raise ValueError(f"There is no device {device!r} here, only {', '.join(known)}. Set devices anew, or to None.")
    return known[device]
