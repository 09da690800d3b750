"""A fixture that runs a command line, and one that writes small input files."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from mvh.cli import main


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def mvh(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in a temporary folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MVH_DEBUG", raising=False)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")

    def run(line, *, status=0):
        result = Run(main(line.split()), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def tables(tmp_path):
    """a.csv, b.csv with its rows in another order, and kind.csv; each of them follows from a."""
    rng = np.random.default_rng(0)
    ids = pd.Index([f"{i:03d}" for i in range(60)], name="id")
    a = pd.DataFrame(rng.normal(size=(60, 3)), ids, ["Gene A", "Gene B", "Gene C"])
    b = pd.DataFrame(a.to_numpy() @ rng.normal(size=(3, 2)) + 50 + rng.normal(0, 0.01, (60, 2)), ids, ["p", "q"])
    kind = pd.DataFrame({"kind": np.where(a["Gene A"] > 0, "high", "low")}, ids)
    a.to_csv(tmp_path / "a.csv")
    b.sample(frac=1, random_state=0).to_csv(tmp_path / "b.csv")
    kind.to_csv(tmp_path / "kind.csv")
    return {"a": a, "b": b, "kind": kind}
