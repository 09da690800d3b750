"""The manual's examples run, its links lead somewhere, and its measured figures stand on the results page."""

import re
import runpy
import sys
import types
from pathlib import Path

import markdown
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
README = PAGES[0].read_text("utf-8")
RESULTS = ROOT / "docs" / "explanation" / "results.md"


def examples(page):
    blocks = re.findall(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return [code for skipped, code in blocks if not skipped]


def prose(page):
    return re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.S)


def result(section, row, column):
    """The leading number of a cell on the results page, from the last table of the section that has such a cell."""
    text = re.search(rf"^#+ {section}\n(.*?)(?=^#|\Z)", RESULTS.read_text("utf-8"), re.M | re.S)[1]
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        header, _, *rows = map(cells, table.splitlines())
        found += [line[header.index(column)] for line in rows if line[0] == row and column in header]
    return found[-1].split()[0]


def cells(line):
    return [re.sub("[`*]", "", cell).strip() for cell in line.split("|")[1:-1]]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code in examples(page):
        exec(compile(code, page.name, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", prose(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in README] == []


def test_the_readme_agrees_with_the_results_page():
    ours, mofa = "MultiViewHarmonium", "MOFA+ (mofapy2 0.7.5), 20 factors"
    rivals = ["RidgeCV, for each task", mofa, "Kernel ridge, for each task"]
    sources = [("mfeat", row, "Mean of five") for row in (ours, *rivals)]
    sources += [("mfeat", row, column) for column in ("Entries", "Seconds to fit") for row in (ours, mofa)]
    for model in "3-layer RDBN", "ConditionalRDBN":
        sources += [("smallNORB", row, "Defaults") for row in (model, "Ridge", "Kernel ridge")]
    sources += [("Labels", row, "Accuracy") for row in (f"{ours}, all rows", "Logistic regression")]
    sources += [("Speed", row, "RBM, 784 x 500") for row in ("mvh, CD()", "scikit-learn's BernoulliRBM")]
    headlines = README.partition("## Results")[2].partition("## Limits")[0]
    assert re.findall(r"\d*\.\d+", headlines) == [result(*source) for source in sources]


def test_the_result_tables_are_those_of_the_recorded_runs():
    page = RESULTS.read_text("utf-8")
    blanked = re.sub(r"(<!-- table: \S+ -->\n\n)(?:\|.*\n)+", r"\1", page)
    assert blanked != page
    assert runpy.run_path(str(ROOT / "docs" / "tables.py"))["filled"](blanked) == page


def test_no_other_page_quotes_a_score():
    """Scores are written without a leading zero, and settings with one."""
    quoted = {page.name: re.findall(r"(?<![\w.])\.\d{2,}", prose(page)) for page in PAGES[1:] if page != RESULTS}
    assert {name: scores for name, scores in quoted.items() if scores} == {}


def test_maths_becomes_mathml():
    hook = runpy.run_path(str(ROOT / "docs" / "generate.py"))["on_page_content"]
    settings = {"pymdownx.arithmatex": {"generic": True}}
    formulas = []
    for page in PAGES:
        text = hook(markdown.markdown(prose(page), extensions=["tables", *settings], extension_configs=settings))
        assert "$" not in text, page.name
        formulas += re.findall(r'class="arithmatex">(.*?)</(?:span|div)>', text, re.S)
    # A command that the converter doesn't know is left in the output, with its backslash.
    assert formulas and [found for found in formulas if not found.startswith("<math") or "\\" in found] == []
