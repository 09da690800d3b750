"""What the commands print: results on standard output, notes on standard error."""

import sys
from collections.abc import Sequence

_noted: set[str] = set()


def say(message: str) -> None:
    """Report progress."""
    print(message, file=sys.stderr)


def note(message: str) -> None:
    """Tell the user something about their input, once in a command."""
    if message not in _noted:
        _noted.add(message)
        say(f"note: {message}")


def forget_notes() -> None:
    """Start a new command."""
    _noted.clear()


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of text in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
