"""Training on several devices: each holds all the parameters, and a share of the batch and of the chains.

The program is that of one device. Only the layout of its arrays is stated, and the compiler adds the communication.

The `devices` argument.
"""

import dataclasses
import functools
import hashlib
import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mvh.energies.base import Energy, inputs_of
from mvh.training import multihost
from mvh.training.batches import Batch, BatchLoader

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


T = TypeVar("T")

_AXIS = "rows"
_VALUES = (jax.Array, np.ndarray, np.number, int, float)
_agreed: weakref.WeakSet[Any] = weakref.WeakSet()
"""The traced programs that every process is known to have."""


@dataclasses.dataclass(frozen=True)
class DataParallel:
    """How a run's arrays lie on its devices. Compiled code can be keyed on it.

    Inside a program an axis may be split unevenly, but not in its arguments and results. So batches are padded on the
    way in, and chains that don't divide evenly are whole between programs.
    """

    devices: Devices
    batch_size: int

    def place(self, progress: Any) -> Any:
        """A run's `Progress` on the devices. Across processes, all begin from that of process 0."""
        leaves, tree = jax.tree.flatten(progress)
        if all(map(self._holds, leaves)):
            return progress
        values = multihost.first([np.asarray(key_data(x)) for x in leaves], "the start of training")

        def put(x: Any, value: np.ndarray, layout: NamedSharding) -> jax.Array:
            return keyed_like(x, jax.make_array_from_callback(value.shape, layout, lambda index: value[index]))

        return jax.tree.map(put, progress, jax.tree.unflatten(tree, values), self._layouts(progress))

    def batches(self, feed: BatchLoader, first: int, count: int) -> Batch:
        """`feed.batches` on the devices. A process fetches the rows of its own devices, and no others."""
        share = -(-self.batch_size // len(self.devices))
        places = np.minimum(np.arange(share * len(self.devices)), self.batch_size - 1).reshape(-1, share)
        ours = feed.batches(
            first, count, places[[d.process_index == jax.process_index() for d in self.devices]].ravel()
        )
        put = functools.partial(jax.make_array_from_process_local_data, self._along(1))
        values, gaps = jax.tree.map(put, (ours.values, ours.gaps))
        return dataclasses.replace(ours, values=values, gaps=gaps)

    def batch(self, padded: Batch) -> Batch:
        """Inside the program: one of `batches`, without its padding."""
        values, gaps = jax.tree.map(
            lambda x: jax.lax.with_sharding_constraint(x[: self.batch_size], self._along(0)),
            (padded.values, padded.gaps),
        )
        return dataclasses.replace(padded, values=values, gaps=gaps)

    def chains(self, model: Any, carry: T) -> T:
        """Inside the program: a trainer's carry, with its chains shared among the devices."""
        return jax.lax.with_sharding_constraint(carry, self._chain_layouts(model, carry, evenly=False))

    def results(self, progress: Any, *rest: Any) -> tuple[Any, ...]:
        """Inside the program: its results, with the progress as `place` lays it out and the rest on every device."""
        layouts = self._layouts(progress), *(self._along(None) for _ in rest)
        return tuple(jax.lax.with_sharding_constraint((progress, *rest), layouts))

    def in_step(self, program: Any) -> Callable[..., Any]:
        """A jitted function that first makes sure that every process is about to run it. Otherwise they would hang."""

        def run(*arguments: Any) -> Any:
            traced = program.trace(*arguments)
            if not all(multihost.gather(traced.jaxpr in _agreed, "a training step")):
                lowered = traced.lower()
                multihost.agree({"the training step": _digest(lowered.as_text().encode())}, _SAME_PROGRAM)
                lowered.compile()  # Before the next meeting, so that none is left waiting in the program.
                _agreed.add(traced.jaxpr)
            given = [key_data(x) for x in jax.tree.leaves(arguments) if isinstance(x, _VALUES) and not self._holds(x)]
            numbers = _digest(b"".join(np.asarray(x).tobytes() for x in given))
            multihost.agree({"the training step's key, rate or number": numbers}, _SAME_PROGRAM)
            return program(*arguments)

        return program if multihost.is_single_process() else run

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return Mesh(self.devices, _AXIS, axis_types=(jax.sharding.AxisType.Auto,))

    def _holds(self, x: Any) -> bool:
        return getattr(getattr(x, "sharding", None), "mesh", None) == self._mesh

    def _along(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS))

    def _layouts(self, progress: Any) -> Any:
        whole = jax.tree.map(lambda _: self._along(None), progress)
        return whole._replace(carry=self._chain_layouts(progress.model, progress.carry, evenly=True))

    def _chain_layouts(self, model: Any, carry: Any, *, evenly: bool) -> Any:
        """Chains are what a carry holds under a block's name, in the shape (..., chains, *block)."""
        blocks = {**model.blocks, **inputs_of(model)} if isinstance(model, Energy) else {}

        def layout(path: tuple[Any, ...], x: Any) -> NamedSharding:
            family = blocks.get(getattr(path[-1], "key", "")) if path else None
            axis = jnp.ndim(x) - len(family.shape) - 1 if family else -1
            if axis < 0 or (evenly and jnp.shape(x)[axis] % len(self.devices)):
                return self._along(None)
            return self._along(axis)

        return jax.tree.map_with_path(layout, carry)


_SAME_PROGRAM = (
    "Give all the same settings, and the same code for the energy, the trainer and the optimiser. If that code loops"
    " over a set, sort it."
)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def at_home(tree: T) -> T:
    """Arrays that every device holds whole, as ordinary arrays of this process that are tied to no device."""

    def fetch(x: Any) -> Any:
        if not isinstance(getattr(x, "sharding", None), NamedSharding):
            return x
        return keyed_like(x, jnp.asarray(np.asarray(key_data(x))))

    return jax.tree.map(fetch, tree)


def key_data(x: Any) -> Any:
    """A random key as plain numbers; anything else as it is."""
    return jax.random.key_data(x) if _is_key(x) else x


def keyed_like(original: Any, data: Any) -> Any:
    """The inverse of `key_data`."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(original)) if _is_key(original) else data


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
