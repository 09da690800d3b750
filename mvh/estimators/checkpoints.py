"""What an interrupted fit goes on from, to the result that it would have reached: a file, or a folder.

The digest of training data in the first release's checkpoints, so that those still resume.

It covers every bit of the scaling, so the sums here must stay exactly as that release took them.
"""

import copy
import dataclasses
import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mvh._encoded import Data, Encoded
from mvh._streams import summary
from mvh.data.containers import Name, Table
from mvh.data.io.atomic import check_writable
from mvh.estimators.base import Estimator
from mvh.estimators.saving import pack, read_archive, unpack, write_archive
from mvh.estimators.settings import VERSION, describe_settings, left_at_default
from mvh.families import Gaussian
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema
from mvh.training import multihost
from mvh.training.sharding import key_data, keyed_like


def first_digest(schema: Schema, data: Data, scale: bool) -> str | None:
    """None if the blocks don't come straight from the caller's views."""
    tables: dict[Name, Any] = {name: getattr(data[blocks[0]], "table", None) for name, blocks in schema.groups.items()}
    if any(table is None for table in tables.values()):
        return None
    views = {name: _rescaled(view, tables[name]) if scale else view for name, view in schema.views.items()}
    blocks = {block: (view, tables[name]) for name, view in views.items() for block in view.blocks}

    def encoded(block: str) -> Iterator[np.ndarray]:
        view, table = blocks[block]
        return (view.encode_block(block, part) for part in _chunks(table, view.blocks[block].size))

    content, arrays = pack(dataclasses.replace(schema, views=views, means={b: _mean(encoded(b)) for b in blocks}))
    digest = hashlib.sha256(json.dumps(content).encode())
    for parts in (arrays.values(), *map(encoded, blocks)):
        for x in parts:
            digest.update(np.ascontiguousarray(x).tobytes())
    return digest.hexdigest()


