"""What stands in a loaded model for a constructor argument that a file can't hold."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any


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
