import importlib
from pathlib import Path

import pytest


def test_a_race_reports_slopes_and_leaves_out_absent_rivals(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    speed = importlib.import_module("speed")
    monkeypatch.setattr(speed, "seconds", lambda job, size: job(size))  # Each job says how long it would take.

    def absent():
        raise ImportError("No module named 'torch'")

    entrants = {"slow start": lambda: lambda n: 5 + 0.001 * n, "slow steps": lambda: lambda n: 0.2 * n, "gone": absent}
    assert speed.race(entrants, 10, 3, 0.01) == pytest.approx({"slow start": 0.1, "slow steps": 20})
    assert "Leaving out gone" in capsys.readouterr().err
