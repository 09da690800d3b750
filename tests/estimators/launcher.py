"""Runs job.py on two processes, and then again: `python -m tests.estimators.launcher FOLDER`. Prints the exit codes.

The processes are forked before JAX starts, which saves importing everything four times.
"""

import importlib
import os
import signal
import socket
import sys

import jax


def launch(part, folder):
    """When one process fails, the other is ended, as a scheduler would."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    codes = {}
    for process in (0, 1):
        if not (pid := os.fork()):
            signal.alarm(900)
            jax.distributed.initialize(
                address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
            )
            sys.exit(importlib.import_module("tests.estimators.job").main(part, folder))
        codes[pid] = None
    while None in codes.values():
        pid, status = os.wait()
        codes[pid] = os.waitstatus_to_exitcode(status)
        for other in (other for other, code in codes.items() if status and code is None):
            os.kill(other, signal.SIGKILL)
    return list(codes.values())


if __name__ == "__main__":
    # Importing must not start JAX, or a script could no longer join a job.
    for name in ("mvh.zoo.multi_view_harmonium", "mvh.estimators.shared_folder"):
        importlib.import_module(name)
    print("\ncodes", [launch(part, sys.argv[1]) for part in ("first", "second")])
