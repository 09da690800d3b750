"""One file from which an interrupted fit goes on to the result that it would have reached."""

import copy
import hashlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mvh.data.atomic import check_writable
from mvh.estimators.archive import read_archive, write_archive
from mvh.estimators.base import Estimator
from mvh.estimators.encoding import Data
from mvh.estimators.fingerprints import describe_settings
from mvh.estimators.packing import pack, unpack

SECONDS_BETWEEN_WRITES = 5.0
_REMEDY = "To start afresh, delete it or give another path."


class Checkpoint:
    """Named sections of a fit's state. With no path it remembers nothing.

    Opening an existing file checks that it is from the same data and settings, and gives the model the file's seed.
    """

    def __init__(self, path: Any, model: Estimator, data: Data) -> None:
        self._path, self._prefix = path, ""
        self._file: dict[str, Any] = {"sections": {}}
        self._written = [-math.inf]
        if path is None:
            return
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, such as 'fit.ckpt'; got {path!r}.")
        check_writable(path)
        identity = {"settings": describe_settings(model), "data": _digest(model, data)}
        self._file |= {"checkpoint": identity, "seed": model.seed_}
        if Path(path).expanduser().exists():
            self._file = _opened(path, identity)
            model.seed_ = self._file["seed"]

    def within(self, name: str) -> "Checkpoint":
        """The same file, for one part of a larger fit."""
        part = copy.copy(self)
        part._prefix = f"{self._prefix}{name}/"
        return part

    def get(self, name: str, like: Any) -> Any:
        """A section's arrays in the structure of `like`; or `like` itself if the fit hasn't been there yet."""
        leaves = self._file["sections"].get(self._prefix + name)
        if leaves is None:
            return like
        old, tree = jax.tree.flatten(like)
        if len(old) != len(leaves):
            raise ValueError(f"The checkpoint {str(self._path)!r} is from a fit with other code. {_REMEDY}")
        restored = [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(before)) if _is_key(before) else x
            for before, x in zip(old, leaves, strict=True)
        ]
        return jax.tree.unflatten(tree, restored)

    def put(self, name: str, tree: Any, *, now: bool = False) -> None:
        """Remember a tree of arrays and numbers, and write the file if some seconds have passed, or `now`."""
        if self._path is None:
            return
        self._file["sections"][self._prefix + name] = [
            jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)
        ]
        if now or time.monotonic() - self._written[0] >= SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        """Write all that has been put, if anything has."""
        if self._file["sections"]:
            write_archive(self._path, *pack(self._file))
            self._written[0] = time.monotonic()


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _opened(path: Any, identity: dict[str, Any]) -> dict[str, Any]:
    content, arrays = read_archive(path)
    if not isinstance(content, dict) or "dict" not in content:
        raise ValueError(f"{str(path)!r} is a saved model, not a checkpoint. Give checkpoint= another path.")
    found = unpack(content, arrays)
    old, new = found["checkpoint"]["settings"], identity["settings"]
    if changed := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        what = "; ".join(f"{key} was {old.get(key)}, and is now {new.get(key)}" for key in changed)
        raise ValueError(f"The checkpoint {str(path)!r} is from a fit with other settings: {what}. {_REMEDY}")
    if found["checkpoint"]["data"] != identity["data"]:
        raise ValueError(f"The checkpoint {str(path)!r} is from a fit to other data. {_REMEDY}")
    return found


def _digest(model: Estimator, data: Data) -> str:
    content, arrays = pack(model.schema_)
    digest = hashlib.sha256(json.dumps(content).encode())
    for x in (*arrays.values(), *data.values()):
        for start in range(0, len(x), 4096):
            digest.update(np.ascontiguousarray(x[start : start + 4096]).tobytes())
    return digest.hexdigest()
