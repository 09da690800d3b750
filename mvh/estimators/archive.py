"""The file under every saved model: safetensors arrays, and one versioned, checksummed JSON document."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

import mvh
from mvh.data.atomic import atomic_write
from mvh.estimators.registry import check_packages, packages_behind

FORMAT = 1
_KEY = "mvh"
_OPENING = b'{"__metadata__":{"mvh":'
"""What follows the header's eight-byte length. It tells a damaged file of ours from somebody else's."""


def write_archive(path: str | os.PathLike[str], content: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Write JSON values and named arrays to one file, atomically."""
    # safetensors writes an array's buffer as it lies, whatever its strides.
    arrays = {name: np.asarray(a, a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}
    document = {"format": FORMAT, "mvh": mvh.__version__, "sha256": _digest(content, arrays), "content": content}
    if packages := packages_behind(content):
        document["packages"] = packages
    with atomic_write(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, {_KEY: json.dumps(document, allow_nan=False)})
        except safetensors.SafetensorError as error:
            raise OSError(f"Can't write {os.fspath(path)!r}: {error}") from error


def read_archive(path: str | os.PathLike[str]) -> tuple[Any, dict[str, np.ndarray]]:
    """What `write_archive` wrote. Any other file is a ValueError that says what is wrong with it."""
    name, path = repr(os.fspath(path)), Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"{name} is a folder, not a saved model.")
    with path.open("rb") as file:
        opening = file.read(8 + len(_OPENING))[8:]
    damaged = f"{name} is truncated or damaged. Copy it again from its source, or fit the model again."
    foreign = f"{name} is not an mvh model file. Those are written by `model.save` and `mvh fit`."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(foreign)
            document = json.loads(text)
            if document["format"] > FORMAT:
                raise ValueError(
                    f"{name} is in format {document['format']}, written by the newer mvh {document.get('mvh')}. This is"
                    f" mvh {mvh.__version__}, which reads formats up to {FORMAT}. Upgrade mvh to load it."
                )
            arrays = {key: np.array(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
        intact = document["sha256"] == _digest(document["content"], arrays)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        if not opening:
            raise ValueError(f"{name} is empty or truncated, and is not an mvh model file.") from error
        raise ValueError(damaged if _OPENING.startswith(opening) else foreign) from error
    packages = document.get("packages", {})  # The checksum doesn't cover this entry.
    well_formed = isinstance(packages, dict) and all(isinstance(package, str) for package in packages.values())
    if not (intact and well_formed):
        raise ValueError(damaged)
    check_packages(packages, name)
    return document["content"], arrays


def _digest(content: Any, arrays: Mapping[str, np.ndarray]) -> str:
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([content, layout]).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
