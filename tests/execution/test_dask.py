"""Failures on a Dask cluster get short messages with the right cause and exit status."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import COMMAND

import mcstudy

CODE = """
import os
from pathlib import Path
import mcstudy

SHIFT = float(Path("shift.txt").read_text())

def crash(y, n):
    if n == 6 and Path("ready.json").exists():  # only on the cluster, since the preflight is local
        os._exit(1)
    return {"mean": mcstudy.Estimate(y.mean() + SHIFT)}
"""
LOOPBACK_ARGUMENTS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start_dask(tmp_path_factory):
    """Return a function that starts a Dask command in a directory of its own, which is the attribute `directory`."""
    processes = []

    def start_process(*arguments):
        environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_ARGUMENTS]
        processes.append(subprocess.Popen(command, cwd=start_process.directory, env=environment))
        return processes[-1]

    start_process.directory = tmp_path_factory.mktemp("cluster")
    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def test_missing_data_crashed_worker_and_lost_scheduler_are_reported(command, start_dask):
    scheduler = start_dask("scheduler", "--port", "0", "--scheduler-file", "ready.json")
    ready_file = start_dask.directory / "ready.json"
    wait_until(lambda: ready_file.exists() and ready_file.read_text().endswith("}"))
    address = json.loads(ready_file.read_text())["address"]
    for _ in range(2):
        start_dask("worker", address, "--nthreads", "1", "--no-nanny")
    Path("code.py").write_text(CODE)
    Path("shift.txt").write_text("0")
    arguments = ["run", "one_sample", "methods=code.py:crash", "n=6", "--replicates=20", "--scheduler", address]

    status, _, stderr = command(*arguments)
    assert (status, len(stderr.splitlines())) == (1, 1), stderr
    assert "shift.txt" in stderr

    (start_dask.directory / "shift.txt").write_text("0")
    status, _, stderr = command(*arguments)
    assert (status, "Dask worker crashed" in stderr, "timed out" in stderr) == (1, True, False), stderr

    long_run = ["run", "one_sample", "methods=t", "--replicates=1e12", "--quiet", "--scheduler", address, "--out=long"]
    with subprocess.Popen([*COMMAND, *long_run], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: process.poll() is not None or list(Path("long/parts").glob("[!.]*")))
        scheduler.kill()
        stderr = process.communicate()[1]
    assert (process.returncode, len(stderr.splitlines())) == (3, 1), stderr
    assert "scheduler was lost" in stderr
    assert mcstudy.status("long").replicates_done > 0
