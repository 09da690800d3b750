"""The experiment on size: its measure of memory, and a quick run."""

import importlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mvh import zoo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The experiment reads /proc.")


@pytest.fixture
def size(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return importlib.import_module("size")


def test_a_copy_counts_as_memory_and_a_mapped_file_does_not(size, tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (2**27,))
    before = size.anonymous_mib()
    assert x.max() == 0 and size.anonymous_mib() < before + 32
    with size.watching_memory() as peak:
        copy = x + 1
        while peak[0] < size.anonymous_mib() - 1:
            time.sleep(0.01)
        del copy
    assert peak[0] > before + 64


def test_both_kinds_of_data_hold_the_same_numbers(size, tmp_path, monkeypatch):
    monkeypatch.setattr(size, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(size, "MODELS", {"linear": lambda seed: zoo.CCA(5, regularization=0.1)})
    size.main(["--quick", "--all", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "results.csv").pivot(index="metric", columns="data", values="value")
    assert len(table) == 13 and np.isfinite(table).all(axis=None)
    assert table.loc["score", "sparse"] == pytest.approx(table.loc["score", "memmap"]) and table.loc["score"].min() > 0
    assert not list(tmp_path.rglob("*.np[yz]"))


def test_baselines_are_timed_on_the_same_data(size, tmp_path, monkeypatch):
    monkeypatch.setattr(size, "BASELINE_SIZES", size.QUICK_SIZES)
    size.main(["--quick", "--only", "^RidgeBaseline", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "results.csv")
    assert table[["model", "data", "metric"]].to_numpy().tolist() == [["RidgeBaseline", "dense", "wall seconds"]]
