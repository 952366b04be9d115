"""Runs in real worker processes survive signals, crashes, timeouts and the loss of a Dask worker."""

import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import COMMAND, assert_same, run_cli

import mcstudy

CODE = """
import ctypes, os, time
import mcstudy, threadpoolctl
from neighbour import SHIFT

@mcstudy.method(batch=True)
def slow(y):
    time.sleep(y.shape[1] * float(os.environ.get("DELAY", 0)))
    return mcstudy.Estimate(y.mean(axis=0) + SHIFT, se=y.std(axis=0))

def fragile(y, n):
    if n == 6 or (n == 8 and y[0] > 550):
        ctypes.string_at(0)
    while n == 7:
        pass
    return mcstudy.Estimate(y.mean(), threads=max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
"""
STUDY = 'design = "one_sample"\nmethods = ["t", "code.py:slow"]\nreplicates = 20_000\n[grid]\nn = [5, 9]\n'


@pytest.fixture
def study_directory(tmp_path):
    for name, text in {"code.py": CODE, "neighbour.py": "SHIFT = 0", "study.toml": STUDY}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture
def start_process(study_directory):
    """Return a function that starts a process, which is killed with its children when the test ends."""
    processes = []

    def launch_process(*arguments, delay=0.0, cwd=study_directory, program=COMMAND):
        environment = os.environ | {"DELAY": str(delay)}
        processes.append(psutil.Popen([*program, *arguments], cwd=cwd, env=environment, start_new_session=True))
        return processes[-1]

    yield launch_process
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def list_parts(study_directory):
    return list((study_directory / "results" / "study" / "parts").glob("[!.]*"))


def assert_matches_uninterrupted_run(study_directory):
    assert_same(
        mcstudy.load(study_directory / "results" / "study"), mcstudy.run(study_directory / "study.toml", jobs=1)
    )


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_signals_lose_no_stored_replicates_and_leave_no_workers(study_directory, start_process):
    delays = random.Random(1)
    completed_count = 0
    for signal_number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        part_count = len(list_parts(study_directory))
        process = start_process("run", "study.toml", "--quiet", delay=0.003)
        wait_until(lambda: len(list_parts(study_directory)) > part_count)  # noqa: B023
        time.sleep(delays.random())
        workers = process.children(recursive=True)
        (os.kill if signal_number == signal.SIGKILL else os.killpg)(process.pid, signal_number)
        assert process.wait() == (-9 if signal_number == signal.SIGKILL else 3)
        wait_until(lambda: all(map(has_exited, workers)))  # noqa: B023
        run_status = mcstudy.status(study_directory / "results" / "study")
        summary = mcstudy.load(study_directory / "results" / "study").summary
        assert (
            completed_count < run_status.replicates_done == summary.query("method == 'slow'").replicates.sum() < 40_000
        )
        assert summary.complete.tolist() == (summary.replicates == 20_000).tolist()
        completed_count = run_status.replicates_done
    concurrent_runs = [start_process("run", "study.toml", "--quiet", delay=1e-5) for _ in range(2)]
    assert [process.wait() for process in concurrent_runs] == [0, 0]
    assert_matches_uninterrupted_run(study_directory)


def test_time_limit_stops_built_in_study_with_correct_counts(command):
    status, _, stderr = command(
        "run", "one_sample", "n=5,9", "--replicates", "1e12", "--time-limit", "1s", "--jobs", "1"
    )
    summary = mcstudy.load("results/one_sample").summary
    assert (status, "time limit" in stderr) == (3, True)
    assert not summary.complete.any()
    assert summary.query("n == 9").replicates.tolist() == [0, 0, 0]


def test_code_edit_is_recomputed_but_unrelated_new_function_is_not(study_directory, capsys):
    def run_study():
        return mcstudy.run(study_directory / "study.toml", out=study_directory / "results" / "study", jobs=1).summary

    original = run_study()
    (study_directory / "neighbour.py").write_text("SHIFT = 9")
    assert (run_study().bias - original.bias).round(6).tolist() == [0, 9, 0, 9]
    assert "the code of slow" in capsys.readouterr().err
    stored_parts = list_parts(study_directory)
    (study_directory / "code.py").write_text(CODE + "\ndef added(y):\n    return 0, 1\n")
    run_study()
    assert list_parts(study_directory) == stored_parts


def test_crash_or_timeout_fails_only_its_cell(study_directory):
    methods = "methods=code.py:fragile"
    process = run_cli(
        "run",
        "study.toml",
        methods,
        "estimands=mean",
        "n=5..9",
        "--replicates=5000",
        "--patience=3",
        cwd=study_directory,
    )
    results = mcstudy.load(study_directory / "results" / "study")
    assert process.returncode == 1
    assert results.summary.complete.tolist() == [True, False, False, False, True]
    assert "n = 6. Its worker process crashed with SIGSEGV" in process.stderr
    assert "n = 7. A block of replicates timed out after 3 s" in process.stderr
    assert set(results.extras.value) == {1}  # BLAS threads in each worker


def test_dask_run_completes_without_user_files_and_after_losing_a_worker(
    study_directory, start_process, tmp_path_factory
):
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    worker_directory = tmp_path_factory.mktemp("workers")
    dask = {"program": [Path(sys.executable).with_name("dask")], "cwd": worker_directory}
    loopback_arguments = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    start_process("scheduler", *loopback_arguments, "--port", str(port), "--scheduler-file", "ready.json", **dask)
    wait_until((worker_directory / "ready.json").exists)
    workers = [
        start_process("worker", address, *loopback_arguments, "--nthreads", "1", "--no-nanny", delay=4e-4, **dask)
        for _ in range(2)
    ]
    process = start_process("run", "study.toml", "--quiet", "--scheduler", address)
    wait_until(lambda: list_parts(study_directory))
    assert process.poll() is None
    workers[0].kill()
    assert process.wait() == 0
    assert_matches_uninterrupted_run(study_directory)
