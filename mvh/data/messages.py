"""Helpers for comparing names and for wording error messages and notes."""

import difflib
import unicodedata
from collections.abc import Iterable

import numpy as np


def plain(value: object) -> object:
    """Convert a NumPy scalar to the Python value that it holds. Anything else is returned unchanged."""
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_ | np.bytes_) else value


def suggest(name: object, known: Iterable[object]) -> str:
    """Return " Did you mean ...?" with the closest known name, or an empty string if none is close."""
    by_text = {str(k).casefold(): k for k in known}
    nearest = difflib.get_close_matches(str(name).casefold(), by_text, n=1)
    return f" Did you mean {plain(by_text[nearest[0]])!r}?" if nearest else ""


def listing(items: Iterable[object], limit: int = 5) -> str:
    """Format the first `limit` items as a comma-separated list, followed by the number of those that remain.

    Examples:
        >>> listing("abcd", limit=2)
        "'a', 'b' and 2 more"
    """
    items = list(items)
    shown = ", ".join(repr(plain(item)) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def count(n: int, noun: str) -> str:
    """Format a number with its noun, as in "1 row" or "2,000 rows"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def fold(name: object) -> str:
    """Normalise a name for comparison, by removing its whitespace and folding its case."""
    return "".join(unicodedata.normalize("NFC", str(name)).split()).casefold()
