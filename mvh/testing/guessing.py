"""Finding views that somebody's code can take, when it may ask for them by name."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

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
