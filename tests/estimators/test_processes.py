"""A fit across two real processes on this machine, each with two CPU devices and its own rows."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from tests.estimators import job

pytestmark = pytest.mark.filterwarnings("ignore::mvh.FitWarning")


def results(folder):
    """Each process's, from the run that is killed and from the run that resumes."""
    command = [sys.executable, "-m", "tests.estimators.launcher", folder]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # With it, the second run can hang in its first collective.
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.endswith(f", {-signal.SIGKILL}], [0, 0]]\n"), done.stderr
    return [[pickle.loads((folder / f"{part} {i}").read_bytes()) for i in (0, 1)] for part in ("first", "second")]


def assert_close(found, expected):
    assert found["families"] == expected["families"]
    for part in ("arrays", "history"):
        assert found[part].keys() == expected[part].keys()
        for name, x in expected[part].items():
            assert_allclose(found[part][name], x, atol=2e-4, rtol=2e-4, err_msg=name)


def test_two_processes_fit_one_model_survive_mistakes_and_resume_after_a_kill(tmp_path):
    """One test, because a fixture would start the job again in each worker."""
    (ours, theirs), resumed = results(tmp_path)
    for name in ("train", "no rows", "harmonium", "chained"):
        assert_equal(ours[name], theirs[name])
    assert_close(ours["chained"], job.outcome(job.chained(random_state=0).fit(job.views())))
    alone = job.harmonium(random_state=ours["harmonium"]["seed"]).fit(job.views())
    assert_close(ours["harmonium"], job.outcome(alone))
    assert_close(ours["no rows"], job.outcome(alone))
    assert_allclose(ours["train"], job.train(job.points()), atol=1e-5)
    assert ours["fetched"] == theirs["fetched"] == 100 * 2 * 3  # Steps in a chunk, devices, and a quarter of 9 rows.
    assert (ours["long"], theirs["long"]) == ([b"\0" * 9001, b"\1" * 9001], [b"", b""])

    for mistake, expected in {
        "views": "differ in their views: ['x', 'kind'] in process 0, ['x'] in process 1",
        "columns": "differ in column 2 of view 'x': 'c' in process 0, 'd' in process 1",
        "value": "View 'x', row 71, column 'a' is infinite",
        "setting": "differ in batch_size: 15 in process 0, 16 in process 1",
        "key": "differ in the training step's key",
        "reading": "The disk is gone",
        "count": "can't be taken equally from 2 processes",
        "same rows": "FitWarning: Some processes seem to have been given the same rows",
        "no devices": "FitWarning: This is one of 2 processes",
    }.items():
        assert expected in ours["mistakes"][mistake] and expected in theirs["mistakes"][mistake]
    assert ours["mistakes"]["reading"] == "OSError: In process 1: The disk is gone."

    assert list((tmp_path / "fit").glob("mvh-fit*/_CHECKPOINT_METADATA"))
    for result in resumed:
        assert_equal(result["chained"], ours["chained"])
        assert result["starts"][0] == 25
        assert "is from a fit to other data" in result["other data"]
    assert np.argmax(ours["chained"]["history"]["validation_score"]) == 2  # So the steps after the kill count.
