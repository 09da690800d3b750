"""The package in examples/ is built and installed for real, and its model is used from the command line."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import mvh
from mvh.cli import main
from tests.estimators.helpers import make_frames

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "examples" / "mvh-latent-classes"
OPTIONS = "a.csv b.csv --seed 0 --set n_classes=4 --set trainer=cd --set epochs=300 --set learning_rate=0.05"
COMMANDS = "import sys, mvh.cli; sys.exit(any(mvh.cli.main(line.split()) for line in sys.argv[1:]))"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tables, and what a process that has the package installed makes of them."""
    folder = tmp_path_factory.mktemp("example")
    for name, frame in make_frames(80).items():
        frame.to_csv(folder / f"{name}.csv")
    shutil.copytree(PACKAGE, folder / "source")
    offline = "--no-index --no-deps --no-build-isolation --no-cache-dir --disable-pip-version-check"
    python(folder, "-m", "pip", "install", *offline.split(), "--target", "site", "./source")
    compare = f"compare {OPTIONS} --models latent-classes,mean-baseline -o scores.csv"
    listing = python(folder, "-c", COMMANDS, "models", f"fit {OPTIONS} --model latent-classes", compare)
    (folder / "models.txt").write_text(listing)
    python(folder, "-m", "mvh", "predict", "model.mvh", "a.csv", "-o", "predicted.csv")
    return folder


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), str(ROOT)])}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def scores(source):
    return pd.read_csv(source).query("metric == 'scaled_rmse'").pivot(index="task", columns="model", values="value")


def test_an_installed_energy_is_a_model_like_any_other(folder, monkeypatch, capsys):
    assert re.search("^latent-classes +Each row belongs to one hidden", (folder / "models.txt").read_text(), re.M)
    table = scores(folder / "scores.csv")
    assert (table["latent-classes"] < 0.9 * table["mean-baseline"]).all()
    with pytest.raises(ValueError, match="Install the package 'mvh-latent-classes'"):
        mvh.load(folder / "model.mvh")

    # Without installing anything, the file gives the same model.
    monkeypatch.chdir(folder)
    shutil.copy(PACKAGE / "mvh_latent_classes.py", "mine.py")
    own = "mine.py:LatentClasses"
    assert main(f"fit {OPTIONS} --model {own} -o own.mvh".split()) == 0
    assert main(f"predict own.mvh a.csv --model {own} -o again.csv".split()) == 0
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), pd.read_csv("predicted.csv"))
    capsys.readouterr()
    assert main(f"compare {OPTIONS} --models {own},mean-baseline -o -".split()) == 0
    pd.testing.assert_frame_equal(scores(io.StringIO(capsys.readouterr().out)), table)
