"""Pieces of error messages and notes."""

import difflib
from collections.abc import Iterable

import numpy as np


def plain(value: object) -> object:
    """A NumPy scalar as the Python value it holds; anything else as it is."""
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_ | np.bytes_) else value


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence, with a leading space, naming the nearest known name; empty if none is near."""
    by_text = {str(k).casefold(): k for k in known}
    nearest = difflib.get_close_matches(str(name).casefold(), by_text, n=1)
    return f" Did you mean {plain(by_text[nearest[0]])!r}?" if nearest else ""


def listing(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, quoted, and how many more there are."""
    items = list(items)
    shown = ", ".join(repr(plain(item)) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def count(n: int, noun: str) -> str:
    """'1 row' or '2,000 rows'."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
