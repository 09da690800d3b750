"""The progress bar."""

from tqdm import tqdm

_LONG_WORK_SECONDS = 2.0


def bar(total: int | None, description: str, progress: bool | None) -> tqdm:
    """A bar on standard error, to use as a context manager.

    `progress` is True for always, False for never, and None for only once the work has proved long, on a terminal.
    """
    if progress is None:
        return tqdm(total=total, desc=description, disable=None, delay=_LONG_WORK_SECONDS, leave=False)
    return tqdm(total=total, desc=description, disable=not progress)
