"""The checkpoint of several processes: an Orbax folder, into which each writes the parts of arrays that it holds."""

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

_PREFIX = "mvh-fit"
"""Of the subfolders. Nothing else in the folder is touched."""


class SharedFolder:
    """Holds what an archive holds: JSON values and named arrays. Every process must make the same calls."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = _checked(os.fspath(path))

    def read(self) -> tuple[Any, dict[str, np.ndarray]] | None:
        """What the last complete `write` wrote, whole in every process; None if there was none."""
        with self._manager() as manager:
            if (step := multihost.first(manager.latest_step(), "the last checkpoint")) is None:
                return None
            state = manager.restore(step, args=ocp.args.Composite(state=ocp.args.JsonRestore())).state
            arrays = {name: np.zeros(shape, dtype) for name, (shape, dtype) in state["empty"].items()}
            if how := {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in state["stored"]}:
                request = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(restore_args=how))
                arrays |= {name: np.asarray(x) for name, x in manager.restore(step, args=request).arrays.items()}
        return state["content"], arrays

    def write(self, content: Any, arrays: Mapping[str, Any]) -> None:
        """The earlier checkpoint is removed only once this one is complete."""
        stored = {name: x for name, x in arrays.items() if x.size}  # Orbax takes no array without elements.
        empty = {name: [x.shape, x.dtype.name] for name, x in arrays.items() if not x.size}
        items = {"state": ocp.args.JsonSave({"content": content, "stored": list(stored), "empty": empty})}
        items |= {"arrays": ocp.args.PyTreeSave(stored)} if stored else {}
        with self._manager() as manager:
            step = multihost.first((manager.latest_step() or 0) + 1, "the next checkpoint")
            manager.save(step, args=ocp.args.Composite(**items), force=True)

    @contextlib.contextmanager
    def _manager(self) -> Iterator[ocp.CheckpointManager]:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, step_prefix=_PREFIX, enable_async_checkpointing=False, save_root_metadata=False
        )
        with multihost.beyond_reach("a checkpoint"), ocp.CheckpointManager(self._path, options=options) as manager:
            yield manager


def _checked(name: str) -> epath.Path:
    """The folder, once it exists and every process is known to write to the same one."""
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
        multihost.gather(None, "the checkpoint's folder")
        shared = all(multihost.gather(all(probe.exists() for probe in probes), "the checkpoint's folder"))
    finally:
        probes[jax.process_index()].unlink()
    if not shared:
        raise ValueError(f"The processes don't all see the same folder {name!r}. Put it on a file system they share.")
    return path
