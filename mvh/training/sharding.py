"""Data-parallel training: which devices the `devices` argument names, and how a run's arrays are sharded over them.

Each device holds all the parameters, and a slice of the batch and of the chains. The program is the same as on one
device. Only the shardings of its arrays are stated, and the compiler adds the communication.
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
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mvh.energies.base import Energy, inputs_of
from mvh.training import multihost
from mvh.training.batches import Batch, BatchLoader

T = TypeVar("T")

Devices = tuple[Any, ...]
"""JAX devices, sorted by process. It is empty for the default device alone, which needs no sharding."""

_ALLOWED_DEVICES = "devices must be None, a number of devices, a list from jax.devices(), or 'all'"
_SAME_PROGRAM = (
    "Give all the same settings, and the same code for the energy, the trainer and the optimiser. If that code loops"
    " over a set, sort it."
)

_AXIS = "rows"
_NUMERIC = (jax.Array, np.ndarray, np.number, int, float)
_verified_programs: weakref.WeakSet[Any] = weakref.WeakSet()
"""The jaxprs that are known to be the same in every process."""


def chosen_devices(devices: Any) -> Devices:
    """The devices that a `devices` argument names.

    Args:
        devices: None, a number of devices, "all", or a list of JAX devices or of their names, such as "gpu:1".

    Raises:
        ValueError: If they don't exist, or can't train together.
    """
    if devices is None:
        return ()
    if isinstance(devices, str) and devices == "all":
        found = jax.devices()
    elif isinstance(devices, numbers.Integral) and not isinstance(devices, bool) and int(devices) >= 1:
        found = _first_devices(int(devices))
    elif isinstance(devices, list | tuple | np.ndarray) and len(devices):
        found = [_as_device(device) for device in (devices.flat if isinstance(devices, np.ndarray) else devices)]
    else:
        raise ValueError(f"{_ALLOWED_DEVICES}; got {devices!r}.")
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


def devices_holding(data: object) -> list[Any] | None:
    """The devices that a dict of arrays is sharded over, or None unless there are several."""
    arrays = data.values() if isinstance(data, Mapping) else ()
    found = {device for x in arrays if isinstance(x, jax.Array) for device in x.devices()}
    if spans_processes(tuple(found)):
        raise ValueError("The data lies in several processes. Give each its own rows instead, and pass devices='all'.")
    return sorted(found, key=lambda device: device.id) if len(found) > 1 else None


def spans_processes(devices: Devices) -> bool:
    """Whether some of the devices belong to another process."""
    return any(device.process_index != jax.process_index() for device in devices)


def portable(devices: Any) -> Any:
    """A `devices` argument with a name, such as "gpu:1", for each device. A device itself can't be copied or stored."""
    if isinstance(devices, np.ndarray):
        return portable(devices.ravel().tolist())
    if type(devices) in (list, tuple):
        return type(devices)(map(portable, devices))
    return f"{devices.platform}:{devices.id}" if isinstance(devices, jax.Device) else devices


