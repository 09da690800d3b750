"""The tutorial notebook is stored without outputs, and its cells run in order."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

PATH = Path(__file__).parents[1] / "docs" / "tutorials" / "a-variant.ipynb"
CELLS = json.loads(PATH.read_text("utf-8"))["cells"]
CODE = [cell for cell in CELLS if cell["cell_type"] == "code"]


def test_its_outputs_are_cleared_and_its_links_lead_somewhere():
    assert CODE and all(cell["outputs"] == [] and cell["execution_count"] is None for cell in CODE)
    prose = "".join(line for cell in CELLS if cell["cell_type"] == "markdown" for line in cell["source"])
    assert [target for target in re.findall(r"\]\((.+?)\)", prose) if not (PATH.parent / target).exists()] == []


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
@pytest.mark.slow
def test_it_runs_and_its_model_beats_the_mean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    found = {"__name__": "notebook"}
    try:
        for cell in CODE:
            exec(compile("".join(cell["source"]), f"{PATH.name}, {cell['id']}", "exec"), found)
    finally:
        plt.close("all")
    errors = found["errors"]
    assert np.isfinite(errors).all(axis=None) and (errors.loc["competing"] < errors.loc["mean"]).all()
