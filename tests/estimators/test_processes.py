"""A fit across two real processes on this machine, each with two CPU devices and its own rows."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from tests.estimators import job

pytestmark = pytest.mark.filterwarnings("ignore::mvh.FitWarning")

SCRIPT = """
import sys, jax
from mvh.zoo import MultiViewHarmonium  # Importing must not start JAX, or it could no longer join a job.

_, address, process, *rest = sys.argv
jax.distributed.initialize(
    address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
)
from tests.estimators.job import main
main(*rest)
"""


def launch(folder, part):
    """Run the job until a process fails, and then end the other, as a scheduler would. Returns results and statuses."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for i in (0, 1):
            command = [sys.executable, "-c", SCRIPT, f"127.0.0.1:{port}", str(i), part, str(folder)]
            env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONHASHSEED": str(i + 1)}
            process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        deadline = time.monotonic() + 900
        while None in (codes := [p.poll() for p in processes]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
    files = [folder / f"{part} {i}" for i in (0, 1)]
    assert all(file.exists() for file in files), (folder / "log").read_text()
    return [pickle.loads(file.read_bytes()) for file in files], [process.returncode for process in processes]


def assert_close(found, expected):
    assert found["families"] == expected["families"]
    for part in ("arrays", "history"):
        assert found[part].keys() == expected[part].keys()
        for name, x in expected[part].items():
            assert_allclose(found[part][name], x, atol=2e-4, rtol=2e-4, err_msg=name)


def test_two_processes_fit_one_model_survive_mistakes_and_resume_after_a_kill(tmp_path):
    """One test, because a fixture would start the job again in each worker."""
    (ours, theirs), codes = launch(tmp_path, "first")
    assert codes[1] == -signal.SIGKILL, (tmp_path / "log").read_text()
    for name in ("train", "no rows", "harmonium", "chained"):
        assert_equal(ours[name], theirs[name])
    assert_close(ours["chained"], job.outcome(job.chained(random_state=0).fit(job.views())))
    alone = job.harmonium(random_state=ours["harmonium"]["seed"]).fit(job.views())
    assert_close(ours["harmonium"], job.outcome(alone))
    assert_close(ours["no rows"], job.outcome(job.harmonium(random_state=0).fit(job.views())))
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
    resumed, codes = launch(tmp_path, "second")
    assert codes == [0, 0]
    for result in resumed:
        assert_equal(result["chained"], ours["chained"])
        assert result["starts"][0] == 25
        assert "is from a fit to other data" in result["other data"]
    assert np.argmax(ours["chained"]["history"]["validation_score"]) == 2  # So the steps after the kill count.
