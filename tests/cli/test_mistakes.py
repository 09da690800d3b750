"""A user's mistake exits 2 with one message, before any training."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mvh import zoo

FIT = "fit a.csv b.csv --model cca"
MISTAKES = {
    "fitt": "Did you mean 'fit'",
    "fit": "VIEW=FILE",
    "--bogus": "mvh --help",
    f"{FIT} --transpoze": "Did you mean '--transpose'",
    f"{FIT} --seed -1": "not a whole number",
    "fit a.csv b=bb.csv --model cca": "no such file. Did you mean 'b.csv'",
    "fit a=a.csv a=b.csv": "'a' is given twice",
    "fit a= b.csv": "Expected VIEW=FILE",
    "fit a=. b.csv --model cca": "it is a folder",
    "fit a.csv b.csv --model ridge-basline": "Did you mean 'ridge-baseline'",
    "fit a.csv b.csv --model broken.py": "Say which class",
    "fit a.csv b.csv --model broken.py:Wings": "broken.py, line 2: NameError",
    "fit a.csv b.csv --model absent.py:Wings": "no such file",
    f"{FIT} --set n_component=2": "Did you mean 'n_components'",
    f"{FIT} --set n_components": "needs the form",
    f"{FIT} --family c=poisson": "Unknown view 'c' in --family",
    f"{FIT} --family a=poison": "Did you mean 'poisson'",
    f"{FIT} --family a=poisson": "--family a=gaussian",
    f"{FIT} --family a=poisson --set families=gaussian": "not both",
    f"{FIT} --target c": "Unknown view 'c' in --target",
    f"{FIT} --checkpoint c.ckpt": "takes no --checkpoint",
    f"{FIT} --id id --no-id": "not both",
    f"{FIT} --header top": "header must be",
    f"{FIT} --header c=2": "names the view 'c'",
    f"{FIT} --transpose-view c": "names the view 'c'",
    f"{FIT} -o absent/m.mvh": "doesn't exist",
    f"{FIT} -o .": "it is a folder",
    f"{FIT} -o -": "Only tables",
    f"{FIT} -o kind.csv": "writes a model, not a table",
    f"{FIT} --report absent/r.html": "doesn't exist",
    f"{FIT} --report kind.csv": ".html file",
    "compare a.csv b.csv --models cca -o a.csv": "one of the inputs",
    "compare a.csv b.csv --models cca -o s.doc": "Can't tell the format",
    "compare a.csv b.csv --models cca --set n_component=2": "Did you mean 'n_components'",
    "compare a.csv b.csv --models cca --set rbm.n_hidden=2": "isn't being compared",
    "predict a=a.csv b=b.csv": "file comes first",
    "predict absent.mvh a.csv": "absent.mvh",
    "predict b.csv a.csv": "b.csv",
    "predict mean.mvh aa=a.csv": "Did you mean 'a'",
    "predict mean.mvh a.csv b.csv": "with --view",
    "predict mean.mvh a.csv --view a": "mvh impute",
    "predict mean.mvh a=b.csv": "none of the columns",
    "transform mean.mvh a.csv": "can't give latent features",
    "impute mean.mvh a.csv -o .": "one of the inputs",
    "impute mean.mvh a.csv -o b.csv": "must be a folder",
    "demo -o a.csv": "must be a folder",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_one_message_and_nothing_changed(mvh, tables, monkeypatch, line):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    Path("broken.py").write_text("x = 1\noops\n")
    zoo.MeanBaseline().fit({"a": tables["a"], "b": tables["b"]}).save("mean.mvh")
    monkeypatch.setattr(zoo.CCA, "_fit", lambda *_: pytest.fail("training started"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = mvh(line, status=2)
    last = result.err.splitlines()[-1]
    assert last.startswith("mvh: error: ") and MISTAKES[line] in last
    assert "Traceback" not in result.err and not result.out
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("value", ["many", "-1", "[1]", "1.5"])
def test_a_value_of_the_wrong_kind(mvh, tables, value):
    assert "n_components" in mvh(f"{FIT} --set n_components={value}", status=2).err


def test_ctrl_c_keeps_the_old_model(mvh, tables, monkeypatch):
    Path("model.mvh").write_text("old")
    monkeypatch.setattr(zoo.CCA, "_fit", lambda *_: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        assert mvh(FIT, status=130).err.endswith("mvh: interrupted.\n")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert Path("model.mvh").read_text() == "old"


def test_a_closed_pipe_is_quiet(mvh, tables):
    mvh("fit a.csv b.csv --model mean-baseline")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mvh", "predict", "model.mvh", "a.csv"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert result.returncode == 141
    assert "Traceback" not in result.stderr and "Broken" not in result.stderr


@pytest.mark.parametrize("arguments", [[], ["--help"], ["fit", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mvh", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "usage: mvh" in result.stdout and "mvh.cli" in imported
    assert not imported & {"jax", "numpy", "pandas", "sklearn", "matplotlib"}
