"""Hashable copies of a user's mutable objects, such as trainers and kernels, to be static arguments of `jit`."""

import contextlib
import copy
import io
import pickle
import types
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Snapshot(Generic[Value]):
    """A hashable copy of an object, as `value`.

    Snapshots compare by their pickled settings: equal settings reuse compiled code, and changed ones don't. The
    snapshot of an object that can't be pickled equals only itself.
    """

    def __init__(self, value: Value) -> None:
        self.value = copy.deepcopy(value)
        self._key: object = object()
        code: list[object] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> int | None:
                # Classes and functions are compared by identity, since in a notebook a name may be redefined.
                if not isinstance(part, type | types.FunctionType):
                    return None
                code.append(part)
                return len(code)

        with contextlib.suppress(AttributeError, TypeError, pickle.PicklingError), io.BytesIO() as settings:
            Pickler(settings).dump(value)
            self._key = (settings.getvalue(), *code)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key
