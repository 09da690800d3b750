"""Checkpoints, from which an interrupted fit resumes and reaches the result that it would have reached unbroken.

A checkpoint holds the fit's settings, a digest of its training data, its seed, and named sections of training state.
It is a file for a fit in one process, and a folder for a fit across several.
"""

import copy
import dataclasses
import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

import mvh
from mvh._encoded import Data, Encoded
from mvh._streams import summary
from mvh.data.containers import Name, Table
from mvh.data.io.atomic import check_writable
from mvh.estimators.saving import Arrays, pack, read_archive, unpack, write_archive
from mvh.estimators.settings import VERSION, HasArguments, changed_settings, describe_settings
from mvh.families import Gaussian
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema
from mvh.training import multihost
from mvh.training.contrastive import without_kernel_states
from mvh.training.sharding import key_data, wrap_key_data_like

SECONDS_BETWEEN_WRITES = 5.0
"""The least time between two writes of a checkpoint, unless one is forced."""

_DIGEST_PREFIX = "sampled "
"""Marks a digest of a sample of the rows. Those of the first release have no prefix, and cover every row."""

_REMEDY = "To start afresh, delete it or give another path."

Tree = TypeVar("Tree")


class ModelInTraining(HasArguments, Protocol):
    """What a checkpoint needs of the model that is being fitted. `Estimator` documents each attribute."""

    schema_: Schema
    seed_: int
    scale: bool


class Checkpoint:
    """The state of a fit, as named sections that are written to disk from time to time.

    If the checkpoint exists already, it must be from the same data and settings, and the model is given its seed. One
    from an earlier version of mvh is accepted, and goes on naming that version as the one that began the fit.

    Args:
        path: The file or folder. If it is None, the checkpoint remembers nothing.
        model: The model that is being fitted.
        data: Its encoded training rows.
        length: The argument that counts the epochs of the fit's last stage. It may have grown since the file was
            written, since no step depends on how many follow.
        given: A digest, or None, of each other thing that the fit depends on, by what an error calls it.

    Raises:
        ValueError: If the path can't be written, or holds anything but a checkpoint of this fit.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        model: ModelInTraining,
        data: Data,
        *,
        length: str = "epochs",
        given: Mapping[str, str | None] | None = None,
    ) -> None:
        self._path = path
        self._prefix = ""
        self._content: dict[str, Any] = {"sections": {}}
        self._next_write = [-math.inf]  # It is in a list so that the copies that `within` makes share it.
        if path is None:
            return
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, such as 'fit.ckpt'; got {path!r}.")
        self._storage = _storage_at(path)
        digest = _data_digest(model.schema_, data)
        digests = {name: value for name, value in (given or {}).items() if value is not None}
        stored = self._storage.read()
        if stored is None:
            self._content["checkpoint"] = {"settings": describe_settings(model), "data": digest, "given": digests}
            self._content["seed"] = model.seed_
            return
        if not _is_checkpoint(stored[0]):
            raise ValueError(f"{str(path)!r} is a saved model, not a checkpoint. Give checkpoint= another path.")
        self._content = unpack(*stored)
        self._check_settings(model, length)
        self._check_given(digests)
        self._check_data(model, data, digest)
        self._content["checkpoint"]["data"] = digest
        model.seed_ = self._content["seed"]

    @property
    def from_first_release(self) -> bool:
        """Whether version 0.1.0 began the fit."""
        return "checkpoint" in self._content and _is_of_first_release(self._content)

    def within(self, name: str) -> "Checkpoint":
        """Return a view of this checkpoint for one stage of a fit, such as a layer. Its section names get a prefix."""
        stage = copy.copy(self)
        stage._prefix = f"{self._prefix}{name}/"
        return stage

    def get(self, name: str, like: Tree) -> Tree:
        """Read a section.

        Args:
            name: The section's name.
            like: A pytree with the structure of the one that was stored. Leaves are matched by position.

        Returns:
            The stored leaves in that structure; or `like` itself, if the fit hasn't reached this section yet.
        """
        stored = self._content["sections"].get(self._prefix + name)
        if stored is None:
            return like
        if len(jax.tree.leaves(like)) > len(stored):  # A fit from before kernels had states goes on without them.
            like = without_kernel_states(like)
        leaves, structure = jax.tree.flatten(like)
        # An empty leaf, such as a log that has no rows yet, may have grown. Any other must have kept its shape.
        if len(leaves) != len(stored) or any(
            np.size(x) and np.shape(key_data(x)) != np.shape(y) for x, y in zip(leaves, stored, strict=True)
        ):
            raise ValueError(f"The checkpoint {str(self._path)!r} is from a fit with other code. {_REMEDY}")
        return jax.tree.unflatten(structure, map(wrap_key_data_like, leaves, stored))

    def put(self, name: str, tree: Any, *, now: bool = False) -> None:
        """Set a section, and write the checkpoint if enough time has passed since the last write.

        Args:
            name: The section's name.
            tree: A pytree of arrays, numbers and random keys.
            now: Whether to write in any case.
        """
        if self._path is None:
            return
        self.keep(name, tree)
        # All the processes must write together, so the first one's clock decides.
        if now or multihost.first(time.monotonic() >= self._next_write[0], "the time of a checkpoint"):
            self.write()

    def keep(self, name: str, tree: Any) -> None:
        """Set a section without writing, so that it reaches the disk together with the next one."""
        if self._path is not None:
            self._content["sections"][self._prefix + name] = list(map(key_data, jax.tree.leaves(tree)))

    def write(self) -> None:
        """Write all the sections to disk, if there are any."""
        if self._content["sections"]:
            began = time.monotonic()
            self._storage.write(*pack(self._content))
            ended = time.monotonic()
            # Slow writes are spaced out, so that they take at most about a tenth of the time.
            self._next_write[0] = ended + SECONDS_BETWEEN_WRITES * max(1, 2 * (ended - began))

    def _check_settings(self, model: ModelInTraining, length: str) -> None:
        stored = self._content["checkpoint"]["settings"]
        if _version_numbers(stored[VERSION]) > _version_numbers(mvh.__version__):
            raise ValueError(
                f"The checkpoint {str(self._path)!r} is from the newer mvh {stored[VERSION]}, and this is mvh"
                f" {mvh.__version__}. Upgrade mvh to resume it. {_REMEDY}"
            )
        now = describe_settings(model).get(length)
        if 0 < _number(stored.get(length)) <= _number(now):
            stored[length] = now
        if changes := changed_settings(stored, model):
            raise ValueError(
                f"The checkpoint {str(self._path)!r} is from a fit with other settings: {'; '.join(changes)}. {_REMEDY}"
            )

    def _check_data(self, model: ModelInTraining, data: Data, digest: str) -> None:
        stored = self._content["checkpoint"]["data"]
        is_current = stored.startswith(_DIGEST_PREFIX)
        if stored != (digest if is_current else _first_release_digest(model.schema_, data, model.scale)):
            split = "" if multihost.is_single_process() else ", or to rows divided otherwise among the processes"
            raise ValueError(f"The checkpoint {str(self._path)!r} is from a fit to other data{split}. {_REMEDY}")

    def _check_given(self, digests: dict[str, str]) -> None:
        stored = self._content["checkpoint"].get("given", {})
        for name in sorted(stored.keys() | digests.keys()):
            if stored.get(name) != digests.get(name):
                raise ValueError(f"The checkpoint {str(self._path)!r} is from a fit with other {name}. {_REMEDY}")


def _number(text: str | None) -> float:
    """Return the number that a setting's text stands for, or NaN."""
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def _is_of_first_release(content: dict[str, Any]) -> bool:
    return _version_numbers(content["checkpoint"]["settings"][VERSION]) < (0, 2)


