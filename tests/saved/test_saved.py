"""Files that earlier releases saved must load and give the same results. Never regenerate them; add new ones."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mvh
from mvh.estimators.registry import model_names
from mvh.estimators.saving import FORMAT

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("format-*/*.mvh"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_it_predicts_what_it_did_when_saved(path):
    record = json.loads((path.parent / "expected.json").read_text())
    model, expected = mvh.load(path), record["predicted"][path.stem]
    predicted = model.predict({"a": pd.DataFrame(record["a"])}, "b", return_std="std" in expected)
    for found, name in zip(predicted if "std" in expected else [predicted], expected, strict=True):
        assert_allclose(np.asarray(found.select_dtypes("number")), expected[name], atol=2e-3)


def test_the_current_format_has_a_file_of_every_model():
    assert set(model_names()) <= {path.stem for path in FILES if path.parent.name == f"format-{FORMAT}"}
