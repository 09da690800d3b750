"""The experiments on class columns, declared energies, factors, waiting and devices, at the size of --quick."""

import importlib
from pathlib import Path

import pandas as pd
import pytest


def quick_run(name, monkeypatch, folder, *more):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    importlib.import_module(name).main(["--quick", "--out", str(folder), *more])
    return pd.read_csv(folder / "results.csv").set_index("metric")["value"]


def test_class_columns_are_scored_beside_their_peers(monkeypatch, tmp_path):
    found = quick_run("classes", monkeypatch, tmp_path)
    assert max(found["ours"], found["logistic"]) < found["shares"]


@pytest.mark.slow
def test_the_default_device_agrees_with_the_cpu(monkeypatch, tmp_path):
    found = quick_run("accelerator", monkeypatch, tmp_path)
    assert found["score, device"] > 0.1 and found["likelihood, nats apart"] < 0.01


def test_a_declared_energy_predicts_what_enumeration_gives(monkeypatch, tmp_path):
    assert quick_run("declared", monkeypatch, tmp_path, "--only", "enumeration")["largest gap"] < 1e-3


def test_planted_factors_are_counted_and_matched(monkeypatch, tmp_path):
    found = quick_run("factors", monkeypatch, tmp_path, "--only", "^StructureAdaptingHarmonium 0 planted")
    assert found["surplus factors"] == found["shared factors when shuffled"] == 0
    assert found["worst correlation"] > 0.9


@pytest.mark.slow
def test_compilation_is_part_of_the_wait(monkeypatch, tmp_path):
    found = quick_run("waiting", monkeypatch, tmp_path)
    assert 0 < found["compiling"] < found["wall seconds"]


def test_depth_is_measured_as_shares_of_variance(monkeypatch, tmp_path):
    found = quick_run("depth", monkeypatch, tmp_path, "--only", "smallNORB")
    assert len(found) == 4 and found.max() <= 1 and found["view, by kernel ridge"] > 0


def test_the_accelerators_data_suits_a_non_negative_model(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    generated = importlib.import_module("accelerator").generated
    assert min(generated(700, seed)[name].min() for seed in range(20) for name in ("image", "numbers")) > 0