def _is_checkpoint(content: Any) -> bool:
    """Whether the packed content of an archive is a dict, as a checkpoint's is and a saved model's is not."""
    return isinstance(content, dict) and "dict" in content


def _version_numbers(version: str) -> tuple[int, ...]:
    """Return a version's three numbers, which compare in the order of the releases."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _data_digest(schema: Schema, data: Data) -> str:
    """Hash the schema, each column's statistics over all the rows, and a bounded sample of the rows in their order."""
    content, arrays = pack(_without_output_fields(schema))
    digest = hashlib.sha256(json.dumps(content).encode())
    statistics = [x for block in data.values() for x in (np.array(len(block)), *summary(block).arrays())]
    for x in (*arrays.values(), *statistics, *Encoded(data).sample().values()):
        digest.update(np.ascontiguousarray(x).data)
    return _DIGEST_PREFIX + digest.hexdigest()


def _without_output_fields(schema: Schema) -> Schema:
    """Drop the fields of a schema that only shape results. They don't affect a fit, and older digests lack them."""
    views = {name: dataclasses.replace(view, categories=None, limits=None) for name, view in schema.views.items()}
    return dataclasses.replace(schema, views=views)


# Where a checkpoint is kept.


class _Storage(Protocol):
    """A place for the result of `pack`."""

    def read(self) -> tuple[Any, Arrays] | None:
        """Return what was last written, or None if nothing has been."""

    def write(self, content: Any, arrays: Arrays) -> None:
        """Replace what is stored, atomically."""


