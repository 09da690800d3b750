"""What the commands print: results on standard output, notes on standard error."""

import re
import sys
from collections.abc import Sequence

_FAMILIES = re.compile(r"families=\{'([\w.-]+)': '(\w+)'\}")
_noted: set[str] = set()


def say(message: str) -> None:
    """Write to standard error, with the library's advice on families put as a flag."""
    print(_FAMILIES.sub(r"--family \1=\2", message), file=sys.stderr)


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
