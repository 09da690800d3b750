"""A checkpoint that the first release wrote in mid-fit must resume. Never regenerate it."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mvh
from mvh.training.loop import Course


def views():
    """Made by arithmetic that is the same on every machine."""
    values = (np.arange(150).reshape(50, 3) ** 2 % 97) / 7 + [0, 100, -3]
    values[3, 1] = np.nan
    return {"a": pd.DataFrame(values, columns=["p", "q", "r"]).assign(kind=np.where(values[:, 0] > 6, "hi", "lo"))}


def model(path):
    return mvh.zoo.RBM(2, trainer=mvh.PCD(), epochs=150, checkpoint=path, random_state=0)


@pytest.mark.filterwarnings("ignore::mvh.FitWarning")
def test_it_goes_on_from_step_100_with_the_same_data_and_no_other(tmp_path, monkeypatch):
    path, starts = shutil.copy(Path(__file__).parent / "format-1" / "rbm.ckpt", tmp_path), []
    with pytest.raises(ValueError, match="other data"):
        model(path).fit({"a": views()["a"].assign(p=lambda frame: frame["p"] + 1e-9)})

    def advance(course, progress, start, stop):
        starts.append((start, stop))
        raise KeyboardInterrupt  # Which writes the file anew.

    monkeypatch.setattr(Course, "advance", advance)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model(path).fit(views())
    assert starts == [(100, 150)] * 2
