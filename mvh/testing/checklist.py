"""A registry of named checks, and how one of them fails.

Finding views that somebody's code can take, when it may ask for them by name.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

Check = Callable[[Any], object]


class Inconclusive(Exception):
    """The check doesn't apply, or can't tell. That is never held against the subject."""


class Fault(Exception):
    """What a check found, and the remedy."""


def require(holds: Any, found: str, remedy: str) -> None:
    """Fail the running check unless this holds."""
    if not holds:
        raise Fault(f"{found}. {remedy}")


class Checklist(dict[str, Check]):
    """Checks in order. Each may rely on those before it, and its docstring is the rule that it enforces."""

    def __init__(self, *checks: Check) -> None:
        super().__init__({check.__name__: check for check in checks})

    def run(self, subject: Any, title: str) -> list[str]:
        """Raise AssertionError at the first fault. Returns the names of the checks that reached a verdict."""
        passed = []
        for name, check in self.items():
            try:
                with np.errstate(all="ignore"):  # NaN and infinity are findings.
                    check(subject)
            except Inconclusive:
                continue
            except Fault as fault:
                raise AssertionError(f"{title} fails the check {name!r}: {fault}") from fault.__cause__
            except Exception as error:
                raise AssertionError(
                    f"{title} fails the check {name!r}: it raised {summary(error)} The rule: {inspect.getdoc(check)}"
                ) from error
            passed.append(name)
        return passed


def summary(error: BaseException) -> str:
    """An exception as a sentence."""
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text}".rstrip(".: ") + "."


T = TypeVar("T")
IMAGE = (6, 6)


def attempts(candidates: Callable[[list[str]], Iterator[T]], errors: Sequence[BaseException]) -> Iterator[T]:
    """The candidates, for a caller that adds each one's failure to `errors`.

    After a KeyError they start again, told of the names that have been asked for so far.
    """
    wanted: list[str] = []
    queue = candidates(wanted)
    while (candidate := next(queue, None)) is not None:
        yield candidate
        key = errors[-1].args[0] if errors and isinstance(errors[-1], KeyError) and errors[-1].args else None
        if isinstance(key, str) and key.isidentifier() and key not in wanted:
            wanted.append(key)
            queue = candidates(wanted)


def view_names(wanted: Sequence[Any]) -> list[list[Any]]:
    """The sets of names to try: two views or more, and then one alone."""
    names = list(dict.fromkeys([*wanted, "x", "y"]))
    return [names[: max(2, len(wanted))], *([names[:1]] if len(wanted) < 2 else [])]
