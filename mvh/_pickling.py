"""Unpickling a model or a trainer whose constructor has gained arguments since the pickle was written."""

import inspect
from collections.abc import Mapping
from typing import Any


def restore_with_defaults(instance: object, state: Mapping[str, Any]) -> None:
    """Implement `__setstate__` for a class whose constructor stores each argument under its own name.

    An argument that the state lacks gets its default. If old pickles need another value to behave as they did, give
    the class an attribute of that name, which takes precedence.

    Args:
        instance: The object that is being unpickled or copied.
        state: Its stored attributes.
    """
    attributes = vars(instance)
    attributes.update(state)
    for cls in type(instance).__mro__[:-1]:
        constructor = vars(cls).get("__init__")
        if constructor is None:
            continue
        for name, parameter in inspect.signature(constructor).parameters.items():
            if parameter.default is not parameter.empty and not hasattr(type(instance), name):
                attributes.setdefault(name, parameter.default)
        # A user's subclass needs the arguments of the mvh class that it calls. Those of that class's own bases are
        # left out, since it may not have them at all.
        if cls.__module__.partition(".")[0] == "mvh":
            break
