"""A folder of photos and a file of their tags, as two views."""

import codecs
import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.utils import check_scalar

from mvh.data.messages import suggest
from mvh.data.views import Views
from mvh.datasets.correlogram import FEATURE_NAMES, autocorrelogram, to_rgb
from mvh.estimators.checks import progress_bar

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
HEADERS = {"", "file", "filename", "file_name", "id", "image", "name", "path", "photo"}
"""A first line that begins with one of these is a header, unless a photo has that name."""
SEPARATOR = re.compile("[,;\t]")


def load_tagged_photos(
    folder: str | os.PathLike[str],
    tags: str | os.PathLike[str],
    *,
    min_count: int = 1,
    max_side: int = 256,
    progress: bool | None = None,
) -> Views:
    """Load a folder of photos and their tags.

    Args:
        folder: the folder that holds the photos, directly or in subfolders.
        tags: a text file. Each line names a photo, with or without its suffix, and then its tags. The tags of a photo
            that has no line are missing values.
        min_count: tags that are on fewer photos than this are dropped.
        max_side: photos are first shrunk to at most this many pixels a side, so that a distance in pixels means about
            the same in each.
        progress: whether to show a progress bar, as for the models.

    Returns:
        Two views, as DataFrames indexed by file name: "image", (photos, 192), holds each photo's `autocorrelogram`,
        and "tags", (photos, tags), holds 0 or 1.
    """
    check_scalar(max_side, "max_side", (int, np.integer), min_val=1)
    root = Path(folder).expanduser()
    tag_file = Path(tags).expanduser()
    photos = _list_photos(root)
    tagged = _read_tags(tag_file, photos)
    counts = Counter(tag for words in tagged.values() for tag in words)
    vocabulary = sorted(tag for tag, count in counts.items() if count >= min_count)
    if not vocabulary:
        raise ValueError(f"No tag in {tag_file} is on {min_count} or more photos. Add tags, or lower min_count.")
    indicators = pd.DataFrame([[tag in words for tag in vocabulary] for words in tagged.values()], list(tagged))
    index = pd.Index(photos, name="photo")
    features = []
    with progress_bar(len(photos), "Reading photos", progress) as meter:
        for name in photos:
            features.append(_photo_features(root / name, max_side))
            meter.update()
    return Views(
        {
            "image": pd.DataFrame(features, index, FEATURE_NAMES),
            "tags": indicators.astype(float).set_axis(vocabulary, axis=1).reindex(index),
        }
    )


def _list_photos(root: Path) -> list[str]:
    """The sorted paths of the photos, relative to the folder. Hidden files and folders are skipped."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder. Give the folder that holds the photos.")
    paths = (path.relative_to(root) for path in root.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    photos = sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))
    if not photos:
        raise ValueError(f"{root} holds no photos. Their names must end in one of {', '.join(sorted(SUFFIXES))}.")
    return photos


def _read_tags(path: Path, photos: list[str]) -> dict[str, set[str]]:
    """Read the tag file as photo -> its tags. It may list the tags, or be a table of 0 and 1 with a header."""
    # Each way to name a photo -> the photos that it could mean. A full path is never ambiguous.
    spellings = defaultdict(set)
    for photo in photos:
        for name in (photo, photo.rpartition("/")[2]):
            spellings[name].add(photo)
            spellings[name.rpartition(".")[0]].add(photo)
    spellings.update({photo: {photo} for photo in photos})

    rows = _read_rows(path)
    if rows and rows[0][1][0] not in spellings and rows[0][1][0].lower() in HEADERS:
        (_, header), *rows = rows
        if all(len(cells) == len(header) and set(cells[1:]) <= {"0", "1"} for _, cells in rows):
            rows = [(i, [cells[0], *np.compress(np.array(cells[1:]) == "1", header[1:]).tolist()]) for i, cells in rows]

    tagged: dict[str, set[str]] = defaultdict(set)
    for line, (name, *words) in rows:
        matches = sorted(spellings.get(name.replace("\\", "/").removeprefix("./"), ()))
        if not matches:
            raise ValueError(f"{path}, line {line}: the folder has no photo called {name!r}.{suggest(name, photos)}")
        if len(matches) > 1:
            raise ValueError(f"{path}, line {line}: {name!r} could be {matches[0]} or {matches[1]}. Name it in full.")
        tagged[matches[0]].update(word for word in words if word)
    return dict(tagged)


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the number and the cells of each line that isn't blank.

    Cells are separated by commas, semicolons or tabs. Spaces separate tags too, but only in a file that shows no other
    way of giving a photo several tags: no line has more than two cells, and no photo has a second such line.
    """
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, with one line for each photo.") from None
    lines = {i: line for i, line in enumerate(text.splitlines(), start=1) if line.strip(" ,;\t")}
    rows = {i: [cell.strip(' "') for cell in SEPARATOR.split(line)] for i, line in lines.items()}
    widest = max(map(len, rows.values()), default=0)
    if widest == 1:
        rows = {i: line.split() for i, line in lines.items()}
    elif widest == 2 and len({cells[0] for cells in rows.values()}) == len(rows):
        rows = {i: [name, *" ".join(words).split()] for i, (name, *words) in rows.items()}
    return list(rows.items())


def _photo_features(path: Path, max_side: int) -> np.ndarray:
    """Read one photo, shrink it, and return its autocorrelogram."""
    try:
        with Image.open(path) as image:
            image.draft(None, (2 * max_side, 2 * max_side))  # JPEG decodes much faster at a fraction of its size.
            picture = to_rgb(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} can't be read as a photo ({error}). Replace it or remove it.") from error
    picture.thumbnail((max_side, max_side))
    return autocorrelogram(picture)