def _first_devices(count: int) -> list[Any]:
    """`count` devices, taken equally from every process."""
    processes = jax.process_count()
    available = jax.device_count()
    if count > available:
        flag = f"XLA_FLAGS=--xla_force_host_platform_device_count={count}"
        hint = f" To split a CPU, start Python with {flag}." if jax.default_backend() == "cpu" else ""
        raise ValueError(f"devices={count}, but JAX has only {available} here. Ask for fewer, or for 'all'.{hint}")
    if count % processes:
        raise ValueError(
            f"devices={count} can't be taken equally from {processes} processes. Pass a multiple of {processes} or"
            " 'all'; or, to fit on this process alone, a list from jax.local_devices()."
        )
    return [device for process in range(processes) for device in jax.local_devices(process)[: count // processes]]


def _as_device(device: object) -> Any:
    """The JAX device for one item of a list, which is a device or a device's name."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise ValueError(f"{_ALLOWED_DEVICES}; the list holds {device!r}.")
    known = {portable(device): device for device in jax.devices()}
    if device not in known:
        raise ValueError(f"There is no device {device!r} here, only {', '.join(known)}. Set devices anew, or to None.")
    return known[device]


@dataclasses.dataclass(frozen=True)
class DataParallel:
    """The shardings of a training run. It is hashable, so it can be a static argument of `jit`.

    An axis may be sharded unevenly inside a compiled program, but not in its arguments and results. So batches are
    padded on the way in, and chains that don't divide evenly among the devices are replicated between programs.

    The `shard_` methods are called inside the program, and the others outside it.
    """

    devices: Devices
    batch_size: int

    def place_state(self, state: T) -> T:
        """Put a `TrainState` on the devices. With several processes, all start from the state of process 0."""
        leaves, tree = jax.tree.flatten(state)
        if all(map(self._is_placed, leaves)):
            return state
        values = multihost.first([np.asarray(key_data(x)) for x in leaves], "the start of training")

        def put(x: Any, value: np.ndarray, sharding: NamedSharding) -> jax.Array:
            return wrap_key_data_like(
                x, jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
            )

        return jax.tree.map(put, state, jax.tree.unflatten(tree, values), self._state_shardings(state))

    def load_batches(self, loader: BatchLoader, first: int, count: int) -> Batch:
        """`loader.batches`, padded and sharded by rows. A process fetches only the rows of its own devices."""
        per_device = -(-self.batch_size // len(self.devices))
        positions = np.minimum(np.arange(per_device * len(self.devices)), self.batch_size - 1).reshape(-1, per_device)
        is_local = [device.process_index == jax.process_index() for device in self.devices]
        local = loader.batches(first, count, positions[is_local].ravel())
        put = functools.partial(jax.make_array_from_process_local_data, self._sharding(1))
        values, missing = jax.tree.map(put, (local.values, local.gaps))
        return dataclasses.replace(local, values=values, gaps=missing)

    def synchronised(self, program: Any) -> Callable[..., Any]:
        """Wrap a jitted function to check first that all processes have the same program and unsharded arguments.

        Processes that ran different programs would hang in their collectives.
        """

        def run(*arguments: Any) -> Any:
            traced = program.trace(*arguments)
            if not all(multihost.gather(traced.jaxpr in _verified_programs, "a training step")):
                lowered = traced.lower()
                multihost.agree({"the training step": _digest(lowered.as_text().encode())}, _SAME_PROGRAM)
                # Compile before the next collective, so that no process waits inside the program while another does.
                lowered.compile()
                _verified_programs.add(traced.jaxpr)
            unsharded = [x for x in jax.tree.leaves(arguments) if isinstance(x, _NUMERIC) and not self._is_placed(x)]
            digest = _digest(b"".join(np.asarray(key_data(x)).tobytes() for x in unsharded))
            multihost.agree({"the training step's key, rate or number": digest}, _SAME_PROGRAM)
            return program(*arguments)

        return program if multihost.is_single_process() else run

    def shard_batch(self, padded: Batch) -> Batch:
        """One batch from `load_batches`, without its padding and sharded by rows."""
        values, missing = jax.tree.map(
            lambda x: jax.lax.with_sharding_constraint(x[: self.batch_size], self._sharding(0)),
            (padded.values, padded.gaps),
        )
        return dataclasses.replace(padded, values=values, gaps=missing)

    def shard_carry(self, model: object, carry: T) -> T:
        """A trainer's carry, with its chains divided among the devices."""
        return jax.lax.with_sharding_constraint(carry, self._carry_shardings(model, carry, evenly=False))

    def shard_results(self, state: Any, *rest: jax.Array) -> tuple[Any, ...]:
        """A program's results: a `TrainState`, sharded as by `place_state`, and other arrays, which are replicated."""
        shardings = (self._state_shardings(state), *(self._sharding(None) for _ in rest))
        return tuple(jax.lax.with_sharding_constraint((state, *rest), shardings))

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return Mesh(self.devices, _AXIS, axis_types=(AxisType.Auto,))

    def _is_placed(self, x: object) -> bool:
        """Whether this is an array on the run's mesh."""
        return getattr(getattr(x, "sharding", None), "mesh", None) == self._mesh

    def _sharding(self, axis: int | None) -> NamedSharding:
        """Sharded along one axis, or replicated if that is None."""
        return NamedSharding(self._mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS))

    def _state_shardings(self, state: Any) -> Any:
        """A sharding for each leaf of a `TrainState`. All but the chains are replicated."""
        replicated = jax.tree.map(lambda _: self._sharding(None), state)
        return replicated._replace(carry=self._carry_shardings(state.model, state.carry, evenly=True))

    def _carry_shardings(self, model: object, carry: Any, *, evenly: bool) -> Any:
        """A sharding for each leaf of a carry.

        A leaf under a block's name, of shape (..., chains, *shape), is sharded by chains; if `evenly`, only when their
        number is a multiple of the number of devices. Every other leaf is replicated.
        """
        blocks = {**model.blocks, **inputs_of(model)} if isinstance(model, Energy) else {}

        def sharding(path: tuple[Any, ...], x: Any) -> NamedSharding:
            family = blocks.get(getattr(path[-1], "key", "")) if path else None
            axis = jnp.ndim(x) - len(family.shape) - 1 if family else -1
            if axis < 0 or (evenly and jnp.shape(x)[axis] % len(self.devices)):
                return self._sharding(None)
            return self._sharding(axis)

        return jax.tree.map_with_path(sharding, carry)


def unreplicate(tree: T) -> T:
    """Turn the replicated arrays of a pytree into ordinary arrays of this process, committed to no device."""

    def fetch(x: Any) -> Any:
        if not isinstance(getattr(x, "sharding", None), NamedSharding):
            return x
        return wrap_key_data_like(x, jnp.asarray(np.asarray(key_data(x))))

    return jax.tree.map(fetch, tree)


def key_data(x: Any) -> Any:
    """The raw data of a typed random key, which NumPy can hold. Anything else is returned unchanged."""
    return jax.random.key_data(x) if _is_key(x) else x


def wrap_key_data_like(original: Any, data: Any) -> Any:
    """The inverse of `key_data`: `data` as a key of the same type as `original`, if that is a key."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(original)) if _is_key(original) else data


def _is_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
