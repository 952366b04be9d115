"""Slow user code is not taken for hung code, and none of its calls is wasted. Durations are scaled down."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, assert_same

import mcstudy
from mcstudy import InputError
from mcstudy.execution import tasks
from mcstudy.execution.options import ExecutionOptions
from mcstudy.simulation import truth, truth_cache
from mcstudy.study.study import Study

SLOW_METHOD = """
import os, time, mcstudy, numpy as np
def slow(y):
    with open("calls.txt", "a") as file:
        file.write(".")
    time.sleep(float(os.environ.get("DELAY", 0.06)))
    return {os.environ.get("ESTIMAND", "mean"): mcstudy.Estimate(y.mean(), se=y.std(), df=4)}
"""
STUDY = {"design": "one_sample", "methods": ["t", "code.py:slow"], "grid": {"n": [5, 6, 7]}, "replicates": 2}


def pop_call_count():
    call_count = len(Path("calls.txt").read_text())
    Path("calls.txt").write_text("")
    return call_count


def test_preflight_replicates_count_and_are_not_repeated_on_a_resume(write_files, in_process, monkeypatch):
    write_files({"code.py": SLOW_METHOD})
    results = mcstudy.run(STUDY, out="out")
    assert pop_call_count() == 6 + 2  # one call discovers its estimands, and one shows that it is reproducible
    assert_same(mcstudy.run(STUDY, out="out"), results)
    assert pop_call_count() == 3  # one check in each cell
    monkeypatch.setenv("DELAY", "0")
    assert_same(mcstudy.run(STUDY), results)


def test_resume_repeats_the_preflight_if_slow_code_returns_other_estimands(write_files, in_process, monkeypatch):
    write_files({"code.py": SLOW_METHOD})
    study = STUDY | {"methods": ["code.py:slow"], "grid": {}}
    mcstudy.run(study, out="out")
    monkeypatch.setenv("ESTIMAND", "sd")
    assert mcstudy.run(study, out="out").summary.estimand.tolist() == ["sd"]


@pytest.mark.parametrize(("batch", "estimate"), [(False, "np.random.random()"), (True, "y.mean() + 0 * y[0]")])
def test_slow_irreproducible_code_is_rejected(batch, estimate, write_files, in_process):
    code = f"import time, mcstudy, numpy as np\n@mcstudy.method(batch={batch})\ndef slow(y):\n    time.sleep(0.11)\n"
    write_files({"code.py": code + f"    return {{'mean': mcstudy.Estimate({estimate})}}"})
    with pytest.raises(InputError, match="two different results"):
        mcstudy.run(STUDY)


def test_time_limit_stops_the_preflight(write_files, command, monkeypatch):
    write_files({"code.py": SLOW_METHOD})
    monkeypatch.setenv("DELAY", "1e6")
    status, stdout, stderr = command("run", "one_sample", "methods=code.py:slow", "--time-limit", "0.5s")
    assert (status, stdout, "Stopped early by the time limit" in stderr) == (3, "", True)
    results = mcstudy.run(STUDY, out="out", time_limit=1e-3)
    assert not results.complete
    assert results.summary.empty
    assert repr(results)
    assert not mcstudy.plan(STUDY | {"grid": {}, "plan": {"at_least": 0.8}}, time_limit=1e-3).complete


def test_sigterm_stops_the_preflight_with_status_3(write_files, monkeypatch):
    write_files({"code.py": SLOW_METHOD})
    monkeypatch.setenv("DELAY", "1e6")
    with subprocess.Popen([*COMMAND, "run", "one_sample", "methods=code.py:slow"]) as process:
        while not Path("calls.txt").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 3


def test_default_timeout_allows_a_minute_and_follows_the_slowest_replicate():
    spec = Study.read({"design": "one_sample", "methods": [lambda y: None]}).spec
    tracker = tasks.TaskTracker(print, spec, ExecutionOptions())
    assert tracker._compute_timeout(0.0, is_retry=False) > 60
    assert tracker._compute_timeout(60.0, is_retry=False) > 600


def test_slow_design_and_one_slow_cell_do_not_time_out(write_files, capfd):
    code = """
