"""What the three conformance suites share: running named checks, and searching for views that user code accepts."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

Check = Callable[[Any], object]
"""A function of the test case. It returns if the case passes, and otherwise raises `Fault` or `Inconclusive`."""

IMAGE = (6, 6)
"""The shape of the images that are offered to energies and estimators."""


class Inconclusive(Exception):
    """The check doesn't apply, or can't reach a verdict. It is skipped, and doesn't count as a failure."""


class Fault(Exception):
    """The check failed. The message says what was found, and the remedy."""


def require(holds: object, found: str, remedy: str) -> None:
    """Fail the running check unless `holds` is true. `found` is a clause, and `remedy` a sentence."""
    if not holds:
        raise Fault(f"{found}. {remedy}")


class Checklist(dict[str, Check]):
    """An ordered suite of checks, by name. Each may assume that the earlier ones passed.

    A check's function name is public, because failures quote it. Its docstring states the rule that it enforces, and is
    quoted if the check raises an unexpected exception.
    """

    def __init__(self, *checks: Check) -> None:
        super().__init__({check.__name__: check for check in checks})

    def run(self, case: Any, title: str) -> list[str]:
        """Run every check.

        Args:
            case: what each check is called with.
            title: the name of the thing under test, for messages.

        Returns:
            The names of the checks that passed. Inconclusive ones are left out.

        Raises:
            AssertionError: at the first check that fails.
        """
        passed = []
        for name, check in self.items():
            try:
                with np.errstate(all="ignore"):  # The checks report NaN and infinity themselves.
                    check(case)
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
    """An exception's type and first line, as a sentence."""
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text}".rstrip(".: ") + "."


def attempts(candidates: Callable[[list[str]], Iterator[T]], errors: Sequence[BaseException]) -> Iterator[T]:
    """Yield sets of views to try, and learn from each KeyError which view the code under test asks for by name.

    Args:
        candidates: yields the sets to try, given the names that have been asked for so far. It is restarted whenever
            a new name is found.
        errors: a list to which the caller appends each candidate's exception, before asking for the next.
    """
    wanted: list[str] = []
    queue = candidates(wanted)
    while True:
        candidate = next(queue, None)
        if candidate is None:
            return
        yield candidate
        key = errors[-1].args[0] if errors and isinstance(errors[-1], KeyError) and errors[-1].args else None
        if isinstance(key, str) and key.isidentifier() and key not in wanted:
            wanted.append(key)
            queue = candidates(wanted)


def view_names(wanted: Sequence[Any]) -> list[list[Any]]:
    """The lists of view names to try, each starting with the `wanted` ones: two views or more, and then one alone."""
    names = list(dict.fromkeys([*wanted, "x", "y"]))
    return [names[: max(2, len(wanted))], *([names[:1]] if len(wanted) < 2 else [])]
