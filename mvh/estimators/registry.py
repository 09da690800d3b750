"""Models by name: the zoo's, and those that other packages add through the `mvh.models` entry points.

An entry point names an estimator class or a bare `Energy` subclass. If another package claims a name of the zoo's, the
zoo keeps it. If two other packages claim the same name, neither gets it, since the order in which they are found is
arbitrary.

The rest of the engine knows the zoo only through this module.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Protocol, runtime_checkable

import numpy as np

from mvh.data.messages import suggest
from mvh.energies.base import Energy

GROUP = "mvh.models"
"""The group of entry points in which a package lists its models."""

GENERAL_MODELS = ("MultiViewHarmonium", "LinearGaussian")
"""Models that answer every kind of query. A message suggests them when another model can't answer one."""

MEAN_BASELINE = "MeanBaseline"
"""The model that predicts the training mean. A model that does no better has learned nothing."""
MEAN_BASELINE_ALIASES = ("mean",)
"""Other names by which that model is recognised, in a comparison that has lost its record of the classes."""
REPORT_BASELINES = ("KernelRidgeBaseline", "NeighborsBaseline", "RidgeBaseline", MEAN_BASELINE)
"""The models that a report fits when it is given no comparison."""


@runtime_checkable
class Model(Protocol):
    """What registering and saving need of a model. `Estimator`, which documents each method, implements it.

    Test a class with `issubclass`. A fitted instance also has `schema_`, `notes_` and `seed_`.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...

    def __sklearn_is_fitted__(self) -> bool: ...

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]: ...

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None: ...


def kebab(class_name: str) -> str:
    """Convert a class name to a model name. A run of capitals stays one word, except that "GPLVM" starts a new one.

    >>> kebab("SparseBinaryPCA")
    'sparse-binary-pca'
    """
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]|GPLVM)|_", "-", class_name).lower()


def model_names() -> list[str]:
    """List the name of every registered model, without importing any of them."""
    return list(_entry_points())


def model_class(name: str) -> Any:
    """Import the class that is registered under a name.

    Args:
        name: One of `model_names()`. Hyphens, underscores and case are ignored, so a class name works too.

    Returns:
        A subclass of `Estimator` or of `Energy`.

    Raises:
        ValueError: If no model has this name.
        ImportError: If the package that provides the model is broken, or if two packages claim the name.
    """
    registered = _entry_points()
    for known, entries in registered.items():
        if _normalised(known) == _normalised(name):
            return _load(known, entries)
    raise ValueError(f"Unknown model {name!r}.{suggest(name, registered)} The models are {', '.join(registered)}.")


def registered_name(cls: type) -> str | None:
    """Return the name under which exactly this class is registered, or None."""
    for name, (entry, *rivals) in _entry_points().items():
        # The zoo lists a class under its own name, so its others needn't be imported. A package may use an alias.
        if not _is_from_zoo(entry) or entry.name == cls.__name__:
            with contextlib.suppress(ImportError):
                if _load(name, [entry, *rivals]) is cls:
                    return name
    return None


def shadowed(name: str | None = None) -> list[str]:
    """Return a sentence on each model of another package that a zoo model hides. `name` limits this to one name."""
    return [
        f"The model {known!r} of the package {_package(rival)} can't be used, because mvh has a model of that name."
        " Rename its entry point."
        for known, (entry, *rivals) in _entry_points().items()
        if _is_from_zoo(entry) and (name is None or _normalised(name) == _normalised(known))
        for rival in rivals
    ]


def packages_behind(content: Any) -> dict[str, str]:
    """Find which other packages provide the models that a saved file refers to.

    Args:
        content: The JSON part of the result of `saving.pack`.

    Returns:
        The package's name for each model name that isn't the zoo's.
    """
    registered = _entry_points()
    entries = (registered[name][0] for name in _model_names_in(content) if name in registered)
    return {kebab(entry.name): _package(entry) for entry in entries if not _is_from_zoo(entry)}


def check_packages(packages: Mapping[str, str], file: str) -> None:
    """Raise ValueError unless each model of a saved file still comes from the same package.

    Args:
        packages: The result of `packages_behind` when the file was saved.
        file: The file's name, for the message.
    """
    for name, package in packages.items():
        providers = [_package(entry) for entry in _entry_points().get(name, ())]
        if not providers:
            raise ValueError(
                f"Can't load {file}. The model {name!r} is not installed. Install the package {package!r}, which"
                " provided it when the file was saved."
            )
        if providers[0] != package:
            raise ValueError(
                f"Can't load {file}. It holds the model {name!r} of the package {package!r}, but here that name belongs"
                f" to {providers[0]!r}. Load it where {package!r} alone provides the name."
            )


def _model_names_in(content: Any) -> Iterator[str]:
    """Yield every registered name that packed content refers to, at any depth."""
    if isinstance(content, dict):
        for kind in ("model", "energy_of"):
            if isinstance(content.get(kind), str):
                yield content[kind]
        content = list(content.values())
    if isinstance(content, list):
        for item in content:
            yield from _model_names_in(item)


def _entry_points() -> dict[str, list[EntryPoint]]:
    """Return, for each model name, the entry points that claim it. The zoo's comes first, and duplicates count once."""
    zoo = [EntryPoint(name, f"mvh.zoo:{name}", GROUP) for name in importlib.import_module("mvh.zoo").__all__]
    installed = sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, _package(entry)))
    by_name: dict[str, dict[str, EntryPoint]] = {}
    for entry in (*zoo, *installed):
        by_name.setdefault(_normalised(entry.name), {}).setdefault(entry.value, entry)
    groups = (list(by_target.values()) for by_target in by_name.values())
    return {kebab(entries[0].name): entries for entries in groups}


def _load(name: str, entries: list[EntryPoint]) -> Any:
    """Import the class behind a name. Any fault of another package becomes an ImportError that names the package."""
    entry = entries[0]
    if _is_from_zoo(entry):
        return entry.load()
    if len(entries) > 1:
        packages = " and ".join(map(_package, entries))
        raise ImportError(f"The packages {packages} each register a model named {name!r}. Keep only one of them.")
    problem = f"The model {name!r} of the package {_package(entry)} is broken:"
    try:
        cls = entry.load()
    except (Exception, SystemExit) as error:
        raise ImportError(f"{problem} importing {entry.value} raised {type(error).__name__}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Model | Energy)):
        raise ImportError(f"{problem} {entry.value} must be a subclass of mvh.Energy or of one of mvh's models.")
    return cls


def _is_from_zoo(entry: EntryPoint) -> bool:
    """The zoo's entry points are made by `_entry_points`, and so belong to no installed distribution."""
    return entry.dist is None


def _package(entry: EntryPoint) -> str:
    """Return the name of the entry point's distribution, as pip normalises it."""
    return "mvh" if entry.dist is None else re.sub(r"[-_.]+", "-", str(entry.dist.name)).lower()


def _normalised(name: str) -> str:
    return re.sub("[-_]", "", str(name)).lower()
