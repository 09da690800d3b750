"""The gallery has every energy model with a link to its result, and pages show what their code prints."""

import re
from pathlib import Path

import pytest

from mvh import zoo

DOCS = Path(__file__).parents[1] / "docs"
GALLERY = (DOCS / "reference" / "gallery.md").read_text("utf-8")
ROWS = {found[1]: found[0] for found in re.finditer(r"^\| \[`(\w+)`\].*", GALLERY, re.M)}


def test_every_energy_model_has_a_row():
    assert set(ROWS) == {name for name in zoo.__all__ if hasattr(getattr(zoo, name), "Energy")}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_links_to_a_result_of_its_model(name):
    parts = re.split(r"^#+ (.*)\n", (DOCS / "explanation" / "results.md").read_text("utf-8"), flags=re.M)
    sections = {title.lower().replace(" ", "-"): text for title, text in zip(parts[1::2], parts[2::2], strict=True)}
    anchor = re.search(r"results\.md#([\w-]+)", ROWS[name])[1]
    label = "3-layer MWH" if name == "DeepMultiWingHarmonium" else name
    assert re.search(rf"\b{label}\b", sections[anchor])


@pytest.mark.parametrize("page", ["reference/gallery.md", "how-to/testing.md"])
def test_what_is_shown_is_what_is_printed(page, capsys):
    pattern, names = r"^(<!-- not run -->\n)?```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", {}
    for skipped, code, shown in re.findall(pattern, (DOCS / page).read_text("utf-8"), re.M | re.S):
        if not skipped:
            exec(code, names)
            assert capsys.readouterr().out == shown
