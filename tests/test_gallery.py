"""The gallery has every energy model, shows what its code prints, and quotes the pages that it links to."""

import re
from pathlib import Path

import pytest

from mvh import zoo

DOCS = Path(__file__).parents[1] / "docs"
GALLERY = (DOCS / "gallery.md").read_text("utf-8")
ROWS = {found[1]: found[0] for found in re.finditer(r"^\| \[(\w+)\]\(#.*", GALLERY, re.M)}


def test_every_energy_model_has_a_section_and_a_result():
    models = {name for name in zoo.__all__ if hasattr(getattr(zoo, name), "Energy")}
    assert (
        set(re.findall(r"^## (\w+)$", GALLERY, re.M))
        == set(re.findall(r"^describe\(zoo\.(\w+)", GALLERY, re.M))
        == models
    )
    assert set(ROWS) == models


@pytest.mark.parametrize("name", ROWS)
def test_a_result_is_that_of_the_page_with_its_method(name):
    _, _, task, *figures, _ = ROWS[name].split("|")
    page = re.search(r"\]\(([^#)]*)", task)[1]
    source = (DOCS / page).read_text("utf-8") if page else GALLERY.replace(ROWS[name], "")
    numbers = re.findall(r"\d*\.\d+", " ".join(figures))
    assert len(numbers) >= 2 and [number for number in numbers if number not in source] == []


@pytest.mark.parametrize("page", ["gallery.md", "testing.md"])
def test_what_is_shown_is_what_is_printed(page, capsys):
    pattern, names = r"^(<!-- not run -->\n)?```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", {}
    for skipped, code, shown in re.findall(pattern, (DOCS / page).read_text("utf-8"), re.M | re.S):
        if not skipped:
            exec(code, names)
            assert capsys.readouterr().out == shown
