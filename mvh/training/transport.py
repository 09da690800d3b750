"""Bytes from every process to every other, through JAX's own collectives."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_FIRST_BYTES = 2**12
"""Most messages fit in this, and take one round."""
_MOST_BYTES = 2**26
"""What a device sends in one round."""
_PATIENCE_MS = 24 * 3600 * 1000


def all_to_all(messages: Sequence[bytes]) -> list[bytes]:
    """Send one message to each process, and return the one that each sent here. Every process must call it."""
    longest = max(map(len, messages))
    framed = [np.array([longest, len(message)], "<u8").tobytes() + message for message in messages]
    rounds = [_round(framed, 0, _FIRST_BYTES)]
    sizes = rounds[0][:, :16].copy().view("<u8").astype(int)
    end = 16 + int(sizes[:, 0].max())
    # Each width is compiled, so widths are powers of two.
    width = 1 << (min(max(end - _FIRST_BYTES, _FIRST_BYTES), _MOST_BYTES // len(messages)) - 1).bit_length()
    rounds += [_round(framed, start, width) for start in range(_FIRST_BYTES, end, width)]
    return [row[16 : 16 + size].tobytes() for row, size in zip(np.hstack(rounds), sizes[:, 1], strict=True)]


def _round(messages: Sequence[bytes], start: int, width: int) -> np.ndarray:
    """Exchange `width` bytes of each message."""
    sent = np.zeros((1, len(messages), width), np.uint8)
    for row, message in zip(sent[0], messages, strict=True):
        part = np.frombuffer(message, np.uint8)[start : start + width]
        row[: len(part)] = part
    sharding, swap = _swap()
    received = swap(jax.make_array_from_process_local_data(sharding, sent.view(np.uint32)))
    return np.asarray(received.addressable_data(0))[0].view(np.uint8)


@functools.cache
def _swap() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """The layout of a table of sender by receiver, on one device of each process; and its transposition."""
    from orbax.checkpoint.multihost import get_barrier_sync_fn  # Orbax is slow to import.

    # A first collective waits only 30 seconds, and one process may take far longer than another to load its rows.
    get_barrier_sync_fn()(key="mvh's first meeting", timeout_ms=_PATIENCE_MS)
    devices = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh, spec = Mesh(devices, "processes", axis_types=(AxisType.Auto,)), PartitionSpec("processes")
    swap = jax.shard_map(lambda x: jax.lax.all_to_all(x, "processes", 1, 1), mesh=mesh, in_specs=spec, out_specs=spec)
    return NamedSharding(mesh, spec), jax.jit(swap)
