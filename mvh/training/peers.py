"""The processes of one fit, and how they exchange Python values.

They all run the same code, and meet at each `gather` or `exchange`. Outside `together` a process is alone, and
these return its own value.
"""

import contextlib
import contextvars
import dataclasses
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax

from mvh.errors import DivergenceError
from mvh.training.transport import all_to_all

T = TypeVar("T")

_FAILURE = "failure"
_KINDS = (DivergenceError, ValueError, TypeError, OSError, NotImplementedError)


@dataclasses.dataclass
class _Job:
    error: Exception | None = None
    """What ended it, once there is nobody left to tell."""


_job: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


def alone() -> bool:
    """Whether this process is the only one in the fit."""
    return _job.get() is None


@contextlib.contextmanager
def together(shared: bool) -> Iterator[None]:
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
    return [value] if alone() else exchange([value] * jax.process_count(), topic)


def first(value: T, topic: str) -> T:
    """The value of process 0."""
    return value if alone() else gather(value if jax.process_index() == 0 else None, topic)[0]  # type: ignore[return-value]


def agree(facts: Mapping[str, Any], remedy: str) -> None:
    """Raise in every process, unless they all hold the same facts."""
    ours, *others = gather(dict(facts), "a comparison")
    for process, theirs in enumerate(others, 1):
        for name in {**ours, **theirs}:
            if (a := ours.get(name)) != (b := theirs.get(name)):
                raise ValueError(
                    f"The processes differ in {name}: {a} in process 0, {b} in process {process}. {remedy}"
                )
