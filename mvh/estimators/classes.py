"""How a saved model refers to a class. A name in a file is only ever looked up in a fixed list, never imported."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

import mvh
from mvh.energies.base import Energy
from mvh.estimators.base import Estimator
from mvh.estimators.registry import model_class, model_names, registered_name
from mvh.families import Family


def refer(cls: type) -> dict[str, str] | None:
    """A reference to a model, energy, network, family or built-in trainer class; None for any other class."""
    if _is_public(cls.__name__) and getattr(mvh, cls.__name__) is cls:
        return {"public": cls.__name__}
    if issubclass(cls, Estimator | Energy) and (name := registered_name(cls)):
        return {"model": name}
    if issubclass(cls, Energy):
        for name in model_names():
            with contextlib.suppress(ImportError):  # Another model's broken install mustn't stop a save.
                if getattr(model_class(name), "Energy", None) is cls:
                    return {"energy_of": name}
    return {"own": cls.__qualname__} if issubclass(cls, Estimator | Family | nnx.Module) else None


def look_up(reference: Mapping[str, str], own: Sequence[type]) -> Any:
    """The class that `refer` described. Unregistered ones must be among `own`."""
    ((kind, name),) = reference.items()
    if kind == "public" and _is_public(name):
        return getattr(mvh, name)
    if kind in ("model", "energy_of"):
        if name not in model_names():
            raise ValueError(
                f"The model {name!r} is not installed. Install the package that provides it, or upgrade mvh."
            )
        return model_class(name) if kind == "model" else model_class(name).Energy
    if kind != "own":
        raise ValueError(f"This version of mvh has no {name!r}. Upgrade mvh.")
    short = name.rpartition(".")[2]
    found = {cls for cls in own if cls.__qualname__ == name} or {cls for cls in own if cls.__name__ == short}
    if len(found) != 1:
        given = f" (got {', '.join(cls.__qualname__ for cls in own)})" if own else ""
        raise ValueError(
            f"The model was built from the class {short}, and a saved model holds no code. Import the class and pass"
            f" it{given}: mvh.load(path, energy={short}), or a list if there are several."
        )
    return found.pop()


def _is_public(name: str) -> bool:
    """Whether this is one of mvh's own models or trainers."""
    return name in mvh.__all__ and name[0].isupper() and hasattr(getattr(mvh, name), "get_params")
