"""Communication between the processes of a multi-host fit: collectives on Python values, and rows pooled across hosts.

All processes run the same code, and must reach the same collectives (`gather`, `exchange`, `first`, `agree`) in the
same order. Each call names a topic, so that a mismatch raises an error rather than mixing up values. Outside `context`
a process works alone, and a collective returns its own value.

Values are pickled and sent through JAX's own `all_to_all`.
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
from mvh._encoded import n_rows
from mvh._streams import Stream, as_stream, merge_summaries
from mvh.errors import DivergenceError

T = TypeVar("T")

_FAILURE = "failure"
"""The topic under which a process reports its error to the others."""
_FORWARDED_ERRORS = (DivergenceError, ValueError, TypeError, OSError, NotImplementedError)
"""These keep their type when they are raised in another process. Any other becomes a RuntimeError."""

_HEADER_BYTES = 16
_FIRST_ROUND_BYTES = 2**12
"""Most messages fit in this, and so take one round."""
_MAX_ROUND_BYTES = 2**26
"""The most that a device sends in one round."""
_BARRIER_TIMEOUT_MS = 24 * 3600 * 1000


@dataclasses.dataclass
class _Job:
    """This process's record of a multi-host fit."""

    error: Exception | None = None
    """The error that ended the fit, once the others know of it or can't be told. No collective may run after that."""


_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


@contextlib.contextmanager
def context(shared: bool) -> Iterator[None]:
    """Run a block together with all the other processes if `shared`, and otherwise alone.

    An error in one process is raised in all the others at their next collective, so that none is left waiting.
    """
    job = (_job.get() or _Job()) if shared else None
    token = _job.set(job)
    try:
        yield
        gather(None, "the end of the fit")
    except Exception as error:
        # After a failure of the runtime, such as a lost process, the others may be unreachable.
        if job and not job.error and not isinstance(error, jax.errors.JaxRuntimeError):
            kind = next((kind for kind in _FORWARDED_ERRORS if isinstance(error, kind)), RuntimeError)
            text = f"{type(error).__name__}: {error}" if kind is RuntimeError else str(error)
            all_to_all([pickle.dumps((_FAILURE, (kind, text)))] * jax.process_count())
        raise
    finally:
        _job.reset(token)


def is_single_process() -> bool:
    """Whether this process is the only one in the fit."""
    return _job.get() is None


@contextlib.contextmanager
def external_collectives(topic: str) -> Iterator[None]:
    """Synchronise, and then run a block in which another library, such as Orbax, uses collectives of its own.

    The other processes can't receive an error while they wait in those, so one raised here is not forwarded. JAX ends
    them when this process exits.
    """
    gather(None, topic)
    try:
        yield
    except Exception as error:
        job = _job.get()
        if job:
            job.error = error
        raise


# Collectives on Python values.


def exchange(values: Sequence[T], topic: str) -> list[T]:
    """Send `values[i]` to process i, and return the value that each process sent to this one, in process order.

    Raises:
        RuntimeError: If the processes name different topics. If another process has failed, its error is raised.
    """
    job = _job.get()
    if job is None:
        return list(values)
    if job.error:
        raise job.error
    received = [pickle.loads(message) for message in all_to_all([pickle.dumps((topic, x)) for x in values])]
    for process, (their_topic, value) in enumerate(received):
        if their_topic == _FAILURE:
            kind, text = value
            job.error = kind(f"In process {process}: {text}")
            raise job.error
    expected = received[0][0]
    for process, (their_topic, _) in enumerate(received):
        if their_topic != expected:
            job.error = RuntimeError(
                f"The processes are out of step: process 0 is at {expected}, and process {process} at {their_topic}."
                " Each must make the same calls in the same order, with the same software on the same kind of machine."
            )
            raise job.error
    return [value for _, value in received]


def gather(value: T, topic: str) -> list[T]:
    """All-gather: every process's value, in process order."""
    return [value] if is_single_process() else exchange([value] * jax.process_count(), topic)


def first(value: T, topic: str) -> T:
    """Broadcast: the value of process 0."""
    if is_single_process():
        return value
    return gather(value if jax.process_index() == 0 else None, topic)[0]  # type: ignore[return-value]


def agree(facts: Mapping[str, Any], remedy: str) -> None:
    """Raise ValueError in every process unless all have equal `facts`. It names the key that differs, and `remedy`."""
    reference, *others = gather(dict(facts), "a comparison")
    for process, theirs in enumerate(others, 1):
        for name in {**reference, **theirs}:
            expected = reference.get(name)
            found = theirs.get(name)
            if expected != found:
                raise ValueError(
                    f"The processes differ in {name}: {expected} in process 0, {found} in process {process}. {remedy}"
                )


