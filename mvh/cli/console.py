"""What the commands print: results on standard output, notes on standard error."""

import re
import sys
from collections.abc import Sequence

_FAMILIES_ARGUMENT = re.compile(r"families=\{'([\w.-]+)': '(\w+)'\}")
_noted: set[str] = set()


def say(message: str) -> None:
    """Print to standard error. Advice to pass `families={'a': 'poisson'}` is rewritten as `--family a=poisson`."""
    print(_FAMILIES_ARGUMENT.sub(r"--family \1=\2", message), file=sys.stderr)


def note(message: str) -> None:
    """Print a note to standard error, unless this command has printed the same one already."""
    if message not in _noted:
        _noted.add(message)
        say(f"note: {message}")


def forget_notes() -> None:
    """Forget which notes have been printed, at the beginning of a command."""
    _noted.clear()


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of text in aligned columns.

    >>> print_table([["model", "score"], ["mean", "0.00"]])
    model  score
    mean   0.00
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
