"""Download a public data set, check it, prepare it and keep it."""

import hashlib
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pooch

from mvh.data.messages import suggest
from mvh.datasets.catalogue import CATALOGUE, Original
from mvh.datasets.preparation import members


def fetch(name: str, *, folder: str | os.PathLike[str] | None = None) -> Path:
    """Return the path of a public data set, which is downloaded, checked and prepared if it isn't there yet.

    The data's credit and terms are printed to standard error.

    Args:
        name: The data set, such as "mfeat" or "smallnorb". The manual's page on data sets lists them and their arrays.
        folder: Where data sets are kept. The default is `$MVH_DATA`, or else `mvh/data` in the user's cache folder.

    Returns:
        A `.npz` file for `numpy.load`. "credit" and "bfi" are `.csv` files, and "cll" is a folder of tables.

    Raises:
        OSError: If a download fails. The message gives the addresses, and where to put the files.
        ValueError: If no data set has this name, or a download doesn't have the expected hash.
        ImportError: If the originals' format needs the extra `datasets`.
    """
    if not isinstance(name, str) or name not in CATALOGUE:
        raise ValueError(f"Unknown data set {name!r}.{suggest(name, CATALOGUE)} There are {', '.join(CATALOGUE)}.")
    entry = CATALOGUE[name]
    root = Path(folder or os.environ.get("MVH_DATA") or pooch.os_cache("mvh") / "data").expanduser().resolve()
    target, downloads = root / entry.location(name), root / "originals" / name
    print(f"Data set {name}: {entry.credit} Terms: {entry.terms}", file=sys.stderr)
    if target.exists():
        return target
    try:
        downloads.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"{root} has no {target.name}, and can't be written to ({error.strerror}). Set MVH_DATA to another folder."
        ) from error
    paths = _download(entry.originals, downloads)

    # The result is renamed into place, so that an interrupted preparation leaves nothing that looks finished.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
        partial = Path(scratch, target.name)
        if entry.prepare:
            print(f"Preparing {target}", file=sys.stderr)
            np.savez_compressed(partial, allow_pickle=False, **entry.prepare(*paths))
        elif len(paths) == 1:
            shutil.copyfile(paths[0], partial)
        else:
            partial.mkdir()
            for path in paths:
                shutil.copyfile(path, partial / path.name)
        if not target.exists():  # Another process may have been quicker.
            partial.replace(target)
    return target


def _download(originals: tuple[Original, ...], folder: Path) -> list[Path]:
    """Download into the folder each file that isn't there with the right hash, and return all their paths."""
    paths = [folder / original.name for original in originals]
    wanted = [(original, path) for original, path in zip(originals, paths, strict=True) if not _matches(original, path)]
    for i, (original, path) in enumerate(wanted):
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            source = pooch.Pooch(scratch, "", {path.name: None}, urls={path.name: original.url})
            try:
                arrived = Path(source.fetch(path.name, progressbar=sys.stderr.isatty()))
            except OSError as error:
                problem = f"The download of {path.name} failed ({type(error).__name__})."
                raise OSError(f"{problem} {_by_hand(wanted[i:])}") from error
            if not _matches(original, arrived):
                problem = f"The download of {path.name} doesn't have the expected hash, and was discarded."
                raise ValueError(f"{problem} {_by_hand(wanted[i:])}")
            arrived.replace(path)
    return paths


def _by_hand(wanted: list[tuple[Original, Path]]) -> str:
    """Say how to supply these files without a connection."""
    lines = [
        f"  {original.url}\n    as {path}" + " (the file that is there has the wrong hash)" * path.exists()
        for original, path in wanted
    ]
    return "\n".join(["Try again, or get the data elsewhere and save", *lines])


def _matches(original: Original, path: Path) -> bool:
    """Whether the file exists and is the original."""
    try:
        return path.is_file() and digest(path, original.members) == original.sha256
    except (zipfile.BadZipFile, zlib.error):
        return False


def digest(path: Path, pattern: str | None) -> str:
    """The SHA-256 of a file; or of an archive's matching members, listed as `sha256sum` would list them."""
    if pattern is None:
        return pooch.file_hash(str(path))
    lines = (f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in members(path, pattern))
    return hashlib.sha256("".join(lines).encode()).hexdigest()
