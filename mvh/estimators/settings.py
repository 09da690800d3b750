"""A model's constructor arguments: marking those that a file can't hold, and describing them as text.

The text is the same in every process and every run. It tells whether a checkpoint is from a fit with the same
settings, and whether all the processes of one job have the same settings.
"""

import dataclasses
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np
from flax import nnx

import mvh
from mvh._compat import FIRST_ARGUMENTS
from mvh.energies.base import Energy
from mvh.families import Family

VERSION = "mvh's version"
"""The key under which `describe_settings` gives the version of mvh."""

_NO_EFFECT = ("callback", "checkpoint", "devices", "progress", "warm_start")
"""Arguments that don't change the steps of a fit. A checkpoint checks for itself where a warm start began."""

_LIBRARIES = ("mvh", "flax", "jax", "optax", "sklearn", "builtins", "abc", "typing")
"""Classes from these packages are described by name. Any other class is described by its code too."""

_LONGEST_TEXT = 80


class HasArguments(Protocol):
    """A model or a trainer: an object that gives its constructor's arguments as in scikit-learn."""

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class NotSaved:
    """What a loaded model has in place of an argument that was code, such as an Optax transformation.

    The model can be used without the argument, but can't be fitted again until it is set.

    Attributes:
        what: The name of the original value, or of its type.
    """

    what: str


def unsaved_arguments(value: Any, path: str = "") -> Iterator[str]:
    """Yield a sentence on each `NotSaved` among a model's arguments, however deeply it is nested.

    Args:
        value: A model, or one of its arguments.
        path: The name of that argument, as `set_params` takes it.
    """
    if isinstance(value, NotSaved):
        yield f"The argument {path} ({value.what}) could not be saved. To fit again, first set it with set_params."
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from unsaved_arguments(item, path)
    elif hasattr(value, "get_params") and not isinstance(value, type):
        for name, item in value.get_params(deep=False).items():
            yield from unsaved_arguments(item, f"{path}__{name}" if path else name)


def describe_settings(model: HasArguments) -> dict[str, str]:
    """Describe everything but the data that affects the result of a model's fit.

    Args:
        model: The model.

    Returns:
        A short text for its class, for the version of mvh, and for each argument. A long one, such as that of an
        Optax transformation or of a stack's layers, is replaced by its hash.
    """
    arguments = {name: _text(value) for name, value in _arguments(model).items() if name not in _NO_EFFECT}
    settings = {"the model": type(model).__name__, VERSION: mvh.__version__, **arguments}
    return {
        name: text if len(text) <= _LONGEST_TEXT else hashlib.sha256(text.encode()).hexdigest()[:12]
        for name, text in settings.items()
    }


def changed_settings(stored: Mapping[str, str], model: HasArguments) -> list[str]:
    """Compare a model's settings with an earlier description of them, apart from the version of mvh.

    An argument that the description lacks was added to the constructor later. It counts as unchanged while it has its
    default value.

    Args:
        stored: An earlier result of `describe_settings`.
        model: The model.

    Returns:
        A phrase on each setting that differs.
    """
    current = describe_settings(model)
    added = _left_at_default(model) - stored.keys()
    compared = sorted((stored.keys() | current.keys()) - {VERSION, *added, *_NO_EFFECT})
    return [
        f"{name} was {stored.get(name)}, and is now {current.get(name)}"
        for name in compared
        if stored.get(name) != current.get(name)
    ]


def differ(first: Any, second: Any) -> bool:
    """Whether two values of an argument would give different fits."""
    return first is not second and _text(_comparable(first)) != _text(_comparable(second))


def digest_of(arrays: Iterable[Any]) -> str:
    """Hash the shapes and values of some arrays."""
    digest = hashlib.sha256()
    for x in map(np.asarray, arrays):
        digest.update(str(x.shape).encode() + x.tobytes())
    return digest.hexdigest()


def energy_digest(energy: Energy) -> str:
    """Hash an energy's arrays, apart from the state of random-number streams, from which it never draws."""
    return digest_of(jax.tree.leaves(nnx.state(energy, nnx.Not(nnx.RngState))))


def _arguments(model: HasArguments) -> dict[str, Any]:
    """Return a model's arguments, ready for `_text`."""
    return {name: _comparable(x) if name == "energy" else x for name, x in model.get_params(deep=False).items()}


def _comparable(value: Any) -> Any:
    """Return an energy's class, its plain attributes and its digest, since its repr leaves out most of its arrays."""
    if not isinstance(value, Energy):
        return value
    plain = sorted((name, x) for name, x in vars(value).items() if isinstance(x, int | float | str))
    return [type(value), plain, energy_digest(value)]


def _left_at_default(model: HasArguments) -> set[str]:
    """Return the names of the arguments that have their default values."""
    parameters = inspect.signature(type(model).__init__).parameters
    return {
        name
        for name, value in model.get_params(deep=False).items()
        if name in parameters and _is_default(value, parameters[name].default)
    }


def _is_default(value: Any, default: Any) -> bool:
    # Comparing the types first keeps an array from being compared entry by entry.
    return type(value) is type(default) and value == default


def _omitted_defaults(nested: HasArguments) -> set[str]:
    """Return the arguments to leave out of the text of a layer or a trainer, because they are at their defaults.

    A checkpoint holds only a hash of that text, so the text must not change when a class of mvh gains an argument.
    The arguments of version 0.1.0 are never left out, because its checkpoints included them. Nor are those that a
    user's own subclass adds, whose defaults the user may edit.
    """
    for cls in type(nested).__mro__:
        if cls.__module__.partition(".")[0] == "mvh":
            later = inspect.signature(cls).parameters.keys() - FIRST_ARGUMENTS.get(cls.__name__, "").split()
            return later & _left_at_default(nested)
    return set()


def _text(value: Any, enclosing: tuple[int, ...] = ()) -> str:
    """Describe any value, with no memory addresses. Stored checkpoints hold this text, so its form must not change.

    `enclosing` has the ids of the objects that contain this one, so that a cycle of references ends.
    """
    text = functools.partial(_text, enclosing=(*enclosing, id(value)))
    if id(value) in enclosing or isinstance(value, types.ModuleType):
        return ""
    if isinstance(value, type):
        code = _user_code(value)
        return value.__qualname__ + (text(code) if code else "")
    if hasattr(value, "get_params"):
        omitted = {*_NO_EFFECT, *_omitted_defaults(value)}
        arguments = {name: item for name, item in _arguments(value).items() if name not in omitted}
        return f"{text(type(value))}({', '.join(f'{name}={text(item)}' for name, item in arguments.items())})"
    if isinstance(value, Family) and _user_code(type(value)):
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
    if inspect.isfunction(value):  # An optimiser's settings are in the closures of its functions.
        return text([value.__code__, value.__defaults__, value.__kwdefaults__, inspect.getclosurevars(value).nonlocals])
    if type(value).__repr__ is object.__repr__:
        return text(type(value)) + text(getattr(value, "__dict__", {}))
    return re.sub(r" at 0x\w+", "", repr(value))


def _user_code(cls: type) -> list[Any]:
    """List the name, code and defaults of each method of a class that doesn't come from a library."""
    return [
        [name, method.__code__, method.__defaults__, method.__kwdefaults__]
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in _LIBRARIES
        for name, method in vars(base).items()
        if inspect.isfunction(method)
    ]
