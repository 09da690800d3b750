"""The benchmark, at the size of --quick, and its reading of the peers."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return importlib.import_module("benchmark")


@pytest.mark.slow
def test_quick(benchmark_script, tmp_path):
    benchmark_script.main(
        ["--quick", "--out", str(tmp_path), "--only", "^(mfeat (Multi|scikit)|generated (Multi|mean))"]
    )
    values = pd.read_csv(tmp_path / "results.csv").set_index(["data", "model", "metric"])["value"].sort_index()
    assert np.isfinite(values).all() and values["mfeat", "MultiViewHarmonium", "change at 4x sweeps"] < 1e-6
    errors = values.xs("each view from the others", level="metric")["generated"]
    assert errors["MultiViewHarmonium"] < errors["mean"]


def test_the_mfeat_masks_are_the_documented_ones(benchmark_script):
    widths = dict(zip(benchmark_script.MFEAT, (76, 216, 64, 240, 47, 6), strict=True))
    masks = benchmark_script.mfeat_masks({name: np.zeros((500, n)) for name, n in widths.items()})
    assert [sum(mask.sum() for mask in kind.values()) for kind in masks.values()] == [97_289, 166_567]


def test_the_shrunk_gaussian_is_a_regression(benchmark_script):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(5000, 2))
    model = benchmark_script.peers.ShrunkGaussian({"a": a, "b": a @ [[1.0], [-2.0]] + rng.normal(size=(5000, 1))}, 0, 0)
    assert_allclose(model.predict({"a": np.eye(2), "b": np.full((2, 1), np.nan)})["b"], [[1], [-2]], atol=0.06)


def test_the_untidy_parts_beat_chance(benchmark_script, tmp_path):
    only = "^(generated table boosted|reap_pbmc|cite_mosaic PCA|cite_mosaic, absent antibodies ridge)"
    benchmark_script.main(["--quick", "--out", str(tmp_path), "--only", only])
    values = pd.read_csv(tmp_path / "results.csv").set_index("metric")["value"]
    assert values["correlation"].min() > 0.3 and values["cell type accuracy"] > 0.9
    assert values["classes, error rate"] < 0.5