class _File:
    """The storage of a fit in one process, in the file format of a saved model."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        check_writable(path)
        self._path = path

    def read(self) -> tuple[Any, Arrays] | None:
        return read_archive(self._path) if Path(self._path).expanduser().exists() else None

    def write(self, content: Any, arrays: Arrays) -> None:
        write_archive(self._path, content, arrays)


def _storage_at(path: str | os.PathLike[str]) -> _Storage:
    if multihost.is_single_process():
        return _File(path)
    from mvh.estimators.shared_folder import SharedFolder  # Orbax is slow to import.

    return SharedFolder(path)


# Checkpoints of version 0.1.0. Their digest covers every bit of the scaling and of the means, so the sums below must
# stay exactly as that version computed them, down to the size of the chunks.


def began_in_row_order(path: object) -> bool:
    """Whether `path` holds a checkpoint of a fit that version 0.1.0 began, which kept the caller's order of rows."""
    if not isinstance(path, str | os.PathLike):
        return False
    stored = _storage_at(path).read()
    if stored is None or not _is_checkpoint(stored[0]):
        return False
    return _is_of_first_release(unpack(*stored))


def _first_release_digest(schema: Schema, data: Data, scale: bool) -> str | None:
    """Hash the schema and every encoded row. Return None if the blocks don't come straight from the caller's tables."""
    schema = _without_output_fields(schema)
    tables: dict[Name, Any] = {name: getattr(data[blocks[0]], "table", None) for name, blocks in schema.groups.items()}
    if any(table is None for table in tables.values()):
        return None
    views = {name: _first_release_scaling(view, tables[name]) if scale else view for name, view in schema.views.items()}
    sources = {block: (view, tables[name]) for name, view in views.items() for block in view.blocks}

    def encoded(block: str) -> Iterator[np.ndarray]:
        view, table = sources[block]
        return (view.encode_block(block, chunk) for chunk in _chunks(table, view.blocks[block].size))

    means = {block: _observed_mean(encoded(block)) for block in sources}
    content, arrays = pack(dataclasses.replace(schema, views=views, means=means))
    digest = hashlib.sha256(json.dumps(content).encode())
    for chunks in (arrays.values(), *map(encoded, sources)):
        for x in chunks:
            digest.update(np.ascontiguousarray(x).tobytes())
    return digest.hexdigest()


def _first_release_scaling(view: Encoding, table: Table) -> Encoding:
    """Return the view's encoding with that version's means and standard deviations for its standardised columns."""
    numeric = np.setdiff1d(np.arange(table.width), list(view.classes))
    gaussian = [i for block, family in view.blocks.items() if type(family) is Gaussian for i in view.positions[block]]
    scaled = np.isin(numeric, gaussian) & (view.modelled & np.isnan(view.constant))[numeric]
    if not scaled.any():
        return view

    # The first pass finds each column's range, and the second its moments after mapping that range to [0, 1].
    count, mean, mean_square = np.zeros((3, len(numeric)))
    low, high = np.full((2, len(numeric)), np.nan)
    for chunk in _chunks(table, table.width):
        x = chunk.numbers(numeric)
        count += np.sum(~np.isnan(x), axis=0)
        low = np.fmin(low, np.fmin.reduce(x))
        high = np.fmax(high, np.fmax.reduce(x))
    span = np.where(high > low, high - low, 1.0)
    for chunk in _chunks(table, table.width):
        x = (chunk.numbers(numeric) - low) / span
        mean += np.nansum(x, axis=0) / count.clip(1)
        mean_square += np.nansum(x**2, axis=0) / count.clip(1)

    offset = view.offset.copy()
    scale = view.scale.copy()
    offset[numeric[scaled]] = (low + mean * span)[scaled]
    scale[numeric[scaled]] = (np.sqrt((mean_square - mean**2).clip(0)) * span)[scaled]
    return dataclasses.replace(view, offset=offset, scale=scale)


def _chunks(table: Table, width: int) -> Iterator[Table]:
    step = max(1, min(4096, 2**24 // width))
    return (table.take(slice(start, start + step)) for start in range(0, len(table), step))


def _observed_mean(chunks: Iterator[np.ndarray]) -> np.ndarray:
    """Average each column's observed values over chunks of rows. A column with none has mean 0."""
    total = np.zeros(())
    count = np.zeros(())
    for x in chunks:
        total = total + np.nansum(x, axis=0, dtype=np.float64)
        count = count + np.sum(~np.isnan(x), axis=0)
    return (total / count.clip(1)).astype(np.float32)
