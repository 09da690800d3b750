"""Bytes from every process to every other, through JAX's own collectives.

The processes of one fit, and how they exchange Python values.

They all run the same code, and meet at each `gather` or `exchange`. Outside `context` a process is alone, and
these return its own value.

The rows of all the processes as one stream, in the order of the processes. Each reads only its own.
"""

import contextlib
import contextvars
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mvh._arrays import Rows, as_array
from mvh._streams import Stream, as_stream, merged
from mvh.errors import DivergenceError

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


T = TypeVar("T")

_FAILURE = "failure"
_KINDS = (DivergenceError, ValueError, TypeError, OSError, NotImplementedError)


@dataclasses.dataclass
class _Job:
    error: Exception | None = None
    """What ended it, once there is nobody left to tell."""


_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


def is_single_process() -> bool:
    """Whether this process is the only one in the fit."""
    return _job.get() is None


@contextlib.contextmanager
def context(shared: bool) -> Iterator[None]:
    """Work with all the other processes if `shared`, and else alone. An error in one is raised in all."""
    token = _job.set(job := (_job.get() or _Job()) if shared else None)
    try:
        yield
        gather(None, "the end of the fit")
    except Exception as error:
        # After a failure of the runtime, such as a lost process, there may be nobody to tell.
        if job and not job.error and not isinstance(error, jax.errors.JaxRuntimeError):
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
            text = f"{type(error).__name__}: {error}" if kind is RuntimeError else str(error)
            all_to_all([pickle.dumps((_FAILURE, (kind, text)))] * jax.process_count())
        raise
    finally:
        _job.reset(token)


def exchange(values: Sequence[T], topic: str) -> list[T]:
    """Send each process its own value, and return what each sent to this one. All must name the same `topic`."""
    if (job := _job.get()) is None:
        return list(values)
    if job.error:
        raise job.error
    received = [pickle.loads(message) for message in all_to_all([pickle.dumps((topic, x)) for x in values])]
    for process, (theirs, value) in enumerate(received):
        if theirs == _FAILURE:
            job.error = value[0](f"In process {process}: {value[1]}")
            raise job.error
    for process, (theirs, _) in enumerate(received):
        if theirs != received[0][0]:
            job.error = RuntimeError(
                f"The processes are out of step: process 0 is at {received[0][0]}, and process {process} at {theirs}."
                " Each must make the same calls in the same order, with the same software on the same kind of machine."
            )
            raise job.error
    return [value for _, value in received]


@contextlib.contextmanager
def beyond_reach(topic: str) -> Iterator[None]:
    """Around a library's own meetings, where the others can't hear of an error. JAX ends them when this one ends."""
    gather(None, topic)
    try:
        yield
    except Exception as error:
        if job := _job.get():
            job.error = error
        raise


def gather(value: T, topic: str) -> list[T]:
    """Every process's value, in their order."""
    return [value] if is_single_process() else exchange([value] * jax.process_count(), topic)


def first(value: T, topic: str) -> T:
    """The value of process 0."""
    return value if is_single_process() else gather(value if jax.process_index() == 0 else None, topic)[0]  # type: ignore[return-value]


def agree(facts: Mapping[str, Any], remedy: str) -> None:
    """Raise in every process, unless they all hold the same facts."""
    ours, *others = gather(dict(facts), "a comparison")
    for process, theirs in enumerate(others, 1):
        for name in {**ours, **theirs}:
            if (a := ours.get(name)) != (b := theirs.get(name)):
                raise ValueError(
                    f"The processes differ in {name}: {a} in process 0, {b} in process {process}. {remedy}"
                )


def pooled(data: Mapping[str, Any]) -> dict[str, Any]:
    """This process's rows of each block, joined to those of the others if there are any.

    Reading is then a meeting: every process must ask for rows at the same point, though each for any that it likes.
    """
    if is_single_process():
        return dict(data)
    own = {name: as_stream(x) for name, x in data.items()}
    starts = np.cumsum([0, *gather(len(next(iter(own.values()))), "the count of rows")])
    summaries = {name: merged(gather(x.summary, "a summary"), x.shape[1:]) for name, x in own.items()}
    return {
        name: Stream(
            functools.partial(_fetch, name, x, starts),
            (int(starts[-1]), *x.shape[1:]),
            functools.partial(summaries.__getitem__, name),
        )
        for name, x in own.items()
    }


def share(n: int) -> tuple[range, int]:
    """The rows that fall to this process when work on `n` rows is divided, and the most that fall to any."""
    process, processes = (0, 1) if is_single_process() else (jax.process_index(), jax.process_count())
    most = -(-n // processes)
    return range(n)[process * most : (process + 1) * most], most


def _fetch(name: str, own: Stream, starts: np.ndarray, rows: Rows) -> np.ndarray:
    wanted, places = np.unique(as_array(rows), return_inverse=True)
    by_owner = np.split(wanted, np.searchsorted(wanted, starts[1:-1]))
    asked = exchange(by_owner, f"a request for rows of {name!r}")
    needed = np.unique(np.concatenate(asked))
    values = own[needed - starts[jax.process_index()]]
    answers = exchange([values[np.searchsorted(needed, part)] for part in asked], f"rows of {name!r}")
    return np.concatenate(answers)[places]
