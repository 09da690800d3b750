"""The storage of a checkpoint across several processes: an Orbax folder, where each writes the shards that it holds.

It is a module of its own because Orbax is slow to import, and a fit in one process doesn't need it.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from mvh.training import multihost

_SUBFOLDER_PREFIX = "mvh-fit"
"""Checkpoints are subfolders whose names begin with this. Nothing else in the folder is touched."""


class SharedFolder:
    """A folder that holds JSON content and named arrays, as a saved file does. Every process must make the same calls.

    Args:
        path: A folder that all the processes see, or a URL that Orbax accepts. It is created if need be.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = _make_shared_folder(os.fspath(path))

    def read(self) -> tuple[Any, dict[str, np.ndarray]] | None:
        """Return what the last complete `write` stored, or None. Every process gets whole arrays."""
        with self._manager() as manager:
            step = multihost.first(manager.latest_step(), "the last checkpoint")
            if step is None:
                return None
            state = manager.restore(step, args=ocp.args.Composite(state=ocp.args.JsonRestore())).state
            arrays = {name: np.zeros(shape, dtype) for name, (shape, dtype) in state["empty"].items()}
            if state["stored"]:
                as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in state["stored"]}
                request = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(restore_args=as_numpy))
                arrays |= {name: np.asarray(x) for name, x in manager.restore(step, args=request).arrays.items()}
        return state["content"], arrays

    def write(self, content: Any, arrays: Mapping[str, np.ndarray | jax.Array]) -> None:
        """Store JSON content and arrays, which may be sharded. The earlier checkpoint is removed only afterwards."""
        # Orbax refuses an array with no elements, so only the shape and dtype of one are stored.
        stored = {name: x for name, x in arrays.items() if x.size}
        empty = {name: [x.shape, x.dtype.name] for name, x in arrays.items() if not x.size}
        items = {"state": ocp.args.JsonSave({"content": content, "stored": list(stored), "empty": empty})}
        if stored:
            items["arrays"] = ocp.args.PyTreeSave(stored)
        with self._manager() as manager:
            step = multihost.first((manager.latest_step() or 0) + 1, "the next checkpoint")
            manager.save(step, args=ocp.args.Composite(**items), force=True)

    @contextlib.contextmanager
    def _manager(self) -> Iterator[ocp.CheckpointManager]:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, step_prefix=_SUBFOLDER_PREFIX, enable_async_checkpointing=False, save_root_metadata=False
        )
        with (
            multihost.external_collectives("a checkpoint"),
            ocp.CheckpointManager(self._path, options=options) as manager,
        ):
            yield manager


def _make_shared_folder(name: str) -> epath.Path:
    """Create the folder, and check that it is shared: each process writes a file there, and looks for the others'."""
    path = epath.Path(name if "://" in name else os.path.abspath(os.path.expanduser(name)))
    if path.exists() and not path.is_dir():
        raise ValueError(f"Across processes a checkpoint is a folder, and {name!r} is a file. Give another path.")
    stem = multihost.first(f".probe-{uuid.uuid4().hex}", "the checkpoint's folder")
    probes = [path / f"{stem}-{process}" for process in range(jax.process_count())]
    try:
        path.mkdir(parents=True, exist_ok=True)
        probes[jax.process_index()].write_text("")
    except OSError as error:
        raise ValueError(f"Can't write the checkpoint {name!r}: {error.strerror}. Choose another place.") from error
    try:
        multihost.gather(None, "the checkpoint's folder")  # This waits until every process has written its file.
        shared = all(multihost.gather(all(probe.exists() for probe in probes), "the checkpoint's folder"))
    finally:
        probes[jax.process_index()].unlink()
    if not shared:
        raise ValueError(f"The processes don't all see the same folder {name!r}. Put it on a file system they share.")
    return path
