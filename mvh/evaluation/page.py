"""Build a self-contained HTML page. Every string is escaped, unless it is `Markup` that this module made."""

import base64
import html
import io
from collections.abc import Callable, Iterable

import matplotlib as mpl
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mvh.evaluation.drawing import browser_fonts

PLOT_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mvh",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlepad": 10,
    "axes.edgecolor": "#8b949e",
    "xtick.color": "#3d4650",
    "ytick.color": "#3d4650",
}
CSS = """
* { box-sizing: border-box; }
body { margin: 0; background: #f5f6f8; color: #1d242c; font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
main { max-width: 1080px; margin: auto; padding: 28px 24px 48px; }
h1 { font-size: 28px; line-height: 1.2; margin: 0 0 4px; }
h2 { font-size: 19px; margin: 30px 0 10px; }
h3 { font-size: 15px; margin: 0 0 6px; }
h3 span { font-weight: normal; margin-left: 10px; }
p { margin: 6px 0; }
.quiet, figcaption, thead th { color: #55606b; }
.card { background: white; border: 1px solid #dfe3e8; border-radius: 8px; padding: 14px 16px; margin: 0;
  overflow-x: auto; break-inside: avoid; }
.grid { display: grid; gap: 14px; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); }
.wide { grid-column: 1 / -1; }
.verdict { border-left: 6px solid #e08a1e; margin-bottom: 14px; }
.verdict.good { border-left-color: #2f9e6e; }
.verdict.poor { border-left-color: #c8453f; }
.verdict strong { font-size: 18px; }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 6px; text-align: right; overflow-wrap: normal; }
th { font-weight: normal; }
th:first-child { text-align: left; max-width: 16em; overflow-wrap: break-word; }
thead th { font-size: 12px; line-height: 1.2; vertical-align: bottom; border-bottom: 1px solid #dfe3e8; }
.subject th, .subject td { font-weight: bold; }
.track { width: 24%; min-width: 50px; }
.bar { height: 11px; border-radius: 2px; background: #c3c9d0; print-color-adjust: exact; }
.subject .bar { background: #2a6fb0; }
.caution { border-left: 6px solid #e08a1e; margin-bottom: 14px; }
.factor, .more { margin-top: 14px; }
.factor p { margin-top: 0; }
.factor strong { font-size: 17px; margin-right: 6px; }
.panels { display: grid; gap: 8px 22px; grid-template-columns: repeat(auto-fill, minmax(min(100%, 290px), 1fr)); }
.panels table { font-size: 13px; }
.panels th, .panels td { padding: 3px 4px; }
.centred { background: linear-gradient(#8b949e, #8b949e) center / 1px 100% no-repeat; }
.bar.rises { background: #2a6fb0; }
.bar.falls { background: #e08a1e; }
.weak { color: #c8453f; }
.text { font-size: 13px; }
.gap { font-size: 13px; white-space: nowrap; }
img { display: block; width: 100%; }
figcaption, ul { font-size: 13px; margin: 8px 0 0; }
ul { padding-left: 20px; }
"""
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
"""The content security policy: only inline styles and embedded images are allowed."""


class Markup(str):
    """A string that is already HTML, and so is not escaped again."""


def tag(name: str, /, *children: object, **attributes: str) -> Markup:
    """An HTML element.

    Args:
        name: the element's name.
        children: its content. Lists are flattened, and anything that isn't `Markup` is escaped.
        attributes: its attributes. `kind` stands for `class`, and empty ones are left out.
    """
    pairs = {"class" if key == "kind" else key: value for key, value in attributes.items() if value}
    start = name + "".join(f' {key}="{html.escape(value)}"' for key, value in pairs.items())
    return Markup(f"<{start}>" if name in ("img", "meta") else f"<{start}>{_join(children)}</{name}>")


def bullets(items: Iterable[object]) -> Markup:
    """A bulleted list, or an empty string if there are no items."""
    entries = [tag("li", item) for item in items]
    return tag("ul", entries, kind="quiet") if entries else Markup()


def table(header: Iterable[object], rows: list[Markup]) -> Markup:
    """A table with these column headings, and rows that are already `tr` elements."""
    return tag("table", tag("thead", tag("tr", [tag("th", cell, scope="col") for cell in header])), tag("tbody", rows))


def figure(draw: Callable[..., Axes], caption: str) -> Markup:
    """A captioned `image`."""
    return tag("figure", image(draw), tag("figcaption", caption), kind="card")


def image(draw: Callable[..., Axes], size: tuple[float, float] = (5.2, 3.6)) -> Markup:
    """A plot of this size in inches, which `draw(ax=...)` draws without pyplot.

    It is embedded as SVG whose text stays text, so that the reader's own fonts can show any script.
    """
    buffer = io.BytesIO()
    with style.context("default"), mpl.rc_context(PLOT_STYLE), browser_fonts():  # type: ignore[arg-type]
        canvas = Figure(figsize=size, layout="constrained")
        ax = canvas.add_subplot()
        draw(ax=ax)
        canvas.savefig(buffer, format="svg", dpi=160, metadata={"Date": None})
    title = ax.get_title() or f"{ax.get_ylabel()} against {ax.get_xlabel()}"
    source = "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
    return tag("img", src=source, alt=title.replace(r"\$", "$"))


def document(title: str, body: list[Markup]) -> str:
    """A whole HTML document. Its content security policy forbids scripts and network requests."""
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": POLICY}),
        tag("title", title),
        tag("style", Markup(CSS)),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", tag("main", body)), lang="en") + "\n"


def _join(children: Iterable[object]) -> str:
    return "".join(map(_as_html, children))


def _as_html(child: object) -> str:
    if isinstance(child, Markup):
        return child
    return _join(child) if isinstance(child, list) else html.escape(str(child))
