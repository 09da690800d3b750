"""The scripts on labels and on the conditional RDBN, at the size of --quick and with their cheapest rows."""

import importlib
from pathlib import Path

import pandas as pd
import pytest


@pytest.mark.parametrize(
    ("name", "only", "metric", "rows", "least"),
    [("labels", "logistic|Spreading", "accuracy", 3, 0.9), ("conditional", "kernel", "average_precision", 1, 0.5)],
)
def test_quick(monkeypatch, tmp_path, name, only, metric, rows, least):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    importlib.import_module(name).main(["--quick", "--out", str(tmp_path), "--only", only])
    table = pd.read_csv(tmp_path / "results.csv")
    values = table.loc[table["metric"] == metric, "value"]
    assert len(values) == rows and values.min() > least
