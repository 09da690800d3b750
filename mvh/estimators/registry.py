"""Models by name: the zoo's, and those that other packages add through the `mvh.models` entry points."""

import importlib
import re
from importlib import metadata
from typing import Any

from mvh.data.messages import suggest


def kebab(class_name: str) -> str:
    """'MultiViewHarmonium' -> 'multi-view-harmonium'. Capitals in a run stay together: 'GroupNMF' -> 'group-nmf'."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]|GPLVM)|_", "-", class_name).lower()


def model_names() -> list[str]:
    """Every registered model's name. No model is imported."""
    return list(_sources())


def model_class(name: str) -> Any:
    """The model registered under this name. Its class name works too, and hyphens and letter case don't matter."""
    sources = _sources()
    for known, source in sources.items():
        if _squashed(known) == _squashed(name):
            return source.load()
    raise ValueError(f"Unknown model {name!r}.{suggest(name, sources)} The models are {', '.join(sources)}.")


def registered_name(cls: type) -> str | None:
    """The name under which exactly this class is registered, or None."""
    for name, source in _sources().items():
        if source.attr.rpartition(".")[2] == cls.__name__ and source.load() is cls:
            return name
    return None


def _squashed(name: str) -> str:
    return re.sub("[-_]", "", str(name)).lower()


def _sources() -> dict[str, metadata.EntryPoint]:
    zoo = importlib.import_module("mvh.zoo")
    sources = {kebab(name): metadata.EntryPoint(name, f"mvh.zoo:{name}", "mvh.models") for name in zoo.__all__}
    for entry in metadata.entry_points(group="mvh.models"):
        sources.setdefault(kebab(entry.name), entry)
    return sources
