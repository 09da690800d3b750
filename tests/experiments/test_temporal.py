"""The rivals of the experiment on time series, at the size of --quick."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd


def test_windows_keep_to_their_sequence_and_ridge_forecasts(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    temporal = importlib.import_module("temporal")
    frames = {"pose": np.arange(4)[:, None], "sequence": np.array([0, 0, 1, 1])}
    assert temporal.window(frames, ("pose",), 2).tolist() == [[0, 0], [1, 0], [2, 2], [3, 2]]
    temporal.main(["--quick", "--out", str(tmp_path), "--only", "ridge, same|autoregression|last"])
    errors = pd.read_csv(tmp_path / "results.csv").set_index(["metric", "model"])["value"]["10 ahead"]
    assert errors["ridge, same lags"] < errors["autoregression"] < errors["last frame"]
