"""Saving and loading fitted models."""

import os
from collections.abc import Sequence
from typing import Any

from mvh.estimators.archive import read_archive, write_archive
from mvh.estimators.base import Estimator
from mvh.estimators.packing import pack, unpack


def save(model: Estimator, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, atomically."""
    write_archive(path, *pack(model))


def load(path: str | os.PathLike[str], *, energy: type | Sequence[type] | None = None) -> Any:
    """Read a model that `save` wrote. Nothing in the file is run or imported.

    Args:
        path: the file.
        energy: your own `Energy` class, if the model was built from one, or a list of them for a stack. Your own
            subclass of a model or of `Family` goes here too.
    """
    classes: list[Any] = [] if energy is None else list(energy) if isinstance(energy, list | tuple) else [energy]
    if not all(isinstance(cls, type) for cls in classes):
        raise ValueError(f"energy must be a class or a list of classes; got {energy!r}.")
    content, arrays = read_archive(path)
    problem = f"Can't load {os.fspath(path)!r}."
    try:
        model = unpack(content, arrays, classes)
    except ValueError as error:
        raise ValueError(f"{problem} {error}") from error
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(
            f"{problem} Its contents don't fit the model's code ({type(error).__name__}: {error}). Use the versions of"
            " mvh and of your own classes that saved it."
        ) from error
    if not isinstance(model, Estimator) or not model.__sklearn_is_fitted__():
        raise ValueError(f"{problem} It holds no fitted model. If it is a checkpoint, pass it to fit as checkpoint=.")
    return model
