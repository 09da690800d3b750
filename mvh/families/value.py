"""A family as a value: a shape and some options, which compiled code can be keyed on."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class _Shaped:
    unit_shape: tuple[int, ...]


class Value(_Shaped):
    """Each attribute can be set once. Those without a leading underscore, but for the shape, are the options."""

    def __init__(self, n: int | Sequence[int]) -> None:
        try:
            shape = tuple(map(operator.index, n)) if isinstance(n, Sequence) else (operator.index(n),)
        except TypeError:
            shape = ()
        if not shape or min(shape) < 1:
            raise ValueError(f"{type(self).__name__} needs a positive number of units, or a shape of them; got {n!r}.")
        object.__setattr__(self, "unit_shape", shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(f"A family is immutable, so {name!r} can't change. Make a new one.")
        try:
            hash(None if name.startswith("_") else value)
        except TypeError:
            raise TypeError(
                f"{type(self).__name__}.{name} must be a number, text or a tuple of them; got {type(value).__name__}."
            ) from None
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Value) and type(other) is type(self)
        return same_kind and (self.unit_shape, self.options) == (other.unit_shape, other.options)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.unit_shape, frozenset(self.options.items())))

    def __repr__(self) -> str:
        n = self.unit_shape[0] if len(self.unit_shape) == 1 else self.unit_shape
        return f"{type(self).__name__}({n}{''.join(f', {name}={value!r}' for name, value in self.options.items())})"

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments."""
        return {name: value for name, value in vars(self).items() if name != "unit_shape" and name[0] != "_"}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example's values."""
        return self.unit_shape

    @property
    def size(self) -> int:
        """The number of elements in one example's values."""
        return math.prod(self.shape)