import time, mcstudy
@mcstudy.design
def sleepy(rng, n=5):
    time.sleep(0.005)
    return {"y": rng.normal(3, 1, size=n)}
@mcstudy.estimand
def centre(y):
    return y.mean()
def method(y, n):
    time.sleep(0.3 * (n == 4))
    return {"centre": mcstudy.Estimate(y.mean())}
"""
    write_files({"code.py": code})
    # The preflight does not visit n = 4, whose 10 replicates take 3 s.
    study = {"design": "code.py:sleepy", "methods": ["code.py:method"], "grid": {"n": "3..12"}, "replicates": 10}
    summary = mcstudy.run(study, patience=2).summary
    assert summary.complete.all()
    assert "Timeout" not in capfd.readouterr().err
    standard_errors = (128 * summary.n) ** -0.5  # of a mean over 128 replicates
    assert (abs(summary.truth - 3) < 4 * standard_errors).all()
    assert (summary.truth_mcse / standard_errors).between(0.5, 1.5).all()


@pytest.fixture
def simulated_truths(monkeypatch):
    """Record each average of simulated batches, with no true value cached in the process at first."""
    averages = []
    average_batches = truth._average_batches
    monkeypatch.setattr(truth, "_average_batches", lambda values: averages.append(1) or average_batches(values))
    monkeypatch.setattr(truth, "_POPULATION_BATCH_SIZE", 2**8)
    monkeypatch.setattr(truth_cache, "_PROCESS_CACHE", truth_cache.TruthCache())
    return averages


def test_truths_are_simulated_once_in_any_grid_order_and_not_on_a_resume(simulated_truths, tmp_path):
    parameters = {"distribution": "laplace"}
    study = {"design": "paired", "parameters": parameters, "scales": ["log"], "replicates": 10}
    populations = {"mean": list(range(4000, 4034))}
    mcstudy.run(study | {"grid": populations}, jobs=1)
    expected_count = len(simulated_truths)
    assert expected_count >= 34
    study["grid"] = {"n": [5, 6]} | populations
    for replicates in (10, 20):
        truth_cache._PROCESS_CACHE._entries.clear()
        simulated_truths.clear()
        results = mcstudy.run(study, out=tmp_path, jobs=1, replicates=replicates)
        assert len(simulated_truths) == (expected_count if replicates == 10 else 0)
    truth_cache._PROCESS_CACHE._entries.clear()
    assert_same(results, mcstudy.run(study, jobs=1, replicates=20))


def test_truths_of_user_code_are_stored(simulated_truths, write_files, in_process):
    code = "import mcstudy\n@mcstudy.estimand\ndef centre(y):\n    return y.mean()\n"
    write_files({"code.py": code + "def method(y):\n    return {'centre': mcstudy.Estimate(y.mean())}"})
    for replicates in (10, 20):
        mcstudy.run({"design": "one_sample", "methods": ["code.py:method"]}, out="out", replicates=replicates)
    assert len(simulated_truths) == 1


def test_plan_takes_the_execution_options_of_run(command):
    arguments = ["plan", "two_groups", "methods=welch", "difference=50", "plan.at_least=0.8", "--replicates=300"]
    status, stdout, _ = command(*arguments, "--dry-run")
    assert (status, "1 row to solve for n" in stdout, "300 replicates" in stdout) == (0, True, True)
    assert not Path("results").exists()
    assert command(*arguments, "--patience=never")[0] == 2
    assert command(*arguments, "--patience=1m")[0] == 0
    assert json.loads(Path("results/two_groups/manifest.json").read_text())["study"]["replicates"] == 300
    assert "Reused 100%" in command(*arguments)[2]
    assert "Reused" not in command(*arguments, "--recompute")[2]
    study = {"design": "two_groups", "methods": ["welch"], "parameters": {"difference": 50}, "plan": {"at_least": 0.8}}
    assert mcstudy.plan(study, replicates=300, patience=60).plan.equals(mcstudy.load("results/two_groups").plan)
    assert mcstudy.plan(study, dry_run=True).plan.empty
