"""Models by name: the zoo's, and those that other packages add through the `mvh.models` entry points.

An entry point names an estimator class or a bare `Energy` subclass. The zoo keeps a name that another package also
claims. A name that two other packages claim is nobody's, since which of them is found first is a matter of chance.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from mvh.data.messages import suggest
from mvh.energies.base import Energy
from mvh.estimators.base import Estimator

GROUP = "mvh.models"
_OURS = "mvh"


def kebab(class_name: str) -> str:
    """'MultiViewHarmonium' -> 'multi-view-harmonium'. Capitals in a run stay together: 'GroupNMF' -> 'group-nmf'."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]|GPLVM)|_", "-", class_name).lower()


def model_names() -> list[str]:
    """Every registered model's name. No model is imported."""
    return list(_claims())


def model_class(name: str) -> Any:
    """The estimator or energy registered under this name. Its class name works too: hyphens and case don't matter.

    Raises ImportError if the package behind the name is at fault.
    """
    claims = _claims()
    for known, entries in claims.items():
        if _squashed(known) == _squashed(name):
            return _load(known, entries)
    raise ValueError(f"Unknown model {name!r}.{suggest(name, claims)} The models are {', '.join(claims)}.")


def registered_name(cls: type) -> str | None:
    """The name under which exactly this class is registered, or None."""
    for name, entries in _claims().items():
        if entries[0].dist is not None or entries[0].name == cls.__name__:  # A package may list it under an alias.
            with contextlib.suppress(ImportError):
                if _load(name, entries) is cls:
                    return name
    return None


def shadowed(name: str | None = None) -> list[str]:
    """A sentence on each model of another package that has this name of the zoo's; by default, any of them."""
    return [
        f"The model {known!r} of the package {_package(entry)} can't be used, because mvh has a model of that name."
        " Rename its entry point."
        for known, (first, *others) in _claims().items()
        if first.dist is None and (name is None or _squashed(name) == _squashed(known))
        for entry in others
    ]


def packages_behind(content: Any) -> dict[str, str]:
    """Model name -> package, for each model of another package that this packed content refers to."""
    claims = _claims()
    firsts = (claims[name][0] for name in _models_in(content) if name in claims)
    return {kebab(entry.name): _package(entry) for entry in firsts if entry.dist is not None}


def check_packages(packages: Mapping[str, str], file: str) -> None:
    """Raise ValueError unless each of these models still comes from the package that `packages_behind` gave."""
    for name, package in packages.items():
        found = [_package(entry) for entry in _claims().get(name, ())]
        if not found:
            raise ValueError(
                f"Can't load {file}. The model {name!r} is not installed. Install the package {package!r}, which"
                " provided it when the file was saved."
            )
        if found[0] != package:
            raise ValueError(
                f"Can't load {file}. It holds the model {name!r} of the package {package!r}, but here that name belongs"
                f" to {found[0]!r}. Load it where {package!r} alone provides the name."
            )


def _models_in(content: Any) -> Iterator[str]:
    if isinstance(content, dict):
        yield from (name for kind in ("model", "energy_of") if isinstance(name := content.get(kind), str))
        content = list(content.values())
    for item in content if isinstance(content, list) else ():
        yield from _models_in(item)


def _load(name: str, entries: list[EntryPoint]) -> Any:
    first = entries[0]
    if first.dist is None:
        return first.load()
    if len(entries) > 1:
        packages = " and ".join(map(_package, entries))
        raise ImportError(f"The packages {packages} each register a model named {name!r}. Keep only one of them.")
    problem = f"The model {name!r} of the package {_package(first)} is broken:"
    try:
        cls = first.load()
    except (Exception, SystemExit) as error:
        raise ImportError(f"{problem} importing {first.value} raised {type(error).__name__}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Estimator | Energy)):
        raise ImportError(f"{problem} {first.value} must be a subclass of mvh.Energy or of one of mvh's models.")
    return cls


def _package(entry: EntryPoint) -> str:
    """The name of the entry point's distribution, as pip normalises it."""
    return _OURS if entry.dist is None else re.sub(r"[-_.]+", "-", str(entry.dist.name)).lower()


def _squashed(name: str) -> str:
    return re.sub("[-_]", "", str(name)).lower()


def _claims() -> dict[str, list[EntryPoint]]:
    """Name -> the entry points that claim it. The zoo's come first, and belong to no distribution."""
    zoo = [EntryPoint(name, f"mvh.zoo:{name}", GROUP) for name in importlib.import_module("mvh.zoo").__all__]
    claims: dict[str, dict[str, EntryPoint]] = {}
    for entry in (*zoo, *sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, _package(entry)))):
        claims.setdefault(_squashed(entry.name), {}).setdefault(entry.value, entry)
    groups = (list(by_target.values()) for by_target in claims.values())
    return {kebab(entries[0].name): entries for entries in groups}
