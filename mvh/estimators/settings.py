"""What stands in a loaded model for a constructor argument that a file can't hold.

Constructor arguments that are newer than a checkpoint. At their defaults they are no reason to refuse it.

Text that stands for a model's settings, and is the same in every process.

One `fit` across the processes of a job. Each gives its own rows, and all must give the same kind of data.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import re
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

import mvh
from mvh.data.containers import Name, Table
from mvh.errors import FitWarning
from mvh.families import Family
from mvh.training import multihost
from mvh.training.sharding import chosen_devices, portable, spans_processes


@dataclasses.dataclass(frozen=True)
class NotSaved:
    """An argument that was code, such as an Optax transformation. Using the model doesn't need it; refitting does."""

    what: str


def unsaved_arguments(value: Any, path: str = "") -> Iterator[str]:
    """A sentence on each `NotSaved` among a model's arguments, however deep."""
    if isinstance(value, NotSaved):
        yield f"The argument {path} ({value.what}) could not be saved. To fit again, first set it with set_params."
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from unsaved_arguments(item, path)
    elif hasattr(value, "get_params") and not isinstance(value, type):
        for name, item in value.get_params(deep=False).items():
            yield from unsaved_arguments(item, f"{path}__{name}" if path else name)


_OF_EVERY_LAYER = "batch_size epochs families learning_rate optimizer random_state scale sweeps target trainer"
_RELEASED = {
    "EnergyModel": f"energy options {_OF_EVERY_LAYER}",
    "ConvolutionalHarmonium": f"filter_size n_filters n_shared stride {_OF_EVERY_LAYER}",
    "GatedHarmonium": f"n_factors n_hidden {_OF_EVERY_LAYER}",
    "MultimodalDBM": f"n_private n_shared {_OF_EVERY_LAYER}",
    "MultiViewHarmonium": f"hidden_family n_private n_shared {_OF_EVERY_LAYER}",
    "MultiWingHarmonium": f"hidden_family n_hidden {_OF_EVERY_LAYER}",
    "RBM": f"n_hidden {_OF_EVERY_LAYER}",
    "SpikeSlabHarmonium": f"n_hidden {_OF_EVERY_LAYER}",
    "CD": "k",
    "PCD": "chains k",
    "ParallelTempering": "chains k temperatures",
    "MultiPrediction": "entries likelihood noise sweeps weight",
}
"""The arguments that version 0.1.0 described, for each class that can itself be an argument. Never add to these.

A checkpoint holds only a hash of a layer's or a trainer's arguments, so it can't tell which ones it knew.
"""


def left_at_default(model: Any) -> set[str]:
    """The names of the arguments of a model or a trainer that have their default values."""
    parameters = inspect.signature(type(model).__init__).parameters
    return {
        name
        for name, value in model.get_params(deep=False).items()
        if name in parameters and _is_default(value, parameters[name].default)
    }


def unused_later_arguments(part: Any) -> set[str]:
    """The arguments that a layer or a trainer has gained since version 0.1.0, and that are at their defaults.

    The arguments that a user's own subclass adds are never among them.
    """
    for base in type(part).__mro__:
        if base.__module__.partition(".")[0] == "mvh" and base.__name__ in _RELEASED:
            later = inspect.signature(base).parameters.keys() - _RELEASED[base.__name__].split()
            return later & left_at_default(part)
    return set()


def _is_default(value: Any, default: Any) -> bool:
    """Comparing the types first keeps an array from being compared entry by entry."""
    return type(value) is type(default) and value == default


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


_ROWS_TO_COMPARE = 64


@contextlib.contextmanager
def fitting_together(model: Any) -> Iterator[None]:
    """Around a fit: join the other processes if the model's `devices` include theirs, and check that all agree."""
    asked = getattr(model, "devices", None)
    if asked is None and "devices" in vars(model) and jax.distributed.is_initialized() and jax.process_count() > 1:
        warnings.warn(
            f"This is one of {jax.process_count()} processes, and it fits a model of its own rows alone. For one model"
            " of all the rows pass devices='all'; or, if this is meant, devices=jax.local_devices().",
            FitWarning,
            stacklevel=4,
        )
    devices = chosen_devices(asked)
    with multihost.context(spans_processes(devices)):
        if not multihost.is_single_process():
            facts = {"JAX's version": jax.__version__, "jax_enable_x64": jax.config.read("jax_enable_x64")}
            facts |= {"devices": portable(devices), "checkpoint": str(model.checkpoint)}
            multihost.agree(describe_settings(model) | facts, "Give all the same settings and software.")
        yield


def check_alike(tables: Mapping[Name, Table]) -> None:
    """Refuse views or columns that differ between the processes, and warn of rows that don't."""
    if multihost.is_single_process():
        return
    multihost.agree(
        {"their views": list(tables)}, "Give all the same views in the same order, with NaN for a missing one."
    )
    for name, table in tables.items():
        remedy = "Give all the same columns in the same order, with NaN for a missing one."
        multihost.agree({f"the shape of a row of view {name!r}": table.shape}, remedy)
        columns = [] if table.columns is None else map(repr, map(table.column, range(table.width)))
        multihost.agree({f"column {i} of view {name!r}": column for i, column in enumerate(columns)}, remedy)
        multihost.agree(_types(table), "A family is inferred from it. Convert the view to the same types in all.")
    samples = [sample for sample in multihost.gather(_sample(tables), "a comparison of rows") if sample]
    if len(set(samples)) < len(samples):
        warnings.warn(
            "Some processes seem to have been given the same rows, which then count several times, and flatter the"
            " held-out score. Give each only its own.",
            FitWarning,
            stacklevel=4,
        )


def _types(table: Table) -> dict[str, Any]:
    """What the choice of families reads from the types, rather than from the values."""
    kinds = np.array([dtype.kind for dtype in table.dtypes])
    flags = [table.column(i) for i in np.flatnonzero(kinds == "b")]
    numeric = table.columns is not None or table.width == 1 or kinds[0] in "biuf"
    return {f"the boolean columns of view {table.name!r}": flags, f"whether view {table.name!r} is numeric": numeric}


def _sample(tables: Mapping[Name, Table]) -> str:
    """A digest of the number of rows and of some cells; empty if there are too few for a match to mean anything."""
    rows = len(next(iter(tables.values())))
    if rows < 8:
        return ""
    chosen = np.linspace(0, rows - 1, _ROWS_TO_COMPARE).astype(int)
    cells = [t.take(chosen).labels(np.arange(0, t.width, -(-t.width // 256))).tolist() for t in tables.values()]
    return hashlib.sha256(repr((rows, cells)).encode()).hexdigest()
