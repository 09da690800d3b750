"""Text that stands for a model's settings, and is the same in every process."""

import functools
import hashlib
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import mvh
from mvh.estimators.later_arguments import unused_later_arguments
from mvh.families import Family

VERSION = "mvh's version"
"""The key of the one setting that is neither an argument nor the model's class."""

_NO_EFFECT = ("checkpoint", "devices", "progress")
_LIBRARIES = ("mvh", "flax", "jax", "optax", "sklearn", "builtins", "abc", "typing")


def describe_settings(model: Any) -> dict[str, str]:
    """Argument -> text, for each that affects the result. Code, such as an Optax transformation, gives a hash."""
    params = {name: _text(value) for name, value in model.get_params(deep=False).items() if name not in _NO_EFFECT}
    settings = {"the model": type(model).__name__, VERSION: mvh.__version__, **params}
    return {
        name: text if len(text) <= 80 else hashlib.sha256(text.encode()).hexdigest()[:12]
        for name, text in settings.items()
    }


def _text(value: Any, within: tuple[int, ...] = ()) -> str:
    """`within` identifies the objects that hold this one, so that a cycle ends."""
    text = functools.partial(_text, within=(*within, id(value)))
    if id(value) in within or isinstance(value, types.ModuleType):
        return ""
    if isinstance(value, type):
        return value.__qualname__ + (text(code) if (code := _own_code(value)) else "")
    if hasattr(value, "get_params"):
        left_out = {*_NO_EFFECT, *unused_later_arguments(value)}
        params = {name: item for name, item in value.get_params(deep=False).items() if name not in left_out}
        return f"{text(type(value))}({', '.join(f'{name}={text(item)}' for name, item in params.items())})"
    if isinstance(value, Family) and _own_code(type(value)):
        return text(type(value)) + repr(value)
    if isinstance(value, Mapping):
        return text(list(value.items()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text, value))}]"
    if isinstance(value, set | frozenset):
        return str(sorted(map(text, value)))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return str(np.asarray(value).tolist())
    if isinstance(value, types.CodeType):
        return text([value.co_code.hex(), value.co_names, value.co_consts])
    if isinstance(value, functools.partial):
        return text([value.func, value.args, value.keywords])
    if inspect.isfunction(value):  # An optimiser's settings are in its closures.
        return text([value.__code__, value.__defaults__, value.__kwdefaults__, inspect.getclosurevars(value).nonlocals])
    if type(value).__repr__ is object.__repr__:
        return text(type(value)) + text(getattr(value, "__dict__", {}))
    return re.sub(r" at 0x\w+", "", repr(value))


def _own_code(cls: type) -> list[Any]:
    """The methods and their defaults that a user's class, such as an energy or a trainer, adds to the libraries'."""
    return [
        [name, method.__code__, method.__defaults__, method.__kwdefaults__]
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in _LIBRARIES
        for name, method in vars(base).items()
        if inspect.isfunction(method)
    ]
