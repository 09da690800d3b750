"""A user's models in an experiment, and where a row of results came from."""

import importlib
import re
from pathlib import Path

import pandas as pd
import pytest

import mvh

VARIANTS = """
import mvh
from mvh import zoo

class Wings(zoo.RBM.Energy):
    pass

class Ridge(zoo.RidgeBaseline):
    pass

canonical = zoo.CCA(2, families="gaussian")
"""


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(VARIANTS)
    return importlib.import_module


def parse(common, *words):
    return common.parse(common.parser("trial", ""), list(words))


def test_a_model_is_an_energy_a_class_or_an_instance(script):
    common = script("common")
    args = parse(common, *(f"--model=mine.py:{name}" for name in ("Wings", "Ridge", "canonical")))
    models = common.user_models(args, 7, families="poisson", unknown=1)
    wings, ridge, canonical = models.values()
    assert isinstance(wings, mvh.EnergyModel) and wings.energy.__name__ == "Wings"
    assert [model.random_state for model in models.values()] == [7, 7, 7]
    assert (ridge.families, canonical.families) == ("poisson", "gaussian")
    again = common.user_models(args, 8)
    assert list(again) == list(models) and canonical.random_state == 7

    Path("mine.py").write_text(VARIANTS.replace("CCA(2", "CCA(3"))
    assert set(common.user_models(args, 7)).isdisjoint(models)


@pytest.mark.parametrize(
    ("spec", "message"), [("mine.py", "FILE.py:NAME"), ("other.py:Wings", "no file"), ("mine.py:zoo", "'Wings'")]
)
def test_a_model_that_is_not_there(script, capsys, spec, message):
    with pytest.raises(SystemExit, match="2"):
        parse(script("common"), "--model", spec)
    assert message in capsys.readouterr().err


def test_rows_record_their_origin_and_an_older_table_resumes(script, monkeypatch, capsys):
    common = script("common")
    assert re.fullmatch(r"[0-9a-f]{10,}(\+changes)?|unknown", common.commit())
    args = parse(common, "--seed", "4")
    path = common.Results(args).path
    pd.DataFrame([{"model": "old", "metric": "error", "value": 1, "seconds": 0, "note": ""}]).to_csv(path, index=False)
    for commit, names in ("0012345e67", ["old", "a"]), ("0000000001", ["old", "a", "b"]):
        monkeypatch.setattr(common, "commit", lambda commit=commit: commit)
        results = common.Results(args)
        for name in names:
            results.run(lambda: {"error": 2}, model=name)
    table = results.table
    assert table["value"].tolist() == [1, 2, 2] and table["commit"].tolist() == ["", "0012345e67", "0000000001"]
    assert float(table["seed"][2]) == 4 and "JAX" in table["hardware"][2]
    assert "from commit 0012345e67" in capsys.readouterr().err