def _chunks(table: Table, width: int) -> Iterator[Table]:
    step = max(1, min(4096, 2**24 // width))
    return (table.take(slice(start, start + step)) for start in range(0, len(table), step))


def _rescaled(view: Encoding, table: Table) -> Encoding:
    """The view with that release's means and deviations for its standardised columns."""
    numeric = np.setdiff1d(np.arange(table.width), list(view.classes))
    gaussian = [i for block, f in view.blocks.items() if type(f) is Gaussian for i in view.positions[block]]
    if not (scaled := np.isin(numeric, gaussian) & (view.modelled & np.isnan(view.constant))[numeric]).any():
        return view
    count, mean, squares = np.zeros((3, len(numeric)))
    low, high = np.full((2, len(numeric)), np.nan)
    for part in _chunks(table, table.width):
        x = part.numbers(numeric)
        count += np.sum(~np.isnan(x), axis=0)
        low, high = np.fmin(low, np.fmin.reduce(x)), np.fmax(high, np.fmax.reduce(x))
    span = np.where(high > low, high - low, 1.0)
    for part in _chunks(table, table.width):
        x = (part.numbers(numeric) - low) / span
        mean += np.nansum(x, axis=0) / count.clip(1)
        squares += np.nansum(x**2, axis=0) / count.clip(1)
    offset, scale = view.offset.copy(), view.scale.copy()
    offset[numeric[scaled]] = (low + mean * span)[scaled]
    scale[numeric[scaled]] = (np.sqrt((squares - mean**2).clip(0)) * span)[scaled]
    return dataclasses.replace(view, offset=offset, scale=scale)


def _mean(parts: Iterator[np.ndarray]) -> np.ndarray:
    total = seen = np.zeros(())
    for x in parts:
        total, seen = total + np.nansum(x, axis=0, dtype=np.float64), seen + np.sum(~np.isnan(x), axis=0)
    return (total / seen.clip(1)).astype(np.float32)


SECONDS_BETWEEN_WRITES = 5.0
_SAMPLED = "sampled "
"""Tells a digest from those of the first release, which read every row."""
_REMEDY = "To start afresh, delete it or give another path."


class _File:
    """The checkpoint of one process."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        check_writable(path)
        self._path = path

    def read(self) -> tuple[Any, dict[str, np.ndarray]] | None:
        return read_archive(self._path) if Path(self._path).expanduser().exists() else None

    def write(self, content: Any, arrays: dict[str, np.ndarray]) -> None:
        write_archive(self._path, content, arrays)


class Checkpoint:
    """Named sections of a fit's state. With no path it remembers nothing.

    Opening an existing file checks that it is from the same data and settings, and gives the model the file's seed.
    A file from an earlier version of mvh is accepted, and goes on naming that version as the one that began the fit.
    """

    def __init__(self, path: Any, model: Estimator, data: Data) -> None:
        self._path, self._prefix = path, ""
        self._file: dict[str, Any] = {"sections": {}}
        self._due = [-math.inf]
        if path is None:
            return
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, such as 'fit.ckpt'; got {path!r}.")
        self._store = _store(path)
        identity: dict[str, Any] = {"settings": describe_settings(model), "data": _digest(model, data)}
        self._file |= {"checkpoint": identity, "seed": model.seed_}
        if found := self._store.read():
            self._file = _opened(path, found[0], found[1], model)
            digest = self._file["checkpoint"]["data"]
            ours = (
                identity["data"] if digest.startswith(_SAMPLED) else first_digest(_as_trained(model), data, model.scale)
            )
            if digest != ours:
                split = "" if multihost.is_single_process() else ", or to rows divided otherwise among the processes"
                raise ValueError(f"The checkpoint {str(path)!r} is from a fit to other data{split}. {_REMEDY}")
            self._file["checkpoint"]["data"] = identity["data"]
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
        # A log has no rows at first; any other array keeps its shape.
        if len(old) != len(leaves) or any(
            np.size(x) and np.shape(key_data(x)) != np.shape(y) for x, y in zip(old, leaves, strict=True)
        ):
            raise ValueError(f"The checkpoint {str(self._path)!r} is from a fit with other code. {_REMEDY}")
        return jax.tree.unflatten(tree, map(keyed_like, old, leaves))

    def put(self, name: str, tree: Any, *, now: bool = False) -> None:
        """Remember a tree of arrays and numbers, and write the file if some seconds have passed, or `now`."""
        if self._path is None:
            return
        self._file["sections"][self._prefix + name] = list(map(key_data, jax.tree.leaves(tree)))
        if now or multihost.first(time.monotonic() >= self._due[0], "the time of a checkpoint"):
            self.write()

    def write(self) -> None:
        """Write all that has been put, if anything has."""
        if self._file["sections"]:
            began = time.monotonic()
            self._store.write(*pack(self._file))
            ended = time.monotonic()
            # Slow writes are spaced out, to about a tenth of the time.
            self._due[0] = ended + SECONDS_BETWEEN_WRITES * max(1, 2 * (ended - began))


def began_in_row_order(path: Any) -> bool:
    """Whether there is a checkpoint here from a fit that mvh 0.1.0 began, which took rows in the caller's order."""
    if not isinstance(path, str | os.PathLike) or not (found := _store(path).read()):
        return False
    content = unpack(*found) if isinstance(found[0], dict) and "dict" in found[0] else None
    return content is not None and _release(content["checkpoint"]["settings"][VERSION]) < (0, 2)


def _store(path: str | os.PathLike[str]) -> Any:
    if multihost.is_single_process():
        return _File(path)
    from mvh.estimators.shared_folder import SharedFolder  # Orbax is slow to import.

    return SharedFolder(path)


def _opened(path: Any, content: Any, arrays: dict[str, np.ndarray], model: Estimator) -> dict[str, Any]:
    if not isinstance(content, dict) or "dict" not in content:
        raise ValueError(f"{str(path)!r} is a saved model, not a checkpoint. Give checkpoint= another path.")
    found = unpack(content, arrays)
    old, new = found["checkpoint"]["settings"], describe_settings(model)
    if _release(old[VERSION]) > _release(new[VERSION]):
        raise ValueError(
            f"The checkpoint {str(path)!r} is from the newer mvh {old[VERSION]}, and this is mvh {new[VERSION]}."
            f" Upgrade mvh to resume it. {_REMEDY}"
        )
    unused = left_at_default(model) - old.keys()  # These arguments were added after the file was written.
    compared = (old.keys() | new.keys()) - {VERSION, *unused}
    if changed := sorted(key for key in compared if old.get(key) != new.get(key)):
        what = "; ".join(f"{key} was {old.get(key)}, and is now {new.get(key)}" for key in changed)
        raise ValueError(f"The checkpoint {str(path)!r} is from a fit with other settings: {what}. {_REMEDY}")
    return found


def _release(version: str) -> tuple[int, ...]:
    """A version's three numbers, which compare in the order of the releases."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _as_trained(model: Estimator) -> Schema:
    """The model's schema without the fields that only concern results, which older checkpoints don't cover."""
    views = {name: dataclasses.replace(v, categories=None, limits=None) for name, v in model.schema_.views.items()}
    return dataclasses.replace(model.schema_, views=views)


def _digest(model: Estimator, data: Data) -> str:
    """Of the schema, of each column's statistics over all the rows, and of a bounded sample of them in order."""
    content, arrays = pack(_as_trained(model))
    digest = hashlib.sha256(json.dumps(content).encode())
    statistics = [x for block in data.values() for x in (np.array(len(block)), *summary(block).arrays())]
    for x in (*arrays.values(), *statistics, *Encoded(data).sample().values()):
        digest.update(np.ascontiguousarray(x).data)
    return _SAMPLED + digest.hexdigest()
