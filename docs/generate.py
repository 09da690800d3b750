"""MkDocs hooks: the README as the front page, the API reference, and maths typeset as MathML."""

import html
import inspect
import re
from pathlib import Path
from types import GenericAlias, ModuleType

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import mvh

MODULES = [mvh, *(found for name in mvh.__all__ if inspect.ismodule(found := getattr(mvh, name))), mvh.zoo.terms]
FORMULA = re.compile(r'<(?P<tag>span|div) class="arithmatex">\\[(\[](?P<latex>.*?)\\[)\]]</(?P=tag)>', re.S)
SHARED_CALLS = """# Every model

The calls of every model in `mvh.zoo`, and of `mvh.EnergyModel` and `mvh.Stack`.

::: mvh.estimators.base.Estimator
    options: {show_root_heading: false, show_root_toc_entry: false, merge_init_into_class: false}
"""


def on_config(config: MkDocsConfig) -> None:
    pages = [f"api/{module.__name__}.md" for module in MODULES]
    config.nav.append({"API": [pages[0], "api/every-model.md", *pages[1:]]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    readme = Path(config.config_file_path).with_name("README.md").read_text("utf-8")
    pages = {"index.md": readme.replace("](docs/", "]("), "api/every-model.md": SHARED_CALLS}
    for path, text in (pages | {f"api/{module.__name__}.md": _page(module) for module in MODULES}).items():
        files.append(File.generated(config, path, content=text))


def on_page_content(content: str, **_: object) -> str:
    """Replace the LaTeX that arithmatex has marked by MathML, which browsers display without scripts."""

    def typeset(match: re.Match[str]) -> str:
        display = "block" if match["tag"] == "div" else "inline"
        mathml = convert(html.unescape(match["latex"]), display=display)
        return f'<{match["tag"]} class="arithmatex">{mathml}</{match["tag"]}>'

    return FORMULA.sub(typeset, content)


def _page(module: ModuleType) -> str:
    """Each public name, documented from where it is defined: a reader of the source can't follow a lazy import."""
    parts = [f"# {module.__name__}", module.__doc__ or ""]
    for name in module.__all__:
        found = getattr(module, name)
        if isinstance(found, GenericAlias):
            parts.append(f"## {module.__name__}.{name}\n\n`{found}`")
        elif not inspect.ismodule(found):
            options = {"heading": f"{module.__name__}.{name}", "toc_label": name}
            options |= {"inherited_members": "true"} if found is mvh.Family else {}
            lines = "".join(f"\n      {key}: {value}" for key, value in options.items())
            parts.append(f"::: {found.__module__}.{found.__qualname__}\n    options:{lines}")
    return "\n\n".join(parts)