# Rows that are divided among the processes.


def pooled(data: Mapping[str, Any]) -> dict[str, Any]:
    """Each block as one stream of all the processes' rows, in process order. A single process gets its data back.

    Each process reads only its own rows from storage. Indexing a pooled stream is therefore a collective: every
    process must do it at the same point, though each may ask for different rows.

    Args:
        data: Block -> this process's rows, as an array or stream of shape (rows, *shape).
    """
    if is_single_process():
        return dict(data)
    local = {name: as_stream(x) for name, x in data.items()}
    starts = np.cumsum([0, *gather(n_rows(local), "the count of rows")])
    summaries = {name: merge_summaries(gather(x.summary, "a summary"), x.shape[1:]) for name, x in local.items()}
    return {
        name: Stream(
            functools.partial(_fetch, name, x, starts),
            (int(starts[-1]), *x.shape[1:]),
            functools.partial(summaries.__getitem__, name),
        )
        for name, x in local.items()
    }


def share(n: int) -> tuple[range, int]:
    """This process's rows when work on `n` rows is divided evenly, and the most rows that any process gets."""
    if is_single_process():
        return range(n), n
    process = jax.process_index()
    most = -(-n // jax.process_count())
    return range(n)[process * most : (process + 1) * most], most


def _fetch(name: str, local: Stream, starts: np.ndarray, rows: Rows) -> np.ndarray:
    """Request rows from the processes that own them, and serve their requests. Process i's begin at `starts[i]`."""
    wanted, inverse = np.unique(as_array(rows), return_inverse=True)
    by_owner = np.split(wanted, np.searchsorted(wanted, starts[1:-1]))
    requests = exchange(by_owner, f"a request for rows of {name!r}")
    needed = np.unique(np.concatenate(requests))
    values = local[needed - starts[jax.process_index()]]
    replies = exchange([values[np.searchsorted(needed, request)] for request in requests], f"rows of {name!r}")
    return np.concatenate(replies)[inverse]


# The transport of bytes.


def all_to_all(messages: Sequence[bytes]) -> list[bytes]:
    """Send `messages[i]` to process i, and return the message that each process sent here. Every process must call it.

    A message's header holds the length of its sender's longest message, and then its own length. After the first
    round, all processes can therefore agree on how many more rounds are needed.
    """
    longest = max(map(len, messages))
    framed = [np.array([longest, len(message)], "<u8").tobytes() + message for message in messages]
    rounds = [_exchange_round(framed, 0, _FIRST_ROUND_BYTES)]
    headers = rounds[0][:, :_HEADER_BYTES].copy().view("<u8").astype(int)
    end = _HEADER_BYTES + int(headers[:, 0].max())
    width = min(max(end - _FIRST_ROUND_BYTES, _FIRST_ROUND_BYTES), _MAX_ROUND_BYTES // len(messages))
    width = 1 << (width - 1).bit_length()  # Each width needs a compilation, so it is rounded up to a power of two.
    rounds += [_exchange_round(framed, start, width) for start in range(_FIRST_ROUND_BYTES, end, width)]
    bodies = np.hstack(rounds)[:, _HEADER_BYTES:]
    return [body[:size].tobytes() for body, size in zip(bodies, headers[:, 1], strict=True)]


def _exchange_round(messages: Sequence[bytes], start: int, width: int) -> np.ndarray:
    """Exchange `width` bytes of each message from `start`, padded with zeros. Returns (processes, width)."""
    sent = np.zeros((1, len(messages), width), np.uint8)
    for row, message in zip(sent[0], messages, strict=True):
        part = np.frombuffer(message, np.uint8)[start : start + width]
        row[: len(part)] = part
    sharding, transpose = _transposition()
    received = transpose(jax.make_array_from_process_local_data(sharding, sent.view(np.uint32)))
    return np.asarray(received.addressable_data(0))[0].view(np.uint8)


@functools.cache
def _transposition() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """The sharding of a (sender, receiver, words) array over one device per process, and a program to transpose it."""
    from orbax.checkpoint.multihost import get_barrier_sync_fn  # Orbax is slow to import.

    # A first collective waits only 30 seconds, and one process may take far longer than another to load its rows.
    get_barrier_sync_fn()(key="mvh's first meeting", timeout_ms=_BARRIER_TIMEOUT_MS)
    devices = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(devices, "processes", axis_types=(AxisType.Auto,))
    spec = PartitionSpec("processes")
    swap = jax.shard_map(lambda x: jax.lax.all_to_all(x, "processes", 1, 1), mesh=mesh, in_specs=spec, out_specs=spec)
    return NamedSharding(mesh, spec), jax.jit(swap)
