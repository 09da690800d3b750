"""A registry of named checks, and how one of them fails."""

import inspect
from collections.abc import Callable
from typing import Any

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
