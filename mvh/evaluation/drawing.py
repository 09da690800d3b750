"""What all the plots share: axes, colours, legends, and drawing the user's names literally in any script."""

import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.text import Text

COLOURS = ["#2a6fb0", "#e08a1e", "#2f9e6e", "#c8453f", "#8561b5", "#8a5a44", "#d873b4", "#55606b", "#a5a826", "#3bb8cc"]
BLUE, ORANGE = COLOURS[:2]
GREY = "#c3c9d0"

_in_browser = ContextVar("in_browser", default=False)


@contextmanager
def browser_fonts() -> Iterator[None]:
    """Within this context, keep the characters that no installed font has, because a browser will draw the text."""
    token = _in_browser.set(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            yield
    finally:
        _in_browser.reset(token)


def axes(ax: Axes | None) -> Axes:
    """Return `ax`, or new axes from pyplot under the user's own backend, without the top and right borders."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(value: object, width: int = 28) -> str:
    """Return a name as one short line that Matplotlib draws as it is. Characters with no font become escapes."""
    text = "".join(" " if unicodedata.category(c) in ("Cc", "Cs", "Cn") else c for c in str(value))
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[-(width // 2 - 1) :]}"
    if not _in_browser.get():
        text = "".join(c if c.isascii() or _font_with(c) else ascii(c)[1:-1] for c in text)
    return text.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else text


def legend(ax: Axes, handles: Sequence[Any], names: Iterable[object], **options: Any) -> None:
    """Add a legend. The leading space keeps names that start with an underscore, which Matplotlib would drop."""
    ax.legend(handles, [f" {literal(name, 36)}" for name in names], frameon=False, handletextpad=0.3, **options)


def heatmap(ax: Axes, table: pd.DataFrame, pattern: str) -> None:
    """Draw a table of non-negative numbers, written in its cells if there is room. `pattern` formats a number `x`."""
    values = table.to_numpy()
    limit = values.max(initial=0.01)
    image = ax.imshow(values, "Blues", vmin=0, vmax=limit, aspect="auto", interpolation="nearest")
    if table.shape[1] <= 10:
        for (row, column), x in np.ndenumerate(values):
            colour = "white" if x > 0.6 * limit else "black"
            ax.text(column, row, pattern.format(x=x), ha="center", va="center", color=colour, size="small")
    else:
        ax.figure.colorbar(image, ax=ax, format=pattern)
    names = [literal(name, 18) for name in table.columns]
    crowded = len(names) * max(map(len, names), default=0) > 42
    ax.set_xticks(range(len(names)), names, rotation=35 * crowded, ha="right" if crowded else "center")
    ax.set_yticks(range(len(table)), map(literal, table.index))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def percent(fraction: float) -> str:
    """Format a fraction as a percentage, never rounding it down to 0% or up to 100%."""
    if 0 < fraction < 0.01:
        return "<1%"
    return ">99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def finish(ax: Axes) -> Axes:
    """Give every text on the axes the fonts that its characters need, and return the axes."""
    for text in ax.findobj(Text):
        fonts = set(filter(None, (_font_with(c) for c in text.get_text() if not c.isascii())))
        if fonts:
            text.set_fontfamily([*text.get_fontfamily(), *sorted(fonts)])
    return ax


def check_count(name: str, value: int) -> None:
    """Raise ValueError unless the argument of this name is a positive integer."""
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")


@cache
def _font_with(character: str) -> str | None:
    """The name of an installed regular font that has this character, preferably a sans-serif one; or None."""
    regular = (f for f in font_manager.fontManager.ttflist if f.style == "normal" and f.weight in (400, "normal"))
    for font in sorted(regular, key=lambda f: (f.name != "DejaVu Sans", "Sans" not in f.name, f.name)):
        try:
            if "Last Resort" not in font.name and font_manager.get_font(font.fname).get_char_index(ord(character)):
                return font.name
        except (OSError, RuntimeError):  # Matplotlib's list may name a font that has since been removed.
            continue
    return None
