"""Write files atomically, so that a crash leaves either the old contents or the new, and never a partial file."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block ends without an error.

    The temporary file is in the same folder and has the same suffixes. A file that is replaced keeps its permissions.
    """
    target = check_writable(path)
    temporary = _create_beside(target)
    try:
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        _sync(temporary, os.O_RDWR)
        temporary.chmod(mode)
        temporary.replace(target)
        with contextlib.suppress(OSError):  # Not every system can sync a folder.
            _sync(target.parent, os.O_RDONLY)
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        # Some errors, such as a full disk, carry no file name, so add it.
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Raise `ValueError` now if `atomic_write(path)` would fail later, and return the path with links resolved."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    problem = f"Can't write {os.fspath(path)!r}"
    try:
        if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise ValueError(f"{problem}: it is a folder. Give a file name.")
        if not target.parent.is_dir():
            raise ValueError(f"{problem}: the folder {str(target.parent)!r} doesn't exist. Create it first.")
        if target.exists() and not target.is_file():
            raise ValueError(f"{problem}: it isn't a regular file. Choose another name.")
        if target.exists() and not os.access(target, os.W_OK):
            raise ValueError(f"{problem}: it is read-only. Choose another name.")
        _create_beside(target).unlink()
    except OSError as error:
        raise ValueError(f"{problem}: {error.strerror}. Choose another place.") from error
    return target


def _create_beside(target: Path) -> Path:
    temporary = target.with_name(f".partial-{uuid.uuid4().hex[:12]}-{target.name[-50:]}")
    temporary.touch(exist_ok=False)
    return temporary


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
