"""Import a package's public names on first use, so that `mvh --help` loads neither JAX nor scikit-learn."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_getattr(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Build a module-level `__getattr__` that imports each public name when it is first used.

    Args:
        package: the package's dotted name.
        homes: public name -> the submodule that defines it. A name that maps to itself is the submodule.
    """

    def __getattr__(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return __getattr__
